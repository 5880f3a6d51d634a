"""Lets all workers agree on when to save and when to stop, without an exchange at every step."""

import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from alf_ddp.distributed.checkpoints import DEFAULT_SECONDS
from alf_ddp.distributed.collectives import all_max
from alf_ddp.distributed.processes import StopRequest, deferred_signals

_MEETING_SECONDS = 0.5
_MOST_STEPS = 100  # between two meetings, in case the steps become slower


class Meetings:
    """`interval` is the steps between two checkpoints; 0 for every five minutes."""

    def __init__(self, interval: int) -> None:
        self._interval = interval
        self._stop = StopRequest()
        self._signals, self._depth = ExitStack(), 0
        self._last_save = time.monotonic()
        self._last, self._next_step = (0, time.monotonic()), 0

    @contextmanager
    def noting_signals(self) -> Iterator[None]:
        """Holds stop signals back for `meet`. Blocks may overlap in any way, as generators do."""
        if not self._depth:
            pending = self._stop.signal_number
            self._stop = self._signals.enter_context(deferred_signals())
            self._stop.signal_number = self._stop.signal_number or pending
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
            if not self._depth:
                self._signals.close()
        # It came too late for a meeting. After a `break` it waits for the next loop instead,
        # since Python ignores what a generator raises as it is closed.
        if not self._depth and (number := self._stop.signal_number):
            self.note_stop()
            signal.raise_signal(number)

    def is_due(self, step: int) -> bool:
        return step >= self._next_step or self._is_interval(step)

    def meet(self, step: int) -> tuple[int, bool]:
        """The signal that any worker got, or 0, and whether it is time to save."""
        now, (then_step, then) = time.monotonic(), self._last
        is_late = not self._interval and now - self._last_save > DEFAULT_SECONDS
        pace = (now - then) / max(step - then_step, 1) if self._next_step else _MEETING_SECONDS
        mine = torch.tensor([self._stop.signal_number, is_late, pace], dtype=torch.float64)
        number, late, slowest = all_max(mine, f"the end of step {step}").tolist()
        self._last = step, now
        self._next_step = step + max(int(min(_MEETING_SECONDS / slowest, _MOST_STEPS)), 1)
        return int(number), bool(late) or self._is_interval(step)

    def note_save(self) -> None:
        self._last_save = time.monotonic()

    def note_stop(self) -> None:
        self._stop = StopRequest()

    def _is_interval(self, step: int) -> bool:
        return bool(self._interval) and step % self._interval == 0
