"""Notes each operation of one call, with the very tensors that it read and wrote."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache, partial, wraps
from itertools import compress
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import torch
from torch import Tag, Tensor
from torch.distributions import Distribution
from torch.overrides import TorchFunctionMode

from alf_ddp.common.device_copies import send
from alf_ddp.common.nests import tensors_in
from alf_ddp.common.torch_internals import (
    TorchDispatchMode,
    one_by_one,
    schema,
    storage_id,
    validates_distributions,
    without_dispatch_modes,
)
from alf_ddp.recording.backends.native.instructions import add_rule
from alf_ddp.recording.backends.native.translation import FACTORIES, written_arguments

T = TypeVar("T")
Function = TypeVar("Function", bound=Callable[..., Any])

# Kernels with these tags cannot be replayed. Their effect depends on more than the shapes of their
# arguments, or their result steers the Python code around them.
_UNREPEATABLE = {
    Tag.data_dependent_output: "reads a tensor's value in Python",
    Tag.dynamic_output_shape: "makes a tensor whose shape depends on values",
    Tag.nondeterministic_seeded: "draws from torch's generator",
}
TOO_LARGE = "has tensors so large that a recording would cost memory and save no time"

_NAMESPACE = "alf_ddp"
_KERNELS: Any = torch.library.Library(_NAMESPACE, "FRAGMENT")
_needing_host: set[Any] = set()


class _Step(NamedTuple):
    like: Tensor | None = None  # has the device and the dtype for the results of `varying`
    tape: "Tape | None" = None
    writes_state: bool = False
    lane: int | None = None  # which of a worker's blocks is running


_NO_STEP = _Step()
_step = ContextVar("step", default=_NO_STEP)
# The tapes for which sums over workers are being skipped. This list is not part of `_step`, because
# a GPU's backward pass runs in another thread, which would not see it there.
_rehearsals: list["Tape"] = []


class Operation(NamedTuple):
    """One call of a kernel. `reads`, `writes` and `creates` are ids of storages."""

    kernel: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: list[Tensor | None]
    reads: set[int]
    writes: set[int]
    creates: set[int]
    lane: int | None

    @property
    def needs_host(self) -> bool:
        """Whether it reads or writes the CPU's memory, or talks to other workers."""
        tensors = tensors_in((self.args, self.kwargs, self.results))
        return self.kernel in _needing_host or any(tensor.is_cpu for tensor in tensors)


class Tape(TorchDispatchMode):
    """A dispatch mode that notes each kernel of one call.

    The tape keeps every tensor alive, so that a storage id is never reused while it runs.

    Attributes:
        is_native: whether the recording will run as native code.
        shared: a cache of tensors from the host that the call uses in several places.
        host_functions: for each tensor that came from the host, the function that gives its next
            value.
        branches: the functions that were passed to `branch`, each with its result.
        attributes: the attributes that the call read from the objects passed to `running`. It maps
            `(id(object), attribute name)` to the object.
        state: the existing tensors that the call has written, each with a copy of its old values.
        has_users_functions: whether a user's function was passed to `varying` or `branch`. Such a
            function may read any tensor.
        has_declared_state: whether the call has used `writing_state`.
        has_skipped_exchange: whether a sum over workers was skipped, which makes the result wrong.
        refusal: why the call cannot be recorded, or None if it can.
    """

    def __init__(self, most_bytes: float, is_native: bool = False) -> None:
        super().__init__()
        self.is_native = is_native
        self.shared: dict[object, Tensor] = {}
        self.nbytes, self._most_bytes = 0, most_bytes
        self.operations: list[Operation] = []
        self.host_functions: dict[Tensor, Callable[[], Any]] = {}
        self.branches: dict[Callable[[], Any], Any] = {}
        self.attributes: dict[tuple[int, str], object] = {}
        self.state: dict[Tensor, Tensor] = {}
        self.has_users_functions = self.has_declared_state = self.has_skipped_exchange = False
        self.refusal: str | None = None
        self.created: set[int] = set()

    @contextmanager
    def running(self, holders: Iterable[object]) -> Iterator[None]:
        by_id = {id(holder): holder for holder in holders}

        def noted(holder: object, name: str) -> Any:
            if _step.get().tape is self and id(holder) in by_id:
                self.attributes[id(holder), name] = holder
            return object.__getattribute__(holder, name)

        # Patching `__getattribute__` is the only way to see attribute reads, and it is too slow to
        # leave in place.
        kinds: set[Any] = {type(holder) for holder in by_id.values()}
        kinds = {kind for kind in kinds if kind.__getattribute__ is object.__getattribute__}
        for kind in kinds:
            kind.__getattribute__ = noted
        try:
            with (
                without_validation(),
                self.rehearsing(),
                step_with(tape=self),
                _PythonCalls(),
                self,
            ):
                yield
        finally:
            for kind in kinds:
                del kind.__getattribute__

    @contextmanager
    def rehearsing(self) -> Iterator[None]:
        """Skips sums over workers inside a `with` block, so that one worker can run it alone."""
        _rehearsals.append(self)
        try:
            yield
        finally:
            _rehearsals.pop()

    def undo(self) -> None:
        """Restores the tensors in `state` to their values from before the call."""
        for tensor, old in reversed(self.state.items()):
            tensor.detach().copy_(old)

    def refuse(self, reason: str | None) -> None:
        if reason and not self.refusal:
            self.refusal = reason
            self.operations.clear()

    def needed_for(self, outputs: list[Tensor]) -> list[Operation]:
        """The operations that `outputs`, the state or other workers depend on."""
        needed, kept = set(map(storage_id, [*outputs, *self.state])), []
        for operation in reversed(self.operations):
            if is_own_kernel(operation.kernel) or not needed.isdisjoint(operation.writes):
                kept.append(operation)
                needed |= operation.reads
        return kept[::-1]

    def __torch_dispatch__(
        self, kernel: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        is_over = self.refusal and not self.has_skipped_exchange
        if is_over or kernel.namespace == "profiler":  # DDP labels its calls for the profiler
            return kernel(*args, **kwargs)
        names, written_names, tags = _facts_of(kernel)
        given = dict(zip(names, args, strict=False)) | kwargs
        written = tensors_in([given.get(name) for name in written_names])
        for tensor in written:
            if tensor.layout == torch.strided and storage_id(tensor) not in self.created:
                if tensor not in self.state:
                    self.state[tensor] = tensor.detach().clone()
                if not _step.get().writes_state:
                    self.refuse(f"changes a tensor that it did not make ({kernel})")
        result = kernel(*args, **kwargs)
        results = list(result) if isinstance(result, tuple | list) else [result]
        inputs = tensors_in(given)
        if any(tensor.layout != torch.strided for tensor in inputs + tensors_in(results)):
            self.refuse(f"has a sparse tensor ({kernel})")
        if tags or "running_mean" in given or kernel.namespace != "aten":
            self.refuse(_find_unrepeatable(kernel, given))
        if not self.refusal:
            reads, writes = set(map(storage_id, inputs)), set(map(storage_id, written))
            self._note(
                Operation(kernel, args, kwargs, results, reads, writes, set(), _step.get().lane)
            )
        return result

    def _note(self, operation: Operation) -> None:
        results = {storage_id(tensor): tensor for tensor in tensors_in(operation.results)}
        for key in results.keys() - operation.reads:
            operation.creates.add(key)
            self.nbytes += results[key].untyped_storage().nbytes()
        operation.writes.update(operation.creates)
        self.created |= operation.creates
        if operation.kernel.overloadpacket.__name__ in FACTORIES:
            operation.reads.clear()
        self.operations.append(operation)
        if self.nbytes > self._most_bytes:
            self.refuse(TOO_LARGE)


_VALUE_READS = {
    *(Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.item),
    *(Tensor.__bool__, Tensor.__float__, Tensor.__int__, Tensor.__index__),
}
_CONSTRUCTORS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}


class _PythonCalls(TorchFunctionMode):
    """Handles the torch functions whose work the tape would not see as separate kernels."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if tape := _step.get().tape:
            lists = [each for each in (*args, *kwargs.values()) if isinstance(each, list | tuple)]
            if function in _VALUE_READS or (function in _CONSTRUCTORS and tensors_in(lists)):
                tape.refuse(f"reads a tensor's value in Python ({function.__name__})")
            function = one_by_one(function) or function
        return function(*args, **kwargs)


@contextmanager
def without_validation() -> Iterator[None]:
    """Turns off argument validation in torch's distributions.

    Validation reads tensor values in Python, which would prevent recording, and it changes no
    result.
    """
    validates = validates_distributions()
    Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        Distribution.set_default_validate_args(validates)


@contextmanager
def step_with(**changes: Any) -> Iterator[None]:
    """Sets fields of `_Step` for this block."""
    token = _step.set(_step.get()._replace(**changes))
    try:
        yield
    finally:
        _step.reset(token)


def current_tape() -> Tape | None:
    return _step.get().tape


def native_tape() -> Tape | None:
    """Returns the current tape if it records for native code, and otherwise None."""
    tape = _step.get().tape
    return tape if tape and tape.is_native and not tape.refusal else None


def writing_state() -> AbstractContextManager[None]:
    """Declares the tensors that a `with` block changes in place as state of the stage.

    A recording may write only such state, and the tensors that it creates itself.
    """
    if (tape := _step.get().tape) is None:
        return nullcontext()
    tape.has_declared_state = True
    return step_with(writes_state=True)


@contextmanager
def off_the_tape() -> Iterator[None]:
    """Hides the work inside a `with` block from the current tape."""
    unseen = without_dispatch_modes() if _step.get().tape else nullcontext()
    with step_with(like=None, tape=None), unseen:
        yield


def own_kernel(
    signature: str, rule: Callable[..., None] | None = None, needs_host: bool = False
) -> Callable[[Function], Function]:
    """Returns a decorator that makes a tape note a function as one kernel, without looking inside.

    The function must be called with positional arguments only.

    Args:
        signature: the kernel's name and types, in the schema syntax of `torch.library`.
        rule: the function that writes the kernel's native instructions, like the rules in
            `instructions.py`. None if the kernel has no native form.
        needs_host: whether the function does more than launch kernels on its tensors' device. A
            CUDA graph cannot include such a function.
    """

    def register(function: Function) -> Function:
        name = _KERNELS.define(signature)
        if rule:
            add_rule(f"{_NAMESPACE}.{name}", rule)
        _KERNELS.impl(name, function, "CompositeExplicitAutograd")
        kernel = getattr(getattr(torch.ops, _NAMESPACE), name).default
        if needs_host:
            _needing_host.add(kernel)

        @wraps(function)
        def call(*args: Any) -> Any:
            return kernel(*args) if _rehearsals else function(*args)

        return cast(Function, call)

    return register


def is_own_kernel(kernel: Any) -> bool:
    return bool(kernel.namespace == _NAMESPACE)


def skips_exchange() -> bool:
    """Whether a sum over workers must be left out, because this worker is rehearsing alone."""
    if not _rehearsals:
        return False
    tape = _rehearsals[-1]
    # If the tape gave up before any sum was skipped, this call will not be repeated, and so needs
    # its real sums.
    tape.has_skipped_exchange |= not tape.refusal
    return tape.has_skipped_exchange


def from_host(compute: Callable[[], Any], device: torch.device, dtype: torch.dtype) -> Tensor:
    """Returns the number or array from `compute()` as a tensor. Each play calls `compute` again."""
    if (step := _step.get()) is _NO_STEP:
        return send(np.asarray(compute()), device, dtype)
    with off_the_tape():
        tensor = send(np.array(compute()), device, dtype)
    if step.tape:
        step.tape.host_functions[tensor] = compute
    return tensor


def varying(compute: Callable[..., float], *numbers: Any) -> Any:
    """Reads a number that changes between steps, so that a recording does not freeze its value.

    For example, write `varying(lambda: self.beta)` in place of `self.beta`. Each play of the
    recording calls `compute` again.

    Args:
        compute: a function that returns the number.
        numbers: the arguments for `compute`. They may be earlier results of `varying`.

    Returns:
        `compute(*numbers)`. Inside a step that can be recorded, this is a scalar tensor, even if
            the step currently runs as Python.
    """
    if (like := _step.get().like) is None:
        return compute(*numbers)
    _note_author(compute)
    sources = [getattr(each, "compute", None) or partial(float, float(each)) for each in numbers]

    def number() -> float:
        return compute(*[source() for source in sources])

    tensor: Any = from_host(number, like.device, like.dtype)
    tensor.compute = number
    return tensor


def branch(compute: Callable[[], T]) -> T:
    """Returns `compute()`, for a condition that chooses between a few paths in a recorded step.

    For example, write `if branch(lambda: self.is_warm):` in place of `if self.is_warm:`. Each
    result gets a recording of its own. Before each step, `compute` is called again to choose which
    recording to play.
    """
    with off_the_tape():
        result = compute()
    if tape := _step.get().tape:
        tape.branches[compute] = result
    _note_author(compute)
    return result


def _note_author(compute: Callable[..., Any]) -> None:
    if tape := _step.get().tape:
        module = getattr(getattr(compute, "func", compute), "__module__", None) or ""
        tape.has_users_functions |= not module.startswith("alf_ddp.")


@cache
def _facts_of(kernel: Any) -> tuple[list[str], list[str], set[Tag]]:
    """Returns the names of a kernel's arguments, the names of those it writes, and its key tags."""
    names = [argument.name for argument in schema(kernel).arguments]
    tags = {Tag.inplace_view, *_UNREPEATABLE}.intersection(kernel.tags)
    return names, list(compress(names, written_arguments(kernel))), tags


def _find_unrepeatable(kernel: Any, given: dict[str, Any]) -> str | None:
    """Why calling the kernel again would not do what Python does; None if it would."""
    if kernel.namespace != "aten":
        return None if is_own_kernel(kernel) else f"calls {kernel}"
    if Tag.inplace_view in kernel.tags:
        return f"changes a tensor's shape in place ({kernel})"
    # Batch normalization writes its running statistics, although its schema does not say so.
    if given.get("running_mean") is not None and given.get("training"):
        return f"changes a tensor that it did not make ({kernel})"
    # Indexing has its tag because of boolean masks, and attention because of dropout. Without
    # those, both can be replayed.
    if kernel is torch.ops.aten.index.Tensor:
        if all(x is None or x.dtype in (torch.int32, torch.int64) for x in given["indices"]):
            return None
    elif "attention" in kernel.name() and not given.get("dropout_p"):
        return None
    tags = _UNREPEATABLE.keys() & kernel.tags
    return f"{_UNREPEATABLE[tags.pop()]} ({kernel})" if tags else None
