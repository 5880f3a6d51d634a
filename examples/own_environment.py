"""An environment of your own. own_environment.gin imports this module and trains on it.

python -m alf_ddp.train --gin_file examples/own_environment.gin --num_workers 2
"""

from typing import Any

import gymnasium
from gymnasium import spaces


class Corridor(gymnasium.Env):
    """Walk left or right from a random cell. The right end pays 1, the left end nothing."""

    def __init__(self, length: int = 8) -> None:
        self.length = length
        self.observation_space = spaces.Discrete(length)
        self.action_space = spaces.Discrete(3, start=-1)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict]:
        # Draw from self.np_random, which this seeds: then no worker count changes an episode.
        super().reset(seed=seed)
        self.cell = int(self.np_random.integers(1, self.length - 1))
        return self.cell, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict]:
        self.cell += int(action)
        success = self.cell == self.length - 1
        return self.cell, float(success), success or self.cell == 0, False, {"success": success}


gymnasium.register("Corridor-v0", entry_point=Corridor, max_episode_steps=30)
