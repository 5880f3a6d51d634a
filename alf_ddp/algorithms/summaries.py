"""Running means that can be merged over workers."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

Totals = dict[str, tuple[float, float]]  # a sum and a count for each name


class Summaries:
    """This worker's sums and counts. They stay on the device until they are taken."""

    def __init__(self) -> None:
        self._totals: dict[str, tuple[Tensor | float, Tensor | float]] = {}

    def add(self, name: str, values: Tensor | float, mask: Tensor | None = None) -> None:
        total: Tensor | float
        count: Tensor | float
        if not isinstance(values, Tensor):
            total, count = float(values), 1
        elif mask is None:
            total, count = values.detach().sum(dtype=torch.float64), values.numel()
        else:
            mask = mask.bool().expand_as(values)
            total = torch.where(mask, values.detach(), 0).sum(dtype=torch.float64)
            count = mask.sum()
        old_total, old_count = self._totals.get(name, (0.0, 0))
        self._totals[name] = old_total + total, old_count + count

    def take(self) -> Totals:
        totals, self._totals = self._totals, {}
        return {name: (float(total), float(count)) for name, (total, count) in totals.items()}


def merged_means(parts: Iterable[Mapping[str, tuple[float, float]]]) -> dict[str, float]:
    merged: Totals = {}
    for part in parts:
        for name, (total, count) in part.items():
            old_total, old_count = merged.get(name, (0.0, 0.0))
            merged[name] = old_total + total, old_count + count
    return {name: total / count for name, (total, count) in merged.items() if count}
