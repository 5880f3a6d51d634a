"""What the two iterators share: named datasets, and the loop that hands out their batches."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import closing
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_map

from alf_ddp.adaptive.cursor import Cursor, Portion
from alf_ddp.adaptive.joining import join
from alf_ddp.adaptive.limits import Limits
from alf_ddp.adaptive.run import Loop, Run
from alf_ddp.distributed.collectives import world_size
from alf_ddp.errors import InputError, check_flag, suggest

TRAIN = "train"


class AdaptiveIterator(ABC):
    """A loop trains if it is over the dataset named "train", or the only one, with gradients on.

    Only such a loop repeats, adapts its batch size and resumes. Any other is one whole pass.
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
        self._portion: Portion | None = None

    def switch(self, name: str) -> "Split":
        """Makes `name` the dataset of later loops. The result keeps to it, whatever comes next."""
        if name not in self._datasets:
            raise InputError(
                f"There is no dataset {name!r}."
                + (suggest(str(name), self._datasets) or f" There are {list(self._datasets)}.")
            )
        self._name = name
        return Split(self, name)

    @property
    def is_padding(self) -> bool:
        """Whether this worker's current batch is only there to keep it in step with the others."""
        return not self._current().size

    @property
    def ends_step(self) -> bool:
        """Whether the current batch is the last of its step, as it is unless that has parts."""
        return self._current().is_last

    def __len__(self) -> int:
        """The steps of one pass over the current dataset, at `batch_size`."""
        return self._length_of(self._name)

    def __iter__(self) -> Iterator[Any]:
        return self._loop_over(self._name)

    def state_dict(self) -> dict[str, Any]:
        """The position after the current step, for use without `AdaptiveDataParallel`.

        Every worker calls this, and gets the same.
        """
        if self._cursor:
            self._cursor.commit()
        is_open = self._cursor and (self._repeat or not self._cursor.is_finished)
        cursor = self._cursor.state_dict() if self._cursor and is_open else None
        return {"passes": self._passes, "cursor": cursor}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Has the next training loop go on from there, on any workers and at any batch size."""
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

    def _current(self) -> Portion:
        if self._portion is None:
            raise InputError("There is no current batch. Use this inside a loop over the iterator.")
        return self._portion

    def _train(self, run: Run | None) -> Iterator[Any]:
        if self._cursor is None or not self._goes_on:
            self._cursor = self._new_cursor(TRAIN, (self._passes, 0), trains=True)
            self._passes += 1
        cursor, self._goes_on = self._cursor, self._repeat
        cursor.taken = 0  # a step that was handed out and never made comes again
        base, adapts = self._limits.batch_size, self._limits.max_batch_size is not None
        ladder = self._limits.ladder(world_size(), self._count(TRAIN))
        if run is None:
            yield from self._steps(Loop(TRAIN, cursor, base), None)
            return
        with run.training(cursor, self._repeat, base, ladder if adapts else {}) as loop:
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
            with closing(cursor.portions(size, parts)) as portions:
                for portion in portions:
                    cursor.taken = size if portion.is_last else 0
                    self._portion = portion
                    if run is None:
                        cursor.commit()
                        yield portion.batch
                        continue
                    run.begin_batch(loop, portion)
                    yield _placed(portion.batch, run)
                    run.after_batch(loop, portion)
                    if loop.batch_size != size:
                        break

    def _evaluate(self, cursor: Cursor, run: Run | None) -> Iterator[Any]:
        size = self._limits.batch_size
        # It may run inside a training loop, whose batch is current again afterwards.
        outer, runs_outer, portion = self._portion, run.portion if run else None, None
        try:
            parts = itertools.repeat(self._limits.parts(size, world_size(), measured=False))
            with closing(cursor.portions(size, parts)) as portions:
                for portion in portions:
                    cursor.taken = size if portion.is_last else 0
                    cursor.commit()
                    self._portion = portion
                    if run is not None:
                        run.portion = portion
                    yield _placed(portion.batch, run)
        finally:
            if self._portion is portion:
                self._portion = outer
            if run is not None and run.portion is portion:
                run.portion = runs_outer


class Split:
    """An iterator, held to one of its datasets. Its other attributes are the iterator's."""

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
