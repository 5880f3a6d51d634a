"""Random numbers that depend on the seed, a purpose, the step and the slot, and on nothing else."""

import hashlib
import math
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

_WORDS_PER_COUNT = 4  # what Philox yields each time its counter advances
_SPARE_BITS = np.uint64(12)  # of a word, beyond those that a float64 holds exactly
_MOST_AHEAD = 8192  # values of one draw
_MOST_DRAWS = 1024

# How many uniform draws each kind takes, and what it makes of them.
_KINDS: dict[str, tuple[int, Callable[..., Any]]] = {
    "uniform": (1, lambda u: u),
    "gumbel": (1, lambda u: -np.log(-np.log(u))),
    # Box-Muller: NumPy's own normal consumes a varying number of words for each value.
    "normal": (2, lambda u, v: np.sqrt(-2 * np.log(u)) * np.cos(2 * np.pi * v)),
}
NOISE_KINDS = tuple(_KINDS)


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
    # NumPy reads the state back number by number, which is slow from an array.
    words = {key: np.asarray(value).tolist() for key, value in states["numpy"]["state"].items()}
    np.random.set_state(states["numpy"] | {"state": words})
    torch.set_rng_state(states["torch"])
    if device.type == "cuda" and "cuda" in states:
        torch.cuda.set_rng_state(states["cuda"], device)


@contextmanager
def global_generators_kept() -> Iterator[None]:
    """Restores the CPU's global generators on exit, whatever was drawn from them inside."""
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


ALL_ROWS = slice(None)
COUNTERS_HEADER = 2  # rows of `Noise.counters`


def uniforms_in(kind: str) -> int:
    """How far a draw of that kind advances the `position` of `Noise.draw`."""
    return _KINDS[kind][0]


class Noise(ABC):
    """Random arrays `[B, ...]` whose rows do not depend on which other rows are drawn."""

    @abstractmethod
    def draw(
        self, kind: str, shape: tuple[int, ...], position: int = 0, rows: slice = ALL_ROWS
    ) -> NDArray[np.float64]:
        """The same arguments give the same values. Do not change the result.

        Args:
            kind: "uniform", which is strictly between 0 and 1, "gumbel" or "normal".
            position: tells the draws of one step apart.
            rows: those of the batch that are wanted, and that `shape` counts.
        """

    @abstractmethod
    def counters(self) -> NDArray[np.int64]:
        """`[2 + B, 2]`, from which native code draws the same values. Do not keep the result.

        The first row is Philox's key. The second has the step, and how many turns each slot has in
        it. Each other row has the slot and the turn of a row of the batch.
        """


class SomeRows(Noise):
    """Some `rows` of another noise, as a batch of their own."""

    def __init__(self, noise: Noise, rows: slice) -> None:
        self._noise, self._rows = noise, rows

    def draw(
        self, kind: str, shape: tuple[int, ...], position: int = 0, rows: slice = ALL_ROWS
    ) -> NDArray[np.float64]:
        return self._noise.draw(kind, shape, position, self._rows)

    def counters(self) -> NDArray[np.int64]:
        counters = self._noise.counters()
        return np.concatenate([counters[:COUNTERS_HEADER], counters[COUNTERS_HEADER:][self._rows]])


class SlotNoise(Noise):
    """Noise for a range of slots, one row each. A slot's row is the same in any range.

    Philox is counter-based, so the cost follows the slots drawn and not the slots that exist.

    Attributes:
        step: the one whose values `draw` gives.
    """

    def __init__(self, seed: int, purpose: str, slots: range, step: int = 0) -> None:
        self.slots, self.step = slots, step
        self._philox = np.random.Philox(key=derive_seed(seed, purpose, bits=128))
        self._state: Any = self._philox.state
        self._counters = np.zeros((COUNTERS_HEADER + len(slots), 2), np.int64)
        self._counters[:COUNTERS_HEADER] = self._state["state"]["key"].view(np.int64), (step, 1)
        self._counters[COUNTERS_HEADER:, 0] = np.arange(slots.start, slots.stop)
        # Philox reads its state back number by number, which is slow from arrays.
        self._state["buffer"] = self._state["buffer"].tolist()
        self._state["state"]["key"] = self._state["state"]["key"].tolist()
        self._ahead: dict[Hashable, tuple[int, Any]] = {}  # a step, and the values from it on

    def draw(
        self, kind: str, shape: tuple[int, ...], position: int = 0, rows: slice = ALL_ROWS
    ) -> NDArray[np.float64]:
        """A small draw that comes in each step is made for all rows and many steps at once."""
        step, slots = self.step, self.slots[rows]
        check_rows(shape, len(slots))
        first, values = self._ahead.get(key := (kind, shape[1:], position), (step, ()))
        if not first <= step < first + len(values):
            most = _MOST_AHEAD // max(len(self.slots) * math.prod(shape[1:]), 1)
            if not most:
                return self._generate(key, range(step, step + 1), slots)[0]
            count = min(4 * len(values), most, 64) if step == first + len(values) else 1
            first, values = step, self._generate(key, range(step, step + max(count, 1)), self.slots)
            if len(self._ahead) == _MOST_DRAWS:
                self._ahead.clear()
            self._ahead[key] = first, values
        return values[step - first, rows]

    def counters(self) -> NDArray[np.int64]:
        self._counters[1, 0] = self.step
        return self._counters

    def uniform_at(self, positions: range, size: int) -> NDArray[np.float64]:
        """`[len(positions), B, size]`: a uniform `draw` at each position, in less time."""
        return self._uniform(positions, range(self.step, self.step + 1), self.slots, size)[:, 0]

    def _generate(self, key: Any, steps: range, slots: range) -> NDArray[np.float64]:
        """`[len(steps), len(slots), *row_shape]`."""
        kind, row_shape, position = key
        count, transform = _KINDS[kind]
        uniform = self._uniform(
            range(position, position + count), steps, slots, math.prod(row_shape)
        )
        return transform(*uniform.reshape(count, len(steps), len(slots), *row_shape))

    def _uniform(
        self, positions: range, steps: range, slots: range, size: int
    ) -> NDArray[np.float64]:
        counts = -(-size // _WORDS_PER_COUNT)
        shape = len(positions), len(steps), len(slots), counts * _WORDS_PER_COUNT
        words = np.empty(shape, np.uint64)
        for position, by_step in zip(positions, words, strict=True):
            for step, own in zip(steps, by_step, strict=True):
                self._state["state"]["counter"] = slots.start * counts, 0, position, step
                self._philox.state = self._state
                own[:] = self._philox.random_raw(own.shape)
        return ((words[..., :size] >> _SPARE_BITS) + 0.5) * 2.0**-52
