"""Functions that check the value of an ALF setting, and convert it to alf_ddp's form.

Each raises `Lacking` for a value that cannot be translated.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

from alf_ddp.common.gin_tree import Reference

Convert = Callable[[Any], Any]


class Lacking(ValueError):
    """A value cannot be translated. The message says which values the setting can have."""


def anything(value: Any) -> Any:
    return value


def flag(value: Any) -> bool:
    if value not in (0, 1, None):
        raise Lacking("It must be True or False, or 1 or 0.")
    return bool(value)


def number(value: Any) -> float:
    if type(value) not in (int, float) or not abs(value) < 1e300:
        raise Lacking("It must be one number.")
    return value


def positive(value: Any) -> float:
    if number(value) <= 0:
        raise Lacking("It must be above 0.")
    return value


def probability(value: Any) -> float:
    if not 0 < number(value) < 1:
        raise Lacking("It must be between 0 and 1.")
    return value


def logarithm(value: Any) -> float:
    if abs(number(value)) > 50:
        raise Lacking("It must be from -50 to 50.")
    return value


def exponential(value: Any) -> float:
    return math.exp(logarithm(value))


def whole(value: Any) -> int:
    if number(value) < 0 or value % 1:
        raise Lacking("It must be a whole number.")
    return int(value)


def count(value: Any) -> int:
    if not whole(value):
        raise Lacking("It must be at least 1.")
    return int(value)


def text(value: Any) -> str:
    if not isinstance(value, str):
        raise Lacking("It must be text, in quotes.")
    return value


def sequence(value: Any) -> tuple[Any, ...]:
    if not isinstance(value, list | tuple | None):
        raise Lacking("It must be a list.")
    return tuple(value or ())


def layers(value: Any) -> tuple[int, ...]:
    return tuple(map(count, sequence(value)))


def convolutions(value: Any) -> tuple[tuple[int, ...], ...] | None:
    given = list(map(sequence, sequence(value)))
    if any(len(layer) < 3 or layer[3:] not in ((), (0,)) for layer in given):
        raise Lacking("A layer can only be (filters, kernel size, stride), without padding.")
    return tuple(layers(layer[:3]) for layer in given) or None


def one_cell(value: Any) -> int:
    sizes = value if isinstance(value, list | tuple) else [value]
    if len(sizes) != 1:
        raise Lacking("A network can have only one LSTM.")
    return count(sizes[0])


def symmetric(value: Any) -> float:
    limits = sequence(value)
    if len(limits) != 2 or number(limits[0]) != -positive(limits[1]):
        raise Lacking("It can only be (-x, x).")
    return float(limits[1])


def optional(convert: Convert, otherwise: Any = None) -> Convert:
    return lambda value: otherwise if value is None else convert(value)


def one_of(*names: str) -> Convert:
    """A reference, which stays as it is."""

    def convert(value: Any) -> Reference:
        if not (isinstance(value, Reference) and value.name in names):
            lack = f"There is no {value.name} here. " if isinstance(value, Reference) else ""
            raise Lacking(f"{lack}It takes {', '.join(f'@{name}' for name in names)}.")
        return value

    return convert


def some_of(*names: str) -> Convert:
    def convert(value: Any) -> tuple[Reference, ...]:
        given = (value,) if isinstance(value, Reference) else sequence(value)
        lacking = [repr(x) for x in given if not (isinstance(x, Reference) and x.name in names)]
        if lacking:
            raise Lacking(f"There is no {' or '.join(lacking)} here, only {', '.join(names)}.")
        return given

    return convert


def named(meanings: Mapping[str, Any]) -> Convert:
    """A reference to a function, for which ours have a plain value."""

    def convert(value: Any) -> Any:
        if one_of(*meanings)(value).arguments:
            raise Lacking(f"@{value.name} can have no arguments here.")
        return meanings[value.name]

    return convert


def number_or(name: str) -> Convert:
    return lambda value: one_of(name)(value) if isinstance(value, Reference) else number(value)


def own_spec(value: Any) -> None:
    for each in value if isinstance(value, list | tuple) else [value]:
        one_of("get_observation_spec", "get_action_spec", "get_reward_spec")(each)
