"""The latest steps of each slot, from which sequences with n-step returns are drawn."""

import logging
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_map, tree_map_only

from alf_ddp.algorithms.frames import FrameStore, Indices
from alf_ddp.algorithms.records import Transitions, take_rows
from alf_ddp.algorithms.returns import n_step_returns
from alf_ddp.environments import TimeStep

_log = logging.getLogger(__name__)


class Replay:
    """Belongs to slots, and lies in the CPU's memory. A time is a slot's count of steps.

    Args:
        first_observation: `[B, ...]`, where the slots stand now.
        capacity: the steps kept for each slot.
        frame_capacity: the frames kept for each slot. If they run out first, old steps go early.
        frame_stack: the frames in an observation.
    """

    def __init__(
        self,
        first_observation: Any,
        num_slots: int,
        capacity: int,
        frame_capacity: int,
        frame_stack: int,
    ) -> None:
        self.steps = 0
        self._capacity = capacity
        self._rows = np.arange(num_slots)
        self._latest = _on_cpu(first_observation)
        self._frames = FrameStore(self._latest, num_slots, frame_capacity, frame_stack)
        self._oldest = np.zeros(num_slots, np.int64)
        # In the frame store: of each step's observation, and of the one that it led to.
        self._positions = np.zeros((2, capacity, num_slots), np.int64)
        self._has_warned = False
        self._outcomes: Any = None  # rewards and episode ends
        self._choices: Any = None  # actions, infos and states

    def add(self, action: Tensor, info: Any, state: Any, result: TimeStep) -> None:
        """Adds a step of every slot: `action` was chosen with `state`, and led to `result`."""
        result, choice = _on_cpu((result, (action, info, state)))
        outcome = result.reward, result.terminated, result.is_first
        if self._choices is None:
            self._outcomes, self._choices = tree_map_only(Tensor, self._storage, (outcome, choice))
        index, size = self.steps % self._capacity, len(self._rows)

        def write(store: Tensor | None, new: Tensor) -> None:
            if store is not None:
                store[index * size : (index + 1) * size] = new

        tree_map(write, (self._outcomes, self._choices), (outcome, choice))
        self._positions[0, index] = self._frames.written - 1
        self._frames.add_following(result.next_observation, self._latest)
        self._positions[1, index] = self._frames.written - 1
        if len(ended := np.flatnonzero(result.is_first.numpy())):
            self._frames.add(result.observation, ended)
        self._latest = result.observation
        self.steps += 1
        self._forget_overwritten()

    def sample(
        self, rows: Indices, uniform: NDArray[np.float64], length: int, n_step: int, gamma: float
    ) -> Transitions:
        """Sequences `[length, N]` from the slots `rows`, `[N]`. `uniform`, `[N]`, says where."""
        oldest = self._oldest[rows]
        starts = oldest + (uniform * (self.steps - length + 1 - oldest)).astype(np.int64)
        times = starts + np.arange(length)[:, None]
        ahead = np.minimum(times + np.arange(n_step)[:, None, None], self.steps - 1)
        indices = ahead % self._capacity * len(self._rows) + rows
        reward, terminated, done = take_rows(self._outcomes, indices)
        newest = torch.from_numpy(ahead == self.steps - 1)
        reward, discount, steps = n_step_returns(reward, terminated, done | newest, gamma)
        first = self._positions[0, times % self._capacity, rows]
        last = self._positions[1, (times + steps.numpy() - 1) % self._capacity, rows]
        observation, following = self._frames.get(rows, first), self._frames.get(rows, last)
        action, info, state = take_rows(self._choices, indices[0])
        return Transitions(observation, action, reward, discount, following, done[0], info, state)

    def _storage(self, step: Tensor) -> Tensor:
        return step.new_empty((self._capacity * len(self._rows), *step.shape[1:]))

    def _forget_overwritten(self) -> None:
        np.maximum(self._oldest, self.steps - self._capacity, out=self._oldest)
        while (
            gone := self._positions[0, self._oldest % self._capacity, self._rows]
            < self._frames.oldest
        ).any():
            self._oldest += gone
            if not self._has_warned:
                self._has_warned = True
                _log.warning(
                    "Episodes are so short that replay holds fewer steps than asked. To keep "
                    "more, raise TrainerConfig.replay_buffer_length."
                )


def _on_cpu(nest: Any) -> Any:
    return tree_map_only(Tensor, Tensor.cpu, nest)
