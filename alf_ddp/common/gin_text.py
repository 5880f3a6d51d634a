"""Writes gin's settings as text, with each dict in its own order.

gin sorts the keys of a dict when it writes one. But the order can matter, as in `env_kwargs` that
list the parts of an observation. A run must be the same when it is made again from that text.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import gin


class _Unsorted(dict[Any, Any]):
    """gin writes with `pprint`, which leaves a dict alone if it has a `__repr__` of its own."""

    def __repr__(self) -> str:
        return super().__repr__()


def bound_settings() -> str:
    """Returns all settings that have been bound."""
    with _dicts_unsorted(gin.config._CONFIG):
        return str(gin.config_str())


def operative_settings() -> str:
    """Returns the settings that have been used so far, including their defaults."""
    with _dicts_unsorted(gin.config._OPERATIVE_CONFIG):
        return str(gin.operative_config_str(max_line_length=100))


@contextmanager
def _dicts_unsorted(table: dict[Any, dict[str, Any]]) -> Iterator[None]:
    original = dict(table)
    for key, arguments in original.items():
        table[key] = {name: _unsorted(value) for name, value in arguments.items()}
    try:
        yield
    finally:
        table.update(original)


def _unsorted(value: Any) -> Any:
    if type(value) is dict:
        return _Unsorted({key: _unsorted(member) for key, member in value.items()})
    if type(value) in (list, tuple):
        return type(value)(map(_unsorted, value))
    return value
