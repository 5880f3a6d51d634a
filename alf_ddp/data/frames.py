"""Stores the observations of the replay buffer, with each frame of a frame stack stored once.

Consecutive stacked observations, such as Atari's, share all frames but one. An observation that is
not stacked counts as a single frame.
"""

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
    """Returns the size of one observation in bytes, if its floats are stored as `dtype`."""
    return sum(
        math.prod(leaf.shape or ())
        * (dtype if np.dtype(leaf.dtype).kind == "f" else np.dtype(leaf.dtype)).itemsize
        for _, leaf in leaves(space)
    )


def frames_needed(steps: int, sequence_length: int, stack: int, nbytes: int) -> int:
    """Returns how many frames one slot needs in order to keep `steps` steps.

    An observation has `stack` frames, and `nbytes` bytes in all. Each step adds one frame, and the
    start of an episode adds a whole stack. Small observations get enough room even if every step
    starts an episode. Large observations get enough room for episodes that last at least
    `8 * stack` steps on average.
    """
    starts = steps * stack if nbytes <= _SMALL_BYTES else steps // 8
    return steps + starts + 2 * stack * (sequence_length + 1)


class FrameStore:
    """Stores the latest `capacity` frames of each slot in a circular buffer.

    A slot's frames are numbered from 0 in the order of writing, and that number is a frame's
    *position*. An observation is identified by the position of its last frame. With a stack of 4,
    the observation at position 9 consists of the frames 6 to 9.

    Attributes:
        written: `[B]`, the number of frames that have been written for each slot so far.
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
        """Adds each slot's current observation, `[B, ...]`, from which its next step will start."""
        self._latest = fetch(observation) if self._stack > 1 else np.zeros(0)
        self.add(observation, self._rows)

    @property
    def oldest(self) -> Indices:
        """`[B]`, the position of the oldest observation of which no frame has been overwritten."""
        return self.written - self._capacity + self._stack - 1

    def has_room_for(self, steps: int) -> bool:
        """Returns whether the frames of `steps` steps always fit, even if each ends an episode."""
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
        """Adds the observation that each slot's latest step led to, `[B, ...]`.

        If a slot's stack has only shifted by one frame, only the newest frame is stored. Otherwise
        the whole stack is stored. The comparison reads `on_host`, the same step in the CPU's
        memory, so that it need not wait for the device.
        """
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
        """Returns the storage indices of the observations at `positions` in the slots `rows`.

        `rows` is `[N]`, and `positions` is `[T, N]`. The result is `[T, N]`, or `[T, N, stack]` for
        stacked observations.
        """
        if self._stack > 1:
            arange: Any = torch.arange if isinstance(rows, Tensor) else np.arange
            rows, positions = rows[:, None], positions[..., None] + arange(1 - self._stack, 1)
        return rows * self._capacity + positions % self._capacity

    def get(self, indices: Indices | Tensor, path: Path = ()) -> Any:
        """Returns the observations at `indices`, `[T, N, ...]`, or only their part at `path`."""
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
    """Returns the entries numbered `start` to `stop - 1` of the slot `row`, as two views.

    `store` holds a circular buffer of `capacity` entries for each slot, laid end to end. The second
    view has the entries that wrap around the end of the buffer, and may be empty.
    """
    own, first = store[row * capacity : (row + 1) * capacity], start % capacity
    head = own[first : first + stop - start]
    return [head, own[: stop - start - len(head)]]


def fill_circular(store: Tensor, row: int, capacity: int, stop: int, saved: StoredTensor) -> None:
    """Reads the `saved` entries into the circular buffer of the slot `row`.

    The last saved entry has the number `stop - 1`. If the buffer is too small for all the entries,
    it gets the newest ones.
    """
    skipped = max(0, len(saved) - capacity)
    for view in circular_views(store, row, capacity, stop - len(saved) + skipped, stop):
        saved[skipped : skipped + len(view)].read_into(view)
        skipped += len(view)
