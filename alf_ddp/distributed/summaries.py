"""Running means that can be merged over workers."""

import threading
from collections.abc import Iterable

import torch
from torch import Tensor

from alf_ddp.distributed.blocks import participants

Totals = dict[str, tuple[float, float]]  # a sum and a count for each name

_lock = threading.Lock()  # blocks may run at the same time


class Summaries:
    """This worker's sums and counts. They stay on the device until they are taken."""

    def __init__(self) -> None:
        self._totals: dict[str, tuple[Tensor | float, Tensor | float]] = {}

    def add(self, name: str, values: Tensor | float, mask: Tensor | None = None) -> None:
        total: Tensor | float
        count: Tensor | float
        if not isinstance(values, Tensor) or (not values.dim() and mask is None):
            # Every worker gives it, and together they count once, however many they are.
            count = 1 / participants()
            total = count * (
                values.detach().double() if isinstance(values, Tensor) else float(values)
            )
        elif mask is None:
            total, count = values.detach().sum(dtype=torch.float64), values.numel()
        else:
            mask = mask.bool().expand_as(values)
            total = torch.where(mask, values.detach(), 0).sum(dtype=torch.float64)
            count = mask.sum()
        self.add_total(name, total, count)

    def add_total(self, name: str, total: Tensor | float, count: Tensor | float) -> None:
        with _lock:
            old_total, old_count = self._totals.get(name, (0.0, 0))
            self._totals[name] = old_total + total, old_count + count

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
