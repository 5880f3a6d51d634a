"""Writes a run's results into its folder. Only rank 0 does."""

import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path

from torch import nn

from alf_ddp import run_folder
from alf_ddp.environments.slots import Episode
from alf_ddp.training.model_file import Spaces, save_model

# ALF's names, each drawn against iterations and against environment steps.
_ALF_TAGS = {
    "average_return": "AverageReturn",
    "average_episode_length": "AverageEpisodeLength",
    "episodes": "NumberOfEpisodes",
    "eval/average_return": "EvalAverageReturn",
    "eval/average_episode_length": "EvalAverageEpisodeLength",
}
_OTHER_TAGS = {"steps_per_second": "time/throughput", "seconds": "time/seconds"}


class RunWriter:
    def __init__(self, folder: Path, module: nn.Module, spaces: Spaces, histograms: bool) -> None:
        # Imported here, since the launcher and the other workers have no use for it.
        from torch.utils.tensorboard import SummaryWriter

        self._folder = folder
        self._module = module
        self._spaces = spaces
        self._histograms = histograms
        self._board = SummaryWriter(str(folder / run_folder.TENSORBOARD), flush_secs=10)
        (folder / run_folder.EPISODES).write_text(f"{run_folder.EPISODES_HEADER}\n")
        (folder / run_folder.METRICS).write_text("")

    def add_episodes(self, episodes: Iterable[tuple[int, Episode]]) -> None:
        rows = [f"{steps},{e.slot},{e.episode_return!r},{e.length}" for steps, e in episodes]
        self._append(run_folder.EPISODES, rows)

    def add_summary(self, metrics: Mapping[str, float | None]) -> None:
        # JSON has no NaN.
        finite = {k: v if v is not None and math.isfinite(v) else None for k, v in metrics.items()}
        self._append(run_folder.METRICS, [json.dumps(finite)])
        iteration, steps = finite.pop("iteration"), finite.pop("env_steps")
        self._board.add_scalar("Metrics/EnvironmentSteps", steps, iteration)
        for name, value in finite.items():
            if value is None:
                continue
            if tag := _ALF_TAGS.get(name):
                self._board.add_scalar(f"Metrics/{tag}", value, iteration)
                self._board.add_scalar(f"Metrics_vs_EnvironmentSteps/{tag}", value, steps)
            else:
                self._board.add_scalar(_OTHER_TAGS.get(name, name), value, iteration)
        if self._histograms:
            for name, parameter in self._module.named_parameters():
                for kind, values in (("vars", parameter), ("grads", parameter.grad)):
                    if values is not None and values.numel() and values.isfinite().all():
                        self._board.add_histogram(f"summarize_{kind}/{name}", values, iteration)

    def save_model(self) -> None:
        save_model(self._folder / run_folder.MODEL, self._module, self._spaces)

    def close(self) -> None:
        self._board.close()

    def _append(self, name: str, lines: list[str]) -> None:
        with (self._folder / name).open("a", encoding="utf-8") as file:
            file.write("".join(f"{line}\n" for line in lines))
