"""Writes a run's results into its folder. Only rank 0 does."""

import itertools
import json
import logging
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from alf_ddp.algorithms.groups import stored_by_group
from alf_ddp.common import run_folder
from alf_ddp.distributed.shared_files import sync
from alf_ddp.engine.engine import Engine
from alf_ddp.environments.backends.interface import Episode
from alf_ddp.storage.folder import amend_start
from alf_ddp.storage.model_file import StoredModel, activations, save_model

_log = logging.getLogger(__name__)

_TABLES = (run_folder.EPISODES, run_folder.METRICS)
_MARK = ".alf_ddp"  # ends the names of our event files

# ALF's names, each drawn against iterations and against environment steps. All other tags are
# drawn against environment steps.
_ALF_TAGS = {
    "average_return": "AverageReturn",
    "average_episode_length": "AverageEpisodeLength",
    "episodes": "NumberOfEpisodes",
    "eval/average_return": "EvalAverageReturn",
    "eval/average_episode_length": "EvalAverageEpisodeLength",
}
_OTHER_TAGS = {"steps_per_second": "time/throughput", "seconds": "time/seconds"}


class RunWriter:
    """Writes a run's episodes, metrics, TensorBoard events and model files.

    Args:
        initial: the `initial_checksums` of the engine's algorithm.
        lengths: an earlier result of `sync`, to which a resumed run cuts the files back. With None,
            the files start empty.
    """

    def __init__(
        self,
        folder: Path,
        engine: Engine,
        initial: dict[str, int],
        lengths: Mapping[str, Any] | None = None,
    ) -> None:
        # Imported here, since the launcher and the other workers have no use for it.
        from torch.utils.tensorboard import SummaryWriter

        self._folder = folder
        self._engine, self._initial = engine, initial
        self._left_out: set[str] = set()  # of the model file
        lines, sizes = (lengths["lines"], lengths["events"]) if lengths else ({}, {})
        self._last_lines = dict(lengths.get("last_lines", {})) if lengths else {}
        self._lines = {
            name: _keep_lines(folder / name, lines.get(name, 0), self._last_lines.get(name))
            for name in _TABLES
        }
        if not self._lines[run_folder.EPISODES]:
            self._append(run_folder.EPISODES, [run_folder.EPISODES_HEADER])
        for path in self._event_files():
            if path.name not in sizes:
                path.unlink()
            elif path.stat().st_size > sizes[path.name]:
                os.truncate(path, sizes[path.name])
        self._board = SummaryWriter(
            str(folder / run_folder.TENSORBOARD), flush_secs=10, filename_suffix=_MARK
        )

    def sync(self) -> dict[str, Any]:
        """Flushes the files to the disk, and returns their lengths."""
        self._board.flush()
        for path in [*self._event_files(), *(self._folder / name for name in _TABLES)]:
            sync(path)
        sizes = {path.name: path.stat().st_size for path in self._event_files()}
        return {"lines": dict(self._lines), "last_lines": dict(self._last_lines), "events": sizes}

    def add_episodes(self, episodes: Iterable[tuple[int, Episode]]) -> None:
        rows = [f"{steps},{e.slot},{e.episode_return!r},{e.length}" for steps, e in episodes]
        self._append(run_folder.EPISODES, rows)

    def add_summary(self, metrics: Mapping[str, float | None]) -> None:
        self._append(run_folder.METRICS, [json.dumps(values := dict(metrics))])
        iteration, steps = values.pop("iteration"), values.pop("env_steps")
        self._board.add_scalar("Metrics/EnvironmentSteps", steps, iteration)
        for name, value in values.items():
            if value is None:
                continue
            if tag := _ALF_TAGS.get(name):
                self._board.add_scalar(f"Metrics/{tag}", value, iteration)
                self._board.add_scalar(f"Metrics_vs_EnvironmentSteps/{tag}", value, steps)
            else:
                self._board.add_scalar(_OTHER_TAGS.get(name, name), value, steps)
        if self._engine.settings.summarize_grads_and_vars:
            for name, parameter in self._engine.algorithm.named_parameters():
                for kind, tensor in (("vars", parameter), ("grads", parameter.grad)):
                    if tensor is not None and tensor.numel() and tensor.isfinite().all():
                        self._board.add_histogram(f"summarize_{kind}/{name}", tensor, steps)

    def add_split(self, split: Mapping[str, float], env_steps: int) -> None:
        for phase, fraction in split.items():
            self._board.add_scalar(f"time/{phase}", fraction, env_steps)

    def add_execution(self, execution: Mapping[str, str]) -> None:
        amend_start(self._folder, execution=execution)

    def save_model(self, name: str = run_folder.MODEL, **facts: float) -> None:
        algorithm, environment = self._engine.algorithm, self._engine.environment
        attributes, too_large = {}, set[str]()
        for group, learner in self._engine.learners.items():
            attributes[group], names = learner.attributes.for_model_file()
            too_large.update(names)
        for attribute in sorted(too_large - self._left_out):
            self._left_out.add(attribute)
            _log.warning(
                "The model file leaves out the algorithm's %s, which is over 4 MB. Checkpoints "
                "still hold the attribute. If the policy needs it to act, register it as a "
                "buffer.",
                attribute,
            )
        model = StoredModel(
            weights=algorithm.state_dict(),
            spaces=(environment.observation_space, environment.action_space),
            activations=activations(algorithm),
            wrapper_state=environment.wrapper_state(),
            initial=self._initial,
            attributes=stored_by_group(attributes),
        )
        save_model(self._folder / name, model, **facts)

    def close(self) -> None:
        self._board.close()

    def _append(self, name: str, lines: list[str]) -> None:
        with (self._folder / name).open("a", encoding="utf-8") as file:
            file.write("".join(f"{line}\n" for line in lines))
        self._lines[name] += len(lines)
        if lines:
            self._last_lines[name] = lines[-1]

    def _event_files(self) -> list[Path]:
        return list((self._folder / run_folder.TENSORBOARD).glob(f"events.out.tfevents.*{_MARK}"))


def _keep_lines(path: Path, count: int, last: str | None) -> int:
    """Cuts the file after `count` whole lines, and says how many it then has.

    Args:
        last: the last of them as it was written, if that is known.
    """
    kept = size = 0
    with path.open("a+b") as file:
        file.seek(0)
        ending = b""
        for line in itertools.islice(file, count):
            if not line.endswith(b"\n"):  # cut short, or as an editor may leave it
                if kept + 1 < count or not _is_whole(line.strip(), last):
                    break
                ending = b"\n"
            kept, size = kept + 1, size + len(line)
        file.truncate(size)
        file.write(ending)
    if kept < count:
        _log.warning(
            "%s has lost %d of its lines since the checkpoint was written. New lines are added "
            "after those that remain.",
            path,
            count - kept,
        )
    return kept


def _is_whole(line: bytes, written: str | None) -> bool:
    if written is not None:
        return line == written.encode()
    return bool(re.fullmatch(rb"\{.*\}|([^,{]+,){3}\d+", line))
