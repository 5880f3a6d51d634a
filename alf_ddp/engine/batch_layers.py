"""Makes dropout and batch normalization independent of which worker has which rows.

The engine replaces the `forward` of each such layer. Outside training, the replacement simply calls
the layer's own `forward`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from alf_ddp.algorithms.context import Draws, current_context
from alf_ddp.common.nests import tensors_in
from alf_ddp.common.torch_internals import (
    BatchNorm,
    Dropout,
    TorchDispatchMode,
    current_backward_pass,
)
from alf_ddp.distributed import global_moments, present_steps, update_once
from alf_ddp.distributed.blocks import participants
from alf_ddp.errors import InputError
from alf_ddp.recording.declarations import mark


class _DropoutCall(NamedTuple):
    """One call of a dropout layer, with the masks that the call drew.

    Activation checkpointing repeats the call in the backward pass, and needs the same masks.

    Attributes:
        input_sum: the sum of the input, which tells different calls of one layer apart.
    """

    layer: nn.Module
    input_sum: Tensor
    masks: list[Tensor | None]


_calls: list[_DropoutCall] = []  # the calls since the last gradient was computed
forget_dropout = _calls.clear


class _RowFinder:
    """Finds the batch dimension of the tensors to which one layer applies dropout.

    Args:
        known_axis: the batch dimension, if the layer is part of one of torch's sequence layers.
    """

    def __init__(self, name: str, known_axis: int | None) -> None:
        self._name, self._known_axis = name, known_axis
        # The answers so far, by a tensor's number of dimensions and of features.
        self._guessed: dict[tuple[int, int], int] = {}
        self._certain: dict[tuple[int, int], int] = {}

    def axis(self, like: Tensor, size: int) -> int:
        if self._known_axis is not None and self._known_axis < like.dim():
            return self._known_axis
        # Time may come before the batch. The last dimension always holds the features.
        axes = [axis for axis, length in enumerate(like.shape[:-1]) if length == size]
        if not axes:
            return 0
        kind = like.dim(), like.shape[-1]
        (self._certain if len(axes) == 1 else self._guessed)[kind] = axes[0]
        if kind in self._guessed and self._guessed[kind] != self._certain.get(kind, axes[0]):
            raise InputError(
                f"The dropout in {self._name} received a sequence with as many steps as the batch "
                "has rows, and has mistaken the steps for the rows. Give that layer its input "
                "with the batch in the first dimension."
            )
        return axes[0]


def adapt_layers(algorithm: nn.Module, is_recorded: bool) -> None:
    row_axes = _known_row_axes(algorithm)
    for name, layer in algorithm.named_modules():
        forward = layer.forward
        if isinstance(layer, BatchNorm) and type(layer).forward in _BATCH_NORMS:
            adapted = partial(_batch_norm, layer, forward, is_recorded)
        elif has_dropout(layer):
            adapted = partial(
                _with_slots_dropout, layer, forward, name, _RowFinder(name, row_axes.get(layer))
            )
        else:
            continue
        vars(layer)["forward"] = adapted if "forward" in vars(layer) else mark(adapted)


def _known_row_axes(algorithm: nn.Module) -> dict[nn.Module, int]:
    """Returns the batch dimension in which each of torch's sequence layers applies dropout."""
    axes: dict[nn.Module, int] = {}
    for layer in algorithm.modules():
        if isinstance(layer, nn.TransformerEncoderLayer | nn.TransformerDecoderLayer):
            axes |= dict.fromkeys(layer.children(), 0 if layer.self_attn.batch_first else 1)
        elif isinstance(layer, nn.MultiheadAttention | nn.RNNBase):
            axes[layer] = 1 if isinstance(layer, nn.RNNBase) else 0
    return axes


def has_dropout(layer: nn.Module) -> bool:
    """Returns whether `layer` is a torch layer with dropout, or may call `F.dropout` itself."""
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
    layer: nn.Module,
    forward: Callable[..., Any],
    name: str,
    rows: _RowFinder,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if torch.compiler.is_compiling() or not layer.training:
        return forward(*args, **kwargs)
    draws, inputs = current_context().draws, tensors_in((args, kwargs))
    is_repeated = current_backward_pass() >= 0 and any(x.layer is layer for x in _calls)
    if not (is_repeated or (draws and draws.size)):
        return forward(*args, **kwargs)
    call = _DropoutCall(layer, inputs[0].detach().sum() if inputs else torch.zeros(()), masks=[])
    earlier = iter(_earlier_masks(call, name) if is_repeated else ())

    def next_mask(like: Tensor, chance: float) -> Tensor | None:
        if is_repeated:
            return next(earlier)
        call.masks.append(_draw_mask(cast(Draws, draws), name, like, chance, rows))
        return call.masks[-1]

    if not is_repeated:
        _calls.append(call)
    with _SlotsDropout(next_mask):
        return forward(*args, **kwargs)


def _earlier_masks(repeated: _DropoutCall, name: str) -> list[Tensor | None]:
    calls = [call for call in _calls if call.layer is repeated.layer]
    if len(calls) > 1:
        calls = [call for call in calls if call.input_sum.equal(repeated.input_sum)]
    masks = [tensors_in(call.masks) for call in calls]
    if not calls or not all(all(map(torch.equal, masks[0], other)) for other in masks[1:]):
        raise InputError(
            f"The dropout in {name} runs again in the backward pass, and the trainer cannot tell "
            "which earlier call's masks it needs. Move that dropout out of torch.utils.checkpoint."
        )
    return calls[0].masks


class _SlotsDropout(TorchDispatchMode):
    """Makes torch's dropout kernels use the masks from `next_mask`, unless it returns None."""

    def __init__(self, next_mask: Callable[[Tensor, float], Tensor | None]) -> None:
        super().__init__()
        self._next_mask = next_mask

    def __torch_dispatch__(self, kernel: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kernel is torch.ops.aten.bernoulli_.float:
            out, chance = args[0], args[1] if len(args) > 1 else 0.5
            if (mask := self._next_mask(out, chance)) is not None:
                return out.copy_(mask)
        elif kernel is torch.ops.aten.native_dropout.default and args[2] is not False:  # on a GPU
            values, chance = args[0], 1 - args[1]
            if chance and (mask := self._next_mask(values, chance)) is not None:
                return values * mask / chance, mask
        return kernel(*args, **(kwargs or {}))


def _draw_mask(
    draws: Draws, name: str, like: Tensor, chance: float, rows: _RowFinder
) -> Tensor | None:
    """Draws a dropout mask. Returns None if `like` cannot be divided among the batch's rows."""
    if like.numel() % draws.size or not like.dim():
        return None
    axis = rows.axis(like, draws.size)
    by_row = like.movedim(axis, 0)
    mask = draws.dropout_mask(
        name, by_row.new_empty(draws.size, like.numel() // draws.size), chance
    )
    return mask.reshape(by_row.shape).movedim(0, axis)


_BATCH_NORMS = BatchNorm.forward, nn.SyncBatchNorm.forward


def _batch_norm(
    layer: Any, forward: Callable[..., Tensor], is_recorded: bool, /, input: Tensor
) -> Tensor:
    """Normalizes `input`, `[B, C, ...]`. In training, the statistics cover all workers' rows."""
    is_training = layer.training and current_context().runner is not None
    has_one_value = input.numel() == input.shape[1]  # torch raises an error for such an input
    has_whole_batch = participants() == 1 and present_steps() is None
    if not is_training or (has_whole_batch and (has_one_value or not is_recorded)):
        return forward(input)
    mean, variance, count = global_moments(input, dim=[0, *range(2, input.dim())])

    def update_running_statistics() -> None:
        layer.num_batches_tracked.add_(1)
        momentum = layer.momentum
        if momentum is None:
            momentum = layer.num_batches_tracked.to(mean.dtype).reciprocal()
        momentum = momentum * (count > 1).to(mean.dtype)  # one value says nothing of the variance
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
