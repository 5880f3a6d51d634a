"""The bundled algorithms, their base classes, and the tools for writing your own."""

from alf_ddp.algorithms.actor_critic import ActorCriticAlgorithm, ActorCriticLoss
from alf_ddp.algorithms.base import Algorithm, OffPolicyAlgorithm, OnPolicyAlgorithm
from alf_ddp.algorithms.crossq import CrossQAlgorithm
from alf_ddp.algorithms.diagnostics import summarize_critic, summarize_policy
from alf_ddp.algorithms.distillation import DistillationAlgorithm
from alf_ddp.algorithms.dqn import DqnAlgorithm
from alf_ddp.algorithms.ppo import PPOAlgorithm, PPOLoss
from alf_ddp.algorithms.pqn import PqnAlgorithm
from alf_ddp.algorithms.qr_dqn import QrDqnAlgorithm
from alf_ddp.algorithms.reward_bonus import RandomNetworkDistillation, RewardBonus
from alf_ddp.algorithms.sac import SacAlgorithm
from alf_ddp.algorithms.td3 import Td3Algorithm
from alf_ddp.algorithms.td7 import Td7Algorithm
from alf_ddp.algorithms.teacher import Teacher
from alf_ddp.common.nests import joined
from alf_ddp.data.records import AlgStep, Experience, LossInfo, Transitions
from alf_ddp.data.returns import clipped_value_loss, generalized_advantages
from alf_ddp.optim.adaptive_rate import AdaptiveRate
from alf_ddp.optim.optimizers import SGD, Adam, AdamW, Optimizer, RMSprop
from alf_ddp.optim.schedules import CosineSchedule, LinearSchedule, value_at
from alf_ddp.optim.targets import bootstrapping, evaluating, frozen, move_target, target_copy

__all__ = [
    "SGD",
    "ActorCriticAlgorithm",
    "ActorCriticLoss",
    "Adam",
    "AdamW",
    "AdaptiveRate",
    "AlgStep",
    "Algorithm",
    "CosineSchedule",
    "CrossQAlgorithm",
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
    "PqnAlgorithm",
    "QrDqnAlgorithm",
    "RMSprop",
    "RandomNetworkDistillation",
    "RewardBonus",
    "SacAlgorithm",
    "Td3Algorithm",
    "Td7Algorithm",
    "Teacher",
    "Transitions",
    "bootstrapping",
    "clipped_value_loss",
    "evaluating",
    "frozen",
    "generalized_advantages",
    "joined",
    "move_target",
    "summarize_critic",
    "summarize_policy",
    "target_copy",
    "value_at",
]
