"""Fingerprints of what a module holds, to find what some code has changed in it."""

import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_DEPTH = 3  # of containers and plain objects inside an attribute
_MOST_BYTES = 2**20  # that are read of one array
_MOST_ITEMS = 64  # that are looked into, from a container's end
_TORCHS = set(vars(nn.Module())) - {"training"}


def marks(root: nn.Module) -> dict[str, object]:
    """For each attribute, by its name as in `state_dict`, a value that changes when it does."""
    return {
        f"{prefix}.{name}".lstrip("."): list(_mark(value, _DEPTH))
        for prefix, module in root.named_modules()
        for name, value in (vars(module) | module._buffers | module._parameters).items()
        # weight_norm computes the attribute `weight` anew in each call.
        if name not in _TORCHS and (name != "weight" or isinstance(value, nn.Parameter))
    }


def changed(before: Mapping[str, object], after: Mapping[str, object]) -> list[str]:
    return [name for name, mark in after.items() if before.get(name) != mark]


def _mark(value: Any, depth: int) -> Iterator[object]:
    if isinstance(value, nn.Parameter):
        yield value._version
    elif isinstance(value, Tensor):
        first = value.detach().reshape(-1)[: _MOST_BYTES // value.itemsize]
        yield zlib.crc32(first.cpu().clone().view(torch.uint8).numpy().data)
    elif isinstance(value, np.ndarray):
        yield zlib.crc32(value.flat[: _MOST_BYTES // value.itemsize].tobytes())
    elif isinstance(value, np.random.Generator):
        yield repr(value.bit_generator.state)
    elif isinstance(value, int | float | str | np.number):
        yield repr(value)
    elif depth and (members := _members(value)):
        yield len(members)
        for member in members[-_MOST_ITEMS:]:
            yield from _mark(member, depth - 1)


def _members(value: object) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values())
    if isinstance(value, list | tuple | set | deque):
        return list(value)
    is_ours = type(value).__module__.partition(".")[0] in ("alf_ddp", "builtins", "logging")
    if is_ours or isinstance(value, nn.Module | type):
        return []
    return list(getattr(value, "__dict__", {}).values())
