"""Reinforcement learning in PyTorch: the same run on any number of workers."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from alf_ddp.errors import InputError, Interrupted, TrainingError

if TYPE_CHECKING:
    from alf_ddp.algorithms import Algorithm
    from alf_ddp.comparison import load_run
    from alf_ddp.distributed import (
        activate_ddp,
        data_distributed,
        data_distributed_when,
        global_mean_loss,
        no_sync,
    )
    from alf_ddp.policies import Policy, load_policy
    from alf_ddp.recording import recordable
    from alf_ddp.settings.gin_run import train_from_gin, train_from_recipe
    from alf_ddp.settings.stored_run import StoredPolicy

__version__ = "0.1.0"

__all__ = [
    "Algorithm",
    "InputError",
    "Interrupted",
    "Policy",
    "StoredPolicy",
    "TrainingError",
    "activate_ddp",
    "data_distributed",
    "data_distributed_when",
    "global_mean_loss",
    "load_policy",
    "load_run",
    "no_sync",
    "recordable",
    "train_from_gin",
    "train_from_recipe",
]

_HOMES = {
    "Algorithm": "algorithms",
    "Policy": "policies",
    "StoredPolicy": "settings.stored_run",
    "load_policy": "policies",
    "load_run": "comparison",
    "recordable": "recording",
    "train_from_gin": "settings.gin_run",
    "train_from_recipe": "settings.gin_run",
}


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, which `--help` and `compare` should not pay.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES.get(name, 'distributed')}"), name)
