"""Turns calls of torch's kernels into a program, and checks each against torch on the way."""

from collections.abc import Collection, Iterable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from alf_ddp.native.decompositions import DECOMPOSITIONS
from alf_ddp.native.instructions import rule_for
from alf_ddp.native.library import Unavailable
from alf_ddp.native.program import Program, Writer
from alf_ddp.nesting import tensors_in
from alf_ddp.torch_internals import (
    TorchDispatchMode,
    decomposition_of,
    schema,
    storage_id,
    without_dispatch_modes,
)

# A kernel, its arguments by position and by name, and the tensors that it gave.
Call = tuple[Any, Sequence[Any], dict[str, Any], Sequence[Tensor | None]]

_DEPTH = 8  # of decompositions within decompositions
# Of a call's largest value: more than another order of adding explains.
_ROUNDING = {torch.float32: 1e-3, torch.float64: 1e-9}
# These read no more than the shape of a tensor that they are given.
FACTORIES = {
    *(f"{name}_like" for name in ("ones", "zeros", "full", "empty")),
    *(f"new_{name}" for name in ("ones", "zeros", "full", "empty", "empty_strided")),
}


def translate(
    calls: Iterable[Call],
    temporary: Collection[int] = (),
    arguments: Sequence[Tensor] = (),
    pool: list[Tensor] | None = None,
) -> Program:
    """A program that writes what `calls` would. See `Program` for the rest.

    Raises:
        Unavailable: naming a kernel that it lacks, or whose result is not torch's.
    """
    writer = Writer()
    with without_dispatch_modes(), torch.no_grad():
        for call in calls:
            try:
                _add_checked(writer, call)
            except Unavailable as lack:
                raise Unavailable(f"has no native kernel for {call[0]} ({lack})") from None
        return Program(writer.instructions, {*temporary, *writer.scratch}, arguments, pool)


def _add_checked(writer: Writer, call: Call) -> None:
    kernel, args, kwargs, results = call
    first = len(writer.instructions)
    try:
        _add(writer, call, _DEPTH)
    except Unavailable:
        raise
    except Exception as error:  # torch has run this call, so the fault is the translation's
        raise Unavailable("with these arguments") from error
    changed = [args[0]] if _is_in_place(kernel) else []
    before = [tensor.clone() for tensor in changed]
    expected = _as_list(kernel(*args, **kwargs))
    pairs = [(x, y.clone()) for x, y in zip(results, expected, strict=True) if x is not None]
    for tensor, values in zip(changed, before, strict=True):
        tensor.copy_(values)
    if not changed:  # torch's own result must not pass for ours
        for ours, theirs in pairs:
            ours.copy_(theirs == 0)
    Program(writer.instructions[first:]).run()
    is_right = "empty" in kernel.name() or all(ours.equal(theirs) for ours, theirs in pairs)
    if not is_right:
        inputs = [*before, *tensors_in((args[len(changed) :], kwargs))]
        scale = max(map(_largest, inputs), default=0)
        is_right = all(_are_close(*pair, scale) for pair in pairs)
    for ours, theirs in pairs:  # a recording does not compute its constants again
        ours.copy_(theirs)
    if not is_right:
        raise Unavailable("its result is not torch's")


def _add(writer: Writer, call: Call, depth: int) -> None:
    kernel, args, kwargs, results = call
    name = kernel.overloadpacket.__name__.removesuffix("_")
    inputs = tensors_in((args, kwargs))
    outs = [x for x in results if x is not None]
    if not all(x.is_cpu and x.layout == torch.strided for x in inputs + outs):
        raise Unavailable("outside the CPU's dense tensors")
    if any(_written_arguments(kernel)[1:]):
        raise Unavailable("with out=")
    if not _is_in_place(kernel):
        reads = set(map(storage_id, inputs))
        if all(storage_id(x) in reads for x in outs):
            return None  # a view
        writer.scratch.update({storage_id(x): x for x in outs if depth < _DEPTH})
    if "empty" in name:
        return None
    if not inputs or name in FACTORIES:
        return writer.copy(outs[0], kernel(*args, **kwargs))
    if rule := rule_for(name):
        return rule(writer, results[0] if len(results) == 1 else results, *args, **kwargs)
    function = DECOMPOSITIONS.get(name) or decomposition_of(kernel) or kernel.decompose
    before = [x.clone() for x in outs] if _is_in_place(kernel) else []
    with _Calls() as parts:
        values = function(*args, **kwargs) if depth else NotImplemented
    if values is NotImplemented:
        raise Unavailable(str(kernel) if depth < _DEPTH else "and torch has no decomposition")
    for out, old in zip(outs, before, strict=False):
        out.copy_(old)
    for part in parts.calls:
        _add(writer, part, depth - 1)
    for result, value in zip(results, _as_list(values), strict=True):
        if result is not None and result is not value:
            with _Calls() as reshaping:
                value = value.reshape(result.shape)
            for part in reshaping.calls:
                _add(writer, part, depth - 1)
            writer.copy(result, value)


class _Calls(TorchDispatchMode):
    """Notes the kernels that a decomposition calls."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []

    def __torch_dispatch__(self, kernel: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with self:
            # torch's decompositions end in "prims", each of which stands for ordinary kernels.
            parts = getattr(kernel, "impl_aten", None) if kernel.namespace == "prims" else None
            result = (parts or kernel.decompose)(*args, **kwargs)
        if result is NotImplemented:
            result = kernel(*args, **kwargs)
            self.calls.append((kernel, args, kwargs, _as_list(result)))
        return result


@cache
def _written_arguments(kernel: Any) -> list[bool]:
    return [bool(x.alias_info and x.alias_info.is_write) for x in schema(kernel).arguments]


def _is_in_place(kernel: Any) -> bool:
    return any(_written_arguments(kernel)[:1])


def _as_list(result: Any) -> list[Any]:
    return list(result) if isinstance(result, tuple | list) else [result]


def _largest(value: Any) -> float:
    if not (isinstance(value, Tensor) and value.is_floating_point() and value.numel()):
        return 0
    return value.nan_to_num(0, 0, 0).abs().max().item()


def _are_close(ours: Tensor, theirs: Tensor, scale: float) -> bool:
    """Where torch's is not finite, the run fails or does not use it."""
    if not ours.is_floating_point():
        return ours.equal(theirs)
    tolerance = _ROUNDING.get(ours.dtype, 0) * max(scale, _largest(theirs))
    return bool(((ours - theirs).abs().le(tolerance) | ~theirs.isfinite()).all())
