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
from pathlib import Path

from alf_ddp import load_policy


def _without_lstm(*networks: str) -> list[str]:
    """A dense layer takes its place, and a minibatch has as many steps."""
    settings = ("lstm_hidden_size=None", "fc_layer_params=(64, 64)")
    params = [f"{network}.{each}" for network in networks for each in settings]
    return [*params, "TrainerConfig.burn_in_length=0"]


# By name: the gin file, more settings, and the least and the most that the median may be.
TASKS = {
    "ppo_cartpole": ("ppo_cartpole.gin", [], 475, None),
    "dqn_cartpole": ("dqn_cartpole.gin", [], 475, None),
    "ppo_pendulum": ("ppo_pendulum.gin", [], -180, None),
    "sac_pendulum": ("sac_pendulum.gin", [], -180, None),
    "td3_pendulum": ("td3_pendulum.gin", [], -180, None),
    "ppo_lstm_cartpole": ("ppo_lstm_cartpole.gin", [], 400, None),
    "without_lstm": ("ppo_lstm_cartpole.gin", ["EncodingNetwork.lstm_hidden_size=None"], None, 100),
    "dqn_lstm_cartpole": ("dqn_lstm_cartpole.gin", [], 400, None),
    "dqn_without_lstm": ("dqn_lstm_cartpole.gin", _without_lstm("QNetwork"), None, 100),
    "sac_lstm_pendulum": ("sac_lstm_pendulum.gin", [], -200, None),
    "sac_without_lstm": (
        "sac_lstm_pendulum.gin",
        _without_lstm("ActorDistributionNetwork", "CriticNetwork"),
        None,
        -500,
    ),
    "sac_point_maze": ("sac_point_maze.gin", [], 0.9, None),
    "dqn_mountain_car": ("dqn_mountain_car.gin", [], -130, None),
    "without_demonstrations": (
        "dqn_mountain_car.gin",
        ["TrainerConfig.demonstrations=None"],
        None,
        None,
    ),
    "ppo_halfcheetah": ("ppo_halfcheetah.gin", [], None, None),
    "sac_halfcheetah": ("sac_halfcheetah.gin", ["TrainerConfig.num_env_steps=100000"], 5000, None),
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
    parser.add_argument("--seeds", type=int, default=3, help="how many, counted from 0")
    flags, missed = parser.parse_args(), False

    print("| Configuration | Steps | Each seed | Median | Target |\n|---|---|---|---|---|")
    for name in flags.names:
        file, params, least, most = TASKS[name]
        means = []
        for seed in range(flags.seeds):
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
