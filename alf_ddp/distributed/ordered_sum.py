"""A sum over blocks whose bits do not depend on which workers own them.

An all-reduce adds in an order of its own. Here the blocks only travel, and are added from the first
to the last. One addition of two numbers rounds alike in any kernel, and at any place in a tensor.
"""

from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from alf_ddp.distributed.collectives import all_sum, exchanging, group_for, rank, share, world_size

Gradient = tuple[Tensor | None, ...]  # for each parameter; None for one that is not used

_SMALL_BYTES = 2**19  # of all blocks; up to here, a second exchange costs more than the bytes do


def ordered_sum(parts: Sequence[Tensor], blocks: int, what: str) -> Tensor:
    """The sum of all `blocks` tensors, of which this worker has its share as `parts`."""
    first, workers = parts[0], world_size()
    if workers == 1:
        return _in_order(parts)
    if first.nbytes * blocks <= _SMALL_BYTES:
        table, mine = first.new_zeros((blocks, *first.shape)), share(blocks, rank(), workers)
        table[mine.start : mine.stop] = torch.stack(list(parts))
        return _in_order(all_sum(table, what))  # which has added nothing but zeros

    # Each worker adds up one slice of all blocks, so what it sends follows its own blocks alone.
    width = -(-first.numel() // workers)
    sent = first.new_empty(workers, len(parts), width)
    for index, part in enumerate(parts):
        for worker in range(workers):
            piece = part.view(-1)[worker * width : (worker + 1) * width]
            sent[worker, index, : len(piece)] = piece
            sent[worker, index, len(piece) :] = 0
    received, sums = first.new_empty(blocks, width), first.new_empty(workers, width)
    counts = [len(share(blocks, worker, workers)) for worker in range(workers)]
    with exchanging(what, sent.device):
        group = group_for(sent.device)
        dist.all_to_all_single(received, sent.flatten(0, 1), counts, [len(parts)] * workers, group)
        dist.all_gather(list(sums), _in_order(received), group)
    return sums.view(-1)[: first.numel()].view(first.shape)


def flattened(gradient: Gradient, parameters: Sequence[Tensor]) -> Tensor:
    """As it travels: the trained parameters' entries, and then a 1 for each parameter used."""
    pieces = [
        parameter.new_zeros(parameter.numel()) if tensor is None else tensor.reshape(-1)
        for parameter, tensor in zip(parameters, gradient, strict=True)
        if parameter.requires_grad
    ]
    uses = [tensor is not None for tensor in gradient]
    ending = pieces[0].new_ones(len(uses)) if all(uses) else pieces[0].new_tensor(uses)
    return torch.cat([*pieces, ending])


def ordered_gradient_sum(
    parts: Sequence[Tensor], parameters: Sequence[Tensor], blocks: int
) -> Gradient:
    """`ordered_sum` of gradients that are `flattened`."""
    sizes = [parameter.numel() * parameter.requires_grad for parameter in parameters]
    total = ordered_sum(parts, blocks, "the exchange of gradients")
    *pieces, uses = total.split_with_sizes([*sizes, len(parameters)])
    return tuple(
        (piece if piece.dtype == like.dtype else piece.to(like.dtype)).view_as(like)
        if used
        else None
        for like, piece, used in zip(parameters, pieces, uses.tolist(), strict=True)
    )


def _in_order(parts: Iterable[Tensor]) -> Tensor:
    first, *rest = parts
    total = first + 0  # so that -0.0 becomes 0.0, as it does in an all-reduce
    for part in rest:
        total += part
    return total
