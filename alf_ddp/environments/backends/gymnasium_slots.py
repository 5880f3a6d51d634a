"""Slots that each hold one Gymnasium environment, stepped in this process."""

import os
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box
from gymnasium.wrappers import FrameStackObservation
from numpy.typing import NDArray

from alf_ddp.common.attribute_changes import warn_of_lost
from alf_ddp.common.randomness import derive_seed
from alf_ddp.environments.action_masks import mention_unused_mask
from alf_ddp.environments.backends.generators import GlobalGenerators, seeding_new_generators
from alf_ddp.environments.backends.interface import MethodCall, Question, Transition
from alf_ddp.environments.backends.memory import State
from alf_ddp.environments.backends.replayable import Env, Slot
from alf_ddp.environments.checks import boundary
from alf_ddp.environments.checks.boundary import Misfit, ObservationCheck
from alf_ddp.environments.nested_spaces import leaves
from alf_ddp.environments.wrappers import Adapter, layers
from alf_ddp.errors import InputError, describe


@dataclass(frozen=True)
class SlotInfo:
    """Describes the slot for which an environment is being created.

    Attributes:
        number: the slot's number in the whole run, from 0 to `count - 1`, on any worker.
        count: the number of slots over all workers.
        is_evaluation: True if the environment is for evaluation. Evaluation reuses the numbers of
            the training slots, whose environments stay open in the meantime.
    """

    number: int
    count: int
    is_evaluation: bool


_being_made: ContextVar[SlotInfo] = ContextVar("slot")
# The open slots, by their process and the id of their environment.
_open: weakref.WeakValueDictionary[tuple[int, int], "Slot"] = weakref.WeakValueDictionary()


def current_slot() -> SlotInfo:
    """Returns the slot for which an environment is being created.

    Call this function in an `env_load_fn`, or in the constructor of an environment or a wrapper. It
    lets each copy choose its own port or file, for example. The result has the slot's `number`, the
    total `count` of slots, and the flag `is_evaluation`.
    """
    try:
        return _being_made.get()
    except LookupError:
        raise InputError(
            "current_slot() works only while alf_ddp makes an environment. Call it in the factory "
            "or in __init__, and keep the result."
        ) from None


class GymnasiumSlots:
    """Steps a range of Gymnasium environments, one after another.

    Each episode's seed comes from the run's seed, the slot's number and its count of episodes.

    Args:
        evaluation: None for training. For evaluation, the state of the training's wrappers, from
            `EnvironmentMemory.for_evaluation`.
        overlap: True if the steps run in a background thread while the networks choose actions.
        staggers: the setting `create_environment.stagger_episodes`.
    """

    def __init__(
        self,
        make_env: Callable[[], Env],
        wrappers: Sequence[Callable[[Env], Env]],
        info_keys: Sequence[str],
        seed: int,
        total_slots: int,
        evaluation: State | None,
        overlap: bool,
        slots: range,
        staggers: bool = False,
    ) -> None:
        self._slots: list[Slot] = []
        self._info_keys, self._evaluation = info_keys, evaluation
        self._earlier_calls: Sequence[MethodCall] = ()
        self._workers_generators = GlobalGenerators(with_torch=not overlap)
        self._spare_generators = GlobalGenerators(with_torch=not overlap)
        with ExitStack() as stack, self._workers_generators.kept():
            for number in slots:
                generators = GlobalGenerators(with_torch=not overlap)
                token = _being_made.set(SlotInfo(number, total_slots, evaluation is not None))
                try:
                    with generators, seeding_new_generators(derive_seed(seed, "making", number)):
                        generators.seed(seed, "environments", number)
                        env = self._unshared(make_env, number)
                        _open[_key(env)] = slot = Slot(number, seed, env, wrappers, generators)
                finally:
                    _being_made.reset(token)
                self._slots.append(slot)
                stack.callback(_open.pop, _key(env))
                stack.callback(slot.env.close)
                if staggers:
                    slot.stagger()
            env = self._slots[0].env
            boundary.check_spaces(env, "observation_space", "action_space")
            self.observation_space, self.action_space = env.observation_space, env.action_space
            for slot in self._slots[1:]:
                if _kind(slot.env.action_space) != _kind(env.action_space):
                    raise InputError(
                        f"Slot {slot.number} has the actions {slot.env.action_space}, and slot "
                        f"{slots[0]} has {env.action_space}. Give all slots the same action "
                        "space."
                    )
            self._closing = stack.pop_all()
        self.has_users_code = any(slot.has_users_code for slot in self._slots)
        if isinstance(adapter := self._slots[0].bare_env, Adapter):
            self._info_keys = (*info_keys, *adapter.reported_keys)
        self._check = ObservationCheck(self.observation_space)
        self.frame_stack = 1
        if isinstance(env, FrameStackObservation) and isinstance(env.observation_space, Box):
            self.frame_stack = env.stack_size

    def reset(self) -> Any:
        def start(slot: Slot) -> None:
            if self._evaluation is not None:
                slot.take_over(self._evaluation)
                slot.memory.freeze_statistics()
            slot.reset()

        self._in_turn(start)
        if (first := self._slots[0]).number == 0 and self._evaluation is None:
            mention_unused_mask(first.env, first.env.observation_space, first.first_info)
        return self._observations()

    def step(self, actions: NDArray[Any]) -> Transition:
        raw, width = actions.tobytes(), actions.nbytes // len(actions)  # faster than row by row
        as_bytes = [raw[row * width : (row + 1) * width] for row in range(len(actions))]
        results = self._in_turn(Slot.step, actions, as_bytes, repeat(self._info_keys))
        rewards, terminated, truncated, outcomes, episodes = zip(*results, strict=True)

        def refuse(misfit: Misfit, row: int) -> InputError:
            slot, has_ended = self._slots[row], terminated[row] or truncated[row]
            step = slot.last_length if has_ended else slot.length
            return boundary.refusal(misfit, slot.number, step)

        has_ends = any(terminated) or any(truncated)
        following = self._check.batch(outcomes, refuse) if has_ends else None
        return Transition(
            observation=self._observations(),
            reward=np.array(rewards, np.float64),
            terminated=np.array(terminated, bool),
            truncated=np.array(truncated, bool),
            next_observation=following,
            episodes=list(filter(None, episodes)),
        )

    def call(self, call: MethodCall) -> list[Any]:
        return self._in_turn(Slot.call, repeat(call))

    def ask(self, questions: Sequence[Question | None]) -> list[Any]:
        pairs = zip(self._slots, questions, strict=True)
        with self._workers_generators.kept(), self._spare_generators:
            return [question and question(slot) for slot, question in pairs]

    def take_over(self, memory: State) -> None:
        self._in_turn(Slot.take_over, repeat(memory))

    def set_earlier_calls(self, calls: Sequence[MethodCall]) -> None:
        self._earlier_calls = calls

    def state_dict(self) -> list[Any]:
        states = [slot.state_dict() for slot in self._slots]
        if self._slots[0].number == 0:
            states[0]["for_evaluation"] = self._slots[0].memory.for_evaluation()
        return states

    def restore(self, states: Sequence[Any], steps: int) -> tuple[Any, NDArray[np.bool_]]:
        states = [state or {} for state in states]
        came_back = self._in_turn(Slot.restore, states, repeat(steps), repeat(self._earlier_calls))
        if self._slots[0].number == 0:
            warn_of_lost(self._slots[0].memory.lost, remedy="state_dict and load_state_dict")
        return self._observations(), ~np.array(came_back, bool)

    def _in_turn(self, function: Callable[..., Any], *columns: Any) -> list[Any]:
        """Returns `function(slot, *arguments)` for each slot, under the slot's global generators.

        Each of `columns` supplies one argument, and has an entry for each slot, as in `map`.
        """
        if not self.has_users_code:
            return list(map(function, self._slots, *columns))
        results = []
        with self._workers_generators.kept():
            for slot, *arguments in zip(self._slots, *columns, strict=False):
                with slot.global_generators:
                    results.append(function(slot, *arguments))
        return results

    def first_environment(self) -> Env:
        """Hands out the first slot's environment, for a caller who steps and closes it."""
        self.reset()
        slot = self._slots[0]
        return slot.bare_env.inner_layers[0] if isinstance(slot.bare_env, Adapter) else slot.env

    def close(self) -> None:
        self._closing.close()

    def _observations(self) -> Any:
        return self._check.batch([slot.observation for slot in self._slots], self._refuse)

    def _refuse(self, misfit: Misfit, row: int) -> InputError:
        return boundary.refusal(misfit, self._slots[row].number, self._slots[row].length)

    def _unshared(self, make_env: Callable[[], Env], number: int) -> Env:
        try:
            env = make_env()
        except Exception as error:
            if isinstance(error, InputError) or not any(pid == os.getpid() for pid, _ in _open):
                raise
            raise InputError(
                f"The environment of slot {number} cannot be made beside another: "
                f"{describe(error)}. If a process can hold only one, set "
                "create_environment.slots_per_process = 1. If each needs a port or a file of its "
                "own, choose that by alf_ddp.environments.current_slot()."
            ) from error
        if other := _open.get(_key(env)):
            holder = "training" if other.number == number else f"slot {other.number}"
            raise InputError(
                f"create_environment.env_load_fn gave slot {number} the same environment object "
                f"that {holder} has, so each would take the other's steps. Make a "
                "new one in each call."
            )
        return env


def _key(env: Env) -> tuple[int, int]:
    return os.getpid(), id(list(layers(env))[-1])


def _kind(space: gymnasium.Space[Any]) -> Any:
    return [(path, x.shape if isinstance(x, Box) else x) for path, x in leaves(space)]
