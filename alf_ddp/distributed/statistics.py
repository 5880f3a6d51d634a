"""Sums and means over the global batch, whatever share of it each worker or block holds."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from alf_ddp.distributed.blocks import (
    add_up,
    block_index,
    open_sums,
    participant,
    participants,
    together,
)
from alf_ddp.distributed.collectives import world_size
from alf_ddp.distributed.presence import presence_in, present_steps
from alf_ddp.errors import InputError
from alf_ddp.recording.tape import current_tape, writing_state

_is_padding = ContextVar("is_padding", default=False)


@contextmanager
def as_padding(is_padding: bool) -> Iterator[None]:
    """With `is_padding`, global statistics inside this context ignore this worker's rows.

    Such rows only stand in for an empty share of the batch.
    """
    token = _is_padding.set(is_padding)
    try:
        yield
    finally:
        _is_padding.reset(token)


def global_mean_loss(loss: Tensor, mask: Tensor | None = None, count: int | None = None) -> Tensor:
    """Reduces this worker's losses to a scalar that gives the gradient of the global mean loss.

    The result is `sum * workers / global count`. Once DDP has averaged its gradient over the
    workers, that gradient is the one of the mean over all workers' losses, even if their shares
    differ in size. Every worker must call this function, even with an empty share.

    Args:
        loss: this worker's unreduced losses, of any shape.
        mask: nonzero for the losses that count. It is broadcast to the shape of `loss`.
        count: the number of losses that count, over all workers. Giving it saves one exchange
            between the workers.
    """
    loss, local_count = _select(loss, mask)
    workers = world_size() if block_index() is None else 1  # blocks are added, not averaged
    if count is not None:
        return loss.sum() * (workers / max(count, 1))
    global_count = add_up(local_count, "the size of the batch").clamp(min=1)
    return loss.sum() * (workers / global_count.double()).to(loss.dtype)


def global_mean(values: Tensor, mask: Tensor | None = None) -> float:
    """Returns the mean of `values` over all workers, as a Python float.

    All workers get the same number, so they can base a shared decision on it. Every worker must
    call this function. A step that calls it cannot be recorded.

    Args:
        values: this worker's values, of any shape.
        mask: nonzero for the values that count. It is broadcast to the shape of `values`.
    """
    if tape := current_tape():
        tape.refuse("calls global_mean, which gives Python a tensor's value")
    chosen, count = _select(values.detach().double(), mask)
    total, count = add_up(torch.stack([chosen.sum(), count.double()]), "a mean over the batch")
    return float(total / count.clamp(min=1))


def standardize(values: Tensor, mask: Tensor | None = None, epsilon: float = 1e-8) -> Tensor:
    """Returns `(values - mean) / (std + epsilon)`, with statistics taken over all workers.

    `std` is the population standard deviation. No gradient flows through the mean or `std`. Every
    worker must call this function.

    Args:
        values: this worker's values, of any shape. The result has the same shape.
        mask: nonzero for the values that enter the statistics. It is broadcast to the shape of
            `values`.
        epsilon: a small number that prevents a division by zero.
    """
    chosen, count = _select(values.detach().double(), mask)
    sums = torch.stack([count.double(), chosen.sum(), chosen.square().sum()])
    count, total, squares = add_up(sums, "the statistics of the batch")
    mean = total / count.clamp(min=1)
    deviation = (squares / count.clamp(min=1) - mean.square()).clamp(min=0).sqrt()
    return ((values - mean) / (deviation + epsilon)).to(values.dtype)


class GlobalMoments(NamedTuple):
    """What `global_moments` gives.

    Attributes:
        mean, variance: in the dtype of the values. The variance is that of the population.
        count: a scalar, how many values went into each entry of those.
    """

    mean: Tensor
    variance: Tensor
    count: Tensor  # type: ignore[assignment]


def global_moments(values: Tensor, dim: int | Sequence[int] = 0) -> GlobalMoments:
    """Returns the mean and variance of `values` along `dim`, over the batches of all workers.

    Gradients flow through both as they would in one process with the whole batch, so `(x - mean) /
    (variance + 1e-5).sqrt()` is batch normalization. Every worker must call this function.

    Args:
        values: this worker's part of the batch, such as `[B, features]`.
        dim: the dimensions to reduce. They must include the batch dimension.

    Returns:
        A named tuple of `mean`, `variance` and `count`. The mean and the population variance have
        the shape of `values` without `dim`. `count` is a scalar, the number of values behind each
        of their entries.
    """
    chosen, count = _select(values.double(), None)
    dims = [dim] if isinstance(dim, int) else list(dim)
    total, squares = chosen.sum(dims), chosen.square().sum(dims)
    count = (count.double() / total.numel()).expand_as(total)
    count, total, squares = _global_sum(torch.stack([count, total, squares]))
    count = count.detach().flatten()[0]
    mean = total / count.clamp(min=1)
    variance = (squares / count.clamp(min=1) - mean.square()).clamp(min=0)
    dtype = values.dtype if values.is_floating_point() else torch.get_default_dtype()
    return GlobalMoments(mean.to(dtype), variance.to(dtype), count.to(dtype))


def global_extremes(values: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the smallest and the largest element of `values` over all workers.

    `values` may have any shape. The results are scalar tensors without gradients. Every worker must
    call this function.
    """
    lows = highs = values.detach()
    if present_steps() is not None:
        mask = _among_present(values, mask=None)
        lows, highs = lows.masked_fill(~mask, torch.inf), highs.masked_fill(~mask, -torch.inf)
    own = torch.stack([-lows.min(), highs.max()])
    if _is_padding.get():
        own = torch.full_like(own, -torch.inf)
    # Each block fills its own row of a table of zeros, so a sum is enough to gather them.
    is_own_row = torch.arange(participants(), device=own.device)[:, None] == participant()
    table = add_up(torch.where(is_own_row, own, 0), "the extremes of the batch")
    negated_least, most = table.amax(0)
    return -negated_least, most


def update_once(update: Callable[[], object]) -> None:
    """Calls `update()` once on each worker, without gradients, to change the algorithm's state.

    A worker runs an algorithm's methods once for each of its blocks, so a change made directly in
    such a method would be applied several times. All blocks must call this function, and they wait
    in it for each other.

    Args:
        update: a function without arguments. It must use only values that are the same in all
            blocks, such as the results of `global_moments` and `global_mean`. If it only changes
            buffers in place, the step can still be recorded.
    """

    def action(updates: list[Callable[[], object]]) -> list[None]:
        with torch.no_grad(), writing_state():
            updates[0]()
        return [None] * len(updates)

    together("an update of the algorithm's state", action, update)


class _SumOverWorkers(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor) -> Tensor:
        return add_up(part, "the statistics of the batch").clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        return add_up(gradients[0], "the gradient of the batch's statistics")


def _global_sum(part: Tensor) -> Tensor:
    if (sums := open_sums()) is None:
        return _SumOverWorkers.apply(part)
    # A block cannot wait for the others inside autograd. So its graph is cut here, and
    # `through_global_sums` joins it again.
    total = add_up(part.detach(), "the statistics of the batch").detach()
    if part.requires_grad:
        sums.append((part, total.requires_grad_()))
    return total


def through_global_sums(
    outputs: list[Tensor], gradients: list[Tensor], keeps_graph: bool
) -> tuple[list[Tensor], list[Tensor]]:
    """Adds to the roots of a block's backward pass its parts of the sums over all blocks.

    Each gets the gradient that all blocks' losses have with respect to that sum.
    """
    sums = open_sums() or []
    for part, total in reversed(sums):
        (own,) = torch.autograd.grad(
            outputs, total, gradients, retain_graph=True, materialize_grads=True
        )
        outputs = [*outputs, part]
        gradients = [*gradients, add_up(own, "the gradient of the batch's statistics")]
    if not keeps_graph:
        sums.clear()
    return outputs, gradients


def _select(values: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """`values` with zeros where they do not count, and the number that do."""
    if _is_padding.get():
        mask = values.new_zeros(())
    elif present_steps() is not None:
        mask = _among_present(values, mask)
    if mask is None:
        return values, torch.full((), values.numel(), device=values.device)
    mask = mask.bool().expand_as(values)
    return torch.where(mask, values, 0), mask.sum()


def _among_present(values: Tensor, mask: Tensor | None) -> Tensor:
    """`mask`, without the steps of absent agents."""
    if (present := presence_in(values)) is not None:
        return present if mask is None else present & mask.bool()
    if mask is not None:  # the caller has made it from `present_steps`
        return mask
    if not values.dim():
        return torch.ones_like(values, dtype=torch.bool)
    steps = list(getattr(present_steps(), "shape", ()))
    raise InputError(
        f"A statistic over the batch has got values of the shape {list(values.shape)}, and cannot "
        f"tell which belong to absent agents. Put the batch's dimensions first, here {steps}, or "
        "pass a mask that you make from alf_ddp.distributed.present_steps()."
    )
