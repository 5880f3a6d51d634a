"""Values that change over a run. A schedule is any function of the fraction done, 0 to 1."""

import math
from collections.abc import Callable
from dataclasses import dataclass, is_dataclass
from functools import partial
from typing import Annotated, Any

from alf_ddp.common.validation import NonNegative, Positive, check_fields
from alf_ddp.errors import InputError, check_number
from alf_ddp.recording import varying

Schedule = Callable[[float], float]

_MAY_BE_SCHEDULES = (
    "lr",
    "epsilon_greedy",
    "exploration_noise",
    "importance_ratio_clipping",
    "entropy_regularization",
)


def value_at(setting: float | Schedule, progress: float) -> Any:
    """Returns the value of a number or a schedule at `progress`, which runs from 0 to 1.

    Inside a step that can be recorded, a schedule's value is a scalar tensor. See `varying`.
    """
    return varying(setting, progress) if callable(setting) else setting


def check_schedule(name: str, setting: float | Schedule, high: float = math.inf) -> None:
    """Refuses anything but a number in `[0, high]`, or a schedule that stays there."""
    if isinstance(setting, type):
        raise InputError(f"{name} is a class; write @{setting.__name__}() with parentheses.")
    for progress in (0.0, 1 - 1e-9):  # training stops short of 1
        check_number(name, value_at(setting, progress), 0, high)


Scheduled = Annotated[float | Schedule, check_schedule]
ScheduledFraction = Annotated[float | Schedule, partial(check_schedule, high=1)]


def follows_schedule(settings: object) -> bool:
    """Whether a schedule is among the attributes, or among those of a dataclass among them."""
    return any(
        isinstance(value, _Ramp)
        or (name in _MAY_BE_SCHEDULES and callable(value))
        or (is_dataclass(value) and not isinstance(value, type) and follows_schedule(value))
        for name, value in getattr(settings, "__dict__", {}).items()
    )


@dataclass(frozen=True)
class _Ramp:
    start: NonNegative
    end: NonNegative = 0.0
    fraction: Positive = 1.0

    def __post_init__(self) -> None:
        check_fields(self, _Ramp)

    def _phase(self, progress: float) -> float:
        return min(progress / self.fraction, 1.0)


@dataclass(frozen=True)
class LinearSchedule(_Ramp):
    """A schedule that goes linearly from `start` to `end` over the first `fraction` of the run.

    After that, it stays at `end`.
    """

    def __call__(self, progress: float) -> float:
        return self.start + (self.end - self.start) * self._phase(progress)


@dataclass(frozen=True)
class CosineSchedule(_Ramp):
    """A schedule that goes from `start` to `end` along half a cosine wave.

    It reaches `end` after the first `fraction` of the run, and stays there.
    """

    def __call__(self, progress: float) -> float:
        remaining = (1 + math.cos(math.pi * self._phase(progress))) / 2
        return self.end + (self.start - self.end) * remaining
