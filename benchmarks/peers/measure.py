"""What the peers' scripts share: the flags, the hyperparameters, the clock and the result."""

import argparse
import json
import sys
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from workloads import WORKLOADS, Workload

TARGET_PERIOD = 100  # updates between two copies to DQN's target network
FINAL_EPSILON, EXPLORATION_FRACTION = 0.05, 0.2
SAC_TAU = 0.01
INITIAL_STD = 0.3


@dataclass(frozen=True)
class Settings:
    """The rest of a bundled file. Schedules span `total_steps`, though a run ends sooner."""

    lr: float
    total_steps: int
    lr_decays: bool = True
    gamma: float = 0.99
    td_lambda: float = 0.95
    ratio_clip: float = 0.2
    entropy: float = 0.0
    adam_eps: float = 1e-8


SETTINGS = {
    "ac_breakout": Settings(1e-3, 5_000_000, lr_decays=False, entropy=0.01),
    "ppo_breakout": Settings(2.5e-4, 10_000_000, ratio_clip=0.1, entropy=0.01, adam_eps=1e-5),
    "ppo_cartpole": Settings(1e-3, 100_000),
    "ppo_halfcheetah": Settings(3e-4, 1_000_000, gamma=0.98, td_lambda=0.92),
    "dqn_cartpole": Settings(1e-3, 100_000),
    "sac_pendulum": Settings(1e-3, 20_000, lr_decays=False, gamma=0.98),
}
SETTINGS["ppo_cartpole_tensors"] = SETTINGS["ppo_cartpole"]
SETTINGS["sac_pendulum_small"] = SETTINGS["sac_pendulum"]


def set_up(description: str | None) -> tuple[argparse.Namespace, Workload, Settings]:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--subprocesses", action="store_true")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    flags = parser.parse_args()
    if torch := sys.modules.get("torch"):  # RLtools cannot share a process with it
        torch.set_num_threads(flags.threads)
        torch.distributions.Distribution.set_default_validate_args(False)
    return flags, WORKLOADS[flags.workload], SETTINGS[flags.workload]


def check_work(work: Workload, updates: float, parameters: int) -> None:
    if updates != work.updates:
        raise SystemExit(f"{updates} updates per iteration instead of {work.updates}")
    # Libraries differ in a few scalars, such as a temperature.
    if abs(parameters - work.parameters) >= 10:
        raise SystemExit(f"{parameters} parameters instead of {work.parameters}")


def print_result(work: Workload, seconds: float, first_update: float) -> None:
    """`seconds` are those of the timed iterations."""
    speed = work.timed * work.slots * work.unroll / seconds
    print(json.dumps({"steps_per_second": speed, "first_update": first_update}))


class Meter(ABC):
    """Times the iterations after the warm-up, and checks their work."""

    def __init__(self, work: Workload, parameters: int):
        self._work = work
        self._parameters = parameters
        self._first_update = 0.0
        self._marks: list[tuple[float, int]] = []

    @abstractmethod
    def _wait(self) -> None:
        """Returns once the work that was started has ended."""

    @abstractmethod
    def _updates(self) -> int:
        """How many there have been."""

    def _note_first_update(self) -> None:
        self._wait()
        self._first_update = time.time()

    @property
    def done(self) -> bool:
        return len(self._marks) == 2

    def mark(self, steps: int) -> None:
        """Call this once `steps` environment steps and the updates that follow them are over."""
        work = self._work
        if steps / (work.slots * work.unroll) in (work.warm_up, work.warm_up + work.timed):
            self._wait()
            self._marks.append((time.perf_counter(), self._updates()))

    def report(self) -> None:
        work = self._work
        (start, updates_before), (end, updates_after) = self._marks
        check_work(work, (updates_after - updates_before) / work.timed, self._parameters)
        print_result(work, end - start, self._first_update)


class TorchMeter(Meter):
    """Counts the steps of the optimizers."""

    def __init__(self, work: Workload, device: str, optimizers: list[Any]):
        """`optimizers` are in the order in which an update steps them."""
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        super().__init__(work, sum(each.numel() for group in groups for each in group["params"]))
        self._device = device
        self._steps = 0
        optimizers[-1].register_step_post_hook(self._count)

    def _count(self, *_: object) -> None:
        if not self._steps:
            self._note_first_update()
        self._steps += 1

    def _wait(self) -> None:
        if self._device == "cuda":
            sys.modules["torch"].cuda.synchronize()

    def _updates(self) -> int:
        return self._steps
