"""What a callback whose hooks do nothing costs `ppo_cartpole`. Run nothing else meanwhile.

python benchmarks callback_cost

Two whole runs differ by more than that on most machines. So the time that goes to calling
callbacks is also measured within each run, and that of a run without any is taken off.
"""

import argparse
import statistics
import tempfile
import time
from functools import partial
from typing import Any
from unittest import mock

from alf_ddp import train_from_gin
from alf_ddp.distributed.processes.spawning import launch
from alf_ddp.training import Callback
from alf_ddp.training.callbacks.runner import CallbackRunner


class Nothing(Callback):
    def on_start(self, run: Any) -> None: ...
    def on_iteration(self, run: Any) -> None: ...
    def on_evaluation(self, run: Any, metrics: Any) -> None: ...
    def on_summary(self, run: Any, metrics: Any) -> None: ...
    def on_end(self, run: Any) -> None: ...


def measure(folder: str, callbacks: list[Callback], steps: int) -> tuple[float, float]:
    """A run's seconds from its first hook to its last, and the share of them within hooks."""
    call, spans = CallbackRunner.call, []

    def timed(*arguments: Any) -> None:
        start = time.perf_counter()
        call(*arguments)
        spans.append((start, time.perf_counter()))

    settings = {"TrainerConfig.num_env_steps": steps, "TrainerConfig.callbacks": callbacks}
    with mock.patch.object(CallbackRunner, "call", timed):
        train_from_gin("ppo_cartpole.gin", settings, folder, threads_per_worker=1, device="cpu")
    seconds = spans[-1][1] - spans[0][0]
    return seconds, sum(end - start for start, end in spans) / seconds


def rounds(folder: str, count: int, steps: int) -> list[tuple[float, float]]:
    """For each, the ratio of the two runs' times, and the added share."""
    measure(f"{folder}/warm-up", [], 2000)
    results = []
    for index in range(count):
        order = [0, 1][:: 1 if index % 2 else -1]
        both = {n: measure(f"{folder}/{index}-{n}", [Nothing()] * n, steps) for n in order}
        results.append((both[1][0] / both[0][0], both[1][1] - both[0][1]))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=40_000)
    flags = parser.parse_args()
    rows = ["| Workers | Share of the time | Ratio of whole runs |", "|---|---|---|"]
    for workers in (1, 2):
        with tempfile.TemporaryDirectory() as folder:
            results = launch(partial(rounds, folder, flags.rounds, flags.steps), workers)[0]
        ratios, shares = zip(*results, strict=True)
        cells = [
            f"{statistics.median(x):{form}} ({min(x):{form}} to {max(x):{form}})"
            for x, form in ((shares, ".2%"), (ratios, ".2f"))
        ]
        rows.append(f"| {workers} | {' | '.join(cells)} |")
    print("\n".join(rows))


if __name__ == "__main__":
    main()
