"""Adam's step and the norm of a gradient, as kernels that a recording can hold.

Each has two back ends: native code, and torch's fused kernels. A back end gives the same bits
whether Python or a recording calls it. On a GPU, the values that change are read from the device,
because a CUDA graph would freeze a value from the host.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from alf_ddp.common.torch_internals import (
    foreach_add_,
    foreach_copy_,
    foreach_mul_,
    foreach_norm,
    fused_adam_,
    fused_adamw_,
    has_step_hooks,
    lacking,
)
from alf_ddp.recording.backends.native.library import Unavailable
from alf_ddp.recording.backends.native.program import Program
from alf_ddp.recording.backends.native.writer import Writer
from alf_ddp.recording.tape import branch, from_host, off_the_tape, own_kernel

_AVERAGES = "exp_avg", "exp_avg_sq"


def _write_norm(writer: Writer, out: Tensor, tensors: Sequence[Tensor], is_native: bool) -> None:
    if not is_native:
        raise Unavailable("of these types")
    writer.copy(out, 0)
    for tensor in tensors:
        writer.add_squares(out, tensor)
    writer.map("sqrt", out.dtype, out, out)


def _write_adam(writer: Writer, _: None, *arguments: Any) -> None:
    *columns, skips, settings, is_native = arguments
    if not is_native:
        raise Unavailable("of these types")
    for tensors in zip(*columns, strict=True):
        writer.adam(*tensors, skips, settings)


def is_plain_adam(optimizer: torch.optim.Optimizer) -> bool:
    """Whether `adam_step` does all that the optimizer's own `step` would."""
    if type(optimizer) is not torch.optim.Adam or len(optimizer.param_groups) > 1:
        return False
    (group,) = optimizer.param_groups
    has_options = group["amsgrad"] or group["maximize"]
    return not (has_options or has_step_hooks(optimizer) or lacking("fused Adam"))


def adam_step(
    optimizer: torch.optim.Optimizer, skips: Tensor, is_native: bool, rate: Tensor | None = None
) -> None:
    """Takes one step of a plain Adam, and keeps its state in torch's optimizer.

    The result for an element does not depend on its position in a tensor.

    Args:
        skips: a float32 scalar. If it is 1, the step changes nothing. It is a tensor so that the
            host need not wait for its value.
        rate: a scalar in float64, which takes the place of the optimizer's own learning rate.
    """
    (group,) = optimizer.param_groups
    parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
    with off_the_tape():
        for parameter in parameters:
            if not (state := optimizer.state[parameter]):
                state["step"] = torch.zeros(())
                state.update({name: parameter.new_zeros(parameter.shape) for name in _AVERAGES})
            state["step"] = state["step"].to(parameter.device, torch.float32)
            state.update({name: state[name].contiguous() for name in _AVERAGES})

    def constants() -> list[float]:
        """As in the struct `AdamSettings`, after the rate."""
        decay, is_decoupled = group["weight_decay"], group["decoupled_weight_decay"]
        return [*group["betas"], group["eps"], *((0.0, decay) if is_decoupled else (decay, 0.0))]

    if skips.is_cpu:
        settings = from_host(lambda: [group["lr"], *constants()], skips.device, torch.float64)
        if rate is not None:
            settings = torch.cat([rate[None], settings[1:]])
    elif rate is None:
        rate = from_host(lambda: group["lr"], skips.device, torch.float64)
    for dtype in dict.fromkeys(parameter.dtype for parameter in parameters):
        alike = [parameter for parameter in parameters if parameter.dtype == dtype]
        # The kernels take all tensors' entries to be in the same order.
        values = [parameter.detach().contiguous() for parameter in alike]
        gradients = [parameter.grad.contiguous() for parameter in alike]
        means, squares, steps = (
            [optimizer.state[parameter][name] for parameter in alike]
            for name in (*_AVERAGES, "step")
        )
        if skips.is_cpu:
            _adam(values, gradients, means, squares, steps, skips, settings, is_native)
        else:
            assert rate is not None
            _adam_on_gpu(values, gradients, means, squares, steps, skips, rate, branch(constants))
        for parameter, stepped in zip(alike, values, strict=True):
            if not parameter.is_contiguous():
                parameter.detach().copy_(stepped)
    torch.autograd.graph.increment_version(parameters)


@own_kernel(
    "adam(Tensor(a!)[] values, Tensor[] gradients, Tensor(b!)[] means, Tensor(c!)[] squares, "
    "Tensor(d!)[] steps, Tensor skips, Tensor settings, bool is_native) -> ()",
    rule=_write_adam,
)
def _adam(
    values: list[Tensor],
    gradients: list[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    steps: list[Tensor],
    skips: Tensor,
    settings: Tensor,
    is_native: bool,
) -> None:
    if is_native:
        writer = Writer()
        _write_adam(writer, None, values, gradients, means, squares, steps, skips, settings, True)
        return Program(writer.instructions).run()
    _fused_step(values, gradients, means, squares, steps, skips, settings.tolist())


@own_kernel(
    "adam_on_gpu(Tensor(a!)[] values, Tensor[] gradients, Tensor(b!)[] means, "
    "Tensor(c!)[] squares, Tensor(d!)[] steps, Tensor skips, Tensor rate, float[] constants) -> ()"
)
def _adam_on_gpu(
    values: list[Tensor],
    gradients: list[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    steps: list[Tensor],
    skips: Tensor,
    rate: Tensor,
    constants: list[float],
) -> None:
    """Takes the step for a rate of 1 on a copy, and scales that by `rate`.

    torch's kernel can read a rate from the device, but only in float32. A run in float64 would
    then drift away from the same run on the CPU.
    """
    changes = [torch.empty_like(value) for value in values]
    foreach_copy_(changes, values)
    _fused_step(changes, gradients, means, squares, steps, skips, [1.0, *constants])
    foreach_add_(changes, values, alpha=-1)
    foreach_mul_(changes, rate.to(values[0].dtype))
    foreach_add_(values, changes)


def _fused_step(
    values: list[Tensor],
    gradients: list[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    steps: list[Tensor],
    skips: Tensor,
    settings: list[float],
) -> None:
    rate, beta1, beta2, eps, weight_decay, decoupled_decay = settings
    foreach_add_(steps, 1 - skips, alpha=1)
    (fused_adamw_ if decoupled_decay else fused_adam_)(
        values,
        gradients,
        means,
        squares,
        [],
        steps,
        lr=rate,
        beta1=beta1,
        beta2=beta2,
        weight_decay=weight_decay or decoupled_decay,
        eps=eps,
        amsgrad=False,
        maximize=False,
        found_inf=skips,
    )


@own_kernel("norm(Tensor[] tensors, bool is_native) -> Tensor", rule=_write_norm)
def total_norm(tensors: Sequence[Tensor], is_native: bool) -> Tensor:
    """The Euclidean norm of all entries of `tensors`, as a scalar."""
    if not is_native:
        return torch.linalg.vector_norm(torch.stack(foreach_norm(tensors)))
    writer, norm = Writer(), torch.empty((), dtype=torch.float64)
    _write_norm(writer, norm, tensors, is_native)
    Program(writer.instructions).run()
    return norm
