"""Runs a worker's slots in batched simulators, which take and return tensors on its device."""

import math
import operator
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import cache, reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from torch import Tensor

from alf_ddp.common.attribute_changes import AttributeTracker, Changes
from alf_ddp.common.device_copies import fetch, send
from alf_ddp.common.nests import joined, map_tensors, tensors_in
from alf_ddp.common.randomness import Noise, SlotNoise, derive_seed, seed_global_generators
from alf_ddp.common.stopwatch import ENVIRONMENT, stopwatch
from alf_ddp.common.tensor_trees import read_tensors
from alf_ddp.common.torch_internals import tree_leaves
from alf_ddp.distributed.summaries import Entry, combined
from alf_ddp.environments.action_masks import NO_LEGAL_ACTION, mention_unused_mask
from alf_ddp.environments.actions import ActionLimits, any_legal_action
from alf_ddp.environments.backends.interface import Episode, MethodCall
from alf_ddp.environments.backends.memory import State, track_environment
from alf_ddp.environments.backends.simulator import Simulator
from alf_ddp.environments.checks import boundary
from alf_ddp.environments.checks.boundary import Misfit
from alf_ddp.environments.environment import Environment, not_finite_action
from alf_ddp.environments.nested_spaces import (
    Path,
    build_nest,
    is_mask_path,
    leaf_at,
    leaves,
    part_name,
    split_mask,
)
from alf_ddp.environments.recipe import EnvironmentRecipe, refuse_settings_of_games
from alf_ddp.environments.time_step import TimeStep
from alf_ddp.recording.tape import current_tape, writing_state

_ACTION_FAULT = -1  # the code for a non-finite action; `_faults` gives the other codes


class _Facts(NamedTuple):
    """The values that a step logs for the CPU to read later, each `[..., B]`.

    They are the first rows of a tensor `[facts, B]`. A row for each of `info_keys` follows them.
    """

    fault: Any
    done: Any
    episode_return: Any
    length: Any


def open_environment(recipe: EnvironmentRecipe, *args: Any, **options: Any) -> Environment:
    return (BatchedEnvironment if recipe.batched else Environment)(recipe, *args, **options)


class BatchedEnvironment(Environment):
    """An `Environment` whose slots run in batched simulators.

    A step never waits for the device. It only logs its `_Facts`, and finished episodes are read
    from that log when `take_episodes` asks for them.

    In a run with fixed blocks, each block has a simulator of its own, so that the block computes
    the same results on any worker. Otherwise the worker has a single simulator.
    """

    def _open(self, seed: int, **options: Any) -> None:
        refuse_settings_of_games(self._recipe)
        self._seed, self._is_training = seed, options["evaluation"] is None
        self._noise = SlotNoise(seed, "simulator", self.slots)
        # The return and the length of each slot's current episode so far, `[2, B]`.
        self._totals = torch.zeros(2, len(self.slots), dtype=torch.float64, device=self.device)
        self._simulators = [self._open_simulator(slots) for slots in self._blocks]
        first = self._simulators[0]
        self.recordable_simulators = [
            part
            for each in self._simulators
            if each.in_place
            for part in (*each.layers, *each.in_place.modules)
        ]
        self.is_robot = first.is_robot
        self.observation_space = first.observation_space
        self.action_space = space = first.action_space
        self.frame_stack = 1
        self._limits = ActionLimits(space).to(self.device)
        self._action_parts = dict(leaves(space))
        self._parts = dict(leaves(self.observation_space))
        self._ranges = {
            path: [send(np.array(limit, np.int64), self.device) for limit in limits]
            for path, leaf in self._parts.items()
            if (limits := boundary.category_range(leaf))
        }
        # Each entry has the facts of `T` steps, `[T, facts, B]`, after the number of the last one.
        self._log: list[tuple[int, Tensor]] = []
        self._trackers = [list(map(track_environment, each.layers)) for each in self._simulators]
        self._is_set_up = self._is_closed = False
        # An episode that is staggered, or that resumes midway, is incomplete and is not reported.
        # This array has the step at which each slot began such an episode, or -1.
        self._unreported_start = np.full(len(self.slots), -1)
        self._saved_attributes: list[Changes] = []

    def _open_simulator(self, slots: range) -> Simulator:
        start = slots.start - self.slots.start
        # The worker has already seeded the global generators in this way for its first block.
        if start:
            seed_global_generators(self._seed, "environments", slots.start)
        return Simulator(
            recipe=self._recipe,
            slots=slots,
            rows=slice(start, start + len(slots)),
            device=self.device,
            dtype=self.dtype,
            find_noise=self._find_noise,
            find_step=lambda: int(self._totals[1, start]),
        )

    def _find_noise(self) -> Noise:
        self._noise.step = self.steps
        return self._noise

    def reset(self) -> TimeStep:
        first = self._reset()
        if self._recipe.stagger_episodes and self._is_training:
            noise = SlotNoise(self._seed, "stagger", self.slots, self.steps)
            fractions = torch.from_numpy(noise.draw("uniform", (len(self.slots),)))
            for simulator in self._simulators:
                simulator.stagger(fractions[simulator.rows])
            self._unreported_start[:] = self.steps
        self._prepare()
        return first

    def _reset(self) -> TimeStep:
        observations = []
        for simulator in self._simulators:
            seeds = [
                derive_seed(self._seed, "batch", x, self.steps, bits=31) for x in simulator.slots
            ]
            observation, info = simulator.reset(seeds)
            observations.append(observation)
            if self._is_training and simulator.slots[0] == self.steps == 0:
                mention_unused_mask(simulator.layers[0], self.observation_space, info)
        for tracker in () if self._is_set_up else self._all_trackers():
            tracker.restart()  # what the first reset changes is set-up, and not state
        self._is_set_up = True
        self._observation = joined(observations)
        self._refuse(fetch(self._faults(self._observation)), None, self._observation)
        no = torch.zeros(len(self.slots), dtype=torch.bool, device=self.device)
        return TimeStep(self._observation, no.to(self.dtype), no, no, ~no, self._observation)

    def _prepare(self) -> None:
        if not self.recordable_simulators:
            return
        action = any_legal_action(
            space=self.action_space,
            rows=len(self.slots),
            mask=split_mask(self._observation)[1],
            device=self.device,
            dtype=self.dtype,
        )
        for simulator in self._simulators:
            simulator.prepare(_own_rows(self._valid(action)[0], simulator.rows))

    def _all_trackers(self) -> Iterator[AttributeTracker]:
        return (tracker for trackers in self._trackers for tracker in trackers)

    # Saving and restoring.

    def state_dict(self) -> list[Any]:
        """Returns an entry for each slot.

        The whole state of a recordable simulator is stored in the entry of its first slot. All
        other entries are None.
        """
        states: list[Any] = [None] * len(self.slots)
        for simulator, trackers in zip(self._simulators, self._trackers, strict=True):
            if simulator.in_place and simulator.in_place.can_be_saved:
                tensors = {"own": simulator.in_place.state_dict(), "rows": self._rows_of(simulator)}
                states[simulator.rows.start] = {
                    "attributes": [_without_arrays(tracker.changes()) for tracker in trackers],
                    **map_tensors(lambda x: x.detach().cpu().contiguous(), tensors),
                }
        return states

    def _rows_of(self, simulator: Simulator) -> list[Tensor]:
        """Returns views of the simulator's rows of `_totals` and of the latest observation."""
        return [x[simulator.rows] for x in (self._totals.T, *tensors_in(self._observation))]

    def workers_state(self) -> State:
        return {"attributes": [tracker.changes() for tracker in self._trackers[0]]}

    def set_workers_state(self, state: State, is_own: bool) -> None:
        # A saved array may have a row for each environment of the simulator that it came from. So
        # arrays are loaded only into a single simulator that has the same slots.
        fits = is_own and len(self._simulators) == 1
        self._saved_attributes = [
            changes if fits else _without_arrays(changes) for changes in state.get("attributes", ())
        ]

    def restore(self, states: Sequence[Any]) -> tuple[TimeStep, NDArray[np.bool_]]:
        if self.calls or any(self._saved_attributes):
            self._reset()  # the calls and the attributes may need what a reset sets up
        failed = None if self.slots.start else set[str]()
        for simulator, trackers in zip(self._simulators, self._trackers, strict=True):
            for call in self.calls:
                call.make_again(simulator.layers, failed)
            for tracker, changes in zip(trackers, self._saved_attributes, strict=False):
                tracker.load(changes, device=self.device)
        first, is_new = self.reset(), np.ones(len(self.slots), bool)
        for simulator, trackers in zip(self._simulators, self._trackers, strict=True):
            if not self.has_new_task and (state := states[simulator.rows.start]):
                is_new[simulator.rows] = not self._load(simulator, trackers, read_tensors(state))
        # Without a `reset`, the restored attributes have left the simulator in mid-episode.
        if not self._simulators[0].can_reset:
            self._unreported_start[:] = self.steps
        self._unreported_start[~is_new] = 0 if self._recipe.stagger_episodes else -1
        return first, is_new

    def _load(
        self, simulator: Simulator, trackers: Sequence[AttributeTracker], state: State
    ) -> bool:
        """Loads a simulator's state. Returns False if it was saved for other slots or tensors."""
        own = {path: torch.as_tensor(value) for path, value in state["own"].items()}
        saved, rows = list(map(torch.as_tensor, state["rows"])), self._rows_of(simulator)
        has_same_rows = [x.shape for x in saved] == [x.shape for x in rows]
        if not (has_same_rows and simulator.in_place and simulator.in_place.fits(own)):
            return False
        for tracker, changes in zip(trackers, state["attributes"], strict=True):
            tracker.load(changes, device=self.device)
        simulator.in_place.load_state_dict(own)
        for tensor, values in zip(rows, saved, strict=True):
            tensor.copy_(values)
        return True

    # Stepping.

    def step(self, action: Any) -> TimeStep:
        phase = stopwatch.switch(ENVIRONMENT)
        time_step, facts, summaries = self.advance(action, self._observation)
        if summaries:
            self.report(summaries)
        self.count_step()
        self.note_steps(facts[None], time_step)
        stopwatch.switch(phase)
        return time_step

    def advance(self, action: Any, before: Any) -> tuple[TimeStep, Tensor, tuple[Entry, ...]]:
        """Runs the part of a step that can be recorded. Call `count_step` and `note_steps` next.

        Args:
            before: the observation on which `action` was chosen.

        Returns:
            The time step.
            The step's `_Facts`, as one tensor `[facts, B]`.
            The summaries that the simulators have logged.
        """
        action, is_unsent = self._valid(map_tensors(Tensor.detach, action))
        if len(self._simulators) == 1:
            results = [self._simulators[0].step(action, before)]
        else:
            results = [x.step(*_own_rows((action, before), x.rows)) for x in self._simulators]
        outcome = joined([outcome for outcome, _ in results])
        summaries = combined(each for _, logged in results for each in logged)
        observation, following, reward, terminated, truncated, reported = outcome
        faults = self._faults(observation, following, reward=reward)
        if is_unsent is not None:
            faults.masked_fill_(is_unsent, _ACTION_FAULT)
        totals = self._totals + torch.stack([reward, torch.ones_like(reward)])
        if self._checks_at_once() and faults.any():
            self._refuse(faults.numpy(), totals[1], observation, following, reward=reward)
        done = terminated | truncated
        with writing_state():
            self._totals.copy_(totals.masked_fill(done, 0))
        facts = [*_Facts(faults.double(), done.double(), *totals), *reported]
        time_step = TimeStep(
            observation=observation,
            reward=self.learned_reward(reward),
            terminated=terminated,
            truncated=truncated,
            is_first=done,
            next_observation=following,
        )
        return time_step, torch.stack(facts), summaries

    def note_steps(self, facts: Tensor, latest: TimeStep) -> None:
        """Logs the facts, `[T, facts, B]`, of the last `T` steps that `count_step` has counted."""
        self._latest, self._observation = latest, latest.observation
        self._log.append((self.steps, facts))
        if self._is_on_host:
            self._read_log()

    def _checks_at_once(self) -> bool:
        """Returns whether to check each step at once. On a GPU that would make every step wait."""
        return self._is_on_host and not current_tape()

    def _valid(self, action: Any) -> tuple[Any, Tensor | None]:
        """Returns the action for the simulator, and a mask `[B]` of non-finite rows or None."""
        action, is_unsent = self._limits(action), None
        boxes = [
            leaf_at(action, path)
            for path, leaf in self._action_parts.items()
            if isinstance(leaf, spaces.Box)
        ]
        if boxes and self._checks_at_once():
            if not all(part.isfinite().all() for part in boxes):
                raise not_finite_action(self.steps + 1)
        elif boxes:
            finite_rows = []

            def finite_part(path: Path, leaf: spaces.Space[Any]) -> Tensor:
                part: Tensor = leaf_at(action, path)
                if not isinstance(leaf, spaces.Box):
                    return part
                is_finite = part.isfinite()
                finite_rows.append(is_finite.reshape(len(part), -1).all(1))
                return torch.where(is_finite, part, 0)

            harmless = build_nest(self.action_space, finite_part)
            action = self._limits(harmless, counts_from_zero=True)
            is_unsent = ~reduce(operator.and_, finite_rows)

        def in_declared_type(path: Path, leaf: spaces.Space[Any]) -> Any:
            return leaf_at(action, path).to(_torch_type(leaf.dtype))

        return build_nest(self.action_space, in_declared_type), is_unsent

    def latest_on_host(self) -> TimeStep:
        return self.on_host(self._latest)

    def on_host(self, steps: TimeStep) -> TimeStep:
        """Copies rewards and flags, but no observations, to the CPU. This waits for the device."""
        facts = torch.stack([each.to(self.dtype) for each in steps[1:5]])
        reward, *flags = torch.from_numpy(fetch(facts))
        terminated, truncated, is_first = map(Tensor.bool, flags)
        return TimeStep(None, reward, terminated, truncated, is_first, None)

    def take_episodes(self) -> list[tuple[int, Episode]]:
        self._read_log()
        return super().take_episodes()

    def _read_log(self) -> None:
        """Raises for any fault in the steps since the last call, and notes their episodes."""
        if not (log := self._log):
            return
        self._log, steps = [], fetch(joined([facts for _, facts in log]))
        first_step, count = log[-1][0] - len(steps) + 1, len(_Facts._fields)
        facts = _Facts(*steps.swapaxes(0, 1)[:count])
        for time in facts.fault.nonzero()[0][:1].tolist():
            if (facts.fault[time] == _ACTION_FAULT).any():
                raise not_finite_action(first_step + time)
            self._refuse(facts.fault[time], facts.length[time])
        flag_keys = set[str]().union(*(each.flag_keys for each in self._simulators))
        times, rows = facts.done.nonzero()
        for time, row, values in zip(
            times.tolist(), rows.tolist(), steps[times, :, rows].tolist(), strict=True
        ):
            pairs = zip(self._recipe.info_keys, values[count:], strict=True)
            info = {
                key: bool(x) if key in flag_keys else x for key, x in pairs if not math.isnan(x)
            }
            own = _Facts(*values[:count])
            if first_step + time - own.length == self._unreported_start[row]:
                continue
            episode = Episode(self.slots[row], own.episode_return, int(own.length), info)
            self._episodes.append(((first_step + time) * self.total_slots, episode))

    def close(self) -> None:
        is_open, self._is_closed = not self._is_closed, True
        with ExitStack() as stack:
            for simulator in self._simulators if is_open else ():
                stack.callback(simulator.close)

    def _call(self, call: MethodCall) -> list[Any]:
        return [simulator.call(call) for simulator in self._simulators]

    def _faults(self, *observations: Any, reward: Tensor | None = None) -> Tensor:
        """Returns a fault code for each slot, `[B]`, which is 0 if the slot's values are valid.

        The codes from 1 on stand for the parts of the observation, and the code after those stands
        for the reward. A fault is a float that is not finite, a category out of range, or an action
        mask that allows no action.
        """
        faults = torch.zeros(len(self.slots), dtype=torch.long, device=self.device)
        if reward is not None:
            faults.masked_fill_(~reward.isfinite(), len(self._parts) + 1)
        for number, path in enumerate(self._parts, 1):
            for values in (leaf_at(each, path) for each in observations):
                if limits := self._ranges.get(path):
                    wrong = values.long().clamp(*limits) != values
                elif is_mask_path(path):
                    wrong = ~values.any(-1)
                elif values.is_floating_point():
                    wrong = ~values.isfinite()
                else:
                    continue
                faults.masked_fill_(wrong.reshape(len(faults), -1).any(1), number)
        return faults

    def _refuse(
        self, faults: Any, lengths: Any, *observations: Any, reward: Tensor | None = None
    ) -> None:
        """Raises an error for the first slot whose code in `faults`, `[B]`, is not 0.

        The message shows the faulty value if `observations` or `reward` holds it.

        Args:
            lengths: `[B]`, the length of each episode including this step, or None for a reset.
        """
        for row in faults.nonzero()[0][:1].tolist():
            path = [*self._parts, None][int(faults[row]) - 1]
            name = "the reward" if path is None else part_name(path)
            try:
                if path and is_mask_path(path):
                    raise Misfit(NO_LEGAL_ACTION)
                for each in observations:
                    one = map_tensors(lambda x, row=row: fetch(x[row]), each)  # type: ignore[misc]
                    boundary.clean_observation(one, self.observation_space)
                if reward is not None:
                    boundary.clean_reward(reward[row].item())
                raise Misfit(f"{name} is not finite, or is out of its declared range")
            except Misfit as misfit:
                step = 0 if lengths is None else int(lengths[row])
                raise boundary.refusal(misfit, self.slots[row], step) from None


@cache
def _torch_type(dtype: Any) -> torch.dtype:
    return torch.from_numpy(np.zeros(0, dtype)).dtype


def _own_rows(nest: Any, rows: slice) -> Any:
    return map_tensors(lambda x: x[rows].clone(), nest)


def _without_arrays(changes: Changes) -> Changes:
    def holds_arrays(change: Any) -> bool:
        return any(isinstance(leaf, np.ndarray) and leaf.ndim for leaf in tree_leaves(change))

    return {path: change for path, change in changes.items() if not holds_arrays(change)}
