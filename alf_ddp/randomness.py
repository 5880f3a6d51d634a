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
    def draw(self, kind: str, shape: tuple[int, ...]) -> NDArray[np.float64]:
        """`kind` is the name of one of the methods below. Do not change the result."""

    def uniform(self, shape: tuple[int, ...]) -> NDArray[np.float64]:
        """Values strictly between 0 and 1."""
        return self.draw("uniform", shape)

    def gumbel(self, shape: tuple[int, ...]) -> NDArray[np.float64]:
        return self.draw("gumbel", shape)

    def normal(self, shape: tuple[int, ...]) -> NDArray[np.float64]:
        return self.draw("normal", shape)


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
        self._ahead: dict[Hashable, tuple[int, Any]] = {}  # a step, and the values from it on
        self.seek(0)

    def seek(self, step: int, draw: int = 0) -> None:
        self._step, self._draw = step, draw

    def draw(self, kind: str, shape: tuple[int, ...]) -> NDArray[np.float64]:
        """A small draw that comes in each step is made for many steps at once."""
        uniforms, transform = _KINDS[kind]
        first, values = self._ahead.get(key := (kind, shape, self._draw), (self._step, ()))
        if not first <= self._step < first + len(values):
            check_rows(shape, len(self.slots))
            most = _MOST_AHEAD // max(math.prod(shape), 1)
            count = min(4 * len(values), most, 64) if self._step == first + len(values) else 1
            first, steps = self._step, range(self._step, self._step + max(count, 1))
            values = transform(*[self._uniform(steps, i, shape) for i in range(uniforms)])
            if len(self._ahead) == _MOST_DRAWS:
                self._ahead.clear()
            if most:
                self._ahead[key] = first, values
        self._draw += uniforms
        return values[self._step - first]

    def _uniform(self, steps: range, later: int, shape: tuple[int, ...]) -> NDArray[np.float64]:
        """`[len(steps), *shape]`, of the draw that is `later` than the next."""
        size = math.prod(shape[1:])
        counts = -(-size // _WORDS_PER_COUNT)
        words = np.empty((len(steps), len(self.slots), counts * _WORDS_PER_COUNT), np.uint64)
        for step, own in zip(steps, words, strict=True):
            self._state["state"]["counter"] = self.slots.start * counts, 0, self._draw + later, step
            self._philox.state = self._state
            own[:] = self._philox.random_raw(own.shape)
        return (((words[..., :size] >> _SPARE_BITS) + 0.5) * 2.0**-52).reshape(len(steps), *shape)
