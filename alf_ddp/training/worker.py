"""One worker's part of a run. Training without DDP is the case of one worker."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from alf_ddp import run_folder
from alf_ddp.algorithms.rollout import Rollout
from alf_ddp.distributed import collectives
from alf_ddp.distributed.collectives import patiently
from alf_ddp.distributed.hardware import keep_freed_memory
from alf_ddp.distributed.processes import StopRequest, deferred_signals
from alf_ddp.environments import EnvironmentRecipe
from alf_ddp.environments.environment import Environment
from alf_ddp.errors import InputError, Interrupted, TrainingError, describe
from alf_ddp.randomness import seed_global_generators
from alf_ddp.training.assembly import build_algorithm, plan_batches
from alf_ddp.training.config import TrainerConfig, total_iterations
from alf_ddp.training.evaluation import Evaluator
from alf_ddp.training.inheritance import Inheritance
from alf_ddp.training.progress import Progress
from alf_ddp.training.reporter import Reporter
from alf_ddp.training.trainer import RunResult, run_loop
from alf_ddp.training.worker_log import worker_log
from alf_ddp.training.writer import RunWriter

_log = logging.getLogger(__name__)

_CLOSE_SECONDS = 3
_SET_UP_SECONDS = 15  # how uneven set-up may be, even with a shorter collective timeout

Settings = tuple[TrainerConfig, EnvironmentRecipe]


@dataclass(frozen=True)
class Job:
    """A run that has been checked and given its folder."""

    settings: Callable[[], Settings]
    seed: int
    folder: Path
    devices: list[str]  # by global rank
    threads: int
    timeout: float
    inheritance: Inheritance | None = None


def work(job: Job) -> RunResult:
    rank = collectives.rank()
    log = job.folder / run_folder.LOGS / f"worker-{rank}.log"
    log.parent.mkdir(parents=True, exist_ok=True)  # another host may not share rank 0's disk
    with deferred_signals() as stop, worker_log(log, rank):
        try:
            with ExitStack() as stack:
                result = _train(job, stop, stack)
        except Interrupted as interruption:
            _log.info("The run was %s; its results so far are in %s", interruption, job.folder)
            raise
        except Exception as error:
            _log.exception("This worker failed.", extra={"console": False})
            if isinstance(error, InputError | TrainingError):
                raise
            raise TrainingError(
                f"worker {rank} failed: {describe(error)}. The traceback is in {log}"
            ) from error
        _log.info("%s", _closing_line(result))
        return result


def _train(job: Job, stop: StopRequest, stack: ExitStack) -> RunResult:
    rank, workers = collectives.rank(), collectives.world_size()
    device = torch.device(job.devices[rank])
    if device.type == "cuda":
        torch.cuda.set_device(device)
    stack.callback(torch.set_num_threads, torch.get_num_threads())
    torch.set_num_threads(job.threads)
    keep_freed_memory()

    with patiently("the other workers to set up", limit=max(job.timeout, _SET_UP_SECONDS)):
        if job.inheritance:
            job.inheritance.restore()
        config, recipe = job.settings()
        slots = collectives.share(recipe.num_parallel_environments, rank, workers)
        _log.info("Training into %s with %s", job.folder, _layout(job))
        _log.info("Worker %d has slots %s on %s", rank, slots, device, extra={"console": False})
        seed_global_generators(job.seed, "environments", slots.start)
        environment = Environment(recipe, job.seed, slots, device, getattr(torch, config.dtype))
        stack.enter_context(_closing_environment(environment))
        spaces = environment.observation_space, environment.action_space
        algorithm = build_algorithm(config, *spaces, job.seed).to(device)
        seed_global_generators(job.seed, "training", slots.start)
        rollout = Rollout(environment, job.seed, algorithm._placed_initial_state(len(slots)))
        algorithm._attach(rollout, plan_batches(config, algorithm, environment))
    if collectives.in_group():
        algorithm.activate_ddp(rank, gradient_as_bucket_view=True)

    horizon = total_iterations(config, environment.total_slots)
    total_steps = horizon and horizon * config.unroll_length * environment.total_slots
    writer = progress = None
    with patiently("the run folder to be opened"):
        if rank == 0:
            _warn_of_idle_settings(config)
            writer = RunWriter(job.folder, algorithm, spaces, config.summarize_grads_and_vars)
            stack.enter_context(closing(writer))
            progress = Progress(total_steps)
            stack.enter_context(closing(progress))
    reporter = Reporter(algorithm, environment, recipe.info_keys, writer, progress)
    evaluator = Evaluator(config, recipe, job.seed, algorithm)
    run_loop(config, horizon, algorithm, reporter, evaluator, stop)
    if rank == 0 and not algorithm.num_updates:
        _log.warning(
            "The run ended before its first update. To learn, make it longer, or lower "
            "TrainerConfig.initial_collect_steps or mini_batch_length."
        )
    return RunResult(
        job.folder,
        reporter.iteration,
        environment.env_steps,
        reporter.seconds,
        reporter.average_return,
    )


@contextmanager
def _closing_environment(environment: Environment) -> Iterator[None]:
    """After a failure, a simulator that will not close must not hide or delay the error."""

    def try_to_close() -> None:
        with suppress(Exception):
            environment.close()

    try:
        yield
    except BaseException:
        closer = threading.Thread(target=try_to_close, daemon=True)
        closer.start()
        closer.join(_CLOSE_SECONDS)
        raise
    environment.close()


def _warn_of_idle_settings(config: TrainerConfig) -> None:
    for name in ("eval_interval", "num_eval_episodes"):
        if not config.evaluate and getattr(config, name) != getattr(TrainerConfig, name):
            _log.warning(
                "TrainerConfig.%s has no effect unless TrainerConfig.evaluate is on.", name
            )


def _layout(job: Job) -> str:
    workers = f"{len(job.devices)} workers (DDP)" if len(job.devices) > 1 else "1 worker"
    threads = f"{job.threads} thread{'s' if job.threads > 1 else ''}"
    return f"{workers} on {', '.join(dict.fromkeys(job.devices))}, {threads} each, seed {job.seed}"


def _closing_line(result: RunResult) -> str:
    average = result.average_return
    score = "no episode ended" if average is None else f"average return {average:,.2f}"
    return (
        f"Finished {result.env_steps:,} steps in {result.seconds:,.1f} s "
        f"({result.env_steps / result.seconds:,.0f} steps/s), {score}. Results: {result.root_dir}"
    )
