"""All that a machine with a GPU can tell about alf_ddp, as one report: runs/gpu-report.md.

    make gpu

It installs nothing. A peer is measured if this Python has it. Each measurement runs in a process of
its own with a time limit, so one that fails or hangs costs only its own line of the report.
"""

import argparse
import importlib.util
import logging
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]

SECONDS_FOR_ONE_CARD, SECONDS_FOR_MORE_CARDS = 570, 300
SECONDS_FOR_TESTS, SECONDS_FOR_A_LINE, SECONDS_TO_STOP = 270, 60, 10
DRONES = str(ROOT / "examples/drones.gin")


class Line(NamedTuple):
    """One line of the report. `measure` runs in the child process, and gives the result's text."""

    section: str
    label: str
    measure: Callable[[], str]
    needs: str | None = None  # a package


# The measurements. They import late, so that a missing package fails them and not the report.


def robot_work(device: str, cards: int = 1):
    """rsl_rl's usual sizes for each card. On the CPU, this script is only being tried out."""
    from robots import Work

    if device == "cpu":
        return Work(slots=32 * cards, layers=(16,), warm_up=2, timed=4)
    return Work(slots=4096 * cards, layers=(512, 256, 128), warm_up=20, timed=40)


def our_robots(device: str, *flags: str, cards: int = 1) -> str:
    from robots import ours

    placement = [f"--device={device}", f"--num_workers={cards}", *flags]
    return f"{ours(robot_work(device, cards), 0, placement).steps_per_second:,.0f}"


def rsl_rls_robots(device: str) -> str:
    from robots import rsl_rl

    return f"{rsl_rl(sys.executable, robot_work(device), 0, 1, device).steps_per_second:,.0f}"


def workload(name: str, library: str, device: str) -> str:
    from peers.report import OURS
    from speed import Setting, measure

    threads = min(len(os.sched_getaffinity(0)), 8) if "breakout" in name else 1
    setting = Setting(threads, workers=int(library == OURS))
    found = measure({library: Path(sys.executable)}, device, name, library, setting)
    return f"{found['steps_per_second']:,.0f}"


def waits(file: str, device: str) -> str:
    """The median over iterations, which leaves out those with a report or a recording's check."""
    import torch

    from alf_ddp import train_from_gin
    from alf_ddp.training import Callback

    counts = []

    class Counting(Callback):
        def on_iteration(self, run: object) -> None:
            counts.append(sum("synchroniz" in str(each.message) for each in caught))
            caught.clear()

    logging.captureWarnings = lambda capture: None  # or the run's log would take the warnings
    settings = {"TrainerConfig.num_iterations": 30, "TrainerConfig.callbacks": [Counting()]}
    with warnings.catch_warnings(record=True, action="always") as caught:
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("warn")
        train_from_gin(file, settings, "run", device=device)
    return str(sorted(counts)[len(counts) // 2])


def two_cards_beside_one(device: str, *settings: str) -> str:
    from safetensors.torch import load_file

    from alf_ddp import train_from_gin

    settings += "TrainerConfig.num_iterations=50", "TrainerConfig.num_updates_per_train_iter=1"
    settings += ("PPOAlgorithm.adaptive_kl=0.01",)
    for workers in (1, 2):
        train_from_gin(
            "ppo_pendulum_tensors.gin", settings, str(workers), device=device, num_workers=workers
        )
    one, two = (load_file(f"{workers}/model.safetensors") for workers in (1, 2))
    return f"{max((one[name].double() - two[name].double()).abs().max().item() for name in one):g}"


def lines(device: str, cards: int) -> list[Line]:
    """The most telling come first, in case the time runs out."""
    speed, waiting = "Steps per second", "Waits for the GPU in an iteration"
    no_graphs = "--gin_param=TrainerConfig.cuda_graphs=False"
    found = [
        Line(speed, "Drones: alf_ddp", partial(our_robots, device)),
        Line(speed, "Drones: alf_ddp without CUDA graphs", partial(our_robots, device, no_graphs)),
        Line(speed, "Drones: rsl_rl", partial(rsl_rls_robots, device), needs="rsl_rl"),
        Line(waiting, "Drones; 1 is expected", partial(waits, DRONES, device)),
        Line(waiting, "ppo_cartpole; 52 are expected", partial(waits, "ppo_cartpole.gin", device)),
    ]
    for name in ("ac_breakout", "ppo_cartpole", "sac_pendulum"):
        ours, peer = (partial(workload, name, library) for library in ("alf_ddp", "SB3"))
        found.append(Line(speed, f"{name}: alf_ddp", partial(ours, device)))
        if "breakout" not in name:  # to see whether `--device auto` is right
            found.append(Line(speed, f"{name}: alf_ddp on the CPU", partial(ours, "cpu")))
        found.append(Line(speed, f"{name}: SB3", partial(peer, device), "stable_baselines3"))
    for count in sorted({2, cards}) if cards > 1 else ():
        label = f"Drones: alf_ddp on {count} cards, with {count} times the drones"
        found.append(Line(speed, label, partial(our_robots, device, cards=count)))
    for label, setting in (
        ("In float64; under 1e-9 is expected", "TrainerConfig.dtype='float64'"),
        ("With exact_blocks = 2; 0 is expected", "TrainerConfig.exact_blocks=2"),
    ):
        if cards > 1:
            compare = partial(two_cards_beside_one, device, setting)
            found.append(
                Line("The largest difference in a weight, on 1 and 2 cards", label, compare)
            )
    return found


# The report.


def run_for(seconds: float, *arguments: object) -> tuple[int | None, str]:
    """Python's exit status, which is None if the time ran out, and all that it has printed."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    with tempfile.TemporaryDirectory() as folder, Path(folder, "output").open("w+") as output:
        child = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            cwd=folder,
            env=os.environ | {"PYTHONPATH": path},
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        status = None
        try:
            status = child.wait(seconds)
        except subprocess.TimeoutExpired:
            child.send_signal(signal.SIGINT)  # at which pytest still prints its failures
            with suppress(subprocess.TimeoutExpired):
                child.wait(SECONDS_TO_STOP)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
        output.seek(0)
        return status, output.read()


def as_code(text: str, most_lines: int) -> str:
    return "\n".join(f"    {line}" for line in text.strip().splitlines()[-most_lines:])


def describe_machine() -> tuple[str, int]:
    """A sentence, and the number of cards."""
    code = (
        "import sys, torch; count = torch.cuda.is_available() and torch.cuda.device_count();"
        "print(f'{count:d} x {count and torch.cuda.get_device_name() or None}; torch "
        "{torch.__version__}, CUDA {torch.version.cuda}, Python {sys.version.split()[0]}.')"
    )
    status, output = run_for(SECONDS_FOR_A_LINE, "-c", code)
    if status != 0:
        sys.exit(
            f"{output}\n{sys.executable} cannot import torch. Give another: make gpu PYTHON=..."
        )
    text = output.splitlines()[-1]
    return text, int(text.split()[0])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=ROOT / "runs/gpu-report.md")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu to try it")
    parser.add_argument("--cards", type=int, help="by default, all")
    parser.add_argument("--only", default="", help="a pattern for the labels, or 'tests'")
    parser.add_argument("--line", type=int, help=argparse.SUPPRESS)
    flags, start = parser.parse_args(), time.monotonic()
    if flags.line is not None:
        print(f"\nresult: {lines(flags.device, flags.cards)[flags.line].measure()}")
        return 0
    machine, found = describe_machine()
    if flags.device == "cuda" and not found:
        sys.exit(f"torch can use no GPU: {machine}")
    cards = flags.cards or max(found, 1)
    deadline = start + SECONDS_FOR_ONE_CARD + SECONDS_FOR_MORE_CARDS * (cards > 1)
    sections: dict[str, list[str]] = {}
    failures: list[str] = []

    def save() -> str:
        """After each result, so that a report is there however this ends."""
        parts = [f"# alf_ddp with --device {flags.device}", machine]
        for title, rows in (sections | ({"Failures": failures} if failures else {})).items():
            parts += [f"## {title}", "\n".join(rows)]
        flags.output.parent.mkdir(parents=True, exist_ok=True)
        flags.output.write_text(text := "\n\n".join(parts) + "\n")
        return text

    if re.search(flags.only, "tests"):
        options = "-q", "--tb=short", "--show-capture=no", "-p", "no:cacheprovider"
        status, output = run_for(
            SECONDS_FOR_TESTS, "-m", "pytest", ROOT / "tests/test_cuda.py", *options
        )
        sections["Tests"] = [as_code(output, most_lines=1)]
        if status != 0:
            cause = "ran out of time" if status is None else "failed"
            failures.append(f"The tests {cause}:\n\n{as_code(output, most_lines=300)}\n")
        save()
    for number, line in enumerate(lines(flags.device, cards)):
        if not re.search(flags.only, line.label):
            continue
        seconds = min(SECONDS_FOR_A_LINE, deadline - time.monotonic())
        if line.needs and not importlib.util.find_spec(line.needs):
            result = f"{line.needs} is not installed"
        elif seconds < SECONDS_TO_STOP:
            result = "no time was left"
        else:
            arguments = f"--line={number}", f"--device={flags.device}", f"--cards={cards}"
            status, output = run_for(seconds, Path(__file__).resolve(), *arguments)
            result = output.rpartition("\nresult: ")[2].partition("\n")[0]
            if status != 0:
                result = "ran out of time" if status is None else "failed"
                failures.append(f"{line.label} {result}:\n\n{as_code(output, most_lines=30)}\n")
        sections.setdefault(line.section, []).append(f"- {line.label}: {result}")
        print(f"{line.label}: {result}", file=sys.stderr)
        save()
    print(f"{save()}\nThis took {time.monotonic() - start:.0f} s, and is in {flags.output}.")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
