"""Values that change over a run. A schedule is any function of the fraction done, 0 to 1."""

import math
from collections.abc import Callable
from dataclasses import dataclass, is_dataclass

from alf_ddp.errors import InputError, check_number, check_positive

Schedule = Callable[[float], float]


def value_at(setting: float | Schedule, progress: float) -> float:
    return setting(progress) if callable(setting) else setting


def check_schedule(name: str, setting: float | Schedule, high: float = math.inf) -> None:
    """Refuses anything but a number in `[0, high]`, or a schedule that starts there."""
    if isinstance(setting, type):
        raise InputError(f"{name} is a class; write @{setting.__name__}() with parentheses.")
    check_number(name, value_at(setting, 0.0), 0, high)


def follows_schedule(settings: object) -> bool:
    """Whether one of our schedules is among the attributes, or those of a dataclass among them."""
    return isinstance(settings, _Ramp) or any(
        follows_schedule(value)
        for value in getattr(settings, "__dict__", {}).values()
        if is_dataclass(value) and not isinstance(value, type)
    )


@dataclass(frozen=True)
class _Ramp:
    start: float
    end: float = 0.0
    fraction: float = 1.0

    def __post_init__(self) -> None:
        name = type(self).__name__
        check_number(f"{name}.start", self.start)
        check_number(f"{name}.end", self.end)
        check_positive(f"{name}.fraction", self.fraction)

    def _phase(self, progress: float) -> float:
        return min(progress / self.fraction, 1.0)


@dataclass(frozen=True)
class LinearSchedule(_Ramp):
    """A straight line from `start` to `end` over the first `fraction` of the run."""

    def __call__(self, progress: float) -> float:
        return self.start + (self.end - self.start) * self._phase(progress)


@dataclass(frozen=True)
class CosineSchedule(_Ramp):
    """Half a cosine wave from `start` to `end` over the first `fraction` of the run."""

    def __call__(self, progress: float) -> float:
        remaining = (1 + math.cos(math.pi * self._phase(progress))) / 2
        return self.end + (self.start - self.end) * remaining
