"""Whole trainings in exact mode, on different numbers of workers, compared bit for bit.

    python benchmarks/exact_runs.py runs/exact [NAME...]

Each small configuration runs to its end on 1 and on 3 workers. The status is 1 if any two runs
differ. Breakout is in long_runs.py.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

SMALL = ("ac_cartpole", "ppo_cartpole", "dqn_cartpole", "sac_pendulum", "td3_pendulum")


def command(name: str, folder: Path, workers: int) -> list[str]:
    return [
        *(sys.executable, "-m", "alf_ddp.train", f"--gin_file={name}.gin", "--device=cpu"),
        *(f"--root_dir={folder}", f"--num_workers={workers}"),
        "--gin_param=TrainerConfig.exact_blocks=4",
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=SMALL)
    flags, differ = parser.parse_args(), False
    for name in flags.names:
        folders = [flags.folder / name / side for side in ("single", "ddp")]
        subprocess.run(command(name, folders[0], 1), check=True)
        subprocess.run(command(name, folders[1], 3), check=True)
        ours, theirs = (load_file(folder / "model.safetensors") for folder in folders)
        first, second = ((folder / "episodes.csv").read_bytes() for folder in folders)
        is_same = first == second and all(torch.equal(ours[key], theirs[key]) for key in ours)
        differ |= not is_same
        verdict, episodes = "identical" if is_same else "DIFFERENT", first.count(b"\n") - 1
        print(f"{name}, 1 and 3 workers: {verdict}, {episodes:,} episodes", flush=True)
    return int(differ)


if __name__ == "__main__":
    sys.exit(main())
