"""One worker's part of a run. Training without DDP is the case of one worker."""

import logging
import math
import shlex
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from alf_ddp.common import run_folder
from alf_ddp.common.randomness import seed_global_generators
from alf_ddp.common.stopwatch import stopwatch
from alf_ddp.common.torch_internals import missing_names_warning
from alf_ddp.distributed import collectives
from alf_ddp.distributed.blocks import owned, slots_of_blocks
from alf_ddp.distributed.checkpoint_folder import CheckpointFolder
from alf_ddp.distributed.collectives import patiently
from alf_ddp.distributed.processes.cores import keep_freed_memory, spinning_briefly
from alf_ddp.distributed.processes.group import elastic_warning, second_group
from alf_ddp.distributed.processes.hardware import using_tf32
from alf_ddp.distributed.processes.signals import StopRequest, deferred_signals
from alf_ddp.distributed.stop_vote import StopVote
from alf_ddp.engine.block_choice import repeatable_kernels
from alf_ddp.engine.engine import Engine
from alf_ddp.environments import EnvironmentRecipe
from alf_ddp.environments.backends.batched import open_environment
from alf_ddp.environments.backends.interface import SUCCESS_KEYS
from alf_ddp.environments.environment import Environment, closing_environment
from alf_ddp.errors import InputError, Interrupted, TrainingError, describe
from alf_ddp.recording.backends.native.queue import using_threads
from alf_ddp.storage.checkpoints import SavedRun, save_checkpoint
from alf_ddp.storage.folder import (
    Description,
    amend_start,
    has_trained,
    read_description,
    record_start,
)
from alf_ddp.storage.model_file import read_model
from alf_ddp.storage.writer import RunWriter
from alf_ddp.training.callbacks.best_model import BestModel
from alf_ddp.training.callbacks.callback import overrides
from alf_ddp.training.callbacks.drift import DriftWatch
from alf_ddp.training.callbacks.health import HealthWatch
from alf_ddp.training.callbacks.observations import PixelWatch, announce
from alf_ddp.training.callbacks.runner import CallbackRunner, Run, UsersState
from alf_ddp.training.callbacks.trackers import Tracker
from alf_ddp.training.changes import (
    changes,
    possible_changes,
    stop_conditions,
)
from alf_ddp.training.config import TrainerConfig
from alf_ddp.training.horizon import Horizon, find_horizon, with_rates_above_zero
from alf_ddp.training.launch.job import Job, Settings
from alf_ddp.training.launch.set_up import (
    Ready,
    announce_resume,
    get_ready,
    others_compiler_lack,
    settle_blocks,
)
from alf_ddp.training.reporting.console import Progress, closing_line, worker_log
from alf_ddp.training.reporting.evaluation import Evaluator
from alf_ddp.training.reporting.profiler import Profiler, fractions, split_line
from alf_ddp.training.reporting.reporter import Reporter, stored_average_return
from alf_ddp.training.result import RunResult
from alf_ddp.training.trainer import Trainer

_log = logging.getLogger(__name__)

_SET_UP_SECONDS = 15  # how uneven set-up may be, even with a shorter collective timeout


class Outcome(NamedTuple):
    """What a worker returns.

    `callback_states` lets a caller in another process update its own callbacks, which have not run.
    """

    result: RunResult
    callback_states: dict[str, Any]


def work(job: Job, simulator: Environment | None = None) -> Outcome:
    """`simulator` is this worker's environment, if the job's checks have opened it already."""
    rank = collectives.rank()
    log = job.folder / run_folder.LOGS / f"worker-{rank}.log"
    log.parent.mkdir(exist_ok=True)
    with deferred_signals() as stop, worker_log(log, rank, job.in_group):
        try:
            with ExitStack() as stack:
                outcome = _train(job, simulator, stop, stack)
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
        if split := outcome.result.time_split:
            _log.info("%s", split_line(split, len(job.devices)))
        _log.info("%s Results: %s", closing_line(outcome.result), job.folder)
        return outcome


def _train(job: Job, simulator: Environment | None, stop: StopRequest, stack: ExitStack) -> Outcome:
    rank, workers = collectives.rank(), collectives.world_size()
    device = torch.device(job.devices[rank])
    if device.type == "cuda":
        torch.cuda.set_device(device)
    stack.callback(torch.set_num_threads, torch.get_num_threads())
    torch.set_num_threads(job.threads)
    stack.enter_context(using_threads(job.threads))
    keep_freed_memory()

    checkpoint = CheckpointFolder(job.folder / run_folder.CHECKPOINTS).latest()
    patience = max(job.placement.collective_timeout, _SET_UP_SECONDS)
    with patiently("the other workers to set up", limit=math.inf if checkpoint else patience):
        if job.global_state:
            job.global_state.restore()
        config, recipe = job.settings()
        recipe = _with_success(config, recipe)
        saved = SavedRun(checkpoint, job.folder) if checkpoint else None
    so_far = (saved.iteration, saved.env_steps, saved.schedule_steps) if saved else ()
    horizon = find_horizon(config, recipe.num_parallel_environments, *so_far)
    if saved and (stopped_by := _standing_stop(job, config, saved)):
        horizon = replace(horizon, last_iteration=saved.iteration, last_step=saved.env_steps)
    if saved and horizon.is_reached(saved.iteration):
        is_incomplete = collectives.on_first_worker(
            "the folder", lambda: _is_incomplete(job, saved)
        )
        if stopped_by:
            _log.info("%s has ended the run. To go on, remove it, or raise the limit.", stopped_by)
        else:
            _log.info("The run has reached its limit already. To go on, raise the limit.")
        if not is_incomplete:
            return _stored_outcome(job, config, saved, stopped_by)
    with patiently("the other workers to set up", limit=patience):
        slots = owned(recipe.num_parallel_environments, rank, workers, job.blocks.in_use)
        _log.info("Training into %s with %s", job.folder, _layout(job))
        if job.why_cpu:
            _log.info("The run leaves the GPU unused, since %s.", job.why_cpu)
        _log.info("Worker %d has slots %s on %s", rank, slots, device, extra={"console": False})
        seed_global_generators(job.seed, "environments", slots.start)
        dtype = getattr(torch, config.dtype)
        blocks = slots_of_blocks(recipe.num_parallel_environments, job.blocks.in_use)
        environment = simulator or open_environment(
            recipe, job.seed, slots, device, dtype, blocks=blocks
        )
        stack.enter_context(closing_environment(environment))
    stack.enter_context(repeatable_kernels(device, is_exact=job.blocks.in_use > 0))
    stack.enter_context(using_tf32(config.tf32))
    lack = others_compiler_lack(config, device)
    # Playing episodes again, and starting a compiler, take times that differ between workers.
    limit = math.inf if checkpoint or config.compile else patience
    with patiently("the other workers to get ready", limit):
        ready = get_ready(job, config, environment, saved, lack)
        engine = ready.engine
    settle_blocks(job.blocks, engine, saved)
    stack.enter_context(spinning_briefly(torch.get_num_threads()))
    if job.use_ddp:
        engine.distribute()
    if saved and not horizon.is_reached(saved.iteration):
        horizon = with_rates_above_zero(horizon, config, engine.algorithm)
        announce_resume(saved, horizon, ready)
    return _run_loop(job, (config, recipe), horizon, ready, saved, stop, stack)


def _run_loop(
    job: Job,
    settings: Settings,
    horizon: Horizon,
    ready: Ready,
    saved: SavedRun | None,
    signals: StopRequest,
    stack: ExitStack,
) -> Outcome:
    """Gives the trainer its collaborators, and lets it train."""
    (config, recipe), folder = settings, job.folder
    engine, readings, algorithm = ready.engine, ready.readings, ready.engine.algorithm
    writer = progress = None
    with patiently("the run folder to be opened"):
        if collectives.rank() == 0:
            for group, reading in readings.items():
                announce(reading, group, config.normalize_observations)
            _warn_of_settings(config, engine)
            if job.origin and not saved:
                _log.info("%s", ready.taken)
                _warn_of_origin(job.origin.folder, job.description)
            writer = stack.enter_context(closing(_open_folder(job, ready, saved, horizon)))
            progress = stack.enter_context(closing(Progress(horizon.last_step, job.in_group)))
    expected_keys = [
        x for x in recipe.info_keys if not (config.her_proportion and x in SUCCESS_KEYS)
    ]
    reporter = Reporter(engine, expected_keys, writer, progress)
    drift = DriftWatch(
        algorithm,
        refuses_draws=bool(config.exact_blocks),
        has_blocks=engine.blocks.count > 0,
        expects_draws=engine.environment.is_robot,
    )
    learners, starts_trained = engine.learners.items(), job.origin is not None
    own = [
        drift,
        *(PixelWatch(readings[group], learner) for group, learner in learners),
        reporter,
        *(HealthWatch(learner, group, reporter, starts_trained) for group, learner in learners),
        BestModel(folder, writer, config.best_metric),
    ]
    if job.placement.profile:
        own.append(Profiler(folder, algorithm, reporter.off_the_clock))
    timeout, vote = job.placement.collective_timeout, StopVote(config.checkpoint_interval, signals)
    heartbeats = stack.enter_context(second_group(timeout)) if config.callbacks else None
    callbacks = CallbackRunner(own, config.callbacks, vote, heartbeats)
    stack.enter_context(closing(callbacks))
    if saved:
        reporter.resume(saved.reporter_state, keeps_episodes=not ready.outdated.episodes)
        reporter.save_model(force=True)  # the file may be from after the checkpoint
        callbacks.load_state_dict(saved.callbacks_state)
    earlier_stop = _standing_stop(job, config, saved)

    def save() -> None:
        drift.check()
        reporter.save_model(force=True)
        stop = None
        if name := earlier_stop or callbacks.stopped_by:
            stop = {"by": name, "under": stop_conditions(job.description.settings, name)}
            if writer:
                amend_start(folder, stopped_by=name)
        save_checkpoint(
            folder,
            engine,
            keep=config.num_checkpoints,
            description=job.description,
            initial=ready.initial,
            schedule_steps=horizon.schedule_steps,
            reporter=reporter.saved_state(),
            callbacks=callbacks.state_dict,
            stop=stop,
        )
        vote.note_save()

    evaluator = Evaluator(
        config, _with_success(config, config.eval_environment or recipe), job.seed, engine
    )
    run = Run(folder, config, engine, reporter, evaluator, callbacks)
    run.has_new_task = bool(ready.outdated.scores)
    with stopwatch.running():
        Trainer(run, horizon, engine, reporter, evaluator, callbacks, save, vote, signals).train()
    stopped_by = earlier_stop or callbacks.stopped_by
    if run.is_chief and not algorithm.num_updates and not stopped_by:
        _log.warning(
            "The run ended before its first update. To learn, make it longer, or lower "
            "TrainerConfig.initial_collect_steps or mini_batch_length."
        )
    totals = run.iteration, run.env_steps, reporter.seconds, reporter.average_return
    result = RunResult(folder, *totals, fractions(reporter.split), stopped_by)
    return Outcome(result, callbacks.users_state.state_dict())


def _with_success(config: TrainerConfig, recipe: EnvironmentRecipe) -> EnvironmentRecipe:
    """A task with goals is judged by its success rate."""
    if not config.her_proportion:
        return recipe
    return replace(recipe, info_keys=tuple(dict.fromkeys([*recipe.info_keys, *SUCCESS_KEYS])))


def _standing_stop(job: Job, config: TrainerConfig, saved: SavedRun | None) -> str | None:
    """The callback that has ended the run, unless it or the limits have changed since."""
    if not (saved and saved.stop):
        return None
    name: str = saved.stop["by"]
    is_there = any(type(each).__name__ == name for each in config.callbacks)
    under = (saved.description.settings if saved.description else {}) | saved.stop["under"]
    is_same = stop_conditions(under, name) == stop_conditions(job.description.settings, name)
    return name if is_there and is_same else None


def _stored_outcome(
    job: Job, config: TrainerConfig, saved: SavedRun, stopped_by: str | None
) -> Outcome:
    state, users = saved.reporter_state, UsersState(config.callbacks)
    users.load_state_dict(saved.callbacks_state)
    with patiently("the trackers"):
        for each in config.callbacks:
            if isinstance(each, Tracker) and collectives.rank() == 0:
                each.catch_up(job.folder, saved.env_steps)
    totals = saved.iteration, saved.env_steps, state["seconds"], stored_average_return(state)
    return Outcome(RunResult(job.folder, *totals, stopped_by=stopped_by), users.state_dict())


def _is_incomplete(job: Job, saved: SavedRun) -> bool:
    """Whether a run at its limit lacks what these very settings can make from its checkpoint."""
    if (job.folder / run_folder.DESCRIPTION).exists():
        doubts = possible_changes(job.folder, job.description)
        if doubts and not job.placement.allow_config_change:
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


def _open_folder(job: Job, ready: Ready, saved: SavedRun | None, horizon: Horizon) -> RunWriter:
    engine = ready.engine
    folder, text, iteration = job.folder, job.config_text, saved.iteration if saved else 0
    if saved:
        saved.keep_later_results(folder)
    elif has_trained(folder):
        _log.info("The run had no checkpoint yet, and starts again from the beginning.")
    if not horizon.is_reached(iteration):  # else config.gin must go on describing what was done
        start = {"workers": len(job.devices), "devices": job.devices, "iteration": iteration}
        start["execution"] = engine.describe_execution()
        if job.origin:
            start |= job.origin.for_start()
        if (folder / run_folder.DESCRIPTION).exists() and (
            changed := changes(folder, job.description)
        ):
            start["changes"] = changed
        if saved and (folder / run_folder.DESCRIPTION).exists():
            for change in possible_changes(folder, job.description):
                _log.warning("Since the last start, this has changed: %s.", change)
        record_start(folder, text, job.description, **start)
    lengths = saved.reporter_state["files"] if saved else None
    return RunWriter(folder, engine, ready.initial, lengths)


def _warn_of_settings(config: TrainerConfig, engine: Engine) -> None:
    learners = engine.learners.values()
    if config.burn_in_length and not any(learner.sizes.burn_in for learner in learners):
        _log.warning("TrainerConfig.burn_in_length has no effect without a recurrent network.")
    with_single_steps = [x.algorithm for x in learners if x.sizes.replay and x.sizes.length == 1]
    if any(getattr(algorithm, "td_lambda", None) for algorithm in with_single_steps):
        _log.warning("td_lambda has no effect while TrainerConfig.mini_batch_length is 1.")
    for warning in filter(None, [elastic_warning(), missing_names_warning()]):
        _log.warning("%s", warning)
    for each in () if config.evaluate else config.callbacks:
        if overrides(each, "on_evaluation"):
            name = type(each).__name__
            _log.warning("%s.on_evaluation needs TrainerConfig.evaluate = True.", name)
    for name in ("eval_interval", "num_eval_episodes", "best_metric"):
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


def _layout(job: Job) -> str:
    workers = f"{len(job.devices)} workers (DDP)" if len(job.devices) > 1 else "1 worker"
    threads = f"{job.threads} thread{'s' if job.threads > 1 else ''}"
    return f"{workers} on {', '.join(dict.fromkeys(job.devices))}, {threads} each, seed {job.seed}"
