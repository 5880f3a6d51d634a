"""Runs the same code for each of a worker's blocks, as if each block were a worker of its own.

A computation that is cut into a fixed number of blocks makes the same kernel calls whoever owns
them. `Blocks.map` is a loop over them. Each call runs in a greenlet, which is a call stack that can
be put aside: a block that needs all blocks' values waits in `together`, and the loop goes on to the
next. No other file knows of that waiting. A recording of the loop has only the kernels, in the
order in which they ran.
"""

import operator
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any, NamedTuple, TypeVar, cast

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor, nn

from alf_ddp.common.nests import map_tensors
from alf_ddp.distributed.collectives import rank, share, world_size
from alf_ddp.distributed.decorator import bypassing_ddp, no_sync
from alf_ddp.distributed.exchange import exchange, subtree_sums
from alf_ddp.errors import InputError
from alf_ddp.recording.tape import current_tape, step_with

T = TypeVar("T")
R = TypeVar("R")
Context = Callable[[], AbstractContextManager[object]]

_current: ContextVar["_Call | None"] = ContextVar("block", default=None)
_is_alone = ContextVar("is_alone", default=False)
_local = threading.local()  # a greenlet belongs to one thread


class NeedsAllBlocks(BaseException):
    """Raised when code inside `alone` makes a call that needs the other blocks or workers."""


class _Stop(NamedTuple):
    """Where a block's call has come to. Without an `action` it has ended, and returned `value`."""

    what: str
    action: Callable[[list[Any]], Sequence[Any]] | None = None
    value: Any = None


def owned(total: int, worker: int, workers: int, blocks: int) -> range:
    """A worker's part of `range(total)`: whole blocks, or without any, an even share."""
    if not blocks:
        return share(total, worker, workers)
    mine = share(blocks, worker, workers)
    return range(share(total, mine[0], blocks).start, share(total, mine[-1], blocks).stop)


def slots_of_blocks(total: int, blocks: int) -> list[range]:
    """For each of this worker's blocks, its part of `range(total)`."""
    parts = blocks or world_size()
    return [share(total, number, parts) for number in share(parts, rank(), world_size())]


class Blocks:
    """This worker's share of the blocks into which `total_slots` are cut.

    Attributes:
        count: the blocks of all workers; 0 for one for each worker, added in no fixed order.
        first_count: `count` as it was before any `merge`. The slots were dealt out by it.
        numbers: those of this worker's blocks.
        sizes: how many rows each of those has. A slot has `rows_per_slot`, one for each agent.
        watch: surrounds the blocks' own code, and not what they do `together`.
    """

    def __init__(self, count: int, total_slots: int, rows_per_slot: int = 1) -> None:
        self.count = self.first_count = count
        self.numbers = share(count or world_size(), rank(), world_size())
        self.sizes = tuple(len(x) * rows_per_slot for x in slots_of_blocks(total_slots, count))
        self.watch: Context = nullcontext
        self.open_sums: list[list[tuple[Tensor, Tensor]]] = [[] for _ in self.numbers]

    def merge(self) -> None:
        """From now on, each worker's slots are one block. Every worker calls this."""
        self.count, self.numbers, self.sizes = 0, range(rank(), rank() + 1), (sum(self.sizes),)

    def map(self, function: Callable[..., R], *columns: Iterable[Any]) -> list[R]:
        """Python's `map`, where each column has an entry for each of this worker's blocks."""
        if not self.count:
            return list(map(function, *columns))
        rows = zip(*columns, strict=True)
        calls = [_Call(self, index, partial(function, *row)) for index, row in enumerate(rows)]
        watch = nullcontext if current_tape() else self.watch  # a stage looks for changes itself
        try:
            with watch():
                stops = [call.start() for call in calls]
            while True:
                what, action, _ = stops[0]
                if other := next((stop for stop in stops if stop.what != what), None):
                    raise InputError(
                        f"One block came to {what} while another came to {other.what}. All blocks "
                        "must compute the same global statistics in the same order. Make such "
                        "calls for every batch, whatever it holds."
                    )
                values = [stop.value for stop in stops]
                if action is None:
                    return values
                replies = zip(calls, action(values), strict=True)
                with watch():
                    stops = [call.resume(reply) for call, reply in replies]
        except BaseException:
            for call in calls:
                call.cancel()
            raise

    def own(self, nest: T, rows: slice, dim: int = 0) -> T:
        """Copies a block's `rows` of a nest, since a kernel's bits can depend on alignment."""
        if not self.count:
            return nest
        index = (slice(None),) * dim + (rows,)
        return cast(
            T, map_tensors(lambda x: x[index].clone(memory_format=torch.contiguous_format), nest)
        )

    def local_gradients(self, module: nn.Module) -> AbstractContextManager[None]:
        """Returns a context in which gradients stay on this worker, to be exchanged later."""
        # DDP's proxy adds nodes to the graph, which can change the order of autograd's sums.
        return bypassing_ddp(module) if self.count else no_sync(module)

    def sum(self, parts: Sequence[Tensor], what: str) -> Tensor:
        """The sum of all workers' `parts`, one from each block. Do not change it in place."""
        if self.count:
            parts = subtree_sums(parts, self.count, torch.add)
        return exchange(list(parts), self.count, what) if world_size() > 1 else parts[0]


def row_slices(sizes: Sequence[int]) -> list[slice]:
    """Where consecutive parts of these `sizes` lie."""
    slices, start = [], 0
    for size in sizes:
        slices.append(slice(start, start := start + size))
    return slices


class _Call:
    """One block's call of a function, which begins in the caller's context and gradient mode."""

    def __init__(self, blocks: Blocks, index: int, function: Callable[[], Any]) -> None:
        self.blocks, self.index = blocks, index
        self.while_waiting: list[Context] = []
        self._function, self._context = function, copy_context()
        self._grad_is_enabled = torch.is_grad_enabled()
        self._stack: greenlet | None = None

    def start(self) -> _Stop:
        if idle := vars(_local).setdefault("idle", []):
            self._stack = idle.pop()
            self._stack.parent = getcurrent()
        else:
            self._stack = greenlet(_serve)
            self._stack.switch()
        self._stack.gr_context = self._context
        return self.resume(self._run)

    def resume(self, reply: Any) -> _Stop:
        assert self._stack is not None
        if stop := self._stack.switch(reply):
            return cast(_Stop, stop)
        self._stack.gr_context = None
        _local.idle.append(self._stack)
        self._stack = None
        return _Stop("the end", value=self._result)

    def cancel(self) -> None:
        if self._stack:  # it has started, and not ended
            self._stack.throw()

    def wait(self, stop: _Stop) -> Any:
        assert self._stack is not None
        assert self._stack.parent is not None
        # torch keeps its modes for each thread, and the next block must not find this one's.
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(self._grad_is_enabled))
            for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
                stack.enter_context(torch.autocast(device, enabled=False))
            for context in self.while_waiting:
                stack.enter_context(context())
            return self._stack.parent.switch(stop)

    def _run(self) -> None:
        _current.set(self)
        try:
            lane = step_with(lane=self.index) if current_tape() else nullcontext()
            with torch.set_grad_enabled(self._grad_is_enabled), lane:
                self._result = self._function()
        finally:
            _current.set(None)  # or this cycle would keep the call's tensors


def _serve(padding: int = 64) -> None:
    """Makes one call after another: a new greenlet would cost more than a small network's step.

    Each error of torch's, even one that is caught, walks 64 frames up the C stack. Above a
    greenlet's own frames lie stale ones, on which that walk can crash, so it gets that many.
    """
    if padding:
        operator.call(_serve, padding - 1)  # a plain call would add no C frame
    while True:
        cast(greenlet, getcurrent().parent).switch()()


def block_index() -> int | None:
    """Which of this worker's blocks the caller is in, counting from 0; None outside any."""
    return call.index if (call := _current.get()) else None


def participants() -> int:
    """How many run the caller's code: all workers, or inside a block, all blocks."""
    return call.blocks.count if (call := _current.get()) else world_size()


def participant() -> int:
    """The caller's number among the `participants`."""
    return call.blocks.numbers[call.index] if (call := _current.get()) else rank()


def open_sums() -> list[tuple[Tensor, Tensor]] | None:
    """The caller's block's list of the sums whose gradients are still to be added up."""
    return call.blocks.open_sums[call.index] if (call := _current.get()) else None


def together(what: str, action: Callable[[list[T]], Sequence[R]], value: T) -> R:
    """Calls `action` once for this worker. It maps the blocks' `value`s to their results."""
    if _is_alone.get():
        raise NeedsAllBlocks
    if (call := _current.get()) is None:
        return action([value])[0]
    in_this_mode = torch.enable_grad() if torch.is_grad_enabled() else torch.no_grad()
    return cast(R, call.wait(_Stop(what, in_this_mode(action), value)))


def add_up(tensor: Tensor, what: str) -> Tensor:
    """The sum over all blocks of all workers. It may be `tensor` itself; do not change it."""
    blocks = call.blocks if (call := _current.get()) else Blocks(count=0, total_slots=0)
    return together(what, lambda parts: [blocks.sum(parts, what)] * len(parts), tensor)


@contextmanager
def alone() -> Iterator[None]:
    """In this block, a call that would wait for the other blocks raises `NeedsAllBlocks`."""
    token = _is_alone.set(True)
    try:
        yield
    finally:
        _is_alone.reset(token)


@contextmanager
def undone_while_waiting(undo: Context) -> Iterator[None]:
    """Enters the context `undo` whenever this block waits, and the other blocks run.

    Use it around a temporary change to something that the blocks share, so that the others do not
    see the change.
    """
    contexts = call.while_waiting if (call := _current.get()) else []
    contexts.append(undo)
    try:
        yield
    finally:
        contexts.pop()
