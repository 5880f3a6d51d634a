"""What an algorithm sees of its environments at one step."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor


class TimeStep(NamedTuple):
    """A `TimeStep` is what `B` environments return from one step, with a row for each.

    An environment resets within the step that ends its episode. `observation` then already shows
    the start of the next episode.

    Attributes:
        observation: `[B, ...]`, the observation to act on, or a dict or tuple of such tensors.
            Floats have the run's dtype. Integers, including pixels, keep their own dtype.
        reward: `[B]`, the reward for the previous action, clipped and scaled for learning.
        terminated: `[B]`, True if the previous action led to a terminal state.
        truncated: `[B]`, True if the episode was cut short without terminating, as by a time limit.
        is_first: `[B]`, True if `observation` is the first of an episode.
        next_observation: `[B, ...]`, the observation that the previous action led to, before any
            reset. It differs from `observation` only in rows that are terminated or truncated,
            where it is the last observation of the finished episode.
    """

    observation: Any
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    is_first: Tensor
    next_observation: Any


def map_fields(function: Callable[..., Any], *steps: TimeStep) -> TimeStep:
    """Applies `function` to each field of `steps`, and returns the results as a `TimeStep`.

    If no episode has ended, `next_observation` is the same object as `observation`. The result
    preserves that, and `function` then runs only once for the two fields.
    """
    fields = list(zip(*steps, strict=True))
    mapped = [function(*field) for field in fields[:-1]]
    is_one = all(step.next_observation is step.observation for step in steps)
    return TimeStep._make([*mapped, mapped[0] if is_one else function(*fields[-1])])
