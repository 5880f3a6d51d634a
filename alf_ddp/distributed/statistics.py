"""Means over the global batch, whatever share of it each worker holds."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from alf_ddp.distributed.blocks import add_up, block_index
from alf_ddp.distributed.collectives import world_size

_is_padding = ContextVar("is_padding", default=False)


@contextmanager
def as_padding(is_padding: bool) -> Iterator[None]:
    """If so, this worker's rows in the block only stand in for an empty share, and do not count."""
    token = _is_padding.set(is_padding)
    try:
        yield
    finally:
        _is_padding.reset(token)


def global_mean_loss(loss: Tensor, mask: Tensor | None = None, count: int | None = None) -> Tensor:
    """The scalar whose gradient, once DDP has averaged it, is that of the global mean.

    That is `sum * workers / global count`. Every worker calls this, also with an empty share.

    Args:
        loss: this worker's unreduced losses, of any shape.
        mask: which of them count (nonzero: yes); broadcast to the shape of `loss`.
        count: how many count over all workers. Giving it saves a collective.
    """
    loss, local_count = _select(loss, mask)
    workers = world_size() if block_index() is None else 1  # blocks are added, not averaged
    if count is not None:
        return loss.sum() * (workers / max(count, 1))
    global_count = add_up(local_count, "the size of the batch").clamp(min=1)
    return loss.sum() * (workers / global_count.double()).to(loss.dtype)


def global_mean(values: Tensor, mask: Tensor | None = None) -> float:
    """The mean of all workers' `values` where `mask` holds, for a decision that all must share."""
    chosen, count = _select(values.detach().double(), mask)
    total, count = add_up(torch.stack([chosen.sum(), count.double()]), "a mean over the batch")
    return float(total / count.clamp(min=1))


def standardize(values: Tensor, mask: Tensor | None = None, epsilon: float = 1e-8) -> Tensor:
    """`(values - mean) / (std + epsilon)` with the mean and population deviation over all workers.

    Every worker calls this. The statistics carry no gradient.

    Args:
        values: of any shape.
        mask: which values enter the statistics; broadcast to the shape of `values`.
    """
    chosen, count = _select(values.detach().double(), mask)
    sums = torch.stack([count.double(), chosen.sum(), chosen.square().sum()])
    count, total, squares = add_up(sums, "the statistics of the batch")
    mean = total / count.clamp(min=1)
    deviation = (squares / count.clamp(min=1) - mean.square()).clamp(min=0).sqrt()
    return ((values - mean) / (deviation + epsilon)).to(values.dtype)


def _select(values: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """`values` with zeros where they do not count, and the number that do."""
    if _is_padding.get():
        mask = values.new_zeros(())
    if mask is None:
        return values, torch.full((), values.numel(), device=values.device)
    mask = mask.bool().expand_as(values)
    return torch.where(mask, values, 0), mask.sum()
