"""Kernels for noise and for recurrences over time, each of which is one native instruction."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from alf_ddp.common.randomness import COUNTERS_HEADER, Noise
from alf_ddp.recording.backends.native.program import Program
from alf_ddp.recording.backends.native.writer import Writer
from alf_ddp.recording.tape import from_host, native_tape, own_kernel

_CPU = torch.device("cpu")
_NATIVE_TYPES = torch.float32, torch.float64


def drawn(
    find_noise: Callable[[], Noise],
    kind: str,
    shape: tuple[int, ...],
    position: int,
    rows: slice,
    device: torch.device,
    dtype: torch.dtype,
) -> Tensor:
    """Returns `Noise.draw` as a tensor. Each play calls `find_noise` again, and draws new noise."""

    def draw() -> Any:
        return find_noise().draw(kind, shape, position, rows)

    tape = native_tape()
    if not (tape and dtype in _NATIVE_TYPES and math.prod(shape)):
        return from_host(draw, device, dtype)
    draw()  # only to raise an error if the shape is wrong
    if find_noise not in tape.shared:
        tape.shared[find_noise] = from_host(lambda: find_noise().counters(), _CPU, torch.long)
    counters = tape.shared[find_noise]
    members = range(len(counters) - COUNTERS_HEADER)[rows]
    return _noise(counters, kind, shape, dtype, members.start, members.stop, position)


def _write_noise(writer: Writer, out: Tensor, counters: Tensor, kind: str, *rest: Any) -> None:
    *_, start, stop, position = rest
    writer.noise(kind, out, counters, members=range(start, stop), position=position)


@own_kernel(
    "noise(Tensor counters, str kind, int[] shape, ScalarType dtype, int start, int stop, "
    "int position) -> Tensor",
    rule=_write_noise,
)
def _noise(
    counters: Tensor, kind: str, shape: Sequence[int], dtype: torch.dtype, *place: int
) -> Tensor:
    writer, out = Writer(), torch.empty(tuple(shape), dtype=dtype)
    _write_noise(writer, out, counters, kind, *place)
    Program(writer.instructions).run()
    return out


def linear_recurrence(values: Tensor, factors: Tensor, is_reversed: bool = False) -> Tensor:
    """Computes `result[t] = values[t] + factors[t] * result[t - 1]`.

    All three tensors have the shape `[T, ...]` and the same dtype.

    Args:
        is_reversed: if True, use `result[t + 1]` instead, as a discounted return does.
    """
    if native_tape() and not (values.requires_grad or factors.requires_grad):
        return _recurrence(values, factors, is_reversed)
    return _step_by_step(values, factors, is_reversed)


def _step_by_step(values: Tensor, factors: Tensor, is_reversed: bool) -> Tensor:
    direction = -1 if is_reversed else 1
    (first, _), *steps = list(zip(values.unbind(), factors.unbind(), strict=True))[::direction]
    results = [first]
    for value, factor in steps:
        results.append(value + factor * results[-1])
    return torch.stack(results[::direction]).contiguous()


_recurrence = own_kernel(
    "recurrence(Tensor values, Tensor factors, bool is_reversed) -> Tensor", rule=Writer.recurrence
)(_step_by_step)
