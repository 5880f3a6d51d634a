"""Turns calls of torch's kernels into a program, and checks each against torch on the way."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from alf_ddp.common.nests import map_tensors, tensors_in
from alf_ddp.common.torch_internals import (
    TorchDispatchMode,
    schema,
    storage_id,
    without_dispatch_modes,
)
from alf_ddp.recording.backends.native.decompositions import find_decomposition
from alf_ddp.recording.backends.native.instructions import rule_for
from alf_ddp.recording.backends.native.library import Unavailable
from alf_ddp.recording.backends.native.program import Program
from alf_ddp.recording.backends.native.writer import Instruction, Writer

# A kernel, its positional and keyword arguments, and the tensors that it returned.
Call = tuple[Any, Sequence[Any], dict[str, Any], Sequence[Tensor | None]]

_DEPTH = 8  # how deeply decompositions may nest
# The tolerance, as a fraction of a result's largest value. Adding in another order stays below it.
_ROUNDING = {torch.float32: 1e-3, torch.float64: 1e-9}
# The terms of a sum may cancel to nearly 0. So the scale for the tolerance is at least this
# fraction of the size of the terms.
_CANCELLATION = 1e-2
# These read no more than the shape of a tensor that they are given.
FACTORIES = {
    *(f"{name}_like" for name in ("ones", "zeros", "full", "empty")),
    *(f"new_{name}" for name in ("ones", "zeros", "full", "empty", "empty_strided")),
}

# For each `_signature`, whether the translation gave the same result as torch.
_verdicts: dict[str, bool] = {}


def translate(
    calls: Sequence[Call], sections: Iterable[Sequence[int]] = ()
) -> tuple[Writer, list[str]]:
    """Translates `calls` into native instructions.

    A kernel is left to torch if the C code lacks it, or gives a different result on these values.

    Args:
        sections: ranges of calls that can run in parallel lanes. Each section lists the indices in
            `calls` at which its lanes begin, and then the index at which the last lane ends.

    Returns:
        The writer that holds the instructions, and the names of the kernels left to torch.
    """
    writer, left_to_torch = Writer(), []
    firsts, ending = [], {section[-1] - 1: section[:-1] for section in sections}
    with without_dispatch_modes(), torch.no_grad():
        for index, call in enumerate(calls):
            kernel, args, kwargs, results = call
            firsts.append(len(writer.instructions))
            try:
                _add_checked(writer, call)
            except Unavailable:
                del writer.instructions[firsts[-1] :]
                writer.call_python(by_torch(call), tensors_in((args, kwargs, results)))
                if kernel.namespace == "aten":
                    left_to_torch.append(str(kernel.overloadpacket))
            if index in ending:
                writer.side_by_side([firsts[start] for start in ending[index]])
    return writer, list(dict.fromkeys(left_to_torch))


def by_torch(call: Call) -> Callable[[], None]:
    """Returns a function that has torch repeat the call, into the same result tensors."""
    kernel = call[0]
    args, kwargs, results = map_tensors(Tensor.detach, call[1:])
    is_in_place = any(written_arguments(kernel))

    def compute() -> None:
        for result, value in zip(results, _as_list(kernel(*args, **kwargs)), strict=True):
            if result is not None and not (is_in_place and result.is_set_to(value)):
                result.copy_(value)

    return compute


def _add_checked(writer: Writer, call: Call) -> None:
    kernel, first = call[0], len(writer.instructions)
    try:
        _add(writer, call, _DEPTH)
    except Exception as error:  # torch has run this call, so the fault is the translation's
        raise Unavailable from error
    if len(writer.instructions) == first or kernel.namespace != "aten":
        # There is nothing to compare: this is a view, or one of our own kernels, which runs the
        # same instructions when Python calls it.
        return
    # Cache the verdict, because every block and every step of a recurrent network repeats the same
    # calls.
    if (signature := _signature(call)) not in _verdicts:
        _verdicts[signature] = _gives_torchs_result(writer.instructions[first:], call)
    if not _verdicts[signature]:
        raise Unavailable


def _signature(call: Call) -> str:
    """Describes all that a call's translation depends on, which excludes values and addresses."""
    storages: dict[int, int] = {}

    def layout(x: Tensor) -> object:
        number = storages.setdefault(storage_id(x), len(storages))
        return number, x.dtype, *x.shape, *x.stride()

    return repr((call[0], map_tensors(layout, call[1:])))


def _gives_torchs_result(instructions: list[Instruction], call: Call) -> bool:
    """Whether the instructions and torch give the same result on the call's current values.

    The call's tensors are restored afterwards.
    """
    kernel, args, kwargs, results = call
    outs = [each for each in results if each is not None]
    kept = [out.clone() for out in outs]
    pairs = zip(results, _as_list(kernel(*args, **kwargs)), strict=True)
    expected = [value.clone() for result, value in pairs if result is not None]
    for out, old, theirs in zip(outs, kept, expected, strict=True):
        # Start from wrong values, so that instructions that write nothing cannot pass the check.
        out.copy_(old if _is_in_place(kernel) else theirs == 0)
    Program(instructions).run()
    found = [out.clone() for out in outs]
    for out, old in zip(outs, kept, strict=True):
        out.copy_(old)
    if all(map(torch.equal, found, expected)):
        return True
    *_, second, largest = sorted([0, 0, *map(_largest, tensors_in((args, kwargs)))])
    is_close = partial(are_close, least_scale=_CANCELLATION * largest * max(second, 1))
    return all(map(is_close, found, expected))


def _add(writer: Writer, call: Call, depth: int) -> None:
    kernel, args, kwargs, results = call
    name = kernel.overloadpacket.__name__.removesuffix("_")
    if kernel.namespace != "aten":
        if (rule := rule_for(f"{kernel.namespace}.{name}")) is None:
            raise Unavailable(str(kernel))
        return rule(writer, results[0], *args)
    inputs = tensors_in((args, kwargs))
    outs = [x for x in results if x is not None]
    if not all(x.is_cpu and x.layout == torch.strided for x in inputs + outs):
        raise Unavailable("outside the CPU's dense tensors")
    if any(written_arguments(kernel)[1:]):
        raise Unavailable("with out=")
    if not _is_in_place(kernel):
        reads = set(map(storage_id, inputs))
        if all(storage_id(x) in reads for x in outs):
            return None  # a view
        writer.scratch.update({storage_id(x): x for x in outs if depth < _DEPTH})
    else:  # the instructions may write a part of the result before they have read all arguments
        args = [args[0], *[_apart_from(outs[0], each, writer) for each in args[1:]]]
    if "empty" in name:
        return None
    if not inputs or name in FACTORIES:
        return writer.copy(outs[0], kernel(*args, **kwargs))
    out = results[0] if len(results) == 1 else results
    if (rule := rule_for(name)) and rule(writer, out, *args, **kwargs) is not NotImplemented:
        return None
    before = [x.clone() for x in outs] if _is_in_place(kernel) else []
    with _Calls() as parts:
        values = find_decomposition(kernel)(*args, **kwargs) if depth else NotImplemented
    for out, old in zip(outs, before, strict=False):
        out.copy_(old)
    if values is NotImplemented:
        raise Unavailable(str(kernel))
    for part in parts.calls:
        _add(writer, part, depth - 1)
    for result, value in zip(results, _as_list(values), strict=True):
        if result is not None and result is not value:
            with _Calls() as reshaping:
                value = value.reshape(result.shape)
            for part in reshaping.calls:
                _add(writer, part, depth - 1)
            writer.copy(result, value)


def _apart_from(out: Tensor, argument: Any, writer: Writer) -> Any:
    """`argument`, or a copy of it if it shares memory with `out`."""
    if not (isinstance(argument, Tensor) and storage_id(argument) == storage_id(out)):
        return argument
    copy = writer.new(argument.shape, argument.dtype).copy_(argument)
    writer.copy(copy, argument)
    return copy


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
def written_arguments(kernel: Any) -> list[bool]:
    """For each of the kernel's arguments, whether the kernel writes into it."""
    return [bool(x.alias_info and x.alias_info.is_write) for x in schema(kernel).arguments]


def _is_in_place(kernel: Any) -> bool:
    return any(written_arguments(kernel)[:1])


def _as_list(result: Any) -> list[Any]:
    return list(result) if isinstance(result, tuple | list) else [result]


def _largest(value: Any) -> float:
    if not (isinstance(value, Tensor) and value.is_floating_point() and value.numel()):
        return 0
    return value.nan_to_num(0, 0, 0).abs().max().item()


def are_close(
    ours: Tensor, theirs: Tensor, least_scale: float = 0, precision: torch.dtype | None = None
) -> bool:
    """Whether two results differ by rounding alone. Any value matches where `theirs` is not finite.

    Args:
        least_scale: the tolerance is relative to the largest of `theirs`, but at least to this.
        precision: the dtype in which the results were computed, if that is not their own.
    """
    if not ours.is_floating_point():
        return ours.equal(theirs)
    rounding = _ROUNDING.get(precision or ours.dtype, 0)
    tolerance = rounding * max(least_scale, _largest(theirs))
    return bool(((ours - theirs).abs().le(tolerance) | ~theirs.isfinite()).all())
