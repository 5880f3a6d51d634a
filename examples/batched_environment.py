"""Many environments as one simulation in tensors, which stays on the GPU if there is one.

python -m alf_ddp.train --gin_file examples/batched_environment.gin
"""

import gin
import gymnasium
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from torch import Tensor


@gin.configurable
class Pucks(gymnasium.vector.VectorEnv):
    """Push a puck to the middle of a table. It costs its distance at each step."""

    def __init__(self, num_envs: int, device: torch.device, steps: int = 40) -> None:
        self.num_envs, self.device, self.steps = num_envs, device, steps
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.single_observation_space = spaces.Box(-2, 2, (2,))
        self.single_action_space = spaces.Box(-1, 1, (2,))

    def reset(self, *, seed: int, options: dict) -> tuple[Tensor, dict]:
        # A generator for each slot, so that no number of workers changes an episode.
        self.draws = torch.tensor(options["slot_seeds"], device=self.device) % (2**31 - 2) + 1
        self.age = torch.zeros_like(self.draws)
        self.position = self.start(self.age == 0)
        return self.position, {}

    def step(self, action: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, dict]:
        final = (self.position + 0.1 * action).clamp(-2, 2)
        distance = final.norm(dim=1)
        terminated, truncated = distance < 0.1, self.age + 1 == self.steps
        # Masks, not `if done.any()`, which would make the host wait for the device.
        done = terminated | truncated
        self.age = torch.where(done, 0, self.age + 1)
        self.position = torch.where(done[:, None], self.start(done), final)
        info = {"final_obs": final, "success": terminated}
        return self.position, -distance, terminated, truncated, info

    def start(self, rows: Tensor) -> Tensor:
        """New positions `[B, 2]`. Only the generators of `rows` move on."""
        x = self.draws * 48271 % (2**31 - 1)
        y = x * 48271 % (2**31 - 1)
        self.draws = torch.where(rows, y, self.draws)
        return torch.stack([x, y], 1) / 2**30 - 1
