"""Each bundled file with its default blocks, on one worker and through a kill on several.

    python benchmarks exact_runs runs/exact [NAME...] [--whole]

The runs are cut to about a hundred updates, unless you give --whole. The status is 1 if any two
differ by a bit. dqn_mountain_car needs the data set of examples/record_demonstrations.py.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

import psutil
import torch
from safetensors.torch import load_file

import alf_ddp

BUNDLED = sorted(path.stem for path in Path(alf_ddp.__file__).parent.glob("configs/*_*.gin"))
ITERATIONS = {"ac": 100, "ppo": 6, "mappo": 6, "dqn": 40, "sac": 40, "td3": 40}
ITERATIONS |= {"ac_breakout": 6, "ppo_breakout": 3, "dqn_breakout": 12}


def command(name: str, folder: Path, workers: int, is_whole: bool) -> list[str]:
    algorithm = name.partition("_")[0]
    iterations = ITERATIONS.get(name) or ITERATIONS[algorithm]
    settings = [f"checkpoint_interval={iterations // 3}"]
    if not is_whole:
        settings.append(f"num_iterations={iterations}")
        settings += ["initial_collect_steps=64"] if algorithm in ("dqn", "sac", "td3") else []
    return [
        *(sys.executable, "-m", "alf_ddp.train", f"--gin_file={name}.gin", "--device=cpu"),
        *(f"--root_dir={folder}", f"--num_workers={workers}"),
        *(f"--gin_param=TrainerConfig.{setting}" for setting in settings),
    ]


def train_through_a_kill(words: list[str], folder: Path) -> None:
    with subprocess.Popen(words, stderr=subprocess.DEVNULL) as run:
        while run.poll() is None and not any(folder.glob("checkpoints/[0-9]*")):
            time.sleep(0.002)
        processes = [psutil.Process(run.pid), *psutil.Process(run.pid).children(recursive=True)]
        for process in processes:
            process.kill()
    psutil.wait_procs(processes, timeout=1)
    subprocess.run(words, check=True, capture_output=True)


def are_identical(one: Path, other: Path) -> bool:
    ours, theirs = (load_file(folder / "model.safetensors") for folder in (one, other))
    first, second = ((folder / "episodes.csv").read_bytes() for folder in (one, other))
    return first == second and all(torch.equal(ours[key], theirs[key]) for key in ours)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=BUNDLED)
    parser.add_argument("--whole", action="store_true", help="train to each file's own end")
    flags, differ = parser.parse_args(), False
    for name in flags.names:
        alone = flags.folder / name / "1"
        subprocess.run(command(name, alone, 1, flags.whole), check=True, capture_output=True)
        updates = json.loads((alone / "metrics.jsonl").read_text().splitlines()[-1])["updates"]
        for workers in (2, 3) if name == "ac_breakout" else (2,):
            folder = flags.folder / name / str(workers)
            train_through_a_kill(command(name, folder, workers, flags.whole), folder)
            run = json.loads((folder / "run.json").read_text())
            is_same = are_identical(alone, folder)
            differ |= not is_same
            print(
                f"{name}: {run['blocks']} blocks, {updates} updates, {workers} workers started at "
                f"iterations {[start['iteration'] for start in run['starts']]}: "
                f"{'identical' if is_same else 'DIFFERENT'}",
                flush=True,
            )
    return int(differ)


if __name__ == "__main__":
    sys.exit(main())
