"""Finds what has changed in a module: anywhere, or among the attributes that a recording read."""

import inspect
import logging
import zlib
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from alf_ddp.torch_internals import MODULE_BOOKKEEPING, attribute_tables, version

_DEPTH = 3  # of containers and plain objects inside an attribute
_MOST_BYTES = 2**20  # that are read of one array
_MOST_ITEMS = 64  # that are looked into, from a container's end
_OPAQUE = (nn.Module, type, ModuleType, logging.Logger)


def fingerprints(root: nn.Module) -> dict[str, object]:
    """For each attribute, by its name as in `state_dict`, a value that changes when it does."""
    found: dict[str, object] = {}
    for prefix, module in root.named_modules():
        parameters, buffers, _ = attribute_tables(module)
        for name, value in (vars(module) | buffers | parameters).items():
            key = f"{prefix}.{name}".lstrip(".")
            if isinstance(value, nn.Parameter):
                found[key] = version(value)
            # weight_norm computes the attribute `weight` anew in each call.
            elif name not in MODULE_BOOKKEEPING and name != "weight":
                found[key] = list(_fingerprint(value, _content))
    return found


def changed(before: Mapping[str, object], after: Mapping[str, object]) -> list[str]:
    return [name for name, value in after.items() if before.get(name) != value]


class AttributeGuard:
    """What a recorded call read of some objects, and so takes to be constant.

    That is their attributes, and the globals that their methods name.
    """

    def __init__(self, reads: Mapping[tuple[int, str], object]) -> None:
        self._entries: list[tuple[Mapping[str, Any], str, Any, str]] = []
        self._containers: list[tuple[Any, list[object], str]] = []
        self._holders = {key for key, _ in reads}
        for (_, name), holder in reads.items():
            if name in MODULE_BOOKKEEPING or name.startswith("__"):
                continue
            own = attribute_tables(holder) if isinstance(holder, nn.Module) else ()
            tables = [
                x for x in (vars(holder), *own, *map(vars, type(holder).__mro__)) if name in x
            ]
            methods = [inspect.unwrap(x[name]) for x in tables if inspect.isfunction(x[name])]
            for method in filter(inspect.isfunction, methods):
                for each in method.__code__.co_names:
                    if each in method.__globals__ and not callable(method.__globals__[each]):
                        self._watch(method.__globals__, each, f"the global {each}")
            label = f"{type(holder).__name__}.{name}"
            if not methods:
                self._watch(tables[0] if tables else vars(holder), name, label)
                if tables and not isinstance(
                    tables[0], dict
                ):  # the object's would hide the class's
                    self._watch(vars(holder), name, label)

    def _watch(self, table: Mapping[str, Any], name: str, label: str) -> None:
        if isinstance(value := table.get(name), ModuleType):
            return
        self._entries.append((table, name, value, label))
        is_mutable = hasattr(value, "__dict__") or not isinstance(value, Hashable)
        if is_mutable and id(value) not in self._holders and not isinstance(value, Tensor):
            self._containers.append((value, list(_fingerprint(value, id)), label))

    def find_change(self) -> str | None:
        """The name of one that has changed since. It takes a few microseconds."""
        for table, name, old, label in self._entries:
            if (new := table.get(name)) is not old and not _is_same_literal(new, old):
                return label
        for container, fingerprint, label in self._containers:
            if list(_fingerprint(container, id)) != fingerprint:
                return label
        return None


def _is_same_literal(new: object, old: object) -> bool:
    return type(new) is type(old) and isinstance(old, int | float | str) and new == old


def _content(tensor: Tensor) -> object:
    if isinstance(tensor, nn.Parameter):
        return None  # its own module answers for it
    first = tensor.detach().reshape(-1)[: _MOST_BYTES // tensor.itemsize]
    return zlib.crc32(first.cpu().clone().view(torch.uint8).numpy().data)


def _fingerprint(
    value: Any, of_tensor: Callable[[Tensor], object], depth: int = _DEPTH
) -> Iterator[object]:
    if isinstance(value, Tensor):
        yield of_tensor(value)
    elif isinstance(value, np.ndarray):
        yield zlib.crc32(value.flat[: _MOST_BYTES // value.itemsize].tobytes())
    elif isinstance(value, np.random.Generator):
        yield repr(value.bit_generator.state)
    elif isinstance(value, int | float | str | np.number):
        yield repr(value)
    elif depth and not isinstance(value, _OPAQUE):
        if not isinstance(value, list | tuple | set | deque):
            value = (value if isinstance(value, dict) else getattr(value, "__dict__", {})).values()
        yield len(value)
        for member in list(value)[-_MOST_ITEMS:]:
            yield from _fingerprint(member, of_tensor, depth - 1)
