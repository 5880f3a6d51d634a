"""Takes an unroll's steps in a worker's slots, and makes an `Experience` of them."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from alf_ddp.algorithms.base import (
    Algorithm,
    OnPolicyAlgorithm,
    initial_state,
    overrides,
)
from alf_ddp.algorithms.context import context
from alf_ddp.common.device_copies import fetch, send
from alf_ddp.common.nests import joined, map_leaves, map_tensors, tensors_in
from alf_ddp.data.records import Experience, separated, stack_steps
from alf_ddp.data.replay import Replay
from alf_ddp.data.rollout import Rollout, is_empty
from alf_ddp.data.samplers import Rows
from alf_ddp.data.steps import Steps
from alf_ddp.distributed.blocks import Blocks, row_slices
from alf_ddp.distributed.collectives import patiently
from alf_ddp.distributed.summaries import Summaries
from alf_ddp.engine.acting import Acting, Choice, Purpose
from alf_ddp.engine.execution import Execution
from alf_ddp.environments import TimeStep
from alf_ddp.environments.agent_rows import AnyRows
from alf_ddp.environments.backends.batched import BatchedEnvironment
from alf_ddp.environments.demonstrations import Demonstrations
from alf_ddp.environments.environment import Environment
from alf_ddp.networks.normalizers import Seen
from alf_ddp.recording.backends.native.queue import one_native_call
from alf_ddp.recording.declarations import WithObjects
from alf_ddp.recording.stage import Stage

_NORMALIZED_AT_ONCE = 256  # steps of demonstrations between two updates of the normalizers


class Unroll(NamedTuple):
    """Steps of all of the worker's slots.

    Attributes:
        starts: the `TimeStep` before each action.
        choices: the `Choice` of each step.
        results: the `TimeStep` after each action.
        graphs: for each step, each block's choice with its autograd graph. The list is empty unless
            the loss backpropagates through acting.
    """

    starts: Steps
    choices: Steps
    results: Steps
    graphs: list[Sequence[Choice]]


class RowCollector(ABC):
    """Collects one algorithm's steps, for learning, the normalizers and any replay buffer.

    Attributes:
        rollout: the current time step and recurrent state of all this worker's rows.
        acting: the object that chooses the actions.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        environment: AnyRows,
        seed: int,
        blocks: Blocks,
        execution: Execution,
        summaries: Summaries,
    ) -> None:
        self._algorithm, self._blocks, self._summaries = algorithm, blocks, summaries
        self._is_native, self._quiet = execution.is_native, execution.quiet
        self._around_kernels = execution.around_kernels
        self._is_batched = isinstance(environment, BatchedEnvironment)
        rows = environment.rows
        self.rollout = Rollout(seed, rows, initial_state(algorithm, len(rows)))
        self.acting = Acting(
            algorithm=algorithm,
            action_space=environment.action_space,
            blocks=blocks,
            execution=execution,
            summaries=summaries,
            has_state=not is_empty(self.rollout.initial_state),
        )
        self.replay: Replay | None = None
        self._seen: list[Seen] = []

    @abstractmethod
    def fill_replay(self, length: int, keeps_unroll: bool) -> Rows | None:
        """Adds `length` new steps to the replay buffer, and returns them if `keeps_unroll`."""

    @abstractmethod
    def unroll(self, length: int, purpose: Purpose) -> tuple[Rows, list[Experience]]:
        """Takes `length` steps, and returns them.

        For `Purpose.GRAPH`, the second result holds each block's unroll with its autograd graph.
        """

    def state_dict(self) -> list[dict[str, Any]]:
        """Returns the current time step and recurrent state of each row."""
        return self.rollout.state_dict()

    def restore(self, steps: int, first: TimeStep, saved: Mapping[int, Any]) -> None:
        """Restores the rows from a checkpoint. See `Rollout.restore` for the arguments."""
        self.rollout.restore(steps, first, saved)

    def take_seen(self) -> list[Seen]:
        """Returns the steps since the last call, in the form that the normalizers need."""
        seen, self._seen = self._seen, []
        return seen

    def _note_seen(self, starts: Steps, results: Steps, present: Tensor | None = None) -> None:
        if (normalizers := self._algorithm.normalizers).is_active:
            observation = starts.stacked(lambda x: normalizers.needed(x.observation))
            reward, done = results.stacked(lambda x: (x.reward, x.is_first))
            # The algorithm's own `unroll` may change the rewards before the normalizers get them.
            self._seen.append(Seen(observation, reward.clone(), done, present))

    def _as_rows(self, unroll: Unroll, purpose: Purpose, present: Tensor | None = None) -> Rows:
        reward, done, truncated, terminated = unroll.results.stacked(
            lambda x: (x.reward, x.is_first, x.truncated, x.terminated)
        )
        action, info, before, seen, kept = unroll.choices.stacked(
            lambda x: (x.action, x.info, x.before, x.seen, x.kept)
        )
        time_steps = None
        if purpose is Purpose.ACTING_AGAIN:
            time_steps = seen or unroll.starts.stacked()
            observation = time_steps.observation
        elif tensors_in(seen):
            observation = seen
        else:
            observation = unroll.starts.stacked(lambda x: x.observation)
            observation = self._algorithm.normalizers.observation(observation)
        values = torch.zeros_like(reward)
        if _estimates_values(self._algorithm):
            # An episode that is cut off, by a time limit or by the unroll's end, is bootstrapped.
            cut = torch.cat([truncated[:-1], ~terminated[-1:]])
            for time in self._times_to_estimate(cut):
                has_state = self.acting.has_state
                state = unroll.choices.at(time).state if has_state else self.rollout.state
                values[time] = self.acting.values(
                    self.rollout, unroll.results.at(time), state, cut[time]
                )
        experience = Experience(observation, action, reward, done, values, info, before)
        return Rows(experience, kept, time_steps=time_steps, present=present)

    def _times_to_estimate(self, cut: Tensor) -> Sequence[int]:
        """Returns the times at which some row of `cut`, `[T, B]`, may need a bootstrap value."""
        if self._is_batched and not cut.is_cpu:
            return range(len(cut))  # reading `cut` would make the host wait for the GPU
        # All workers estimate at the last step, so that their stages see the same changes.
        return [*np.flatnonzero(fetch(cut)[:-1].any(1)).tolist(), len(cut) - 1]


class Collector(RowCollector):
    """Collects steps from a single-agent environment, in which each slot is one row."""

    def __init__(
        self,
        algorithm: Algorithm,
        environment: Environment,
        seed: int,
        blocks: Blocks,
        execution: Execution,
        summaries: Summaries,
    ) -> None:
        super().__init__(algorithm, environment, seed, blocks, execution, summaries)
        self._environment = environment
        environment.report = summaries.add_entries
        self._simulation: Stage | None = None
        if simulators := environment.recordable_simulators:
            self._simulation = execution.stage(
                kind="simulation",
                name=f"{type(simulators[0]).__name__}.step with the policy",
                function=self._act_and_step,
                module=WithObjects(algorithm, simulators),
            )
            self._simulation.blocks = len(blocks.sizes)
            self._simulation.rule = (
                "So the environment runs as Python. It may change only the tensors that its reset "
                "has left, and must keep their shapes and types"
            )
        self._halves = [
            Rollout(seed, slots, initial_state(algorithm, len(slots)))
            for slots in environment.halves
        ]

    @torch.no_grad()
    def fill_replay(self, length: int, keeps_unroll: bool) -> Rows | None:
        with self.acting.mode_for(Purpose.REPLAY):
            steps = self._take_steps(length, Purpose.REPLAY, keeps_choices=keeps_unroll)
        return self._as_rows(steps, Purpose.REPLAY) if keeps_unroll else None

    def unroll(self, length: int, purpose: Purpose) -> tuple[Rows, list[Experience]]:
        with self.acting.mode_for(purpose):
            steps = self._take_steps(length, purpose, keeps_choices=True)
        rows, graphs = self._as_rows(steps, purpose), []
        by_block = zip(*steps.graphs, strict=True)
        for own, choices in zip(row_slices(self._blocks.sizes), by_block, strict=False):
            action, info, state = stack_steps([(x.action, x.info, x.before) for x in choices])
            facts = self._blocks.own(rows.batch._replace(action=(), info=(), state=()), own, dim=1)
            graphs.append(facts._replace(action=action, info=info, state=state))
        return rows, graphs

    @torch.no_grad()
    def add_demonstrations(
        self, demonstrations: Demonstrations, update_normalizers: Callable[[list[Seen]], None]
    ) -> None:
        """Fills the empty replay buffer with demonstrations, without stepping the environments.

        The algorithm also acts on the demonstrated steps, as it does on random warm-up steps,
        because the buffer needs its `info` and recurrent state.
        """
        environment, whole, replay = self._environment, self.rollout, cast(Replay, self.replay)
        live = whole.steps, whole.time_step, whole.state
        with patiently("the demonstrations to be read"):
            start, played = demonstrations.play(map_tensors(fetch, whole.time_step.observation))
        whole.move_to(0, environment.on_device(start), whole.state)
        replay.move_to(whole.time_step.observation)
        for action, on_host in played:
            with self.acting.mode_for(Purpose.REPLAY):
                choice = self.acting.choose(whole, Purpose.REPLAY)
                action = map_leaves(
                    lambda own, x: send(x, own.device, own.dtype), choice.action, action
                )
                choice = self.acting.instead(action, choice, whole)
            result = environment.on_device(on_host)
            if (normalizers := self._algorithm.normalizers).is_active:
                seen = Seen(
                    normalizers.needed(whole.time_step.observation), result.reward, result.is_first
                )
                self._seen.append(stack_steps([seen]))
            replay.add(action, choice.info, choice.before, result, on_host)
            whole.move_to(replay.steps, result, choice.state)
            if replay.steps % _NORMALIZED_AT_ONCE == 0:
                update_normalizers(self.take_seen())
        whole.move_to(*live)

    # Taking steps.

    def _take_steps(self, count: int, purpose: Purpose, keeps_choices: bool) -> Unroll:
        whole = self.rollout
        if self._steps_with_simulator(purpose):
            unroll = self._simulated_steps(count, purpose)
        else:
            unroll = Unroll(Steps(count), Steps(count, self._is_native), Steps(count), graphs=[])
            if self._environment.runs_users_code or purpose is Purpose.GRAPH:
                self._quiet.period = None
            keeps_steps = keeps_choices or self._algorithm.normalizers.is_active
            with closing(self._single_steps(count, purpose, unroll)) as steps:
                for choice, result, is_borrowed in steps:
                    if keeps_choices:
                        unroll.choices.add(choice, is_borrowed)
                    if keeps_steps:
                        unroll.starts.add(whole.time_step)
                        unroll.results.add(result)
                    whole.move_to(self._environment.steps, result, choice.state)
                    if self.replay:
                        on_host = self._environment.latest_on_host()
                        self.replay.add(choice.action, choice.info, choice.before, result, on_host)
        # The state may be a recording's output, which the next call would overwrite.
        if self.acting.has_state and purpose is not Purpose.GRAPH:
            whole.state = map_tensors(Tensor.clone, whole.state)
        self._note_seen(unroll.starts, unroll.results)
        return unroll

    def _single_steps(
        self, count: int, purpose: Purpose, unroll: Unroll
    ) -> Generator[tuple[Choice, TimeStep, bool], None, None]:
        """Yields each choice, its result, and whether the next step will overwrite the choice."""
        if self._halves:
            yield from self._overlapped_steps(count, purpose)
            return
        whole, environment, stage = self.rollout, self._environment, self.acting.stage
        first_states = self.acting.begin_unroll(whole)
        if purpose is not Purpose.GRAPH or not self._blocks.count:
            is_graph = purpose is Purpose.GRAPH
            with self._quiet.holding(not (environment.runs_users_code or is_graph)):
                for _ in range(count):
                    choice = self.acting.choose(whole, purpose)
                    yield choice, environment.step(choice.action), stage.has_played and not is_graph
            return
        # Each block needs a separate autograd graph, because each has its own backward pass.
        slices = row_slices(self._blocks.sizes)
        states = [self._blocks.own(whole.state, rows) for rows in slices]

        def in_block(rows: slice, state: Any, first_state: Any) -> Choice:
            time_step = self._blocks.own(whole.time_step, rows)
            return self.acting.act_in_block(time_step, state, first_state, rows, purpose)

        for _ in range(count):
            with context(noise=whole.noise), self._around_kernels():
                graphs = self._blocks.map(in_block, slices, states, first_states)
            unroll.graphs.append(graphs)
            states = [choice.state for choice in graphs]
            choice = map_tensors(Tensor.detach, joined([x._replace(info=()) for x in graphs]))
            yield choice, environment.step(choice.action), False

    def _overlapped_steps(
        self, count: int, purpose: Purpose
    ) -> Iterator[tuple[Choice, TimeStep, bool]]:
        """One half of the slots steps in the background while the networks choose for the other."""
        environment, whole, under_way = self._environment, self.rollout, deque[Choice]()

        def start(index: int) -> None:
            choice = self.acting.choose(self._halves[index], purpose)
            under_way.append(
                map_tensors(Tensor.clone, choice) if self.acting.stage.has_played else choice
            )
            environment.start_half(index, under_way[-1].action)

        sizes = [len(half.slots) for half in self._halves]
        now = whole.time_step, map_tensors(Tensor.detach, whole.state)
        for index, (time_step, state) in enumerate(separated(now, sizes)):
            self._halves[index].move_to(whole.steps, time_step, state)
            self.acting.begin_unroll(self._halves[index])
            start(index)
        for remaining in reversed(range(count)):
            choices = []
            for index, half in enumerate(self._halves):
                choices.append(under_way.popleft())
                half.move_to(half.steps + 1, environment.finish_half(), choices[-1].state)
                if remaining:
                    start(index)
            result = environment.join_halves([half.time_step for half in self._halves])
            yield joined(choices), result, False

    def _steps_with_simulator(self, purpose: Purpose) -> bool:
        """Returns whether a single stage both chooses the actions and steps the environment."""
        if not self._simulation or purpose is Purpose.GRAPH:
            return False
        return self.rollout.steps >= self.acting.random_steps and self._simulation.can_play()

    def _simulated_steps(self, count: int, purpose: Purpose) -> Unroll:
        """Takes `count` steps of a recordable environment. Native code runs them in one call."""
        whole, stage = self.rollout, cast(Stage, self._simulation)
        environment = cast(BatchedEnvironment, self._environment)
        self.acting.begin_unroll(whole)
        first, taken = whole.time_step, Steps(count, self._is_native)
        now = first, whole.state, whole.initial_state
        with context(noise=whole.noise), self._quiet.holding(), one_native_call():
            for _ in range(count):
                now, step, summaries = stage(now, purpose, self._blocks.count)
                taken.add(step, is_borrowed=stage.has_played)
                if summaries:
                    self._summaries.add_entries(summaries)
                environment.count_step()
                whole.noise.step = environment.steps
        choices, results, facts = taken.stacked()
        whole.move_to(
            environment.steps, map_tensors(lambda x: x[-1].clone(), results), state=now[1]
        )
        environment.note_steps(facts, latest=whole.time_step)
        starts = map_leaves(lambda x, later: torch.cat([x[None], later[:-1]]), first, results)
        unroll = Unroll(
            starts=Steps.of(starts, count),
            choices=Steps.of(choices, count),
            results=Steps.of(results, count),
            graphs=[],
        )
        if self.replay:
            on_host = Steps.of(environment.on_host(results), count)
            for time in range(count):
                choice, result = unroll.choices.at(time), unroll.results.at(time)
                self.replay.add(choice.action, choice.info, choice.before, result, on_host.at(time))
        return unroll

    def _act_and_step(self, now: tuple[TimeStep, Any, Any], purpose: Purpose, blocks: int) -> Any:
        """Chooses actions and steps the environment. The simulation stage wraps this function.

        Returns the `now` for the next call, the data that the unroll keeps, and the summaries.
        """
        choice, summaries = self.acting.act_in_all_blocks((*now, None), purpose, blocks)
        environment = cast(BatchedEnvironment, self._environment)
        result, facts, logged = environment.advance(choice.action, before=now[0].observation)
        step = choice._replace(drawn=None), result, facts
        return (result, choice.state, now[2]), step, (*summaries, *logged)


def _estimates_values(algorithm: Algorithm) -> bool:
    is_on_policy = isinstance(algorithm, OnPolicyAlgorithm)
    return is_on_policy and overrides(algorithm, OnPolicyAlgorithm, "estimate_value")
