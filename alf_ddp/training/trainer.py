"""The training loop. Every worker runs it, and takes the same branches."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from alf_ddp.distributed.processes import StopRequest
from alf_ddp.distributed.stop_vote import StopVote
from alf_ddp.engine.engine import Engine
from alf_ddp.errors import Interrupted, NotFinite
from alf_ddp.storage.checkpoints import SavedRun, save_checkpoint
from alf_ddp.training.config import TrainerConfig
from alf_ddp.training.drift import DriftWatch
from alf_ddp.training.evaluation import Evaluator
from alf_ddp.training.observations import PixelWatch
from alf_ddp.training.profiler import Profiler
from alf_ddp.training.reporter import Reporter, stored_average_return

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


def stored_result(folder: Path, saved: SavedRun) -> RunResult:
    state = saved.reporter_state
    totals = saved.iteration, saved.env_steps, state["seconds"]
    return RunResult(folder, *totals, stored_average_return(state))


@dataclass(frozen=True)
class Horizon:
    """Each is None in a run without a limit.

    Attributes:
        last_iteration: that in which the first limit is reached.
        last_step: the environment steps by then.
        schedule_steps: `last_step` as it was first set. A resumed run may go on beyond it.
    """

    last_iteration: int | None
    last_step: int | None
    schedule_steps: int | None

    def progress(self, env_steps: int) -> float:
        return min(env_steps / self.schedule_steps, 1.0) if self.schedule_steps else 0.0

    def remaining(self, iteration: int) -> int | None:
        return None if self.last_iteration is None else self.last_iteration - iteration

    def is_reached(self, iteration: int) -> bool:
        return self.last_iteration is not None and iteration >= self.last_iteration


def find_horizon(
    config: TrainerConfig,
    num_slots: int,
    iteration: int = 0,
    env_steps: int = 0,
    schedule_steps: int | None = None,
) -> Horizon:
    """For a run that has come as far as the last three arguments say."""
    per_iteration, remaining = config.unroll_length * num_slots, []
    if config.num_iterations:
        remaining.append(config.num_iterations - iteration)
    if config.num_env_steps:
        remaining.append(-((env_steps - config.num_env_steps) // per_iteration))
    if not remaining:
        return Horizon(None, None, schedule_steps)
    more = max(min(remaining), 0)
    last_step = env_steps + more * per_iteration
    return Horizon(iteration + more, last_step, schedule_steps or last_step)


def run_loop(
    folder: Path,
    config: TrainerConfig,
    horizon: Horizon,
    engine: Engine,
    reporter: Reporter,
    evaluator: Evaluator,
    profiler: Profiler | None,
    pixels: PixelWatch,
    stop: StopRequest,
) -> None:
    """Trains up to the horizon, or until a signal reaches any worker."""
    watch = DriftWatch(engine.algorithm, is_exact=config.exact_blocks > 0)
    vote = StopVote(config.checkpoint_interval, stop)
    iteration, last_report, save_is_owed = reporter.iteration, 0.0, False

    def evaluate(last: bool) -> int:
        """Gives the signal that has cut the evaluation short, or 0."""
        reporter.save_model(force=last)  # an evaluation that fails must not lose the model
        request = StopRequest() if engine.growth.collected else stop  # as for the vote below
        with reporter.off_the_clock():
            reporter.add_evaluation(evaluator.evaluate(request))
        return vote.vote(iteration, "the evaluation")[0] if reporter.owes_evaluation else 0

    def save() -> None:
        keep, schedule_steps = config.num_checkpoints, horizon.schedule_steps
        save_checkpoint(folder, engine, keep, schedule_steps, reporter.state_dict())
        vote.note_save()

    if reporter.owes_evaluation:
        if config.evaluate and (signal_number := evaluate(last=False)):
            raise Interrupted(signal_number)
        reporter.owes_evaluation = False
        reporter.report(iteration, summarize=True)
        if horizon.is_reached(iteration):
            save()
    while not horizon.is_reached(iteration):
        remaining, iteration = horizon.remaining(iteration), iteration + 1
        try:
            engine.iterate(horizon.progress(engine.environment.env_steps), remaining)
        except NotFinite as error:
            reporter.report(iteration, summarize=True)
            raise NotFinite(
                f"In iteration {iteration}, {error}, so that update was not applied. Check the "
                "environment's observations and rewards, or lower the learning rate."
            ) from None

        signal_number, saves = vote.vote(iteration, f"the end of iteration {iteration}")
        saves, save_is_owed = saves or save_is_owed, False
        if engine.growth.collected:  # no checkpoint holds the unrolls of an open round
            save_is_owed, saves, signal_number = saves, False, 0
        finished = horizon.is_reached(iteration)
        evaluates = reporter.owes_evaluation = evaluator.is_due(iteration, finished)
        last = finished or signal_number > 0
        watch.check(iteration, now=last or saves)
        pixels.check(engine.time_step, engine.environment.steps, last)
        reporter.report_execution(last)
        if profiler:
            with reporter.off_the_clock():
                profiler.after_iteration(last)
        if evaluates and not signal_number:
            signal_number = evaluate(last)
            last = last or signal_number > 0
        # The summary of an evaluation that is owed is left to the start that makes it.
        summarize = last or evaluates or iteration % config.summary_interval == 0
        if summarize or saves or vote.seconds - last_report > _REPORT_SECONDS:
            reporter.report(iteration, summarize and not reporter.owes_evaluation)
            reporter.save_model(force=last or saves)
            last_report = vote.seconds
        if last or saves:
            save()
        if signal_number and (reporter.owes_evaluation or not finished):
            raise Interrupted(signal_number)
