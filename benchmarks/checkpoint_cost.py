"""Measures what checkpoints cost: on Breakout's actor-critic, and as replay grows tenfold.

    python benchmarks checkpoint_cost runs/cost

The folder, which must be new, decides the disk that is measured. It is removed at the end.
"""

import argparse
import multiprocessing
import re
import resource
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch

from alf_ddp.data.frames import frames_needed
from alf_ddp.data.replay import Replay
from alf_ddp.distributed.checkpoint_folder import CheckpointFolder
from alf_ddp.distributed.stop_vote import SAVE_SECONDS
from alf_ddp.environments import TimeStep

SLOTS, ROUNDS = 8, 3


def breakout(folder: Path) -> None:
    command = [sys.executable, "-m", "alf_ddp.train", "--gin_file=ac_breakout.gin", "--device=cpu"]
    command += ["--num_workers=2", f"--root_dir={folder}"]
    command += [
        f"--gin_param=TrainerConfig.{p}" for p in ("num_iterations=9", "checkpoint_interval=1")
    ]
    subprocess.run(command, check=True, capture_output=True)
    log = (folder / "logs/worker-0.log").read_text()
    times = [float(seconds) for seconds in re.findall(r"Saved iteration \d+ in (\S+) s", log)]
    size = sum(path.stat().st_size for path in folder.glob("checkpoints/000000009/*"))
    print(
        f"Breakout: {size / 1e6:.0f} MB in {statistics.median(times):.2f} s ({min(times):.2f} to "
        f"{max(times):.2f}), {statistics.median(times) / SAVE_SECONDS:.3%} of the interval"
    )


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def empty_replay(steps: int) -> tuple[Replay, torch.Tensor]:
    observation = torch.ones(SLOTS, 4, 84, 84, dtype=torch.uint8)
    frames = frames_needed(steps // SLOTS, 1, 4, observation[0].nbytes)
    return Replay(observation, SLOTS, steps // SLOTS, frames, 4), observation


def save(folder: Path, steps: int) -> tuple[float, int]:
    """The seconds, and by how much the peak of memory rose."""
    replay, observation = empty_replay(steps)
    no = torch.zeros(SLOTS, dtype=torch.bool)
    for _ in range(steps // SLOTS * 5 // 4):  # so that the buffers wrap
        replay.add(no.long(), (), (), TimeStep(observation, no.float(), no, no, no, observation))
    before, start = peak_bytes(), time.perf_counter()
    CheckpointFolder(folder).save(1, lambda: {"replay": replay.state_dict()}, keep=1)
    return time.perf_counter() - start, peak_bytes() - before


def resume(folder: Path, steps: int) -> tuple[float, int]:
    """As `save`. The time includes the checksums; the rise, the replay itself."""
    replay, _ = empty_replay(steps)
    before, start = peak_bytes(), time.perf_counter()
    replay.load_state_dict(CheckpointFolder(folder).latest().read("replay"), np.zeros(0, int))
    return time.perf_counter() - start, peak_bytes() - before


def replay_cost(root: Path) -> None:
    print("| Atari steps | Size | Saving | Memory added | Resuming | Memory added |")
    print("|---" * 6 + "|")
    for steps in (20_000, 200_000):
        results = {save: [], resume: []}
        for _ in range(ROUNDS):
            shutil.rmtree(root / "replay", ignore_errors=True)
            for function, seen in results.items():
                # A new process each time, since the peak of memory never falls.
                with multiprocessing.get_context("fork").Pool(1) as pool:
                    seen.append(pool.apply(function, (root / "replay", steps)))
        size = sum(path.stat().st_size for path in root.glob("replay/*/*"))
        cells = [f"{steps:,}", f"{size / 1e6:,.0f} MB"]
        for seen in results.values():
            seconds, added = zip(*seen, strict=True)
            cells += [f"{statistics.median(seconds):.2f} s", f"{max(added) / 1e6:,.0f} MB"]
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    root = parser.parse_args().folder
    root.mkdir(parents=True)
    torch.set_num_threads(1)
    try:
        breakout(root / "breakout")
        replay_cost(root)
    finally:
        shutil.rmtree(root)
