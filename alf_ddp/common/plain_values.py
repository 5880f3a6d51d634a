"""Copies a plain value into a form that a checkpoint can hold, and builds the value again.

Plain values are numbers, texts, enums, paths, arrays, tensors and random generators, and containers
and ordinary objects of those. A file, a socket or a simulator's handle is not plain.

A copy is either a number, a text or None, or else a list `[kind, content]`. Nothing is pickled, and
building a value imports no module and calls no constructor of the user's.
"""

import copy
import dataclasses
import enum
import functools
import logging
import math
import random
import types
import zlib
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any

import gymnasium
import numpy as np
import torch

_SCALARS = frozenset({bool, int, float, str, type(None)})
_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, OrderedDict, Counter, defaultdict)}
_DEFAULT_FACTORIES = {kind.__name__: kind for kind in (int, float, str, list, set, dict)}
_CODE = types.FunctionType, types.MethodType, types.BuiltinFunctionType, functools.partial, type
_NOT_DATA = gymnasium.Env, gymnasium.Space, torch.nn.Module, logging.Logger
GENERATOR_KINDS = "generator", "RandomState", "Random", "torch.Generator"

SMALL = 256  # a budget that is cheap enough to spend before every episode: 64 KB of an array
_DEEPEST = 12
# Copying one object takes about as long as copying this much of an array, or of a list of numbers.
_BYTES_PER_UNIT = 256
_SCALARS_PER_UNIT = 16


class NotPlain(Exception):
    """The value cannot be copied, or its copy cannot be built in this process."""


class TooLarge(Exception):
    """Copying the value would take more than the budget."""


def is_ordinary_object(value: Any) -> bool:
    """Whether all of the value is in its attributes, so that it owns nothing outside Python."""
    kind: Any = type(value)
    is_python = kind.__new__ is object.__new__ or kind is types.SimpleNamespace
    return (
        is_python
        and hasattr(value, "__dict__")
        and not hasattr(kind, "__del__")
        and not isinstance(value, _NOT_DATA)
    )


def plain_copy(value: Any, budget: float = math.inf) -> Any:
    """A copy that shares no memory with `value`.

    Args:
        budget: the most objects to copy. An array counts as one for each 256 bytes.
    """
    return value if type(value) in _SCALARS else _Copier(budget).copy(value, depth=0)


class _Copier:
    def __init__(self, budget: float) -> None:
        self._budget = budget
        self._seen: set[int] = set()

    def copy(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind in _SCALARS:
            return value
        self._spend(1)
        if depth > _DEEPEST:
            raise NotPlain
        if isinstance(value, np.ndarray | np.generic) or kind is torch.Tensor:
            return self._array(value)
        if isinstance(value, enum.Enum):
            return ["enum", [_class_name(kind), self.copy(value.value, depth + 1)]]
        if kind in _SEQUENCES.values():
            members = self._members(value, depth)
            # A set's order differs between processes, and equal sets must give equal copies.
            return [kind.__name__, members if kind in (list, tuple) else sorted(members, key=repr)]
        if kind is deque:
            return ["bounded deque", [value.maxlen, self._members(value, depth)]]
        if isinstance(value, tuple) and hasattr(kind, "_make"):
            return ["named tuple", [_class_name(kind), self._members(value, depth)]]
        if kind in _MAPPINGS.values():
            factory = getattr(getattr(value, "default_factory", None), "__name__", None)
            keys, values = self._members(value, depth), self._members(value.values(), depth)
            return [kind.__name__, [keys, values, factory]]
        if kind in (bytes, bytearray):
            return [kind.__name__, self._array(np.frombuffer(value, np.uint8))[1]]
        if isinstance(value, PurePath):
            return ["path", str(value)]
        if isinstance(value, _CODE):
            return ["code", None]
        if is_ordinary_object(value):
            return self._object(value, depth)
        if dataclasses.is_dataclass(value) and not hasattr(value, "__dict__"):  # it has slots
            fields = {x.name: getattr(value, x.name, None) for x in dataclasses.fields(value)}
            copies = {name: self.copy(x, depth + 1) for name, x in fields.items()}
            return ["slots", [_class_name(kind), copies]]
        return _generator_copy(value)

    def _spend(self, units: float) -> None:
        self._budget -= units
        if self._budget < 0:
            raise TooLarge

    def _members(self, members: Any, depth: int) -> list[Any]:
        self._spend(len(members) / _SCALARS_PER_UNIT)
        if _SCALARS.issuperset(map(type, members)):
            return list(members)
        return [self.copy(member, depth + 1) for member in members]

    def _array(self, value: Any) -> list[Any]:
        if _is_unusual_tensor(value) or _is_window_on_data(value):
            raise NotPlain
        self._spend(value.nbytes / _BYTES_PER_UNIT)
        if isinstance(value, torch.Tensor):
            on_host = value.detach().cpu()
            wide = on_host.float() if value.dtype == torch.bfloat16 else on_host
            dtype = str(value.dtype).removeprefix("torch.")
            return ["typed tensor", [wide.numpy().copy(), dtype, value.is_cpu]]
        if value.dtype.kind == "U":
            return ["texts", np.asarray(value).tolist()]
        if value.dtype.kind not in "biuf":
            raise NotPlain
        return ["array" if isinstance(value, np.ndarray) else "scalar", np.array(value)]

    def _object(self, value: Any, depth: int) -> list[Any]:
        if id(value) in self._seen:  # it would come back as two objects
            raise NotPlain
        self._seen.add(id(value))
        attributes = {name: self.copy(x, depth + 1) for name, x in vars(value).items()}
        return ["instance", [_class_name(type(value)), attributes]]


def _is_unusual_tensor(value: Any) -> bool:
    if not isinstance(value, torch.Tensor):
        return False
    return value.layout != torch.strided or value.is_complex() or value.is_meta


def _is_window_on_data(value: Any) -> bool:
    """Whether it is a large view of a file or of a larger array, such as a price history."""
    if not isinstance(value, np.ndarray) or value.nbytes <= SMALL * _BYTES_PER_UNIT:
        return False
    is_part = isinstance(value.base, np.ndarray) and value.base.nbytes > value.nbytes
    return is_part or isinstance(value, np.memmap)


def _generator_copy(value: Any) -> list[Any]:
    if isinstance(value, np.random.Generator):
        return ["generator", value.bit_generator.state]
    if isinstance(value, np.random.RandomState):
        return ["RandomState", value.get_state(legacy=False)]
    if type(value) is random.Random:
        version, words, spare = value.getstate()
        return ["Random", [version, np.array(words, np.int64), spare]]
    if isinstance(value, torch.Generator):
        return ["torch.Generator", [value.get_state().numpy(), str(value.device)]]
    raise NotPlain


def checksum(plain: Any, start: int = 0) -> int:
    """Returns the checksum of a `plain_copy`. It is the same in every process, even with NaN."""
    if isinstance(plain, np.ndarray):
        start = zlib.crc32(f"{plain.dtype}{plain.shape}".encode(), start)
        return zlib.crc32(plain.tobytes(), start)
    if isinstance(plain, dict):
        plain = [list(plain), list(plain.values())]
    if isinstance(plain, list) and not _SCALARS.issuperset(map(type, plain)):
        for member in plain:
            start = checksum(member, start)
        return zlib.crc32(b"]", start)
    return zlib.crc32(ascii(plain).encode(), start)


def rebuilt(plain: Any, current: Any = None, in_place: bool = False, device: Any = "cpu") -> Any:
    """The value of which `plain` is a copy.

    Args:
        current: the value that it replaces. It supplies what a copy lacks, such as functions.
        in_place: write into `current` where that is possible, so that other references see it.
        device: where a tensor goes that was not on the CPU.
    """
    if not isinstance(plain, list):
        return plain
    kind, content = plain

    def member(each: Any, old: Any) -> Any:
        return rebuilt(each, old, in_place=in_place, device=device)

    def members(copies: list[Any]) -> list[Any]:
        olds = list(current) if isinstance(current, list | tuple | deque) else []
        return list(map(member, copies, [*olds, *[None] * len(copies)]))

    if kind in ("instance", "object"):
        return _rebuilt_object(kind, content, current, in_place, member)
    if kind == "slots":
        found = _find_class(content[0], object, current)
        record = current if in_place and type(current) is found else object.__new__(found)
        for name, each in content[1].items():
            object.__setattr__(record, name, member(each, getattr(current, name, None)))
        return record
    if kind in GENERATOR_KINDS:
        return _rebuilt_generator(kind, content, current if in_place else None)
    if kind == "code":
        if not isinstance(current, _CODE):
            raise NotPlain
        return current
    value: Any
    if kind in _SEQUENCES:
        value = _SEQUENCES[kind](members(content))
    elif kind == "bounded deque":
        value = deque(members(content[1]), content[0])
    elif kind == "deque":  # in a checkpoint that does not hold the deque's limit
        value = deque(members(content), getattr(current, "maxlen", None))
    elif kind == "named tuple":
        value = _find_class(content[0], tuple, current)._make(members(content[1]))
    elif kind in _MAPPINGS:
        olds = current if isinstance(current, dict) else {}
        value = _empty_mapping(kind, content, current)
        for key, each in zip(map(rebuilt, content[0]), content[1], strict=True):
            value[key] = member(each, olds.get(key))
    else:
        value = _rebuilt_leaf(kind, content, current, device)
    return _written_into(current, value) if in_place else value


def _rebuilt_leaf(kind: str, content: Any, current: Any, device: Any) -> Any:
    if kind == "enum":
        return _find_class(content[0], enum.Enum, current)(rebuilt(content[1]))
    if kind == "typed tensor":
        array, dtype, was_on_host = content
        return torch.tensor(array, device="cpu" if was_on_host else device).to(
            getattr(torch, dtype)
        )
    builders: dict[str, Any] = {
        "array": np.array,
        "scalar": lambda array: array[()],
        "texts": lambda texts: np.array(texts)[()],
        "tensor": torch.tensor,
        "bytes": np.ndarray.tobytes,
        "bytearray": lambda array: bytearray(array.tobytes()),
        "path": Path,
    }
    return builders[kind](content)


def _empty_mapping(kind: str, content: list[Any], current: Any) -> Any:
    if isinstance(current, defaultdict) and kind in ("dict", "defaultdict"):
        return defaultdict(current.default_factory)
    if kind == "defaultdict":
        if content[2] is not None and content[2] not in _DEFAULT_FACTORIES:
            raise NotPlain
        return defaultdict(_DEFAULT_FACTORIES.get(content[2]))
    names_its_class = len(content) > 2
    if not names_its_class and type(current) in _MAPPINGS.values():
        return type(current)()
    return _MAPPINGS[kind]()


def _written_into(current: Any, value: Any) -> Any:
    if type(current) is not type(value):
        return value
    if isinstance(value, np.ndarray | torch.Tensor):
        is_writable = isinstance(value, torch.Tensor) or current.flags.writeable
        if not is_writable or (current.shape, current.dtype) != (value.shape, value.dtype):
            return value
        with torch.no_grad():
            current[...] = value
    elif isinstance(value, list | deque | bytearray):
        current.clear()
        current.extend(value)
    elif isinstance(value, dict | set):
        current.clear()
        current.update(value)
    else:
        return value
    return current


def _rebuilt_object(kind: str, content: Any, current: Any, in_place: bool, member: Any) -> Any:
    if kind == "object":  # in a checkpoint that does not name the class
        if not hasattr(current, "__dict__"):
            raise NotPlain
        value, attributes = current, content
    else:
        name, attributes = content
        if _class_name(type(current)) == name:
            value = current if in_place else copy.copy(current)
        else:
            found = _find_class(name, object, current)
            if found.__new__ is not object.__new__ and found is not types.SimpleNamespace:
                raise NotPlain
            value = found.__new__(found)
    vars(value).update({k: member(x, vars(value).get(k)) for k, x in attributes.items()})
    return value


def _rebuilt_generator(kind: str, content: Any, current: Any) -> Any:
    generator: Any
    if kind == "Random":
        generator = current if type(current) is random.Random else random.Random()
        generator.setstate((content[0], tuple(content[1].tolist()), content[2]))
    elif kind == "torch.Generator":
        generator = current if isinstance(current, torch.Generator) else torch.Generator(content[1])
        generator.set_state(torch.tensor(content[0]))
    elif kind == "RandomState":
        bits = getattr(np.random, content["bit_generator"])()
        is_usable = isinstance(current, np.random.RandomState)
        generator = current if is_usable else np.random.RandomState(bits)
        generator.set_state(content)
    else:
        bits = getattr(np.random, content["bit_generator"])()
        is_usable = type(getattr(current, "bit_generator", None)) is type(bits)
        generator = current if is_usable else np.random.Generator(bits)
        generator.bit_generator.state = content
    return generator


def _class_name(kind: type) -> str:
    # A worker imports the user's script under another name than the launcher does.
    module = str(getattr(kind, "__module__", ""))  # some classes of C extensions have none
    return f"{module.replace('__mp_main__', '__main__')}.{kind.__qualname__}"


def _find_class(name: str, base: type, current: Any) -> Any:
    """The subclass of `base` with that name, among the classes that this process already has."""
    if _class_name(type(current)) == name:
        return type(current)
    found = [kind for kind in _subclasses(base) if _class_name(kind) == name]
    if not found or hasattr(found[-1], "__del__"):
        raise NotPlain
    return found[-1]  # of a class that was defined twice, the later one


def _subclasses(base: type) -> Iterator[type]:
    kinds: list[type] = type.__subclasses__(base)
    for kind in kinds:
        yield kind
        yield from _subclasses(kind)
