"""The unread windows of a stream, dealt out to rows that each read theirs in order."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]


@dataclass(frozen=True)
class Cut:
    """Lays `stretches` end to end, and gives each of `rows` rows an equal piece of that.

    Attributes:
        stretches: `[S, 2]`, the first window of each and the one after its last.
    """

    stretches: Integers
    rows: int

    @property
    def steps(self) -> int:
        return -(-int(self._offsets()[-1]) // self.rows)

    def windows(self, step: int) -> Integers:
        """`[rows]`: what each reads in `step`, or -1."""
        bounds = self._bounds()
        places = bounds[:-1] + step
        is_read = (places < bounds[1:]) & (step >= 0)
        return np.where(is_read, self._window_at(places * is_read), -1)

    def unread(self, step: int) -> Integers:
        """The stretches that are left after `step` steps."""
        bounds = self._bounds()
        heads = np.minimum(bounds[:-1] + step, bounds[1:])
        points = np.unique(np.concatenate([heads, bounds, self._offsets()]))
        starts, lengths = points[:-1], np.diff(points)
        is_left = starts >= heads[np.searchsorted(bounds, starts, "right") - 1]
        first = self._window_at(starts[is_left])
        last = first + lengths[is_left]
        is_gap = first[1:] != last[:-1]
        starts, stops = np.append(first[:1], first[1:][is_gap]), last[:-1][is_gap]
        return np.stack([starts, np.append(stops, last[-1:])], 1)

    def _offsets(self) -> Integers:
        return np.append(0, np.cumsum(self.stretches[:, 1] - self.stretches[:, 0]))

    def _bounds(self) -> Integers:
        """`[rows + 1]`: where each row's piece begins, and the last ends."""
        size, extra = divmod(int(self._offsets()[-1]), self.rows)
        rows = np.arange(self.rows + 1)
        return rows * size + np.minimum(rows, extra)

    def _window_at(self, places: Integers) -> Integers:
        offsets = self._offsets()
        stretch = np.searchsorted(offsets, places, "right") - 1
        return np.asarray(self.stretches[stretch, 0] + places - offsets[stretch])
