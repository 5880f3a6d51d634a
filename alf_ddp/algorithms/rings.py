"""Rings of entries, one for each slot, laid end to end in a tensor."""

from torch import Tensor

from alf_ddp.distributed.tensor_files import StoredTensor


def ring_views(store: Tensor, row: int, capacity: int, start: int, stop: int) -> list[Tensor]:
    """The entries that a slot was given as number `start` to `stop`, in order, in two views."""
    ring, first = store[row * capacity : (row + 1) * capacity], start % capacity
    head = ring[first : first + stop - start]
    return [head, ring[: stop - start - len(head)]]


def fill_ring(store: Tensor, row: int, capacity: int, stop: int, saved: StoredTensor) -> None:
    """Reads entries that end at number `stop` into their places. A smaller ring takes the last."""
    skipped = max(0, len(saved) - capacity)
    for view in ring_views(store, row, capacity, stop - len(saved) + skipped, stop):
        saved[skipped : skipped + len(view)].read_into(view)
        skipped += len(view)
