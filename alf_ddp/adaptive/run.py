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

from alf_ddp.adaptive.accumulator import Accumulator, Part
from alf_ddp.adaptive.agreement import check_first_step, check_same_loop, share_running_statistics
from alf_ddp.adaptive.choices import Choice
from alf_ddp.adaptive.cursor import Cursor, Portion
from alf_ddp.adaptive.goodput import Ladder, gain, rate_factor
from alf_ddp.adaptive.growth import Growth
from alf_ddp.adaptive.metrics import Metrics
from alf_ddp.adaptive.noise_scale import NoiseScale
from alf_ddp.adaptive.places import Places
from alf_ddp.adaptive.saver import Saver
from alf_ddp.adaptive.stepper import Stepper, Stride
from alf_ddp.adaptive.stopping import Meetings
from alf_ddp.distributed.collectives import rank, world_size
from alf_ddp.distributed.partitioned import holdings
from alf_ddp.errors import InputError, Interrupted

_log = logging.getLogger(__name__)


@dataclass
class Loop:
    """A `for` over training data. `name` is None if an earlier start has done it.

    Attributes:
        sizes: how many batch sizes it may choose from; 0 if it does not measure the noise scale.
    """

    name: str | None
    cursor: Cursor
    batch_size: int
    sizes: int = 0
    has_stepped: bool = False

    def measures(self, step: int) -> bool:
        """Measuring takes time, which is what choosing a size is meant to save."""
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
        replayed: Sequence[Choice],
    ) -> None:
        self.module, self.root_dir = module, root_dir
        self.steps, self.progress, self.batch_size = 0, 0.0, 0
        self.portion: Portion | None = None  # of the innermost loop, training or not
        self.metrics = Metrics(lambda: None if self.portion is None else self.portion.size)
        self.accumulator = Accumulator(module)
        self._stepper = Stepper(
            module, optimizer, scheduler, partition, self._before_step, self._after_step
        )
        self.growth = Growth(NoiseScale([self._stepper.optimizer]), root_dir, replayed)
        self.saver = Saver(module, self._stepper, self.metrics, keep)
        self._places, self._meetings = Places(), Meetings(interval)
        self._must_replay = bool(replayed)
        self._loop: Loop | None = None
        self._trained_on: Portion | None = None
        self._is_resuming = False  # until the script is back where it was saved
        self._save_is_owed = False
        self._steps_at_start = self._steps_at_batch = self._steps_at_save = 0
        self._gradients_are_clean = True
        self._step_began = 0.0

    def open(self, timeout: float) -> None:
        """Takes the folder, and goes on from its checkpoint."""
        if self.root_dir and (state := self.saver.open(self.root_dir, timeout)):
            self.steps, self.progress = state["steps"], state["progress"]
            self._places.load_state_dict(state["places"])
            self.growth.load_state_dict(state["growth"])
            self._is_resuming, self._steps_at_start = True, self.steps
            self._steps_at_save = self.steps
            if rank() == 0:
                _log.warning("Resuming %s after step %d.", self.root_dir, self.steps)

    def close(self) -> None:
        self._stepper.close()
        self.accumulator.close()
        self.saver.close()

    def epochs(self, count: int) -> Iterator[int]:
        places = self._places
        if not places.open_epochs():
            return
        if self._is_resuming and places.latest is None and places.epochs <= count:
            self._restore()
        with self._meetings.noting_signals():
            while places.epochs < count:
                if self._is_resuming and places.stopped_in_epoch:
                    self.saver.restore_epoch()
                self.saver.generators.note_epoch()
                places.in_epoch = True
                try:
                    yield places.epochs
                finally:
                    places.in_epoch = False
                self._end_batch()
                self.saver.generators.leave_loop()
                self.saver.forget_loop_end()
                places.end_epoch()
                self._meet(save=True)

    @contextmanager
    def training(self, cursor: Cursor, repeats: bool, base: int, ladder: Ladder) -> Iterator[Loop]:
        """Opens a `Loop`, in place of any that is open. With a `ladder`, the size adapts."""
        if self._must_replay and not ladder:
            raise InputError("batch_sizes_from needs an iterator with max_batch_size. Give it one.")
        loop = Loop(self._places.open(cursor, repeats), cursor, base, len(ladder))
        self.saver.generators.leave_loop()
        if self._is_resuming and loop.name and loop.name == self._places.latest:
            self._restore()
        if ladder and loop.name:
            self.growth.limit(self.steps, base, ladder)
            loop.batch_size = self.growth.choice.batch_size
        self._end_batch()
        self._loop, self._step_began = loop, time.perf_counter()
        with self._meetings.noting_signals():
            try:
                yield loop
            finally:
                if self._loop is loop:
                    self._end_batch()
                    self._loop = None
                    self.saver.generators.leave_loop()
            if loop.has_stepped:
                share_running_statistics(self.module)
                if not self._places.in_epoch and self._steps_at_save != self.steps:
                    self._meet(save=True)
            if loop.name and loop.name == self._places.latest:
                self.saver.note_loop_end()

    def begin_batch(self, loop: Loop, portion: Portion) -> None:
        self.saver.generators.enter_loop(self.steps)
        size, total = portion.size, portion.total
        part = Part(size, total, portion.is_first, portion.is_last, size * world_size() / total)
        measured = loop.measures(self.steps) and self._gradients_are_clean
        self.accumulator.begin(part, self.growth.noise if measured else None)
        self._stepper.stride = self._stride(loop, portion)
        self.portion = self._trained_on = portion
        self.batch_size, self._steps_at_batch = loop.batch_size, self.steps

    def after_batch(self, loop: Loop, portion: Portion) -> None:
        """The loop has come back for more. Between two steps, the run may save, stop or adapt."""
        if self._loop is not loop:
            raise InputError(
                "Another loop over training data began inside this one. Join the two datasets; "
                "or if it only evaluates, put it under torch.no_grad()."
            )
        self._end_batch()
        if not portion.is_last:
            return
        loop.cursor.commit()
        # A loop that adds up batches itself has gradients that no checkpoint holds.
        self._gradients_are_clean = self.steps > self._steps_at_batch
        if not self._gradients_are_clean:
            return
        if loop.sizes:
            seconds = time.perf_counter() - self._step_began
            is_usual = portion.total > loop.batch_size - 1 and not loop.measures(self.steps - 1)
            self.growth.after_step(self.steps, seconds if is_usual else None)
            loop.batch_size = self.growth.choice.batch_size
        if self.steps == self._steps_at_start + 1:
            check_first_step(self.module)
        if self._save_is_owed or self._meetings.is_due(self.steps):
            self._meet(self._save_is_owed)
        self._step_began = time.perf_counter()

    def save(self) -> None:
        if self._is_resuming and self._places.latest is not None:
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
        self.growth.noise.merge()
        places, growth = self._places.state_dict(), self.growth.state_dict()
        self.saver.save(self.steps, state | {"places": places, "growth": growth})
        self._meetings.note_save()
        self._steps_at_save = self.steps

    def _meet(self, save: bool) -> None:
        signal_number, is_due = self._meetings.meet(self.steps)
        if save or is_due or signal_number:
            self.save()
        if signal_number:
            self._meetings.note_stop()
            if rank() == 0:
                rest = "Run it again to go on." if self.root_dir else "It has no root_dir."
                _log.warning("The run was %s. %s", Interrupted(signal_number), rest)
            raise SystemExit(128 + signal_number)

    def _restore(self) -> None:
        self.saver.restore()
        self._is_resuming = False

    def _stride(self, loop: Loop, portion: Portion) -> Stride:
        if not (portion.is_last and loop.sizes):
            return Stride(float(portion.is_last))
        sizes = portion.total, self.growth.choice.base, self.growth.choice.noise_scale
        return Stride(gain(*sizes), rate_factor(holdings(self._stepper.optimizer)[0], *sizes))

    def _end_batch(self) -> None:
        self.portion = self._trained_on = self._stepper.stride = self.accumulator.part = None

    def _before_step(self) -> None:
        if self.portion is not self._trained_on:
            raise InputError(
                "The optimizer stepped in a loop that is taken for evaluation, and cannot resume. "
                'Train on the dataset named "train", and not under torch.no_grad().'
            )
        if self._is_resuming and self._places.latest is not None:
            raise InputError(
                "The script trains before it has come to the loop in which it was stopped. Open "
                "the same loops over training data on every start, or choose another root_dir."
            )

    def _after_step(self) -> None:
        stride, loop = self._stepper.stride, self._loop
        self.steps += 1
        self.progress += stride.gain if stride else 1
        self._is_resuming = False
        self.saver.forget_loop_end()
        if stride and loop and loop.name:
            if not loop.has_stepped:
                check_same_loop((loop.name, loop.cursor.epoch))
            loop.has_stepped = True
            loop.cursor.commit()
            self._places.note_step(loop.name, loop.cursor)
