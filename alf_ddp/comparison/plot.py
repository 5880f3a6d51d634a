"""Draws a metric against steps and against time, and for groups, where each seed ended."""

import itertools
import math
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.legend import Legend
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, FixedLocator, NullLocator

from alf_ddp.common.run_folder import RECENT_EPISODES
from alf_ddp.comparison.analysis import CONFIDENCE, MIN_SEEDS, can_judge, interquartile_mean, wins
from alf_ddp.comparison.means import Array, mean
from alf_ddp.comparison.run_data import Group, common_steps
from alf_ddp.errors import printable

_POINTS = 500
_MOST_MARKERS = 25
# Okabe and Ito's, which colour-blind readers can tell apart.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
# Dashes keep a curve visible where it lies exactly on another.
_DASHES = ("-", (0, (4, 2)), (0, (1, 1)), (0, (5, 1, 1, 1)))
_MOST_FINALS_BESIDE = 5  # the final values of more groups get a row of their own
_NAME_WIDTH = 60  # characters in a line of the legend
_LONGEST_NAME = 300
_USUAL = 1e4  # sizes up to so many times their lower quartile are usual
_OUTLIER = 100  # times the largest usual size
_LARGEST_DRAWN = 1e250  # an axis needs room beyond its values, and floats end at 1e308


_SHEET_COLUMNS = 4
_MAIN_METRICS = (
    *("eval/average_return", "average_episode_length", "info"),
    *("loss/entropy", "entropy", "policy_std", "epsilon", "alpha", "loss/kl", "loss/clip_fraction"),
    *("value", "q_value", "td_error", "explained_variance", "loss/reward_bonus"),
    *("gradient_norm", "learning_rate", "steps_per_second"),
)


class _Curve(NamedTuple):
    """A group's line and its band. Each is `[N]`."""

    steps: Array
    seconds: Array
    middle: Array
    low: Array
    high: Array
    is_sparse: bool


def draw(groups: Sequence[Group]) -> Figure:
    figure, by_steps, by_time, finals = _panels(groups)
    colours, curves = _colours(len(groups)), [_curve(group) for group in groups]
    longest = max(run.clock[-1, 1] for group in groups for run in group.by_seed.values())
    unit, length = next(
        ((name, size) for name, size in (("hours", 3600), ("minutes", 60)) if longest > 5 * size),
        ("seconds", 1),
    )
    drawn = [values for curve in curves for values in (curve.middle, curve.low, curve.high)]
    if finals is not None:
        last_step = common_steps(groups)
        drawn += [_drawable(group.values_at(last_step)) for group in groups]
    _make_room_beside_outliers(by_steps, values=np.concatenate(drawn))
    is_crowded = len(groups) > len(_COLOURS)
    for curve, colour, dashes in zip(curves, colours, itertools.cycle(_DASHES)):
        for axes, x in ((by_steps, curve.steps), (by_time, curve.seconds / length)):
            axes.fill_between(
                x, curve.low, curve.high, color=colour, alpha=0.08 if is_crowded else 0.18, lw=0
            )
            axes.plot(
                x,
                curve.middle,
                color=colour,
                linestyle=dashes,
                linewidth=1.0 if is_crowded else 1.5,
                marker="o" if curve.is_sparse else None,
                markersize=3.5,
            )

    name = groups[0].metric or f"return, last {RECENT_EPISODES} episodes"
    by_steps.set_ylabel(_wrapped(name, width=35), parse_math=False)
    by_steps.set(xlabel="environment steps", xlim=(0, None))
    by_steps.xaxis.set_major_formatter(EngFormatter(sep=""))
    by_time.set(xlabel=f"training time ({unit})", xlim=(0, None))
    are_numbered = finals is not None and len(groups) > _MOST_FINALS_BESIDE
    if finals is not None:
        _draw_finals(finals, groups=groups, colours=colours, are_numbered=are_numbered)
    for axes in figure.axes:
        axes.grid(alpha=0.3, axis="y" if axes is finals else "both")
        axes.spines[["top", "right"]].set_visible(False)
    with _without_font_warnings():
        _add_legend(figure, lines=list(by_steps.lines), groups=groups, are_numbered=are_numbered)
    return figure


def draw_sheet(groups: Sequence[Group]) -> Figure:
    """A small panel for each of the main metrics that any of the runs has."""
    known = {key for group in groups for run in group.runs for key in run.metrics}
    # With several optimizers, a metric such as `gradient_norm` comes once for each.
    metrics: list[str | None] = [None]
    for name in _MAIN_METRICS:
        metrics += sorted(key for key in known if key == name or key.startswith(f"{name}/"))
    metrics = [key for key in metrics if key is None or not _repeats_a_rate(key, known)]
    rows = -(-len(metrics) // _SHEET_COLUMNS)
    figure = Figure(figsize=(3.3 * _SHEET_COLUMNS, 2.2 * rows + 0.5), layout="constrained")
    FigureCanvasAgg(figure)
    colours = _colours(len(groups))
    for place, metric in enumerate(metrics, start=1):
        axes = figure.add_subplot(rows, _SHEET_COLUMNS, place)
        curves = [_curve(replace(group, metric=metric)) for group in groups]
        for curve, colour, dashes in zip(curves, colours, itertools.cycle(_DASHES)):
            axes.fill_between(curve.steps, curve.low, curve.high, color=colour, alpha=0.18, lw=0)
            marker = "o" if curve.is_sparse else None
            axes.plot(curve.steps, curve.middle, color=colour, ls=dashes, marker=marker, ms=2.5)
        _scale_panel(axes, metric, values=np.concatenate([curve.middle for curve in curves]))
        name = metric or f"return, last {RECENT_EPISODES} episodes"
        axes.set_title(_wrapped(name, width=40), loc="left", size=10, parse_math=False)
        axes.set_xlim(0, max(group.steps for group in groups) or None)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.tick_params(which="both", labelsize=8)
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
        if place > len(metrics) - _SHEET_COLUMNS:
            axes.set_xlabel("environment steps", size=9)
    with _without_font_warnings():
        _add_legend(figure, lines=list(figure.axes[0].lines), groups=groups, are_numbered=False)
    return figure


def _repeats_a_rate(metric: str, known: set[str]) -> bool:
    """A run's optimizers mostly have the same learning rate, so one panel is enough."""
    rates = sorted(key for key in known if key.startswith("learning_rate"))
    return metric in rates[1:]


def _scale_panel(axes: Axes, metric: str | None, values: Array) -> None:
    values = values[np.isfinite(values)]
    if metric == "explained_variance":  # it has no lower bound, and only the top matters
        axes.set_ylim(max(-1, values.min(initial=0)) - 0.05, 1.05)
    elif values.size and values.min() > 0 and values.max() > _OUTLIER * values.min():
        is_a_size = (metric or "").startswith(("gradient_norm", "td_error", "loss/kl", "alpha"))
        axes.set_yscale("log" if is_a_size else "linear")


def save(figure: Figure, path: Path) -> None:
    # Publishers refuse the Type 3 fonts that a PDF would have by default.
    with _without_font_warnings(), matplotlib.rc_context({"pdf.fonttype": 42}):
        figure.savefig(path, dpi=200, bbox_inches="tight")


@contextmanager
def _without_font_warnings() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Glyph .* missing")
        yield


def _panels(groups: Sequence[Group]) -> tuple[Figure, Axes, Axes, Axes | None]:
    """The figure, and its axes against steps, against time, and for the final values if any."""
    has_finals = any(len(group.by_seed) >= MIN_SEEDS for group in groups)
    rows, widths, height = [["steps", "time"]], [4.5, 4.5], 3.3
    if len(groups) > len(_COLOURS):
        widths, height = [6.0, 6.0], 4.8
    if has_finals and len(groups) <= _MOST_FINALS_BESIDE:
        rows, widths = [["steps", "time", "finals"]], [3.4, 3.4, 1.0 + 0.8 * len(groups)]
    elif has_finals:
        rows, height = [["steps", "time"], ["finals", "finals"]], 2 * height
        widths = [max(widths[0], 0.08 * len(groups))] * 2
    figure = Figure(figsize=(sum(widths), height), layout=ConstrainedLayoutEngine(wspace=0.06))
    FigureCanvasAgg(figure)  # which measures the legend
    mosaic: Any = rows
    panels = figure.subplot_mosaic(mosaic, sharey=True, width_ratios=widths)
    return figure, panels["steps"], panels["time"], panels.get("finals")


def _colours(count: int) -> list[Any]:
    """No two are the same. Many run through the rainbow, in the order of the legend."""
    if count <= len(_COLOURS):
        return list(_COLOURS[:count])
    rainbow = matplotlib.colormaps["turbo"](np.linspace(0, 1, count))[:, :3]
    return [tuple(colour) for colour in 0.85 * rainbow]  # darker, or its yellow would be faint


def _curve(group: Group) -> _Curve:
    runs, metric, end = group.by_seed.values(), group.metric, group.steps
    # A few measurements, as of evaluations, must not look like a dense curve.
    known = [run.measured(metric, end=end)[0] for run in runs] if metric else []
    points = np.unique(np.concatenate([[], *known]))
    is_sparse = 0 < len(points) <= _MOST_MARKERS
    steps = points[points <= end] if is_sparse else np.linspace(0, end, _POINTS)
    middle, low, high = _band(np.array([run.curve(metric, steps, end=end) for run in runs]))
    return _Curve(
        steps=steps,
        seconds=np.mean([np.interp(steps, *run.clock.T) for run in runs], axis=0),
        middle=middle,
        low=low,
        high=high,
        is_sparse=is_sparse,
    )


def _band(curves: Array) -> Array:
    """`[seeds, N]` to `[3, N]`: the line and its band. NaN where a seed has no finite value."""
    band = np.full((3, curves.shape[1]), np.nan)
    has_all = np.isfinite(curves).all(axis=0)
    values = curves[:, has_all]
    if len(values) >= MIN_SEEDS and values.size:
        band[:, has_all] = interquartile_mean(values)
    else:
        band[:, has_all] = mean(values.T), values.min(axis=0), values.max(axis=0)
    return _drawable(band)


def _drawable(values: Array) -> Array:
    return np.where(np.isfinite(values), values.clip(-_LARGEST_DRAWN, _LARGEST_DRAWN), np.nan)


def _make_room_beside_outliers(axes: Axes, values: Array) -> None:
    """Makes the axis logarithmic beyond the usual values, if huge ones would flatten those."""
    sizes = np.abs(values[np.isfinite(values) & (values != 0)])
    if not sizes.size:
        return
    usual = sizes[sizes <= _USUAL * np.quantile(sizes, 0.25)].max()
    if sizes.max() <= _OUTLIER * usual:
        return
    limit = 10.0 ** math.ceil(math.log10(usual))
    decades = math.log10(sizes.max()) - math.log10(limit)
    axes.set_yscale("symlog", linthresh=limit, linscale=2 * decades)
    beyond = limit * 10.0 ** np.floor([decades / 2, decades])
    ticks = np.concatenate([np.linspace(0, limit, 6), beyond])
    axes.yaxis.set_major_locator(FixedLocator(np.union1d(-ticks, ticks).tolist()))
    axes.yaxis.set_major_formatter(lambda value, _: f"{value + 0.0:g}")
    axes.yaxis.set_minor_locator(NullLocator())


def _draw_finals(
    axes: Axes, groups: Sequence[Group], colours: Sequence[Any], are_numbered: bool
) -> None:
    """Draws each seed's final value, at the last step that all runs have reached.

    The probability of improvement, P, is computed from the same values.
    """
    labels, steps = [], common_steps(groups)
    baseline = groups[0].values_at(steps)
    for place, (group, colour) in enumerate(zip(groups, colours, strict=True)):
        values = group.values_at(steps)
        beside = place + 0.2 + np.linspace(-0.07, 0.07, len(values))
        axes.plot(beside, _drawable(values), "o", color=colour, markersize=3.5, fillstyle="none")
        if can_judge(values):
            middle, *interval = _drawable(interquartile_mean(values))
            axes.plot([place - 0.1] * 2, interval, color=colour, marker="_")
            axes.plot(place - 0.1, middle, "s", color=colour, markersize=5)
        if place and can_judge(baseline) and can_judge(values):
            labels.append(f"P = {wins(baseline, values).mean():.2f}")
        else:
            labels.append("-" if place else "baseline")
    if are_numbered:
        labels = [f"{number}: {label}" for number, label in enumerate(labels, start=1)]
        axes.tick_params(axis="x", labelrotation=90, labelsize="small")
    axes.set_xticks(range(len(groups)), labels if len(groups) > 1 else [""])
    axes.set(xlim=(-0.5, len(groups) - 0.5), xlabel=f"IQM and seeds at step {steps:,}")


def _add_legend(
    figure: Figure, lines: Sequence[Line2D], groups: Sequence[Group], are_numbered: bool
) -> None:
    """Above the panels, in as many columns as fit. The figure grows by its height."""
    labels = [_wrapped(group.name, width=_NAME_WIDTH) for group in groups]
    details = [_details(group) for group in groups]
    is_crowded = len(groups) > len(_COLOURS)
    title = f"Each: {details[0]}" if is_crowded and len(set(details)) == 1 else None
    if title is None:
        labels = [f"{label} ({own})" for label, own in zip(labels, details, strict=True)]
    if are_numbered:
        labels = [f"{number}: {label}" for number, label in enumerate(labels, start=1)]

    def legend_in(columns: int, title: str | None) -> Legend:
        legend = figure.legend(
            handles=lines,
            labels=["?"] * len(lines),
            loc="outside upper center",
            ncols=columns,
            title=title,
            frameon=False,
            fontsize="small" if is_crowded else None,
        )
        # Labels are set afterwards: matplotlib drops one that starts with _, and typesets $...$.
        for text, label in zip(legend.get_texts(), labels, strict=True):
            text.set(text=label, parse_math=False)
        return legend

    trial = legend_in(columns=1, title=None)
    column_width = trial.get_window_extent().width / figure.dpi + 0.2  # inches, with a gap
    trial.remove()
    width, height = figure.get_size_inches()
    legend = legend_in(columns=max(1, int(width / column_width)), title=title)
    legend_height = legend.get_window_extent().height / figure.dpi
    figure.set_size_inches(max(width, column_width), height + legend_height)


def _wrapped(name: str, width: int) -> str:
    """Names often differ only at their start or their end, so a very long one loses its middle."""
    name = printable(name)
    if len(name) > _LONGEST_NAME:
        name = f"{name[: _LONGEST_NAME // 2]} ... {name[-_LONGEST_NAME // 2 :]}"
    return textwrap.fill(name, width=width, break_on_hyphens=False)


def _details(group: Group) -> str:
    workers = "/".join(map(str, sorted({run.workers for run in group.by_seed.values()})))
    details = "1 worker" if workers == "1" else f"{workers} workers"
    if (seeds := len(group.by_seed)) >= MIN_SEEDS:
        details += f"; IQM of {seeds} seeds, {CONFIDENCE:.0%} interval"
    elif seeds > 1:
        details += f"; mean and range of {seeds} seeds"
    return details
