"""The hidden state of a worker's rows, between one window and the next."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from alf_ddp.distributed.collectives import all_gather
from alf_ddp.errors import InputError


class RowStates:
    """It belongs to rows, so a restart can deal it out to other workers."""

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
