"""Tries a run's parts together, to find bad input before the run has a folder or workers."""

from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from alf_ddp.algorithms.base import (
    Algorithm,
    OnPolicyAlgorithm,
    defines,
    initial_state,
    learns_through_unroll,
)
from alf_ddp.algorithms.groups import algorithms_by_group
from alf_ddp.algorithms.stored_opponent import StoredOpponent
from alf_ddp.algorithms.teacher import Teacher, load_teachers, weights_checksum
from alf_ddp.common.nests import tensors_in
from alf_ddp.common.randomness import seed_global_generators
from alf_ddp.common.tensor_trees import split_state
from alf_ddp.data.frames import observation_bytes
from alf_ddp.data.replay import replay_bytes
from alf_ddp.distributed.collectives import share
from alf_ddp.distributed.processes.cores import usable_memory
from alf_ddp.engine.block_choice import BlockChoice, choose_blocks
from alf_ddp.engine.execution import has_much_arithmetic
from alf_ddp.engine.self_play import frozen_copy
from alf_ddp.engine.settings import Sizes, check_agents, find_sizes, refuse_unread
from alf_ddp.environments import EnvironmentRecipe, TimeStep
from alf_ddp.environments.actions import any_legal_action
from alf_ddp.environments.agent_rows import Agents, AnyRows, rows_by_group
from alf_ddp.environments.agents.opponents import player_maker
from alf_ddp.environments.backends.batched import open_environment
from alf_ddp.environments.checks.space_changes import describe_space, require_spaces_of_training
from alf_ddp.environments.demonstrations import Demonstrations
from alf_ddp.environments.environment import Environment
from alf_ddp.environments.goals import Goals
from alf_ddp.environments.nested_spaces import ONLY_GROUP, split_mask
from alf_ddp.environments.recipe import is_native_atari
from alf_ddp.errors import InputError
from alf_ddp.optim.step import Optimizers
from alf_ddp.storage.model_file import Spaces
from alf_ddp.training.build import as_bad_input, build_algorithm, has_schedule
from alf_ddp.training.callbacks.bundled import BundledCallback
from alf_ddp.training.callbacks.runner import UsersState
from alf_ddp.training.config import TrainerConfig
from alf_ddp.training.hidden_settings import HiddenSettings
from alf_ddp.training.horizon import find_horizon, with_rates_above_zero
from alf_ddp.training.transfer import Origin, Target, start_from

_STEP_BYTES = 64  # the least that a step takes beside its observation
_TREE_BYTES = 32  # the most that a step takes in a sum tree
# The memory for one update from replay. An iteration draws all its minibatches at once.
_UPDATE_BYTES = 1000
# From here on `--device auto` takes a GPU. Both are estimates, which `make gpu` puts to the test.
_WORK_FOR_A_GPU = 2 * 10**7  # parameters times rows; a CPU's core takes about 2 ms to learn those
_SLOTS_FOR_A_GPU = 1024  # of a `@recordable` environment


class Findings(NamedTuple):
    """What `check_run` has learned.

    Attributes:
        hidden_settings: the settings that functions hide from config.gin.
        least_bytes: the memory that the run's replay buffer or unroll needs.
        prefers_cpu: whether the run could have a GPU, but is quicker on the CPU.
    """

    hidden_settings: dict[str, str]
    least_bytes: float
    blocks: BlockChoice
    prefers_cpu: bool


class KeptSimulator:
    """Makes a batched environment once, for the checks and then for the training.

    Some simulators can be made only once in a process, and many take minutes for it.
    """

    def __init__(self) -> None:
        self._environment: Environment | None = None

    def open(
        self, recipe: EnvironmentRecipe, seed: int, slots: range, device: str, dtype: torch.dtype
    ) -> Environment:
        """Opens the simulator as a worker with these `slots` and no fixed blocks would."""
        if self._environment is None or self._environment.device != torch.device(device):
            self.close()
            if device != "cpu":
                torch.cuda.set_device(device)
            seed_global_generators(seed, "environments", slots.start)
            self._environment = open_environment(recipe, seed, slots, device, dtype)
        return self._environment

    @property
    def for_training(self) -> Environment | None:
        """None if the worker must open its own. A `@recordable` one is made for each block."""
        environment = self._environment
        return None if environment is None or environment.recordable_simulators else environment

    def close(self) -> None:
        if self._environment is not None:
            _try_to_close(self._environment)
        self._environment = None


def check_run(
    config: TrainerConfig,
    recipe: EnvironmentRecipe,
    *,
    seed: int,
    worker: int,
    workers: int,
    local_workers: int,
    device: str,
    may_use_cpu: bool,
    origin: Origin | None,
    observation_rules: int,
    earlier_blocks: int | None,
    simulator: KeptSimulator,
) -> Findings:
    """Builds a few environments and the algorithm, to find bad settings early.

    Args:
        worker: the rank of this process; 0 for one that starts the workers.
        may_use_cpu: the run may leave `device` if it is too small to gain by a GPU.
        earlier_blocks: the number of blocks of the run that is resumed, or None for a new run.
    """
    slots, hidden = recipe.num_parallel_environments, HiddenSettings(config, recipe)
    if workers > slots:
        raise InputError(
            f"There are {workers} workers for {slots} environments, and each needs one. Use fewer "
            "workers, or raise create_environment.num_parallel_environments."
        )
    split_state(UsersState(config.callbacks).state_dict())  # refuses what no checkpoint can hold
    for callback in config.callbacks:
        if isinstance(callback, BundledCallback):
            callback.check(config, recipe)
    with ExitStack() as stack:
        with as_bad_input("The environment cannot be made"):
            if recipe.batched:
                own, dtype = share(slots, worker, workers), getattr(torch, config.dtype)
                environment = simulator.open(recipe, seed, own, device, dtype)
            else:
                environment = _open(config, recipe, seed, workers, stack)
        check_agents(config, environment.roster, has_opponent=recipe.opponent is not None)
        with as_bad_input("The algorithm cannot be made"), hidden.watching_constructors():
            both = environment.observation_space, environment.action_space
            algorithm, _ = build_algorithm(config, both, seed, observation_rules)
        with as_bad_input("The algorithm cannot be made"):
            for name, checksum in load_teachers(algorithm, both).items():
                hidden.note(f"the checksum of the weights of {name}", checksum)
            algorithms, rows = algorithms_by_group(algorithm), rows_by_group(environment)
            sizes = {x: find_sizes(config, algorithms[x], rows[x].total_rows) for x in algorithms}
        refuse_unread(config, algorithms.values())
        for own_algorithm in algorithms.values():
            _check_algorithm(config, own_algorithm)
            if environment.roster:
                _check_for_games(config, own_algorithm)
        if recipe.opponent and isinstance(stored := player_maker(recipe.opponent), StoredOpponent):
            name = "the checksum of the weights of create_environment.opponent"
            hidden.note(name, weights_checksum(stored.algorithm))
        is_small = all(
            _is_quicker_on_cpu(config, recipe, algorithms[x], sizes[x], environment) for x in sizes
        )
        prefers_cpu = may_use_cpu and device != "cpu" and is_small
        choices = [
            choose_blocks(
                settings=config,
                sizes=sizes[group],
                algorithm=algorithms[group],
                recipe=recipe,
                is_recordable=bool(environment.recordable_simulators),
                workers=workers,
                device="cpu" if prefers_cpu else device,
                earlier=earlier_blocks,
            )
            for group in algorithms
        ]
        blocks = min(choices, key=lambda choice: (choice.in_use, choice.chosen))
        if earlier_blocks is None:  # a resumed run's workers know where its schedules end
            with_rates_above_zero(find_horizon(config, slots), config, algorithm)
        if origin:
            start_from(origin, Target(algorithm, both, seed, config, observation_rules))
            with as_bad_input("The environment cannot be reset"):
                environment.take_over(origin.read().wrapper_state)
        if not environment.is_robot:  # otherwise each evaluation has a process of its own
            _check_eval_environment(config, both, seed, device)
        size = sum(
            _check_memory(algorithms[x], config, sizes[x], rows[x], local_workers / workers)
            for x in algorithms
        )
        # A trial would leave its traces in a simulator that goes on to train.
        if not is_native_atari(recipe) and environment is not simulator.for_training:
            _try_a_step(environment)
        if ONLY_GROUP in sizes:
            _check_replays_sources(config, sizes[ONLY_GROUP], recipe, environment)
    for group, own_algorithm in algorithms.items():
        hidden.note("the algorithm" + (group and f" of {group}"), type(own_algorithm))
    for name, space in zip(("observation", "action"), both, strict=True):
        hidden.note(f"the {name} space of create_environment", describe_space(space))
    return Findings(hidden.as_text(), size, blocks, prefers_cpu)


def _is_quicker_on_cpu(
    config: TrainerConfig,
    recipe: EnvironmentRecipe,
    algorithm: Algorithm,
    sizes: Sizes,
    environment: Environment,
) -> bool:
    """Whether launching kernels and waiting for actions would take longer than the arithmetic."""
    if config.compile or config.bfloat16 or config.tf32 or recipe.overlap:  # these ask for a GPU
        return False
    is_recordable = bool(environment.recordable_simulators)
    if recipe.batched and not (is_recordable and environment.total_slots < _SLOTS_FOR_A_GPU):
        return False
    rows = sizes.minibatch * sizes.length or sizes.base_batch
    return not has_much_arithmetic(algorithm, rows, least_work=_WORK_FOR_A_GPU)


def _open(
    config: TrainerConfig,
    recipe: EnvironmentRecipe,
    seed: int,
    workers: int,
    stack: ExitStack,
) -> Environment:
    """Opens two environments if a worker will have several, since some cannot share a process."""
    open_first = partial(open_environment, replace(recipe, overlap=False), seed)
    are_separate = not is_native_atari(recipe)
    count = 2 if are_separate and recipe.num_parallel_environments > workers else 1
    environment = open_first(range(count), "cpu", getattr(torch, config.dtype))
    stack.callback(_try_to_close, environment)
    if are_separate and config.evaluate and count == 1:
        open_first(range(1), evaluation={}).close()
    return environment


def _check_eval_environment(config: TrainerConfig, both: Spaces, seed: int, device: str) -> None:
    if (recipe := config.eval_environment) is None:
        return
    place = device if recipe.batched else "cpu", getattr(torch, config.dtype)
    with as_bad_input("TrainerConfig.eval_environment cannot be made"):
        environment = open_environment(recipe, seed, range(1), *place, evaluation={})
    _try_to_close(environment)
    require_spaces_of_training(both, (environment.observation_space, environment.action_space))


def _try_to_close(environment: Environment) -> None:
    with suppress(Exception):  # it may follow from a step that failed, which the run will show
        environment.close()


def _try_a_step(environment: Environment) -> None:
    def action_for(rows: AnyRows, time_step: TimeStep) -> Any:
        mask = split_mask(time_step.observation)[1]
        return any_legal_action(rows.action_space, len(rows.rows), mask, rows.device, rows.dtype)

    try:
        first = environment.reset()
        if environment.roster is None:
            environment.step(action_for(environment, first))
        else:
            agents = Agents(environment, environment.roster)
            agents.show(first)
            agents.step({name: action_for(x, x.time_step) for name, x in agents.groups.items()})
    except InputError:
        raise
    except Exception:
        pass  # the action may be one that the algorithm would never take


def _check_replays_sources(
    config: TrainerConfig, sizes: Sizes, recipe: EnvironmentRecipe, environment: Environment
) -> None:
    if config.her_proportion and recipe.batched:
        raise InputError(
            "TrainerConfig.her_proportion asks each slot's own environment for rewards, and "
            "create_environment.batched has none, since one simulator serves all slots. Leave "
            "one of them out."
        )
    if config.her_proportion:
        Goals(environment, capacity=1)
    if config.demonstrations is not None:
        demonstrations = Demonstrations(config.demonstrations, environment)
        demonstrations.check()
        if (needed := demonstrations.steps * environment.total_slots) > sizes.replay:
            raise InputError(
                f"The demonstrations take {needed:,} steps, and "
                f"TrainerConfig.replay_buffer_length is {sizes.replay:,}. Raise it, so that the "
                "demonstrations fit."
            )


def _check_algorithm(config: TrainerConfig, algorithm: Algorithm) -> None:
    name = type(algorithm).__name__
    if not any(parameter.requires_grad for parameter in algorithm.parameters()):
        raise InputError(f"{name} has no parameters to train.")
    if config.evaluate and not defines(algorithm, "predict_step"):
        raise InputError(f"TrainerConfig.evaluate needs {name}.predict_step. Define it.")
    split_state(algorithm.state_dict())  # refuses what no checkpoint could hold
    if config.partition_optimizer:
        optimizers = Optimizers(algorithm, algorithm.parameter_groups())
        optimizers.partition(config.reduce_scatter_gradients)
    has_end = config.num_iterations or config.num_env_steps or config.schedule_env_steps
    if has_schedule(algorithm, config) and not has_end:
        raise InputError(
            "A setting follows a schedule, but the run has no end. "
            "Set TrainerConfig.num_env_steps, num_iterations or schedule_env_steps."
        )


def _check_for_games(config: TrainerConfig, algorithm: Algorithm) -> None:
    if config.opponent_pool_size:
        frozen_copy(algorithm)
    has_teacher = any(isinstance(module, Teacher) for module in algorithm.modules())
    if has_teacher and learns_through_unroll(algorithm):
        raise InputError(
            f"With several agents, {type(algorithm).__name__} cannot ask its Teacher again when it "
            "learns. Define train_step, and keep the teacher's action in the step's info."
        )


def _check_memory(
    algorithm: Algorithm,
    config: TrainerConfig,
    sizes: Sizes,
    environment: AnyRows,
    fraction: float,
) -> float:
    """Refuses what cannot fit in this machine, which has that `fraction` of the workers."""

    def require(what: str, size: float, remedy: str) -> None:
        if (needed := size * fraction) > (memory := usable_memory()):
            raise InputError(
                f"{what} takes {needed / 1e9:,.1f} GB on this machine, which has "
                f"{memory / 1e9:,.1f} GB. Lower {remedy}."
            )

    step = observation_bytes(environment.observation_space, environment.dtype) + _STEP_BYTES
    if isinstance(algorithm, OnPolicyAlgorithm):
        steps = config.unroll_length * environment.total_rows
        remedy = "TrainerConfig.unroll_length or create_environment.num_parallel_environments"
        require(f"An unroll of {steps:,} steps", steps * step, remedy)
        return steps * step
    length, steps = sizes.replay, sizes.minibatch * sizes.sequence_length
    replay = replay_bytes(environment, length, sizes.sequence_length)
    state = sum(each.nbytes for each in tensors_in(initial_state(algorithm, 1)))
    replay += length * (
        state + _TREE_BYTES * config.priority_replay + 8 * bool(config.her_proportion)
    )
    require(f"A replay of {length:,} steps", replay, "TrainerConfig.replay_buffer_length")
    size = steps * (2 * step + 32 * getattr(algorithm, "n_step", 1))
    remedy = "TrainerConfig.mini_batch_size or mini_batch_length, or n_step"
    require(f"A minibatch of {steps:,} steps", size, remedy)
    updates, remedy = sizes.updates, "TrainerConfig.num_updates_per_train_iter"
    size = updates * (_UPDATE_BYTES + 32 * sizes.minibatch)
    require(f"Drawing {updates:,} minibatches", size, remedy)
    return replay
