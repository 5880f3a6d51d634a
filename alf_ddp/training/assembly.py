"""Builds a run's algorithm from its settings, and checks that the parts fit."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

import torch
from gymnasium import Space

from alf_ddp import algorithms
from alf_ddp.adaptive.choices import check_choices, read_choices
from alf_ddp.algorithms import Algorithm, OnPolicyAlgorithm
from alf_ddp.algorithms.learner import Learner, Partition
from alf_ddp.algorithms.minibatches import Batching
from alf_ddp.algorithms.off_policy import replay_bytes
from alf_ddp.algorithms.pace import PaceSettings
from alf_ddp.algorithms.schedules import follows_schedule
from alf_ddp.distributed.hardware import usable_memory
from alf_ddp.distributed.nested_state import split_state
from alf_ddp.distributed.summaries import Summaries
from alf_ddp.environments import EnvironmentRecipe
from alf_ddp.environments.batched import open_environment
from alf_ddp.environments.environment import Environment
from alf_ddp.errors import InputError, describe
from alf_ddp.networks.normalizers import Normalizers
from alf_ddp.randomness import seed_global_generators
from alf_ddp.training.acceleration import check_acceleration
from alf_ddp.training.config import TrainerConfig
from alf_ddp.training.exact import OFF, check_blocks, check_layers
from alf_ddp.training.reading import take_weights


def build_algorithm(
    config: TrainerConfig, observation_space: Space[Any], action_space: Space[Any], seed: int
) -> Algorithm:
    """The algorithm on the CPU, with the initial weights of `seed`."""
    assert config.algorithm_ctor is not None
    # Where the class is known, ask it before one of its networks fails in its own words.
    ctor = config.algorithm_ctor
    _check_action_space(ctor.func if isinstance(ctor, partial) else ctor, action_space)
    seed_global_generators(seed, "weights", gpus=False)
    algorithm = ctor(observation_space, action_space)
    if not isinstance(algorithm, Algorithm):
        raise InputError(
            f"TrainerConfig.algorithm_ctor made a {type(algorithm).__name__}; "
            "it must make an alf_ddp.Algorithm."
        )
    _check_action_space(type(algorithm), action_space)
    algorithm.to(getattr(torch, config.dtype))
    algorithm.normalizers = Normalizers(  # after the cast: their statistics stay float64
        observation_space if config.normalize_observations else None,
        algorithm.gamma if config.normalize_rewards else None,
    )
    return algorithm


def plan_batches(config: TrainerConfig, algorithm: Algorithm, environment: Environment) -> Batching:
    """How the algorithm will make its minibatches. Settings that it does not read are refused."""
    given = {field.name: getattr(config, field.name) for field in fields(Batching)}
    plan = algorithm._plan(Batching(**given), config.unroll_length, environment)
    unread = [
        f"TrainerConfig.{name} = {getattr(Batching, name)}"
        for name, value in given.items()
        if value and not getattr(plan, name)
    ]
    if unread:
        raise InputError(
            f"{type(algorithm).__name__} never reads a setting that is given. Remove it, or go "
            f"back to the default: {', '.join(unread)}."
        )
    return plan


def plan_pace(
    config: TrainerConfig, algorithm: Algorithm, plan: Batching, slots: int, folder: Path | None
) -> PaceSettings | None:
    """None unless the noise scale is to be measured."""
    if not config._measures_noise:
        return None
    if config.max_unrolls_per_update > 1 and not isinstance(algorithm, OnPolicyAlgorithm):
        raise InputError(
            f"TrainerConfig.max_unrolls_per_update is for on-policy algorithms, which "
            f"{type(algorithm).__name__} is not. Remove it, and raise mini_batch_size instead."
        )
    base = config.unroll_length * slots
    if plan.mini_batch_size and plan.mini_batch_length:
        base = min(base, plan.mini_batch_size * plan.mini_batch_length)
    replayed = [] if config.batch_sizes_from is None else read_choices(config.batch_sizes_from)
    check_choices(replayed, base, base * config.max_unrolls_per_update)
    return PaceSettings(base, config.max_unrolls_per_update, folder, replayed)


def has_schedule(algorithm: Algorithm) -> bool:
    return any(map(follows_schedule, [algorithm, *(g.settings for g in algorithm._groups())]))


def _check_action_space(kind: object, space: Space[Any]) -> None:
    if not isinstance(kind, type) or not issubclass(kind, Algorithm):
        return
    if isinstance(space, kind.action_spaces):
        return
    kinds = {n: getattr(getattr(algorithms, n), "action_spaces", ()) for n in algorithms.__all__}
    able = [name for name, each in kinds.items() if Space not in each and isinstance(space, each)]
    usable = " or ".join(usable.__name__ for usable in kind.action_spaces)
    remedy = (
        f"Use {' or '.join(able)}" if able else "No bundled algorithm can; wrap the environment"
    )
    raise InputError(f"{kind.__name__} takes {usable} actions, and cannot use {space}. {remedy}.")


def check_run(
    config: TrainerConfig,
    recipe: EnvironmentRecipe,
    seed: int,
    workers: int,
    local_workers: int,
    init_from: Path | None,
    device: str,
) -> None:
    """Builds one environment and the algorithm, to find bad input before anything starts."""
    slots = recipe.num_parallel_environments
    if workers > slots:
        raise InputError(
            f"There are {workers} workers for {slots} environments, and each needs one. Use fewer "
            "workers, or raise create_environment.num_parallel_environments."
        )
    check_blocks(config.exact_blocks, slots, workers)
    for option in ("overlap", "batched"):
        if config.exact_blocks and getattr(recipe, option):
            raise InputError(
                f"Exact mode cannot take create_environment.{option}. Remove it, {OFF}."
            )
    with as_bad_input("The environment cannot be made"):
        # A GPU simulator may run nowhere else.
        place = device if recipe.batched else "cpu", getattr(torch, config.dtype)
        environment = open_environment(recipe, seed, range(1), *place)
    with closing(environment), as_bad_input("The algorithm cannot be made"):
        spaces = environment.observation_space, environment.action_space
        algorithm = build_algorithm(config, *spaces, seed)
        plan = plan_batches(config, algorithm, environment)
    plan_pace(config, algorithm, plan, slots, None)
    check_acceleration(config, algorithm)
    if config.exact_blocks:
        check_layers(algorithm, config.partition_optimizer)
    name = type(algorithm).__name__
    if not any(parameter.requires_grad for parameter in algorithm.parameters()):
        raise InputError(f"{name} has no parameters to train.")
    if config.evaluate and not algorithm._defines("predict_step"):
        raise InputError(f"TrainerConfig.evaluate needs {name}.predict_step. Define it.")
    split_state(algorithm.state_dict())  # refuses what no checkpoint could hold
    if init_from is not None:
        take_weights(algorithm, init_from)
    if config.partition_optimizer:
        Learner(algorithm, algorithm._groups(), Summaries(), Partition())
    if has_schedule(algorithm) and not (config.num_iterations or config.num_env_steps):
        raise InputError(
            "A setting follows a schedule, but the run has no end. "
            "Set TrainerConfig.num_env_steps or TrainerConfig.num_iterations."
        )
    if plan.replay_buffer_length:
        needed, memory = replay_bytes(plan, environment) * local_workers / workers, usable_memory()
        if needed > memory:
            raise InputError(
                f"A replay of {plan.replay_buffer_length:,} steps takes {needed / 1e9:,.1f} GB on "
                f"this machine, which has {memory / 1e9:,.1f} GB. "
                "Lower TrainerConfig.replay_buffer_length."
            )


@contextmanager
def as_bad_input(context: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{context}: {describe(error)}") from error
