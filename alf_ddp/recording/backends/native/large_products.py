"""Runs large matrix products and convolutions as native code, even in steps that run as Python."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from alf_ddp.common.torch_internals import TorchDispatchMode, storage_id
from alf_ddp.recording.backends.native.program import Program
from alf_ddp.recording.backends.native.translation import translate

_aten = torch.ops.aten
_TAKEN = {_aten.mm, _aten.addmm, _aten.convolution, _aten.convolution_backward}
# If the largest factor has fewer elements, the native call costs more than it saves.
_LEAST_ENTRIES = 2**14
_MOST_PROGRAMS = 256

_programs: dict[Hashable, Callable[..., Any] | None] = {}


class LargeProducts(TorchDispatchMode):
    """A dispatch mode that sends large products to native code. torch's own products reach only
    half of the peak speed on some CPUs, and their rounding depends on the number of threads.
    """

    def __torch_dispatch__(self, kernel: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if kernel.overloadpacket not in _TAKEN or kwargs.keys() - {"out"}:
            return kernel(*args, **kwargs)
        tensors = [each for each in args if isinstance(each, Tensor)]
        if (
            max(map(Tensor.numel, tensors)) < _LEAST_ENTRIES
            or any(each.layout != torch.strided for each in tensors)
            or len(set(map(storage_id, tensors))) < len(tensors)
        ):
            return kernel(*args, **kwargs)
        if (key := (kernel.overloadpacket, *map(_layout, args))) not in _programs:
            if len(_programs) == _MOST_PROGRAMS:
                _programs.clear()
            _programs[key] = _prepared(kernel.overloadpacket.default, args, tensors)
        if (program := _programs[key]) is None:
            return kernel(*args, **kwargs)
        result = program(*tensors)
        return kwargs["out"].resize_(result.shape).copy_(result) if kwargs else result


def _layout(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(value) if isinstance(value, list) else value


def _prepared(kernel: Any, args: Any, tensors: list[Tensor]) -> Callable[..., Any] | None:
    first = kernel(*args)
    results = list(first) if isinstance(first, tuple) else [first]
    outs = [each for each in results if each is not None]
    writer, left_to_torch = translate([(kernel, args, {}, results)])
    if left_to_torch:
        return None
    program = Program(writer.instructions, temporary=writer.scratch, arguments=[*tensors, *outs])
    makers = [
        x if x is None else partial(torch.empty_strided, x.shape, x.stride(), dtype=x.dtype)
        for x in results
    ]

    def compute(*tensors: Tensor) -> Any:
        results = [None if make is None else make() for make in makers]
        program.run(*tensors, *(each for each in results if each is not None))
        return results[0] if len(results) == 1 else tuple(results)

    return compute
