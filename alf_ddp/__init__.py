"""Reinforcement learning in PyTorch: the same run on any number of workers."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from alf_ddp.errors import InputError, Interrupted, TrainingError

if TYPE_CHECKING:
    from alf_ddp.algorithms import Algorithm
    from alf_ddp.distributed import (
        activate_ddp,
        data_distributed,
        data_distributed_when,
        global_mean_loss,
        no_sync,
    )
    from alf_ddp.policies import load_policy
    from alf_ddp.recording import recordable

__version__ = "0.1.0"

__all__ = [
    "Algorithm",
    "InputError",
    "Interrupted",
    "TrainingError",
    "activate_ddp",
    "data_distributed",
    "data_distributed_when",
    "global_mean_loss",
    "load_policy",
    "no_sync",
    "recordable",
]


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, which `--help` and `compare` should not pay.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    homes = {"Algorithm": "algorithms", "load_policy": "policies", "recordable": "recording"}
    return getattr(import_module(f"{__name__}.{homes.get(name, 'distributed')}"), name)
