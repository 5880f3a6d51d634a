"""Algorithms, their base classes, and the maths that they share."""

from alf_ddp.algorithms.actor_critic import ActorCriticAlgorithm, ActorCriticLoss
from alf_ddp.algorithms.algorithm import Algorithm
from alf_ddp.algorithms.on_policy import OnPolicyAlgorithm
from alf_ddp.algorithms.optimizers import SGD, Adam, Optimizer, RMSprop
from alf_ddp.algorithms.records import AlgStep, Experience, LossInfo
from alf_ddp.algorithms.returns import generalized_advantages
from alf_ddp.algorithms.schedules import CosineSchedule, LinearSchedule

__all__ = [
    "SGD",
    "ActorCriticAlgorithm",
    "ActorCriticLoss",
    "Adam",
    "AlgStep",
    "Algorithm",
    "CosineSchedule",
    "Experience",
    "LinearSchedule",
    "LossInfo",
    "OnPolicyAlgorithm",
    "Optimizer",
    "RMSprop",
    "generalized_advantages",
]
