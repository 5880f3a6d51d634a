"""The run that a process takes part in. It joins the model's wrapper to the iterators' loops."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import nn

from alf_ddp.adaptive.accumulator import Accumulator
from alf_ddp.adaptive.batch_size import BatchSize, BatchSizeTuner, Candidates, gain, rate_factor
from alf_ddp.adaptive.metrics import Metrics
from alf_ddp.adaptive.noise_scale import NoiseScale
from alf_ddp.adaptive.optimizer_hooks import OptimizerWrapper, StepWeight
from alf_ddp.adaptive.position import Cursor, LocalBatch, ScriptPosition
from alf_ddp.adaptive.saved_loop import Checkpoints
from alf_ddp.common.torch_internals import NormWithStatistics
from alf_ddp.distributed.collectives import all_gather, copy_from_first_worker, rank, world_size
from alf_ddp.distributed.consistency import batch_dependent_layers, check_parameters_agree
from alf_ddp.distributed.stop_vote import StopVote
from alf_ddp.errors import InputError, Interrupted

_log = logging.getLogger(__name__)


@dataclass
class Loop:
    """One `for` loop over training data.

    Attributes:
        name: identifies the loop. It is None if the run finished this loop before a restart.
        sizes: how many batch sizes the loop may choose from; 0 if it does not measure the noise
            scale.
    """

    name: str | None
    cursor: Cursor
    batch_size: int
    sizes: int = 0
    has_stepped: bool = False

    def measures(self, step: int) -> bool:
        """Whether to measure the noise scale in `step`. Some steps skip that, to save time."""
        return bool(self.sizes) and (self.sizes == 1 or step % (2 if step < 128 else 8) == 0)


class Run:
    """A process has one at a time, `Run.current`, since it has one process group."""

    current: ClassVar["Run | None"] = None

    def __init__(
        self,
        module: nn.Module,
        optimizer: torch.optim.Optimizer,
        scheduler: Any,
        partition: bool,
        root_dir: Path | None,
        interval: int,
        keep: int,
        replayed: Sequence[BatchSize],
    ) -> None:
        self.module, self.root_dir = module, root_dir
        self.steps, self.progress, self.batch_size = 0, 0.0, 0
        self.local_batch: LocalBatch | None = None  # of the innermost loop, training or not
        self.metrics = Metrics(lambda: None if self.local_batch is None else self.local_batch.size)
        self.accumulator = Accumulator(module)
        self._optimizer = OptimizerWrapper(
            module, optimizer, scheduler, partition, self._before_step, self._after_step
        )
        self.tuner = BatchSizeTuner(NoiseScale([self._optimizer.optimizer]), root_dir, replayed)
        self.checkpoints = Checkpoints(module, self._optimizer, self.metrics, keep)
        self._position, self._vote = ScriptPosition(), StopVote(interval)
        self._must_replay = bool(replayed)
        self._loop: Loop | None = None
        self._trained_on: LocalBatch | None = None
        self._is_resuming = False  # until the script is back where it was saved
        self._save_is_owed = self._has_warned = False
        self._steps_at_start = self._steps_at_batch = self._steps_at_save = 0
        self._gradients_are_clean = True
        self._step_began = 0.0

    def open(self, timeout: float) -> None:
        """Takes the folder, and goes on from its checkpoint."""
        if self.root_dir and (state := self.checkpoints.open(self.root_dir, timeout)):
            self.steps, self.progress = state["steps"], state["progress"]
            self._position.load_state_dict(state["places"])
            self.tuner.load_state_dict(state["growth"])
            self._is_resuming, self._steps_at_start = True, self.steps
            self._steps_at_save = self.steps
            if rank() == 0:
                _log.warning("Resuming %s after step %d.", self.root_dir, self.steps)

    def close(self) -> None:
        self._optimizer.close()
        self.accumulator.close()
        self.checkpoints.close()

    def epochs(self, count: int) -> Iterator[int]:
        position = self._position
        if not position.open_epochs():
            return
        if self._is_resuming and position.latest is None and position.epochs <= count:
            self._restore()
        with self._vote.noting_signals():
            while position.epochs < count:
                if self._is_resuming and position.stopped_in_epoch:
                    self.checkpoints.restore_epoch()
                self.checkpoints.generators.note_epoch()
                position.in_epoch = True
                try:
                    yield position.epochs
                finally:
                    position.in_epoch = False
                self._end_batch()
                self.checkpoints.generators.leave_loop()
                self.checkpoints.forget_loop_end()
                position.end_epoch()
                self._hold_vote(save=True)

    @contextmanager
    def training(
        self, cursor: Cursor, repeats: bool, base: int, candidates: Candidates
    ) -> Iterator[Loop]:
        """Opens a `Loop`, in place of any that is open. With `candidates`, the size adapts."""
        if self._must_replay and not candidates:
            raise InputError(
                "batch_sizes_from needs an iterator with max_batch_size. Pass max_batch_size to "
                "the iterator, or leave out batch_sizes_from."
            )
        loop = Loop(self._position.open(cursor, repeats), cursor, base, len(candidates))
        self.checkpoints.generators.leave_loop()
        if self._is_resuming and loop.name and loop.name == self._position.latest:
            self._restore()
        if candidates and loop.name:
            self.tuner.limit(self.steps, base, candidates)
            loop.batch_size = self.tuner.choice.batch_size
        self._end_batch()
        self._loop, self._step_began = loop, time.perf_counter()
        with self._vote.noting_signals():
            try:
                yield loop
            finally:
                if self._loop is loop:
                    self._end_batch()
                    self._loop = None
                    self.checkpoints.generators.leave_loop()
            if loop.has_stepped:
                _share_running_statistics(self.module)
                if not self._position.in_epoch and self._steps_at_save != self.steps:
                    self._hold_vote(save=True)
            if loop.name and loop.name == self._position.latest:
                self.checkpoints.note_loop_end()

    def begin_batch(self, loop: Loop, local_batch: LocalBatch) -> None:
        self.checkpoints.generators.enter_loop(self.steps)
        measured = loop.measures(self.steps) and self._gradients_are_clean
        self.accumulator.begin(local_batch, self.tuner.noise if measured else None)
        self._optimizer.step_weight = self._step_weight(loop, local_batch)
        self.local_batch = self._trained_on = local_batch
        self.batch_size, self._steps_at_batch = loop.batch_size, self.steps

    def after_batch(self, loop: Loop, local_batch: LocalBatch) -> None:
        """Ends a batch, when the user's loop asks for the next one.

        Between two optimizer steps, the run may save, stop or change its batch size.
        """
        if self._loop is not loop:
            raise InputError(
                "Another loop over training data began inside this one, and training loops "
                "cannot be nested. Join the two datasets into one. If the inner loop only "
                "evaluates, put it under torch.no_grad()."
            )
        self._end_batch()
        if not local_batch.is_last:
            return
        loop.cursor.commit()
        # A loop that adds up batches itself has gradients that no checkpoint holds.
        self._gradients_are_clean = self.steps > self._steps_at_batch
        if not self._gradients_are_clean:
            return
        if loop.sizes:
            seconds = time.perf_counter() - self._step_began
            is_usual = local_batch.total > loop.batch_size - 1 and not loop.measures(self.steps - 1)
            self.tuner.after_step(self.steps, seconds if is_usual else None)
            loop.batch_size = self.tuner.choice.batch_size
        if self.steps == self._steps_at_start + 1:
            _check_first_step(self.module)
        if self._save_is_owed or self._vote.is_due(self.steps):
            self._hold_vote(self._save_is_owed)
        self._step_began = time.perf_counter()

    def save(self) -> None:
        if self._is_resuming and self._position.latest is not None:
            return  # the script is going through what the checkpoint has already
        if (
            self._trained_on
            and not self._trained_on.is_first
            and self.steps == self._steps_at_batch
        ):
            self._save_is_owed = True  # the step is half done
            return
        self._save_is_owed = self._is_resuming = False
        state = {"steps": self.steps, "progress": self.progress}
        self.tuner.noise.merge()
        position, tuner = self._position.state_dict(), self.tuner.state_dict()
        self.checkpoints.save(self.steps, state | {"places": position, "growth": tuner})
        self._vote.note_save()
        self._steps_at_save = self.steps

    def _hold_vote(self, save: bool) -> None:
        signal_number, is_due = self._vote.vote(self.steps, f"the end of step {self.steps}")
        if save or is_due or signal_number:
            self.save()
        if signal_number:
            self._vote.note_stop()
            if rank() == 0:
                rest = "Run it again to go on." if self.root_dir else "It has no root_dir."
                _log.warning("The run was %s. %s", Interrupted(signal_number), rest)
            raise SystemExit(128 + signal_number)

    def _restore(self) -> None:
        self.checkpoints.restore()
        self._is_resuming = False

    def _step_weight(self, loop: Loop, local_batch: LocalBatch) -> StepWeight:
        if not (local_batch.is_last and loop.sizes):
            return StepWeight(float(local_batch.is_last))
        sizes = local_batch.total, self.tuner.choice.base, self.tuner.choice.noise_scale
        return StepWeight(gain(*sizes), rate_factor(self._optimizer.optimizer, *sizes))

    def _end_batch(self) -> None:
        self.local_batch = self._trained_on = self._optimizer.step_weight = (
            self.accumulator.part
        ) = None

    def _before_step(self) -> None:
        if self.local_batch is not self._trained_on:
            raise InputError(
                "The optimizer stepped in a loop that is taken for evaluation, and such a loop "
                'cannot resume after a restart. Train on the dataset named "train", and not '
                "under torch.no_grad()."
            )
        if self._loop is None and not self._has_warned and world_size() > 1 and rank() == 0:
            self._has_warned = True
            _log.warning(
                "The optimizer stepped outside a loop over an AdaptiveDataIterator. A plain "
                "DataLoader gives each of the %d workers all of the data, unless you have split "
                "it, and cannot resume within an epoch. Use AdaptiveDataIterator in its place.",
                world_size(),
            )
        if self._is_resuming and self._position.latest is not None:
            raise InputError(
                "The script trains before it has come to the loop in which it was stopped. Open "
                "the same loops over training data on every start, or choose another root_dir."
            )

    def _after_step(self) -> None:
        step_weight, loop = self._optimizer.step_weight, self._loop
        self.steps += 1
        self.progress += step_weight.gain if step_weight else 1
        self._is_resuming = False
        self.checkpoints.forget_loop_end()
        if step_weight and loop and loop.name:
            if not loop.has_stepped:
                _check_same_loop((loop.name, loop.cursor.epoch))
            loop.has_stepped = True
            loop.cursor.commit()
            self._position.note_step(loop.name, loop.cursor)


def _check_first_step(module: nn.Module) -> None:
    check_parameters_agree(module)
    if world_size() > 1 and rank() == 0 and (layers := batch_dependent_layers(module)):
        _log.warning(
            "The model has dropout or batch normalization, as in %s. This run will differ from "
            "one on another number of workers.",
            layers[0],
        )


def _check_same_loop(loop: object) -> None:
    if any(other != loop for other in all_gather(loop, "the other workers' loops")):
        raise InputError(
            "The workers have not opened the same loops over training data, so their shares "
            "overlap. To look at a batch on one worker alone, do so under torch.no_grad()."
        )


def _share_running_statistics(module: nn.Module) -> None:
    """So that all workers evaluate one model: that which a checkpoint holds."""
    if world_size() > 1:
        layers = [m for m in module.modules() if isinstance(m, NormWithStatistics)]
        buffers = [buffer for layer in layers for buffer in layer.buffers()]
        copy_from_first_worker(buffers, "rank 0's running statistics")
