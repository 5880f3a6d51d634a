"""One algorithm's part of an iteration: collect, observe, and then sample and update in turns."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from alf_ddp.algorithms.base import (
    Algorithm,
    OffPolicyAlgorithm,
    OnPolicyAlgorithm,
    defines,
    learns_through_unroll,
    overrides,
    track_attributes,
)
from alf_ddp.algorithms.context import LATER_DRAWS, Draws, context
from alf_ddp.algorithms.teacher import Teacher
from alf_ddp.algorithms.temporal_difference import learns_from_sequences
from alf_ddp.common.nests import joined
from alf_ddp.common.stopwatch import INFERENCE, stopwatch
from alf_ddp.common.tensor_trees import read_tensors
from alf_ddp.data.hindsight import Hindsight
from alf_ddp.data.priorities import Priorities
from alf_ddp.data.records import Experience
from alf_ddp.data.replay import Replay, open_replay
from alf_ddp.data.replay_sampler import ReplaySampler
from alf_ddp.data.rollout import is_empty
from alf_ddp.data.samplers import EpochSampler, Minibatch, Rows
from alf_ddp.distributed.blocks import Blocks, block_index, together
from alf_ddp.distributed.collectives import patiently, rank
from alf_ddp.distributed.decorator import set_comm_hook
from alf_ddp.distributed.exchange import fixed_order_hook
from alf_ddp.distributed.presence import count_only_from_now
from alf_ddp.distributed.summaries import Summaries
from alf_ddp.engine.acting import Purpose
from alf_ddp.engine.agent_collector import AgentCollector, Games
from alf_ddp.engine.batch_growth import BatchGrowth
from alf_ddp.engine.batch_layers import adapt_layers
from alf_ddp.engine.block_choice import ChangeWatch
from alf_ddp.engine.collector import Collector, RowCollector
from alf_ddp.engine.execution import Execution, is_large
from alf_ddp.engine.preparation import Preparation
from alf_ddp.engine.settings import EngineSettings, find_sizes
from alf_ddp.engine.update import Update
from alf_ddp.environments import TimeStep
from alf_ddp.environments.agent_rows import AgentRows, AnyRows
from alf_ddp.environments.demonstrations import Demonstrations
from alf_ddp.environments.environment import Environment
from alf_ddp.errors import InputError
from alf_ddp.optim.schedules import value_at
from alf_ddp.optim.step import Optimizers

_log = logging.getLogger(__name__)

_LONG_WAIT = 1000  # steps of each game after the warm-up, before warning that nothing is learned
_LONGEST_RECORDED = 64  # steps of a recurrent unroll; recording more would take minutes


class Learner:
    """Trains one algorithm on its rows. Call `start` or `resume` before the first iteration.

    The arguments that are not listed here are those of `Engine`.

    Args:
        rows: the environment, or with several agents, the rows of the algorithm's group.
        games: the object that steps the games, or None with a single agent.
        saved: the learner's `state_dict` from the checkpoint, if the run is resumed.

    Attributes:
        attributes: tracks which of the algorithm's plain attributes have changed.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        rows: AnyRows,
        games: Games | None,
        settings: EngineSettings,
        summaries: Summaries,
        seed: int,
        blocks: int,
        threads: int,
        folder: Path | None,
        saved: Mapping[str, Any] | None,
        others_lack: str | None,
    ) -> None:
        self.algorithm, self.rows, self.settings = algorithm, rows, settings
        self.sizes = find_sizes(settings, algorithm, rows.total_rows)
        self.blocks = Blocks(blocks, rows.total_slots, rows.total_rows // rows.total_slots)
        self.summaries = summaries
        saved_execution = saved and {key: saved.get(key) or {} for key in ("native", "stages")}
        self.execution = Execution(algorithm, settings, blocks, saved_execution, others_lack)
        adapt_layers(algorithm, is_recorded=self.execution.is_marked)
        groups = algorithm.parameter_groups()
        self.optimizers = Optimizers(algorithm, groups, self.execution.is_native)
        if settings.partition_optimizer:
            self.optimizers.partition(settings.reduce_scatter_gradients, exact=blocks > 0)
        self.growth = BatchGrowth(
            settings, self.sizes, self.optimizers.torch_optimizers, self.summaries, folder
        )
        self.watch = ChangeWatch(algorithm, self.blocks, bool(settings.exact_blocks), threads)
        self._seed = seed
        parts = seed, self.blocks, self.execution, summaries
        self._collector: RowCollector
        if isinstance(rows, AgentRows):
            self._collector = AgentCollector(algorithm, rows, *parts, games=cast(Games, games))
        else:
            self._collector = Collector(algorithm, rows, *parts)
        self._preparation = Preparation(
            algorithm=algorithm,
            blocks=self.blocks,
            total_slots=rows.total_rows,
            execution=self.execution,
            summaries=self.summaries,
            fail_unless=self.optimizers.fail_unless,
        )
        self._sampler_stage = partial(
            self.execution.minor_stage, "sampler", "The sampler", module=torch.nn.Module()
        )
        self._epoch_sampler = EpochSampler(
            seed, rows, self.blocks, self.sizes.length, self._sampler_stage
        )
        self._replay_sampler: ReplaySampler | None = None
        self._update = Update(
            algorithm=algorithm,
            blocks=self.blocks,
            execution=self.execution,
            optimizers=self.optimizers,
            growth=self.growth,
            summaries=self.summaries,
            burn_in=self.sizes.burn_in,
        )
        # Running `rollout_step` again costs an extra forward pass. With large networks, only native
        # code is fast enough to make up for that cost.
        self._gains_by_acting_again = self.execution.is_native or not is_large(algorithm)
        if any(isinstance(module, Teacher) for module in algorithm.modules()):
            # A teacher reads raw observations, which the learning stage no longer has.
            self._gains_by_acting_again = False
        self._kept: dict[str, torch.Tensor] = {}  # the random draws of the latest unroll
        self._present: torch.Tensor | None = None  # the mask of that unroll's real steps
        self._has_warned_of_waiting = False
        self._waiting: list[Rows] = []  # the unrolls collected so far in this round
        algorithm.normalizers.open_returns = torch.zeros(
            len(rows.rows), dtype=torch.float64, device=rows.device
        )
        # This comes last, because the objects above set attributes of the algorithm.
        self.attributes = track_attributes(algorithm)

    def begin_iteration(self, progress: float, remaining: int | None, is_undisturbed: bool) -> None:
        """Prepares for an iteration. The arguments are those of `Engine.iterate`."""
        algorithm, quiet = self.algorithm, self.execution.quiet
        object.__setattr__(algorithm, "progress", progress)  # Module.__setattr__ is slow
        if not (is_undisturbed and quiet.period):
            # User code can run unannounced only in these cases. Everywhere else, the engine calls
            # `quiet.disturb()` when it runs user code.
            has_own_loop = defines(algorithm, "train_iter") or (
                isinstance(algorithm, OnPolicyAlgorithm)
                and overrides(algorithm, OnPolicyAlgorithm, "unroll")
            )
            quiet.period = None if has_own_loop or self.settings.her_proportion else object()
        if remaining == 1:  # so that no run ends on a recording that has gone stale
            self.execution.check_soon()

    def iterate(self, remaining: int | None) -> None:
        # An algorithm's own `train_iter` reaches `Learner.train_iter` through `super()`.
        runner = self.algorithm if defines(self.algorithm, "train_iter") else self
        with self.running(), self.growth.iteration(remaining):
            runner.train_iter(self.settings.unroll_length)
            self._update.check(earlier_check=self._preparation.check)

    @property
    def time_step(self) -> TimeStep:
        """The latest time step of this worker's slots."""
        return self._collector.rollout.time_step

    def running(self) -> AbstractContextManager[None]:
        """Returns a context in which the algorithm can sample, summarize and unroll."""
        noise, draws = self._collector.rollout.noise, Draws(position=2 * LATER_DRAWS)
        return context(noise=noise, draws=draws, report=self.summaries.add, runner=self)

    def train_iter(self, unroll_length: int) -> None:
        stopwatch.switch(INFERENCE)
        algorithm, growth = self.algorithm, self.growth
        if isinstance(algorithm, OffPolicyAlgorithm):
            self._add_demonstrations()
            unroll = self._collector.fill_replay(unroll_length, self._preparation.needs_unrolls)
            self._present = unroll.present if unroll else None
            self._observe(self._preparation.by_block(unroll.batch) if unroll else ())
            self._update.learn_from(self._replayed(algorithm))
        elif learns_through_unroll(algorithm):
            minibatch = self._whole_unroll(unroll_length)
            self._update.learn_from([minibatch], part=growth.collected, parts=growth.unrolls)
        else:
            with torch.no_grad():
                self._waiting.append(self._collect_for_epochs(unroll_length))
            if growth.collected + 1 == growth.unrolls:
                self._update.learn_from(self._epochs())

    def unroll(self, unroll_length: int) -> Experience:
        """Steps all blocks together, and returns the unroll of the calling block.

        A caller outside any block gets the unroll of all of this worker's rows.
        """

        def for_each_block(lengths: Sequence[int]) -> list[tuple[Experience, Any]]:
            purpose = Purpose.GRAPH if learns_through_unroll(self.algorithm) else Purpose.EPOCHS
            rows, graphs = self._take_unroll(lengths[0], purpose)
            unrolls = graphs or self._preparation.by_block(rows.batch)
            return list(zip(unrolls, self._preparation.by_block(rows.present), strict=True))

        if block_index() is None:
            unroll, present = joined(for_each_block([unroll_length]), dim=1)
        else:
            unroll, present = together("an unroll", for_each_block, unroll_length)
        if present is not None:  # for the statistics in the rest of an algorithm's own `unroll`
            count_only_from_now(present)
        return cast(Experience, unroll)

    # Collecting and observing.

    def _collect(self, length: int) -> list[Experience]:
        """Calls the algorithm's own `unroll`, and returns each block's unroll with its targets."""
        unroll, lengths = (
            cast(OnPolicyAlgorithm, self.algorithm).unroll,
            [length] * len(self.blocks.sizes),
        )
        unrolls = self._preparation.in_blocks(unroll, lengths, present=None)
        if self._present is not None and len(unrolls[0].done) != len(self._present):
            raise InputError(
                f"{type(self.algorithm).__name__}.unroll returns other steps than it has taken. "
                "With several agents, the method must collect exactly one unroll and return all "
                "of its steps."
            )
        self._observe(unrolls)
        return self._preparation.each_with_targets(unrolls, self._present)

    def _collect_for_epochs(self, length: int) -> Rows:
        if overrides(self.algorithm, OnPolicyAlgorithm, "unroll"):
            unroll = joined(self._collect(length), dim=1)
        else:
            unroll = self._take_unroll(length, Purpose.EPOCHS)[0].batch
            self._observe(self._preparation.by_block(unroll))
            unroll = self._preparation.with_targets(unroll, self._present)
        # The algorithm's own methods may have changed the unroll's shape. Draws that no longer
        # match that shape are dropped.
        kept = {k: x for k, x in self._kept.items() if x.shape[:2] == unroll.done.shape}
        return Rows(unroll, kept, present=self._present)

    def _take_unroll(self, length: int, purpose: Purpose) -> tuple[Rows, list[Experience]]:
        rows, graphs = self._collector.unroll(length, purpose)
        self._kept, self._present = rows.kept, rows.present
        return rows, graphs

    def _observe(self, unrolls: Iterable[Experience]) -> None:
        self._preparation.observe(self._collector.take_seen(), unrolls, self._present)

    def _add_demonstrations(self) -> None:
        """Adds any demonstrations to the replay buffer, if the buffer is still empty.

        `start` cannot do this, because updating the normalizers needs all workers to be connected.
        """
        collector, name = cast(Collector, self._collector), self.settings.demonstrations
        if name is not None and not cast(Replay, collector.replay).steps:
            with patiently("the demonstrations to be opened"):
                demonstrations = Demonstrations(name, cast(Environment, self.rows))
            collector.add_demonstrations(demonstrations, self._preparation.update_normalizers)
            self._set_warm_up()

    # Which rows an update takes.

    def _whole_unroll(self, length: int) -> Minibatch:
        """Collects an unroll as a single minibatch, for an algorithm without `train_step`."""
        rows: Rows | list[Rows]
        if self._acts_again(length):
            with torch.no_grad():
                rows, _ = self._take_unroll(length, Purpose.ACTING_AGAIN)
            self._observe(self._preparation.by_block(rows.batch))
            rows = rows._replace(batch=self._preparation.with_learned_rewards(rows.batch))
        else:
            with torch.enable_grad(), self.blocks.local_gradients(self.algorithm):
                unrolls = self._collect(length)
            pairs = zip(unrolls, self._preparation.by_block(self._present), strict=True)
            rows = [Rows(unroll, kept={}, present=present) for unroll, present in pairs]
            length = len(rows[0].batch.done)
        return Minibatch(
            rows=rows,
            noise=self._collector.rollout.noise,
            entries=length * self.rows.total_rows,
            sizes=self.blocks.sizes,
            padding=(False,) * len(self.blocks.sizes),
            first_draw=3 * LATER_DRAWS,
        )

    def _acts_again(self, length: int) -> bool:
        """Returns whether to act without autograd, and rerun `rollout_step` for the loss."""
        algorithm = self.algorithm
        is_short = length <= _LONGEST_RECORDED or is_empty(self._collector.rollout.initial_state)
        # These methods need the unroll's `info`, which only the learning stage would compute.
        needs_info = overrides(algorithm, OnPolicyAlgorithm, "unroll") or defines(
            algorithm, "observe"
        )
        if needs_info or not (is_short and self._gains_by_acting_again):
            return False
        return self._collector.acting.can_act_again(self._collector.rollout)

    def _epochs(self) -> Iterable[Minibatch]:
        """Returns the minibatches of all epochs over the round's unrolls.

        The unrolls are joined, and the minibatch size is multiplied by the number of unrolls.
        """
        unrolls, self._waiting = self._waiting, []
        return self._epoch_sampler.epochs(
            unroll=joined(unrolls),
            size=len(unrolls) * self.sizes.minibatch,
            epochs=self.sizes.updates,
            steps=self.rows.steps,
            update=self.algorithm.num_updates,
            shuffles=self.settings.shuffle_each_epoch,
        )

    def _replayed(self, algorithm: OffPolicyAlgorithm) -> Iterable[Minibatch]:
        settings, replay, first = self.settings, self._collector.replay, algorithm.num_updates
        assert replay is not None
        assert self._replay_sampler is not None
        warm_up = settings.initial_collect_steps / self.rows.total_slots
        if replay.steps < max(warm_up, self.sizes.sequence_length):
            return []
        if empty := self._replay_sampler.count_empty_slots():
            if replay.steps > warm_up + _LONG_WAIT and not self._has_warned_of_waiting:
                self._has_warned_of_waiting = True
                self._warn_of_waiting(empty)
            return []
        return self._replay_sampler.minibatches(
            updates=range(first, first + self.sizes.updates),
            n_step=1 if learns_from_sequences(algorithm) else algorithm.n_step,
            gamma=algorithm.gamma,
            beta=value_at(settings.priority_replay_beta, algorithm.progress),
        )

    def _warn_of_waiting(self, empty_slots: int) -> None:
        if rank() == 0:
            _log.warning(
                "The policy of %s has not begun to learn, since %d of the environments have not "
                "yet produced a full sequence of its moves. Learning from replay needs a "
                "sequence from every environment. Check that these agents get to move in each "
                "one.",
                ", ".join(map(str, cast(AgentRows, self.rows).group.agents)),
                empty_slots,
            )

    # Starting, saving and ending.

    def start(self, first: TimeStep) -> None:
        rollout = self._collector.rollout
        rollout.move_to(0, first, rollout.initial_state)
        self._open_replay([], restarted=np.zeros(0, np.int64))

    def resume(self, first: TimeStep, rows: Sequence[dict[str, Any]], is_new: np.ndarray) -> None:
        """Restores the rows from a checkpoint.

        Args:
            first: the time step to which the environment has been restored.
            rows: the checkpoint's `row_states`, or an empty sequence if it has none.
            is_new: `[B]`, True for a row whose unfinished episode could not be restored.
        """
        came_back = np.flatnonzero(~is_new).tolist()
        saved = {row: read_tensors(rows[row]["rollout"]) for row in came_back}
        self._collector.restore(self.rows.steps, first, saved)
        self._open_replay(rows, restarted=np.flatnonzero(is_new))
        if rows:
            returns = torch.tensor([row["open_return"] for row in rows], dtype=torch.float64)
            returns[is_new] = 0
            self.algorithm.normalizers.open_returns = returns.to(self.rows.device)

    def row_states(self) -> list[dict[str, Any]]:
        """Returns the state of each of this worker's rows, for a checkpoint."""
        columns = {"rollout": self._collector.state_dict()}
        columns["open_return"] = self.algorithm.normalizers.open_returns.tolist()
        if self._collector.replay:
            columns["replay"] = self._collector.replay.state_dict()
        if self._replay_sampler and self._replay_sampler.priorities:
            columns["priorities"] = self._replay_sampler.priorities.state_dict()
        if self._replay_sampler and self._replay_sampler.hindsight:
            columns["hindsight"] = self._replay_sampler.hindsight.state_dict()
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def state_dict(self) -> dict[str, Any]:
        """Returns the state that all workers share, except the weights and the optimizers."""
        own = {"num_updates": self.algorithm.num_updates, "pace": self.growth.state_dict()}
        return own | self.execution.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Loads the shared state. `Execution` has already read its part in its constructor."""
        self.algorithm.num_updates = state["num_updates"]
        self.growth.load_state_dict(state.get("pace"))

    def distribute(self) -> None:
        """Connects to the other workers, and takes over rank 0's weights."""
        self.algorithm.activate_ddp(rank())
        # An algorithm's own `activate_ddp` may have given DDP another hook.
        if self.blocks.count or (
            self.rows.device.type == "cpu" and not defines(self.algorithm, "activate_ddp")
        ):
            set_comm_hook(self.algorithm, self._update.order, fixed_order_hook)

    def _open_replay(self, slots: Sequence[dict[str, Any]], restarted: np.ndarray) -> None:
        settings, sizes, environment = self.settings, self.sizes, self.rows
        if not sizes.replay:
            return
        observation = self.time_step.observation
        replay = open_replay(environment, observation, sizes.replay, sizes.sequence_length)
        self._collector.replay = replay
        slots = [slot for slot in slots if "replay" in slot]
        if slots:
            replay.load_state_dict([slot["replay"] for slot in slots], restarted)
        self._set_warm_up()
        priorities = hindsight = None
        if settings.priority_replay:
            priorities = Priorities(
                replay=replay,
                slots=environment.rows,
                total_slots=environment.total_rows,
                length=sizes.sequence_length,
                alpha=settings.priority_replay_alpha,
                eps=settings.priority_replay_eps,
            )
            if slots and "priorities" in slots[0]:
                priorities.load_state_dict([slot["priorities"] for slot in slots])
        if settings.her_proportion:
            hindsight = Hindsight(cast(Environment, environment), replay, settings.her_proportion)
            if slots and "hindsight" in slots[0]:
                hindsight.load_state_dict([slot["hindsight"] for slot in slots])
        self._replay_sampler = ReplaySampler(
            seed=self._seed,
            environment=environment,
            blocks=self.blocks,
            replay=replay,
            size=sizes.minibatch,
            length=sizes.sequence_length,
            burn_in=sizes.burn_in,
            priorities=priorities,
            hindsight=hindsight,
            report=self.summaries.add,
            stage=self._sampler_stage,
        )

    def _set_warm_up(self) -> None:
        """Makes actions random until the replay buffer has received `initial_collect_steps`."""
        collector, environment = self._collector, self.rows
        missing = self.settings.initial_collect_steps / environment.total_slots
        before_replay = environment.steps - cast(Replay, collector.replay).steps
        collector.acting.random_steps = before_replay + missing
