"""Rewards for exploring that any algorithm can take, and one of them: RND (Burda et al., 2019)."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from alf_ddp.common.nests import map_tensors, tensors_in
from alf_ddp.common.validation import Count, check_arguments
from alf_ddp.distributed import global_moments, update_once
from alf_ddp.environments.nested_spaces import build_nest, leaf_at, leaves, split_mask
from alf_ddp.errors import InputError
from alf_ddp.networks.encoding import Encoder, chosen_parts
from alf_ddp.networks.layers import ConvParams, using_weight_init
from alf_ddp.optim.optimizers import Optimizer
from alf_ddp.optim.schedules import LinearSchedule, Scheduled, value_at
from alf_ddp.optim.targets import target_copy
from alf_ddp.recording import recordable, varying

_INPUT_CLIP = 5
_RECENT_STEPS = 1000  # the error's statistics cover about this many of the latest steps
_FADING_WEIGHT = LinearSchedule(start=0.5, end=0.0, fraction=0.5)


class RewardBonus(nn.Module):
    """The base class of exploration bonuses, which are added to the environment's rewards.

    `TrainerConfig.reward_bonus` creates the bonus from the observation space. Each method receives
    observations `[B, ...]` as the algorithm sees them, but without any action mask. The space
    describes those observations. So with `TrainerConfig.normalize_observations`, a floating-point
    part has the bounds of standardized values, and not the environment's bounds.

    Args:
        weight: the factor by which the bonus is multiplied, as a number or a schedule.
        optimizer: the optimizer for the bonus's parameters. None uses the settings of the
            algorithm's main optimizer.
    """

    def __init__(self, weight: Scheduled = 1.0, optimizer: Optimizer | None = None) -> None:
        super().__init__()
        check_arguments(type(self).__name__, RewardBonus.__init__, locals())
        self.weight, self.optimizer = weight, optimizer

    def forward(self, observation: Any) -> Tensor:
        """Returns the bonus `[B]` for the steps that begin at these observations."""
        raise NotImplementedError(f"{type(self).__name__} must define forward.")

    def calc_loss(self, observation: Any) -> Tensor | None:
        """Returns the loss `[B]` that trains the bonus, or None if the bonus learns nothing.

        The trainer calls this method on each of the algorithm's minibatches.
        """
        return None

    def observe(self, observation: Any) -> None:
        """Receives each unroll's observations, to update statistics as `Algorithm.observe` does."""


def bonus_of(algorithm: nn.Module) -> RewardBonus | None:
    bonus = getattr(algorithm, "reward_bonus", None)
    return bonus if isinstance(bonus, RewardBonus) else None


def weighted_bonus(algorithm: Any, observation: Any) -> Tensor:
    """The algorithm's bonus `[T, B]`, with the weight that the run's progress gives."""
    bonus = algorithm.reward_bonus
    values = _by_step(bonus, "forward", bonus(as_rows(observation)), observation)
    if not callable(bonus.weight):
        return bonus.weight * values
    return varying(lambda: value_at(bonus.weight, algorithm.progress)) * values


def bonus_loss(bonus: RewardBonus, observation: Any) -> Tensor | None:
    """`[T, B]`, or None for a bonus that learns nothing."""
    loss = bonus.calc_loss(as_rows(observation))
    return None if loss is None else _by_step(bonus, "calc_loss", loss, observation)


def _by_step(bonus: RewardBonus, method: str, values: object, observation: Any) -> Tensor:
    steps, slots = tensors_in(observation)[0].shape[:2]
    if not isinstance(values, Tensor) or values.shape != (steps * slots,):
        found = list(values.shape) if isinstance(values, Tensor) else type(values).__name__
        raise InputError(
            f"{type(bonus).__name__}.{method} must give one number for each observation: a tensor "
            f"of the shape [{steps * slots}], and not {found}."
        )
    return values.view(steps, slots)


@recordable(parts=False)
class _Whitening(nn.Module):
    """Standardizes values `[B, ...]` by the mean and the variance of all that it was shown."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.count: Tensor
        self.mean: Tensor
        self.variance: Tensor
        self.register_buffer("count", torch.zeros((), dtype=torch.long))
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("variance", torch.ones(shape))

    def forward(self, values: Tensor) -> Tensor:
        scaled = (values - self.mean) * (self.variance + 1e-8).rsqrt()
        return scaled.clamp(-_INPUT_CLIP, _INPUT_CLIP)

    def observe(self, values: Tensor) -> None:
        mean, variance, count = global_moments(values)

        def merge() -> None:
            self.count += count.long()
            share, shift = count / self.count.clamp(min=1), mean - self.mean
            self.mean += share * shift
            self.variance.lerp_(variance + (1 - share) * shift.square(), share)

        update_once(merge)


@recordable(parts=False)
class RandomNetworkDistillation(RewardBonus):
    """Random network distillation (RND), an exploration bonus for novel observations.

    A predictor network learns to match the output of a fixed, random network. The bonus is the
    predictor's error minus the recent mean error, divided by the recent root mean square of the
    error. So the bonus is positive in novel states, and between -1 and 0 in familiar ones. A bonus
    that was always positive would teach the policy to avoid whatever ends an episode, including a
    goal.

    Args:
        weight: the factor by which the bonus is multiplied. By default it falls from 0.5 to 0 over
            the first half of the run, so that the final policy is trained on the task's own rewards
            alone.
        conv_layer_params, fc_layer_params, observation_keys: the settings of both networks, as for
            `EncodingNetwork`.
        output_size: the number of outputs of each network.
    """

    def __init__(
        self,
        observation_space: Space[Any],
        weight: Scheduled = _FADING_WEIGHT,
        conv_layer_params: ConvParams | None = None,
        fc_layer_params: Sequence[int] = (64, 64),
        output_size: Count = 32,
        observation_keys: Sequence[str] | None = None,
        optimizer: Optimizer | None = None,
    ) -> None:
        super().__init__(weight, optimizer)
        name = "RandomNetworkDistillation"
        check_arguments(name, RandomNetworkDistillation.__init__, locals())
        self._space = space = chosen_parts(name, observation_space, observation_keys)
        # The random network cannot adapt to its inputs' scale. Pixels are scaled by the networks.
        floats = {path: x for path, x in leaves(space) if np.dtype(x.dtype).kind == "f"}
        self._float_paths = list(floats)
        self.whitening = nn.ModuleList(_Whitening(part.shape or ()) for part in floats.values())
        with using_weight_init("he"):  # torch's own would make the random network almost constant
            self.body = Encoder(space, conv_layer_params, fc_layer_params, "relu")
            self.random_body = target_copy(
                Encoder(space, conv_layer_params, fc_layer_params, "relu")
            )
        self.head = nn.Linear(self.body.size, output_size)
        self.random_head = target_copy(nn.Linear(self.body.size, output_size))
        self.moments: Tensor  # the error's mean and its mean square; 0 until the first unroll
        self.register_buffer("moments", torch.zeros(2))

    def forward(self, observation: Any) -> Tensor:
        mean, square = self.moments
        return (self.calc_loss(observation) - mean) * (square + 1e-24).rsqrt()

    def calc_loss(self, observation: Any) -> Tensor:
        whitened = {
            path: whiten(leaf_at(observation, path))
            for path, whiten in zip(self._float_paths, self.whitening, strict=True)
        }
        inputs = build_nest(self._space, lambda at, _: whitened.get(at, leaf_at(observation, at)))
        predicted = self.head(self.body(inputs, ())[0])
        return (predicted - self.random_head(self.random_body(inputs, ())[0])).square().mean(1)

    def observe(self, observation: Any) -> None:
        for path, whitening in zip(self._float_paths, self.whitening, strict=True):
            whitening.observe(leaf_at(observation, path))  # type: ignore[operator]
        error = self.calc_loss(observation)
        latest, _, steps = global_moments(torch.stack([error, error.square()], 1))
        share = torch.where(self.moments[1] == 0, 1, (steps / _RECENT_STEPS).clamp(max=1))
        update_once(lambda: self.moments.lerp_(latest, share))


def as_rows(observation: Any) -> Any:
    """From `[T, B, ...]` to the `[T * B, ...]` that a bonus takes, without any action mask."""
    return map_tensors(lambda x: x.flatten(0, 1), split_mask(observation)[0])
