"""Presents a whole PettingZoo game as one Gymnasium environment.

Everything that works on slots then works on games too: seeding, child processes, replaying an
unfinished episode after a restart, and reporting episodes. A step of this environment moves the
agents whose turn it is. Its observation has a table for each group, with a row for each agent.
"""

from collections.abc import Callable, Mapping
from statistics import fmean
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from alf_ddp.common.plain_values import is_ordinary_object
from alf_ddp.common.randomness import derive_seed
from alf_ddp.common.torch_internals import tree_leaves
from alf_ddp.environments import action_masks
from alf_ddp.environments.actions import action_counts
from alf_ddp.environments.agents.games import Agent, Events, inner_layers, open_game
from alf_ddp.environments.agents.opponents import Player, ScriptedPlayer, Turn
from alf_ddp.environments.agents.roster import Group, Roster
from alf_ddp.environments.checks import boundary
from alf_ddp.environments.checks.boundary import Misfit, ObservationCheck
from alf_ddp.environments.nested_spaces import (
    OWN_KEY,
    STATE_KEY,
    MaskedObservation,
    SpaceWithState,
    build_nest,
    is_nested,
    leaves,
    own_space,
)
from alf_ddp.environments.wrappers import Adapter
from alf_ddp.errors import InputError

# The rows of a group's flags, `[5, agents]`. A move is *closed* once its outcome is known, which is
# when the agent must move again or has left the game. `TERMINATED` and `TRUNCATED` say how the
# agent has left.
IS_ACTING, IS_FIRST, HAS_CLOSED, TERMINATED, TRUNCATED = range(5)

OUTCOMES = "win", "draw", "loss"
_MOST_OPPONENTS_MOVES = 100_000  # in a row


class GameSpace(spaces.Dict):
    """The adapter's observation space. It also carries the roster from a child to the worker."""

    roster: Roster


def key(group: Group, part: int | str) -> str:
    """Returns the `GameSpace` key of a group's "flags", "reward" or numbered observation leaf."""
    return f"{group.name}/{part}"


class _Table:
    """One group's part of the adapter's observation, with a row for each agent.

    The row of an absent agent holds some real observation from the current game, so that the
    networks give finite outputs for that row. The rows hold placeholders, usually zeros, only until
    the first agent of the group has been observed.
    """

    def __init__(self, group: Group) -> None:
        self.group, size = group, len(group.agents)
        self.rows = {agent: row for row, agent in enumerate(group.agents)}
        self._check = ObservationCheck(group.observation_space)
        self._has_state = isinstance(own_space(group.observation_space), SpaceWithState)
        self._blanks = [_blank(leaf, size) for _, leaf in leaves(group.observation_space)]
        self._parts = [blank.copy() for blank in self._blanks]
        self._masks: list[np.ndarray] = []
        if group.masks:  # the masks are the last leaves of the observation
            allowed = tree_leaves(group.masks.everything)
            self._masks = self._parts[-len(allowed) :]
            for blank, everything in zip(self._blanks[-len(allowed) :], allowed, strict=True):
                blank[:] = everything
        self._has_nested_actions = is_nested(group.action_space)
        self._has_own_keys = isinstance(group.own_space, spaces.Dict)
        self._observes_mask = action_masks.has_mask_key(group.own_space)
        self.reward, self.flags = np.zeros(size), np.zeros((5, size), bool)
        self.arrays = {key(group, number): part for number, part in enumerate(self._parts)}
        self.arrays |= {key(group, "reward"): self.reward, key(group, "flags"): self.flags}
        self._is_blank = True
        self._legality = group.masks and action_masks.LegalityCheck(group.masks, group.action_space)

    def start_game(self) -> None:
        for part, blank in zip(self._parts, self._blanks, strict=True):
            part[:] = blank
        self._is_blank = True
        self.flags[:], self.reward[:] = False, 0
        self.flags[IS_FIRST] = True

    def observe(self, events: Events) -> None:
        """Takes in the observations of the group's agents that act or have ended."""
        for agent in (*events.acting, *events.ended):
            if agent not in self.rows:
                continue
            if events.observations.get(agent) is None:
                if agent in events.ended:
                    continue  # the agent's previous observation serves as its final one
                raise Misfit(f"the agent {agent!r} must move, and has no observation")
            try:
                arrays = self._check.parts(self._assembled(agent, events))
            except Misfit as misfit:
                raise Misfit(f"for the agent {agent!r}, {misfit}") from None
            rows = slice(None) if self._is_blank else self.rows[agent]
            for part, array in zip(self._parts, arrays, strict=True):
                part[rows] = array
            self._is_blank = False

    def _assembled(self, agent: Agent, events: Events) -> Any:
        """Returns the agent's observation, with any global state and any action mask added."""
        own = observation = events.observations[agent]
        if self._has_state:
            is_dict = self._has_own_keys and isinstance(own, Mapping)
            observation = {**(own if is_dict else {OWN_KEY: own}), STATE_KEY: events.state}
        if (masks := self.group.masks) is None:
            return observation
        holder = own if self._observes_mask else events.infos.get(agent)
        mask = None
        if isinstance(holder, Mapping) and action_masks.KEY in holder:
            mask = masks.arranged(masks.clean(holder[action_masks.KEY]))
        if mask is None or not action_masks.has_legal_action(mask):
            if agent not in events.ended:
                lack = "legal action" if mask is not None else repr(action_masks.KEY)
                raise Misfit(f"there is no {lack}, though it must move")
            # The agent has left, and chooses no action. But an empty mask would make the value of
            # its final observation infinite or NaN.
            mask = masks.everything
        return MaskedObservation(observation, mask)

    def row(self, agent: Agent) -> Any:
        """The agent's observation, as a nest of `[1, ...]`."""
        parts, row = iter(self._parts), self.rows[agent]
        return build_nest(self.group.observation_space, lambda *_: next(parts)[row : row + 1])

    def action(self, agent: Agent, parts: tuple[Any, ...]) -> Any:
        """Picks the agent's action from `parts`, an array `[agents, ...]` for each leaf."""
        row = self.rows[agent]
        if self._has_nested_actions:
            remaining = iter(parts)
            action = build_nest(self.group.action_space, lambda *_: next(remaining)[row])
        else:
            action = parts[0][row]
        if self.group.masks and self._legality:
            mask = self.group.masks.nested([part[row] for part in self._masks])
            self._legality.require(mask, action)
        return action


class GameAdapter(Adapter):
    """Presents a PettingZoo game as one Gymnasium environment.

    The rewards of an episode add up to the mean return of the agents that the policy controls.
    Agents that never took part in the game are left out of that mean.

    Args:
        player: if given, the policy plays one team, and `player` plays all other teams.
        side: the name of an agent in the policy's team. If None, each game draws the team.

    Attributes:
        reported_keys: the keys of a game's last `info` that every run reports.
        watcher: if set, a function that is called at the start of a game and after each move. The
            video recorder uses it to take a frame.
    """

    def __init__(
        self, env: Any, roster: Roster, reads_state: bool, player: Player | None, side: str | None
    ) -> None:
        self.inner_layers = inner_layers(env)
        if isinstance(player, ScriptedPlayer) and is_ordinary_object(player.script):
            self.companions = [player.script]
        self._env, self._roster, self._player = env, roster, player
        self._game = open_game(env, reads_state)
        self.metadata = dict(getattr(env, "metadata", {}))
        self.watcher: Callable[[], None] | None = None
        self._tables = [_Table(group) for group in roster.groups.values()]
        self._table_of = {agent: table for table in self._tables for agent in table.rows}
        self._arrays = {name: x for table in self._tables for name, x in table.arrays.items()}
        observations = GameSpace([(name, _box_like(x)) for name, x in self._arrays.items()])
        observations.roster = roster
        # A slot seeds every space that is a direct attribute, which takes time. Keeping the two
        # spaces in a tuple avoids that.
        self._spaces = observations, spaces.Tuple(map(_stacked_actions, roster.groups.values()))
        self._team = None if side is None else roster.team_of(side)
        self.reported_keys = [f"return/{name}" for name in roster.groups if name]
        if player is not None:
            roster.require_two_teams("An opponent")
            self.reported_keys += OUTCOMES
        module = type(self.inner_layers[-1]).__module__
        self._may_sample_spaces = not module.startswith(("pettingzoo.", "mpe2."))

    @property
    def observation_space(self) -> Space[Any]:  # type: ignore[override]
        return self._spaces[0]

    @property
    def action_space(self) -> Space[Any]:  # type: ignore[override]
        return self._spaces[1]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        seed = seed or 0
        if self._may_sample_spaces:
            self._seed_spaces(seed)
        self._ours = set(self._roster.agents)
        if self._player is not None:
            teams = self._roster.teams
            drawn = derive_seed(seed, "side") % len(teams)
            self._ours = set(teams[drawn if self._team is None else self._team])
            self._player.start_game(derive_seed(seed, "opponent"))
        self._returns: dict[Agent, float] = {}  # of the agents that have taken part
        self._open_moves: dict[Agent, float] = {}  # by agent, the reward since its latest move
        self._last_infos: dict[Agent, Any] = {}
        self._mean_return = 0.0
        for table in self._tables:
            table.start_game()
        events = self._game.reset(seed)
        if not events.acting:
            raise Misfit("no agent is there to move")
        self._go_on(events)
        return self._arrays, self._unused_mask(events)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        moves = {}
        for agent in self._acting:
            if agent in self._ours:
                table = self._table_of[agent]
                moves[agent] = table.action(agent, action[self._tables.index(table)])
            else:
                moves[agent] = self._opponents_moves[agent]
        for table in self._tables:
            table.flags[HAS_CLOSED:], table.reward[:] = False, 0
        # There are no moves if the opponent has ended the game before the policy's first move.
        if moves:
            self._go_on(self._play(moves))
        before, self._mean_return = self._mean_return, self._mean_of(self._ours)
        is_over = not self._acting
        info = self._last_info() if is_over else {}
        return self._arrays, self._mean_return - before, is_over, False, info

    def render(self) -> Any:
        return self._env.render()

    def close(self) -> None:
        self._env.close()

    def _play(self, moves: dict[Agent, Any]) -> Events:
        for agent in moves:
            table = self._table_of[agent]
            table.flags[IS_FIRST, table.rows[agent]] = False
            if agent in self._ours:
                self._open_moves[agent] = 0.0
        return self._game.step(moves)

    def _go_on(self, events: Events) -> None:
        """Processes `events`, and lets any opponent move until it is the policy's turn."""
        for _ in range(_MOST_OPPONENTS_MOVES):
            self._take_in(events)
            theirs = [agent for agent in events.acting if agent not in self._ours]
            self._opponents_moves = {agent: self._ask_opponent(agent, events) for agent in theirs}
            if len(theirs) < len(events.acting) or not theirs:
                return
            events = self._play(self._opponents_moves)
        raise InputError(
            f"The opponent has made {_MOST_OPPONENTS_MOVES:,} moves without a turn for the policy. "
            "Give the game a time limit."
        )

    def _take_in(self, events: Events) -> None:
        if self.watcher:
            self.watcher()
        self._acting = events.acting
        for table in self._tables:
            table.observe(events)
            table.flags[IS_ACTING] = False
        for agent in (*events.acting, *events.rewards):
            reward = events.rewards.pop(agent, 0.0)
            self._returns[agent] = self._returns.get(agent, 0.0) + reward
            self._last_infos[agent] = events.infos.get(agent)
            # A reward that arrives before the agent's first move is not credited to any move.
            if agent in self._open_moves:
                self._open_moves[agent] += reward
        # If an agent has vanished without a final turn, it counts as terminated when the game ends.
        ended = events.ended if events.acting else dict.fromkeys(self._returns, True) | events.ended
        for agent in (*events.acting, *ended):
            table = self._table_of[agent]
            flags = table.flags[:, table.rows[agent]]
            if agent in self._open_moves:
                table.reward[table.rows[agent]] = self._open_moves.pop(agent)
                flags[HAS_CLOSED] = True
                if agent in ended:
                    flags[TERMINATED if ended[agent] else TRUNCATED] = True
            flags[IS_FIRST] |= agent in ended
            flags[IS_ACTING] = agent not in ended and agent in self._ours

    def _ask_opponent(self, agent: Agent, events: Events) -> Any:
        assert self._player is not None
        table = self._table_of[agent]
        turn = Turn(
            agent=agent,
            observation=events.observations[agent],
            info=events.infos.get(agent) or {},
            row=table.row(agent),
            is_first=bool(table.flags[IS_FIRST, table.rows[agent]]),
        )
        return self._player.act(turn)

    def _mean_of(self, agents: Any) -> float:
        """Returns the mean return of those `agents` that have taken part in the game.

        `agents` may be a set, so this uses `fmean`, whose rounding does not depend on the order.
        """
        return fmean([self._returns[agent] for agent in agents if agent in self._returns] or [0])

    def _last_info(self) -> dict[str, Any]:
        """Builds the `info` of a game's last step.

        Each number in the last infos of the policy's agents is averaged over those agents. The
        result also has the entries for `reported_keys`.
        """
        numbers: dict[str, list[float]] = {}
        for agent in self._ours & self._last_infos.keys():
            own = self._last_infos[agent]
            for name, value in own.items() if isinstance(own, Mapping) else ():
                if (number := boundary.as_number(value)) is not None:
                    numbers.setdefault(name, []).append(number)
        info: dict[str, Any] = {name: fmean(values) for name, values in numbers.items()}
        for name, group in self._roster.groups.items():
            if name and (agents := self._ours & self._returns.keys() & set(group.agents)):
                info[f"return/{name}"] = self._mean_of(agents)
        if self._player is not None:
            others = [team for team in self._roster.teams if team[0] not in self._ours]
            own, best = self._mean_return, max(map(self._mean_of, others))
            info |= dict(zip(OUTCOMES, (own > best, own == best, own < best), strict=True))
        return info

    def _unused_mask(self, events: Events) -> dict[str, Any]:
        """Returns an `info` with the mask's key, if the game offers masks that the run ignores.

        `mention_unused_mask` sees the key, and tells the user how to turn masks on.
        """
        agent = events.acting[0]
        info, is_used = events.infos.get(agent), self._table_of[agent].group.masks is not None
        is_offered = isinstance(info, Mapping) and action_masks.KEY in info
        return {action_masks.KEY: True} if is_offered and not is_used else {}

    def _seed_spaces(self, seed: int) -> None:
        for number, agent in enumerate(self._roster.agents):
            for name in ("observation_space", "action_space"):
                getattr(self._env, name)(agent).seed(derive_seed(seed, name, number, bits=31))


def _blank(leaf: Space[Any], rows: int) -> np.ndarray:
    """Returns placeholder rows that any network can read: zeros, or the first category."""
    value = getattr(leaf, "start", 0)
    return np.broadcast_to(value, (rows, *(leaf.shape or ()))).astype(leaf.dtype, order="C")


def _box_like(array: np.ndarray) -> spaces.Box:
    """Returns a `Box` with the shape and dtype of `array`. Its bounds are never read."""
    return spaces.Box(0, 1, array.shape, array.dtype.type)


def _stacked_actions(group: Group) -> spaces.Tuple:
    """For each leaf of the group's action space, a space with a row for each agent."""

    def stacked(leaf: Any) -> Space[Any]:
        shape = len(group.agents), *leaf.shape

        def rows(values: Any) -> np.ndarray:
            return np.broadcast_to(values, shape).copy()

        if (counts := action_counts(leaf)) is None:
            return spaces.Box(rows(leaf.low), rows(leaf.high), dtype=leaf.dtype)
        start = rows(getattr(leaf, "start", 0))
        return spaces.MultiDiscrete(rows(counts), dtype=leaf.dtype, start=start)

    return spaces.Tuple([stacked(leaf) for _, leaf in leaves(group.action_space)])
