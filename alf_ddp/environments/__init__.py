"""Environments as numbered slots, any range of which a worker can run."""

from alf_ddp.environments.loaders import load_gym, load_gymnasium
from alf_ddp.environments.recipe import EnvironmentRecipe, create_environment
from alf_ddp.environments.time_step import TimeStep
from alf_ddp.environments.wrappers import KeepObservations

__all__ = [
    "EnvironmentRecipe",
    "KeepObservations",
    "TimeStep",
    "create_environment",
    "load_gym",
    "load_gymnasium",
]
