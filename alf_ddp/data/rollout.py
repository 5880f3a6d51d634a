"""Where slots stand between two steps."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from alf_ddp.common.nests import map_leaves, tensors_in, with_tensors
from alf_ddp.common.randomness import SlotNoise
from alf_ddp.environments.environment import Environment
from alf_ddp.environments.time_step import TimeStep


def is_empty(state: Any) -> bool:
    return (type(state) is tuple and not state) or not tensors_in(state)


def restarted(state: Any, initial_state: Any, is_first: Tensor) -> Any:
    """`state`, with `initial_state` in the rows where `is_first`, `[B]`, holds."""
    if is_empty(initial_state):
        return initial_state

    def choose(initial: Tensor | None, current: Tensor) -> Tensor | None:
        if initial is None:
            return None
        return torch.where(is_first.view(-1, *[1] * (current.dim() - 1)), initial, current)

    return map_leaves(choose, initial_state, state)


class Rollout:
    """The latest `TimeStep` of a range of slots, their recurrent state, and their noise.

    Attributes:
        steps: how many each slot has taken.
        state: as the last step left it, also where that ended an episode.
    """

    time_step: TimeStep
    steps: int

    def __init__(self, seed: int, slots: range, initial_state: Any) -> None:
        self.slots, self.initial_state = slots, initial_state
        self.state = initial_state
        self.noise = SlotNoise(seed, "rollout", slots)

    def current_state(self) -> Any:
        return restarted(self.state, self.initial_state, self.time_step.is_first)

    def move_to(self, steps: int, time_step: TimeStep, state: Any) -> None:
        self.steps, self.time_step, self.state = steps, time_step, state
        self.noise.step = steps

    def state_dict(self, environment: Environment) -> list[dict[str, Any]]:
        """An entry for each slot. Its observation is not there: replaying the episode gives it."""
        tensors = [x.detach().cpu() for x in tensors_in((self.time_step[1:], self.current_state()))]
        return [
            {"environment": episode, "tensors": [tensor[row] for tensor in tensors]}
            for row, episode in enumerate(environment.state_dict())
        ]

    def restore(self, environment: Environment, saved: Sequence[Any]) -> np.ndarray:
        """Takes each slot's entry, or None. Gives the rows whose episodes had to start anew."""
        first, is_new = environment.restore([slot and slot["environment"] for slot in saved])
        nest = first[1:], self.initial_state
        tensors = [tensor.detach().clone() for tensor in tensors_in(nest)]
        for row in np.flatnonzero(~is_new).tolist():
            for tensor, value in zip(tensors, saved[row]["tensors"], strict=True):
                tensor[row] = value
        rest, state = with_tensors(nest, tensors)
        self.move_to(environment.steps, TimeStep(first.observation, *rest), state)
        return np.flatnonzero(is_new)
