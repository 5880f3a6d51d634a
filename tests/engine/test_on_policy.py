import copy
import pickle

import pytest
import torch
from torch import nn

from alf_ddp import InputError
from alf_ddp.algorithms import SGD, AlgStep, LinearSchedule, LossInfo, OnPolicyAlgorithm
from alf_ddp.environments import create_environment
from alf_ddp.errors import NotFinite
from tests.engines import learner_of, start_engine
from tests.envs import Counter


class Probe(OnPolicyAlgorithm):
    """Its state counts the steps of an episode, and its values show what they were given."""

    def __init__(self, loss=None, optimizer=None):
        super().__init__(optimizer)
        self.weight = nn.Parameter(torch.zeros(2))
        self._loss = loss

    def initial_state(self, batch_size):
        return torch.zeros(batch_size)

    def rollout_step(self, time_step, state):
        return AlgStep(torch.zeros(2, dtype=torch.long), state + 1, state)

    def estimate_value(self, time_step, state):
        return 10 * time_step.observation[:, 0] + state

    def calc_loss(self, experience):
        return self._loss(self.weight, experience)


def probe(loss=None, optimizer=None, ending="truncated"):
    recipe = create_environment(None, 2, Counter, {"ending": ending})
    return start_engine(lambda *_: Probe(loss, optimizer), recipe, unroll_length=3)


def unroll(engine, length):
    with learner_of(engine).running():
        return engine.algorithm.unroll(length)


def test_time_limit_bootstraps_from_final_observation():
    experience = unroll(probe(ending="truncated"), 5)
    assert experience.bootstrap_value[:, 0].tolist() == [0, 0, 33, 0, 22]


@pytest.mark.parametrize("ending", ["terminated", "both"])
def test_termination_bootstraps_nothing(ending):
    engine = probe(ending=ending)
    assert unroll(engine, 4).bootstrap_value[:, 0].tolist() == [0, 0, 0, 11]
    assert unroll(engine, 2).bootstrap_value[:, 0].tolist() == [0, 0]


def test_no_step_leads_from_one_episode_to_the_next_and_observations_stay_as_they_were():
    experience = unroll(probe(), 7)
    assert experience.observation[:, 0, 0].tolist() == [0, 1, 2, 0, 1, 2, 0]
    assert experience.done[:, 0].tolist() == [0, 0, 1, 0, 0, 1, 0]
    assert experience.reward[:, 0].tolist() == [5] * 7


def test_state_crosses_unrolls_and_restarts_with_episodes():
    engine = probe()
    assert [unroll(engine, 2).info[:, 0].tolist() for _ in range(3)] == [[0, 1], [2, 0], [1, 2]]


def linear_loss(weight, experience):
    return LossInfo((weight @ torch.tensor([3.0, 4.0])).expand_as(experience.reward))


@pytest.mark.parametrize(
    ("optimizer", "expected"),
    [
        (SGD(lr=1), [-3, -4]),
        (SGD(lr=1, gradient_clipping=1), [-0.6, -0.8]),
        (SGD(lr=LinearSchedule(4)), [-9, -12]),
    ],
)
def test_update_descends_the_mean_loss(optimizer, expected):
    engine = probe(linear_loss, optimizer)
    engine.iterate(progress=0.25)
    assert engine.algorithm.weight.tolist() == pytest.approx(expected)


def test_mask_takes_the_mean_of_the_chosen_steps():
    engine = probe(lambda w, e: LossInfo(w[0] * e.info, mask=e.info > 0), SGD(lr=1))
    engine.iterate(0)
    assert engine.algorithm.weight.tolist() == [-1.5, 0]


@pytest.mark.parametrize(
    ("loss", "words"),
    [
        (
            lambda w, e: LossInfo(w[0] + e.reward / 0, {"ok": e.reward, "bad": e.reward / 0}),
            r"the loss \(loss/bad\)",
        ),
        (lambda w, e: LossInfo(w[0].sqrt() * e.reward), "the gradient of weight"),
    ],
)
def test_what_is_not_finite_is_named_and_not_applied(loss, words):
    engine = probe(loss)
    with pytest.raises(NotFinite, match=f"^{words} is not finite"):
        engine.iterate(0)
    assert engine.algorithm.weight.tolist() == [0, 0]


def test_a_reduced_loss_is_refused():
    with pytest.raises(InputError, match="Do not take its mean"):
        probe(lambda weight, _: LossInfo(weight.mean())).iterate(0)


def test_a_training_algorithm_can_be_copied_and_pickled():
    engine = probe(linear_loss)
    engine.iterate(0)
    algorithm = engine.algorithm
    for duplicate in (copy.deepcopy(algorithm), pickle.loads(pickle.dumps(algorithm))):
        assert torch.equal(duplicate.weight, algorithm.weight)
