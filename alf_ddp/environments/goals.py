"""Computes rewards for relabelled goals, through Gymnasium-Robotics' goal interface.

`Goals` runs in the worker, and sends questions to a `_Judge` for each slot. The judge lives beside
the slot's environment, which may be in a child process. The judge also keeps the facts about the
slot's steps that the replay buffer lacks, such as their `info`.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import Space, spaces
from gymnasium.wrappers import NormalizeReward
from numpy.typing import NDArray

from alf_ddp.common.plain_values import SMALL, NotPlain, TooLarge, plain_copy, rebuilt
from alf_ddp.environments.backends.interface import SUCCESS_KEYS, Question
from alf_ddp.environments.backends.replayable import Slot
from alf_ddp.environments.checks.boundary import as_number
from alf_ddp.environments.environment import Environment
from alf_ddp.environments.nested_spaces import own_path, own_space, split_mask
from alf_ddp.environments.stand_in import without_effects
from alf_ddp.environments.wrappers import find_layer, find_method, layers
from alf_ddp.errors import InputError, describe

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"

_REWARD, _TERMINATED = "compute_reward", "compute_terminated"
_NEED = "TrainerConfig.her_proportion needs"
# Each slot compares this many rows of batched calls with single calls, before it trusts a goal
# method to handle batches.
_CHECKED_ROWS = 2000
# Each slot watches this many first steps to see how the wrappers change rewards.
_FIRST_STEPS = 16

Floats = NDArray[np.float64]


class Verdict(NamedTuple):
    """The environments' answers for `N` stored steps, each evaluated with `K` goals.

    Attributes:
        reward: `[K, N]`, the result of `compute_reward`, after any wrappers that scale rewards.
        terminated: `[K, N]`, the result of `compute_terminated`, or all False without that method.
        unclipped: `[N]`, the step's real reward before `reward_clip`, or NaN if it was not clipped.
        succeeded: `[N]`, True if the step terminated its episode and its `info` reported a success.
    """

    reward: Floats
    terminated: NDArray[np.bool_]
    unclipped: Floats
    succeeded: NDArray[np.bool_]


class Goals:
    """Calls the goal methods of each slot's own environment. Reset the environments first.

    Args:
        capacity: how many of its latest steps each slot may be asked about.

    Attributes:
        achieved, desired: the paths of the achieved goal and the desired goal in an observation.
        knows_ends: True if the environment has a working `compute_terminated`.
    """

    def __init__(self, environment: Environment, capacity: int) -> None:
        space, self._environment = environment.observation_space, environment
        self._space = _goal_space(own_space(space))
        self.achieved, self.desired = own_path(space, ACHIEVED), own_path(space, DESIRED)
        appoint = partial(_appoint_judge, capacity=capacity, clip=environment.reward_clip)
        self.knows_ends: bool = environment.ask([appoint] * len(environment.slots))[0]

    def judge(self, rows: NDArray[np.int64], ages: Any, achieved: Any, goals: Any) -> Verdict:
        """Evaluates `N` stored steps with `K` goals each, in a single question to each slot.

        Args:
            rows: `[N]`, the slot of each step.
            ages: `[N]`, how many steps that slot has taken since the step.
            achieved: `[N, ...]`, the goal that each step achieved.
            goals: `[K, N, ...]`, the desired goals to evaluate.
        """
        achieved, goals = (x.astype(self._space.dtype, copy=False) for x in (achieved, goals))
        places = [np.flatnonzero(rows == row) for row in range(len(self._environment.slots))]
        questions: list[Question | None] = [
            partial(_ask_judge, "judge", ages[own], achieved[own], goals[:, own])
            if len(own)
            else None
            for own in places
        ]
        verdict = Verdict(
            reward=np.zeros(goals.shape[:2]),
            terminated=np.zeros(goals.shape[:2], bool),
            unclipped=np.zeros(len(rows)),
            succeeded=np.zeros(len(rows), bool),
        )
        for own, answer in zip(places, self._environment.ask(questions), strict=True):
            for whole, part in zip(verdict, answer or (), strict=False):
                whole[..., own] = part
        return verdict

    def state_dict(self) -> list[Any]:
        """Returns the state of each slot's judge."""
        ask = partial(_ask_judge, "state_dict")
        return self._environment.ask([ask] * len(self._environment.slots))

    def load_state_dict(self, states: Sequence[Any]) -> None:
        self._environment.ask([partial(_ask_judge, "load_state_dict", x) for x in states])


def _goal_space(space: Space[Any]) -> Space[Any]:
    parts = space.spaces if isinstance(space, spaces.Dict) else {}
    if not {ACHIEVED, DESIRED} <= parts.keys():
        raise InputError(
            f"{_NEED} a Dict observation with the keys {ACHIEVED!r} and {DESIRED!r}. Use an "
            "environment with goals, and no wrapper that flattens them; or set her_proportion to "
            "0."
        )
    if parts[ACHIEVED].shape is None or parts[ACHIEVED].shape != parts[DESIRED].shape:
        raise InputError(f"{_NEED} {ACHIEVED!r} and {DESIRED!r} to be arrays of one shape.")
    return parts[DESIRED]


def _appoint_judge(slot: Slot, capacity: int, clip: float | None) -> bool:
    slot.listener = judge = _Judge(slot, capacity, clip)
    return judge.knows_ends


def _ask_judge(method: str, *arguments: Any) -> Any:
    """Calls a method of a slot's judge. `Environment.ask` appends the slot to `arguments`."""
    return getattr(arguments[-1].listener, method)(*arguments[:-1])


class _WatchedInfo(dict[str, Any]):
    """An empty `info` that notes whether a method has looked into it.

    It is a real `dict`, because goal methods often use `isinstance` to tell a step from a batch.
    """

    was_read = False


def _noting_read(name: str) -> Callable[..., Any]:
    def method(info: _WatchedInfo, *arguments: Any) -> Any:
        info.was_read = True
        return getattr({}, name)(*arguments)

    return method


# Every way to learn something about a dict's content. `dict(info)` and `{**info}` call `keys`.
for _name in (
    *("get", "keys", "values", "items", "copy", "pop", "popitem", "setdefault"),
    *("__getitem__", "__contains__", "__iter__", "__reversed__", "__len__"),
    *("__or__", "__ror__", "__eq__", "__ne__", "__reduce_ex__", "__repr__"),
):
    setattr(_WatchedInfo, _name, _noting_read(_name))


class _Judge:
    """Calls the goal methods of one environment.

    At first the judge calls a method as the environment's own `step` would: for a single step, with
    that step's `info`. That is slow, so the judge switches to whole batches once batched calls have
    matched single calls for `_CHECKED_ROWS` rows. Checking only the shape of the result would not
    do: HandManipulatePen returns the right shape for a batch, but wrong values.
    """

    def __init__(self, slot: Slot, capacity: int, clip: float | None) -> None:
        self._env, self._capacity, self._clip = slot.env, capacity, clip
        if (owner := find_layer(slot.env, _REWARD)) is None:
            raise InputError(
                f"{_NEED} the environment's method {_REWARD}(achieved_goal, desired_goal, info). "
                "Define that method, or set her_proportion to 0."
            )
        _require_same_goals(slot, _REWARD)
        self._slot, self._is_beneath_wrappers = slot, owner in list(layers(slot.bare_env))
        self._first_rewards: set[tuple[float, float]] = set()  # before and after the wrappers
        self._slope, self._offset = _reward_scaling(slot.env, owner)
        self._steps = 0
        # Maps the number of a step to `[unclipped reward, succeeded, info]`. A step has an entry
        # only if it was clipped or a success, or if the goal methods read `info`.
        self._notes: dict[int, list[Any]] = {}
        self._keeps_infos = False
        # For each method, the number of rows in which batched calls have matched single calls. None
        # means that the method has failed on a batch, and gets only single steps.
        self._checked: dict[str, int | None] = {_REWARD: 0, _TERMINATED: 0}
        first = split_mask(slot.observation)[0]
        self.knows_ends = self._try_methods(*(np.asarray(first[k]) for k in (ACHIEVED, DESIRED)))
        if self.knows_ends:
            _require_same_goals(slot, _TERMINATED)

    def note(self, reward: float, terminated: bool, info: Any) -> None:
        """The slot calls this after each step."""
        is_clipped = self._clip is not None and abs(reward) > self._clip
        info = info if isinstance(info, Mapping) else {}
        succeeded = bool(terminated) and any(as_number(info.get(key)) for key in SUCCESS_KEYS)
        if is_clipped or succeeded or self._keeps_infos:
            kept = _plain_entries(info) if self._keeps_infos else {}
            self._notes[self._steps] = [reward if is_clipped else np.nan, succeeded, kept]
        self._notes.pop(self._steps - self._capacity, None)
        self._steps += 1
        if self._steps <= _FIRST_STEPS and self._is_beneath_wrappers:
            self._first_rewards.add((self._slot.raw_reward, reward))
            if self._steps == _FIRST_STEPS and len(self._first_rewards) == 1:
                self._refuse_unknown_change(*self._first_rewards.pop())

    def _refuse_unknown_change(self, raw: float, wrapped: float) -> None:
        """Raises if an unknown wrapper has changed the reward, and all rewards so far were equal.

        One pair of values, such as -1 and -2, cannot show whether the wrapper scales or adds.
        """
        if raw and not np.isclose(self._slope * raw + self._offset, wrapped):
            raise InputError(
                f"A wrapper turns the reward {raw:g} into {wrapped:g}, and hindsight cannot tell "
                "how the wrapper would change the reward for a success. Make the wrapper a "
                f"gymnasium.RewardWrapper, or give it a {_REWARD} method."
            )

    def judge(self, ages: NDArray[np.int64], achieved: Any, goals: Any) -> Verdict:
        nothing = [np.nan, False, {}]
        notes = [self._notes.get(self._steps - 1 - age, nothing) for age in ages.tolist()]
        unclipped, succeeded, infos = zip(*notes, strict=True)
        shape = goals.shape[:2]
        pairs = np.concatenate([achieved] * len(goals)), np.concatenate(list(goals))
        reward = self._compute(_REWARD, *pairs, infos * len(goals)).reshape(shape)
        terminated = np.zeros(shape, bool)
        if self.knows_ends:
            terminated = self._compute(_TERMINATED, *pairs, infos * len(goals)).reshape(shape) != 0
        return Verdict(
            reward=self._slope * reward + self._offset,
            terminated=terminated,
            unclipped=np.array(unclipped),
            succeeded=np.array(succeeded),
        )

    def state_dict(self) -> dict[str, Any]:
        return {
            "steps": self._steps,
            "notes": self._notes,
            "keeps_infos": self._keeps_infos,
            "checked": self._checked,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._steps, self._keeps_infos = state["steps"], state["keeps_infos"]
        self._notes, self._checked = state["notes"], state["checked"]

    def _try_methods(self, achieved: Any, desired: Any) -> bool:
        """Notes whether the methods read `info`. Returns whether `compute_terminated` works."""
        works = {}
        for name in filter(partial(find_method, self._env), (_REWARD, _TERMINATED)):
            method, info = without_effects(find_method(self._env, name)), _WatchedInfo()
            try:
                for goal in (desired, achieved):
                    method(achieved.copy(), goal.copy(), info)
                works[name] = True
            except Exception as error:  # GoalEnv's own compute_terminated is abstract
                works[name] = info.was_read
                if name == _REWARD and not info.was_read:
                    raise _failure(name, error) from error
            self._keeps_infos |= info.was_read
        return works.get(_TERMINATED, False)

    def _compute(self, name: str, achieved: Any, desired: Any, infos: Sequence[Any]) -> Floats:
        """Calls the goal method `name`, and returns `[N]`. `infos` are the copies from `note`."""
        method, watched = without_effects(find_method(self._env, name)), _WatchedInfo()

        def one_by_one(rows: Sequence[int]) -> Floats:
            try:
                values = [
                    method(achieved[row].copy(), desired[row].copy(), info_of(row)) for row in rows
                ]
                return np.array(values, np.float64).reshape(len(rows))
            except Exception as error:
                raise _failure(name, error) from error
            finally:
                if watched.was_read and not self._keeps_infos:
                    raise _unexpected_read(name)

        def info_of(row: int) -> dict[str, Any]:
            return {k: rebuilt(x) for k, x in infos[row].items()} if infos[row] else watched

        count, checked = len(achieved), self._checked[name]
        if checked is None or self._keeps_infos:
            return one_by_one(range(count))
        at_once = np.zeros(0)
        with suppress(Exception):
            all_infos = np.full(count, watched, object)
            at_once = np.asarray(method(achieved.copy(), desired.copy(), all_infos), np.float64)
        # Even after `_CHECKED_ROWS` rows have matched, one row of each batch is still checked.
        rows = range(count) if checked < _CHECKED_ROWS else [checked % count]
        values = one_by_one(rows)
        if at_once.shape != (count,) or not np.allclose(at_once[rows], values, atol=1e-6):
            self._checked[name] = None
            return values if len(rows) == count else one_by_one(range(count))
        self._checked[name] = checked + len(rows)
        return values if len(rows) == count else at_once


def _failure(name: str, error: Exception) -> InputError:
    return InputError(
        f"The environment's {name} failed for a relabelled goal: {describe(error)}. The method "
        "must compute one number from the two goals and the step's info. Replay keeps only the "
        "numbers, strings and small arrays of that info."
    )


def _unexpected_read(name: str) -> InputError:
    return InputError(
        f"The environment's {name} reads its info only in some calls. It did not in the trial "
        "calls at the run's start, so replay has not stored the steps' infos, and relabelling "
        "would be wrong. Make the method read info in every call, for example with "
        "`info = info.copy()` as its first line, and start a new run."
    )


def _plain_entries(info: Mapping[str, Any]) -> dict[str, Any]:
    entries = {}
    for key, value in info.items():
        with suppress(NotPlain, TooLarge):
            entries[key] = plain_copy(value, SMALL)
    return entries


def _require_same_goals(slot: Slot, method: str) -> None:
    """Raises if a wrapper changes the goals, which `method` would then get in the wrong units."""
    owner = find_layer(slot.env, method)
    outer, inner = (slot.memory.first_observations.get(id(x)) for x in (slot.env, owner))
    outer = split_mask(outer)[0]
    if not (isinstance(inner, Mapping) and isinstance(outer, Mapping)):
        return
    for key in (ACHIEVED, DESIRED):
        if key in inner and not (
            np.size(inner[key]) == np.size(outer[key])
            and np.allclose(np.ravel(inner[key]), np.ravel(outer[key]), rtol=1e-3)
        ):
            raise InputError(
                f"A wrapper changes {key!r}, so {type(owner).__name__}.{method} would be given "
                f"goals in other units than its own. Give that wrapper a {method}; or to scale "
                "the goals, use TrainerConfig.normalize_observations."
            )


def _reward_scaling(env: Any, owner: Any) -> tuple[float, float]:
    """Returns the slope and offset that the reward wrappers around `owner` apply to a reward."""
    outside = list(layers(env))[: -len(list(layers(owner)))]
    probes = np.array([0.0, 1.0, -1.0, 0.25, 100.0, -100.0])
    values = probes
    for layer in reversed(outside):
        if isinstance(layer, gymnasium.RewardWrapper):
            change = without_effects(layer.reward)
            values = np.array([float(change(value)) for value in values])
        is_linear = np.allclose(values, values[0] + (values[1] - values[0]) * probes, rtol=1e-5)
        if isinstance(layer, NormalizeReward) or not is_linear:
            raise InputError(
                f"{type(layer).__name__} changes rewards in a way that {_REWARD} does not know of, "
                f"and that hindsight cannot apply to a new goal. Give the wrapper a {_REWARD}; or "
                "use create_environment.reward_clip or TrainerConfig.normalize_rewards instead."
            )
    return float(values[1] - values[0]), float(values[0])
