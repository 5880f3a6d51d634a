"""Training runs: their settings, the loop, and what they write."""

from alf_ddp.training.callbacks.bundled import (
    SaveVideos,
    StopAfterTime,
    StopAtReturn,
    StopWithoutImprovement,
)
from alf_ddp.training.callbacks.callback import Callback
from alf_ddp.training.callbacks.runner import Run
from alf_ddp.training.callbacks.trackers import MlflowTracker, WandbTracker
from alf_ddp.training.config import TrainerConfig
from alf_ddp.training.launch.start import train, train_seeds
from alf_ddp.training.result import RunResult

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
