"""Prioritized replay's speed over uniform replay's, each full. Run nothing else meanwhile.

python benchmarks priority_cost [--steps 1000000]
"""

import argparse
import statistics
import time
from dataclasses import replace

import torch

from alf_ddp.engine.engine import Engine
from alf_ddp.environments.backends.batched import open_environment
from alf_ddp.settings.gin_files import GinTables
from alf_ddp.settings.gin_run import read_source
from alf_ddp.training.build import build_algorithm


def filled(file: str, steps: int, priority_replay: bool) -> Engine:
    with GinTables().in_force():
        config, recipe = read_source([file], []).settings()
        sizes = {"replay_buffer_length": steps, "initial_collect_steps": steps}
        config = replace(config, priority_replay=priority_replay, **sizes)
        slots = recipe.num_parallel_environments
        environment = open_environment(recipe, 0, range(slots), "cpu", torch.float32)
        spaces = environment.observation_space, environment.action_space
        algorithm, _ = build_algorithm(config, spaces, 0)
    engine = Engine(algorithm, environment, config, seed=0, blocks=2)
    engine.start()
    while algorithm.num_updates < 1000:
        engine.iterate(0.5)
    return engine


def seconds(engine: Engine) -> float:
    start = time.perf_counter()
    for _ in range(150):
        engine.iterate(0.5)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=1_000_000)
    steps = parser.parse_args().steps
    torch.set_num_threads(1)
    print("| Configuration | Ratio | Range |\n|---|---|---|")
    for name in ("dqn_cartpole", "sac_pendulum"):
        uniform, prioritized = (filled(f"{name}.gin", steps, each) for each in (False, True))
        ratios = [seconds(uniform) / seconds(prioritized) for _ in range(9)]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"| `{name}` | {statistics.median(ratios):.2f} | {spread} |", flush=True)


if __name__ == "__main__":
    main()
