"""A worker's games as algorithms meet them: a batch for each group, with a row for each agent."""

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
    """One group's rows. With `n` agents in the group, agent `i` of slot `s` has row `s * n + i`.

    It has the attributes of an `Environment` that say what a batch is like.

    Attributes:
        time_step: where the rows stand. Its `reward`, `terminated`, `truncated` and
            `next_observation` are the outcome of a row's move where `has_closed` holds.
        is_acting: `[B]`, the agent must move in the coming step. Other rows' actions are dropped.
        has_closed: `[B]`, the latest step has shown the outcome of the agent's last move.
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
        """Takes this group's part of the games' time step, which is in the CPU's memory."""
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
        """The rows' action as the adapter takes it: `[slots, agents, ...]` for each leaf."""
        parts = [
            action_part(action, path, leaf) if path else action
            for path, leaf in leaves(self.action_space)
        ]
        return tuple(part.unflatten(0, (-1, self.per_slot)) for part in parts)

    def _flags(self, observation: Any) -> NDArray[np.bool_]:
        """`[5, B]`."""
        flags = observation[adapter.key(self.group, "flags")].numpy()
        return np.ascontiguousarray(flags.swapaxes(0, 1)).reshape(-1, len(self.rows))

    def _observation(self, observation: Any) -> Any:
        parts = (observation[key].flatten(0, 1) for key in self._keys)
        return build_nest(self.observation_space, lambda *_: next(parts))


AnyRows = Environment | AgentRows  # the rows that one algorithm acts for


def rows_by_group(environment: Environment) -> dict[str, AnyRows]:
    """For the sizes and the spaces of each group's batches."""
    if environment.roster is None:
        return {ONLY_GROUP: environment}
    return dict(Agents(environment, environment.roster).groups)


class Agents:
    """Steps the games of an `Environment` that has a roster.

    Attributes:
        groups: by name.
        is_new_game: `[slots]`, no move has been made in the slot's game yet.
    """

    is_new_game: NDArray[np.bool_]

    def __init__(self, environment: Environment, roster: Roster) -> None:
        self.environment, self.roster = environment, roster
        self.groups = {name: AgentRows(environment, x) for name, x in roster.groups.items()}

    def show(self, games: TimeStep) -> None:
        """Takes what the environment's `reset` or `restore` has given."""
        self._show(map_tensors(Tensor.cpu, games))

    def step(self, actions: Mapping[str, Any]) -> None:
        """Takes each group's actions `[B, ...]`, and brings the groups up to date."""
        action = tuple(rows.by_slot(actions[name]) for name, rows in self.groups.items())
        self._show(self.environment.step_on_host(action))

    def _show(self, games: TimeStep) -> None:
        self.is_new_game = games.is_first.numpy()
        for rows in self.groups.values():
            rows.show(games)
