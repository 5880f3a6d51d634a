"""Sums over blocks and workers whose bits do not depend on which worker owns which block.

An all-reduce adds in an order of its own. Here blocks are added as a fixed binary tree: with five
blocks, `((0 + 1) + (2 + 3)) + 4`. A worker adds up the subtrees that it owns, and sends only their
sums. One addition of two numbers rounds alike in any kernel, and at any place in a tensor.
"""

import ctypes
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import compress
from typing import Any, Generic, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from alf_ddp.distributed.collectives import (
    all_sum,
    exchanging,
    group_for,
    rank,
    share,
    shared_memory_for,
    world_size,
)
from alf_ddp.recording.backends.native.library import Unavailable
from alf_ddp.recording.backends.native.queue import can_move, move_entry, run_queued, submit
from alf_ddp.recording.backends.native.writer import ExchangePlan, Writer
from alf_ddp.recording.tape import own_kernel, skips_exchange

T = TypeVar("T")

_SMALL_BYTES = 2**19  # of all subtrees; up to here, a second exchange costs more than the bytes do
_GRADIENTS = "the exchange of gradients"


class TreeSum(Generic[T]):
    """Takes consecutive parts of the tree over `count` blocks, and adds each pair of siblings.

    Attributes:
        blocks, sums: for each subtree that still lacks its sibling, its blocks and their sum.
    """

    def __init__(self, count: int, add: Callable[[T, T], T]) -> None:
        self._count, self._add = count, add
        self.blocks: list[range] = []
        self.sums: list[T] = []

    def push(self, blocks: range, value: T) -> None:
        while self.blocks and self._are_siblings(self.blocks[-1], blocks):
            blocks = range(self.blocks.pop().start, blocks.stop)
            value = self._add(self.sums.pop(), value)
        self.blocks.append(blocks)
        self.sums.append(value)

    def _are_siblings(self, left: range, right: range) -> bool:
        is_left_child = left.start % (2 * len(left)) == 0
        return is_left_child and right.stop == min(left.stop + len(left), self._count)


def subtree_sums(parts: Sequence[T], count: int, add: Callable[[T, T], T]) -> list[T]:
    """The sums of the subtrees that this worker owns, from a part for each of its blocks."""
    tree = TreeSum(count, add)
    for number, part in enumerate(parts, start=share(count, rank(), world_size()).start):
        tree.push(range(number, number + 1), part)
    return tree.sums


@cache
def _subtrees(count: int, workers: int) -> list[list[range]]:
    """The blocks of each subtree of each worker."""
    trees = [TreeSum[None](count, lambda *_: None) for _ in range(workers)]
    for worker, tree in enumerate(trees):
        for number in share(count, worker, workers):
            tree.push(range(number, number + 1), None)
    return [tree.blocks for tree in trees]


@cache
def _rows(count: int, workers: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """How many subtrees each worker has, and how many additions follow each subtree."""
    count = count or workers
    tree, merges = TreeSum[None](count, lambda *_: None), []
    for blocks in (blocks for own in _subtrees(count, workers) for blocks in own):
        before = len(tree.blocks)
        tree.push(blocks, None)
        merges.append(before + 1 - len(tree.blocks))
    return tuple(map(len, _subtrees(count, workers))), tuple(merges)


def shared_plan(like: Tensor, count: int) -> ExchangePlan | None:
    """How shared memory adds such subtrees of `count` blocks; None if gloo or NCCL must."""
    workers = world_size()
    # Without blocks gloo adds three or more in an order of its own, which must change no bit.
    if workers > 1 and (count or workers == 2) and (shared := shared_memory_for(like)):
        return shared.plan("add", *_rows(count, workers))
    return None


def _write_exchange(
    writer: Writer, out: Tensor, subtrees: Sequence[Tensor], count: int, what: str
) -> None:
    if (plan := shared_plan(out, count)) is None:
        raise Unavailable("without shared memory")
    writer.exchange(out, subtrees, plan, what)


@own_kernel(
    "exchange(Tensor[] subtrees, int count, str what) -> Tensor",
    rule=_write_exchange,
    needs_host=True,
)
def exchange(subtrees: Sequence[Tensor], count: int, what: str) -> Tensor:
    """The sum over all workers' `subtrees`. With a `count` of 0, the order is not fixed."""
    first = subtrees[0].clone(memory_format=torch.contiguous_format)
    return first if skips_exchange() else _exchange([first, *subtrees[1:]], count, what)


def _exchange(subtrees: Sequence[Tensor], count: int, what: str) -> Tensor:
    """It may overwrite the first of `subtrees`."""
    first, workers = subtrees[0], world_size()
    layout = _subtrees(count, workers)
    counts = [len(own) for own in layout]
    if sum(counts) <= 2:  # two numbers add alike in either order
        return all_sum(first, what)

    def added(rows: Iterable[Tensor]) -> Tensor:
        tree = TreeSum[Tensor](count, torch.add)
        for blocks, row in zip((x for own in layout for x in own), rows, strict=True):
            tree.push(blocks, row)
        return tree.sums[0]

    if plan := shared_plan(first, count):
        rows = first[None] if len(subtrees) == 1 else torch.stack(list(subtrees))
        plan.run(rows, what)
        return first.copy_(rows[0])

    if first.nbytes * sum(counts) <= _SMALL_BYTES:
        table = first.new_full((sum(counts), *first.shape), -0.0)  # adding that changes no bit
        start = sum(counts[: rank()])
        table[start : start + len(subtrees)] = torch.stack(list(subtrees))
        return added(all_sum(table, what))

    # Each worker adds up one slice of all subtrees, so it sends no more than in an all-reduce.
    width = -(-first.numel() // workers)
    sent = first.new_zeros(len(subtrees), workers * width)
    for row, subtree in zip(sent, subtrees, strict=True):
        row[: first.numel()] = subtree.reshape(-1)
    sent = sent.view(-1, workers, width).transpose(0, 1).reshape(-1, width)
    received, sums = first.new_empty(sum(counts), width), first.new_empty(workers, width)
    with exchanging(what, sent.device):
        group = group_for(sent.device)
        dist.all_to_all_single(received, sent, counts, [len(subtrees)] * workers, group)
        dist.all_gather(list(sums), added(received), group)
    return sums.view(-1)[: first.numel()].view(first.shape)


class GradientOrder:
    """The state of `fixed_order_hook`.

    Attributes:
        count: the blocks of all workers. With 0, the hook averages as DDP itself does.
        later_subtrees: `.grad` has the gradient of this worker's first subtree, and these dicts
            those of any others, by parameter.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        self.later_subtrees: list[dict[Tensor, Tensor | None]] = []


def fixed_order_hook(order: GradientOrder, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """A communication hook for DDP that adds the blocks' gradients in the order of the tree."""
    buffer = bucket.buffer()
    if not order.count and world_size() == 2 and shared_memory_for(buffer):
        return _done(all_sum(buffer.div_(2), _GRADIENTS))
    if not order.count:
        return allreduce_hook(group_for(buffer.device), bucket)
    subtrees = [buffer]
    for gradients in order.later_subtrees:
        subtrees.append(flat := torch.zeros_like(buffer))
        offset = 0
        for parameter in bucket.parameters():  # a bucket has each in its parameter's own layout
            if (gradient := gradients[parameter]) is not None:
                strides = torch.empty_like(parameter, device="meta").stride()
                flat.as_strided(parameter.shape, strides, offset).copy_(gradient)
            offset += parameter.numel()
    return _done(_exchange(subtrees, order.count, _GRADIENTS))


class QueuedExchange:
    """Makes the sums of `fixed_order_hook` from the queue of native calls, with the same bits.

    DDP's reducer takes longer than a small network's whole update, and needs Python. So once a
    native run of such networks is under way, it keeps its gradients in this one bucket instead.

    Args:
        parameters: of one dtype. Only those that require a gradient now are exchanged.
    """

    def __init__(self, parameters: Sequence[Tensor], plan: ExchangePlan) -> None:
        self.is_trained = [parameter.requires_grad for parameter in parameters]
        self._plan = plan
        trained = list(compress(parameters, self.is_trained))
        sizes = [*(parameter.numel() for parameter in trained), len(trained)]
        self._bucket = parameters[0].new_zeros(plan.own_rows, sum(sizes))
        self._rows = []  # of the bucket, each as a view for each parameter
        for row in self._bucket:
            views = zip(row.split(sizes), trained, strict=False)
            self._rows.append([view.view(parameter.shape) for view, parameter in views])
        # After the gradients comes a number for each, which adds up to more than 0 if it was used.
        self._uses = self._bucket[:, self._bucket.shape[1] - len(trained) :]
        self._ones = torch.ones_like(self._uses[0])
        self._what = ctypes.create_string_buffer(_GRADIENTS.encode())
        self._exchange = plan.entry(self._bucket, self._what)
        self._moved: tuple[object, bytes | None] = None, None  # the last subtrees, and their moves
        sums = iter(self._rows[0])
        self._sums = tuple(next(sums) if each else None for each in self.is_trained)

    def __call__(self, subtrees: Sequence[Sequence[Tensor | None]]) -> tuple[Tensor | None, ...]:
        """The sum over all workers, with None for a parameter that no block has used.

        It is in the same tensors each time, and its values may be yet to come.
        """
        if subtrees is not self._moved[0]:  # a recording gives the same list each time
            self._moved = subtrees, self._moves(subtrees)
        # If this worker has used every parameter, no sum is None, and Python need not wait for it.
        if moves := self._moved[1]:
            submit(moves + self._exchange, kept=(self, subtrees))
            return self._sums
        run_queued()
        for views, uses, gradient in zip(self._rows, self._uses, subtrees, strict=True):
            tensors = list(compress(gradient, self.is_trained))
            uses.copy_(torch.tensor([tensor is not None for tensor in tensors]))
            for view, tensor in zip(views, tensors, strict=True):
                view.zero_() if tensor is None else view.copy_(tensor)
        submit(self._exchange)
        run_queued()
        is_used = iter(self._uses[0].tolist())
        return tuple(x if x is not None and next(is_used) else None for x in self._sums)

    def _moves(self, subtrees: Sequence[Sequence[Tensor | None]]) -> bytes | None:
        """The entries that fill the bucket; None if a gradient is missing or needs torch."""
        entries = [move_entry(self._uses[0], self._ones)]
        for views, gradient in zip(self._rows, subtrees, strict=True):
            for view, tensor in zip(views, compress(gradient, self.is_trained), strict=True):
                if tensor is None or not can_move(view, tensor):
                    return None
                entries.append(move_entry(view, tensor))
        return b"".join(entries)


def _done(result: Tensor) -> torch.futures.Future[Tensor]:
    devices: Any = [result.device] if result.is_cuda else None
    future: torch.futures.Future[Tensor] = torch.futures.Future(devices=devices)
    future.set_result(result)
    return future
