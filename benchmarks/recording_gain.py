"""Steps/s of the manual's soft Q-learning, recorded and as Python. Run nothing else meanwhile.

python benchmarks/recording_gain.py
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

from alf_ddp.environments import create_environment
from alf_ddp.training import TrainerConfig, train

PAGE = Path(__file__).parent.parent / "docs/writing-an-algorithm.md"
WARM_UP, TIMED = 20, 300  # iterations


def run(algorithm: Any, recorded: bool) -> tuple[float, bytes]:
    """The steps per second, and the episodes."""
    config = TrainerConfig(
        algorithm_ctor=algorithm,
        unroll_length=4,
        mini_batch_size=128,
        num_iterations=WARM_UP + TIMED,
        summary_interval=WARM_UP,
        record_steps=recorded,
    )
    with tempfile.TemporaryDirectory() as folder:
        train(
            config, create_environment("CartPole-v1", 8), folder, device="cpu", threads_per_worker=1
        )
        first, *_, last = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
        speed = (last["env_steps"] - first["env_steps"]) / (last["seconds"] - first["seconds"])
        return speed, Path(folder, "episodes.csv").read_bytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=5)
    names: dict[str, Any] = {"__name__": "manual"}
    exec(PAGE.read_text().partition("```python")[2].partition("```")[0], names)
    ratios = []
    for _ in range(parser.parse_args().rounds):
        (python, expected), (recorded, episodes) = (
            run(names["SoftQLearning"], on) for on in (False, True)
        )
        if episodes != expected:
            raise SystemExit("The recorded run differs from Python's.")
        ratios.append(recorded / python)
    print(f"{statistics.median(ratios):.2f} times as fast ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
