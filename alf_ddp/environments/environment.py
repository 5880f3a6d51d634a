"""Presents a worker's slots to an algorithm: it takes action tensors, and returns `TimeStep`s."""

import copy
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from alf_ddp.common.device_copies import fetch, send_together
from alf_ddp.common.nests import map_leaves, map_tensors, tensors_in
from alf_ddp.common.randomness import derive_seed
from alf_ddp.common.stopwatch import ENVIRONMENT, stopwatch
from alf_ddp.common.torch_internals import tree_map
from alf_ddp.distributed.summaries import Entry
from alf_ddp.environments.actions import NotFiniteAction, ValidActions
from alf_ddp.environments.agents.adapter import GameSpace
from alf_ddp.environments.agents.roster import Roster
from alf_ddp.environments.backends.generators import unshared
from alf_ddp.environments.backends.interface import (
    CallableSlots,
    Episode,
    MethodCall,
    Question,
    Slots,
    Transition,
)
from alf_ddp.environments.backends.memory import State
from alf_ddp.environments.backends.overlapped_slots import OverlappedSlots
from alf_ddp.environments.backends.replayable import Slot
from alf_ddp.environments.recipe import EnvironmentRecipe, is_native_atari, open_slots
from alf_ddp.environments.time_step import TimeStep, map_fields
from alf_ddp.errors import InputError, TrainingError

_FLOATS = {torch.float32: np.float32, torch.float64: np.float64}
_CLOSE_SECONDS = 3


class Environment:
    """Steps a range of slots together.

    All state belongs to single slots, except for `steps`, `env_steps` and `calls`.

    Args:
        evaluation: None for training. For evaluation, the `wrapper_state` of the training.
        blocks: the range of slots of each of this worker's blocks, if the run has fixed blocks.

    Attributes:
        steps: the number of steps that each slot has taken.
        env_steps: the number of steps taken over all workers' slots.
        calls: every method call that was made through `call`. `restore` repeats these calls.
        roster: the agents, if each slot holds a PettingZoo game, and otherwise None. With a roster,
            the observation space and the action space come from `Roster.spaces`, and `Agents`
            splits each step among the groups.
        rows: the range of this worker's rows in a batch. Each slot is one row.
        total_rows: the number of rows over all workers.
        halves: with `overlap`, the two ranges of slots that can step separately. Otherwise empty.
        runs_users_code: True if a step may run the user's code in this process. Such code could
            change any state of the process.
        has_new_task: True if the environment has changed since the checkpoint was saved. The caller
            sets this attribute before `restore`.
        recordable_simulators: the objects that make up a batched environment, if that environment
            is `@recordable`.
        is_robot: True for a robot simulator. A process may be unable to create a second one.
        report: a function that receives the summaries that the environments log in a `step`.
    """

    def __init__(
        self,
        recipe: EnvironmentRecipe,
        seed: int,
        slots: range,
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.float32,
        evaluation: State | None = None,
        blocks: Sequence[range] = (),
    ) -> None:
        self.slots = self.rows = slots
        self.total_slots = self.total_rows = recipe.num_parallel_environments
        self.roster: Roster | None = None
        self.steps = self.env_steps = 0
        self.calls: list[MethodCall] = []
        self._recipe = recipe
        self.reward_clip, self.reward_scale = recipe.reward_clip, recipe.reward_scale
        self.device, self.dtype = torch.device(device), dtype
        self._is_on_host = self.device.type == "cpu"
        self._episodes: list[tuple[int, Episode]] = []
        self.halves: Sequence[range] = ()
        self._halves_on_host: list[TimeStep] = []
        self.runs_users_code, self.has_new_task = True, False
        self.recordable_simulators: Sequence[object] = ()
        self.is_robot = False
        self.report: Callable[[Sequence[Entry]], None] = lambda summaries: None
        self._blocks = blocks or [slots]
        self._open(seed, evaluation=evaluation)

    def _open(self, seed: int, **options: Any) -> None:
        open_part: Callable[[range], Slots] = partial(open_slots, self._recipe, seed, **options)
        self._backend: Slots
        if self._recipe.overlap and len(self.slots) > 1:
            self._backend = self._overlapped = OverlappedSlots(open_part, self.slots)
            self.halves = self._overlapped.ranges
        else:
            self._backend = open_part(self.slots)
        # The algorithm gets copies of the spaces. Otherwise `action_space.sample()` in an algorithm
        # would advance the random generator of an environment.
        both = self._backend.observation_space, self._backend.action_space
        if isinstance(both[0], GameSpace):
            self.roster = both[0].roster
            both = self.roster.spaces()
        self.observation_space, self.action_space = map(unshared, both)
        for name in ("observation_space", "action_space"):
            getattr(self, name).seed(derive_seed(seed, name, self.slots.start, bits=31))
        self.frame_stack = self._backend.frame_stack
        self._valid_actions = ValidActions(self._backend.action_space)
        self.runs_users_code = getattr(self._backend, "has_users_code", bool(self.halves))

    def reset(self) -> TimeStep:
        return self._first_step(self._backend.reset())

    def state_dict(self) -> list[Any]:
        return self._backend.state_dict()

    def wrapper_state(self) -> State:
        """Returns the state of slot 0's observation wrappers, such as statistics, for evaluation.

        The result is empty on a worker that does not have slot 0.
        """
        if self.slots.start or not self.has_gymnasium_slots:
            return {}
        return dict(self.ask_first(_memory_for_evaluation))

    def take_over(self, wrapper_state: State) -> None:
        """Loads another run's `wrapper_state` into each slot's wrappers. Call it before `reset`."""
        if self.has_gymnasium_slots:
            self._callable_backend().take_over(wrapper_state)

    @property
    def has_gymnasium_slots(self) -> bool:
        return not (self._recipe.batched or is_native_atari(self._recipe))

    def workers_state(self) -> State:
        """The state that belongs to this worker, and to none of its slots."""
        return {}

    def set_workers_state(self, state: State, is_own: bool) -> None:
        """Keeps a saved `workers_state` for `restore` to load.

        `is_own` is False if the worker that saved the state had other slots than this worker.
        """

    def restore(self, states: Sequence[Any]) -> tuple[TimeStep, NDArray[np.bool_]]:
        """Restores the slots instead of resetting them. Set `steps` and `calls` first.

        Returns the time step, and a mask `[B]` of the slots that had to start a new episode.
        """
        if self.calls:
            self._callable_backend().set_earlier_calls(self.calls)
        observation, restarted = self._backend.restore(states, self.steps)
        return self._first_step(observation), restarted

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """Calls a method of each slot's environment, between two steps, and gives the results."""
        results = self._call(call := MethodCall(self.steps, name, *copy.deepcopy((args, kwargs))))
        self.calls.append(call)
        return results

    def ask(self, questions: Sequence[Question | None]) -> list[Any]:
        """Calls each slot's question on its `Slot`, and returns the answers.

        Unlike the calls made through `call`, questions are not repeated when a run resumes.
        """
        return self._callable_backend().ask(questions)

    def ask_first(self, question: Question) -> Any:
        return self.ask([question, *[None] * (len(self.slots) - 1)])[0]

    def learned_reward(self, reward: Any) -> Any:
        """Clips and scales an array or a tensor of raw rewards, for the algorithm to learn from."""
        if self.reward_clip is not None:
            reward = reward.clip(-self.reward_clip, self.reward_clip)
        return reward if self.reward_scale == 1 else reward * self.reward_scale

    def as_time_step(self, result: Transition) -> TimeStep:
        """Converts a backend's `Transition` into a `TimeStep` of CPU tensors."""
        observation = self._to_tensors(result.observation)
        following, truncated = result.next_observation, result.truncated
        if following is None:  # no episode has ended
            is_first = truncated.copy()
        else:
            is_first, truncated = result.terminated | truncated, truncated & ~result.terminated
        return TimeStep(
            observation=observation,
            reward=self._to_tensor(self.learned_reward(result.reward)),
            terminated=torch.from_numpy(result.terminated),
            truncated=torch.from_numpy(truncated),
            is_first=torch.from_numpy(is_first),
            next_observation=observation if following is None else self._to_tensors(following),
        )

    def step(self, action: Any) -> TimeStep:
        """Steps all slots with `action`, a nest of `[B, ...]`.

        Discrete actions count from 0, and `Box` actions are clipped to their bounds.
        """
        return self.on_device(self.step_on_host(action))

    def step_on_host(self, action: Any) -> TimeStep:
        """Does the same as `step`, but leaves the result in the CPU's memory."""
        actions = self._to_valid(action)
        phase = stopwatch.switch(ENVIRONMENT)
        self._latest = self._on_host(self._backend.step(actions))
        self.count_step()
        stopwatch.switch(phase)
        return self._latest

    def start_half(self, index: int, action: Any) -> None:
        """Begins a step of `halves[index]`, in the background."""
        self._overlapped.start(index, self._to_valid(action))

    def finish_half(self) -> TimeStep:
        """Waits for the half that was started first."""
        phase = stopwatch.switch(ENVIRONMENT)
        self._halves_on_host.append(self._on_host(self._overlapped.finish()))
        time_step = self.on_device(self._halves_on_host[-1])
        stopwatch.switch(phase)
        return time_step

    def join_halves(self, halves: Sequence[TimeStep]) -> TimeStep:
        """Joins the two results of `finish_half` into one time step, and counts the step."""
        self._latest, self._halves_on_host = _joined(self._halves_on_host), []
        self.count_step()
        return self._latest if self._is_on_host else _joined(halves)

    def latest_on_host(self) -> TimeStep:
        """The result of the last step, in the CPU's memory."""
        return self._latest

    def take_episodes(self) -> list[tuple[int, Episode]]:
        """The episodes finished since the last call, each with the `env_steps` at its end."""
        episodes, self._episodes = self._episodes, []
        return episodes

    def close(self) -> None:
        self._backend.close()

    def _call(self, call: MethodCall) -> list[Any]:
        return self._callable_backend().call(call)

    def _callable_backend(self) -> CallableSlots:
        if is_native_atari(self._recipe):
            raise InputError(
                "Atari's native environment has no methods for call_environments. Set "
                "create_environment.env_load_fn = @load_gymnasium, and preprocess the frames with "
                "wrappers."
            )
        return cast(CallableSlots, self._backend)

    def count_step(self) -> None:
        self.steps += 1
        self.env_steps += self.total_slots

    def _first_step(self, observation: Any) -> TimeStep:
        observation = self._to_tensors(observation)
        no = torch.zeros(len(self.slots), dtype=torch.bool)
        return self.on_device(TimeStep(observation, no.to(self.dtype), no, no, ~no, observation))

    def _on_host(self, result: Transition) -> TimeStep:
        if result.episodes:
            self._episodes += [(self.env_steps + self.total_slots, x) for x in result.episodes]
        return self.as_time_step(result)

    def on_device(self, time_step: TimeStep) -> TimeStep:
        """Sends a time step to the device in a single copy, in which pixels stay `uint8`."""
        if self._is_on_host:
            return time_step
        tensors = list(dict.fromkeys(tensors_in(time_step)))
        sent = dict(zip(tensors, send_together(tensors, self.device), strict=True))
        return map_fields(partial(map_tensors, sent.__getitem__), time_step)

    def _to_valid(self, action: Any) -> NDArray[Any]:
        arrays = fetch(action) if type(action) is Tensor else map_tensors(fetch, action)
        try:
            return self._valid_actions(arrays)
        except NotFiniteAction:
            raise not_finite_action(self.steps + 1) from None

    def _to_tensors(self, nest: Any) -> Any:
        if isinstance(nest, np.ndarray):
            return self._to_tensor(nest)
        return tree_map(self._to_tensor, nest)

    def _to_tensor(self, array: NDArray[Any]) -> Tensor:
        if array.dtype.kind == "f":
            array = array.astype(_FLOATS[self.dtype], copy=False)
        return torch.from_numpy(array)


def not_finite_action(step: int) -> TrainingError:
    return TrainingError(
        f"The policy chose an action that is not finite, for step {step:,} of its environments. "
        "The action was not sent to them. Look for a logarithm, a root or a division in the "
        "networks, or lower the learning rate."
    )


def _memory_for_evaluation(slot: Slot) -> State:
    return slot.memory.for_evaluation()


def _joined(parts: Sequence[TimeStep]) -> TimeStep:
    return map_fields(partial(map_leaves, lambda *tensors: torch.cat(tensors)), *parts)


@contextmanager
def closing_environment(environment: Environment) -> Iterator[None]:
    """Closes `environment` on exit. After an error, a hanging `close` cannot delay that error."""

    def try_to_close() -> None:
        with suppress(Exception):
            environment.close()

    try:
        yield
    except BaseException:
        closer = threading.Thread(target=try_to_close, daemon=True)
        closer.start()
        closer.join(_CLOSE_SECONDS)
        raise
    environment.close()
