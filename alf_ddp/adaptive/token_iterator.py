"""`AdaptiveBPTTIterator`: windows of a token stream, for backpropagation through time."""

import logging
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from alf_ddp.adaptive.iterator import TRAIN, AdaptiveIterator, Limits
from alf_ddp.adaptive.loop_run import Run
from alf_ddp.adaptive.position import Cursor, LocalBatch
from alf_ddp.common.torch_internals import tree_leaves, tree_map, tree_map_only
from alf_ddp.common.validation import Count, check_arguments
from alf_ddp.distributed.collectives import all_gather, rank, share, world_size
from alf_ddp.errors import InputError

_log = logging.getLogger(__name__)

_IGNORED = -100  # the target that torch's losses skip
Integers = NDArray[np.int64]


@dataclass(frozen=True)
class BPTTBatch:
    """A batch for backpropagation through time: a window of `T` tokens from each of `B` rows.

    With `batch_first`, the shapes given as `[T, B]` are `[B, T]`.

    Attributes:
        text: `[T, B]`, the input tokens. Padding is 0.
        target: `[T, B]`, the token that follows each input token. Padding is -100, which
            `cross_entropy` ignores. In a batch that is all padding, it is 0.
        mask: `[T, B]`, True for real tokens and False for padding.
        continues: `[B]`, whether each row's window directly follows the window that the row had in
            the previous step.
        hidden: the recurrent state that `keep` was given for these rows in the previous step, with
            zeros for the rows that do not continue. It is None if no state has been kept.
    """

    text: Tensor
    target: Tensor
    mask: Tensor
    continues: Tensor
    hidden: Any

    def to(self, device: torch.device | str) -> "BPTTBatch":
        """Returns the batch with all of its tensors on `device`."""
        values = [getattr(self, field.name) for field in fields(self)]
        return BPTTBatch(*tree_map_only(Tensor, lambda tensor: tensor.to(device), values))


class AdaptiveBPTTIterator(AdaptiveIterator):
    """Iterates over a stream of tokens, giving each worker its rows of every `BPTTBatch`.

    In each epoch, every token but the first is a target exactly once. All workers get the same
    number of batches. When the batch size changes, the unread tokens are divided among the new
    rows, and `continues` is False for each row's first window.

    Args:
        tokens: a flat sequence of integers, as a tensor, an array, a memory map or a list. It may
            also be a dict of such sequences by name, among which `switch` selects.
        batch_size: the number of rows in one optimizer step, over all workers.
        bptt_len: the number of tokens in a window, `T`.
        batch_first: whether batches have the shape `[B, T]` in place of `[T, B]`.
        repeat: whether a training loop continues into the next epoch, without end.
        max_batch_size: the limit up to which the number of rows may grow, as long as growing speeds
            up training. With None, the batch size is fixed.
        local_bsz_bounds: the least and the most rows that a worker takes at once. A larger share is
            split into several batches, whose gradients add up to one step.
    """

    def __init__(
        self,
        tokens: Any,
        batch_size: int,
        bptt_len: Count,
        *,
        batch_first: bool = False,
        repeat: bool = False,
        max_batch_size: int | None = None,
        local_bsz_bounds: tuple[int | None, int | None] | None = None,
    ) -> None:
        super().__init__(tokens, Limits(batch_size, max_batch_size, local_bsz_bounds), repeat)
        check_arguments("", AdaptiveBPTTIterator.__init__, locals())
        self._datasets = {name: _stream(name, each) for name, each in self._datasets.items()}
        self._length, self._batch_first = bptt_len, batch_first

    def keep(self, hidden: Any, dim: int = 1) -> None:
        """Stores the recurrent state after the current batch, for the same rows' next batch.

        That batch returns the state as its `hidden`. Unlike a variable of yours, the state is saved
        in checkpoints, and follows its rows if a restart moves them to other workers.

        Args:
            hidden: a tensor, or tuples, lists and dicts of tensors. They are stored detached.
            dim: the batch dimension of those tensors. It is 1 for `nn.LSTM` and `nn.GRU`.
        """
        states, rows = self._current().origin
        states.keep(rows, hidden, dim)

    def _count(self, name: str) -> int:
        return _count_windows(self._datasets[name], self._length)

    def _new_cursor(self, name: str, epoch: tuple[int, int], trains: bool) -> Cursor:
        return _Windows(epoch, self._datasets[name], self._length, self._batch_first)


@dataclass(frozen=True)
class RowLayout:
    """Lays `spans` end to end, and gives each of `rows` rows an equal piece of that.

    Attributes:
        spans: `[S, 2]`, the first window of each and the one after its last.
    """

    spans: Integers
    rows: int

    @property
    def steps(self) -> int:
        return -(-int(self._offsets()[-1]) // self.rows)

    def windows(self, step: int) -> Integers:
        """`[rows]`: what each reads in `step`, or -1."""
        bounds = self._bounds()
        positions = bounds[:-1] + step
        is_read = (positions < bounds[1:]) & (step >= 0)
        return np.where(is_read, self._window_at(positions * is_read), -1)

    def unread(self, step: int) -> Integers:
        """The spans that are left after `step` steps."""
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
        return np.append(0, np.cumsum(self.spans[:, 1] - self.spans[:, 0]))

    def _bounds(self) -> Integers:
        """`[rows + 1]`: where each row's piece begins, and the last ends."""
        size, extra = divmod(int(self._offsets()[-1]), self.rows)
        rows = np.arange(self.rows + 1)
        return rows * size + np.minimum(rows, extra)

    def _window_at(self, positions: Integers) -> Integers:
        offsets = self._offsets()
        span = np.searchsorted(offsets, positions, "right") - 1
        return np.asarray(self.spans[span, 0] + positions - offsets[span])


class _Windows(Cursor):
    """Window `w` has the targets from `w * length + 1` on. Only the stream's last is short."""

    def __init__(self, epoch: tuple[int, int], tokens: Any, length: int, batch_first: bool) -> None:
        super().__init__(epoch)
        self._tokens, self._length, self._batch_first = tokens, length, batch_first
        self._rewind()

    @property
    def is_finished(self) -> bool:
        return self._step >= self._layout.steps

    def local_batches(self, size: int, parts: Iterator[int]) -> Generator[LocalBatch, None, None]:
        if size != self._layout.rows:
            self._take(RowLayout(self._layout.unread(self._step), size), 0)
        mine = share(size, rank(), world_size())
        for step in range(self._step, self._layout.steps):
            windows, before = self._layout.windows(step), self._layout.windows(step - 1)
            continues = (before >= 0) & (windows == before + 1)
            left = len(self._tokens) - 1 - windows * self._length
            sizes = np.where(windows < 0, 0, np.minimum(left, self._length))
            total = int(sizes.sum()) / self._length
            count = next(parts)
            if step == 2 and count > 1 and self._states.is_empty:
                _warn_of_lost_state()
            for index in range(count):
                part = share(len(mine), index, count)
                rows = mine[part.start : part.stop]
                chosen = slice(rows.start, rows.stop)
                batch = self._batch(rows, windows[chosen], sizes[chosen], continues[chosen])
                own = int(sizes[chosen].sum()) / self._length
                origin = self._states, rows
                yield LocalBatch(batch, origin, own, total, index == 0, index == count - 1)

    def _batch(self, rows: range, windows: Integers, sizes: Integers, continues: Any) -> BPTTBatch:
        if not rows:
            windows, sizes, continues = np.array([-1]), np.array([0]), np.array([False])
        tokens = np.zeros((len(windows), self._length + 1), np.int64)
        for row, (window, size) in enumerate(zip(windows.tolist(), sizes.tolist(), strict=True)):
            if size:
                start = window * self._length
                tokens[row, : size + 1] = self._tokens[start : start + size + 1]
        mask = np.arange(self._length) < sizes[:, None]
        ignored = _IGNORED if sizes.any() else 0  # a loop might take a mean of nothing for a fault
        arrays = tokens[:, :-1] * mask, np.where(mask, tokens[:, 1:], ignored), mask
        text, target, real = (
            torch.from_numpy(each if self._batch_first else each.T.copy()) for each in arrays
        )
        goes_on = torch.from_numpy(continues)
        return BPTTBatch(text, target, real, goes_on, self._states.recall(rows, goes_on))

    def _take(self, layout: RowLayout, step: int) -> None:
        self._layout, self._step = layout, step
        self._states = RowStates(share(layout.rows, rank(), world_size()))

    def _advance(self, size: int) -> None:
        self._step += 1

    def _rewind(self) -> None:
        self._take(RowLayout(np.array([[0, _count_windows(self._tokens, self._length)]]), 1), 0)

    def _describe(self) -> str:
        return f"{len(self._tokens)} tokens in windows of {self._length}"

    def _position(self) -> dict[str, Any]:
        return {
            "stretches": self._layout.spans.tolist(),
            "rows": self._layout.rows,
            "step": self._step,
            "hidden": self._states.state_dict(),
        }

    def _seek(self, position: Mapping[str, Any]) -> None:
        spans = np.array(position["stretches"], np.int64).reshape(-1, 2)
        self._take(RowLayout(spans, position["rows"]), position["step"])
        self._states.load_state_dict(position["hidden"])


def _count_windows(tokens: Any, length: int) -> int:
    return -(-max(len(tokens) - 1, 0) // length)


def _stream(name: str, tokens: Any) -> Any:
    """`tokens` in a form that slices quickly. Only the first is read."""
    if isinstance(tokens, Tensor):
        tokens = tokens.detach().cpu().numpy()
    elif isinstance(tokens, bytes):
        tokens = np.frombuffer(tokens, np.uint8)
    elif isinstance(tokens, np.ndarray):
        tokens = np.asarray(tokens)  # a view; each slice of a memmap builds another memmap
    try:
        first = np.asarray(tokens[:1])
    except (TypeError, ValueError, LookupError):
        first = np.asarray(None)
    if first.ndim != 1 or (len(first) and first.dtype.kind not in "iu"):
        raise InputError(
            f"The tokens {name!r} must be one flat sequence of whole numbers, and are a "
            f"{type(tokens).__name__} of {first.dtype} in {first.ndim} dimensions. Turn the text "
            "into numbers, and join its documents."
        )
    if name == TRAIN and len(tokens) < 2:
        raise InputError(
            f"There are {len(tokens)} training tokens. Training needs at least 2: an input and "
            "its target."
        )
    return tokens


def _warn_of_lost_state() -> None:
    layers = Run.current.module.modules() if Run.current and rank() == 0 else ()
    if any(isinstance(layer, nn.RNNBase | nn.RNNCellBase) for layer in layers):
        _log.warning(
            "A step comes in several batches, so the next batch has other rows. To carry hidden "
            "state over, give it to the iterator's keep(), and take it from batch.hidden."
        )


class RowStates:
    """Keeps the recurrent state by row, so that a restart can move rows to other workers."""

    def __init__(self, rows: range) -> None:
        self._rows = rows
        self._kept: Any = None  # a nest of [rows, ...]
        self._dim = 0

    @property
    def is_empty(self) -> bool:
        return self._kept is None

    def keep(self, rows: range, state: Any, dim: int) -> None:
        """`state` is a nest with `rows` along `dim`. Without rows, it has one of padding."""
        for leaf in tree_leaves(state):
            has_dim = isinstance(leaf, Tensor) and -leaf.dim() <= dim < leaf.dim()
            if not has_dim or leaf.shape[dim] != max(len(rows), 1):
                found = list(leaf.shape) if isinstance(leaf, Tensor) else type(leaf).__name__
                raise InputError(
                    f"keep takes tensors with the batch's {max(len(rows), 1)} rows along dim={dim},"
                    f" and was given {found}. Give the dimension of the rows as dim."
                )
        state = tree_map(lambda leaf: leaf.detach().movedim(dim, 0)[: len(rows)], state)
        self._dim = dim
        self._put(rows.start, state)

    def recall(self, rows: range, continues: Tensor) -> Any:
        """What was kept for `rows`, with zeros where `continues` does not hold; None if nothing."""
        if self._kept is None:
            return None

        def recalled(kept: Tensor) -> Tensor:
            first = rows.start - self._rows.start
            state = kept[first : first + len(rows)] if rows else kept.new_zeros(1, *kept.shape[1:])
            chosen = continues.to(state.device).view(-1, *[1] * (state.dim() - 1))
            state = torch.where(chosen, state, state.new_zeros(()))
            return state.movedim(0, self._dim).contiguous()

        return tree_map(recalled, self._kept)

    def state_dict(self) -> dict[str, Any]:
        """All workers' rows. Every worker calls this."""
        mine = None
        if self._kept is not None:
            mine = self._rows.start, tree_map(lambda x: x.to("cpu", copy=True), self._kept)
        return {"dim": self._dim, "parts": [p for p in all_gather(mine, "the hidden state") if p]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._dim = state["dim"]
        for first, part in state["parts"]:
            self._put(first, part)

    def _put(self, first: int, state: Any) -> None:
        """Takes, of the rows of `state` that count from `first`, those that are this worker's."""
        if self._kept is None:
            self._kept = tree_map(lambda x: x.new_zeros(len(self._rows), *x.shape[1:]), state)

        def put(kept: Tensor, new: Tensor) -> Tensor:
            start, stop = max(first, self._rows.start), min(first + len(new), self._rows.stop)
            kept = kept.to(new.device)
            if start < stop:
                offset = self._rows.start
                kept[start - offset : stop - offset] = new[start - first : stop - first]
            return kept

        self._kept = tree_map(put, self._kept, state)
