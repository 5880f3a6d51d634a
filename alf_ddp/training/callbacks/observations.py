"""Tells the user how observations are read, and when their values speak against that."""

import logging
from typing import TYPE_CHECKING

from alf_ddp.distributed.collectives import rank
from alf_ddp.engine.learner import Learner
from alf_ddp.environments.nested_spaces import leaf_at, part_name, split_mask
from alf_ddp.networks.observation_format import Reading, how_to_set
from alf_ddp.training.callbacks.callback import Callback

if TYPE_CHECKING:
    from alf_ddp.training.callbacks.runner import Run

_log = logging.getLogger(__name__)

_TINY = 32  # an eighth of the range; a real image has brighter pixels
_STEPS = 32  # steps in each slot, before values count as staying tiny


def announce(reading: Reading, group: str, is_normalized: bool) -> None:
    for line, is_guess in reading.lines(is_normalized):
        _log.log(
            logging.WARNING if is_guess else logging.INFO, "%s%s", group and f"{group}: ", line
        )


class PixelWatch(Callback):
    """Warns of a grid of small codes that declares 0 to 255, and so is scaled almost to 0."""

    def __init__(self, reading: Reading, learner: Learner) -> None:
        self._learner = learner
        self._largest = dict.fromkeys(reading.taken_for_pixels() if rank() == 0 else (), 0)
        self._first_step: int | None = None

    def on_iteration(self, run: "Run") -> None:
        self._check(last=False)

    def on_end(self, run: "Run") -> None:
        self._check(last=True)

    def _check(self, last: bool) -> None:
        time_step, steps = self._learner.time_step, self._learner.rows.steps
        self._first_step = self._first_step or steps
        for path, before in list(self._largest.items()):
            largest = max(before, int(leaf_at(split_mask(time_step.observation)[0], path).max()))
            self._largest[path] = largest
            # A screen may begin black.
            is_tiny = 0 < largest < _TINY and (last or steps - self._first_step >= _STEPS)
            if is_tiny:
                _log.warning(
                    "%s is scaled as pixels, by 1/255, but its values have stayed at or below %d. "
                    "If they are codes of a grid, the networks can hardly see them: for a new run, "
                    "%s.",
                    part_name(path),
                    largest,
                    how_to_set(path, "raw"),
                )
            if is_tiny or largest >= _TINY:
                del self._largest[path]
