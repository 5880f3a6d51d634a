"""Keeps the state of a `@recordable` environment in the same tensors from step to step.

A recording always reads and writes the same memory. But an environment may rebind an attribute, as
in `self.position = self.position + step`. After the step, this module copies the new values into
the old tensor, and binds the attribute to the old tensor again.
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

_DEPTH = 16  # how many levels of containers and objects are searched inside the environment
_WITHOUT_STATE = Space, type, ModuleType, FunctionType, MethodType
_GENERATORS = torch.Generator, np.random.Generator, np.random.RandomState, random.Random


class _Slots(dict[str, Any]):
    """A dict of the attributes of an object with `__slots__`, on which `vars` does not work."""

    def __init__(self, owner: object) -> None:
        names = [name for kind in type(owner).__mro__ for name in vars(kind).get("__slots__", ())]
        super().__init__({name: getattr(owner, name) for name in names if hasattr(owner, name)})
        self._owner = owner

    def __setitem__(self, name: str, value: Any) -> None:
        object.__setattr__(self._owner, name, value)


class Contents:
    """A snapshot of the values that some objects refer to, in their attributes and further inside.

    Attributes:
        tensors: the tensors by their paths, such as "0.state.position" in the first object.
        others: the other leaf values, such as numbers, by their paths.
        modules: the `nn.Module`s inside the objects.
        is_whole: False if the objects have state that the snapshot misses, such as the state of a
            random generator.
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
        """Returns the paths that no longer hold the same tensor object in the `later` snapshot."""
        return [path for path, x in self.tensors.items() if later.tensors.get(path) is not x]

    def put_back_tensors(self, except_in: Sequence[str]) -> None:
        """Rebinds each attribute or item that held tensors to its value in this snapshot.

        An attribute or item is skipped if one of the paths `except_in` leads to it or through it.
        """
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
    """Keeps the tensors of the `objects` that make up one environment in place, and saves them.

    Attributes:
        can_be_saved: True if the environment's tensors and plain attributes are its whole state.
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
        # Copying a replaced tensor back would separate it from the tensors that share its memory.
        # That changes the results if a step also writes in place through one of them.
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
            # If `a` and `b` start as the same tensor, `self.a, self.b = new, self.a` seems to leave
            # `b` unchanged, though later steps replace it. So every path to a replaced tensor
            # counts as replaced.
            old = {id(before.tensors[path]) for path in replaced}
            replaced = [path for path, tensor in before.tensors.items() if id(tensor) in old]
            before.unshare(replaced)
            tensors = Contents(self._objects).tensors
            self._homes = {id(tensors[path]): tensors[path] for path in replaced}

    @contextmanager
    def staying(self) -> Iterator[None]:
        """Wraps a step or another call of the environment, and then puts its tensors back in place.

        Call `prepare` first. A change that cannot be put back, such as a tensor with a new shape,
        stays as it is. The stage that includes the step then runs as Python, and not as a
        recording.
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
                    # `new` may be the old tensor of another attribute, which the copies below
                    # overwrite.
                    copies.append((old, new.clone()))
                else:
                    changed.append(path)
            # An attribute that keeps its new tensor must not share memory with a tensor that later
            # steps overwrite.
            homes = set(map(storage_id, self._homes.values()))
            kept = after.tensors.keys() & changed
            after.unshare([path for path in kept if storage_id(after.tensors[path]) in homes])
            for old, new in copies:
                old.copy_(new)
            before.put_back_tensors(except_in=changed)

    def state_dict(self) -> dict[str, Tensor]:
        """Returns the tensors whose values have changed since the environment was created.

        An unchanged tensor may be a setting, for which a resumed run should use its own value.
        """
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
            # Equal tensors are skipped, because a constant may be a view with overlapping elements,
            # as from `expand`, and torch refuses to write to such a view.
            if not tensor.equal(value := values[path].to(tensor.device)):
                tensor.detach().copy_(value)


def _copies(contents: Contents) -> dict[str, Tensor]:
    return {path: tensor.detach().clone() for path, tensor in contents.tensors.items()}


def _are_alike(one: Tensor, other: Tensor) -> bool:
    return (one.shape, one.dtype) == (other.shape, other.dtype)


def _are_equal(one: Tensor, other: Tensor) -> bool:
    return _are_alike(one, other) and one.equal(other)
