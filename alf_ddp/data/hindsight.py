"""Hindsight experience replay (Andrychowicz et al., 2017).

A sampled step is relabelled with a goal that the agent really reached later in the same episode.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from alf_ddp.common.device_copies import fetch, send
from alf_ddp.common.tensor_trees import read_tensors
from alf_ddp.data.frames import Indices
from alf_ddp.data.records import Transitions
from alf_ddp.data.replay import Replay
from alf_ddp.data.returns import n_step_returns
from alf_ddp.distributed.collectives import all_max
from alf_ddp.environments.environment import Environment
from alf_ddp.environments.goals import Floats, Goals, Verdict
from alf_ddp.environments.nested_spaces import leaf_at
from alf_ddp.errors import InputError

_OPEN = np.iinfo(np.int64).max
# To rule out that rewards differ by chance, the checks of the rewards need `_ENOUGH_STEPS` steps on
# each side of a comparison. A bonus that no other step has had needs only `_ENOUGH_SUCCESSES`.
_ENOUGH_STEPS = 8
_ENOUGH_SUCCESSES = 3
_KEPT_STEPS = 1024


class Hindsight:
    """Gives new goals to a `proportion` of the sampled sequences.

    Relabelling changes only what depends on the goal. A step's reward changes by the difference
    between `compute_reward` for the new goal and for the old goal. So a penalty for a crash stays
    in the reward, and an episode that ended with a fall still ends there.

    An environment without `compute_terminated` does not say whether reaching the goal ends an
    episode, so this class infers that from the real steps. A step's *shortfall* is how much more
    reward the step would have earned if it had been exactly at its goal. A relabelled step ends its
    episode if both of these hold:

    - A real success with at least that shortfall has ended its episode.
    - No episode has continued after a real step with at most that shortfall.
    """

    def __init__(self, environment: Environment, replay: Replay, proportion: float) -> None:
        self._goals = Goals(environment, capacity=replay.capacity)
        self._environment, self._replay, self._proportion = environment, replay, proportion
        self._rows = np.arange(len(environment.slots))
        # For each stored step, the time of the last step of its episode, or `_OPEN` if that episode
        # has not ended yet.
        self._ends = np.empty((len(self._rows), replay.capacity), np.int64)
        self._steps = 0  # the number of steps that `_ends` covers
        self._open_from = [0] * len(self._rows)
        # `_ends_up_to` is the largest shortfall of a success that ended its episode.
        # `_goes_on_from` is the smallest shortfall of a step after which the episode continued.
        # Both cover the first `_studied_steps` steps of all workers' slots.
        self._ends_up_to, self._goes_on_from, self._studied_steps = -math.inf, math.inf, 0
        # The sampled steps that came closest to their goals. They are kept across minibatches,
        # because successes may be too rare to show in a single one. The columns are a key that
        # identifies the step, the result of `compute_reward`, and the rest of the reward.
        self._best_steps = np.zeros((0, 3))

    def state_dict(self) -> list[dict[str, Any]]:
        """Returns a list with one entry for each of this worker's slots."""
        successes = [self._ends_up_to, self._goes_on_from, self._studied_steps]
        return [{"judge": judge, "successes": successes} for judge in self._goals.state_dict()]

    def load_state_dict(self, slots: Sequence[dict[str, Any]]) -> None:
        self._goals.load_state_dict([read_tensors(slot["judge"]) for slot in slots])
        self._ends_up_to, self._goes_on_from, self._studied_steps = slots[0]["successes"]

    def study_new_steps(self) -> None:
        """Learns from the new steps whether a success ends an episode. Every worker calls this."""
        if self._goals.knows_ends:
            return
        replay = self._replay
        oldest = replay.sequence_starts(self._rows, 1)[0]
        new = np.arange(max(self._studied_steps, oldest.min()), replay.steps)
        rows, places = np.nonzero(new >= oldest[:, None])
        times = new[places]
        verdict = self._judge(rows, times, new_goals=None)
        shortfall = np.abs(verdict.reward[-1] - verdict.reward[0])
        ended = replay.outcomes(rows, times)[1]
        ends_up_to = shortfall[ended & (verdict.succeeded | (shortfall == 0))]
        limits = [
            ends_up_to.max(initial=self._ends_up_to),
            -shortfall[~ended].min(initial=self._goes_on_from),
        ]
        limits = all_max(torch.tensor(limits, dtype=torch.float64), "the successes").tolist()
        self._ends_up_to, self._goes_on_from = limits[0], -limits[1]
        self._studied_steps = replay.steps

    def relabelled(
        self,
        batches: Iterable[Transitions],
        rows: Indices,
        starts: Indices,
        uniform: NDArray[np.float64],
        n_step: int,
        gamma: float,
    ) -> Iterator[Transitions]:
        """Relabels `batches` in place, and yields them one by one.

        The steps of a sequence that belong to the same episode get the same new goal. That goal is
        the achieved goal after the last of those steps, or after a later step of the episode.

        Args:
            rows, starts: `[N]`, the slot and the start time of each sequence, over all `batches`.
            uniform: `[1 + T, N]`, random numbers between 0 and 1. The first row chooses the
                sequences to relabel, and the other rows choose their goals.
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
        """Returns the reward and discount, `[T, N]`, that the steps would have with `goals`."""
        replay = self._replay
        ahead = replay.following_times(rows, times, n_step)
        stored, ended, cut = replay.outcomes(rows, ahead)
        all_rows, all_times = np.broadcast_to(rows, ahead.shape).ravel(), ahead.ravel()
        new_goals = np.broadcast_to(goals, (n_step, *goals.shape))
        verdict = self._judge(all_rows, all_times, new_goals.reshape(ahead.size, *goals.shape[2:]))
        rest = self._rest_of_reward(stored.ravel(), verdict, all_rows + len(self._rows) * all_times)
        reward = self._environment.learned_reward(verdict.reward[1] + rest)
        at_goal = verdict.terminated
        if not self._goals.knows_ends:
            shortfall = np.abs(verdict.reward[-1] - verdict.reward[:2])
            at_goal = (shortfall <= self._ends_up_to) & (shortfall < self._goes_on_from)
        # An end that the old goal does not explain, such as a fall, holds for any goal.
        terminated = at_goal[1] | (ended.ravel() & ~at_goal[0])
        reward = reward.astype(stored.dtype).reshape(cut.shape)
        return n_step_returns(reward, terminated.reshape(cut.shape), cut, gamma)[:2]

    def _judge(self, rows: Indices, times: Indices, new_goals: NDArray[Any] | None) -> Verdict:
        """Asks the environments to evaluate `N` stored steps, each with up to three goals.

        The verdict's rows are for the step's original goal, then for `new_goals` if given, and last
        for the goal that the step achieved. That last row serves to compute shortfalls, so it is
        present only if the environment has no `compute_terminated`.
        """
        replay, judge = self._replay, self._goals
        achieved = fetch(replay.observed(judge.achieved, rows, times, is_next=True))
        goals = [fetch(replay.observed(judge.desired, rows, times, is_next=False))]
        if new_goals is not None:
            goals.append(new_goals)
        if not judge.knows_ends:
            goals.append(achieved)
        return judge.judge(rows, replay.steps - 1 - times, achieved, np.stack(goals))

    def _rest_of_reward(self, stored: NDArray[Any], verdict: Verdict, keys: Indices) -> Floats:
        """Returns the part of each step's reward that does not come from `compute_reward`, `[N]`.

        A step may occur several times among the `N`, and then has the same value in `keys`.
        """
        own = stored.astype(np.float64) / self._environment.reward_scale
        own = np.where(np.isnan(verdict.unclipped), own, verdict.unclipped)
        for_goal = verdict.reward[0]
        # The replay buffer may store rewards and goals with less precision than the environment
        # used, so a tiny difference counts as 0.
        rest = np.where(np.isclose(own, for_goal, rtol=1e-5, atol=1e-6), 0, own - for_goal)
        if rest.any():
            distinct = np.unique(keys, return_index=True)[1]
            self._refuse_dependence(np.stack([keys, for_goal, rest], 1)[distinct])
        return rest

    def _refuse_dependence(self, steps: Floats) -> None:
        """Raises if the part of the reward outside `compute_reward` depends on the goal.

        `steps` is `[N, 3]`, with the same columns as `_best_steps`.
        """
        both = np.concatenate([self._best_steps, steps])
        both = both[np.unique(both[:, 0], return_index=True)[1]]
        self._best_steps = both[np.argsort(-both[:, 1])[:_KEPT_STEPS]]
        if _is_linear(*steps.T[1:]) or _has_a_bonus(*self._best_steps.T[1:]):
            raise InputError(
                "The environment's rewards depend on the goal in a way that compute_reward does "
                "not tell: the environment's step, or a wrapper, scales them or adds a bonus at "
                "the goal. Hindsight replay cannot compute such a reward for a new goal. Move "
                "the scaling or the bonus into compute_reward."
            )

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


def _is_linear(for_goal: Floats, rest: Floats) -> bool:
    """Whether the rest of the rewards is a linear function of `compute_reward`."""
    usual = np.isclose(for_goal, np.median(for_goal))
    is_varied = (~usual).sum() >= _ENOUGH_STEPS and len(rest) >= 2 * _ENOUGH_STEPS
    return bool(
        is_varied and np.ptp(rest) > 1e-3 and abs(np.corrcoef(rest, for_goal)[0, 1]) > 0.9999
    )


def _has_a_bonus(for_goal: Floats, rest: Floats) -> bool:
    """Returns whether the steps closest to their goals have a clearly larger `rest` than others.

    Both arrays are `[N]`, and are sorted so that the largest `for_goal` comes first.
    """
    least_before = np.minimum.accumulate(rest)[:-1]
    most_after = np.maximum.accumulate(rest[::-1])[::-1][1:]
    is_jump = (least_before > most_after) & (for_goal[:-1] > for_goal[1:])
    for count in np.flatnonzero(is_jump) + 1:
        others = rest[count:]
        if count >= _ENOUGH_SUCCESSES and len(others) >= 2 * _ENOUGH_STEPS:
            spread = others.max() - np.median(others)
            if least_before[count - 1] - others.max() > spread + 1e-3:
                return True
    return False
