"""Builds a run's algorithm from its settings, and checks that the parts fit."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial

import torch

from alf_ddp import algorithms
from alf_ddp.algorithms import Algorithm
from alf_ddp.environments import EnvironmentRecipe
from alf_ddp.environments.environment import Environment
from alf_ddp.errors import InputError, describe
from alf_ddp.randomness import seed_global_generators
from alf_ddp.training.config import TrainerConfig, total_iterations


def build_algorithm(config: TrainerConfig, environment: Environment, seed: int) -> Algorithm:
    """The algorithm on the CPU, with the initial weights of `seed`."""
    assert config.algorithm_ctor is not None
    # Where the class is known, ask it before one of its networks fails in its own words.
    ctor = config.algorithm_ctor
    _check_action_space(ctor.func if isinstance(ctor, partial) else ctor, environment)
    seed_global_generators(seed, "weights")
    algorithm = ctor(environment.observation_space, environment.action_space)
    if not isinstance(algorithm, Algorithm):
        raise InputError(
            f"TrainerConfig.algorithm_ctor made a {type(algorithm).__name__}; "
            "it must make an alf_ddp.Algorithm."
        )
    _check_action_space(type(algorithm), environment)
    return algorithm.to(getattr(torch, config.dtype))


def _check_action_space(kind: object, environment: Environment) -> None:
    space = environment.action_space
    if not isinstance(kind, type) or not issubclass(kind, Algorithm):
        return
    if isinstance(space, kind.action_spaces):
        return
    able = [
        name
        for name in algorithms.__all__
        if isinstance(space, vars(getattr(algorithms, name)).get("action_spaces", ()))
        and name != "Algorithm"
    ]
    usable = " or ".join(usable.__name__ for usable in kind.action_spaces)
    remedy = (
        f"Use {' or '.join(able)}" if able else "No bundled algorithm can; wrap the environment"
    )
    raise InputError(f"{kind.__name__} takes {usable} actions, and cannot use {space}. {remedy}.")


def check_run(config: TrainerConfig, recipe: EnvironmentRecipe, seed: int, workers: int) -> None:
    """Builds one environment and the algorithm, to find bad input before anything starts."""
    slots = recipe.num_parallel_environments
    if workers > slots:
        raise InputError(
            f"There are {workers} workers for {slots} environments, and each needs one. Use fewer "
            "workers, or raise create_environment.num_parallel_environments."
        )
    with as_bad_input("The environment cannot be made"):
        environment = Environment(recipe, seed, range(1))
    with closing(environment), as_bad_input("The algorithm cannot be made"):
        algorithm = build_algorithm(config, environment, seed)
    if not any(parameter.requires_grad for parameter in algorithm.parameters()):
        raise InputError(f"{type(algorithm).__name__} has no parameters to train.")
    if callable(algorithm._optimizer_settings.lr) and total_iterations(config, slots) is None:
        raise InputError(
            "The learning rate follows a schedule, but the run has no end. "
            "Set TrainerConfig.num_env_steps or TrainerConfig.num_iterations."
        )


@contextmanager
def as_bad_input(context: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{context}: {describe(error)}") from error
