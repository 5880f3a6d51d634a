"""Data-parallel training for any `nn.Module`, independent of reinforcement learning."""

from alf_ddp.distributed.consistency import check_parameters_agree
from alf_ddp.distributed.decorator import (
    activate_ddp,
    data_distributed,
    data_distributed_when,
    no_sync,
)
from alf_ddp.distributed.partitioned import PartitionedOptimizer
from alf_ddp.distributed.presence import present_steps
from alf_ddp.distributed.statistics import (
    global_extremes,
    global_mean,
    global_mean_loss,
    global_moments,
    standardize,
    update_once,
)

__all__ = [
    "PartitionedOptimizer",
    "activate_ddp",
    "check_parameters_agree",
    "data_distributed",
    "data_distributed_when",
    "global_extremes",
    "global_mean",
    "global_mean_loss",
    "global_moments",
    "no_sync",
    "present_steps",
    "standardize",
    "update_once",
]
