"""Steps/s, start-up and memory beside five other libraries, each at its best setting.

    python benchmarks speed [--device cuda] [--libraries SB3 SBX]

An uncounted trial picks each library's setting. Each round then runs every library once, in turn.
Run nothing else meanwhile. Given again, the command goes on where it stopped.
"""

import argparse
import json
import platform
import re
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from peers import report, runs
from peers.report import LIBRARIES, OURS, REJAX, RLTOOLS, SB3, SBX, SKRL, Record
from peers.workloads import WORKLOADS

PEER_PACKAGES = [
    "torch==2.13.0",
    "stable_baselines3==2.9.2",
    "skrl==2.1.1",
    "sbx-rl==0.28.0",
    "jax==0.10.2",
    "jaxlib==0.10.2",
    "flax==0.12.8",
    "optax==0.2.9",
    "tfp-nightly==0.26.0.dev20261211",
    "gymnasium==1.4.0",
    "ale-py==0.12.1",
    "mujoco==4.2.0",
    "imageio==2.39.0",
    "opencv-python-headless==5.1.0.95",
    "numpy==2.4.6",
]
# RLtools with MKL cannot be loaded beside torch, so these have an environment of their own.
ONE_CORE_PACKAGES = [
    "rltools[mkl]==2.2.1",
    "rejax==0.1.3",
    "gymnax==0.0.9",
    "jax==0.10.2",
    "jaxlib==0.10.2",
    "flax==0.12.8",
    "gymnasium==1.4.0",
    "numpy==2.4.6",
]
ONE_CORE_VERSIONS = {RLTOOLS: "rltools", REJAX: "rejax"}
VERSIONS = {
    SB3: {"Stable-Baselines3 (SB3)": "stable_baselines3"},
    SKRL: {"skrl": "skrl"},
    SBX: {"SBX": "sbx-rl", "JAX": "jax"},
}
OPTIONS = {
    "subprocesses": "--subprocesses",
    "compile": "--gin_param=TrainerConfig.compile=True",
    "overlap": "--gin_param=create_environment.overlap=True",
}

Measurement = dict[str, float]


class Setting(NamedTuple):
    """Only ours has `workers`. SBX is pinned to as many cores as it has `threads`."""

    threads: int
    workers: int = 0
    options: tuple[str, ...] = ()

    def __str__(self) -> str:
        counts = {"worker": self.workers, "thread": self.threads}
        words = [f"{n} {word}{'s' * (n > 1)}" for word, n in counts.items() if n]
        return ", ".join([*words, *self.options])


def candidates(name: str, library: str, cores: int, device: str) -> list[Setting]:
    """Empty if the library lacks the workload."""
    work = WORKLOADS[name]
    if work.one_core_peer:
        takes_part = library in (OURS, work.one_core_peer) and device == "cpu"
        return [Setting(1, workers=int(library == OURS))] if takes_part else []
    if library in ONE_CORE_VERSIONS or (library == SBX and work.algorithm == "ac"):
        return []
    threads = [cores] if work.is_atari and library != SBX else [1, cores]
    is_halfcheetah = name == "ppo_halfcheetah"
    if library != OURS:
        settings = [Setting(count) for count in threads]
        if is_halfcheetah or (work.is_atari and library in (SB3, SBX)):
            settings.append(Setting(cores, options=("subprocesses",)))
        return settings
    settings = [Setting(count, workers=1) for count in threads]
    if device == "cuda":
        overlapped = [("overlap",), ("compile", "overlap")] if work.is_atari else []
        settings += [Setting(threads[0], 1, options) for options in [("compile",), *overlapped]]
    else:
        settings.append(Setting(1, workers=min(cores, work.slots)))
    return settings


def measure(
    pythons: dict[str, Path], device: str, name: str, library: str, setting: Setting
) -> Measurement:
    work = WORKLOADS[name]
    on_one_core = work.one_core_peer is not None
    flags = [f"--device={device}", *(OPTIONS[option] for option in setting.options)]
    if library == OURS:
        flags += [f"--num_workers={setting.workers}", f"--threads_per_worker={setting.threads}"]
        run = runs.train(
            work.file or name,
            [*work.gin, *runs.length(work.warm_up, work.timed)],
            flags,
            on_one_core,
        )
        for key, expected in (("updates", work.updates), ("env_steps", work.slots * work.unroll)):
            if (found := run.after_warm_up(key) / work.timed) != expected:
                sys.exit(f"{name} did {found} {key} per iteration instead of {expected}.")
        speed = run.after_warm_up("env_steps") / run.after_warm_up("seconds")
    else:
        script = runs.ROOT / "benchmarks" / "peers" / f"run_{library.lower()}.py"
        run = runs.watch(
            [pythons[library], script, name, f"--threads={setting.threads}", *flags], on_one_core
        )
        speed = run.printed[-1]["steps_per_second"]
    print(f"{name}, {library}, {setting}: {speed:,.0f} steps/s", file=sys.stderr)
    return {"steps_per_second": speed, "start_up": run.start_up, "memory": run.memory}


def complete(
    name: str,
    record: Record,
    flags: argparse.Namespace,
    cores: int,
    run: Callable[[str, str, Setting], Measurement],
    save: Callable[[], None],
) -> None:
    """Takes the measurements that a workload's record lacks."""

    def fill(measured: dict[str, Any], settings: dict[str, list[Setting]]) -> None:
        for library in settings:
            for setting in settings[library]:
                if str(setting) not in measured.setdefault(library, {}):
                    measured[library][str(setting)] = run(name, library, setting)
                    save()

    tried = {
        library: found
        for library in flags.libraries
        if (found := candidates(name, library, cores, flags.device))
    }
    fill(record["trial"], tried)
    settings = {}
    for library in tried:
        trial = record["trial"][library]
        speeds = {each: trial[str(each)]["steps_per_second"] for each in tried[library]}
        settings[library] = [max(speeds, key=speeds.__getitem__)]
    record["chosen"] = {library: str(best) for library, (best,) in settings.items()}
    if flags.device == "cpu" and not WORKLOADS[name].one_core_peer:
        settings[OURS] = [Setting(1, workers=1), Setting(1, workers=2), *settings[OURS]]
    record["rounds"] += [{} for _ in range(flags.rounds - len(record["rounds"]))]
    for measured in record["rounds"][: flags.rounds]:
        fill(measured, settings)


def peer_python(folder: Path, packages: list[str], install: bool) -> Path:
    python = folder.absolute() / "bin" / "python"
    if install:
        if not python.exists():
            subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
    return python


def describe_machine(pythons: dict[str, Path], device: str) -> dict[str, Any]:
    def ask(python: object, imports: str, expression: str) -> Any:
        code = f"import json, {imports}; print(json.dumps({expression}))"
        return json.loads(runs.watch([python, "-c", code]).output.splitlines()[-1])

    # In other processes, so that this one shares none of torch's pages with the contestants.
    gpu = "torch.cuda.get_device_name()" if device == "cuda" else "None"
    cores, gpu, ours, torch = ask(
        sys.executable,
        "torch, alf_ddp.distributed.processes.cores as cores, alf_ddp",
        f"[cores.usable_cores(), {gpu}, alf_ddp.__version__, torch.__version__]",
    )
    versions = {OURS: ours}
    for library, python in pythons.items():
        names = VERSIONS.get(library) or {library: ONE_CORE_VERSIONS[library]}
        if library in VERSIONS:
            names = names | {"the peers' torch": "torch"}
        found = ask(python, "importlib.metadata as m", f"list(map(m.version, {[*names.values()]}))")
        versions |= dict(zip(names, found, strict=True))
    if versions.get("the peers' torch", "").split("+")[0] == torch.split("+")[0]:
        del versions["the peers' torch"]
    versions["torch"] = torch
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cpu = model[1] if model else platform.machine()
    return {"cpu": cpu, "gpu": gpu, "cores": cores, "versions": versions}


def take_measurements(results: dict[str, Any], path: Path, flags: argparse.Namespace) -> None:
    def save() -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".part").write_text(json.dumps(results, indent=1) + "\n")
        path.with_suffix(".part").replace(path)

    pythons = {}
    for suffix, packages, libraries in (
        ("", PEER_PACKAGES, VERSIONS),
        ("-one-core", ONE_CORE_PACKAGES, ONE_CORE_VERSIONS),
    ):
        if chosen := [each for each in libraries if each in flags.libraries]:
            python = peer_python(Path(f"{flags.peer_venv}{suffix}"), packages, not flags.no_install)
            pythons |= dict.fromkeys(chosen, python)
    machine = describe_machine(pythons, flags.device)
    if results.setdefault("machine", machine) != machine:
        sys.exit(f"{path} is from {results['machine']}, not {machine}. Give other --results.")
    for name in flags.again:
        results["workloads"].pop(name, None)
    run = partial(measure, pythons, flags.device)
    for name in dict.fromkeys([*flags.again, *flags.workloads]):
        if (peer := WORKLOADS[name].one_core_peer) and (
            peer not in pythons or flags.device != "cpu"
        ):
            continue
        record = results["workloads"].setdefault(name, {"trial": {}, "rounds": []})
        complete(name, record, flags, machine["cores"], run, save)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names: dict[str, Any] = {"nargs": "+", "choices": WORKLOADS, "metavar": "WORKLOAD"}
    parser.add_argument("--workloads", default=list(WORKLOADS), help=", ".join(WORKLOADS), **names)
    parser.add_argument("--again", default=[], help="drop their measurements first", **names)
    parser.add_argument(
        "--libraries", nargs="+", choices=LIBRARIES, default=LIBRARIES, help="ours always runs"
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--output", type=Path, default=runs.ROOT / "docs")
    parser.add_argument("--results", type=Path, help="all measurements; default: under runs/")
    parser.add_argument("--report_only", action="store_true", help="measure nothing")
    parser.add_argument("--peer_venv", type=Path, default=runs.ROOT / ".venv-peers")
    parser.add_argument("--no_install", action="store_true", help="take that venv as it is")
    flags = parser.parse_args()
    flags.libraries = [each for each in LIBRARIES if each in (OURS, *flags.libraries)]
    if flags.device == "cuda" and SBX in flags.libraries:
        print("SBX is left out: the peers' JAX is built for the CPU.", file=sys.stderr)
        flags.libraries.remove(SBX)

    path = flags.results or runs.ROOT / "runs" / f"speed-{flags.device}.json"
    results = json.loads(path.read_text()) if path.exists() else {"workloads": {}}
    if not flags.report_only:
        take_measurements(results, path, flags)
    if not (records := report.whole_rounds(results["workloads"], flags.libraries)):
        sys.exit(f"{path} holds no whole round.")
    machine = results["machine"]
    page = flags.output / ("speed-gpu.md" if machine["gpu"] else "speed.md")
    page.parent.mkdir(parents=True, exist_ok=True)
    text = report.markdown(machine, records)
    page.write_text(report.with_table(page.read_text() if page.exists() else "# Speed\n", text))
    report.draw(machine, records, page.with_suffix(".png"))
    print(f"{text}\n\nThe measurements are in {path}. Delete it to measure anew.")


if __name__ == "__main__":
    main()
