"""The latest steps of each slot, from which sequences with n-step returns are drawn."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_map_only

from alf_ddp.algorithms.frames import FrameStore, Indices
from alf_ddp.algorithms.records import Transitions, take_rows, tensors_in, with_tensors
from alf_ddp.algorithms.returns import n_step_returns
from alf_ddp.algorithms.rings import fill_ring, ring_views
from alf_ddp.distributed.tensor_files import Pieces
from alf_ddp.environments import TimeStep
from alf_ddp.errors import InputError

_log = logging.getLogger(__name__)

# The columns. Positions are in the frame store: of a step's observation, and of the next one.
_POSITIONS, _REWARD, _TERMINATED, _DONE, _CHOICES = range(5)


class Replay:
    """Belongs to slots, and lies in the CPU's memory. A time is a count of the steps added.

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
        self._columns: list[Tensor] = []  # each `[B * capacity, ...]`
        self._choice: Any = None  # an action, info and state, for the shape of their nest
        self._has_warned = False

    def add(self, action: Tensor, info: Any, state: Any, result: TimeStep) -> None:
        """Adds a step of every slot: `action` was chosen with `state`, and led to `result`."""
        result, choice = _on_cpu((result, (action, info, state)))
        before = self._frames.written - 1
        self._frames.add_following(result.next_observation, self._latest)
        positions = torch.from_numpy(np.stack([before, self._frames.written - 1], 1))
        if len(ended := np.flatnonzero(result.is_first.numpy())):
            self._frames.add(result.observation, ended)
        values = [positions, result.reward, result.terminated, result.is_first, *tensors_in(choice)]
        if self._choice is None:
            self._choice = choice
            self._allocate(values)
        for column, value in zip(self._columns, values, strict=True):
            column[self.steps % self._capacity :: self._capacity] = value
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
        indices = self._index(rows, ahead)
        reward, terminated, done = take_rows(self._columns[_REWARD:_CHOICES], indices)
        newest = torch.from_numpy(ahead == self.steps - 1)
        reward, discount, steps = n_step_returns(reward, terminated, done | newest, gamma)
        positions = self._columns[_POSITIONS].numpy()
        observation = self._frames.get(rows, positions[indices[0], 0])
        last = self._index(rows, times + steps.numpy() - 1)
        following = self._frames.get(rows, positions[last, 1])
        choices = take_rows(self._columns[_CHOICES:], indices[0])
        action, info, state = with_tensors(self._choice, choices)
        return Transitions(observation, action, reward, discount, following, done[0], info, state)

    def state_dict(self) -> list[dict[str, Any]]:
        """For each slot, its steps from the oldest on, as views of the storage."""
        return [
            {
                "steps": self.steps,
                "columns": [
                    Pieces(ring_views(column, row, self._capacity, int(oldest), self.steps))
                    for column in self._columns
                ],
                "frames": self._frames.state_dict(row),
            }
            for row, oldest in enumerate(self._oldest)
        ]

    def load_state_dict(self, slots: Sequence[dict[str, Any]], restarted: Indices) -> None:
        """Reads stored tensors into place. The rows `restarted` had their episodes cut."""
        self.steps = slots[0]["steps"]
        self._allocate(slots[0]["columns"])
        for row, slot in enumerate(slots):
            self._frames.load_state_dict(row, slot["frames"])
            self._oldest[row] = self.steps - len(slot["columns"][0])
            for column, saved in zip(self._columns, slot["columns"], strict=True):
                fill_ring(column, row, self._capacity, self.steps, saved)
        self._columns[_DONE].numpy()[self._index(restarted, self.steps - 1)] = True
        self._frames.add(self._latest, restarted)
        self._forget_overwritten()

    def _index(self, rows: Indices, times: Indices | int) -> Indices:
        return rows * self._capacity + times % self._capacity

    def _allocate(self, like: Sequence[Any]) -> None:
        size = self._capacity * len(self._rows)
        if not self._columns:
            self._columns = [torch.empty((size, *x.shape[1:]), dtype=x.dtype) for x in like]
        if [x.shape[1:] for x in self._columns] != [x.shape[1:] for x in like]:
            raise InputError(
                "rollout_step returns other tensors than the checkpoint's replay holds. Go back "
                "to the code that saved it, or start a new run with --init_from."
            )

    def _forget_overwritten(self) -> None:
        np.maximum(self._oldest, self.steps - self._capacity, out=self._oldest)
        first = self._columns[_POSITIONS].numpy()[:, 0]
        while (gone := first[self._index(self._rows, self._oldest)] < self._frames.oldest).any():
            self._oldest += gone
            if not self._has_warned:
                self._has_warned = True
                _log.warning(
                    "Episodes are so short that replay holds fewer steps than asked. To keep "
                    "more, raise TrainerConfig.replay_buffer_length."
                )


def _on_cpu(nest: Any) -> Any:
    return tree_map_only(Tensor, Tensor.cpu, nest)
