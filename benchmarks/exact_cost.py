"""Steps/s with the default blocks, as a fraction of those with `exact_blocks = 0`.

    python benchmarks exact_cost [WORKLOAD...] [--baseline CHECKOUT]

The workloads are those of speed.py. A machine's speed drifts, so the runs that are compared stay
open, and train for about a second each in turn. Run nothing else meanwhile.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from peers.runs import ROOT
from peers.workloads import ON_ALL_CORES, WORKLOADS

# A module for the run to import. It waits for a line before each turn, and answers with the time.
TURNS = """
import sys, time, gin
from alf_ddp.training import Callback

@gin.configurable
class Turns(Callback):
    def on_iteration(self, run):
        global start
        if run.iteration >= {warm_up} and (run.iteration - {warm_up}) % {length} == 0:
            print(time.perf_counter() - start, flush=True)
            if not sys.stdin.readline():
                run.stop()
            start = time.perf_counter()

start = 0
"""


@contextmanager
def contestant(name: str, threads: int, checkout: Path, *params: str) -> Iterator[Iterator[float]]:
    """Gives the steps/s of one turn after another."""
    work = WORKLOADS[name]
    length = max(1, work.timed // 6)
    settings = *work.gin, *params, "import turns", "TrainerConfig.callbacks=[@Turns()]"
    settings += "TrainerConfig.num_env_steps=1e7", "TrainerConfig.evaluate=False"
    command = [sys.executable, "-m", "alf_ddp.train", f"--gin_file={name}.gin", "--device=cpu"]
    command += ["--root_dir=run", f"--threads_per_worker={threads}"]
    command += [f"--gin_param={setting}" for setting in settings]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "turns.py").write_text(TURNS.format(warm_up=work.warm_up, length=length))
        with subprocess.Popen(
            command,
            cwd=folder,
            env=os.environ | {"PYTHONPATH": str(checkout.resolve())},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        ) as run:

            def turn() -> float:
                print(file=run.stdin, flush=True)
                return length * work.slots * work.unroll / float(run.stdout.readline())

            if not run.stdout.readline():
                sys.exit(f"This has failed: {' '.join(command)}")
            yield iter(turn, None)
            run.communicate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=ON_ALL_CORES)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--threads", type=int, help="default: 2 for Atari, and otherwise 1")
    parser.add_argument("--baseline", type=Path, help="also compare with this checkout's defaults")
    flags = parser.parse_args()
    others = {"Over no blocks": (ROOT, "TrainerConfig.exact_blocks=0")}
    others |= {"Over the baseline": (flags.baseline,)} if flags.baseline else {}
    columns = ["Workload", "Threads", "Steps/s", *others]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for name in flags.names:
        threads = flags.threads or (2 if WORKLOADS[name].is_atari else 1)
        with ExitStack() as stack:
            runs = [
                stack.enter_context(contestant(name, threads, *each))
                for each in [(ROOT,), *others.values()]
            ]
            rounds = [list(map(next, runs)) for _ in range(flags.rounds)]
        cells = [f"`{name}`", str(threads), f"{statistics.median(x[0] for x in rounds):,.0f}"]
        for other in range(1, len(runs)):
            low, median, high = statistics.quantiles(x[0] / x[other] for x in rounds)
            cells.append(f"{median:.2f} ({low:.2f} to {high:.2f})")
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
