"""The seconds until our first update, beside those that torch needs to make an optimizer.

    python benchmarks start_up

Each round runs every command once, in turn. Run nothing else meanwhile.
"""

import argparse
import sys

from peers import runs
from peers.report import spread, table, verdict

TORCH_ALONE = (
    "import time, torch; torch.optim.Adam([torch.nn.Parameter(torch.zeros(1))]); print(time.time())"
)
FILES = ("ac_cartpole", "ppo_cartpole")
MOST_BEYOND_TORCH, MOST_FOR_HELP = 2, 1  # seconds


def one_round() -> list[float]:
    alone = runs.watch([sys.executable, "-c", TORCH_ALONE])
    return [
        float(alone.output) - alone.launched,
        *(runs.train(name, runs.length(1, 0), ["--device=cpu"]).start_up for name in FILES),
        runs.watch([sys.executable, "-m", "alf_ddp.train", "--help"]).seconds,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    flags = parser.parse_args()

    one_round()  # fills the caches of files and bytecode
    alone, *trainings, helps = zip(*(one_round() for _ in range(flags.rounds)), strict=True)
    rows = [["torch alone, to its first optimizer", f"{spread(alone):.2f}", "", ""]]
    for name, seconds in zip(FILES, trainings, strict=True):
        beyond = spread([ours - torch for ours, torch in zip(seconds, alone, strict=True)])
        target = verdict(f"within {MOST_BEYOND_TORCH} s", beyond.median <= MOST_BEYOND_TORCH)
        label = f"`{name}.gin`, to the end of its first update"
        rows.append([label, f"{spread(seconds):.2f}", f"{beyond:+.2f}", target])
    target = verdict(f"under {MOST_FOR_HELP} s", spread(helps).median < MOST_FOR_HELP)
    rows.append(["`python -m alf_ddp.train --help`", f"{spread(helps):.2f}", "", target])
    print(table(["From the launch of", "Seconds", "Beyond torch alone", "Target"], rows))


if __name__ == "__main__":
    main()
