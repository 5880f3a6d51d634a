"""Makes instructions ready to run: fuses some, plans their memory, and packs them into words."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from alf_ddp.common.torch_internals import storage_id
from alf_ddp.recording.backends.native.queue import call_entry, run_queued, submit
from alf_ddp.recording.backends.native.writer import (
    COPY,
    END_OF_LANES,
    GATE,
    LANE,
    MAP,
    OVERLAP,
    PRODUCT,
    PYTHON,
    RESULT,
    WORDS,
    Instruction,
    map_functions,
)


class Program:
    """A list of instructions that is ready to run.

    Args:
        temporary: the ids of the storages that nothing outside the program reads. They share one
            buffer, which is small enough to stay in the CPU's cache.
        arguments: placeholder tensors. Each call of `run` replaces them by other tensors with the
            same strides.
        pool: the buffers of programs that never run at the same time as this one. The program
            reuses the last buffer if that is large enough, and otherwise adds its own.

    Attributes:
        entry: the queue entry that runs the program, or None if some steps need Python.
        tensors: the tensors whose memory the program uses, apart from the pool's.
    """

    def __init__(
        self,
        instructions: Sequence[Instruction],
        temporary: Collection[int] = (),
        arguments: Sequence[Tensor] = (),
        pool: list[Tensor] | None = None,
    ) -> None:
        in_python = [each for each in instructions if each[0] == PYTHON]
        temporary = set(temporary).difference(*map(_storages, in_python))
        if temporary:
            instructions = _with_gates_joined(instructions, temporary)
        starts, size = _shared_places(instructions, temporary)
        instructions = _with_lanes_counted(instructions)
        pool = [] if pool is None else pool
        if not pool or len(pool[-1]) < size:
            pool.append(torch.empty(size, dtype=torch.uint8))
        self._memory = pool[-1]
        self.words = words = np.zeros((len(instructions), WORDS), np.int64)
        self.tensors: list[Tensor] = []
        owners, moving = {storage_id(x): i for i, x in enumerate(arguments)}, []
        for row, instruction in enumerate(instructions):
            for column, word in enumerate(instruction if instruction[0] != PYTHON else ()):
                if not isinstance(word, Tensor):
                    words[row, column] = word
                    continue
                key = storage_id(word) if owners or starts else 0
                if key in owners:
                    offset = word.data_ptr() - arguments[owners[key]].data_ptr()
                    moving.append((row * WORDS + column, owners[key], offset))
                elif key in starts:
                    words[row, column] = self._memory.data_ptr() + starts[key] + _offset_of(word)
                else:
                    words[row, column] = word.data_ptr()
                    self.tensors.append(word.detach())
        self._moving = np.array(moving, np.int64).reshape(-1, 3).T
        self._steps: list[Callable[[], object]] = []
        first = 0
        for row, instruction in enumerate(instructions):
            if instruction[0] == PYTHON:
                self._steps += [_native_call(words[first:row]), instruction[1]]
                first = row + 1
        self._steps.append(_native_call(words[first:]))
        self.entry = None if in_python else call_entry(words)

    def run(self, *arguments: Tensor) -> None:
        """Runs the program now, after any work that is already queued."""
        run_queued()
        if arguments:
            places, owners, offsets = self._moving
            addresses = np.array([tensor.data_ptr() for tensor in arguments])
            self.words.flat[places] = addresses[owners] + offsets
        for step in self._steps:
            step()


def _native_call(words: Any) -> Callable[[], None]:
    return partial(_run_now, call_entry(words) if len(words) else b"")


def _run_now(entry: bytes) -> None:
    submit(entry)
    run_queued()


def _with_gates_joined(
    instructions: Sequence[Instruction], temporary: Collection[int]
) -> list[Instruction]:
    """Fuses each matrix product with a ReLU, or a ReLU's gradient, that directly follows it."""
    uses = Counter(key for each in instructions for key in _storages(each))
    gating, joined = map_functions().index("threshold_backward"), list[Any]()
    for each in instructions:
        last: Instruction = list(joined[-1]) if joined else [COPY]
        if last[0] == PRODUCT and not last[OVERLAP] and each[:3] == [MAP, last[1], gating]:
            size, scalars, out, values, gate, threshold = each[3:]
            key = storage_id(c := last[RESULT])
            is_relu, is_in_place = (x.data_ptr() == c.data_ptr() for x in (gate, out))
            is_private = (is_in_place and is_relu) or (key in temporary and uses[key] == 2)
            is_whole = size * c.itemsize == c.untyped_storage().nbytes() == c.nbytes
            is_plain = scalars == 0b100 and threshold.item() == 0 and type(last[GATE]) is int
            if values.data_ptr() == c.data_ptr() and is_private and is_whole and is_plain:
                joined[-1] = last
                last[RESULT], last[GATE] = out, out if is_relu else gate
                continue
        joined.append(each)
    return joined


def _with_lanes_counted(instructions: Sequence[Instruction]) -> list[Instruction]:
    """Stores each lane's length in its `LANE` instruction, and drops the `END_OF_LANES` marks."""
    counted: list[Instruction] = []
    lane: Instruction | None = None
    for each in instructions:
        if each[0] == END_OF_LANES:
            lane = None
        elif each[0] == LANE:
            counted.append(lane := list(each))
        else:
            counted.append(each)
            if lane:
                lane[1] += 1
    return counted


def _shared_places(
    instructions: Sequence[Instruction], temporary: Collection[int]
) -> tuple[dict[int, int], int]:
    """Lays out the `temporary` storages in one buffer, reusing memory after its last use.

    Returns the offset of each storage, and the size of the buffer, in bytes.
    """
    if not temporary:
        return {}, 0
    last_uses = {key: index for index, each in enumerate(instructions) for key in _storages(each)}
    starts, end = dict[int, int](), 0
    # Lanes run at the same time. So memory that a lane frees can be reused only by that lane, and
    # only if the lane allocated it. Everyone else must wait until all the lanes have ended.
    lane, takers = None, dict[int, int | None]()
    # free offsets, by the lane that may reuse them and by size
    free = defaultdict[tuple[object, int], list[int]](list)
    for index, instruction in enumerate(instructions):
        if instruction[0] == LANE:
            lane = index
        elif instruction[0] == END_OF_LANES:
            lane = None
            for owner, size in [key for key in free if key[0] is not None]:
                free[None, size] += free.pop((owner, size))
        sizes = {k: -(-n // 64) * 64 for k, n in _storages(instruction).items() if k in temporary}
        for key, size in sizes.items():
            if key not in starts:
                takers[key] = lane
                if places := free[lane, size] or free[None, size]:
                    starts[key] = places.pop()
                else:
                    starts[key], end = end, end + size
        for key, size in sizes.items():
            if last_uses[key] == index:
                owner = lane if lane is None or takers[key] == lane else "no lane"
                free[owner, size].append(starts[key])
    return starts, end


def _offset_of(tensor: Tensor) -> int:
    """Returns the tensor's offset from the start of its storage, in bytes."""
    return int(tensor.storage_offset()) * tensor.itemsize


def _storages(instruction: Instruction) -> dict[int, int]:
    tensors = [word for word in instruction if isinstance(word, Tensor)]
    return {storage_id(tensor): tensor.untyped_storage().nbytes() for tensor in tensors}
