"""The README's two Breakout runs, which take hours, and their picture.

    python benchmarks long_runs train runs/long [NAME...] [--steps N]
    python benchmarks long_runs draw

`train` resumes what was begun, also towards more steps, and leaves each run's curve as a table in
benchmarks/curves. `draw` needs only those tables.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from alf_ddp.comparison import load_run

CURVES = Path(__file__).parent / "curves"
PICTURE = Path(__file__).parents[1] / "docs" / "breakout.png"

RUNS = {
    "breakout_single": ("--gin_file=ac_breakout.gin",),
    "breakout_ddp": ("--gin_file=ac_breakout.gin", "--num_workers=2"),
}
# Steps and returns, read by eye from the curve that ALF publishes for its ac_breakout.gin.
ALF = ((1e6, 5), (2e6, 40), (5e6, 230))


def train(name: str, folder: Path, steps: float | None) -> None:
    command = [sys.executable, "-m", "alf_ddp.train", *RUNS[name], "--device=cpu"]
    command.append(f"--root_dir={folder}")
    if steps:
        command.append(f"--gin_param=TrainerConfig.num_env_steps={steps:.0f}")
    if name == "breakout_ddp" and not folder.exists():
        kill_on_its_way(command, folder)
    subprocess.run(command, check=True)

    metrics = load_run(folder).metrics
    columns = "env_steps", "episodes", "average_return"
    table = np.stack([metrics[column] for column in columns], 1)
    CURVES.mkdir(exist_ok=True)
    np.savetxt(CURVES / f"{name}.csv", table, "%d,%d,%.2f", header=",".join(columns), comments="")


def kill_on_its_way(command: list[str], folder: Path) -> None:
    """Kills the run a while after its first checkpoint, so that the resume must redo some work."""
    with subprocess.Popen(command) as process:
        while process.poll() is None and not any(folder.glob("checkpoints/0*")):
            time.sleep(1)
        time.sleep(15)
        if process.poll() is not None:
            sys.exit(f"The run in {folder} ended before it could be killed.")
        process.kill()
    time.sleep(5)  # its workers let go of the folder


def draw() -> None:
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, label, style in (
        ("breakout_single", "One process", {"color": "#56B4E9", "linewidth": 3.5}),
        ("breakout_ddp", "DDP on 2 workers, killed and resumed", {"color": "k", "linewidth": 0.9}),
    ):
        curve = np.genfromtxt(CURVES / f"{name}.csv", delimiter=",", names=True)
        label += f", to {curve['env_steps'][-1] / 1e6:.0f}M steps"
        axes.plot(curve["env_steps"], curve["average_return"], label=label, **style)
    axes.plot(*zip(*ALF, strict=True), "o", color="#D55E00", label="ALF's published run")
    axes.set(xlabel="environment steps", ylabel="return, last 100 episodes")
    axes.set(xlim=(0, None), ylim=(0, None))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper left", framealpha=1)  # without a frame, its dot reads as a result
    figure.savefig(PICTURE, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    actions = parser.add_subparsers(dest="action", required=True)
    training = actions.add_parser("train")
    training.add_argument("folder", type=Path)
    training.add_argument("names", nargs="*", default=list(RUNS))
    training.add_argument("--steps", type=float, help="in place of the gin file's")
    actions.add_parser("draw")
    flags = parser.parse_args()
    if flags.action == "draw":
        draw()
    else:
        for name in flags.names:
            train(name, flags.folder / name, flags.steps)


if __name__ == "__main__":
    main()
