"""A random order of which any stretch can be had without the rest, so that it takes no memory."""

import numpy as np
from numpy.typing import NDArray

from alf_ddp.randomness import derive_seed

_ROUNDS = 8


def shuffled(places: range, length: int, seed: int) -> NDArray[np.int64]:
    """What a permutation of `range(length)` has at `places`.

    A Feistel network permutes the numbers below a power of four. Applying it again to those that
    land beyond `length` leaves a permutation of the rest (Black and Rogaway, 2002).
    """
    half = max(((length - 1).bit_length() + 1) // 2, 2)
    keys = [np.uint64(derive_seed(seed, "round", index, bits=64)) for index in range(_ROUNDS)]
    values = np.arange(places.start, places.stop, dtype=np.uint64)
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
