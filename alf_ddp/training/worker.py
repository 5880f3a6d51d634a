"""One worker's part of a run. Training without DDP is the case of one worker."""

import logging
import math
import shlex
from collections.abc import Callable
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch

from alf_ddp import run_folder
from alf_ddp.distributed import collectives
from alf_ddp.distributed.blocks import owned
from alf_ddp.distributed.checkpoints import CheckpointFolder
from alf_ddp.distributed.collectives import patiently
from alf_ddp.distributed.group import elastic_warning
from alf_ddp.distributed.hardware import keep_freed_memory
from alf_ddp.distributed.processes import StopRequest, deferred_signals
from alf_ddp.distributed.stopwatch import stopwatch
from alf_ddp.engine.engine import Engine
from alf_ddp.engine.exact import repeatable_kernels, without_global_draws
from alf_ddp.engine.execution import compiler_lack
from alf_ddp.environments import EnvironmentRecipe
from alf_ddp.environments.batched import open_environment
from alf_ddp.environments.environment import Environment, closing_environment
from alf_ddp.environments.global_state import GlobalState
from alf_ddp.errors import InputError, Interrupted, TrainingError, describe
from alf_ddp.networks.observation_format import Reading
from alf_ddp.randomness import seed_global_generators
from alf_ddp.storage.checkpoints import SavedRun
from alf_ddp.storage.folder import Description, has_trained, read_description, record_start
from alf_ddp.storage.model_file import read_model, take_weights
from alf_ddp.storage.writer import RunWriter
from alf_ddp.torch_internals import missing_names_warning
from alf_ddp.training.build import build_algorithm, has_schedule, make_plan
from alf_ddp.training.config import TrainerConfig
from alf_ddp.training.config_file import changes, possible_changes
from alf_ddp.training.console import Progress, worker_log
from alf_ddp.training.evaluation import Evaluator
from alf_ddp.training.observations import PixelWatch, announce
from alf_ddp.training.profiler import Profiler, fractions, split_line
from alf_ddp.training.reporter import Reporter
from alf_ddp.training.trainer import Horizon, RunResult, find_horizon, run_loop, stored_result

_log = logging.getLogger(__name__)

_SET_UP_SECONDS = 15  # how uneven set-up may be, even with a shorter collective timeout

Settings = tuple[TrainerConfig, EnvironmentRecipe]


@dataclass(frozen=True)
class Job:
    """A run that has been checked and given its folder."""

    settings: Callable[[], Settings]
    description: Description
    folder: Path
    devices: list[str]  # by global rank
    threads: int
    timeout: float
    config_text: str
    init_from: Path | None
    use_ddp: bool
    global_state: GlobalState | None = None
    profile: bool = False
    allows_change: bool = False

    @property
    def seed(self) -> int:
        return self.description.seed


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
    with patiently("the other workers to set up", limit=math.inf if checkpoint else patience):
        if job.global_state:
            job.global_state.restore()
        config, recipe = job.settings()
        saved = SavedRun(checkpoint) if checkpoint else None
    so_far = (saved.iteration, saved.env_steps, saved.schedule_steps) if saved else ()
    horizon = find_horizon(config, recipe.num_parallel_environments, *so_far)
    if saved and horizon.is_reached(saved.iteration):
        is_incomplete = collectives.on_first_worker(
            "the folder", lambda: _is_incomplete(job, saved)
        )
        _log.info("The run has reached its limit already. To go on, raise the limit.")
        if not is_incomplete:
            return stored_result(job.folder, saved)
    with patiently("the other workers to set up", limit=patience):
        slots = owned(recipe.num_parallel_environments, rank, workers, config.exact_blocks)
        _log.info("Training into %s with %s", job.folder, _layout(job))
        _log.info("Worker %d has slots %s on %s", rank, slots, device, extra={"console": False})
        seed_global_generators(job.seed, "environments", slots.start)
        dtype, is_exact = getattr(torch, config.dtype), config.exact_blocks > 0
        environment = open_environment(recipe, job.seed, slots, device, dtype, exact=is_exact)
        stack.enter_context(closing_environment(environment))
    stack.enter_context(repeatable_kernels(device, is_exact))
    lack = _others_compiler_lack(config, device)
    # Playing episodes again, and starting a compiler, take times that differ between workers.
    limit = math.inf if checkpoint or config.compile else patience
    with patiently("the other workers to get ready", limit):
        engine, reading = _ready_engine(job, config, environment, saved, lack)
        stack.enter_context(closing(engine))
    if job.use_ddp:
        engine.distribute()
    algorithm = engine.algorithm

    if saved and not horizon.is_reached(saved.iteration):
        _announce_resume(saved, horizon, engine)
    writer = progress = None
    with patiently("the run folder to be opened"):
        if rank == 0:
            announce(reading, config.normalize_observations)
            _warn_of_settings(config)
            if job.init_from and not saved:
                _warn_of_origin(job.init_from, job.description)
            writer = stack.enter_context(closing(_open_folder(job, engine, saved, horizon)))
            progress = stack.enter_context(closing(Progress(horizon.last_step)))
    reporter = Reporter(engine, recipe.info_keys, writer, progress)
    if saved:
        reporter.load_state_dict(saved.reporter_state)
        reporter.save_model(force=True)  # the file may be from after the checkpoint
    evaluator, pixels = Evaluator(config, recipe, job.seed, engine), PixelWatch(reading)
    profiler = (
        stack.enter_context(closing(Profiler(job.folder, algorithm))) if job.profile else None
    )
    with stopwatch.running():
        run_loop(job.folder, config, horizon, engine, reporter, evaluator, profiler, pixels, stop)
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


def _others_compiler_lack(config: TrainerConfig, device: torch.device) -> str | None:
    """All workers must round alike, so none is native if one cannot be."""
    may_be_native = device.type == "cpu" and config.record_steps and config.native is not False
    if collectives.world_size() == 1 or not may_be_native:
        return None
    lacks = collectives.on_each_worker("the other workers' compilers", compiler_lack, InputError)
    return next(filter(None, lacks), None)


def _ready_engine(
    job: Job,
    config: TrainerConfig,
    environment: Environment,
    saved: SavedRun | None,
    lack: str | None,
) -> tuple[Engine, Reading]:
    spaces = environment.observation_space, environment.action_space
    rules = job.description.observation_rules
    algorithm, reading = build_algorithm(config, spaces, job.seed, rules)
    plan = make_plan(config, algorithm, environment.total_slots)
    if saved:
        saved.load_model(algorithm)
    elif job.init_from:
        take_weights(algorithm, job.init_from)
    algorithm.to(environment.device)
    seed_global_generators(job.seed, "training", environment.slots.start)
    with without_global_draws(environment.device) if config.exact_blocks else nullcontext():
        options = job.threads, job.folder, saved.was_native if saved else None, lack
        engine = Engine(algorithm, environment, plan, job.seed, *options)
        saved.load_engine(engine) if saved else engine.start()
    if saved:
        saved.load_generators(engine, job.seed)
    return engine, reading


def _is_incomplete(job: Job, saved: SavedRun) -> bool:
    """Whether a run at its limit lacks what these very settings can make from its checkpoint."""
    if (job.folder / run_folder.DESCRIPTION).exists():
        doubts = possible_changes(job.folder, job.description)
        if doubts and not job.allows_change:
            raise InputError(
                f"{job.folder} holds a finished run, and this would change {'; '.join(doubts)}. "
                "To take that run as it is, add --allow_config_change; for a new run, choose "
                "another --root_dir."
            )
        if doubts or changes(job.folder, job.description):
            return False
    try:
        read_model(job.folder)
    except InputError:
        return True
    return bool(saved.reporter_state.get("owes_evaluation"))


def _announce_resume(saved: SavedRun, horizon: Horizon, engine: Engine) -> None:
    """Every worker calls this, and rank 0 speaks for all."""
    restarted = sum(collectives.all_gather(len(engine.restarted), "the other workers' episodes"))
    is_exact = engine.plan.exact_blocks and saved.was_exact and saved.has_slots
    if restarted and is_exact:
        raise InputError(
            f"{restarted} open episodes could not be brought back, so the run cannot go on exactly:"
            " the environment does not repeat from a seed, has changed, has very long episodes, "
            "or remembers earlier ones without a state_dict. To go on with new episodes, set "
            "TrainerConfig.exact_blocks = 0, with --allow_config_change."
        )
    if collectives.rank() != 0:
        return
    steps = engine.environment.env_steps
    _log.info("Resuming after iteration %d, at %s steps", saved.iteration, f"{steps:,}")
    if restarted and saved.has_slots:
        _log.warning(
            "%d of %d open episodes could not be brought back, as happens with Atari outside exact "
            "mode, and with environments that do not repeat from a seed, or remember earlier "
            "episodes without a state_dict. They count as cut short, and new ones "
            "start, so this run will differ from an unbroken one.",
            restarted,
            engine.environment.total_slots,
        )
    if (horizon.last_step or 0) > (horizon.schedule_steps or 0) and has_schedule(engine.algorithm):
        _log.warning(
            "Schedules keep their first horizon, and stay at their end from step %s on. A "
            "learning rate may then be 0; to set another, use --allow_config_change.",
            f"{horizon.schedule_steps:,}",
        )


def _open_folder(job: Job, engine: Engine, saved: SavedRun | None, horizon: Horizon) -> RunWriter:
    folder, text, iteration = job.folder, job.config_text, saved.iteration if saved else 0
    if saved:
        saved.keep_later_results(folder)
    elif has_trained(folder):
        _log.info("The run had no checkpoint yet, and starts again from the beginning.")
    if not horizon.is_reached(iteration):  # else config.gin must go on describing what was done
        start = {"workers": len(job.devices), "devices": job.devices, "iteration": iteration}
        start["execution"] = engine.execution.describe()
        if job.init_from:
            start["init_from"] = str(job.init_from.resolve())
        if (folder / run_folder.DESCRIPTION).exists() and (
            changed := changes(folder, job.description)
        ):
            start["changes"] = changed
        if saved and (folder / run_folder.DESCRIPTION).exists():
            for change in possible_changes(folder, job.description):
                _log.warning("Since the last start, this has changed: %s.", change)
        record_start(folder, text, job.description, **start)
    lengths = saved.reporter_state["files"] if saved else None
    histograms = engine.plan.summarize_grads_and_vars
    return RunWriter(folder, engine.algorithm, engine.environment, histograms, lengths)


def _warn_of_settings(config: TrainerConfig) -> None:
    for warning in filter(None, [elastic_warning(), missing_names_warning()]):
        _log.warning("%s", warning)
    for name in ("eval_interval", "num_eval_episodes"):
        if not config.evaluate and getattr(config, name) != getattr(TrainerConfig, name):
            _log.warning(
                "TrainerConfig.%s has no effect unless TrainerConfig.evaluate is on.", name
            )


def _warn_of_origin(origin: Path, now: Description) -> None:
    """Weights that are given observations on another scale are of little use."""
    setting = "TrainerConfig.observation_format"
    formats = [x.settings.get(setting, "None") for x in (read_description(origin), now)]
    if formats[0] != formats[1]:
        _log.warning("%s was trained with %s = %s, and this run has %s.", origin, setting, *formats)
    if names := " and ".join(read_model(origin).wrapper_state):
        _log.warning("%s was trained behind %s, whose memory starts anew here.", origin, names)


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
