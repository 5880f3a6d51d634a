"""Soft actor-critic (Haarnoja et al., 2018), also for discrete actions (Christodoulou, 2019)."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from alf_ddp.algorithms.diagnostics import summarize_critic, summarize_policy
from alf_ddp.algorithms.temporal_difference import TdAlgorithm
from alf_ddp.common.validation import Count, Fraction, Positive, PositiveFraction, check_arguments
from alf_ddp.data.records import AlgStep, LossInfo, Transitions
from alf_ddp.data.returns import value_loss
from alf_ddp.environments import TimeStep
from alf_ddp.environments.nested_spaces import split_mask
from alf_ddp.errors import InputError, check_number
from alf_ddp.networks import ActorDistributionNetwork, CriticNetwork, QNetwork, SharedEncoder
from alf_ddp.networks.action_box import bounded_box
from alf_ddp.networks.distributions import Categorical, mode, tanh_log_slope
from alf_ddp.networks.roles import Role, make_network
from alf_ddp.optim.optimizers import Optimizer
from alf_ddp.optim.targets import bootstrapping, frozen, move_target, target_copy
from alf_ddp.recording import branch, recordable


class SacInfo(NamedTuple):
    values: Tensor  # `[B, 2]`: each critic's value of the stored action
    policy_value: Tensor  # the smaller of the critics' values of the policy's action
    entropy: Tensor
    # This field and the next are for the next observation. The value is the target critics'.
    next_value: Tensor
    next_entropy: Tensor


@recordable(parts=False)
class SacAlgorithm(TdAlgorithm):
    """Soft actor-critic (SAC), for continuous and discrete actions.

    It maximizes the return plus alpha times the policy's entropy, and it learns the temperature
    alpha.

    Args:
        actor_network_ctor: makes the policy from the observation space and the action space. For
            `Box` actions it is given an unbounded box, and tanh squashes its samples into the real
            one. For `Discrete` actions it may be None. The policy is then `softmax(Q / alpha)`,
            where Q is the smaller of the two critics' values.
        critic_network_ctor: makes each of the two critics. None means `CriticNetwork` for `Box`
            actions, and `QNetwork` for `Discrete` ones.
        target_entropy: the entropy that alpha is tuned to reach. For continuous actions, the
            default is -1 for each dimension, with actions scaled to [-1, 1]. For discrete actions,
            it is 0.3 times the largest possible entropy. With an action mask, the value applies
            when all actions are legal, and shrinks in proportion to the largest entropy of the
            legal ones.
        initial_alpha: the initial value of the temperature.
        target_update_tau: the fraction by which the target critics move towards the critics, once
            in `target_update_period` updates.
        optimizer: the optimizer settings for the actor, the critics and alpha. `actor_optimizer`,
            `critic_optimizer` and `alpha_optimizer` each override them for one of the three.
        use_entropy_reward: if False, the critics estimate the return without the entropy bonus.
        td_lambda, huber_delta: settings of the critics' targets and loss, as for `DqnAlgorithm`.
        encoder_ctor: makes an encoder that the actor and the critics share. See `SharedEncoder`.
    """

    action_spaces = (spaces.Discrete, spaces.Box)

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        actor_network_ctor: Callable[..., nn.Module] | None = ActorDistributionNetwork,
        critic_network_ctor: Callable[..., nn.Module] | None = None,
        gamma: Fraction = 0.99,
        n_step: int = 1,
        target_entropy: float | None = None,
        initial_alpha: Positive = 1.0,
        target_update_tau: PositiveFraction = 0.005,
        optimizer: Optimizer | None = None,
        actor_optimizer: Optimizer | None = None,
        critic_optimizer: Optimizer | None = None,
        alpha_optimizer: Optimizer | None = None,
        target_update_period: Count = 1,
        use_entropy_reward: bool = True,
        td_lambda: Fraction = 0.0,
        huber_delta: float | None = None,
        encoder_ctor: Callable[..., nn.Module] | None = None,
    ) -> None:
        super().__init__(optimizer, gamma, n_step, td_lambda, huber_delta)
        check_arguments("SacAlgorithm", SacAlgorithm.__init__, locals())
        self.target_update_tau, self.target_update_period = target_update_tau, target_update_period
        self.use_entropy_reward = use_entropy_reward
        samples: Space[Any]
        if isinstance(action_space, spaces.Discrete):
            self.box, samples = None, action_space
            most_entropy, usual_entropy = math.log(action_space.n), 0.3 * math.log(action_space.n)
            critic_network_ctor = critic_network_ctor or QNetwork
        else:
            self.box = bounded_box("SacAlgorithm", action_space)
            samples, entries = (
                spaces.Box(-np.inf, np.inf, action_space.shape),
                self.box.radius.numel(),
            )
            most_entropy, usual_entropy = entries * math.log(2), -entries
            critic_network_ctor = critic_network_ctor or CriticNetwork
        self.target_entropy = usual_entropy if target_entropy is None else target_entropy
        least_entropy = 0 if self.box is None else -math.inf
        check_number(
            "SacAlgorithm.target_entropy", self.target_entropy, least_entropy, most_entropy
        )

        self.shared_encoder = SharedEncoder(
            "SacAlgorithm.encoder_ctor", encoder_ctor, observation_space
        )
        observation_space = self.shared_encoder.output_space
        name = "SacAlgorithm.{}_network_ctor".format
        role: Role = "q" if self.box is None else "critic"
        self.actor: Any = None
        if actor_network_ctor is not None:
            both = observation_space, samples
            self.actor = make_network(name("actor"), "actor", actor_network_ctor, *both)
            self.add_optimizer("actor", actor_optimizer, self.actor)
        elif self.box is not None or actor_optimizer is not None:
            raise InputError(
                f"{name('actor')} is None, which is only for Discrete actions, and without an "
                "actor_optimizer. Set it to @ActorDistributionNetwork."
            )
        self.critics = nn.ModuleList(
            make_network(name("critic"), role, critic_network_ctor, observation_space, action_space)
            for _ in range(2)
        )
        self.target_critics = target_copy(self.critics)
        self.log_alpha = nn.Parameter(torch.tensor(math.log(initial_alpha)))
        self.add_optimizer("critic", critic_optimizer, self.critics, self.shared_encoder)
        self.add_optimizer("alpha", alpha_optimizer, self.log_alpha)
        self._find_recurrent_networks()

    def rollout_step(self, time_step: TimeStep, state: Any) -> AlgStep:
        memory, features = self._memory_from(state), self.shared_encoder(time_step.observation)
        action = self._to_action(self.sample(self._policy_through(memory.step, features)))
        memory.follow(self.critics, self._critics_input(features, action))
        return AlgStep(action, memory.state())

    def predict_step(self, time_step: TimeStep, state: Any) -> AlgStep:
        memory, features = self._memory_from(state), self.shared_encoder(time_step.observation)
        action = self._to_action(mode(self._policy_through(memory.step, features)))
        return AlgStep(action, memory.state())

    def train_step(self, batch: Transitions, state: Any) -> AlgStep:
        trained, features, next_features = self.shared_encoder.for_learning(
            batch.observation, batch.next_observation
        )
        memory, taken = self._memory_from(state), self._critics_input(trained, batch.action)
        outputs = [memory.step(critic, taken) for critic in self.critics]
        if self.box is None:
            outputs = [each.gather(1, batch.action[:, None])[:, 0] for each in outputs]
        with frozen(self.critics):
            call = memory.peek if self.actor is None else memory.step  # the critics have stepped
            policy = self._policy_through(call, features)
            summarize_policy(policy)
            now = self._value_and_entropy(policy, features, self.critics, memory.peek)
        with bootstrapping(self.critics if self.actor is None else self.actor):
            policy = self._policy_through(partial(memory.next, inputs=features), next_features)
            targets = self.target_critics, partial(memory.next, inputs=taken)
            following = self._value_and_entropy(policy, next_features, *targets)
        return AlgStep(
            state=memory.state(), info=SacInfo(torch.stack(outputs, 1), *now, *following)
        )

    def calc_loss(self, experience: Transitions) -> LossInfo:
        info, alpha = experience.info, self.log_alpha.detach().exp()
        self.summarize("alpha", alpha)
        self.summarize("entropy", info.entropy)
        target = self._soft_target(experience, alpha * info.next_entropy)
        summarize_critic("q_value", info.values[..., 0], target, experience.reward)
        target_entropy = self.target_entropy
        if (mask := split_mask(experience.observation)[1]) is not None:
            legal = mask.to(alpha.dtype).sum(-1)
            target_entropy = target_entropy * legal.log() / math.log(max(mask.shape[-1], 2))
        errors = value_loss(info.values, target[..., None], self.huber_delta).sum(-1)
        terms = {
            "critic": 0.5 * errors if self.huber_delta is None else errors,
            "actor": -(info.policy_value + alpha * info.entropy),
            "alpha": self.log_alpha * (info.entropy.detach() - target_entropy),
        }
        return LossInfo(terms["critic"] + terms["actor"] + terms["alpha"], terms)

    def calc_priority(self, experience: Transitions, loss_info: LossInfo) -> Tensor:
        # a subclass returns another kind of info
        if not isinstance(info := experience.info, SacInfo):
            return super().calc_priority(experience, loss_info)
        target = self._soft_target(experience, self.log_alpha.exp() * info.next_entropy)
        return (info.values - target[..., None]).square().mean(-1).sqrt()

    @recordable
    def after_update(self) -> None:
        if branch(lambda: self.num_updates % self.target_update_period == 0):
            move_target(self.target_critics, self.critics, self.target_update_tau)

    def _policy_through(self, call: Callable[..., Any], observation: Any) -> Any:
        if self.actor is not None:
            return call(self.actor, observation)
        values = torch.minimum(*(call(critic, observation) for critic in self.critics))
        return Categorical((values / self.log_alpha.exp()).detach())

    def _soft_target(self, experience: Transitions, bonus: Tensor) -> Tensor:
        """Returns the TD target.

        `bonus`, `[T, B]`, is the entropy bonus at each next observation.
        """
        next_value = experience.info.next_value
        if not self.use_entropy_reward:
            return self._td_target(experience, next_value)
        if not self.td_lambda:
            return self._td_target(experience, next_value + bonus)
        # A lambda-return has the bonus of each of its steps in full.
        reward = experience.reward + experience.discount * bonus
        return self._td_target(experience._replace(reward=reward), next_value)

    def _to_action(self, sample: Tensor) -> Tensor:
        return sample if self.box is None else self.box.from_unit(sample.tanh())

    def _critics_input(self, observation: Any, action: Tensor) -> Any:
        return observation if self.box is None else (observation, action)

    def _value_and_entropy(
        self, policy: Any, observation: Any, critics: nn.ModuleList, call: Callable[..., Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Returns the policy's expected value and its entropy, each `[B]`.

        Both are exact for discrete actions, and estimated from one sample for continuous ones.
        """
        if self.box is None:
            values = torch.minimum(*(call(critic, observation) for critic in critics))
            return (policy.probs * values).sum(1), policy.entropy()
        sample = self.sample(policy)
        entropy = tanh_log_slope(sample) - policy.log_prob(sample)
        inputs = observation, self._to_action(sample)
        return torch.stack([call(critic, inputs) for critic in critics], 1).amin(1), entropy
