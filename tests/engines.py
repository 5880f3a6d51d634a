import torch

from alf_ddp.distributed.blocks import slots_of_blocks
from alf_ddp.engine.engine import Engine
from alf_ddp.environments.backends.batched import open_environment
from alf_ddp.training import TrainerConfig
from alf_ddp.training.build import build_algorithm


def start_engine(ctor, recipe, device="cpu", **settings):
    """An engine that is ready to iterate, with no trainer around it."""
    config = TrainerConfig(algorithm_ctor=ctor, **settings)
    size = recipe.num_parallel_environments
    dtype, blocks = getattr(torch, config.dtype), slots_of_blocks(size, config.exact_blocks or 0)
    environment = open_environment(recipe, 0, range(size), device, dtype, blocks=blocks)
    spaces = environment.observation_space, environment.action_space
    algorithm, _ = build_algorithm(config, spaces, 0)
    engine = Engine(
        algorithm.to(device), environment, config, seed=0, blocks=config.exact_blocks or 0
    )
    engine.start()
    return engine


def learner_of(engine):
    """The only one."""
    (learner,) = engine.learners.values()
    return learner
