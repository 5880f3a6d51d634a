"""Weights the gradients of a step's parts, and adds them up, as backward passes make them.

The work is done where a gradient enters its parameter, before DDP sees it. So every term of the
loss is weighted, and a loop may zero, inspect and clip `.grad` after each part, as it would after a
whole batch: until the last part that holds zeros, and then the mean over all parts and workers.
"""

import logging
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from alf_ddp.adaptive.noise_scale import NoiseScale
from alf_ddp.adaptive.position import LocalBatch
from alf_ddp.common.torch_internals import after_backward_pass, version
from alf_ddp.distributed.collectives import world_size
from alf_ddp.errors import InputError

_log = logging.getLogger(__name__)


class Accumulator:
    """Adds up the gradients of a step's parts. While `part` is None, its hooks do nothing."""

    def __init__(self, module: nn.Module) -> None:
        self.part: LocalBatch | None = None
        self._module = module
        self._signature: list[object] = []
        self._hooks: list[tuple[object, Any]] = []
        self._held: dict[Tensor, Tensor] = {}
        self._noise: NoiseScale | None = None
        self._sizes: list[float] = []
        self._passes, self._weight = 0, 1.0
        self._in_pass = self._has_warned = False
        self._witness: tuple[Tensor, object] | None = None  # a parameter, and its last gradient

    def begin(self, part: LocalBatch, noise: NoiseScale | None = None) -> None:
        """Announces that the next backward pass belongs to `part`.

        If `noise` is given, the step's gradients also update that estimate of the noise scale.
        """
        if part.is_first:
            self._held, self._sizes, self._passes, self._noise = {}, [], 0, noise
            if noise:
                noise.forget_parts()
        self._sizes.append(part.size)
        self._weight = part.size * world_size() / part.total  # makes DDP's average the global mean
        self.part, self._in_pass, self._witness = part, False, None
        if self._noise or self._weight != 1 or not (part.is_first and part.is_last):
            self._hook()
        else:
            self.part = None

    def close(self) -> None:
        for _, handle in self._hooks:
            handle.remove()
        self._hooks, self._signature, self.part = [], [], None

    def _hook(self) -> None:
        parameters = [p for p in self._module.parameters() if _is_differentiable(p)]
        signature: list[object] = [(id(p), p.dtype, p.device) for p in parameters]
        if signature == self._signature:
            return
        part = self.part
        self.close()
        self.part, self._signature = part, signature
        for parameter in parameters:
            # Frozen ones too, which the loop may thaw before its next call.
            was_trained = parameter.requires_grad
            with torch.enable_grad():
                node = torch.autograd.graph.get_gradient_edge(parameter.requires_grad_()).node
            parameter.requires_grad_(was_trained)
            hook = partial(self._on_gradient, parameter)
            self._hooks.append((node, node.register_prehook(hook)))

    def _on_gradient(self, parameter: Tensor, gradients: Any) -> Any:
        if (part := self.part) is None:
            return None
        if not self._in_pass:
            self._refuse_if_cleared(part)
            self._in_pass = True
            # A callback that a callback queues runs after all others, DDP's among them.
            after_backward_pass(partial(after_backward_pass, partial(self._end_pass, parameter)))
        (gradient,) = gradients
        if part.is_last:
            self._release(parameter)
        if gradient is None:
            return None
        if part.size and self._noise:
            self._noise.add(parameter, gradient.detach(), part.size)
        if part.is_last and not part.size:
            return (None,)  # padding's gradient may be NaN, as is the mean of nothing
        if part.is_last:
            return None if self._weight == 1 else (gradient * self._weight,)
        if part.size:
            if parameter not in self._held:
                self._held[parameter] = torch.zeros_like(parameter)
            self._held[parameter].add_(gradient.detach(), alpha=self._weight)
        return (torch.zeros_like(gradient),)

    def _release(self, parameter: Tensor) -> None:
        if (held := self._held.pop(parameter, None)) is not None:
            parameter.grad = held if parameter.grad is None else parameter.grad.add_(held)

    def _refuse_if_cleared(self, part: LocalBatch) -> None:
        if part.is_first and part.is_last:
            return
        if self._witness and _version_of_gradient(self._witness[0]) != self._witness[1]:
            raise InputError(
                "The gradients were cleared between two backward passes through one part of a "
                "step, so the parts cannot be added up. Compute the first gradient with "
                "torch.autograd.grad, or leave out max_batch_size and local_bsz_bounds."
            )

    def _end_pass(self, first: Tensor) -> None:
        self._in_pass = False
        self._passes += 1
        if self.part is not None and self.part.is_last:
            for parameter in list(self._held):  # those that the last part did not use
                self._release(parameter)
            self._measure(self.part.total)
        self._witness = first, _version_of_gradient(first)

    def _measure(self, total: float) -> None:
        # The squares of two passes through one part are not the square of their sum.
        if self._noise and self._passes == len(self._sizes):
            self._noise.measure(sum(map(bool, self._sizes)), sum(self._sizes), total)
        elif self._noise and not self._has_warned:
            self._has_warned = True
            _log.warning(
                "The noise scale needs one backward pass for each batch, so it was not measured "
                "in this step. Add up the losses and call backward() once. If you use "
                "torch.utils.checkpoint, pass use_reentrant=False."
            )


def _version_of_gradient(parameter: Tensor) -> object:
    return None if parameter.grad is None else (id(parameter.grad), version(parameter.grad))


def _is_differentiable(parameter: Tensor) -> bool:
    return (parameter.is_floating_point() or parameter.is_complex()) and not nn.parameter.is_lazy(
        parameter
    )
