"""The comparison in words. The first group is the baseline."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from alf_ddp.comparison.analysis import CONFIDENCE, MIN_SEEDS, agreement, are_identical, difference
from alf_ddp.comparison.runs import Array, Group, Run
from alf_ddp.errors import printable
from alf_ddp.run_folder import RECENT_EPISODES

_SEED = "TrainerConfig.random_seed"


def report(groups: Sequence[Group]) -> str:
    baseline, *others = groups
    sections = [_summary(groups), _configurations(groups)]
    for group in others:
        lines = list(_agreements(baseline, group))
        if len(baseline.runs + group.runs) > 2 or not are_identical(*baseline.runs, *group.runs):
            lines.append(_verdict(baseline, group))
        sections.append([f"{group.name} against {baseline.name}:", *_indented(lines)])
    return "\n\n".join("\n".join(section) for section in sections if section)


def _summary(groups: Sequence[Group]) -> list[str]:
    speeds = [np.mean([run.steps_per_second for run in group.runs]) for group in groups]
    rows = [["run", "seeds", "workers", "steps", "final return", "steps/s", "speed-up"]]
    for group, speed in zip(groups, speeds, strict=True):
        returns = _returns(group, group.steps)
        spread = f" +/- {_number(returns.std(ddof=1))}" if len(returns) > 1 else ""
        rows.append(
            [
                group.name,
                str(len(group.by_seed)),
                _either(str(run.workers) for run in group.runs),
                f"{group.steps:,}",
                _number(returns.mean()) + spread,
                _number(speed, ",.0f"),
                _number(speed / speeds[0], ".2f"),
            ]
        )
    note = f"The final return is the mean of the last {RECENT_EPISODES} episodes"
    if any(len(group.by_seed) > 1 for group in groups):
        note += ", +/- the deviation over seeds"
    repeats = [
        f"{group.name} has several runs of one seed; only the first of them is counted."
        for group in groups
        if len(group.by_seed) < len(group.runs)
    ]
    return [*_table(rows, numbers=True), f"{note}.", *repeats]


def _configurations(groups: Sequence[Group]) -> list[str]:
    runs = [run for group in groups for run in group.runs]
    if len(runs) == 1:
        return []
    names = sorted({name for run in runs for name in run.settings})
    differing = [name for name in names if len({run.settings.get(name) for run in runs}) > 1]
    if differing == [_SEED] and len(runs) > len(groups):
        return ["The configurations are the same, apart from the seeds."]
    if not differing:
        return ["The configurations are the same."]
    rows = [["setting", *(group.name for group in groups)]]
    for name in differing:
        values = [_either(run.settings.get(name, "-") for run in group.runs) for group in groups]
        rows.append([name, *values])
    return ["The configurations differ:", *_indented(_table(rows, numbers=False))]


def _agreements(baseline: Group, group: Group) -> Iterator[str]:
    if len(baseline.runs) == len(group.runs) == 1:
        yield f"The runs {_agreement(baseline.runs[0], group.runs[0])}."
        return
    for seed in sorted(baseline.by_seed.keys() & group.by_seed.keys()):
        yield f"The runs of seed {seed} {_agreement(baseline.by_seed[seed], group.by_seed[seed])}."


def _agreement(first: Run, second: Run) -> str:
    episodes, steps, parts_at = agreement(first, second)
    if are_identical(first, second):
        return (
            f"are identical up to step {steps:,}, their last: the same {episodes:,} episodes and "
            "the same weights, bit for bit"
        )
    if not episodes:
        return "differ from the first episode on" if parts_at else "have no episodes to compare"
    rest = f"and part at step {parts_at:,}" if parts_at else "which is as far as both go"
    return f"are identical up to step {steps:,} ({episodes:,} episodes), {rest}"


def _verdict(baseline: Group, group: Group) -> str:
    steps = min(baseline.steps, group.steps)
    first, second = _returns(baseline, steps), _returns(group, steps)
    if min(len(first), len(second)) < MIN_SEEDS:
        return (
            f"Too few seeds ({len(second)} against {len(first)}) to judge a difference in return: "
            f"that takes at least {MIN_SEEDS} on each side."
        )
    if np.isnan([*first, *second]).any():
        return f"The returns cannot be judged: a run has finished no episode by step {steps:,}."
    mean, low, high = difference(first, second)
    judgement = "within what" if low <= 0 <= high else "more than"
    return (
        f"At step {steps:,} the return differs by {mean:+,.2f} ({CONFIDENCE:.0%} confidence "
        f"interval {low:+,.2f} to {high:+,.2f}): {judgement} the seeds explain."
    )


def _returns(group: Group, steps: int) -> Array:
    return np.concatenate([run.average_return(np.array([steps])) for run in group.by_seed.values()])


def _number(value: float | np.floating, layout: str = ",.2f") -> str:
    return "-" if np.isnan(value) else format(value, layout)


def _either(values: Iterable[str]) -> str:
    return printable(" | ".join(dict.fromkeys(values)))


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def _table(rows: list[list[str]], numbers: bool) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.rjust(width) if numbers and column else cell.ljust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    ]
