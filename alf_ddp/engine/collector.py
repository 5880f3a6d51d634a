"""The acting stage, and the steps of a worker's slots that it chooses."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum, auto
from operator import itemgetter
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
from alf_ddp.common.nests import map_tensors, tensors_in
from alf_ddp.common.randomness import ALL_ROWS
from alf_ddp.data.records import Experience, joined, separated, stack_steps
from alf_ddp.data.replay import Replay
from alf_ddp.data.rollout import Rollout, is_empty, restarted
from alf_ddp.data.samplers import Rows
from alf_ddp.distributed.blocks import Blocks, NeedsAllBlocks, alone, row_slices
from alf_ddp.distributed.collectives import patiently
from alf_ddp.distributed.summaries import Entry, Summaries, combined
from alf_ddp.engine.batch_layers import has_dropout
from alf_ddp.engine.execution import Execution
from alf_ddp.environments import TimeStep
from alf_ddp.environments.demonstrations import Demonstrations
from alf_ddp.environments.environment import Environment
from alf_ddp.environments.nested_spaces import split_mask
from alf_ddp.networks.action_box import bounded_entries, is_continuous
from alf_ddp.networks.recurrent import check_state

_STEPS_AT_ONCE = 4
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
    drawn: int


class _Step(NamedTuple):
    """One step of all of the worker's slots.

    Attributes:
        graphs: each block's own choice, where the loss goes through those.
    """

    start: TimeStep
    choice: _Choice
    result: TimeStep
    graphs: Sequence[_Choice] = ()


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
        self._stage.blocks = len(blocks.sizes)
        self.rollout = rollout(environment.slots)
        self._halves = [rollout(slots) for slots in environment.halves]
        self._has_state = not is_empty(self.rollout.initial_state)
        self._needs_all_blocks = False
        self.replay: Replay | None = None
        self._for_replay: list[Any] = []
        self.random_steps = 0.0
        self._switched = _switched_by_eval(algorithm)
        # On-policy, learning repeats the very dropout of acting, so that the policy is the same.
        is_on_policy = isinstance(algorithm, OnPolicyAlgorithm)
        self._switched_to_act = [x for x in self._switched if not (is_on_policy and has_dropout(x))]

    @torch.no_grad()
    def fill_replay(self, length: int, keeps_unroll: bool) -> Rows | None:
        """Takes `length` steps."""
        steps = []
        with _evaluation_mode(self._switched_to_act):
            for step in self._take_steps(length, Purpose.REPLAY):
                steps += [step] if keeps_unroll else []
                if len(self._for_replay) == _STEPS_AT_ONCE:
                    self._add_to_replay()
        self._add_to_replay()
        return self._as_rows(steps, Purpose.REPLAY) if keeps_unroll else None

    def unroll(self, length: int, purpose: Purpose) -> tuple[Rows, list[Experience]]:
        """Takes `length` steps. For `Purpose.GRAPH`, it also gives each block's with its graph."""
        # Where the loss is taken from these very steps, they are the learning too.
        with _evaluation_mode(self._switched_to_act if purpose is Purpose.EPOCHS else ()):
            steps = list(self._take_steps(length, purpose))
        rows, graphs = self._as_rows(steps, purpose), []
        by_block = zip(*(step.graphs for step in steps), strict=True)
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
            with _evaluation_mode(self._switched_to_act):
                choice = self._choose(whole, Purpose.REPLAY)
                action = send(action, environment.device, choice.action.dtype)
                choice = self._instead(action, choice, whole)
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

    # Taking steps.

    def _take_steps(self, count: int, purpose: Purpose) -> Iterator[_Step]:
        if self._halves:
            yield from self._overlapped_steps(count, purpose)
            return
        whole = self.rollout
        first_states = self._begin_unroll(whole)
        if purpose is not Purpose.GRAPH or not self._blocks.count:
            for _ in range(count):
                choice = self._choose(whole, purpose)
                yield self._arrive(choice, self._environment.step(choice.action))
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
            states = [choice.state for choice in graphs]
            choice = map_tensors(Tensor.detach, joined([x._replace(info=()) for x in graphs]))
            step = self._arrive(choice, self._environment.step(choice.action))
            yield step._replace(graphs=graphs)

    def _overlapped_steps(self, count: int, purpose: Purpose) -> Iterator[_Step]:
        """One half of the slots steps in the background while the networks choose for the other."""
        environment, whole, under_way = self._environment, self.rollout, deque[_Choice]()

        def start(index: int) -> None:
            under_way.append(self._choose(self._halves[index], purpose))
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
            yield self._arrive(joined(choices), result)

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

    def _arrive(self, choice: _Choice, result: TimeStep) -> _Step:
        start = self.rollout.time_step
        self._algorithm.normalizers.record(start.observation, result)
        self.rollout.move_to(self._environment.steps, result, choice.state)
        if self.replay:
            on_host = self._environment.latest_on_host()
            self._for_replay.append((choice.action, choice.info, choice.before, result, on_host))
        return _Step(start, choice, result)

    # Choosing actions.

    def _choose(self, rollout: Rollout, purpose: Purpose) -> _Choice:
        now = rollout.time_step, rollout.state, rollout.initial_state
        with context(noise=rollout.noise):
            if purpose is Purpose.GRAPH:
                with self._around_kernels():
                    return self._act(*now, ALL_ROWS, purpose)
            choice, summaries = self._stage(now, purpose, self._blocks.count)
        if summaries:
            self._summaries.add_entries(summaries)
        if self._stage.has_played:
            choice = map_tensors(Tensor.clone, choice)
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

    def _as_rows(self, steps: Sequence[_Step], purpose: Purpose) -> Rows:
        normalizers = self._algorithm.normalizers
        reward, done, truncated, terminated = stack_steps(
            [(x.reward, x.is_first, x.truncated, x.terminated) for *_, x, _ in steps]
        )
        action, info, before, seen, kept = stack_steps(
            [(x.action, x.info, x.before, x.seen, x.kept) for _, x, *_ in steps]
        )
        time_steps = None
        if purpose is Purpose.ACTING_AGAIN:
            time_steps = seen or stack_steps([step.start for step in steps])
            observation = time_steps.observation
        elif tensors_in(seen):
            observation = seen
        else:
            observation = normalizers.observation(stack_steps([x.start.observation for x in steps]))
        values = torch.zeros_like(reward)
        if not isinstance(self._algorithm, OffPolicyAlgorithm):
            # An episode that goes on unseen needs the value of what its action led to. Which do is
            # asked once for the unroll, since on a GPU the answer has to be waited for.
            self._bootstrap(values, fetch(torch.cat([truncated[:-1], ~terminated[-1:]])), steps)
        experience = Experience(observation, action, reward, done, values, info, before)
        return Rows(experience, kept, time_steps=time_steps)

    def _bootstrap(self, values: Tensor, cut: np.ndarray, steps: Sequence[_Step]) -> None:
        """Writes `estimate_value` into `values`, `[T, B]`, where `cut` holds."""
        algorithm = cast(OnPolicyAlgorithm, self._algorithm)

        def in_block(own: slice) -> None:
            for time in np.flatnonzero(cut[:, own].any(1)).tolist():
                rows = send(np.flatnonzero(cut[time, own]) + own.start, values.device)
                step = steps[time]
                result, state = map_tensors(itemgetter(rows), (step.result, step.choice.state))
                result = result._replace(
                    observation=result.next_observation, is_first=torch.zeros_like(result.is_first)
                )
                with context(noise=self.rollout.noise, draws=Draws(own, position=LATER_DRAWS)):
                    values[time, rows] = algorithm.estimate_value(
                        algorithm.normalizers.time_step(result), state
                    )

        with torch.no_grad(), _evaluation_mode(self._switched), self._around_kernels():
            self._blocks.map(in_block, row_slices(self._blocks.sizes))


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
