"""Turns the measurements of speed.py into tables and a picture.

A workload's record has `chosen`, each library's setting, and `rounds`. A round maps library and
setting to a measurement.
"""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

OURS, SB3, SKRL = LIBRARIES = "alf_ddp", "SB3", "skrl"
ONE_WORKER, TWO_WORKERS = "1 worker, 1 thread", "2 workers, 1 thread"
TARGETS = {
    "ac_breakout": 2.5,
    "ppo_breakout": 1.5,
    "ppo_cartpole": 3,
    "ppo_halfcheetah": 3,
    "dqn_cartpole": 3,
    "sac_pendulum": 2,
}
TWO_WORKER_TARGET = 0.9
BEGIN, END = "<!-- table -->", "<!-- /table -->"

Record = dict[str, Any]


class Spread(NamedTuple):
    median: float
    low: float
    high: float

    def __format__(self, spec: str) -> str:
        return f"{self.median:{spec}} ({self.low:{spec}} to {self.high:{spec}})"


def spread(values: Sequence[float]) -> Spread:
    return Spread(statistics.median(values), min(values), max(values))


def ratio(these: Sequence[float], those: Sequence[float]) -> Spread:
    """Taken within each round, since a machine's speed drifts."""
    return spread([this / that for this, that in zip(these, those, strict=True)])


def verdict(target: str, is_met: bool) -> str:
    return target if is_met else f"{target}, **missed**"


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in [header, *rows]]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def whole_rounds(records: dict[str, Record]) -> dict[str, Record]:
    """Without the round that was cut off. skrl runs last in each."""
    whole = {
        name: record | {"rounds": [each for each in record["rounds"] if each.get(SKRL)]}
        for name, record in records.items()
    }
    return {name: whole[name] for name in TARGETS if name in whole and whole[name]["rounds"]}


def values(
    record: Record, library: str, field: str = "steps_per_second", setting: str | None = None
) -> list[float]:
    return [each[library][setting or record["chosen"][library]][field] for each in record["rounds"]]


def markdown(machine: dict[str, Any], records: dict[str, Record]) -> str:
    ratios, details = [], []
    for name, record in records.items():
        sb3, skrl = (ratio(values(record, OURS), values(record, peer)) for peer in (SB3, SKRL))
        sb3_target = verdict(f"{TARGETS[name]}", sb3.median >= TARGETS[name])
        skrl_target = verdict("above 1", skrl.median > 1)
        ratios.append([f"`{name}`", f"{sb3:.2f}", sb3_target, f"{skrl:.2f}", skrl_target])
        details += [_details(name, record, library) for library in LIBRARIES]
    header = ["Workload", "Library", "Setting", "Steps/s", "Range", "Start-up", "Peak memory"]
    rounds = " or ".join(map(str, sorted({len(record["rounds"]) for record in records.values()})))
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    parts = [
        f"{_hardware(machine)}; {versions}. Medians and ranges of {rounds} rounds.",
        table(["Workload", "Times SB3", "Target", "Times skrl", "Target"], ratios),
        table(header, details),
    ]
    if "ac_breakout" in records and not machine["gpu"]:
        parts.append(_two_workers(records["ac_breakout"]))
    return "\n\n".join(parts)


def _hardware(machine: dict[str, Any]) -> str:
    return ", ".join(filter(None, [machine["gpu"], machine["cpu"], f"{machine['cores']} cores"]))


def _details(name: str, record: Record, library: str) -> list[str]:
    speed = spread(values(record, library))
    return [
        *(f"`{name}`" if library == OURS else "", library, record["chosen"][library]),
        *(f"{speed.median:,.0f}", f"{speed.low:,.0f} to {speed.high:,.0f}"),
        f"{statistics.median(values(record, library, 'start_up')):.1f} s",
        f"{max(values(record, library, 'memory')) / 1e9:.2f} GB",
    ]


def _two_workers(record: Record) -> str:
    one, two = (values(record, OURS, setting=each) for each in (ONE_WORKER, TWO_WORKERS))
    share = ratio(two, [2 * speed for speed in one])
    target = verdict(f"{TWO_WORKER_TARGET:.2f}", share.median >= TWO_WORKER_TARGET)
    return (
        f"On `ac_breakout`, 2 workers against twice one single-threaded worker: {share:.2f}, from "
        f"{spread(two).median:,.0f} and {spread(one).median:,.0f} steps/s. The target is {target}."
    )


def with_table(page: str, text: str) -> str:
    """`page` with `text` between its markers, which are added if it has none."""
    if BEGIN not in page and END not in page:
        page = f"{page.rstrip()}\n\n{BEGIN}\n{END}\n"
    before, _, rest = page.partition(BEGIN)
    if END not in rest:
        raise SystemExit(f"The page needs a line {BEGIN}, and after it a line {END}.")
    return f"{before}{BEGIN}\n\n{text}\n\n{END}{rest.partition(END)[2]}"


def draw(machine: dict[str, Any], records: dict[str, Record], path: Path) -> None:
    # Imported late: the pages of NumPy that this process shared would lower the contestants' PSS.
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), dpi=150, layout="constrained")
    axes = figure.subplots()
    looks = {
        OURS: (OURS, "#1f6fd0"),
        SB3: ("Stable-Baselines3", "#a6adb5"),
        SKRL: (SKRL, "#e8a33d"),
    }
    for index, (library, (label, colour)) in enumerate(looks.items()):
        bars = [ratio(values(each, library), values(each, SB3)) for each in records.values()]
        places = [place + 0.3 * (index - 1) for place in range(len(bars))]
        medians, lows, highs = zip(*bars, strict=True)
        axes.bar(places, medians, 0.28, label=label, color=colour)
        axes.vlines(places, lows, highs, color="#222222", linewidth=1.2)
        for place, high, record in zip(places, highs, records.values(), strict=True):
            text = f"{spread(values(record, library)).median:,.0f}"
            axes.annotate(text, (place, high), (0, 3), "data", "offset points", ha="center", size=8)
    axes.set_xticks(range(len(records)), list(records))
    axes.set_ylabel("Steps/s, relative to Stable-Baselines3")
    axes.set_title(f"Training speed on {_hardware(machine)}", loc="left", size=11)
    axes.set_xlabel("Labels are steps/s. Whiskers span the rounds.", color="#666666", size=9)
    axes.margins(x=0.02, y=0.1)
    axes.tick_params(length=0)
    axes.set_axisbelow(True)
    axes.grid(axis="y", color="#e6e6e6")
    axes.spines[["top", "right", "left"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path)
