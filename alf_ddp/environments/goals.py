"""Asks environments with Gymnasium-Robotics' goal interface about goals that they did not set."""

from functools import partial
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import NDArray

from alf_ddp.environments.environment import Environment
from alf_ddp.environments.nests import own_path, own_space
from alf_ddp.environments.slots import Question
from alf_ddp.environments.wrapper_state import find_method
from alf_ddp.errors import InputError, describe

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
SUCCESS_KEYS = "is_success", "success"  # of `info`, in Fetch's tasks and in the mazes

_REWARD, _TERMINATED = "compute_reward", "compute_terminated"
_NEED = "TrainerConfig.her_proportion needs"


class Goals:
    """The methods of each slot's own environment, which has been reset. Goals are `[N, ...]`.

    Attributes:
        achieved, desired: the paths of the two goals in an observation.
        knows_ends: the environment has `compute_terminated`.
    """

    def __init__(self, environment: Environment) -> None:
        space, self._environment = environment.observation_space, environment
        self._space = _goal_space(own_space(space))
        self.achieved, self.desired = own_path(space, ACHIEVED), own_path(space, DESIRED)
        self._takes_batches = environment.ask(
            [partial(_probe, self._space)] * len(environment.slots)
        )[0]
        self.knows_ends = _TERMINATED in self._takes_batches

    def reward(self, rows: NDArray[np.int64], achieved: Any, desired: Any) -> NDArray[np.float64]:
        """`[N]`, clipped and scaled. `rows` says which slot each pair belongs to."""
        return self._environment.learned_reward(self._ask(_REWARD, rows, achieved, desired))

    def terminated(self, rows: NDArray[np.int64], achieved: Any, desired: Any) -> NDArray[np.bool_]:
        return self._ask(_TERMINATED, rows, achieved, desired) != 0

    def _ask(self, name: str, rows: NDArray[np.int64], *goals: Any) -> NDArray[np.float64]:
        order, counts = rows.argsort(kind="stable"), np.bincount(rows)
        achieved, desired = (each[order].astype(self._space.dtype, copy=False) for each in goals)
        questions: list[Question | None] = [None] * len(self._environment.slots)
        for row, (count, stop) in enumerate(
            zip(counts.tolist(), counts.cumsum().tolist(), strict=True)
        ):
            if count:
                own = achieved[stop - count : stop], desired[stop - count : stop]
                questions[row] = partial(_compute, name, self._takes_batches[name], *own)
        values = np.empty(len(rows))
        if len(rows):
            answers = self._environment.ask(questions)
            values[order] = np.concatenate([each for each in answers if each is not None])
        return values


def _goal_space(space: Space[Any]) -> Space[Any]:
    parts = space.spaces if isinstance(space, spaces.Dict) else {}
    if not {ACHIEVED, DESIRED} <= parts.keys():
        raise InputError(
            f"{_NEED} a Dict observation with the keys {ACHIEVED!r} and {DESIRED!r}. Use an "
            "environment with goals, and no wrapper that flattens them; or set it to 0."
        )
    if parts[ACHIEVED].shape is None or parts[ACHIEVED].shape != parts[DESIRED].shape:
        raise InputError(f"{_NEED} {ACHIEVED!r} and {DESIRED!r} to be arrays of one shape.")
    return parts[DESIRED]


def _probe(space: Any, env: Any) -> dict[str, bool]:
    """For each method that it has, whether that takes a batch. PointMaze's two differ in that."""
    if not find_method(env, _REWARD):
        raise InputError(
            f"{_NEED} the environment's method {_REWARD}(achieved_goal, desired_goal, info). "
            "Define it, or set it to 0."
        )
    rows = 2 + max(space.shape, default=0)  # so that no other axis can pass for the batch
    goals = np.full((rows, *space.shape), getattr(space, "start", 0), space.dtype)
    found = {}
    for name in filter(partial(find_method, env), (_REWARD, _TERMINATED)):
        try:
            found[name] = _compute(name, True, goals, goals, env).shape == (rows,)
        except InputError:
            found[name] = False
        if not found[name]:
            try:
                _compute(name, False, goals[:1], goals[:1], env)
            except InputError:
                if name == _REWARD:
                    raise
                del found[name]  # GoalEnv's own is abstract
    return found


def _compute(name: str, at_once: bool, achieved: Any, desired: Any, env: Any) -> NDArray[Any]:
    method = find_method(env, name)
    try:
        if at_once:
            return np.asarray(method(achieved, desired, np.full(len(achieved), {})), np.float64)
        pairs = zip(achieved, desired, strict=True)
        return np.array([method(*pair, {}) for pair in pairs], np.float64).reshape(len(achieved))
    except Exception as error:
        raise InputError(
            f"The environment's {name} failed for a relabelled goal: {describe(error)}. It must "
            "give one number from the two goals alone, since replay keeps no info."
        ) from error
