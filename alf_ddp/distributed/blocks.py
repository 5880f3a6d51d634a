"""Runs the same code for each of a worker's blocks, as if each block were a worker of its own.

A computation that is cut into a fixed number of blocks makes the same kernel calls whoever owns
them. `Blocks.map` is a loop over them. Each call runs in a greenlet, which is a call stack that can
be put aside: a block that needs all blocks' values waits in `together`, and the loop goes on to the
next. No other file knows of that waiting.
"""

import operator
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any, NamedTuple, TypeVar, cast

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor

from alf_ddp.distributed.collectives import all_sum, rank, share, world_size
from alf_ddp.distributed.ordered_sum import ordered_sum
from alf_ddp.errors import InputError
from alf_ddp.recording.tape import off_the_tape

T = TypeVar("T")
R = TypeVar("R")
Context = Callable[[], AbstractContextManager[object]]

_current: ContextVar["_Call | None"] = ContextVar("block", default=None)
_local = threading.local()  # a greenlet belongs to one thread


class _Stop(NamedTuple):
    """Where a block's call has come to. Without an `action` it has ended, and returned `value`."""

    what: str
    action: Callable[[list[Any]], Sequence[Any]] | None = None
    value: Any = None


_TURN = _Stop("its turn")


def owned(total: int, worker: int, workers: int, blocks: int) -> range:
    """A worker's part of `range(total)`: whole blocks, or without any, an even share."""
    if not blocks:
        return share(total, worker, workers)
    mine = share(blocks, worker, workers)
    return range(share(total, mine[0], blocks).start, share(total, mine[-1], blocks).stop)


class Blocks:
    """This worker's share of `total` blocks. With a `total` of 0, the whole worker acts as one.

    Args:
        threads: how many blocks may run side by side. Each keeps to one thread, since autograd
            orders a graph by a count of the thread that made it.

    Attributes:
        watch: surrounds the blocks' own code, and not what they have done `together`.
    """

    def __init__(self, total: int = 0, threads: int = 1) -> None:
        self.total, self._mine = total, share(total, rank(), world_size())
        self.watch: Context = nullcontext
        count = min(threads, len(self._mine))
        self._threads = [
            ThreadPoolExecutor(1, f"block-{index}", torch.set_num_threads, (1,))
            for index in range(count if count > 1 else 0)
        ]

    @property
    def take_turns(self) -> bool:
        """Whether calls that never wait can do without `map`: no threads, and nothing to watch."""
        return self.total > 0 and not self._threads and self.watch is nullcontext

    def ranges(self, size: int) -> list[range]:
        """Each of this worker's blocks' part of `range(size)`."""
        return [share(size, block, self.total) for block in self._mine]

    def map(self, function: Callable[..., R], *columns: Iterable[Any]) -> list[R]:
        """Python's `map`, where each column has an entry for each of this worker's blocks."""
        if not self.total:
            return list(map(function, *columns))
        rows = zip(*columns, strict=True)
        calls = [_Call(self, index, partial(function, *row)) for index, row in enumerate(rows)]
        try:
            with self.watch():
                stops = self._start(calls)
            while True:
                what, action, _ = stops[0]
                if other := next((stop for stop in stops if stop.what != what), None):
                    raise InputError(
                        f"One block came to {what} while another came to {other.what}. Make such "
                        "calls for every batch, whatever it holds."
                    )
                values = [stop.value for stop in stops]
                if action is None:
                    return values
                replies = zip(calls, action(values), strict=True)
                with self.watch():
                    stops = [self._in_thread(call, call.resume, reply) for call, reply in replies]
        except BaseException:
            for call in calls:
                self._in_thread(call, call.cancel)
            raise

    def sum(self, parts: Sequence[Tensor], what: str) -> Tensor:
        """The sum of all workers' `parts`, one from each block."""
        return ordered_sum(parts, self.total, what) if self.total else all_sum(parts[0], what)

    def close(self) -> None:
        for thread in self._threads:
            thread.shutdown()

    def _start(self, calls: list["_Call"]) -> list[_Stop]:
        if not self._threads:
            return [call.start(is_alone=True) for call in calls]
        started = [self._thread(call).submit(call.start, is_alone=False) for call in calls]
        stops = zip(calls, [future.result() for future in started], strict=True)
        return [self._in_thread(c, c.resume, None) if stop is _TURN else stop for c, stop in stops]

    def _thread(self, call: "_Call") -> ThreadPoolExecutor:
        return self._threads[call.index % len(self._threads)]

    def _in_thread(self, call: "_Call", method: Callable[..., R], *args: Any) -> R:
        return self._thread(call).submit(method, *args).result() if self._threads else method(*args)


class _Call:
    """One block's call of a function, which begins in the caller's context and gradient mode."""

    def __init__(self, blocks: Blocks, index: int, function: Callable[[], Any]) -> None:
        self.blocks, self.index, self.is_alone = blocks, index, True
        self.while_waiting: list[Context] = []
        self._function, self._context = function, copy_context()
        self._grad_is_enabled = torch.is_grad_enabled()
        self._stack: greenlet | None = None

    def start(self, is_alone: bool) -> _Stop:
        if idle := vars(_local).setdefault("idle", []):
            self._stack = idle.pop()
            self._stack.parent = getcurrent()
        else:
            self._stack = greenlet(_serve)
            self._stack.switch()
        self.is_alone, self._stack.gr_context = is_alone, self._context
        return self._switch(self._run)

    def resume(self, reply: Any) -> _Stop:
        self.is_alone = True
        return self._switch(reply)

    def cancel(self) -> None:
        if self._stack:  # it has started, and not ended
            self._stack.throw()

    def wait(self, stop: _Stop) -> Any:
        assert self._stack is not None
        assert self._stack.parent is not None
        # torch keeps its modes for each thread, and the next block must not find this one's.
        with ExitStack() as stack:
            stack.enter_context(off_the_tape(f"waits for {stop.what}"))
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(self._grad_is_enabled))
            for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
                stack.enter_context(torch.autocast(device, enabled=False))
            for context in self.while_waiting:
                stack.enter_context(context())
            return self._stack.parent.switch(stop)

    def _switch(self, value: Any) -> _Stop:
        assert self._stack is not None
        if stop := self._stack.switch(value):
            return cast(_Stop, stop)
        self._stack.gr_context = None
        _local.idle.append(self._stack)
        self._stack = None
        return _Stop("the end", value=self._result)

    def _run(self) -> None:
        _current.set(self)
        try:
            with torch.set_grad_enabled(self._grad_is_enabled):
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
    return call.blocks.total if (call := _current.get()) else world_size()


def together(what: str, action: Callable[[list[T]], Sequence[R]], value: T) -> R:
    """Calls `action` once for this worker. It maps the blocks' `value`s to their results."""
    if (call := _current.get()) is None:
        return action([value])[0]
    in_this_mode = torch.enable_grad() if torch.is_grad_enabled() else torch.no_grad()
    return cast(R, call.wait(_Stop(what, in_this_mode(action), value)))


def add_up(tensor: Tensor, what: str) -> Tensor:
    """The sum over all blocks of all workers. It may be `tensor` itself; do not change it."""
    if (call := _current.get()) is None:
        with off_the_tape(f"waits for {what}") if world_size() > 1 else nullcontext():
            return all_sum(tensor, what)
    return together(what, lambda parts: [call.blocks.sum(parts, what)] * len(parts), tensor)


def run_alone() -> None:
    """No other block runs beside the rest of the caller's call."""
    if (call := _current.get()) and not call.is_alone:
        call.wait(_TURN)


@contextmanager
def undone_while_waiting(undo: Context) -> Iterator[None]:
    """For a change to what blocks share: `undo` surrounds the others' runs meanwhile."""
    contexts = call.while_waiting if (call := _current.get()) else []
    contexts.append(undo)
    try:
        yield
    finally:
        contexts.pop()
