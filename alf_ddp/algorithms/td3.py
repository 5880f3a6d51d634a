"""Twin delayed DDPG (Fujimoto et al., 2018), and DDPG (Lillicrap et al., 2016) as a setting."""

from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import torch
from gymnasium import Space, spaces
from torch import Tensor, nn
from torch.distributions import Normal, Uniform

from alf_ddp.algorithms.diagnostics import summarize_critic
from alf_ddp.algorithms.temporal_difference import TdAlgorithm
from alf_ddp.common.validation import (
    Count,
    Fraction,
    NonNegative,
    PositiveFraction,
    check_arguments,
    integers,
)
from alf_ddp.data.records import AlgStep, LossInfo, Transitions
from alf_ddp.data.returns import value_loss
from alf_ddp.environments import TimeStep
from alf_ddp.errors import InputError
from alf_ddp.networks import ActorDistributionNetwork, CriticNetwork, SharedEncoder
from alf_ddp.networks.action_box import bounded_box
from alf_ddp.networks.distributions import mode
from alf_ddp.networks.roles import make_network
from alf_ddp.optim.optimizers import Optimizer
from alf_ddp.optim.schedules import Scheduled, value_at
from alf_ddp.optim.targets import frozen, move_target, target_copy
from alf_ddp.recording import branch, recordable, varying


class Td3Info(NamedTuple):
    values: Tensor  # `[B, critics]`: each critic's value of the stored action
    next_value: Tensor
    policy_value: Tensor | None  # None in the updates that leave the actor alone


@recordable(parts=False)
class Td3Algorithm(TdAlgorithm):
    """TD3, which learns a deterministic policy for actions in a bounded `Box`.

    All noise is measured in units of half the box's width. To get DDPG, set `num_critics = 1`,
    `policy_delay = 1` and `target_noise = 0`.

    Args:
        actor_network_ctor: makes the policy from the observation space and the action space. The
            action is the mode of the network's distribution.
        exploration_noise: the standard deviation of the noise that is added to actions in training,
            as a number or a schedule.
        target_noise: the standard deviation of the noise that is added to the target action. That
            noise is clipped at `target_noise_clip`.
        num_critics: the number of critics. The TD target uses the smallest of their estimates.
        policy_delay: the actor is trained once in this many updates.
        target_update_tau: the fraction by which the target networks move towards the trained ones.
        optimizer: the optimizer settings for the actor and the critics. `actor_optimizer` and
            `critic_optimizer` each override them for one of the two.
        target_update_period: the target networks move once in this many updates of the actor.
        exploration_damping: each step's noise is a new draw plus `1 - exploration_damping` times
            the previous noise (an Ornstein-Uhlenbeck process). With a value below 1, the noise is
            part of the recurrent state.
        random_action_probability: the probability of a uniformly random action in training.
        action_l2: the weight of a penalty on the squared actions in the actor's loss. The actions
            are scaled to [-1, 1] for this.
        td_lambda, huber_delta: settings of the critics' targets and loss, as for `DqnAlgorithm`.
        encoder_ctor: makes an encoder that the actor and the critics share. See `SharedEncoder`.
    """

    action_spaces = (spaces.Box,)

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        actor_network_ctor: Callable[..., nn.Module] = ActorDistributionNetwork,
        critic_network_ctor: Callable[..., nn.Module] = CriticNetwork,
        gamma: Fraction = 0.99,
        n_step: int = 1,
        exploration_noise: Scheduled = 0.1,
        target_noise: NonNegative = 0.2,
        target_noise_clip: NonNegative = 0.5,
        num_critics: Annotated[int, integers(1, 1000)] = 2,
        policy_delay: Count = 2,
        target_update_tau: PositiveFraction = 0.005,
        optimizer: Optimizer | None = None,
        actor_optimizer: Optimizer | None = None,
        critic_optimizer: Optimizer | None = None,
        target_update_period: Count = 1,
        exploration_damping: Fraction = 1.0,
        random_action_probability: Fraction = 0.0,
        action_l2: NonNegative = 0.0,
        td_lambda: Fraction = 0.0,
        huber_delta: float | None = None,
        encoder_ctor: Callable[..., nn.Module] | None = None,
    ) -> None:
        super().__init__(optimizer, gamma, n_step, td_lambda, huber_delta)
        check_arguments("Td3Algorithm", Td3Algorithm.__init__, locals())
        self.exploration_noise, self.policy_delay = exploration_noise, policy_delay
        self.target_noise, self.target_noise_clip = target_noise, target_noise_clip
        self.target_update_tau, self.target_update_period = target_update_tau, target_update_period
        self.exploration_damping, self.action_l2 = exploration_damping, action_l2
        self.random_action_probability = random_action_probability
        self.box = bounded_box("Td3Algorithm", action_space)

        self.shared_encoder = SharedEncoder(
            "Td3Algorithm.encoder_ctor", encoder_ctor, observation_space
        )
        name = "Td3Algorithm.{}_network_ctor".format
        both = self.shared_encoder.output_space, action_space
        self.actor = make_network(name("actor"), "actor", actor_network_ctor, *both)
        if getattr(self.actor, "_deviation_is_set", False):
            raise InputError(
                "Td3Algorithm never reads its actor's initial_std or state_dependent_std. Leave "
                "them at their defaults, and set Td3Algorithm.exploration_noise."
            )
        self.critics = nn.ModuleList(
            make_network(name("critic"), "critic", critic_network_ctor, *both)
            for _ in range(num_critics)
        )
        self.target_actor, self.target_critics = target_copy(self.actor), target_copy(self.critics)
        self.add_optimizer("actor", actor_optimizer, self.actor)
        self.add_optimizer("critic", critic_optimizer, self.critics, self.shared_encoder)
        self._find_recurrent_networks()

    def initial_state(self, batch_size: int) -> Any:
        state = super().initial_state(batch_size)
        if self.exploration_damping == 1:
            return state
        radius = self.box.radius
        return dict(state) | {"noise": radius.new_zeros(batch_size, *radius.shape)}

    def rollout_step(self, time_step: TimeStep, state: Any) -> AlgStep:
        action, state, _ = self.predict_step(time_step, state)
        deviation = varying(lambda: value_at(self.exploration_noise, self.progress))
        noise = self._normal_noise(action, deviation)
        if self.exploration_damping < 1:
            noise = noise + (1 - self.exploration_damping) * state["noise"]
            state = state | {"noise": noise}
        action, memory = self._with_noise(action, noise), self._memory_from(state)
        if self.random_action_probability:
            action = self._sometimes_random(action)
        if self.is_recurrent:
            memory.follow(self.critics, (self.shared_encoder(time_step.observation), action))
        return AlgStep(action, memory.state())

    def predict_step(self, time_step: TimeStep, state: Any) -> AlgStep:
        memory, features = self._memory_from(state), self.shared_encoder(time_step.observation)
        return AlgStep(mode(memory.step(self.actor, features)), memory.state())

    def train_step(self, batch: Transitions, state: Any) -> AlgStep:
        trained, features, next_features = self.shared_encoder.for_learning(
            batch.observation, batch.next_observation
        )
        memory, taken = self._memory_from(state), (trained, batch.action)
        with torch.no_grad():
            action = mode(memory.next(self.target_actor, next_features, features))
            noise = self._normal_noise(action, self.target_noise)
            noise = noise.clamp(-self.target_noise_clip, self.target_noise_clip)
            following = next_features, self._with_noise(action, noise)
            next_values = [memory.next(critic, following, taken) for critic in self.target_critics]
            next_value = torch.stack(next_values, 1).amin(1)
        values = torch.stack([memory.step(critic, taken) for critic in self.critics], 1)
        policy_value = None
        if branch(lambda: (self.num_updates + 1) % self.policy_delay == 0):
            action = mode(memory.step(self.actor, features))
            with frozen(self.critics[0]):
                policy_value = memory.peek(self.critics[0], (features, action))
            if self.action_l2:
                squares = self.box.to_unit(action).square().reshape(action.shape[0], -1).sum(1)
                policy_value = policy_value - self.action_l2 * squares
        return AlgStep(state=memory.state(), info=Td3Info(values, next_value, policy_value))

    def calc_loss(self, experience: Transitions) -> LossInfo:
        info = experience.info
        target = self._td_target(experience, info.next_value)
        summarize_critic("q_value", info.values[..., 0], target, experience.reward)
        critic = value_loss(info.values, target[..., None], self.huber_delta).sum(-1)
        if info.policy_value is None:
            return LossInfo(critic, {"critic": critic})
        return LossInfo(critic - info.policy_value, {"critic": critic, "actor": -info.policy_value})

    def calc_priority(self, experience: Transitions, loss_info: LossInfo) -> Tensor:
        # a subclass returns another kind of info
        if not isinstance(info := experience.info, Td3Info):
            return super().calc_priority(experience, loss_info)
        target = self._td_target(experience, info.next_value)
        return (info.values - target[..., None]).square().mean(-1).sqrt()

    @recordable
    def after_update(self) -> None:
        period = self.policy_delay * self.target_update_period
        if branch(lambda: self.num_updates % period == 0):
            move_target(self.target_actor, self.actor, self.target_update_tau)
            move_target(self.target_critics, self.critics, self.target_update_tau)

    def _normal_noise(self, action: Tensor, deviation: float) -> Tensor:
        normal = Normal(torch.zeros_like(action), torch.ones_like(action), validate_args=False)
        return deviation * self.sample(normal)

    def _with_noise(self, action: Tensor, noise: Tensor) -> Tensor:
        return self.box.from_unit((self.box.to_unit(action) + noise).clamp(-1, 1))

    def _sometimes_random(self, action: Tensor) -> Tensor:
        ones = torch.ones_like(action)
        one = action.new_ones(action.shape[0], *[1] * (action.dim() - 1))
        chosen = self.sample(Uniform(0 * one, one, validate_args=False))
        random = self.box.from_unit(self.sample(Uniform(-ones, ones, validate_args=False)))
        return torch.where(chosen < self.random_action_probability, random, action)
