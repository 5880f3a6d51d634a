"""The algorithms of a run in which each group of agents has a policy of its own."""

from collections.abc import Mapping
from typing import Any, cast

from torch import nn

from alf_ddp.algorithms.base import Algorithm
from alf_ddp.environments.nested_spaces import ONLY_GROUP
from alf_ddp.errors import InputError

_GROUPS = "groups"


class AgentGroups(Algorithm):
    """Holds the groups' algorithms, so that they are saved and loaded as one module.

    Each algorithm acts and learns by itself, exactly as it would in a run with one group.

    Attributes:
        groups: the algorithms, by the names of the groups.
        num_updates: the largest number of updates that any group's algorithm has made.
    """

    def __init__(self, groups: Mapping[str, Algorithm]) -> None:
        super().__init__()
        self.groups = nn.ModuleDict()
        for name, algorithm in groups.items():
            if hasattr(self.groups, name):
                raise InputError(
                    f"create_environment.agent_groups has a group {name!r}, and torch's modules "
                    "use that name for themselves. Choose another."
                )
            self.groups[name] = algorithm


def algorithms_by_group(algorithm: Algorithm) -> dict[str, Algorithm]:
    if isinstance(algorithm, AgentGroups):
        return cast(dict[str, Algorithm], dict(algorithm.groups.items()))
    return {ONLY_GROUP: algorithm}


def weights_prefix(group: str) -> str:
    """What comes before the names of a group's weights, in the run's `state_dict`."""
    return group and f"{_GROUPS}.{group}."


def metrics_prefix(group: str) -> str:
    return group and f"{_GROUPS}/{group}/"


def stored_by_group(states: Mapping[str, Any]) -> Any:
    """Combines the groups' states for a file. A run with one group stores that state as it is."""
    return states[ONLY_GROUP] if ONLY_GROUP in states else {_GROUPS: dict(states)}


def stored_of_group(state: Any, group: str) -> Any:
    """Undoes `stored_by_group` for one group. An empty state, or None, is returned as it is."""
    return state[_GROUPS][group] if group and state else state
