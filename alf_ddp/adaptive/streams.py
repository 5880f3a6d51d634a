"""A pass over an `IterableDataset`. Every worker reads all of it, and keeps its own share."""

import dataclasses
import itertools
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from alf_ddp.adaptive.loading import load, requests_of_step
from alf_ddp.adaptive.position import Cursor, LocalBatch
from alf_ddp.common.randomness import (
    derive_seed,
    get_global_generators,
    global_generators_kept,
    seed_global_generators,
    set_global_generators,
)
from alf_ddp.distributed.collectives import all_gather
from alf_ddp.errors import InputError

_CHECKED = 32  # samples at the start of a pass, by which a stream is known again
_SKIPPED_AT_ONCE = 256
_CPU = torch.device("cpu")
_REMEDY = (
    "Give all workers the whole stream, and let it shuffle only by a seed of its own or by the "
    "global generators."
)


class Stream(Cursor):
    """The position is the number of samples that are done. To resume, those are read again.

    Args:
        least: the fewest samples that still make a step.
        trains: all workers take part, and can compare what they read.
    """

    def __init__(
        self,
        epoch: tuple[int, int],
        dataset: Iterable[Any],
        collate: Callable[[list[Any]], Any] | None,
        seed: int,
        least: int,
        trains: bool,
    ) -> None:
        super().__init__(epoch)
        self._dataset, self._collate, self._seed = dataset, collate, seed
        self._least, self._trains = least, trains
        self._done = 0
        self._checksum: int | None = None
        self._reader: Iterator[Any] | None = None
        self._ahead: list[Any] = []  # read, and not yet done

    @property
    def is_finished(self) -> bool:
        return self._look_ahead(self._least) < self._least

    def local_batches(self, size: int, parts: Iterator[int]) -> Generator[LocalBatch, None, None]:
        while not self.is_finished:
            members = self._done + np.arange(self._look_ahead(size))
            samples = dict(zip(members.tolist(), self._ahead, strict=False))
            requests = requests_of_step(members, size, next(parts), self._pass_seed + self._done)
            for batch, label in load(samples, self._collate, requests, processes=0):
                yield LocalBatch(batch, *label)

    @property
    def _pass_seed(self) -> int:
        return derive_seed(self._seed, "order", *self.epoch)

    def _look_ahead(self, count: int) -> int:
        """How many samples there are from here on, up to `count`."""
        if self._reader is None:
            self._open()
        if count > len(self._ahead):
            self._ahead += self._read(count - len(self._ahead))
        return min(count, len(self._ahead))

    def _open(self) -> None:
        with global_generators_kept():
            seed_global_generators(self._pass_seed, "stream", gpus=False)
            if self._trains and hasattr(self._dataset, "set_epoch"):  # as Hugging Face's have
                self._dataset.set_epoch(self.epoch[0])
            self._reader, self._generators = iter(self._dataset), get_global_generators(_CPU)
        self._ahead = self._read(max(_CHECKED, self._least))
        if self._trains:
            self._check_start()
        unwanted = self._done
        while unwanted > len(self._ahead) > 0:
            unwanted, self._ahead = unwanted - len(self._ahead), self._read(_SKIPPED_AT_ONCE)
        del self._ahead[:unwanted]

    def _read(self, count: int) -> list[Any]:
        """The stream has the global generators to itself, so its draws ignore how it is cut."""
        assert self._reader is not None
        with global_generators_kept():
            set_global_generators(self._generators, _CPU)
            samples = list(itertools.islice(self._reader, count))
            self._generators = get_global_generators(_CPU)
        return samples

    def _check_start(self) -> None:
        before, self._checksum = self._checksum, _checksum(self._ahead[:_CHECKED])
        if len(set(all_gather(self._checksum, "the other workers' streams"))) > 1:
            raise InputError(
                "The workers read different samples from the IterableDataset, so they cannot "
                f"count each sample once. {_REMEDY}"
            )
        if before not in (None, self._checksum):
            raise InputError(
                "The IterableDataset begins otherwise than when the run stopped, so resuming "
                f"would skip some samples and repeat others. {_REMEDY} Or choose another root_dir."
            )
        if len(self._ahead) < self._least:
            raise InputError(
                f"The IterableDataset gave {len(self._ahead)} samples, too few for a step. Each "
                "iter(dataset) must begin with its first sample, and with drop_last, give at least "
                "batch_size."
            )

    def _advance(self, size: int) -> None:
        self._done += min(size, len(self._ahead))
        del self._ahead[:size]

    def _rewind(self) -> None:
        self._seek([0, None])

    def _describe(self) -> str:
        return f"a stream with seed {self._seed}"

    def _position(self) -> list[int | None]:
        return [self._done, self._checksum]

    def _seek(self, position: list[Any]) -> None:
        (self._done, self._checksum), self._reader, self._ahead = position, None, []


def _checksum(samples: list[Any]) -> int:
    value = 0
    for content in _contents(samples):
        value = zlib.crc32(content, value)
    return value


def _contents(sample: Any) -> Iterator[bytes]:
    """Its numbers, texts and images. Any other object counts by its class."""
    if dataclasses.is_dataclass(sample):
        sample = [getattr(sample, field.name) for field in dataclasses.fields(sample)]
    if isinstance(sample, Mapping | list | tuple):
        for member in sample.values() if isinstance(sample, Mapping) else sample:
            yield from _contents(member)
    elif isinstance(sample, torch.Tensor):
        known = sample.float() if sample.dtype == torch.bfloat16 else sample  # to NumPy
        yield known.to_dense().numpy(force=True).tobytes()
    elif hasattr(sample, "__array_interface__") and not np.asarray(sample).dtype.hasobject:
        yield np.asarray(sample).tobytes()
    else:
        is_plain = isinstance(sample, int | float | str | bytes)
        yield ascii(sample if is_plain else type(sample).__name__).encode()
