"""Proportional prioritized replay (Schaul et al., 2016), as one distribution over all slots.

Each slot has a sum tree over its own sequences. Workers exchange only the trees' totals, from which
all find the slot of each member alike, and its owner then finds the member.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from alf_ddp.common.tensor_files import StoredTensor
from alf_ddp.data.frames import Indices
from alf_ddp.data.replay import Replay
from alf_ddp.distributed.collectives import all_max, all_sum
from alf_ddp.errors import NotFinite

Floats = NDArray[np.float64]


class SumTrees:
    """A binary tree for each row, in which a node is the sum of its two children.

    Sums are computed anew and never corrected, so their bits depend on the leaves alone. Node `i`
    has the children `2i` and `2i + 1`, and the trees lie side by side in each level.
    """

    def __init__(self, rows: int, size: int) -> None:
        self._rows, self._depth = rows, (size - 1).bit_length()
        self._nodes = np.zeros(2 * rows << self._depth)
        self._changed: list[Indices] = []

    def get(self, rows: Indices | int, places: Indices) -> Floats:
        return self._nodes[self._leaves(rows, places)]

    def set(self, rows: Indices | int, places: Indices, values: Floats | float) -> None:
        """A leaf that is named twice gets the larger value."""
        self._changed.append(leaves := self._leaves(rows, places))
        self._nodes[leaves] = 0
        np.maximum.at(self._nodes, leaves, values)

    def totals(self) -> Floats:
        if self._changed:
            nodes, self._changed = np.concatenate(self._changed), []
            pairs = self._nodes.reshape(-1, 2)
            for _ in range(self._depth):
                nodes >>= 1
                children = pairs.take(nodes, 0)
                self._nodes[nodes] = children[:, 0] + children[:, 1]
        return self._nodes[self._rows : 2 * self._rows]

    def find(self, rows: Indices, fractions: Floats) -> Indices:
        """The leaves at those fractions of their rows' totals. Rounding never leads to a zero."""
        remaining, nodes = fractions * self.totals()[rows], rows + self._rows
        pairs = self._nodes.reshape(-1, 2)
        for _ in range(self._depth):
            left, right = pairs.take(nodes, 0).T
            goes_right = np.logical_and(remaining >= left, right)
            remaining -= left * goes_right
            nodes += nodes
            nodes += goes_right
        return nodes & ((1 << self._depth) - 1)

    def _leaves(self, rows: Indices | int, places: Indices) -> Indices:
        return ((self._rows + rows) << self._depth) + places


class Drawn(NamedTuple):
    """This worker's members of some minibatches, in the order of their numbers and so of slots.

    Attributes:
        numbers: `[N]`, each one's place in all the minibatches, laid end to end.
        rows, starts, weights: `[N]`, its slot among this worker's, its time, and its weight.
        spread: for each minibatch, its largest probability over its smallest.
    """

    numbers: Indices
    rows: Indices
    starts: Indices
    weights: Floats
    spread: Floats


class Priorities:
    """Keeps the priority of each sequence of `length` steps in `replay`, and samples by it.

    A priority is stored as `(|priority| + eps) ** alpha`. A new sequence gets the largest value
    that any slot has had.
    """

    def __init__(
        self, replay: Replay, slots: range, total_slots: int, length: int, alpha: float, eps: float
    ) -> None:
        self._replay, self._slots, self._total_slots = replay, slots, total_slots
        self._length, self._alpha, self._eps = length, alpha, eps
        self._rows = np.arange(len(slots))
        self._trees = SumTrees(len(slots), replay.capacity)
        self._largest = np.ones(len(slots))
        self._first, self._stop = np.zeros((2, len(slots)), np.int64)  # the times in the trees

    def draw(self, uniform: Floats, beta: float) -> Drawn:
        """Every worker calls this with the same `uniform`, `[minibatches, size]`.

        A minibatch has a member from each of `size` equal parts of the distribution.
        """
        count, size = uniform.shape
        masses = self._take_in_new_sequences()
        ends = masses.cumsum()
        points = ((np.arange(size) + uniform) * (ends[-1] / size)).ravel()
        slots = np.minimum(ends.searchsorted(points, "right"), len(ends) - 1)
        numbers = np.flatnonzero((self._slots.start <= slots) & (slots < self._slots.stop))
        slots, rows = slots[numbers], slots[numbers] - self._slots.start
        fractions = 1 - (ends[slots] - points[numbers]) / masses[slots]
        places = self._trees.find(rows, fractions.clip(0, None))
        last = self._stop[rows] - 1
        starts = last - (last - places) % self._replay.capacity

        values, table = self._trees.get(rows, places), np.full((2, count * size), -np.inf)
        table[:, numbers] = values, -values
        extremes = torch.from_numpy(table.reshape(2, count, size).max(2))
        most, least = np.abs(all_max(extremes, "the weights of a minibatch").numpy())
        weights = (least[numbers // size] / values) ** beta  # (N P) ** -beta, over its maximum
        return Drawn(numbers, rows, starts, weights, most / least)

    def set(self, rows: Indices, starts: Indices, priorities: Floats) -> None:
        """For sequences that were drawn since replay last changed."""
        if not np.isfinite(priorities).all():
            raise NotFinite("a priority is not finite")
        values = (np.abs(priorities) + self._eps) ** self._alpha
        self._trees.set(rows, starts % self._replay.capacity, values)
        np.maximum.at(self._largest, rows, values)

    def state_dict(self) -> list[dict[str, Any]]:
        """For each slot, the values of its sequences up to the time `stop`."""
        return [
            {
                "stop": stop,
                "largest": float(self._largest[row]),
                "values": torch.from_numpy(
                    self._trees.get(row, np.arange(first, stop) % self._replay.capacity)
                ),
            }
            for row, (first, stop) in enumerate(zip(self._first, self._stop.tolist(), strict=True))
        ]

    def load_state_dict(self, slots: Sequence[dict[str, Any]]) -> None:
        """Loads the priorities. Load the replay buffer first, because it may have shrunk."""
        self._stop[:], capacity = [slot["stop"] for slot in slots], self._replay.capacity
        for row, slot in enumerate(slots):
            stored: StoredTensor = slot["values"][-capacity:]
            self._first[row], self._largest[row] = slot["stop"] - len(stored), slot["largest"]
            places = np.arange(self._first[row], slot["stop"]) % capacity
            self._trees.set(row, places, stored.read().numpy())

    def _take_in_new_sequences(self) -> Floats:
        """Brings the trees up to date with replay, and gives the total of every worker's slots."""
        first, stop = self._replay.sequence_starts(self._rows, self._length)
        stop = np.maximum(stop, first)  # an agent's row may have less than one sequence
        has_new = (stop > self._stop).any()
        if has_new:
            self._trees.set(*self._between(self._first, np.minimum(first, self._stop)), 0)
        new_from = np.maximum(first, self._stop)
        table = np.zeros((3, self._total_slots))
        mine = slice(self._slots.start, self._slots.stop)
        table[:, mine] = self._trees.totals(), stop - new_from, self._largest
        # The sum adds nothing but zeros, so it keeps every bit.
        totals, new, largest = all_sum(torch.from_numpy(table), "the slots' priorities").numpy()
        if has_new:
            self._trees.set(*self._between(new_from, stop), largest.max())
        self._first, self._stop = first, stop
        return totals + new * largest.max()

    def _between(self, firsts: Indices, stops: Indices | int) -> tuple[Indices, Indices]:
        """The rows and places of the times from each row's first up to its stop."""
        counts = np.maximum(stops - firsts, 0)
        times = np.arange(counts.sum()) + (firsts + counts - counts.cumsum()).repeat(counts)
        return self._rows.repeat(counts), times % self._replay.capacity
