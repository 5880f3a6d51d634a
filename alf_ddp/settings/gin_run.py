"""Runs what gin files describe."""

from collections.abc import Sequence
from pathlib import Path

import gin

from alf_ddp.settings import gin_names
from alf_ddp.settings.gin_files import GinReader
from alf_ddp.training.config import TrainerConfig
from alf_ddp.training.run import Placement, start
from alf_ddp.training.trainer import RunResult
from alf_ddp.training.worker import Settings


def train_from_gin(files: Sequence[str], params: Sequence[str], placement: Placement) -> RunResult:
    reader = GinReader()
    reader.read(files, params)

    def operative_config(seed: int) -> str:
        reader.refuse_unread()
        operative = gin.config._OPERATIVE_CONFIG
        operative["", f"{gin_names.MODULE}.TrainerConfig"]["random_seed"] = seed
        # The user's own configurables may be first called in training, after this is written.
        for (scope, name), arguments in gin.config._CONFIG.items():
            if not gin_names.is_ours(name):
                operative[scope, name] = arguments | operative.get((scope, name), {})
        return reader.import_folder_lines() + str(gin.operative_config_str(max_line_length=100))

    return start(_settings, operative_config, Path(files[-1]).stem, placement)


def _settings() -> Settings:
    return TrainerConfig(), gin_names.create_environment()
