"""One Gymnasium environment with its wrappers, and the record from which its game is replayed."""

import copy
import math
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, SupportsFloat

import gymnasium
import numpy as np
from gymnasium.wrappers import FlattenObservation

from alf_ddp.distributed.nested_state import read_tensors
from alf_ddp.environments import boundary
from alf_ddp.environments.boundary import Misfit, as_number, checked_reset
from alf_ddp.environments.nests import leaf_at, leaves
from alf_ddp.environments.slots import Episode, MethodCall
from alf_ddp.environments.wrapper_state import State, WrapperState, layers
from alf_ddp.errors import InputError
from alf_ddp.randomness import derive_seed

Env = gymnasium.Env[Any, Any]

_LONGEST_REPLAY = 200_000  # steps; a game without an end must not fill the memory
_NUMBERS = {float, int, np.float64, np.float32, np.int64}
_FLAGS = {bool, np.bool_}


class _Score(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Sits under the user's wrappers, and so sees raw rewards and whole games."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self.total = 0.0
        self.games = 0

    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        self.total = 0.0
        self.games += 1
        if arguments.get("options") is None:  # which wrappers pass on, and few environments use
            arguments.pop("options", None)
        return checked_reset(self.env.reset(**arguments))

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        result: Any = self.env.step(action)
        if result is None:
            raise InputError(f"The environment's step returns nothing. {boundary.STEP_FORM}")
        if type(result[1]) not in _NUMBERS:
            reward = boundary.clean_reward(result[1])
            result = result if np.isscalar(result[1]) else (result[0], reward, *result[2:])
        self.total += float(result[1])
        return result


class Slot:
    """One environment. It keeps the actions of its open game, from which that can be replayed.

    Attributes:
        length, last_length: the steps of the open game, and as they were before the latest reset.
        first_info: what the latest reset gave beside the observation.
    """

    def __init__(self, number: int, seed: int, env: Env, wrappers: Sequence[Callable[[Env], Env]]):
        self.number = number
        self.score = _Score(env)
        self.env: Env = self.score
        for wrapper in wrappers:
            self.env = wrapper(self.env)
            if not isinstance(self.env, gymnasium.Env):
                raise InputError(
                    f"An entry of create_environment.wrappers returned {type(self.env).__name__}; "
                    "it must return the wrapped gymnasium.Env."
                )
        for layer in layers(self.env):
            if isinstance(layer, FlattenObservation):
                layer.func = boundary.with_categories_checked(
                    layer.func, layer.env.observation_space
                )
        self.wrappers = WrapperState(self.env)
        self.observation: Any = None
        self.first_info: Any = {}
        self.length = self.last_length = 0
        self._seed = seed
        self._resets = 0
        self._first_reset = 0  # of the open game
        self._wrappers_before: State = {}  # that reset
        self._shaped_return = 0.0  # after the wrappers, which may have a memory of their own
        self._actions = bytearray()
        self._calls = self._calls_before = 0  # so far, and before the open game
        self._failed_calls: set[str] | None = None if number else set()  # one slot speaks for all

    def reset(self) -> None:
        games, wrappers = self.score.games, self.wrappers.state_dict() if self._resets else {}
        # 32 bits, because many environments hand the seed to numpy.random.seed or to C.
        seed = derive_seed(self._seed, "episode", self.number, self._resets, bits=32)
        self.observation, self.last_length = _snapshot(self._reset(seed)), self.length
        if self.score.games > games:  # a wrapper may end episodes within one game
            self._first_reset, self.length, self._actions = self._resets, 0, bytearray()
            self._shaped_return, self._wrappers_before = 0.0, wrappers
            self._calls_before = self._calls
        self._resets += 1

    def step(
        self, action: Any, as_bytes: bytes, info_keys: Sequence[str]
    ) -> tuple[float, bool, bool, Any, Episode | None]:
        """The reward, the two ways to end, the observation before any reset, a finished game."""
        self.length += 1
        if self.length <= _LONGEST_REPLAY:
            self._actions += as_bytes
        try:
            observation, reward, terminated, truncated, info = self.env.step(action)
            if type(reward) is not float or not math.isfinite(reward):
                reward = boundary.clean_reward(reward)
            if type(terminated) not in _FLAGS or type(truncated) not in _FLAGS:
                terminated = boundary.clean_flag("terminated", terminated)
                truncated = boundary.clean_flag("truncated", truncated)
        except Misfit as misfit:
            raise boundary.refusal(misfit, self.number, self.length) from None
        except ValueError as error:
            if "unpack (expected 5" not in str(error):  # here, or in any wrapper
                raise
            raise InputError(
                f"The environment's step does not give five values. {boundary.STEP_FORM}"
            ) from error
        self.observation = following = _snapshot(observation)
        self._shaped_return += reward
        episode = None
        if terminated or truncated:
            episode = Episode(self.number, self.score.total, self.length, _chosen(info, info_keys))
            self.reset()
        return reward, terminated, truncated, following, None if self.length else episode

    def call(self, call: MethodCall) -> Any:
        result = call.make(list(layers(self.env)))
        self._calls += 1
        return result

    def state_dict(self) -> dict[str, Any]:
        if self.length > _LONGEST_REPLAY:
            return {"wrappers": self.wrappers.state_dict()}
        space = self.env.action_space
        actions = np.frombuffer(bytes(self._actions), space.dtype)
        return {
            "first_reset": self._first_reset,
            "actions": actions.reshape(self.length, *(space.shape or ())),
            "check": self._check(),
            "wrappers": self._wrappers_before,
            "calls": self._calls_before,
            "unsaved": self.wrappers.unsaved(),
        }

    def replay(self, state: dict[str, Any], steps: int, calls: Sequence[MethodCall]) -> bool:
        """Plays a game again, with the calls among its steps. Says whether it came out the same."""
        earlier, wrappers = calls[: state.get("calls", len(calls))], state.get("wrappers", {})
        if earlier or wrappers:
            self._reset(0)  # a wrapper may set itself up then, and note that it has
        self._catch_up(earlier, steps)
        if earlier and state:
            self.wrappers.forget()  # what those have set may have changed back since
        self.wrappers.load_state_dict(read_tensors(wrappers))
        if "actions" not in state:
            return False
        self._resets = state["first_reset"]
        self.reset()
        try:
            for step, action in enumerate(state["actions"], steps - len(state["actions"])):
                self._catch_up(calls, step)
                self.step(action, action.tobytes(), ())
            self._catch_up(calls, steps)
            return bool(self._check() == state["check"])
        except Exception:  # an action may be illegal in a game that went another way
            return False

    def restart(self, steps: int, calls: Sequence[MethodCall]) -> None:
        self._catch_up(calls, steps)
        self._resets = max(self._resets, 2 * steps + 1)  # more than a slot can have had
        self.reset()

    def prepare_evaluation(self, wrappers: State) -> None:
        if wrappers:
            self._reset(0)  # as in `replay`
        self.wrappers.load_for_evaluation(wrappers)

    def _catch_up(self, calls: Sequence[MethodCall], steps: int) -> None:
        while self._calls < len(calls) and calls[self._calls].steps <= steps:
            calls[self._calls].make_again(list(layers(self.env)), self._failed_calls)
            self._calls += 1

    def _reset(self, seed: int) -> Any:
        try:
            observation, self.first_info = checked_reset(self.wrappers.reset(seed))
            return observation
        except Misfit as misfit:  # a wrapper may take steps in its reset
            raise boundary.refusal(misfit, self.number, 0) from None
        except TypeError as error:
            if not re.search("reset.. got an unexpected keyword .*'(seed|options)'", str(error)):
                raise
            raise InputError(f"{error}. {boundary.RESET_FORM}") from error

    def _check(self) -> int:
        """A checksum of where the game stands."""
        counts = self._resets, self.length, self.score.total, self._shaped_return
        value = zlib.crc32(repr(counts).encode())
        for path, space in leaves(self.env.observation_space):
            value = zlib.crc32(
                np.asarray(leaf_at(self.observation, path), space.dtype).tobytes(), value
            )
        return value


def _chosen(info: Any, keys: Sequence[str]) -> dict[str, float]:
    """Those that are numbers. A run warns of a key that never is."""
    found = {key: as_number(info[key]) for key in keys if isinstance(info, Mapping) and key in info}
    return {key: number for key, number in found.items() if number is not None}


def _snapshot(observation: Any) -> Any:
    """Environments may write each observation into the same array, even one that they share."""
    return observation.copy() if type(observation) is np.ndarray else copy.deepcopy(observation)
