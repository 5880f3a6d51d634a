"""Keeps the tensors of a `@recordable` environment in place, as a recording needs them.

An environment may write `self.position = self.position + step`. Its new tensor is then copied into
the old one, and the attribute gets the old one back.
"""

import random
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from alf_ddp.common.nests import map_tensors
from alf_ddp.common.torch_internals import storage_id, version
from alf_ddp.recording.tape import writing_state

_DEPTH = 16  # of containers and objects inside the environment
_WITHOUT_STATE = Space, type, ModuleType, FunctionType, MethodType
_GENERATORS = torch.Generator, np.random.Generator, np.random.RandomState, random.Random


class _Slots(dict[str, Any]):
    """The attributes of an object with `__slots__`, as `vars` gives those of any other."""

    def __init__(self, owner: object) -> None:
        names = [name for kind in type(owner).__mro__ for name in vars(kind).get("__slots__", ())]
        super().__init__({name: getattr(owner, name) for name in names if hasattr(owner, name)})
        self._owner = owner

    def __setitem__(self, name: str, value: Any) -> None:
        object.__setattr__(self._owner, name, value)


class Contents:
    """What some objects hold at this moment, in their attributes and further inside.

    Attributes:
        tensors, others: by their paths, such as "0.state.position".
        modules: the `nn.Module`s inside the objects.
        is_whole: False if the objects have state that is none of those, such as a generator's.
    """

    def __init__(self, objects: Sequence[object]) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.others: dict[str, object] = {}
        self.modules: list[nn.Module] = []
        self.is_whole = True
        self._seen: set[int] = set()
        self._containers: list[tuple[Any, Any]] = []  # each with a copy
        self._holding: list[tuple[str, Any, Any, Any]] = []  # path, container, key and member
        for number, each in enumerate(objects):
            self._add(each, str(number), _DEPTH)

    def _add(self, value: Any, path: str, depth: int) -> None:
        if isinstance(value, Tensor):
            self.tensors[path] = value
            return
        if isinstance(value, _GENERATORS) or not depth:
            self.is_whole = False
            return
        if isinstance(value, _WITHOUT_STATE) or id(value) in self._seen:
            return
        if isinstance(value, nn.Module) and depth < _DEPTH:
            self.modules.append(value)
        members = value
        if not isinstance(value, dict | list | deque | tuple):
            members = vars(value) if hasattr(value, "__dict__") else _Slots(value)
            if not members:
                self.others[path] = value
                return
        is_tuple = isinstance(value, tuple)
        if not is_tuple:
            self._seen.add(id(value))
            self._containers.append((members, members.copy()))
        for key, member in members.items() if isinstance(members, dict) else enumerate(members):
            count = len(self.tensors)
            self._add(member, f"{path}.{key}", depth - 1)
            if len(self.tensors) > count and not is_tuple:
                self._holding.append((f"{path}.{key}", members, key, member))

    def replaced_in(self, later: "Contents") -> list[str]:
        """The paths that have another tensor by then."""
        return [path for path, x in self.tensors.items() if later.tensors.get(path) is not x]

    def put_back_tensors(self, except_in: Sequence[str]) -> None:
        """Gives each place its old member, unless that holds one of the paths `except_in`."""
        for path, container, key, member in self._holding:
            if not any(f"{other}.".startswith(f"{path}.") for other in except_in):
                container[key] = member

    def put_back_all(self) -> None:
        for container, old in self._containers:
            container.clear()
            if isinstance(container, dict):
                for key, member in old.items():
                    container[key] = member
            else:
                container.extend(old)

    def unshare(self, paths: Sequence[str]) -> None:
        """Gives the tensors at `paths` memory of their own, so that they can be written."""
        chosen = {id(self.tensors[path]) for path in paths}
        for _, container, key, member in self._holding:
            if isinstance(member, Tensor | tuple):
                container[key] = map_tensors(lambda x: x.clone() if id(x) in chosen else x, member)


class InPlace:
    """Watches the tensors of some objects, which make up one environment.

    Attributes:
        can_be_saved: its tensors and plain attributes are its whole state.
    """

    def __init__(self, objects: Sequence[object]) -> None:
        self._objects = objects
        contents = Contents(objects)
        self.modules, self.can_be_saved = contents.modules, contents.is_whole
        self._as_made = _copies(contents)
        self._homes: dict[int, Tensor] = {}  # the tensors that new ones may be copied into

    def prepare(self, step: Callable[[], object]) -> None:
        """Tries a `step` and undoes it, to learn which tensors a step replaces."""
        before = Contents(self._objects)
        values, versions = _copies(before), {k: version(x) for k, x in before.tensors.items()}
        step()
        after = Contents(self._objects)
        replaced = before.replaced_in(after)
        # A copy would part a view from its tensor. That matters if a step writes through either.
        sharers = Counter(map(storage_id, after.tensors.values()))
        is_tangled = any(
            version(before.tensors[path]) != versions[path]
            and sharers[storage_id(after.tensors[path])] > 1
            for path in after.tensors.keys() & replaced
        )
        before.put_back_all()
        self._load(values)
        self.can_be_saved = after.is_whole and not is_tangled
        self._homes = {}
        if not is_tangled:
            # `self.a, self.b = new, self.a` leaves `b` as it was while the two are one tensor.
            old = {id(before.tensors[path]) for path in replaced}
            replaced = [path for path, tensor in before.tensors.items() if id(tensor) in old]
            before.unshare(replaced)
            tensors = Contents(self._objects).tensors
            self._homes = {id(tensors[path]): tensors[path] for path in replaced}

    @contextmanager
    def staying(self) -> Iterator[None]:
        """Around a step, or another call of the environment, once it has been through `prepare`.

        What this cannot keep in place stays changed, and a stage then runs as Python.
        """
        before = Contents(self._objects)
        with writing_state():
            yield
            after, copies = Contents(self._objects), []
            changed = [k for k, x in after.others.items() if before.others.get(k, after) is not x]
            changed += after.tensors.keys() - before.tensors.keys()
            for path in before.replaced_in(after):
                old, new = before.tensors[path], after.tensors.get(path)
                if new is not None and id(old) in self._homes and _are_alike(old, new):
                    copies.append((old, new.clone()))  # it may be another attribute's old tensor
                else:
                    changed.append(path)
            # A place that stays changed must not hold a tensor that steps will overwrite.
            homes = set(map(storage_id, self._homes.values()))
            kept = after.tensors.keys() & changed
            after.unshare([path for path in kept if storage_id(after.tensors[path]) in homes])
            for old, new in copies:
                old.copy_(new)
            before.put_back_tensors(except_in=changed)

    def state_dict(self) -> dict[str, Tensor]:
        """Without the tensors that are still as they were made, since those may be settings."""
        tensors = Contents(self._objects).tensors
        return {
            path: tensor
            for path, tensor in tensors.items()
            if not (path in self._as_made and _are_equal(tensor, self._as_made[path]))
        }

    def fits(self, state: dict[str, Tensor]) -> bool:
        tensors, values = Contents(self._objects).tensors, self._as_made | state
        return tensors.keys() >= state.keys() and all(
            path in values and _are_alike(tensor, values[path]) for path, tensor in tensors.items()
        )

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self._load(self._as_made | state)

    def _load(self, values: dict[str, Tensor]) -> None:
        for path, tensor in Contents(self._objects).tensors.items():
            if not tensor.equal(value := values[path].to(tensor.device)):  # a constant may overlap
                tensor.detach().copy_(value)


def _copies(contents: Contents) -> dict[str, Tensor]:
    return {path: tensor.detach().clone() for path, tensor in contents.tensors.items()}


def _are_alike(one: Tensor, other: Tensor) -> bool:
    return (one.shape, one.dtype) == (other.shape, other.dtype)


def _are_equal(one: Tensor, other: Tensor) -> bool:
    return _are_alike(one, other) and one.equal(other)
