"""The interface of whatever steps a range of slots, in NumPy."""

import copy
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import gymnasium
import numpy as np
from numpy.typing import NDArray

from alf_ddp.common.torch_internals import tree_map
from alf_ddp.errors import InputError, describe, suggest

_log = logging.getLogger(__name__)

SUCCESS_KEYS = "is_success", "success"  # of `info`, in Fetch's tasks and in the mazes

Question = Callable[[Any], Any]  # a function of a `Slot` that can be pickled


class Episode(NamedTuple):
    """A finished episode.

    Attributes:
        episode_return: the sum of the raw rewards.
        info: the chosen keys of its last `info`. A flag stays a bool.
        wrapped_return: the sum of the rewards as the user's wrappers give them; None if it is
            the raw one.
    """

    slot: int
    episode_return: float
    length: int
    info: dict[str, float]
    wrapped_return: float | None = None


def mean_infos(
    infos: Sequence[Mapping[str, float]], flags: Collection[str] = ()
) -> dict[str, float]:
    """The mean of each key. A number counts where it is given, and a missing flag is False.

    Args:
        flags: keys that are known to be flags, also if none of these episodes has them.
    """
    means, flags = {}, {*flags, *flag_keys(infos)}
    for key in sorted(flags.union(*infos) if infos else ()):
        values = [info[key] for info in infos if key in info]
        means[key] = sum(values) / len(infos if key in flags else values)
    return means


def flag_keys(infos: Sequence[Mapping[str, float]]) -> set[str]:
    """The keys that have a bool, or that tell of success."""
    pairs = (pair for info in infos for pair in info.items())
    return {key for key, value in pairs if isinstance(value, bool) or key in SUCCESS_KEYS}


class Transition(NamedTuple):
    """Fresh arrays `[B, ...]`, as in `TimeStep`. `next_observation` is None if no episode ended."""

    observation: Any
    reward: NDArray[np.float64]
    terminated: NDArray[np.bool_]
    truncated: NDArray[np.bool_]
    next_observation: Any
    episodes: list[Episode]


class MethodCall(NamedTuple):
    """A call of every environment's method, made when each slot had taken `steps`."""

    steps: int
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def make(self, layers: Sequence[Any]) -> Any:
        """Calls the first of `layers` that has the method. It may keep its arguments."""
        for layer in layers:
            method: Callable[..., Any] | None = getattr(layer, self.name, None)
            if callable(method):
                return method(*copy.deepcopy(self.args), **copy.deepcopy(self.kwargs))
        known = {name for layer in layers for name in dir(type(layer)) if name[0] != "_"}
        raise InputError(
            f"Neither {type(layers[-1]).__name__} nor its wrappers have the method {self.name!r}, "
            f"which call_environments was given.{suggest(self.name, known) or ' Define it.'}"
        )

    def make_again(self, layers: Sequence[Any], failed: set[str] | None) -> None:
        """For a resume. It warns once of each method that fails, unless `failed` is None."""
        try:
            self.make(layers)
        except Exception as error:  # such as a mean over steps, of which there are none yet
            if failed is not None and self.name not in failed:
                failed.add(self.name)
                _log.warning(
                    "A callback's earlier call of %s failed as it was made again: %s. A resumed "
                    "run repeats such calls. If the method changes the environment, this run may "
                    "differ from one that was never interrupted.",
                    self.name,
                    describe(error).rstrip("."),
                )


class Slots(Protocol):
    """Environments that reset within the step that ends an episode. Spaces are those of one.

    Attributes:
        frame_stack: how many of the latest frames an observation holds along its first dimension.
    """

    observation_space: gymnasium.Space[Any]
    action_space: gymnasium.Space[Any]
    frame_stack: int

    def reset(self) -> Any: ...

    def step(self, actions: NDArray[Any]) -> Transition: ...

    def state_dict(self) -> list[Any]:
        """For each slot, what it takes to bring its open episode back; None if nothing can."""

    def restore(self, states: Sequence[Any], steps: int) -> tuple[Any, NDArray[np.bool_]]:
        """In place of `reset`: observations, and which slots had to start a new episode.

        `steps` is how many each slot has taken, and keeps new episodes from repeating old ones.
        """

    def close(self) -> None: ...


class CallableSlots(Slots, Protocol):
    """Slots of environments that are Python objects."""

    def call(self, call: MethodCall) -> list[Any]:
        """Each slot's result."""

    def ask(self, questions: Sequence[Question | None]) -> list[Any]:
        """Each slot's answer to its own question, or None."""

    def take_over(self, memory: dict[str, Any]) -> None:
        """Before `reset`: gives each slot the memory of a training's wrappers of observations."""

    def set_earlier_calls(self, calls: Sequence[MethodCall]) -> None:
        """Has `restore` make these again, each at its place in the episodes."""


def joined_arrays(parts: Sequence[Any]) -> Any:
    """Nests of arrays `[B, ...]` from neighbouring ranges of slots, as one."""
    return tree_map(lambda *arrays: np.concatenate(arrays), *parts)


def joined_transition(parts: Sequence[Transition]) -> Transition:
    following = None
    if any(part.next_observation is not None for part in parts):
        following = joined_arrays(
            [p.observation if p.next_observation is None else p.next_observation for p in parts]
        )
    observation, reward, terminated, truncated = joined_arrays([part[:4] for part in parts])
    episodes = [episode for part in parts for episode in part.episodes]
    return Transition(observation, reward, terminated, truncated, following, episodes)
