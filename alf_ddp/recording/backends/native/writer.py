"""Writes the instructions that `kernels.c` runs, on the memory of given tensors."""

import ctypes
import itertools
import math
import struct
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from alf_ddp.common.torch_internals import storage_id
from alf_ddp.recording.backends.native.library import Unavailable, loaded_library
from alf_ddp.recording.backends.native.queue import inline_entry, run_queued, submit

# These follow the enums and the structs of kernels.c.
COPY, MAP, REDUCE, INDEX, PRODUCT, SQUARES, ADAM = range(7)
TAKE, RECURRENCE, NOISE, EXCHANGE, LANE = range(7, 12)
TYPES = torch.float32, torch.float64, torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool
REDUCTIONS = "sum", "argmax", "argmin", "amax", "amin"
_INDEXING = "gather", "scatter", "scatter_add"
_NOISES = "uniform", "gumbel", "normal"
_BY_TILES, _BY_DOTS, _BY_ROWS = range(3)
WORDS = 20
RESULT, GATE, OVERLAP = 11, 15, 17  # the positions of these fields in a product's instruction

_NARROW = 12  # With at most this many rows or columns, a product would waste most of a tile.
# A product with at most `_FEW` rows, or `_SHORT` terms in each sum, may be computed row by row.
_FEW, _SHORT = 4, 8

PYTHON = -1  # calls a Python function; the C code never sees this instruction
END_OF_LANES = -2  # ends a group of parallel lanes; the C code never sees it either

Instruction = list[Any]  # numbers and tensors, where a tensor stands for its address


def map_functions(dtype: torch.dtype = torch.float32) -> list[str]:
    symbol = "functions" if dtype.is_floating_point else "integer_functions"
    return (ctypes.c_char_p.in_dll(loaded_library(), symbol).value or b"").decode().split()


class ExchangePlan(NamedTuple):
    """The words of an exchange that do not depend on its tensors. See the struct `Exchange`."""

    function: int
    first_row: int
    own_rows: int
    merges: Tensor
    meeting: int

    def instruction(self, dtype: torch.dtype, size: int, parts: Any, out: Any, what: Any) -> Any:
        sizes = size, self.merges.numel(), self.first_row, self.own_rows
        places = self.merges.data_ptr(), parts, out, self.meeting, what
        return [EXCHANGE, TYPES.index(dtype), self.function, *sizes, *places]

    def entry(self, rows: Tensor, what: ctypes.Array[ctypes.c_char]) -> bytes:
        """Returns a queue entry that exchanges `rows`, `[own_rows, ...]`, into the first row."""
        size, address = rows.numel() // self.own_rows, rows.data_ptr()
        words = self.instruction(rows.dtype, size, address, address, ctypes.addressof(what))
        return inline_entry(struct.pack(f"={len(words)}q{8 * (WORDS - len(words))}x", *words))

    def run(self, rows: Tensor, what: str) -> None:
        """Exchanges `rows` now, after any work that is already queued."""
        name = ctypes.create_string_buffer(what.encode())
        submit(self.entry(rows, name))
        run_queued()


class Writer:
    """Collects the instructions for the C code.

    The methods take tensors of any strides and dtypes, and add copies where the C code cannot read
    a tensor directly.

    Attributes:
        scratch: the tensors that the writer has made for intermediate values, by their storage ids.
    """

    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self.scratch: dict[int, Tensor] = {}

    def new(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        tensor = torch.empty(tuple(shape), dtype=dtype)
        self.scratch[storage_id(tensor)] = tensor
        return tensor

    def copy(self, out: Tensor, source: Tensor | float) -> None:
        if not isinstance(source, Tensor):
            source = _as_tensor(source, out.dtype)
        source = source.expand(out.shape)
        axes = _joined_axes(out, source)
        if axes[-1][0] < 8:  # the innermost loop should be a long one
            axes.append(axes.pop(axes.index(max(axes))))
        types = _type(out.dtype), _type(source.dtype)
        outer, inner = axes[:-3], [x for column in zip(*axes[-3:], strict=True) for x in column]
        for place in itertools.product(*(range(size) for size, *_ in outer)) if out.numel() else ():
            offsets = [
                sum(i * x[side] for i, x in zip(place, outer, strict=True)) for side in (1, 2)
            ]
            starts = map(_entry, (out, source), offsets)
            self.instructions.append([COPY, *types, *starts, *inner])

    def map(self, function: str, dtype: torch.dtype, out: Tensor, *inputs: Tensor | float) -> None:
        """Applies an elementwise `function` in `dtype`, even if the C code uses a wider type."""
        narrow, dtype = dtype, _computing_type(dtype)
        if function not in (functions := map_functions(dtype)):
            raise Unavailable(f"{function} of {dtype}")
        order = sorted(range(out.dim()), key=out.stride, reverse=True)
        operands, scalars = [], 0
        for index, each in enumerate(inputs):
            if not isinstance(each, Tensor):
                each = _as_tensor(each, narrow)
            elif narrow != dtype and each.dtype != narrow:
                each = self._dense(each, narrow)
            each = each.expand(out.shape).permute(order)
            if all(
                size == 1 or not step for size, step in zip(each.shape, each.stride(), strict=True)
            ):
                each, scalars = _entry(each, 0), scalars | 1 << index
            operands.append(self._dense(each, dtype))
        result = self._dense(out := out.permute(order), dtype, is_read=False)
        header = MAP, _type(dtype), functions.index(function), out.numel(), scalars
        self.instructions.append([*header, result, *operands])
        self._deliver(out, result)

    def reduce(self, function: str, out: Tensor, values: Tensor, dims: Sequence[int]) -> None:
        dtype = _computing_type(out.dtype if function == "sum" else values.dtype)
        if function != "sum" and not values.numel():
            raise Unavailable(f"{function} of nothing")
        kept = [dim for dim in range(values.dim()) if dim not in dims]
        if function == "sum":  # add in the order of memory
            dims = sorted(dims, key=values.stride, reverse=True)
        orders = [[*kept[:split], *dims, *kept[split:]] for split in range(len(kept), -1, -1)]
        order = next((x for x in orders if values.permute(x).is_contiguous()), orders[0])
        outer = math.prod(values.shape[dim] for dim in kept[: len(kept) - orders.index(order)])
        sizes = outer, math.prod(values.shape[dim] for dim in dims), out.numel() // max(outer, 1)
        values = self._dense(values.permute(order), dtype)
        result = self._dense(out, torch.long if "arg" in function else dtype, is_read=False)
        header = REDUCE, _type(dtype), REDUCTIONS.index(function)
        self.instructions.append([*header, *sizes, result, values])
        self._deliver(out, result)

    def index(
        self, function: str, table: Tensor, dim: int, indices: Tensor, values: Tensor
    ) -> None:
        """Gathers from `table` into `values`, or scatters `values` into `table`."""
        dtype, gathers = _computing_type(table.dtype), function == "gather"
        given = torch.atleast_1d(table)
        table = given if given.dtype == dtype else self._dense(given, dtype)
        strides = list(table.stride())
        stride, strides[dim] = strides[dim], 0
        indices = self._dense(torch.atleast_1d(indices), torch.long)
        dense = self._dense(values, dtype, is_read=not gathers)
        header = INDEX, _type(dtype), _INDEXING.index(function), indices.numel()
        tensors = table, dense, indices, _offsets(indices.shape, tuple(strides))
        self.instructions.append([*header, stride, table.shape[dim], *tensors])
        self._deliver(*((values, dense) if gathers else (given, table)))

    def take(self, out: Tensor, table: Tensor, indices: Tensor) -> None:
        """`out = table[indices]`, where `out` and `table` are contiguous."""
        header = TAKE, indices.numel(), table[0].nbytes, len(table)
        self.instructions.append([*header, out, table, self._dense(indices, torch.long)])

    def recurrence(self, out: Tensor, values: Tensor, factors: Tensor, is_reversed: bool) -> None:
        """Computes `out[t] = values[t] + factors[t] * out[t - 1]`. `out` must be contiguous."""
        if out.dtype not in TYPES[:2]:
            raise Unavailable(f"a recurrence of {out.dtype}")
        header = RECURRENCE, _type(out.dtype), len(out), out[0].numel(), is_reversed
        inputs = [self._dense(each, out.dtype) for each in (values, factors)]
        self.instructions.append([*header, out, *inputs])

    def noise(
        self, kind: str, out: Tensor, counters: Tensor, members: range, position: int
    ) -> None:
        """Fills `out`, a contiguous float tensor `[steps * len(members), ...]`, with noise."""
        header = NOISE, _type(out.dtype), _NOISES.index(kind), len(out) // len(members)
        sizes = members.start, len(members), out[0].numel(), position
        self.instructions.append([*header, *sizes, out, counters])

    def exchange(
        self, out: Tensor, parts: Sequence[Tensor], plan: "ExchangePlan", what: str
    ) -> None:
        """Combines all workers' `parts` into `out`, which is contiguous."""
        rows = self.new((len(parts), *out.shape), out.dtype)
        for row, part in zip(rows, parts, strict=True):
            self.copy(row, part)
        name = torch.frombuffer(bytearray(f"{what}\0", "utf-8"), dtype=torch.uint8)
        self.instructions.append(plan.instruction(out.dtype, out.numel(), rows, out, name))

    def product(
        self,
        c: Tensor,
        a: Tensor,
        b: Tensor,
        bias: Tensor | None = None,
        accumulates: bool = False,
        row_axes: int = 1,
        overlap: int = 0,
    ) -> None:
        """Computes `c = a @ b + bias`, or `c += a @ b`.

        Rows and columns may each span several axes.

        Args:
            row_axes: the number of leading axes of `c` and `a` that index their rows.
            overlap: within each group of this many consecutive rows, the rows of `c` may share
                memory.
        """
        if c.dtype not in TYPES[:2] or not (
            a.dtype == b.dtype == c.dtype and a.numel() * b.numel()
        ):
            raise Unavailable(f"a product of {a.dtype} {list(a.shape)}")
        inner_axes = a.dim() - row_axes
        m, k = math.prod(c.shape[:row_axes]), math.prod(b.shape[:inner_axes])
        n, method = b.numel() // k, _BY_TILES
        if a.dim() == b.dim() == 2 and not overlap:
            if n <= _NARROW < m and a.stride(0) == 1 and bias is None and k > 1:
                if n > _FEW or c.stride(0) == 1 or accumulates:
                    return self.product(c.T, b.T, a.T, None, accumulates)
                self.product(turned := self.new((n, m), c.dtype), b.T, a.T)
                return self.copy(c, turned.T)
            has_rows = n % 16 == 0 and c.stride(1) == 1
            if has_rows and (k <= _SHORT or (m <= _FEW and b.stride(1) == 1)):
                method = _BY_ROWS
            # Only the narrow factor is worth a copy.
            elif min(m, n) <= _NARROW and k % 16 == 0 and (a.stride(1), b.stride(0))[n > m] == 1:
                method = _BY_DOTS
                a = a if a.stride(1) == 1 else self._dense(a, a.dtype)
                b = b if b.stride(0) == 1 else self._dense(b.T, b.dtype).T
        matrices = [*_matrix(a, row_axes), *_matrix(b, inner_axes), *_matrix(c, row_axes)]
        options = (
            0 if bias is None else self._dense(bias, c.dtype),
            0,
            accumulates,
            overlap,
            method,
        )
        self.instructions.append([PRODUCT, _type(c.dtype), m, n, k, *matrices, *options])

    def add_squares(self, total: Tensor, values: Tensor) -> None:
        """`total += values.square().sum()`, for a `total` in float64."""
        dense = self._dense(values, values.dtype)
        self.instructions.append([SQUARES, _type(values.dtype), values.numel(), dense, total])

    def adam(self, values: Tensor, *others: Tensor) -> None:
        """Takes Adam's step on `values`.

        `others` are the remaining tensors of the C struct `Adam`. All tensors must be contiguous.
        """
        self.instructions.append([ADAM, _type(values.dtype), values.numel(), values, *others])

    def side_by_side(self, starts: Sequence[int]) -> None:
        """Splits the latest instructions into lanes, which threads may run in parallel.

        Each lane goes from one index in `starts` to the next. No lane may write what another lane
        reads or writes.
        """
        if any(each[0] in (PYTHON, EXCHANGE) for each in self.instructions[starts[0] :]):
            return
        self.instructions.append([END_OF_LANES])
        for lane, start in reversed(list(enumerate(starts))):
            self.instructions.insert(start, [LANE, 0, 0 if lane else len(starts)])

    def call_python(self, function: Callable[[], object], tensors: Sequence[Tensor]) -> None:
        """Interrupts the native code for `function`, which reads or writes `tensors`."""
        self.instructions.append([PYTHON, function, *tensors])

    def _dense(self, tensor: Tensor, dtype: torch.dtype, is_read: bool = True) -> Tensor:
        if tensor.dtype == dtype and tensor.is_contiguous():
            return tensor
        dense = self.new(tensor.shape, dtype)
        if is_read:
            self.copy(dense, tensor)
        return dense

    def _deliver(self, out: Tensor, result: Tensor) -> None:
        if result is not out:
            self.copy(out, result)


def _type(dtype: torch.dtype) -> int:
    if dtype not in TYPES:
        raise Unavailable(str(dtype))
    return TYPES.index(dtype)


def _as_tensor(number: float, dtype: torch.dtype) -> Tensor:
    """A number outside the range of `dtype` wraps around, as it does in torch's kernels."""
    return torch.from_numpy(np.array(number)).to(dtype)


def _computing_type(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype == torch.bool else TYPES[min(_type(dtype), 2)]


def _entry(tensor: Tensor, offset: int) -> Tensor:
    offset += int(tensor.storage_offset())
    return tensor.as_strided((), (), offset) if tensor.numel() else tensor.new_zeros(())


def _joined_axes(out: Tensor, source: Tensor) -> list[tuple[int, int, int]]:
    """Returns the loops of a copy as `(size, stride in out, stride in source)`.

    There are at least three, in the order of `out`'s memory. Neighbouring axes are merged where
    possible.
    """
    axes = [(1, 0, 0)] * 3
    given = zip(out.shape, out.stride(), source.stride(), strict=True)
    for size, *steps in sorted(given, key=lambda axis: -axis[1]):
        if list(axes[-1][1:]) == [size * step for step in steps]:
            size *= axes.pop()[0]
        elif size == 1:
            continue
        axes.append((size, steps[0], steps[1]))
    return axes


@lru_cache(1024)  # products then share these tables, which also saves room in the CPU's cache
def _offsets(sizes: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
    """Returns the memory offset of each element of a tensor with these sizes and strides."""
    offsets = np.zeros(1, np.int64)
    for size, stride in zip(sizes, strides, strict=True):
        offsets = (offsets[:, None] + stride * np.arange(size)).ravel()
    return torch.from_numpy(offsets)


def _matrix(tensor: Tensor, row_axes: int) -> list[Tensor]:
    sides = slice(row_axes), slice(row_axes, None)
    return [tensor, *(_offsets(tensor.shape[side], tensor.stride()[side]) for side in sides)]
