"""The interface of the backends that step a range of slots and exchange NumPy arrays."""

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

# The keys of `info` that report a success, in Gymnasium-Robotics' Fetch tasks and maze tasks.
SUCCESS_KEYS = "is_success", "success"

Question = Callable[[Any], Any]  # a picklable function that takes a `Slot`


class Episode(NamedTuple):
    """A finished episode.

    Attributes:
        episode_return: the sum of the raw rewards.
        info: the entries of the episode's last `info` that are to be reported. A flag stays a bool.
        wrapped_return: the sum of the rewards after the user's wrappers, or None if that sum equals
            `episode_return`.
    """

    slot: int
    episode_return: float
    length: int
    info: dict[str, float]
    wrapped_return: float | None = None


def mean_infos(
    infos: Sequence[Mapping[str, float]], flags: Collection[str] = ()
) -> dict[str, float]:
    """Returns the mean of each key over the `infos` of some episodes.

    A number is averaged over the episodes that have its key. A flag is averaged over all episodes,
    and counts as False where it is missing.

    Args:
        flags: keys that are known to be flags. They get a mean even if no episode here has them.
    """
    means, flags = {}, {*flags, *flag_keys(infos)}
    for key in sorted(flags.union(*infos) if infos else ()):
        values = [info[key] for info in infos if key in info]
        means[key] = sum(values) / len(infos if key in flags else values)
    return means


def flag_keys(infos: Sequence[Mapping[str, float]]) -> set[str]:
    """Returns the keys in `infos` that have a bool value, or that are among `SUCCESS_KEYS`."""
    pairs = (pair for info in infos for pair in info.items())
    return {key for key, value in pairs if isinstance(value, bool) or key in SUCCESS_KEYS}


class Transition(NamedTuple):
    """The result of a backend's step, as newly allocated arrays `[B, ...]`.

    The fields mean the same as in `TimeStep`, but `next_observation` is None if no episode ended.
    """

    observation: Any
    reward: NDArray[np.float64]
    terminated: NDArray[np.bool_]
    truncated: NDArray[np.bool_]
    next_observation: Any
    episodes: list[Episode]


class MethodCall(NamedTuple):
    """A call of a method on every environment, made when each slot had taken `steps` steps."""

    steps: int
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def make(self, layers: Sequence[Any]) -> Any:
        """Calls the method on the first of `layers` that has it.

        The method gets copies of the arguments, so it is free to keep or change them.
        """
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
        """Repeats the call when a run resumes. If the call fails, the run warns and continues.

        `failed` collects the names of the methods that have failed, so that each gets only one
        warning. With None, there is no warning.
        """
        try:
            self.make(layers)
        # For example, a method that averages over past steps fails while there are none yet.
        except Exception as error:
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
    """A range of environments, each of which resets within the step that ends its episode.

    The two spaces are those of a single environment.

    Attributes:
        frame_stack: how many of the latest frames an observation holds along its first dimension.
    """

    observation_space: gymnasium.Space[Any]
    action_space: gymnasium.Space[Any]
    frame_stack: int

    def reset(self) -> Any: ...

    def step(self, actions: NDArray[Any]) -> Transition: ...

    def state_dict(self) -> list[Any]:
        """Returns for each slot what is needed to restore its episode, or None if nothing can."""

    def restore(self, states: Sequence[Any], steps: int) -> tuple[Any, NDArray[np.bool_]]:
        """Restores the slots from `states`, instead of resetting them.

        Returns the observations, and a mask `[B]` of the slots that had to start a new episode.
        `steps` is the number of steps that each slot has taken. It enters the seeds of the new
        episodes, so that those do not repeat earlier episodes.
        """

    def close(self) -> None: ...


class CallableSlots(Slots, Protocol):
    """Slots whose environments are Python objects, so that their methods can be called."""

    def call(self, call: MethodCall) -> list[Any]:
        """Makes the call on each slot's environment, and returns the results."""

    def ask(self, questions: Sequence[Question | None]) -> list[Any]:
        """Returns each slot's answer to its own question, or None where the question is None."""

    def take_over(self, memory: dict[str, Any]) -> None:
        """Loads the state of a training's observation wrappers into each slot, before `reset`."""

    def set_earlier_calls(self, calls: Sequence[MethodCall]) -> None:
        """Sets the calls that `restore` repeats, each at the step at which it was first made."""


def joined_arrays(parts: Sequence[Any]) -> Any:
    """Concatenates nests of arrays `[B, ...]` that come from consecutive ranges of slots."""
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
