"""Whether time and memory grow faster than the work, and a worker's cost faster than its share.

    python benchmarks scale

Times leave out start-up and a warm-up. Run nothing else meanwhile.
"""

import argparse
import re
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

from peers import runs
from peers.report import ratio, spread, table
from peers.workloads import WORKLOADS

FACTOR = 10
TIMED = {"ppo_cartpole": 40, "dqn_cartpole": 400}  # iterations of the base
CASES = {"base": (1, 1), f"{FACTOR}x the slots": (FACTOR, 1), f"{FACTOR}x the steps": (1, FACTOR)}
SHARED, WORKERS = "ppo_cartpole", (2, 8)
COSTS = {"CPU seconds": "{:.2f}", "Of its main thread": "{:.2f}", "Peak memory": "{:.0f} MB"}


def settings(name: str, wider: int, timed: int) -> list[str]:
    """`wider` times the slots, each of which does and stores as much as in the bundled file."""
    work = WORKLOADS[name]
    sizes = {
        "create_environment.num_parallel_environments": work.slots,
        "TrainerConfig.mini_batch_size": work.batch,
        "TrainerConfig.replay_buffer_length": work.replay,
        "TrainerConfig.initial_collect_steps": work.initial_steps,
    }
    scaled = [f"{setting}={wider * size}" for setting, size in sizes.items() if size]
    return [*scaled, *runs.length(work.warm_up, timed)]


def growth(name: str, timed: int, rounds: int) -> list[list[str]]:
    measured: dict[str, list[runs.Run]] = {case: [] for case in CASES}
    for _ in range(rounds):
        for case, (wider, longer) in CASES.items():
            gin = settings(name, wider, longer * timed)
            measured[case].append(runs.train(name, gin, ["--device=cpu", "--threads_per_worker=1"]))
    seconds = {case: [run.after_warm_up("seconds") for run in measured[case]] for case in CASES}
    memory = {case: max(run.memory for run in measured[case]) for case in CASES}
    return [
        [
            *(f"`{name}`, {case}", f"{measured[case][0].after_warm_up('env_steps'):,}"),
            f"{spread(seconds[case]).median:.2f}",
            "1" if case == "base" else f"{ratio(seconds[case], seconds['base']):.1f}",
            *(f"{memory[case] / 1e6:.0f} MB", f"{memory[case] / memory['base']:.2f}"),
        ]
        for case in CASES
    ]


def own_cost(gin: list[str], folder: str) -> tuple[float, float, float]:
    """Trains as a worker. Gives its CPU seconds with and without gloo's threads, and its MB."""
    from alf_ddp import train_from_gin
    from alf_ddp.training.reporting.reporter import Reporter

    write, clock = Reporter.write, []

    def timed_write(self: Any, metrics: Any) -> None:
        write(self, metrics)
        clock.append((time.process_time(), time.thread_time()))

    Reporter.write = timed_write
    train_from_gin(f"{SHARED}.gin", gin, folder, threads_per_worker=1, device="cpu")
    # Not PSS, which would fall as more workers share torch's libraries.
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return clock[-1][0] - clock[0][0], clock[-1][1] - clock[0][1], 1024 * int(kilobytes) / 1e6


def shares(timed: int) -> list[list[str]]:
    # Imported late: pages of torch that this process shared would lower the PSS of `growth`.
    from alf_ddp.distributed.processes.spawning import launch

    costs = {}
    for workers in WORKERS:
        with tempfile.TemporaryDirectory() as folder:
            each = launch(partial(own_cost, settings(SHARED, workers, timed), folder), workers)
        costs[workers] = [statistics.median(values) for values in zip(*each, strict=True)]
    rows = []
    for workers, values in costs.items():
        row = [f"`{SHARED}`, {workers} workers of {WORKLOADS[SHARED].slots} slots"]
        for value, base, form in zip(values, costs[WORKERS[0]], COSTS.values(), strict=True):
            row += [form.format(value), f"{value / base:.2f}"]
        rows.append(row)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="of the first table")
    parser.add_argument("--length", type=float, default=1, help="scales the timed iterations")
    flags = parser.parse_args()

    timed = {name: max(1, round(flags.length * count)) for name, count in TIMED.items()}
    rows = [row for name in timed for row in growth(name, timed[name], flags.rounds)]
    first = table(["One worker", "Steps", "Seconds", "Ratio", "Peak memory", "Ratio"], rows)
    header = ["The median worker", *(word for cost in COSTS for word in (cost, "Ratio"))]
    print(first, table(header, shares(timed[SHARED])), sep="\n\n")


if __name__ == "__main__":
    main()
