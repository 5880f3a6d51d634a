"""Chooses the batch size as training goes on, or replays another run's choices.

Sizes are compared by their goodput, as in Pollux (Qiao et al., 2021): throughput times statistical
efficiency.
"""

import bisect
import json
import logging
import math
import os
import statistics
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from alf_ddp.adaptive.noise_scale import NoiseScale
from alf_ddp.distributed.collectives import all_gather, rank
from alf_ddp.distributed.partitioned import local_optimizer
from alf_ddp.distributed.shared_files import write_atomically
from alf_ddp.errors import InputError, check_integer, check_number, printable, what_is_wrong

_log = logging.getLogger(__name__)

FILE_NAME = "batch_sizes.json"
FORMAT_VERSION = 1
_INTERVAL = 16  # steps between two decisions
_TIMINGS = 64  # the latest that are kept for each size
_MARGIN = 1.05  # how much better another size must promise to be
# How many decisions in a row must favour the opposite direction before the size turns back: at
# first, and at most. The number doubles with each reversal.
_PATIENCE = (2, 32)
_GAIN_MARGIN = 0.03  # a smaller change of the gain is not worth a line in the log
# Maps each batch size, in rising order, to the number of parts in which a worker takes its share.
Candidates = Mapping[int, int]


class BatchSize(NamedTuple):
    """A decision: after `step` steps, the run uses `batch_size` in place of the user's `base`.

    `noise_scale` is the estimate at that time, from which the `gain` is computed.
    """

    step: int
    batch_size: int
    base: int
    noise_scale: float | None


def write_choices(folder: Path, choices: Sequence[BatchSize]) -> None:
    lines = ",\n".join(json.dumps(choice._asdict()) for choice in choices)
    text = f'{{"format_version": {FORMAT_VERSION}, "choices": [\n{lines}\n]}}\n'
    write_atomically(folder / FILE_NAME, text.encode())


def read_choices(source: str | os.PathLike[str]) -> list[BatchSize]:
    """From a run's folder, or from the file itself."""
    path = Path(source).expanduser()
    path = path / FILE_NAME if path.is_dir() else path
    name = printable(str(path))
    remedy = f"Give the folder of a run whose batch size could grow, or its {FILE_NAME}."
    try:
        content = json.loads(path.read_bytes())
        is_newer = content["format_version"] > FORMAT_VERSION
        choices = [] if is_newer else [_checked(entry) for entry in content["choices"]]
    except OSError as error:
        raise InputError(f"{name} cannot be read: {error.strerror}. {remedy}") from error
    except (ValueError, LookupError, TypeError) as error:
        reason = printable(what_is_wrong(error)).rstrip(".")
        raise InputError(f"{name} is no list of batch sizes ({reason}). {remedy}") from error
    if is_newer:
        raise InputError(f"{name} has a format that is newer than this alf_ddp. Upgrade alf_ddp.")
    if not choices:
        raise InputError(f"{name} lists no batch size. {remedy}")
    return sorted(choices, key=lambda choice: choice.step)


def check_choices(choices: Sequence[BatchSize], base: int, most: int) -> None:
    for choice in choices:
        if choice.base != base or not base <= choice.batch_size <= most:
            raise InputError(
                f"The batch size to replay goes from {choice.base} to {choice.batch_size}, and "
                f"this run's from {base} up to {most}. Use the batch_size and max_batch_size of "
                "the run that batch_sizes_from names."
            )


def _checked(entry: dict[str, object]) -> BatchSize:
    for field, least in (("step", 0), ("batch_size", 1), ("base", 1)):
        check_integer(field, entry[field], least)
    if entry["noise_scale"] is not None:
        check_number("noise_scale", entry["noise_scale"])
    return BatchSize._make(entry[field] for field in BatchSize._fields)


class BatchSizeTuner:
    """Chooses the batch size. Rank 0 decides from its own timings, and tells the other workers.

    Args:
        folder: where the choices are written.
        replayed: another run's choices, which are followed in place of deciding.
    """

    def __init__(
        self, noise: NoiseScale, folder: Path | None, replayed: Sequence[BatchSize] = ()
    ) -> None:
        self.noise = noise
        self._folder, self._replayed = folder, replayed
        self._choices: list[BatchSize] = []
        self._candidates: Candidates = {}
        self._seconds: dict[int, deque[float]] = defaultdict(lambda: deque(maxlen=_TIMINGS))
        self._heading, self._votes, self._patience = 0, 0, _PATIENCE[0]

    @property
    def choice(self) -> BatchSize:
        return self._choices[-1]

    def limit(self, step: int, base: int, candidates: Candidates) -> None:
        """Sets the user's size, `base`, and the sizes that may replace it. Call this first."""
        if candidates != self._candidates:
            self._candidates = candidates
            self._seconds.clear()
        if self._replayed:
            self._replay(step, base)
        elif not self._choices or self.choice.base != base:
            self._take(BatchSize(step, min(candidates), base, None))
        elif self.choice.batch_size not in candidates:  # as on another number of workers
            nearest = min(candidates, key=lambda size: abs(size - self.choice.batch_size))
            self._take(self.choice._replace(step=step, batch_size=nearest))

    def after_step(self, step: int, seconds: float | None) -> None:
        """Notes that `step` steps are done, and decides on the batch size if that is due.

        `seconds` is the duration of the last step, or None if that step was not a typical one.
        """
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
        self._choices = [BatchSize(*each) for each in state["choices"]]
        self.noise.load_state_dict(state["noise"])
        self._write()  # it may have choices from after the checkpoint

    def _decide(self, step: int) -> BatchSize | None:
        _, size, base, before = self.choice
        if (noise_scale := self.noise.value) is None:
            return None
        # A median of a few times would be that of a cold start.
        measured = {k: statistics.median(v) for k, v in self._seconds.items() if len(v) > 3}
        if size in measured:
            size = self._next_size(size, goodputs(self._candidates, measured, base, noise_scale))
        change = gain(size, base, noise_scale) / gain(size, base, before)
        if size == self.choice.batch_size and abs(change - 1) < _GAIN_MARGIN:
            return None
        return BatchSize(step, size, base, noise_scale)

    def _next_size(self, size: int, worth: Mapping[int, float]) -> int:
        """Moves one size toward the best, since the time model is unreliable far from its data."""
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
        check_choices([choice], base, max(self._candidates))
        self._take(choice)

    def _take(self, choice: BatchSize | None) -> None:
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


def gain(size: float, base: float, noise_scale: float | None) -> float:
    """How many steps of `base` samples one of `size` is worth: from 1, up to `size / base`.

    This is AdaScale's gain (Johnson et al., 2020). Per sample, it is the statistical efficiency.
    """
    if size <= base or noise_scale is None:
        return 1.0
    return size / base * (noise_scale + base) / (noise_scale + size)


def rate_factor(
    optimizer: torch.optim.Optimizer, size: float, base: float, noise_scale: float | None
) -> float:
    """Returns the factor for the learning rate at a batch of `size`.

    It is the `gain` for SGD, and the square root of `size / base` for all other optimizers.
    """
    if isinstance(local_optimizer(optimizer), torch.optim.SGD):
        return gain(size, base, noise_scale)
    return math.sqrt(max(size / base, 1))


def step_seconds(candidates: Candidates, measured: Mapping[int, float]) -> dict[int, float]:
    """The time of a step at each size: a cost for the step, for each part, and for each sample.

    A cost that the measurements cannot yet show is taken to be 0, so that larger sizes get tried.
    """
    from scipy.optimize import nnls  # slow to import, and most runs never choose a size

    shown = min(len(measured), 3 if len({candidates[size] for size in measured}) > 1 else 2)
    terms = {size: np.array([1, size, parts][:shown], float) for size, parts in candidates.items()}
    # Each row is divided by its time, so that the errors are relative.
    rows = np.stack([terms[size] / seconds for size, seconds in measured.items()])
    costs, _ = nnls(rows, np.ones(len(rows)))
    return {size: float(terms[size] @ costs) for size in candidates}


def goodputs(
    candidates: Candidates, measured: Mapping[int, float], base: int, noise_scale: float
) -> dict[int, float]:
    """For each size, the progress in a second, in steps of `base` samples."""
    times = step_seconds(candidates, measured)
    return {size: gain(size, base, noise_scale) / seconds for size, seconds in times.items()}
