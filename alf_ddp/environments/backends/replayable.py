"""One Gymnasium environment with its wrappers, and the record from which its game is replayed."""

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

_LONGEST_REPLAY = 200_000  # steps; a game without an end must not fill the memory
_NUMBERS = {float, int, np.float64, np.float32, np.int64}
_FLAGS = {bool, np.bool_}


@dataclass
class _Score:
    """The rewards of the open game as they are at one layer, and the games begun there."""

    total: float = 0.0
    latest: float = 0.0
    games: int = 0


class _Scoring(TransparentWrapper):
    """Counts the rewards and the resets of the layer beneath it."""

    def __init__(self, env: Env, score: _Score) -> None:
        super().__init__(env, _alf_ddp_score=score)

    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        self._alf_ddp_score.games += 1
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
    """One environment. It keeps the actions of its open game, from which that can be replayed.

    A game is an episode of the environment itself. A wrapper may end several episodes within it,
    as for each life in an Atari game.

    Args:
        global_generators: the slot's own. They must be in force whenever a method is called.

    Attributes:
        length, last_length: the steps of the open game, and as they were before the latest reset.
        first_info: what the latest reset gave beside the observation.
        listener: if set, its `note` is given the reward, `terminated` and `info` of each step.
        has_users_code: the environment may draw from any generator, and may have a memory.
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
        if wrappers:  # whose constructors may draw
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
        self._first_reset = 0  # of the open game
        self._first_games_limit = 0  # steps, if it is staggered
        self._memory_before: dict[str, Any] = {}  # a snapshot from before that reset
        self._shaped_return = 0.0  # after the wrappers, which may have a memory of their own
        self._has_changed_a_return = False
        self._actions = bytearray()
        space = getattr(self.env, "action_space", None)
        self._read_record = record_reader(space) if space is not None and is_nested(space) else None
        self._calls = self._calls_before = 0  # so far, and before the open game
        self._failed_calls: set[str] | None = None if number else set()  # one slot speaks for all

    def _score_around_rescaling(self) -> list[tuple[_Score, _Score | None]]:
        """The scores beneath and above each wrapper that only makes rewards easier to learn from.

        The outermost wrapper comes first. If nothing wraps it, it has no score above.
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
        """The open game's return after the wrappers, without a rescaling that comes last."""
        total = self._shaped_return
        for beneath, above in self._around_rescaling:
            if above and not math.isclose(above.total, total):
                break
            total = beneath.total
        return total

    @property
    def raw_reward(self) -> float:
        """That of the latest step, before `create_environment.wrappers`."""
        return self._raw.latest

    @property
    def has_changed_a_reward(self) -> bool:
        """Whether `create_environment.wrappers` have changed the return of a game so far."""
        return self._has_changed_a_return or not math.isclose(self._raw.total, self._shaped_return)

    def stagger(self) -> None:
        """Has the first game end after a random part of its time limit, and go unreported."""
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
        """The reward, the two ways to end, the observation before any reset, a finished game.

        Args:
            action: of the action space's `record_type`.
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
        """Brings back the memory and the open game. Gives False if a new game had to start.

        Args:
            state: a `state_dict`, or an empty one.
            steps: how many the slot has taken.
        """
        state = read_tensors(state)
        earlier, before = calls[: state.get("calls", len(calls))], state.get("wrappers", {})
        has_played = state.get("first_reset") != 0 and not self.memory.is_empty
        if earlier or before or has_played:
            self._reset(0)  # in which a layer may set itself up
        self._catch_up(earlier, steps)
        if earlier and "memory" in state:  # a checkpoint without that relies on the calls alone
            self.memory.forget()  # what those calls have set may have changed back since
        self.memory.load(before)
        if "actions" in state and self._replay(state, steps, calls):
            return True
        self._catch_up(calls, steps)
        if "memory" in state:
            self.memory.forget()
            self.memory.load(state["memory"])
        self._resets = max(self._resets, 2 * steps + 1)  # more than a slot can have had
        self.reset()
        return False

    def take_over(self, memory: State) -> None:
        """Before the first game, takes the memory of a training's wrappers of observations."""
        if memory:
            self._reset(0)  # as in `restore`
        self.memory.take_over(memory)

    def _replay(self, state: dict[str, Any], steps: int, calls: Sequence[MethodCall]) -> bool:
        """Plays a game again, with the calls among its steps. Says whether it came out the same."""
        # A large attribute was not copied before the game, so its value from the checkpoint's time
        # stands in. Rewards that depend on it come out otherwise, and are taken from there too.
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
        except Exception:  # an action may be illegal in a game that went another way
            return False

    def _scores(self) -> list[_Score]:
        return [self._raw, *(x for pair in self._around_rescaling for x in pair if x)]

    def _catch_up(self, calls: Sequence[MethodCall], steps: int) -> None:
        while self._calls < len(calls) and calls[self._calls].steps <= steps:
            self.global_generators.as_if_entered_again()
            calls[self._calls].make_again(list(layers(self.env)), self._failed_calls)
            self._calls += 1

    def _reset(self, count: int) -> Any:
        """The reset that follows `count` others, with every generator seeded for it."""
        # 32 bits, because many environments hand the seed to numpy.random.seed or to C.
        seed = derive_seed(self._seed, "episode", self.number, count, bits=32)
        if not self.has_users_code:
            return self._checked_reset(seed)
        # A wrapper may draw before it passes the seed on, and a reset may drop the seed.
        games, inner = self._raw.games, self.env.unwrapped
        generator = inner.np_random if self.length else None
        self._generators.seed(self.env, derive_seed(seed, "before the reset", self.number, count))
        self.global_generators.seed(self._seed, "episode's global generators", self.number, count)
        observation = self._checked_reset(seed)
        if generator and self._raw.games == games:  # the game goes on, and so does its stream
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
        """A checksum of where the game stands."""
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
    """Environments may write each observation into the same array, even one that they share."""
    if type(observation) is np.ndarray:
        return observation.copy()
    if type(observation) is dict:  # in a fifth of the time of `deepcopy`
        return {key: _snapshot(part) for key, part in observation.items()}
    return copy.deepcopy(observation)
