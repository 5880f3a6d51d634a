"""Reads runs, and groups of them, from their folders."""

import hashlib
import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from alf_ddp import run_folder
from alf_ddp.errors import InputError, printable, suggest, what_is_wrong
from alf_ddp.gin_settings import read_settings

T = TypeVar("T")
Array = NDArray[np.float64]

_SAME_END = 1.05
_COUNTS = "iteration", "env_steps", "episodes", "updates", "env_index", "length"


@dataclass(frozen=True, eq=False)
class RunData:
    """What `load_run` returns.

    Attributes:
        settings: each as text, by its name in gin.
        metrics: for each key of `metrics.jsonl`, `[summaries]`. NaN where a summary has no value.
        episodes: for each column of `episodes.csv`, `[episodes]`.
    """

    seed: int
    settings: dict[str, str]
    metrics: dict[str, NDArray[Any]]
    episodes: dict[str, NDArray[Any]]


def load_run(root_dir: str | os.PathLike[str]) -> RunData:
    """A run's metrics and episodes as arrays, as far as it has come."""
    path = Path(root_dir).expanduser()
    (run, *_), is_group = _read_runs(path), not (path / run_folder.DESCRIPTION).exists()
    if is_group:
        names = printable(str(path)), printable(str(run.folder))
        raise InputError("{} holds several runs. Give one of them, such as {}.".format(*names))
    columns = dict(zip(run_folder.EPISODES_HEADER.split(","), run.episodes.T, strict=True))
    metrics, episodes = (
        {key: x.astype(np.int64) if key in _COUNTS else x for key, x in table.items()}
        for table in (run.metrics, columns)
    )
    return RunData(run.seed, run.settings, metrics, episodes)


@dataclass(frozen=True)
class Run:
    """A run as far as it has come.

    Attributes:
        episodes: `[N, 4]`, the rows of episodes.csv.
        metrics: as in `RunData`.
        was_stopped: a callback has ended it. Its last values then hold for all later steps.
    """

    seed: int
    workers: int
    was_stopped: bool
    settings: dict[str, str]
    episodes: Array
    metrics: dict[str, Array]
    folder: Path

    @cached_property
    def clock(self) -> Array:
        """`[M, 2]`, environment steps and seconds at the start and at each summary."""
        return np.stack([np.append(0.0, self.metrics[key]) for key in ("env_steps", "seconds")], 1)

    @property
    def steps(self) -> int:
        return int(max(self.clock[-1, 0], self.episodes[:, 0].max(initial=0)))

    @property
    def steps_per_second(self) -> float:
        steps, seconds = self.clock[-1]
        return float(steps / seconds) if seconds else float("nan")

    @cached_property
    def weights_digest(self) -> bytes | None:
        """Of the tensors in the model's file, without its metadata; None if it cannot be read."""
        try:
            with (self.folder / run_folder.MODEL).open("rb") as file:
                size = int.from_bytes(file.read(8), "little")
                header = json.loads(file.read(min(size, os.fstat(file.fileno()).st_size)))
                layout = json.dumps(header | {"__metadata__": None}, sort_keys=True)
                return hashlib.file_digest(file, lambda: hashlib.sha256(layout.encode())).digest()
        except (OSError, ValueError, TypeError):
            return None

    def curve(self, metric: str | None, steps: Array) -> Array:
        """At each of `steps`, straight between two summaries; NaN before the first value."""
        if metric is None:
            return self._average_return(steps)
        known, values = self.measured(metric)
        return np.interp(steps, known, values, left=np.nan) if len(known) else steps * np.nan

    def value_at(self, metric: str | None, steps: int) -> float:
        """The latest that was measured by then; NaN if none was."""
        if metric is None:
            return float(self._average_return(np.array([steps]))[0])
        known, values = self.measured(metric)
        # Runs of one limit end a little apart, each with a whole iteration and its evaluation.
        last = self.steps if self.steps <= _SAME_END * steps else steps
        return float(np.append(np.nan, values[known <= last])[-1])

    def measured(self, metric: str) -> tuple[Array, Array]:
        """The steps of the summaries that have it, and its values there."""
        steps = self.metrics["env_steps"]
        values = self.metrics.get(metric, steps * np.nan)
        return steps[np.isfinite(values)], values[np.isfinite(values)]

    def _average_return(self, steps: Array) -> Array:
        """The mean of the last 100 returns at each of `steps`; NaN before the first episode."""
        totals = np.concatenate([[0], np.cumsum(self.episodes[:, 2])])
        end = np.searchsorted(self.episodes[:, 0], steps, side="right")
        start = np.maximum(end - run_folder.RECENT_EPISODES, 0)
        return (totals[end] - totals[start]) / np.where(end > start, end - start, np.nan)


@dataclass(frozen=True)
class Group:
    """One run, or the runs of several seeds. A `metric` of None is the return."""

    name: str
    runs: list[Run]
    metric: str | None

    @property
    def steps(self) -> int:
        return common_steps(self.runs)

    @property
    def by_seed(self) -> dict[int, Run]:
        """One run for each seed: a repeated seed is no new evidence."""
        return dict(sorted({run.seed: run for run in reversed(self.runs)}.items()))

    def values_at(self, steps: int) -> Array:
        """`[seeds]`."""
        return np.array([run.value_at(self.metric, steps) for run in self.by_seed.values()])


def common_steps(runs: Sequence[Run]) -> int:
    """How far all of them have values."""
    longest = max(run.steps for run in runs)
    return min((run.steps for run in runs if not run.was_stopped), default=longest)


def read_groups(
    paths: Sequence[str], metric: str | None = None, labels: Sequence[str] | None = None
) -> list[Group]:
    """Each path is a run's folder, or a folder of runs."""
    names = [Path(os.path.abspath(path)).name for path in paths]
    if len(set(names)) < len(names):
        names = [os.path.normpath(path) for path in paths]
    pairs = zip(labels or names, paths, strict=True)
    groups = [Group(str(name), _read_runs(Path(path)), metric) for name, path in pairs]
    for group, path in zip(groups, paths, strict=True):
        known = sorted({key for run in group.runs for key in run.metrics})
        if metric is not None and metric not in known:
            remedy = suggest(str(metric), known) or f" It has {', '.join(known)}."
            if str(metric).startswith("eval/") and "eval/average_return" not in known:
                remedy = " It has made no evaluation, which takes TrainerConfig.evaluate = True."
            raise InputError(printable(f"{path} has no metric {metric!r}.{remedy}"))
    return groups


def differing_settings(groups: Sequence[Group]) -> dict[str, list[list[str | None]]]:
    """For each, the values that each group has. None stands for a run without it."""
    runs = [run for group in groups for run in group.runs]
    return {
        name: [list(dict.fromkeys(run.settings.get(name) for run in x.runs)) for x in groups]
        for name in sorted({name for run in runs for name in run.settings})
        if len({run.settings.get(name) for run in runs}) > 1
    }


def _read_runs(path: Path) -> list[Run]:
    try:
        return [_read_run(folder) for folder in _run_folders(path)]
    except OSError as error:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}.") from error


def _run_folders(path: Path) -> list[Path]:
    if not path.is_dir():
        nearby = [str(other) for other in path.parent.glob("*") if other.is_dir()]
        raise InputError(
            f"There is no folder {printable(str(path))}."
            + (suggest(str(path), nearby) or " Give the --root_dir of a run.")
        )
    if (path / run_folder.DESCRIPTION).exists():
        return [path]
    found = sorted(file.parent for file in path.glob(f"*/{run_folder.DESCRIPTION}"))
    if not found:
        raise InputError(
            f"{printable(str(path))} holds no run: neither it nor a folder directly in it has a "
            f"{run_folder.DESCRIPTION}. Give the --root_dir of a run, or a folder of such."
        )
    return found


def _read_run(folder: Path) -> Run:
    seed, workers, was_stopped = _parse(folder / run_folder.DESCRIPTION, _description)
    if not (folder / run_folder.EPISODES).exists():
        raise InputError(
            f"{folder} has no {run_folder.EPISODES}: it has not trained. Leave it out."
        )
    return Run(
        seed,
        workers,
        was_stopped,
        _parse(folder / run_folder.CONFIG, read_settings),
        _parse(folder / run_folder.EPISODES, _episodes),
        _parse(folder / run_folder.METRICS, _metrics),
        folder,
    )


def _parse(path: Path, parser: Callable[[str], T]) -> T:
    try:
        return parser(path.read_text(encoding="utf-8-sig"))
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except (ValueError, LookupError, TypeError) as error:
        reason = what_is_wrong(error)
        raise InputError(
            f"{path} is damaged ({printable(reason)}). Restore it, or leave this run out."
        ) from error


def _description(text: str) -> tuple[int, int, bool]:
    content = json.loads(text)
    run_folder.check_version(content["format_version"])
    latest = content["starts"][-1]
    return int(content["seed"]), int(latest["workers"]), "stopped_by" in latest


def _episodes(text: str) -> Array:
    header, _, rows = text.partition("\n")
    if header.strip() != run_folder.EPISODES_HEADER:
        raise ValueError(f"its first line is not {run_folder.EPISODES_HEADER}")

    def numbers(line: str) -> list[float]:
        steps, slot, episode_return, length = map(float, line.split(","))
        return [steps, slot, episode_return, length]

    return np.array(_rows(rows, numbers, first_line=2)).reshape(-1, 4)


def _metrics(text: str) -> dict[str, Array]:
    def numbers(line: str) -> dict[str, float]:
        summary = json.loads(line)
        clock = {key: float(summary[key]) for key in ("env_steps", "seconds")}
        return {k: v if isinstance(v, int | float) else np.nan for k, v in summary.items()} | clock

    rows = _rows(text, numbers, first_line=1)
    keys = dict.fromkeys(["env_steps", "seconds", *(key for row in rows for key in row)])
    return {key: np.array([row.get(key, np.nan) for row in rows], float) for key in keys}


def _rows(text: str, parser: Callable[[str], Any], first_line: int) -> list[Any]:
    rows = []
    lines = text.split("\n")
    for index, line in enumerate(lines):
        try:
            if line.strip():
                rows.append(parser(line))
        except (ValueError, LookupError, TypeError):
            if index < len(lines) - 1:  # a run that is still going may have half a last line
                raise ValueError(f"line {first_line + index} cannot be read") from None
    return rows
