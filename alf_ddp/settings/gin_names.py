"""Gives the library's classes and functions their gin names. Importing this is what does it."""

import gin
import gymnasium

from alf_ddp import algorithms, environments, networks, training

MODULE = "alf_ddp"

# gin changes these classes in place, so that bindings also reach the ones made by default.
for _class in (
    training.TrainerConfig,
    training.MlflowTracker,
    training.SaveVideos,
    training.StopAfterTime,
    training.StopAtReturn,
    training.StopWithoutImprovement,
    training.WandbTracker,
    algorithms.ActorCriticAlgorithm,
    algorithms.ActorCriticLoss,
    algorithms.DistillationAlgorithm,
    algorithms.DqnAlgorithm,
    algorithms.PPOAlgorithm,
    algorithms.PPOLoss,
    algorithms.SacAlgorithm,
    algorithms.Td3Algorithm,
    algorithms.CrossQAlgorithm,
    algorithms.PqnAlgorithm,
    algorithms.QrDqnAlgorithm,
    algorithms.Td7Algorithm,
    algorithms.RandomNetworkDistillation,
    algorithms.Adam,
    algorithms.AdamW,
    algorithms.RMSprop,
    algorithms.SGD,
    algorithms.CosineSchedule,
    algorithms.LinearSchedule,
    networks.ActorDistributionNetwork,
    networks.CriticNetwork,
    networks.EncodingNetwork,
    networks.QNetwork,
    networks.ValueNetwork,
    environments.KeepObservations,
    environments.TensorCartPole,
    environments.TensorPendulum,
):
    gin.configurable(_class, module=MODULE)

create_environment = gin.external_configurable(environments.create_environment, module=MODULE)
gin.external_configurable(environments.load_gym, module=MODULE)
gin.external_configurable(environments.load_gymnasium, module=MODULE)
gin.external_configurable(environments.load_mjlab, module=MODULE)
gin.external_configurable(environments.load_pettingzoo, module=MODULE)

for _name in (
    "AtariPreprocessing",
    "FilterObservation",
    "FlattenObservation",
    "FrameStackObservation",
    "GrayscaleObservation",
    "ResizeObservation",
    "TimeLimit",
):
    gin.external_configurable(getattr(gymnasium.wrappers, _name), module="gymnasium.wrappers")


def is_ours(full_name: str) -> bool:
    return full_name.startswith(f"{MODULE}.")
