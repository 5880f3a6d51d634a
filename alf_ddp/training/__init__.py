"""Training runs: their settings, the loop, and what they write."""

from alf_ddp.training.config import TrainerConfig
from alf_ddp.training.run import train
from alf_ddp.training.trainer import RunResult

__all__ = ["RunResult", "TrainerConfig", "train"]
