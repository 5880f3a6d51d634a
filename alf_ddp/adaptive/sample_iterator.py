"""`AdaptiveDataIterator`: batches of a dataset's samples."""

import logging
import sys
from collections.abc import Callable, Generator, Iterator, Sized
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from alf_ddp.adaptive.iterator import TRAIN, AdaptiveIterator, Limits
from alf_ddp.adaptive.loading import BatchRequest, load, requests_of_step
from alf_ddp.adaptive.orders import Order, WeightedOrder
from alf_ddp.adaptive.position import Cursor, LocalBatch
from alf_ddp.adaptive.streams import Stream
from alf_ddp.common.randomness import derive_seed
from alf_ddp.common.validation import Constructor, CountOrZero, check_arguments
from alf_ddp.distributed.collectives import rank
from alf_ddp.errors import InputError

_log = logging.getLogger(__name__)

_INDEXED = "__len__", "__getitem__"
_CHUNK = 2**14  # positions that are shuffled at once


class AdaptiveDataIterator(AdaptiveIterator):
    """Iterates over a dataset, giving each worker its share of every batch.

    In each epoch, every sample goes to exactly one worker. All workers get the same number of
    batches. A worker with no samples left gets a short padding batch, which counts in no gradient
    or metric.

    Args:
        dataset: an object that supports `len(dataset)` and `dataset[index]`, or an
            `IterableDataset` that gives every worker the same stream. It may also be a dict of
            datasets by name, among which `switch` selects.
        batch_size: the number of samples in one optimizer step, over all workers.
        shuffle: whether training loops take the samples in a new order in each epoch. Evaluation
            loops are never shuffled.
        seed: the seed of the shuffling, and of the random numbers that the dataset draws from the
            global generators.
        repeat: whether a training loop continues into the next epoch, without end.
        collate_fn: a function that makes a batch from a list of samples. The default is that of
            `DataLoader`.
        loader_processes: how many processes each worker starts to load batches.
        max_batch_size: the limit up to which the batch size may grow, as long as growing speeds up
            training. With None, the batch size is fixed.
        local_bsz_bounds: the least and the most samples that a worker takes at once. A larger share
            is split into several batches, whose gradients add up to one step.
        drop_last: whether a training epoch ends when fewer than `batch_size` samples are left.
        weights: a weight for each sample, or a `WeightedRandomSampler`. A training epoch then draws
            samples in proportion to their weights, and each draw goes to exactly one worker.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        *,
        shuffle: bool = True,
        seed: CountOrZero = 0,
        repeat: bool = False,
        collate_fn: Constructor | None = None,
        loader_processes: CountOrZero = 0,
        max_batch_size: int | None = None,
        local_bsz_bounds: tuple[int | None, int | None] | None = None,
        drop_last: bool = False,
        weights: Any = None,
    ) -> None:
        super().__init__(dataset, Limits(batch_size, max_batch_size, local_bsz_bounds), repeat)
        check_arguments("", AdaptiveDataIterator.__init__, locals())
        for name, each in self._datasets.items():
            _check_dataset(name, each, loader_processes)
        self._seed, self._least = seed, batch_size if drop_last else 1
        self._collate, self._processes = collate_fn, loader_processes
        self._order = _training_order(self._datasets.get(TRAIN), shuffle, weights, self._least)

    @property
    def indices(self) -> list[int]:
        """The dataset indices of the samples in this worker's current batch; empty for padding."""
        return [] if self.is_padding else list(self._current().origin.tolist())

    def _count(self, name: str) -> int:
        if name == TRAIN and self._order and torch.is_grad_enabled():
            return self._order.length
        return len(dataset) if isinstance(dataset := self._datasets[name], Sized) else sys.maxsize

    def _length_of(self, name: str) -> int:
        if not isinstance(self._datasets[name], Sized):
            raise TypeError("The IterableDataset has no len(), and so neither has its iterator.")
        if name == TRAIN and self._least > 1 and torch.is_grad_enabled():
            return self._count(name) // self._least
        return super()._length_of(name)

    def _new_cursor(self, name: str, epoch: tuple[int, int], trains: bool) -> Cursor:
        dataset, least = self._datasets[name], self._least if trains else 1
        if isinstance(dataset, IterableDataset):
            return Stream(epoch, dataset, self._collate, self._seed, least, trains)
        order = self._order if trains and self._order else Order(len(dataset), shuffle=False)
        loader = partial(load, dataset, self._collate, processes=self._processes)
        return _Samples(epoch, order, self._seed, least, loader)


def _check_dataset(name: str, dataset: Any, loader_processes: int) -> None:
    if isinstance(dataset, type):
        raise InputError(f"The dataset {name!r} is a class. Write {dataset.__name__}(...).")
    if isinstance(dataset, IterableDataset):
        if loader_processes:
            raise InputError(
                f"The dataset {name!r} is an IterableDataset, which loader processes could not "
                "read in one order. Set loader_processes=0, and do slow work in collate_fn."
            )
    elif isinstance(dataset, str) or not all(map(partial(hasattr, dataset), _INDEXED)):
        raise InputError(
            f"The dataset {name!r} is a {type(dataset).__name__}. To be divided among the "
            "workers, a dataset must give len(dataset) and dataset[index], or be an "
            "IterableDataset. If you have a DataLoader, give its .dataset."
        )


def _training_order(dataset: Any, shuffle: bool, weights: Any, least: int) -> Order | None:
    """None for a stream, and where nothing is trained on."""
    if dataset is None or isinstance(dataset, IterableDataset):
        if weights is not None:
            raise InputError(
                f"weights need a dataset {TRAIN!r} that gives dataset[index]. Give such a "
                "dataset, or leave out weights."
            )
        if dataset is not None and shuffle and rank() == 0:
            _log.warning(
                "An IterableDataset cannot be shuffled here, and comes in its own order. To "
                "accept that, give shuffle=False."
            )
        return None
    if not len(dataset):
        raise InputError("The training dataset is empty. It needs at least one sample.")
    order = (
        Order(len(dataset), shuffle) if weights is None else WeightedOrder(weights, len(dataset))
    )
    if order.length < least:
        raise InputError(
            f"An epoch has {order.length} samples, so drop_last leaves no batch of {least}. Lower "
            "batch_size, or leave out drop_last."
        )
    return order


class _Samples(Cursor):
    """The position is the number of positions in the epoch's order that are done.

    Args:
        least: the fewest samples that still make a step.
    """

    def __init__(
        self,
        epoch: tuple[int, int],
        order: Order,
        seed: int,
        least: int,
        loader: Callable[[Iterator[BatchRequest]], Iterator[tuple[Any, Any]]],
    ) -> None:
        super().__init__(epoch)
        self._order, self._seed, self._loader = order, seed, loader
        self._length, self._last_start = order.length, order.length - least
        self._done = 0

    @property
    def is_finished(self) -> bool:
        return self._done > self._last_start

    def local_batches(self, size: int, parts: Iterator[int]) -> Generator[LocalBatch, None, None]:
        for batch, label in self._loader(self._requests(self._done, size, parts)):
            yield LocalBatch(batch, *label)

    def _requests(self, start: int, size: int, parts: Iterator[int]) -> Iterator[BatchRequest]:
        seed = derive_seed(self._seed, "order", *self.epoch)
        known, order = range(0), np.zeros(0, np.int64)
        for first in range(start, self._last_start + 1, size):
            if min(first + size, self._length) > known.stop:
                known = range(first, min(first + max(size, _CHUNK), self._length))
                order = self._order.at(known, seed)
            members = order[first - known.start :][:size]
            yield from requests_of_step(members, size, next(parts), seed + first)

    def _advance(self, size: int) -> None:
        self._done = min(self._done + size, self._length)

    def _rewind(self) -> None:
        self._done = 0

    def _describe(self) -> str:
        return self._order.describe(self._seed)

    def _position(self) -> int:
        return self._done

    def _seek(self, position: int) -> None:
        self._done = position
