"""The training loop. Every worker runs it, and takes the same branches."""

import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path

import torch

from alf_ddp.algorithms import Algorithm
from alf_ddp.distributed.collectives import all_max
from alf_ddp.distributed.processes import StopRequest
from alf_ddp.distributed.stopwatch import LEARNING, OTHER, stopwatch
from alf_ddp.errors import Interrupted, NotFinite
from alf_ddp.training.checkpointer import Checkpointer
from alf_ddp.training.config import TrainerConfig
from alf_ddp.training.drift import DriftWatch
from alf_ddp.training.evaluation import Evaluator
from alf_ddp.training.horizon import Horizon
from alf_ddp.training.reporter import Reporter
from alf_ddp.training.timeline import Profiler

_REPORT_SECONDS = 1


@dataclass(frozen=True)
class RunResult:
    """How a run ended.

    Attributes:
        average_return: over its last 100 episodes; None if none ended.
        time_split: the fraction of the time since its last start that went to each phase.
    """

    root_dir: Path
    iterations: int
    env_steps: int
    seconds: float
    average_return: float | None
    time_split: Mapping[str, float] = field(default_factory=dict, compare=False)


def run_loop(
    config: TrainerConfig,
    horizon: Horizon,
    algorithm: Algorithm,
    train_iter: Callable[[int], None],
    reporter: Reporter,
    evaluator: Evaluator,
    checkpointer: Checkpointer,
    profiler: Profiler | None,
    stop: StopRequest,
) -> None:
    """Trains up to the horizon, or until a signal reaches any worker."""
    watch = DriftWatch(algorithm, is_exact=config.exact_blocks > 0)
    environment = algorithm._attached().environment
    iteration, last_report = reporter.iteration, time.monotonic()
    pace, save_is_owed = algorithm._pace, False
    while not horizon.is_reached(iteration):
        unroll = pace.unroll(horizon.remaining(iteration)) if pace else nullcontext()
        iteration += 1
        algorithm.progress = horizon.progress(environment.env_steps)
        try:
            stopwatch.switch(LEARNING)
            with unroll:
                train_iter(config.unroll_length)
                algorithm._check_updates()
            stopwatch.switch(OTHER)
        except NotFinite as error:
            reporter.report(iteration, summarize=True)
            raise NotFinite(
                f"In iteration {iteration}, {error}, so that update was not applied. Check the "
                "environment's observations and rewards, or lower the learning rate."
            ) from None

        # Signals and clocks differ between workers, so they agree on both.
        is_late = time.monotonic() - last_report > _REPORT_SECONDS
        is_due = checkpointer.is_due(iteration) or save_is_owed
        mine = torch.tensor([stop.signal_number, is_late, is_due])
        signal_number, report, save = all_max(mine, f"the end of iteration {iteration}").tolist()
        save_is_owed = False
        if pace and pace.is_amid_round:  # no checkpoint holds a round's unrolls
            save_is_owed, save, signal_number = save, False, 0
        finished = horizon.is_reached(iteration)
        last = finished or signal_number > 0
        watch.check(iteration, now=last or save)
        if profiler:
            with reporter.off_the_clock():
                profiler.after_iteration(last)
        evaluate = not signal_number and evaluator.is_due(iteration, last)
        if evaluate:
            reporter.save_model(force=last)  # an evaluation that fails must not lose the model
            with reporter.off_the_clock():
                reporter.add_evaluation(evaluator.evaluate(stop))
        summarize = last or evaluate or iteration % config.summary_interval == 0
        if summarize or report or save:
            reporter.report(iteration, summarize)
            reporter.save_model(force=last or save)
            last_report = time.monotonic()
        if last or save:
            checkpointer.save()
        if signal_number and not finished:
            raise Interrupted(signal_number)
