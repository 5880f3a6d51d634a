"""Twin delayed DDPG (Fujimoto et al., 2018), and DDPG (Lillicrap et al., 2016) as a setting."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from gymnasium import Space, spaces
from torch import Tensor, nn
from torch.distributions import Normal

from alf_ddp.algorithms.temporal_difference import TdAlgorithm
from alf_ddp.data.records import AlgStep, LossInfo, Transitions
from alf_ddp.environments import TimeStep
from alf_ddp.errors import InputError, check_integer, check_number
from alf_ddp.networks import ActorDistributionNetwork, CriticNetwork
from alf_ddp.networks.action_box import bounded_box
from alf_ddp.networks.roles import make_network
from alf_ddp.optim.optimizers import Optimizer
from alf_ddp.optim.schedules import Schedule, check_schedule, value_at
from alf_ddp.optim.targets import check_tau, frozen, move_target, target_copy
from alf_ddp.recording import branch, recordable, varying


class Td3Info(NamedTuple):
    values: Tensor  # `[B, critics]`, of the stored action
    next_value: Tensor
    policy_value: Tensor | None  # None in the updates that leave the actor alone


@recordable(parts=False)
class Td3Algorithm(TdAlgorithm):
    """A deterministic policy for a bounded `Box`. Noise is in units of half the box's width.

    DDPG is `num_critics = 1`, `policy_delay = 1` and `target_noise = 0`.

    Args:
        actor_network_ctor: makes the policy from the two spaces; the action is its mode.
        exploration_noise: the deviation added to actions in training: a number or a schedule.
        target_noise: the deviation added to the target action, clipped at `target_noise_clip`.
        num_critics: the target is the smallest of this many estimates.
        policy_delay: the actor and the targets move once in this many updates.
        target_update_tau: how far the targets then follow.
        optimizer: for each of actor and critics that has none of its own.
    """

    action_spaces = (spaces.Box,)

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        actor_network_ctor: Callable[..., nn.Module] = ActorDistributionNetwork,
        critic_network_ctor: Callable[..., nn.Module] = CriticNetwork,
        gamma: float = 0.99,
        n_step: int = 1,
        exploration_noise: float | Schedule = 0.1,
        target_noise: float = 0.2,
        target_noise_clip: float = 0.5,
        num_critics: int = 2,
        policy_delay: int = 2,
        target_update_tau: float = 0.005,
        optimizer: Optimizer | None = None,
        actor_optimizer: Optimizer | None = None,
        critic_optimizer: Optimizer | None = None,
    ) -> None:
        super().__init__(optimizer, gamma, n_step)
        check_schedule("Td3Algorithm.exploration_noise", exploration_noise)
        check_number("Td3Algorithm.target_noise", target_noise)
        check_number("Td3Algorithm.target_noise_clip", target_noise_clip)
        check_integer("Td3Algorithm.num_critics", num_critics, 1, 1000)
        check_integer("Td3Algorithm.policy_delay", policy_delay, 1)
        check_tau("Td3Algorithm.target_update_tau", target_update_tau)
        self.exploration_noise, self.policy_delay = exploration_noise, policy_delay
        self.target_noise, self.target_noise_clip = target_noise, target_noise_clip
        self.target_update_tau = target_update_tau
        self.box = bounded_box("Td3Algorithm", action_space)

        name, both = "Td3Algorithm.{}_network_ctor".format, (observation_space, action_space)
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
        self.add_optimizer("critic", critic_optimizer, self.critics)
        self._find_recurrent_networks()

    def rollout_step(self, time_step: TimeStep, state: Any) -> AlgStep:
        action, state, _ = self.predict_step(time_step, state)
        deviation = varying(lambda: value_at(self.exploration_noise, self.progress))
        action, memory = self._perturbed(action, deviation), self._memory(state)
        memory.follow(self.critics, (time_step.observation, action))
        return AlgStep(action, memory.state())

    def predict_step(self, time_step: TimeStep, state: Any) -> AlgStep:
        memory = self._memory(state)
        return AlgStep(memory.step(self.actor, time_step.observation).mode, memory.state())

    def train_step(self, batch: Transitions, state: Any) -> AlgStep:
        memory, taken = self._memory(state), (batch.observation, batch.action)
        with torch.no_grad():
            action = memory.next(self.target_actor, batch.next_observation, batch.observation).mode
            action = self._perturbed(action, self.target_noise, self.target_noise_clip)
            following = batch.next_observation, action
            next_values = [memory.next(critic, following, taken) for critic in self.target_critics]
            next_value = torch.stack(next_values, 1).amin(1)
        values = torch.stack([memory.step(critic, taken) for critic in self.critics], 1)
        policy_value = None
        if branch(lambda: (self.num_updates + 1) % self.policy_delay == 0):
            action = memory.step(self.actor, batch.observation).mode
            with frozen(self.critics[0]):
                policy_value = memory.peek(self.critics[0], (batch.observation, action))
        return AlgStep(state=memory.state(), info=Td3Info(values, next_value, policy_value))

    def calc_loss(self, experience: Transitions) -> LossInfo:
        info = experience.info
        target = self._td_target(experience, info.next_value)
        critic = (info.values - target[..., None]).square().sum(-1)
        if info.policy_value is None:
            return LossInfo(critic, {"critic": critic})
        return LossInfo(critic - info.policy_value, {"critic": critic, "actor": -info.policy_value})

    def calc_priority(self, experience: Transitions, loss_info: LossInfo) -> Tensor:
        assert loss_info.extra is not None
        return (loss_info.extra["critic"] / len(self.critics)).sqrt()

    def after_update(self) -> None:
        if self.num_updates % self.policy_delay == 0:
            move_target(self.target_actor, self.actor, self.target_update_tau)
            move_target(self.target_critics, self.critics, self.target_update_tau)

    def _perturbed(self, action: Tensor, deviation: float, limit: float = torch.inf) -> Tensor:
        normal = Normal(torch.zeros_like(action), torch.ones_like(action), validate_args=False)
        noise = deviation * self.sample(normal)
        unit = self.box.to_unit(action) + noise.clamp(-limit, limit)
        return self.box.from_unit(unit.clamp(-1, 1))
