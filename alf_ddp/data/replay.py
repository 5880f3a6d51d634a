"""The replay buffer: each slot's latest steps, read as sequences with n-step returns."""

import logging
import math
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from alf_ddp.common.device_copies import fetch, send
from alf_ddp.common.nests import map_tensors, tensors_in, with_tensors
from alf_ddp.common.tensor_files import Pieces
from alf_ddp.data.frames import (
    FrameStore,
    Indices,
    as_array,
    circular_views,
    fill_circular,
    frames_needed,
    observation_bytes,
)
from alf_ddp.data.records import Transitions, take_rows
from alf_ddp.data.returns import n_step_returns
from alf_ddp.data.samplers import on_tape
from alf_ddp.environments import TimeStep
from alf_ddp.environments.agent_rows import AgentRows, AnyRows
from alf_ddp.environments.nested_spaces import Path, leaves
from alf_ddp.errors import InputError
from alf_ddp.recording.tape import current_tape

_log = logging.getLogger(__name__)

_MOST_OF_A_GPU = 0.25  # the largest share of a GPU's free memory that the replay buffer may take
_BOOKKEEPING_BYTES = 26  # for each step: its reward, how it ended, and where its frames are

# The indices of the buffer's columns. `_POSITIONS` holds two positions in the frame store: that of
# the step's observation, and that of the next observation. The columns from `_CHOICES` on hold the
# tensors of the action, the `info` and the recurrent state.
_POSITIONS, _REWARD, _TERMINATED, _DONE, _CHOICES = range(5)


class Replay:
    """A replay buffer with one circular buffer for each slot.

    A step is addressed by its *row*, the index of its slot in this worker, and by its *time*, the
    number of steps that were added to the slot before it.

    Observations, actions, `info` and recurrent states are stored on `device`. Rewards and the flags
    that end episodes stay in the CPU's memory, so that the CPU can compute which entries to gather
    without waiting for the device.

    Args:
        first_observation: `[B, ...]`, the slots' current observation.
        capacity: the number of steps to keep for each slot.
        frame_capacity: the number of frames to keep for each slot. If the frames run out first, old
            steps are dropped before `capacity` is reached.
        frame_stack: the number of frames in an observation.
    """

    def __init__(
        self,
        first_observation: Any,
        num_slots: int,
        capacity: int,
        frame_capacity: int,
        frame_stack: int,
        device: torch.device | str = "cpu",
    ) -> None:
        self.steps = 0
        self.device = torch.device(device)
        self._is_placed = tensors_in(first_observation)[0].device == self.device
        self.capacity = capacity
        self._rows = np.arange(num_slots)
        self._first = self._placed(first_observation)
        self._frames = FrameStore(self._first, num_slots, frame_capacity, frame_stack)
        self._oldest_column = torch.zeros(num_slots, dtype=torch.long)
        self._oldest = self._oldest_column.numpy()
        self._columns: list[Tensor] = []  # each `[B * capacity, ...]`
        self._arrays: list[Any] = []  # the columns, as NumPy views where possible
        # An example of `(action, info, state)`, whose structure `sequences` gives to its results.
        self._choice: Any = None
        self._has_warned = False

    def add(
        self,
        action: Any,
        info: Any,
        state: Any,
        result: TimeStep,
        on_host: TimeStep | None = None,
    ) -> None:
        """Adds a step of every slot: `action` was chosen with `state`, and led to `result`.

        All tensors are `[B, ...]`.

        Args:
            on_host: a copy of `result` in the CPU's memory. The copy may lack the observations,
                unless they are frame stacks.
        """
        on_host = on_host or result
        if self.device.type == "cpu" and on_host.observation is not None:
            result = on_host
        choice, before = (action, info, state), self._frames.written - 1
        self._frames.add_following(self._placed(result.next_observation), on_host)
        after = self._frames.written - 1
        if len(ended := on_host.is_first.numpy().nonzero()[0]):
            self._frames.add(self._placed(result.observation), ended)
        tensors = [on_host.reward, on_host.terminated, on_host.is_first]
        tensors += tensors_in(self._placed(choice))
        if self._choice is None:
            self._choice = choice
            self._allocate([torch.empty(0, 2, dtype=torch.long), *tensors])
        place = slice(self.steps % self.capacity, None, self.capacity)
        positions, *columns = self._arrays
        positions[place, 0], positions[place, 1] = before, after
        for column, tensor in zip(columns, tensors, strict=True):
            column[place] = tensor if isinstance(column, Tensor) else fetch(tensor)
        self.steps += 1
        self._forget_overwritten()

    def move_to(self, observation: Any) -> None:
        """Replaces `first_observation` with `observation`. Call it before the first step."""
        self._frames.begin(self._placed(observation))

    # The next four methods take NumPy arrays and return NumPy arrays. While a recording is being
    # made, they take and return tensors instead. `sequences` always returns tensors.

    def sequence_starts(self, rows: Any, length: int) -> tuple[Any, Any]:
        """Returns the half-open range of times at which a sequence of `length` steps can start.

        Both results broadcast to the shape of `rows`.
        """
        return _at(self._oldest_column, rows), self._last_time(rows) - (length - 2)

    def sequences(
        self, rows: Any, starts: Any, length: int, n_step: int, gamma: Any
    ) -> Transitions:
        """Returns the sequences, `[length, N]`, that begin at `starts` in the slots `rows`."""
        times = starts + _counting(length, like=rows)[:, None]
        outcomes = self.outcomes(rows, self.following_times(rows, times, n_step))
        reward, discount, steps = n_step_returns(*outcomes, gamma)
        indices = self._index(rows, times)
        last = indices if n_step == 1 else self._index(rows, times + steps - 1)
        now, following = (
            self._frames.get(
                self._frames.indices(rows, _at(self._columns[_POSITIONS], x)[..., side])
            )
            for side, x in enumerate((indices, last))
        )
        action, info, state = with_tensors(
            self._choice, take_rows(self._columns[_CHOICES:], indices)
        )
        return Transitions(
            observation=now,
            action=action,
            reward=send(reward, self.device),
            discount=send(discount, self.device),
            next_observation=following,
            done=send(_at(self._columns[_DONE], indices), self.device),
            info=info,
            state=state,
        )

    def following_times(self, rows: Any, times: Any, count: int) -> Any:
        """Returns `[count, T, N]`: `times` and the times after them, capped at the latest step."""
        minimum: Any = torch.minimum if isinstance(times, Tensor) else np.minimum
        return minimum(times + _counting(count, like=times)[:, None, None], self._last_time(rows))

    def outcomes(self, rows: Any, times: Any) -> tuple[Any, Any, Any]:
        """Returns the steps' `reward`, `terminated` and `cut`, each in the shape of `times`.

        `cut` is True if the buffer has no later step of the same episode, either because the
        episode ended or because the step is the newest one.
        """
        indices = self._index(rows, times)
        reward, terminated, done = (_at(x, indices) for x in self._columns[_REWARD:_CHOICES])
        return reward, terminated, done | (times == self._last_time(rows))

    def done(self, rows: Indices, times: Indices) -> NDArray[np.bool_]:
        return self._arrays[_DONE][self._index(rows, times)]

    def observed(self, path: Path, rows: Indices, times: Indices, is_next: bool) -> Tensor:
        """Returns the part at `path` of the steps' observations, or of their next observations."""
        positions = self._arrays[_POSITIONS][self._index(rows, times), int(is_next)]
        return self._frames.get(self._frames.indices(rows, positions), path)

    def state_dict(self) -> list[dict[str, Any]]:
        """Returns each slot's steps, oldest first. The result views the storage, and is no copy."""
        stops = np.broadcast_to(self._stops, self._rows.shape).tolist()
        return [
            {
                "steps": stop,
                "columns": [
                    Pieces(circular_views(column, row, self.capacity, oldest, stop))
                    for column in self._columns
                ],
                "frames": self._frames.state_dict(row),
            }
            for row, (oldest, stop) in enumerate(zip(self._oldest.tolist(), stops, strict=True))
        ]

    def load_state_dict(self, slots: Sequence[dict[str, Any]], restarted: Indices) -> None:
        """Reads the saved steps into the buffer.

        `restarted` lists the rows whose environments could not resume their episodes. The last
        saved step of such a row is marked as the end of a truncated episode.
        """
        self.steps = slots[0]["steps"]
        self._load_rows(slots)
        self._arrays[_DONE][self._index(restarted, self.steps - 1)] = True
        self._frames.add(self._first, restarted)
        self._forget_overwritten()

    def _load_rows(self, slots: Sequence[dict[str, Any]]) -> None:
        self._allocate(slots[0]["columns"])
        for row, slot in enumerate(slots):
            self._frames.load_state_dict(row, slot["frames"])
            self._oldest[row] = slot["steps"] - len(slot["columns"][0])
            for column, saved in zip(self._columns, slot["columns"], strict=True):
                fill_circular(column, row, self.capacity, slot["steps"], saved)

    @property
    def _stops(self) -> Any:
        """The time after the newest step, as one number for all rows or as an array `[B]`."""
        return self.steps

    def _last_time(self, rows: Any) -> Any:
        if (tape := current_tape()) is None:
            return self.steps - 1
        if self not in tape.shared:
            tape.shared[self] = on_tape(lambda: self.steps - 1)
        return tape.shared[self]

    def _placed(self, nest: Any) -> Any:
        return nest if self._is_placed else map_tensors(lambda x: send(x, self.device), nest)

    def _index(self, rows: Any, times: Any) -> Any:
        return rows * self.capacity + times % self.capacity

    def _allocate(self, like: Sequence[Any]) -> None:
        size = self.capacity * len(self._rows)
        if not self._columns:
            for index, x in enumerate(like):
                device = "cpu" if index < _CHOICES else self.device
                self._columns.append(
                    torch.empty((size, *x.shape[1:]), dtype=x.dtype, device=device)
                )
            self._arrays = list(map(as_array, self._columns))
        if [x.shape[1:] for x in self._columns] != [x.shape[1:] for x in like]:
            raise InputError(
                "rollout_step returns other tensors than the checkpoint's replay holds. Go back "
                "to the code that saved the checkpoint, or start a new run with --init_from."
            )

    def _forget_overwritten(self) -> None:
        if self.steps > self.capacity:
            np.maximum(self._oldest, self._stops - self.capacity, out=self._oldest)
        if self._frames.has_room_for(self.capacity):
            return
        while (gone := self._lacks_oldest_frames()).any():
            self._oldest += gone
            if not self._has_warned:
                self._has_warned = True
                _log.warning(
                    "Episodes are so short that replay holds fewer steps than asked. To keep "
                    "more, raise TrainerConfig.replay_buffer_length."
                )

    def _lacks_oldest_frames(self) -> NDArray[np.bool_]:
        first = self._arrays[_POSITIONS][self._index(self._rows, self._oldest), 0]
        lacks: NDArray[np.bool_] = (first < self._frames.oldest) & (self._oldest < self._stops)
        return lacks


class AgentReplay(Replay):
    """The replay buffer of one group of agents in a multi-agent game, with a row for each agent.

    Each row counts time in the moves of its own agent. A row thus holds the moves without gaps,
    however long the agent has waited for its turn or has been absent. `steps` still counts the
    steps of the games.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._moves = np.zeros(len(self._rows), np.int64)

    def add_moves(
        self, starts: TimeStep, choices: Any, results: TimeStep, present: NDArray[np.bool_]
    ) -> None:
        """Adds the moves whose outcomes became known in an unroll. All tensors are `[T, B, ...]`.

        Args:
            starts: the time step on which each move was chosen.
            choices: the action, the `info` and the recurrent state of each move.
            results: the time step with the outcome of each move.
            present: `[T, B]`, True for real moves and False for padding.
        """
        starts, choices, following = self._placed((starts, choices, results.next_observation))
        ends = results.reward, results.terminated, results.is_first
        tensors = [*map_tensors(Tensor.cpu, ends), *tensors_in(choices)]
        if self._choice is None:
            self._choice = map_tensors(itemgetter(0), choices)
            self._allocate([torch.empty(0, 2, dtype=torch.long), *(x[0] for x in tensors)])
        is_first = fetch(starts.is_first)
        for time in np.flatnonzero(present.any(1)).tolist():
            rows = np.flatnonzero(present[time])
            # Only the first move of an episode or of a row must store its observation. Any other
            # move starts from the previous move's next observation, which is already stored.
            if len(new := rows[is_first[time, rows] | (self._moves[rows] == 0)]):
                self._frames.add(map_tensors(itemgetter(time), starts.observation), new)
            positions = self._frames.written[rows] + np.arange(-1, 1)[:, None]
            self._frames.add(map_tensors(itemgetter(time), following), rows)
            places = self._index(rows, self._moves[rows])
            self._arrays[_POSITIONS][places] = positions.T
            for column, tensor in zip(self._columns[_REWARD:], tensors, strict=True):
                column[places] = take_rows(tensor[time], rows)
            self._moves[rows] += 1
        self.steps += len(present)
        self._forget_overwritten()

    def end_episodes(self, rows: Indices) -> None:
        """Marks the latest move of each of `rows` as the end of a truncated episode."""
        rows = rows[self._moves[rows] > 0]
        self._arrays[_DONE][self._index(rows, self._moves[rows] - 1)] = True

    def state_dict(self) -> list[dict[str, Any]]:
        return [row | {"game_steps": self.steps} for row in super().state_dict()]

    def load_state_dict(self, slots: Sequence[dict[str, Any]], restarted: Indices) -> None:
        self.steps, self._moves[:] = slots[0]["game_steps"], [row["steps"] for row in slots]
        self._load_rows(slots)
        self.end_episodes(restarted)
        self._forget_overwritten()

    @property
    def _stops(self) -> Any:
        return self._moves

    def _last_time(self, rows: Any) -> Any:
        return self._moves[rows] - 1


def _at(column: Tensor, indices: Any) -> Any:
    return take_rows(column, indices) if isinstance(indices, Tensor) else column.numpy()[indices]


def _counting(count: int, like: Any) -> Any:
    return torch.arange(count) if isinstance(like, Tensor) else np.arange(count)


def open_replay(environment: AnyRows, observation: Any, total: int, length: int) -> Replay:
    """Creates this worker's part of a replay buffer of `total` steps, for sequences of `length`."""
    device, slots = environment.device, len(environment.rows)
    if device.type == "cuda":
        mine = replay_bytes(environment, total, length) * slots / environment.total_rows
        if mine > _MOST_OF_A_GPU * torch.cuda.mem_get_info(device)[0]:
            _log.info(
                "Replay stays in the CPU's memory, because it would take too much of the memory "
                "of %s.",
                device,
            )
            device = torch.device("cpu")
    capacities = _capacities(environment, total, length)
    kind = AgentReplay if isinstance(environment, AgentRows) else Replay
    return kind(observation, slots, *capacities, environment.frame_stack, device)


def replay_bytes(environment: AnyRows, total: int, length: int) -> int:
    """Returns the bytes of a full replay buffer over all workers, without `info` and state."""
    steps, frames = _capacities(environment, total, length)
    observation = observation_bytes(environment.observation_space, environment.dtype)
    entries = sum(math.prod(leaf.shape or ()) for _, leaf in leaves(environment.action_space))
    step = _BOOKKEEPING_BYTES + 8 * entries
    frame = observation // environment.frame_stack
    return environment.total_rows * (steps * step + frames * frame)


def _capacities(environment: AnyRows, total: int, length: int) -> tuple[int, int]:
    """Returns the number of steps and the number of frames that each row keeps."""
    steps = -(-total // environment.total_rows)
    size = observation_bytes(environment.observation_space, environment.dtype)
    return steps, frames_needed(steps, length, environment.frame_stack, size)
