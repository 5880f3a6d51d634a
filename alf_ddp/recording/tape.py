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

# What these do depends on more than their arguments' shapes, or steers the Python around them.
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
    like: Tensor | None = None  # has the device and the dtype for `varying`
    tape: "Tape | None" = None
    writes_state: bool = False
    lane: int | None = None  # which of a worker's blocks is running


_NO_STEP = _Step()
_step = ContextVar("step", default=_NO_STEP)
_rehearsals: list["Tape"] = []  # not in `_step`, since a GPU's backward pass has its own thread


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
    """Keeps every tensor alive, so an id stands for one storage.

    Attributes:
        is_native: the recording will run as native code.
        shared: tensors from the host that several places in the call use, each under its own key.
        host_functions: for each tensor that came from the host, what gives its next value.
        branches: the functions given to `branch`, each with its result.
        attributes: the names read of the objects that `running` was given, with those objects.
        state: the tensors from before the call that it has written, each with its old values.
        has_users_functions: a user has written one of those functions, so it may read any tensor.
        has_declared_state: the call has used `writing_state`.
        has_skipped_exchange: the call has gone without a sum over workers, so its result is wrong.
        refusal: what the call does that cannot be repeated; None if it can.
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

        # Python has no other way to see reads, and this one is too slow to leave in place.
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
        """Sums over workers are skipped in this block, so that one worker can repeat it alone."""
        _rehearsals.append(self)
        try:
            yield
        finally:
            _rehearsals.pop()

    def undo(self) -> None:
        """Gives the `state` its old values."""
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
        if is_over or kernel.namespace == "profiler":  # DDP labels its calls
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
    """Handles the calls of torch whose work the tape would not see kernel by kernel."""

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
    """torch's distributions would read their arguments' values, which changes no result."""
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
    """The current tape if it is for native code, which prefers the kernels of our own."""
    tape = _step.get().tape
    return tape if tape and tape.is_native and not tape.refusal else None


def writing_state() -> AbstractContextManager[None]:
    """Declares as state the tensors that this block changes in place. A recording may write it."""
    if (tape := _step.get().tape) is None:
        return nullcontext()
    tape.has_declared_state = True
    return step_with(writes_state=True)


@contextmanager
def off_the_tape() -> Iterator[None]:
    """No recording notes this block."""
    unseen = without_dispatch_modes() if _step.get().tape else nullcontext()
    with step_with(like=None, tape=None), unseen:
        yield


def own_kernel(
    signature: str, rule: Callable[..., None] | None = None, needs_host: bool = False
) -> Callable[[Function], Function]:
    """Has a tape note a function as one kernel, and not look inside. It takes no keywords.

    Args:
        signature: its name and types, as `torch.library` writes them.
        rule: writes its native instructions, as those of `instructions.py` do; None if it has none.
        needs_host: it does more than launch kernels on its tensors' device, so that no CUDA graph
            can hold it.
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
    tape.has_skipped_exchange |= not tape.refusal  # a call that is refused in time is the real one
    return tape.has_skipped_exchange


def from_host(compute: Callable[[], Any], device: torch.device, dtype: torch.dtype) -> Tensor:
    """`compute()`, a number or an array, as a tensor. A recording calls `compute` every time."""
    if (step := _step.get()) is _NO_STEP:
        return send(np.asarray(compute()), device, dtype)
    with off_the_tape():
        tensor = send(np.array(compute()), device, dtype)
    if step.tape:
        step.tape.host_functions[tensor] = compute
    return tensor


def varying(compute: Callable[..., float], *numbers: Any) -> Any:
    """`compute(*numbers)`, for a number that changes between steps: `varying(lambda: self.beta)`.

    In a step that can be recorded it is a scalar tensor, whether the step is or not. `numbers` may
    be earlier results of `varying`.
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
    """`compute()`, for a choice between a few courses: `if branch(lambda: self.is_warm):`.

    Each result gets a recording of its own, and `compute` picks the one to play.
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
    """The names of its arguments, those that it writes, and its tags that matter to a tape."""
    names = [argument.name for argument in schema(kernel).arguments]
    tags = {Tag.inplace_view, *_UNREPEATABLE}.intersection(kernel.tags)
    return names, list(compress(names, written_arguments(kernel))), tags


def _find_unrepeatable(kernel: Any, given: dict[str, Any]) -> str | None:
    """Why calling the kernel again would not do what Python does; None if it would."""
    if kernel.namespace != "aten":
        return None if is_own_kernel(kernel) else f"calls {kernel}"
    if Tag.inplace_view in kernel.tags:
        return f"changes a tensor's shape in place ({kernel})"
    if given.get("running_mean") is not None and given.get("training"):  # its schema hides that
        return f"changes a tensor that it did not make ({kernel})"
    # Indexing is tagged for its masks, and attention for its dropout.
    if kernel is torch.ops.aten.index.Tensor:
        if all(x is None or x.dtype in (torch.int32, torch.int64) for x in given["indices"]):
            return None
    elif "attention" in kernel.name() and not given.get("dropout_p"):
        return None
    tags = _UNREPEATABLE.keys() & kernel.tags
    return f"{_UNREPEATABLE[tags.pop()]} ({kernel})" if tags else None
