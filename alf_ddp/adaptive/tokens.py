"""`AdaptiveBPTTIterator`: windows of a token stream, for backpropagation through time."""

import logging
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from alf_ddp.adaptive.cursor import Cursor, Portion
from alf_ddp.adaptive.iterator import TRAIN, AdaptiveIterator
from alf_ddp.adaptive.limits import Limits
from alf_ddp.adaptive.row_states import RowStates
from alf_ddp.adaptive.run import Run
from alf_ddp.adaptive.stretches import Cut, Integers
from alf_ddp.distributed.collectives import rank, share, world_size
from alf_ddp.errors import InputError, check_flag, check_integer

_log = logging.getLogger(__name__)

_IGNORED = -100  # the target that torch's losses skip


@dataclass(frozen=True)
class BPTTBatch:
    """One window of each of `B` rows. With `batch_first`, `[T, B]` is `[B, T]`.

    Attributes:
        text: `[T, B]`, the tokens; 0 in padding.
        target: `[T, B]`, the token after each; -100 in padding, which `cross_entropy` ignores, or 0
            in a batch that is all padding.
        mask: `[T, B]`, False in padding.
        continues: `[B]`, whether the row goes on from its window of the step before.
        hidden: what `keep` was given for these rows then, with zeros for those that do not go on;
            None if there is nothing.
    """

    text: Tensor
    target: Tensor
    mask: Tensor
    continues: Tensor
    hidden: Any

    def to(self, device: torch.device | str) -> "BPTTBatch":
        values = [getattr(self, field.name) for field in fields(self)]
        return BPTTBatch(*tree_map_only(Tensor, lambda tensor: tensor.to(device), values))


class AdaptiveBPTTIterator(AdaptiveIterator):
    """This worker's rows of each `BPTTBatch`. Each token but the first is a target once an epoch.

    Every worker gets the same number of batches. When the batch size changes, what is unread is
    dealt out to the new rows, none of which `continues`.

    Args:
        tokens: whole numbers in a tensor, an array, a memory map or a list; or a dict of those by
            name, for `switch`.
        batch_size: the rows of a step, over all workers.
        bptt_len: the tokens of a window.
        batch_first: whether batches are `[B, T]`, not `[T, B]`.
        repeat, max_batch_size, local_bsz_bounds: as in `AdaptiveDataIterator`, counting rows.
    """

    def __init__(
        self,
        tokens: Any,
        batch_size: int,
        bptt_len: int,
        *,
        batch_first: bool = False,
        repeat: bool = False,
        max_batch_size: int | None = None,
        local_bsz_bounds: tuple[int | None, int | None] | None = None,
    ) -> None:
        super().__init__(tokens, Limits(batch_size, max_batch_size, local_bsz_bounds), repeat)
        check_integer("bptt_len", bptt_len, 1)
        check_flag("batch_first", batch_first)
        self._datasets = {name: _stream(name, each) for name, each in self._datasets.items()}
        self._length, self._batch_first = bptt_len, batch_first

    def keep(self, hidden: Any, dim: int = 1) -> None:
        """Keeps the state after the current batch, for the `hidden` of these rows' next one.

        Unlike a variable of yours, it is saved with the run, and follows its rows to other workers.

        Args:
            hidden: a tensor, or tuples, lists and dicts of them. It is detached.
            dim: which of their dimensions has the rows. It is 1 for `nn.LSTM` and `nn.GRU`.
        """
        states, rows = self._current().origin
        states.keep(rows, hidden, dim)

    def _count(self, name: str) -> int:
        return _count_windows(self._datasets[name], self._length)

    def _new_cursor(self, name: str, epoch: tuple[int, int], trains: bool) -> Cursor:
        return _Windows(epoch, self._datasets[name], self._length, self._batch_first)


class _Windows(Cursor):
    """Window `w` has the targets from `w * length + 1` on. Only the stream's last is short."""

    def __init__(self, epoch: tuple[int, int], tokens: Any, length: int, batch_first: bool) -> None:
        super().__init__(epoch)
        self._tokens, self._length, self._batch_first = tokens, length, batch_first
        self._rewind()

    @property
    def is_finished(self) -> bool:
        return self._step >= self._cut.steps

    def portions(self, size: int, parts: Iterator[int]) -> Generator[Portion, None, None]:
        if size != self._cut.rows:
            self._take(Cut(self._cut.unread(self._step), size), 0)
        mine = share(size, rank(), world_size())
        for step in range(self._step, self._cut.steps):
            windows, before = self._cut.windows(step), self._cut.windows(step - 1)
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
                yield Portion(batch, origin, own, total, index == 0, index == count - 1)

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

    def _take(self, cut: Cut, step: int) -> None:
        self._cut, self._step = cut, step
        self._states = RowStates(share(cut.rows, rank(), world_size()))

    def _advance(self, size: int) -> None:
        self._step += 1

    def _rewind(self) -> None:
        self._take(Cut(np.array([[0, _count_windows(self._tokens, self._length)]]), 1), 0)

    def _describe(self) -> str:
        return f"{len(self._tokens)} tokens in windows of {self._length}"

    def _position(self) -> dict[str, Any]:
        return {
            "stretches": self._cut.stretches.tolist(),
            "rows": self._cut.rows,
            "step": self._step,
            "hidden": self._states.state_dict(),
        }

    def _seek(self, position: Mapping[str, Any]) -> None:
        stretches = np.array(position["stretches"], np.int64).reshape(-1, 2)
        self._take(Cut(stretches, position["rows"]), position["step"])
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
        raise InputError(f"There are {len(tokens)} training tokens. A target takes at least 2.")
    return tokens


def _warn_of_lost_state() -> None:
    layers = Run.current.module.modules() if Run.current and rank() == 0 else ()
    if any(isinstance(layer, nn.RNNBase | nn.RNNCellBase) for layer in layers):
        _log.warning(
            "A step comes in several batches, so the next batch has other rows. To carry hidden "
            "state over, give it to the iterator's keep(), and take it from batch.hidden."
        )
