"""Keeps each slot's latest observations, and each frame of a stacked observation only once."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from numpy.typing import NDArray
from torch import Tensor

from alf_ddp.common.device_copies import fetch, send
from alf_ddp.common.nests import map_leaves, map_tensors, tensors_in
from alf_ddp.common.tensor_files import Pieces, StoredTensor
from alf_ddp.data.records import SIGNED, take_rows
from alf_ddp.environments import TimeStep
from alf_ddp.environments.nested_spaces import Path, leaf_at, leaves

Indices = NDArray[np.int64]

_SMALL_BYTES = 1024


def observation_bytes(space: Space[Any], dtype: torch.dtype) -> int:
    """The size of one observation, whose floats have `dtype`."""
    return sum(
        math.prod(leaf.shape or ())
        * (dtype if np.dtype(leaf.dtype).kind == "f" else np.dtype(leaf.dtype)).itemsize
        for _, leaf in leaves(space)
    )


def frames_needed(steps: int, sequence_length: int, stack: int, nbytes: int) -> int:
    """Room for one slot's `steps`, where an observation is `stack` frames and `nbytes` in all.

    A step adds one frame, and an episode's start a whole stack. Small observations get room for
    any number of starts, and large ones for episodes of `8 * stack` steps.
    """
    starts = steps * stack if nbytes <= _SMALL_BYTES else steps // 8
    return steps + starts + 2 * stack * (sequence_length + 1)


class FrameStore:
    """Stores the latest frames of each slot. An observation's position is that of its last frame.

    Attributes:
        written: `[B]`, the frames that each slot has been given.
    """

    def __init__(self, first_observation: Any, num_slots: int, capacity: int, stack: int) -> None:
        self._capacity, self._stack = capacity, stack
        dimensions = 1 if stack == 1 else 2
        self._frames = map_tensors(
            lambda x: x.new_empty((num_slots * capacity, *x.shape[dimensions:])), first_observation
        )
        self._arrays = {tensor: as_array(tensor) for tensor in tensors_in(self._frames)}
        self._rows = np.arange(num_slots)
        self._starts = self._rows * capacity
        self.written = np.zeros(num_slots, np.int64)
        self.begin(first_observation)

    def begin(self, observation: Any) -> None:
        """Adds the observation at which every slot stands."""
        self._latest = fetch(observation) if self._stack > 1 else np.zeros(0)
        self.add(observation, self._rows)

    @property
    def oldest(self) -> Indices:
        """`[B]`, the first position whose observation is still whole."""
        return self.written - self._capacity + self._stack - 1

    def has_room_for(self, steps: int) -> bool:
        """Whether it keeps the frames of that many steps, even if each of them ends an episode."""
        return self._stack == 1 and self._capacity > 2 * steps

    def add(self, observation: Any, rows: Indices) -> None:
        """Adds the `rows` of `observation`, `[B, ...]`, with all their frames."""
        chosen = observation
        if len(rows) < len(self.written):
            chosen = take_rows(observation, rows)
        if self._stack == 1:
            self._write(chosen, rows)
        else:
            for frame in chosen.unbind(1):
                self._write(frame, rows)

    def add_following(self, observation: Any, on_host: TimeStep) -> None:
        """Adds each slot's next observation. Of a stack that only shifted, one frame is added."""
        rows = self._rows
        if self._stack == 1:
            self._write(observation, rows)
            return
        same = on_host.next_observation.numpy()[:, :-1] == self._latest[:, 1:]
        self._latest = on_host.observation.numpy()
        shifted = same.reshape(len(rows), -1).all(1)
        self._write(take_rows(observation[:, -1], rows[shifted]), rows[shifted])
        if not shifted.all():
            self.add(observation, rows[~shifted])

    def indices(self, rows: Any, positions: Any) -> Any:
        """Returns the frame indices for `rows`, `[N]`, at `positions`, `[T, N]`."""
        if self._stack > 1:
            arange: Any = torch.arange if isinstance(rows, Tensor) else np.arange
            rows, positions = rows[:, None], positions[..., None] + arange(1 - self._stack, 1)
        return rows * self._capacity + positions % self._capacity

    def get(self, indices: Indices | Tensor, path: Path = ()) -> Any:
        """Observations `[T, N, ...]`, or one part of them."""
        return take_rows(leaf_at(self._frames, path), indices)

    def state_dict(self, row: int) -> dict[str, Any]:
        written = int(self.written[row])
        start = max(0, written - self._capacity)
        views = [
            circular_views(x, row, self._capacity, start, written) for x in tensors_in(self._frames)
        ]
        return {"written": written, "leaves": list(map(Pieces, views))}

    def load_state_dict(self, row: int, state: dict[str, Any]) -> None:
        self.written[row] = state["written"]
        for store, saved in zip(tensors_in(self._frames), state["leaves"], strict=True):
            fill_circular(store, row, self._capacity, state["written"], saved)

    def _write(self, frames: Any, rows: Indices) -> None:
        own = slice(None) if rows is self._rows else rows
        indices = self._starts[own] + self.written[own] % self._capacity

        def write(store: Any, new: Tensor) -> None:
            if not isinstance(store, Tensor):
                store[indices] = new.numpy()
                return
            if signed := SIGNED.get(store.dtype):
                store, new = store.view(signed), new.view(signed)
            store.index_copy_(0, send(indices, store.device), new)

        map_leaves(lambda x, new: write(self._arrays[x], new), self._frames, frames)
        self.written[own] += 1


def as_array(tensor: Tensor) -> Any:
    """Returns a NumPy view of `tensor` if possible, because NumPy writes a few rows faster."""
    return tensor.numpy() if tensor.is_cpu and tensor.dtype != torch.bfloat16 else tensor


def circular_views(store: Tensor, row: int, capacity: int, start: int, stop: int) -> list[Tensor]:
    """The entries that a slot was given as number `start` to `stop`, in order, in two views.

    `store` has a circular buffer of `capacity` entries for each slot, laid end to end.
    """
    own, first = store[row * capacity : (row + 1) * capacity], start % capacity
    head = own[first : first + stop - start]
    return [head, own[: stop - start - len(head)]]


def fill_circular(store: Tensor, row: int, capacity: int, stop: int, saved: StoredTensor) -> None:
    """Reads entries that end at number `stop` into place. A smaller buffer takes the last."""
    skipped = max(0, len(saved) - capacity)
    for view in circular_views(store, row, capacity, stop - len(saved) + skipped, stop):
        saved[skipped : skipped + len(view)].read_into(view)
        skipped += len(view)
