"""Deep Q-learning (Mnih et al., 2015), with double Q-learning (van Hasselt et al., 2016)."""

from collections.abc import Callable
from typing import Any, NamedTuple

from gymnasium import Space, spaces
from torch import Tensor, nn
from torch.nn import functional as F

from alf_ddp.algorithms.diagnostics import summarize_critic
from alf_ddp.algorithms.temporal_difference import TdAlgorithm
from alf_ddp.common.validation import Count, Fraction, PositiveFraction, check_arguments
from alf_ddp.data.records import AlgStep, LossInfo, Transitions
from alf_ddp.environments import TimeStep
from alf_ddp.environments.nested_spaces import split_mask
from alf_ddp.networks import QNetwork
from alf_ddp.networks.distributions import epsilon_greedy as epsilon_greedy_policy
from alf_ddp.networks.roles import make_network
from alf_ddp.optim.optimizers import Optimizer
from alf_ddp.optim.schedules import ScheduledFraction, value_at
from alf_ddp.optim.targets import bootstrapping, move_target, target_copy
from alf_ddp.recording import branch, recordable, varying


class DqnInfo(NamedTuple):
    value: Tensor
    next_value: Tensor


@recordable(parts=False)
class DqnAlgorithm(TdAlgorithm):
    """DQN, for discrete actions.

    It minimizes the Huber loss of the TD error `Q(s, a) - (r + discount Q'(s', a'))`, where Q' is
    the target network.

    Args:
        q_network_ctor: makes Q from the observation space and the action space. Q outputs a value
            for each action, `[B, A]`.
        epsilon_greedy: the probability of a random action in training, as a number or a schedule.
        double_q: if True, Q chooses the next action a' (double Q-learning). If False, Q' chooses
            it.
        huber_delta: the error above which the loss grows linearly. None uses the squared error.
        target_update_period: the number of gradient steps between two updates of Q'.
        target_update_tau: the fraction by which each such update moves Q' towards Q. 1 copies Q.
        td_lambda: if above 0, the targets are lambda-returns, computed within each sequence of a
            minibatch.

    The other arguments are those of `OffPolicyAlgorithm`.
    """

    action_spaces = (spaces.Discrete,)

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        q_network_ctor: Callable[..., nn.Module] = QNetwork,
        gamma: Fraction = 0.99,
        n_step: int = 1,
        epsilon_greedy: ScheduledFraction = 0.1,
        double_q: bool = True,
        huber_delta: float | None = 1.0,
        target_update_period: Count = 100,
        target_update_tau: PositiveFraction = 1.0,
        optimizer: Optimizer | None = None,
        td_lambda: Fraction = 0.0,
    ) -> None:
        super().__init__(optimizer, gamma, n_step, td_lambda, huber_delta)
        check_arguments("DqnAlgorithm", DqnAlgorithm.__init__, locals())
        self.epsilon_greedy, self.double_q = epsilon_greedy, double_q
        self.target_update_period, self.target_update_tau = target_update_period, target_update_tau
        both = observation_space, action_space
        self.q = make_network("DqnAlgorithm.q_network_ctor", "q", q_network_ctor, *both)
        self.target_q = target_copy(self.q)
        self._find_recurrent_networks()

    def rollout_step(self, time_step: TimeStep, state: Any) -> AlgStep:
        memory = self._memory_from(state)
        values = memory.step(self.q, time_step.observation)
        epsilon = varying(lambda: value_at(self.epsilon_greedy, self.progress))
        self.summarize("epsilon", epsilon)
        policy = epsilon_greedy_policy(values, epsilon, split_mask(time_step.observation)[1])
        return AlgStep(self.sample(policy), memory.state())

    def predict_step(self, time_step: TimeStep, state: Any) -> AlgStep:
        memory = self._memory_from(state)
        return AlgStep(memory.step(self.q, time_step.observation).argmax(1), memory.state())

    def train_step(self, batch: Transitions, state: Any) -> AlgStep:
        memory, following = self._memory_from(state), (batch.next_observation, batch.observation)
        with bootstrapping(self.q):
            next_values = memory.next(self.target_q, *following)
            chooser = memory.next(self.q, *following) if self.double_q else next_values
            next_value = next_values.gather(1, chooser.argmax(1, keepdim=True)).squeeze(1)
        value = memory.step(self.q, batch.observation).gather(1, batch.action[:, None]).squeeze(1)
        return AlgStep(state=memory.state(), info=DqnInfo(value, next_value))

    def calc_loss(self, experience: Transitions) -> LossInfo:
        value, next_value = experience.info
        target = self._td_target(experience, next_value)
        summarize_critic("q_value", value, target, experience.reward)
        if self.huber_delta is None:
            return LossInfo(0.5 * (value - target).square())
        return LossInfo(F.huber_loss(value, target, reduction="none", delta=self.huber_delta))

    def calc_priority(self, experience: Transitions, loss_info: LossInfo) -> Tensor:
        if not isinstance(experience.info, DqnInfo):  # a subclass returns another kind of info
            return super().calc_priority(experience, loss_info)
        return experience.info.value - self._td_target(experience, experience.info.next_value)

    @recordable
    def after_update(self) -> None:
        if branch(lambda: self.num_updates % self.target_update_period == 0):
            move_target(self.target_q, self.q, self.target_update_tau)
