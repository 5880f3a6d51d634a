"""The training loop. Every worker runs it, and takes the same branches."""

import itertools
import time
from dataclasses import dataclass
from pathlib import Path

import torch

from alf_ddp.algorithms import Algorithm
from alf_ddp.distributed.collectives import all_max
from alf_ddp.distributed.processes import StopRequest
from alf_ddp.errors import Interrupted, NotFinite, TrainingError
from alf_ddp.training.config import TrainerConfig
from alf_ddp.training.drift import DriftWatch
from alf_ddp.training.evaluation import Evaluator
from alf_ddp.training.reporter import Reporter

_REPORT_SECONDS = 1


@dataclass(frozen=True)
class RunResult:
    """How a run ended. `average_return` is over its last 100 episodes; None if none ended."""

    root_dir: Path
    iterations: int
    env_steps: int
    seconds: float
    average_return: float | None


def run_loop(
    config: TrainerConfig,
    horizon: int | None,
    algorithm: Algorithm,
    reporter: Reporter,
    evaluator: Evaluator,
    stop: StopRequest,
) -> None:
    """Trains for `horizon` iterations, or until a signal reaches any worker."""
    watch = DriftWatch(algorithm)
    last_report = time.monotonic()
    for iteration in itertools.count(1):
        algorithm.progress = (iteration - 1) / horizon if horizon else 0.0
        try:
            algorithm.train_iter(config.unroll_length)
        except NotFinite as error:
            reporter.report(iteration, summarize=True)
            raise TrainingError(
                f"In iteration {iteration}, {error}, so that update was not applied. Check the "
                "environment's observations and rewards, or lower the learning rate."
            ) from None

        # Signals and clocks differ between workers, so they agree on both.
        mine = torch.tensor([stop.signal_number, time.monotonic() - last_report > _REPORT_SECONDS])
        signal_number, report_due = all_max(mine, f"the end of iteration {iteration}").tolist()
        last = iteration == horizon or signal_number > 0
        watch.check(iteration, last)
        evaluate = not signal_number and evaluator.is_due(iteration, last)
        if evaluate:
            reporter.save_model(force=last)  # an evaluation that fails must not lose the run
            with reporter.off_the_clock():
                reporter.add_evaluation(evaluator.evaluate(stop))
        summarize = last or evaluate or iteration % config.summary_interval == 0
        if summarize or report_due:
            reporter.report(iteration, summarize)
            reporter.save_model(force=last)
            last_report = time.monotonic()
        if iteration == horizon:
            return
        if signal_number:
            raise Interrupted(signal_number)
