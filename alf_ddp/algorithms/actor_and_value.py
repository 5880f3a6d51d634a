"""What actor-critic and PPO share: a policy and a value function, perhaps on one encoder."""

from collections.abc import Callable
from functools import partial
from typing import Any

from gymnasium import Space, spaces
from torch import Tensor, nn
from torch.distributions import Distribution

from alf_ddp.algorithms.on_policy import OnPolicyAlgorithm
from alf_ddp.algorithms.optimizers import Optimizer
from alf_ddp.algorithms.records import AlgStep
from alf_ddp.algorithms.rollout import is_empty
from alf_ddp.environments import TimeStep
from alf_ddp.errors import check_number
from alf_ddp.networks.encoding import sharing_images
from alf_ddp.networks.recurrent import initial_state_of
from alf_ddp.networks.roles import make_network

_PARTS = ("encoder", "actor", "critic")
_STATELESS = dict.fromkeys(_PARTS, ())


class ActorAndValue(OnPolicyAlgorithm):
    """Its state has an entry for each of the three networks, or is empty if none is recurrent."""

    action_spaces = (spaces.Discrete, spaces.MultiDiscrete, spaces.Box)

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        actor_network_ctor: Callable[..., nn.Module],
        value_network_ctor: Callable[..., nn.Module],
        encoder_ctor: Callable[..., Any] | None,
        gamma: float,
        optimizer: Optimizer | None,
    ) -> None:
        super().__init__(optimizer)
        check_number(f"{type(self).__name__}.gamma", gamma, 0, 1)
        self.gamma = gamma
        name = f"{type(self).__name__}.{{}}_ctor".format
        make = partial(make_network, may_be_recurrent=True)
        self.encoder, features = None, observation_space
        if encoder_ctor is not None:
            self.encoder = make(name("encoder"), "encoder", encoder_ctor, observation_space)
            features = self.encoder.output_space
        self.actor = make(
            name("actor_network"), "actor", actor_network_ctor, features, action_space
        )
        self.critic = make(name("value_network"), "value", value_network_ctor, features)

    def initial_state(self, batch_size: int) -> Any:
        state = {part: initial_state_of(getattr(self, part), batch_size) for part in _PARTS}
        return () if is_empty(state) else state

    def predict_step(self, time_step: TimeStep, state: Any) -> AlgStep:
        features, states = self._encode(time_step.observation, state)
        policy, states["actor"] = self.actor(features, states["actor"])
        return AlgStep(policy.mode, states if state else ())

    def estimate_value(self, time_step: TimeStep, state: Any) -> Tensor:
        features, states = self._encode(time_step.observation, state)
        value, _ = self.critic(features, states["critic"])
        return value

    def _policy_and_value(self, observation: Any, state: Any) -> tuple[Distribution, Tensor, Any]:
        features, states = self._encode(observation, state)
        with sharing_images():
            policy, states["actor"] = self.actor(features, states["actor"])
            value, states["critic"] = self.critic(features, states["critic"])
        return policy, value, states if state else ()

    def _encode(self, observation: Any, state: Any) -> tuple[Any, dict[str, Any]]:
        states = dict(state or _STATELESS)
        if self.encoder is not None:
            observation, states["encoder"] = self.encoder(observation, states["encoder"])
        return observation, states
