"""Training runs: their settings, the loop, and what they write."""

from alf_ddp.training.bundled_callbacks import (
    SaveVideos,
    StopAfterTime,
    StopAtReturn,
    StopWithoutImprovement,
)
from alf_ddp.training.callback import Callback
from alf_ddp.training.callback_runner import Run
from alf_ddp.training.config import TrainerConfig
from alf_ddp.training.result import RunResult
from alf_ddp.training.run import train, train_seeds
from alf_ddp.training.trackers import MlflowTracker, WandbTracker

__all__ = [
    "Callback",
    "MlflowTracker",
    "Run",
    "RunResult",
    "SaveVideos",
    "StopAfterTime",
    "StopAtReturn",
    "StopWithoutImprovement",
    "TrainerConfig",
    "WandbTracker",
    "train",
    "train_seeds",
]
