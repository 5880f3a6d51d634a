"""The recipes beside the peers' published settings.

    python benchmarks time_to_score [ENV...]    # seconds to a score, beside Stable-Baselines3
    python benchmarks time_to_score --crossq    # the curves of SBX's CrossQ, for recipes.py's

The two libraries take turns. An uncounted trial picks the peer's threads, and fills our cache of
compiled kernels.
"""

import argparse
import math
import os
import statistics
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import recipes
from peers import report, runs
from speed import PEER_PACKAGES, peer_python

SEEDS = 0, 1, 2


class Race(NamedTuple):
    """It ends once the mean return of the last `episodes` training episodes is `score`."""

    algo: str
    score: float
    episodes: int
    zoo_steps: int
    seeds: tuple[int, ...] = SEEDS


RACES = {
    "CartPole-v1": Race("ppo", score=475, episodes=100, zoo_steps=100_000),
    "Pendulum-v1": Race("sac", score=-200, episodes=20, zoo_steps=20_000),
    # The peer takes a quarter of an hour for each seed.
    "LunarLander-v3": Race("ppo", score=200, episodes=100, zoo_steps=1_000_000, seeds=(0, 1)),
}
CROSSQ_STEPS = {"crossq_pendulum": 6000, "crossq_hopper": 50_000}


class Result(NamedTuple):
    """All are infinite for a run that has ended without the score."""

    steps: float = math.inf
    training_seconds: float = math.inf
    command_seconds: float = math.inf


def result_of(race: Race, episodes: np.ndarray, training: float, command: float) -> Result:
    means = np.convolve(episodes[:, 1], np.ones(race.episodes), "valid") / race.episodes
    if len(episodes) < race.episodes or means.max() < race.score:
        return Result()
    return Result(episodes[-1, 0], training, command)


def ours(env: str, race: Race, seed: int) -> Result:
    settings = [
        "import benchmarks.peers.stop_at_score",
        "TrainerConfig.callbacks=[@StopAtScore()]",
        f"StopAtScore.score={race.score}",
        f"StopAtScore.episodes={race.episodes}",
        f"TrainerConfig.random_seed={seed}",
    ]
    run = runs.train_with([f"--algo={race.algo}", f"--env={env}", "--device=cpu"], settings)
    return result_of(race, np.array(run.episodes), run.metrics[-1]["seconds"], run.seconds)


def peer(python: Path, kind: str, env: str, **numbers: float) -> runs.Run:
    flags = [f"--{name}={value}" for name, value in numbers.items()]
    return runs.watch([python, runs.ROOT / "benchmarks/peers/run_to_score.py", kind, env, *flags])


def zoo(python: Path, env: str, race: Race, seed: int, threads: int) -> Result:
    goal = {"score": race.score, "episodes": race.episodes}
    run = peer(python, "zoo", env, steps=race.zoo_steps, seed=seed, threads=threads, **goal)
    printed = run.printed[-1]
    return result_of(race, np.array(printed["episodes"]), printed["seconds"], run.seconds)


def race_rows(python: Path, env: str, seeds: list[int] | None) -> list[list[str]]:
    race = RACES[env]

    def trial_seconds(threads: int) -> float:
        run = peer(python, "zoo", env, steps=race.zoo_steps // 50, threads=threads)
        return run.printed[-1]["seconds"]

    threads = min({1, len(os.sched_getaffinity(0))}, key=trial_seconds)
    ours(env, race._replace(score=-1e9), seed=0)
    results: dict[str, list[Result]] = {"alf_ddp": [], "Stable-Baselines3": []}
    for seed in seeds or race.seeds:
        results["alf_ddp"].append(ours(env, race, seed))
        results["Stable-Baselines3"].append(zoo(python, env, race, seed, threads))
        print(env, seed, threads, [own[-1] for own in results.values()], file=sys.stderr)
    rows = []
    for library, own in results.items():
        steps, training, command = zip(*own, strict=True)
        each = ", ".join(f"{seconds:.1f}" for seconds in command)
        medians = [f"{statistics.median(seconds):.1f}" for seconds in (training, command)]
        rows.append([env, library, f"{statistics.median(steps):,.0f}", *medians, each])
    return rows


def keep_sbx_curves(python: Path, names: list[str], seeds: list[int]) -> None:
    for name in names:
        for seed in seeds:
            steps = CROSSQ_STEPS[name]
            run = peer(python, "crossq", recipes.TASKS[name].env, steps=steps, seed=seed)
            points = recipes.curve(np.array(run.printed[-1]["episodes"]), steps)
            recipes.keep_curve(f"{name}_sbx", seed, points)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=", ".join([*RACES, *CROSSQ_STEPS]))
    parser.add_argument("--crossq", action="store_true")
    parser.add_argument("--seeds", type=int, nargs="+", help="default: those of the manual")
    parser.add_argument("--peer_venv", type=Path, default=runs.ROOT / ".venv-peers")
    parser.add_argument("--no_install", action="store_true", help="take that venv as it is")
    flags = parser.parse_args()
    packages = [*PEER_PACKAGES, "gymnasium[box2d]"]
    python = peer_python(flags.peer_venv, packages, install=not flags.no_install)
    if flags.crossq:
        return keep_sbx_curves(
            python, flags.names or list(CROSSQ_STEPS), flags.seeds or list(SEEDS)
        )
    rows = [row for env in flags.names or RACES for row in race_rows(python, env, flags.seeds)]
    header = ["Task", "Library", "Steps", "Training, s", "Whole command, s", "Each seed's command"]
    print(report.table(header, rows))


if __name__ == "__main__":
    main()
