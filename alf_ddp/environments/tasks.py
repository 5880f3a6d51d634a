"""Small tasks that exercise features for which Gymnasium has no suitable task.

Importing this module registers the tasks, under ids such as `alf_ddp/Chain-v0`.
"""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from alf_ddp.errors import check_integer


class BitFlipping(gymnasium.Env[Any, Any]):
    """The agent flips one bit per step until the bits equal the goal (Andrychowicz et al., 2017).

    Each step that does not reach the goal has a reward of -1. The time limit is `bits` steps.
    """

    def __init__(self, bits: int = 15) -> None:
        check_integer("bits", bits, 1, 10_000)
        keys = "observation", "achieved_goal", "desired_goal"
        self.observation_space = spaces.Dict(
            {key: spaces.Box(0, 1, (bits,), np.uint8) for key in keys}
        )
        self.action_space, self._size = spaces.Discrete(bits), bits

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._bits = self._goal = np.zeros(0, np.uint8)
        while np.array_equal(self._bits, self._goal):
            self._bits, self._goal = self.np_random.integers(
                2, size=(2, self._size), dtype=np.uint8
            )
        self._steps = 0
        return self._observation(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._bits[action] ^= 1
        self._steps += 1
        success = bool(self.compute_terminated(self._bits, self._goal, {}))
        is_over = self._steps == self._size
        return self._observation(), success - 1.0, success, is_over, {"is_success": success}

    def compute_reward(self, achieved_goal: Any, desired_goal: Any, info: Any) -> Any:
        return self.compute_terminated(achieved_goal, desired_goal, info) - 1.0

    def compute_terminated(self, achieved_goal: Any, desired_goal: Any, info: Any) -> Any:
        return (achieved_goal == desired_goal).all(-1)

    def _observation(self) -> dict[str, Any]:
        bits = self._bits.copy()
        return {"observation": bits, "achieved_goal": bits, "desired_goal": self._goal}


class Chain(gymnasium.Env[Any, Any]):
    """The Blind Cliffwalk (Schaul et al., 2016), which pays 1 for `length` correct steps in a row.

    There are two actions, and the correct one alternates from step to step. A wrong action ends the
    episode without a reward.
    """

    def __init__(self, length: int = 10) -> None:
        check_integer("length", length, 1, 10_000)
        self.observation_space, self.action_space = spaces.Discrete(length), spaces.Discrete(2)
        self._length = length

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._place = 0
        return self._place, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        is_right, is_last = bool(action == self._place % 2), self._place == self._length - 1
        self._place += is_right and not is_last
        return self._place, float(is_right and is_last), is_last or not is_right, False, {}


class Tools(gymnasium.Env[Any, Any]):
    """A task whose action has two parts: pick the tool that a job needs, and set its strength.

    The observation shows the job's kind and size. The correct tool has the same number as the kind.
    The correct strength equals the size, except for tool 1, where it is the negated size. With the
    correct tool, a job pays 1 minus the error in the strength, but at least 0. With a wrong tool it
    pays 0. An episode has ten jobs.
    """

    def __init__(self) -> None:
        self.observation_space = spaces.Dict(
            {"kind": spaces.Discrete(3), "size": spaces.Box(-1, 1, (1,), np.float32)}
        )
        self.action_space = spaces.Dict(
            {"tool": spaces.Discrete(3), "strength": spaces.Box(-1, 1, (1,), np.float32)}
        )

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._jobs_done = 0
        return self._next_job(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        right_strength = -self._size if self._kind == 1 else self._size
        error = abs(float(action["strength"][0]) - right_strength)
        reward = max(1 - error, 0.0) if action["tool"] == self._kind else 0.0
        self._jobs_done += 1
        return self._next_job(), reward, self._jobs_done == 10, False, {}

    def _next_job(self) -> dict[str, Any]:
        self._kind, self._size = self.np_random.integers(3), self.np_random.uniform(-0.8, 0.8)
        return {"kind": self._kind, "size": np.array([self._size], np.float32)}


for _name in ("BitFlipping", "Chain", "Tools"):
    gymnasium.register(f"alf_ddp/{_name}-v0", f"{__name__}:{_name}", disable_env_checker=True)
