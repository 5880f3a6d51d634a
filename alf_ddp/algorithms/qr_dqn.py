"""Distributional Q-learning with quantile regression (Dabney et al., 2018)."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from alf_ddp.algorithms.base import OffPolicyAlgorithm
from alf_ddp.algorithms.diagnostics import summarize_critic
from alf_ddp.common.validation import Count, Fraction, Positive, check_arguments
from alf_ddp.data.records import AlgStep, LossInfo, Transitions
from alf_ddp.environments import TimeStep, own_space, split_mask
from alf_ddp.networks import QNetwork, make_network, masked
from alf_ddp.networks import epsilon_greedy as epsilon_greedy_policy
from alf_ddp.optim.optimizers import Optimizer
from alf_ddp.optim.schedules import ScheduledFraction, value_at
from alf_ddp.optim.targets import bootstrapping, move_target, target_copy
from alf_ddp.recording import branch, recordable, varying


class QrDqnInfo(NamedTuple):
    quantiles: Tensor  # `[B, N]`, of the return after the stored action
    next_quantiles: Tensor  # `[B, N]`, by the target network, for the best next action


@recordable(parts=False)
class QrDqnAlgorithm(OffPolicyAlgorithm):
    """QR-DQN, which learns N quantiles of each action's return, and acts by their mean.

    Args:
        q_network_ctor: makes a network with N outputs for each of the A actions. It is given a
            `Discrete` space of size A times N, so it is built just like a network for
            `DqnAlgorithm`. It cannot be recurrent.
        num_quantiles: the number of quantiles, N.
        kappa: the error above which the quantile Huber loss grows linearly.
        double_q: if True, the trained network chooses the next action. If False, the target network
            chooses it.

    The other arguments are those of `DqnAlgorithm`.
    """

    action_spaces = (spaces.Discrete,)

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: "spaces.Discrete[Any]",
        q_network_ctor: Callable[..., nn.Module] = QNetwork,
        num_quantiles: Count = 200,
        kappa: Positive = 1.0,
        gamma: Fraction = 0.99,
        n_step: int = 1,
        epsilon_greedy: ScheduledFraction = 0.1,
        double_q: bool = False,
        target_update_period: Count = 100,
        optimizer: Optimizer | None = None,
    ) -> None:
        super().__init__(optimizer, gamma, n_step)
        check_arguments("QrDqnAlgorithm", QrDqnAlgorithm.__init__, locals())
        self.num_quantiles, self.kappa = num_quantiles, kappa
        self.epsilon_greedy, self.double_q = epsilon_greedy, double_q
        self.target_update_period = target_update_period
        self.q = make_network(
            "QrDqnAlgorithm.q_network_ctor",
            "q",
            q_network_ctor,
            own_space(observation_space),
            spaces.Discrete(int(action_space.n) * num_quantiles),
            may_be_recurrent=False,
        )
        self.target_q = target_copy(self.q)

    def rollout_step(self, time_step: TimeStep, state: Any) -> AlgStep:
        epsilon = varying(lambda: value_at(self.epsilon_greedy, self.progress))
        self.summarize("epsilon", epsilon)
        _, values = self._evaluate(self.q, time_step.observation)
        policy = epsilon_greedy_policy(values, epsilon, split_mask(time_step.observation)[1])
        return AlgStep(self.sample(policy))

    def predict_step(self, time_step: TimeStep, state: Any) -> AlgStep:
        _, values = self._evaluate(self.q, time_step.observation)
        return AlgStep(values.argmax(1))

    def train_step(self, batch: Transitions, state: Any) -> AlgStep:
        with bootstrapping(self.q):
            next_quantiles, next_values = self._evaluate(self.target_q, batch.next_observation)
            if self.double_q:
                _, next_values = self._evaluate(self.q, batch.next_observation)
        quantiles, _ = self._evaluate(self.q, batch.observation)
        info = QrDqnInfo(
            quantiles=_of_action(quantiles, batch.action),
            next_quantiles=_of_action(next_quantiles, next_values.argmax(1)),
        )
        return AlgStep(info=info)

    def calc_loss(self, experience: Transitions) -> LossInfo:
        """Returns the quantile Huber loss, `[T, B]`, which is equation 10 of the paper.

        Each predicted quantile i is regressed on each target quantile j.
        """
        quantiles, next_quantiles = experience.info
        targets = experience.reward[..., None] + experience.discount[..., None] * next_quantiles
        summarize_critic("q_value", quantiles.mean(-1), targets.mean(-1), experience.reward)
        errors = targets[..., None, :] - quantiles[..., :, None]  # `[T, B, i, j]`
        numbers = torch.arange(self.num_quantiles, dtype=errors.dtype, device=errors.device)
        tau = ((numbers + 0.5) / self.num_quantiles)[:, None]
        slope = errors.detach().clamp(-self.kappa, self.kappa)
        huber = slope * (errors - slope / 2)
        weights = torch.where(slope < 0, 1 - tau, tau)
        return LossInfo((weights * huber).mean(-1).sum(-1) / self.kappa)

    @recordable
    def after_update(self) -> None:
        if branch(lambda: self.num_updates % self.target_update_period == 0):
            move_target(self.target_q, self.q, tau=1.0)

    def _evaluate(self, network: nn.Module, observation: Any) -> tuple[Tensor, Tensor]:
        """The quantiles `[B, A, N]`, and their means `[B, A]`, with illegal actions ruled out."""
        observation, mask = split_mask(observation)
        quantiles = network(observation, ())[0].unflatten(1, (-1, self.num_quantiles))
        return quantiles, masked(quantiles.mean(2), mask)


def _of_action(quantiles: Tensor, action: Tensor) -> Tensor:
    """From `[B, A, N]` and `[B]` to `[B, N]`."""
    return quantiles.gather(1, action[:, None, None].expand(-1, 1, quantiles.shape[2]))[:, 0]
