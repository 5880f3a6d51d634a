"""Counts the collectives of training, and their bytes, on 2, 4 and 8 worker processes.

    python benchmarks collectives

They are read from gloo's flight recorder, which also sees those of DDP's reducer. Bytes are what
one worker puts in. The networks are the bundled ones, and the batches are smaller. Left out are
those of saving, and of the check in every 50th iteration that the workers' parameters agree.
"""

import argparse
import gc
import json
import math
import os
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from peers import runs
from peers.report import table

from alf_ddp.distributed.collectives import stop_sharing_memory
from alf_ddp.distributed.processes.spawning import launch
from alf_ddp.engine.update import Update
from alf_ddp.settings.gin_run import train_from_gin
from alf_ddp.training.callbacks.drift import DriftWatch
from alf_ddp.training.reporting.reporter import Reporter

SLOTS = 8
SHRUNK = {
    "ac_breakout": {"unroll_length": 2},
    "ppo_breakout": {"unroll_length": 2, "mini_batch_size": 8, "num_updates_per_train_iter": 1},
    "ppo_cartpole": {"unroll_length": 4, "mini_batch_size": 16, "num_updates_per_train_iter": 2},
    "sac_pendulum": {"initial_collect_steps": 16},
}
WARM_UP, COUNTED = 3, 3  # iterations
UPDATE, ITERATION, REPORT = "update", "iteration", "report"
# Whatever is made outside these calls belongs to the iteration.
CALLS = [(Update, "_update", UPDATE), (Reporter, "report", REPORT)]

Collective = tuple[str, int]  # its name, and bytes
Span = tuple[int, int]  # nanoseconds, by the recorder's clock


@contextmanager
def spans_of(owner: object, name: str) -> Iterator[list[Span]]:
    function, spans = getattr(owner, name), []

    def timed(*arguments: Any, **options: Any) -> Any:
        start = time.time_ns()
        result = function(*arguments, **options)
        spans.append((start, time.time_ns()))
        return result

    with mock.patch.object(owner, name, timed):
        yield spans


def recorded() -> Iterator[tuple[int, Collective]]:
    for entry in json.loads(torch._C._distributed_c10d._dump_fr_trace_json())["entries"]:
        tensors = zip(entry["input_sizes"], entry["input_dtypes"], strict=True)
        size = sum(math.prod(shape) * _item_size(dtype) for shape, dtype in tensors)
        yield entry["time_created_ns"], (entry["profiling_name"].removeprefix("gloo:"), size)


def _item_size(dtype: str) -> int:
    return getattr(torch, f"{dtype}Tensor")().element_size()


def count(name: str, folder: str) -> list[str]:
    """Trains as one of the workers, and describes the collectives of each kind."""
    settings = [
        f"create_environment.num_parallel_environments={SLOTS}",
        *(f"TrainerConfig.{key}={value}" for key, value in SHRUNK[name].items()),
        *runs.length(WARM_UP, COUNTED + 1),  # the last one checks and saves, and is left out
        "TrainerConfig.summary_interval=1",
    ]
    stop_sharing_memory()  # torch's flight recorder sees only what goes over gloo
    gc.collect()  # an earlier run's module would make each update ask which to average
    with ExitStack() as stack:
        ends = stack.enter_context(spans_of(DriftWatch, "on_iteration"))  # once in each iteration
        calls = [stack.enter_context(spans_of(owner, method)) for owner, method, _ in CALLS]
        train_from_gin(
            f"{name}.gin", settings, f"{folder}/{name}", threads_per_worker=1, device="cpu"
        )

    begin, end = ends[WARM_UP - 1][1], ends[WARM_UP + COUNTED - 1][1]
    spans = [(span, kind) for each, (*_, kind) in zip(calls, CALLS, strict=True) for span in each]
    found: dict[str, list[Collective]] = {UPDATE: [], ITERATION: [], REPORT: []}
    entries = list(recorded())
    if not entries or entries[0][0] > begin:
        raise RuntimeError("The flight recorder does not hold all counted iterations.")
    for moment, collective in entries:
        if begin < moment <= end:
            kinds = (kind for (start, stop), kind in spans if start <= moment <= stop)
            found[next(kinds, ITERATION)].append(collective)
    updates = sum(begin < start <= end for start, _ in calls[0])
    return [summary(each, updates if kind == UPDATE else COUNTED) for kind, each in found.items()]


def summary(collectives: list[Collective], times: int) -> str:
    counts = Counter(name for name, _ in collectives)
    names = " + ".join(f"{count / times:.3g} {name}" for name, count in counts.items())
    return f"{names or 'none'}, {sum(size for _, size in collectives) / times:,.0f} B"


def count_all(names: list[str], folder: str) -> dict[str, list[str]]:
    """One process serves all workloads, since starting it takes longer than they do."""
    return {name: count(name, folder) for name in names}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, nargs="+", default=[2, 4, 8])
    parser.add_argument("--workloads", nargs="+", choices=SHRUNK, default=list(SHRUNK))
    flags = parser.parse_args()

    os.environ["TORCH_FR_BUFFER_SIZE"] = "10000"
    counts = {}
    for workers in flags.workers:
        with tempfile.TemporaryDirectory() as folder:
            counts[workers] = launch(partial(count_all, flags.workloads, folder), workers)[0]
    rows = [[f"`{name}`", n, *counts[n][name]] for name in flags.workloads for n in counts]
    header = ["Per update", "Per iteration, besides", "Per report, about once a second"]
    print(table(["Workload", "Workers", *header], rows))


if __name__ == "__main__":
    main()
