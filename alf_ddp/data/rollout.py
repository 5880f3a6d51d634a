"""The current time step and recurrent state of some slots, between two steps."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from alf_ddp.common.nests import map_leaves, tensors_in, with_tensors
from alf_ddp.common.randomness import SlotNoise
from alf_ddp.environments.time_step import TimeStep


def is_empty(state: Any) -> bool:
    return (type(state) is tuple and not state) or not tensors_in(state)


def restarted(state: Any, initial_state: Any, is_first: Tensor) -> Any:
    """`state`, with `initial_state` in the rows where `is_first`, `[B]`, holds."""
    if is_empty(initial_state):
        return initial_state
    return where_rows(is_first, initial_state, state)


def where_rows(condition: Tensor, chosen: Any, others: Any) -> Any:
    """A nest of `[B, ...]`, from `chosen` in the rows where `condition`, `[B]`, holds."""

    def choose(one: Tensor | None, other: Tensor) -> Tensor | None:
        if one is None:
            return None
        return torch.where(condition.view(-1, *[1] * (other.dim() - 1)), one, other)

    return map_leaves(choose, chosen, others)


class Rollout:
    """The latest `TimeStep` of a range of slots, their recurrent state, and their noise.

    With several agents, each agent's row takes the place of a slot.

    Attributes:
        steps: how many each slot has taken.
        state: as the last step left it, also where that ended an episode.
        is_acting: `[B]`, with several agents, the rows whose actions will be learned from.
    """

    time_step: TimeStep
    steps: int
    is_acting: Tensor | None = None

    def __init__(self, seed: int, slots: range, initial_state: Any) -> None:
        self.slots, self.initial_state = slots, initial_state
        self.state = initial_state
        self.noise = SlotNoise(seed, "rollout", slots)

    def current_state(self) -> Any:
        return restarted(self.state, self.initial_state, self.time_step.is_first)

    def move_to(self, steps: int, time_step: TimeStep, state: Any) -> None:
        self.steps, self.time_step, self.state = steps, time_step, state
        self.noise.step = steps

    def state_dict(self) -> list[dict[str, Any]]:
        """An entry for each row. Its observation is not there: replaying the episode gives it."""
        tensors = [x.detach().cpu() for x in tensors_in((self.time_step[1:], self.current_state()))]
        return [{"tensors": [tensor[row] for tensor in tensors]} for row in range(len(self.slots))]

    def restore(self, steps: int, first: TimeStep, saved: Mapping[int, Any]) -> None:
        """Takes what the environment has restored, and the entries of the rows that came back."""
        nest = first[1:], self.initial_state
        tensors = [tensor.detach().clone() for tensor in tensors_in(nest)]
        for row, entry in saved.items():
            for tensor, value in zip(tensors, entry["tensors"], strict=True):
                tensor[row] = value
        rest, state = with_tensors(nest, tensors)
        self.move_to(steps, TimeStep(first.observation, *rest), state)
