"""CrossQ: SAC with batch renormalization in place of target networks (Bhatt et al., 2024)."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from alf_ddp.algorithms.base import OffPolicyAlgorithm
from alf_ddp.algorithms.diagnostics import summarize_critic, summarize_policy
from alf_ddp.common.nests import joined
from alf_ddp.common.validation import Count, Fraction, Positive, check_arguments
from alf_ddp.data.records import AlgStep, LossInfo, Transitions
from alf_ddp.environments import TimeStep
from alf_ddp.errors import check_number
from alf_ddp.networks import (
    ActorDistributionNetwork,
    CriticNetwork,
    SharedEncoder,
    bounded_box,
    make_network,
    mode,
    tanh_log_slope,
)
from alf_ddp.optim.optimizers import Optimizer
from alf_ddp.optim.targets import bootstrapping, evaluating, frozen
from alf_ddp.recording import branch, recordable


class CrossQInfo(NamedTuple):
    values: Tensor  # `[B, 2]`: each critic's value of the stored action
    next_value: Tensor  # the smaller of the critics' values of the policy's next action
    next_entropy: Tensor
    # This field and the next are None in updates that do not train the actor.
    policy_value: Tensor | None = None
    entropy: Tensor | None = None


@recordable(parts=False)
class CrossQAlgorithm(OffPolicyAlgorithm):
    """CrossQ, a variant of SAC without target networks, for actions in a bounded `Box`.

    The critics see `(s, a)` and `(s', a')` in one batch. Their batch renormalization therefore has
    the statistics of both, which makes target networks unnecessary. The paper sets Adam's first
    beta to 0.5, and so does the recipe `crossq`.

    Args:
        actor_network_ctor: makes the policy, as for `SacAlgorithm`. None means an
            `ActorDistributionNetwork` with batch renormalization and a state-dependent standard
            deviation.
        critic_network_ctor: makes each critic. None means a `CriticNetwork` with batch
            renormalization.
        policy_delay: the actor and the temperature alpha are trained once in this many updates.

    The other arguments are those of `SacAlgorithm`.
    """

    action_spaces = (spaces.Box,)

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        actor_network_ctor: Callable[..., nn.Module] | None = None,
        critic_network_ctor: Callable[..., nn.Module] | None = None,
        encoder_ctor: Callable[..., nn.Module] | None = None,
        gamma: Fraction = 0.99,
        n_step: int = 1,
        target_entropy: float | None = None,
        initial_alpha: Positive = 1.0,
        policy_delay: Count = 3,
        optimizer: Optimizer | None = None,
        alpha_optimizer: Optimizer | None = None,
    ) -> None:
        super().__init__(optimizer, gamma, n_step)
        check_arguments("CrossQAlgorithm", CrossQAlgorithm.__init__, locals())
        self.policy_delay, self.box = policy_delay, bounded_box("CrossQAlgorithm", action_space)
        entries = self.box.radius.numel()
        self.target_entropy = -entries if target_entropy is None else target_entropy
        most_entropy = entries * math.log(2)
        check_number("CrossQAlgorithm.target_entropy", self.target_entropy, -math.inf, most_entropy)

        self.shared_encoder = SharedEncoder(
            "CrossQAlgorithm.encoder_ctor", encoder_ctor, observation_space
        )
        self.actor = make_network(
            "CrossQAlgorithm.actor_network_ctor",
            "actor",
            actor_network_ctor
            or partial(
                ActorDistributionNetwork, normalization="batch_renorm", state_dependent_std=True
            ),
            self.shared_encoder.output_space,
            spaces.Box(-np.inf, np.inf, action_space.shape),
            may_be_recurrent=False,
        )
        self.critics = nn.ModuleList(
            make_network(
                "CrossQAlgorithm.critic_network_ctor",
                "critic",
                critic_network_ctor or partial(CriticNetwork, normalization="batch_renorm"),
                self.shared_encoder.output_space,
                action_space,
                may_be_recurrent=False,
            )
            for _ in range(2)
        )
        self.log_alpha = nn.Parameter(torch.tensor(math.log(initial_alpha)))
        self.add_optimizer("actor", None, self.actor)
        self.add_optimizer("critic", None, self.critics, self.shared_encoder)
        self.add_optimizer("alpha", alpha_optimizer, self.log_alpha)

    def rollout_step(self, time_step: TimeStep, state: Any) -> AlgStep:
        policy, _ = self.actor(self.shared_encoder(time_step.observation), ())
        return AlgStep(self.box.from_unit(self.sample(policy).tanh()))

    def predict_step(self, time_step: TimeStep, state: Any) -> AlgStep:
        policy, _ = self.actor(self.shared_encoder(time_step.observation), ())
        return AlgStep(self.box.from_unit(mode(policy).tanh()))

    def train_step(self, batch: Transitions, state: Any) -> AlgStep:
        trained, features, next_features = self.shared_encoder.for_learning(
            batch.observation, batch.next_observation
        )
        with bootstrapping(self.actor):
            next_action, next_entropy = self._act(self.actor(next_features, ())[0])
        both = joined([(trained, batch.action), (next_features, next_action)])
        values, next_values = self._values(*both).chunk(2)
        info = CrossQInfo(values, next_values.detach().amin(1), next_entropy)
        if branch(lambda: self.num_updates % self.policy_delay == 0):
            policy, _ = self.actor(features, ())
            summarize_policy(policy)
            action, entropy = self._act(policy)
            with frozen(self.critics), evaluating(self.critics):
                policy_value = self._values(features, action).amin(1)
            info = info._replace(policy_value=policy_value, entropy=entropy)
        return AlgStep(info=info)

    def calc_loss(self, experience: Transitions) -> LossInfo:
        info, alpha = experience.info, self.log_alpha.detach().exp()
        soft_value = info.next_value + alpha * info.next_entropy
        target = experience.reward + experience.discount * soft_value
        summarize_critic("q_value", info.values[..., 0], target, experience.reward)
        terms = {"critic": 0.5 * (info.values - target[..., None]).square().sum(-1)}
        if info.entropy is None:
            return LossInfo(terms["critic"], terms)
        self.summarize("alpha", alpha)
        self.summarize("entropy", info.entropy)
        terms["actor"] = -(info.policy_value + alpha * info.entropy)
        terms["alpha"] = self.log_alpha * (info.entropy.detach() - self.target_entropy)
        return LossInfo(terms["critic"] + terms["actor"] + terms["alpha"], terms)

    def calc_priority(self, experience: Transitions, loss_info: LossInfo) -> Tensor:
        assert loss_info.extra is not None
        return loss_info.extra["critic"].sqrt()

    def _act(self, policy: Any) -> tuple[Tensor, Tensor]:
        """A squashed sample, and the estimate `[B]` of the entropy that it gives."""
        sample = self.sample(policy)
        return self.box.from_unit(sample.tanh()), tanh_log_slope(sample) - policy.log_prob(sample)

    def _values(self, features: Any, action: Tensor) -> Tensor:
        return torch.stack([critic((features, action), ())[0] for critic in self.critics], 1)
