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
    """Returns `state`, reset to `initial_state` in the rows where `is_first`, `[B]`, is True."""
    if is_empty(initial_state):
        return initial_state
    return where_rows(is_first, initial_state, state)


def where_rows(condition: Tensor, chosen: Any, others: Any) -> Any:
    """Applies `torch.where` by row to two nests of `[B, ...]`. `condition` is `[B]`."""

    def choose(one: Tensor | None, other: Tensor) -> Tensor | None:
        if one is None:
            return None
        return torch.where(condition.view(-1, *[1] * (other.dim() - 1)), one, other)

    return map_leaves(choose, chosen, others)


class Rollout:
    """Holds the latest `TimeStep` of a range of slots, their recurrent state, and their noise.

    With several agents, each agent's row takes the place of a slot.

    Attributes:
        steps: the number of steps that each slot has taken.
        state: the recurrent state that the last step returned. It is not reset in rows whose
            episode has just ended; `current_state` does that.
        is_acting: `[B]`, with several agents, True for the rows whose actions will be learned from.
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
        """Returns an entry for each row, with its recurrent state and its latest time step.

        The entry leaves out `observation`, which the environment reproduces when it replays its
        episode.
        """
        tensors = [x.detach().cpu() for x in tensors_in((self.time_step[1:], self.current_state()))]
        return [{"tensors": [tensor[row] for tensor in tensors]} for row in range(len(self.slots))]

    def restore(self, steps: int, first: TimeStep, saved: Mapping[int, Any]) -> None:
        """Resumes from a checkpoint.

        Args:
            first: the time step that the restored environment has returned.
            saved: by row, the `state_dict` entries of the rows whose episodes were restored. The
                other rows start from `first` and the initial state.
        """
        nest = first[1:], self.initial_state
        tensors = [tensor.detach().clone() for tensor in tensors_in(nest)]
        for row, entry in saved.items():
            for tensor, value in zip(tensors, entry["tensors"], strict=True):
                tensor[row] = value
        rest, state = with_tensors(nest, tensors)
        self.move_to(steps, TimeStep(first.observation, *rest), state)
