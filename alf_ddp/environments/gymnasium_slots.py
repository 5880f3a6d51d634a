"""Slots that each hold one Gymnasium environment, stepped in this process."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, SupportsFloat

import gymnasium
import numpy as np
from gymnasium.spaces import Box
from gymnasium.vector.utils import concatenate, create_empty_array
from gymnasium.wrappers import FrameStackObservation
from numpy.typing import NDArray

from alf_ddp.environments.slots import Episode, Transition
from alf_ddp.randomness import derive_seed

Env = gymnasium.Env[Any, Any]


class _Score(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Sits under the user's wrappers, and so sees raw rewards and whole games."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self.total = 0.0
        self.games = 0

    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        self.total = 0.0
        self.games += 1
        return self.env.reset(**arguments)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        result = self.env.step(action)
        self.total += float(result[1])
        return result


class _Slot:
    def __init__(self, number: int, seed: int, env: Env, wrappers: Sequence[Callable[[Env], Env]]):
        self.number = number
        self.score = _Score(env)
        self.env: Env = self.score
        for wrapper in wrappers:
            self.env = wrapper(self.env)
        self.length = 0
        self._seed = seed
        self._resets = 0

    def reset(self) -> Any:
        # 32 bits, because many environments hand the seed to numpy.random.seed or to C.
        seed = derive_seed(self._seed, "episode", self.number, self._resets, bits=32)
        self._resets += 1
        return self.env.reset(seed=seed)[0]


class GymnasiumSlots:
    """Seeds each episode from the run's seed, the slot and the slot's count of episodes."""

    def __init__(
        self,
        make_env: Callable[[], Env],
        wrappers: Sequence[Callable[[Env], Env]],
        info_keys: Sequence[str],
        seed: int,
        slots: range,
    ) -> None:
        self._slots = [_Slot(number, seed, make_env(), wrappers) for number in slots]
        self._info_keys = info_keys
        env = self._slots[0].env
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.frame_stack = 1
        if isinstance(env, FrameStackObservation) and isinstance(env.observation_space, Box):
            self.frame_stack = env.stack_size

    def reset(self) -> Any:
        return self._batch([_snapshot(slot.reset()) for slot in self._slots])

    def step(self, actions: NDArray[Any]) -> Transition:
        size = len(self._slots)
        rewards, terminated, truncated = np.zeros(size), np.zeros(size, bool), np.zeros(size, bool)
        observations, episodes = [], []
        last_observations = {}
        for row, slot in enumerate(self._slots):
            observation, reward, terminated[row], truncated[row], info = slot.env.step(actions[row])
            rewards[row] = reward
            slot.length += 1
            if terminated[row] or truncated[row]:
                last_observations[row] = _snapshot(observation)
                chosen = {key: float(info[key]) for key in self._info_keys if key in info}
                episode = Episode(slot.number, slot.score.total, slot.length, chosen)
                games = slot.score.games
                observation = slot.reset()
                if slot.score.games > games:  # a wrapper may end episodes within one game
                    episodes.append(episode)
                    slot.length = 0
            observations.append(_snapshot(observation))
        following = None
        if last_observations:
            following = self._batch(
                [last_observations.get(*row) for row in enumerate(observations)]
            )
        batch = self._batch(observations)
        return Transition(batch, rewards, terminated, truncated, following, episodes)

    def close(self) -> None:
        for slot in self._slots:
            slot.env.close()

    def _batch(self, observations: list[Any]) -> Any:
        batch: Any = create_empty_array(self.observation_space, len(observations))
        return concatenate(self.observation_space, observations, batch)


def _snapshot(observation: Any) -> Any:
    """Environments may write each observation into the same array, even one that they share."""
    return observation.copy() if type(observation) is np.ndarray else copy.deepcopy(observation)
