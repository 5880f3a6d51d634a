"""Keeps the model of a run's best evaluation."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from alf_ddp import run_folder
from alf_ddp.distributed.collectives import patiently
from alf_ddp.distributed.files import write_atomically
from alf_ddp.storage.writer import RunWriter
from alf_ddp.training.callback import Callback, Metrics

if TYPE_CHECKING:
    from alf_ddp.training.callback_runner import Run


class BestModel(Callback):
    """A checkpoint holds the file too, since a resumed run may never come to a later one again.

    Args:
        writer: the chief's; None on the other workers.
    """

    def __init__(self, folder: Path, writer: RunWriter | None) -> None:
        self._path, self._writer = folder / run_folder.BEST_MODEL, writer
        self._score: float | None = None
        self._content = b""

    def on_start(self, run: "Run") -> None:
        if self._content:
            write_atomically(self._path, self._content)
        elif self._writer:
            self._path.unlink(missing_ok=True)

    def on_evaluation(self, run: "Run", metrics: Metrics) -> None:
        score = metrics["eval/average_return"]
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
        return {"score": self._score, "file": np.frombuffer(self._content, np.uint8)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._score = state.get("score")
        self._content = state["file"].tobytes() if state and self._writer else b""
