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
    """The information that an opponent gets when one of its agents must choose an action.

    Attributes:
        observation, info: the agent's observation and info, as the environment returned them.
        row: the observation in the form that an algorithm gets, a nest of arrays `[1, ...]`.
        is_first: True if the agent has not moved yet since it joined the game.
    """

    agent: Agent
    observation: Any
    info: Any
    row: Any
    is_first: bool


class Player(Protocol):
    """The opponent of one slot. Its actions depend only on the game's seed and the moves so far."""

    def start_game(self, seed: int) -> None: ...

    def act(self, turn: Turn) -> Any:
        """Returns an action in the form that the environment takes."""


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
    """An opponent that calls the user's function.

    The function may draw from the global random generators, because each slot has its own state of
    those generators.

    Attributes:
        script: the user's function. If the user gave a callable object, it is this slot's own copy
            of that object.
    """

    def __init__(self, function: Callable[[Agent, Any, Any], Any]) -> None:
        self.script = copy.deepcopy(function)

    def start_game(self, seed: int) -> None:
        pass

    def act(self, turn: Turn) -> Any:
        return self.script(turn.agent, turn.observation, turn.info)
