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
    """Collects sums and means of named values over all workers.

    Adding a value involves no communication. Every worker must call `sums` and `means`, and all get
    the same result. Values that are added during a padding batch do not count.
    """

    def __init__(self, batch_size: Callable[[], float | None]) -> None:
        self._batch_size = batch_size
        self._summaries = Summaries()

    def add(self, name: str, values: Tensor | float, mask: Tensor | None = None) -> None:
        """Adds each element of `values`, which may have any shape, to the metric `name`.

        With a `mask`, only the elements where the mask is true count.
        """
        if self._batch_size() == 0:
            self._summaries.add_entries([(name, 0.0, 0.0)])
        else:
            dtype = None if isinstance(values, Tensor) else torch.float64
            self._summaries.add(name, torch.atleast_1d(torch.as_tensor(values, dtype=dtype)), mask)

    def add_mean(self, name: str, mean: Tensor | float) -> None:
        """Adds a mean over this worker's current batch, such as a loss, weighted by its size."""
        if isinstance(mean, Tensor):
            if mean.numel() != 1:
                raise InputError(
                    f"{name!r} is {list(mean.shape)} values, not a mean. Pass add_mean a single "
                    "number, or use add for a tensor of values."
                )
            mean = mean.detach().double().reshape(())
        size = 1.0 if (given := self._batch_size()) is None else given
        self._summaries.add_entries([(name, mean * size if size else 0.0, size)])

    def sums(self) -> dict[str, float]:
        """Returns the sum of each metric over all workers, since the metric was last cleared."""
        return {name: total for name, (total, _) in self.state_dict().items()}

    def means(self) -> dict[str, float]:
        """Returns the mean of each metric over all workers, since the metric was last cleared."""
        totals = self.state_dict().items()
        return {name: total / count if count else math.nan for name, (total, count) in totals}

    def clear(self, *names: str) -> None:
        """Resets the metrics called `names`, or all metrics if no name is given."""
        kept = {k: v for k, v in self._summaries.totals().items() if names and k not in names}
        self._summaries.start_from(kept)

    def state_dict(self) -> Totals:
        return merged(all_gather(self._summaries.totals(), "the other workers' metrics"))

    def load_state_dict(self, state: Any) -> None:
        self._summaries.start_from(state if rank() == 0 else {})
