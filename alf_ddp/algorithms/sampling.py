"""Samples torch's distributions by transforming noise that belongs to slots."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch import distributions as D

from alf_ddp.errors import InputError
from alf_ddp.randomness import Noise
from alf_ddp.recording.tape import from_host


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


class CurrentNoise(Noise):
    """That of `drawing_from`, or else `default()`. It looks at each draw, also for a recording."""

    def __init__(self, default: Callable[[], Noise]) -> None:
        self._default = default

    def uniform(self, shape: tuple[int, ...]) -> NDArray[np.float64]:
        return self._current().uniform(shape)

    def normal(self, shape: tuple[int, ...]) -> NDArray[np.float64]:
        return self._current().normal(shape)

    def _current(self) -> Noise:
        return source().noise or self._default()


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
        return (logits + _drawn(noise.gumbel, logits)).argmax(-1)
    if isinstance(distribution, D.Normal):
        return distribution.loc + distribution.scale * _drawn(noise.normal, distribution.loc)
    if isinstance(distribution, D.Bernoulli):
        chance = distribution.probs
        return (_drawn(noise.uniform, chance, torch.float64) < chance).to(chance)
    if isinstance(distribution, D.Uniform):
        low = distribution.low
        return low + (distribution.high - low) * _drawn(noise.uniform, low)
    raise InputError(
        f"Algorithm.sample cannot sample a {type(distribution).__name__}. It takes Categorical, "
        "Normal, Bernoulli and Uniform, also inside Independent or TransformedDistribution."
    )


def _drawn(draw: Callable[[Any], Any], like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return from_host(partial(draw, tuple(like.shape)), like, dtype)
