"""The policy: a distribution over actions for each observation."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
import torch
from gymnasium import Space, spaces
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.distributions import Distribution, Independent, Normal

from alf_ddp.common.validation import Positive, check_arguments
from alf_ddp.environments.action_masks import PartLayout
from alf_ddp.environments.actions import action_counts
from alf_ddp.environments.nested_spaces import build_nest, is_nested, leaves, split_mask
from alf_ddp.errors import InputError
from alf_ddp.networks.action_box import ActionBox, is_continuous
from alf_ddp.networks.distributions import Categorical, StructuredDistribution
from alf_ddp.networks.encoding import Encoder, chosen_parts
from alf_ddp.networks.layers import ConvParams, Normalization, initialized
from alf_ddp.networks.masking import masked
from alf_ddp.recording import recordable

# Small, so that the policy starts uniform, or centred; not 0, which would stop its gradient.
_OUTPUT_GAIN = 0.01
_STD = 0.5
_LOG_STD_RANGE = (-20, 2)
_LEAST_STD = 1e-6


@recordable(parts=False)
class _CategoricalHead(nn.Module):
    def __init__(self, size: int, space: "spaces.Discrete[Any]") -> None:
        super().__init__()
        self.logits = initialized(nn.Linear(size, int(space.n)), _OUTPUT_GAIN)

    def forward(self, features: Tensor) -> Distribution:
        return Categorical(self.logits(features))


@recordable(parts=False)
class _MultiCategoricalHead(nn.Module):
    """One categorical for each entry, padded to the largest so that they are one tensor."""

    def __init__(self, size: int, counts: NDArray[np.int64]) -> None:
        super().__init__()
        layout = PartLayout.of(counts)
        self.logits = initialized(nn.Linear(size, int(counts.sum())), _OUTPUT_GAIN)
        self.exists: Tensor
        self.columns: Tensor
        self.register_buffer("exists", torch.tensor(layout.exists), persistent=False)
        self.register_buffer("columns", torch.tensor(layout.columns.ravel()), persistent=False)

    def forward(self, features: Tensor) -> Distribution:
        logits = self.logits(features).index_select(1, self.columns).unflatten(1, self.exists.shape)
        choices = Categorical(masked(logits, self.exists))
        return Independent(choices, self.exists.dim() - 1, validate_args=False)


@recordable(parts=False)
class _NormalHead(ActionBox):
    def __init__(
        self, size: int, space: spaces.Box, std: float, state_dependent: bool, std_type: str
    ) -> None:
        super().__init__(space)
        entries = math.prod(space.shape)
        self.mean = initialized(nn.Linear(size, entries), _OUTPUT_GAIN)
        self._shape, self._learns_log = space.shape, std_type == "log"
        if self._learns_log:
            self.log_std = nn.Parameter(torch.full(space.shape, math.log(std)))
        else:
            self.std = nn.Parameter(torch.full(space.shape, float(std)))
        self.log_std_change = None
        if state_dependent:
            self.log_std_change = initialized(nn.Linear(size, entries), _OUTPUT_GAIN)

    def forward(self, features: Tensor) -> Distribution:
        shape = (-1, *self._shape)
        offset = self.mean(features).view(shape)
        # Beyond the box all samples are clipped alike, and nothing would bring the mean back.
        if self._some_are_bounded:
            offset = torch.where(self.bounded, offset.tanh(), offset)
        std = self.radius * self._std(features)
        normal = Normal(self.from_unit(offset), std, validate_args=False)
        return Independent(normal, len(self._shape), validate_args=False)

    def _std(self, features: Tensor) -> Tensor:
        if not self._learns_log:
            return self.std.clamp(min=_LEAST_STD)
        if self.log_std_change is None:
            return self.log_std.exp()
        change = self.log_std_change(features).view(-1, *self._shape)
        return (self.log_std + change).clamp(*_LOG_STD_RANGE).exp()


@recordable(parts=False)
class _StructuredHead(nn.Module):
    """A head for each part of a nested action, in the order of the space."""

    def __init__(self, space: Space[Any], make_head: Callable[[Space[Any]], nn.Module]) -> None:
        super().__init__()
        self._space = space
        self.parts = nn.ModuleList(make_head(leaf) for _, leaf in leaves(space))

    def forward(self, features: Tensor) -> Distribution:
        heads = iter(self.parts)
        return StructuredDistribution(build_nest(self._space, lambda *_: next(heads)(features)))


@recordable(parts=False)
class ActorDistributionNetwork(nn.Module):
    """A policy network: categorical for discrete actions, and a diagonal normal for a `Box`.

    For a `Dict` or `Tuple` action space, each part gets such a policy, and together they form a
    `StructuredDistribution`.

    The normal's mean stays inside the box, but a sample may fall outside. The environment receives
    the clipped sample. Learning uses the unclipped one, whose probability is known.

    Args:
        initial_std: the initial standard deviation of the normal, in units of half the box's width.
        state_dependent_std: whether the standard deviation is computed from the observation, as the
            mean is.
        std_type: 'log' learns the logarithm of the standard deviation. 'scalar' learns the standard
            deviation itself, as rsl_rl does, so that a small one changes as quickly as a large one.

    The other arguments are those of `EncodingNetwork`.
    """

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        conv_layer_params: ConvParams | None = None,
        fc_layer_params: Sequence[int] | None = (64, 64),
        activation: str = "relu",
        initial_std: Positive = _STD,
        state_dependent_std: bool = False,
        lstm_hidden_size: int | None = None,
        gru_hidden_size: int | None = None,
        output_fc_layer_params: Sequence[int] = (),
        observation_keys: Sequence[str] | None = None,
        std_type: Literal["log", "scalar"] = "log",
        normalization: Normalization = None,
        residual_layer_params: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        check_arguments("ActorDistributionNetwork", ActorDistributionNetwork.__init__, locals())
        has_box = any(isinstance(leaf, spaces.Box) for _, leaf in leaves(action_space))
        if initial_std != _STD and not has_box:
            raise InputError(
                "ActorDistributionNetwork.initial_std applies only to continuous actions, not "
                f"{action_space}. Leave it at {_STD}."
            )
        if state_dependent_std and std_type != "log":
            raise InputError(
                "ActorDistributionNetwork.state_dependent_std needs std_type = 'log'. Set that, or "
                "set state_dependent_std to False."
            )
        self._deviation_is_set = initial_std != _STD or state_dependent_std or std_type != "log"
        self.body = Encoder(
            space=chosen_parts("ActorDistributionNetwork", observation_space, observation_keys),
            conv_layer_params=conv_layer_params,
            fc_layer_params=fc_layer_params,
            activation=activation,
            lstm_hidden_size=lstm_hidden_size,
            gru_hidden_size=gru_hidden_size,
            output_fc_layer_params=output_fc_layer_params,
            normalization=normalization,
            residual_layer_params=residual_layer_params,
        )

        def make_head(space: Space[Any]) -> nn.Module:
            if is_nested(space):
                return _StructuredHead(space, make_head)
            if isinstance(space, spaces.Discrete):
                return _CategoricalHead(self.body.size, space)
            if (counts := action_counts(space)) is not None:
                return _MultiCategoricalHead(self.body.size, counts)
            if isinstance(space, spaces.Box) and is_continuous(space):
                return _NormalHead(
                    size=self.body.size,
                    space=space,
                    std=initial_std,
                    state_dependent=state_dependent_std,
                    std_type=std_type,
                )
            raise InputError(
                f"ActorDistributionNetwork cannot choose actions in {space}. It takes Discrete, "
                "MultiDiscrete, MultiBinary and a Box of floats, also inside a Dict or Tuple."
            )

        self.head = make_head(action_space)

    def initial_state(self, batch_size: int) -> Any:
        return self.body.initial_state(batch_size)

    def forward(self, observation: Any, state: Any = ()) -> tuple[Distribution, Any]:
        """Maps observations `[B, ...]` to a distribution of batch shape `[B]`, and a new state."""
        features, state = self.body(observation, state)
        return masked(self.head(features), split_mask(observation)[1]), state
