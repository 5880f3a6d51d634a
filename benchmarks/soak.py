"""Kills a run at seeded random moments, and checks that it ends as an unbroken one does.

    python benchmarks soak runs/soak --kills 100

The run is SAC on 2 workers, with normalizers and a partitioned optimizer. SIGKILL goes to the
launcher or to a worker: while it sets up, while it trains, or while it saves.
"""

import argparse
import json
import random
import subprocess
import sys
import time
import zlib
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil
from safetensors.numpy import load_file
from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event

SETTINGS = {
    "num_env_steps": 0,
    "initial_collect_steps": 16,
    "replay_buffer_length": 2000,
    "num_updates_per_train_iter": 1,
    "normalize_observations": True,
    "normalize_rewards": True,
    "partition_optimizer": True,
    "summary_interval": 2,
    "checkpoint_interval": 7,
}
MOMENTS = ("saving", "training", "setting up", "training", "saving")


def start(folder: Path, iterations: int = 0) -> psutil.Popen:
    settings = SETTINGS | {"num_iterations": iterations}
    command = ["-m", "alf_ddp.train", "--gin_file=sac_pendulum.gin"]
    command += [f"--root_dir={folder}", "--num_workers=2", "--threads_per_worker=1", "--device=cpu"]
    command += [f"--gin_param=TrainerConfig.{name}={value}" for name, value in settings.items()]
    command += ["--gin_param=create_environment.env_kwargs={'max_episode_steps': 11}"]
    return start_python(command, log=folder.with_suffix(".log"))


def start_python(arguments: list[str], log: Path) -> psutil.Popen:
    with log.open("a") as file:
        return psutil.Popen([sys.executable, *arguments], stdout=file, stderr=subprocess.STDOUT)


def wait_until(job: psutil.Popen, condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 200
    while not condition():
        assert job.poll() is None, "The run ended by itself; see its .log file."
        assert time.monotonic() < deadline, "The run hangs; see its .log file."
        time.sleep(0.002)


def kill_once(folder: Path, moment: str, victim: int, fraction: float) -> bool:
    """`victim` is 0 for the launcher. Says whether a save was cut off."""

    def logged(words: str) -> int:
        log = folder / "logs/worker-0.log"
        return log.read_text().count(words) if log.exists() else 0

    def described() -> int | None:
        path = folder / "run.json"
        return path.stat().st_mtime_ns if path.exists() else None

    def unfinished() -> set[Path]:
        return set(folder.glob(".checkpoints.part-*"))

    starts, old_description, old_saves = logged("Training into"), described(), unfinished()
    job = start(folder)
    processes = [job]
    try:
        wait_until(job, lambda: time.sleep(0.05) or logged("Training into") > starts)
        processes = [launcher := psutil.Process(job.pid), *launcher.children()]
        workers = [p for p in processes if "spawn_main" in " ".join([p.name(), *p.cmdline()])]
        if moment != "setting up":
            wait_until(job, lambda: described() != old_description)
        if moment == "saving":
            wait_until(job, lambda: unfinished() - old_saves)
        time.sleep(fraction * {"saving": 0.01, "training": 0.8, "setting up": 2}[moment])
        [job, *workers][victim].kill()
        job.wait(60)
        wait = time.monotonic() + 20
        while any(map(is_alive, processes)):
            assert time.monotonic() < wait, "A process was left behind."
            time.sleep(0.02)
    finally:
        for process in processes:
            with suppress(psutil.Error):
                process.kill()
    return bool(unfinished() - old_saves)


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def open_checkpoints(folder: Path) -> int:
    """Opens each without alf_ddp's help, and gives the latest one's iteration."""
    paths = list(folder.glob("checkpoints/[0-9]*"))
    for path in paths:
        for name, entry in json.loads((path / "manifest.json").read_text())["files"].items():
            assert zlib.crc32((path / name).read_bytes()) == entry["crc32"], path / name
            json.loads((path / name).read_text()) if ".json" in name else load_file(path / name)
    return max((int(path.name) for path in paths), default=0)


def results(folder: Path) -> dict[str, object]:
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    records = [r for f in folder.glob("tensorboard/*") for r in RawEventFileLoader(str(f)).Load()]
    events = map(Event.FromString, records)
    return {
        "weights": {k: v.tobytes() for k, v in load_file(folder / "model.safetensors").items()},
        "episodes": (folder / "episodes.csv").read_text().splitlines(),
        # Sums that a checkpoint has interrupted are added up in another order.
        "metrics": [{k: v and f"{v:.5g}" for k, v in r.items() if "second" not in k} for r in rows],
        "TensorBoard points": sorted((v.tag, e.step) for e in events for v in e.summary.value),
    }


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder")
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args(arguments)
    flags.folder.mkdir(parents=True)
    killed, unbroken = flags.folder / "killed", flags.folder / "unbroken"
    generator, tally, iteration = random.Random(flags.seed), Counter(), 0

    for index in range(flags.kills):
        moment, victim = MOMENTS[index % len(MOMENTS)], generator.randrange(3)
        tally["that cut off a save"] += kill_once(killed, moment, victim, generator.random())
        tally["of a worker" if victim else "of the launcher"] += 1
        before, iteration = iteration, open_checkpoints(killed)
        assert iteration >= before, "A checkpoint was lost."
        print(f"Kill {index + 1}, while {moment}: saved up to iteration {iteration}", flush=True)

    for folder in (killed, unbroken):
        assert start(folder, iteration + 20).wait() == 0, f"See {folder}.log"
    print("Kills:", ", ".join(f"{count} {kind}" for kind, count in tally.items()))
    actual = results(killed)
    for name, expected in results(unbroken).items():
        assert expected, f"There are no {name}."
        assert actual[name] == expected, f"The {name} differ."
        print(f"Equal {name}: {len(expected):,}")


if __name__ == "__main__":
    main()
