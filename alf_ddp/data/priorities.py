"""Proportional prioritized replay (Schaul et al., 2016), as one distribution over all slots.

Each slot has a sum tree over the priorities of its own sequences. The workers exchange only the
totals of those trees. From the totals, every worker computes in the same way which slot each sample
comes from. The worker that owns the slot then finds the sequence in the slot's tree.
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
    """Holds a binary tree for each row, in which each node is the sum of its two children.

    A sum is always recomputed from the children, and never adjusted by a difference. Its rounding
    therefore depends only on the current leaves, and not on earlier updates. All trees share one
    array: node `i` has the children `2i` and `2i + 1`, and the trees lie side by side in each
    level. A *place* is the index of a leaf within its tree.
    """

    def __init__(self, rows: int, size: int) -> None:
        self._rows, self._depth = rows, (size - 1).bit_length()
        self._nodes = np.zeros(2 * rows << self._depth)
        self._changed: list[Indices] = []

    def get(self, rows: Indices | int, places: Indices) -> Floats:
        return self._nodes[self._leaves(rows, places)]

    def set(self, rows: Indices | int, places: Indices, values: Floats | float) -> None:
        """Sets the leaves to `values`. A leaf that is listed twice gets the larger value."""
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
        """Finds the places, `[N]`, where the running sums of `rows` reach `fractions` of the total.

        The search never ends at a leaf whose value is 0, even if rounding would lead there.
        """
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
    """The `N` samples that this worker contributes to several consecutive minibatches.

    The samples are sorted by `numbers`. Within a minibatch they are thus also sorted by slot.

    Attributes:
        numbers: `[N]`, each sample's index in all the minibatches, laid end to end.
        rows: `[N]`, the index of each sample's slot among this worker's slots.
        starts: `[N]`, the time at which each sequence starts.
        weights: `[N]`, the importance-sampling weights.
        spread: `[minibatches]`, the ratio of the largest to the smallest sampling probability in
            each minibatch.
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
        # Each slot's tree holds the sequences that start at the times `_first` to `_stop - 1`.
        self._first, self._stop = np.zeros((2, len(slots)), np.int64)

    def draw(self, uniform: Floats, beta: float) -> Drawn:
        """Samples some minibatches. Every worker must call this with the same `uniform`.

        `uniform` is `[minibatches, size]`. The sampling is stratified: the distribution is cut into
        `size` parts of equal probability, and a minibatch takes one sample from each part.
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
        # The paper's importance-sampling weight `(N * P) ** -beta`, divided by the largest weight
        # in the minibatch.
        weights = (least[numbers // size] / values) ** beta
        return Drawn(numbers, rows, starts, weights, most / least)

    def set(self, rows: Indices, starts: Indices, priorities: Floats) -> None:
        """Sets the priorities, `[N]`, of sequences drawn since the replay buffer last changed."""
        if not np.isfinite(priorities).all():
            raise NotFinite("a priority is not finite")
        values = (np.abs(priorities) + self._eps) ** self._alpha
        self._trees.set(rows, starts % self._replay.capacity, values)
        np.maximum.at(self._largest, rows, values)

    def state_dict(self) -> list[dict[str, Any]]:
        """Returns for each slot the stored priorities of the sequences that start before `stop`."""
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
        """Adds new sequences to the trees, and removes those that the replay buffer has dropped.

        Returns the total priority of each slot of the whole run, `[total_slots]`.
        """
        first, stop = self._replay.sequence_starts(self._rows, self._length)
        stop = np.maximum(stop, first)  # an agent's row may have less than one sequence
        has_new = (stop > self._stop).any()
        if has_new:
            self._trees.set(*self._between(self._first, np.minimum(first, self._stop)), 0)
        new_from = np.maximum(first, self._stop)
        table = np.zeros((3, self._total_slots))
        mine = slice(self._slots.start, self._slots.stop)
        table[:, mine] = self._trees.totals(), stop - new_from, self._largest
        # Each worker fills in only its own columns. The sum thus adds only zeros to each value, and
        # causes no rounding.
        totals, new, largest = all_sum(torch.from_numpy(table), "the slots' priorities").numpy()
        if has_new:
            self._trees.set(*self._between(new_from, stop), largest.max())
        self._first, self._stop = first, stop
        return totals + new * largest.max()

    def _between(self, firsts: Indices, stops: Indices | int) -> tuple[Indices, Indices]:
        """Returns the rows and tree places of the times `firsts` to `stops - 1` of every row."""
        counts = np.maximum(stops - firsts, 0)
        times = np.arange(counts.sum()) + (firsts + counts - counts.cumsum()).repeat(counts)
        return self._rows.repeat(counts), times % self._replay.capacity
