"""What the two iterators share: named datasets, and the loop that hands out their batches."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from alf_ddp.adaptive.batch_size import Candidates
from alf_ddp.adaptive.joining import join
from alf_ddp.adaptive.loop_run import Loop, Run
from alf_ddp.adaptive.position import Cursor, LocalBatch
from alf_ddp.common.torch_internals import tree_map
from alf_ddp.common.validation import check_flag
from alf_ddp.distributed.collectives import world_size
from alf_ddp.errors import InputError, check_integer, suggest

TRAIN = "train"


@dataclass(frozen=True)
class Limits:
    batch_size: int
    max_batch_size: int | None
    local_bsz_bounds: tuple[int | None, int | None] | None

    def __post_init__(self) -> None:
        check_integer("batch_size", self.batch_size, 1)
        if self.max_batch_size is not None:
            check_integer("max_batch_size", self.max_batch_size, self.batch_size)
        if (bounds := self.local_bsz_bounds) is None:
            return
        if not isinstance(bounds, tuple | list) or len(bounds) != 2:
            raise InputError(
                f"local_bsz_bounds is {bounds!r}; it must be the least and the most samples that "
                "a worker takes at once, such as (8, 128). Either bound may be None."
            )
        if bounds[0] is not None:
            check_integer("The lower of local_bsz_bounds", bounds[0], 1)
        if bounds[1] is not None:
            check_integer("The upper of local_bsz_bounds", bounds[1], bounds[0] or 1)

    def parts(self, size: int, workers: int, measured: bool) -> int:
        """Returns in how many parts each worker takes its share of a batch of `size`.

        Measuring the noise scale needs at least two parts over all workers.
        """
        least, most = self.local_bsz_bounds or (None, None)
        fewest = 2 if measured and workers == 1 and size >= 2 * (least or 1) else 1
        return max(-(-size // (workers * (most or size))), fewest)

    def candidates(self, workers: int, available: int) -> Candidates:
        """Returns the allowed batch sizes: `batch_size` and its doublings, up to the limits."""
        top = max(min(self.max_batch_size or 0, available), self.batch_size)
        doublings = range((top // self.batch_size).bit_length())
        sizes = sorted({top, *(self.batch_size << doubling for doubling in doublings)})
        least = (self.local_bsz_bounds or (None, None))[0] or 0
        candidates = {size: self.parts(size, workers, measured=False) for size in sizes}
        fitting = {size: n for size, n in candidates.items() if size >= least * workers * n}
        if self.max_batch_size is not None and workers == 1:
            measurable = {size: n for size, n in fitting.items() if self.parts(size, 1, True) > 1}
            fitting = measurable or fitting
        if fitting:
            return fitting
        raise InputError(
            f"A batch of {top} over {workers} worker(s) cannot be cut into parts within "
            f"local_bsz_bounds={self.local_bsz_bounds}. Lower the first bound, raise the batch "
            "size, or use fewer workers."
        )


class AdaptiveIterator(ABC):
    """The base class of the two iterators.

    A loop is a training loop if gradients are enabled and it runs over the dataset named "train",
    or over a dataset that was given without a dict. Only a training loop repeats, adapts its batch
    size and resumes. Any other loop makes one whole pass.
    """

    def __init__(self, data: Any, limits: Limits, repeat: bool) -> None:
        check_flag("repeat", repeat)
        is_named = isinstance(data, Mapping) and all(isinstance(name, str) for name in data)
        self._datasets: dict[str, Any] = dict(data) if is_named else {TRAIN: data}
        if not self._datasets:
            raise InputError("No dataset is given. Give one, or a dict of them by name.")
        self._name = TRAIN if TRAIN in self._datasets else next(iter(self._datasets))
        self._limits, self._repeat = limits, repeat
        self._passes = 0
        self._cursor: Cursor | None = None  # of the latest training loop
        self._goes_on = False  # whether the next one takes that cursor
        self._local_batch: LocalBatch | None = None

    def switch(self, name: str) -> "Split":
        """Selects the dataset called `name` for later loops over this iterator.

        Returns:
            An iterable that stays with that dataset, even after another call of `switch`.
        """
        if name not in self._datasets:
            raise InputError(
                f"There is no dataset {name!r}."
                + (suggest(str(name), self._datasets) or f" There are {list(self._datasets)}.")
            )
        self._name = name
        return Split(self, name)

    @property
    def is_padding(self) -> bool:
        """Whether this worker's current batch is padding, which counts in no gradient or metric.

        A worker with no samples left gets padding, so that all workers make the same calls.
        """
        return not self._current().size

    @property
    def ends_step(self) -> bool:
        """Whether the current batch is the last one of its optimizer step.

        This is always true unless a step is split into several batches.
        """
        return self._current().is_last

    def __len__(self) -> int:
        """Returns the number of steps in one pass over the current dataset, at `batch_size`."""
        return self._length_of(self._name)

    def __iter__(self) -> Iterator[Any]:
        return self._loop_over(self._name)

    def state_dict(self) -> dict[str, Any]:
        """Returns the iterator's position after the current step.

        You need this only without `AdaptiveDataParallel`, which saves the position by itself. Every
        worker must call this method, and all get the same result.
        """
        if self._cursor:
            self._cursor.commit()
        is_open = self._cursor and (self._repeat or not self._cursor.is_finished)
        cursor = self._cursor.state_dict() if self._cursor and is_open else None
        return {"passes": self._passes, "cursor": cursor}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next training loop continue from the position that `state_dict` returned.

        The number of workers and the batch size may differ from those of the saved run.
        """
        join()
        self._passes, self._cursor, self._goes_on = state["passes"], None, False
        if state["cursor"] is not None:
            self._cursor, self._goes_on = self._new_cursor(TRAIN, (0, 0), trains=True), True
            self._cursor.load_state_dict(state["cursor"])

    @abstractmethod
    def _count(self, name: str) -> int:
        """The samples, or the windows, of a dataset."""

    @abstractmethod
    def _new_cursor(self, name: str, epoch: tuple[int, int], trains: bool) -> Cursor: ...

    def _length_of(self, name: str) -> int:
        return -(-self._count(name) // self._limits.batch_size)

    def _loop_over(self, name: str) -> Iterator[Any]:
        join()
        if name == TRAIN and torch.is_grad_enabled():
            return self._train(Run.current)
        return self._evaluate(self._new_cursor(name, (0, 0), trains=False), Run.current)

    def _current(self) -> LocalBatch:
        if self._local_batch is None:
            raise InputError("There is no current batch. Use this inside a loop over the iterator.")
        return self._local_batch

    def _train(self, run: Run | None) -> Iterator[Any]:
        if self._cursor is None or not self._goes_on:
            self._cursor = self._new_cursor(TRAIN, (self._passes, 0), trains=True)
            self._passes += 1
        cursor, self._goes_on = self._cursor, self._repeat
        cursor.taken = 0  # a step that was handed out and never made comes again
        base, adapts = self._limits.batch_size, self._limits.max_batch_size is not None
        candidates = self._limits.candidates(world_size(), self._count(TRAIN))
        if run is None:
            yield from self._steps(Loop(TRAIN, cursor, base), None)
            return
        with run.training(cursor, self._repeat, base, candidates if adapts else {}) as loop:
            if loop.name:
                yield from self._steps(loop, run)

    def _steps(self, loop: Loop, run: Run | None) -> Iterator[Any]:
        cursor = loop.cursor
        while self._repeat or not cursor.is_finished:
            if cursor.is_finished:
                cursor.next_pass()
            size, steps = loop.batch_size, itertools.count(run.steps if run else 0)
            cut = partial(self._limits.parts, size, world_size())
            parts = map(cut, map(loop.measures, steps))
            with closing(cursor.local_batches(size, parts)) as local_batches:
                for local_batch in local_batches:
                    cursor.taken = size if local_batch.is_last else 0
                    self._local_batch = local_batch
                    if run is None:
                        cursor.commit()
                        yield local_batch.batch
                        continue
                    run.begin_batch(loop, local_batch)
                    yield _placed(local_batch.batch, run)
                    run.after_batch(loop, local_batch)
                    if loop.batch_size != size:
                        break

    def _evaluate(self, cursor: Cursor, run: Run | None) -> Iterator[Any]:
        size = self._limits.batch_size
        # It may run inside a training loop, whose batch is current again afterwards.
        outer, runs_outer, local_batch = self._local_batch, run.local_batch if run else None, None
        try:
            parts = itertools.repeat(self._limits.parts(size, world_size(), measured=False))
            with closing(cursor.local_batches(size, parts)) as local_batches:
                for local_batch in local_batches:
                    cursor.taken = size if local_batch.is_last else 0
                    cursor.commit()
                    self._local_batch = local_batch
                    if run is not None:
                        run.local_batch = local_batch
                    yield _placed(local_batch.batch, run)
        finally:
            if self._local_batch is local_batch:
                self._local_batch = outer
            if run is not None and run.local_batch is local_batch:
                run.local_batch = runs_outer


class Split:
    """A view of an iterator that always loops over one dataset. `switch` returns one."""

    def __init__(self, iterator: AdaptiveIterator, name: str) -> None:
        self._iterator, self._name = iterator, name

    def __len__(self) -> int:
        return self._iterator._length_of(self._name)

    def __iter__(self) -> Iterator[Any]:
        return self._iterator._loop_over(self._name)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_iterator"), name)


def _placed(batch: Any, run: Run | None) -> Any:
    """`batch` on the model's device."""
    if run is None or (device := next(run.module.parameters()).device).type == "cpu":
        return batch
    return tree_map(lambda leaf: leaf.to(device) if hasattr(leaf, "to") else leaf, batch)
