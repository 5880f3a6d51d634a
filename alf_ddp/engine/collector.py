"""Lets an algorithm act in a worker's slots: all at once, by blocks, or in overlapping halves."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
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
from alf_ddp.algorithms.temporal_difference import TdAlgorithm
from alf_ddp.data.records import AlgStep, Experience, as_batches, joined, separated, stack_steps
from alf_ddp.data.replay import Replay
from alf_ddp.data.rollout import Rollout, is_empty
from alf_ddp.distributed.blocks import Blocks
from alf_ddp.distributed.collectives import patiently
from alf_ddp.engine.execution import Call, Execution
from alf_ddp.environments import TimeStep
from alf_ddp.environments.demonstrations import Demonstrations
from alf_ddp.environments.environment import Environment
from alf_ddp.environments.nests import split_mask
from alf_ddp.nesting import map_tensors
from alf_ddp.networks.action_box import bounded_entries, is_continuous
from alf_ddp.networks.recurrent import check_state
from alf_ddp.randomness import Noise
from alf_ddp.transfers import fetch, send

_STEPS_AT_ONCE = 4
_NORMALIZED_AT_ONCE = 256  # steps of demonstrations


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
        def rollout(slots: range, first_row: int = 0) -> Rollout:
            return Rollout(seed, slots, initial_state(algorithm, len(slots)), first_row)

        self._algorithm, self._environment, self._blocks = algorithm, environment, blocks
        name = f"{type(algorithm).__name__}.rollout_step"
        self._act = execution.wrap(self._normalize_and_act, "acting", name, blocks, copies=True)
        self._around_kernels = execution.around_kernels
        self.rollout = rollout(environment.slots)
        self._halves = [rollout(slots) for slots in environment.halves]
        self._has_state = not is_empty(self.rollout.initial_state)
        self._has_checked_state = False
        self._parts = [
            rollout(slots, slots.start - environment.slots.start)
            for slots in blocks.ranges(environment.total_slots)
        ]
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

    @torch.no_grad()
    def add_demonstrations(
        self, demonstrations: Demonstrations, update_normalizers: Callable[[], None]
    ) -> None:
        """Fills an empty replay. The slots stay where they are.

        The algorithm acts on these steps too, for its `info` and state, as it does on random ones.
        """
        environment, whole, replay = self._environment, self.rollout, cast(Replay, self.replay)
        live = whole.steps, whole.time_step, whole.state
        with patiently("the demonstrations to be read"):
            start, played = demonstrations.play(map_tensors(fetch, whole.time_step.observation))
        whole.move_to(0, environment.on_device(start), whole.state)
        replay.move_to(whole.time_step.observation)
        for action, on_host in played:
            if self._parts:
                whole.lead(self._parts)
            with self._evaluation_mode():
                choices = self._choose(self.block_rollouts)
                action = send(action, environment.device, choices[0].action.dtype)
                taken = [action[rollout.rows] for rollout in self.block_rollouts]
                choice = self._joined_blocks(self._instead(taken, choices, self.block_rollouts))
            result = environment.on_device(on_host)
            self._algorithm.normalizers.record(whole.time_step.observation, result)
            replay.add(action, choice.info, choice.before, result, on_host)
            whole.move_to(replay.steps, result, choice.state)
            if replay.steps % _NORMALIZED_AT_ONCE == 0:
                update_normalizers()
        whole.move_to(*live)

    def _add_to_replay(self) -> None:
        """Several steps in a row take half the time each, since the code stays in the cache."""
        for step in self._for_replay:
            cast(Replay, self.replay).add(*step)
        self._for_replay.clear()

    def unroll(self, length: int) -> list[Experience]:
        """Takes `length` steps, and gives each block's."""
        # Where the loss is taken from these very steps, they are the learning too.
        with nullcontext() if learns_through_unroll(self._algorithm) else self._evaluation_mode():
            choices, results = zip(*self._take_steps(length), strict=True)
        facts = stack_steps([(x.reward, x.is_first, x.truncated, x.terminated) for x in results])
        each = as_batches(facts, [len(rollout.slots) for rollout in self.block_rollouts])
        columns = self.block_rollouts, zip(*choices, strict=True), each
        with self._evaluation_mode():
            return self._blocks.map(partial(self._as_experience, results), *columns)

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

    def _take_steps(self, count: int) -> Iterator[tuple[list[_Choice], TimeStep]]:
        """For each step, each block's choice, and what all of them led to."""
        whole, rollouts = self.rollout, self.block_rollouts
        if parts := self._parts or self._halves:
            whole.lead(parts)
        if self._has_state:
            self._blocks.map(self._begin_unroll, self._halves or rollouts)
        if self._halves:
            yield from self._overlapped_steps(count)
            return
        for _ in range(count):
            choices = self._choose(rollouts)
            choice = self._joined_blocks(choices) if self._parts else choices[0]
            self._arrive(self._environment.step(choice.action), choice)
            if self._parts:
                whole.lead(self._parts, [own.state for own in choices])
            yield choices, whole.time_step

    def _overlapped_steps(self, count: int) -> Iterator[tuple[list[_Choice], TimeStep]]:
        """One half of the slots steps in the background while the networks choose for the other."""
        environment, under_way = self._environment, deque[_Choice]()

        def start(index: int) -> None:
            under_way.extend(self._choose([self._halves[index]]))
            environment.start_half(index, under_way[-1].action)

        sizes = [len(half.slots) for half in self._halves]
        for index, time_step in enumerate(separated(self.rollout.time_step, sizes)):
            self._halves[index].time_step = time_step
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
            yield [choice], self.rollout.time_step

    def _begin_unroll(self, rollout: Rollout) -> None:
        """Cuts the state's graph, and asks for the initial state again, which may be learned."""
        rollout.state = map_tensors(Tensor.detach, rollout.state)
        with context(noise=rollout.noise):
            rollout.initial_state = initial_state(self._algorithm, len(rollout.slots))

    def _choose(self, rollouts: Sequence[Rollout]) -> list[_Choice]:
        """For each block, whose `rollouts` share one time step."""
        if self._has_state:  # in the blocks' own threads, since it may be part of their graphs
            states = self._blocks.map(Rollout.current_state, rollouts)
        else:
            states = [rollout.initial_state for rollout in rollouts]
        pairs = zip(rollouts, states, strict=True)
        calls = [Call(rollout.noise, state, (False,), rollout.rows) for rollout, state in pairs]
        steps, choices = self._act(calls, shared=rollouts[0].time_step), []
        for call, (observation, (action, state, info)) in zip(calls, steps, strict=True):
            if not self._has_checked_state:
                check_state(self._algorithm, call.argument, returned=state, rows=len(action))
            choices.append(_Choice(observation, action, state, info, call.argument))
        self._has_checked_state = True
        if rollouts[0].steps >= self.random_steps:
            return choices
        mask, space = (
            split_mask(rollouts[0].time_step.observation)[1],
            self._environment.action_space,
        )
        actions = [
            _random_like(choice.action, space, call.noise)
            if mask is None
            else _random_legal(mask[call.rows], call.noise).to(choice.action.dtype)
            for call, choice in zip(calls, choices, strict=True)
        ]
        return self._instead(actions, choices, rollouts)

    def _instead(
        self, actions: list[Tensor], choices: list[_Choice], rollouts: Sequence[Rollout]
    ) -> list[_Choice]:
        """Each block's choice with another action, which any recurrent critic then remembers."""
        choices = [x._replace(action=action) for x, action in zip(choices, actions, strict=True)]
        algorithm, observation = self._algorithm, rollouts[0].time_step.observation
        if not (isinstance(algorithm, TdAlgorithm) and algorithm.is_recurrent):
            return choices

        @torch.no_grad()
        def remembered(choice: _Choice, rollout: Rollout) -> _Choice:
            own = map_tensors(itemgetter(rollout.rows), observation), choice.action, choice.before
            seen, action, before = map_tensors(Tensor.clone, own)
            with self._around_kernels():
                seen = algorithm.normalizers.observation(seen)
                state = algorithm.state_with_action(seen, action, before, choice.state)
            return choice._replace(state=state)

        return self._blocks.map(remembered, choices, rollouts)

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
        self,
        results: Sequence[TimeStep],
        rollout: Rollout,
        choices: Sequence[_Choice],
        facts: tuple[Tensor, ...],
    ) -> Experience:
        """`results` have all of the worker's rows, and the other arguments this block's."""
        reward, done, truncated, terminated = facts
        observation, action, info, before = stack_steps(
            [(c.observation, c.action, c.info, c.before) for c in choices]
        )
        # An episode that goes on unseen needs the value of what its action led to. Which do is
        # asked once for the unroll, since on a GPU the answer has to be waited for.
        cut = fetch(torch.cat([truncated[:-1], ~terminated[-1:]]))
        values = torch.zeros_like(reward)
        with context(noise=rollout.noise), self._around_kernels(), torch.no_grad():
            for t in np.flatnonzero(cut.any(1)).tolist():
                rows = send(np.flatnonzero(cut[t]), values.device)
                result = map_tensors(itemgetter(rows + rollout.rows.start), results[t])
                state = map_tensors(itemgetter(rows), choices[t].state)
                values[t, rows] = self._next_value(result, state)
        return Experience(observation, action, reward, done, values, info, before)

    def _next_value(self, result: TimeStep, state: Any) -> Tensor:
        algorithm, no = cast(OnPolicyAlgorithm, self._algorithm), torch.zeros_like(result.is_first)
        result = result._replace(observation=result.next_observation, is_first=no)
        return algorithm.estimate_value(algorithm.normalizers.time_step(result), state)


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


def _random_legal(mask: Tensor, noise: Noise) -> Tensor:
    return (send(noise.uniform(tuple(mask.shape)), mask.device) * mask).argmax(-1)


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
