"""Fixed opponents, which play the other teams from inside the environment."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from alf_ddp.common.randomness import derive_seed
from alf_ddp.environments.actions import mask_of_part
from alf_ddp.environments.agents.games import Agent
from alf_ddp.environments.agents.roster import Roster
from alf_ddp.environments.backends.generators import unshared
from alf_ddp.environments.nested_spaces import Path, build_nest, leaf_at, split_mask
from alf_ddp.errors import InputError

RANDOM = "random"


class Turn(NamedTuple):
    """An opponent's agent is asked for its action.

    Attributes:
        observation, info: as the environment has given them.
        row: the observation as an algorithm gets it, a nest of arrays `[1, ...]`.
        is_first: the agent has not moved yet since it joined the game.
    """

    agent: Agent
    observation: Any
    info: Any
    row: Any
    is_first: bool


class Player(Protocol):
    """The opponent of one slot. Its actions depend only on the game's seed and its course."""

    def start_game(self, seed: int) -> None: ...

    def act(self, turn: Turn) -> Any:
        """An action as the environment takes it."""


MakePlayer = Callable[[Roster], Player]


@runtime_checkable
class TrainedOpponent(Protocol):
    """A `StoredPolicy` or a `Policy`."""

    def as_opponent(self) -> MakePlayer: ...


def check_opponent(opponent: object, side: object) -> None:
    if side is not None and opponent is None:
        raise InputError("A side is chosen only against an opponent. Give one, or leave out side.")
    is_usable = isinstance(opponent, TrainedOpponent) or callable(opponent) or opponent == RANDOM
    if opponent is not None and (isinstance(opponent, type) or not is_usable):
        raise InputError(
            f"The opponent is {opponent!r}; it must be {RANDOM!r}, a function of (agent, "
            "observation, info), or a StoredPolicy (in gin: @StoredPolicy(), with parentheses)."
        )


def player_maker(opponent: Any) -> MakePlayer:
    if isinstance(opponent, TrainedOpponent):
        return opponent.as_opponent()
    return _RandomPlayer if opponent == RANDOM else lambda _: ScriptedPlayer(opponent)


class _RandomPlayer:
    """Chooses uniformly among the legal actions."""

    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._spaces = {name: unshared(x.action_space) for name, x in roster.groups.items()}

    def start_game(self, seed: int) -> None:
        self._generator = np.random.default_rng(seed)
        for name, space in self._spaces.items():
            space.seed(derive_seed(seed, name, bits=31))

    def act(self, turn: Turn) -> Any:
        space = self._spaces[self._roster.group_of(turn.agent).name]
        sample, masks = space.sample(), split_mask(turn.row)[1]

        def part(path: Path, leaf: Any) -> Any:
            if (mask := mask_of_part(masks, path)) is None:
                return leaf_at(sample, path)
            legal = (self._generator.random(mask.shape) + mask).argmax(-1)[0]
            return (legal + getattr(leaf, "start", 0)).astype(leaf.dtype)

        return build_nest(space, part)


class ScriptedPlayer:
    """The user's function. The global generators that it may draw from are the slot's own.

    Attributes:
        script: the function; or for an object that can be called, this slot's own copy of it.
    """

    def __init__(self, function: Callable[[Agent, Any, Any], Any]) -> None:
        self.script = copy.deepcopy(function)

    def start_game(self, seed: int) -> None:
        pass

    def act(self, turn: Turn) -> Any:
        return self.script(turn.agent, turn.observation, turn.info)
