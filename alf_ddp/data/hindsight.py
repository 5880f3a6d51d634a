"""Hindsight replay (Andrychowicz et al., 2017): steps get goals that were reached later."""

import logging
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from alf_ddp.data.frames import Indices
from alf_ddp.data.records import Transitions
from alf_ddp.data.replay import Replay
from alf_ddp.data.returns import n_step_returns
from alf_ddp.environments.environment import Environment
from alf_ddp.environments.goals import DESIRED, Goals
from alf_ddp.environments.nests import leaf_at
from alf_ddp.transfers import fetch, send

_log = logging.getLogger(__name__)

_OPEN = np.iinfo(np.int64).max


class Hindsight:
    """Relabels a `proportion` of the sequences. All that it keeps follows from `replay`."""

    def __init__(self, environment: Environment, replay: Replay, proportion: float) -> None:
        self._goals, self._replay, self._proportion = Goals(environment), replay, proportion
        self._rows = np.arange(len(environment.slots))
        self._ends = np.empty((len(self._rows), replay.capacity), np.int64)  # of a step's episode
        self._steps = 0  # that `_ends` knows of
        self._open_from = [0] * len(self._rows)
        self._has_checked = environment.slots.start > 0  # one worker speaks for all

    def relabelled(
        self,
        batches: Iterable[Transitions],
        rows: Indices,
        starts: Indices,
        uniform: NDArray[np.float64],
        n_step: int,
        gamma: float,
    ) -> Iterator[Transitions]:
        """`batches`, changed in place. Their sequences together are those of `rows` and `starts`.

        The steps of one episode in a sequence share a goal: one that the last of them, or a later
        step of that episode, led to.

        Args:
            uniform: `[1 + T, N]`, to choose the sequences, and then their goals.
        """
        self._find_ends()
        replay, chosen = self._replay, np.flatnonzero(uniform[0] < self._proportion)
        rows, times = rows[chosen], starts[chosen] + np.arange(len(uniform) - 1)[:, None]
        ends = np.minimum(self._ends[rows, times % replay.capacity], replay.steps - 1)
        last = np.minimum(ends, times[-1])
        where = uniform[1 + last - times[0], chosen]
        goal_times = last + (where * (ends + 1 - last)).astype(np.int64)
        goals = replay.observed(self._goals.achieved, rows, goal_times, is_next=True)
        reward, discount = self._returns(rows, times, fetch(goals), n_step, gamma)
        first = stop = 0
        for batch in batches:
            start, stop = stop, stop + batch.done.shape[1]
            own = slice(first, first := int(chosen.searchsorted(stop)))
            columns = send(chosen[own] - start, replay.device)
            for observation in (batch.observation, batch.next_observation):
                desired = leaf_at(observation, self._goals.desired)
                desired.index_copy_(1, columns, goals[:, own].to(desired.dtype))
            for old, new in ((batch.reward, reward), (batch.discount, discount)):
                old.index_copy_(1, columns, send(new[:, own].copy(), replay.device, old.dtype))
            yield batch

    def _returns(
        self, rows: Indices, times: Indices, goals: NDArray[Any], n_step: int, gamma: float
    ) -> tuple[Any, Any]:
        """The reward and the discount, `[T, N]`, had the steps at `times` been after `goals`."""
        replay, judge = self._replay, self._goals
        ahead = replay.following_times(times, n_step)
        old_reward, ended, cut = replay.outcomes(rows, ahead)
        all_rows, all_times = np.broadcast_to(rows, ahead.shape).ravel(), ahead.ravel()
        achieved = fetch(replay.observed(judge.achieved, all_rows, all_times, is_next=True))
        desired = np.broadcast_to(goals, (n_step, *goals.shape)).reshape(achieved.shape)
        reward = judge.reward(all_rows, achieved, desired)

        def old_goals(some: Any) -> NDArray[Any]:
            return fetch(replay.observed(judge.desired, all_rows[some], all_times[some], False))

        if not self._has_checked:
            self._check(judge.reward(all_rows, achieved, old_goals(slice(None))), old_reward)
        # An end that the old goal does not explain, such as a fall, holds for any goal.
        some = np.flatnonzero(ended)
        of_ends = all_rows[some], achieved[some]
        if judge.knows_ends:
            terminated = judge.terminated(all_rows, achieved, desired)
            terminated[some] |= ~judge.terminated(*of_ends, old_goals(some))
        else:
            terminated, success = np.zeros(len(reward), bool), judge.reward(*of_ends, of_ends[1])
            was_reached = judge.reward(*of_ends, old_goals(some)) == success
            terminated[some] = ~was_reached | (reward[some] == success)
        new = reward.astype(old_reward.dtype).reshape(cut.shape), terminated.reshape(cut.shape)
        return n_step_returns(*new, cut, gamma)[:2]

    def _find_ends(self) -> None:
        replay, capacity = self._replay, self._replay.capacity
        times = np.arange(max(self._steps, replay.steps - capacity), replay.steps)
        self._ends[:, times % capacity], self._steps = _OPEN, replay.steps
        rows, places = np.nonzero(replay.done(self._rows[:, None], times))
        oldest = replay.sequence_starts(self._rows, 1)[0].tolist()
        for row, end in zip(rows.tolist(), times[places].tolist(), strict=True):
            first = max(self._open_from[row], oldest[row])
            self._ends[row, np.arange(first, end + 1) % capacity] = end
            self._open_from[row] = end + 1

    def _check(self, computed: NDArray[np.float64], stored: NDArray[Any]) -> None:
        self._has_checked = len(computed) > 0
        # Rounding may take a rare goal across a threshold.
        if (~np.isclose(computed, stored.ravel(), atol=1e-4)).sum() > 0.1 * len(computed):
            _log.warning(
                "compute_reward does not give the rewards of the environment's own steps, so "
                "relabelled steps are rewarded otherwise. Remove any wrapper that changes rewards "
                "or %r, or give it a compute_reward.",
                DESIRED,
            )
        if not self._goals.knows_ends:
            _log.info(
                "The environment has no compute_terminated that works from the two goals alone, so "
                "an episode does not end early where it reaches a relabelled goal."
            )
