"""Proximal policy optimization (Schulman et al., 2017)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from gymnasium import Space
from torch import Tensor, nn

from alf_ddp.algorithms.actor_critic import ActorAndValue
from alf_ddp.algorithms.base import overrides
from alf_ddp.algorithms.diagnostics import summarize_critic, summarize_policy
from alf_ddp.common.validation import Fraction, NonNegative, Positive, check_arguments, check_fields
from alf_ddp.data.records import AlgStep, Experience, LossInfo
from alf_ddp.data.returns import clipped_value_loss, generalized_advantages, value_loss
from alf_ddp.distributed import global_mean, standardize
from alf_ddp.environments import TimeStep
from alf_ddp.errors import InputError
from alf_ddp.networks import ActorDistributionNetwork, ValueNetwork
from alf_ddp.networks.distributions import entropy, log_prob
from alf_ddp.optim.adaptive_rate import AdaptiveRate
from alf_ddp.optim.optimizers import Optimizer
from alf_ddp.optim.schedules import Scheduled, value_at
from alf_ddp.recording import recordable, varying


class PPOTargets(NamedTuple):
    """The values that are computed once for an unroll, and stay fixed through its epochs."""

    log_prob: Tensor
    advantage: Tensor
    value_target: Tensor
    value: Tensor | None = None  # kept only for value clipping


class PPOInfo(NamedTuple):
    log_prob: Tensor
    entropy: Tensor
    value: Tensor
    old: PPOTargets


@recordable(parts=False)
@dataclass(frozen=True, kw_only=True)
class PPOLoss:
    """PPO's clipped surrogate loss, with a value loss and an entropy bonus.

    The loss is
    `-min(r A, clip(r, 1 - e, 1 + e) A) + td_loss_weight (R - V)² - entropy_regularization H`.
    Here r is the ratio of an action's new probability to its old one, A is the advantage, R is the
    return, V is the value estimate, and H is the policy's entropy.

    Args:
        importance_ratio_clipping: the clipping range e, as a number or a schedule.
        td_lambda: the lambda of generalized advantage estimation, which gives both A and R.
        normalize_advantages: whether to standardize A to mean 0 and standard deviation 1, over the
            unroll of all workers.
        td_loss_weight: the weight of the value loss.
        entropy_regularization: the weight of the entropy bonus, as a number or a schedule.
        huber_delta: if given, the Huber loss replaces the squared error of V. It grows linearly for
            errors above this value.
        value_clipping: if given, the value loss is clipped too. V then gains nothing by moving
            further than this from the value that it had when the unroll was collected.
    """

    importance_ratio_clipping: Scheduled = 0.2
    td_lambda: Fraction = 0.95
    normalize_advantages: bool = True
    td_loss_weight: NonNegative = 0.5
    entropy_regularization: Scheduled = 0.0
    huber_delta: Positive | None = None
    value_clipping: Positive | None = None

    def __post_init__(self) -> None:
        check_fields(self, PPOLoss)

    def __call__(self, info: PPOInfo, progress: float) -> LossInfo:
        limit = value_at(self.importance_ratio_clipping, progress)
        log_ratio = info.log_prob - info.old.log_prob
        ratio = log_ratio.exp()
        clipped = ratio.clamp(1 - limit, 1 + limit)
        policy = -torch.minimum(ratio * info.old.advantage, clipped * info.old.advantage)
        value = self._value_loss(info.value, info.old)
        entropy_weight = value_at(self.entropy_regularization, progress)
        loss = policy + self.td_loss_weight * value - entropy_weight * info.entropy
        terms = {"policy": policy, "value": value, "entropy": info.entropy}
        # An estimate of KL(old, new) that is unbiased and never negative.
        kl = ratio.detach() - 1 - log_ratio.detach()
        return LossInfo(loss, terms | {"kl": kl, "clip_fraction": ratio != clipped})

    def _value_loss(self, value: Tensor, old: PPOTargets) -> Tensor:
        if self.value_clipping is None:
            return value_loss(value, old.value_target, self.huber_delta)
        assert old.value is not None
        return clipped_value_loss(
            value=value,
            old_value=old.value,
            target=old.value_target,
            limit=self.value_clipping,
            huber_delta=self.huber_delta,
        )


@recordable(parts=False)
class PPOAlgorithm(ActorAndValue):
    """PPO, for discrete and continuous actions. `TrainerConfig` sets its epochs and minibatches.

    Args:
        loss: the loss and its settings. None means `PPOLoss()`.
        target_kl: if given, the remaining updates on an unroll are skipped once a minibatch's mean
            KL divergence exceeds 1.5 times this value.
        adaptive_kl: if given, the learning rate is raised or lowered before each update, to keep
            the minibatch's mean KL divergence near this value. See `AdaptiveRate`.
        critic_optimizer: a separate optimizer for the value network, whose gradient is then clipped
            separately from the policy's. If None, `optimizer` trains both networks.

    The other arguments are those of `ActorCriticAlgorithm`.
    """

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        actor_network_ctor: Callable[..., nn.Module] = ActorDistributionNetwork,
        value_network_ctor: Callable[..., nn.Module] = ValueNetwork,
        encoder_ctor: Callable[..., Any] | None = None,
        gamma: float = 0.99,
        loss: PPOLoss | None = None,
        target_kl: Positive | None = None,
        optimizer: Optimizer | None = None,
        adaptive_kl: Positive | None = None,
        critic_optimizer: Optimizer | None = None,
    ) -> None:
        networks = actor_network_ctor, value_network_ctor, encoder_ctor
        super().__init__(observation_space, action_space, *networks, gamma, optimizer)
        self.loss = loss or PPOLoss()
        if not isinstance(self.loss, PPOLoss):
            raise InputError("PPOAlgorithm.loss must be @PPOLoss(), or None.")
        check_arguments("PPOAlgorithm", PPOAlgorithm.__init__, locals())
        self.target_kl = target_kl
        self.adaptive_rate = None if adaptive_kl is None else AdaptiveRate(adaptive_kl)
        if critic_optimizer is not None:
            self.add_optimizer("critic", critic_optimizer, self.critic)

    def rollout_step(self, time_step: TimeStep, state: Any) -> AlgStep:
        policy, value, state = self._policy_and_value(time_step.observation, state)
        action = self.sample(policy)
        return AlgStep(action, state, (log_prob(policy, action), value))

    @recordable
    def preprocess_experience(self, experience: Experience) -> Experience:
        old_log_prob, value = experience.info
        inputs = experience.reward, value, experience.done, experience.bootstrap_value
        advantage = generalized_advantages(*inputs, self.gamma, self.loss.td_lambda)
        value_target = advantage + value
        summarize_critic("value", value, value_target, experience.reward)
        if self.loss.normalize_advantages:
            advantage = standardize(advantage)
        old_value = None if self.loss.value_clipping is None else value
        targets = PPOTargets(old_log_prob, advantage, value_target, old_value)
        return experience._replace(info=targets)

    def train_step(self, batch: Experience, state: Any) -> AlgStep:
        policy, value, state = self._policy_and_value(batch.observation, state)
        summarize_policy(policy)
        info = PPOInfo(
            log_prob=log_prob(policy, batch.action),
            entropy=entropy(policy, self.sample),
            value=value,
            old=batch.info,
        )
        return AlgStep(state=state, info=info)

    def calc_loss(self, experience: Experience) -> LossInfo:
        info = experience.info
        if self.adaptive_rate is not None:
            log_ratio = info.log_prob - info.old.log_prob
            self.adaptive_rate.follow(kl=log_ratio.expm1() - log_ratio)
        return self.loss(info, varying(lambda: self.progress))

    def may_stop(self) -> bool:
        return self.target_kl is not None or overrides(self, PPOAlgorithm, "should_stop")

    def should_stop(self, loss_info: LossInfo) -> bool:
        if self.target_kl is None:
            return False
        assert loss_info.extra is not None
        return global_mean(loss_info.extra["kl"], loss_info.mask) > 1.5 * self.target_kl
