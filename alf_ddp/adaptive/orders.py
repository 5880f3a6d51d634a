"""Which sample each position of an epoch has: a function of the seed and the position alone."""

import zlib
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Sampler, WeightedRandomSampler

from alf_ddp.common.randomness import derive_seed
from alf_ddp.errors import InputError

_ROUNDS = 8


class Order:
    """Each of `length` samples once."""

    def __init__(self, length: int, shuffle: bool) -> None:
        self.length, self._shuffle = length, shuffle

    def at(self, positions: range, seed: int) -> NDArray[np.int64]:
        if self._shuffle:
            return shuffled(positions, self.length, seed)
        return np.arange(positions.start, positions.stop, dtype=np.int64)

    def describe(self, seed: int) -> str:
        return (
            f"{self.length} samples {f'shuffled by seed {seed}' if self._shuffle else 'in order'}"
        )


class WeightedOrder(Order):
    """`length` draws, each of a sample with a probability in proportion to its weight.

    Args:
        weights: a number for each of `samples`, or a `WeightedRandomSampler`.
    """

    def __init__(self, weights: Any, samples: int) -> None:
        self.length, self._replaces = samples, True
        if isinstance(weights, WeightedRandomSampler):
            self.length, self._replaces = weights.num_samples, weights.replacement
            weights = weights.weights
        elif isinstance(weights, Sampler):
            raise InputError(
                f"A {type(weights).__name__} draws for itself, so the workers could neither share "
                "its order nor resume it. Give a weight for each sample, or a "
                "WeightedRandomSampler. To train on a part of the data, give a "
                "torch.utils.data.Subset as the dataset."
            )
        self._weights = _checked(weights, samples)
        if not self._replaces and self.length > (possible := np.count_nonzero(self._weights)):
            raise InputError(
                f"The sampler draws {self.length} samples without replacement, but only "
                f"{possible} have a weight above 0. Lower its num_samples."
            )
        self._totals = np.cumsum(self._weights / self._weights.max())
        self._latest: tuple[int, NDArray[np.int64]] | None = None  # a seed, and its whole order

    def at(self, positions: range, seed: int) -> NDArray[np.int64]:
        if self._replaces:
            return self._totals.searchsorted(_uniform(positions, seed) * self._totals[-1])
        if self._latest is None or self._latest[0] != seed:
            # The order in which exponential clocks of these rates ring (Efraimidis and Spirakis).
            with np.errstate(divide="ignore"):
                times = -np.log(_uniform(range(len(self._weights)), seed)) / self._weights
            self._latest = seed, times.argsort(kind="stable")
        return self._latest[1][positions.start : positions.stop]

    def describe(self, seed: int) -> str:
        return (
            f"{self.length} draws {'with' if self._replaces else 'without'} replacement by seed "
            f"{seed}, from weights with the checksum {zlib.crc32(self._weights.data)}"
        )


def _checked(weights: Any, samples: int) -> NDArray[np.float64]:
    try:
        values = torch.as_tensor(weights, dtype=torch.float64).numpy(force=True).copy()
    except (TypeError, ValueError, RuntimeError):
        raise InputError("weights must be numbers, or a WeightedRandomSampler.") from None
    if values.shape != (samples,):
        raise InputError(
            f"weights has the shape {list(values.shape)}, and the training dataset {samples} "
            "samples. Give one for each sample, and not for each class."
        )
    if not (np.isfinite(values).all() and values.min() >= 0 and values.any()):
        raise InputError("weights must be finite and at least 0, and one must be above 0.")
    return values


def _uniform(positions: range, seed: int) -> NDArray[np.float64]:
    """Strictly between 0 and 1."""
    words = np.arange(positions.start, positions.stop, dtype=np.uint64)
    for index in range(2):
        words = _mixed(words + np.uint64(derive_seed(seed, "draw", index, bits=64)))
    return ((words >> np.uint64(12)) + 0.5) * 2.0**-52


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
