"""Turns the measurements of speed.py into tables and a picture.

A workload's record has `chosen`, the setting of each library that ran it, and `rounds`. A round
maps library and setting to a measurement.
"""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .workloads import WORKLOADS

LIBRARIES = "alf_ddp", "SB3", "skrl", "SBX", "RLtools", "rejax"
OURS, SB3, SKRL, SBX, RLTOOLS, REJAX = LIBRARIES
ONE_WORKER, TWO_WORKERS = "1 worker, 1 thread", "2 workers, 1 thread"
DASH = "\N{EN DASH}"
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


def whole_rounds(
    records: dict[str, Record], libraries: Sequence[str] = LIBRARIES
) -> dict[str, Record]:
    """The records of `libraries`, without the round that was cut off."""
    whole = {}
    for name in filter(records.__contains__, WORKLOADS):
        settings = records[name].get("chosen", {})
        chosen = {library: settings[library] for library in libraries if library in settings}
        rounds = [
            each
            for each in records[name]["rounds"]
            if all(setting in each.get(library, {}) for library, setting in chosen.items())
        ]
        if rounds:
            whole[name] = {"chosen": chosen, "rounds": rounds}
    return whole


def _libraries(records: dict[str, Record]) -> list[str]:
    """Those that ran any workload."""
    return [one for one in LIBRARIES if any(one in each["chosen"] for each in records.values())]


def values(
    record: Record, library: str, field: str = "steps_per_second", setting: str | None = None
) -> list[float]:
    return [each[library][setting or record["chosen"][library]][field] for each in record["rounds"]]


def _on_all_cores(records: dict[str, Record]) -> dict[str, Record]:
    return {name: each for name, each in records.items() if not WORKLOADS[name].one_core_peer}


def markdown(machine: dict[str, Any], all_records: dict[str, Record]) -> str:
    records = _on_all_cores(all_records)
    libraries = _libraries(records)
    peers = [library for library in libraries if library != OURS]
    ratios, details = [], []
    for name, record in records.items():
        scaling = [] if machine["gpu"] else [_two_workers(record)]
        ratios.append([f"`{name}`", *(_times(record, peer) for peer in peers), *scaling])
        details += [_details(name, record, library) for library in libraries]
    header = ["Workload", "Library", "Setting", "Steps/s", "Range", "Start-up", "Peak memory"]
    rounds = " or ".join(
        map(str, sorted({len(record["rounds"]) for record in all_records.values()}))
    )
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    parts = [f"{_hardware(machine)}; {versions}. Medians and ranges of {rounds} rounds."]
    scaling = [] if machine["gpu"] else ["Speed of 2 workers ÷ 1 worker, with a thread each"]
    columns = ["Workload", *(f"Our speed ÷ {peer}'s" for peer in peers), *scaling]
    parts.append(table(columns, ratios))
    on_one_core = []
    for name, record in all_records.items():
        if (peer := WORKLOADS[name].one_core_peer) in record["chosen"]:
            on_one_core.append([f"`{name}`", peer, _times(record, peer)])
            details += [_details(name, record, library) for library in (OURS, peer)]
    if on_one_core:
        parts.append(table(["Workload on one core", "Peer", "Our speed ÷ the peer's"], on_one_core))
    parts.append(table(header, details))
    parts += [
        f"On `{name}`, SBX runs and trains the encoder twice: its networks cannot share one pass."
        for name, record in records.items()
        if WORKLOADS[name].shared and SBX in record["chosen"]
    ]
    return "\n\n".join(parts)


def _hardware(machine: dict[str, Any]) -> str:
    return ", ".join(filter(None, [machine["gpu"], machine["cpu"], f"{machine['cores']} cores"]))


def _times(record: Record, peer: str) -> str:
    if peer not in record["chosen"]:
        return DASH
    return f"{ratio(values(record, OURS), values(record, peer)):.2f}"


def _details(name: str, record: Record, library: str) -> list[str]:
    if library not in record["chosen"]:
        return ["", library, *[DASH] * 5]
    speed = spread(values(record, library))
    return [
        *(f"`{name}`" if library == OURS else "", library, record["chosen"][library]),
        *(f"{speed.median:,.0f}", f"{speed.low:,.0f} to {speed.high:,.0f}"),
        f"{statistics.median(values(record, library, 'start_up')):.1f} s",
        f"{max(values(record, library, 'memory')) / 1e9:.2f} GB",
    ]


def _two_workers(record: Record) -> str:
    one, two = (values(record, OURS, setting=each) for each in (ONE_WORKER, TWO_WORKERS))
    return f"{ratio(two, one):.2f}"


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

    if not (records := _on_all_cores(records)):
        return
    figure = Figure(figsize=(11, 4), dpi=150, layout="constrained")
    axes = figure.subplots()
    looks = {
        OURS: (OURS, "#1f6fd0"),
        SB3: ("Stable-Baselines3", "#a6adb5"),
        SKRL: (SKRL, "#e8a33d"),
        SBX: (SBX, "#4a9e72"),
    }
    libraries = _libraries(records)
    base = SB3 if all(SB3 in record["chosen"] for record in records.values()) else OURS
    width, legend = 0.9 / len(libraries), {}
    for group, record in enumerate(records.values()):
        for index, library in enumerate(libraries):
            place = group + width * (index - (len(libraries) - 1) / 2)
            label, colour = looks[library]
            text, bar = DASH, Spread(0, 0, 0)
            if library in record["chosen"]:
                text = f"{spread(values(record, library)).median:,.0f}"
                bar = ratio(values(record, library), values(record, base))
            legend[label] = axes.bar(place, bar.median, 0.93 * width, color=colour)
            axes.vlines(place, bar.low, bar.high, color="#222222", linewidth=1.2)
            top = place, bar.high
            axes.annotate(text, top, (0, 3), "data", "offset points", ha="center", size=7)
    axes.set_xticks(range(len(records)), list(records))
    axes.set_ylabel(f"Steps/s, relative to {looks[base][0]}")
    axes.set_title(f"Training speed on {_hardware(machine)}", loc="left", size=11)
    axes.set_xlabel("Labels are steps/s. Whiskers span the rounds.", color="#666666", size=9)
    axes.margins(x=0.02, y=0.1)
    axes.tick_params(length=0)
    axes.set_axisbelow(True)
    axes.grid(axis="y", color="#e6e6e6")
    axes.spines[["top", "right", "left"]].set_visible(False)
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path)
