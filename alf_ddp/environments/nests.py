"""Spaces whose members are nested in `Dict` and `Tuple`, and the values that belong to them."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces

Path = tuple[Any, ...]  # the keys that lead to a leaf


def leaves(space: Space[Any], path: Path = ()) -> Iterator[tuple[Path, Space[Any]]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        members = space.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        for key, member in members:
            yield from leaves(member, (*path, key))
    else:
        yield path, space


def part_name(path: Path) -> str:
    """For messages: `observation['camera']`."""
    return "observation" + "".join(f"[{key!r}]" for key in path)


def leaf_at(nest: Any, path: Path) -> Any:
    for key in path:
        nest = nest[key]
    return nest


def build_nest(
    space: Space[Any], make_leaf: Callable[[Path, Space[Any]], Any], path: Path = ()
) -> Any:
    """Dicts and tuples in the shape of `space`, filled in the order of `leaves`."""
    if isinstance(space, spaces.Dict):
        return {key: build_nest(member, make_leaf, (*path, key)) for key, member in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(build_nest(m, make_leaf, (*path, i)) for i, m in enumerate(space.spaces))
    return make_leaf(path, space)


def example_batch(space: Space[Any], rows: int) -> Any:
    """Tensors `[rows, ...]` of the types and shapes of `space`, with floats as float32."""

    def example(_: Path, leaf: Space[Any]) -> torch.Tensor:
        array = np.broadcast_to(getattr(leaf, "start", 0), (rows, *(leaf.shape or ())))
        values = torch.from_numpy(array.astype(leaf.dtype, order="C"))
        return values.float() if values.is_floating_point() else values

    return build_nest(space, example)
