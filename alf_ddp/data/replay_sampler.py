"""Draws minibatches from replay: uniformly or by priority, and with or without hindsight."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from alf_ddp.common.device_copies import fetch, send
from alf_ddp.common.nests import map_tensors
from alf_ddp.common.randomness import ALL_ROWS, Noise, SlotNoise
from alf_ddp.data.frames import Indices
from alf_ddp.data.hindsight import Hindsight
from alf_ddp.data.priorities import Floats, Priorities
from alf_ddp.data.replay import Replay
from alf_ddp.data.samplers import (
    MakeStage,
    MemberNoise,
    Minibatch,
    Rows,
    Share,
    as_minibatch,
    deal,
    on_tape,
)
from alf_ddp.distributed.blocks import Blocks
from alf_ddp.distributed.collectives import all_sum
from alf_ddp.environments.agent_rows import AgentRows, AnyRows
from alf_ddp.recording.own_kernels import drawn
from alf_ddp.recording.tape import current_tape

# Drawing by priority costs two exchanges between the workers, and as much time as a small network's
# update. So this many minibatches are drawn at once.
_DRAWN_TOGETHER = 4
# The random draws of an update are numbered by position. Position 0 chooses the minibatch's
# samples, so the algorithm's own draws start at this position.
_AFTER_CHOOSING = 1


class _Members(NamedTuple):
    """This worker's samples of the minibatch for the update numbered `update`."""

    update: int
    share: Share
    rows: Indices
    starts: Indices
    weights: Floats | None = None


class ReplaySampler:
    """Draws this worker's share of the minibatch for each update.

    Args:
        size: the number of sequences in a minibatch, over all workers.
        length: the number of steps in a sequence.
        burn_in: how many of those steps only warm up the recurrent state, and get no loss.
        report: a function that records a metric, given its name and value.
    """

    def __init__(
        self,
        seed: int,
        environment: AnyRows,
        blocks: Blocks,
        replay: Replay,
        size: int,
        length: int,
        burn_in: int,
        priorities: Priorities | None,
        hindsight: Hindsight | None,
        report: Callable[[str, Tensor | float], None],
        stage: MakeStage,
    ) -> None:
        self.priorities, self.hindsight, self._replay = priorities, hindsight, replay
        self._environment, self._blocks, self._report = environment, blocks, report
        self._size, self._length, self._burn_in = size, length, burn_in
        # A sample's noise is keyed by its slot and turn. With priorities, slots do not take turns,
        # so the key is the sample's position in the minibatch.
        keys = range(size) if priorities else environment.rows
        self._noise = SlotNoise(seed, "minibatch", keys)
        self._goal_noise = SlotNoise(seed, "hindsight", keys)
        self._stage = stage(self._draw_and_gather)
        self._per_slot = environment.per_slot if isinstance(environment, AgentRows) else 0
        self._is_filled = not self._per_slot
        # A recorded draw reads these two attributes anew in each call, through `on_tape`.
        self._members = MemberNoise(self._noise, 0, self._share(0))
        self._gamma = 0.0

    def count_empty_slots(self) -> int:
        """Returns how many multi-agent games, over all workers, have no sequence to sample yet.

        Every worker must call this method. With a single agent, the result is always 0.
        """
        if self._is_filled:
            return 0
        mine = int((self._sequences_by_slot()[1].sum(1) == 0).sum())
        count = int(all_sum(torch.tensor(mine), "the other workers' replay"))
        self._is_filled = not count
        return count

    def minibatches(
        self, updates: range, n_step: int, gamma: float, beta: float
    ) -> Iterator[Minibatch]:
        """Yields one minibatch for each of `updates`.

        If a minibatch has a `priorities` list, the caller must append the new priorities before it
        takes the next minibatch. Each minibatch may overwrite the rows of the one before.
        """
        is_plain = not (self.priorities or self.hindsight or self._per_slot)
        if is_plain and self._replay.device == self._environment.device:
            self._gamma = gamma
            for update in updates:
                self._members = noise = MemberNoise(self._noise, update, self._share(update))
                taken = self._stage((), len(noise.share.rows), n_step)
                yield as_minibatch(taken, noise, self._burn_in, first_draw=_AFTER_CHOOSING)
            return
        if self.hindsight:
            self.hindsight.study_new_steps()
        if not self.priorities:
            yield from self._gathered(list(map(self._uniform, updates)), n_step, gamma)
            return
        for first in range(0, len(updates), _DRAWN_TOGETHER):
            members = self._by_priority(updates[first : first + _DRAWN_TOGETHER], beta)
            priorities: list[Tensor] = []
            for minibatch in self._gathered(members, n_step, gamma):
                yield minibatch._replace(priorities=priorities)
            is_real = ~np.concatenate([np.repeat(x.share.padding, x.share.sizes) for x in members])
            rows = np.concatenate([each.rows for each in members])
            starts = np.concatenate([each.starts for each in members])
            values = np.abs(fetch(torch.cat(priorities).double()))[is_real]
            self._report("priority/mean", torch.from_numpy(values))
            self.priorities.set(rows[is_real], starts[is_real], values)

    def _share(self, update: int) -> Share:
        return deal(
            members=range(update * self._size, (update + 1) * self._size),
            slots=self._environment.rows,
            total_slots=self._environment.total_rows,
            blocks=self._blocks.sizes,
        )

    def _uniform(self, update: int) -> _Members:
        self._members = MemberNoise(self._noise, update, share := self._share(update))
        return _Members(update, share, *(self._draw_moves() if self._per_slot else self._draw()))

    def _draw_moves(self) -> tuple[Indices, Indices]:
        """Does the work of `_draw` for games, choosing among the sequences of all agents."""
        oldest, counts = self._sequences_by_slot()
        slots = self._members.share.rows // self._per_slot
        ends = counts.cumsum(1)[slots]
        numbers = (self._members.draw("uniform", slots.shape) * ends[:, -1]).astype(np.int64)
        agents = (numbers[:, None] >= ends).sum(1)
        earlier = ends[np.arange(len(slots)), agents] - counts[slots, agents]
        return slots * self._per_slot + agents, oldest[slots, agents] + numbers - earlier

    def _sequences_by_slot(self) -> tuple[Indices, Indices]:
        """Returns each row's oldest start time and number of sequences, both `[slots, agents]`."""
        rows = np.arange(len(self._environment.rows)).reshape(-1, self._per_slot)
        oldest, stop = self._replay.sequence_starts(rows, self._length)
        return oldest, np.maximum(stop - oldest, 0)

    def _row_with_a_sequence(self, first_rows: Indices) -> Indices:
        """Maps the first row of each given slot to a row of that slot that holds a sequence."""
        if not self._per_slot:
            return first_rows
        counts = self._sequences_by_slot()[1]
        rows: Indices = first_rows + counts[first_rows // self._per_slot].argmax(1)
        return rows

    def _draw(self) -> tuple[Any, Any]:
        """Draws a uniform start time for each of `_members`. Returns rows and starts, `[N]`."""
        rows = on_tape(lambda: self._members.share.rows)
        oldest, stop = self._replay.sequence_starts(rows, self._length)
        if not current_tape():
            where = self._members.draw("uniform", rows.shape)
            return rows, oldest + (where * (stop - oldest)).astype(np.int64)
        fractions = drawn(
            find_noise=self._find_noise,
            kind="uniform",
            shape=tuple(rows.shape),
            position=0,
            rows=ALL_ROWS,
            device=rows.device,
            dtype=torch.float64,
        )
        return rows, oldest + (fractions * (stop - oldest)).long()

    def _find_noise(self) -> Noise:
        return self._members

    def _draw_and_gather(self, _: object, count: int, n_step: int) -> Rows:
        """Draws and gathers a minibatch. There is one recording for each `count` of samples."""
        gamma = on_tape(lambda: self._gamma, self._environment.dtype)
        return Rows(self._replay.sequences(*self._draw(), self._length, n_step, gamma), kept={})

    def _by_priority(self, updates: range, beta: float) -> list[_Members]:
        assert self.priorities is not None
        size, uniform = self._size, []
        for update in updates:
            self._noise.step = update
            uniform.append(self._noise.draw("uniform", (size,)))
        drawn = self.priorities.draw(np.array(uniform), beta)
        self._report("priority/weight", torch.from_numpy(drawn.weights))
        self._report("priority/spread", float(drawn.spread.mean()))
        self._report("priority/beta", beta)

        members, edges = [], np.cumsum([0, *self._blocks.sizes])
        limits = drawn.numbers.searchsorted(size * np.arange(len(updates) + 1))
        for update, start, stop in zip(updates, limits, limits[1:], strict=False):
            numbers, weights = drawn.numbers[start:stop], drawn.weights[start:stop]
            rows, starts = drawn.rows[start:stop], drawn.starts[start:stop]
            numbers, places = numbers % size, rows.searchsorted(edges)
            counts = np.diff(places)
            # Few networks accept an empty batch. So a block without samples gets the oldest
            # sequence of its first slot as padding, with a weight of 0.
            if not counts.all():
                empty = self._row_with_a_sequence(edges[:-1][counts == 0])
                at = places[:-1][counts == 0]
                numbers = np.insert(numbers, at, 0)
                starts = np.insert(starts, at, self._replay.sequence_starts(empty, self._length)[0])
                rows, weights = np.insert(rows, at, empty), np.insert(weights, at, 0)
            share = Share(
                rows=numbers,
                turns=np.zeros_like(numbers),
                all_turns=range(1),
                size=size,
                sizes=tuple(np.maximum(counts, 1).tolist()),
                padding=tuple((counts == 0).tolist()),
            )
            members.append(_Members(update, share, rows, starts, weights))
        return members

    def _gathered(self, members: list[_Members], n_step: int, gamma: float) -> Iterator[Minibatch]:
        replay, device = self._replay, self._environment.device
        chosen = [(each.rows, each.starts) for each in members]
        batches: Any = (replay.sequences(*each, self._length, n_step, gamma) for each in chosen)
        if self.hindsight:
            rows, starts = map(np.concatenate, zip(*chosen, strict=True))
            uniform = np.concatenate(list(map(self._draw_for_goals, members))).T
            batches = self.hindsight.relabelled(batches, rows, starts, uniform, n_step, gamma)
        if replay.device != device:
            batches = (map_tensors(lambda x: send(x, device), batch) for batch in batches)
        for each, batch in zip(members, batches, strict=True):
            weights = None
            if each.weights is not None:
                weights = send(each.weights[None], device, batch.reward.dtype)
            taken = Rows(batch, kept={}, weights=weights)
            noise = MemberNoise(self._noise, each.update, each.share)
            yield as_minibatch(taken, noise, self._burn_in, first_draw=_AFTER_CHOOSING)

    def _draw_for_goals(self, members: _Members) -> Floats:
        noise = MemberNoise(self._goal_noise, members.update, members.share)
        return noise.draw("uniform", (len(members.rows), 1 + self._length))
