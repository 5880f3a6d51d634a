"""The comparison in words. The first group is the baseline."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from alf_ddp.common.run_folder import RECENT_EPISODES
from alf_ddp.comparison import means
from alf_ddp.comparison.analysis import (
    CONFIDENCE,
    MIN_SEEDS,
    Agreement,
    Contrast,
    Summary,
)
from alf_ddp.comparison.run_data import Group, differing_settings
from alf_ddp.errors import printable

_SEED, _ALGORITHM = "TrainerConfig.random_seed", "TrainerConfig.algorithm_ctor"
_OWN = r"\w+(Algorithm|Loss)\."  # what another algorithm lacks anyway


def report(
    groups: Sequence[Group], summaries: Sequence[Summary], contrasts: Sequence[Contrast]
) -> str:
    """There is a summary for each group, and a contrast for each but the first."""
    baseline, *others = groups
    sections = [
        _summary(groups, summaries),
        _interquartile_means(groups, summaries),
        _configurations(groups),
    ]
    for group, found in zip(others, contrasts, strict=True):
        if len(baseline.runs + group.runs) > 2:
            lines = _agreements_by_seed(found.agreements) + _verdict(baseline, group, found)
        else:
            (only,) = found.agreements
            lines = [f"The runs {_agreement(only)}."]
            lines += [] if only.is_identical else _verdict(baseline, group, found)
        sections.append([f"{group.name} against {baseline.name}:", *_indented(lines)])
    return "\n\n".join("\n".join(map(printable, section)) for section in sections if section)


def _summary(groups: Sequence[Group], summaries: Sequence[Summary]) -> list[str]:
    speeds = [_speed(group) for group in groups]
    final = f"final {_name(groups[0])}"
    rows = [["run", "seeds", "workers", "steps", final, "steps/s", "speed-up"]]
    for group, summary, speed in zip(groups, summaries, speeds, strict=True):
        mean, deviation, _ = summary
        spread = f" +/- {_value(deviation, group)}" if len(group.by_seed) > 1 else ""
        rows.append(
            [
                group.name,
                str(len(group.by_seed)),
                _either(str(run.workers) for run in group.by_seed.values()),
                f"{group.steps:,}",
                _value(mean, group) + spread,
                _number(speed, ",.0f"),
                _number(speed / speeds[0] if speeds[0] else np.nan, ".2f"),
            ]
        )
    note = f"The {final} is the mean of the last {RECENT_EPISODES} episodes"
    if groups[0].metric:
        note = f"The {final} is that of the last summary that has one"
    if any(len(group.by_seed) > 1 for group in groups):
        note += ", +/- the deviation over seeds"
    notes = [f"{note}."]
    for group in groups:
        runs = group.by_seed.values()
        if len(runs) < len(group.runs):
            notes.append(
                f"{group.name} has several runs of one seed; only the first of them is counted."
            )
        if (longest := max(run.steps for run in runs)) > group.steps:
            notes.append(
                f"{group.name} has runs of up to {longest:,} steps; all count as far as the "
                "shortest has come."
            )
        if any(run.was_stopped and run.steps < group.steps for run in runs):
            notes.append(f"{group.name} has runs that a callback stopped; their last values hold.")
        if lack := _lack([group], group.steps):
            notes.append(f"{group.name} has no {final}: {lack}.")
    return [*_table(rows, numbers=True), *notes]


def _speed(group: Group) -> float:
    """The mean over the seeds that have one. A run has none before its first summary."""
    speeds = np.array([run.steps_per_second for run in group.by_seed.values()])
    return float(means.mean(speeds[np.isfinite(speeds)]))


def _lack(groups: Sequence[Group], steps: int) -> str | None:
    """Why a run of these groups has no finite value at that step, if one has none."""
    for group in groups:
        for run, value in zip(group.by_seed.values(), group.values_at(steps), strict=True):
            if np.isfinite(value):
                continue
            if group.metric:
                return f"{run.folder} has no value by step {steps:,}"
            if not (run.episodes[:, 0] <= steps).any():
                return f"{run.folder} has finished no episode by step {steps:,}"
            return (
                f"{run.folder} has a return that is not finite among its last {RECENT_EPISODES} "
                f"by step {steps:,}"
            )
    return None


def _interquartile_means(groups: Sequence[Group], summaries: Sequence[Summary]) -> list[str]:
    rows = []
    for group, summary in zip(groups, summaries, strict=True):
        if middle := summary.interquartile_mean:
            value, low, high = (_value(each, group) for each in middle)
            rows.append([group.name, value, f"({low} to {high})"])
    title = f"Interquartile mean over seeds, with its {CONFIDENCE:.0%} bootstrap interval:"
    if any(MIN_SEEDS <= len(group.by_seed) < 10 for group in groups):
        title = title.replace(":", " (too narrow below 10 seeds):")
    return [title, *_indented(_table(rows, numbers=True))] if rows else []


def _configurations(groups: Sequence[Group]) -> list[str]:
    count, differing = sum(len(group.runs) for group in groups), differing_settings(groups)
    if count == 1:
        return []
    if list(differing) == [_SEED] and count > len(groups):
        return ["The configurations are the same, apart from the seeds."]
    if not differing:
        return ["The configurations are the same."]
    rows = [["setting", *(group.name for group in groups)]]
    for name, values in differing.items():
        is_one_sided = _ALGORITHM in differing and [None] in values and re.match(_OWN, name)
        if not is_one_sided and (name != _SEED or any(own != values[0] for own in values)):
            rows.append([name, *(_either(each or "-" for each in own) for own in values)])
    return ["The configurations differ:", *_indented(_table(rows, numbers=False))]


def _agreements_by_seed(agreements: Sequence[Agreement]) -> list[str]:
    seeds = defaultdict(list)
    for each in agreements:
        seeds[_agreement(each)].append(str(each.seeds[0]))
    return [
        f"The runs of seed{'s' * (len(own) > 1)} {', '.join(own)} {words}."
        for words, own in seeds.items()
    ]


def _agreement(found: Agreement) -> str:
    _, episodes, steps, parts_at, is_identical = found
    if is_identical:
        return (
            f"are identical up to step {steps:,}, their last: the same {episodes:,} episodes and "
            "the same weights, bit for bit"
        )
    if not episodes:
        return "differ from the first episode on" if parts_at else "have no episodes to compare"
    rest = f"and part at step {parts_at:,}" if parts_at else "which is as far as both go"
    return f"are identical up to step {steps:,} ({episodes:,} episodes), {rest}"


def _verdict(baseline: Group, group: Group, found: Contrast) -> list[str]:
    seeds, name = (len(group.by_seed), len(baseline.by_seed)), _name(group)
    if min(seeds) < MIN_SEEDS:
        return [
            f"Too few seeds ({seeds[0]} against {seeds[1]}) to judge a difference in {name}: "
            f"that takes at least {MIN_SEEDS} on each side."
        ]
    if not (found.difference and found.probability_of_improvement):
        return [f"The {name} cannot be judged: {_lack([baseline, group], found.steps)}."]
    judgement = "within what" if found.difference.low <= 0 <= found.difference.high else "more than"
    mean, low, high = (_value(each, group, "+") for each in found.difference)
    chance = found.probability_of_improvement
    return [
        f"At step {found.steps:,} the {name} differs by {mean} ({CONFIDENCE:.0%} confidence "
        f"interval {low} to {high}): {judgement} the seeds explain.",
        f"The probability of improvement, that a seed's is above one of the baseline's, is "
        f"{chance.value:.2f} ({chance.low:.2f} to {chance.high:.2f}).",
    ]


def _name(group: Group) -> str:
    return group.metric or "return"


def _value(value: float, group: Group, sign: str = "") -> str:
    """A metric may be as small as a learning rate, and a return that blew up has many digits."""
    is_extreme = abs(value) >= 1e15 or (group.metric and abs(value) < 1)
    return _number(value, f"{sign}.3g" if is_extreme else f"{sign},.2f")


def _number(value: float | np.floating, layout: str) -> str:
    return "-" if np.isnan(value) else format(value, layout)


def _either(values: Iterable[str]) -> str:
    return " | ".join(dict.fromkeys(values))


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def _table(rows: list[list[str]], numbers: bool) -> list[str]:
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.rjust(width) if numbers and column else cell.ljust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    ]
