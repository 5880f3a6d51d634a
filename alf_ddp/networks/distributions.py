"""Samples torch's distributions from given noise, and has a categorical one in fewer kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch import distributions as D
from torch.distributions.utils import lazy_property

from alf_ddp.errors import InputError
from alf_ddp.randomness import Noise
from alf_ddp.recording.tape import from_host
from alf_ddp.torch_internals import set_normalized_logits


class Categorical(D.Categorical):
    """Of `logits`, `[B, ..., A]`. On a small batch, torch's takes longer than the network."""

    def __init__(self, logits: Tensor) -> None:
        set_normalized_logits(self, logits.log_softmax(-1))
        D.Distribution.__init__(self, logits.shape[:-1], validate_args=False)

    @lazy_property
    def probs(self) -> Tensor:
        return self.logits.exp()

    def expand(self, batch_shape: Any, _instance: Any = None) -> "Categorical":
        return Categorical(self.logits.expand(*batch_shape, self.logits.shape[-1]))


def epsilon_greedy(values: Tensor, epsilon: Any, action_mask: Tensor | None) -> Categorical:
    """The best action by `values`, `[B, A]`, or with the chance `epsilon` any legal one."""
    is_best = torch.zeros_like(values).scatter_(1, values.argmax(1, keepdim=True), 1)
    if action_mask is None:
        at_random = epsilon / values.shape[1]
    else:
        legal = action_mask.to(values.dtype)
        at_random = epsilon * legal / legal.sum(1, keepdim=True)
    return Categorical((at_random + (1 - epsilon) * is_best).log())


def sample(distribution: D.Distribution, noise: Callable[[], Noise]) -> Tensor:
    """One sample `[B, ...]`. A continuous one is reparameterised: it carries gradients.

    `noise` is asked at each draw, also at those of a recording.
    """

    def drawn(kind: str, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        shape = tuple(like.shape)
        return from_host(lambda: noise().draw(kind, shape), like.device, dtype or like.dtype)

    if isinstance(distribution, D.Independent):
        return sample(distribution.base_dist, noise)
    if isinstance(distribution, D.TransformedDistribution):
        value = sample(distribution.base_dist, noise)
        for transform in distribution.transforms:
            value = transform(value)
        return value
    if isinstance(distribution, D.Categorical):
        logits = distribution.logits.detach()
        return (logits + drawn("gumbel", logits)).argmax(-1)
    if isinstance(distribution, D.Normal):
        return distribution.loc + distribution.scale * drawn("normal", distribution.loc)
    if isinstance(distribution, D.Bernoulli):
        chance = distribution.probs
        return (drawn("uniform", chance, torch.float64) < chance).to(chance)
    if isinstance(distribution, D.Uniform):
        low = distribution.low
        return low + (distribution.high - low) * drawn("uniform", low)
    raise InputError(
        f"Algorithm.sample cannot sample a {type(distribution).__name__}. It takes Categorical, "
        "Normal, Bernoulli and Uniform, also inside Independent or TransformedDistribution."
    )
