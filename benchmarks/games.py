"""MAPPO beside skrl's on simple_spread, and self-play against a random opponent.

    python benchmarks games runs/games [spread] [tictactoe] [connect_four]

It resumes what was begun. `spread` leaves both curves in benchmarks/curves, and draws them.
"""

import argparse
import json
import subprocess
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from peers import report
from peers.runs import ROOT
from speed import peer_python

from alf_ddp import train_from_gin

PEER_PACKAGES = ["torch==2.13.0", "skrl==2.1.1", "mpe2==1.2.0", "pettingzoo==1.28.0"]
CURVES, PICTURE = ROOT / "benchmarks/curves/spread.csv", ROOT / "docs/spread.png"
WINDOW = 20_000  # steps, over whose episodes a point of a curve is the mean
GOAL, RANDOM_PLAY, GAMES = -17, -27.0, 1000


def curve(steps: np.ndarray, returns: np.ndarray) -> np.ndarray:
    windows = ((steps - 1) // WINDOW).astype(int)
    return np.bincount(windows, returns) / np.bincount(windows)


def spread(folder: Path, peer_venv: Path) -> None:
    train_from_gin("mappo_spread.gin", {}, folder / "spread", device="cpu", threads_per_worker=1)
    episodes = np.loadtxt(folder / "spread/episodes.csv", delimiter=",", skiprows=1)
    if not (log := folder / "skrl.jsonl").exists():
        script = ROOT / "benchmarks/peers/run_skrl_mappo.py"
        python = peer_python(peer_venv, PEER_PACKAGES, install=True)
        log.write_bytes(subprocess.check_output([python, script]))
    lines = [json.loads(line) for line in log.read_text().splitlines() if line.startswith("{")]
    theirs = np.array([(line["env_steps"], line["return"]) for line in lines])
    curves = {"alf_ddp": curve(episodes[:, 0], episodes[:, 2]), "skrl": curve(*theirs.T)}
    steps = WINDOW * np.arange(1, len(curves["skrl"]) + 1)
    table = np.stack([steps, *curves.values()], 1)
    np.savetxt(CURVES, table, "%d,%.2f,%.2f", header="env_steps,alf_ddp,skrl", comments="")
    rows = []
    for name, returns in curves.items():
        reached = steps[returns >= GOAL]
        first = f"{reached[0]:,}" if len(reached) else "never"
        rows.append([name, first, f"{returns[-5:].mean():.1f}"])
    print(report.table(["Library", f"Steps to {GOAL}", "Return over the last 100,000 steps"], rows))
    draw(steps, curves)


def draw(steps: np.ndarray, curves: dict[str, np.ndarray]) -> None:
    figure = Figure(figsize=(7, 3.4), layout="constrained")
    axes = figure.subplots()
    for (name, returns), color in zip(curves.items(), ("k", "#56B4E9"), strict=True):
        axes.plot(steps, returns, label=name, color=color)
    axes.axhline(RANDOM_PLAY, color="grey", linestyle=":", label="random actions")
    axes.set(xlabel="environment steps", ylabel="mean return of an agent", xlim=(0, None))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="center right")
    figure.savefig(PICTURE, dpi=130)


def self_play(folder: Path, game: str) -> list[list[str]]:
    result = train_from_gin(
        f"ppo_{game}.gin", {}, folder / game, device="cpu", threads_per_worker=1
    )
    rows = []
    for side in result.policy.make_environment().possible_agents:
        # Another seed than the run's, whose evaluations have played the first games of that one.
        scores = result.policy.evaluate(GAMES, seed=1, opponent="random", side=side)
        rows.append([game, f"{result.env_steps:,}", side, *map(str, scores.outcomes)])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=["spread", "tictactoe", "connect_four"])
    parser.add_argument("--peer_venv", type=Path, default=ROOT / ".venv-peers-games")
    flags = parser.parse_args()
    if "spread" in flags.names:
        spread(flags.folder, flags.peer_venv)
    if rows := [row for x in flags.names if x != "spread" for row in self_play(flags.folder, x)]:
        print(report.table(["Game", "Steps", "Side", "Wins", "Draws", "Losses"], rows))


if __name__ == "__main__":
    main()
