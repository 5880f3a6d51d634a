"""Running means that can be merged over workers."""

from collections.abc import Iterable, Sequence
from functools import partial

import torch
from torch import Tensor

from alf_ddp.distributed.blocks import participants
from alf_ddp.distributed.presence import presence_in
from alf_ddp.recording.backends.native.queue import is_queued, read_later

Totals = dict[str, tuple[float, float]]  # a sum and a count for each name
Entry = tuple[str, Tensor | float, Tensor | float]  # a name, with a sum and a count


def entry(name: str, values: Tensor | float, mask: Tensor | None = None) -> Entry:
    if mask is None and isinstance(values, Tensor):
        mask = presence_in(values)
    if not isinstance(values, Tensor) or (not values.dim() and mask is None):
        # Every worker gives it, and together they count once, however many they are.
        count = 1 / participants()
        total = values.detach().double() if isinstance(values, Tensor) else float(values)
        return name, total if count == 1 else count * total, count
    if mask is None:
        return name, values.detach().sum(dtype=torch.float64), values.numel()
    mask = mask.bool().expand_as(values)
    return name, torch.where(mask, values.detach(), 0).sum(dtype=torch.float64), mask.sum()


def combined(entries: Iterable[Entry]) -> tuple[Entry, ...]:
    """One entry for each name."""
    found: dict[str, Entry] = {}
    for name, total, count in entries:
        if name in found:
            total, count = found[name][1] + total, found[name][2] + count
        found[name] = name, total, count
    return tuple(found.values())


class Summaries:
    """This worker's sums and counts. They stay on the device until they are taken."""

    def __init__(self) -> None:
        self._totals: dict[str, tuple[Tensor | float, Tensor | float]] = {}
        self._parts: dict[str, Summaries] = {}

    def with_prefix(self, prefix: str) -> "Summaries":
        """Summaries that count among these, with `prefix` before each name."""
        return self._parts.setdefault(prefix, Summaries()) if prefix else self

    def add(self, name: str, values: Tensor | float, mask: Tensor | None = None) -> None:
        self.add_entries([entry(name, values, mask)])

    def add_entries(self, entries: Sequence[Entry]) -> None:
        """Adds the entries, later if queued native code has yet to write their tensors."""
        if is_queued():
            tensors = [x for each in entries for x in each[1:] if isinstance(x, Tensor)]
            read_later(tensors, partial(self._add_with, entries))
            return
        for name, total, count in entries:
            if isinstance(total, Tensor) and total.is_cpu:
                total = total.item()  # numbers add far quicker
            old_total, old_count = self._totals.get(name, (0.0, 0))
            self._totals[name] = old_total + total, old_count + count

    def _add_with(self, entries: Sequence[Entry], numbers: list[float]) -> None:
        """`numbers` stand for the entries' tensors, in order."""
        remaining, totals = iter(numbers), self._totals
        for name, total, count in entries:
            old_total, old_count = totals.get(name, (0.0, 0))
            totals[name] = (
                old_total + (next(remaining) if isinstance(total, Tensor) else total),
                old_count + (next(remaining) if isinstance(count, Tensor) else count),
            )

    def totals(self) -> Totals:
        """Returns the sum and the count for each name, synchronizing with the device once."""
        values = [each for pair in self._totals.values() for each in pair]
        on_device = [x for x in values if isinstance(x, Tensor) and not x.is_cpu]
        fetched = torch.stack([x.double() for x in on_device]).tolist() if on_device else []
        numbers = dict(zip(map(id, on_device), fetched, strict=True))
        own = {
            name: (float(numbers.get(id(total), total)), float(numbers.get(id(count), count)))
            for name, (total, count) in self._totals.items()
        }
        parts = [
            {prefix + name: pair for name, pair in part.totals().items()}
            for prefix, part in self._parts.items()
        ]
        return merged([own, *parts]) if parts else own

    def start_from(self, totals: Totals) -> None:
        self._totals = dict(totals)
        for part in self._parts.values():
            part.start_from({})


def merged(parts: Iterable[Totals]) -> Totals:
    result: Totals = {}
    for part in parts:
        for name, (total, count) in part.items():
            old_total, old_count = result.get(name, (0.0, 0.0))
            result[name] = old_total + total, old_count + count
    return result
