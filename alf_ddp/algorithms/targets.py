"""Networks that a loss reads without training them."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn

from alf_ddp.distributed.blocks import once
from alf_ddp.errors import InputError, check_number, check_positive

Network = TypeVar("Network", bound=nn.Module)


def target_copy(network: Network) -> Network:
    """A copy that no optimizer changes."""
    return copy.deepcopy(network).requires_grad_(False)


def check_tau(name: str, tau: float) -> None:
    check_positive(name, tau)
    check_number(name, tau, 0, 1)


@torch.no_grad()
def move_target(target: nn.Module, network: nn.Module, tau: float) -> None:
    """`target += tau * (network - target)`. Buffers are copied."""
    (parameters, buffers), (sources, originals) = _tensors(target), _tensors(network)
    if any(parameter.requires_grad for parameter in parameters):
        raise InputError("move_target takes first the target, as target_copy made it.")
    torch._foreach_lerp_(parameters, sources, tau)
    for old, new in zip(buffers, originals, strict=True):
        old.copy_(new)


def _tensors(root: nn.Module) -> tuple[list[Tensor], list[Tensor]]:
    """Its parameters and its buffers, each once. torch's own walks are slow: they build names."""
    modules = [root]
    for module in modules:
        modules += [x for x in module._modules.values() if x is not None and x not in modules]
    parameters = {id(x): x for m in modules for x in m._parameters.values() if x is not None}
    buffers = {id(x): x for m in modules for x in m._buffers.values() if x is not None}
    return list(parameters.values()), list(buffers.values())


@contextmanager
def frozen(network: nn.Module) -> Iterator[None]:
    """What `network` computes in this block passes gradients to its inputs, not its parameters."""
    if not torch.is_grad_enabled():
        yield
        return
    trained = [parameter for parameter in network.parameters() if parameter.requires_grad]

    def set_trained(is_trained: bool) -> None:
        for parameter in trained:
            parameter.requires_grad_(is_trained)

    what = f"frozen({type(network).__name__} at {id(network):#x})"
    once(what, partial(set_trained, False))  # a worker's blocks share the network
    try:
        yield
    finally:
        once(f"the end of {what}", partial(set_trained, True))
