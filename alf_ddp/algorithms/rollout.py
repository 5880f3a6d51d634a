"""Where a worker's slots stand between two steps."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from alf_ddp.algorithms.records import copied
from alf_ddp.environments import TimeStep
from alf_ddp.environments.environment import Environment
from alf_ddp.nesting import map_leaves, map_tensors, tensors_in, with_tensors
from alf_ddp.randomness import SlotNoise


def is_empty(state: Any) -> bool:
    return (type(state) is tuple and not state) or not tensors_in(state)


def restarted(state: Any, initial_state: Any, is_first: Tensor) -> Any:
    """`state`, with `initial_state` in the rows where `is_first`, `[B]`, holds."""
    if is_empty(initial_state):
        return initial_state

    def choose(initial: Tensor | None, current: Tensor) -> Tensor | None:
        if initial is None:
            return None
        return torch.where(is_first.view(-1, *[1] * (current.dim() - 1)), initial, current)

    return map_leaves(choose, initial_state, state)


class Rollout:
    """The latest `TimeStep` and the algorithm's recurrent state. Both belong to slots.

    Args:
        saved: to go on from, each slot's entry of a `state_dict`, or None for a new episode.

    Attributes:
        slots, rows: those that it covers, and where they are among the worker's.
        restarted: the rows whose open episodes could not be brought back.
    """

    def __init__(
        self,
        environment: Environment,
        seed: int,
        initial_state: Any,
        saved: Sequence[Any] | None = None,
    ) -> None:
        self.environment = environment
        self.seed = seed
        self.slots, self.rows = environment.slots, slice(0, len(environment.slots))
        self.noise = SlotNoise(seed, "rollout", environment.slots)
        self.steps = environment.steps
        self.noise.seek(self.steps)
        self.state = self._initial_state = initial_state
        self.restarted = np.zeros(0, np.int64)
        self.time_step: TimeStep
        if saved is None:
            self.time_step = environment.reset()
        else:
            self._restore(saved)

    @cached_property
    def minibatch_noise(self) -> SlotNoise:
        return SlotNoise(self.seed, "minibatch", self.slots)

    def state_dict(self) -> list[dict[str, Any]]:
        """An entry for each slot. Its observation is not there: replaying the episode gives it."""
        tensors = [x.detach().cpu() for x in tensors_in((self.time_step[1:], self.state))]
        return [
            {"environment": episode, "tensors": [tensor[row] for tensor in tensors]}
            for row, episode in enumerate(self.environment.state_dict())
        ]

    def _restore(self, saved: Sequence[Any]) -> None:
        first, is_new = self.environment.restore([slot and slot["environment"] for slot in saved])
        self.restarted = np.flatnonzero(is_new)
        nest = first[1:], self.state
        tensors = [tensor.detach().clone() for tensor in tensors_in(nest)]
        for row in np.flatnonzero(~is_new).tolist():
            for tensor, value in zip(tensors, saved[row]["tensors"], strict=True):
                tensor[row] = value
        rest, self.state = with_tensors(nest, tensors)
        self.time_step = TimeStep(first.observation, *rest)

    def advance(self, action: Tensor, state: Any) -> None:
        """Takes `action`, and keeps `state` for the slots whose episodes go on."""
        self.arrive(self.environment.step(action), state)

    def arrive(self, time_step: TimeStep, state: Any) -> None:
        """The rest of `advance`, where another has stepped the environments."""
        self.time_step = time_step
        self.steps += 1
        self.noise.seek(self.steps)
        self.state = restarted(state, self._initial_state, self.time_step.is_first)

    def begin_unroll(self, initial_state: Callable[[int], Any]) -> None:
        """Cuts the state's graph, and asks for the initial state again, which may be learned."""
        if not is_empty(self._initial_state):
            self._initial_state = initial_state(len(self.slots))
            state = map_tensors(Tensor.detach, self.state)
            self.state = restarted(state, self._initial_state, self.time_step.is_first)


class BlockRollout(Rollout):
    """One block's rows of a worker's rollout, which does the stepping and the saving.

    Only within an unroll does it have state of its own: the graph of the recurrent state.
    """

    def __init__(self, whole: Rollout, slots: range) -> None:
        self._whole, self._initial_state = whole, whole._initial_state
        self.environment, self.seed, self.slots = whole.environment, whole.seed, slots
        self.rows = slice(slots.start - whole.slots.start, slots.stop - whole.slots.start)
        self.noise = SlotNoise(self.seed, "rollout", slots)

    def follow(self, state: Any) -> None:
        """In place of `advance`, once the whole rollout has advanced."""
        self.arrive(self._own_time_step(), state)

    def begin_unroll(self, initial_state: Callable[[int], Any]) -> None:
        self.time_step, self.state = self._own_time_step(), copied(self._whole.state, self.rows)
        self.steps = self._whole.steps
        self.noise.seek(self.steps)
        super().begin_unroll(initial_state)

    def _own_time_step(self) -> TimeStep:
        whole = self._whole.time_step
        if whole.next_observation is not whole.observation:
            return cast(TimeStep, copied(whole, self.rows))
        own: TimeStep = copied(whole._replace(next_observation=()), self.rows)
        return own._replace(next_observation=own.observation)
