"""Sums and means over all workers' batches."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from alf_ddp.distributed.collectives import all_gather, rank
from alf_ddp.distributed.summaries import Summaries, Totals, merged
from alf_ddp.errors import InputError


class Metrics:
    """Adding is local. Every worker calls `sums` and `means`, and gets the same values.

    What is added during a batch that is only padding does not count.
    """

    def __init__(self, batch_size: Callable[[], float | None]) -> None:
        self._batch_size = batch_size
        self._summaries = Summaries()

    def add(self, name: str, values: Tensor | float, mask: Tensor | None = None) -> None:
        """Adds each of `values`, of any shape, where `mask` holds."""
        if self._batch_size() == 0:
            self._summaries.add_entries([(name, 0.0, 0.0)])
        else:
            dtype = None if isinstance(values, Tensor) else torch.float64
            self._summaries.add(name, torch.atleast_1d(torch.as_tensor(values, dtype=dtype)), mask)

    def add_mean(self, name: str, mean: Tensor | float) -> None:
        """Adds a mean over this worker's current batch, such as a loss, weighted by its size."""
        if isinstance(mean, Tensor):
            if mean.numel() != 1:
                raise InputError(f"{name!r} is {list(mean.shape)} values, not a mean. Use add.")
            mean = mean.detach().double().reshape(())
        size = 1.0 if (given := self._batch_size()) is None else given
        self._summaries.add_entries([(name, mean * size if size else 0.0, size)])

    def sums(self) -> dict[str, float]:
        """The sum for each name, since `clear`."""
        return {name: total for name, (total, _) in self.state_dict().items()}

    def means(self) -> dict[str, float]:
        """The mean for each name, since `clear`."""
        totals = self.state_dict().items()
        return {name: total / count if count else math.nan for name, (total, count) in totals}

    def clear(self, *names: str) -> None:
        """Forgets `names`, or without any, all."""
        kept = {k: v for k, v in self._summaries.totals().items() if names and k not in names}
        self._summaries.start_from(kept)

    def state_dict(self) -> Totals:
        return merged(all_gather(self._summaries.totals(), "the other workers' metrics"))

    def load_state_dict(self, state: Any) -> None:
        self._summaries.start_from(state if rank() == 0 else {})
