"""Divides each minibatch among the slots, and samples minibatches in epochs over an unroll.

A member is one sample of a minibatch. A minibatch takes its members equally from all slots, which
take turns in a fixed order. With 3 slots and a batch of 8, two slots give 3 members and one gives
2, and the next minibatch continues where this one stopped. A worker takes the members of its own
slots. With several agents, each agent's row takes turns as a slot would.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from alf_ddp.common.nests import map_leaves, map_tensors, tensors_in
from alf_ddp.common.randomness import (
    ALL_ROWS,
    COUNTERS_HEADER,
    Noise,
    SlotNoise,
    check_rows,
    derive_seed,
)
from alf_ddp.common.torch_internals import foreach_copy_
from alf_ddp.data.records import take_rows
from alf_ddp.data.rollout import is_empty
from alf_ddp.distributed.blocks import Blocks, row_slices
from alf_ddp.environments.agent_rows import AnyRows
from alf_ddp.recording.stage import Stage
from alf_ddp.recording.tape import current_tape, from_host

_SMALL_BYTES = 2**22


class Rows(NamedTuple):
    """The tensors of a minibatch. Each has the members in its second dimension.

    Attributes:
        batch: an `Experience` or a `Transitions`, `[T, B]`.
        kept: the random draws that were made while acting and that learning must reuse, such as
            dropout masks, each `[T, B, ...]`.
        weights: `[1, B]`, the factor for each sequence's loss, or None for equal weights.
        time_steps: `[T, B]`, the inputs of `rollout_step`, if the loss must run that method again.
        present: `[T, B]`, False for the steps that only pad the row of an absent agent.
    """

    batch: Any
    kept: dict[str, Tensor]
    weights: Tensor | None = None
    time_steps: Any = None
    present: Tensor | None = None


class Minibatch(NamedTuple):
    """One worker's members for one update, sorted by block.

    Attributes:
        rows: the members' tensors. If the loss backpropagates through the unroll itself, each block
            has an autograd graph of its own, and `rows` is a list with an entry for each block.
        noise: the source of the random numbers that the algorithm draws for these members.
        entries: the number of steps that are learned from in the whole minibatch, over all workers.
        sizes, padding: as in `Share`.
        first_draw: the position in `noise` at which the algorithm's own draws start.
        priorities: a list to which the update appends the sequences' new priorities, `[B]`.
    """

    rows: Rows | list[Rows]
    noise: Noise
    entries: int
    sizes: tuple[int, ...]
    padding: tuple[bool, ...]
    first_draw: int = 0
    priorities: list[Tensor] | None = None


class Share(NamedTuple):
    """Describes the `N` members that one worker contributes to a minibatch, sorted by slot.

    Attributes:
        rows: `[N]`, the index of each member's slot among this worker's slots.
        turns: `[N]`, how many turns that slot has had before it gives this member.
        all_turns: the range of turns from which the whole minibatch takes members.
        size: the number of members over all workers.
        sizes: how many of the `N` members each of this worker's blocks has.
        padding: for each block, True if the block has no real member. Such a block still gets one
            row, because few networks accept an empty batch.
    """

    rows: NDArray[np.int64]
    turns: NDArray[np.int64]
    all_turns: range
    size: int
    sizes: tuple[int, ...]
    padding: tuple[bool, ...]


# Wraps a sampler's function in a `Stage`.
MakeStage = Callable[[Callable[..., Any]], Stage]


def is_small(steps: Any, total_slots: int) -> bool:
    """Returns whether `steps`, a nest of `[T, B, ...]`, is small enough to copy for a recording.

    The limit applies to the size over all slots of the run. All workers thus take the same path,
    and round in the same way.
    """
    of_one_slot = sum([x.nbytes // x.shape[1] for x in tensors_in(steps) if x.dim() > 1])
    return of_one_slot * total_slots <= _SMALL_BYTES


class EpochSampler:
    """Splits an unroll into minibatches of sequences with `length` steps."""

    def __init__(
        self, seed: int, environment: AnyRows, blocks: Blocks, length: int, stage: MakeStage
    ) -> None:
        self._seed, self._blocks, self._length = seed, blocks, length
        self._slots, self._total_slots = environment.rows, environment.total_rows
        self._noise = SlotNoise(seed, "minibatch", self._slots)
        self._order = SlotNoise(seed, "epochs", self._slots)
        self._stage = stage(self._gather)
        self._table: Any = None  # the unroll, as `[T * B, ...]`
        self._layout: Any = None
        self._indices = np.zeros(0, np.int64)

    def epochs(
        self, unroll: Rows, size: int, epochs: int, steps: int, update: int, shuffles: bool = True
    ) -> Iterator[Minibatch]:
        """Cuts the unroll into sequences, and yields minibatches that use each one once per epoch.

        Each minibatch may overwrite the rows of the one before.

        Args:
            size: the number of sequences in a minibatch, over all workers.
            steps: the number of steps that each slot has taken, which seeds the shuffling.
            update: the number of the update that gets the first minibatch.
            shuffles: if False, each epoch repeats the minibatches of the first.
        """
        gather = self._stage if self._keep(unroll) else self._stage.as_python
        per_slot = len(unroll.batch.done) // self._length
        members: Iterable[tuple[Share, NDArray[np.int64]]]
        if shuffles:
            members = self._epoch_members(per_slot, size, epochs, steps)
        else:
            members = list(self._epoch_members(per_slot, size, epochs=1, steps=steps)) * epochs
        for share, indices in members:
            self._indices = indices
            yield as_minibatch(gather((), indices.shape), MemberNoise(self._noise, update, share))
            update += 1
        if self._layout is None:
            self._table = None

    def _keep(self, unroll: Rows) -> bool:
        """Stores `unroll` for gathering, and returns whether a recording can read it."""
        table = map_tensors(lambda x: x.flatten(0, 1), unroll)
        if not (is_small(unroll, self._total_slots) and self._stage.can_play()):
            self._table, self._layout = table, None
            return False
        layout = [map_leaves(lambda x: (x.shape, x.dtype) if torch.is_tensor(x) else x, table)]
        if layout == self._layout:
            foreach_copy_(tensors_in(self._table), tensors_in(table))
        else:
            self._stage.forget()
            self._table, self._layout = map_tensors(Tensor.clone, table), layout
        return True

    def _gather(self, _: object, shape: tuple[int, ...]) -> Any:
        """Gathers a minibatch's rows. The stage has one recording for each `shape` of indices."""
        return take_rows(self._table, on_tape(lambda: self._indices))

    def _epoch_members(
        self, per_slot: int, size: int, epochs: int, steps: int
    ) -> Iterator[tuple[Share, NDArray[np.int64]]]:
        """Yields each minibatch's `Share`, and its indices `[T, N]` into the flattened unroll."""
        everything = per_slot * self._total_slots
        later = np.arange(self._length)[:, None] * len(self._slots)
        self._order.step = steps
        orders = self._order.uniform_at(range(epochs), per_slot).argsort(2)
        places = orders * (self._length * len(self._slots)) + np.arange(len(self._slots))[:, None]
        for epoch, starts in enumerate(places):
            shift = derive_seed(self._seed, "epochs", steps, epoch, bits=31)
            for first in range(0, everything, size):
                share = deal(
                    members=range(first, min(first + size, everything)),
                    slots=self._slots,
                    total_slots=self._total_slots,
                    blocks=self._blocks.sizes,
                    shift=shift,
                )
                yield share, starts[share.rows, share.turns] + later


def on_tape(compute: Callable[[], Any], dtype: torch.dtype = torch.long) -> Any:
    """Returns the result of `compute()`, a number or an array, in a form that can be recorded.

    While a recording is being made, the result is a tensor, and each playback calls `compute` again
    to refill it. Otherwise the result is returned unchanged, because NumPy is faster than torch
    here. The samplers' arithmetic works with both forms.
    """
    return from_host(compute, torch.device("cpu"), dtype) if current_tape() else compute()


def as_minibatch(
    rows: Rows, noise: "MemberNoise", burn_in: int = 0, first_draw: int = 0
) -> Minibatch:
    length, share = rows.batch.done.shape[0], noise.share
    return Minibatch(
        rows=rows,
        noise=noise.for_steps(length) if length > 1 and is_empty(rows.batch.state) else noise,
        entries=(length - burn_in) * share.size,
        sizes=share.sizes,
        padding=share.padding,
        first_draw=first_draw,
    )


def deal(
    members: range, slots: range, total_slots: int, blocks: tuple[int, ...], shift: int = 0
) -> Share:
    """Returns the share of a minibatch that comes from this worker's `slots`.

    Args:
        members: the numbers of the minibatch's members. Consecutive minibatches have consecutive
            ranges, such as 0 to 7 and 8 to 15.
        blocks: the number of slots in each of this worker's blocks.
        shift: rotates the order in which the slots take turns.
    """
    all_turns = range(members.start // total_slots, -(-members.stop // total_slots))
    first, size = members.start % total_slots, len(members)
    rows, turns, sizes, padding = _members(
        first, size, slots, total_slots, blocks, shift % total_slots
    )
    return Share(rows, turns + all_turns.start, all_turns, size, sizes, padding)


@lru_cache(maxsize=256)
def _members(
    first: int, size: int, slots: range, total_slots: int, blocks: tuple[int, ...], shift: int
) -> Any:
    """Does the work of `deal`, for a minibatch whose `first` member is below `total_slots`."""
    positions = (np.arange(slots.start, slots.stop) * _stride(total_slots) + shift) % total_slots
    members = positions[:, None] + np.arange(0, first + size, total_slots)
    is_member = (first <= members) & (members < first + size)
    padding = tuple(not is_member[rows].any() for rows in row_slices(blocks))
    for rows, is_padding in zip(row_slices(blocks), padding, strict=True):
        is_member[rows.start, 0] |= is_padding
    sizes = tuple(int(is_member[rows].sum()) for rows in row_slices(blocks))
    return *np.nonzero(is_member), sizes, padding


def _stride(total_slots: int) -> int:
    """Returns the stride by which slots take turns.

    A stride near the golden ratio spreads even a small minibatch evenly over the workers.
    """
    stride = round(total_slots * 0.618)
    while math.gcd(stride, total_slots) != 1:
        stride += 1
    return stride


class MemberNoise(Noise):
    """The random numbers for one worker's `share` of the minibatch of an `update`.

    Within an update, a member's numbers depend only on its slot and its turn, and so not on the
    number of workers. A draw has `steps * N` rows for `N` members, in time-major order.
    """

    def __init__(self, noise: SlotNoise, update: int, share: Share, steps: int = 1) -> None:
        self._noise, self.update, self.share, self._steps = noise, update, share, steps
        self._counters: NDArray[np.int64] | None = None
        self._drawn: dict[Hashable, NDArray[np.float64]] = {}  # each `[members, steps, ...]`

    def draw(
        self, kind: str, shape: tuple[int, ...], position: int = 0, rows: slice = ALL_ROWS
    ) -> NDArray[np.float64]:
        share, steps = self.share, self._steps
        check_rows(shape, steps * len(share.rows[rows]))
        if (key := (kind, shape[1:], position)) not in self._drawn:  # all blocks share one draw
            self._noise.step = self.update
            everything = len(self._noise.slots), len(share.all_turns), steps, *shape[1:]
            values = self._noise.draw(kind, everything, position)
            self._drawn[key] = values[share.rows, share.turns - share.all_turns.start]
        return self._drawn[key][rows].swapaxes(0, 1).reshape(shape)

    def counters(self) -> NDArray[np.int64]:
        if self._counters is None:
            share = self.share
            self._counters = counters = np.empty((COUNTERS_HEADER + len(share.rows), 2), np.int64)
            counters[0], counters[1] = (
                self._noise.counters()[0],
                (self.update, len(share.all_turns)),
            )
            counters[COUNTERS_HEADER:, 0] = share.rows + self._noise.slots.start
            counters[COUNTERS_HEADER:, 1] = share.turns - share.all_turns.start
        return self._counters

    def for_steps(self, steps: int) -> "MemberNoise":
        return MemberNoise(self._noise, self.update, self.share, steps)
