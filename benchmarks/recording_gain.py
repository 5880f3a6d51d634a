"""Steps/s of each way to run a step, as a fraction of the default's. Run nothing else meanwhile.

python benchmarks recording_gain [WORKLOAD...]
"""

import argparse
import tempfile
from pathlib import Path

from peers import report, runs
from peers.workloads import ON_ALL_CORES, WORKLOADS


def write_users_sac(folder: Path) -> None:
    """The bundled file under another name, marked as the manual says."""
    text = (runs.ROOT / "alf_ddp/algorithms/sac.py").read_text()
    text = text.replace("@recordable(parts=False)", "@gin.configurable\n@recordable")
    text = text.replace("import math", "import math\nimport gin")
    (folder / "users_sac.py").write_text(text.replace("SacAlgorithm", "UsersSac"))
    settings = (runs.ROOT / "alf_ddp/configs/sac_pendulum.gin").read_text()
    (folder / "users_sac.gin").write_text(
        "import users_sac\n" + settings.replace("SacAlgorithm", "UsersSac")
    )


def speed(name: str, file: str, *gin: str) -> float:
    work = WORKLOADS[name]
    settings = [*work.gin, *runs.length(work.warm_up, work.timed), *gin]
    threads = 2 if max(work.hidden) >= 256 else 1
    run = runs.train(file, settings, ["--device=cpu", f"--threads_per_worker={threads}"])
    return run.after_warm_up("env_steps") / run.after_warm_up("seconds")


def one_round(name: str, folder: Path, in_bfloat16: bool) -> dict[str, float]:
    speeds = {
        "Default": speed(name, name),
        "Python": speed(name, name, "TrainerConfig.record_steps=False"),
        "Recorded": speed(name, name, "TrainerConfig.native=False"),
    }
    if in_bfloat16:
        speeds["bfloat16"] = speed(name, name, "TrainerConfig.bfloat16=True")
    if name == "sac_pendulum":
        speeds["A user's copy"] = speed(name, str(folder / "users_sac"))
    return speeds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=ON_ALL_CORES, help=", ".join(ON_ALL_CORES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--bfloat16", action="store_true", help="for a CPU that has it")
    flags = parser.parse_args()
    ways = ["Python", "Recorded", *["bfloat16"] * flags.bfloat16, "A user's copy"]
    print(report.table(["Workload", "Default", *ways], []))
    with tempfile.TemporaryDirectory() as folder:
        write_users_sac(Path(folder))
        for name in flags.names:
            rounds = [one_round(name, Path(folder), flags.bfloat16) for _ in range(flags.rounds)]
            speeds = {way: [each[way] for each in rounds] for way in rounds[0]}
            cells = [
                f"{report.ratio(speeds[way], speeds['Default']):.2f}" if way in speeds else ""
                for way in ways
            ]
            default = report.spread(speeds["Default"]).median
            print(f"| `{name}` | {default:,.0f} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
