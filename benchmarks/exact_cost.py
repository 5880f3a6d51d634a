"""Steps/s with 4 exact blocks, as a fraction of those without. Run nothing else meanwhile.

python benchmarks/exact_cost.py [NAME...]
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

# By name: the iterations that are not timed and those that are, and the workers and threads to try.
CASES = {
    "ac_breakout": (3, 6, [(1, 2), (2, 1)]),
    "ac_cartpole": (10, 60, [(1, 1)]),
    "ppo_cartpole": (10, 60, [(1, 1)]),
    "dqn_cartpole": (100, 500, [(1, 1)]),
    "sac_pendulum": (150, 150, [(1, 1)]),
}


def speed(name: str, workers: int, threads: int, blocks: int) -> float:
    warm_up, timed, _ = CASES[name]
    settings = f"num_iterations={warm_up + timed}", f"summary_interval={warm_up}"
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "alf_ddp.train", f"--gin_file={name}.gin", "--device=cpu"]
        command += [f"--root_dir={folder}", f"--num_workers={workers}"]
        command += [f"--threads_per_worker={threads}"]
        command += [f"--gin_param=TrainerConfig.{s}" for s in (*settings, f"exact_blocks={blocks}")]
        subprocess.run(command, check=True, capture_output=True)
        first, *_, last = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return (last["env_steps"] - first["env_steps"]) / (last["seconds"] - first["seconds"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=CASES)
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    print("| Configuration | Workers, threads | Off | Exact | Ratio | Range |\n" + "|---" * 6 + "|")
    for name in flags.names:
        for layout in CASES[name][2]:
            pairs = [[speed(name, *layout, k) for k in (0, 4)] for _ in range(flags.rounds)]
            off, exact = map(statistics.median, zip(*pairs, strict=True))
            ratios = [b / a for a, b in pairs]  # within a round, since a machine's speed drifts
            print(
                f"| `{name}` | {layout[0]}, {layout[1]} | {off:,.0f} | {exact:,.0f} | "
                f"{statistics.median(ratios):.2f} | {min(ratios):.2f} to {max(ratios):.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
