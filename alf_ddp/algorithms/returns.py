"""Returns and advantages, as pure functions."""

import torch
from torch import Tensor


def generalized_advantages(
    reward: Tensor,
    value: Tensor,
    done: Tensor,
    bootstrap_value: Tensor,
    gamma: float,
    td_lambda: float,
) -> Tensor:
    """Generalized advantage estimates (Schulman et al., 2016, equation 16).

        delta[t] = reward[t] + gamma * V(next observation) - value[t]
        A[t]     = delta[t] + gamma * td_lambda * A[t + 1], within an episode

    `A + value` is the TD(lambda) return. With `td_lambda = 1` that is the discounted return.

    Args:
        reward: `[T, B]`, for the action at `t`.
        value: `[T, B]`, of the observation at `t`.
        done: `[T, B]`, the action at `t` was the last of its episode.
        bootstrap_value: `[T, B]`, of the next observation, 0 after a termination. It is read where
            `done` holds and at `T - 1`; elsewhere `value[t + 1]` serves.

    Returns:
        `[T, B]`.
    """
    shapes = [list(tensor.shape) for tensor in (reward, value, done, bootstrap_value)]
    if any(shape != shapes[0] for shape in shapes):
        raise ValueError(f"reward, value, done and bootstrap_value must be [T, B]; got {shapes}.")
    following = torch.cat([value[1:], bootstrap_value[-1:]])
    delta = reward + gamma * torch.where(done, bootstrap_value, following) - value
    decay = (~done).to(delta.dtype) * (gamma * td_lambda)
    advantages = [delta[-1]]
    for t in reversed(range(len(delta) - 1)):
        advantages.append(delta[t] + decay[t] * advantages[-1])
    return torch.stack(advantages[::-1])
