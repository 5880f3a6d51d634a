"""Reads runs, and groups of them, from their folders."""

import hashlib
import json
import os
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TextIO, TypeVar

import numpy as np
from numpy.typing import NDArray

from alf_ddp.common import run_folder
from alf_ddp.common.gin_tree import read_settings
from alf_ddp.comparison.means import Array, mean
from alf_ddp.errors import InputError, printable, suggest, what_is_wrong

T = TypeVar("T")

_SAME_END = 1.05
_LARGEST_COUNT = 2.0**63
_DAMAGE = ValueError, LookupError, TypeError, OverflowError  # what reading a damaged file raises
_COUNTS = "iteration", "env_steps", "episodes", "updates", "env_index", "length"


@dataclass(frozen=True, eq=False)
class RunData:
    """A run's settings and results, as `load_run` returns them.

    Attributes:
        seed: the run's random seed.
        settings: the value of each setting as text, by the setting's name in gin.
        metrics: an array `[summaries]` for each key of `metrics.jsonl`. An entry is NaN if that
            summary has no value for the key.
        episodes: an array `[episodes]` for each column of `episodes.csv`.
    """

    seed: int
    settings: dict[str, str]
    metrics: dict[str, NDArray[Any]]
    episodes: dict[str, NDArray[Any]]


def load_run(root_dir: str | os.PathLike[str]) -> RunData:
    """Reads the settings, metrics and episodes of the run in the folder `root_dir`.

    The run may still be training. The result then holds what it has written so far.
    """
    path = Path(root_dir).expanduser()
    (run, *_), is_group = _read_runs(path), not (path / run_folder.DESCRIPTION).exists()
    if is_group:
        names = printable(str(path)), printable(str(run.folder))
        raise InputError("{} holds several runs. Give one of them, such as {}.".format(*names))
    columns = dict(zip(run_folder.EPISODES_HEADER.split(","), run.episodes.T, strict=True))
    summaries = {key: run.column(key) for key in run.metrics}
    metrics, episodes = (
        {key: x.astype(np.int64) if key in _COUNTS else x for key, x in table.items()}
        for table in (summaries, columns)
    )
    return RunData(seed=run.seed, settings=run.settings, metrics=metrics, episodes=episodes)


class Measurements(NamedTuple):
    """One metric's values, and the indices of the summaries that have them."""

    rows: NDArray[np.int64]
    values: Array


@dataclass(frozen=True)
class Run:
    """A run as far as it has come.

    Attributes:
        episodes: `[N, 4]`, the rows of episodes.csv.
        metrics: for each key of metrics.jsonl. Every summary has `env_steps` and `seconds`.
        was_stopped: a callback has ended it. Its last values then hold for all later steps.
    """

    seed: int
    workers: int
    was_stopped: bool
    settings: dict[str, str]
    episodes: Array
    metrics: dict[str, Measurements]
    folder: Path

    @cached_property
    def clock(self) -> Array:
        """`[M, 2]`, environment steps and seconds at the start and at each summary."""
        columns = [np.append(0.0, self.metrics[key].values) for key in ("env_steps", "seconds")]
        return np.stack(columns, axis=1)

    @cached_property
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
        except (OSError, ValueError, TypeError, RecursionError):
            return None

    def column(self, metric: str) -> Array:
        """`[summaries]`. NaN where a summary has no value."""
        column = np.full(len(self.clock) - 1, np.nan)
        column[self.metrics[metric].rows] = self.metrics[metric].values
        return column

    def curve(self, metric: str | None, steps: Array, end: int) -> Array:
        """At each of `steps`, straight between two summaries; NaN before the first value."""
        if metric is None:
            return self._average_return(steps)
        known, values = self.measured(metric, end=end)
        return np.interp(steps, known, values, left=np.nan) if len(known) else steps * np.nan

    def value_at(self, metric: str | None, steps: int) -> float:
        """The latest that was measured by then; NaN if none was."""
        if metric is None:
            return float(self._average_return(np.array([steps]))[0])
        known, values = self.measured(metric, end=steps)
        return float(np.append(np.nan, values[known <= steps])[-1])

    def measured(self, metric: str, end: int) -> tuple[Array, Array]:
        """The steps of the summaries that have it, and its values there.

        Args:
            end: the step at which runs are compared. Runs of one limit end a little apart, each
                with a whole iteration and its evaluation. If this run ends just after `end`, its
                last summaries therefore count as being at `end`.
        """
        if metric not in self.metrics:
            return np.empty(0), np.empty(0)
        rows, values = self.metrics[metric]
        steps = self.metrics["env_steps"].values[rows]
        if self.steps <= _SAME_END * end:
            steps = np.minimum(steps, end)
        return steps[np.isfinite(values)], values[np.isfinite(values)]

    def _average_return(self, steps: Array) -> Array:
        """The mean of the last 100 returns at each of `steps`; NaN before the first episode."""
        ends = np.searchsorted(self.episodes[:, 0], steps, side="right")
        starts = np.maximum(ends - run_folder.RECENT_EPISODES, 0)
        # Each window is added up by itself. A running sum would never lose the trace of one huge
        # or infinite return.
        returns = self.episodes[:, 2]
        return np.array([mean(returns[start:end]) for start, end in zip(starts, ends, strict=True)])


@dataclass(frozen=True)
class Group:
    """One run, or the runs of several seeds. A `metric` of None is the return."""

    name: str
    runs: list[Run]
    metric: str | None

    @cached_property
    def steps(self) -> int:
        return common_steps([self])

    @cached_property
    def by_seed(self) -> dict[int, Run]:
        """The runs that count, one for each seed: a repeated seed is no new evidence."""
        return dict(sorted({run.seed: run for run in reversed(self.runs)}.items()))

    def values_at(self, steps: int) -> Array:
        """`[seeds]`."""
        return np.array([run.value_at(self.metric, steps) for run in self.by_seed.values()])


def common_steps(groups: Sequence[Group]) -> int:
    """How far all the runs that count have values."""
    runs = [run for group in groups for run in group.by_seed.values()]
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
            f"{run_folder.DESCRIPTION}. Give the --root_dir of a run, or a folder that holds "
            "several runs."
        )
    return found


def _read_run(folder: Path) -> Run:
    seed, workers, was_stopped = _parse(folder / run_folder.DESCRIPTION, _description)
    if not (folder / run_folder.EPISODES).exists():
        raise InputError(
            f"{folder} has no {run_folder.EPISODES}: it has not trained. Leave it out."
        )
    return Run(
        seed=seed,
        workers=workers,
        was_stopped=was_stopped,
        settings=_parse(folder / run_folder.CONFIG, lambda file: read_settings(file.read())),
        episodes=_parse(folder / run_folder.EPISODES, _episodes),
        metrics=_parse(folder / run_folder.METRICS, _metrics),
        folder=folder,
    )


def _parse(path: Path, parser: Callable[[TextIO], T]) -> T:
    name = printable(str(path))
    try:
        with path.open(encoding="utf-8-sig") as file:
            return parser(file)
    except InputError as error:
        raise InputError(f"{name}: {error}") from error
    except MemoryError as error:
        raise InputError(f"{name} does not fit into memory. Leave this run out.") from error
    except (*_DAMAGE, RecursionError) as error:
        is_nested = isinstance(error, RecursionError)
        reason = "it is nested too deeply" if is_nested else what_is_wrong(error)
        raise InputError(
            f"{name} is damaged ({printable(reason)}). Restore it, or leave this run out."
        ) from error


def _description(file: TextIO) -> tuple[int, int, bool]:
    content = json.load(file)
    run_folder.check_version(content["format_version"])
    latest = content["starts"][-1]
    return int(content["seed"]), int(latest["workers"]), "stopped_by" in latest


def _episodes(file: TextIO) -> Array:
    if file.readline().strip() != run_folder.EPISODES_HEADER:
        raise ValueError(f"its first line is not {run_folder.EPISODES_HEADER}")

    def numbers(line: str) -> list[float]:
        steps, slot, episode_return, length = map(float, line.split(","))
        return [_count(steps), slot, episode_return, length]

    table = array("d")  # a list of Python's numbers would take seven times the memory
    for row in _rows(file, numbers, first_line=2):
        table.extend(row)
    episodes = np.frombuffer(table).reshape(-1, 4)
    if (np.diff(episodes[:, 0]) < 0).any():  # a spreadsheet has sorted them by another column
        return episodes[np.lexsort((episodes[:, 1], episodes[:, 0]))]
    return episodes


def _metrics(file: TextIO) -> dict[str, Measurements]:
    def numbers(line: str) -> dict[str, float]:
        summary = json.loads(line)
        clock = {key: _count(float(summary[key])) for key in ("env_steps", "seconds")}
        values = {k: float(v) if isinstance(v, int | float) else np.nan for k, v in summary.items()}
        return values | clock

    # Only what is there is kept. A full table would be mostly empty if the keys keep changing.
    rows: dict[str, array[int]] = defaultdict(lambda: array("q"))
    values: dict[str, array[float]] = defaultdict(lambda: array("d"))
    for index, summary in enumerate(_rows(file, numbers, first_line=1)):
        for key, value in summary.items():
            rows[key].append(index)
            values[key].append(value)
    return {
        key: Measurements(rows=np.array(rows[key], np.int64), values=np.array(values[key]))
        for key in dict.fromkeys(["env_steps", "seconds", *values])
    }


def _count(number: float) -> float:
    """Checks a number of steps or of seconds."""
    if not 0 <= number < _LARGEST_COUNT:
        raise ValueError(number)
    return number


def _rows(lines: Iterable[str], parser: Callable[[str], T], first_line: int) -> Iterator[T]:
    for number, line in enumerate(lines, start=first_line):
        try:
            if line.strip():
                yield parser(line)
        except RecursionError:
            raise ValueError(f"line {number} is nested too deeply") from None
        except _DAMAGE:
            if line.endswith("\n"):
                raise ValueError(f"line {number} cannot be read") from None
            return  # a run that is still going may have half a last line
