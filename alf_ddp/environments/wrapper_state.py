"""What an environment's wrappers remember from game to game, for resuming and for evaluation."""

import copy
import logging
import math
import zlib
from collections import Counter, deque
from collections.abc import Iterator, Sized
from contextlib import suppress
from functools import partial
from types import ModuleType
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.wrappers import NormalizeObservation, NormalizeReward
from gymnasium.wrappers.utils import RunningMeanStd

from alf_ddp.distributed.nested_state import split_state
from alf_ddp.errors import InputError

_log = logging.getLogger(__name__)

State = dict[str, Any]  # by layer, and then by attribute

USE_OURS = "train with TrainerConfig.normalize_observations = True in place of that wrapper"

_MOST_ITEMS = 256  # of a container, since it is copied at the start of every game
_MOST_BYTES = 2**16  # of an array, likewise
_MOST_BYTES_FOR_EVALUATION = 2**22
_CONTAINERS = list, tuple, deque, set, dict
_OWN_STATE = "state_dict()"  # no attribute has this name
_TOLD = -1  # no mark is
_NOT_DATA = gymnasium.Env, gymnasium.Space, ModuleType
_FORGETFUL = "gymnasium.", "shimmy.", "alf_ddp."  # but for the two that normalize


class _NotPlain(Exception):
    pass


def layers(env: Any) -> Iterator[Any]:
    """The wrappers from the outermost in, and then the environment itself."""
    yield env
    if isinstance(env, gymnasium.Wrapper):
        yield from layers(env.env)


def find_method(env: Any, name: str) -> Any:
    """That of the outermost layer that has it; None if none has."""
    return next(filter(callable, (getattr(layer, name, None) for layer in layers(env))), None)


def has_running_statistics(state: State) -> bool:
    """Whether a result of `for_evaluation` has those of a `NormalizeObservation`."""
    return any("obs_rms" in attributes for attributes in state.values())


class WrapperState:
    """A layer's `state_dict` if it has one, and else a wrapper's small attributes that changed.

    One that has not changed is a setting, which a resumed run may have otherwise.

    Attributes:
        lost: the attributes that `load_state_dict` could not bring back.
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
        self._env, self.lost = env, set[str]()
        self._first = {
            key: _attributes(x, _MOST_BYTES_FOR_EVALUATION) for key, x in self._watched.items()
        }
        self._first_marks = self.unsaved(_MOST_BYTES_FOR_EVALUATION)
        self._observing: list[str] | None = None  # the watched layers that change observations

    def reset(self, seed: int) -> Any:
        """The environment's. The first one shows which layers hand on another observation."""
        if self._observing is not None or not self._watched:
            return self._env.reset(seed=seed)
        results: dict[int, Any] = {}

        def noted(layer: Any, reset: Any, **arguments: Any) -> Any:
            result = reset(**arguments)
            results[id(layer)] = result[0] if isinstance(result, tuple) else result
            return result

        wanted = [x for each in self._watched.values() for x in (each, each.env)]
        probed = {id(layer): layer for layer in wanted if "reset" not in vars(layer)}
        for layer in probed.values():
            layer.reset = partial(noted, layer, layer.reset)
        try:
            return self._env.reset(seed=seed)
        finally:
            for layer in probed.values():
                del layer.reset
            self._observing = [
                key
                for key, layer in self._watched.items()
                if isinstance(layer, gymnasium.ObservationWrapper)
                or results.get(id(layer)) is not results.get(id(layer.env))
            ]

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
                    try:
                        setattr(layer, name, _restored(value, vars(layer).get(name)))
                    except _NotPlain:
                        self.lost.add(f"{key}.{name}")

    def forget(self) -> None:
        """Gives their first values back to the attributes that `state_dict` would hold."""
        for key in self._watched.keys() - self._saving.keys():
            first = self._first[key]
            self.load_state_dict({key: {k: first[k] for k in self._changed(key) if k in first}})

    def for_evaluation(self) -> State:
        """The part that decides what a policy is shown."""
        state, most_bytes = {}, _MOST_BYTES_FOR_EVALUATION
        for key in self._observing or ():
            own = self._changed(key, most_bytes)
            with suppress(KeyError, _NotPlain):
                own = {_OWN_STATE: _plain(self._saving[key].state_dict(), 8, most_bytes, True)}
            if own or isinstance(self._watched[key], NormalizeObservation):
                state[key] = own
        for name, mark in self.unsaved(most_bytes).items():
            is_shown = name.rpartition(".")[0] in (self._observing or ())
            if is_shown and self._first_marks.get(name) not in (mark, _TOLD):
                self._first_marks[name] = _TOLD
                _log.warning("Evaluation starts without %s, which is too large or has text.", name)
        return state

    def load_for_evaluation(self, state: State) -> None:
        """Takes training's statistics, and keeps Gymnasium's from moving on."""
        normalizing = {
            key: x for key, x in self._watched.items() if isinstance(x, NormalizeObservation)
        }
        if has_running_statistics({k: x for k, x in state.items() if k not in self._watched}):
            raise InputError(
                "The policy was trained behind NormalizeObservation, which this environment lacks. "
                f"Add it, or {USE_OURS}."
            )
        running = {key: x for key, x in normalizing.items() if x.update_running_mean}
        if not all(map(state.get, running)):
            raise InputError(
                "The run holds no statistics for this environment's NormalizeObservation, which "
                "would show the policy observations on another scale than in training. Train on "
                f"for an iteration, which stores them; or {USE_OURS}."
            )
        frozen = normalizing.keys() - running.keys()  # the user has given them their statistics
        for key, own in state.items():
            if _OWN_STATE in own:
                own = {"state_dict": _restored(own[_OWN_STATE])} if key in self._saving else {}
            self.load_state_dict({} if key in frozen else {key: own})
        for wrapper in running.values():
            wrapper.update_running_mean = False

    def unsaved(self, most_bytes: int = _MOST_BYTES) -> dict[str, int]:
        """For each attribute that is too large to be saved, a number that follows its changes."""
        return {
            f"{key}.{name}": _mark(vars(layer)[name])
            for key, layer in self._watched.items()
            if key not in self._saving
            for name in vars(layer).keys() - _attributes(layer, most_bytes).keys()
            if isinstance(vars(layer)[name], (np.ndarray, *_CONTAINERS))
        }

    def _changed(self, key: str, most_bytes: int = _MOST_BYTES) -> dict[str, Any]:
        first, now = self._first[key], _attributes(self._watched[key], most_bytes)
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


def _attributes(layer: object, most_bytes: int) -> dict[str, Any]:
    found = {}
    for name, value in vars(layer).items():
        with suppress(_NotPlain):
            found[name] = _plain(value, 3, most_bytes)
    return found


def _plain(value: Any, depth: int, most_bytes: float, with_text: bool = False) -> Any:
    """A copy as `[kind, content]`. An attribute's text tends to name files and hosts."""

    def inner(member: Any) -> Any:
        return _plain(member, depth - 1, most_bytes, with_text)

    if value is None or type(value) in (bool, int, float) or (with_text and type(value) is str):
        return value
    if type(value) is torch.Tensor and value.is_cpu and value.dtype != torch.bfloat16:
        return ["tensor", inner(value.detach().numpy())[1]]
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
        return ["object", {name: inner(x) for name, x in vars(value).items()}]
    if not isinstance(value, _CONTAINERS) or len(value) > _MOST_ITEMS:
        raise _NotPlain
    if isinstance(value, dict):
        keys = [key if type(key) is str else inner(key) for key in value]
        return ["dict", [keys, list(map(inner, value.values()))]]
    if type(value) not in _CONTAINERS:  # such as a named tuple, whose class a file cannot name
        raise _NotPlain
    return [type(value).__name__, list(map(inner, value))]


def _restored(plain: Any, current: Any = None) -> Any:
    """`current` lends what the copy lacks, such as an object's class or a deque's length."""
    if not isinstance(plain, list):
        return plain
    kind, content = plain
    if kind in ("array", "scalar"):
        return content if kind == "array" else content[()]
    if kind == "tensor":
        return torch.tensor(content)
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
    lenders = list(current) if isinstance(current, list | tuple | deque) else []
    members = map(_restored, content, [*lenders, *[None] * len(content)])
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
