"""Trains ac_cartpole.gin on five seeds, with and without DDP, and says when each was solved.

    python benchmarks/cartpole_seeds.py runs/cartpole

Solved is a mean return of 475 over 100 consecutive episodes. Runs that exist are not repeated.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import numpy as np

SEEDS = range(5)
GROUPS = {"single": 1, "ddp": 2}


def solved_at(folder: Path) -> str:
    steps, _, returns, _ = np.loadtxt(folder / "episodes.csv", delimiter=",", skiprows=1).T
    solved = np.flatnonzero(np.convolve(returns, np.ones(100), "valid") >= 475 * 100)
    return f"{steps[solved[0] + 99]:,.0f}" if len(solved) else "never"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    root = parser.parse_args().folder

    print("| Workers |", " | ".join(f"Seed {seed}" for seed in SEEDS), "|")
    print("|---" * (len(SEEDS) + 1) + "|")
    for name, workers in GROUPS.items():
        folders = [root / name / f"seed-{seed}" for seed in SEEDS]
        for seed, folder in zip(SEEDS, folders, strict=True):
            command = [
                *(sys.executable, "-m", "alf_ddp.train", "--gin_file=ac_cartpole.gin"),
                *(f"--gin_param=TrainerConfig.random_seed={seed}", f"--root_dir={folder}"),
                *(f"--num_workers={workers}", "--threads_per_worker=1", "--device=cpu"),
            ]
            if not folder.exists():
                subprocess.run(command, check=True)
        print(f"| {workers} |", " | ".join(map(solved_at, folders)), "|", flush=True)
    groups = [root / name for name in GROUPS]
    compare = [sys.executable, "-m", "alf_ddp.compare", *groups, f"--output={root}/comparison.png"]
    subprocess.run(compare, check=True)


if __name__ == "__main__":
    main()
