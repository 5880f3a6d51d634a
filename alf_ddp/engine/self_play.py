"""A bounded pool of the policy's past versions, which play against the current one."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from alf_ddp.algorithms.base import Algorithm, track_attributes
from alf_ddp.common.attribute_changes import ModuleTracker
from alf_ddp.common.device_copies import send
from alf_ddp.common.randomness import SlotNoise
from alf_ddp.common.tensor_trees import read_tensors
from alf_ddp.data.rollout import Rollout, is_empty, where_rows
from alf_ddp.distributed.blocks import Blocks, NeedsAllBlocks, alone
from alf_ddp.distributed.summaries import Summaries
from alf_ddp.engine.acting import Acting, Purpose
from alf_ddp.engine.execution import Execution
from alf_ddp.engine.settings import EngineSettings
from alf_ddp.environments.agent_rows import Agents
from alf_ddp.errors import InputError, describe

_CURRENT = -1  # the opponent of a game in which no past version plays

Version = dict[str, dict[str, Any]]  # for each group, its algorithm's weights and attributes


class Trained(NamedTuple):
    """The objects that the pool needs from a group's learner."""

    algorithm: Algorithm
    attributes: ModuleTracker
    blocks: Blocks
    execution: Execution


class _Copy(NamedTuple):
    algorithm: Algorithm
    attributes: ModuleTracker
    acting: Acting


class OpponentPool:
    """Keeps past versions of the policy, and lets them play against the current version.

    Each game draws whether a past version takes part, which version that is, and which team learns.
    The past version plays all other teams, and its moves are not learned from. All workers have the
    same versions, whereas the random draws belong to the slots.

    Args:
        trained: each group's learner objects. The algorithms must not be distributed yet.
    """

    def __init__(
        self, settings: EngineSettings, agents: Agents, trained: Mapping[str, Trained], seed: int
    ) -> None:
        self._size, self._share = settings.opponent_pool_size, settings.opponent_pool_share
        self._interval, self._agents, self._trained = (
            settings.opponent_pool_interval,
            agents,
            trained,
        )
        self._blanks = {name: frozen_copy(group.algorithm) for name, group in trained.items()}
        self._members: list[dict[str, _Copy]] = []
        self._dates: list[int] = []  # the iteration at which each member has joined
        self._new_places: dict[int, int] = {}  # of the loaded members, by their saved places
        self._iterations = 0
        slots = agents.environment.slots
        self._noise = SlotNoise(seed, "opponents", slots)
        self._opponents = np.full(len(slots), _CURRENT)  # places in `_members`
        self._learning_teams = np.zeros(len(slots), np.int64)
        self._teams = {
            name: agents.roster.team_numbers(x.group) for name, x in agents.groups.items()
        }

    def begin_iteration(self, progress: float) -> None:
        """Adds the current policy when the interval is up. A full pool drops its oldest."""
        if self._iterations % self._interval == 0:
            is_full = len(self._members) == self._size
            place = self._dates.index(min(self._dates)) if is_full else len(self._members)
            self._put(place, _version_of(self._trained), date=self._iterations)
        self._iterations += 1
        for member in self._members:
            for name, (algorithm, _, _) in member.items():
                # Schedules, such as DQN's epsilon, follow the run's current progress.
                updates = self._trained[name].algorithm.num_updates
                vars(algorithm).update(progress=progress, num_updates=updates)

    def draw(self, is_new_game: NDArray[np.bool_]) -> None:
        """Draws the opponent and the learning team for the slots where `is_new_game` is True."""
        if not is_new_game.any():
            return
        self._noise.step = self._agents.environment.steps
        kind, member, team = self._noise.draw("uniform", (len(is_new_game), 3))[is_new_game].T
        has_past = (kind < self._share) & bool(self._members)
        self._opponents[is_new_game] = np.where(has_past, member * len(self._members), _CURRENT)
        self._learning_teams[is_new_game] = team * len(self._agents.roster.teams)

    def plays_current(self, group: str) -> NDArray[np.bool_]:
        """Returns a mask `[B]` of the group's rows that the current policy plays."""
        plays: NDArray[np.bool_] = self._players(group) == _CURRENT
        return plays

    def with_past_versions(
        self, group: str, rollout: Rollout, action: Any, state: Any
    ) -> tuple[Any, Any]:
        """Overwrites `action` and `state` in the rows that past versions play."""
        rows = self._agents.groups[group]
        players = np.where(rows.is_acting, self._players(group), _CURRENT)
        for place in np.unique(players[players != _CURRENT]).tolist():
            # The version acts for all rows, so that its rounding does not depend on which rows it
            # plays. With `ACTING_AGAIN`, a recording computes only what the action needs.
            member = self._members[place][group]
            try:
                with alone():  # other workers may have no game with this version
                    choice = member.acting.choose(rollout, Purpose.ACTING_AGAIN)
            except NeedsAllBlocks:
                raise InputError(
                    f"{type(member.algorithm).__name__}.rollout_step takes a statistic over all "
                    "workers, which a past version in the pool cannot do. Take that statistic in "
                    "observe, or only if self.training is True."
                ) from None
            is_its_own = send(players == place, rows.device)
            action = where_rows(is_its_own, choice.action, action)
            if not is_empty(state):
                state = where_rows(is_its_own, choice.state, state)
        return action, state

    def _players(self, group: str) -> NDArray[np.int64]:
        is_learning = self._teams[group] == self._learning_teams[:, None]
        return np.where(is_learning, _CURRENT, self._opponents[:, None]).ravel()

    def _put(self, place: int, version: Version, date: int) -> None:
        self._dates[place : place + 1] = [date]
        if place == len(self._members):
            self._members.append({name: self._new_copy(name, place) for name in self._trained})
        for name, (algorithm, attributes, _) in self._members[place].items():
            algorithm.load_state_dict(version[name]["model"])
            attributes.load_state_dict(version[name]["attributes"], self._agents.environment.device)

    def _new_copy(self, group: str, place: int) -> _Copy:
        algorithm, trained = copy.deepcopy(self._blanks[group]), self._trained[group]
        acting = Acting(
            algorithm=algorithm,
            action_space=self._agents.groups[group].action_space,
            blocks=trained.blocks,
            execution=trained.execution,
            summaries=Summaries(),  # a past version's summaries are discarded
            has_state=not is_empty(algorithm.initial_state(1)),
            role=f"past version {place}: ",
        )
        return _Copy(algorithm, track_attributes(algorithm), acting)

    # Saving and restoring.

    def state_dict(self) -> dict[str, Any]:
        """Returns the part of the pool's state that all workers share."""
        versions = list(map(_version_of, self._members))
        return {"iterations": self._iterations, "dates": self._dates, "versions": versions}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Loads the shared state. If the pool is now smaller, the newest versions are kept."""
        self._iterations, kept = state["iterations"], sorted(state["dates"])[-self._size :]
        for place, (date, version) in enumerate(
            zip(state["dates"], state["versions"], strict=True)
        ):
            if date in kept:
                self._new_places[place] = len(self._members)
                self._put(len(self._members), read_tensors(version), date)

    def slot_states(self) -> list[list[int]]:
        states: list[list[int]] = np.stack([self._opponents, self._learning_teams], 1).tolist()
        return states

    def load_slots(self, states: Sequence[Any], is_new_game: NDArray[np.bool_]) -> None:
        """Loads `slot_states`, in which an entry may be None. Call `load_state_dict` first.

        The current policy takes over from a version that a smaller pool has dropped.
        """
        for slot, state in enumerate(states):
            if state:
                place, self._learning_teams[slot] = state
                self._opponents[slot] = self._new_places.get(place, _CURRENT)
        self.draw(is_new_game)


def frozen_copy(algorithm: Algorithm) -> Algorithm:
    try:
        return copy.deepcopy(algorithm).requires_grad_(False).eval()
    except Exception as error:
        raise InputError(
            f"TrainerConfig.opponent_pool_size keeps copies of {type(algorithm).__name__}, and "
            f"copy.deepcopy fails on it ({describe(error).splitlines()[0]}). Remove the attribute "
            "that cannot be copied, or define __deepcopy__."
        ) from error


def _version_of(groups: Mapping[str, Trained] | Mapping[str, _Copy]) -> Version:
    return {
        name: {"model": group.algorithm.state_dict(), "attributes": group.attributes.state_dict()}
        for name, group in groups.items()
    }
