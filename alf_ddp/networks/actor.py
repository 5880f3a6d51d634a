"""The policy: a distribution over actions for each observation."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Independent, Normal

from alf_ddp.errors import InputError, check_positive
from alf_ddp.networks.encoding import Encoder
from alf_ddp.networks.layers import ConvParams, initialized

# Small, so that the policy starts uniform, or centred; not 0, which would stop its gradient.
_OUTPUT_GAIN = 0.01


class _CategoricalHead(nn.Module):
    def __init__(self, size: int, space: spaces.Discrete[Any]) -> None:
        super().__init__()
        self.logits = initialized(nn.Linear(size, int(space.n)), _OUTPUT_GAIN)

    def forward(self, features: Tensor) -> Distribution:
        return Categorical(logits=self.logits(features), validate_args=False)


class _NormalHead(nn.Module):
    def __init__(self, size: int, space: spaces.Box, initial_std: float) -> None:
        super().__init__()
        self.mean = initialized(nn.Linear(size, math.prod(space.shape)), _OUTPUT_GAIN)
        self.log_std = nn.Parameter(torch.full(space.shape, math.log(initial_std)))
        # Some environments write "unbounded" as the largest float.
        bounded = (np.abs(space.low) < 1e30) & (np.abs(space.high) < 1e30)
        bounded &= space.low < space.high
        low, high = np.where(bounded, space.low, -1), np.where(bounded, space.high, 1)
        self.bounded: Tensor
        self.centre: Tensor
        self.radius: Tensor
        self.register_buffer("bounded", torch.tensor(bounded))
        self.register_buffer("centre", torch.tensor((high + low) / 2, dtype=torch.float32))
        self.register_buffer("radius", torch.tensor((high - low) / 2, dtype=torch.float32))

    def forward(self, features: Tensor) -> Distribution:
        offset = self.mean(features).view(len(features), *self.log_std.shape)
        # Beyond the box all samples are clipped alike, and nothing would bring the mean back.
        offset = torch.where(self.bounded, offset.tanh(), offset)
        normal = Normal(
            self.centre + self.radius * offset,
            self.radius * self.log_std.exp(),
            validate_args=False,
        )
        return Independent(normal, self.log_std.dim(), validate_args=False)


class ActorDistributionNetwork(nn.Module):
    """A categorical policy for `Discrete` actions, and a diagonal normal one for `Box` actions.

    The mean stays inside the box, but a sample may not. The environment gets it clipped, while
    learning uses the sample itself, whose probability is known.

    Args:
        conv_layer_params, fc_layer_params, activation: as in `EncodingNetwork`.
        initial_std: the normal's first deviation, in units of half the box's width.
    """

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        conv_layer_params: ConvParams | None = None,
        fc_layer_params: Sequence[int] | None = (64, 64),
        activation: str = "relu",
        initial_std: float = 0.5,
    ) -> None:
        super().__init__()
        check_positive("ActorDistributionNetwork.initial_std", initial_std)
        self.body = Encoder(observation_space, conv_layer_params, fc_layer_params, activation)
        self.head: nn.Module
        if isinstance(action_space, spaces.Discrete):
            self.head = _CategoricalHead(self.body.size, action_space)
        elif isinstance(action_space, spaces.Box) and np.issubdtype(
            action_space.dtype, np.floating
        ):
            self.head = _NormalHead(self.body.size, action_space, initial_std)
        else:
            raise InputError(
                f"ActorDistributionNetwork cannot choose actions in {action_space}. "
                "It takes Discrete actions, or a Box of floats."
            )

    def forward(self, observation: Any, state: Any = ()) -> tuple[Distribution, Any]:
        """Observations `[B, ...]` to a distribution with the batch shape `[B]`."""
        return self.head(self.body(observation)), state
