"""Running means that can be merged over workers."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from alf_ddp.distributed.blocks import participants

Totals = dict[str, tuple[float, float]]  # a sum and a count for each name
Entry = tuple[str, Tensor | float, Tensor | float]  # the arguments of add_total

_lock = threading.Lock()  # blocks may run at the same time


class Summaries:
    """This worker's sums and counts. They stay on the device until they are taken."""

    def __init__(self) -> None:
        self._totals: dict[str, tuple[Tensor | float, Tensor | float]] = {}
        self._diverted: list[Entry] | None = None

    def add(self, name: str, values: Tensor | float, mask: Tensor | None = None) -> None:
        total: Tensor | float
        count: Tensor | float
        if not isinstance(values, Tensor) or (not values.dim() and mask is None):
            # Every worker gives it, and together they count once, however many they are.
            count = 1 / participants()
            total = values.detach().double() if isinstance(values, Tensor) else float(values)
            if count != 1:
                total = count * total
        elif mask is None:
            total, count = values.detach().sum(dtype=torch.float64), values.numel()
        else:
            mask = mask.bool().expand_as(values)
            total = torch.where(mask, values.detach(), 0).sum(dtype=torch.float64)
            count = mask.sum()
        self.add_total(name, total, count)

    def add_total(self, name: str, total: Tensor | float, count: Tensor | float) -> None:
        if self._diverted is not None:
            self._diverted.append((name, total, count))
            return
        if isinstance(total, Tensor) and total.is_cpu:
            total = total.item()  # numbers add far quicker
        with _lock:
            old_total, old_count = self._totals.get(name, (0.0, 0))
            self._totals[name] = old_total + total, old_count + count

    @contextmanager
    def diverted(self) -> Iterator[list[Entry]]:
        """What the block adds goes into a list instead."""
        self._diverted = []
        try:
            yield self._diverted
        finally:
            self._diverted = None

    def totals(self) -> Totals:
        return {name: (float(total), float(count)) for name, (total, count) in self._totals.items()}

    def start_from(self, totals: Totals) -> None:
        self._totals = dict(totals)


def merged(parts: Iterable[Totals]) -> Totals:
    result: Totals = {}
    for part in parts:
        for name, (total, count) in part.items():
            old_total, old_count = result.get(name, (0.0, 0.0))
            result[name] = old_total + total, old_count + count
    return result
