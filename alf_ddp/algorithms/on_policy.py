"""The base class of algorithms that learn from each unroll and then drop it."""

from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from alf_ddp.algorithms.algorithm import Algorithm
from alf_ddp.algorithms.minibatch_update import learn_from
from alf_ddp.algorithms.minibatches import Batching, Share, deal
from alf_ddp.algorithms.records import Experience, LossInfo, joined, stack_steps, take_rows
from alf_ddp.algorithms.rollout import is_empty
from alf_ddp.algorithms.stepping import choose, take_steps
from alf_ddp.distributed import data_distributed, no_sync
from alf_ddp.distributed.stopwatch import INFERENCE, LEARNING, stopwatch
from alf_ddp.environments import TimeStep
from alf_ddp.environments.environment import Environment
from alf_ddp.errors import InputError
from alf_ddp.nesting import map_tensors
from alf_ddp.randomness import SlotNoise, derive_seed
from alf_ddp.transfers import fetch, send


class OnPolicyAlgorithm(Algorithm):
    """Learns once from each unroll, through the graph that `rollout_step` made.

    One that defines `train_step` learns from each unroll in epochs of minibatches instead.
    """

    _unrolls: tuple[Experience, ...] = ()  # those that wait for the rest of their round

    def estimate_value(self, time_step: TimeStep, state: Any) -> Tensor:
        """The return `[B]` expected from here, for episodes that go on unseen. By default 0."""
        return torch.zeros_like(time_step.reward)

    def preprocess_experience(self, experience: Experience) -> Experience:
        """Adds targets to `experience.info`. Statistics over all workers are taken here."""
        return experience

    def should_stop(self, loss_info: LossInfo) -> bool:
        """Whether to skip this minibatch and the rest of the unroll's. All workers must agree."""
        return False

    def train_iter(self, unroll_length: int) -> None:
        in_epochs = self._defines("train_step")
        waits = self._pace is not None and not self._pace.is_last_unroll
        with torch.set_grad_enabled(not in_epochs), no_sync(self) if waits else nullcontext():
            stopwatch.switch(INFERENCE)
            experience = self.unroll(unroll_length)
            stopwatch.switch(LEARNING)
            self._update_normalizers()
            reward = self.normalizers.reward(experience.reward)
            experience = self.preprocess_experience(experience._replace(reward=reward))
        if not in_epochs:
            loss_info = self._checked_loss(experience)
            count = unroll_length * self._attached().environment.total_slots
            self._update(loss_info, count if loss_info.mask is None else None, adds_up=True)
        elif waits:
            self._unrolls += (experience,)
        else:
            unrolls, self._unrolls = (*self._unrolls, experience), ()
            self._learn_in_epochs(joined(unrolls), len(unrolls))

    def _learn_in_epochs(self, experience: Experience, unrolls: int) -> None:
        noise = self._attached().minibatch_noise
        for batch, share in self._minibatches(experience, unrolls):
            noise.seek(self.num_updates)
            if not learn_from(self, batch, share, noise, should_stop=self.should_stop):
                break

    @data_distributed
    def unroll(self, unroll_length: int) -> Experience:
        """Takes `unroll_length` steps in each of this worker's slots."""
        rollout = self._attached()
        steps, ends = [], []
        choices = take_steps(self, unroll_length, partial(choose, self))
        for observation, action, state, info, before in choices:
            result = rollout.time_step
            steps.append((observation, action, result.reward, result.is_first, info, before))
            ends.append((result, state))
        observation, action, reward, done, info, before = stack_steps(steps)
        return Experience(observation, action, reward, done, self._bootstrap(ends), info, before)

    @torch.no_grad()
    def _bootstrap(self, ends: list[tuple[TimeStep, Any]]) -> Tensor:
        """Values `[T, B]` of what the actions led to, where an episode goes on unseen; else 0."""
        last = ends[-1][0]
        values = last.reward.new_zeros(len(ends), len(last.reward))
        # Asked once for the unroll, since on a GPU the answer has to be waited for.
        cut = fetch(torch.stack([*(result.truncated for result, _ in ends[:-1]), ~last.terminated]))
        for t in np.flatnonzero(cut.any(1)).tolist():
            rows = send(np.flatnonzero(cut[t]), values.device)
            result, state = map_tensors(itemgetter(rows), ends[t])
            no = torch.zeros_like(result.is_first)
            result = result._replace(observation=result.next_observation, is_first=no)
            values[t, rows] = self.estimate_value(self.normalizers.time_step(result), state)
        return values

    def _plan(self, batching: Batching, unroll_length: int, environment: Environment) -> Batching:
        if not self._defines("train_step"):
            return Batching()
        length = batching.mini_batch_length
        if length is None:
            length = 1 if is_empty(self.initial_state(1)) else unroll_length
        if unroll_length % length:
            raise InputError(
                f"TrainerConfig.mini_batch_length is {length}, which does not divide the "
                f"unroll_length of {unroll_length}. Choose one that does."
            )
        return batching.minibatches_of(length)

    def _minibatches(
        self, experience: Experience, unrolls: int = 1
    ) -> Iterator[tuple[Experience, Share]]:
        """Cuts the unrolls into sequences, and deals out each of them once in each epoch."""
        rollout, plan = self._attached(), self._batching
        slots, total_slots = rollout.slots, rollout.environment.total_slots
        size, length = unrolls * (plan.mini_batch_size or 0), plan.mini_batch_length
        assert size
        assert length
        per_slot = len(experience.done) // length
        rows = map_tensors(lambda x: x.flatten(0, 1), experience)
        noise = SlotNoise(rollout.seed, "epochs", slots)
        noise.seek(rollout.environment.steps)
        for epoch in range(plan.num_updates_per_train_iter or 0):
            starts = noise.uniform((len(slots), per_slot)).argsort(1) * length
            shift = derive_seed(rollout.seed, "epochs", rollout.environment.steps, epoch, bits=31)
            for first in range(0, per_slot * total_slots, size):
                members = min(size, per_slot * total_slots - first)
                share = deal(first, members, slots, total_slots, shift)
                times = starts[share.rows, share.turns] + np.arange(length)[:, None]
                yield take_rows(rows, times * len(slots) + share.rows), share
