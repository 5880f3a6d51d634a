"""Gathers the steps of an unroll, one nest at a time, into tensors `[T, B, ...]`."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from alf_ddp.common.nests import map_leaves, map_tensors, tensors_in
from alf_ddp.data.records import checked_leaf, stack_steps
from alf_ddp.recording.backends.native.queue import row_entries, run_queued, submit

_IN_TABLES = object()


class Steps:
    """Collects up to `length` nests that have the same structure, one for each step.

    A native recording writes its results into the same tensors in every step. This class copies
    those tensors straight into their rows of preallocated `[length, ...]` tables. The copies go
    into the queue of native calls, so that Python need not wait for a step to finish.

    Args:
        is_native: True if the run can use the native library.
    """

    def __init__(self, length: int, is_native: bool = False) -> None:
        self._length, self._is_native = length, is_native
        self._nests: list[Any] = []
        self._tables: Any = None
        self._source: Any = None

    @classmethod
    def of(cls, tables: Any, length: int) -> "Steps":
        """Creates a full `Steps` from a nest of tensors `[length, ...]`."""
        steps = cls(length)
        steps._tables, steps._nests = tables, [_IN_TABLES] * length
        return steps

    def add(self, nest: Any, is_borrowed: bool = False) -> None:
        """Appends a step. Set `is_borrowed` if a recording's next call will overwrite `nest`."""
        if is_borrowed and self._is_native and self._source is None:
            self._source = nest
            self._tables = map_tensors(lambda x: x.new_empty((self._length, *x.shape)), nest)
            self._entries = row_entries(tensors_in(self._tables), tensors_in(nest))
        if is_borrowed and nest is self._source:
            submit(self._entries(len(self._nests)), kept=self)
            nest = _IN_TABLES
        elif is_borrowed:
            run_queued()
            nest = map_tensors(Tensor.clone, nest)
        self._nests.append(nest)

    def at(self, time: int) -> Any:
        if (nest := self._nests[time]) is not _IN_TABLES:
            return nest
        run_queued()
        return map_tensors(lambda table: table[time], self._tables)

    def stacked(self, select: Callable[[Any], Any] = lambda nest: nest) -> Any:
        """Stacks the part that `select` picks from each step's nest to `[length, ...]`."""
        run_queued()
        if all(nest is _IN_TABLES for nest in self._nests):
            return map_leaves(checked_leaf, select(self._tables))
        return stack_steps([select(self.at(time)) for time in range(self._length)])
