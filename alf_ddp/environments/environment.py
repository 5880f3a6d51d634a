"""A worker's slots as an algorithm meets them: tensors in, a `TimeStep` out."""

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
        blocks: the slots of each of this worker's blocks, if the run has fixed ones.

    Attributes:
        steps: how many steps each slot has taken.
        env_steps: the steps taken over all workers' slots.
        calls: all that were made through `call`, which `restore` makes again.
        roster: the agents, if each slot has a game of PettingZoo; else None. The two spaces are
            then those of `Roster.spaces`, and `Agents` turns the steps into those of each group.
        rows, total_rows: those of the batches, in this worker and in all. Each slot is one.
        halves: the two ranges of slots that can step apart, or none.
        runs_users_code: a step may run the user's code in this process, which can change anything.
        has_new_task: set before `restore`, if the environment has changed since it was saved.
        recordable_simulators: the objects of a batched environment that is `@recordable`.
        is_robot: it is a robot simulator, of which a process may be able to make only one.
        report: is given the summaries that the environments log in a `step`.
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
        # An algorithm that samples from its spaces must not draw from those of an environment.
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
        """What evaluation takes over from the wrappers of slot 0; nothing without that slot."""
        if self.slots.start or not self.has_gymnasium_slots:
            return {}
        return dict(self.ask_first(_memory_for_evaluation))

    def take_over(self, wrapper_state: State) -> None:
        """Before `reset`: gives each slot's wrappers another training's `wrapper_state`."""
        if self.has_gymnasium_slots:
            self._callable_backend().take_over(wrapper_state)

    @property
    def has_gymnasium_slots(self) -> bool:
        return not (self._recipe.batched or is_native_atari(self._recipe))

    def workers_state(self) -> State:
        """The state that belongs to this worker, and to none of its slots."""
        return {}

    def set_workers_state(self, state: State, is_own: bool) -> None:
        """Sets a `workers_state` for `restore`. If not `is_own`, its worker had other slots."""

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
        """Each slot's answer to its own question. A resume does not repeat these."""
        return self._callable_backend().ask(questions)

    def ask_first(self, question: Question) -> Any:
        return self.ask([question, *[None] * (len(self.slots) - 1)])[0]

    def learned_reward(self, reward: Any) -> Any:
        """An array or a tensor of raw rewards, clipped and scaled."""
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
        """Takes a nest of `[B, ...]`. Discrete actions count from 0; boxes are clipped."""
        return self.on_device(self.step_on_host(action))

    def step_on_host(self, action: Any) -> TimeStep:
        """`step`, with the result in the CPU's memory."""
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
        """Ends the step of which `finish_half` has given both `halves`."""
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
