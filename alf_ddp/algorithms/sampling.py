"""Samples torch's distributions by transforming noise that belongs to slots."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor
from torch import distributions as D

from alf_ddp.errors import InputError
from alf_ddp.randomness import Noise


class Source(NamedTuple):
    """The noise to sample from, if not the rollout's, and whether the rows count in summaries."""

    noise: Noise | None = None
    is_reported: bool = True


_ROLLOUT = Source()
_source = ContextVar("source", default=_ROLLOUT)  # so each block has its own


def source() -> Source:
    return _source.get()


@contextmanager
def drawing_from(noise: Noise, is_reported: bool = True) -> Iterator[None]:
    token = _source.set(Source(noise, is_reported))
    try:
        yield
    finally:
        _source.reset(token)


def sample(distribution: D.Distribution, noise: Noise) -> Tensor:
    """One sample `[B, ...]`. A continuous one is reparameterised: it carries gradients."""
    if isinstance(distribution, D.Independent):
        return sample(distribution.base_dist, noise)
    if isinstance(distribution, D.TransformedDistribution):
        value = sample(distribution.base_dist, noise)
        for transform in distribution.transforms:
            value = transform(value)
        return value
    if isinstance(distribution, D.Categorical):
        logits = distribution.logits.detach()
        return (logits + torch.from_numpy(noise.gumbel(logits.shape)).to(logits)).argmax(-1)
    if isinstance(distribution, D.Normal):
        mean = distribution.loc
        return mean + distribution.scale * torch.from_numpy(noise.normal(mean.shape)).to(mean)
    if isinstance(distribution, D.Bernoulli):
        chance = distribution.probs
        return (torch.from_numpy(noise.uniform(chance.shape)).to(chance.device) < chance).to(chance)
    if isinstance(distribution, D.Uniform):
        low = distribution.low
        return low + (distribution.high - low) * torch.from_numpy(noise.uniform(low.shape)).to(low)
    raise InputError(
        f"Algorithm.sample cannot sample a {type(distribution).__name__}. It takes Categorical, "
        "Normal, Bernoulli and Uniform, also inside Independent or TransformedDistribution."
    )
