"""Slots that each hold one Gymnasium environment, stepped in this process."""

import copy
import zlib
from collections.abc import Callable, Sequence
from typing import Any, SupportsFloat

import gymnasium
import numpy as np
from gymnasium.spaces import Box
from gymnasium.vector.utils import concatenate, create_empty_array
from gymnasium.wrappers import FrameStackObservation
from numpy.typing import NDArray

from alf_ddp.environments.nests import leaf_at, leaves
from alf_ddp.environments.slots import Episode, Transition
from alf_ddp.randomness import derive_seed

Env = gymnasium.Env[Any, Any]

_LONGEST_REPLAY = 200_000  # steps; a game without an end must not fill the memory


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
    """One environment. It keeps the actions of its open game, from which that can be replayed."""

    def __init__(self, number: int, seed: int, env: Env, wrappers: Sequence[Callable[[Env], Env]]):
        self.number = number
        self.score = _Score(env)
        self.env: Env = self.score
        for wrapper in wrappers:
            self.env = wrapper(self.env)
        self.observation: Any = None
        self._seed = seed
        self._resets = 0
        self._first_reset = 0  # of the open game
        self._length = 0
        self._shaped_return = 0.0  # after the wrappers, which may have a memory of their own
        self._actions = bytearray()

    def reset(self) -> None:
        games = self.score.games
        # 32 bits, because many environments hand the seed to numpy.random.seed or to C.
        seed = derive_seed(self._seed, "episode", self.number, self._resets, bits=32)
        self.observation = _snapshot(self.env.reset(seed=seed)[0])
        if self.score.games > games:  # a wrapper may end episodes within one game
            self._first_reset, self._length, self._actions = self._resets, 0, bytearray()
            self._shaped_return = 0.0
        self._resets += 1

    def step(
        self, action: Any, as_bytes: bytes, info_keys: Sequence[str]
    ) -> tuple[SupportsFloat, bool, bool, Any, Episode | None]:
        """The reward, the two ways to end, the observation before any reset, a finished game."""
        self._length += 1
        if self._length <= _LONGEST_REPLAY:
            self._actions += as_bytes
        observation, reward, terminated, truncated, info = self.env.step(action)
        self.observation = following = _snapshot(observation)
        self._shaped_return += float(reward)
        episode = None
        if terminated or truncated:
            chosen = {key: float(info[key]) for key in info_keys if key in info}
            episode = Episode(self.number, self.score.total, self._length, chosen)
            self.reset()
        return reward, terminated, truncated, following, None if self._length else episode

    def state_dict(self) -> dict[str, Any] | None:
        if self._length > _LONGEST_REPLAY:
            return None
        space = self.env.action_space
        actions = np.frombuffer(bytes(self._actions), space.dtype)
        return {
            "first_reset": self._first_reset,
            "actions": actions.reshape(self._length, *(space.shape or ())),
            "check": self._check(),
        }

    def replay(self, state: dict[str, Any]) -> bool:
        """Plays a game again, and says whether it came out the same."""
        self._resets = state["first_reset"]
        self.reset()
        try:
            for action in state["actions"]:
                self.step(action, action.tobytes(), ())
        except Exception:  # an action may be illegal in a game that went another way
            return False
        return bool(self._check() == state["check"])

    def restart(self, steps: int) -> None:
        self._resets = max(self._resets, 2 * steps + 1)  # more than a slot can have had
        self.reset()

    def _check(self) -> int:
        """A checksum of where the game stands."""
        counts = self._resets, self._length, self.score.total, self._shaped_return
        value = zlib.crc32(repr(counts).encode())
        for path, space in leaves(self.env.observation_space):
            value = zlib.crc32(
                np.asarray(leaf_at(self.observation, path), space.dtype).tobytes(), value
            )
        return value


class GymnasiumSlots:
    """Seeds each episode from the run's seed, the slot and the slot's count of episodes."""

    def __init__(
        self,
        make_env: Callable[[int], Env],
        wrappers: Sequence[Callable[[Env], Env]],
        info_keys: Sequence[str],
        seed: int,
        slots: range,
    ) -> None:
        self._slots = [_Slot(number, seed, make_env(number), wrappers) for number in slots]
        self._info_keys = info_keys
        env = self._slots[0].env
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.frame_stack = 1
        if isinstance(env, FrameStackObservation) and isinstance(env.observation_space, Box):
            self.frame_stack = env.stack_size

    def reset(self) -> Any:
        for slot in self._slots:
            slot.reset()
        return self._batch([slot.observation for slot in self._slots])

    def step(self, actions: NDArray[Any]) -> Transition:
        size = len(self._slots)
        rewards, terminated, truncated = np.zeros(size), np.zeros(size, bool), np.zeros(size, bool)
        outcomes, episodes = [], []
        raw, width = actions.tobytes(), actions.nbytes // size  # far faster than row by row
        for row, slot in enumerate(self._slots):
            result = slot.step(actions[row], raw[row * width : (row + 1) * width], self._info_keys)
            rewards[row], terminated[row], truncated[row], outcome, episode = result
            outcomes.append(outcome)
            if episode is not None:
                episodes.append(episode)
        following = self._batch(outcomes) if (terminated | truncated).any() else None
        batch = self._batch([slot.observation for slot in self._slots])
        return Transition(batch, rewards, terminated, truncated, following, episodes)

    def state_dict(self) -> list[Any]:
        return [slot.state_dict() for slot in self._slots]

    def restore(self, states: Sequence[Any], steps: int) -> tuple[Any, NDArray[np.bool_]]:
        restarted = np.zeros(len(self._slots), bool)
        for row, (slot, state) in enumerate(zip(self._slots, states, strict=True)):
            if state is None or not slot.replay(state):
                slot.restart(steps)
                restarted[row] = True
        return self._batch([slot.observation for slot in self._slots]), restarted

    def close(self) -> None:
        for slot in self._slots:
            slot.env.close()

    def _batch(self, observations: list[Any]) -> Any:
        space = self.observation_space
        if type(space) is Box:  # in a quarter of the time
            array = np.array(observations)
            if array.shape[1:] == space.shape:
                return array.astype(space.dtype, casting="same_kind", copy=False)
        batch: Any = create_empty_array(self.observation_space, len(observations))
        return concatenate(self.observation_space, observations, batch)


def _snapshot(observation: Any) -> Any:
    """Environments may write each observation into the same array, even one that they share."""
    return observation.copy() if type(observation) is np.ndarray else copy.deepcopy(observation)
