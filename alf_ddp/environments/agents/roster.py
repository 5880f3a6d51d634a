"""Which agents a game has, and how they are divided into groups and teams.

The agents of a *group* share a policy. The agents of a *team* win or lose together.
"""

import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from alf_ddp.environments.action_masks import MaskLayout, has_mask_key
from alf_ddp.environments.actions import action_counts
from alf_ddp.environments.agents.games import Agent
from alf_ddp.environments.checks import boundary
from alf_ddp.environments.checks.space_changes import describe_space, other_bounds, other_layout
from alf_ddp.environments.nested_spaces import (
    ONLY_GROUP,
    OWN_KEY,
    STATE_KEY,
    GroupSpaces,
    SpaceWithState,
    leaves,
)
from alf_ddp.errors import InputError, suggest

Names = str | Sequence[str]  # agent names, each of which may be a pattern such as "archer_*"

GROUPS, TEAMS = "create_environment.agent_groups", "create_environment.teams"


class Group:
    """A set of agents that share a policy, and so have the same spaces.

    Attributes:
        observation_space: the space that an algorithm sees, which includes the global state and the
            action mask if they are used.
        masks: the layout of the action masks, or None if the group has no masks.
    """

    def __init__(
        self, name: str, agents: list[Agent], env: Any, state_space: Any, has_masks: bool
    ) -> None:
        self.name, self.agents = name, agents
        self.own_space: Space[Any] = env.observation_space(agents[0])
        self.action_space: Space[Any] = env.action_space(agents[0])
        for space in (self.own_space, self.action_space):
            if not isinstance(space, Space):
                raise InputError(
                    f"A space of the agent {agents[0]!r} is {boundary.shown(space)}; it must be "
                    "one of gymnasium.spaces."
                )
        self.observation_space = self.own_space
        if state_space is not None:
            self.observation_space = _with_state(self.own_space, state_space)
        boundary.check_action_space(self.action_space)
        boundary.check_observation_space(self.observation_space)
        self.masks = None
        is_discrete = any(action_counts(x) is not None for _, x in leaves(self.action_space))
        if has_masks or (is_discrete and has_mask_key(self.own_space)):  # PettingZoo's convention
            self.masks = MaskLayout(self.action_space)
            self.observation_space = self.masks.beside(self.observation_space)


class Roster:
    """Lists a game's agents, groups and teams. The arguments are those of `create_environment`.

    Attributes:
        agents: all agents that the game can have.
        groups: the groups by name, in the order of their first agents. Without `agent_groups`,
            there is a single group named `ONLY_GROUP`.
        teams: the agents of each team. Without the setting `teams`, each group is a team. If there
            is only one group, each agent is then a team of its own.
    """

    def __init__(
        self,
        env: Any,
        agent_groups: Mapping[str, Names] | None,
        teams: Sequence[Names] | None,
        global_state: bool,
        action_mask: bool,
    ) -> None:
        self.agents: list[Agent] = list(getattr(env, "possible_agents", ()))
        if not self.agents or len(set(map(str, self.agents))) < len(self.agents):
            raise InputError(
                "The environment needs the attribute possible_agents: a list that names each agent "
                "once, also one that appears late."
            )
        state_space = _state_space(env) if global_state else None
        members = {ONLY_GROUP: self.agents}
        if agent_groups is not None:
            found = _divided(GROUPS, list(agent_groups.values()), self.agents)
            # Equal dicts must give the same run, in whichever order they list the groups.
            pairs = zip(agent_groups, found, strict=True)
            members = dict(sorted(pairs, key=lambda pair: self.agents.index(pair[1][0])))
        self.groups = {
            name: Group(name, agents, env, state_space, action_mask)
            for name, agents in members.items()
        }
        _require_same_spaces(env, self.groups)
        self.teams = list(members.values()) if len(members) > 1 else [[x] for x in self.agents]
        if teams is not None:
            self.teams = _divided(TEAMS, teams, self.agents)

    def spaces(self) -> tuple[Space[Any], Space[Any]]:
        """Returns the run's observation space and action space.

        With `agent_groups`, each of the two is a `GroupSpaces` that has an entry for each group.
        """
        if ONLY_GROUP in self.groups:
            return self.groups[ONLY_GROUP].observation_space, self.groups[ONLY_GROUP].action_space
        groups = self.groups.values()
        names = {group.name: list(map(str, group.agents)) for group in groups}
        return (
            GroupSpaces([(x.name, x.observation_space) for x in groups], names),
            GroupSpaces([(x.name, x.action_space) for x in groups], names),
        )

    def group_of(self, agent: Agent) -> Group:
        return next(group for group in self.groups.values() if agent in group.agents)

    def team_of(self, name: str) -> int:
        """The number of the team that has the agent of that name."""
        for number, team in enumerate(self.teams):
            if str(name) in map(str, team):
                return number
        raise _unknown_agent("side", str(name), self.agents)

    def team_numbers(self, group: Group) -> np.ndarray:
        """Returns the team number of each of the group's agents."""
        return np.array([self.team_of(str(agent)) for agent in group.agents])

    def require_two_teams(self, setting: str) -> None:
        if len(self.teams) < 2:
            raise InputError(
                f"{setting} needs at least two teams, and this game has one. Leave it out, or "
                f"divide the agents with {TEAMS}."
            )


def check_settings(agent_groups: object, teams: object) -> None:
    """Checks `agent_groups` and `teams` as far as is possible without an environment."""

    def are_names(value: object) -> bool:
        is_list = isinstance(value, list | tuple) and all(isinstance(x, str | int) for x in value)
        return bool(value) and (is_list or isinstance(value, str))

    if agent_groups is not None:
        if not (isinstance(agent_groups, Mapping) and all(map(are_names, agent_groups.values()))):
            raise InputError(
                f"{GROUPS} is {agent_groups!r}; it must give each group its agents, as in "
                "{'hunters': ['wolf_0', 'wolf_1'], 'prey': 'sheep_*'}."
            )
        for name in agent_groups:
            if not (isinstance(name, str) and name.isidentifier() and name.isascii()):
                raise InputError(
                    f"{GROUPS} has the group {name!r}. Name it with letters, digits and "
                    "underscores, as a Python variable."
                )
    if teams is not None and not (isinstance(teams, list | tuple) and all(map(are_names, teams))):
        raise InputError(
            f"{TEAMS} is {teams!r}; it must list each team's agents, as in "
            "[['north', 'south'], ['east', 'west']]."
        )


def _divided(setting: str, parts: Sequence[Names], agents: list[Agent]) -> list[list[Agent]]:
    """Returns the agents that each of `parts` names. Each agent must be in exactly one part."""

    def is_named(agent: Agent, name: str) -> bool:
        return str(agent) == name or fnmatchcase(str(agent), name)

    found = []
    for part in parts:
        names = [part] if isinstance(part, str) else list(map(str, part))
        for name in names:
            if not any(is_named(agent, name) for agent in agents):
                raise _unknown_agent(setting, name, agents)
        found.append([x for x in agents if any(is_named(x, name) for name in names)])
    for agent in agents:
        if (count := sum(agent in part for part in found)) != 1:
            problem = f"names the agent {agent!r} {count} times" if count else f"lacks {agent!r}"
            raise InputError(f"{setting} {problem}. Name each agent once.")
    return found


def _unknown_agent(setting: str, name: str, agents: list[Agent]) -> InputError:
    known = list(map(str, agents))
    return InputError(
        f"{setting} names {name!r}, which is none of the environment's agents."
        f"{suggest(name, known)} They are {boundary.shown(', '.join(known))}."
    )


def _require_same_spaces(env: Any, groups: Mapping[str, Group]) -> None:
    def differ(one: Agent, other: Agent) -> bool:
        actions = env.action_space(one), env.action_space(other)
        observations = env.observation_space(one), env.observation_space(other)
        return bool(other_layout(*observations) or other_layout(*actions) or other_bounds(*actions))

    def described(agent: Agent) -> str:
        both = env.observation_space(agent), env.action_space(agent)
        return "{!r} observes {} and acts in {}".format(agent, *map(describe_space, both))

    for group in groups.values():
        first = group.agents[0]
        if (odd := next((x for x in group.agents if differ(first, x)), None)) is None:
            continue
        alike: dict[Agent, list[str]] = {}
        for agent in env.possible_agents:
            leader = next((each for each in alike if not differ(each, agent)), agent)
            alike.setdefault(leader, []).append(str(agent))
        example = {re.sub(r"\W|^(?=\d)", "_", str(x)): names for x, names in alike.items()}
        raise InputError(
            f"Agents that share a policy need the same spaces, but {described(first)}, while "
            f"{described(odd)}. Give each kind a policy of its own: {GROUPS} = {example}"
        )


def _state_space(env: Any) -> Space[Any]:
    space = getattr(env, "state_space", None)
    if not isinstance(space, Space):
        raise InputError(
            "create_environment.global_state needs the environment's method state() and its "
            "attribute state_space, and it has no state_space. Define both, or set global_state "
            "to False."
        )
    return space


def _with_state(own: Space[Any], state: Space[Any]) -> SpaceWithState:
    parts = list(own.items()) if isinstance(own, spaces.Dict) else [(OWN_KEY, own)]
    if STATE_KEY in dict(parts):
        raise InputError(
            f"create_environment.global_state adds the key {STATE_KEY!r} to the observations, "
            "which have it already. Set global_state to False, and choose each network's parts "
            "with its observation_keys."
        )
    return SpaceWithState([*parts, (STATE_KEY, state)])
