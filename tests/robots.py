"""Stand-ins with the interfaces of robot simulators, whose results can be worked out by hand.

An environment's `actor` group is its episode's length so far, and its `critic` group ten times
that. A step pays 1. The second environment falls at its step 2, and all have a limit of 3 steps.
"""

import os
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import torch
from gymnasium import spaces

GROUPS = spaces.Dict({key: spaces.Box(-99, 99, (1,)) for key in ("actor", "critic")})


@dataclass
class OwnSpace:
    shape: tuple = ()
    dtype: str = "float32"


@dataclass
class OwnBox(OwnSpace):
    low: float = -torch.inf
    high: float = torch.inf


@dataclass
class OwnDict(OwnSpace):
    spaces: dict = field(default_factory=dict)


class Counters:
    """As the real ones do, it writes each step into the same tensors and the same `extras`."""

    def __init__(self, num_envs, device, limit=3):
        with Path("made.txt").open("a") as made:
            print(os.getpid(), num_envs, file=made)
        self.num_envs, self.device, self.max_episode_length = num_envs, device, limit
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.long, device=device)
        self.groups = {key: torch.zeros(num_envs, 1, device=device) for key in GROUPS}
        self.falls = torch.arange(num_envs, device=device) == 1
        self.extras = {}

    def observe(self):
        self.groups["actor"].copy_(self.episode_length_buf[:, None])
        self.groups["critic"].copy_(10 * self.episode_length_buf[:, None])
        return self.groups

    def move(self):
        self.episode_length_buf += 1
        terminated = self.falls & (self.episode_length_buf == 2)
        truncated = self.episode_length_buf >= self.max_episode_length
        self.extras["log"] = {"/age": self.episode_length_buf, "Level/now": 7, "text": "hello"}
        return torch.ones_like(self.groups["actor"][:, 0]), terminated, truncated

    def close(self):
        pass


class MjlabLike(Counters):
    metadata = {"render_modes": [None]}  # noqa: RUF012
    single_observation_space = OwnDict(spaces={key: OwnBox((1,)) for key in GROUPS})
    single_action_space = OwnBox((2,))

    def __init__(self, num_envs, device, is_finite_horizon=False, **options):
        super().__init__(num_envs, device, **options)
        self.cfg = SimpleNamespace(auto_reset=True, is_finite_horizon=is_finite_horizon)

    def reset(self, *, seed=None, env_ids=None, options=None):
        self.episode_length_buf[slice(None) if env_ids is None else env_ids] = 0
        self.extras["log"] = {"resets": self.num_envs if env_ids is None else len(env_ids)}
        return self.observe(), self.extras

    def step(self, action):
        reward, terminated, truncated = self.move()
        if self.cfg.auto_reset:
            self.episode_length_buf.masked_fill_(terminated | truncated, 0)
        return self.observe(), reward, terminated, truncated, self.extras


class RslRlWrapper:
    """As the one that mjlab ships."""

    num_actions = 2

    def __init__(self, num_envs, device, **options):
        self.unwrapped = MjlabLike(num_envs, device, **options)
        self.num_envs, self.device = num_envs, device

    def get_observations(self):
        return self.unwrapped.observe()

    def step(self, actions):
        groups, reward, terminated, truncated, extras = self.unwrapped.step(actions)
        return groups, reward, (terminated | truncated).long(), extras | {"time_outs": truncated}


class VecEnvLike(Counters):
    """It has no `reset`, and does not give an episode's last observation."""

    num_actions = 2

    def get_observations(self):
        return self.observe()

    def step(self, actions):
        reward, terminated, self.extras["time_outs"] = self.move()
        done, self.extras["episode"] = terminated | self.extras["time_outs"], {"score": 4.0}
        self.episode_length_buf.masked_fill_(done, 0)
        return self.observe(), reward, done.long(), self.extras


class _GivesLastObservations(Counters):
    single_observation_space, single_action_space = GROUPS, spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        self.episode_length_buf.zero_()
        return self.observe(), self.extras

    def step_with_key(self, key):
        reward, terminated, truncated = self.move()
        if key and (terminated | truncated).any():
            self.extras[key] = {name: x.clone() for name, x in self.observe().items()}
        self.episode_length_buf.masked_fill_(terminated | truncated, 0)
        return self.observe(), reward, terminated, truncated, self.extras


class _IsaacLike(_GivesLastObservations, gymnasium.Env):
    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.cfg = SimpleNamespace(compute_final_obs=False)

    def step(self, action):
        return self.step_with_key(self.cfg.compute_final_obs and "final_obs")


def isaac_like(num_envs, device, **options):
    """Behind a wrapper that hides its attributes, as `gymnasium.make` gives it."""
    return gymnasium.Wrapper(_IsaacLike(num_envs, device, **options))


class ManiSkillLike(_GivesLastObservations, gymnasium.vector.VectorEnv):
    def step(self, action):
        self.extras = {}
        return self.step_with_key("final_observation")


def made():
    """How many environments each simulator had, in a list for each process."""
    found = {}
    for line in Path("made.txt").read_text().splitlines():
        process, count = map(int, line.split())
        found.setdefault(process, []).append(count)
    return list(found.values())
