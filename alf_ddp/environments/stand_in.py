"""Calls an environment's method without letting the method change the environment.

Hindsight replay calls the goal methods of a live environment with relabelled goals. Some
environments treat such a call as a real step. For example, AntMaze's `compute_terminated` draws a
new goal when the given goal is reached.
"""

import copy
import inspect
import types
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import gymnasium
import numpy as np
import torch

from alf_ddp.common.plain_values import is_ordinary_object

# A container with more items than this, or an array with more bytes, is assumed to be a constant
# table, and is not copied.
_MOST_ITEMS = 1024
_MOST_BYTES = 2**16
_OPERATORS = "__getitem__", "__iter__", "__len__", "__eq__", "__add__", "__mul__"


def without_effects(method: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `method`, bound to a stand-in for its object, so that calls cannot change the object.

    Use the result right away. The stand-in keeps its copies of the object's attributes, and those
    go stale when the environment steps.
    """
    shielded: Callable[..., Any] = _shielded(method, made={})
    return shielded


class _StandIn:
    """A proxy that copies each attribute of the original on first use. Writes stay on the proxy."""

    def __init__(self, original: Any, made: dict[int, Any]) -> None:
        self._stands_in_for, self._stand_ins = original, made

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """Both `isinstance` and `super()` accept this in place of the real class."""
        return type(self._stands_in_for)

    def __getattr__(self, name: str) -> Any:
        original = self._stands_in_for
        if isinstance(found := inspect.getattr_static(original, name, None), property):
            return found.__get__(self)
        value = _shielded(getattr(original, name), self._stand_ins)
        setattr(self, name, value)
        return value


def _shielded(value: Any, made: dict[int, Any]) -> Any:
    """Returns a stand-in, a copy or a read-only view of `value`, or else `value` itself.

    `made` maps the id of each original to its stand-in, so that an object gets only one.
    """
    if isinstance(value, int | float | str | None):
        return value
    if inspect.ismethod(value) and not isinstance(value.__self__, type):
        return types.MethodType(value.__func__, _shielded(value.__self__, made))
    has_operators = any(
        getattr(type(value), name, None) is not getattr(object, name, None) for name in _OPERATORS
    )
    is_simple = is_ordinary_object(value) and not (has_operators or callable(value))
    if is_simple or isinstance(value, gymnasium.Env):
        return made.setdefault(id(value), _StandIn(value, made))
    if isinstance(value, np.ndarray) and value.nbytes > _MOST_BYTES:
        view = value.view()
        view.flags.writeable = False
        return view
    is_table = isinstance(value, list | tuple | dict | set | deque) and len(value) > _MOST_ITEMS
    is_data = isinstance(value, torch.Tensor) or not (callable(value) or hasattr(value, "__del__"))
    if is_data and not is_table:
        with suppress(Exception):  # a socket or a simulator's handle cannot be copied
            return copy.deepcopy(value)
    return value
