"""TD7: TD3 with learned embeddings of states and actions (Fujimoto et al., 2023)."""

import math
from typing import Any, NamedTuple

import torch
from gymnasium import Space, spaces
from torch import Tensor, nn
from torch.distributions import Normal
from torch.nn import functional as F

from alf_ddp.algorithms.base import OffPolicyAlgorithm
from alf_ddp.algorithms.diagnostics import summarize_critic
from alf_ddp.common.validation import Count, Fraction, NonNegative, check_arguments
from alf_ddp.data.records import AlgStep, LossInfo, Transitions
from alf_ddp.distributed import global_extremes, update_once
from alf_ddp.environments import TimeStep
from alf_ddp.networks import EncodingNetwork, bounded_box, make_network
from alf_ddp.optim.optimizers import Optimizer
from alf_ddp.optim.schedules import Scheduled, value_at
from alf_ddp.optim.targets import frozen, move_target, target_copy
from alf_ddp.recording import branch, recordable, varying


def avg_l1_norm(values: Tensor) -> Tensor:
    """Divides each row of `[B, F]` by its mean absolute value."""
    return values / values.abs().mean(1, keepdim=True).clamp(min=1e-8)


def _layers(inputs: int, width: int, outputs: int, activation: type[nn.Module]) -> nn.Sequential:
    hidden = nn.Linear(inputs, width), activation(), nn.Linear(width, width), activation()
    return nn.Sequential(*hidden, nn.Linear(width, outputs))


def _as_vector(observation_space: Space[Any]) -> nn.Module:
    return EncodingNetwork(observation_space, fc_layer_params=None)


@recordable
class _Network(nn.Module):
    """Each of the three networks first turns the observation into one vector."""

    def __init__(self, observation_space: Space[Any]) -> None:
        super().__init__()
        self.reader = make_network(
            "Td7Algorithm", "encoder", _as_vector, observation_space, may_be_recurrent=False
        )
        (self.size,) = self.reader.output_space.shape

    def read(self, observation: Any) -> Tensor:
        return self.reader(observation, ())[0]


@recordable
class _Embeddings(_Network):
    """`z_s = f(s)`, and `z_sa = g(z_s, a)`, which is trained to predict the next `z_s`."""

    def __init__(self, observation_space: Space[Any], actions: int, width: int) -> None:
        super().__init__(observation_space)
        self.f = _layers(self.size, width, width, nn.ELU)
        self.g = _layers(width + actions, width, width, nn.ELU)

    def of_state(self, observation: Any) -> Tensor:
        return avg_l1_norm(self.f(self.read(observation)))

    def of_action(self, z_s: Tensor, action: Tensor) -> Tensor:
        return self.g(torch.cat([z_s, action], 1))


@recordable
class _Actor(_Network):
    def __init__(self, observation_space: Space[Any], actions: int, width: int) -> None:
        super().__init__(observation_space)
        self.first = nn.Linear(self.size, width)
        self.rest = _layers(2 * width, width, actions, nn.ReLU)

    def forward(self, observation: Any, z_s: Tensor) -> Tensor:
        features = avg_l1_norm(self.first(self.read(observation)))
        return self.rest(torch.cat([features, z_s], 1)).tanh()


@recordable
class _Critics(_Network):
    def __init__(self, observation_space: Space[Any], actions: int, width: int) -> None:
        super().__init__(observation_space)
        self.first = nn.ModuleList(nn.Linear(self.size + actions, width) for _ in range(2))
        self.rest = nn.ModuleList(_layers(3 * width, width, 1, nn.ELU) for _ in range(2))

    def forward(self, observation: Any, action: Tensor, z_s: Tensor, z_sa: Tensor) -> Tensor:
        """Both critics' values, `[B, 2]`."""
        inputs = torch.cat([self.read(observation), action], 1)
        values = [
            rest(torch.cat([avg_l1_norm(first(inputs)), z_sa, z_s], 1))
            for first, rest in zip(self.first, self.rest, strict=True)
        ]
        return torch.cat(values, 1)


class Td7Info(NamedTuple):
    embedding_error: Tensor
    values: Tensor  # `[B, 2]`: each critic's value of the stored action
    next_value: Tensor
    policy_value: Tensor | None  # None in the updates that leave the actor alone


@recordable(parts=False)
class Td7Algorithm(OffPolicyAlgorithm):
    """TD7, which is TD3 with learned state and action embeddings, for actions in a bounded `Box`.

    All noise is measured in units of half the box's width. To get the paper's prioritized replay,
    set `TrainerConfig.priority_replay = True` with an alpha of 0.4 and a beta of 0, as the recipe
    `td7` does. The paper's policy checkpoints are not implemented. Instead, evaluate the run and
    take its best model.

    Args:
        width: the size of the embeddings, and of every hidden layer.
        target_update_period: the number of updates between two refreshes of the target networks and
            the fixed embeddings.

    The other arguments are those of `Td3Algorithm`.
    """

    action_spaces = (spaces.Box,)
    has_separable_networks = False  # the actor and the critics read the embeddings

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        width: Count = 256,
        gamma: Fraction = 0.99,
        exploration_noise: Scheduled = 0.1,
        target_noise: NonNegative = 0.2,
        target_noise_clip: NonNegative = 0.5,
        policy_delay: Count = 2,
        target_update_period: Count = 250,
        optimizer: Optimizer | None = None,
    ) -> None:
        super().__init__(optimizer, gamma)
        check_arguments("Td7Algorithm", Td7Algorithm.__init__, locals())
        self.exploration_noise, self.policy_delay = exploration_noise, policy_delay
        self.target_noise, self.target_noise_clip = target_noise, target_noise_clip
        self.target_update_period = target_update_period
        self.box = bounded_box("Td7Algorithm", action_space)
        sizes = observation_space, self.box.radius.numel(), width
        self.embeddings = _Embeddings(*sizes)
        self.actor = _Actor(*sizes)
        self.critics = _Critics(*sizes)
        # The actor and the critics read the embeddings of the last refresh. Their target networks
        # read those of the refresh before that.
        self.fixed_embeddings = target_copy(self.embeddings)
        self.target_embeddings = target_copy(self.embeddings)
        self.target_actor, self.target_critics = target_copy(self.actor), target_copy(self.critics)
        for name in ("embeddings", "actor", "critics"):
            self.add_optimizer(name, None, getattr(self, name))
        # The lowest and the highest TD target: so far, and as of the last refresh.
        self.seen_range: Tensor
        self.target_range: Tensor
        self.register_buffer("seen_range", torch.tensor([math.inf, -math.inf]))
        self.register_buffer("target_range", torch.zeros(2))

    def rollout_step(self, time_step: TimeStep, state: Any) -> AlgStep:
        action = self._policy(time_step.observation)
        deviation = varying(lambda: value_at(self.exploration_noise, self.progress))
        return AlgStep(self._in_box((action + deviation * self._noise(action)).clamp(-1, 1)))

    def predict_step(self, time_step: TimeStep, state: Any) -> AlgStep:
        return AlgStep(self._in_box(self._policy(time_step.observation)))

    def train_step(self, batch: Transitions, state: Any) -> AlgStep:
        observation, fixed = batch.observation, self.fixed_embeddings
        action = self.box.to_unit(batch.action).reshape(len(batch.action), -1)
        with torch.no_grad():
            next_z_s = self.embeddings.of_state(batch.next_observation)
            next_value = self._next_value(batch.next_observation)
        predicted = self.embeddings.of_action(self.embeddings.of_state(observation), action)
        z_s = fixed.of_state(observation)
        values = self.critics(observation, action, z_s, fixed.of_action(z_s, action))
        policy_value = None
        if branch(lambda: (self.num_updates + 1) % self.policy_delay == 0):
            own = self.actor(observation, z_s)
            with frozen(self.critics):
                own_values = self.critics(observation, own, z_s, fixed.of_action(z_s, own))
            policy_value = own_values.mean(1)
        embedding_error = (predicted - next_z_s).square().mean(1)
        return AlgStep(info=Td7Info(embedding_error, values, next_value, policy_value))

    def calc_loss(self, experience: Transitions) -> LossInfo:
        info, target = experience.info, self._target(experience)
        summarize_critic("q_value", info.values[..., 0], target, experience.reward)
        lowest, highest = global_extremes(target)
        update_once(lambda: self._widen_range(lowest, highest))
        targets = target[..., None].expand_as(info.values)
        terms = {
            "embeddings": info.embedding_error,
            "critic": F.huber_loss(info.values, targets, reduction="none").sum(-1),
        }
        if info.policy_value is None:
            return LossInfo(terms["embeddings"] + terms["critic"], terms)
        terms["actor"] = -info.policy_value
        return LossInfo(terms["embeddings"] + terms["critic"] + terms["actor"], terms)

    def calc_priority(self, experience: Transitions, loss_info: LossInfo) -> Tensor:
        """Returns the larger of the critics' absolute TD errors, `[T, B]`, but at least 1.

        Below 1 the Huber loss is quadratic, and steps are sampled uniformly, so no importance
        weights are needed.
        """
        errors = experience.info.values - self._target(experience)[..., None]
        return errors.abs().amax(-1).clamp(min=1)

    @recordable
    def after_update(self) -> None:
        if branch(lambda: self.num_updates % self.target_update_period == 0):
            move_target(self.target_actor, self.actor, tau=1.0)
            move_target(self.target_critics, self.critics, tau=1.0)
            move_target(self.target_embeddings, self.fixed_embeddings, tau=1.0)
            move_target(self.fixed_embeddings, self.embeddings, tau=1.0)
            self.target_range.copy_(self.seen_range)

    def _policy(self, observation: Any) -> Tensor:
        return self.actor(observation, self.fixed_embeddings.of_state(observation))

    def _next_value(self, observation: Any) -> Tensor:
        z_s = self.target_embeddings.of_state(observation)
        action, limit = self.target_actor(observation, z_s), self.target_noise_clip
        noise = (self.target_noise * self._noise(action)).clamp(-limit, limit)
        action = (action + noise).clamp(-1, 1)
        z_sa = self.target_embeddings.of_action(z_s, action)
        return self.target_critics(observation, action, z_s, z_sa).amin(1)

    def _target(self, experience: Transitions) -> Tensor:
        """The next value is clipped to the range of earlier targets, which curbs extrapolation."""
        next_value = experience.info.next_value.clamp(*self.target_range)
        return experience.reward + experience.discount * next_value

    def _widen_range(self, lowest: Tensor, highest: Tensor) -> None:
        low, high = self.seen_range
        self.seen_range.copy_(torch.stack([low.minimum(lowest), high.maximum(highest)]))

    def _noise(self, like: Tensor) -> Tensor:
        return self.sample(
            Normal(torch.zeros_like(like), torch.ones_like(like), validate_args=False)
        )

    def _in_box(self, action: Tensor) -> Tensor:
        return self.box.from_unit(action.reshape(-1, *self.box.radius.shape))
