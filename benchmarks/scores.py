"""Trains bundled configurations on several seeds, and evaluates each greedily on 100 episodes.

    python benchmarks scores runs/scores [NAME...] [--seeds 3]

dqn_mountain_car needs the data set of examples/record_demonstrations.py.
Runs that are finished are not repeated. The status is 1 if a median misses its target.
"""

import argparse
import json
import statistics
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from alf_ddp import load_policy


def _without_lstm(*networks: str) -> list[str]:
    """A dense layer takes its place, and a minibatch has as many steps."""
    settings = ("lstm_hidden_size=None", "fc_layer_params=(64, 64)")
    params = [f"{network}.{each}" for network in networks for each in settings]
    return [*params, "TrainerConfig.burn_in_length=0"]


class Task(NamedTuple):
    """`least` and `most` are the bounds within which the median of the seeds must lie."""

    gin_file: str
    settings: Sequence[str] = ()
    least: float | None = None
    most: float | None = None
    seeds: int = 3


TASKS = {
    "ppo_cartpole": Task("ppo_cartpole.gin", least=475),
    # Some seeds of DQN lose a good policy late in the run, so three seeds would say little.
    "dqn_cartpole": Task("dqn_cartpole.gin", least=475, seeds=5),
    "dqn_lstm_cartpole": Task("dqn_lstm_cartpole.gin", least=400, seeds=8),
    "dqn_without_lstm": Task("dqn_lstm_cartpole.gin", _without_lstm("QNetwork"), most=100),
    "ppo_pendulum": Task("ppo_pendulum.gin", least=-180),
    "sac_pendulum": Task("sac_pendulum.gin", least=-180),
    "td3_pendulum": Task("td3_pendulum.gin", least=-180),
    "ppo_lstm_cartpole": Task("ppo_lstm_cartpole.gin", least=400),
    "without_lstm": Task(
        "ppo_lstm_cartpole.gin", ["EncodingNetwork.lstm_hidden_size=None"], most=100
    ),
    "sac_lstm_pendulum": Task("sac_lstm_pendulum.gin", least=-200),
    "sac_without_lstm": Task(
        "sac_lstm_pendulum.gin",
        _without_lstm("ActorDistributionNetwork", "CriticNetwork"),
        most=-500,
    ),
    "sac_point_maze": Task("sac_point_maze.gin", least=0.9),
    "dqn_mountain_car": Task("dqn_mountain_car.gin", least=-130),
    "without_demonstrations": Task("dqn_mountain_car.gin", ["TrainerConfig.demonstrations=None"]),
    "ppo_halfcheetah": Task("ppo_halfcheetah.gin"),
    "sac_halfcheetah": Task(
        "sac_halfcheetah.gin", ["TrainerConfig.num_env_steps=100000"], least=5000
    ),
}


def train(folder: Path, file: str, params: list[str]) -> dict[str, float]:
    """The run's last metrics."""
    finished = folder / ".finished"
    if not finished.exists():
        command = [sys.executable, "-m", "alf_ddp.train", f"--gin_file={file}", "--device=cpu"]
        command += [f"--root_dir={folder}", "--threads_per_worker=1"]
        subprocess.run([*command, *(f"--gin_param={param}" for param in params)], check=True)
        finished.touch()
    return json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=TASKS)
    parser.add_argument("--seeds", type=int, help="how many, counted from 0; usually 3")
    flags, missed = parser.parse_args(), False

    print("| Configuration | Steps | Each seed | Median | Target |\n|---|---|---|---|---|")
    for name in flags.names:
        file, params, least, most, seeds = TASKS[name]
        means = []
        for seed in range(flags.seeds or seeds):
            folder = flags.folder / name / f"seed-{seed}"
            last = train(folder, file, [*params, f"TrainerConfig.random_seed={seed}"])
            means.append(load_policy(folder).evaluate(100).mean)
        median = statistics.median(means)
        target = ""
        if least is not None:
            missed, target = missed or median < least, f"at least {least}"
        elif most is not None:
            missed, target = missed or median > most, f"at most {most}"
        form = ".2f" if abs(median) <= 1 else ".0f"
        each = ", ".join(f"{mean:{form}}" for mean in means)
        print(
            f"| `{name}` | {last['env_steps']:,} | {each} | {median:{form}} | {target} |",
            flush=True,
        )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
