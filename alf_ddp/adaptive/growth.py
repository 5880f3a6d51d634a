"""Chooses the batch size as training goes on, or takes another run's choices."""

import bisect
import logging
import statistics
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from alf_ddp.adaptive.choices import Choice, check_choices, write_choices
from alf_ddp.adaptive.goodput import Ladder, gain, goodputs
from alf_ddp.adaptive.noise_scale import NoiseScale
from alf_ddp.distributed.collectives import all_gather, rank

_log = logging.getLogger(__name__)

_INTERVAL = 16  # steps between two decisions
_TIMINGS = 64  # the latest that are kept for each size
_MARGIN = 1.05  # how much better another size must promise to be
_PATIENCE = (2, 32)  # decisions in a row that it takes to turn back; it doubles with each turn
_GAIN_MARGIN = 0.03  # a smaller change of the gain is not worth a line in the log


class Growth:
    """Every worker has one. Rank 0 decides, by its own clock, so all have the same `choice`.

    Args:
        folder: where the choices are written.
        replayed: choices to take in place of deciding.
    """

    def __init__(
        self, noise: NoiseScale, folder: Path | None, replayed: Sequence[Choice] = ()
    ) -> None:
        self.noise = noise
        self._folder, self._replayed = folder, replayed
        self._choices: list[Choice] = []
        self._ladder: Ladder = {}
        self._seconds: dict[int, deque[float]] = defaultdict(lambda: deque(maxlen=_TIMINGS))
        self._heading, self._votes, self._patience = 0, 0, _PATIENCE[0]

    @property
    def choice(self) -> Choice:
        return self._choices[-1]

    def limit(self, step: int, base: int, ladder: Ladder) -> None:
        """From now on, `base` may give way to the sizes of `ladder`. Call this first."""
        if ladder != self._ladder:
            self._ladder = ladder
            self._seconds.clear()
        if self._replayed:
            self._replay(step, base)
        elif not self._choices or self.choice.base != base:
            self._take(Choice(step, min(ladder), base, None))
        elif self.choice.batch_size not in ladder:  # as on another number of workers
            nearest = min(ladder, key=lambda size: abs(size - self.choice.batch_size))
            self._take(self.choice._replace(step=step, batch_size=nearest))

    def after_step(self, step: int, seconds: float | None) -> None:
        """`step` steps are done, the last in `seconds`; None if it was short of the batch size."""
        if seconds is not None:
            self._seconds[self.choice.batch_size].append(seconds)
        if step % _INTERVAL == 0:
            self.noise.merge()
        if self._replayed:
            self._replay(step, self.choice.base)
        elif step % _INTERVAL == 0:
            self._take(all_gather(rank() == 0 and self._decide(step), "the batch size")[0] or None)

    def state_dict(self) -> dict[str, Any]:
        """Timings are left out: the next start may be on other hosts."""
        return {"choices": [list(each) for each in self._choices], "noise": self.noise.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._choices = [Choice(*each) for each in state["choices"]]
        self.noise.load_state_dict(state["noise"])
        self._write()  # it may have choices from after the checkpoint

    def _decide(self, step: int) -> Choice | None:
        _, size, base, before = self.choice
        if (noise_scale := self.noise.value) is None:
            return None
        # A median of a few times would be that of a cold start.
        measured = {k: statistics.median(v) for k, v in self._seconds.items() if len(v) > 3}
        if size in measured:
            size = self._next_size(size, goodputs(self._ladder, measured, base, noise_scale))
        change = gain(size, base, noise_scale) / gain(size, base, before)
        if size == self.choice.batch_size and abs(change - 1) < _GAIN_MARGIN:
            return None
        return Choice(step, size, base, noise_scale)

    def _next_size(self, size: int, worth: Mapping[int, float]) -> int:
        """One rung toward the best, since far from what was measured the model is a guess."""
        best = max(worth, key=worth.__getitem__)
        heading = 0 if worth[best] < _MARGIN * worth[size] else 1 if best > size else -1
        self._votes = self._votes + 1 if heading * self._heading < 0 else 0
        if not heading or 0 < self._votes < self._patience:
            return size
        if self._votes:
            self._patience = min(2 * self._patience, _PATIENCE[1])
        self._heading, self._votes = heading, 0
        sizes = list(worth)
        return sizes[sizes.index(size) + heading]

    def _replay(self, step: int, base: int) -> None:
        index = bisect.bisect_right(self._replayed, step, key=lambda choice: choice.step)
        choice = self._replayed[max(index - 1, 0)]
        check_choices([choice], base, max(self._ladder))
        self._take(choice)

    def _take(self, choice: Choice | None) -> None:
        if choice is None or (self._choices and choice == self.choice):
            return
        if self._choices and choice.batch_size != (old := self.choice.batch_size):
            self.noise.follow_batch_size(old, choice.batch_size, choice.noise_scale or 0)
            if rank() == 0:
                _log.info("The batch size is %d after step %d", choice.batch_size, choice.step)
        self._choices.append(choice)
        self._write()

    def _write(self) -> None:
        if self._folder and self._choices and rank() == 0:
            try:
                write_choices(self._folder, self._choices)
            except OSError as error:  # the next checkpoint fails too, and on all workers
                _log.warning("The batch sizes cannot be written: %s.", error.strerror)
