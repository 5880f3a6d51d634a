"""Environments as numbered slots, any range of which a worker can run."""

from alf_ddp.environments.backends.gymnasium_slots import current_slot
from alf_ddp.environments.backends.simulator import slot_noise
from alf_ddp.environments.loaders import load_gym, load_gymnasium, load_mjlab, load_pettingzoo
from alf_ddp.environments.nested_spaces import own_space, split_mask
from alf_ddp.environments.recipe import EnvironmentRecipe, create_environment
from alf_ddp.environments.tensor_tasks import TensorCartPole, TensorPendulum
from alf_ddp.environments.time_step import TimeStep
from alf_ddp.environments.wrappers import KeepObservations

__all__ = [
    "EnvironmentRecipe",
    "KeepObservations",
    "TensorCartPole",
    "TensorPendulum",
    "TimeStep",
    "create_environment",
    "current_slot",
    "load_gym",
    "load_gymnasium",
    "load_mjlab",
    "load_pettingzoo",
    "own_space",
    "slot_noise",
    "split_mask",
]
