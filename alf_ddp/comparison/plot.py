"""Draws return against steps and against time."""

import itertools
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from alf_ddp.comparison.runs import Array, Group
from alf_ddp.errors import InputError
from alf_ddp.run_folder import RECENT_EPISODES

_POINTS = 500
# Dashes keep a curve visible where it lies exactly on another.
_DASHES = ("-", (0, (4, 2)), (0, (1, 1)), (0, (5, 1, 1, 1)))


def plot(groups: Sequence[Group], output: Path) -> None:
    figure = Figure(figsize=(11, 4.4), layout="constrained")
    by_steps, by_time = figure.subplots(1, 2, sharey=True)
    longest = max(run.clock[-1, 1] for group in groups for run in group.runs)
    unit, length = next(
        ((name, size) for name, size in (("hours", 3600), ("minutes", 60)) if longest > 5 * size),
        ("seconds", 1),
    )
    lines = []
    for index, (group, dashes) in enumerate(zip(groups, itertools.cycle(_DASHES))):
        runs = group.by_seed.values()
        steps = np.linspace(0, group.steps, _POINTS)
        seconds = np.linspace(0, min(run.clock[-1, 1] for run in runs), _POINTS)
        against_steps = [run.average_return(steps) for run in runs]
        against_time = [
            run.average_return(np.interp(seconds, run.clock[:, 1], run.clock[:, 0])) for run in runs
        ]
        lines.append(_draw(by_steps, steps, against_steps, f"C{index}", dashes))
        _draw(by_time, seconds / length, against_time, f"C{index}", dashes)

    by_steps.set(xlabel="environment steps", ylabel=f"return, last {RECENT_EPISODES} episodes")
    by_steps.xaxis.set_major_formatter(EngFormatter(sep=""))
    by_time.set(xlabel=f"training time ({unit})")
    for axes in (by_steps, by_time):
        axes.grid(alpha=0.3)
        axes.set_xlim(left=0)
        axes.spines[["top", "right"]].set_visible(False)
    # Labels are set afterwards: matplotlib drops one that starts with _, and typesets $...$.
    legend = figure.legend(lines, ["?"] * len(lines), loc="outside upper center", ncols=2)
    legend.set_frame_on(False)
    for text, group in zip(legend.get_texts(), groups, strict=True):
        text.set(text=_label(group), parse_math=False)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="Glyph .* missing")
            figure.savefig(output, dpi=120)
    except OSError as error:
        raise InputError(
            f"{output} cannot be written: {error.strerror}. Choose another --output."
        ) from error


def _draw(axes: Axes, x: Array, curves: list[Array], colour: str, dashes: object) -> Line2D:
    if len(curves) > 1:
        low, high = np.min(curves, axis=0), np.max(curves, axis=0)
        axes.fill_between(x, low, high, color=colour, alpha=0.18, linewidth=0)
    return axes.plot(x, np.mean(curves, axis=0), color=colour, linestyle=dashes)[0]


def _label(group: Group) -> str:
    workers = "/".join(map(str, sorted({run.workers for run in group.runs})))
    details = "1 worker" if workers == "1" else f"{workers} workers"
    if len(group.by_seed) > 1:
        details += f", mean and range of {len(group.by_seed)} seeds"
    return f"{group.name} ({details})"
