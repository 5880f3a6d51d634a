"""Networks as users write them either train rightly, or are refused with the remedy."""

import math
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import distributions as D
from torch import nn

from alf_ddp import InputError, TrainingError, recordable
from alf_ddp.algorithms import (
    ActorCriticAlgorithm,
    Adam,
    DqnAlgorithm,
    PPOAlgorithm,
    PPOLoss,
    SacAlgorithm,
    Td3Algorithm,
)
from alf_ddp.environments import create_environment
from alf_ddp.networks.distributions import entropy, log_prob, mode
from alf_ddp.training import TrainerConfig
from alf_ddp.training.build import build_algorithm
from tests.commands import assert_same_run, metrics
from tests.toys import VECTOR, Bandit, Toy, bandits, interval, toys, train_briefly
from tests.workers import in_workers


def squashed(mean, std=0.5):
    return D.TransformedDistribution(D.Independent(D.Normal(mean, std), 1), [D.TanhTransform()])


@recordable
class SquashedActor(nn.Module):
    def __init__(self, observation_space, action_space):
        super().__init__()
        self.mean = nn.Linear(observation_space.shape[0], action_space.shape[0])

    def forward(self, observation, state=()):
        return squashed(self.mean(observation)), state


def test_a_squashed_policys_mode_density_and_entropy_are_those_worked_out_by_hand():
    policy = squashed(torch.tensor([[0.5]], dtype=torch.float64), std=1.0)
    action, slope = math.tanh(1.5), 1 - math.tanh(1.5) ** 2
    assert mode(policy).item() == pytest.approx(math.tanh(0.5))
    density = math.exp(-0.5) / math.sqrt(2 * math.pi) / slope
    assert log_prob(policy, policy.base_dist.mean.new([[action]])).exp() == pytest.approx(density)
    estimate = entropy(policy, draw=lambda base: base.mean + 1)
    assert estimate.item() == pytest.approx(math.log(math.sqrt(2 * math.pi * math.e) * slope))
    assert log_prob(squashed(torch.zeros(1, 1)), torch.ones(1, 1)).isfinite().all()


@pytest.mark.parametrize("kind", [PPOAlgorithm, ActorCriticAlgorithm])
def test_a_squashed_policy_learns_and_is_evaluated(kind):
    ctor = partial(kind, actor_network_ctor=SquashedActor, optimizer=Adam(lr=0.02))
    task = bandits(lambda action, _: -abs(action[0] - 0.7), interval(-1, 1))
    policy = train_briefly(task, ctor=ctor, num_iterations=60).policy
    assert policy.act(Bandit.SHOWN)[0][0] == pytest.approx(0.7, abs=0.15)


def test_with_an_entropy_bonus_it_is_the_same_run_recorded_and_on_two_workers():
    loss = PPOLoss(entropy_regularization=0.1)
    ctor = partial(PPOAlgorithm, actor_network_ctor=SquashedActor, loss=loss)
    run = partial(train_briefly, toys(VECTOR, interval(-1, 1, 2)), ctor=ctor, dtype="float64")
    run("alone")
    in_workers(partial(run, "run", record_steps=True), 2)
    assert_same_run("run", "alone")


class Remembering(nn.Module):
    """It has no `initial_state`."""

    def __init__(self, observation_space, action_space):
        super().__init__()
        self.cell = nn.GRUCell(4, 2)

    def forward(self, observation, state=()):
        state = self.cell(observation, state if torch.is_tensor(state) else None)
        return state, state


class LayersFirst(Remembering):
    def initial_state(self, batch_size):
        return torch.zeros(1, batch_size, 2)


class ReturningAPair(Remembering):
    def initial_state(self, batch_size):
        return torch.zeros(batch_size, 2)

    def forward(self, observation, state=()):
        return self.cell(observation, state), (state, state)


class KeepingItsState(Remembering):
    hidden = None

    def forward(self, observation, state=()):
        self.hidden = self.cell(observation, self.hidden).detach()
        return self.cell(observation, self.hidden), state


@pytest.mark.parametrize(
    ("network", "message"),
    [
        (Remembering, "Remembering returns a recurrent state.*Define initial_state"),
        (LayersFirst, "batch as its first dimension"),
        (ReturningAPair, "in the same form as the initial one"),
        (KeepingItsState, "KeepingItsState.hidden carries values from one call to the next"),
    ],
)
def test_a_recurrent_state_that_cannot_be_used_is_refused(network, message):
    with pytest.raises(InputError, match=message):
        train_briefly(toys(), ctor=partial(DqnAlgorithm, q_network_ctor=network))


class Logarithm(nn.Module):
    output_space = interval(-np.inf, np.inf, 4)

    def __init__(self, observation_space):
        super().__init__()

    def forward(self, observation, state=()):
        return observation.log(), state


@pytest.mark.parametrize("options", [{}, {"overlap": True}])
def test_no_action_that_is_not_finite_reaches_an_environment(options, monkeypatch):
    monkeypatch.setattr(D.Distribution, "_validate_args", False)
    sent = []

    class Listening(gymnasium.ActionWrapper):
        def action(self, action):
            sent.append(action)
            return action

    make = partial(Toy, actions=interval(-1, 1))
    recipe = create_environment(None, 4, make, wrappers=[Listening], **options)
    with pytest.raises(TrainingError, match="an action that is not finite"):
        train_briefly(recipe, ctor=partial(PPOAlgorithm, encoder_ctor=Logarithm))
    assert np.isfinite(sent).all()


class Table(nn.Module):
    def __init__(self, observation_space, action_space, sparse):
        super().__init__()
        self.values = nn.Embedding(observation_space.n, action_space.n, sparse=sparse)

    def forward(self, observation, state=()):
        return self.values(observation), state


@pytest.mark.parametrize("workers", [1, 2])
def test_a_sparse_embedding_trains_as_a_dense_one_does(workers):
    def run(folder, sparse):
        ctor = partial(DqnAlgorithm, q_network_ctor=partial(Table, sparse=sparse))
        train_briefly(toys(spaces.Discrete(5)), folder, ctor, dtype="float64")

    run("dense", sparse=False)
    in_workers(partial(run, "run", sparse=True), workers)
    assert_same_run("run", "dense")


def test_a_last_minibatch_of_one_row_with_batch_normalization_is_refused_with_the_remedy():
    class Normalizing(Logarithm):
        def __init__(self, observation_space):
            super().__init__(observation_space)
            self.norm = nn.BatchNorm1d(4)

        def forward(self, observation, state=()):
            return self.norm(observation), state

    run = partial(train_briefly, toys(), ctor=partial(PPOAlgorithm, encoder_ctor=Normalizing))
    with pytest.raises(InputError, match=r"at least two rows.*mini_batch_size"):
        run(mini_batch_size=17)  # of an unroll of 18 steps
    run("even", mini_batch_size=9)
    assert metrics("even")[-1]["updates"] == 16


def test_a_wrapper_can_call_the_methods_of_the_environment_that_it_wraps():
    class Game(Toy):
        def legal(self):
            return [False, True]

    class Masking(gymnasium.Wrapper):
        def action_masks(self):
            return self.env.legal()

    train_briefly(create_environment(None, 2, Game, wrappers=[Masking], action_mask=True))
    assert metrics("run")[-1]["average_return"] == 5


@pytest.mark.parametrize(
    ("kind", "actions", "setting", "is_torchs"),
    [
        (SacAlgorithm, interval(-1, 1), None, True),
        (lambda *both: Td3Algorithm(*both), interval(-1, 1), None, True),
        (SacAlgorithm, interval(-1, 1), "he", False),
        (PPOAlgorithm, interval(-1, 1), None, False),
        (DqnAlgorithm, spaces.Discrete(2), None, False),
        (DqnAlgorithm, spaces.Discrete(2), "torch", True),
    ],
)
def test_sac_and_td3_start_from_the_weights_of_nn_linear(kind, actions, setting, is_torchs):
    config = TrainerConfig(algorithm_ctor=kind, weight_init=setting)
    algorithm, _ = build_algorithm(config, (VECTOR, actions), seed=0)
    layers = [x for x in algorithm.modules() if isinstance(x, nn.Linear)]
    hidden = [layer for layer in layers if layer.weight.shape == (64, 64)]
    assert hidden
    for layer in hidden:  # the bounds of the two uniform distributions
        bound = (1 if is_torchs else 6**0.5) / 64**0.5
        assert layer.weight.abs().max().item() == pytest.approx(bound, rel=0.01)
        assert layer.bias.any() == is_torchs
