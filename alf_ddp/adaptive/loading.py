"""Turns lists of indices into batches, here or in loader processes."""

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

from alf_ddp.distributed.processes import STOP_SIGNALS, die_with_parent
from alf_ddp.randomness import global_generators_kept, seed_global_generators


class Order(NamedTuple):
    """A batch to load. `seed` is for what the dataset draws; `label` comes back with the batch."""

    indices: NDArray[np.int64]
    seed: int
    label: Any


class _Batches(Dataset[Any]):
    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any] | None) -> None:
        self._dataset, self._collate = dataset, collate

    def __getitem__(self, order: Order) -> tuple[Any, Any]:
        return self._load(order), order.label

    def _load(self, order: Order) -> Any:
        dataset = self._dataset
        if self._collate is None:  # the same as below, without a call for each row
            if type(dataset) is TensorDataset:
                return list(dataset[torch.from_numpy(order.indices)])
            if isinstance(dataset, np.ndarray) and dataset.dtype.kind in "biuf":
                return torch.from_numpy(np.asarray(dataset[order.indices]))
        with ExitStack() as stack:
            if torch.utils.data.get_worker_info() is None:
                stack.enter_context(global_generators_kept())
            # So that augmentation is the same after a restart, with loader processes or without.
            seed_global_generators(order.seed, "batch", gpus=False)
            indices = order.indices.tolist()
            many = getattr(dataset, "__getitems__", None)
            samples = many(indices) if many else [dataset[index] for index in indices]
            return (self._collate or default_collate)(samples)


def load(
    dataset: Any,
    collate: Callable[[list[Any]], Any] | None,
    orders: Iterable[Order],
    processes: int,
) -> Iterator[tuple[Any, Any]]:
    """Each order's batch and label. Loader processes read a little ahead."""
    batches = _Batches(dataset, collate)
    if not processes:
        return map(batches.__getitem__, orders)
    loader = DataLoader(
        batches,
        batch_size=None,
        sampler=orders,
        num_workers=processes,
        collate_fn=_unchanged,
        worker_init_fn=_start_loader,
        multiprocessing_context="fork",  # spawning would copy a memory-mapped dataset whole
        generator=torch.Generator(),  # or it would draw from the global one
    )
    return iter(loader)


def _unchanged(batch: Any) -> Any:
    return batch


def _start_loader(_: int) -> None:
    """A scheduler signals all processes, and a loader that died would fail the last save."""
    die_with_parent()
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)

    def obey_parent_alone() -> None:
        while signal.sigwaitinfo(STOP_SIGNALS).si_pid != os.getppid():
            pass
        os._exit(0)

    threading.Thread(target=obey_parent_alone, daemon=True).start()
