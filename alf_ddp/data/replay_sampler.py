"""Draws minibatches from replay: uniformly or by priority, and with or without hindsight."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from alf_ddp.data.frames import Indices
from alf_ddp.data.hindsight import Hindsight
from alf_ddp.data.priorities import Floats, Priorities
from alf_ddp.data.replay import Replay
from alf_ddp.data.samplers import Group, MemberNoise, Share, as_group, deal
from alf_ddp.environments.environment import Environment
from alf_ddp.nesting import map_tensors
from alf_ddp.randomness import SlotNoise
from alf_ddp.transfers import fetch, send

# Drawing by priority costs two exchanges, and as much time as a small network's update.
_DRAWN_TOGETHER = 4


class _Members(NamedTuple):
    """A block's, of the minibatch of `update`. `rows` count among the worker's slots."""

    update: int
    block: int
    share: Share
    rows: Indices
    starts: Indices
    weights: Floats | None = None


class ReplaySampler:
    """Gives each minibatch as a `Group` for each of `blocks`.

    Args:
        size: the sequences in a minibatch.
        length, burn_in: the steps of a sequence, and how many of them are not learned from.
        report: takes summaries.
    """

    def __init__(
        self,
        seed: int,
        environment: Environment,
        blocks: Sequence[range],
        replay: Replay,
        size: int,
        length: int,
        burn_in: int,
        priorities: Priorities | None,
        hindsight: Hindsight | None,
        report: Callable[[str, Tensor | float], None],
    ) -> None:
        self.priorities, self.hindsight, self._replay = priorities, hindsight, replay
        self._environment, self._blocks, self._report = environment, blocks, report
        self._size, self._length, self._burn_in = size, length, burn_in
        # A member's noise goes by its slot's turn, or where slots take no turns, by its number.
        keys = [range(size)] * len(blocks) if priorities else blocks
        self._noises = [SlotNoise(seed, "minibatch", each) for each in keys]
        self._goal_noises = [SlotNoise(seed, "hindsight", each) for each in keys]

    def minibatches(
        self, updates: range, n_step: int, gamma: float, beta: float
    ) -> Iterator[list[Group]]:
        """One for each of `updates`. A group that has `priorities` must be given them in turn."""
        if self.hindsight:
            self.hindsight.study_new_steps()
        if not self.priorities:
            yield from self._gathered(self._uniform(updates), n_step, gamma)
            return
        for first in range(0, len(updates), _DRAWN_TOGETHER):
            members = self._by_priority(updates[first : first + _DRAWN_TOGETHER], beta)
            priorities: list[Tensor] = []
            for groups in self._gathered(members, n_step, gamma):
                yield [group._replace(priorities=priorities) for group in groups]
            pairs = zip(members, priorities, strict=True)
            if real := [(x.rows, x.starts, own) for x, own in pairs if not x.share.is_padding]:
                rows, starts, parts = zip(*real, strict=True)
                self._report("priority/mean", values := torch.cat(parts).double().abs())
                self.priorities.set(np.concatenate(rows), np.concatenate(starts), fetch(values))

    def _uniform(self, updates: range) -> list[_Members]:
        members, total_slots = [], self._environment.total_slots
        for update in updates:
            for block, noise in enumerate(self._noises):
                share = deal(update * self._size, self._size, noise.slots, total_slots)
                rows = share.rows + (noise.slots.start - self._blocks[0].start)
                oldest, stop = self._replay.sequence_starts(rows, self._length)
                noise.seek(update)
                where = MemberNoise(noise, share).uniform(rows.shape)
                starts = oldest + (where * (stop - oldest)).astype(np.int64)
                members.append(_Members(update, block, share, rows, starts))
        return members

    def _by_priority(self, updates: range, beta: float) -> list[_Members]:
        assert self.priorities is not None
        size, noise, uniform = self._size, self._noises[0], []
        for update in updates:
            noise.seek(update)
            uniform.append(noise.uniform((size,)))
        drawn = self.priorities.draw(np.array(uniform), beta)
        self._report("priority/weight", torch.from_numpy(drawn.weights))
        self._report("priority/spread", float(drawn.spread.mean()))
        self._report("priority/beta", beta)

        first, slots = self._blocks[0].start, len(self._environment.slots)
        keys = drawn.numbers // size * slots + drawn.rows  # which only rise
        members = []
        for index, update in enumerate(updates):
            for block, own in enumerate(self._blocks):
                limits = [index * slots + slot - first for slot in (own.start, own.stop)]
                part = slice(*keys.searchsorted(limits))
                numbers, rows = drawn.numbers[part], drawn.rows[part]
                starts, weights = drawn.starts[part], drawn.weights[part]
                if is_padding := not len(numbers):
                    numbers, rows, weights = np.zeros(1, np.int64), np.array([0]), np.zeros(1)
                    starts = self._replay.sequence_starts(rows, self._length)[0]
                share = Share(numbers % size, np.zeros_like(numbers), range(1), size, is_padding)
                members.append(_Members(update, block, share, rows, starts, weights))
        return members

    def _gathered(
        self, members: list[_Members], n_step: int, gamma: float
    ) -> Iterator[list[Group]]:
        replay, device = self._replay, self._environment.device
        chosen = [(each.rows, each.starts) for each in members]
        batches = replay.sequences(chosen, self._length, n_step, gamma)
        if self.hindsight:
            rows, starts = map(np.concatenate, zip(*chosen, strict=True))
            uniform = np.concatenate(list(map(self._goal_noise, members))).T
            batches = self.hindsight.relabelled(batches, rows, starts, uniform, n_step, gamma)
        if replay.device != device:
            batches = (map_tensors(lambda x: send(x, device), batch) for batch in batches)
        groups = []
        for each, batch in zip(members, batches, strict=True):
            noise = self._noises[each.block]
            noise.seek(each.update, draw=1)  # the first chose the members
            groups.append(as_group(batch, each.share, noise, self._burn_in))
            if each.weights is not None:
                weights = send(each.weights, device, batch.reward.dtype)
                groups[-1] = groups[-1]._replace(weights=weights)
            if len(groups) == len(self._blocks):
                yield groups
                groups = []

    def _goal_noise(self, members: _Members) -> Floats:
        noise = self._goal_noises[members.block]
        noise.seek(members.update)
        return MemberNoise(noise, members.share).uniform((len(members.rows), 1 + self._length))
