"""Plays a tape with torch. The same kernels run on the same memory, and so give the same bits.

A view need not be played again, because its memory stays in place. That halves the number of
operations.
"""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from alf_ddp.common.torch_internals import KERNEL_BINDINGS, storage_id, unwrapped
from alf_ddp.recording.backends.native.translation import by_torch
from alf_ddp.recording.tape import Operation, is_own_kernel

_WITH_NUMBERS = {"add", "sub", "rsub", "mul", "div", "ge", "gt", "le", "lt"}
# On small tensors, a call of NumPy takes a third of torch's time. IEEE 754 defines the results of
# these operations exactly, so both give the same bits.
_MOST_ELEMENTS = 1024
_IN_NUMPY = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "eq": np.equal,
    "ne": np.not_equal,
    "ge": np.greater_equal,
    "gt": np.greater,
    "le": np.less_equal,
    "lt": np.less,
}


class Call(NamedTuple):
    """One bound operation, which `run` launches again. For `needs_host`, see `Operation`."""

    run: Callable[[], object]
    needs_host: bool


def bind(operations: list[Operation], outputs: list[Tensor]) -> list[Call]:
    """Returns calls that run `operations` again, each into the tensors that it wrote before."""
    # The caller may change an output in place, so an output never counts as a constant.
    writers = Counter([*(x for each in operations for x in each.writes), *map(storage_id, outputs)])
    constants: set[int] = set()
    calls = []
    for operation in operations:
        if is_own_kernel(operation.kernel):
            calls.append(Call(by_torch(operation[:4]), operation.needs_host))
        elif operation.reads <= constants and all(writers[x] == 1 for x in operation.writes):
            constants |= operation.writes
        else:
            calls.append(Call(_quickest(operation), operation.needs_host))
    return calls


def one_after_another(functions: Sequence[Callable[[], object]]) -> Callable[[], None]:
    def play() -> None:
        with np.errstate(all="ignore"):  # as torch does
            for function in functions:
                function()

    return play


def _quickest(operation: Operation) -> Callable[[], object]:
    """Returns the quickest call that repeats `operation`.

    Where they work, torch's Python bindings are several times quicker to call than its dispatcher.
    """
    name = operation.kernel.overloadpacket.__name__
    args, results = _plain(operation.args), _plain(operation.results)
    kwargs = {key: _plain(value) for key, value in operation.kwargs.items()}
    for call in _candidates(name, args, kwargs, results, bool(operation.creates)):
        try:
            with warnings.catch_warnings(action="error"), np.errstate(all="ignore"):
                call()
        except (TypeError, RuntimeError, Warning):
            continue
        return call
    return by_torch(operation[:4])


def _candidates(
    name: str, args: list[Any], kwargs: dict[str, Any], results: list[Any], creates: bool
) -> Iterator[Callable[[], object]]:
    out = results[0]
    # Only on the CPU do these substitutes round as the originals. CUDA, for one, divides by a
    # number by multiplying with its reciprocal.
    is_on_cpu = isinstance(out, Tensor) and out.is_cpu
    takes_number = name.rstrip("_") in _WITH_NUMBERS and type(args[1]) in (int, float)
    if is_on_cpu and takes_number and _is_float(args[0]):
        # Otherwise each call makes a tensor of the number, and then converts it.
        args = [args[0], torch.tensor(args[1], dtype=args[0].dtype), *args[2:]]
    if name == "rsub":
        name, args = "sub", [args[1], args[0], *args[2:]]
    elif is_on_cpu and name == "mm" and args[0].shape[1] == 1:
        name = "mul"  # an outer product, as in a value head's gradient, has nothing to add up
    elif name == "sum" and len(args) == 1:
        args = [*args, None]  # with `out`, sum requires the argument `dim`
    if not kwargs and (call := _numpy_call(name, args, out)):
        yield call
    if not creates:
        if method := getattr(Tensor, name, None):
            yield partial(method, *args, **kwargs)
    elif name in ("_to_copy", "clone"):
        yield partial(out.copy_, args[0])
    elif name in ("zeros", "zeros_like", "new_zeros"):
        yield out.zero_
    elif name.endswith("_backward"):
        for kind in ("grad_input", "out"):
            if overload := getattr(getattr(torch.ops.aten, name), kind, None):
                yield partial(unwrapped(overload), *args, **kwargs, grad_input=out)
    else:
        for home in KERNEL_BINDINGS:
            if function := getattr(home, name, None):
                yield partial(function, *args, **kwargs, out=out if len(results) == 1 else results)


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in (torch.float32, torch.float64)


def _plain(value: Any) -> Any:
    """Detaches tensors, because autograd's graph would otherwise live as long as the recording."""
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    return value.detach() if isinstance(value, Tensor) else value


def _numpy_call(name: str, args: list[Any], out: Tensor) -> Callable[[], object] | None:
    """Returns a NumPy call for the kernel `name`, or None unless NumPy gives the same bits."""
    if name == "pow" and type(args[1]) is int and args[1] == 2:
        name, args = "mul", [args[0], args[0]]
    function = _IN_NUMPY.get(name)
    if function is None or len(args) != function.nin or out.numel() > _MOST_ELEMENTS:
        return None
    if not all(isinstance(each, Tensor) and each.is_cpu for each in [*args, out]):
        return None
    if {each.dtype for each in args} not in ({torch.float32}, {torch.float64}):
        return None
    return partial(function, *(each.numpy() for each in [*args, out]))
