"""A student learns a teacher's actions on its own rollouts, as in DAgger (Ross et al., 2011)."""

from collections.abc import Callable
from typing import Any

from gymnasium import Space, spaces
from torch import nn

from alf_ddp.algorithms.base import OnPolicyAlgorithm
from alf_ddp.algorithms.teacher import PolicySource, Teacher
from alf_ddp.common.validation import Positive, check_arguments
from alf_ddp.data.records import AlgStep, Experience, LossInfo
from alf_ddp.data.returns import value_loss
from alf_ddp.data.rollout import is_empty
from alf_ddp.environments import TimeStep
from alf_ddp.networks import ActorDistributionNetwork
from alf_ddp.networks.distributions import log_prob, mode
from alf_ddp.networks.recurrent import initial_state_of
from alf_ddp.networks.roles import make_network
from alf_ddp.optim.optimizers import Optimizer
from alf_ddp.recording import recordable


@recordable(parts=False)
class DistillationAlgorithm(OnPolicyAlgorithm):
    """Trains a student to imitate a stored teacher, on the student's own rollouts.

    The student acts, and the teacher labels each step with its greedy action. For continuous
    actions, the loss is the squared error between the greedy actions of the two. For discrete
    actions, it is the cross-entropy. Rewards are not used. `TrainerConfig` sets the epochs and
    minibatches, as for PPO.

    Args:
        teacher: the `StoredPolicy` to imitate. It may read parts of the observation that the
            student does not.
        actor_network_ctor: makes the student's network, which may be recurrent. The network's
            `initial_std` sets the exploration noise of the rollouts, and is not learned.
        huber_delta: if given, the Huber loss replaces the squared error. It grows linearly for
            errors above this value.
    """

    action_spaces = (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary, spaces.Box)

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        teacher: PolicySource,
        actor_network_ctor: Callable[..., nn.Module] = ActorDistributionNetwork,
        huber_delta: Positive | None = None,
        optimizer: Optimizer | None = None,
    ) -> None:
        super().__init__(optimizer)
        check_arguments("DistillationAlgorithm", DistillationAlgorithm.__init__, locals())
        setting = "DistillationAlgorithm.actor_network_ctor"
        # PPO's policy has the same name, so that PPO can go on from the student's weights.
        self.actor = make_network(
            setting, "actor", actor_network_ctor, observation_space, action_space
        )
        self.teacher = Teacher(teacher)
        self.huber_delta = huber_delta
        self._is_continuous = isinstance(action_space, spaces.Box)

    def initial_state(self, batch_size: int) -> Any:
        state = {
            "actor": initial_state_of(self.actor, batch_size),
            "teacher": self.teacher.initial_state(batch_size),
        }
        return () if is_empty(state) else state

    def predict_step(self, time_step: TimeStep, state: Any) -> AlgStep:
        policy, state = self._policy(time_step.observation, state)
        return AlgStep(mode(policy), state)

    def rollout_step(self, time_step: TimeStep, state: Any) -> AlgStep:
        policy, state = self._policy(time_step.observation, state)
        if not self.teacher.is_loaded:  # outside training, the teacher is not loaded
            return AlgStep(self.sample(policy), state)
        target, teachers_state = self.teacher(state["teacher"] if state else ())
        state = state | {"teacher": teachers_state} if state else ()
        return AlgStep(self.sample(policy), state, info=target)

    def train_step(self, batch: Experience, state: Any) -> AlgStep:
        policy, state = self._policy(batch.observation, state)
        if not self._is_continuous:
            return AlgStep(state=state, info=-log_prob(policy, batch.info))
        errors = value_loss(mode(policy), batch.info, self.huber_delta)
        return AlgStep(state=state, info=errors.reshape(len(errors), -1).mean(1))

    def calc_loss(self, experience: Experience) -> LossInfo:
        return LossInfo(experience.info)

    def _policy(self, observation: Any, state: Any) -> tuple[Any, Any]:
        policy, own_state = self.actor(observation, state["actor"] if state else ())
        return policy, state | {"actor": own_state} if state else ()
