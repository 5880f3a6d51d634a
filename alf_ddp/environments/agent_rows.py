"""Presents a worker's multi-agent games to algorithms: a batch per group, with a row per agent."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from alf_ddp.common.device_copies import send
from alf_ddp.common.nests import map_tensors
from alf_ddp.environments.actions import action_part
from alf_ddp.environments.agents import adapter
from alf_ddp.environments.agents.roster import Group, Roster
from alf_ddp.environments.environment import Environment
from alf_ddp.environments.nested_spaces import ONLY_GROUP, build_nest, leaves, spaces_by_group
from alf_ddp.environments.time_step import TimeStep


class AgentRows:
    """The batch of one group of agents.

    With `n` agents in the group, agent `i` of slot `s` has the row `s * n + i`. This class has the
    same attributes as `Environment` to describe a batch, such as `rows` and the two spaces.

    Attributes:
        time_step: the rows' latest time step. In the rows where `has_closed` is True, its `reward`,
            `terminated`, `truncated` and `next_observation` are the outcome of the agent's last
            move.
        is_acting: `[B]`, True if the agent must move in the coming step. The actions of the other
            rows are ignored.
        has_closed: `[B]`, True if the latest step has revealed the outcome of the agent's last
            move.
    """

    time_step: TimeStep
    is_acting: NDArray[np.bool_]
    has_closed: NDArray[np.bool_]

    def __init__(self, environment: Environment, group: Group) -> None:
        self._environment, self.group = environment, group
        self.per_slot, slots = len(group.agents), environment.slots
        self.rows = range(slots.start * self.per_slot, slots.stop * self.per_slot)
        self.total_slots = environment.total_slots
        self.total_rows = environment.total_slots * self.per_slot
        self.device, self.dtype, self.frame_stack = environment.device, environment.dtype, 1
        both = environment.observation_space, environment.action_space
        self.observation_space, self.action_space = spaces_by_group(both)[group.name]
        count = len(list(leaves(self.observation_space)))
        self._keys = [adapter.key(group, number) for number in range(count)]

    @property
    def steps(self) -> int:
        return self._environment.steps

    def acting_on_device(self) -> Tensor:
        return send(self.is_acting, self.device)

    def show(self, games: TimeStep) -> None:
        """Updates the attributes from the games' time step, which must be in the CPU's memory."""
        now = before_resets = self._flags(games.observation)
        observation = following = self._observation(games.observation)
        if games.next_observation is not games.observation:
            before_resets = self._flags(games.next_observation)
            following = self._observation(games.next_observation)
        reward = games.next_observation[adapter.key(self.group, "reward")].flatten()
        self.is_acting, self.has_closed = now[adapter.IS_ACTING], before_resets[adapter.HAS_CLOSED]
        time_step = TimeStep(
            observation=observation,
            reward=self._environment.learned_reward(reward),
            terminated=torch.from_numpy(before_resets[adapter.TERMINATED]),
            truncated=torch.from_numpy(before_resets[adapter.TRUNCATED]),
            is_first=torch.from_numpy(now[adapter.IS_FIRST]),
            next_observation=following,
        )
        self.time_step = self._environment.on_device(time_step)

    def by_slot(self, action: Any) -> tuple[Tensor, ...]:
        """Reshapes each leaf of `action` to `[slots, agents, ...]`, as the adapter takes it."""
        parts = [
            action_part(action, path, leaf) if path else action
            for path, leaf in leaves(self.action_space)
        ]
        return tuple(part.unflatten(0, (-1, self.per_slot)) for part in parts)

    def _flags(self, observation: Any) -> NDArray[np.bool_]:
        """Returns the group's flags, `[5, B]`, which `adapter.IS_ACTING` and its siblings index."""
        flags = observation[adapter.key(self.group, "flags")].numpy()
        return np.ascontiguousarray(flags.swapaxes(0, 1)).reshape(-1, len(self.rows))

    def _observation(self, observation: Any) -> Any:
        parts = (observation[key].flatten(0, 1) for key in self._keys)
        return build_nest(self.observation_space, lambda *_: next(parts))


AnyRows = Environment | AgentRows  # the rows that one algorithm acts for


def rows_by_group(environment: Environment) -> dict[str, AnyRows]:
    """Returns for each group an object that has the sizes and the spaces of its batches."""
    if environment.roster is None:
        return {ONLY_GROUP: environment}
    return dict(Agents(environment, environment.roster).groups)


class Agents:
    """Steps the games of a multi-agent `Environment`, and splits each result among the groups.

    Attributes:
        groups: the `AgentRows` of each group, by the group's name.
        is_new_game: `[slots]`, True if no move has been made in the slot's game yet.
    """

    is_new_game: NDArray[np.bool_]

    def __init__(self, environment: Environment, roster: Roster) -> None:
        self.environment, self.roster = environment, roster
        self.groups = {name: AgentRows(environment, x) for name, x in roster.groups.items()}

    def show(self, games: TimeStep) -> None:
        """Updates the groups from the result of the environment's `reset` or `restore`."""
        self._show(map_tensors(Tensor.cpu, games))

    def step(self, actions: Mapping[str, Any]) -> None:
        """Takes each group's actions `[B, ...]`, and brings the groups up to date."""
        action = tuple(rows.by_slot(actions[name]) for name, rows in self.groups.items())
        self._show(self.environment.step_on_host(action))

    def _show(self, games: TimeStep) -> None:
        self.is_new_game = games.is_first.numpy()
        for rows in self.groups.values():
            rows.show(games)
