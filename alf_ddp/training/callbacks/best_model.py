"""Keeps the model of a run's best evaluation."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from alf_ddp.common import run_folder
from alf_ddp.distributed.collectives import patiently
from alf_ddp.distributed.shared_files import write_atomically
from alf_ddp.errors import suggest
from alf_ddp.storage.writer import RunWriter
from alf_ddp.training.callbacks.callback import Callback, Metrics, trained_return

if TYPE_CHECKING:
    from alf_ddp.training.callbacks.runner import Run

_log = logging.getLogger(__name__)


class BestModel(Callback):
    """Saves the model of the best evaluation so far.

    Checkpoints hold a copy of the model's file. A resumed run restores that copy, because it may
    never reproduce a best model that was found after the checkpoint.

    Args:
        writer: the `RunWriter` on rank 0, and None on the other workers.
        metric: the value of `TrainerConfig.best_metric`.
    """

    def __init__(self, folder: Path, writer: RunWriter | None, metric: str | None) -> None:
        self._path, self._writer, self._metric = folder / run_folder.BEST_MODEL, writer, metric
        self._score: float | None = None
        self._content = b""
        # True if the score is from an older version, which always chose by the raw return.
        self._has_raw_score = False
        self._has_warned = False

    def on_start(self, run: "Run") -> None:
        if run.has_new_task:
            self._set_aside(run.iteration)
        if self._content:
            write_atomically(self._path, self._content)
        elif self._writer:
            self._path.unlink(missing_ok=True)

    def _set_aside(self, iteration: int) -> None:
        """Keeps the best model under another name, since its score is no longer comparable."""
        if self._content:
            path = self._path.with_stem(f"{self._path.stem}_until_{iteration}")
            write_atomically(path, self._content)
            _log.info("The best model is chosen anew from here on. The earlier one is %s.", path)
        self._score, self._content = None, b""

    def on_evaluation(self, run: "Run", metrics: Metrics) -> None:
        key = self._metric or trained_return(metrics, "eval/")
        if self._has_raw_score and key != "eval/average_return":
            self._set_aside(run.iteration - 1)
        self._has_raw_score = False
        if key not in metrics and self._writer and not self._has_warned:
            self._has_warned = True
            known = [name for name in metrics if name.startswith("eval/")]
            remedy = suggest(key, known) or f" The reported metrics are {', '.join(known)}."
            _log.warning("best_metric is %r, which evaluation has not reported.%s", key, remedy)
        score = metrics.get(key)
        if score is None or (self._score is not None and score <= self._score):
            return
        self._score = score
        with patiently("the best model to be saved"):
            if self._writer:
                self._writer.save_model(self._path.name, iteration=run.iteration, score=score)
                self._content = self._path.read_bytes()

    def state_dict(self) -> dict[str, Any]:
        if self._score is None:
            return {}
        file = np.frombuffer(self._content, np.uint8)
        return {"score": self._score, "file": file, "is_raw": self._has_raw_score}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._score = state.get("score")
        self._has_raw_score = bool(state) and state.get("is_raw", True)
        self._content = state["file"].tobytes() if state and self._writer else b""
