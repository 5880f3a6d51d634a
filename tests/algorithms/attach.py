import torch

from alf_ddp.algorithms.rollout import Rollout
from alf_ddp.environments.environment import Environment
from alf_ddp.training import TrainerConfig
from alf_ddp.training.assembly import build_algorithm, plan_batches


def attach(ctor, recipe, **settings):
    """An algorithm that is ready for train_iter, with no trainer around it."""
    config = TrainerConfig(algorithm_ctor=ctor, **settings)
    size = recipe.num_parallel_environments
    environment = Environment(recipe, 0, range(size), dtype=getattr(torch, config.dtype))
    algorithm = build_algorithm(config, environment.observation_space, environment.action_space, 0)
    rollout = Rollout(environment, 0, algorithm._placed_initial_state(size))
    algorithm._attach(rollout, plan_batches(config, algorithm, environment))
    return algorithm
