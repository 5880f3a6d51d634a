"""Checks settings against their annotations, such as `gamma: Fraction` or `evaluate: bool`.

An annotation `Annotated[float, check]` has `check(name, value)` called. A `bool` must be one, and a
`Literal` one of its choices. `X | None` also allows None. Other annotations are not checked.
"""

import math
import os
import types
import typing
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Annotated, Any, Literal

from alf_ddp.errors import InputError, check_integer, check_number, check_positive

Check = Callable[[str, Any], object]


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise InputError(f"{name} is {value!r}; it must be True or False, without quotes.")


def check_constructor(name: str, value: object) -> None:
    if not callable(value):
        raise InputError(
            f"{name} is {value!r}; it must be a class or a function "
            "(in gin: @Name, without quotes or parentheses)."
        )


def _check_choice(name: str, value: object, choices: tuple[Any, ...]) -> None:
    if value not in choices:
        raise InputError(f"{name} is {value!r}; it must be {' or '.join(map(repr, choices))}.")


def _check_path(name: str, value: object) -> None:
    if not (isinstance(value, str | os.PathLike) and value):
        raise InputError(f"{name} is {value!r}; it must be a name or a path, in quotes.")


def integers(minimum: int, maximum: float = math.inf) -> Check:
    return partial(check_integer, minimum=minimum, maximum=maximum)


def between(low: float, high: float) -> Check:
    return partial(check_number, low=low, high=high)


Count = Annotated[int, integers(1)]
CountOrZero = Annotated[int, integers(0)]
Number = Annotated[float, between(-math.inf, math.inf)]
NonNegative = Annotated[float, check_number]
Positive = Annotated[float, check_positive]
Fraction = Annotated[float, between(0, 1)]
PositiveFraction = Annotated[float, check_positive, between(0, 1)]
Constructor = Annotated[Callable[..., Any], check_constructor]
PathText = Annotated[str, _check_path]


def check_arguments(owner: str, function: Any, values: Mapping[str, Any]) -> None:
    """Checks those of `values` that `function`, or a class, has an annotation for.

    Args:
        owner: begins each setting's name in a message, as in "SacAlgorithm.gamma".
    """
    for name, (checks, allows_none, _) in _rules(function).items():
        if name in values and not (allows_none and values[name] is None):
            for check in checks:
                check(f"{owner}.{name}".lstrip("."), values[name])


def check_fields(record: object, declared_by: type, owner: str | None = None) -> None:
    """For a dataclass's `__post_init__`. A count may be written as 5e6, and a path as a `Path`.

    Args:
        declared_by: our class whose fields are checked. A user's subclass checks its own.
    """
    for name, (_, _, kind) in _rules(declared_by).items():
        value = getattr(record, name)
        if kind is int and isinstance(value, float) and value.is_integer():
            object.__setattr__(record, name, int(value))
        elif kind is str and isinstance(value, os.PathLike):
            object.__setattr__(record, name, os.fspath(value))
    values = {name: getattr(record, name) for name in _rules(declared_by)}
    check_arguments(type(record).__name__ if owner is None else owner, declared_by, values)


@cache
def _rules(function: Any) -> dict[str, tuple[tuple[Check, ...], bool, Any]]:
    """For each name that is checked: its checks, whether it may be None, and its plain type."""
    rules: dict[str, tuple[tuple[Check, ...], bool, Any]] = {}
    hints = typing.get_type_hints(function, include_extras=True)
    hints.pop("return", None)
    for name, hint in hints.items():
        is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
        options = typing.get_args(hint) if is_union else (hint,)
        hint, *others = (each for each in options if each is not type(None))
        origin, arguments = typing.get_origin(hint), typing.get_args(hint)
        allows_none = type(None) in options
        if hint is bool and not others:
            rules[name] = (check_flag,), allows_none, hint
        elif origin is Literal:
            rules[name] = (partial(_check_choice, choices=arguments),), allows_none, hint
        elif origin is Annotated:
            rules[name] = arguments[1:], allows_none, arguments[0]
    return rules
