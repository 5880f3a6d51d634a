"""Clips gradients and steps an optimizer, without the overhead of torch's general functions."""

import math

import torch
from torch import Tensor, nn

from alf_ddp.distributed import PartitionedOptimizer

_MARGIN = 1e-6  # what torch adds to a norm before it divides by it


def clip(
    optimizer: torch.optim.Optimizer, parameters: list[nn.Parameter], limit: float | None
) -> Tensor | None:
    """The gradient's norm before clipping; None if no worker has a gradient."""
    gradients = [gradient for p in parameters if (gradient := p.grad) is not None]
    if isinstance(optimizer, PartitionedOptimizer) and optimizer.reduce_scatter:
        norm = optimizer.clip_grad_norm_(limit or math.inf)
        return norm if gradients else None
    if not gradients:
        return None
    norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
    # On the CPU, a gradient that is not finite stays as it is: the error names its parameter.
    if limit is not None and (not norm.is_cpu or limit - 2 * _MARGIN < norm.item() < math.inf):
        torch._foreach_mul_(gradients, (limit / (norm + _MARGIN)).clamp_(max=1))
    return norm


def is_fused_adam(optimizer: torch.optim.Optimizer) -> bool:
    """Such a one can skip a step by a flag on the device: `found_inf`."""
    return type(optimizer) is torch.optim.Adam and all(
        group["fused"] for group in optimizer.param_groups
    )


def step(optimizer: torch.optim.Optimizer) -> None:
    """`optimizer.step()`, of which most goes to Python if the parameters are small."""
    if type(optimizer) is not torch.optim.Adam or not _step_plain_adam(optimizer):
        optimizer.step()


def _step_plain_adam(optimizer: torch.optim.Adam) -> bool:
    group, *others = optimizer.param_groups
    hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    options = group["amsgrad"] or group["maximize"] or group["decoupled_weight_decay"]
    if others or hooks or options or not group["fused"] or hasattr(optimizer, "found_inf"):
        return False
    parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
    states = [optimizer.state.get(parameter) for parameter in parameters]
    if not all(states) or len({parameter.dtype for parameter in parameters}) != 1:
        return False
    counts, means, squares = (
        [state[name] for state in states if state] for name in ("step", "exp_avg", "exp_avg_sq")
    )
    with torch.no_grad():
        torch._foreach_add_(counts, counts[0].new_ones(()), alpha=1)
        torch._fused_adam_(
            *(parameters, [parameter.grad for parameter in parameters], means, squares, [], counts),
            lr=group["lr"],
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            amsgrad=False,
            maximize=False,
        )
    return True
