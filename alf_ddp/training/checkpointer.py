"""Decides when a run is saved, and saves it."""

import logging
import time
from functools import partial
from pathlib import Path

from alf_ddp import run_folder
from alf_ddp.algorithms import Algorithm
from alf_ddp.distributed.checkpoints import DEFAULT_SECONDS, CheckpointFolder
from alf_ddp.distributed.collectives import rank
from alf_ddp.training.config import TrainerConfig
from alf_ddp.training.horizon import Horizon
from alf_ddp.training.reporter import Reporter
from alf_ddp.training.saved_run import run_parts

_log = logging.getLogger(__name__)


class Checkpointer:
    def __init__(
        self,
        folder: Path,
        config: TrainerConfig,
        horizon: Horizon,
        algorithm: Algorithm,
        reporter: Reporter,
    ) -> None:
        self._folder, self._config, self._horizon = folder, config, horizon
        self._algorithm, self._reporter = algorithm, reporter
        self._checkpoints = CheckpointFolder(folder / run_folder.CHECKPOINTS)
        self._last_save = time.monotonic()

    def is_due(self, iteration: int) -> bool:
        """By this worker's clock, so the workers must still agree on it."""
        if interval := self._config.checkpoint_interval:
            return iteration % interval == 0
        return time.monotonic() - self._last_save > DEFAULT_SECONDS

    def save(self) -> None:
        """Every worker calls this, straight after a report."""
        start, iteration = time.monotonic(), self._reporter.iteration
        blocks, state = self._config.exact_blocks, self._reporter.state_dict()
        parts = partial(run_parts, self._algorithm, self._horizon, blocks, state)
        self._checkpoints.save(iteration, parts, self._config.num_checkpoints)
        if rank() == 0:
            (self._folder / run_folder.UNSAVED).unlink(missing_ok=True)
        self._last_save = time.monotonic()
        seconds = self._last_save - start
        _log.info("Saved iteration %d in %.3f s", iteration, seconds, extra={"console": False})
