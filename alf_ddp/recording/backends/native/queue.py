"""Calls the C library. Work can wait in a queue, so that many stages make one call together.

Within `with one_native_call():`, programs and the copies between them only join the queue, as
kernels join a GPU's stream. Python must call `run_queued` before it reads what they write, or
writes what they read. Outside such a block, `submit` runs the work at once.
"""

import ctypes
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor

from alf_ddp.recording.backends.native.library import loaded_library

# These follow the enums and the struct `Entry` of kernels.c.
_CALL, _MOVE, _WRITE, _SET_ROW, _MOVE_TO_ROW, _READ, _READ_OR_STOP = range(7)
_OUT_OF_RANGE, _NO_ANSWER = 1, 2
_READABLE = {torch.float32: 0, torch.float64: 1, torch.int64: 2}
_entry = struct.Struct("=4q").pack

# A longer queue would delay the handling of signals, and keep too many tensors alive.
_MOST_ENTRIES = 8192


class _Queue:
    """The work that is waiting to run. Each process has one queue.

    Attributes:
        kept: the objects that must stay alive until the entries have run.
        readers: for each call of `read_later`, the number of values and the function to give them
            to.
        error: the exception of a Python function that the C code has called, if it raised one.
    """

    def __init__(self) -> None:
        self.entries: list[bytes] = []
        self.kept: list[object] = []
        self.readers: list[tuple[int, Callable[[list[float]], object]]] = []
        self.open_blocks = 0
        self.threads = 0  # 0 means as many threads as torch has
        self.skips_exchanges = False
        self.error: BaseException | None = None


_queue = _Queue()


class one_native_call:
    """Queues the work that is submitted in a `with` block, and runs it when the block ends.

    A call of `run_queued`, or a full queue, runs it earlier.
    """

    def __enter__(self) -> None:
        _queue.open_blocks += 1

    def __exit__(self, kind: object, *_: object) -> None:
        _queue.open_blocks -= 1
        if kind is not None:
            _take_all()
        elif not _queue.open_blocks:
            run_queued()


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    """Gives native code `count` threads inside a `with` block, however many torch has."""
    before, _queue.threads = _queue.threads, count
    try:
        yield
    finally:
        _queue.threads = before


@contextmanager
def skipping_exchanges() -> Iterator[None]:
    """Makes each exchange in a `with` block give this worker's first row, without waiting."""
    _queue.skips_exchanges = True
    try:
        yield
    finally:
        _queue.skips_exchanges = False


def submit(entries: bytes, kept: object = None) -> None:
    """Queues `entries`, or runs them now if no `one_native_call` block is open.

    The functions below make the entries. `kept` keeps the memory that they use alive.
    """
    if not _queue.open_blocks:
        return _run(entries, readers=())
    _queue.entries.append(entries)
    _queue.kept.append(kept)
    if len(_queue.entries) > _MOST_ENTRIES:
        run_queued()


def run_queued() -> None:
    if _queue.entries:
        entries, _kept, readers = _take_all()
        _run(b"".join(entries), readers)


def threads() -> int:
    """Returns the number of threads that native code uses."""
    return _queue.threads or torch.get_num_threads()


def is_queued() -> bool:
    return bool(_queue.entries)


def call_entry(words: np.ndarray) -> bytes:
    """Returns an entry that runs the packed instructions `words`, `[N, WORDS]`."""
    work = loaded_library().work_for_threads(words.ctypes.data, len(words))
    return _entry(_CALL, words.ctypes.data, len(words), work)


def inline_entry(instruction: bytes) -> bytes:
    """Returns an entry that runs one instruction, which is stored in the queue itself."""
    return _entry(_CALL, 0, 1, 0) + instruction


def can_move(target: Tensor, source: Tensor) -> bool:
    """Whether `move_entry` can copy `source` to `target`. Both must have the same shape."""
    return source.dtype is target.dtype and source.is_cpu and source.is_contiguous()


def move_entry(target: Tensor, source: Tensor) -> bytes:
    return _entry(_MOVE, target.data_ptr(), source.data_ptr(), source.nbytes)


def row_entries(tables: Sequence[Tensor], sources: Sequence[Tensor]) -> Callable[[int], bytes]:
    """Returns a function from a row number to entries that copy each source to its table's row."""
    pairs = zip(tables, sources, strict=True)
    moves = b"".join([_entry(_MOVE_TO_ROW, x.data_ptr(), y.data_ptr(), y.nbytes) for x, y in pairs])
    return lambda row: _entry(_SET_ROW, row, 0, 0) + moves


def write_entries(target: Tensor) -> Callable[[Any], bytes]:
    """Returns a function from a number or an array to an entry that writes it into `target`.

    The entry holds a copy of the values, so the caller may change them afterwards.
    """
    array = target.numpy()
    head, dtype = _entry(_WRITE, target.data_ptr(), 0, target.nbytes), array.dtype
    shape, padding = array.shape, bytes(-target.nbytes % 8)

    def write(values: Any) -> bytes:
        given = np.asarray(values, dtype)
        if given.shape != shape:
            given = np.broadcast_to(given, shape)
        return head + given.tobytes() + padding

    return write


def read_later(
    scalars: Sequence[Tensor], take: Callable[[list[float]], object], stops: bool = False
) -> None:
    """Calls `take` with the values that `scalars` have once the work queued so far has run.

    Args:
        stops: if True, a value other than 0 drops all later work. `take` should then raise.
    """
    types = [_READABLE.get(x.dtype) for x in scalars]
    if _queue.entries and None not in types:  # only a run on the CPU queues anything
        kind = _READ_OR_STOP if stops else _READ
        addresses = map(Tensor.data_ptr, scalars)
        _queue.entries += map(_entry, repeat(kind), repeat(0), addresses, types)
        _queue.kept.append(scalars)
        _queue.readers.append((len(scalars), take))
    else:
        run_queued()
        take([x.item() for x in scalars])


def fail_with(error: BaseException) -> None:
    """Stores the error of a Python function that the C code has called, for `_run` to raise."""
    _queue.error = error


def _take_all() -> tuple[list[bytes], list[object], list[Any]]:
    taken = _queue.entries, _queue.kept, _queue.readers
    _queue.entries, _queue.kept, _queue.readers = [], [], []
    return taken


def _run(entries: bytes, readers: Sequence[Any]) -> None:
    numbers: Any = None
    if readers:
        numbers = (ctypes.c_double * sum([count for count, _ in readers]))()
    status = loaded_library().run(entries, len(entries), threads(), _queue.skips_exchanges, numbers)
    if status == _OUT_OF_RANGE:
        raise IndexError("An index of gather, scatter or an embedding is out of range.")
    if status == _NO_ANSWER:
        error, _queue.error = _queue.error, None
        raise error or RuntimeError("The wait for another worker was interrupted.")
    start = 0
    for count, take in readers:
        take(numbers[start : (start := start + count)])
