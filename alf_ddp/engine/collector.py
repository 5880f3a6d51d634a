"""Lets an algorithm act in a worker's slots: all at once, by blocks, or in overlapping halves."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from operator import itemgetter
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor

from alf_ddp.algorithms.base import (
    Algorithm,
    OnPolicyAlgorithm,
    act,
    context,
    initial_state,
    learns_through_unroll,
)
from alf_ddp.data.records import AlgStep, Experience, joined, stack_steps
from alf_ddp.data.replay import Replay
from alf_ddp.data.rollout import Rollout, is_empty
from alf_ddp.distributed.blocks import Blocks
from alf_ddp.engine.execution import Execution
from alf_ddp.environments import TimeStep
from alf_ddp.environments.environment import Environment
from alf_ddp.nesting import map_tensors
from alf_ddp.networks.action_box import bounded_entries, is_continuous
from alf_ddp.randomness import Noise
from alf_ddp.transfers import fetch, send

_STEPS_AT_ONCE = 4


class _Choice(NamedTuple):
    """An `AlgStep`, with the normalized observation and the state `before` it."""

    observation: Any
    action: Tensor
    state: Any
    info: Any
    before: Any


class Collector:
    """Steps the environments, and hands what happened to the normalizers and to any `replay`.

    Attributes:
        rollout: of all this worker's slots.
        block_rollouts: of each block's. Outside exact mode that is `rollout` alone.
        random_steps: until a slot has taken this many, its actions are uniformly random.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        environment: Environment,
        seed: int,
        blocks: Blocks,
        execution: Execution,
    ) -> None:
        def rollout(slots: range) -> Rollout:
            return Rollout(seed, slots, initial_state(algorithm, len(slots)))

        self._algorithm, self._environment, self._blocks = algorithm, environment, blocks
        name = f"{type(algorithm).__name__}.rollout_step"
        self._act = execution.wrap(self._normalize_and_act, "acting", name, copies=True)
        self._around_kernels = execution.around_kernels
        self.rollout = rollout(environment.slots)
        self._halves = [rollout(slots) for slots in environment.halves]
        self._parts = [rollout(slots) for slots in blocks.ranges(environment.total_slots)]
        self.block_rollouts = self._parts or [self.rollout]
        self.replay: Replay | None = None
        self._for_replay: list[Any] = []
        self.random_steps = 0.0
        self._switched = _switched_by_eval(algorithm)

    @torch.no_grad()
    def fill_replay(self, length: int) -> None:
        with self._evaluation_mode():
            for _ in self._take_steps(length):
                if len(self._for_replay) == _STEPS_AT_ONCE:
                    self._add_to_replay()
        self._add_to_replay()

    def _add_to_replay(self) -> None:
        """Several steps in a row take half the time each, since the code stays in the cache."""
        for step in self._for_replay:
            cast(Replay, self.replay).add(*step)
        self._for_replay.clear()

    def unroll(self, length: int) -> list[Experience]:
        """Takes `length` steps, and gives each block's."""
        # Where the loss is taken from these very steps, they are the learning too.
        with nullcontext() if learns_through_unroll(self._algorithm) else self._evaluation_mode():
            steps = zip(*self._take_steps(length), strict=True)
        with self._evaluation_mode():
            return self._blocks.map(self._as_experience, self.block_rollouts, steps)

    @contextmanager
    def _evaluation_mode(self) -> Iterator[None]:
        """`eval()` on the networks, without its walk. Each then gets its own mode back."""
        training = [attributes for attributes in self._switched if attributes["training"]]
        for attributes in training:
            attributes["training"] = False
        try:
            yield
        finally:
            for attributes in training:
                attributes["training"] = True

    def _take_steps(self, count: int) -> Iterator[list[tuple[_Choice, TimeStep]]]:
        """For each step, each block's choice and what it led to."""
        whole, rollouts = self.rollout, self.block_rollouts
        if parts := self._parts or self._halves:
            whole.lead(parts)
        if not is_empty(whole.initial_state):
            self._blocks.map(self._begin_unroll, self._halves or rollouts)
        if self._halves:
            yield from self._overlapped_steps(count)
            return
        for _ in range(count):
            choices = self._blocks.map(self._choose, rollouts)
            choice = self._joined_blocks(choices) if self._parts else choices[0]
            self._arrive(self._environment.step(choice.action), choice)
            if self._parts:
                whole.lead(self._parts, [own.state for own in choices])
            yield [(own, x.time_step) for own, x in zip(choices, rollouts, strict=True)]

    def _overlapped_steps(self, count: int) -> Iterator[list[tuple[_Choice, TimeStep]]]:
        """One half of the slots steps in the background while the networks choose for the other."""
        environment, under_way = self._environment, deque[_Choice]()

        def start(index: int) -> None:
            under_way.append(self._choose(self._halves[index]))
            environment.start_half(index, under_way[-1].action)

        for index in range(len(self._halves)):
            start(index)
        for remaining in reversed(range(count)):
            choices = []
            for index, half in enumerate(self._halves):
                choices.append(under_way.popleft())
                half.move_to(half.steps + 1, environment.finish_half(), choices[-1].state)
                if remaining:
                    start(index)
            choice = joined(choices)
            self._arrive(environment.join_halves([x.time_step for x in self._halves]), choice)
            yield [(choice, self.rollout.time_step)]

    def _begin_unroll(self, rollout: Rollout) -> None:
        """Cuts the state's graph, and asks for the initial state again, which may be learned."""
        rollout.state = map_tensors(Tensor.detach, rollout.state)
        with context(noise=rollout.noise):
            rollout.initial_state = initial_state(self._algorithm, len(rollout.slots))

    def _choose(self, rollout: Rollout) -> _Choice:
        before = rollout.current_state()
        now = rollout.time_step, before
        observation, (action, state, info) = self._act(rollout.noise, now, False)
        if rollout.steps < self.random_steps:
            action = _random_like(action, self._environment.action_space, rollout.noise)
        return _Choice(observation, action, state, info, before)

    def _normalize_and_act(self, now: tuple[TimeStep, Any], _: bool) -> tuple[Any, AlgStep]:
        time_step = self._algorithm.normalizers.time_step(now[0])
        observation = () if self.replay else time_step.observation  # replay takes the raw one
        return observation, act(self._algorithm, time_step, now[1])

    @torch.no_grad()  # each block keeps its graph to itself
    def _joined_blocks(self, choices: list[_Choice]) -> _Choice:
        unneeded: dict[str, Any] = {} if self.replay else {"info": (), "before": ()}
        return joined([choice._replace(observation=(), **unneeded) for choice in choices])

    def _arrive(self, result: TimeStep, choice: _Choice) -> None:
        self._algorithm.normalizers.record(self.rollout.time_step.observation, result)
        self.rollout.move_to(self._environment.steps, result, choice.state)
        if self.replay:
            on_host = self._environment.latest_on_host()
            self._for_replay.append((choice.action, choice.info, choice.before, result, on_host))

    def _as_experience(
        self, rollout: Rollout, steps: Sequence[tuple[_Choice, TimeStep]]
    ) -> Experience:
        observation, action, reward, done, info, before = stack_steps(
            [(c.observation, c.action, x.reward, x.is_first, c.info, c.before) for c, x in steps]
        )
        with context(noise=rollout.noise), self._around_kernels():
            values = self._bootstrap([(result, choice.state) for choice, result in steps])
        return Experience(observation, action, reward, done, values, info, before)

    @torch.no_grad()
    def _bootstrap(self, ends: list[tuple[TimeStep, Any]]) -> Tensor:
        """Values `[T, B]` of what the actions led to, where an episode goes on unseen; else 0."""
        algorithm, last = cast(OnPolicyAlgorithm, self._algorithm), ends[-1][0]
        values = last.reward.new_zeros(len(ends), len(last.reward))
        # Asked once for the unroll, since on a GPU the answer has to be waited for.
        cut = fetch(torch.stack([*(result.truncated for result, _ in ends[:-1]), ~last.terminated]))
        for t in np.flatnonzero(cut.any(1)).tolist():
            rows = send(np.flatnonzero(cut[t]), values.device)
            result, state = map_tensors(itemgetter(rows), ends[t])
            no = torch.zeros_like(result.is_first)
            result = result._replace(observation=result.next_observation, is_first=no)
            result = algorithm.normalizers.time_step(result)
            values[t, rows] = algorithm.estimate_value(result, state)
        return values


def _switched_by_eval(algorithm: Algorithm) -> list[dict[str, Any]]:
    """The attributes of the modules inside it, but for those whose own `train` stays as it is."""
    modes = {module: module.training for module in algorithm.modules()}
    for network in algorithm.children():
        network.eval()
    switched = [vars(module) for module in modes if not module.training]
    for network in algorithm.children():
        network.train(modes[network])
    for module, training in modes.items():
        module.training = training
    return switched


def _random_like(action: Tensor, space: Space[Any], noise: Noise) -> Tensor:
    """Uniform over `space`; where there is no such thing, `action` itself."""
    uniform = noise.uniform(tuple(action.shape))
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        values = uniform * (space.n if isinstance(space, spaces.Discrete) else space.nvec) // 1
    elif isinstance(space, spaces.Box) and is_continuous(space) and bounded_entries(space).all():
        values = space.low + uniform * (space.high - space.low)
    else:
        return action
    return send(values, action.device, action.dtype)
