"""Whole trainings in exact mode, on different numbers of workers, compared bit for bit.

    python benchmarks/exact_runs.py runs/exact [NAME...]

Each small configuration runs to its end on 1 and on 3 workers. Breakout runs 200k steps without
DDP, and on 2 workers that are killed and resumed. The status is 1 if any two runs differ.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import torch
from safetensors.torch import load_file

SMALL = ("ac_cartpole", "ppo_cartpole", "dqn_cartpole", "sac_pendulum", "td3_pendulum")
BREAKOUT = ("num_env_steps=2e5", "checkpoint_interval=150")


def command(name: str, folder: Path, workers: int) -> list[str]:
    settings = ("exact_blocks=4", *(BREAKOUT if name == "ac_breakout" else ()))
    return [
        *(sys.executable, "-m", "alf_ddp.train", f"--gin_file={name}.gin", "--device=cpu"),
        *(f"--root_dir={folder}", f"--num_workers={workers}"),
        *(f"--gin_param=TrainerConfig.{setting}" for setting in settings),
    ]


def kill_after_first_checkpoint(command: list[str], folder: Path) -> None:
    with subprocess.Popen(command) as process:
        while process.poll() is None and not any(folder.glob("checkpoints/0*")):
            time.sleep(1)
        time.sleep(5)
        if process.poll() is not None:
            sys.exit(f"The run in {folder} ended before it could be killed.")
        process.kill()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=[*SMALL, "ac_breakout"])
    flags, differ = parser.parse_args(), False
    for name in flags.names:
        workers = 2 if name == "ac_breakout" else 3
        folders = [flags.folder / name / side for side in ("single", "ddp")]
        subprocess.run(command(name, folders[0], 1), check=True)
        if name == "ac_breakout" and not folders[1].exists():
            kill_after_first_checkpoint(command(name, folders[1], workers), folders[1])
        subprocess.run(command(name, folders[1], workers), check=True)
        ours, theirs = (load_file(folder / "model.safetensors") for folder in folders)
        first, second = ((folder / "episodes.csv").read_bytes() for folder in folders)
        is_same = first == second and all(torch.equal(ours[key], theirs[key]) for key in ours)
        differ |= not is_same
        verdict, episodes = "identical" if is_same else "DIFFERENT", first.count(b"\n") - 1
        print(f"{name}, 1 and {workers} workers: {verdict}, {episodes:,} episodes", flush=True)
    return int(differ)


if __name__ == "__main__":
    sys.exit(main())
