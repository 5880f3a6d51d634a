"""A worker's slots as an algorithm meets them: tensors in, a `TimeStep` out."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_map

from alf_ddp.environments.recipe import EnvironmentRecipe, open_slots
from alf_ddp.environments.slots import Episode
from alf_ddp.environments.time_step import TimeStep


class Environment:
    """Steps a range of slots together. All of its state belongs to slots, except two counts.

    Attributes:
        steps: how many steps each slot has taken.
        env_steps: the steps taken over all workers' slots.
    """

    def __init__(
        self,
        recipe: EnvironmentRecipe,
        seed: int,
        slots: range,
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.float32,
        exact: bool = False,
    ) -> None:
        self.slots = slots
        self.total_slots = recipe.num_parallel_environments
        self.steps = self.env_steps = 0
        self._recipe = recipe
        self.device, self.dtype = torch.device(device), dtype
        self._episodes: list[tuple[int, Episode]] = []
        self._backend = open_slots(recipe, seed, slots, exact)
        self.observation_space = self._backend.observation_space
        self.action_space = self._backend.action_space
        self.frame_stack = self._backend.frame_stack

    def reset(self) -> TimeStep:
        return self._first_step(self._backend.reset())

    def state_dict(self) -> list[Any]:
        return self._backend.state_dict()

    def restore(self, states: Sequence[Any]) -> tuple[TimeStep, NDArray[np.bool_]]:
        """In place of `reset`, once `steps` is set. Also gives the slots that had to start anew."""
        observation, restarted = self._backend.restore(states, self.steps)
        return self._first_step(observation), restarted

    def step(self, action: Tensor) -> TimeStep:
        """Takes `action`, `[B, ...]`. Discrete actions count from 0; boxes are clipped."""
        result = self._backend.step(self._to_valid(action.detach().cpu().numpy()))
        self.steps += 1
        self.env_steps += self.total_slots
        self._episodes += [(self.env_steps, episode) for episode in result.episodes]
        reward = result.reward
        if (limit := self._recipe.reward_clip) is not None:
            reward = reward.clip(-limit, limit)
        observation = self._to_tensors(result.observation)
        following = result.next_observation
        return TimeStep(
            observation=observation,
            reward=self._to_tensor(reward * self._recipe.reward_scale),
            terminated=self._to_tensor(result.terminated),
            truncated=self._to_tensor(result.truncated & ~result.terminated),
            is_first=self._to_tensor(result.terminated | result.truncated),
            next_observation=observation if following is None else self._to_tensors(following),
        )

    def take_episodes(self) -> list[tuple[int, Episode]]:
        """The episodes finished since the last call, each with the `env_steps` at its end."""
        episodes, self._episodes = self._episodes, []
        return episodes

    def close(self) -> None:
        self._backend.close()

    def _first_step(self, observation: Any) -> TimeStep:
        observation = self._to_tensors(observation)
        no = self._to_tensor(np.zeros(len(self.slots), bool))
        return TimeStep(observation, no.to(self.dtype), no, no, ~no, observation)

    def _to_valid(self, action: NDArray[Any]) -> NDArray[Any]:
        """Always a new array, since an environment may change the one that it is given."""
        space = self.action_space
        if isinstance(space, spaces.Box):
            action = action.clip(space.low, space.high)
        elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            action = action + space.start
        return action.astype(space.dtype)

    def _to_tensors(self, nest: Any) -> Any:
        if isinstance(nest, np.ndarray):
            return self._to_tensor(nest)
        return tree_map(self._to_tensor, nest)

    def _to_tensor(self, array: NDArray[Any]) -> Tensor:
        dtype = self.dtype if array.dtype.kind == "f" else None
        return torch.from_numpy(array).to(self.device, dtype)
