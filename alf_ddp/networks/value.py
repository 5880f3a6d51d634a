"""The state-value function."""

from collections.abc import Sequence
from typing import Any

from gymnasium import Space
from torch import Tensor, nn

from alf_ddp.networks.encoding import Encoder
from alf_ddp.networks.layers import ConvParams, initialized


class ValueNetwork(nn.Module):
    """Estimates the return from an observation. The arguments are those of `EncodingNetwork`."""

    def __init__(
        self,
        observation_space: Space[Any],
        conv_layer_params: ConvParams | None = None,
        fc_layer_params: Sequence[int] | None = (64, 64),
        activation: str = "relu",
    ) -> None:
        super().__init__()
        self.body = Encoder(observation_space, conv_layer_params, fc_layer_params, activation)
        self.head = initialized(nn.Linear(self.body.size, 1), gain=0.1)

    def forward(self, observation: Any, state: Any = ()) -> tuple[Tensor, Any]:
        """Observations `[B, ...]` to values `[B]`."""
        return self.head(self.body(observation)).squeeze(-1), state
