"""Makes dropout and batch normalization independent of which worker has which rows.

The engine gives each such layer another `forward`. Outside training that is the layer's own.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from alf_ddp.algorithms.context import current_context
from alf_ddp.common.torch_internals import BatchNorm, Dropout, TorchDispatchMode
from alf_ddp.distributed import global_moments, update_once
from alf_ddp.distributed.blocks import participants
from alf_ddp.recording.declarations import mark

_layer: ContextVar[str | None] = ContextVar("dropout", default=None)  # the innermost that runs


def adapt_layers(algorithm: nn.Module, is_recorded: bool) -> None:
    for name, layer in algorithm.named_modules():
        forward = layer.forward
        if isinstance(layer, BatchNorm) and type(layer).forward in _BATCH_NORMS:
            adapted = partial(_batch_norm, layer, forward, is_recorded)
        elif has_dropout(layer):
            adapted = partial(_with_slots_dropout, layer, forward, name)
        else:
            continue
        vars(layer)["forward"] = adapted if "forward" in vars(layer) else mark(adapted)


def has_dropout(layer: nn.Module) -> bool:
    """Whether it is one of torch's layers with dropout, or its `forward` may call `F.dropout`."""
    if isinstance(layer, Dropout):
        return bool(layer.p > 0)
    if isinstance(layer, nn.MultiheadAttention | nn.RNNBase):
        return layer.dropout > 0
    if isinstance(layer, nn.TransformerEncoderLayer | nn.TransformerEncoder):
        return any(map(has_dropout, layer.children()))  # in evaluation mode they skip their parts
    if isinstance(layer, nn.ModuleList):
        return any(isinstance(x, nn.TransformerEncoderLayer) and has_dropout(x) for x in layer)
    names = getattr(getattr(type(layer).forward, "__code__", None), "co_names", ())
    parts = dict(layer.named_children())
    return any(
        ("dropout" in name or name == "scaled_dot_product_attention") and name not in parts
        for name in names
    )


def _with_slots_dropout(
    layer: nn.Module, forward: Callable[..., Any], name: str, /, *args: Any, **kwargs: Any
) -> Any:
    draws = current_context().draws
    if torch.compiler.is_compiling() or not (layer.training and draws and draws.size):
        return forward(*args, **kwargs)
    token = _layer.set(name)
    try:
        with _SlotsDropout():
            return forward(*args, **kwargs)
    finally:
        _layer.reset(token)


class _SlotsDropout(TorchDispatchMode):
    """Takes the masks of torch's dropout kernels from the slots' noise."""

    def __torch_dispatch__(self, kernel: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kernel is torch.ops.aten.bernoulli_.float:
            out, chance = args[0], args[1] if len(args) > 1 else 0.5
            if (mask := _draw_mask(out, chance)) is not None:
                return out.copy_(mask)
        elif kernel is torch.ops.aten.native_dropout.default and args[2] is not False:  # on a GPU
            values, chance = args[0], 1 - args[1]
            if chance and (mask := _draw_mask(values, chance)) is not None:
                return values * mask / chance, mask
        return kernel(*args, **(kwargs or {}))


def _draw_mask(like: Tensor, chance: float) -> Tensor | None:
    """None where `like` has no part for each row of the batch."""
    name, draws = _layer.get(), current_context().draws
    if name is None or draws is None or like.numel() % draws.size or not like.dim():
        return None
    # Sequence layers may have the time first. Attention may join the rows with its heads.
    axis = like.shape.index(draws.size) if draws.size in like.shape else 0
    by_row = like.movedim(axis, 0)
    mask = draws.dropout_mask(
        name, by_row.new_empty(draws.size, like.numel() // draws.size), chance
    )
    return mask.reshape(by_row.shape).movedim(0, axis)


_BATCH_NORMS = BatchNorm.forward, nn.SyncBatchNorm.forward


def _batch_norm(
    layer: Any, forward: Callable[..., Tensor], is_recorded: bool, /, input: Tensor
) -> Tensor:
    """`input` is `[B, C, ...]`. In training, its statistics are those of all workers' rows."""
    is_training = layer.training and current_context().runner is not None
    if not is_training or (participants() == 1 and not is_recorded):
        return forward(input)
    mean, variance, count = global_moments(input, dim=[0, *range(2, input.dim())])

    def update_running_statistics() -> None:
        layer.num_batches_tracked.add_(1)
        momentum = layer.momentum
        if momentum is None:
            momentum = layer.num_batches_tracked.to(mean.dtype).reciprocal()
        unbiased = variance * count / (count - 1).clamp(min=1)
        layer.running_mean.add_(momentum * (mean - layer.running_mean))
        layer.running_var.add_(momentum * (unbiased - layer.running_var))

    if layer.track_running_stats:
        update_once(update_running_statistics)
    shape = -1, *[1] * (input.dim() - 2)
    scale = (variance + layer.eps).rsqrt()
    if layer.weight is not None:
        scale = scale * layer.weight
    output = (input - mean.view(shape)) * scale.view(shape)
    return output if layer.bias is None else output + layer.bias.view(shape)
