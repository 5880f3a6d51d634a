"""Converts actions from the form that algorithms produce to the form that environments take.

An algorithm counts discrete actions from 0, and may sample outside the bounds of a `Box`. For a
`Dict` or `Tuple` space, it produces a dict or a tuple of tensors with the same keys as the space.
"""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from numpy.typing import NDArray
from torch import Tensor, nn

from alf_ddp.environments.nested_spaces import (
    Path,
    build_nest,
    is_nested,
    leaf_at,
    leaves,
    part_name,
)
from alf_ddp.errors import InputError


class NotFiniteAction(Exception):
    pass


def action_counts(space: Space[Any]) -> NDArray[np.int64] | None:
    """Returns the number of choices for each entry of a discrete space, or None for other spaces.

    The result has the shape of the space.
    """
    if isinstance(space, spaces.MultiBinary):
        return np.full(space.shape, 2, np.int64)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return np.asarray(space.n if isinstance(space, spaces.Discrete) else space.nvec, np.int64)
    return None


def action_part(action: Any, path: Path, space: Space[Any], batch_dims: int = 1) -> Any:
    """Returns the part of a nested `action` at `path`, which must be `[B, *space.shape]`."""
    try:
        part = leaf_at(action, path) if isinstance(action, dict | tuple | list) else None
    except (LookupError, TypeError):
        part = None
    if not isinstance(part, Tensor | np.ndarray) or part.shape[batch_dims:] != space.shape:
        found = "is missing" if part is None else f"has the shape {list(np.shape(part))}"
        shape = ", ".join(map(str, ("B", *(space.shape or ()))))
        raise InputError(
            f"The algorithm's {part_name(path, 'action')} {found}. It must be a tensor [{shape}], "
            "in dicts and tuples that are nested as the action space is."
        )
    return part


def record_type(space: Space[Any]) -> np.dtype[Any]:
    """Returns the NumPy dtype of one action. A nested space gets a record with a field per part.

    A batch of nested actions is thus one array, which can be sliced, sent to a child process and
    logged as bytes like any other.
    """
    if not is_nested(space):
        return np.dtype(space.dtype)
    return np.dtype([("", leaf.dtype, leaf.shape) for _, leaf in leaves(space)])


def record_reader(space: Space[Any]) -> Callable[[Any], Any]:
    """Returns a function that unpacks one action of a nested space from its `record_type`.

    The function returns dicts and tuples of newly allocated arrays.
    """
    numbers = itertools.count()
    places = build_nest(space, lambda *_: next(numbers))

    def read(record: Any, place: Any = places) -> Any:
        if type(place) is int:
            return record[place].copy()
        if type(place) is dict:
            return {key: read(record, member) for key, member in place.items()}
        return tuple([read(record, member) for member in place])

    return read


class ValidActions:
    """Clips a batch of `Box` actions to their bounds, and adds `start` to discrete actions.

    The result is always a new array, so the environment is free to modify it.
    """

    def __init__(self, space: Space[Any]) -> None:
        self._type = record_type(space)
        self._parts = [(path, leaf, ValidActions(leaf)) for path, leaf in leaves(space) if path]
        self._box = space if isinstance(space, spaces.Box) else None
        start = getattr(space, "start", 0)
        self._start = start if np.any(start) else None

    def __call__(self, action: Any) -> NDArray[Any]:
        """Converts a nest of `[B, ...]`. Raises `NotFiniteAction` if a result is not finite."""
        if self._parts:
            parts = [valid(action_part(action, path, leaf)) for path, leaf, valid in self._parts]
            records = np.empty(len(parts[0]), self._type)
            for name, part in zip(self._type.names or (), parts, strict=True):
                records[name] = part
            return records
        if (box := self._box) is not None:
            action = np.minimum(np.maximum(action, box.low), box.high)  # quicker than clip
            if b"\0" in np.isfinite(action).tobytes():  # quicker than all()
                raise NotFiniteAction
        elif self._start is not None:
            action = action + self._start
        valid: NDArray[Any] = action.astype(self._type)
        return valid


class ActionLimits(nn.Module):
    """Clips and offsets a nest of tensors `[B, ...]` like `ValidActions`, but keeps the dtypes."""

    def __init__(self, space: Space[Any]) -> None:
        super().__init__()
        self._space = space
        self.parts = nn.ModuleList(ActionLimits(leaf) for path, leaf in leaves(space) if path)
        self.low: Tensor
        self.high: Tensor
        self.start: Tensor
        for name in ("low", "high", "start"):
            value = np.asarray(getattr(space, name, 0))
            self.register_buffer(name, torch.tensor(value), persistent=False)

    def forward(self, action: Any, counts_from_zero: bool = False) -> Any:
        """Returns the valid action. With `counts_from_zero`, discrete actions get no offset."""
        if is_nested(self._space):
            limits = iter(self.parts)
            return build_nest(
                self._space,
                lambda path, leaf: next(limits)(action_part(action, path, leaf), counts_from_zero),
            )
        if isinstance(self._space, spaces.Box):
            return action.clamp(self.low.to(action.dtype), self.high.to(action.dtype))
        return action if counts_from_zero else action + self.start.to(action.dtype)


def any_legal_action(
    space: Space[Any], rows: int, mask: Any, device: torch.device, dtype: torch.dtype
) -> Any:
    """Returns an action for a trial step, as a nest of `[rows, ...]`.

    A part that has a mask gets the first action that `mask` allows. Any other part is zero.
    """

    def part(path: Path, leaf: Space[Any]) -> Tensor:
        if (own := mask_of_part(mask, path)) is not None:
            first: Tensor = own.long().argmax(-1)
            return first
        kind = dtype if isinstance(leaf, spaces.Box) else torch.long
        return torch.zeros(rows, *(leaf.shape or ()), dtype=kind, device=device)

    return build_nest(space, part)


def dotted_name(path: Path) -> str:
    """The name of a nested action's part, such as `arm.grip`."""
    return ".".join(map(str, path))


def mask_of_part(mask: Any, path: Path) -> Any:
    """Returns the arranged mask for the part of the action at `path`, or None if it has no mask."""
    return mask.get(dotted_name(path)) if isinstance(mask, dict) else mask
