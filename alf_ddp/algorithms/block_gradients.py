"""In exact mode, each block's gradient is kept apart until all are added in a fixed order."""

from collections.abc import Sequence

import torch
from torch import Tensor

from alf_ddp.distributed.blocks import sum_parts
from alf_ddp.errors import InputError


def block_gradient(loss: Tensor, seed: Tensor, parameters: Sequence[Tensor]) -> Tensor:
    """`loss.backward(seed)` as one flat tensor, which ends with a 1 for each parameter used."""
    gradients: Sequence[Tensor | None] = [None] * len(parameters)
    if loss.requires_grad:
        gradients = torch.autograd.grad(loss, parameters, seed, allow_unused=True)
    flat = [
        parameter.new_zeros(parameter.numel()) if gradient is None else gradient.reshape(-1)
        for parameter, gradient in zip(parameters, gradients, strict=True)
    ]
    return torch.cat([*flat, flat[0].new_tensor([gradient is not None for gradient in gradients])])


def unpacked(flat: Tensor, parameters: Sequence[Tensor]) -> dict[Tensor, Tensor]:
    """The gradients of the parameters that are used."""
    *pieces, uses = flat.split([*(parameter.numel() for parameter in parameters), len(parameters)])
    return {
        parameter: piece.view_as(parameter).to(parameter.dtype)
        for parameter, piece, used in zip(parameters, pieces, uses.tolist(), strict=True)
        if used
    }


def set_gradients(blocks: Sequence[Tensor], parameters: Sequence[Tensor]) -> None:
    """Sets `.grad`, which is None, to the sum over all workers' `blocks`."""
    total = sum_parts(blocks, "the exchange of gradients")
    if not (gradients := unpacked(total, parameters)):
        raise InputError("The loss depends on no parameter. Do not detach it, or use no_grad.")
    for parameter, gradient in gradients.items():
        parameter.grad = gradient
