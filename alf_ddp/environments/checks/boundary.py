"""Checks what an environment returns against the spaces that it has declared.

A value in the wrong form is converted if its meaning is unambiguous. For example, the reward
`[1.0]` becomes `1.0`. Any other wrong value raises an error.
"""

import math
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import NDArray

from alf_ddp.environments.nested_spaces import Path, build_nest, leaf_at, leaves, part_name
from alf_ddp.errors import InputError

RESET_FORM = (
    "Write `def reset(self, *, seed=None, options=None)`, call `super().reset(seed=seed)` in it, "
    "and return `observation, info`."
)
STEP_FORM = "Return `observation, reward, terminated, truncated, info`."

_KINDS = spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary


class Misfit(ValueError):
    """Says what is wrong with a value. The code that catches it adds where the value came from."""


def refusal(misfit: Misfit, slot: int, step: int) -> InputError:
    """Builds the error for `misfit`. `step` counts within the episode, and is 0 for a reset."""
    when = f"step {step:,} of an episode" if step else "step 0 (reset)"
    return InputError(
        f"In slot {slot}, at {when}, {misfit}. Correct the environment, or what it declares."
    )


def checked_reset(result: Any) -> tuple[Any, Any]:
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    if not (is_pair and isinstance(result[1], Mapping | None)):
        raise InputError(f"The environment's reset gives no info. {RESET_FORM}")
    return result[0], result[1] or {}


def check_spaces(env: object, *names: str) -> None:
    """Checks the observation space and the action space, given the `names` of those attributes."""
    for name in names:
        if not isinstance(space := getattr(env, name, None), Space):
            raise InputError(
                f"The environment's {name} is {shown(space)}; it must be one of gymnasium.spaces."
            )
    observation_space, action_space = (getattr(env, name) for name in names)
    check_action_space(action_space)
    check_observation_space(observation_space)


def check_action_space(space: Space[Any]) -> None:
    parts = dict(leaves(space))
    if not parts or any(0 in (leaf.shape or ()) for leaf in parts.values()):
        raise InputError(
            f"The action space {space} is empty, or a part of it is. Give every part at least one "
            "entry."
        )
    for path, leaf in parts.items():
        if path and not isinstance(leaf, _KINDS):
            raise InputError(
                f"{part_name(path, 'action')} is declared as {_declared(leaf)}, which makes no "
                "tensor. Turn it into a Box, Discrete, MultiDiscrete or MultiBinary."
            )


def check_observation_space(observation_space: Space[Any]) -> None:
    parts = dict(leaves(observation_space))
    for path, leaf in parts.items():
        if not isinstance(leaf, _KINDS) or np.dtype(leaf.dtype).itemsize > 8:
            raise InputError(
                f"{part_name(path)} is declared as {_declared(leaf)}, which makes no tensor. Leave "
                "it out with a wrapper such as FilterObservation, or turn it into a Box, Discrete, "
                "MultiDiscrete or MultiBinary."
            )
    if not any(math.prod(leaf.shape or ()) for leaf in parts.values()):
        raise InputError(
            f"The observation space {observation_space} is empty. Give it at least one entry."
        )


def category_range(space: Space[Any]) -> tuple[Any, Any] | None:
    """Returns the lowest and highest value of each entry of a discrete space, or else None."""
    if isinstance(space, spaces.MultiBinary):
        return 0, 1
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        count = space.n if isinstance(space, spaces.Discrete) else space.nvec
        return space.start, space.start + (count - 1)
    return None


class ObservationCheck:
    """Checks the slots' observations, and stacks them into one batch.

    For speed, the whole batch is checked at once. Only if that check fails are the observations
    examined one by one, to convert them or to find the faulty one.
    """

    def __init__(self, space: Space[Any]) -> None:
        self._space = space
        self._is_nested = isinstance(space, spaces.Dict | spaces.Tuple)
        self._leaves = list(leaves(space))
        self._tests = {path: _value_test(leaf) for path, leaf in self._leaves}

    def batch(self, observations: Sequence[Any], refuse: Callable[[Misfit, int], Exception]) -> Any:
        """Returns a nest of `[B, ...]`, or raises `refuse(misfit, row)` for a faulty row."""
        try:
            if not self._is_nested:
                return self._stacked((), self._space, observations)
            return build_nest(
                self._space,
                lambda path, x: self._stacked(path, x, [leaf_at(o, path) for o in observations]),
            )
        except (ValueError, LookupError, TypeError, RuntimeError):
            pass
        rows = []
        for row, observation in enumerate(observations):
            try:
                rows.append(clean_observation(observation, self._space))
            except Misfit as misfit:
                raise refuse(misfit, row) from None
        return build_nest(self._space, lambda path, _: np.array([leaf_at(x, path) for x in rows]))

    def parts(self, observation: Any) -> list[NDArray[Any]]:
        """Checks one observation, and returns an array for each leaf. Raises `Misfit` for a fault.

        The arrays may share memory with `observation`.
        """
        try:
            found = []
            for path, leaf in self._leaves:
                array = np.asarray(leaf_at(observation, path))
                if array.dtype != leaf.dtype:
                    array = _converted(array, leaf)
                if array.shape != leaf.shape or not self._tests[path](array):
                    raise ValueError
                found.append(array)
            return found
        except (ValueError, LookupError, TypeError, RuntimeError):
            cleaned = clean_observation(observation, self._space)
            return [leaf_at(cleaned, path) for path, _ in self._leaves]

    def _stacked(self, path: Path, space: Space[Any], values: Sequence[Any]) -> NDArray[Any]:
        array = np.array(values)
        if array.dtype != space.dtype:
            array = _converted(array, space)
        if array.shape[1:] != space.shape or not self._tests[path](array):
            raise ValueError
        return array


def clean_observation(observation: Any, space: Space[Any]) -> Any:
    """Converts one observation to arrays of the declared shapes and dtypes, or raises `Misfit`."""

    def clean(path: Path, leaf: Space[Any]) -> NDArray[Any]:
        value = part_at(observation, path, leaf)
        array, shape = clean_values(value, leaf, path), leaf.shape or ()
        if array.shape != shape and not array.size == math.prod(shape) == 1:
            raise wrong_shape(array.shape, path, leaf)
        return array.reshape(shape)

    return build_nest(space, clean)


def with_categories_checked(flatten: Callable[[Any], Any], space: Space[Any]) -> Any:
    """Wraps `flatten` with a range check, since one-hot encoding would hide a bad category."""
    parts = [(path, leaf) for path, leaf in leaves(space) if category_range(leaf)]

    def checked(observation: Any) -> Any:
        for path, leaf in parts:
            clean_values(part_at(observation, path, leaf), leaf, path)
        return flatten(observation)

    return checked if parts else flatten


def part_at(observation: Any, path: Path, space: Space[Any]) -> Any:
    try:
        return leaf_at(observation, path)
    except (LookupError, TypeError):
        came = list(observation) if isinstance(observation, Mapping) else observation
        kind = "the keys " if isinstance(observation, Mapping) else ""
        raise Misfit(
            f"{part_name(path)} is missing: it is declared as {_declared(space)}, and the "
            f"observation came with {kind}{shown(came)}"
        ) from None


def wrong_shape(shape: Sequence[int], path: Path, space: Space[Any]) -> Misfit:
    return Misfit(
        f"{part_name(path)} has the shape {tuple(shape)}, but is declared with the shape "
        f"{space.shape}, as {_declared(space)}"
    )


def clean_values(value: Any, space: Space[Any], path: Path) -> NDArray[Any]:
    """Converts `value` to the dtype of `space`, and checks its values. It may have any shape."""
    try:
        given = np.asarray(value)
        array = _converted(given, space)
    except (ValueError, TypeError, RuntimeError):
        problem = f"does not fit the type {space.dtype}"
    else:
        fits = array.shape[array.ndim - len(space.shape or ()) :] == space.shape
        if not (fits or array.size == 1) or _value_test(space)(array):
            # An array of the wrong shape skips the test of its values, so that the caller reports
            # the shape first.
            return array
        problem = "is not finite" if array.dtype.kind == "f" else "is out of range"
    raise Misfit(
        f"{part_name(path)} {problem}: it is declared as {_declared(space)}, and came as "
        f"{shown(value)}"
    )


def clean_reward(reward: Any) -> float:
    number = as_number(reward)
    if number is None or not math.isfinite(number):
        raise Misfit(f"the reward must be one finite number, and came as {shown(reward)}")
    return number


def clean_flag(name: str, flag: Any) -> bool:
    number = 0 if flag is None else as_number(flag)
    if number is None or math.isnan(number):
        raise Misfit(f"{name} must be True or False, and came as {shown(flag)}")
    return bool(number)


def as_number(value: Any) -> float | None:
    """Returns `value` as a float, or None if it is not exactly one number.

    The number may be inside an array, a tensor or a list.
    """
    try:
        return float(value.item() if hasattr(value, "item") else np.asarray(value).item())
    except (ValueError, TypeError, RuntimeError, OverflowError):
        return None


def _converted(array: NDArray[Any], space: Space[Any]) -> NDArray[Any]:
    """Casts `array` to the dtype of `space`.

    Floats may be rounded. A cast to integers that would change a value raises `ValueError`.
    """
    if array.dtype.kind not in "biuf":
        raise ValueError
    with np.errstate(all="ignore"):
        converted = array.astype(space.dtype)
    if converted.dtype.kind != "f" and not np.array_equal(converted, array):
        raise ValueError
    return converted


def _value_test(space: Space[Any]) -> Callable[[NDArray[Any]], Any]:
    """Returns a function that tests whether categories are in range and floats are finite.

    The bounds of a `Box` are not tested, because many environments overstep them, and nothing in
    the library relies on them.
    """
    if limits := category_range(space):
        return lambda array: ((array >= limits[0]) & (array <= limits[1])).all()
    if np.dtype(space.dtype).kind == "f":
        return lambda array: b"\0" not in np.isfinite(array).tobytes()  # quicker than all()
    return lambda array: True


def _declared(space: Space[Any]) -> str:
    if isinstance(space, spaces.Box):
        return f"Box({space.shape}, {space.dtype})"
    return _one_line(str(space))


def shown(value: Any) -> str:
    if isinstance(value, np.ndarray):
        odd: Any = value[~np.isfinite(value)] if value.dtype.kind == "f" and value.size > 8 else []
        text = f"an array with {odd[0]}" if len(odd) else np.array2string(value, threshold=8)
        return _one_line(f"{text} ({value.dtype})")
    return _one_line(reprlib.repr(value))


def _one_line(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= 120 else f"{text[:90]} ... {text[-25:]}"
