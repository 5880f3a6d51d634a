"""The algorithms and their base classes, with the names that it takes to write another."""

from alf_ddp.algorithms.actor_critic import ActorCriticAlgorithm, ActorCriticLoss
from alf_ddp.algorithms.base import Algorithm, OffPolicyAlgorithm, OnPolicyAlgorithm
from alf_ddp.algorithms.distillation import DistillationAlgorithm
from alf_ddp.algorithms.dqn import DqnAlgorithm
from alf_ddp.algorithms.ppo import PPOAlgorithm, PPOLoss
from alf_ddp.algorithms.sac import SacAlgorithm
from alf_ddp.algorithms.td3 import Td3Algorithm
from alf_ddp.algorithms.teacher import Teacher
from alf_ddp.data.records import AlgStep, Experience, LossInfo, Transitions
from alf_ddp.data.returns import clipped_value_loss, generalized_advantages
from alf_ddp.optim.adaptive_rate import AdaptiveRate
from alf_ddp.optim.optimizers import SGD, Adam, Optimizer, RMSprop
from alf_ddp.optim.schedules import CosineSchedule, LinearSchedule
from alf_ddp.optim.targets import bootstrapping, frozen, move_target, target_copy

__all__ = [
    "SGD",
    "ActorCriticAlgorithm",
    "ActorCriticLoss",
    "Adam",
    "AdaptiveRate",
    "AlgStep",
    "Algorithm",
    "CosineSchedule",
    "DistillationAlgorithm",
    "DqnAlgorithm",
    "Experience",
    "LinearSchedule",
    "LossInfo",
    "OffPolicyAlgorithm",
    "OnPolicyAlgorithm",
    "Optimizer",
    "PPOAlgorithm",
    "PPOLoss",
    "RMSprop",
    "SacAlgorithm",
    "Td3Algorithm",
    "Teacher",
    "Transitions",
    "bootstrapping",
    "clipped_value_loss",
    "frozen",
    "generalized_advantages",
    "move_target",
    "target_copy",
]
