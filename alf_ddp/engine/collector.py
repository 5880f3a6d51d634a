"""The acting stage, and the steps of a worker's slots that it chooses."""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from enum import Enum, auto
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor

from alf_ddp.algorithms.base import (
    Algorithm,
    OffPolicyAlgorithm,
    OnPolicyAlgorithm,
    act,
    initial_state,
)
from alf_ddp.algorithms.context import LATER_DRAWS, Draws, Kept, context, summaries_into
from alf_ddp.algorithms.temporal_difference import TdAlgorithm
from alf_ddp.common.device_copies import fetch, send
from alf_ddp.common.nests import joined, map_leaves, map_tensors, tensors_in
from alf_ddp.common.randomness import ALL_ROWS
from alf_ddp.data.records import Experience, separated, stack_steps
from alf_ddp.data.replay import Replay
from alf_ddp.data.rollout import Rollout, is_empty, restarted
from alf_ddp.data.samplers import Rows
from alf_ddp.data.steps import Steps
from alf_ddp.distributed.blocks import Blocks, NeedsAllBlocks, alone, row_slices
from alf_ddp.distributed.collectives import patiently
from alf_ddp.distributed.summaries import Entry, Summaries, combined
from alf_ddp.engine.batch_layers import has_dropout
from alf_ddp.engine.execution import Execution
from alf_ddp.environments import TimeStep
from alf_ddp.environments.backends.batched import BatchedEnvironment
from alf_ddp.environments.demonstrations import Demonstrations
from alf_ddp.environments.environment import Environment
from alf_ddp.environments.nested_spaces import split_mask
from alf_ddp.networks.action_box import bounded_entries, is_continuous
from alf_ddp.networks.normalizers import Seen
from alf_ddp.networks.recurrent import check_state
from alf_ddp.recording.backends.native.queue import one_native_call
from alf_ddp.recording.declarations import WithObjects, is_marked
from alf_ddp.recording.stage import Stage

_NORMALIZED_AT_ONCE = 256  # steps of demonstrations


class Purpose(Enum):
    """How the steps will be learned from, which decides what acting must keep of them."""

    REPLAY = auto()
    EPOCHS = auto()  # `train_step` runs on minibatches of the unroll
    ACTING_AGAIN = auto()  # the learning stage runs `rollout_step` again, on the whole unroll
    GRAPH = auto()  # the loss goes through the graph that acting has made


class _Choice(NamedTuple):
    """An `AlgStep` of some rows, with the state `before` it.

    Attributes:
        seen: the normalized observation, or time step, if learning needs that.
        drawn: the position of the next draw of this step.
    """

    action: Tensor
    state: Any
    info: Any
    before: Any
    seen: Any
    kept: Kept
    drawn: Any


class _Unroll(NamedTuple):
    """Steps of all of the worker's slots.

    Attributes:
        starts, results: the `TimeStep` before each `_Choice`, and the one after it.
        graphs: for each step, each block's own choice, where the loss goes through those.
    """

    starts: Steps
    choices: Steps
    results: Steps
    graphs: list[Sequence[_Choice]]


class Collector:
    """Steps the environments, and hands what happened to the normalizers and to any `replay`.

    Attributes:
        rollout: of all this worker's slots.
        random_steps: until a slot has taken this many, its actions are uniformly random.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        environment: Environment,
        seed: int,
        blocks: Blocks,
        execution: Execution,
        summaries: Summaries,
    ) -> None:
        def rollout(slots: range) -> Rollout:
            return Rollout(seed, slots, initial_state(algorithm, len(slots)))

        self._algorithm, self._environment, self._blocks = algorithm, environment, blocks
        self._summaries, self._around_kernels = summaries, execution.around_kernels
        name = f"{type(algorithm).__name__}.rollout_step"
        self._stage = execution.stage("acting", name, self._act_in_all_blocks)
        name = f"{type(algorithm).__name__}.estimate_value"
        self._estimate = execution.minor_stage("estimate", name, self._estimate_in_all_blocks)
        self._stage.blocks = self._estimate.blocks = len(blocks.sizes)
        self._simulation: Stage | None = None
        if simulators := environment.recordable_simulators:
            self._simulation = execution.stage(
                kind="simulation",
                name=f"{type(simulators[0]).__name__}.step with the policy",
                function=self._act_and_step,
                module=WithObjects(algorithm, simulators),
            )
            self._simulation.blocks = len(blocks.sizes)
        self._is_native, self._quiet = execution.is_native, execution.quiet
        self.rollout = rollout(environment.slots)
        self._halves = [rollout(slots) for slots in environment.halves]
        self._has_state = not is_empty(self.rollout.initial_state)
        self._needs_all_blocks = False
        self.replay: Replay | None = None
        self._seen: list[Seen] = []
        self.random_steps = 0.0
        self._switched = _switched_by_eval(algorithm)
        # On-policy, learning repeats the very dropout of acting, so that the policy is the same.
        is_on_policy = isinstance(algorithm, OnPolicyAlgorithm)
        self._switched_to_act = [x for x in self._switched if not (is_on_policy and has_dropout(x))]

    @torch.no_grad()
    def fill_replay(self, length: int, keeps_unroll: bool) -> Rows | None:
        """Takes `length` steps."""
        with _evaluation_mode(self._switched_to_act):
            steps = self._take_steps(length, Purpose.REPLAY, keeps_choices=keeps_unroll)
        return self._as_rows(steps, Purpose.REPLAY) if keeps_unroll else None

    def unroll(self, length: int, purpose: Purpose) -> tuple[Rows, list[Experience]]:
        """Takes `length` steps. For `Purpose.GRAPH`, it also gives each block's with its graph."""
        # Where the loss is taken from these very steps, they are the learning too.
        with _evaluation_mode(self._switched_to_act if purpose is Purpose.EPOCHS else ()):
            steps = self._take_steps(length, purpose, keeps_choices=True)
        rows, graphs = self._as_rows(steps, purpose), []
        by_block = zip(*steps.graphs, strict=True)
        for own, choices in zip(row_slices(self._blocks.sizes), by_block, strict=False):
            action, info, state = stack_steps([(x.action, x.info, x.before) for x in choices])
            facts = self._blocks.own(rows.batch._replace(action=(), info=(), state=()), own, dim=1)
            graphs.append(facts._replace(action=action, info=info, state=state))
        return rows, graphs

    @torch.no_grad()
    def can_act_again(self) -> bool:
        """Whether `rollout_step` is recorded, and so is known to repeat itself on the same rows."""
        if self._needs_all_blocks or not self._stage.can_play():
            return False
        try:
            if not self._stage.has_recordings:
                with alone():  # statistics over one step's rows would not be those of the unroll
                    self._choose(self.rollout, Purpose.ACTING_AGAIN)
        except NeedsAllBlocks:
            self._needs_all_blocks = True
        return self._stage.has_recordings

    @torch.no_grad()
    def add_demonstrations(
        self, demonstrations: Demonstrations, update_normalizers: Callable[[list[Seen]], None]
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
            with _evaluation_mode(self._switched_to_act):
                choice = self._choose(whole, Purpose.REPLAY)
                action = send(action, environment.device, choice.action.dtype)
                choice = self._instead(action, choice, whole)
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

    def take_seen(self) -> list[Seen]:
        """The steps since the last call, as the normalizers need them."""
        seen, self._seen = self._seen, []
        return seen

    def _note_seen(self, starts: Steps, results: Steps) -> None:
        if (normalizers := self._algorithm.normalizers).is_active:
            observation = starts.stacked(lambda x: normalizers.needed(x.observation))
            self._seen.append(Seen(observation, *results.stacked(lambda x: (x.reward, x.is_first))))

    # Taking steps.

    def _take_steps(self, count: int, purpose: Purpose, keeps_choices: bool) -> _Unroll:
        whole = self.rollout
        if self._steps_with_simulator(purpose):
            unroll = self._simulated_steps(count, purpose)
        else:
            unroll = _Unroll(Steps(count), Steps(count, self._is_native), Steps(count), graphs=[])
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
        if self._has_state and purpose is not Purpose.GRAPH:  # it may be a recording's
            whole.state = map_tensors(Tensor.clone, whole.state)
        self._note_seen(unroll.starts, unroll.results)
        return unroll

    def _single_steps(
        self, count: int, purpose: Purpose, unroll: _Unroll
    ) -> Generator[tuple[_Choice, TimeStep, bool], None, None]:
        """Gives each choice, its result, and whether the next choice will overwrite this one."""
        if self._halves:
            yield from self._overlapped_steps(count, purpose)
            return
        whole, environment, stage = self.rollout, self._environment, self._stage
        first_states = self._begin_unroll(whole)
        if purpose is not Purpose.GRAPH or not self._blocks.count:
            is_graph = purpose is Purpose.GRAPH
            with self._quiet.holding(not (environment.runs_users_code or is_graph)):
                for _ in range(count):
                    choice = self._choose(whole, purpose)
                    yield choice, environment.step(choice.action), stage.has_played and not is_graph
            return
        # Each block keeps its graph to itself, since each has a backward pass of its own.
        slices = row_slices(self._blocks.sizes)
        states = [self._blocks.own(whole.state, rows) for rows in slices]

        def in_block(rows: slice, state: Any, first_state: Any) -> _Choice:
            time_step = self._blocks.own(whole.time_step, rows)
            return self._act(time_step, state, first_state, rows, purpose)

        for _ in range(count):
            with context(noise=whole.noise), self._around_kernels():
                graphs = self._blocks.map(in_block, slices, states, first_states)
            unroll.graphs.append(graphs)
            states = [choice.state for choice in graphs]
            choice = map_tensors(Tensor.detach, joined([x._replace(info=()) for x in graphs]))
            yield choice, environment.step(choice.action), False

    def _overlapped_steps(
        self, count: int, purpose: Purpose
    ) -> Iterator[tuple[_Choice, TimeStep, bool]]:
        """One half of the slots steps in the background while the networks choose for the other."""
        environment, whole, under_way = self._environment, self.rollout, deque[_Choice]()

        def start(index: int) -> None:
            choice = self._choose(self._halves[index], purpose)
            under_way.append(
                map_tensors(Tensor.clone, choice) if self._stage.has_played else choice
            )
            environment.start_half(index, under_way[-1].action)

        sizes = [len(half.slots) for half in self._halves]
        now = whole.time_step, map_tensors(Tensor.detach, whole.state)
        for index, (time_step, state) in enumerate(separated(now, sizes)):
            self._halves[index].move_to(whole.steps, time_step, state)
            self._begin_unroll(self._halves[index])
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
        """Whether one stage holds both the policy's step and the environment's."""
        if not self._simulation or purpose is Purpose.GRAPH:
            return False
        return self.rollout.steps >= self.random_steps and self._simulation.can_play()

    def _simulated_steps(self, count: int, purpose: Purpose) -> _Unroll:
        """As native code, all of them are one call."""
        whole, stage = self.rollout, cast(Stage, self._simulation)
        environment = cast(BatchedEnvironment, self._environment)
        self._begin_unroll(whole)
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
        whole.move_to(environment.steps, map_tensors(lambda x: x[-1], results), state=now[1])
        environment.note_steps(facts, latest=whole.time_step)
        starts = map_leaves(lambda x, later: torch.cat([x[None], later[:-1]]), first, results)
        unroll = _Unroll(*(Steps.of(x, count) for x in (starts, choices, results)), graphs=[])
        if self.replay:
            on_host = Steps.of(environment.on_host(results), count)
            for time in range(count):
                choice, result = unroll.choices.at(time), unroll.results.at(time)
                self.replay.add(choice.action, choice.info, choice.before, result, on_host.at(time))
        return unroll

    def _act_and_step(self, now: tuple[TimeStep, Any, Any], purpose: Purpose, blocks: int) -> Any:
        """The stage. It gives the next `now`, what the unroll keeps, and the summaries."""
        choice, summaries = self._act_in_all_blocks(now, purpose, blocks)
        environment = cast(BatchedEnvironment, self._environment)
        result, facts = environment.advance(choice.action, before=now[0].observation)
        step = choice._replace(drawn=None), result, facts
        return (result, choice.state, now[2]), step, summaries

    def _begin_unroll(self, rollout: Rollout) -> list[Any]:
        """Cuts the state's graph, and gives each block's first state again: it may be learned."""
        sizes = self._sizes(len(rollout.slots))
        if not self._has_state:
            return [rollout.initial_state] * len(sizes)

        def in_block(rows: slice, size: int) -> Any:
            with context(noise=rollout.noise, draws=Draws(rows, position=LATER_DRAWS)):
                return initial_state(self._algorithm, size)

        first_states = self._blocks.map(in_block, row_slices(sizes), sizes)
        rollout.state = map_tensors(Tensor.detach, rollout.state)
        rollout.initial_state = joined(first_states)
        return first_states

    def _sizes(self, rows: int) -> tuple[int, ...]:
        """The blocks' sizes. Only a worker without fixed blocks can act for half its slots."""
        return self._blocks.sizes if self._blocks.count else (rows,)

    # Choosing actions.

    def _choose(self, rollout: Rollout, purpose: Purpose) -> _Choice:
        """The next call may overwrite its tensors."""
        now = rollout.time_step, rollout.state, rollout.initial_state
        with context(noise=rollout.noise):
            if purpose is Purpose.GRAPH:
                with self._around_kernels():
                    return self._act(*now, ALL_ROWS, purpose)
            choice, summaries = self._stage(now, purpose, self._blocks.count)
        if summaries:
            self._summaries.add_entries(summaries)
        if rollout.steps >= self.random_steps:
            return choice
        mask = split_mask(rollout.time_step.observation)[1]
        shape = tuple((choice.action if mask is None else mask).shape)
        uniform = rollout.noise.draw("uniform", shape, position=choice.drawn)
        if mask is None:
            action = _random_like(choice.action, self._environment.action_space, uniform)
        else:
            action = (send(uniform, mask.device) * mask).argmax(-1).to(choice.action.dtype)
        return self._instead(action, choice, rollout)

    def _act_in_all_blocks(
        self, now: tuple[TimeStep, Any, Any], purpose: Purpose, _: int
    ) -> tuple[_Choice, tuple[Entry, ...]]:
        """The stage. It takes the time step, the state, and that of an episode's start."""
        summaries: list[Entry] = []

        def in_block(rows: slice) -> _Choice:
            return self._act(*self._blocks.own(now, rows), rows, purpose)

        with context(report=summaries_into(summaries)):
            choices = self._blocks.map(in_block, row_slices(self._sizes(len(now[0].is_first))))
        if purpose is Purpose.ACTING_AGAIN:  # so a recording runs only what the action needs
            return joined([choice._replace(info=()) for choice in choices]), ()
        return joined(choices), combined(summaries)

    def _act(
        self, time_step: TimeStep, state: Any, first_state: Any, rows: slice, purpose: Purpose
    ) -> _Choice:
        """For one block."""
        algorithm, size = self._algorithm, len(time_step.is_first)
        before = restarted(state, first_state, time_step.is_first)
        normalized = algorithm.normalizers.time_step(time_step)
        draws = Draws(
            rows,
            size,
            keeps_dropout=purpose in (Purpose.EPOCHS, Purpose.ACTING_AGAIN),
            keeps_samples=purpose is Purpose.ACTING_AGAIN,
        )
        with context(draws=draws):
            action, state, info = act(algorithm, normalized, before)
        if self._has_state or tensors_in(state):
            check_state(algorithm, before, returned=state, rows=size)
        seen: Any = ()
        if normalized is not time_step and purpose is not Purpose.REPLAY:
            seen = normalized if purpose is Purpose.ACTING_AGAIN else normalized.observation
        return _Choice(action, state, info, before, seen, draws.kept, draws.position)

    def _instead(self, action: Tensor, choice: _Choice, rollout: Rollout) -> _Choice:
        """The choice with another action, which any recurrent critic then remembers."""
        algorithm = self._algorithm
        if not (isinstance(algorithm, TdAlgorithm) and algorithm.is_recurrent):
            return choice._replace(action=action)

        def remembered(rows: slice) -> Any:
            whole = rollout.time_step.observation, action, choice.before, choice.state
            observation, *others = self._blocks.own(whole, rows)
            return algorithm.state_with_action(
                algorithm.normalizers.observation(observation), *others
            )

        with torch.no_grad(), self._around_kernels():
            states = self._blocks.map(remembered, row_slices(self._sizes(len(action))))
        return choice._replace(action=action, state=joined(states))

    # An unroll as an `Experience`.

    def _as_rows(self, unroll: _Unroll, purpose: Purpose) -> Rows:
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
        if not isinstance(self._algorithm, OffPolicyAlgorithm):
            # An episode that goes on unseen needs the value of what its action led to.
            self._bootstrap(values, torch.cat([truncated[:-1], ~terminated[-1:]]), unroll)
        experience = Experience(observation, action, reward, done, values, info, before)
        return Rows(experience, kept, time_steps=time_steps)

    def _bootstrap(self, values: Tensor, cut: Tensor, unroll: _Unroll) -> None:
        """Writes `estimate_value` into `values`, `[T, B]`, where `cut` holds."""
        is_recordable = is_marked(cast(OnPolicyAlgorithm, self._algorithm).estimate_value)
        with torch.no_grad(), _evaluation_mode(self._switched), context(noise=self.rollout.noise):
            # On a GPU the answer has to be waited for, so this asks once for the whole unroll.
            for time in np.flatnonzero(fetch(cut).any(1)).tolist():
                state = unroll.choices.at(time).state if self._has_state else self.rollout.state
                after = unroll.results.at(time), state, cut[time]
                if is_recordable:
                    values[time] = self._estimate(after, self._blocks.count)
                else:
                    self._quiet.disturb()
                    with self._around_kernels():
                        values[time] = self._estimate_in_all_blocks(after, self._blocks.count)

    def _estimate_in_all_blocks(self, after: tuple[TimeStep, Any, Tensor], _: int) -> Tensor:
        """The stage. It takes a step's result, the state after it, and which rows need a value."""
        algorithm, (result, state, cut) = cast(OnPolicyAlgorithm, self._algorithm), after
        result = result._replace(
            observation=result.next_observation, is_first=torch.zeros_like(cut)
        )

        def in_block(rows: slice) -> Tensor:
            time_step, own_state = self._blocks.own((result, state), rows)
            size = len(time_step.is_first)
            with context(draws=Draws(rows, size, position=LATER_DRAWS)):
                value = algorithm.estimate_value(
                    algorithm.normalizers.time_step(time_step), own_state
                )
            return torch.as_tensor(value).expand(size)

        estimates = joined(self._blocks.map(in_block, row_slices(self._blocks.sizes)))
        return torch.where(cut, estimates, 0)


@contextmanager
def _evaluation_mode(modules: Sequence[torch.nn.Module]) -> Iterator[None]:
    """`eval()` on `modules`, without its walk. Each then gets its own mode back."""
    training = [attributes for attributes in map(vars, modules) if attributes["training"]]
    for attributes in training:
        attributes["training"] = False
    try:
        yield
    finally:
        for attributes in training:
            attributes["training"] = True


def _switched_by_eval(algorithm: Algorithm) -> list[torch.nn.Module]:
    """The modules inside it, but for those whose own `train` keeps them in training mode."""
    modes = {module: module.training for module in algorithm.modules()}
    for network in algorithm.children():
        network.eval()
    switched = [module for module in modes if not module.training]
    for network in algorithm.children():
        network.train(modes[network])
    for module, training in modes.items():
        module.training = training
    return switched


def _random_like(action: Tensor, space: Space[Any], uniform: np.ndarray) -> Tensor:
    """Uniform over `space`; where there is no such thing, `action` itself."""
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        values = uniform * (space.n if isinstance(space, spaces.Discrete) else space.nvec) // 1
    elif isinstance(space, spaces.Box) and is_continuous(space) and bounded_entries(space).all():
        values = space.low + uniform * (space.high - space.low)
    else:
        return action
    return send(values, action.device, action.dtype)
