"""A worker's part of one iteration: collect, then sample and update, as often as the plan says."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from alf_ddp.algorithms.base import (
    Algorithm,
    OffPolicyAlgorithm,
    OnPolicyAlgorithm,
    context,
    defines,
    learns_through_unroll,
    track_attributes,
)
from alf_ddp.algorithms.temporal_difference import learns_from_sequences
from alf_ddp.data.hindsight import Hindsight
from alf_ddp.data.priorities import Priorities
from alf_ddp.data.records import Experience, joined
from alf_ddp.data.replay import Replay, open_replay
from alf_ddp.data.replay_sampler import ReplaySampler
from alf_ddp.data.rollout import Rollout
from alf_ddp.data.samplers import EpochSampler, Group
from alf_ddp.distributed import no_sync
from alf_ddp.distributed.blocks import Blocks, block_index, together
from alf_ddp.distributed.collectives import patiently, rank
from alf_ddp.distributed.decorator import take_first_workers_tensors
from alf_ddp.distributed.nested_state import read_tensors
from alf_ddp.distributed.stopwatch import INFERENCE, LEARNING, OTHER, stopwatch
from alf_ddp.distributed.summaries import Summaries
from alf_ddp.engine.batch_growth import BatchGrowth
from alf_ddp.engine.collector import Collector
from alf_ddp.engine.exact import ChangeWatch
from alf_ddp.engine.execution import Execution
from alf_ddp.engine.minibatch import with_preprocessing
from alf_ddp.engine.plan import Plan
from alf_ddp.engine.update import Update
from alf_ddp.environments import TimeStep
from alf_ddp.environments.demonstrations import Demonstrations
from alf_ddp.environments.environment import Environment
from alf_ddp.optim.schedules import value_at
from alf_ddp.optim.step import Optimizers


class Engine:
    """Owns all of a run's state but the algorithm's weights. Call `start` or `resume` first.

    Args:
        algorithm: on the environment's device.
        threads: how many blocks may run side by side.
        folder: where the batch sizes are written.
        was_native, others_lack: as for `Execution`.

    Attributes:
        attributes: knows which of the algorithm's plain attributes have changed.
        restarted: the rows of the slots whose open episodes `resume` could not bring back.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        environment: Environment,
        plan: Plan,
        seed: int,
        threads: int = 1,
        folder: Path | None = None,
        was_native: Sequence[str] | None = None,
        others_lack: str | None = None,
    ) -> None:
        self.algorithm, self.environment, self.plan = algorithm, environment, plan
        self.summaries = summaries = Summaries()
        self.execution = execution = Execution(algorithm, plan, summaries, was_native, others_lack)
        self.optimizers = Optimizers(algorithm, algorithm.parameter_groups(), summaries)
        if plan.partition_optimizer:
            self.optimizers.partition(plan.reduce_scatter_gradients, exact=plan.exact_blocks > 0)
        if execution.is_native:
            self.optimizers.step_natively()
        self.growth = BatchGrowth(plan, self.optimizers.torch_optimizers, summaries, folder)
        self.restarted = np.zeros(0, np.int64)
        gains = execution.is_large and execution.is_marked and environment.device.type == "cpu"
        self._blocks = blocks = Blocks(plan.exact_blocks, threads if gains else 1)
        self._watch = ChangeWatch(algorithm, blocks)
        self._collector = Collector(algorithm, environment, seed, blocks, execution)
        self._rollouts = self._collector.block_rollouts
        self._sampling = seed, environment, [rollout.slots for rollout in self._rollouts]
        self._epoch_sampler = EpochSampler(*self._sampling, plan.mini_batch_length)
        self._replay_sampler: ReplaySampler | None = None
        parts = self.optimizers, self.growth, summaries
        self._update = Update(algorithm, plan, blocks, execution, *parts)
        self._waiting: list[list[Experience]] = []  # a round's unrolls so far, by block
        self.attributes = track_attributes(algorithm)  # last, since the parts above set some

    def iterate(self, progress: float, remaining: int | None = None) -> None:
        """One iteration, of the `remaining` that the run has left."""
        algorithm = self.algorithm
        algorithm.progress = progress
        if remaining == 1:  # so that no run ends on a recording that has gone stale
            self.execution.check_soon()
        stopwatch.switch(LEARNING)
        # An algorithm's own `train_iter` comes back to ours through `super()`.
        runner = algorithm if defines(algorithm, "train_iter") else self
        with self.running(), self.growth.iteration(remaining), self._watch.iteration():
            runner.train_iter(self.plan.unroll_length)
            self._update.check()
        stopwatch.switch(OTHER)

    @property
    def time_step(self) -> TimeStep:
        """Where this worker's slots stand."""
        return self._collector.rollout.time_step

    def running(self) -> AbstractContextManager[None]:
        """A block in which the algorithm can sample, summarize and unroll."""
        return context(noise=self._collector.rollout.noise, report=self.summaries.add, runner=self)

    def train_iter(self, unroll_length: int) -> None:
        stopwatch.switch(INFERENCE)
        if isinstance(self.algorithm, OffPolicyAlgorithm):
            self._add_demonstrations()
            self._collector.fill_replay(unroll_length)
            self._end_collecting()
            self._learn(self._replayed(self.algorithm))
        elif learns_through_unroll(self.algorithm):
            with torch.enable_grad(), no_sync(self.algorithm):
                groups = self._as_groups(self._collect(unroll_length))
            self._update(groups, self.growth.collected, self.growth.unrolls)
        else:
            with torch.no_grad():
                self._waiting.append(self._collect(unroll_length))
            if self.growth.collected + 1 == self.growth.unrolls:
                self._learn(self._epochs())

    def unroll(self, unroll_length: int) -> Experience:
        """The caller's rows: its block's, or else the worker's. All blocks step together."""
        if block_index() is None:
            return joined(self._collector.unroll(unroll_length), dim=1)
        return together("an unroll", lambda asked: self._collector.unroll(asked[0]), unroll_length)

    def _learn(self, minibatches: Iterable[Sequence[Group]]) -> None:
        for groups in minibatches:
            if not self._update(groups):
                break

    def _collect(self, length: int) -> list[Experience]:
        """Each block's unroll, with its targets."""
        algorithm = self.algorithm
        assert isinstance(algorithm, OnPolicyAlgorithm)

        def preprocess(experience: Experience) -> Experience:
            reward = algorithm.normalizers.reward(experience.reward)
            return with_preprocessing(algorithm, experience._replace(reward=reward))

        unrolls = self._in_blocks(algorithm.unroll, [length] * len(self._rollouts))
        self._end_collecting()
        return self._in_blocks(preprocess, unrolls)

    def _add_demonstrations(self) -> None:
        """To an empty replay. Not at the start, since the normalizers need all workers."""
        collector, name = self._collector, self.plan.demonstrations
        if name is not None and not cast(Replay, collector.replay).steps:
            with patiently("the demonstrations to be opened"):
                demonstrations = Demonstrations(name, self.environment)
            collector.add_demonstrations(demonstrations, self._update_normalizers)
            self._set_warm_up()

    def _end_collecting(self) -> None:
        stopwatch.switch(LEARNING)
        self._update_normalizers()

    def _update_normalizers(self) -> None:
        blocks = [rollout.rows for rollout in self._rollouts]
        self.algorithm.normalizers.update(blocks, self._blocks.sum, report=self.summaries.add)

    def _in_blocks(self, function: Callable[[Any], Any], arguments: Sequence[Any]) -> list[Any]:
        def call(rollout: Rollout, argument: Any) -> Any:
            with context(noise=rollout.noise):
                return function(argument)

        return self._blocks.map(call, self._rollouts, arguments)

    # Which rows an update takes.

    def _as_groups(self, unrolls: list[Experience]) -> list[Group]:
        entries = len(unrolls[0].done) * self.environment.total_slots
        pairs = zip(unrolls, self._rollouts, strict=True)
        return [Group(unroll, rollout.noise, entries) for unroll, rollout in pairs]

    def _epochs(self) -> Iterable[Sequence[Group]]:
        """Over the round's unrolls as one, in minibatches that are as many times as large."""
        size = len(self._waiting) * self.plan.mini_batch_size
        unrolls, self._waiting = [joined(each) for each in zip(*self._waiting, strict=True)], []
        epochs, steps = self.plan.num_updates_per_train_iter, self.environment.steps
        return self._epoch_sampler.epochs(unrolls, size, epochs, steps, self.algorithm.num_updates)

    def _replayed(self, algorithm: OffPolicyAlgorithm) -> Iterable[Sequence[Group]]:
        plan, replay, first = self.plan, self._collector.replay, algorithm.num_updates
        assert replay is not None
        assert self._replay_sampler is not None
        warm_up = plan.initial_collect_steps / self.environment.total_slots
        if replay.steps < max(warm_up, plan.sequence_length):
            return []
        updates = range(first, first + plan.num_updates_per_train_iter)
        beta = value_at(plan.priority_replay_beta, algorithm.progress)
        n_step = 1 if learns_from_sequences(algorithm) else algorithm.n_step
        return self._replay_sampler.minibatches(updates, n_step, algorithm.gamma, beta)

    # Starting, saving and ending.

    def start(self) -> None:
        rollout = self._collector.rollout
        rollout.move_to(0, self.environment.reset(), rollout.initial_state)
        self._open_replay([])

    def resume(self, slots: Sequence[dict[str, Any]]) -> None:
        """Takes `slot_states` as a checkpoint gives them. Without any, slots start anew."""
        environment = self.environment
        saved = [read_tensors(slot["rollout"]) for slot in slots] or [None] * len(environment.slots)
        self.restarted = self._collector.rollout.restore(environment, saved)
        self._open_replay(slots)
        if slots:
            returns = torch.tensor([slot["open_return"] for slot in slots], dtype=torch.float64)
            returns[self.restarted] = 0
            self.algorithm.normalizers.open_returns = returns.to(environment.device)

    def slot_states(self) -> list[dict[str, Any]]:
        """All that belongs to slots, for each of this worker's."""
        columns = {"rollout": self._collector.rollout.state_dict(self.environment)}
        returns = torch.as_tensor(self.algorithm.normalizers.open_returns)
        columns["open_return"] = returns.expand(len(self.environment.slots)).tolist()
        if self._collector.replay:
            columns["replay"] = self._collector.replay.state_dict()
        if self._replay_sampler and self._replay_sampler.priorities:
            columns["priorities"] = self._replay_sampler.priorities.state_dict()
        if self._replay_sampler and self._replay_sampler.hindsight:
            columns["hindsight"] = self._replay_sampler.hindsight.state_dict()
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def distribute(self) -> None:
        """Joins the other workers, with rank 0's weights."""
        if self.plan.exact_blocks:  # the blocks' gradients travel beside DDP
            take_first_workers_tensors(self.algorithm)
        else:
            self.algorithm.activate_ddp(rank(), gradient_as_bucket_view=True)

    def close(self) -> None:
        self._blocks.close()

    def _open_replay(self, slots: Sequence[dict[str, Any]]) -> None:
        plan, environment, collector = self.plan, self.environment, self._collector
        if not plan.replay_buffer_length:
            return
        sizes = plan.replay_buffer_length, plan.sequence_length
        observation = collector.rollout.time_step.observation
        collector.replay = replay = open_replay(environment, observation, *sizes)
        slots = [slot for slot in slots if "replay" in slot]
        if slots:
            replay.load_state_dict([slot["replay"] for slot in slots], self.restarted)
        self._set_warm_up()
        priorities = hindsight = None
        if plan.priority_replay:
            settings = plan.sequence_length, plan.priority_replay_alpha, plan.priority_replay_eps
            priorities = Priorities(replay, environment.slots, environment.total_slots, *settings)
            if slots and "priorities" in slots[0]:
                priorities.load_state_dict([slot["priorities"] for slot in slots])
        if plan.her_proportion:
            hindsight = Hindsight(environment, replay, plan.her_proportion)
            if slots and "hindsight" in slots[0]:
                hindsight.load_state_dict([slot["hindsight"] for slot in slots])
        shape = plan.mini_batch_size, plan.sequence_length, plan.burn_in_length
        parts = priorities, hindsight, self.summaries.add
        self._replay_sampler = ReplaySampler(*self._sampling, replay, *shape, *parts)

    def _set_warm_up(self) -> None:
        """Actions are random until replay has had `initial_collect_steps`."""
        collector, environment = self._collector, self.environment
        missing = self.plan.initial_collect_steps / environment.total_slots
        collector.random_steps = environment.steps - cast(Replay, collector.replay).steps + missing
