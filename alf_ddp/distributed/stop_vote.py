"""Lets all workers agree on when to save and when to stop, though signals and clocks differ."""

import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from alf_ddp.distributed.collectives import all_max, world_size
from alf_ddp.distributed.processes.signals import StopRequest, deferred_signals

SAVE_SECONDS = 300  # between two checkpoints, where no interval is given

_VOTE_SECONDS = 0.5
_MOST_STEPS = 100  # between two votes, in case the steps become slower


class StopVote:
    """Lets the workers agree on stopping and saving. All must vote after the same steps.

    Args:
        interval: the steps between two checkpoints; 0 for every five minutes.
        request: the record of stop signals, if the caller does not use `noting_signals`.

    Attributes:
        seconds: the workers' common clock, as of the last vote.
        wish: a number that any worker may increase. After `vote` or `meet`, all workers have the
            highest value.
    """

    def __init__(self, interval: int, request: StopRequest | None = None) -> None:
        self.seconds, self.wish = 0.0, 0
        self._interval, self._request = interval, request or StopRequest()
        self._signals, self._depth = ExitStack(), 0
        self._start = time.monotonic()
        self._saved_at: float | None = 0.0
        self._last_step = self._next_step = 0

    @contextmanager
    def noting_signals(self) -> Iterator[None]:
        """Holds stop signals back for `vote`. Blocks may overlap in any way, as generators do."""
        if not self._depth:
            pending = self._request.signal_number
            self._request = self._signals.enter_context(deferred_signals())
            self._request.signal_number = self._request.signal_number or pending
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
            if not self._depth:
                self._signals.close()
        # It came too late for a vote. After a `break` it waits for the next loop instead,
        # since Python ignores what a generator raises as it is closed.
        if not self._depth and (number := self._request.signal_number):
            self.note_stop()
            signal.raise_signal(number)

    def is_due(self, step: int) -> bool:
        """Whether to vote after `step`. Votes come about twice a second, as each costs time."""
        return step >= self._next_step or self._is_interval(step)

    def vote(self, step: int, what: str) -> tuple[int, bool]:
        """The signal that any worker got, or 0, and whether it is time to save."""
        number, now, _ = self._exchange(0, what)
        steps = (step - self._last_step) * _VOTE_SECONDS / max(now - self.seconds, 1e-9)
        self._next_step = step + (max(int(min(steps, _MOST_STEPS)), 1) if self._next_step else 1)
        self._last_step, self.seconds = step, now
        if self._saved_at is None:
            self._saved_at = now
        is_late = not self._interval and now - self._saved_at >= SAVE_SECONDS
        return int(number), is_late or self._is_interval(step)

    def meet(self, mark: int, what: str) -> bool:
        """Returns whether all workers passed the same `mark`. A worker in `vote` counts as 0."""
        return self._exchange(mark, what)[2]

    def note_save(self) -> None:
        self._saved_at = None  # counted from the next vote, so that a slow save is left out

    def note_stop(self) -> None:
        self._request = StopRequest()

    def _exchange(self, mark: int, what: str) -> tuple[float, float, bool]:
        mine = self._request.signal_number, time.monotonic() - self._start, self.wish, mark, -mark
        highest: Any = mine
        if world_size() > 1:
            highest = all_max(torch.from_numpy(np.array(mine, np.float64)), what).tolist()
        self.wish = int(highest[2])
        return highest[0], highest[1], highest[3] == -highest[4]

    def _is_interval(self, step: int) -> bool:
        return bool(self._interval) and step % self._interval == 0
