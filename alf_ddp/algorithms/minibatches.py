"""Deals the members of a global minibatch to the slots, and so to the workers that own them.

Slots take turns in a fixed order, without end. A minibatch is a stretch of that sequence, so each
slot gives the same number of members, and the remainder rotates.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from alf_ddp.randomness import Noise, SlotNoise, check_rows


@dataclass(frozen=True, kw_only=True)
class Batching:
    """The settings of `TrainerConfig` that only some algorithms read. None is their default."""

    mini_batch_size: int | None = None
    mini_batch_length: int | None = None
    num_updates_per_train_iter: int | None = None
    replay_buffer_length: int | None = None
    initial_collect_steps: int = 0

    def minibatches_of(self, length: int) -> "Batching":
        """Only the settings of minibatches, with their defaults, for sequences of `length`."""
        return Batching(
            mini_batch_size=self.mini_batch_size or 256,
            mini_batch_length=length,
            num_updates_per_train_iter=self.num_updates_per_train_iter or 4,
        )


class Share(NamedTuple):
    """One worker's members of a minibatch.

    Attributes:
        rows: `[N]`, each member's index among this worker's slots.
        turns: `[N]`, how many turns that slot has had before.
        all_turns: the turns that the minibatch touches.
        size: the number of members over all workers.
        is_padding: this worker has no member. Its one row is only there to run a backward pass.
    """

    rows: NDArray[np.int64]
    turns: NDArray[np.int64]
    all_turns: range
    size: int
    is_padding: bool


def deal(first: int, size: int, slots: range, total_slots: int, shift: int = 0) -> Share:
    """What `slots` hold of the members `first` to `first + size`. `shift` rotates their order."""
    all_turns = range(first // total_slots, -(-(first + size) // total_slots))
    rows, turns = _members(first % total_slots, size, slots, total_slots, shift % total_slots)
    if is_padding := not len(rows):
        rows = turns = np.zeros(1, np.int64)
    return Share(rows, turns + all_turns.start, all_turns, size, is_padding)


@lru_cache(maxsize=64)
def _members(first: int, size: int, slots: range, total_slots: int, shift: int) -> Any:
    """Rows and turns, for a `first` within the first turn."""
    places = (np.arange(slots.start, slots.stop) * _stride(total_slots) + shift) % total_slots
    members = places[:, None] + np.arange(0, first + size, total_slots)
    return np.nonzero((first <= members) & (members < first + size))


def _stride(total_slots: int) -> int:
    """Near the golden ratio, which spreads even a short stretch evenly over the workers."""
    stride = round(total_slots * 0.618)
    while math.gcd(stride, total_slots) != 1:
        stride += 1
    return stride


class MemberNoise(Noise):
    """Noise for a share: a member's rows depend on its slot and its turn alone.

    A draw has a row for each of `steps` steps of each member, time first.
    """

    def __init__(self, noise: SlotNoise, share: Share, steps: int = 1) -> None:
        self._noise, self._share, self._steps = noise, share, steps

    def uniform(self, shape: tuple[int, ...]) -> NDArray[np.float64]:
        rows, turns, all_turns, *_ = self._share
        check_rows(shape, self._steps * len(rows))
        everything = len(self._noise.slots), len(all_turns), self._steps, *shape[1:]
        values = self._noise.uniform(everything)[rows, turns - all_turns.start]
        return values.swapaxes(0, 1).reshape(shape)
