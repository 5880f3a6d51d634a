"""Parallelised Q-network: Q-learning without replay or a target network (Gallici et al., 2025)."""

from collections.abc import Callable
from functools import partial
from typing import Any

from gymnasium import Space, spaces
from torch import Tensor, nn

from alf_ddp.algorithms.base import OnPolicyAlgorithm
from alf_ddp.algorithms.diagnostics import summarize_critic
from alf_ddp.common.validation import Fraction, check_arguments
from alf_ddp.data.records import AlgStep, Experience, LossInfo
from alf_ddp.data.returns import generalized_advantages
from alf_ddp.environments import TimeStep, split_mask
from alf_ddp.networks import QNetwork, make_network
from alf_ddp.networks import epsilon_greedy as epsilon_greedy_policy
from alf_ddp.optim.optimizers import Optimizer
from alf_ddp.optim.schedules import ScheduledFraction, value_at
from alf_ddp.recording import recordable, varying


@recordable(parts=False)
class PqnAlgorithm(OnPolicyAlgorithm):
    """PQN, which fits Q to the Q(lambda) returns of each unroll, in epochs of minibatches.

    PQN uses many parallel environments in place of a replay buffer, and layer normalization in
    place of a target network.

    Args:
        q_network_ctor: makes the Q-network, which may be recurrent. None means a `QNetwork` with
            layer normalization.
        td_lambda: the lambda of the Q(lambda) returns.
        epsilon_greedy: the probability of a random action in training, as a number or a schedule.
    """

    action_spaces = (spaces.Discrete,)

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        q_network_ctor: Callable[..., nn.Module] | None = None,
        gamma: Fraction = 0.99,
        td_lambda: Fraction = 0.65,
        epsilon_greedy: ScheduledFraction = 0.1,
        optimizer: Optimizer | None = None,
    ) -> None:
        super().__init__(optimizer)
        check_arguments("PqnAlgorithm", PqnAlgorithm.__init__, locals())
        self.gamma, self.td_lambda, self.epsilon_greedy = gamma, td_lambda, epsilon_greedy
        ctor = q_network_ctor or partial(QNetwork, normalization="layer")
        self.q = make_network(
            "PqnAlgorithm.q_network_ctor", "q", ctor, observation_space, action_space
        )

    def initial_state(self, batch_size: int) -> Any:
        return self.q.initial_state(batch_size) if hasattr(self.q, "initial_state") else ()

    def rollout_step(self, time_step: TimeStep, state: Any) -> AlgStep:
        epsilon = varying(lambda: value_at(self.epsilon_greedy, self.progress))
        self.summarize("epsilon", epsilon)
        values, state = self.q(time_step.observation, state)
        policy = epsilon_greedy_policy(values, epsilon, split_mask(time_step.observation)[1])
        return AlgStep(self.sample(policy), state, info=values.amax(1))

    def predict_step(self, time_step: TimeStep, state: Any) -> AlgStep:
        values, state = self.q(time_step.observation, state)
        return AlgStep(values.argmax(1), state)

    @recordable
    def estimate_value(self, time_step: TimeStep, state: Any) -> Tensor:
        values, _ = self.q(time_step.observation, state)
        return values.amax(1)

    @recordable
    def preprocess_experience(self, experience: Experience) -> Experience:
        """Computes the Q(lambda) returns G, `[T, B]`, and puts them into `info`.

        `G[t] = r[t] + gamma ((1 - lambda) max Q(s[t + 1]) + lambda G[t +
        1])`, which is the TD(lambda) return with `max Q` as the value function.
        """
        best_value = experience.info
        advantage = generalized_advantages(
            reward=experience.reward,
            value=best_value,
            done=experience.done,
            bootstrap_value=experience.bootstrap_value,
            gamma=self.gamma,
            td_lambda=self.td_lambda,
        )
        return experience._replace(info=best_value + advantage)

    def train_step(self, batch: Experience, state: Any) -> AlgStep:
        values, state = self.q(batch.observation, state)
        return AlgStep(
            state=state, info=(values.gather(1, batch.action[:, None])[:, 0], batch.info)
        )

    def calc_loss(self, experience: Experience) -> LossInfo:
        value, target = experience.info
        summarize_critic("q_value", value, target, experience.reward)
        return LossInfo(0.5 * (value - target).square())
