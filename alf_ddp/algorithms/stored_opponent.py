"""A trained policy as the opponent in a game."""

from dataclasses import dataclass
from typing import Any

import torch
from gymnasium import Space

from alf_ddp.algorithms.base import Algorithm, act, first_weight, initial_state
from alf_ddp.algorithms.context import Draws, context, report_nothing
from alf_ddp.algorithms.groups import algorithms_by_group
from alf_ddp.common.nests import map_tensors
from alf_ddp.common.randomness import SlotNoise
from alf_ddp.common.torch_internals import tree_map
from alf_ddp.distributed.presence import counting_only
from alf_ddp.environments import TimeStep
from alf_ddp.environments.actions import ValidActions, record_reader
from alf_ddp.environments.agents.games import Agent
from alf_ddp.environments.agents.opponents import Turn
from alf_ddp.environments.agents.roster import Roster
from alf_ddp.environments.checks.space_changes import require_spaces_of_training
from alf_ddp.environments.nested_spaces import group_of_agent, is_nested, spaces_by_group
from alf_ddp.errors import InputError


@dataclass(frozen=True, eq=False)
class StoredOpponent:
    """Makes each slot's player. `spaces` are those that the algorithm was trained on."""

    algorithm: Algorithm
    spaces: tuple[Space[Any], Space[Any]]

    def __call__(self, roster: Roster) -> "_StoredPlayer":
        return _StoredPlayer(self.algorithm, self.spaces, roster)


class _StoredPlayer:
    """The `Player` of one slot. It samples its actions as in training, so that the games differ.

    Args:
        algorithm: on the CPU and in evaluation mode. All slots may share it.
        spaces: those that it was trained on.
    """

    def __init__(
        self, algorithm: Algorithm, spaces: tuple[Space[Any], Space[Any]], roster: Roster
    ) -> None:
        algorithms, trained = algorithms_by_group(algorithm), spaces_by_group(spaces)
        self._parts: dict[Agent, tuple[Algorithm, Space[Any]]] = {}
        for agent in roster.agents:
            name, group = group_of_agent(spaces[0], agent), roster.group_of(agent)
            try:
                given = group.observation_space, group.action_space
                require_spaces_of_training(trained[name], given)
            except InputError as error:
                raise InputError(f"The opponent cannot play {agent!r}. {error}") from None
            self._parts[agent] = algorithms[name], group.action_space

    def start_game(self, seed: int) -> None:
        self._noise = SlotNoise(seed, "opponent", range(1))
        self._states: dict[Agent, Any] = {}

    @torch.no_grad()
    def act(self, turn: Turn) -> Any:
        algorithm, space = self._parts[turn.agent]
        like = first_weight(algorithm)
        observation = algorithm.normalizers.observation(
            map_tensors(
                lambda x: x.to(like.dtype) if x.is_floating_point() else x,
                tree_map(torch.tensor, turn.row),
            )
        )
        no, is_first = torch.tensor([False]), torch.tensor([turn.is_first])
        time_step = TimeStep(observation, like.new_zeros(1), no, no, is_first, observation)
        state = initial_state(algorithm, 1) if turn.is_first else self._states[turn.agent]
        self._noise.step += 1
        with context(noise=self._noise, draws=Draws(), report=report_nothing), counting_only(None):
            action, self._states[turn.agent], _ = act(algorithm, time_step, state)
        (valid,) = ValidActions(space)(map_tensors(torch.Tensor.numpy, action))
        return record_reader(space)(valid) if is_nested(space) else valid
