"""The speed of the default threads beside one busy process, as a fraction of one thread's.

python benchmarks busy_machine [WORKLOAD ...]
"""

import argparse
import subprocess
import sys

from peers import report, runs
from peers.workloads import ON_ALL_CORES, WORKLOADS


def speed(name: str, flags: list[str], gin: list[str]) -> float:
    work = WORKLOADS[name]
    settings = [*work.gin, *gin, *runs.length(work.warm_up, work.timed)]
    run = runs.train(name, settings, ["--device=cpu", *flags])
    return run.after_warm_up("env_steps") / run.after_warm_up("seconds")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=ON_ALL_CORES, help=", ".join(ON_ALL_CORES))
    parser.add_argument("--gin_param", action="append", default=[])
    parser.add_argument("--rounds", type=int, default=3)
    flags, rows = parser.parse_args(), []
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
        try:
            for name in flags.names:
                speeds = [
                    [
                        speed(name, each, flags.gin_param)
                        for each in ([], ["--threads_per_worker=1"])
                    ]
                    for _ in range(flags.rounds)
                ]
                rows.append([f"`{name}`", f"{report.ratio(*zip(*speeds, strict=True)):.2f}"])
        finally:
            neighbour.kill()
    print(report.table(["Workload", "Default threads over one"], rows))


if __name__ == "__main__":
    main()
