"""Scales observations and rewards by statistics of all the data that all workers have seen."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import repeat, zip_longest
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box
from torch import Tensor, nn

from alf_ddp.distributed.presence import counting_only
from alf_ddp.environments import TimeStep
from alf_ddp.environments.action_masks import KEY as MASK_KEY
from alf_ddp.environments.nested_spaces import (
    MaskedSpace,
    Path,
    build_nest,
    leaf_at,
    leaves,
    map_leaves,
    own_path,
    own_space,
)
from alf_ddp.errors import InputError, NotFinite
from alf_ddp.recording import branch, recordable
from alf_ddp.recording.own_kernels import linear_recurrence
from alf_ddp.recording.tape import current_tape, writing_state

Sum = Callable[[Sequence[Tensor], str], Tensor]  # of each block's tensor, over all workers

NOT_FINITE = "an observation or a reward is not finite"

_CLIP = 10
_EPSILON = 1e-8


class Seen(NamedTuple):
    """Steps for the normalizers' update, each `[T, B, ...]`. See `Normalizers.needed`.

    Attributes:
        present: which of them belong to an agent that was there; None for all.
    """

    observation: tuple[Tensor, ...]
    reward: Tensor
    done: Tensor
    present: Tensor | None = None


@recordable(parts=False)
class Moments(nn.Module):
    """A running mean and variance in float64. They are the same on all workers."""

    def __init__(self, shape: tuple[int, ...], clip: float | None = _CLIP) -> None:
        super().__init__()
        self._clip = clip
        self.count: Tensor
        self.mean: Tensor
        self.variance: Tensor
        self.register_buffer("count", torch.zeros((), dtype=torch.long))
        self.register_buffer("mean", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("variance", torch.ones(shape, dtype=torch.float64))

    def scale(self, values: Tensor) -> Tensor:
        scaled = values * (self.variance + _EPSILON).rsqrt().to(values.dtype)
        return scaled if self._clip is None else scaled.clamp(-self._clip, self._clip)

    def is_clipped(self, values: Tensor) -> Tensor:
        """For each of `values`, whether `scale` cuts it short."""
        limit = math.inf if self._clip is None else self._clip
        return values.abs() > limit * (self.variance + _EPSILON).sqrt()

    def standardize(self, values: Tensor) -> Tensor:
        return self.scale(values - self.mean.to(values.dtype))

    def sums(self, values: Tensor, present: Tensor | None = None) -> Tensor:
        """Returns the count, sum and sum of squares of `values`, `[N, ...]`, to add up over
        workers.

        The values are first centred on the current mean, to avoid losing precision.

        Args:
            present: `[N]`, which of the values count; None for all.
        """
        offsets = (values.double() - self.mean).reshape(len(values), -1)
        if present is None:
            count = offsets.new_full((1,), len(values))
        else:
            count = present.double().sum(0, keepdim=True)
            offsets = torch.where(present[:, None], offsets, 0)
        return torch.cat([count, offsets.sum(0), offsets.square().sum(0)])

    def add(self, sums: Tensor) -> None:
        total, squares = sums[1:].view(2, *self.mean.shape)
        squares = squares + self.count * self.variance
        self.count += sums[0].long()
        count = self.count.clamp(min=1)  # it stays 0 until one of a group's agents has appeared
        shift = total / count
        self.mean += shift
        variance = (squares / count - shift.square()).clamp(min=0)
        self.variance.copy_(torch.where(self.count > 0, variance, self.variance))


def update_moments(
    moments: list[Moments], sum_parts: Sum, *blocks: list[Tensor], present: Sequence[Tensor] = ()
) -> Tensor:
    """Adds all workers' samples in one exchange, and gives whether they were finite.

    Every worker calls this.

    Args:
        blocks: one list for each of this worker's blocks, with samples `[N, ...]` for each of
            `moments`.
        present: for each of `blocks`, which of its samples count, `[N]`. Without it, all do.
    """

    def merged() -> tuple[Tensor, ...]:
        parts = [
            list(map(Moments.sums, moments, samples, repeat(mask)))
            for samples, mask in zip_longest(blocks, present)
        ]
        sums = sum_parts([torch.cat(each) for each in parts], "the normalizers' statistics")
        # A recording cannot raise, and a GPU would have to be waited for. The caller raises then,
        # and the run ends before anything is saved.
        if sums.is_cpu and not (current_tape() or sums.isfinite().all()):
            raise NotFinite(NOT_FINITE)
        return sums.split([len(part) for part in parts[0]])

    # The first update has no mean to centre on, so an extra pass finds one. On a GPU that pass
    # always runs, because reading `count` would cost more than the pass.
    if not moments[0].count.is_cpu or branch(lambda: not moments[0].count):
        for each, sums in zip(moments, merged(), strict=True):
            shift = sums[1:].view(2, *each.mean.shape)[0] / sums[0].clamp(min=1)
            each.mean += torch.where(each.count == 0, shift, 0)
    for each, sums in zip(moments, merged(), strict=True):
        each.add(sums)
    return torch.cat([each.variance.flatten() for each in moments]).isfinite().all()


def _is_standardized(observation_space: Space[Any], path: Path, part: Space[Any]) -> bool:
    is_masked = isinstance(observation_space, MaskedSpace)
    mask = own_path(observation_space, MASK_KEY) if is_masked else None
    return np.dtype(part.dtype).kind == "f" and path[:2] != mask


def standardized_space(observation_space: Space[Any], clip: float | None) -> Space[Any]:
    """Returns the space of the observations after `Normalizers`, without any action mask."""
    bound = np.inf if clip is None else clip

    def standardized(path: Path, part: Any) -> Space[Any]:
        if not _is_standardized(observation_space, own_path(observation_space, *path), part):
            return part
        return Box(low=-bound, high=bound, shape=part.shape, dtype=part.dtype)

    return map_leaves(own_space(observation_space), standardized)


@recordable(parts=False)
class Normalizers(nn.Module):
    """Standardizes floating-point observations, and divides rewards by the returns' deviation.

    The statistics change only in `update`. `open_returns`, `[B]`, are the open episodes' returns.
    They belong to slots, so whoever has the slots sets them before the first `update`.

    Args:
        observation_space: None to leave observations as they are.
        gamma: the discount of the returns; None to leave rewards as they are.
        pooled_keys: parts of a `Dict` that each get the statistics of them all.
    """

    def __init__(
        self,
        observation_space: Space[Any] | None = None,
        gamma: float | None = None,
        observation_clip: float | None = _CLIP,
        pooled_keys: Sequence[str] = (),
        reward_clip: float | None = _CLIP,
    ) -> None:
        super().__init__()
        self._gamma, self._pooled = gamma, []
        floats = {}
        if observation_space is not None:
            floats = {
                path: Moments(leaf.shape or (), observation_clip)
                for path, leaf in leaves(observation_space)
                if _is_standardized(observation_space, path, leaf)
            }
            pooled = [own_path(observation_space, key) for key in pooled_keys]
            self._pooled = pooled if floats.keys() >= set(pooled) else []
            if not floats:
                raise InputError(
                    "normalize_observations needs floating-point observations, and this "
                    "environment has none. Set it to False: the networks scale images themselves."
                )
        self._by_path = floats
        self._build = None if observation_space is None else partial(build_nest, observation_space)
        self.observations = nn.ModuleList(floats.values())
        self.returns = None if gamma is None else Moments((), reward_clip)
        self.open_returns = torch.zeros(0, dtype=torch.float64)

    def statistics_of(self, path: tuple[Any, ...]) -> Moments | None:
        """Those of a part of the observation; None if it is not normalized."""
        return self._by_path.get(path)

    def observation(self, observation: Any) -> Any:
        """A nest of `[..., *shape]`, normalized."""
        if self._build is None:
            return observation

        def normalized(path: tuple[Any, ...], _: object) -> Tensor:
            leaf = leaf_at(observation, path)
            return self._by_path[path].standardize(leaf) if path in self._by_path else leaf

        return self._build(normalized)

    def reward(self, reward: Tensor) -> Tensor:
        return reward if self.returns is None else self.returns.scale(reward)

    def time_step(self, time_step: TimeStep) -> TimeStep:
        if self._build is None:
            return time_step
        observation = following = self.observation(time_step.observation)
        if time_step.next_observation is not time_step.observation:
            following = self.observation(time_step.next_observation)
        return time_step._replace(observation=observation, next_observation=following)

    @property
    def is_active(self) -> bool:
        return bool(self._by_path) or self._gamma is not None

    def needed(self, observation: Any) -> Any:
        """What `Seen` must have of an observation."""
        return tuple(leaf_at(observation, path) for path in self._by_path)

    def update(
        self,
        seen: Seen,
        blocks: Sequence[slice],
        sum_parts: Sum,
        report: Callable[[str, Tensor], None],
    ) -> Tensor:
        """Updates the statistics, and returns whether all workers' values were finite.

        Args:
            blocks: the rows of each of this worker's blocks.
            report: is told which of the rewards are clipped.
        """
        moments = list(self._by_path.values())
        parts = dict(zip(self._by_path, seen.observation, strict=True))
        columns = [
            torch.cat([parts[each] for each in self._pooled]) if path in self._pooled else part
            for path, part in parts.items()
        ]
        with writing_state():
            if self.returns is not None:
                moments.append(self.returns)
                columns.append(self._discounted(seen))
            samples = [[x[:, rows].flatten(0, 1) for x in columns] for rows in blocks]
            present = [] if seen.present is None else [seen.present[:, x].flatten() for x in blocks]
            is_finite = update_moments(moments, sum_parts, *samples, present=present)
        if self.returns is not None:
            with counting_only(seen.present):
                report("reward_clip_fraction", self.returns.is_clipped(seen.reward))
        return is_finite

    def _discounted(self, seen: Seen) -> Tensor:
        """The open episodes' returns after each reward, `[T, B]`, in float64."""
        reward, done = seen.reward.double(), seen.done
        gamma = torch.full_like(reward, self._gamma or 0)
        if seen.present is not None:  # an absent step leaves the return as it is
            gamma, done = torch.where(seen.present, gamma, 1), done & seen.present
        goes_on = (~done).double()
        rewards = torch.cat([reward[:1] + gamma[:1] * self.open_returns, reward[1:]])
        returns = linear_recurrence(rewards, gamma * torch.cat([goes_on[:1], goes_on[:-1]]))
        self.open_returns.copy_(returns[-1].masked_fill(done[-1], 0))
        return returns
