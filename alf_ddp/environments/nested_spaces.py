"""Spaces whose members are nested in `Dict` and `Tuple`, and the values that belong to them."""

import copy
from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space, spaces

from alf_ddp.errors import InputError, suggest

Path = tuple[Any, ...]  # the keys that lead to a leaf

# The name of the only group in a run that has a single policy, including a single-agent run.
ONLY_GROUP = ""
OWN_KEY, STATE_KEY = "observation", "state"  # the keys in a `SpaceWithState`


class MaskedObservation(NamedTuple):
    """The observation that an algorithm receives when `create_environment.action_mask` is True.

    Attributes:
        observation: the environment's own observation.
        action_mask: `[B, A]`, True for the legal actions. For a `MultiDiscrete` space, the mask is
            `[B, ..., A]` with a row for each entry, and shorter rows are padded with False.
            `MultiBinary` counts as two actions in each entry. For a `Dict` or `Tuple` space, the
            mask is a dict with one such tensor for each discrete part. Its keys are names such as
            `'arm.grip'`, or `'0'` in a `Tuple`.
    """

    observation: Any
    action_mask: Any


class MaskedSpace(spaces.Tuple):
    """The space of a `MaskedObservation`: the environment's own space, and the mask's."""


class SpaceWithState(spaces.Dict):
    """The space of an agent's observation, plus the environment's global state under `STATE_KEY`.

    If the agent's own space is a `Dict`, its keys stay at the top level. Any other space goes under
    `OWN_KEY`.
    """


class GroupSpaces(spaces.Dict):
    """The observation spaces or the action spaces of a run with groups of agents, by group.

    Attributes:
        agents: the names of each group's agents.
    """

    def __init__(self, parts: Any, agents: dict[str, list[str]]) -> None:
        super().__init__(parts)
        self.agents = agents


def spaces_by_group(both: Sequence[Space[Any]]) -> dict[str, tuple[Space[Any], Space[Any]]]:
    """Splits a run's observation space and action space into such a pair for each group."""
    observations, actions = both
    if isinstance(observations, GroupSpaces) and isinstance(actions, GroupSpaces):
        return {name: (observations[name], actions[name]) for name in observations}
    return {ONLY_GROUP: (observations, actions)}


def group_of_agent(space: Space[Any], agent: object) -> str:
    """Returns the name of the agent's group. `space` is the run's observation or action space."""
    if not isinstance(space, GroupSpaces):
        return ONLY_GROUP
    groups = {name: group for group, names in space.agents.items() for name in names}
    if str(agent) not in groups:
        raise InputError(
            f"The run has no policy for an agent {agent!r}.{suggest(str(agent), groups)} Its "
            f"agents are {', '.join(groups)}."
        )
    return groups[str(agent)]


class _Side(IntEnum):
    """The two keys of a `MaskedSpace`. They have their own type so that messages can omit them."""

    OBSERVATION, MASK = range(2)


def own_space(space: Space[Any]) -> Any:
    """Returns the environment's own observation space, without any action mask."""
    return space[0] if isinstance(space, MaskedSpace) else space


def in_place_of_own(space: Space[Any], own: Space[Any]) -> Space[Any]:
    """Returns `space` with the environment's own space replaced by `own`. Any mask space stays."""
    return MaskedSpace((own, space[1])) if isinstance(space, MaskedSpace) else own


def own_path(space: Space[Any], *keys: Any) -> Path:
    """The path in `space` to a part of the environment's own observation."""
    return (_Side.OBSERVATION, *keys) if isinstance(space, MaskedSpace) else keys


def is_mask_path(path: Path) -> bool:
    return bool(path) and path[0] is _Side.MASK


def split_mask(observation: Any) -> tuple[Any, Any]:
    """Returns the environment's own observation, and the action mask or None if there is none."""
    return observation if isinstance(observation, MaskedObservation) else (observation, None)


def is_nested(space: Space[Any]) -> bool:
    return isinstance(space, spaces.Dict | spaces.Tuple)


def leaves(space: Space[Any], path: Path = ()) -> Iterator[tuple[Path, Space[Any]]]:
    if isinstance(space, MaskedSpace):
        for side in _Side:
            yield from leaves(space[side], (*path, side))
    elif isinstance(space, spaces.Dict | spaces.Tuple):
        members = space.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        for key, member in members:
            yield from leaves(member, (*path, key))
    else:
        yield path, space


def map_leaves(space: Any, change: Callable[[Path, Any], Space[Any]], path: Path = ()) -> Any:
    """Returns a copy of `space` in which each leaf is replaced by `change(path, leaf)`."""
    if not is_nested(space):
        return change(path, space)
    space = copy.copy(space)
    if isinstance(space, spaces.Dict):
        space.spaces = {key: map_leaves(x, change, (*path, key)) for key, x in space.items()}
    else:
        space.spaces = tuple(map_leaves(x, change, (*path, i)) for i, x in enumerate(space.spaces))
    return space


def part_name(path: Path, whole: str = "observation") -> str:
    """Returns the name of a part for use in messages, such as `observation['camera']`."""
    return whole + "".join(f"[{key!r}]" for key in path if type(key) is not _Side)


def leaf_at(nest: Any, path: Path) -> Any:
    for key in path:
        nest = nest[key]
    return nest


def build_nest(
    space: Space[Any], make_leaf: Callable[[Path, Space[Any]], Any], path: Path = ()
) -> Any:
    """Builds dicts and tuples with the structure of `space`, and `make_leaf(path, leaf)` as leaves.

    `make_leaf` is called in the order in which `leaves` yields the parts.
    """
    if isinstance(space, spaces.Dict):
        return {key: build_nest(member, make_leaf, (*path, key)) for key, member in space.items()}
    if isinstance(space, MaskedSpace):
        return MaskedObservation(*(build_nest(space[x], make_leaf, (*path, x)) for x in _Side))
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
