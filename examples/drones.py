"""A small robot task with rsl_rl's `VecEnv` interface, and with privileged observations.

python -m alf_ddp.train --gin_file examples/drones.gin
"""

import gin
import torch
from torch import Tensor


@gin.configurable
class Drones:
    """Each drone must fly at a commanded velocity, against a wind and with motors of unknown power.

    The group `actor` has what a real drone could measure: a noisy velocity, the command and the
    last action. The group `critic` adds what only the simulator knows.
    """

    num_actions = 3

    def __init__(self, num_envs: int, device: torch.device, max_episode_length: int = 100) -> None:
        self.num_envs, self.device, self.cfg = num_envs, device, {}
        self.max_episode_length = max_episode_length
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.long, device=device)
        zeros = torch.zeros(num_envs, 3, device=device)
        self.velocity = self.thrust = self.action = self.command = self.wind = self.power = zeros
        self.restart(self.episode_length_buf == 0)

    def get_observations(self) -> dict[str, Tensor]:
        measured = self.velocity + 0.1 * torch.randn_like(self.velocity)
        hidden = self.velocity, self.thrust, self.wind, self.power
        return {
            "actor": torch.cat([measured, self.command, self.action], dim=1),
            "critic": torch.cat([self.command, self.action, *hidden], dim=1),
        }

    def step(self, actions: Tensor) -> tuple[dict[str, Tensor], Tensor, Tensor, dict]:
        actions = actions.clamp(-3, 3)
        jerk = (actions - self.action).square().sum(1)
        self.action = actions
        self.thrust = self.thrust + 0.5 * (self.power * actions - self.thrust)
        self.velocity = self.velocity + 0.2 * (self.thrust + self.wind - 0.3 * self.velocity)
        error = (self.velocity - self.command).norm(dim=1)
        reward = (-2 * error).exp() - 0.002 * jerk

        self.episode_length_buf = self.episode_length_buf + 1
        is_lost = error > 5
        time_outs = (self.episode_length_buf >= self.max_episode_length) & ~is_lost
        extras = {
            "time_outs": time_outs,
            "final_obs": self.get_observations(),
            "log": {"/velocity_error": error},
        }
        self.restart(is_lost | time_outs)
        return self.get_observations(), reward, is_lost | time_outs, extras

    def restart(self, rows: Tensor) -> None:
        """With masks, and not with `if rows.any()`, which would make the host wait for a GPU."""
        self.episode_length_buf = self.episode_length_buf.masked_fill(rows, 0)
        rows = rows[:, None]
        command, wind, power = 2 * torch.rand(3, self.num_envs, 3, device=self.device) - 1
        self.velocity = self.velocity.masked_fill(rows, 0)
        self.thrust = self.thrust.masked_fill(rows, 0)
        self.action = self.action.masked_fill(rows, 0)
        self.command = torch.where(rows, command, self.command)
        self.wind = torch.where(rows, 0.5 * wind, self.wind)
        self.power = torch.where(rows, 1 + 0.4 * power, self.power)
