"""Short cuts through the nests that every step handles: tensors in tuples, named ones and dicts.

torch's pytree takes the rest. It is written in Python, and would cost more than a small network.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor, cat, dtype, memory_format
from torch.nn import Parameter

from alf_ddp.common.torch_internals import tree_leaves, tree_map, tree_map_only

_PLAIN = frozenset({bool, int, float, str, type(None), dtype, memory_format})


def map_tensors(function: Callable[[Tensor], Any], nest: Any) -> Any:
    kind = type(nest)
    if kind is Tensor or kind is Parameter:
        return function(nest)
    if kind is tuple:
        return tuple([map_tensors(function, each) for each in nest])
    if _is_named_tuple(kind):
        return kind._make([map_tensors(function, each) for each in nest])
    if kind is dict:
        return {key: map_tensors(function, each) for key, each in nest.items()}
    if kind is list:
        return [map_tensors(function, each) for each in nest]
    return nest if kind in _PLAIN else tree_map_only(Tensor, function, nest)


def map_leaves(function: Callable[..., Any], *nests: Any) -> Any:
    """`function` of the leaves at each place in `nests`, which must have one structure."""
    kind = type(first := nests[0])
    if kind is Tensor:
        return function(*nests)
    if (kind is tuple or _is_named_tuple(kind)) and all(
        type(nest) is kind and len(nest) == len(first) for nest in nests
    ):
        members = [map_leaves(function, *each) for each in zip(*nests, strict=True)]
        return tuple(members) if kind is tuple else kind._make(members)
    if kind is dict and all(type(nest) is dict and nest.keys() == first.keys() for nest in nests):
        return {key: map_leaves(function, *[nest[key] for nest in nests]) for key in first}
    return tree_map(function, *nests)


def tensors_in(nest: Any) -> list[Tensor]:
    found: list[Tensor] = []
    _collect(nest, found)
    return found


def with_tensors(nest: Any, tensors: Iterable[Tensor]) -> Any:
    """`nest` with `tensors` in place of its own, in the order of `tensors_in`."""
    remaining = iter(tensors)
    return map_tensors(lambda _: next(remaining), nest)


def joined(nests: Sequence[Any], dim: int = 0) -> Any:
    """Nests as one, end to end along `dim` of their tensors."""
    if len(nests) == 1:
        return nests[0]
    return map_leaves(lambda *x: cat(x, dim) if isinstance(x[0], Tensor) else x[0], *nests)


def _collect(nest: Any, found: list[Tensor]) -> None:
    kind = type(nest)
    if kind is Tensor or kind is Parameter:
        found.append(nest)
    elif kind is tuple or kind is dict or kind is list or _is_named_tuple(kind):
        for each in nest.values() if kind is dict else nest:
            _collect(each, found)
    elif kind not in _PLAIN:
        found += [leaf for leaf in tree_leaves(nest) if isinstance(leaf, Tensor)]


def _is_named_tuple(kind: type) -> bool:
    return kind.__base__ is tuple and hasattr(kind, "_make")
