"""The names and the version of the run folder's format, for its writers and its readers."""

from alf_ddp.errors import InputError

FORMAT_VERSION = 1

CONFIG = "config.gin"
DESCRIPTION = "run.json"
EPISODES = "episodes.csv"
METRICS = "metrics.jsonl"
MODEL = "model.safetensors"
BEST_MODEL = "best_model.safetensors"
VIDEOS = "videos"
TRACKERS = "trackers"
TENSORBOARD = "tensorboard"
PROFILE = "profile"
LOGS = "logs"
CHECKPOINTS = "checkpoints"
# There until the first checkpoint. It says that the results so far may be made again.
UNSAVED = ".no-checkpoint-yet"
# Marks a folder that `--seeds` has filled with runs.
GROUP = ".seeds"

EPISODES_HEADER = "env_steps,env_index,return,length"

# How many of the latest episodes an average return is taken over.
RECENT_EPISODES = 100


def check_version(version: int) -> None:
    if version > FORMAT_VERSION:
        raise InputError(
            f"The run's format is version {version}, and this alf_ddp reads up to "
            f"{FORMAT_VERSION}. Upgrade alf_ddp."
        )
