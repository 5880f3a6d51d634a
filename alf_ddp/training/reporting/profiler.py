"""Says where a run's time went: as a split into phases, and as a trace of torch's profiler."""

import logging
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from alf_ddp.algorithms.base import Algorithm, first_weight
from alf_ddp.common import run_folder
from alf_ddp.common.stopwatch import COMMUNICATION, WAITING, stopwatch
from alf_ddp.distributed.collectives import patiently, rank
from alf_ddp.training.callbacks.callback import Callback

if TYPE_CHECKING:
    from alf_ddp.training.callbacks.runner import Run

_log = logging.getLogger(__name__)

_WARM_UP, _TRACED = 2, 3  # iterations that learn


def fractions(seconds: Mapping[str, float]) -> dict[str, float]:
    total = sum(seconds.values())
    return {phase: value / total for phase, value in seconds.items()} if total else {}


def split_line(split: Mapping[str, float], workers: int) -> str:
    shown = [phase for phase in split if workers > 1 or phase not in (COMMUNICATION, WAITING)]
    line = "Time: " + ", ".join(f"{phase} {split[phase]:.0%}" for phase in shown) + "."
    if split[COMMUNICATION] + split[WAITING] > 0.5:
        line += " Over half went to the other workers, so fewer workers would be as fast."
    return line


class Profiler(Callback):
    """Traces a few iterations, once learning has begun and has made its recordings."""

    def __init__(
        self,
        folder: Path,
        algorithm: Algorithm,
        off_the_clock: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._off_the_clock = off_the_clock
        self._path = folder / run_folder.PROFILE / f"worker-{rank()}.json"
        self._algorithm, self._updates = algorithm, algorithm.num_updates
        self._iterations = 0
        self._profile: torch.profiler.profile | None = None
        self._stack = ExitStack()

    def on_iteration(self, run: "Run") -> None:
        self._iterations += self._algorithm.num_updates > self._updates
        with self._off_the_clock():
            if self._iterations == _WARM_UP:
                self._start()
            elif self._iterations == _WARM_UP + _TRACED:
                self._write()

    def on_end(self, run: "Run") -> None:
        if self._iterations > _WARM_UP:
            self._write()
        elif rank() == 0:
            _log.warning(
                "No profile was taken, because the run was too short. Profiling begins after %d "
                "iterations that make updates.",
                _WARM_UP,
            )

    def close(self) -> None:
        self._stack.close()
        self._profile = None

    def _start(self) -> None:
        kinds = torch.profiler.ProfilerActivity
        is_cuda = first_weight(self._algorithm).is_cuda
        activities = [kinds.CPU, kinds.CUDA] if is_cuda else [kinds.CPU]
        profile = torch.profiler.profile(activities=activities, acc_events=True)
        self._profile = self._stack.enter_context(profile)
        self._stack.callback(stopwatch.end_labels)
        stopwatch.labels = True

    def _write(self) -> None:
        if profile := self._profile:
            with patiently("the profile to be written"):
                self.close()
                self._path.parent.mkdir(exist_ok=True)
                profile.export_chrome_trace(str(self._path))
            _log.info("The profile is in %s. Open it at https://ui.perfetto.dev", self._path.parent)
