"""Deals the members of minibatches to slots, and takes them in epochs over unrolls.

Slots take turns in a fixed order, without end. A minibatch is a run of those turns, so each slot
gives the same number of members, and the remainder rotates. A worker takes those of its own slots.
"""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from alf_ddp.data.records import Experience, as_batches, batches_at_once, take_rows
from alf_ddp.data.rollout import is_empty
from alf_ddp.environments.environment import Environment
from alf_ddp.nesting import map_tensors, tensors_in
from alf_ddp.randomness import Noise, SlotNoise, check_rows, derive_seed


class Group(NamedTuple):
    """The rows whose gradient is computed at once: a worker's or a block's part of a minibatch.

    Attributes:
        batch: `Experience` or `Transitions`, `[T, B]`.
        noise: for what the algorithm samples on them.
        entries: the steps that are learned from in the whole minibatch, over all workers.
        is_padding: it has no member. Its one row is only there to take part in the exchange.
        weights: `[B]`, by which each sequence's loss is multiplied; None for all alike.
        priorities: a list to which the update adds the sequences' new priorities, `[B]`.
    """

    batch: Any
    noise: Noise
    entries: int
    is_padding: bool = False
    weights: Tensor | None = None
    priorities: list[Tensor] | None = None


class EpochSampler:
    """Gives each minibatch as a `Group` of sequences of `length` for each of `blocks`.

    Args:
        blocks: the slots of each; outside exact mode, one range with all of this worker's.
    """

    def __init__(self, seed: int, environment: Environment, blocks: Sequence[range], length: int):
        self._seed, self._length = seed, length
        self._total_slots = environment.total_slots
        self._noises = [SlotNoise(seed, "minibatch", slots) for slots in blocks]
        self._orders = [SlotNoise(seed, "epochs", slots) for slots in blocks]

    def epochs(
        self, unrolls: Sequence[Experience], size: int, epochs: int, steps: int, update: int
    ) -> Iterator[list[Group]]:
        """Cuts each block's unroll into sequences, and deals out each of them once in each epoch.

        Args:
            steps, update: how many each slot has taken, and the number of the first minibatch.
        """
        tables = [map_tensors(lambda x: x.flatten(0, 1), unroll) for unroll in unrolls]
        nbytes = size * self._length * sum(x[0].nbytes for x in tensors_in(tables[0]))
        chosen = self._epoch_members(len(unrolls[0].done) // self._length, size, epochs, steps)
        while some := list(islice(chosen, batches_at_once(nbytes))):
            by_block = []
            for table, noise, *own in zip(tables, self._noises, *some, strict=True):
                shares, indices = zip(*own, strict=True)
                rows = take_rows(table, np.concatenate(indices, 1))
                batches = as_batches(rows, [len(share.rows) for share in shares])
                by_block.append(list(map(partial(as_group, noise=noise), batches, shares)))
            for groups in zip(*by_block, strict=True):
                for noise in self._noises:
                    noise.seek(update)
                yield list(groups)
                update += 1

    def _epoch_members(
        self, per_slot: int, size: int, epochs: int, steps: int
    ) -> Iterator[list[tuple["Share", NDArray[np.int64]]]]:
        """For each minibatch, each block's share, and its places `[T, N]` in the flat unroll."""
        everything, times = per_slot * self._total_slots, np.arange(self._length)[:, None]
        for epoch in range(epochs):
            starts = []
            for order in self._orders:
                order.seek(steps, draw=epoch)
                starts.append(order.uniform((len(order.slots), per_slot)).argsort(1) * self._length)
            shift = derive_seed(self._seed, "epochs", steps, epoch, bits=31)
            for first in range(0, everything, size):
                chosen, members = [], min(size, everything - first)
                for order, start in zip(self._orders, starts, strict=True):
                    share = deal(first, members, order.slots, self._total_slots, shift)
                    own_times = start[share.rows, share.turns] + times
                    chosen.append((share, own_times * len(order.slots) + share.rows))
                yield chosen


def as_group(batch: Any, share: "Share", noise: SlotNoise, burn_in: int = 0) -> Group:
    length = batch.done.shape[0]
    steps_per_call = length if is_empty(batch.state) else 1
    members = MemberNoise(noise, share, steps_per_call)
    return Group(batch, members, (length - burn_in) * share.size, share.is_padding)


class Share(NamedTuple):
    """One worker's members of a minibatch.

    Attributes:
        rows: `[N]`, each member's index among this worker's slots.
        turns: `[N]`, how many turns that slot has had before.
        all_turns: the turns that the minibatch touches.
        size: the number of members over all workers.
        is_padding: this worker has no member. It has one row all the same.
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


@lru_cache(maxsize=256)
def _members(first: int, size: int, slots: range, total_slots: int, shift: int) -> Any:
    """Rows and turns, for a `first` within the first turn."""
    positions = (np.arange(slots.start, slots.stop) * _stride(total_slots) + shift) % total_slots
    members = positions[:, None] + np.arange(0, first + size, total_slots)
    return np.nonzero((first <= members) & (members < first + size))


def _stride(total_slots: int) -> int:
    """Near the golden ratio, which spreads even a short run of turns evenly over the workers."""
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

    def draw(self, kind: str, shape: tuple[int, ...]) -> NDArray[np.float64]:
        rows, turns, all_turns, *_ = self._share
        check_rows(shape, self._steps * len(rows))
        everything = len(self._noise.slots), len(all_turns), self._steps, *shape[1:]
        values = self._noise.draw(kind, everything)[rows, turns - all_turns.start]
        return values.swapaxes(0, 1).reshape(shape)
