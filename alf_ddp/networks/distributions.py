"""What algorithms ask of a policy: a sample from given noise, its mode, and its probabilities."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch import distributions as D
from torch.distributions.utils import lazy_property
from torch.nn import functional as F

from alf_ddp.common.torch_internals import set_normalized_logits, tree_map
from alf_ddp.environments.nested_spaces import Path, leaf_at
from alf_ddp.errors import InputError


class Categorical(D.Categorical):
    """A quicker `Categorical` of `logits`, `[B, ..., A]`.

    On a small batch, building torch's own takes longer than running the network.
    """

    def __init__(self, logits: Tensor) -> None:
        set_normalized_logits(self, logits.log_softmax(-1))
        D.Distribution.__init__(self, logits.shape[:-1], validate_args=False)

    @lazy_property
    def probs(self) -> Tensor:
        return self.logits.exp()

    def expand(self, batch_shape: Any, _instance: Any = None) -> "Categorical":
        return Categorical(self.logits.expand(*batch_shape, self.logits.shape[-1]))


class StructuredDistribution(D.Distribution):
    """A policy for `Dict` or `Tuple` actions, whose parts are drawn independently.

    Its samples and its mode are nested as `parts` is. Its log-probability and its entropy are the
    sums of those of the parts.

    Args:
        parts: dicts and tuples with the structure of the action space. Each leaf is a distribution
            with the batch shape `[B]`, as in `{"move": Categorical(...), "aim": Independent(...)}`.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}

    def __init__(self, parts: Any) -> None:
        self.parts, self.by_path = parts, dict(_with_paths(parts))
        shapes: list[Any] = [getattr(x, "batch_shape", None) for x in self.by_path.values()]
        if not shapes or any(shape is None or shape != shapes[0] for shape in shapes):
            raise InputError(
                "Each part of a StructuredDistribution must be a distribution with the batch "
                "shape [B]. If a part has several dimensions, wrap it in "
                "torch.distributions.Independent."
            )
        super().__init__(shapes[0], validate_args=False)

    def map(self, function: Callable[[Path, D.Distribution], Any]) -> Any:
        """Returns `function(path, part)` for each part, nested in the same way as the parts."""
        results = (function(path, part) for path, part in self.by_path.items())
        return tree_map(lambda _: next(results), self.parts)

    def sample(self, sample_shape: Any = ()) -> Any:
        return self.map(lambda _, part: part.sample(sample_shape))

    @property
    def mode(self) -> Any:
        return self.map(lambda _, part: mode(part))

    def log_prob(self, value: Any) -> Tensor:
        return _total(log_prob(x, leaf_at(value, path)) for path, x in self.by_path.items())

    def entropy(self) -> Tensor:
        return _total(part.entropy() for part in self.by_path.values())


def _with_paths(nest: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if isinstance(nest, dict | tuple | list):
        for key, member in nest.items() if isinstance(nest, dict) else enumerate(nest):
            yield from _with_paths(member, (*path, key))
    else:
        yield path, nest


def _total(terms: Iterable[Tensor]) -> Tensor:
    return reduce(torch.add, terms)


def epsilon_greedy(values: Tensor, epsilon: Any, action_mask: Tensor | None) -> Categorical:
    """Returns the epsilon-greedy distribution over actions.

    Args:
        values: the value of each action, `[B, A]`. Illegal actions must already be masked.
        epsilon: the probability of a uniformly random legal action, in place of the best one.
        action_mask: `[B, A]`, True for legal actions. None means that all actions are legal.
    """
    is_best = torch.zeros_like(values).scatter_(1, values.argmax(1, keepdim=True), 1)
    if action_mask is None:
        at_random = epsilon / values.shape[1]
    else:
        legal = action_mask.to(values.dtype)
        at_random = epsilon * legal / legal.sum(1, keepdim=True)
    return Categorical((at_random + (1 - epsilon) * is_best).log())


def mode(policy: D.Distribution) -> Any:
    """Returns the greedy action `[B, ...]` of a policy.

    For a squashed policy, that is the mode of the base distribution, passed through the transforms.
    """
    if isinstance(policy, D.Independent):
        return mode(policy.base_dist)
    if isinstance(policy, D.TransformedDistribution):
        return _transformed(mode(policy.base_dist), policy)
    return policy.mode


def log_prob(policy: D.Distribution, action: Any) -> Tensor:
    """Returns the log-probability `[B]`, which stays finite where tanh has saturated."""
    squashed, dims = _inner(policy)
    if not isinstance(squashed, D.TransformedDistribution):
        return policy.log_prob(action)
    limit = 1 - torch.finfo(action.dtype).eps
    for transform in reversed(_steps(squashed.transforms)):
        is_tanh = isinstance(transform, D.TanhTransform)
        action = action.clamp(-limit, limit).atanh() if is_tanh else transform.inv(action)
    rows = squashed.batch_shape[: len(squashed.batch_shape) - dims]
    base = squashed.base_dist.log_prob(action)
    return _per_row(base, rows) - _log_slope(action, squashed, rows)


def entropy(policy: D.Distribution, draw: Callable[[D.Distribution], Tensor]) -> Tensor:
    """Returns the entropy `[B]`. For a squashed policy, one sample from `draw` estimates it."""
    if isinstance(policy, StructuredDistribution):
        return _total(entropy(part, draw) for part in policy.by_path.values())
    squashed, dims = _inner(policy)
    if not isinstance(squashed, D.TransformedDistribution):
        return policy.entropy()
    rows = squashed.batch_shape[: len(squashed.batch_shape) - dims]
    base = squashed.base_dist
    return _per_row(base.entropy(), rows) + _log_slope(draw(base), squashed, rows)


def deviation(policy: D.Distribution) -> Tensor | None:
    """Returns a normal policy's standard deviation `[B, ...]` before squashing, or else None."""
    while isinstance(policy, D.Independent | D.TransformedDistribution):
        policy = policy.base_dist
    return policy.scale if isinstance(policy, D.Normal) else None


def tanh_log_slope(sample: Tensor) -> Tensor:
    """Returns the log-determinant `[B]` of tanh's Jacobian at `sample`, `[B, ...]`.

    That is the sum of `log(1 - tanh(sample)²)` over each row. Subtract it from the sample's
    log-probability to get that of the squashed action. It stays finite where tanh saturates.
    """
    log_slope = 2 * (math.log(2) - sample - F.softplus(-2 * sample))
    return log_slope.reshape(sample.shape[0], -1).sum(1)


def _inner(policy: D.Distribution) -> tuple[D.Distribution, int]:
    """The distribution within any `Independent`, and how many dimensions those have joined."""
    dims = 0
    while isinstance(policy, D.Independent):
        policy, dims = policy.base_dist, dims + policy.reinterpreted_batch_ndims
    return policy, dims


def _steps(transforms: Sequence[D.Transform]) -> list[D.Transform]:
    nested = [_steps(x.parts) if isinstance(x, D.ComposeTransform) else [x] for x in transforms]
    return [step for steps in nested for step in steps]


def _transformed(value: Tensor, policy: D.TransformedDistribution) -> Tensor:
    for transform in policy.transforms:
        value = transform(value)
    return value


def _log_slope(value: Tensor, policy: D.TransformedDistribution, rows: torch.Size) -> Tensor:
    """`[*rows]`: the logarithm of how much the transforms stretch the base's `value`."""
    total = value.new_zeros(rows)
    for transform in _steps(policy.transforms):
        result = transform(value)
        total = total + _per_row(transform.log_abs_det_jacobian(value, result), rows)
        value = result
    return total


def _per_row(values: Tensor, rows: torch.Size) -> Tensor:
    return values.reshape(*rows, -1).sum(-1)


def sample(distribution: D.Distribution, drawn: Callable[..., Tensor]) -> Tensor:
    """One sample `[B, ...]`. A continuous one is reparameterised: it carries gradients.

    Args:
        drawn: `drawn(kind, like, dtype=None)` gives noise of that kind, shaped as `like`.
    """
    if isinstance(distribution, D.Independent):
        return sample(distribution.base_dist, drawn)
    if isinstance(distribution, D.TransformedDistribution):
        return _transformed(sample(distribution.base_dist, drawn), distribution)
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
        "Normal, Bernoulli and Uniform, also inside Independent, TransformedDistribution "
        "or StructuredDistribution."
    )
