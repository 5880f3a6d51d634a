from collections import Counter as Tally

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from alf_ddp.algorithms import AlgStep, LossInfo, OffPolicyAlgorithm, OnPolicyAlgorithm
from alf_ddp.common.randomness import SlotNoise
from alf_ddp.data.samplers import MemberNoise, deal
from alf_ddp.distributed.collectives import share
from alf_ddp.environments import create_environment
from tests.engines import learner_of, start_engine
from tests.envs import Counter


def members(first, size, slots, total):
    """Each (slot, turn) with its noise."""
    mine = deal(range(first, first + size), slots, total, blocks=(len(slots),))
    noise = MemberNoise(SlotNoise(0, "test", slots), update=0, share=mine, steps=2)
    noise = noise.draw("uniform", (2 * len(mine.rows), 3))
    keys = zip(mine.rows + slots.start, mine.turns, strict=True)
    values = noise.reshape(2, -1, 3).swapaxes(0, 1).tolist()
    return {} if mine.padding[0] else dict(zip(keys, values, strict=True))


@given(st.integers(0, 99), st.integers(1, 40), st.integers(1, 12), st.data())
def test_workers_shares_make_up_the_same_even_minibatch(first, size, total, data):
    workers = data.draw(st.integers(1, total))
    whole = members(first, size, range(total), total)
    parts = [members(first, size, share(total, w, workers), total) for w in range(workers)]
    assert len(whole) == size == sum(map(len, parts))
    assert {key: noise for part in parts for key, noise in part.items()} == whole
    assert len(np.unique(list(whole.values()))) == 6 * size
    assert max(Tally(slot for slot, _ in whole).values()) == -(-size // total)


def test_a_minibatch_smaller_than_the_slots_is_spread_over_the_workers():
    for first in range(0, 640, 16):
        assert 6 <= len(deal(range(first, first + 16), range(32), 64, (32,)).rows) <= 10


class Watching:
    """Its state counts an episode's steps, which is also what Counter shows."""

    def __init__(self, *_):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(()))
        self.batches, self.steps = [], 0

    def initial_state(self, batch_size):
        return torch.zeros(batch_size)

    def rollout_step(self, time_step, state):
        self.steps += 1
        name = 100 * torch.arange(len(state)) + self.steps
        return AlgStep(torch.zeros(len(state), dtype=torch.long), state + 1, name)

    def train_step(self, batch, state):
        return AlgStep(state=state + 1, info={"name": batch.info, "state": state})

    def calc_loss(self, experience):
        self.batches.append(experience)
        return LossInfo(self.weight * experience.reward)


class Epochs(Watching, OnPolicyAlgorithm):
    pass


class Replaying(Watching, OffPolicyAlgorithm):
    pass


def test_each_epoch_holds_each_sequence_once_in_a_new_order():
    settings = {"mini_batch_size": 4, "mini_batch_length": 2, "num_updates_per_train_iter": 2}
    engine = start_engine(Epochs, create_environment(None, 3, Counter), unroll_length=6, **settings)
    engine.iterate(0)
    assert [batch.done.shape for batch in engine.algorithm.batches] == [(2, 4), (2, 4), (2, 1)] * 2
    first, second = torch.cat([batch.info["name"] for batch in engine.algorithm.batches], 1).chunk(
        2, 1
    )
    for epoch in (first, second):
        assert sorted(epoch[0].tolist()) == [1, 3, 5, 101, 103, 105, 201, 203, 205]
        assert torch.equal(epoch[1], epoch[0] + 1)
    assert not torch.equal(first, second)


@pytest.mark.parametrize("kind", [Epochs, Replaying])
def test_sequences_start_from_the_stored_state_and_restart_it_with_episodes(kind):
    recipe = create_environment(None, 2, Counter)
    engine = start_engine(kind, recipe, unroll_length=8, mini_batch_length=4)
    engine.iterate(0)
    batch = engine.algorithm.batches[0]
    assert batch.done[:-1].any()
    assert batch.info["state"][0].any()
    assert torch.equal(batch.info["state"], batch.observation[..., 0])


def test_until_initial_collect_steps_actions_are_random_and_nothing_is_learned():
    actions = []
    recipe = create_environment(None, 2, Counter, {"actions": actions})
    engine = start_engine(Replaying, recipe, unroll_length=10, initial_collect_steps=40)
    updates = [(engine.iterate(0), engine.algorithm.num_updates)[1] for _ in range(3)]
    assert updates == [0, 4, 8]
    assert 10 < sum(actions[:40]) < 30
    assert sum(actions[40:]) == 0


def test_noise_for_repeated_rows_is_refused_since_it_would_depend_on_the_workers():
    noise = MemberNoise(SlotNoise(0, "test", range(2)), 0, deal(range(4), range(2), 2, (2,)))
    with pytest.raises(ValueError, match="in a later dimension"):
        noise.draw("uniform", (8,))


class LearnedStart:
    def initial_state(self, batch_size):
        return self.weight.exp().expand(batch_size)


@pytest.mark.parametrize("kind", [Epochs, Replaying])
def test_rollouts_start_from_the_initial_state_as_it_is_now(kind):
    engine = start_engine(
        type("Both", (LearnedStart, kind), {}),
        create_environment(None, 2, Counter),
        unroll_length=1,
    )
    with learner_of(engine).running():
        learner_of(engine).train_iter(3)
        start = engine.algorithm.weight.exp().item()
        assert start < 1
        learner_of(engine).train_iter(1)
    states = [slot["rollout"]["tensors"][-1].item() for slot in engine.slot_states()]
    assert states == pytest.approx([start + 1] * 2)
