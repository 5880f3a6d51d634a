"""A linear layer whose weight gradient is one product for all the steps of an unroll.

Autograd would make a full-sized gradient for each step and add them up. With the small batch of
one step, that costs more than the arithmetic.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.weak import WeakIdKeyDictionary

from alf_ddp.common.torch_internals import after_backward_pass, current_backward_pass, version
from alf_ddp.distributed.blocks import block_index
from alf_ddp.recording import recordable

# By layer and block: the state of the weight, and the link and factors of the calls made in it.
_collectors = WeakIdKeyDictionary()


class _Factors:
    """The inputs and output gradients that each running backward pass has met."""

    def __init__(self) -> None:
        self._pairs: dict[int, list[tuple[Tensor, Tensor]]] = {}

    def current(self) -> list[tuple[Tensor, Tensor]]:
        now = current_backward_pass()
        if now not in self._pairs:
            self._pairs[now] = []
            # A pass that does not ask for the weight's gradient would leave its factors behind.
            after_backward_pass(lambda: self._drop(now))
        return self._pairs[now]

    def _drop(self, finished: int) -> None:
        del self._pairs[finished]


class _Collect(torch.autograd.Function):
    """Stands between the weight and every step, so its backward runs once, after theirs."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, factors: _Factors) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.factors = factors
        return weight.new_zeros(())

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, None]:
        pairs = ctx.factors.current()
        if not pairs:
            return None, None
        inputs, gradients = (torch.cat(side) for side in zip(*pairs, strict=True))
        pairs.clear()
        return gradients.T @ inputs, None


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor, link: Tensor, factors: _Factors
    ) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(inputs, weight)
        ctx.factors = factors
        return F.linear(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        if (gradient := gradients[0]) is None:
            return (None,) * 5
        inputs, weight = ctx.saved_tensors
        ctx.factors.current().append((inputs, gradient))
        to_inputs = gradient @ weight if ctx.needs_input_grad[0] else None
        return to_inputs, None, gradient.sum(0), None, None


@recordable(parts=False)
class WideLinear(nn.Linear):
    """`nn.Linear`, faster on the CPU when it is called many times before one backward pass."""

    def forward(self, inputs: Tensor) -> Tensor:
        weight = self.weight
        if not (
            torch.is_grad_enabled()
            and not torch.compiler.is_compiling()
            and type(weight) is nn.Parameter
            and weight.requires_grad
            and weight.is_cpu
            and inputs.dim() == 2
            and not torch.is_autocast_enabled("cpu")
        ):
            return super().forward(inputs)
        return _Step.apply(inputs, weight, self.bias, *_collector(self))


def _collector(layer: WideLinear) -> tuple[Tensor, _Factors]:
    """Outside the class, since a recording takes the globals that methods name to be constant."""
    weight = layer.weight
    state = id(weight), version(weight), weight.data_ptr(), weight.dtype
    by_block, block = _collectors.setdefault(layer, {}), block_index()
    if by_block.get(block, (None,))[0] != state:
        factors = _Factors()
        by_block[block] = state, _Collect.apply(weight, factors), factors
    return by_block[block][1:]
