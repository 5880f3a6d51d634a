"""Advantage actor-critic (Mnih et al., 2016) with generalized advantage estimation."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from gymnasium import Space, spaces
from torch import Tensor, nn
from torch.distributions import Distribution

from alf_ddp.algorithms.base import OnPolicyAlgorithm
from alf_ddp.algorithms.diagnostics import summarize_critic, summarize_policy
from alf_ddp.common.nests import map_tensors
from alf_ddp.common.validation import Fraction, NonNegative, Positive, check_arguments, check_fields
from alf_ddp.data.records import AlgStep, Experience, LossInfo
from alf_ddp.data.returns import generalized_advantages, value_loss
from alf_ddp.data.rollout import is_empty
from alf_ddp.distributed import standardize
from alf_ddp.environments import TimeStep
from alf_ddp.errors import InputError
from alf_ddp.networks import ActorDistributionNetwork, ValueNetwork
from alf_ddp.networks.distributions import entropy, log_prob, mode
from alf_ddp.networks.encoding import sharing_images
from alf_ddp.networks.recurrent import initial_state_of, require_no_state
from alf_ddp.networks.roles import make_network
from alf_ddp.optim.optimizers import Optimizer
from alf_ddp.optim.schedules import Scheduled, value_at
from alf_ddp.recording import recordable, varying

_PARTS = ("encoder", "actor", "critic")
_GAMMA = 0.99


class ActorAndValue(OnPolicyAlgorithm):
    """The base class of actor-critic and PPO, with an actor, a critic and an optional encoder.

    The state has an entry for each of the three networks, or is empty if none is recurrent.
    """

    action_spaces = (
        spaces.Discrete,
        spaces.MultiDiscrete,
        spaces.MultiBinary,
        spaces.Box,
        spaces.Dict,
        spaces.Tuple,
    )

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        actor_network_ctor: Callable[..., nn.Module],
        value_network_ctor: Callable[..., nn.Module],
        encoder_ctor: Callable[..., Any] | None,
        gamma: Fraction,
        optimizer: Optimizer | None,
    ) -> None:
        super().__init__(optimizer)
        check_arguments(type(self).__name__, ActorAndValue.__init__, locals())
        self.gamma = gamma
        name = f"{type(self).__name__}.{{}}_ctor".format
        self.encoder, features = None, observation_space
        if encoder_ctor is not None:
            self.encoder = make_network(name("encoder"), "encoder", encoder_ctor, observation_space)
            features = self.encoder.output_space
        self.actor = make_network(
            name("actor_network"), "actor", actor_network_ctor, features, action_space
        )
        self.critic = make_network(name("value_network"), "value", value_network_ctor, features)

    def initial_state(self, batch_size: int) -> Any:
        state = {part: initial_state_of(getattr(self, part), batch_size) for part in _PARTS}
        return () if is_empty(state) else state

    def predict_step(self, time_step: TimeStep, state: Any) -> AlgStep:
        features, states = self._encode(time_step.observation, state)
        policy, states["actor"] = self.actor(features, states["actor"])
        return AlgStep(mode(policy), states if state else ())

    @recordable
    def estimate_value(self, time_step: TimeStep, state: Any) -> Tensor:
        features, states = self._encode(time_step.observation, state)
        value, _ = self.critic(features, states["critic"])
        return value

    def _policy_and_value(self, observation: Any, state: Any) -> tuple[Distribution, Tensor, Any]:
        features, states = self._encode(observation, state)
        with sharing_images():
            policy, states["actor"] = self.actor(features, states["actor"])
            value, states["critic"] = self.critic(features, states["critic"])
        if not state:
            for part, returned in states.items():
                require_no_state(getattr(self, part), returned)
        return policy, value, states if state else ()

    def _encode(self, observation: Any, state: Any) -> tuple[Any, dict[str, Any]]:
        states = dict(state) if state else dict.fromkeys(_PARTS, ())
        if self.encoder is not None:
            observation, states["encoder"] = self.encoder(observation, states["encoder"])
        return observation, states


class ActorCriticInfo(NamedTuple):
    log_prob: Tensor
    entropy: Tensor
    value: Tensor
    advantage: Tensor | None = None
    value_target: Tensor | None = None


@recordable(parts=False)
@dataclass(frozen=True, kw_only=True)
class ActorCriticLoss:
    """The actor-critic loss: a policy gradient term, a value loss and an entropy bonus.

    The loss is
    `-A log pi(a|s) + td_loss_weight (R - V(s))² - entropy_regularization H(pi(.|s))`,
    where A is the advantage, R is the return, and H is the entropy.

    Args:
        gamma: the discount factor. It is the same setting as `ActorCriticAlgorithm.gamma`, and is
            accepted here too because ALF has it on the loss.
        td_lambda: the lambda for both `use_gae` and `use_td_lambda_return`.
        use_gae: if True, A is the generalized advantage estimate. If False, A is the discounted
            return minus V(s).
        use_td_lambda_return: if True, R is the TD(lambda) return. If False, R is the discounted
            return.
        normalize_advantages: whether to standardize A to mean 0 and standard deviation 1, over the
            batch of all workers.
        td_loss_weight: the weight of the value loss.
        entropy_regularization: the weight of the entropy bonus, as a number or a schedule.
        huber_delta: if given, the Huber loss replaces the squared error of V. It grows linearly for
            errors above this value.
    """

    gamma: Fraction | None = None
    td_lambda: Fraction = 0.95
    use_gae: bool = True
    use_td_lambda_return: bool = True
    normalize_advantages: bool = False
    td_loss_weight: NonNegative = 0.5
    entropy_regularization: Scheduled = 0.0
    huber_delta: Positive | None = None

    def __post_init__(self) -> None:
        check_fields(self, ActorCriticLoss)

    def add_targets(self, experience: Experience, gamma: float) -> ActorCriticInfo:
        """Returns `experience.info` with the advantages A and the returns R filled in.

        Both have the shape `[T, B]`, and carry no gradients.
        """
        value = experience.info.value.detach()
        inputs = experience.reward, value, experience.done, experience.bootstrap_value, gamma
        lambdas = [
            self.td_lambda if on else 1.0 for on in (self.use_gae, self.use_td_lambda_return)
        ]
        estimates = {each: generalized_advantages(*inputs, each) for each in set(lambdas)}
        advantage, value_target = estimates[lambdas[0]], estimates[lambdas[1]] + value
        summarize_critic("value", value, value_target, experience.reward)
        if self.normalize_advantages:
            advantage = standardize(advantage)
        return experience.info._replace(advantage=advantage, value_target=value_target)

    def __call__(self, info: ActorCriticInfo, progress: float = 0.0) -> LossInfo:
        assert info.advantage is not None
        assert info.value_target is not None
        policy = -info.advantage * info.log_prob
        value = value_loss(info.value, info.value_target, self.huber_delta)
        entropy_weight = value_at(self.entropy_regularization, progress)
        loss = policy + self.td_loss_weight * value - entropy_weight * info.entropy
        return LossInfo(loss, {"policy": policy, "value": value, "entropy": info.entropy})


@recordable(parts=False)
class ActorCriticAlgorithm(ActorAndValue):
    """Advantage actor-critic (A2C), for discrete and continuous actions.

    Args:
        actor_network_ctor: makes the policy from an observation space and an action space.
        value_network_ctor: makes the value function from an observation space.
        encoder_ctor: makes an encoder that the policy and the value function share. Both are then
            built for the encoder's `output_space`.
        gamma: the discount factor.
        loss: the loss and its settings. None means `ActorCriticLoss()`.
    """

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        actor_network_ctor: Callable[..., nn.Module] = ActorDistributionNetwork,
        value_network_ctor: Callable[..., nn.Module] = ValueNetwork,
        encoder_ctor: Callable[..., Any] | None = None,
        gamma: float = _GAMMA,
        loss: ActorCriticLoss | None = None,
        optimizer: Optimizer | None = None,
    ) -> None:
        networks = actor_network_ctor, value_network_ctor, encoder_ctor
        super().__init__(observation_space, action_space, *networks, gamma, optimizer)
        self.loss = loss or ActorCriticLoss()
        if not isinstance(self.loss, ActorCriticLoss):
            raise InputError("ActorCriticAlgorithm.loss must be @ActorCriticLoss(), or None.")
        self.gamma = gamma if self.loss.gamma is None else self.loss.gamma
        if gamma not in (_GAMMA, self.gamma):
            raise InputError(
                f"ActorCriticAlgorithm.gamma is {gamma} but ActorCriticLoss.gamma is "
                f"{self.gamma}. They are one setting; keep one of them."
            )

    def rollout_step(self, time_step: TimeStep, state: Any) -> AlgStep:
        policy, value, state = self._policy_and_value(time_step.observation, state)
        summarize_policy(policy)
        action = map_tensors(Tensor.detach, self.sample(policy))
        info = ActorCriticInfo(log_prob(policy, action), entropy(policy, self.sample), value)
        return AlgStep(action, state, info)

    def preprocess_experience(self, experience: Experience) -> Experience:
        return experience._replace(info=self.loss.add_targets(experience, self.gamma))

    def calc_loss(self, experience: Experience) -> LossInfo:
        if callable(self.loss.entropy_regularization):
            return self.loss(experience.info, varying(lambda: self.progress))
        return self.loss(experience.info)
