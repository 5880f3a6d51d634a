"""Finds what has changed in a module: anywhere, or among the attributes that a recording read."""

import inspect
import logging
import operator
import zlib
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from functools import partial
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from alf_ddp.common.torch_internals import (
    MODULE_BOOKKEEPING,
    attribute_tables,
    has_hooks,
    storage_id,
    version,
)
from alf_ddp.recording.declarations import WithObjects

_DEPTH = 3  # how deeply to search the containers and plain objects inside an attribute
_MOST_BYTES = 2**20  # only this much of each array is read
_MOST_ITEMS = 64  # only this many items are examined, from the end of each container
_TORCHS = set(dir(nn.Module())) - {"training", "forward"}
_OPAQUE = (nn.Module, type, ModuleType, FunctionType, logging.Logger)


class _Content(NamedTuple):
    storage: int
    checksum: int


def fingerprints(root: nn.Module) -> dict[str, list[object]]:
    """Returns a fingerprint of each attribute, which changes whenever the attribute does.

    The keys are names as in `state_dict`.
    """
    found: dict[str, list[object]] = {}
    for each in root.objects if isinstance(root, WithObjects) else ():
        for name, value in vars(each).items():
            found.setdefault(f"{type(each).__name__}.{name}", []).extend(
                _fingerprint(value, _content)
            )
    for prefix, module in root.named_modules():
        parameters, buffers, _ = attribute_tables(module)
        for name, value in (vars(module) | buffers | parameters).items():
            key = f"{prefix}.{name}".lstrip(".")
            if isinstance(value, nn.Parameter):
                found[key] = [_Content(_storage(value), version(value))]
            # weight_norm's hook computes the attribute `weight` anew in each call.
            elif name not in MODULE_BOOKKEEPING and not (name == "weight" and has_hooks(module)):
                found[key] = list(_fingerprint(value, _content))
    return found


def changed(
    before: Mapping[str, list[object]],
    after: Mapping[str, list[object]],
    ignored: Collection[int] = (),
) -> list[str]:
    """Returns the names whose fingerprints differ, ignoring tensors in the `ignored` storages."""

    def compared(value: object) -> object:
        if not isinstance(value, _Content):
            return value
        return None if value.storage in ignored else value.checksum

    return [
        name
        for name, values in after.items()
        if name not in before or list(map(compared, before[name])) != list(map(compared, values))
    ]


def snapshot(root: nn.Module) -> Callable[[], None]:
    """Returns a function that restores the attributes within `root` to their current values.

    That function does not undo writes into a tensor.
    """
    saved: dict[int, tuple[Any, Any]] = {}

    def save(value: Any, depth: int) -> None:
        if isinstance(value, (Tensor, *_OPAQUE)) or not depth:
            return
        if isinstance(value, np.ndarray) and value.flags.writeable and value.nbytes <= _MOST_BYTES:
            saved[id(value)] = value, value.copy()
        value = value if isinstance(value, list | deque | dict) else getattr(value, "__dict__", ())
        if isinstance(value, list | deque | dict) and id(value) not in saved:
            saved[id(value)] = value, value.copy()
            for member in list(value.values() if isinstance(value, dict) else value)[-_MOST_ITEMS:]:
                save(member, depth - 1)

    def restore() -> None:
        for container, old in saved.values():
            if isinstance(container, np.ndarray):
                container[...] = old
            else:
                container.clear()
                container.update(old) if isinstance(container, dict) else container.extend(old)

    for holder in [*root.modules(), *(root.objects if isinstance(root, WithObjects) else ())]:
        save(vars(holder), _DEPTH + 1)
    return restore


class Guard:
    """Detects changes to the values that a recording treats as constant.

    Those values are the attributes and methods that the recorded calls read, the globals that those
    methods name, and the addresses and strides of tensors.
    """

    def __init__(self) -> None:
        self._entries: dict[object, tuple[Mapping[str, Any], str, Any, str]] = {}
        self._containers: dict[int, tuple[Any, list[object], str]] = {}
        self._holders: set[int] = set()
        self._names: set[str] = set()
        self._tensors: dict[int, tuple[Tensor, Tensor]] = {}
        self._getters: list[Callable[[], object]] = []
        self._values: list[object] = []
        self._layout_getters: list[Callable[[], object]] = []
        self._layouts: list[object] = []

    def add(self, reads: Mapping[tuple[int, str], object], tensors: Iterable[Tensor]) -> None:
        """Watches more values. `reads` maps `(id(holder), attribute name)` to the holder."""
        self._holders.update(key for key, _ in reads)
        self._names.update(name for _, name in reads)
        for (_, name), holder in reads.items():
            self._watch_attribute(holder, name)
            # Python looks up a loss's `__call__` without the tape seeing the read.
            if not isinstance(holder, nn.Module):
                self._watch_attribute(holder, "__call__")
        self._getters = [partial(table.get, name) for table, name, *_ in self._entries.values()]
        self._values = [value for _, _, value, _ in self._entries.values()]
        # The detached alias keeps the memory allocated, so no new tensor can get the same address.
        self._tensors |= {id(tensor): (tensor, tensor.detach()) for tensor in tensors}
        watched = [tensor for tensor, _ in self._tensors.values()]
        self._layout_getters = [x.data_ptr for x in watched]
        self._layout_getters += [x.stride for x in watched if x.dim() > 1]
        self._layouts = list(map(operator.call, self._layout_getters))

    def watches(self, name: str) -> bool:
        return name in self._names

    def find_change(self, ignored: str = "") -> str | None:
        """Returns the name of something that has changed, or None.

        Attributes called `ignored` do not count. This method runs before each play, so it must be
        quick.
        """
        if not all(map(operator.is_, map(operator.call, self._getters), self._values)):
            for table, name, old, label in self._entries.values():
                new = table.get(name)
                if new is not old and not _is_same_literal(new, old) and name != ignored:
                    return label
        for container, fingerprint, label in self._containers.values():
            if list(_fingerprint(container, id)) != fingerprint:
                return label
        if list(map(operator.call, self._layout_getters)) != self._layouts:
            return "the memory of a parameter or another tensor"
        return None

    def _watch_attribute(self, holder: object, name: str) -> None:
        owner, own = type(holder).__name__, vars(holder)
        label, tables = f"{owner}.{name}", attribute_tables(holder)
        # a ModuleList reads its members through such a table
        if any(own.get(name) is table for table in tables):
            for key in own[name]:
                self._watch(own[name], key, f"{owner}.{key}")
        if name in _TORCHS:
            return
        if table := next((table for table in (own, *tables) if name in table), None):
            return self._watch(table, name, label)
        classes = [vars(kind) for kind in type(holder).__mro__ if name in vars(kind)]
        methods = list(filter(inspect.isfunction, [inspect.unwrap(x[name]) for x in classes]))
        for method in methods:
            for each in method.__globals__.keys() & method.__code__.co_names:
                if not (callable(value := method.__globals__[each]) or inspect.ismodule(value)):
                    self._watch(method.__globals__, each, f"the global {each}")
        # A new definition in any of these places would shadow those after it.
        for place in [own, vars(type(holder)), *classes[:1]]:
            self._watch(place, name, label)

    def _watch(self, table: Mapping[str, Any], name: str, label: str) -> None:
        self._entries[id(table), name] = table, name, (value := table.get(name)), label
        is_mutable = getattr(value, "__dict__", None) or not isinstance(value, Hashable)
        if is_mutable and id(value) not in self._holders and not isinstance(value, Tensor):
            self._containers[id(value)] = value, list(_fingerprint(value, id)), label


def _is_same_literal(new: object, old: object) -> bool:
    return type(new) is type(old) and isinstance(old, int | float | str) and new == old


def _content(tensor: Tensor) -> object:
    if isinstance(tensor, nn.Parameter):
        return None  # `fingerprints` covers a parameter under the module that owns it
    storage = _storage(tensor)
    if tensor.layout != torch.strided:
        tensor = tensor.to_sparse_coo().coalesce().values()
    first = tensor.detach().reshape(-1)[: _MOST_BYTES // tensor.itemsize]
    return _Content(storage, zlib.crc32(first.cpu().clone().view(torch.uint8).numpy().data))


def _storage(tensor: Tensor) -> int:
    return storage_id(tensor) if tensor.layout == torch.strided else 0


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
    elif isinstance(value, _OPAQUE):
        yield id(value)
    elif depth:
        if not isinstance(value, list | tuple | set | deque | dict):
            slots = {name: getattr(value, name, None) for name in getattr(value, "__slots__", ())}
            value = getattr(value, "__dict__", slots)
        yield len(value)
        for member in list(value.values() if isinstance(value, dict) else value)[-_MOST_ITEMS:]:
            yield from _fingerprint(member, of_tensor, depth - 1)
