"""One worker's part of a run. Training without DDP is the case of one worker."""

import logging
import math
import shlex
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from alf_ddp import run_folder
from alf_ddp.algorithms import Algorithm
from alf_ddp.algorithms.learner import Partition
from alf_ddp.algorithms.rollout import Rollout
from alf_ddp.distributed import collectives, no_sync
from alf_ddp.distributed.blocks import owned
from alf_ddp.distributed.checkpoints import CheckpointFolder
from alf_ddp.distributed.collectives import patiently
from alf_ddp.distributed.decorator import take_first_workers_tensors
from alf_ddp.distributed.group import elastic_warning
from alf_ddp.distributed.hardware import keep_freed_memory
from alf_ddp.distributed.processes import StopRequest, deferred_signals
from alf_ddp.distributed.stopwatch import stopwatch
from alf_ddp.environments import EnvironmentRecipe
from alf_ddp.environments.batched import open_environment
from alf_ddp.environments.environment import Environment
from alf_ddp.errors import InputError, Interrupted, TrainingError, describe
from alf_ddp.randomness import seed_global_generators
from alf_ddp.training.acceleration import accelerate
from alf_ddp.training.assembly import build_algorithm, plan_batches, plan_pace
from alf_ddp.training.checkpointer import Checkpointer
from alf_ddp.training.claim import has_trained
from alf_ddp.training.config import TrainerConfig
from alf_ddp.training.description import record_start
from alf_ddp.training.drift import without_global_draws
from alf_ddp.training.evaluation import Evaluator
from alf_ddp.training.exact import BlockRunner, repeatable_kernels
from alf_ddp.training.horizon import Horizon, find_horizon
from alf_ddp.training.inheritance import Inheritance
from alf_ddp.training.progress import Progress
from alf_ddp.training.reading import take_weights
from alf_ddp.training.reporter import Reporter
from alf_ddp.training.saved_run import SavedRun, announce_resume
from alf_ddp.training.timeline import Profiler, fractions, split_line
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
    config_text: str
    init_from: Path | None
    use_ddp: bool
    inheritance: Inheritance | None = None
    profile: bool = False


def work(job: Job) -> RunResult:
    rank = collectives.rank()
    log = job.folder / run_folder.LOGS / f"worker-{rank}.log"
    log.parent.mkdir(exist_ok=True)
    with deferred_signals() as stop, worker_log(log, rank):
        try:
            with ExitStack() as stack:
                result = _train(job, stop, stack)
        except Interrupted as interruption:
            _log.info(
                "The run was %s. To go on, give the command again, with --root_dir %s",
                interruption,
                shlex.quote(str(job.folder)),
            )
            raise
        except Exception as error:
            _log.exception("This worker failed.", extra={"console": False})
            if isinstance(error, InputError | TrainingError):
                raise
            raise TrainingError(
                f"worker {rank} failed: {describe(error)}. The traceback is in {log}"
            ) from error
        if result.time_split:
            _log.info("%s", split_line(result.time_split, len(job.devices)))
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

    checkpoint = CheckpointFolder(job.folder / run_folder.CHECKPOINTS).latest()
    patience = max(job.timeout, _SET_UP_SECONDS)
    with patiently("the other workers to set up", limit=patience):
        if job.inheritance:
            job.inheritance.restore()
        config, recipe = job.settings()
        slots = owned(recipe.num_parallel_environments, rank, workers, config.exact_blocks)
        _log.info("Training into %s with %s", job.folder, _layout(job))
        _log.info("Worker %d has slots %s on %s", rank, slots, device, extra={"console": False})
        seed_global_generators(job.seed, "environments", slots.start)
        dtype, is_exact = getattr(torch, config.dtype), config.exact_blocks > 0
        environment = open_environment(recipe, job.seed, slots, device, dtype, exact=is_exact)
        stack.enter_context(_closing_environment(environment))
    if is_exact:
        stack.enter_context(repeatable_kernels(device))
    # Playing episodes again takes as long as they were, which differs between workers.
    with patiently("the other workers to get ready", limit=math.inf if checkpoint else patience):
        saved = SavedRun(checkpoint) if checkpoint else None
        algorithm = _ready_algorithm(job, config, environment, saved)
    with patiently("the other workers' compilers") if config.compile else nullcontext():
        accelerate(config, algorithm)
    train_iter = algorithm.train_iter
    if is_exact:  # the blocks' gradients are exchanged in a fixed order, and not by DDP's reducer
        if job.use_ddp:
            take_first_workers_tensors(algorithm)
        runner = BlockRunner(algorithm, config.exact_blocks, job.threads)
        train_iter = stack.enter_context(closing(runner)).train_iter
    elif job.use_ddp:
        algorithm.activate_ddp(rank, gradient_as_bucket_view=True)
        if config.reduce_scatter_gradients:
            stack.enter_context(no_sync(algorithm))

    so_far = (saved.iteration, environment.env_steps, saved.schedule_steps) if saved else ()
    horizon = find_horizon(config, environment.total_slots, *so_far)
    if saved:
        announce_resume(saved, horizon, algorithm, is_exact)
    writer = progress = None
    with patiently("the run folder to be opened"):
        if rank == 0:
            _warn_of_settings(config)
            writer = stack.enter_context(
                closing(_open_folder(job, config, algorithm, saved, horizon))
            )
            progress = stack.enter_context(closing(Progress(horizon.last_step)))
    reporter = Reporter(algorithm, environment, recipe.info_keys, writer, progress)
    if saved:
        reporter.load_state_dict(saved.reporter_state)
        reporter.save_model(force=True)  # the file may be from after the checkpoint
    evaluator = Evaluator(config, recipe, job.seed, algorithm)
    checkpointer = Checkpointer(job.folder, config, horizon, algorithm, reporter)
    profiler = (
        stack.enter_context(closing(Profiler(job.folder, algorithm))) if job.profile else None
    )
    parts = reporter, evaluator, checkpointer, profiler
    with stopwatch.running():
        run_loop(config, horizon, algorithm, train_iter, *parts, stop)
    reporter.warn_of_unseen_keys()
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
        fractions(reporter.split),
    )


def _open_folder(
    job: Job, config: TrainerConfig, algorithm: Algorithm, saved: SavedRun | None, horizon: Horizon
) -> RunWriter:
    if saved:
        saved.keep_later_results(job.folder)
    elif has_trained(job.folder):
        _log.info("The run had no checkpoint yet, and starts again from the beginning.")
    iteration = saved.iteration if saved else 0
    if not horizon.is_reached(iteration):  # else config.gin must go on describing what was done
        origin = {"init_from": str(job.init_from.resolve())} if job.init_from else {}
        record_start(
            job.folder, job.config_text, job.seed, job.devices, iteration=iteration, **origin
        )
    environment = algorithm._attached().environment
    spaces = environment.observation_space, environment.action_space
    lengths = saved.reporter_state["files"] if saved else None
    return RunWriter(job.folder, algorithm, spaces, config.summarize_grads_and_vars, lengths)


def _ready_algorithm(
    job: Job, config: TrainerConfig, environment: Environment, saved: SavedRun | None
) -> Algorithm:
    spaces = environment.observation_space, environment.action_space
    algorithm = build_algorithm(config, *spaces, job.seed)
    plan = plan_batches(config, algorithm, environment)
    if saved:
        saved.load_model(algorithm)
    elif job.init_from:
        take_weights(algorithm, job.init_from)
    algorithm.to(environment.device)
    seed_global_generators(job.seed, "training", environment.slots.start)
    with without_global_draws(environment.device) if config.exact_blocks else nullcontext():
        if saved:
            rollout = saved.rollout(algorithm, environment, plan, job.seed)
        else:
            state = algorithm._placed_initial_state(len(environment.slots))
            rollout = Rollout(environment, job.seed, state)
    partition = Partition(config.reduce_scatter_gradients, exact=config.exact_blocks > 0)
    algorithm._attach(rollout, plan, partition if config.partition_optimizer else None)
    assert algorithm._learner is not None
    if pace := plan_pace(config, algorithm, plan, environment.total_slots, job.folder):
        algorithm._learner.set_pace(pace)
    if saved:
        saved.load_rest(algorithm, job.seed)
    return algorithm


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


def _warn_of_settings(config: TrainerConfig) -> None:
    if warning := elastic_warning():
        _log.warning("%s", warning)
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
