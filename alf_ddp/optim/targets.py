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
    """Returns a copy of `network` for use as a target network.

    The copy is in evaluation mode, and no optimizer changes it.
    """
    return copy.deepcopy(network).requires_grad_(False).eval()


@torch.no_grad()
def move_target(target: nn.Module, network: nn.Module, tau: float) -> None:
    """Moves a target network towards `network`: `target += tau * (network - target)`.

    That applies to the parameters. Buffers are copied.
    """
    (parameters, buffers), (sources, originals) = module_tensors(target), module_tensors(network)
    if any(parameter.requires_grad for parameter in parameters):
        raise InputError(
            "move_target takes first the target, as target_copy made it, and then the trained "
            "network. The first argument here has parameters that require gradients."
        )
    foreach_lerp_(parameters, sources, tau)
    for old, new in zip(buffers, originals, strict=True):
        old.copy_(new)


@contextmanager
def frozen(network: nn.Module) -> Iterator[None]:
    """Freezes the parameters of `network` inside a `with` block.

    Gradients still flow through the network to its inputs, as an actor's loss needs of a critic.
    """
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
    """Lets `network` serve as a target network inside a `with` block.

    To compute a bootstrap target with the network that is being trained, wrap the call in
    `with bootstrapping(network):`. That puts the network in evaluation mode and turns gradients
    off.
    """
    with torch.no_grad(), evaluating(network):
        yield


@contextmanager
def evaluating(network: nn.Module) -> Iterator[None]:
    """Puts `network` in evaluation mode inside a `with` block.

    Its normalization layers then use their running statistics. Gradients are not affected.
    """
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
