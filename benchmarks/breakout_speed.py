"""Breakout's steps/s beside Stable-Baselines3's A2C: the same networks, batch and cores.

    python benchmarks/breakout_speed.py

Each round runs every contestant once, in turn. Run nothing else meanwhile.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

HERE = Path(__file__).parent
PEER_PACKAGES = [
    "torch==2.13.0",
    "stable_baselines3==2.9.2",
    "ale-py==0.12.1",
    "opencv-python-headless==5.1.0.95",
]
WARM_UP = 4  # iterations that are not timed


def peer_python(folder: Path) -> Path:
    python = folder / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    subprocess.run([python, "-m", "pip", "install", "--quiet", *PEER_PACKAGES], check=True)
    return python


def watch(command: list[object]) -> tuple[str, float]:
    """A command's output, and the most memory that any one of its processes held, in GB."""
    peak = 0
    with tempfile.TemporaryFile("w+") as output:
        job = psutil.Popen(list(map(str, command)), stdout=output, stderr=output)
        while job.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, *(p.memory_info().rss for p in [job, *job.children()]))
            time.sleep(1)
        output.seek(0)
        text = output.read()
    if job.returncode:
        sys.exit(text)
    return text, peak / 1e9


def ours(workers: int, threads: int, iterations: int) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        _, memory = watch(
            [
                *(sys.executable, "-m", "alf_ddp.train", "--gin_file=ac_breakout.gin"),
                *(f"--root_dir={folder}", "--device=cpu"),
                *(f"--num_workers={workers}", f"--threads_per_worker={threads}"),
                f"--gin_param=TrainerConfig.num_iterations={WARM_UP + iterations}",
                f"--gin_param=TrainerConfig.summary_interval={WARM_UP}",
            ]
        )
        first, *_, last = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return (last["env_steps"] - first["env_steps"]) / (last["seconds"] - first["seconds"]), memory


def peer(python: Path, flags: list[str], iterations: int) -> tuple[float, float]:
    script = HERE / "sb3_breakout.py"
    text, memory = watch(
        [python, script, *flags, f"--warm_up={WARM_UP}", f"--iterations={iterations}"]
    )
    return float(text.split("steps/s: ")[1].split()[0]), memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--iterations", type=int, default=16, help="timed, of 512 steps each")
    parser.add_argument("--peer_venv", type=Path, default=HERE.parent / ".venv-peers")
    flags = parser.parse_args()

    sb3 = partial(peer, peer_python(flags.peer_venv))
    contestants = {
        "alf_ddp, 1 worker, 1 thread": partial(ours, 1, 1),
        "alf_ddp, 2 workers, 1 thread each": partial(ours, 2, 1),
        "SB3, `SubprocVecEnv`, 2 threads": partial(sb3, ["--threads=2", "--subprocesses"]),
        "SB3, `DummyVecEnv`, 2 threads": partial(sb3, ["--threads=2"]),
        "alf_ddp, 1 worker, 2 threads": partial(ours, 1, 2),
    }
    speeds: dict[str, list[float]] = {name: [] for name in contestants}
    memory = dict.fromkeys(contestants, 0.0)
    for _ in range(flags.rounds):
        for name, measure in contestants.items():
            speed, peak = measure(flags.iterations)
            speeds[name].append(speed)
            memory[name] = max(memory[name], peak)
            print(f"{name}: {speed:.0f} steps/s", file=sys.stderr)

    medians = {name: statistics.median(values) for name, values in speeds.items()}
    print("| | Steps/s, median | Range | Largest process |\n|---|---|---|---|")
    for name, values in sorted(speeds.items()):
        spread = f"{min(values):.0f} to {max(values):.0f}"
        print(f"| {name} | {medians[name]:.0f} | {spread} | {memory[name]:.2f} GB |")
    # A machine's speed drifts, so ratios are taken within each round.
    single, ddp, *_ = speeds.values()
    best_peer = speeds[max((name for name in speeds if name.startswith("SB3")), key=medians.get)]
    for name, other, target in (
        ("SB3's best", best_peer, 2.2),
        ("1 worker, 1 thread", single, 1.8),
    ):
        ratios = [a / b for a, b in zip(ddp, other, strict=True)]
        print(
            f"\n2 workers against {name}: {statistics.median(ratios):.2f} times "
            f"({min(ratios):.2f} to {max(ratios):.2f}); the target is {target}."
        )


if __name__ == "__main__":
    main()
