"""Builds a worker's engine, and starts it or brings it back from a checkpoint."""

import logging
from typing import NamedTuple

import torch

from alf_ddp.algorithms import Algorithm
from alf_ddp.algorithms.groups import algorithms_by_group
from alf_ddp.algorithms.teacher import load_teachers
from alf_ddp.common.randomness import seed_global_generators
from alf_ddp.distributed import collectives
from alf_ddp.distributed.consistency import cpu_kind, different_cpus
from alf_ddp.engine.block_choice import OFF, BlockChoice
from alf_ddp.engine.engine import Engine
from alf_ddp.engine.execution import has_much_arithmetic, is_large
from alf_ddp.engine.settings import find_sizes
from alf_ddp.environments.agent_rows import rows_by_group
from alf_ddp.environments.environment import Environment
from alf_ddp.errors import InputError, printable
from alf_ddp.networks.observation_format import Reading
from alf_ddp.recording.backends.native.library import compiler_lack
from alf_ddp.storage.checkpoints import SavedRun
from alf_ddp.storage.model_file import initial_checksums
from alf_ddp.training.build import build_algorithm, has_schedule
from alf_ddp.training.changes import (
    Outdated,
    find_outdated,
)
from alf_ddp.training.config import TrainerConfig
from alf_ddp.training.horizon import Horizon
from alf_ddp.training.launch.job import Job
from alf_ddp.training.transfer import Target, kept_sentence, resume_weights, start_from

_log = logging.getLogger(__name__)

_SLOTS_FOR_THREADS = 1024  # from here on, a batched simulator may gain by torch's threads
# Parameters times rows. On less, torch's threads gain little, and lose much on a busy machine.
_WORK_FOR_THREADS = 10**8


class Ready(NamedTuple):
    """A worker's engine, started or resumed.

    Attributes:
        initial: the `initial_checksums` of its algorithm.
        outdated: what the checkpoint held that no longer fits the run.
        taken: a message that says which stored weights were loaded, and which start anew.
    """

    engine: Engine
    readings: dict[str, Reading]
    initial: dict[str, int]
    outdated: Outdated
    taken: str


def others_compiler_lack(config: TrainerConfig, device: torch.device) -> str | None:
    """Returns why some worker cannot run native code, or None.

    All workers must round alike, so none runs native code if one of them cannot.
    """
    may_be_native = device.type == "cpu" and config.record_steps and config.native is not False
    if collectives.world_size() == 1 or not may_be_native:
        return None
    lacks = collectives.on_each_worker("the other workers' compilers", compiler_lack, InputError)
    return next(filter(None, lacks), None)


def get_ready(
    job: Job,
    config: TrainerConfig,
    environment: Environment,
    saved: SavedRun | None,
    lack: str | None,
) -> Ready:
    spaces = environment.observation_space, environment.action_space
    rules = job.description.observation_rules
    algorithm, readings = build_algorithm(config, spaces, job.seed, rules)
    initial, target = (
        initial_checksums(algorithm),
        Target(algorithm, spaces, job.seed, config, rules),
    )
    earlier = (saved and saved.description) or job.description
    outdated, taken = find_outdated(earlier, job.description), ""
    if saved:
        restarts_returns = bool(outdated.reward_scale)
        kept = resume_weights(saved.model(), earlier, target, saved.path, restarts_returns)
        taken = kept_sentence(kept).strip()
    elif job.origin:
        taken = start_from(job.origin, target)
        environment.take_over(job.origin.read().wrapper_state)
    algorithm.to(environment.device)
    load_teachers(algorithm, spaces)
    seed_global_generators(job.seed, "training", environment.slots.start)
    threads = _torchs_threads(job, config, algorithm, environment)
    torch.set_num_threads(min(threads, torch.get_num_threads()))  # fixed blocks have left it one
    engine = Engine(
        algorithm,
        environment,
        config,
        seed=job.seed,
        blocks=job.blocks.in_use,
        threads=threads,
        folder=job.folder,
        saved=saved.engine_state if saved else None,
        others_lack=lack,
    )
    if saved:
        environment.has_new_task = bool(outdated.episodes)
        saved.load_engine(
            engine, keeps_replay=not outdated.replay, keeps_reward_scale=not outdated.reward_scale
        )
        saved.load_generators(engine, job.seed)
    else:
        engine.start()
    return Ready(engine, readings, initial, outdated, taken)


def _torchs_threads(
    job: Job, config: TrainerConfig, algorithm: Algorithm, environment: Environment
) -> int:
    """Returns the number of threads for torch's kernels. Native code gets all of the worker's."""
    gains = len(environment.slots) >= _SLOTS_FOR_THREADS
    rows_of = rows_by_group(environment)
    for group, own in algorithms_by_group(algorithm).items():
        sizes = find_sizes(config, own, rows_of[group].total_rows)
        rows = (sizes.minibatch * sizes.length or sizes.base_batch) // collectives.world_size()
        gains = gains or has_much_arithmetic(own, rows, _WORK_FOR_THREADS)
    return job.threads if gains or job.placement.threads_per_worker else 1


def settle_blocks(choice: BlockChoice, engine: Engine, saved: SavedRun | None) -> None:
    """Gives up the blocks if the workers or an earlier start rule them out, and says so."""
    is_asked_for = bool(engine.settings.exact_blocks)
    reason = saved.why_merged if saved else None
    if any(is_large(x.algorithm) and not x.execution.is_native for x in engine.learners.values()):
        reason = reason or "its large networks have no native code, and need torch's threads"
    kinds = collectives.all_gather(cpu_kind(), "the other workers' CPUs")
    if len(set(kinds)) > 1 and engine.environment.device.type == "cpu":
        if is_asked_for:
            raise InputError(f"{different_cpus(kinds).removesuffix('.')}, {OFF}.")
        _log.warning("%s", different_cpus(kinds))
        reason = "its workers have different kinds of CPU"
    if choice.in_use and reason and not is_asked_for:
        engine.merge_blocks(reason)
    else:
        _log.info("%s", choice.describe())


def announce_resume(saved: SavedRun, horizon: Horizon, ready: Ready) -> None:
    """Every worker calls this, and rank 0 speaks for all."""
    engine, outdated = ready.engine, ready.outdated
    restarted = sum(collectives.all_gather(len(engine.restarted), "the other workers' episodes"))
    is_exact = engine.settings.exact_blocks and saved.was_exact and saved.has_slots
    if restarted and is_exact and not outdated.reward_scale:
        raise InputError(
            f"{restarted} open episodes could not be brought back, so the run cannot go on "
            "exactly: the environment does not repeat from a seed, has changed, has very long "
            "episodes, or remembers earlier episodes and has no state_dict. To go on with new "
            "episodes, set TrainerConfig.exact_blocks = 0, with --allow_config_change."
        )
    if collectives.rank() != 0:
        return
    steps = engine.environment.env_steps
    _log.info("Resuming after iteration %d, at %s steps", saved.iteration, f"{steps:,}")
    if ready.taken:
        _log.info("%s", ready.taken)
    has_replay = any(learner.sizes.replay for learner in engine.learners.values())
    if outdated.replay and has_replay and saved.has_slots:
        _log.warning("Replay starts empty, since this changed %s.", printable(outdated.replay[0]))
    if engine.environment.is_robot:
        _log.info(
            "The simulator starts new episodes, since a checkpoint does not hold its physics."
        )
    elif restarted and saved.has_slots and not outdated.episodes:
        _log.warning(
            "%d of %d open episodes could not be brought back, as happens with environments "
            "that do not repeat from a seed, or remember earlier episodes without a state_dict. "
            "They count as cut short, and new ones "
            "start, so this run will differ from an unbroken one.",
            restarted,
            engine.environment.total_slots,
        )
    if not has_schedule(engine.algorithm, engine.settings):
        return
    if horizon.schedule_steps != saved.schedule_steps:
        _log.info(
            "The schedules now end at step %s, and go on from the values that this new end gives "
            "them.",
            f"{horizon.schedule_steps:,}",
        )
    elif (horizon.last_step or 0) > (horizon.schedule_steps or 0):
        _log.info("The schedules stay at their end from step %s on.", f"{horizon.schedule_steps:,}")
