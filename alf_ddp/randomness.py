"""Random numbers that depend on the seed, a purpose, the step and the slot, and on nothing else."""

import hashlib
import math
import random
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

_WORDS_PER_COUNT = 4  # what Philox yields each time its counter advances
_SPARE_BITS = np.uint64(12)  # of a word, beyond those that a float64 holds exactly


def derive_seed(seed: int, purpose: str, *indices: int, bits: int = 63) -> int:
    """A seed for one use. It is a hash, so nearby arguments give unrelated streams."""
    text = repr((int(seed), purpose, *map(int, indices)))
    digest = hashlib.blake2b(text.encode(), digest_size=16).digest()
    return int.from_bytes(digest, "little") >> (128 - bits)


def seed_global_generators(seed: int, purpose: str, *indices: int, gpus: bool = True) -> None:
    """Makes code that uses the global generators repeatable, on a given number of workers."""
    random.seed(derive_seed(seed, purpose, *indices))
    np.random.seed(derive_seed(seed, purpose, *indices, bits=32))
    (torch if gpus else torch.default_generator).manual_seed(derive_seed(seed, purpose, *indices))


def get_global_generators(device: torch.device) -> dict[str, Any]:
    states = {"random": random.getstate(), "numpy": np.random.get_state(legacy=False)}
    on_gpu = {"cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else {}
    return states | on_gpu | {"torch": torch.get_rng_state()}


def set_global_generators(states: dict[str, Any], device: torch.device) -> None:
    random.setstate(states["random"])
    np.random.set_state(states["numpy"])
    torch.set_rng_state(states["torch"])
    if device.type == "cuda" and "cuda" in states:
        torch.cuda.set_rng_state(states["cuda"], device)


@contextmanager
def global_generators_kept() -> Iterator[None]:
    """Whatever the block draws from the CPU's global generators, they go on as before it."""
    states = get_global_generators(torch.device("cpu"))
    try:
        yield
    finally:
        set_global_generators(states, torch.device("cpu"))


def check_rows(shape: tuple[int, ...], rows: int) -> None:
    if not shape or shape[0] != rows:
        raise ValueError(
            f"Noise has a row for each of the batch's {rows}; got the shape {list(shape)}. "
            "Put several samples for one row in a later dimension: [B, K, ...]"
        )


class Noise(ABC):
    """Random arrays `[B, ...]` whose rows do not depend on which other rows are drawn."""

    @abstractmethod
    def uniform(self, shape: tuple[int, ...]) -> NDArray[np.float64]:
        """Values strictly between 0 and 1."""

    def gumbel(self, shape: tuple[int, ...]) -> NDArray[np.float64]:
        return -np.log(-np.log(self.uniform(shape)))

    def normal(self, shape: tuple[int, ...]) -> NDArray[np.float64]:
        # Box-Muller: NumPy's own normal consumes a varying number of words for each value.
        radius = np.sqrt(-2 * np.log(self.uniform(shape)))
        return radius * np.cos(2 * np.pi * self.uniform(shape))


class SlotNoise(Noise):
    """Noise for a range of slots, one row each. A slot's row is the same in any range.

    Philox is counter-based, so the cost follows the slots drawn and not the slots that exist.
    Draws within one step differ by their order, which is the same on every worker.
    """

    def __init__(self, seed: int, purpose: str, slots: range) -> None:
        self.slots = slots
        self._philox = np.random.Philox(key=derive_seed(seed, purpose, bits=128))
        self._state: Any = self._philox.state
        # Philox reads its state back number by number, which is slow from arrays.
        self._state["buffer"] = self._state["buffer"].tolist()
        self._state["state"]["key"] = self._state["state"]["key"].tolist()
        self.seek(0)

    def seek(self, step: int, draw: int = 0) -> None:
        self._step, self._draw = step, draw

    def uniform(self, shape: tuple[int, ...]) -> NDArray[np.float64]:
        rows = len(self.slots)
        check_rows(shape, rows)
        size = math.prod(shape[1:])
        counts = -(-size // _WORDS_PER_COUNT)
        self._state["state"]["counter"] = self.slots.start * counts, 0, self._draw, self._step
        self._philox.state = self._state
        self._draw += 1
        words = self._philox.random_raw((rows, counts * _WORDS_PER_COUNT))[:, :size]
        return (((words >> _SPARE_BITS) + 0.5) * 2.0**-52).reshape(shape)
