"""Keeps the tensors of a `@recordable` environment in place, as a recording needs them.

An environment may write `self.position = self.position + step`. Its new tensor is then copied into
the old one, and the attribute gets the old one back.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FunctionType, MethodType, ModuleType
from typing import Any

from gymnasium import Space
from torch import Tensor

from alf_ddp.common.nests import map_tensors
from alf_ddp.recording.tape import writing_state

_DEPTH = 6  # of containers and objects inside the environment
_WITHOUT_STATE = Space, type, ModuleType, FunctionType, MethodType


class Contents:
    """What some objects hold at this moment, in their attributes and further inside.

    Attributes:
        tensors: by their paths, such as "0.state.position".
    """

    def __init__(self, objects: Sequence[object]) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._containers: dict[int, tuple[Any, Any]] = {}  # each dict or list, with a copy
        self._holding: list[tuple[Any, Any, Any]] = []  # a container, a key, and what has tensors
        for number, each in enumerate(objects):
            self._add(each, str(number), _DEPTH)

    def _add(self, value: Any, path: str, depth: int) -> None:
        if isinstance(value, Tensor):
            self.tensors[path] = value
            return
        if isinstance(value, _WITHOUT_STATE) or not depth:
            return
        if not isinstance(value, dict | list | tuple):
            value = getattr(value, "__dict__", ())
        if id(value) in self._containers:
            return
        if not isinstance(value, tuple):
            self._containers[id(value)] = value, value.copy()
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            count = len(self.tensors)
            self._add(member, f"{path}.{key}", depth - 1)
            if len(self.tensors) > count and not isinstance(value, tuple):
                self._holding.append((value, key, member))

    def replaced_in(self, later: "Contents") -> list[str]:
        """The paths that have another tensor by then."""
        return [path for path, x in self.tensors.items() if later.tensors.get(path) is not x]

    def put_back_tensors(self) -> None:
        for container, key, member in self._holding:
            container[key] = member

    def put_back_all(self) -> None:
        for container, old in self._containers.values():
            container.clear()
            container.update(old) if isinstance(container, dict) else container.extend(old)

    def unshare(self, paths: Sequence[str]) -> None:
        """Gives the tensors at `paths` memory of their own, so that they can be written."""
        chosen = {id(self.tensors[path]) for path in paths}
        for container, key, member in self._holding:
            if isinstance(member, Tensor | tuple):
                container[key] = map_tensors(lambda x: x.clone() if id(x) in chosen else x, member)


def prepare(objects: Sequence[object], step: Callable[[], object]) -> None:
    """Tries a `step` and undoes it, to learn which of the objects' tensors a step replaces."""
    before = Contents(objects)
    values = {path: tensor.detach().clone() for path, tensor in before.tensors.items()}
    step()
    replaced = before.replaced_in(Contents(objects))
    before.put_back_all()
    load_tensors(objects, values)
    before.unshare(replaced)


def load_tensors(objects: Sequence[object], values: dict[str, Tensor]) -> None:
    """Writes `values` into the tensors of the same paths."""
    for path, tensor in Contents(objects).tensors.items():
        if path in values and not tensor.equal(value := values[path].to(tensor.device)):
            tensor.detach().copy_(value)


@contextmanager
def staying_in_place(objects: Sequence[object]) -> Iterator[None]:
    """Around a step of objects that have been through `prepare`."""
    before = Contents(objects)
    with writing_state():
        yield
        after = Contents(objects)
        pairs = [(before.tensors[x], after.tensors.get(x)) for x in before.replaced_in(after)]
        # Otherwise the attributes stay changed, and the stage runs as Python and names one.
        if all(
            new is not None and (new.shape, new.dtype) == (old.shape, old.dtype)
            for old, new in pairs
        ):
            # One attribute may have been given another's old tensor.
            for old, new in [(old, new.clone()) for old, new in pairs if new is not None]:
                old.copy_(new)
            before.put_back_tensors()
