"""Replaces the tensors in a method's result, whatever holds them.

A pytree stops at types that nobody registered, such as dataclasses and distributions, and a
tensor missed there would leave its gradient local.
"""

import copy
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

# A module's tensors are its own state, not results.
_OPAQUE = (nn.Module, type, types.ModuleType, types.FunctionType, types.MethodType)
_SCALARS = (str, bytes, int, float, bool, type(None))


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """`value` with `function` applied once to each tensor in it.

    Only the containers on the way to a changed tensor are copied; none is modified.
    """
    # Holds each original too, so that its id is not reused.
    seen: dict[int, tuple[Any, Any]] = {}

    def visit(item: Any) -> Any:
        if type(item) in _SCALARS or isinstance(item, _OPAQUE):
            return item
        if id(item) not in seen:
            seen[id(item)] = item, item  # ends cycles
            new = function(item) if isinstance(item, Tensor) else _rebuild(item, visit)
            seen[id(item)] = item, new
        return seen[id(item)][1]

    return visit(value)


def _rebuild(holder: Any, visit: Callable[[Any], Any]) -> Any:
    if isinstance(holder, tuple | set | frozenset):
        members = [visit(member) for member in holder]
        if all(new is old for new, old in zip(members, holder, strict=True)):
            return holder
        kind: Any = type(holder)
        return kind._make(members) if hasattr(kind, "_make") else kind(members)

    items = {key: new for key, old in _items(holder) if (new := visit(old)) is not old}
    fields = {name: new for name, old in _fields(holder) if (new := visit(old)) is not old}
    if not items and not fields:
        return holder
    rebuilt = copy.copy(holder)
    for key, new in items.items():
        rebuilt[key] = new
    for name, new in fields.items():
        object.__setattr__(rebuilt, name, new)  # also works on frozen dataclasses
    return rebuilt


def _items(holder: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(holder, dict):
        yield from holder.items()
    elif isinstance(holder, list | deque):
        yield from enumerate(holder)


def _fields(holder: Any) -> Iterator[tuple[str, Any]]:
    yield from getattr(holder, "__dict__", {}).items()
    for kind in type(holder).__mro__:
        if "__slots__" in vars(kind):
            for name, slot in vars(kind).items():
                if isinstance(slot, types.MemberDescriptorType) and hasattr(holder, name):
                    yield name, getattr(holder, name)
