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


@dataclass(frozen=True)
class Run:
    """A run as far as it has come.

    Attributes:
        episodes: `[N, 4]`, the rows of episodes.csv.
        clock: `[M, 2]`, environment steps and seconds at the start and at each summary.
    """

    seed: int
    workers: int
    settings: dict[str, str]
    episodes: Array
    clock: Array
    folder: Path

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

    def average_return(self, steps: Array) -> Array:
        """The mean of the last 100 returns at each of `steps`; NaN before the first episode."""
        totals = np.concatenate([[0], np.cumsum(self.episodes[:, 2])])
        end = np.searchsorted(self.episodes[:, 0], steps, side="right")
        start = np.maximum(end - run_folder.RECENT_EPISODES, 0)
        return (totals[end] - totals[start]) / np.where(end > start, end - start, np.nan)


@dataclass(frozen=True)
class Group:
    """One run, or the runs of several seeds."""

    name: str
    runs: list[Run]

    @property
    def steps(self) -> int:
        """How far all of its runs have come."""
        return min(run.steps for run in self.runs)

    @property
    def by_seed(self) -> dict[int, Run]:
        """One run for each seed: a repeated seed is no new evidence."""
        return {run.seed: run for run in reversed(self.runs)}


def read_groups(paths: Sequence[str]) -> list[Group]:
    """Each path is a run's folder, or a folder of runs."""
    names = [Path(os.path.abspath(path)).name for path in paths]
    if len(set(names)) < len(names):
        names = [os.path.normpath(path) for path in paths]
    groups = []
    for name, path in zip(names, paths, strict=True):
        try:
            runs = [_read_run(folder) for folder in _run_folders(Path(path))]
        except OSError as error:
            raise InputError(f"{error.filename} cannot be read: {error.strerror}.") from error
        groups.append(Group(printable(name), runs))
    return groups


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
    seed, workers = _parse(folder / run_folder.DESCRIPTION, _description)
    if not (folder / run_folder.EPISODES).exists():
        raise InputError(
            f"{folder} has no {run_folder.EPISODES}: it has not trained. Leave it out."
        )
    return Run(
        seed,
        workers,
        _parse(folder / run_folder.CONFIG, read_settings),
        _parse(folder / run_folder.EPISODES, _episodes),
        _parse(folder / run_folder.METRICS, _clock),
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


def _description(text: str) -> tuple[int, int]:
    content = json.loads(text)
    run_folder.check_version(content["format_version"])
    return int(content["seed"]), int(content["starts"][-1]["workers"])


def _episodes(text: str) -> Array:
    header, _, rows = text.partition("\n")
    if header.strip() != run_folder.EPISODES_HEADER:
        raise ValueError(f"its first line is not {run_folder.EPISODES_HEADER}")

    def numbers(line: str) -> list[float]:
        steps, slot, episode_return, length = map(float, line.split(","))
        return [steps, slot, episode_return, length]

    return np.array(_rows(rows, numbers, first_line=2)).reshape(-1, 4)


def _clock(text: str) -> Array:
    def numbers(line: str) -> list[float]:
        summary = json.loads(line)
        return [float(summary["env_steps"]), float(summary["seconds"])]

    return np.array([[0, 0], *_rows(text, numbers, first_line=1)], float)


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
