"""Returns, advantages and the loss of a value, as pure functions."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from alf_ddp.recording.own_kernels import linear_recurrence


def generalized_advantages(
    reward: Tensor,
    value: Tensor,
    done: Tensor,
    bootstrap_value: Tensor,
    gamma: float,
    td_lambda: float,
) -> Tensor:
    """Computes generalized advantage estimates (Schulman et al., 2016, equation 16).

        delta[t] = reward[t] + gamma * V(next observation) - value[t]
        A[t]     = delta[t] + gamma * td_lambda * A[t + 1], within an episode

    `A + value` is the TD(lambda) return. With `td_lambda = 1` that is the discounted return.

    Args:
        reward: `[T, B]`, the reward for the action at `t`.
        value: `[T, B]`, the value of the observation at `t`.
        done: `[T, B]`, True if the action at `t` was the last of its episode.
        bootstrap_value: `[T, B]`, the value of the next observation, or 0 after a termination. It
            is read only where `done` is True and at `T - 1`. Elsewhere `value[t + 1]` is used.
        gamma: the discount factor.
        td_lambda: the lambda of GAE, from 0 to 1.

    Returns:
        The advantages `A`, `[T, B]`.
    """
    shapes = [list(tensor.shape) for tensor in (reward, value, done, bootstrap_value)]
    if any(shape != shapes[0] for shape in shapes):
        raise ValueError(f"reward, value, done and bootstrap_value must be [T, B]; got {shapes}.")
    following = torch.cat([value[1:], bootstrap_value[-1:]])
    delta = reward + gamma * torch.where(done, bootstrap_value, following) - value
    decay = (~done).to(delta.dtype) * (gamma * td_lambda)
    return linear_recurrence(delta, decay, is_reversed=True)


def n_step_returns(reward: Any, terminated: Any, cut: Any, gamma: Any) -> tuple[Any, Any, Any]:
    """Computes the reward part of n-step returns (Sutton and Barto, 2018, equation 7.1).

        G = reward[0] + ... + gamma ** (k - 1) * reward[k - 1] + gamma ** k * V(observation k)

    `k` is `n`, or the number of steps up to the first that is terminated or cut. It takes
    tensors or NumPy's arrays, and gives the same kind.

    Args:
        reward: `[n, ...]`, the rewards of consecutive steps.
        terminated: `[n, ...]`, True if the step terminated its episode.
        cut: `[n, ...]`, True if the steps after this one are unknown, as after a time limit.
        gamma: the discount factor.

    Returns:
        The sum of rewards, the factor of V (0 after a termination) and `k`, each `[...]`.
    """
    if not isinstance(gamma, Tensor):
        gamma = float(gamma)  # a NumPy scalar would decide the results' dtype
    xp: Any = torch if isinstance(reward, Tensor) else np
    total, discount = reward[0], gamma * (xp.ones_like(reward[0]) * ~terminated[0])
    steps = xp.ones_like(cut[0], dtype=xp.int64)
    going = ~(terminated[0] | cut[0])
    for t in range(1, len(reward)):
        total = xp.where(going, total + discount * reward[t], total)
        discount = xp.where(going, discount * gamma * ~terminated[t], discount)
        steps += going
        going = going & ~(terminated[t] | cut[t])
    return total, discount, steps


def sequence_targets(
    reward: Tensor, discount: Tensor, next_value: Tensor, done: Tensor, n_step: int
) -> Tensor:
    """Computes n-step TD targets from sequences of single steps. All tensors are `[T, B]`.

    A target sums fewer rewards where its episode or its sequence ends.
    """
    target = reward + discount * next_value
    for _ in range(min(n_step, len(reward)) - 1):
        following = torch.where(done[:-1], next_value[:-1], target[1:])
        target = reward + discount * torch.cat([following, next_value[-1:]])
    return target


def lambda_targets(
    reward: Tensor, discount: Tensor, next_value: Tensor, done: Tensor, td_lambda: float
) -> Tensor:
    """Computes TD(lambda) targets, which stop at an episode's end. All tensors are `[T, B]`."""
    steps = zip(reward.unbind(), discount.unbind(), next_value.unbind(), done.unbind(), strict=True)
    targets: list[Tensor] = []
    for now, factor, value, is_over in reversed(list(steps)):
        if targets:
            value = torch.where(is_over, value, value + td_lambda * (targets[-1] - value))
        targets.append(now + factor * value)
    return torch.stack(targets[::-1])


def value_loss(value: Tensor, target: Tensor, huber_delta: float | None) -> Tensor:
    """Returns each entry's squared error, or its Huber loss if `huber_delta` is given.

    The Huber loss is half the squared error up to `huber_delta`, and grows linearly beyond it.
    """
    if huber_delta is None:
        return (target - value).square()
    return F.huber_loss(value, target.expand_as(value), reduction="none", delta=huber_delta)


def clipped_value_loss(
    value: Tensor, old_value: Tensor, target: Tensor, limit: float, huber_delta: float | None = None
) -> Tensor:
    """Returns a `value_loss` that stops improving once `value` is `limit` from `old_value`.

        max(loss(value), loss(clip(value, old_value - limit, old_value + limit)))

    All tensors have one shape, such as `[T, B]`, and so has the result.
    """
    clipped = old_value + (value - old_value).clamp(-limit, limit)
    return torch.maximum(
        value_loss(value, target, huber_delta), value_loss(clipped, target, huber_delta)
    )
