"""Notes each operation of one call, with the very tensors that it read and wrote."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tag, Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from alf_ddp.transfers import send

# What these do depends on more than their arguments' shapes, or steers the Python around them.
_UNREPEATABLE = {Tag.data_dependent_output, Tag.dynamic_output_shape, Tag.nondeterministic_seeded}
# These read no more than the shape of a tensor that they are given.
_FACTORIES = {"ones_like", "zeros_like", "full_like", "empty_like", "new_zeros", "new_empty"}

_current: ContextVar["Tape | None"] = ContextVar("tape", default=None)


class Operation(NamedTuple):
    """One call of a kernel. `reads`, `writes` and `creates` are addresses of storages."""

    kernel: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: list[Tensor | None]
    reads: set[int]
    writes: set[int]
    creates: set[int]


class Tape(TorchDispatchMode):
    """Keeps every tensor alive, so an address stands for one storage.

    Attributes:
        refills: tensors that `from_host` made, each with the function that gives its next value.
        refusal: why the call cannot be repeated; None if it can.
    """

    def __init__(self, most_bytes: float) -> None:
        super().__init__()
        self.operations: list[Operation] = []
        self.refills: list[tuple[Tensor, Callable[[], Any]]] = []
        self.refusal: str | None = None
        self.created: set[int] = set()
        self._room = most_bytes

    @contextmanager
    def running(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            with self:
                yield
        finally:
            _current.reset(token)

    def needed_for(self, outputs: list[Tensor]) -> tuple[list[Operation], set[int]]:
        """The operations that write what `outputs` depend on, and all storages that these read."""
        needed, kept = {address(tensor) for tensor in outputs}, []
        for operation in reversed(self.operations):
            if not needed.isdisjoint(operation.writes):
                kept.append(operation)
                needed |= operation.reads
        return kept[::-1], needed

    def __torch_dispatch__(
        self, kernel: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = kernel(*args, **(kwargs or {}))
        if self.refusal is None:
            self.refusal = self._note(kernel, args, kwargs or {}, result)
            if self.refusal:
                self.operations.clear()
        return result

    def _note(self, kernel: Any, args: Any, kwargs: dict[str, Any], result: Any) -> str | None:
        if kernel.namespace != "aten" or not _UNREPEATABLE.isdisjoint(kernel.tags):
            return f"it calls {kernel}"
        parameters = kernel._schema.arguments
        given = dict(zip((each.name for each in parameters), args, strict=False)) | kwargs
        changed = [given.get(p.name) for p in parameters if p.alias_info and p.alias_info.is_write]
        reads, writes = _addresses(list(given.values())), _addresses(changed)
        if Tag.inplace_view in kernel.tags or not writes <= self.created:
            return f"{kernel} changes a tensor's shape, or one that the call did not make"
        results = list(result) if isinstance(result, tuple | list) else [result]
        new = {address(x): x for x in results if isinstance(x, Tensor) and address(x) not in reads}
        self.created.update(new)
        self._room -= sum(tensor.untyped_storage().nbytes() for tensor in new.values())
        if self._room < 0:
            return "its tensors are so large that their arithmetic takes the time"
        if kernel.overloadpacket.__name__ in _FACTORIES:
            reads = set()
        self.operations.append(
            Operation(kernel, args, kwargs, results, reads, writes | set(new), set(new))
        )
        return None


def from_host(compute: Callable[[], Any], like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """`compute()`, a number or an array, as a tensor. A recording calls `compute` every time."""
    dtype = dtype or like.dtype
    if (tape := _current.get()) is None:
        return send(np.asarray(compute()), like.device, dtype)
    with _disable_current_modes():
        tensor = send(np.array(compute()), like.device, dtype)
    tape.refills.append((tensor, compute))
    return tensor


def address(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _addresses(values: Any) -> set[int]:
    if isinstance(values, Tensor):
        return {address(values)}
    if isinstance(values, list | tuple):
        return set().union(*map(_addresses, values))
    return set()
