"""A comparison as data, as text and as a picture."""

import json
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from alf_ddp.comparison.analysis import CONFIDENCE, Contrast, Summary, contrast, summary
from alf_ddp.comparison.report import report
from alf_ddp.comparison.run_data import Group, differing_settings, read_groups
from alf_ddp.errors import InputError, printable

FORMAT_VERSION = 1
PICTURES = (".png", ".svg", ".pdf")

File = str | os.PathLike[str]


def compare(
    runs: Sequence[File], metric: str | None = None, labels: Sequence[str] | None = None
) -> "Comparison":
    """Compares runs or groups of runs, as `python -m alf_ddp.compare` does.

    Args:
        runs: the folders to compare, of which the first is the baseline. Each is a run's folder, or
            a group: a folder that holds one run for each seed.
        metric: the key of `metrics.jsonl` to compare. The default is the mean return of the last
            100 episodes.
        labels: a name for each of `runs`, to show in place of the folder's name.
    """
    runs = [runs] if isinstance(runs, str | os.PathLike) else runs
    paths = [os.path.expanduser(path) for path in runs]
    if not paths:
        raise InputError("No run was given. Name the folders of runs, or of groups of runs.")
    if labels is not None and (isinstance(labels, str) or len(labels) != len(paths)):
        raise InputError(
            f"The labels are {labels!r}, for {len(paths)} folders. Give one for each: a list, or "
            "for --labels, with commas between them."
        )
    return Comparison(read_groups(paths, metric, labels))


class Comparison:
    """The result of `compare`. Print it for a report, or use its methods for plots and data."""

    def __init__(self, groups: Sequence[Group]) -> None:
        self._groups = groups

    def __str__(self) -> str:
        return report(groups=self._groups, summaries=self._summaries, contrasts=self._contrasts)

    # The text and the JSON share these, since each takes a bootstrap.
    @cached_property
    def _summaries(self) -> list[Summary]:
        return [summary(group) for group in self._groups]

    @cached_property
    def _contrasts(self) -> list[Contrast]:
        baseline, *others = self._groups
        return [contrast(baseline, group) for group in others]

    def as_dict(self) -> dict[str, Any]:
        """Returns the comparison as the dict that `--json` writes.

        A number that is missing or not finite is None.
        """
        baseline, *others = groups = self._groups
        content = {
            "format_version": FORMAT_VERSION,
            "metric": baseline.metric or "return",
            "confidence": CONFIDENCE,
            "groups": [
                _group_as_dict(group) | found._asdict()
                for group, found in zip(groups, self._summaries, strict=True)
            ],
            "differing_settings": differing_settings(groups),
            "comparisons": [
                {"name": group.name, "baseline": baseline.name} | found._asdict()
                for group, found in zip(others, self._contrasts, strict=True)
            ],
        }
        return dict(_plain(content))

    def write_json(self, path: File) -> None:
        """Writes the result of `as_dict` to `path` as JSON."""
        with _writing(path) as file:
            text = json.dumps(self.as_dict(), indent=2, allow_nan=False)
            file.write_text(f"{text}\n", encoding="utf-8")

    def plot(self, path: File | None = None) -> Any:
        """Draws the learning curves, and returns the matplotlib `Figure`.

        Args:
            path: if given, the figure is also saved to this file: .png, .svg or .pdf.
        """
        from alf_ddp.comparison.plot import draw  # matplotlib is slow to import

        return _saved(draw(self._groups), path)

    def sheet(self, path: File | None = None) -> Any:
        """Draws a small panel for each of the main metrics, and returns the matplotlib `Figure`.

        Args:
            path: if given, the figure is also saved to this file: .png, .svg or .pdf.
        """
        from alf_ddp.comparison.plot import draw_sheet

        return _saved(draw_sheet(self._groups), path)


def _saved(figure: Any, path: File | None) -> Any:
    from alf_ddp.comparison.plot import save

    if path is not None:
        check_picture(path)
        with _writing(path) as file:
            save(figure, file)
    return figure


def check_picture(path: File) -> None:
    if Path(path).suffix.lower() not in PICTURES:
        raise InputError(
            f"The picture {printable(os.fspath(path))} must end in .png or .svg, or in .pdf."
        )


def _group_as_dict(group: Group) -> dict[str, Any]:
    runs = [
        {"folder": str(run.folder), "seed": run.seed, "workers": run.workers, "steps": run.steps}
        | {"steps_per_second": run.steps_per_second, "value": value}
        for run, value in zip(group.by_seed.values(), group.values_at(group.steps), strict=True)
    ]
    return {"name": group.name, "steps": group.steps, "runs": runs}


def _plain(value: Any) -> Any:
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {key: _plain(member) for key, member in value.items()}
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    return value


@contextmanager
def _writing(path: File) -> Iterator[Path]:
    file = Path(path).expanduser()
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        yield file
    except OSError as error:
        raise InputError(
            f"{printable(str(file))} cannot be written: {error.strerror}. Choose another file."
        ) from error
