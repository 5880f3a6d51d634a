"""PPO beside rsl_rl's on examples/drones.gin: the returns of three seeds, and the speed.

    python benchmarks robots

The two libraries take turns, with the same settings. An uncounted trial picks rsl_rl's threads.
"""

import argparse
import os
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
from peers import report, runs
from speed import peer_python

PEER_PACKAGES = ["torch==2.13.0", "rsl-rl-lib==6.1.0", "gin-config==0.5.0"]  # drones.py imports gin
UNROLL, MINIBATCHES = 24, 4
WINDOW = 10  # iterations, over whose episodes a point of a curve is the mean


class Work(NamedTuple):
    slots: int
    layers: tuple[int, ...]
    warm_up: int
    timed: int


EXAMPLE = Work(slots=256, layers=(256, 128, 64), warm_up=10, timed=140)


class Result(NamedTuple):
    """`episodes` has the steps at each one's end, and its return."""

    steps_per_second: float
    episodes: np.ndarray


def gin_settings(work: Work) -> list[str]:
    return [
        f"create_environment.num_parallel_environments={work.slots}",
        f"TrainerConfig.mini_batch_size={work.slots * UNROLL // MINIBATCHES}",
        f"ActorDistributionNetwork.fc_layer_params={work.layers}",
        f"ValueNetwork.fc_layer_params={work.layers}",
        *runs.length(work.warm_up, work.timed),
    ]


def ours(work: Work, seed: int, flags: list[str]) -> Result:
    settings = [*gin_settings(work), f"TrainerConfig.random_seed={seed}"]
    run = runs.train(str(runs.ROOT / "examples/drones.gin"), settings, flags)
    speed = run.after_warm_up("env_steps") / run.after_warm_up("seconds")
    return Result(speed, np.array(run.episodes))


def rsl_rl(python: object, work: Work, seed: int, threads: int, device: str = "cpu") -> Result:
    numbers = {"seed": seed, "threads": threads, "slots": work.slots}
    numbers |= {"warm_up": work.warm_up, "timed": work.timed}
    flags = [f"--{name}={value}" for name, value in numbers.items()]
    script = runs.ROOT / "benchmarks/peers/run_rsl_rl.py"
    run = runs.watch([python, script, *flags, f"--device={device}", "--layers", *work.layers])
    return Result(run.printed[-1]["steps_per_second"], np.array(run.printed[-1]["episodes"]))


def curve(result: Result, work: Work) -> np.ndarray:
    """The mean return in each `WINDOW` of iterations."""
    steps, returns = result.episodes.T
    windows = ((steps - 1) // (WINDOW * UNROLL * work.slots)).astype(int)
    return np.bincount(windows, returns) / np.bincount(windows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--peer_venv", type=Path, default=runs.ROOT / ".venv-peers-robots")
    parser.add_argument("--no_install", action="store_true", help="take that venv as it is")
    flags, work = parser.parse_args(), EXAMPLE
    python = peer_python(flags.peer_venv, PEER_PACKAGES, install=not flags.no_install)
    trial = work._replace(warm_up=2, timed=8)
    choices = {1, len(os.sched_getaffinity(0))}
    threads = max(choices, key=lambda count: rsl_rl(python, trial, 0, count).steps_per_second)
    results: dict[str, list[Result]] = {"alf_ddp": [], "rsl_rl": []}
    for seed in flags.seeds:
        results["alf_ddp"].append(ours(work, seed, ["--device=cpu"]))
        results["rsl_rl"].append(rsl_rl(python, work, seed, threads))
        print(f"Seed {seed} has ended.", file=sys.stderr)

    curves = {name: np.array([curve(x, work) for x in own]) for name, own in results.items()}
    speeds = {name: [x.steps_per_second for x in own] for name, own in results.items()}
    goal, window_steps = curves["rsl_rl"].mean(0)[-1], WINDOW * UNROLL * work.slots
    rows = []
    for name, own in curves.items():
        reached = np.flatnonzero(own.mean(0) >= goal)
        steps = f"{(reached[0] + 1) * window_steps:,}" if len(reached) else "never"
        finals = ", ".join(f"{each:.1f}" for each in own[:, -1])
        rows.append([name, finals, steps, f"{report.spread(speeds[name]):,.0f}"])
        print(name, own.mean(0).round(1).tolist(), file=sys.stderr)
    header = ["Library", "Last returns", f"Steps to a mean of {goal:.1f}", "Steps/s"]
    print(report.table(header, rows))
    times = report.ratio(speeds["alf_ddp"], speeds["rsl_rl"])
    print(f"\nalf_ddp is {times:.2f} times as fast. rsl_rl had {threads} threads.")


if __name__ == "__main__":
    main()
