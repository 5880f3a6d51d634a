"""What an algorithm sees of its environments at one step."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor


class TimeStep(NamedTuple):
    """One row for each slot. A slot whose episode has ended already shows the next one's start.

    Attributes:
        observation: `[B, ...]`, or a dict or tuple of such. Floats have the run's dtype;
            integers, pixels among them, keep their own.
        reward: `[B]`, for the previous action, clipped and scaled for learning.
        terminated: `[B]`, the previous action ended its episode for good.
        truncated: `[B]`, the previous action's episode was cut short and not terminated.
        is_first: `[B]`, `observation` is the first of an episode.
        next_observation: what the previous action led to. It differs from `observation` only in
            rows that are terminated or truncated, where it is the old episode's last.
    """

    observation: Any
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    is_first: Tensor
    next_observation: Any


def map_fields(function: Callable[..., Any], *steps: TimeStep) -> TimeStep:
    """`function` of each field. Where no episode ended, the two observations stay one."""
    fields = list(zip(*steps, strict=True))
    mapped = [function(*field) for field in fields[:-1]]
    is_one = all(step.next_observation is step.observation for step in steps)
    return TimeStep._make([*mapped, mapped[0] if is_one else function(*fields[-1])])
