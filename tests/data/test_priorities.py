import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch import nn

from alf_ddp import TrainingError
from alf_ddp.algorithms import SGD, AlgStep, LossInfo, OffPolicyAlgorithm
from alf_ddp.data.priorities import Priorities, SumTrees
from alf_ddp.environments import create_environment
from tests.data.test_replay import Serial, fill
from tests.engines import start_engine
from tests.envs import Counter


@given(
    st.integers(1, 3), st.lists(st.sampled_from([0, 0, 1e-9, 0.1, 3, 1e9]), min_size=1, max_size=20)
)
def test_a_tree_finds_what_a_running_sum_does_and_never_a_zero(rows, values):
    values, trees, row = np.array([*values, 0.5, 0]), SumTrees(rows, len(values) + 2), rows - 1
    trees.set(row, np.arange(len(values)), 7.0)
    trees.totals()
    trees.set(row, np.arange(len(values)), values)
    assert trees.totals().tolist() == pytest.approx([0] * row + [values.sum()])
    (large,) = np.nonzero(values > 1e-3)
    middles = (values.cumsum() - values / 2)[large] / values.sum()
    assert trees.find(np.full(len(large), row), middles).tolist() == large.tolist()
    assert values[trees.find(np.full(3, row), np.array([0, 1, 1 + 1e-9]))].all()


def priorities(steps, alpha=0.5, length=1, capacity=4):
    """Of 2 slots, after a first draw."""
    replay, _ = fill(create_environment(None, 2, Serial, {"chance": 0.2}), steps, capacity, 100)
    result = Priorities(replay, range(2), 2, length, alpha, eps=1e-12)
    result.draw(np.full((1, 1), 0.5), 1)
    return result


def test_frequencies_follow_the_priorities_to_the_power_alpha():
    rows, times = np.arange(8) // 4, np.arange(8) % 4 + 2
    given = np.array([1, 2, 3, 4, 30, 0.5, 20, 7])
    table = priorities(6, alpha=0.6)
    table.set(rows, times, given)
    drawn = table.draw(np.random.default_rng(0).random((20_000, 1)), 1)  # one each: independent
    counts = np.bincount(4 * drawn.rows + drawn.starts - 2)

    def chance(alpha):
        return stats.chisquare(counts, 20_000 * given**alpha / (given**alpha).sum()).pvalue

    assert chance(0.6) > 0.05
    assert max(chance(0.55), chance(0.65)) < 1e-3


def test_weights_are_those_worked_out_by_hand():
    table = priorities(2)
    table.set(np.array([0, 0, 1, 1]), np.array([0, 1, 0, 1]), np.array([1.0, 16, 4, -81]))
    # The square roots are 1, 4, 2 and 9, so each member comes from a stretch of 4.
    drawn = table.draw(np.array([[0.1, 0.1, 0.1, 0.1], [0.9, 0.5, 0.9, 0.9]]), beta=0.5)
    assert list(zip(drawn.rows, drawn.starts, strict=True)) == [
        *[(0, 0), (0, 1), (1, 1), (1, 1)],
        *[(0, 1), (1, 0), (1, 1), (1, 1)],
    ]
    second = [(2 / 4) ** 0.5, 1, (2 / 9) ** 0.5, (2 / 9) ** 0.5]
    assert drawn.weights.tolist() == pytest.approx([1, 1 / 2, 1 / 3, 1 / 3, *second])
    assert drawn.spread.tolist() == pytest.approx([9, 4.5])


def test_a_sequence_drawn_twice_gets_its_larger_priority():
    for both in ([9.0, 4], [4.0, 9]):
        table = priorities(1)
        table.set(np.array([1, 1]), np.array([0, 0]), np.array(both))
        assert table.state_dict()[1]["values"].tolist() == pytest.approx([3])


class Told(OffPolicyAlgorithm):
    """Its loss is its weight times Counter's count plus 1."""

    def __init__(self, *_):
        super().__init__(SGD(lr=1e-9))
        self.weight = nn.Parameter(torch.ones(()))
        self.counts = []

    def rollout_step(self, time_step, state):
        return AlgStep(torch.zeros(len(time_step.reward), dtype=torch.long))

    def train_step(self, batch, state):
        return AlgStep()

    def calc_loss(self, batch):
        self.counts.append(batch.observation[0, :, 0])
        return LossInfo(self.weight * (batch.observation[..., 0] + 1))


class Choosy(Told):
    def calc_priority(self, batch, loss_info):
        return -loss_info.loss.square()


def learner(kind, slots=1, **settings):
    settings = {
        "priority_replay_alpha": 1,
        "priority_replay_eps": 1e-12,
        "unroll_length": 4,
    } | settings
    settings = {
        "mini_batch_size": 60,
        "num_updates_per_train_iter": 1,
        "dtype": "float64",
    } | settings
    recipe = create_environment(None, slots, Counter, {"length": 99})
    return start_engine(kind, recipe, priority_replay=True, **settings)


def stored(engine):
    return engine.slot_states()[0]["priorities"]["values"].tolist()


@pytest.mark.parametrize(("kind", "expected"), [(Told, [1, 2, 3, 4]), (Choosy, [1, 4, 9, 16])])
def test_priorities_come_from_the_algorithm_or_else_from_its_loss(kind, expected):
    engine = learner(kind)
    engine.iterate(0)
    assert stored(engine) == pytest.approx(expected)


def test_a_sequences_priority_is_mostly_that_of_its_largest_step():
    engine = learner(Told, mini_batch_length=3)
    engine.iterate(0)
    assert stored(engine) == pytest.approx([0.9 * 3 + 0.1 * 2, 0.9 * 4 + 0.1 * 3])


def test_new_steps_get_the_largest_priority_in_place_of_the_oldest_and_the_loss_is_weighted():
    engine = learner(Told, replay_buffer_length=6, mini_batch_size=23, priority_replay_beta=1)
    engine.iterate(0)
    before = engine.algorithm.weight.item()
    engine.iterate(0)
    # Counts 0 and 1 are gone. 2 has the priority 3, and the rest have 4, so their weight is 3/4.
    counts = engine.algorithm.counts[-1]
    assert counts.long().bincount().tolist() == [0, 0, 3, 4, 4, 4, 4, 4]
    gradient = (3 * 3 + 0.75 * 4 * (4 + 5 + 6 + 7 + 8)) / 23
    assert (before - engine.algorithm.weight.item()) / 1e-9 == pytest.approx(gradient, rel=1e-5)


def test_no_sequence_is_drawn_across_the_write_position():
    engine = learner(Told, 2, replay_buffer_length=14, mini_batch_length=3, unroll_length=2)
    for steps in range(2, 30, 2):
        engine.iterate(0)
        if steps > 2:
            starts = engine.algorithm.counts[-1]
            assert (starts.min(), starts.max()) == (max(steps - 7, 0), steps - 3)


def test_a_priority_that_is_not_finite_ends_the_run():
    with pytest.raises(TrainingError, match="a priority is not finite"):
        priorities(1).set(np.array([0]), np.array([0]), np.array([np.nan]))
