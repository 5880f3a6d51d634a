"""`AdaptiveDataIterator`: batches of a dataset's samples."""

from collections.abc import Callable, Generator, Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import IterableDataset

from alf_ddp.adaptive.cursor import Cursor, Portion
from alf_ddp.adaptive.iterator import TRAIN, AdaptiveIterator
from alf_ddp.adaptive.limits import Limits
from alf_ddp.adaptive.loading import Order, load
from alf_ddp.adaptive.shuffle import shuffled
from alf_ddp.distributed.collectives import rank, share, world_size
from alf_ddp.errors import InputError, check_constructor, check_flag, check_integer
from alf_ddp.randomness import derive_seed

_CHUNK = 2**14  # places that are shuffled at once


class AdaptiveDataIterator(AdaptiveIterator):
    """This worker's share of each batch. Each sample comes once an epoch, to one worker.

    Every worker gets the same number of batches. One that has no sample left gets a short batch
    as padding, which has no weight in gradients and metrics.

    Args:
        dataset: anything with `len` and `[index]`, or a dict of those by name, for `switch`.
        batch_size: the samples of a step, over all workers.
        shuffle: whether training loops have a new order in each epoch. Others never have.
        seed: of the orders, and of what the dataset draws from the global generators.
        repeat: go on into the next epoch, without end.
        collate_fn: makes a batch from a list of samples; by default as `DataLoader` does.
        loader_processes: how many each worker starts to load batches.
        max_batch_size: lets the batch size grow up to this, as far as that pays.
        local_bsz_bounds: the least and the most samples that a worker takes at once. A larger
            share comes in several batches, whose gradients add up to one step.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        *,
        shuffle: bool = True,
        seed: int = 0,
        repeat: bool = False,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        loader_processes: int = 0,
        max_batch_size: int | None = None,
        local_bsz_bounds: tuple[int | None, int | None] | None = None,
    ) -> None:
        super().__init__(dataset, Limits(batch_size, max_batch_size, local_bsz_bounds), repeat)
        check_flag("shuffle", shuffle)
        check_integer("seed", seed, 0)
        check_integer("loader_processes", loader_processes, 0)
        if collate_fn is not None:
            check_constructor("collate_fn", collate_fn)
        for name, each in self._datasets.items():
            is_indexed = hasattr(each, "__len__") and hasattr(each, "__getitem__")
            if not is_indexed or isinstance(each, IterableDataset | str):
                raise InputError(
                    f"The dataset {name!r} is a {type(each).__name__}. To be dealt out, it must "
                    "give len(dataset) and dataset[index]. Of a DataLoader, give its .dataset."
                )
            if name == TRAIN and not len(each):
                raise InputError("The training dataset is empty. It needs at least one sample.")
        self._shuffle, self._seed = shuffle, seed
        self._collate, self._processes = collate_fn, loader_processes

    @property
    def indices(self) -> list[int]:
        """Where the samples of this worker's current batch are in the dataset; none if padding."""
        return [] if self.is_padding else list(self._current().origin.tolist())

    def _count(self, name: str) -> int:
        return len(self._datasets[name])

    def _new_cursor(self, name: str, epoch: tuple[int, int], trains: bool) -> Cursor:
        loader = partial(load, self._datasets[name], self._collate, processes=self._processes)
        return _Samples(epoch, self._count(name), self._seed, self._shuffle and trains, loader)


class _Samples(Cursor):
    """The position is the number of places in the epoch's order that are done."""

    def __init__(
        self,
        epoch: tuple[int, int],
        length: int,
        seed: int,
        shuffle: bool,
        loader: Callable[[Iterator[Order]], Iterator[tuple[Any, Any]]],
    ) -> None:
        super().__init__(epoch)
        self._length, self._seed, self._shuffle, self._loader = length, seed, shuffle, loader
        self._done = 0

    @property
    def is_finished(self) -> bool:
        return self._done >= self._length

    def portions(self, size: int, parts: Iterator[int]) -> Generator[Portion, None, None]:
        for batch, label in self._loader(self._orders(self._done, size, parts)):
            yield Portion(batch, *label)

    def _orders(self, start: int, size: int, parts: Iterator[int]) -> Iterator[Order]:
        seed, workers = derive_seed(self._seed, "order", *self.epoch), world_size()
        known, order = range(0), np.zeros(0, np.int64)
        for first in range(start, self._length, size):
            total, pieces = min(size, self._length - first), min(workers * next(parts), size)
            largest = -(-size // pieces)
            if total < size:  # batch normalization cannot take one sample alone
                pieces = min(pieces, max(total // 2, -(-total // largest)))
            if first + total > known.stop:
                known = range(first, min(first + max(size, _CHUNK), self._length))
                order = self._order(known, seed)
            count = -(-pieces // workers)
            for index in range(count):
                piece = index * workers + rank()
                part = share(total, piece, pieces) if piece < pieces else range(0)
                indices = order[first - known.start + part.start :][: len(part) or 1]
                indices = indices if part else indices.repeat(min(largest, 2))
                label = indices, len(part), total, index == 0, index == count - 1
                yield Order(indices, seed + first + part.start, label)

    def _order(self, places: range, seed: int) -> NDArray[np.int64]:
        if self._shuffle:
            return shuffled(places, self._length, seed)
        return np.arange(places.start, places.stop, dtype=np.int64)

    def _advance(self, size: int) -> None:
        self._done = min(self._done + size, self._length)

    def _rewind(self) -> None:
        self._done = 0

    def _describe(self) -> str:
        order = f"shuffled by seed {self._seed}" if self._shuffle else "in order"
        return f"{self._length} samples {order}"

    def _position(self) -> int:
        return self._done

    def _seek(self, position: int) -> None:
        self._done = position
