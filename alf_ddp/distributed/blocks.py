"""Runs the same code for each of a worker's blocks, as if each block were a worker of its own.

A computation that is cut into a fixed number of blocks makes the same kernel calls whoever owns
them. Each block has a thread, so that it can wait for the others in the middle of any function, and
so that autograd orders its graph as if it were alone. Outside a block, the functions here treat the
whole worker as one.
"""

import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from alf_ddp.distributed.collectives import all_sum, rank, share, world_size
from alf_ddp.distributed.ordered_sum import ordered_sum
from alf_ddp.errors import InputError

T = TypeVar("T")
R = TypeVar("R")

_JOIN_SECONDS = 2


class _Here(threading.local):
    blocks: "Blocks | None" = None  # also in the worker's own thread, while it serves them
    index: int | None = None


_here = _Here()


class _Meeting(NamedTuple):
    what: str
    action: Callable[[list[Any]], Any] | None = None
    value: Any = None
    grad_is_enabled: bool = True


_END = _Meeting("the end")


class _Cancelled(BaseException):
    """Unwinds a block after another has failed."""


def owned(total: int, worker: int, workers: int, blocks: int) -> range:
    """A worker's part of `range(total)`: whole blocks, or without any, an even share."""
    if not blocks:
        return share(total, worker, workers)
    mine = share(blocks, worker, workers)
    return range(share(total, mine[0], blocks).start, share(total, mine[-1], blocks).stop)


class Blocks:
    """This worker's share of `total` blocks, of which up to `at_once` run at the same time."""

    def __init__(self, total: int, device: torch.device, at_once: int = 1) -> None:
        self.total, self.mine = total, share(total, rank(), world_size())
        self._at_once = at_once
        self._is_closed = False
        self._inboxes: list[SimpleQueue[Any]] = [SimpleQueue() for _ in self.mine]
        self._outbox: SimpleQueue[tuple[int, _Meeting | BaseException]] = SimpleQueue()
        self._threads = [
            threading.Thread(target=self._work, args=(i, device), name=f"block-{b}", daemon=True)
            for i, b in enumerate(self.mine)
        ]
        for thread in self._threads:
            thread.start()

    def run(
        self,
        function: Callable[[], object],
        watch: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        """Calls `function` in each block. `watch` surrounds each stretch between two meetings."""
        _here.blocks, reply = self, cast(Any, function)
        try:
            while True:
                with watch():
                    meetings = self._resume(reply)
                what, action, _, grad_is_enabled = meetings[0]
                if other := next((each for each in meetings if each.what != what), None):
                    raise InputError(
                        f"One block came to {what} while another came to {other.what}. Make such "
                        "calls for every batch, whatever it holds."
                    )
                if action is None:
                    return
                with torch.set_grad_enabled(grad_is_enabled):
                    reply = action([each.value for each in meetings])
        except BaseException:
            self.close()
            raise
        finally:
            _here.blocks = None

    def close(self) -> None:
        self._is_closed = True
        for inbox in self._inboxes:
            inbox.put(None)
        for thread in self._threads:
            thread.join(_JOIN_SECONDS)

    def _resume(self, reply: Any) -> list[_Meeting]:
        """Lets every block run on to its next meeting."""
        waiting, meetings = list(reversed(self._inboxes)), [_END] * len(self._inboxes)
        for _ in range(min(self._at_once, len(waiting))):
            waiting.pop().put(reply)
        for _ in meetings:
            index, message = self._outbox.get()
            if isinstance(message, BaseException):
                raise message
            meetings[index] = message
            if waiting:
                waiting.pop().put(reply)
        return meetings

    def _work(self, index: int, device: torch.device) -> None:
        _here.blocks, _here.index = self, index
        try:
            torch.set_num_threads(1)  # OpenMP keeps this for each thread
            if device.type == "cuda":
                torch.cuda.set_device(device)
            function = self._inboxes[index].get()
            while not self._is_closed:
                function()
                function = self._meet(index, _END)
        except BaseException as error:
            self._outbox.put((index, error))

    def _meet(self, index: int, meeting: _Meeting) -> Any:
        if not self._is_closed:
            self._outbox.put((index, meeting))
            reply = self._inboxes[index].get()
        if self._is_closed:
            raise _Cancelled
        return reply


def block_index() -> int | None:
    """Which of this worker's blocks the caller is in, counting from 0; None outside any."""
    return _here.index


def participants() -> int:
    """How many run the caller's code: all workers, or inside a block, all blocks."""
    return world_size() if _here.blocks is None or _here.index is None else _here.blocks.total


def together(what: str, action: Callable[[list[T]], R], value: T) -> R:
    """Calls `action` once for this worker, in its own thread, with each of its blocks' `value`."""
    if _here.blocks is None or _here.index is None:
        return action([value])
    meeting = _Meeting(what, action, value, torch.is_grad_enabled())
    return cast(R, _here.blocks._meet(_here.index, meeting))


def once(what: str, action: Callable[[], R]) -> R:
    """Calls `action` once for this worker, when all of its blocks have come here."""
    return together(what, lambda _: action(), None)


def sum_parts(parts: Sequence[Tensor], what: str) -> Tensor:
    """For an action of `together`: the sum of all workers' `parts`, one from each block."""
    if _here.blocks is not None:
        return ordered_sum(parts, _here.blocks.total, what)
    (whole,) = parts
    return all_sum(whole, what)


def add_up(tensor: Tensor, what: str) -> Tensor:
    """The sum over all blocks of all workers. It may be `tensor` itself; do not change it."""
    if _here.index is None:
        return all_sum(tensor, what)
    return together(what, lambda parts: sum_parts(parts, what), tensor)
