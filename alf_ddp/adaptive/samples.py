"""`AdaptiveDataIterator`: batches of a dataset's samples, shuffled and loaded."""

import os
import signal
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, default_collate

from alf_ddp.adaptive.iterator import TRAIN, AdaptiveIterator, Limits
from alf_ddp.adaptive.position import Cursor, LocalBatch
from alf_ddp.distributed.collectives import rank, share, world_size
from alf_ddp.distributed.processes import STOP_SIGNALS, start_helper, start_method
from alf_ddp.errors import InputError, check_constructor, check_flag, check_integer
from alf_ddp.randomness import derive_seed, global_generators_kept, seed_global_generators

_CHUNK = 2**14  # positions that are shuffled at once
_ROUNDS = 8


class BatchRequest(NamedTuple):
    """A batch to load. `seed` is for what the dataset draws; `label` comes back with the batch."""

    indices: NDArray[np.int64]
    seed: int
    label: Any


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
    """The position is the number of positions in the epoch's order that are done."""

    def __init__(
        self,
        epoch: tuple[int, int],
        length: int,
        seed: int,
        shuffle: bool,
        loader: Callable[[Iterator[BatchRequest]], Iterator[tuple[Any, Any]]],
    ) -> None:
        super().__init__(epoch)
        self._length, self._seed, self._shuffle, self._loader = length, seed, shuffle, loader
        self._done = 0

    @property
    def is_finished(self) -> bool:
        return self._done >= self._length

    def local_batches(self, size: int, parts: Iterator[int]) -> Generator[LocalBatch, None, None]:
        for batch, label in self._loader(self._requests(self._done, size, parts)):
            yield LocalBatch(batch, *label)

    def _requests(self, start: int, size: int, parts: Iterator[int]) -> Iterator[BatchRequest]:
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
                yield BatchRequest(indices, seed + first + part.start, label)

    def _order(self, positions: range, seed: int) -> NDArray[np.int64]:
        if self._shuffle:
            return shuffled(positions, self._length, seed)
        return np.arange(positions.start, positions.stop, dtype=np.int64)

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


def shuffled(positions: range, length: int, seed: int) -> NDArray[np.int64]:
    """What a permutation of `range(length)` has at `positions`. It takes no memory for the rest.

    A Feistel network permutes the numbers below a power of four. Applying it again to those that
    land beyond `length` leaves a permutation of the rest (Black and Rogaway, 2002).
    """
    half = max(((length - 1).bit_length() + 1) // 2, 2)
    keys = [np.uint64(derive_seed(seed, "round", index, bits=64)) for index in range(_ROUNDS)]
    values = np.arange(positions.start, positions.stop, dtype=np.uint64)
    outside = np.arange(len(values))
    while len(outside):
        left, right = np.divmod(values[outside], np.uint64(2**half))
        for key in keys:
            left, right = right, left ^ (_mixed(right + key) >> np.uint64(64 - half))
        values[outside] = left << np.uint64(half) | right
        outside = outside[values[outside] >= length]
    return values.astype(np.int64)


def _mixed(words: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Each high bit depends on all bits of `words`. The constants are SplitMix64's."""
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    return (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)


class _Batches(Dataset[Any]):
    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any] | None) -> None:
        self._dataset, self._collate = dataset, collate

    def __getitem__(self, request: BatchRequest) -> tuple[Any, Any]:
        return self._load(request), request.label

    def _load(self, request: BatchRequest) -> Any:
        dataset = self._dataset
        if self._collate is None:  # the same as below, without a call for each row
            if type(dataset) is TensorDataset:
                return list(dataset[torch.from_numpy(request.indices)])
            if isinstance(dataset, np.ndarray) and dataset.dtype.kind in "biuf":
                return torch.from_numpy(np.asarray(dataset[request.indices]))
        with ExitStack() as stack:
            if torch.utils.data.get_worker_info() is None:
                stack.enter_context(global_generators_kept())
            # So that augmentation is the same after a restart, with loader processes or without.
            seed_global_generators(request.seed, "batch", gpus=False)
            indices = request.indices.tolist()
            many = getattr(dataset, "__getitems__", None)
            samples = many(indices) if many else [dataset[index] for index in indices]
            return (self._collate or default_collate)(samples)


def load(
    dataset: Any,
    collate: Callable[[list[Any]], Any] | None,
    requests: Iterable[BatchRequest],
    processes: int,
) -> Iterator[tuple[Any, Any]]:
    """Each request's batch and label. Loader processes read a little ahead."""
    batches = _Batches(dataset, collate)
    if not processes:
        return map(batches.__getitem__, requests)
    loader = DataLoader(
        batches,
        batch_size=None,
        sampler=requests,
        num_workers=processes,
        collate_fn=_unchanged,
        worker_init_fn=_start_loader,
        multiprocessing_context=start_method(),  # a fork shares a memory-mapped dataset
        generator=torch.Generator(),  # or it would draw from the global one
    )
    return iter(loader)


def _unchanged(batch: Any) -> Any:
    return batch


def _start_loader(_: int) -> None:
    """A scheduler signals all processes, and a loader that died would fail the last save."""
    if knows_sender := hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # for the threads to come too
    start_helper()
    if not knows_sender:  # macOS, where the parent's is taken to be SIGTERM
        for number in set(STOP_SIGNALS) - {signal.SIGTERM}:
            signal.signal(number, signal.SIG_IGN)
        return

    def obey_parent_alone() -> None:
        while signal.sigwaitinfo(STOP_SIGNALS).si_pid != os.getppid():
            pass
        os._exit(0)

    threading.Thread(target=obey_parent_alone, daemon=True).start()
