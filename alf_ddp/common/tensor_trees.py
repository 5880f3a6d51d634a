"""Splits a nested state into JSON and named tensors, and joins them again. Nothing is pickled."""

import math
from collections import Counter, OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from alf_ddp.common.tensor_files import Pieces, StoredTensor, is_storable
from alf_ddp.common.torch_internals import tree_map_only
from alf_ddp.errors import InputError


def split_state(state: Any) -> tuple[Any, dict[str, Tensor | Pieces]]:
    """The JSON, and the tensors that it names. Each JSON object has one key, which is its kind."""
    tensors: dict[str, Tensor | Pieces] = {}

    def keep(value: Tensor | Pieces, name: str) -> str:
        while name in tensors:
            name += "_"
        tensors[name] = value
        return name

    def split(value: Any, name: str) -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": repr(value)}
        if isinstance(value, str | int | float | None):
            return value
        if isinstance(value, Pieces) or (isinstance(value, Tensor) and is_storable(value)):
            return {"tensor": keep(value, name)}
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            return {"array": keep(torch.from_numpy(value.copy()), name)}
        prefix = name and f"{name}/"
        if type(value) in (dict, OrderedDict):  # not a subclass, which would come back changed
            return {"dict": [[split(k, name), split(v, f"{prefix}{k}")] for k, v in value.items()]}
        if type(value) is Counter:  # MultiStepLR's milestones
            return {"counter": split(list(value.elements()), name)}
        if type(value) in (list, tuple):
            members = [split(member, f"{prefix}{i}") for i, member in enumerate(value)]
            return members if isinstance(value, list) else {"tuple": members}
        raise InputError(
            f"A checkpoint cannot hold {name}, which is a {type(value).__name__}. It takes dense "
            "tensors, arrays, numbers, text and None, in plain lists, tuples and dicts."
        )

    return split(state, ""), tensors


def join_state(outline: Any, tensors: Mapping[str, StoredTensor]) -> Any:
    """The state, with a `StoredTensor` for each tensor."""
    if isinstance(outline, list):
        return [join_state(member, tensors) for member in outline]
    if not isinstance(outline, dict):
        return outline
    ((kind, content),) = outline.items()
    if kind == "tensor":
        return tensors[content]
    if kind == "array":
        return tensors[content].read().numpy()
    if kind == "float":
        return float(content)
    return {"dict": dict, "tuple": tuple, "counter": Counter}[kind](join_state(content, tensors))


def read_tensors(state: Any) -> Any:
    return tree_map_only(StoredTensor, StoredTensor.read, state)
