"""An environment with masks and goals, whose every step can be checked by hand, and its data."""

import warnings

import gymnasium
import minari
import numpy as np
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer


class Ring(gymnasium.Env):
    """Walk to a goal on a ring of 7 places. A step may end in a fall, which no goal prevents.

    `observation` holds a number of the episode's own, the step, and whether that ended in a fall.

    Args:
        mask: where it offers one: 'key', 'method', 'info' or None.
        actions: 'discrete', 'multi' or 'box'.
    """

    def __init__(self, mask="info", actions="discrete", falls=0.1, stuck_at=None):
        place = spaces.Box(0, 7, (1,))
        parts = {"achieved_goal": place, "desired_goal": place}
        parts["observation"] = spaces.Box(0, 100, (3,), np.float64)
        self.action_space = {
            "discrete": spaces.Discrete(4, start=-1),
            "multi": spaces.MultiDiscrete([4, 2], start=[-1, 0]),
            "box": spaces.Box(-1, 2, (1,)),
        }[actions]
        self._size = 6 if actions == "multi" else 4
        if mask == "key":
            parts["action_mask"] = spaces.Box(0, 1, (self._size,))
        if mask == "method":
            self.action_masks = lambda: self.legal.tolist()
        self.observation_space = spaces.Dict(parts)
        self._mask, self._falls, self._stuck_at = mask, falls, stuck_at

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._name, self._step = self.np_random.random(), 0
        self._place, self._goal = self.np_random.choice(7, 2, replace=False)
        return self._observe(False, False)

    def step(self, action):
        self._place = (self._place + round(float(np.ravel(action)[0]))) % 7
        self._step += 1
        success, fell = self._place == self._goal, self.np_random.random() < self._falls
        observation, info = self._observe(fell, success or fell)
        info["is_success"] = success
        return observation, success - 1.0, success or fell, self._step == 6, info

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(-1) - 1.0

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return bool((achieved_goal == desired_goal).all())  # for one goal only, as PointMaze's

    def _observe(self, fell, is_over):
        self.legal = self.np_random.random(self._size) < 0.4
        self.legal[[self.np_random.integers(4), *range(4, self._size)[:1]]] = True
        if is_over or self._step == self._stuck_at:
            self.legal[:] = False
        observation = {
            "achieved_goal": np.float32([self._place]),
            "desired_goal": np.float32([self._goal]),
            "observation": np.float64([self._name, self._step, fell]),
        }
        if self._mask == "key":
            observation["action_mask"] = self.legal.astype(np.float32)
        return observation, {
            "action_mask": self.legal.astype(np.int8)
        } if self._mask == "info" else {}


def record(monkeypatch, folder, episodes=9, **options):
    """Makes a Minari data set of `Ring` with legal actions, and gives its folder and episodes."""
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(folder))
    env, buffers = Ring(**options), []
    for seed in range(episodes):
        rows, steps = [env.reset(seed=seed)], []
        while not (steps and any(steps[-1][2:])):
            action = np.full(env.action_space.shape, env.legal.argmax() - 1, env.action_space.dtype)
            observation, *outcome, info = env.step(action)
            rows.append((observation, info))
            steps.append((action, *outcome))
        observations, infos = (
            {key: np.array([row[key] for row in column]) for key in column[0]}
            for column in zip(*rows, strict=True)
        )
        columns = map(list, zip(*steps, strict=True))
        buffers.append(EpisodeBuffer(None, seed, None, observations, *columns, infos))
    both = {"observation_space": env.observation_space, "action_space": env.action_space}
    with warnings.catch_warnings(action="ignore"):
        minari.create_dataset_from_buffers("ring-v0", buffers, **both)
    return folder / "ring-v0", buffers


gymnasium.register("Ring-v0", Ring, disable_env_checker=True)
