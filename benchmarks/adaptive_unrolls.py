"""CartPole's time and steps to an average return of 475, with fixed and with growing batches.

python benchmarks adaptive_unrolls runs/unrolls
"""

import argparse
import json
import math
import statistics
import subprocess
import sys
from pathlib import Path

SEEDS = range(3)
STEPS = {"ac_cartpole.gin": 250_000, "ppo_cartpole.gin": 100_000}


def first_solved(folder: Path, file: str, seed: int, unrolls: int) -> tuple[float, float]:
    settings = f"random_seed={seed}", f"max_unrolls_per_update={unrolls}", "summary_interval=4"
    command = [sys.executable, "-m", "alf_ddp.train", f"--gin_file={file}", f"--root_dir={folder}"]
    command += ["--device=cpu", "--threads_per_worker=1"]
    command += [
        f"--gin_param=TrainerConfig.{s}" for s in (*settings, f"num_env_steps={STEPS[file]}")
    ]
    subprocess.run(command, check=True, capture_output=True)
    for row in map(json.loads, (folder / "metrics.jsonl").read_text().splitlines()):
        if row["episodes"] >= 100 and row["average_return"] >= 475:
            return row["seconds"], row["env_steps"]
    return math.inf, math.inf


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    root = parser.parse_args().folder
    for file in STEPS:
        results = {1: [], 8: []}
        for seed in SEEDS:
            for unrolls, runs in results.items():
                runs.append(first_solved(root / f"{file}-{unrolls}-{seed}", file, seed, unrolls))
        for unrolls, runs in results.items():
            seconds, steps = map(statistics.median, zip(*runs, strict=True))
            each = ", ".join(f"{s:.1f}" for s, _ in runs)
            print(
                f"{file}, up to {unrolls}: {seconds:.1f} s ({each}), {steps:,.0f} steps", flush=True
            )


if __name__ == "__main__":
    main()
