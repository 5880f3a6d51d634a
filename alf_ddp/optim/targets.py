"""Networks that a loss reads without training them."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TypeVar

import torch
from torch import nn

from alf_ddp.common.torch_internals import foreach_lerp_, module_tensors
from alf_ddp.distributed.blocks import undone_while_waiting
from alf_ddp.errors import InputError
from alf_ddp.networks.batch_renorm import BatchRenorm

Network = TypeVar("Network", bound=nn.Module)

_WITHOUT_MODES = {nn.Sequential, nn.ModuleList, nn.Linear, nn.Conv2d, nn.ReLU, nn.Tanh, nn.Identity}


def target_copy(network: Network) -> Network:
    """A copy that no optimizer changes, in evaluation mode."""
    return copy.deepcopy(network).requires_grad_(False).eval()


@torch.no_grad()
def move_target(target: nn.Module, network: nn.Module, tau: float) -> None:
    """`target += tau * (network - target)`. Buffers are copied."""
    (parameters, buffers), (sources, originals) = module_tensors(target), module_tensors(network)
    if any(parameter.requires_grad for parameter in parameters):
        raise InputError("move_target takes first the target, as target_copy made it.")
    foreach_lerp_(parameters, sources, tau)
    for old, new in zip(buffers, originals, strict=True):
        old.copy_(new)


@contextmanager
def frozen(network: nn.Module) -> Iterator[None]:
    """What `network` computes in this block passes gradients to its inputs, not its parameters."""
    if not torch.is_grad_enabled():
        yield
        return
    trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
    with (
        _requiring_grad(trained, False),
        undone_while_waiting(partial(_requiring_grad, trained, True)),
    ):
        yield


@contextmanager
def bootstrapping(network: nn.Module) -> Iterator[None]:
    """`network` is as a target in this block: without gradients, and in evaluation mode."""
    with torch.no_grad(), evaluating(network):
        yield


@contextmanager
def evaluating(network: nn.Module) -> Iterator[None]:
    """`network` is in evaluation mode in this block, so its layers use their running statistics."""
    modes = {module: module.training for module in network.modules()}
    kinds = set(map(type, modes)) - _WITHOUT_MODES

    @contextmanager
    def as_before() -> Iterator[None]:
        restore()
        try:
            yield
        finally:
            network.eval()

    def restore() -> None:
        network.train(modes[network])
        for module, training in modes.items():
            module.training = training

    with ExitStack() as stack:
        if BatchRenorm in kinds or not all(
            kind.__module__.startswith("alf_ddp.") for kind in kinds
        ):
            stack.callback(restore)
            stack.enter_context(undone_while_waiting(as_before))
            network.eval()
        yield


@contextmanager
def _requiring_grad(parameters: list[nn.Parameter], required: bool) -> Iterator[None]:
    for parameter in parameters:
        parameter.requires_grad_(required)
    try:
        yield
    finally:
        for parameter in parameters:
            parameter.requires_grad_(not required)
