"""The base class of algorithms that learn from each unroll and then drop it."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from alf_ddp.algorithms.algorithm import Algorithm
from alf_ddp.algorithms.minibatches import Batching, Share, deal
from alf_ddp.algorithms.records import Experience, LossInfo, joined, stack_steps, take_rows
from alf_ddp.algorithms.rollout import is_empty
from alf_ddp.distributed import data_distributed, no_sync
from alf_ddp.environments import TimeStep
from alf_ddp.environments.environment import Environment
from alf_ddp.errors import InputError
from alf_ddp.randomness import SlotNoise, derive_seed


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
            experience = self.unroll(unroll_length)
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
            loss_info, known_count = self._minibatch_loss(batch, share, noise)
            if self.should_stop(loss_info):
                break
            self._update(loss_info, known_count)

    @data_distributed
    def unroll(self, unroll_length: int) -> Experience:
        """Takes `unroll_length` steps in each of this worker's slots."""
        rollout = self._attached()
        rollout.begin_unroll(self._placed_initial_state)
        steps = []
        time_step = self.normalizers.time_step(rollout.time_step)
        for t in range(unroll_length):
            observation, before = time_step.observation, rollout.state
            action, state, info = self._choose(time_step, before)
            self._advance_slots(action, state)
            time_step = self.normalizers.time_step(rollout.time_step)
            cut = ~time_step.terminated if t == unroll_length - 1 else time_step.truncated
            value = self._bootstrap(time_step, state, cut)
            reward, done = time_step.reward, time_step.is_first
            steps.append(Experience(observation, action, reward, done, value, info, before))
        return stack_steps(steps)

    @torch.no_grad()
    def _bootstrap(self, result: TimeStep, state: Any, cut: Tensor) -> Tensor:
        """Values `[B]` of the observations that the last actions led to; 0 where not `cut`."""
        values = torch.zeros_like(result.reward)
        if cut.any():
            no = torch.zeros_like(cut)
            inputs = result._replace(observation=result.next_observation, is_first=no), state
            values[cut] = self.estimate_value(*tree_map_only(Tensor, lambda x: x[cut], inputs))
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
        rows = tree_map_only(Tensor, lambda x: x.flatten(0, 1), experience)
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
