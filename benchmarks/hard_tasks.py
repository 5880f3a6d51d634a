"""How soon masks, hindsight and priorities solve their tasks, beside the way without.

    python benchmarks hard_tasks [taxi] [bits] [chain]

Each run ends once it reaches the goal. Times are in steps, and for the chain in updates.
The peers' rows need `pip install stable-baselines3 sb3-contrib`.
"""

import argparse
import json
import math
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peers import sb3_hard_tasks as sb3

from alf_ddp import train_from_gin
from alf_ddp.training import Callback, StopAtReturn

# When the goal was reached, or else the run ended; and the best evaluation until then.
Outcome = tuple[int, float]
RETURN, SUCCESS = "eval/average_return", "eval/info/is_success"


def ours(file: str, metric: str, seed: int, goal: float, **trainer: Any) -> Outcome:
    trainer |= {"random_seed": seed, "evaluate": True, "callbacks": [StopAtReturn(goal, metric)]}
    settings: dict[str, Any] = {"TrainerConfig.num_eval_episodes": 100}
    settings |= {f"TrainerConfig.{name}": value for name, value in trainer.items()}
    if metric == SUCCESS:
        settings["create_environment.info_keys"] = ("is_success",)
    with tempfile.TemporaryDirectory() as folder:
        train_from_gin(file, settings, folder, device="cpu", threads_per_worker=1)
        lines = (Path(folder) / "metrics.jsonl").read_text().splitlines()
    evaluations = [each for each in map(json.loads, lines) if metric in each]
    return evaluations[-1]["env_steps"], max(each[metric] for each in evaluations)


taxi = partial(ours, metric=RETURN)
bits = partial(ours, "dqn_bit_flipping.gin", SUCCESS, eval_interval=32)


class StopAtTrueValues(Callback):
    """Schaul et al.'s measure on their chain: Q's mean squared error against the true values.

    The return would not do. Any guess above 0 for the next place makes the right action greedy.
    """

    def on_iteration(self, run: Any) -> None:
        places, true = torch.arange(12), torch.zeros(12, 2)
        true[places, places % 2] = run.algorithm.gamma ** (11 - places)
        with torch.no_grad():
            self.error = float((run.algorithm.q(places)[0] - true).square().mean())
        self.updates = run.algorithm.num_updates
        if self.error < 1e-3:
            run.stop()


def chain(seed: int, goal: float, **trainer: Any) -> Outcome:
    stop = StopAtTrueValues()
    trainer |= {"random_seed": seed, "callbacks": [stop], "num_env_steps": 60_000}
    settings = {f"TrainerConfig.{name}": value for name, value in trainer.items()}
    with tempfile.TemporaryDirectory() as folder:
        flags = {"device": "cpu", "threads_per_worker": 1}
        train_from_gin("dqn_chain_prioritized.gin", settings, folder, **flags)
    return stop.updates, -stop.error


# By task: the goal, the number of seeds, and the ways to train.
TASKS: dict[str, tuple[float, int, dict[str, Callable[..., Outcome]]]] = {
    "taxi": (
        7,
        3,
        {
            "`ppo_taxi`": partial(taxi, "ppo_taxi.gin", eval_interval=4),
            "`dqn_taxi`": partial(taxi, "dqn_taxi.gin", eval_interval=256),
            "sb3-contrib's `MaskablePPO`": sb3.taxi,
        },
    ),
    "bits": (
        0.9,
        3,
        {
            "`dqn_bit_flipping`": bits,
            "The same without hindsight": partial(bits, her_proportion=0.0),
            "Stable-Baselines3's `HerReplayBuffer`": sb3.bits,
        },
    ),
    "chain": (
        -1e-3,
        21,
        {
            "`dqn_chain_prioritized`": chain,
            "The same with uniform replay": partial(
                chain, priority_replay=False, priority_replay_beta=0.4
            ),
        },
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=TASKS, help=", ".join(TASKS))
    print("| Task | Trained by | Each seed | Median |\n|---|---|---|---|")
    for name in parser.parse_args().names:
        goal, seeds, ways = TASKS[name]
        for way, train in ways.items():
            outcomes = [train(seed=seed, goal=goal) for seed in range(seeds)]
            cells = [
                f"{when:,}" if best >= goal else f"not in {when:,} (at best {best:.2f})"
                for when, best in outcomes
            ]
            times = [when if best >= goal else math.inf for when, best in outcomes]
            cells = cells if seeds < 6 else [f"{seeds} seeds, {min(times):,} to {max(times):,}"]
            median = f"{statistics.median(times):,}".replace("inf", "")
            print(f"| {name} | {way} | {'; '.join(cells)} | {median} |", flush=True)


if __name__ == "__main__":
    main()
