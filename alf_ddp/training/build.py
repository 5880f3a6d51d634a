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
from alf_ddp.algorithms.base import Algorithm, defines
from alf_ddp.data.replay import replay_bytes
from alf_ddp.distributed.hardware import usable_memory
from alf_ddp.distributed.nested_state import split_state
from alf_ddp.distributed.summaries import Summaries
from alf_ddp.engine.exact import OFF, check_blocks, check_layers
from alf_ddp.engine.plan import Plan, complete
from alf_ddp.environments import EnvironmentRecipe
from alf_ddp.environments.batched import open_environment
from alf_ddp.errors import InputError, describe
from alf_ddp.networks.normalizers import Normalizers
from alf_ddp.optim.schedules import follows_schedule
from alf_ddp.optim.step import Optimizers
from alf_ddp.randomness import seed_global_generators
from alf_ddp.storage.model_file import take_weights
from alf_ddp.training.config import TrainerConfig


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


def make_plan(config: TrainerConfig, algorithm: Algorithm, slots: int) -> Plan:
    given = {x.name: getattr(config, x.name) for x in fields(Plan) if hasattr(config, x.name)}
    return complete(Plan(**{k: v for k, v in given.items() if v is not None}), algorithm, slots)


def has_schedule(algorithm: Algorithm) -> bool:
    return any(
        map(follows_schedule, [algorithm, *(g.settings for g in algorithm.parameter_groups())])
    )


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
        plan = make_plan(config, algorithm, slots)
    if config.exact_blocks:
        check_layers(algorithm, config.partition_optimizer)
    name = type(algorithm).__name__
    if not any(parameter.requires_grad for parameter in algorithm.parameters()):
        raise InputError(f"{name} has no parameters to train.")
    if config.evaluate and not defines(algorithm, "predict_step"):
        raise InputError(f"TrainerConfig.evaluate needs {name}.predict_step. Define it.")
    split_state(algorithm.state_dict())  # refuses what no checkpoint could hold
    if init_from is not None:
        take_weights(algorithm, init_from)
    if config.partition_optimizer:
        Optimizers(algorithm, algorithm.parameter_groups(), Summaries()).partition()
    if has_schedule(algorithm) and not (config.num_iterations or config.num_env_steps):
        raise InputError(
            "A setting follows a schedule, but the run has no end. "
            "Set TrainerConfig.num_env_steps or TrainerConfig.num_iterations."
        )
    if plan.replay_buffer_length:
        size = replay_bytes(environment, plan.replay_buffer_length, plan.mini_batch_length)
        needed, memory = size * local_workers / workers, usable_memory()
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
