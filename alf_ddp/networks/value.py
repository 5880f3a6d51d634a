"""Value functions: of an observation, of an observation and an action, and of every action."""

from collections.abc import Sequence
from typing import Any

from gymnasium import Space, spaces
from torch import Tensor, nn

from alf_ddp.common.validation import check_arguments
from alf_ddp.environments.nested_spaces import split_mask
from alf_ddp.errors import InputError
from alf_ddp.networks.action_box import ActionBox, is_continuous
from alf_ddp.networks.encoding import Encoder, chosen_parts
from alf_ddp.networks.layers import ConvParams, Normalization, initialized
from alf_ddp.networks.masking import masked
from alf_ddp.recording import recordable

_OUTPUT_GAIN = 0.1


@recordable(parts=False)
class ValueNetwork(nn.Module):
    """A state-value function V(s). The arguments are those of `EncodingNetwork`."""

    def __init__(
        self,
        observation_space: Space[Any],
        conv_layer_params: ConvParams | None = None,
        fc_layer_params: Sequence[int] | None = (64, 64),
        activation: str = "relu",
        lstm_hidden_size: int | None = None,
        gru_hidden_size: int | None = None,
        output_fc_layer_params: Sequence[int] = (),
        observation_keys: Sequence[str] | None = None,
        normalization: Normalization = None,
        residual_layer_params: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        self.body = Encoder(
            space=chosen_parts(
                "ValueNetwork", observation_space, observation_keys, reads_state=True
            ),
            conv_layer_params=conv_layer_params,
            fc_layer_params=fc_layer_params,
            activation=activation,
            lstm_hidden_size=lstm_hidden_size,
            gru_hidden_size=gru_hidden_size,
            output_fc_layer_params=output_fc_layer_params,
            normalization=normalization,
            residual_layer_params=residual_layer_params,
        )
        self.head = initialized(nn.Linear(self.body.size, 1), _OUTPUT_GAIN)

    def initial_state(self, batch_size: int) -> Any:
        return self.body.initial_state(batch_size)

    def forward(self, observation: Any, state: Any = ()) -> tuple[Tensor, Any]:
        """Maps observations `[B, ...]` to values `[B]`, and a new state."""
        features, state = self.body(observation, state)
        return self.head(features).squeeze(-1), state


@recordable(parts=False)
class CriticNetwork(nn.Module):
    """An action-value function Q(s, a) for continuous actions.

    The action is scaled to [-1, 1], and joins the observation's features before the dense layers.
    The other arguments are those of `EncodingNetwork`.
    """

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        conv_layer_params: ConvParams | None = None,
        fc_layer_params: Sequence[int] | None = (64, 64),
        activation: str = "relu",
        lstm_hidden_size: int | None = None,
        gru_hidden_size: int | None = None,
        output_fc_layer_params: Sequence[int] = (),
        observation_keys: Sequence[str] | None = None,
        normalization: Normalization = None,
        residual_layer_params: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        if not (isinstance(action_space, spaces.Box) and is_continuous(action_space)):
            raise InputError(
                f"CriticNetwork takes a Box of floats as actions, not {action_space}. "
                "For Discrete actions, use QNetwork."
            )
        self.box = ActionBox(action_space)
        observed = chosen_parts(
            "CriticNetwork", observation_space, observation_keys, reads_state=True
        )
        self.body = Encoder(
            space=spaces.Tuple((observed, spaces.Box(-1, 1, (action_space.low.size,)))),
            conv_layer_params=conv_layer_params,
            fc_layer_params=fc_layer_params,
            activation=activation,
            lstm_hidden_size=lstm_hidden_size,
            gru_hidden_size=gru_hidden_size,
            output_fc_layer_params=output_fc_layer_params,
            normalization=normalization,
            residual_layer_params=residual_layer_params,
        )
        self.head = initialized(nn.Linear(self.body.size, 1), _OUTPUT_GAIN)

    def initial_state(self, batch_size: int) -> Any:
        return self.body.initial_state(batch_size)

    def forward(self, inputs: tuple[Any, Tensor], state: Any = ()) -> tuple[Tensor, Any]:
        """Maps a pair `(observations, actions)`, each `[B, ...]`, to values `[B]` and a state."""
        observation, action = inputs
        features, state = self.body((observation, self.box.to_unit(action)), state)
        return self.head(features).squeeze(-1), state


@recordable(parts=False)
class QNetwork(nn.Module):
    """An action-value function for discrete actions, with one output for each action.

    Args:
        dueling: whether to compute Q as a state value plus advantages of mean 0, both from the same
            features (Wang et al., 2016).

    The other arguments are those of `EncodingNetwork`.
    """

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        conv_layer_params: ConvParams | None = None,
        fc_layer_params: Sequence[int] | None = (64, 64),
        activation: str = "relu",
        dueling: bool = False,
        lstm_hidden_size: int | None = None,
        gru_hidden_size: int | None = None,
        output_fc_layer_params: Sequence[int] = (),
        observation_keys: Sequence[str] | None = None,
        normalization: Normalization = None,
        residual_layer_params: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        check_arguments("QNetwork", QNetwork.__init__, locals())
        if not isinstance(action_space, spaces.Discrete):
            raise InputError(
                f"QNetwork takes Discrete actions, not {action_space}. "
                "For a Box, use CriticNetwork."
            )
        self.body = Encoder(
            space=chosen_parts("QNetwork", observation_space, observation_keys),
            conv_layer_params=conv_layer_params,
            fc_layer_params=fc_layer_params,
            activation=activation,
            lstm_hidden_size=lstm_hidden_size,
            gru_hidden_size=gru_hidden_size,
            output_fc_layer_params=output_fc_layer_params,
            normalization=normalization,
            residual_layer_params=residual_layer_params,
        )
        self.head = initialized(nn.Linear(self.body.size, int(action_space.n)), _OUTPUT_GAIN)
        self.value = initialized(nn.Linear(self.body.size, 1), _OUTPUT_GAIN) if dueling else None

    def initial_state(self, batch_size: int) -> Any:
        return self.body.initial_state(batch_size)

    def forward(self, observation: Any, state: Any = ()) -> tuple[Tensor, Any]:
        """Maps observations `[B, ...]` to Q-values `[B, A]`, and a new state."""
        features, state = self.body(observation, state)
        values = self.head(features)
        if self.value is not None:
            values = self.value(features) + values - values.mean(1, keepdim=True)
        return masked(values, split_mask(observation)[1]), state
