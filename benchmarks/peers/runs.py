"""Runs a command, or our training, and watches it from outside."""

import csv
import json
import os
import shlex
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[2]


@dataclass(frozen=True)
class Run:
    """`memory` is in bytes, and `metrics` are the rows of our metrics.jsonl.

    `episodes` has the steps at the end of each of ours, and its return.
    """

    launched: float
    seconds: float
    memory: int
    output: str
    metrics: Sequence[dict[str, float]] = ()
    episodes: Sequence[tuple[float, float]] = ()

    @property
    def printed(self) -> list[dict[str, float]]:
        return [json.loads(line) for line in self.output.splitlines() if line.startswith('{"')]

    @property
    def start_up(self) -> float:
        """The seconds from the launch until every worker had ended its first update."""
        return max(line["first_update"] for line in self.printed) - self.launched

    def after_warm_up(self, name: str) -> float:
        """How much a metric grew from the first summary to the last."""
        return self.metrics[-1][name] - self.metrics[0][name]


def watch(command: Sequence[object], on_one_core: bool = False) -> Run:
    """Runs `command` in an empty folder, since MuJoCo leaves a log. Exits if it fails."""
    words = list(map(str, command))
    if on_one_core:
        words = ["taskset", "--cpu-list", str(max(os.sched_getaffinity(0))), *words]
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    ended = threading.Event()
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as pool:
        launched = time.time()
        with subprocess.Popen(
            words,
            cwd=folder,
            env=os.environ | {"PYTHONPATH": path},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        ) as job:
            memory = pool.submit(_peak_memory, psutil.Process(job.pid), ended)
            try:
                output, errors = job.communicate()
            finally:
                ended.set()
        seconds = time.time() - launched
    if job.returncode:
        sys.exit(f"{output}{errors}\nThis ended with status {job.returncode}: {shlex.join(words)}")
    return Run(launched, seconds, memory.result(), output)


def _peak_memory(root: psutil.Process, ended: threading.Event) -> int:
    """Of the whole process tree. PSS counts a page once, however many processes share it."""
    peak, pause = 0, 0.25
    while not ended.wait(pause):
        start, total = time.thread_time(), 0
        with suppress(psutil.Error):
            for process in [root, *root.children(recursive=True)]:
                with suppress(psutil.Error):
                    total += process.memory_full_info().pss
        peak = max(peak, total)
        # About 1% of a core. A fixed rate would slow a library that has 64 subprocesses.
        pause = min(max(100 * (time.thread_time() - start), 0.25), 5)
    return peak


def length(warm_up: int, timed: int) -> list[str]:
    """Gin settings for a run whose first summary ends its warm-up."""
    return [
        "TrainerConfig.num_env_steps=0",
        f"TrainerConfig.num_iterations={warm_up + timed}",
        f"TrainerConfig.summary_interval={warm_up}",
    ]


def train(name: str, gin: Sequence[str], flags: Sequence[str], on_one_core: bool = False) -> Run:
    """`python -m alf_ddp.train` on a bundled file."""
    file = f"--gin_file={name.removesuffix('.gin')}.gin"
    return train_with([file, *flags], ["import benchmarks.peers.first_update", *gin], on_one_core)


def train_with(flags: Sequence[str], gin: Sequence[str], on_one_core: bool = False) -> Run:
    """`python -m alf_ddp.train`, in a run folder that is then removed."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "alf_ddp.train", f"--root_dir={folder}", *flags]
        run = watch([*command, *(f"--gin_param={setting}" for setting in gin)], on_one_core)
        rows = Path(folder, "metrics.jsonl").read_text().splitlines()
        table = csv.DictReader(Path(folder, "episodes.csv").read_text().splitlines())
    episodes = [(float(row["env_steps"]), float(row["return"])) for row in table]
    return replace(run, metrics=list(map(json.loads, rows)), episodes=episodes)
