"""Runs one Gymnasium environment, and logs its actions so that a resumed run can replay them.

Most environments cannot save their state. A resumed run therefore resets the environment with the
same seed, and repeats the actions of the unfinished episode.
"""

import copy
import math
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, SupportsFloat

import gymnasium
import numpy as np
from gymnasium.wrappers import ClipReward, FlattenObservation, NormalizeReward, TimeLimit

from alf_ddp.common.randomness import derive_seed
from alf_ddp.common.tensor_trees import read_tensors
from alf_ddp.environments.actions import record_reader, record_type
from alf_ddp.environments.backends.generators import EnvironmentGenerators, GlobalGenerators
from alf_ddp.environments.backends.interface import Episode, MethodCall
from alf_ddp.environments.backends.memory import EnvironmentMemory, State
from alf_ddp.environments.checks import boundary
from alf_ddp.environments.checks.boundary import Misfit, as_number, checked_reset
from alf_ddp.environments.nested_spaces import is_nested, leaf_at, leaves
from alf_ddp.environments.wrappers import TransparentWrapper, is_library_code, layers
from alf_ddp.errors import InputError

Env = gymnasium.Env[Any, Any]

# A game with more steps than this is not replayed. The limit keeps the actions of an endless game
# from filling the memory.
_LONGEST_REPLAY = 200_000
_NUMBERS = {float, int, np.float64, np.float32, np.int64}
_FLAGS = {bool, np.bool_}


@dataclass
class _Score:
    """The current game's rewards as seen at one layer, and the number of resets at that layer."""

    total: float = 0.0
    latest: float = 0.0
    games: int = 0


class _Scoring(TransparentWrapper):
    """Counts the rewards and the resets of the layer beneath it."""

    def __init__(self, env: Env, score: _Score) -> None:
        super().__init__(env, _alf_ddp_score=score)

    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        self._alf_ddp_score.games += 1
        # Wrappers pass on `options=None`, but few environments use options, and some do not accept
        # the argument.
        if arguments.get("options") is None:
            arguments.pop("options", None)
        return checked_reset(self.env.reset(**arguments))

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        result: Any = self.env.step(action)
        if result is None:
            raise InputError(f"The environment's step returns nothing. {boundary.STEP_FORM}")
        if type(result[1]) not in _NUMBERS:
            reward = boundary.clean_reward(result[1])
            result = result if np.isscalar(result[1]) else (result[0], reward, *result[2:])
        score = self._alf_ddp_score
        score.latest = float(result[1])
        score.total += score.latest
        return result


class _GameScoring(_Scoring):
    """Sits under the user's wrappers, and so sees raw rewards and whole games."""

    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        self._alf_ddp_score.total = 0.0
        return super().reset(**arguments)


class Slot:
    """One wrapped environment, which logs the actions of its current game in order to replay it.

    A *game* is an episode of the environment itself, beneath the wrappers. A wrapper may end
    several episodes within one game, such as one for each life in an Atari game.

    Args:
        global_generators: the slot's own state of the global generators. The caller must install
            that state around every call of a method.

    Attributes:
        length: the number of steps in the current game.
        last_length: the value that `length` had just before the latest reset.
        first_info: the `info` that the latest reset returned.
        listener: if set, its method `note` receives the reward, `terminated` and `info` of each
            step.
        has_users_code: True if any layer runs the user's code. The environment may then draw from
            any random generator, and may keep state from one game to the next.
    """

    def __init__(
        self,
        number: int,
        seed: int,
        env: Env,
        wrappers: Sequence[Callable[[Env], Env]],
        global_generators: GlobalGenerators,
    ) -> None:
        self.number, self.global_generators, self._seed = number, global_generators, seed
        self._generators = EnvironmentGenerators()
        self._raw = _Score()
        self.bare_env = env
        self.env: Env = _GameScoring(env, self._raw)
        if wrappers:  # a wrapper's constructor may draw random numbers
            self._generators.seed(env, derive_seed(seed, "wrappers", number))
        arguments = {}
        for wrapper in wrappers:
            self.env = wrapper(self.env)
            if not isinstance(self.env, gymnasium.Env):
                raise InputError(
                    f"An entry of create_environment.wrappers returned {type(self.env).__name__}; "
                    "it must return the wrapped gymnasium.Env."
                )
            arguments[id(self.env)] = getattr(wrapper, "keywords", ())
        for layer in layers(self.env):
            if isinstance(layer, FlattenObservation):
                layer.func = boundary.with_categories_checked(
                    layer.func, layer.env.observation_space
                )
        self._around_rescaling = self._score_around_rescaling()
        self.has_users_code = not is_library_code(self.env)
        self.memory = EnvironmentMemory(self.env, arguments)
        self.listener: Any = None
        self.observation: Any = None
        self.first_info: Any = {}
        self.length = self.last_length = 0
        self._resets = 0
        self._first_reset = 0  # the number of the reset that began the current game
        self._first_games_limit = 0  # the first game's limit in steps, or 0 without staggering
        self._memory_before: dict[str, Any] = {}  # the memory from before the current game
        # The current game's return after the wrappers, which may have a memory of their own.
        self._shaped_return = 0.0
        self._has_changed_a_return = False
        self._actions = bytearray()
        space = getattr(self.env, "action_space", None)
        self._read_record = record_reader(space) if space is not None and is_nested(space) else None
        # The number of method calls so far, and their number when the current game began.
        self._calls = self._calls_before = 0
        self._failed_calls: set[str] | None = None if number else set()  # only slot 0 warns

    def _score_around_rescaling(self) -> list[tuple[_Score, _Score | None]]:
        """Inserts reward counters beneath and above each `NormalizeReward` and `ClipReward`.

        Those wrappers only make rewards easier to learn from, so the reported return should not
        include their effect. The result has a pair of scores for each such wrapper, outermost
        first. The score above is None if no other wrapper lies around it.
        """
        wrappers, found = list(layers(self.env))[: -len(list(layers(self.bare_env)))], []
        for outer, layer in zip([None, *wrappers], wrappers, strict=False):
            if isinstance(layer, NormalizeReward | ClipReward):
                layer.env, above = _Scoring(layer.env, beneath := _Score()), None
                if outer is not None:
                    outer.env = _Scoring(outer.env, above := _Score())
                found.append((beneath, above))
        return found

    def _wrapped_return(self) -> float:
        """Returns the current game's return after the wrappers, but before any final rescaling.

        A `NormalizeReward` or `ClipReward` is left out only if no wrapper around it has changed the
        return further.
        """
        total = self._shaped_return
        for beneath, above in self._around_rescaling:
            if above and not math.isclose(above.total, total):
                break
            total = beneath.total
        return total

    @property
    def raw_reward(self) -> float:
        """The reward of the latest step, before `create_environment.wrappers` have changed it."""
        return self._raw.latest

    @property
    def has_changed_a_reward(self) -> bool:
        """Whether `create_environment.wrappers` have changed the return of a game so far."""
        return self._has_changed_a_return or not math.isclose(self._raw.total, self._shaped_return)

    def stagger(self) -> None:
        """Cuts the first game off at a random part of its time limit, and leaves it unreported."""
        found = [layer for layer in layers(self.env) if isinstance(layer, TimeLimit)]
        if not found:
            raise InputError(
                "create_environment.stagger_episodes needs a time limit, and the environment has "
                "none. Give it max_episode_steps or a TimeLimit wrapper, or set stagger_episodes "
                "to False."
            )
        limit = min(layer.get_wrapper_attr("_max_episode_steps") for layer in found)
        self._first_games_limit = 1 + derive_seed(self._seed, "stagger", self.number) % limit

    def reset(self) -> None:
        games, memory = self._raw.games, self.memory.snapshot()
        self._has_changed_a_return = self.has_changed_a_reward
        self.observation, self.last_length = _snapshot(self._reset(self._resets)), self.length
        if self._raw.games > games:
            self._first_reset, self.length, self._actions = self._resets, 0, bytearray()
            self._shaped_return, self._memory_before = 0.0, memory
            self._calls_before = self._calls
            for score in self._scores()[1:]:
                score.total = 0.0
        self._resets += 1

    def step(
        self, action: Any, as_bytes: bytes, info_keys: Sequence[str]
    ) -> tuple[float, bool, bool, Any, Episode | None]:
        """Takes one step, and resets the environment if the episode ends.

        Args:
            action: one action, in the `record_type` of the action space.
            as_bytes: the bytes of that action, for the log.

        Returns:
            The reward, `terminated` and `truncated`.
            The observation before any reset.
            The `Episode` to report if a game has finished, or else None.
        """
        self.length += 1
        if self._read_record:
            action = self._read_record(action)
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
        if self.listener:
            self.listener.note(reward, terminated, info)
        episode = None
        if self._first_games_limit and self._first_reset == 0:
            truncated = truncated or self.length == self._first_games_limit
            if terminated or truncated:
                self.reset()
        elif terminated or truncated:
            wrapped = self._wrapped_return()
            episode = Episode(
                slot=self.number,
                episode_return=self._raw.total,
                length=self.length,
                info=_chosen(info, info_keys),
                wrapped_return=None if math.isclose(wrapped, self._raw.total) else wrapped,
            )
            self.reset()
        return reward, terminated, truncated, following, None if self.length else episode

    def call(self, call: MethodCall) -> Any:
        result = call.make(list(layers(self.env)))
        self._calls += 1
        return result

    def state_dict(self) -> dict[str, Any]:
        now = self.memory.state_dict()
        if self.length > _LONGEST_REPLAY:
            return {"memory": now}
        space = self.env.action_space
        kind: np.dtype[Any] = record_type(space)
        shape = space.shape or ()
        if is_nested(space):  # a checkpoint cannot hold records, so it gets their bytes
            kind, shape = np.dtype(np.uint8), (kind.itemsize,)
        return {
            "first_reset": self._first_reset,
            "actions": np.frombuffer(bytes(self._actions), kind).reshape(self.length, *shape),
            "check": self._check(),
            "wrappers": self.memory.state_dict(self._memory_before),
            "calls": self._calls_before,
            "memory": now,
            "large": self.memory.large_part(now),
            "returns": [self._shaped_return, *(score.total for score in self._scores())],
        }

    def restore(self, state: dict[str, Any], steps: int, calls: Sequence[MethodCall]) -> bool:
        """Restores the memory and replays the current game. Returns False if a new game started.

        Args:
            state: a result of `state_dict`, or an empty dict.
            steps: the number of steps that the slot has taken.
            calls: the method calls of the whole run so far, which are repeated.
        """
        state = read_tensors(state)
        earlier, before = calls[: state.get("calls", len(calls))], state.get("wrappers", {})
        has_played = state.get("first_reset") != 0 and not self.memory.is_empty
        if earlier or before or has_played:
            self._reset(0)  # a layer may set itself up in its first reset
        self._catch_up(earlier, steps)
        # An attribute that those calls set may have changed back later, so their effects are undone
        # before the memory is loaded. A checkpoint without "memory" relies on the calls alone.
        if earlier and "memory" in state:
            self.memory.forget()
        self.memory.load(before)
        if "actions" in state and self._replay(state, steps, calls):
            return True
        self._catch_up(calls, steps)
        if "memory" in state:
            self.memory.forget()
            self.memory.load(state["memory"])
        # This count is higher than any that the slot can have reached, so the new game gets a seed
        # that was never used.
        self._resets = max(self._resets, 2 * steps + 1)
        self.reset()
        return False

    def take_over(self, memory: State) -> None:
        """Loads the state of a training's observation wrappers. Call it before the first game."""
        if memory:
            self._reset(0)  # as in `restore`
        self.memory.take_over(memory)

    def _replay(self, state: dict[str, Any], steps: int, calls: Sequence[MethodCall]) -> bool:
        """Replays the saved game, and repeats each method call at its step.

        Returns whether the replay arrived at the same checksum as the saved game.
        """
        # Large attributes were not copied at the start of the game, so the replay uses their values
        # from the time of the checkpoint. Rewards that depend on them may then differ, so the
        # returns are also taken from the checkpoint.
        large = {
            key: {path: state["memory"][key][path] for path in paths}
            for key, paths in state.get("large", {}).items()
        }
        self.memory.load(large)
        self._resets = state["first_reset"]
        try:
            self.reset()
            actions = state["actions"]
            if self._read_record:
                actions = np.frombuffer(actions.tobytes(), record_type(self.env.action_space))
            for step, action in enumerate(actions, steps - len(actions)):
                self._catch_up(calls, step)
                self.global_generators.as_if_entered_again()
                self.step(action, action.tobytes(), ())
            self._catch_up(calls, steps)
            if large:
                self.memory.load(large)
                self._shaped_return, *totals = state["returns"]
                for score, total in zip(self._scores(), totals, strict=False):
                    score.total = total
            return bool(self._check() == state["check"])
        except Exception:  # a logged action may be illegal if the replay has diverged
            return False

    def _scores(self) -> list[_Score]:
        return [self._raw, *(x for pair in self._around_rescaling for x in pair if x)]

    def _catch_up(self, calls: Sequence[MethodCall], steps: int) -> None:
        while self._calls < len(calls) and calls[self._calls].steps <= steps:
            self.global_generators.as_if_entered_again()
            calls[self._calls].make_again(list(layers(self.env)), self._failed_calls)
            self._calls += 1

    def _reset(self, count: int) -> Any:
        """Resets with every generator seeded from `count`, the number of earlier resets."""
        # 32 bits, because many environments hand the seed to numpy.random.seed or to C.
        seed = derive_seed(self._seed, "episode", self.number, count, bits=32)
        if not self.has_users_code:
            return self._checked_reset(seed)
        # Passing `seed` to `reset` is not enough for the user's code. A wrapper may draw before it
        # passes the seed on, and a `reset` may ignore the seed.
        games, inner = self._raw.games, self.env.unwrapped
        generator = inner.np_random if self.length else None
        self._generators.seed(self.env, derive_seed(seed, "before the reset", self.number, count))
        self.global_generators.seed(self._seed, "episode's global generators", self.number, count)
        observation = self._checked_reset(seed)
        # If a wrapper has only started a new episode within the same game, the environment keeps
        # its generator.
        if generator and self._raw.games == games:
            inner.np_random = generator
        return observation

    def _checked_reset(self, seed: int) -> Any:
        try:
            observation, self.first_info = checked_reset(self.memory.reset(seed))
            return observation
        except Misfit as misfit:  # a wrapper may take steps in its reset
            raise boundary.refusal(misfit, self.number, 0) from None
        except TypeError as error:
            if not re.search("reset.. got an unexpected keyword .*'(seed|options)'", str(error)):
                raise
            raise InputError(f"{error}. {boundary.RESET_FORM}") from error

    def _check(self) -> int:
        """Returns a checksum of the game's counts, returns and observation, to verify a replay."""
        counts = self._resets, self.length, self._raw.total, self._shaped_return
        value = zlib.crc32(repr(counts).encode())
        for path, space in leaves(self.env.observation_space):
            value = zlib.crc32(
                np.asarray(leaf_at(self.observation, path), space.dtype).tobytes(), value
            )
        return value


def without_reward_statistics(state: dict[str, Any] | None) -> None:
    """Removes what `NormalizeReward` has gathered from a slot's `state_dict`."""
    for part in ("wrappers", "memory", "large"):
        (state or {}).get(part, {}).pop(NormalizeReward.__name__, None)


def _chosen(info: Any, keys: Sequence[str]) -> dict[str, float]:
    """Returns the entries `keys` of `info` that are numbers or flags."""
    found = {}
    for key in keys if isinstance(info, Mapping) else ():
        if (number := as_number(value := info.get(key))) is not None:
            is_flag = isinstance(value, bool) or "bool" in str(getattr(value, "dtype", ""))
            found[key] = bool(number) if is_flag else number
    return found


def _snapshot(observation: Any) -> Any:
    """Copies an observation, because environments may reuse one array, even across slots."""
    if type(observation) is np.ndarray:
        return observation.copy()
    if type(observation) is dict:  # five times as fast as `deepcopy`
        return {key: _snapshot(part) for key, part in observation.items()}
    return copy.deepcopy(observation)
