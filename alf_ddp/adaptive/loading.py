"""Cuts a step's samples into the workers' batches, and loads those."""

import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import DataLoader, Dataset, TensorDataset, default_collate

from alf_ddp.common.randomness import global_generators_kept, seed_global_generators
from alf_ddp.distributed.collectives import rank, share, world_size
from alf_ddp.distributed.processes.forking import helper_context
from alf_ddp.distributed.processes.signals import STOP_SIGNALS, start_helper


class BatchRequest(NamedTuple):
    """A batch to load. `seed` is for what the dataset draws; `label` comes back with the batch."""

    indices: NDArray[np.int64]
    seed: int
    label: Any


def requests_of_step(
    members: NDArray[np.int64], size: int, parts: int, seed: int
) -> Iterator[BatchRequest]:
    """Yields this worker's requests for the step whose samples are `members`.

    Each label holds the other fields of a `LocalBatch`. A full step has `size` members.
    """
    total, workers = len(members), world_size()
    pieces = min(workers * parts, size)
    largest = -(-size // pieces)
    if total < size:  # batch normalization cannot take one sample alone
        pieces = min(pieces, max(total // 2, -(-total // largest)))
    count = -(-pieces // workers)
    for index in range(count):
        piece = index * workers + rank()
        part = share(total, piece, pieces) if piece < pieces else range(0)
        indices = members[part.start :][: len(part) or 1]
        indices = indices if part else indices.repeat(min(largest, 2))
        label = indices, len(part), total, index == 0, index == count - 1
        yield BatchRequest(indices, seed + part.start, label)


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
        multiprocessing_context=helper_context(),  # a fork shares a memory-mapped dataset
        generator=torch.Generator(),  # or it would draw from the global one
    )
    return iter(loader)


def _unchanged(batch: Any) -> Any:
    return batch


def _start_loader(_: int) -> None:
    """Makes a loader process ignore stop signals, unless they come from its parent.

    A job scheduler signals all processes, and a loader that died would make the last checkpoint
    fail.
    """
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
