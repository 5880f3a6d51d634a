"""An encoder that an off-policy algorithm's actor and critics share."""

from collections.abc import Callable
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor, nn

from alf_ddp.common.nests import map_tensors
from alf_ddp.networks.roles import make_network
from alf_ddp.recording import recordable


@recordable(parts=False)
class SharedEncoder(nn.Module):
    """An encoder that the actor and the critics of an off-policy algorithm share.

    As in DrQ-v2, only the critics' loss trains it, and it has no target copy.

    Args:
        setting: the name of the setting that chose `ctor`, for error messages.
        ctor: makes the network, such as `EncodingNetwork`. With None, observations pass unchanged.

    Attributes:
        output_space: the observation space for which to build the actor and the critics.
    """

    def __init__(
        self, setting: str, ctor: Callable[..., nn.Module] | None, observation_space: Space[Any]
    ) -> None:
        super().__init__()
        self.network, self.output_space = None, observation_space
        if ctor is not None:
            self.network = make_network(
                setting, "encoder", ctor, observation_space, may_be_recurrent=False
            )
            self.output_space = self.network.output_space

    def forward(self, observation: Any) -> Any:
        """Maps observations `[B, ...]` to features `[B, ...]`."""
        return observation if self.network is None else self.network(observation, ())[0]

    def for_learning(self, observation: Any, next_observation: Any) -> tuple[Any, Any, Any]:
        """Returns three batches of features, each `[B, ...]`, for a training step.

        They are the features of `observation` with gradients (for the critics' loss), the same
        features detached (for the actor's loss), and the features of `next_observation` without
        gradients.
        """
        if self.network is None:
            return observation, observation, next_observation
        features = self(observation)
        with torch.no_grad():
            return features, map_tensors(Tensor.detach, features), self(next_observation)
