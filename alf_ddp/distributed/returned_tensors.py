"""Replaces the tensors in a method's result, whatever holds them.

A pytree stops at types that nobody registered, such as dataclasses and distributions, and a
tensor missed there would leave its gradient local.
"""

import copy
import functools
import gc
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

# A module's tensors are its own state, not results.
_OPAQUE = (nn.Module, type, types.ModuleType)
_SEALED = (types.FunctionType, types.MethodType, types.MappingProxyType, functools.partial)
_SCALARS = (str, bytes, int, float, bool, type(None))


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """`value` with `function` applied once to each tensor in it.

    Only the containers on the way to a changed tensor are copied; none is modified. In what
    cannot be copied, such as a closure, `function` sees the tensors but does not replace them.
    """
    return _Visitor(function)(value)


class _Visitor:
    """Applies a function to the tensors in a value.

    A recursive closure would be a reference cycle, and would keep the tensors alive.
    """

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        self._function = function
        # Holds each original too, so that its id is not reused.
        self._seen: dict[int, tuple[Any, Any]] = {}

    def __call__(self, item: Any) -> Any:
        if type(item) in _SCALARS or isinstance(item, _OPAQUE):
            return item
        if id(item) not in self._seen:
            self._seen[id(item)] = item, item  # ends cycles
            new = self._function(item) if isinstance(item, Tensor) else _rebuild(item, self)
            self._seen[id(item)] = item, new
        return self._seen[id(item)][1]


def _rebuild(holder: Any, visit: Callable[[Any], Any]) -> Any:
    if isinstance(holder, types.GeneratorType):
        raise TypeError(
            "A @data_distributed method cannot return a generator, which runs after the call has "
            "ended. Return a list."
        )
    if isinstance(holder, _SEALED):
        visit(_sealed_contents(holder))
        return holder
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


def _sealed_contents(holder: Any) -> list[Any]:
    if isinstance(holder, types.FunctionType):
        return [holder.__defaults__, *gc.get_referents(*holder.__closure__ or ())]
    return gc.get_referents(holder)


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
