"""Notes each operation of one call, with the very tensors that it read and wrote."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tag, Tensor
from torch.distributions import Distribution
from torch.overrides import TorchFunctionMode

from alf_ddp.native.translation import FACTORIES
from alf_ddp.torch_internals import (
    TorchDispatchMode,
    schema,
    storage_id,
    tree_leaves,
    validates_distributions,
    without_dispatch_modes,
)
from alf_ddp.transfers import send

T = TypeVar("T")

# What these do depends on more than their arguments' shapes, or steers the Python around them.
_UNREPEATABLE = {
    Tag.data_dependent_output: "reads a tensor's value in Python",
    Tag.dynamic_output_shape: "makes a tensor whose shape depends on values",
    Tag.nondeterministic_seeded: "draws from torch's generator",
}
TOO_LARGE = "has tensors so large that a recording would cost memory and save no time"


class _Step(NamedTuple):
    like: Tensor | None = None  # has the device and the dtype for `varying`
    listener: "Tape | list[Any] | None" = None  # a list takes the host's values, for a check


_NO_STEP = _Step()
_step = ContextVar("step", default=_NO_STEP)


class Operation(NamedTuple):
    """One call of a kernel. `reads`, `writes` and `creates` are ids of storages."""

    kernel: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: list[Tensor | None]
    reads: set[int]
    writes: set[int]
    creates: set[int]


class Tape(TorchDispatchMode):
    """Keeps every tensor alive, so an id stands for one storage.

    Attributes:
        refills: tensors that came from the host, each with the function that gives its next value.
        host_values: their first values.
        branches: the functions given to `branch`, each with its result.
        attributes: the names read of the objects that `running` was given, with those objects.
        refusal: what the call does that cannot be repeated; None if it can.
    """

    def __init__(self, most_bytes: float) -> None:
        super().__init__()
        self.nbytes, self._most_bytes = 0, most_bytes
        self.operations: list[Operation] = []
        self.refills: dict[Tensor, Callable[[], Any]] = {}
        self.host_values: list[Any] = []
        self.branches: dict[Callable[[], Any], Any] = {}
        self.attributes: dict[tuple[int, str], object] = {}
        self.refusal: str | None = None
        self._created: set[int] = set()

    @contextmanager
    def running(self, holders: Iterable[object]) -> Iterator[None]:
        by_id = {id(holder): holder for holder in holders}

        def noted(holder: object, name: str) -> Any:
            if _step.get().listener is self and id(holder) in by_id:
                self.attributes[id(holder), name] = holder
            return object.__getattribute__(holder, name)

        # Python has no other way to see reads, and this one is too slow to leave in place.
        kinds: set[Any] = {type(holder) for holder in by_id.values()}
        kinds = {kind for kind in kinds if kind.__getattribute__ is object.__getattribute__}
        for kind in kinds:
            kind.__getattribute__ = noted
        # A distribution would read its arguments' values, which changes no result.
        validates = validates_distributions()
        Distribution.set_default_validate_args(False)
        try:
            with step_with(listener=self), _ValueReads(), self:
                yield
        finally:
            if validates:
                Distribution.set_default_validate_args(True)
            for kind in kinds:
                del kind.__getattribute__

    def refuse(self, reason: str | None) -> None:
        if reason and not self.refusal:
            self.refusal = reason
            self.operations.clear()

    def needed_for(self, outputs: list[Tensor]) -> tuple[list[Operation], set[int]]:
        """The operations that write what `outputs` depend on, and all storages that these read."""
        needed, kept = set(map(storage_id, outputs)), []
        for operation in reversed(self.operations):
            if not needed.isdisjoint(operation.writes):
                kept.append(operation)
                needed |= operation.reads
        return kept[::-1], needed

    def __torch_dispatch__(
        self, kernel: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = kernel(*args, **(kwargs or {}))
        if self.refusal is None and kernel.namespace != "profiler":  # DDP labels its calls
            self.refuse(self._note(kernel, args, kwargs or {}, result))
        return result

    def _note(self, kernel: Any, args: Any, kwargs: dict[str, Any], result: Any) -> str | None:
        if kernel.namespace != "aten":
            return f"calls {kernel}"
        tensors = [x for x in tree_leaves((args, kwargs, result)) if isinstance(x, Tensor)]
        if any(tensor.layout != torch.strided for tensor in tensors):
            return f"has a sparse tensor ({kernel})"
        parameters = schema(kernel).arguments
        given = dict(zip((each.name for each in parameters), args, strict=False)) | kwargs
        if (tags := _UNREPEATABLE.keys() & kernel.tags) and not _repeats(kernel, given):
            return f"{_UNREPEATABLE[tags.pop()]} ({kernel})"
        changed = [given.get(p.name) for p in parameters if p.alias_info and p.alias_info.is_write]
        reads, writes = _storages(list(given.values())), _storages(changed)
        if Tag.inplace_view in kernel.tags or not writes <= self._created:
            return f"changes a tensor's shape, or one that it did not make ({kernel})"
        results = list(result) if isinstance(result, tuple | list) else [result]
        new = {storage_id(x): x for x in results if isinstance(x, Tensor)}
        new = {key: tensor for key, tensor in new.items() if key not in reads}
        self._created.update(new)
        self.nbytes += sum(tensor.untyped_storage().nbytes() for tensor in new.values())
        if self.nbytes > self._most_bytes:
            return TOO_LARGE
        if kernel.overloadpacket.__name__ in FACTORIES:
            reads = set()
        self.operations.append(
            Operation(kernel, args, kwargs, results, reads, writes | set(new), set(new))
        )
        return None


class _ValueReads(TorchFunctionMode):
    """These read values without a kernel, and so unseen by the tape."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        reads = Tensor.tolist, Tensor.numpy, Tensor.__array__
        if isinstance(tape := _step.get().listener, Tape) and function in reads:
            tape.refuse(f"reads a tensor's value in Python ({function.__name__})")
        return function(*args, **(kwargs or {}))


@contextmanager
def step_with(**changes: Any) -> Iterator[None]:
    """Sets fields of `_Step` for this block."""
    token = _step.set(_step.get()._replace(**changes))
    try:
        yield
    finally:
        _step.reset(token)


@contextmanager
def off_the_tape(refusal: str | None = None) -> Iterator[None]:
    """No recording notes this block. With a `refusal`, one that is being made is given up."""
    if is_taped := isinstance(tape := _step.get().listener, Tape):
        tape.refuse(refusal)
    with (
        step_with(like=None, listener=None),
        without_dispatch_modes() if is_taped else nullcontext(),
    ):
        yield


def from_host(compute: Callable[[], Any], device: torch.device, dtype: torch.dtype) -> Tensor:
    """`compute()`, a number or an array, as a tensor. A recording calls `compute` every time."""
    if (step := _step.get()) is _NO_STEP:
        return send(np.asarray(compute()), device, dtype)
    with off_the_tape():
        tensor = send(np.array(values := compute()), device, dtype)
    if isinstance(listener := step.listener, Tape):
        listener.refills[tensor], listener = compute, listener.host_values
    if listener is not None:
        listener.append(values)
    return tensor


def varying(compute: Callable[..., float], *numbers: Any) -> Any:
    """`compute(*numbers)`, for a number that changes between steps: `varying(lambda: self.beta)`.

    In a step that can be recorded it is a scalar tensor, whether the step is or not. `numbers` may
    be earlier results of `varying`.
    """
    if (like := _step.get().like) is None:
        return compute(*numbers)
    sources = [getattr(each, "compute", None) or partial(float, float(each)) for each in numbers]

    def number() -> float:
        return compute(*[source() for source in sources])

    tensor: Any = from_host(number, like.device, like.dtype)
    tensor.compute = number
    return tensor


def branch(compute: Callable[[], T]) -> T:
    """`compute()`, for a choice between a few courses: `if branch(lambda: self.is_warm):`.

    Each result gets a recording of its own, and `compute` picks the one to play.
    """
    with off_the_tape():
        result = compute()
    if isinstance(tape := _step.get().listener, Tape):
        tape.branches[compute] = result
    return result


def _repeats(kernel: Any, given: dict[str, Any]) -> bool:
    """Indexing is tagged for its masks, and attention for its dropout."""
    if kernel is torch.ops.aten.index.Tensor:
        return all(x is None or x.dtype in (torch.int32, torch.int64) for x in given["indices"])
    return "attention" in kernel.name() and not given.get("dropout_p")


def _storages(values: Any) -> set[int]:
    if isinstance(values, Tensor):
        return {storage_id(values)}
    if isinstance(values, list | tuple):
        return set().union(*map(_storages, values))
    return set()
