"""Small environments, each with one awkward habit."""

import os
import signal
import time

import gin
import gymnasium
import numpy as np
from gymnasium import spaces
from torch import nn

from alf_ddp.distributed.collectives import rank


class Counter(gymnasium.Env):
    """Shows its step count, always in the same array, and pays 5 a step."""

    observation_space = spaces.Box(0, np.inf, (1,), np.float32)

    def __init__(self, length=3, ending="truncated", action_space=None, actions=None, seeds=None):
        self.action_space = action_space or spaces.Discrete(2)
        self._length, self._ending = length, ending
        self._actions, self._seeds = actions, seeds
        self._count = np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if self._seeds is not None:
            self._seeds.append(seed)
        self._count[:] = 0
        return self._count, {}

    def step(self, action):
        assert self.action_space.contains(action), action
        if self._actions is not None:
            self._actions.append(action)
        self._count += 1
        over = self._count[0] == self._length
        terminated, truncated = (
            over and self._ending in (way, "both") for way in ("terminated", "truncated")
        )
        return self._count, 5.0, terminated, truncated, {"count": self._count[0]}


class Mixed(gymnasium.Env):
    """Nested observations with an image among them, and a lopsided box of actions."""

    observation_space = spaces.Dict(
        image=spaces.Box(0, 255, (8, 8, 3), np.uint8),
        rest=spaces.Tuple((spaces.Discrete(3, start=2), spaces.Box(-1, 1, (2,)))),
    )
    action_space = spaces.Box(np.float32([0, -7]), np.float32([1, -3]))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        terminated, truncated = self.np_random.random(2) < 0.05
        return self._observe(), float(action.sum()), terminated, truncated, {"x": action[0]}

    def _observe(self):
        random = self.np_random
        return {
            "image": random.integers(256, size=(8, 8, 3), dtype=np.uint8),
            "rest": (random.integers(2, 5), random.uniform(-1, 1, 2).astype(np.float32)),
        }


class Dials(gymnasium.Env):
    """Pays for each dial that is set as shown. The dials have different ranges."""

    observation_space = action_space = spaces.MultiDiscrete([2, 3], start=[-1, 4])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._show(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        reward = float((action == self._shown).sum())
        return self._show(), reward, self.np_random.random() < 0.2, False, {}

    def _show(self):
        self._shown = self.np_random.integers([-1, 4], [1, 7])
        return self._shown


@gin.configurable
class OwnQNetwork(nn.Module):
    def __init__(self, observation_space, action_space, width=4):
        super().__init__()
        self.mine = nn.Linear(observation_space.shape[0], width)
        self.last = nn.Linear(width, int(action_space.n))

    def forward(self, observation, state):
        return self.last(self.mine(observation).sin()).view(len(observation), -1), state


class Appended(gymnasium.ObservationWrapper):
    """Unknown to gin."""

    def __init__(self, env, value):
        super().__init__(env)
        self.observation_space = spaces.Box(-np.inf, np.inf, (env.observation_space.shape[0] + 1,))
        self._value = value

    def observation(self, observation):
        return np.append(observation, self._value)


class Board(gymnasium.Env):
    """Five moves on 8x8 squares with 12 planes."""

    observation_space, action_space = spaces.Box(0, 1, (8, 8, 12)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.random((8, 8, 12), np.float32), {}

    def step(self, action):
        return self.np_random.random((8, 8, 12), np.float32), float(action), False, False, {}


@gin.configurable
class Paced(gymnasium.Wrapper):
    """Takes its time while there is a file called slowly."""

    def step(self, action):
        time.sleep(0.05 * os.path.exists("slowly"))
        return self.env.step(action)


@gin.configurable
class Faulty(gymnasium.Wrapper):
    """Misbehaves on one worker, from its 20th step on."""

    def __init__(self, env, fault="raise", worker=1):
        super().__init__(env)
        self._fault = fault if rank() == worker else None
        self._steps = 0

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        self._steps += 1
        if self._steps >= 20:
            if self._fault == "raise":
                raise ValueError("the simulator broke")
            if self._fault == "hang":
                time.sleep(600)
            if self._fault == "crash":
                os.kill(os.getpid(), signal.SIGKILL)
        return observation, reward, *rest


gymnasium.register("Board-v0", Board, max_episode_steps=5)
gymnasium.register("Dials-v0", Dials, disable_env_checker=True)
gymnasium.register("Mixed-v0", Mixed, disable_env_checker=True)
gymnasium.register("Counter-v0", Counter, disable_env_checker=True)
gymnasium.register(
    "Words-v0", Counter, kwargs={"action_space": spaces.Text(2)}, disable_env_checker=True
)
