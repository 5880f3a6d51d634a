"""Reads a Minari data set as if it were steps of the run's slots."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import Space, spaces
from gymnasium.wrappers import ClipAction, NormalizeReward

from alf_ddp.common.torch_internals import tree_leaves, tree_map
from alf_ddp.environments import action_masks
from alf_ddp.environments.backends.interface import Transition
from alf_ddp.environments.backends.replayable import Slot
from alf_ddp.environments.checks import boundary
from alf_ddp.environments.checks.boundary import Misfit
from alf_ddp.environments.checks.space_changes import other_bounds
from alf_ddp.environments.environment import Environment
from alf_ddp.environments.nested_spaces import (
    MaskedObservation,
    MaskedSpace,
    build_nest,
    is_nested,
    leaf_at,
    leaves,
    own_space,
    part_name,
)
from alf_ddp.environments.time_step import TimeStep
from alf_ddp.environments.wrappers import layers
from alf_ddp.errors import InputError, describe, import_extra, printable

SETTING = "TrainerConfig.demonstrations"
_REMEDY = "Record it behind the same wrappers, or train without them."


class _Steps(NamedTuple):
    """Nests of arrays `[T, ...]`."""

    observation: Any
    action: Any
    reward: Any
    terminated: Any
    done: Any
    next_observation: Any


class Demonstrations:
    """Divides the steps of a data set among the slots.

    All episodes are laid end to end, and cut into parts of equal length, one for each slot. A slot
    gets the same part on any worker. An episode that is cut counts as truncated at the cut. If the
    steps do not divide evenly, the end is filled with steps from the start of the data set.

    Args:
        name: the data set's id, or its folder.

    Attributes:
        steps: the number of steps that each slot gets.
    """

    def __init__(self, name: str, environment: Environment) -> None:
        self._name, self._environment = printable(name), environment
        self._dataset = dataset = _open(name)
        with self._reading():
            facts = dataset.storage.get_episode_metadata(dataset.episode_indices)
            self._ends = np.cumsum([0, *(int(each["total_steps"]) for each in facts)])
        if not self._ends[-1]:
            raise InputError(f"The data set {self._name} has no steps. Choose another.")
        self.steps = int(-(-self._ends[-1] // environment.total_slots))

    def check(self) -> None:
        """Raises if the data does not fit the environment, which must have taken a step."""
        self._episode(int(self._ends.searchsorted(0, "right")) - 1)
        if difference := self._other_units():
            raise InputError(
                f"The data set {self._name} was recorded in other units than this run's: "
                f"{difference}. {_REMEDY}"
            )
        if self._environment.has_gymnasium_slots:
            self._require_same_wrappers()

    def _require_same_wrappers(self) -> None:
        dataset = self._dataset
        recorded_behind = [x.name for x in getattr(dataset.env_spec, "additional_wrappers", ())]
        recorded_behind += dataset.storage.metadata.get("wrappers", ())
        spaces_of_data = dataset.observation_space, dataset.action_space
        changes = self._environment.ask_first(partial(_changes, spaces_of_data))
        for wrapper, changed in changes:
            if wrapper not in recorded_behind:
                names = list(dict.fromkeys(name for name, _ in changes))
                raise InputError(
                    f"{wrapper} changes the {changed}, and the data set {self._name} does not say "
                    f"that it was recorded behind that wrapper. {_REMEDY} If the data set was "
                    "recorded with these wrappers, declare that once, with "
                    f"dataset.storage.update_metadata({{'wrappers': {names}}})."
                )

    def _other_units(self) -> str | None:
        """Describes any space whose range in the data differs from that in the environment."""
        dataset, environment = self._dataset, self._environment
        both = {
            "action": (dataset.action_space, environment.action_space),
            "observation": (dataset.observation_space, own_space(environment.observation_space)),
        }
        for name, (recorded, own) in both.items():
            declared = dict(leaves(recorded))
            for path, leaf in leaves(own):
                if path in declared and _has_other_range(declared[path], leaf):
                    part = part_name(path) if path else name
                    return f"its {part} is a {declared[path]}, and the environment's a {leaf}"
        return None

    def play(self, afterwards: Any) -> tuple[TimeStep, Iterator[tuple[Any, TimeStep]]]:
        """Returns the first time step of this worker's slots, and an iterator over their steps.

        The iterator yields each step's actions with the resulting time step. Everything is
        `[B, ...]` and in the CPU's memory.

        Args:
            afterwards: the observation to put after the last step, as the start of a new episode.
        """
        parts = [self._part(slot * self.steps) for slot in self._environment.slots]
        steps = tree_map(lambda *each: np.stack(each, 1), *parts)
        steps.done[-1] = True
        as_time_step, no = self._environment.as_time_step, np.zeros(len(parts), bool)

        def at(nest: Any, time: int) -> Any:
            return tree_map(lambda each: each[time], nest)

        def results() -> Iterator[tuple[Any, TimeStep]]:
            for time in range(self.steps):
                _, action, *outcome = at(steps, time)
                now = afterwards if time + 1 == self.steps else at(steps.observation, time + 1)
                yield action, as_time_step(Transition._make([now, *outcome, []]))

        start = as_time_step(Transition(at(steps.observation, 0), 0.0 * no, no, no, None, []))
        return start._replace(is_first=~start.is_first), results()

    def _part(self, start: int) -> _Steps:
        pieces, stop = [], start + self.steps
        while start < stop:
            place = start % self._ends[-1]
            index = int(self._ends.searchsorted(place, "right")) - 1
            first = place - self._ends[index]
            own = slice(first, first + stop - start)
            pieces.append(tree_map(lambda each, own=own: each[own], self._episode(index)))
            start += len(pieces[-1].done)
        return tree_map(lambda *each: np.concatenate(each), *pieces)

    def _episode(self, index: int) -> _Steps:
        environment = self._environment
        with self._reading():
            episode = self._dataset[index]
        try:
            reward, length = np.asarray(episode.rewards, np.float64), len(episode.rewards)
            if not np.isfinite(reward).all():
                raise Misfit("a reward is not finite")
            action = _actions(episode.actions, environment.action_space, length)
            observation = _observations(episode.observations, environment.observation_space, length)
            if isinstance(environment.observation_space, MaskedSpace):
                observation = _with_masks(observation, episode.infos, action, environment)
        except Misfit as misfit:
            raise InputError(
                f"The data set {self._name} does not fit the environment: in its episode {index}, "
                f"{misfit}. Use one that was recorded with the same environment and wrappers."
            ) from None
        terminated = np.asarray(episode.terminations, bool)
        done = (
            terminated | np.asarray(episode.truncations, bool) | (np.arange(length) == length - 1)
        )
        now, following = (tree_map(lambda x, k=k: x[k : length + k], observation) for k in (0, 1))
        return _Steps(now, action, reward, terminated, done, following)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise _unreadable(self._name, error) from error


def _has_other_range(recorded: Space[Any], own: Space[Any]) -> bool:
    """Returns whether two spaces have different ranges. An unbounded `recorded` box never does."""
    if isinstance(recorded, spaces.Box) and isinstance(own, spaces.Box):
        if recorded.shape != own.shape or not np.isfinite([recorded.low, recorded.high]).any():
            return False
        return other_bounds(recorded, own)
    before, after = boundary.category_range(recorded), boundary.category_range(own)
    return bool(before and after and not np.array_equal(np.ravel(before), np.ravel(after)))


def _changes(spaces_of_data: tuple[Space[Any], Space[Any]], slot: Slot) -> list[tuple[str, str]]:
    """Lists the recipe's wrappers that change values, as pairs such as `("ClipReward", "rewards")`.

    A wrapper of observations or actions is left out if the space beneath it differs from the data's
    space. That difference already shows that the data was recorded with the wrapper.
    """
    found, others = [], []
    for layer in list(layers(slot.env))[: -len(list(layers(slot.bare_env)))]:
        name = type(layer).__name__
        if isinstance(layer, gymnasium.ObservationWrapper):
            is_shown = layer.env.observation_space != spaces_of_data[0]
            found += [] if is_shown else [(name, "observations")]
        elif isinstance(layer, gymnasium.ActionWrapper) and not isinstance(layer, ClipAction):
            found += [] if layer.env.action_space != spaces_of_data[1] else [(name, "actions")]
        elif isinstance(layer, gymnasium.RewardWrapper | NormalizeReward):
            found.append((name, "rewards"))
        elif not type(layer).__module__.startswith(("gymnasium.", "alf_ddp.")):
            others.append((name, "rewards"))
    is_explained = any(changed == "rewards" for _, changed in found)
    return found + others * (slot.has_changed_a_reward and not is_explained)


def _open(name: str) -> Any:
    minari = import_extra("minari", SETTING, "minari")
    folder = Path(name).expanduser()
    try:
        for each in (folder / "data", folder):
            if os.path.isfile(each / "metadata.json"):
                return minari.MinariDataset(each)
        return minari.load_dataset(name)
    except FileNotFoundError:
        raise InputError(
            f"{SETTING} is {name!r}, which is neither the id of a Minari data set on this machine "
            "nor the folder of one. To fetch a published one, use `minari download`."
        ) from None
    except Exception as error:
        raise _unreadable(printable(name), error) from error


def _unreadable(name: str, error: Exception) -> InputError:
    return InputError(
        f"The data set {name} cannot be read: {describe(error).rstrip('.')}. Fetch it again."
    )


def _observations(given: Any, space: Space[Any], length: int) -> Any:
    def part(path: Any, leaf: Space[Any]) -> Any:
        array = boundary.clean_values(boundary.part_at(given, path, leaf), leaf, path)
        if array.shape != (length + 1, *(leaf.shape or ())):
            raise boundary.wrong_shape(array.shape[1:], path, leaf)
        return array

    return build_nest(own_space(space), part)


def _actions(given: Any, space: Any, length: int) -> Any:
    """Converts recorded actions to an algorithm's form, in which discrete ones count from 0."""
    if is_nested(space):
        return build_nest(space, lambda path, leaf: _actions(leaf_at(given, path), leaf, length))
    array = np.asarray(given)
    fits = array.dtype.kind in "biuf" and array.shape == (length, *space.shape)
    if fits and isinstance(space, spaces.Box) and np.isfinite(array).all():
        return array.clip(space.low, space.high)
    if fits and not isinstance(space, spaces.Box):
        low, high = boundary.category_range(space) or (0, 0)
        if (array == array.round().clip(low, high)).all():
            return (array - low).astype(np.int64)
    raise Misfit(f"the actions are not those of {space}")


def _with_masks(observation: Any, infos: Any, action: Any, environment: Environment) -> Any:
    layout = action_masks.MaskLayout(environment.action_space)
    is_observed = action_masks.has_mask_key(own_space(environment.observation_space))
    if not (is_observed or action_masks.KEY in (infos or {})):
        raise Misfit(f"neither the observations nor the infos have the key {action_masks.KEY!r}")
    given = (observation if is_observed else infos)[action_masks.KEY]
    mask = layout.arranged(layout.clean(given, (len(tree_leaves(action)[0]) + 1,)))
    if not layout.allows(tree_map(lambda part: part[:-1], mask), action):
        raise Misfit("an action is one that its mask rules out")
    for part, everything in zip(tree_leaves(mask), tree_leaves(layout.everything), strict=True):
        if not part[-1].any(-1).all():
            part[-1] = everything  # as `WithMask` does for an episode's last observation
    return MaskedObservation(observation, mask)
