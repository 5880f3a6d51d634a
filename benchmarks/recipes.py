"""Trains from `--algo` and `--env`, and keeps each run's curve in benchmarks/curves/recipes.

    python benchmarks recipes runs/recipes [NAME...] [--seeds 0 1 2]

A curve has the mean return of the training episodes in each tenth of the run. The score is that of
the final policy, played greedily over 100 episodes. A run that was cut off goes on where it was.
The status is 1 if a median misses its target. LunarLander needs the extra `box2d`.
"""

import argparse
import csv
import json
import statistics
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from alf_ddp import load_policy, train_from_recipe

CURVES = Path(__file__).parent / "curves" / "recipes"
POINTS = 10


class Task(NamedTuple):
    algo: str
    env: str
    target: float | None = None
    settings: Sequence[str] = ()


_RND = "TrainerConfig.reward_bonus=@RandomNetworkDistillation"
# As peers/run_sbx_crossq.py has them: one environment, and one update after each step.
_AS_SBX = (
    "create_environment.num_parallel_environments=1",
    "TrainerConfig.unroll_length=1",
    "TrainerConfig.num_updates_per_train_iter=1",
    "TrainerConfig.mini_batch_size=256",
    "TrainerConfig.initial_collect_steps=1000",
    "ActorDistributionNetwork.fc_layer_params=(256, 256)",
    "CriticNetwork.fc_layer_params=(256, 256)",
    "CrossQAlgorithm.gamma=0.99",
)

TASKS = {
    "ppo_lunar_lander": Task("ppo", "LunarLander-v3", 200),
    "dqn_lunar_lander": Task("dqn", "LunarLander-v3", 200),
    "dqn_mountain_car": Task("dqn", "MountainCar-v0", -110),
    "ppo_hopper": Task("ppo", "Hopper-v5", 2000),
    "qrdqn_cartpole": Task("qrdqn", "CartPole-v1", 475),
    "pqn_cartpole": Task("pqn", "CartPole-v1", 475),
    "ppo_sparse": Task("ppo", "MountainCarContinuous-v0"),
    "ppo_rnd_sparse": Task("ppo", "MountainCarContinuous-v0", 90, [_RND]),
    "td7_halfcheetah": Task(
        "td7",
        "HalfCheetah-v5",
        7000,
        ["Td7Algorithm.width=128", "TrainerConfig.num_env_steps=100000"],
    ),
    "crossq_pendulum": Task(
        "crossq", "Pendulum-v1", None, [*_AS_SBX, "TrainerConfig.num_env_steps=6000"]
    ),
    "crossq_hopper": Task(
        "crossq", "Hopper-v5", None, [*_AS_SBX, "TrainerConfig.num_env_steps=50000"]
    ),
}


def curve(episodes: np.ndarray, steps: int) -> dict[int, float]:
    """By the steps at the end of each tenth. `episodes` is `[N, 2]`: the steps, and the return."""
    tenths = (episodes[:, 0] - 1) * POINTS // steps
    return {
        (int(tenth) + 1) * steps // POINTS: episodes[tenths == tenth, 1].mean()
        for tenth in np.unique(tenths)
    }


def keep_curve(name: str, seed: int, points: Mapping[int, float]) -> None:
    """Makes `points` the seed's column of the table `name`."""
    file, rows = CURVES / f"{name}.csv", {}
    if file.exists():
        rows = {int(x["env_steps"]): x for x in csv.DictReader(file.read_text().splitlines())}
    for steps, value in points.items():
        rows.setdefault(steps, {"env_steps": steps})[f"seed_{seed}"] = f"{value:.1f}"
    CURVES.mkdir(exist_ok=True)
    with file.open("w", newline="") as stream:
        columns = sorted({column for row in rows.values() for column in row})
        table = csv.DictWriter(stream, columns, lineterminator="\n")
        table.writeheader()
        table.writerows(rows[steps] for steps in sorted(rows))


def score(name: str, seed: int, folder: Path) -> tuple[int, float]:
    """The steps that the run took, and its final policy's return."""
    task = TASKS[name]
    settings = [*task.settings, f"TrainerConfig.random_seed={seed}"]
    train_from_recipe(task.algo, task.env, settings, folder, device="cpu", threads_per_worker=1)
    steps = json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])["env_steps"]
    episodes = np.genfromtxt(folder / "episodes.csv", delimiter=",", skip_header=1, usecols=(0, 2))
    keep_curve(name, seed, curve(episodes, steps))
    return steps, load_policy(folder).evaluate(100).mean


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=TASKS, help=", ".join(TASKS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    flags, missed = parser.parse_args(), False

    print("| Task | Steps | Each seed | Median | Target |\n|---|---|---|---|---|")
    for name in flags.names:
        results = [score(name, seed, flags.folder / name / f"seed-{seed}") for seed in flags.seeds]
        steps, scores = zip(*results, strict=True)
        median, target = statistics.median(scores), TASKS[name].target
        missed = missed or (target is not None and median < target)
        each = "; ".join(f"{each:,.0f}" for each in scores)
        print(f"| `{name}` | {steps[0]:,} | {each} | {median:,.0f} | {target or ''} |", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
