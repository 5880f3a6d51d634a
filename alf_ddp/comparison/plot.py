"""Draws a metric against steps and against time, and for groups, where each seed ended."""

import itertools
import warnings
from collections.abc import Sequence
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.ticker import EngFormatter

from alf_ddp.comparison.analysis import (
    CONFIDENCE,
    MIN_SEEDS,
    can_judge,
    interquartile_mean,
    probability_of_improvement,
)
from alf_ddp.comparison.runs import Array, Group, common_steps
from alf_ddp.errors import printable
from alf_ddp.run_folder import RECENT_EPISODES

_POINTS = 500
_MOST_MARKERS = 25
# Okabe and Ito's, which colour-blind readers can tell apart.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
# Dashes keep a curve visible where it lies exactly on another.
_DASHES = ("-", (0, (4, 2)), (0, (1, 1)), (0, (5, 1, 1, 1)))


def draw(groups: Sequence[Group]) -> Figure:
    has_finals = any(len(group.by_seed) >= MIN_SEEDS for group in groups)
    widths = [3.4, 3.4, 1.0 + 0.8 * len(groups)] if has_finals else [4.5, 4.5]
    figure = Figure(figsize=(sum(widths), 3.6), layout=ConstrainedLayoutEngine(wspace=0.06))
    by_steps, by_time, *finals = figure.subplots(1, len(widths), sharey=True, width_ratios=widths)
    longest = max(run.clock[-1, 1] for group in groups for run in group.runs)
    unit, length = next(
        ((name, size) for name, size in (("hours", 3600), ("minutes", 60)) if longest > 5 * size),
        ("seconds", 1),
    )
    lines = []
    for group, colour, dashes in zip(groups, itertools.cycle(_COLOURS), itertools.cycle(_DASHES)):
        runs = group.by_seed.values()
        # A few measurements, as of evaluations, must not look like a dense curve.
        known = [run.measured(group.metric)[0] for run in runs] if group.metric else []
        points = np.unique(np.concatenate([[], *known]))
        is_sparse = 0 < len(points) <= _MOST_MARKERS
        steps = points[points <= group.steps] if is_sparse else np.linspace(0, group.steps, _POINTS)
        seconds = np.mean([np.interp(steps, *run.clock.T) for run in runs], axis=0)
        middle, low, high = _band(np.array([run.curve(group.metric, steps) for run in runs]))
        for axes, x in ((by_steps, steps), (by_time, seconds / length)):
            axes.fill_between(x, low, high, color=colour, alpha=0.18, linewidth=0)
            marker = "o" if is_sparse else None
            (line,) = axes.plot(x, middle, c=colour, ls=dashes, marker=marker, markersize=3.5)
        lines.append(line)

    name = printable(groups[0].metric or f"return, last {RECENT_EPISODES} episodes")
    by_steps.set_ylabel(name, parse_math=False)
    by_steps.set(xlabel="environment steps", xlim=(0, None))
    by_steps.xaxis.set_major_formatter(EngFormatter(sep=""))
    by_time.set(xlabel=f"training time ({unit})", xlim=(0, None))
    for axes in finals:
        _draw_finals(axes, groups)
    for axes in figure.axes:
        axes.grid(alpha=0.3, axis="y" if axes in finals else "both")
        axes.spines[["top", "right"]].set_visible(False)
    # Labels are set afterwards: matplotlib drops one that starts with _, and typesets $...$.
    legend = figure.legend(lines, ["?"] * len(lines), loc="outside upper center", ncols=2)
    legend.set_frame_on(False)
    for text, group in zip(legend.get_texts(), groups, strict=True):
        text.set(text=_label(group), parse_math=False)
    return figure


def save(figure: Figure, path: Path) -> None:
    # Publishers refuse the Type 3 fonts that a PDF would have by default.
    with warnings.catch_warnings(), matplotlib.rc_context({"pdf.fonttype": 42}):
        warnings.filterwarnings("ignore", message="Glyph .* missing")
        figure.savefig(path, dpi=200, bbox_inches="tight")


def _band(curves: Array) -> Array:
    """`[seeds, N]` to `[3, N]`: the line and its band. NaN where a seed has no value."""
    if len(curves) >= MIN_SEEDS and curves.size:
        return np.where(np.isnan(curves).any(0), np.nan, interquartile_mean(curves))
    return np.stack([curves.mean(0), curves.min(0), curves.max(0)])


def _draw_finals(axes: Axes, groups: Sequence[Group]) -> None:
    """At the last step that all have reached, so that the marks show what P is computed from."""
    labels, steps = [], common_steps([run for group in groups for run in group.runs])
    baseline = groups[0].values_at(steps)
    for place, (group, colour) in enumerate(zip(groups, itertools.cycle(_COLOURS))):
        values = group.values_at(steps)
        beside = place + 0.2 + np.linspace(-0.07, 0.07, len(values))
        axes.plot(beside, values, "o", color=colour, markersize=3.5, fillstyle="none")
        if can_judge(values):
            middle, *interval = interquartile_mean(values)
            axes.plot([place - 0.1] * 2, interval, color=colour, marker="_")
            axes.plot(place - 0.1, middle, "s", color=colour, markersize=5)
        if place and can_judge(baseline) and can_judge(values):
            labels.append(f"P = {probability_of_improvement(baseline, values).value:.2f}")
        else:
            labels.append("-" if place else "baseline")
    axes.set_xticks(range(len(groups)), labels if len(groups) > 1 else [""])
    axes.set(xlim=(-0.5, len(groups) - 0.5), xlabel=f"IQM and seeds at step {steps:,}")


def _label(group: Group) -> str:
    workers = "/".join(map(str, sorted({run.workers for run in group.runs})))
    details = "1 worker" if workers == "1" else f"{workers} workers"
    if (seeds := len(group.by_seed)) >= MIN_SEEDS:
        details += f"; IQM of {seeds} seeds, {CONFIDENCE:.0%} interval"
    elif seeds > 1:
        details += f"; mean and range of {seeds} seeds"
    return f"{printable(group.name)} ({details})"
