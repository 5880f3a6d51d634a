"""CartPole and Pendulum in tensors, so that their steps are recorded with the policy's.

They have the dynamics, rewards and time limits of Gymnasium's `CartPole-v1` and `Pendulum-v1`.
"""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from torch import Tensor

from alf_ddp.environments.backends.simulator import slot_noise
from alf_ddp.errors import check_integer
from alf_ddp.recording import recordable


class _Task(VectorEnv[Tensor, Tensor, Any]):
    """Counts each episode's steps, and starts the next episode within the step that ends one.

    Attributes:
        state: `[B, state_size]`, the physical state.
        episode_length_buf: `[B]`, the number of steps that each current episode has taken.
    """

    state_size: int

    def __init__(self, num_envs: int, device: torch.device, max_episode_steps: int) -> None:
        check_integer(f"{type(self).__name__}.max_episode_steps", max_episode_steps, 1)
        self.num_envs, self.max_episode_steps = num_envs, max_episode_steps
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.state = torch.zeros(num_envs, self.state_size, device=device)
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.long, device=device)

    @property
    def max_episode_length(self) -> int:
        """The time limit, under the name that `stagger_episodes` looks for."""
        return self.max_episode_steps

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Tensor, dict[str, Any]]:
        self.state, self.episode_length_buf = (
            self._new_start(),
            torch.zeros_like(self.episode_length_buf),
        )
        return self._observe(self.state), {}

    def step(self, actions: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, dict[str, Any]]:
        final, reward, terminated = self._move(actions)
        age = self.episode_length_buf + 1
        truncated = age >= self.max_episode_steps
        done = terminated | truncated
        self.episode_length_buf = torch.where(done, 0, age)
        self.state = torch.where(done[:, None], self._new_start(), final)
        info = {"final_obs": self._observe(final)}
        return self._observe(self.state), reward, terminated, truncated, info

    def _new_start(self) -> Tensor:
        return self._start(2 * slot_noise("uniform", like=self.state) - 1)

    def _start(self, uniform: Tensor) -> Tensor:
        """Maps uniform noise between -1 and 1 to an initial state. Both are `[B, state_size]`."""
        raise NotImplementedError

    def _move(self, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The next state, the reward, and whether the episode has terminated."""
        raise NotImplementedError

    def _observe(self, state: Tensor) -> Tensor:
        return state


@recordable
class TensorCartPole(_Task):
    """`TensorCartPole` is Gymnasium's `CartPole-v1` as a batched, recordable environment.

    The task is to balance a pole by pushing its cart left or right (Barto, Sutton and Anderson,
    1983). Observations are `[num_envs, 4]`, and actions are `[num_envs]`.

    Args:
        num_envs: the number of environments to simulate.
        device: the device that holds the tensors.
        max_episode_steps: the number of steps after which an episode is truncated.
    """

    state_size = 4
    GRAVITY, FORCE, SECONDS = 9.8, 10.0, 0.02
    CART_MASS, POLE_MASS, HALF_LENGTH = 1.0, 0.1, 0.5
    MOST_DISTANCE, MOST_ANGLE = 2.4, math.radians(12)

    def __init__(self, num_envs: int, device: torch.device, max_episode_steps: int = 500) -> None:
        super().__init__(num_envs, device, max_episode_steps)
        high = np.array([2 * self.MOST_DISTANCE, np.inf, 2 * self.MOST_ANGLE, np.inf], np.float32)
        self.single_observation_space = spaces.Box(-high, high)
        self.single_action_space = spaces.Discrete(2)

    def _start(self, uniform: Tensor) -> Tensor:
        return 0.05 * uniform

    def _move(self, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        _, speed, angle, spin = self.state.unbind(1)
        mass, sine, cosine = self.CART_MASS + self.POLE_MASS, angle.sin(), angle.cos()
        lever = self.POLE_MASS * self.HALF_LENGTH / mass
        push = self.FORCE / mass * (2 * action - 1) + lever * spin.square() * sine
        inertia = 4 / 3 * self.HALF_LENGTH - lever * cosine.square()
        spin_change = (self.GRAVITY * sine - cosine * push) / inertia
        speed_change = push - lever * spin_change * cosine
        state = self.state + self.SECONDS * torch.stack([speed, speed_change, spin, spin_change], 1)
        fell = (state[:, 0].abs() > self.MOST_DISTANCE) | (state[:, 2].abs() > self.MOST_ANGLE)
        return state, torch.ones_like(angle), fell


@recordable
class TensorPendulum(_Task):
    """`TensorPendulum` is Gymnasium's `Pendulum-v1` as a batched, recordable environment.

    The task is to swing up a pendulum of 1 kg and 1 m with a weak motor, and to hold it upright.
    Observations are `[num_envs, 3]`, and actions are `[num_envs, 1]`.

    Args:
        num_envs: the number of environments to simulate.
        device: the device that holds the tensors.
        max_episode_steps: the number of steps after which an episode is truncated.
    """

    state_size = 2
    GRAVITY, SECONDS = 10.0, 0.05
    MOST_SPIN, MOST_TORQUE = 8.0, 2.0

    def __init__(self, num_envs: int, device: torch.device, max_episode_steps: int = 200) -> None:
        super().__init__(num_envs, device, max_episode_steps)
        high = np.array([1, 1, self.MOST_SPIN], np.float32)
        self.single_observation_space = spaces.Box(-high, high)
        self.single_action_space = spaces.Box(-self.MOST_TORQUE, self.MOST_TORQUE, (1,))

    def _start(self, uniform: Tensor) -> Tensor:
        return torch.stack([math.pi * uniform[:, 0], uniform[:, 1]], 1)

    def _move(self, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        angle, spin = self.state.unbind(1)
        torque = action[:, 0].clamp(-self.MOST_TORQUE, self.MOST_TORQUE)
        from_top = (angle + math.pi) % (2 * math.pi) - math.pi
        cost = from_top.square() + 0.1 * spin.square() + 0.001 * torque.square()
        spin = spin + self.SECONDS * (1.5 * self.GRAVITY * angle.sin() + 3 * torque)
        spin = spin.clamp(-self.MOST_SPIN, self.MOST_SPIN)
        state = torch.stack([angle + self.SECONDS * spin, spin], 1)
        return state, -cost, torch.zeros_like(cost, dtype=torch.bool)

    def _observe(self, state: Tensor) -> Tensor:
        angle, spin = state.unbind(1)
        return torch.stack([angle.cos(), angle.sin(), spin], 1)
