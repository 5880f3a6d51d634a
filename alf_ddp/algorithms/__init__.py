"""Algorithms, their base classes, and the maths that they share."""

from alf_ddp.algorithms.actor_critic import ActorCriticAlgorithm, ActorCriticLoss
from alf_ddp.algorithms.algorithm import Algorithm
from alf_ddp.algorithms.dqn import DqnAlgorithm
from alf_ddp.algorithms.off_policy import OffPolicyAlgorithm
from alf_ddp.algorithms.on_policy import OnPolicyAlgorithm
from alf_ddp.algorithms.optimizers import SGD, Adam, Optimizer, RMSprop
from alf_ddp.algorithms.ppo import PPOAlgorithm, PPOLoss
from alf_ddp.algorithms.records import AlgStep, Experience, LossInfo, Transitions
from alf_ddp.algorithms.returns import generalized_advantages
from alf_ddp.algorithms.sac import SacAlgorithm
from alf_ddp.algorithms.schedules import CosineSchedule, LinearSchedule
from alf_ddp.algorithms.targets import frozen, move_target, target_copy
from alf_ddp.algorithms.td3 import Td3Algorithm

__all__ = [
    "SGD",
    "ActorCriticAlgorithm",
    "ActorCriticLoss",
    "Adam",
    "AlgStep",
    "Algorithm",
    "CosineSchedule",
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
    "Transitions",
    "frozen",
    "generalized_advantages",
    "move_target",
    "target_copy",
]
