"""An environment of any space, whose results can be altered, and short runs on it."""

import copy
from functools import partial

import gymnasium
import numpy as np
import torch
from gymnasium import spaces

from alf_ddp import load_policy
from alf_ddp.algorithms import PPOAlgorithm
from alf_ddp.common.nests import map_tensors
from alf_ddp.environments import create_environment
from alf_ddp.networks import ActorDistributionNetwork, ValueNetwork
from alf_ddp.training import TrainerConfig, train

VECTOR = spaces.Box(-1, 1, (4,), np.float32)


class Toy(gymnasium.Env):
    """Five steps of random observations. `alter(name, value, step)` may replace any result."""

    def __init__(self, space=VECTOR, actions=None, alter=lambda name, value, step: value):
        self.observation_space = copy.deepcopy(space)
        self.action_space, self._alter = spaces.Discrete(2) if actions is None else actions, alter

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self._step = 0
        return self._alter("observation", self.observation_space.sample(), 0), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self._step += 1
        results = {
            "observation": self.observation_space.sample(),
            "reward": float(np.sum(action) > 0),
            "terminated": self._step == 5,
            "truncated": False,
            "info": {"steps": self._step},
        }
        return tuple(self._alter(name, value, self._step) for name, value in results.items())


def toys(*args, slots=3, options=None, **changes):
    """A recipe. Each of `changes` takes a result and the step, and gives another."""

    def alter(name, value, step):
        return changes[name](value, step) if name in changes else value

    return create_environment(None, slots, partial(Toy, *args, alter=alter), **options or {})


def pixels(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


def convolutional(kernel=3):
    layers = {"conv_layer_params": ((2, kernel, 1),), "fc_layer_params": (4,)}
    return partial(
        PPOAlgorithm,
        actor_network_ctor=partial(ActorDistributionNetwork, **layers),
        value_network_ctor=partial(ValueNetwork, **layers),
    )


def train_briefly(recipe, folder="run", ctor=PPOAlgorithm, flags=None, **settings):
    defaults = {"unroll_length": 6, "num_iterations": 2, "record_steps": False}
    config = TrainerConfig(algorithm_ctor=ctor, **defaults | settings)
    return train(
        config, recipe, folder, **{"threads_per_worker": 1, "device": "cpu"} | (flags or {})
    )


def policy_of(recipe, folder="run", ctor=PPOAlgorithm):
    return load_policy(folder, algorithm_ctor=ctor, environment=recipe)


class Bandit(gymnasium.Env):
    """Episodes of one step, which always show a 1. `pay(action, generator)` gives the reward."""

    observation_space = spaces.Box(-1, 1, (1,), np.float32)
    SHOWN = np.ones(1, np.float32)

    def __init__(self, pay, actions=None):
        self._pay, self.action_space = pay, actions or spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.SHOWN, {}

    def step(self, action):
        return self.SHOWN, float(self._pay(action, self.np_random)), True, False, {}


def bandits(pay=lambda *_: 0, actions=None, **options):
    return create_environment(None, 4, partial(Bandit, pay, actions), **options)


def interval(low, high, size=1):
    return spaces.Box(low, high, (size,), np.float32)


def noting_batches(kind):
    """A subclass of the algorithm, and the list into which it copies what it learns from."""
    batches = []

    class Noting(kind):
        def calc_loss(self, experience):
            batches.append(map_tensors(lambda x: x.detach().clone(), experience))
            return super().calc_loss(experience)

    return Noting, batches


def joined(batches, pick):
    return torch.cat([pick(batch).flatten() for batch in batches]).numpy()
