"""What an environment's wrappers remember from game to game, for resuming and for evaluation."""

import copy
import math
import zlib
from collections import Counter, deque
from collections.abc import Iterator, Sized
from contextlib import suppress
from types import ModuleType
from typing import Any

import gymnasium
import numpy as np
from gymnasium.wrappers import NormalizeObservation, NormalizeReward
from gymnasium.wrappers.utils import RunningMeanStd

from alf_ddp.distributed.nested_state import split_state
from alf_ddp.errors import InputError

State = dict[str, Any]  # by layer, and then by attribute

USE_OURS = "train with TrainerConfig.normalize_observations = True in place of that wrapper"

_MOST_ITEMS = 256  # of a container, since it is copied at the start of every game
_MOST_BYTES = 2**16  # of an array, likewise
_CONTAINERS = list, tuple, deque, set, dict
_NOT_DATA = gymnasium.Env, gymnasium.Space, ModuleType
_FORGETFUL = "gymnasium.", "shimmy.", "alf_ddp."  # but for the two that normalize


class _NotPlain(Exception):
    pass


def layers(env: Any) -> Iterator[Any]:
    """The wrappers from the outermost in, and then the environment itself."""
    yield env
    if isinstance(env, gymnasium.Wrapper):
        yield from layers(env.env)


def has_running_statistics(state: State) -> bool:
    """Whether a result of `for_evaluation` has those of a `NormalizeObservation`."""
    return any("obs_rms" in attributes for attributes in state.values())


class WrapperState:
    """A layer's `state_dict` if it has one, and else a wrapper's small attributes that changed.

    One that has not changed is a setting, which a resumed run may have otherwise.
    """

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        self._saving: dict[str, Any] = {}
        self._watched: dict[str, Any] = {}
        seen: Counter[str] = Counter()
        for layer in reversed(list(layers(env))):
            seen[name := type(layer).__name__] += 1
            key = name if seen[name] == 1 else f"{name} {seen[name]}"
            if _saves_itself(layer):
                self._saving[key] = layer
            if _may_remember(layer):
                self._watched[key] = layer
        self._first = {key: _small_attributes(layer) for key, layer in self._watched.items()}

    def state_dict(self) -> State:
        state = {key: self._changed(key) for key in self._watched if key not in self._saving}
        for key, layer in self._saving.items():
            state[key] = {"state_dict": copy.deepcopy(layer.state_dict())}
        return {key: own for key, own in state.items() if own}

    def load_state_dict(self, state: State) -> None:
        for key, own in copy.deepcopy(state).items():
            if key in self._saving and "state_dict" in own:
                self._saving[key].load_state_dict(own["state_dict"])
            elif layer := self._watched.get(key):
                for name, value in own.items():
                    with suppress(_NotPlain):  # the check after the replay tells if it mattered
                        setattr(layer, name, _restored(value, vars(layer).get(name)))

    def for_evaluation(self) -> State:
        """The part that decides what a policy is shown."""
        shown = (k for k, x in self._watched.items() if isinstance(x, gymnasium.ObservationWrapper))
        return {key: changed for key in shown if (changed := self._changed(key))}

    def load_for_evaluation(self, state: State) -> None:
        """Takes training's statistics, and keeps Gymnasium's from moving on."""
        normalizing = {
            key: x for key, x in self._watched.items() if isinstance(x, NormalizeObservation)
        }
        if has_running_statistics(state) and not state.keys() & self._watched.keys():
            raise InputError(
                "The policy was trained behind NormalizeObservation, which this environment lacks. "
                f"Add it, or {USE_OURS}."
            )
        running = {key: x for key, x in normalizing.items() if x.update_running_mean}
        if running.keys() - state.keys():
            raise InputError(
                "The run holds no statistics for this environment's NormalizeObservation, which "
                "would show the policy observations on another scale than in training. Train on "
                f"for an iteration, which stores them; or {USE_OURS}."
            )
        frozen = normalizing.keys() - running.keys()  # the user has given them their statistics
        self.load_state_dict({key: own for key, own in state.items() if key not in frozen})
        for wrapper in running.values():
            wrapper.update_running_mean = False

    def unsaved(self) -> dict[str, int]:
        """For each attribute that is too large to be saved, a number that follows its changes."""
        return {
            f"{key}.{name}": _mark(vars(layer)[name])
            for key, layer in self._watched.items()
            if key not in self._saving
            for name in vars(layer).keys() - _small_attributes(layer).keys()
            if isinstance(vars(layer)[name], (np.ndarray, *_CONTAINERS))
        }

    def _changed(self, key: str) -> dict[str, Any]:
        first, now = self._first[key], _small_attributes(self._watched[key])
        return {k: v for k, v in now.items() if k not in first or not _same(v, first[k])}


def _saves_itself(layer: Any) -> bool:
    """The two methods may have been written for another purpose, and give what no file can hold."""
    if not (hasattr(type(layer), "state_dict") and hasattr(type(layer), "load_state_dict")):
        return False
    try:
        split_state(layer.state_dict())
    except Exception:
        return False
    return True


def _may_remember(layer: object) -> bool:
    is_users = not type(layer).__module__.startswith(_FORGETFUL)
    return isinstance(layer, NormalizeObservation | NormalizeReward) or (
        is_users and isinstance(layer, gymnasium.Wrapper)
    )


def _small_attributes(layer: object) -> dict[str, Any]:
    found = {}
    for name, value in vars(layer).items():
        with suppress(_NotPlain):
            found[name] = _plain(value)
    return found


def _plain(value: Any, depth: int = 3, most_bytes: float = _MOST_BYTES) -> Any:
    """A copy as `[kind, content]`. Text is left out, since it tends to name files and hosts."""
    if value is None or type(value) in (bool, int, float):
        return value
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind not in "biuf" or value.nbytes > most_bytes:
            raise _NotPlain
        return ["array" if isinstance(value, np.ndarray) else "scalar", np.array(value)]
    if isinstance(value, np.random.Generator):
        return ["generator", value.bit_generator.state]
    if isinstance(value, RunningMeanStd):  # of any size
        return ["object", {k: _plain(x, 0, math.inf) for k, x in vars(value).items()}]
    if not depth or isinstance(value, _NOT_DATA) or callable(value):
        raise _NotPlain
    if not isinstance(value, _CONTAINERS) and getattr(value, "__dict__", None):
        return ["object", {name: _plain(x, depth - 1) for name, x in vars(value).items()}]
    if not isinstance(value, _CONTAINERS) or len(value) > _MOST_ITEMS:
        raise _NotPlain
    if isinstance(value, dict):
        keys = [key if type(key) is str else _plain(key, depth - 1) for key in value]
        return ["dict", [keys, [_plain(each, depth - 1) for each in value.values()]]]
    if type(value) not in _CONTAINERS:  # such as a named tuple, whose class a file cannot name
        raise _NotPlain
    return [type(value).__name__, [_plain(each, depth - 1) for each in value]]


def _restored(plain: Any, current: Any = None) -> Any:
    """`current` lends what the copy lacks, such as an object's class or a deque's length."""
    if not isinstance(plain, list):
        return plain
    kind, content = plain
    if kind in ("array", "scalar"):
        return content if kind == "array" else content[()]
    if kind == "generator":
        bits = getattr(np.random, content["bit_generator"])()
        bits.state = content
        return np.random.Generator(bits)
    if kind == "object":
        if not hasattr(current, "__dict__"):
            raise _NotPlain
        vars(current).update({k: _restored(v, vars(current).get(k)) for k, v in content.items()})
        return current
    if kind == "dict":
        result = copy.copy(current) if isinstance(current, dict) else {}
        keys = list(map(_restored, content[0]))
        values = [_restored(x, result.get(key)) for key, x in zip(keys, content[1], strict=True)]
        result.clear()
        result.update(dict(zip(keys, values, strict=True)))
        return result
    members = map(_restored, content)
    if kind == "deque":
        return deque(members, getattr(current, "maxlen", None))
    return {"list": list, "tuple": tuple, "set": set}[kind](members)


def _same(one: Any, other: Any) -> bool:
    if type(one) is not type(other):
        return False
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(_same(one[key], other[key]) for key in one)
    if isinstance(one, list):
        return len(one) == len(other) and all(map(_same, one, other))
    return np.array_equal(one, other) if isinstance(one, np.ndarray) else bool(one == other)


def _mark(value: Sized) -> int:
    if isinstance(value, np.ndarray):
        return zlib.crc32(value.tobytes()) if value.dtype.kind in "biuf" else value.size
    return len(value)
