"""DQN, SAC and TD3, on networks so simple that each loss and gradient is worked out by hand."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn
from torch.distributions import Categorical, Independent, Normal

from alf_ddp import InputError
from alf_ddp.algorithms import (
    SGD,
    Adam,
    DqnAlgorithm,
    SacAlgorithm,
    Td3Algorithm,
    Transitions,
    move_target,
    target_copy,
)
from alf_ddp.algorithms.context import Draws, context
from alf_ddp.algorithms.sac import SacInfo
from alf_ddp.common.randomness import Noise, SlotNoise
from alf_ddp.data.samplers import Rows
from alf_ddp.engine.losses import find_loss
from alf_ddp.environments import TimeStep, create_environment
from tests.engines import learner_of, start_engine

OBSERVATION = spaces.Box(-9, 9, (1,))
TWO, BOX = spaces.Discrete(2), spaces.Box(0, 4, (1,))


class Ones(Noise):
    counters = None  # only native code asks for them

    def draw(self, kind, shape, position=0, rows=None):
        assert kind == "normal"
        return np.ones(shape)


class Simple(nn.Module):
    """Outputs `formula(weight, input)`."""

    def __init__(self, formula, *_):
        super().__init__()
        self.weight, self._formula = nn.Parameter(torch.zeros(2)), formula

    def forward(self, inputs, state):
        return self._formula(self.weight, inputs), state


TABLE = partial(Simple, lambda w, s: w * s)
LINEAR = partial(Simple, lambda w, x: (w[0] * x[0] + w[1] * x[1])[:, 0])
NORMAL = partial(Simple, lambda w, s: Independent(Normal(w[0] * s, w[1] + 0 * s), 1))
CHOICE = partial(Simple, lambda w, s: Categorical(logits=w + 0 * s))


def give(networks, *weights):
    for network, weight in zip(networks, weights, strict=True):
        network.weight.data = torch.tensor(weight, dtype=torch.float32)


def terms(algorithm, action, discount=0.5):
    """For the observation 1, the reward 1 and the next observation 2."""
    one = torch.ones(1, 1)
    action = torch.tensor([[action]])
    batch = Transitions(one[None], action, one, discount * one, 2 * one[None], one < 0)
    with context(noise=Ones(), draws=Draws()):
        _, result = find_loss(algorithm, Rows(batch, kept={}), burn_in=0, is_padding=False)
    result.loss.sum().backward()
    named = {"loss": result.loss} | (result.extra or {})
    return {name: value.item() for name, value in named.items()}


@pytest.mark.parametrize(
    ("options", "discount", "loss", "slope"),
    # Q is 1.5. The targets are 1 + 0.5 * 2, 1 + 0.5 * 6 twice, and 1.
    [
        ({}, 0.5, 0.125, -0.5),
        ({"double_q": False}, 0.5, 2, -1),
        ({"double_q": False, "huber_delta": None}, 0.5, 3.125, -2.5),
        ({}, 0, 0.125, 0.5),
    ],
)
def test_dqn(options, discount, loss, slope):
    algorithm = DqnAlgorithm(OBSERVATION, TWO, TABLE, **options)
    give([algorithm.q, algorithm.target_q], [1.5, 2], [3, 1])
    assert terms(algorithm, 0, discount) == {"loss": loss}
    assert algorithm.q.weight.grad.tolist() == [slope, 0]


@pytest.mark.parametrize(("epsilon", "share"), [(0, 0), (0.4, 0.2), (1, 0.5)])
def test_dqn_takes_the_worse_of_two_actions_half_as_often_as_epsilon(epsilon, share):
    algorithm = DqnAlgorithm(OBSERVATION, TWO, TABLE, epsilon_greedy=epsilon)
    give([algorithm.q], [2, 1])
    with context(noise=SlotNoise(0, "test", range(10_000)), draws=Draws()):
        action = algorithm.rollout_step(TimeStep(torch.ones(10_000, 1), *[None] * 5), ()).output
    assert action.double().mean().item() == pytest.approx(share, abs=0.02 if epsilon else 0)


def test_continuous_sac():
    algorithm = SacAlgorithm(OBSERVATION, BOX, NORMAL, LINEAR, initial_alpha=0.5)
    give([algorithm.actor], [0.25, 0.5])
    give([*algorithm.critics, *algorithm.target_critics], [1, 1], [0, 3], [5, 1], [1, 2])

    def action_and_entropy(sample):
        log_density = -0.5 - math.log(0.5 * math.sqrt(2 * math.pi))
        return 2 + 2 * math.tanh(sample), math.log(1 - math.tanh(sample) ** 2) - log_density

    (action, entropy), (next_action, next_entropy) = map(action_and_entropy, (0.75, 1.0))
    target = 1 + 0.5 * (2 + 2 * next_action + 0.5 * next_entropy)
    expected = {
        "critic": 0.5 * ((4 - target) ** 2 + (9 - target) ** 2),
        "actor": -(1 + action + 0.5 * entropy),
        "alpha": math.log(0.5) * (entropy + 1),
    }
    assert terms(algorithm, [3.0]) == pytest.approx(
        expected | {"loss": sum(expected.values())}, 1e-5
    )
    # Each part learns from its own term alone.
    slope = -2 * (1 - math.tanh(0.75) ** 2) + 0.5 * 2 * math.tanh(0.75)
    assert algorithm.actor.weight.grad.tolist() == pytest.approx([slope, slope - 0.5 / 0.5], 1e-4)
    assert algorithm.critics[0].weight.grad.tolist() == pytest.approx([4 - target, 12 - 3 * target])
    assert algorithm.log_alpha.grad.item() == pytest.approx(entropy + 1)


def test_discrete_sac():
    algorithm = SacAlgorithm(OBSERVATION, TWO, CHOICE, TABLE, target_entropy=0.2, initial_alpha=2)
    give([algorithm.actor], [0, math.log(3)])
    give([*algorithm.critics, *algorithm.target_critics], [4, 9], [6, 8], [1, 5], [2, 4])
    entropy = -0.25 * math.log(0.25) - 0.75 * math.log(0.75)
    target = 1 + 0.5 * (0.25 * 2 + 0.75 * 8 + 2 * entropy)
    expected = {
        "critic": 0.5 * ((9 - target) ** 2 + (8 - target) ** 2),
        "actor": -(0.25 * 4 + 0.75 * 8 + 2 * entropy),
        "alpha": math.log(2) * (entropy - 0.2),
    }
    assert terms(algorithm, 1) == pytest.approx(expected | {"loss": sum(expected.values())}, 1e-5)
    assert algorithm.critics[0].weight.grad.tolist() == pytest.approx([0, 9 - target])


@pytest.mark.parametrize(
    ("noise", "target"),
    # The target action is 2, plus twice the noise, which is clipped at 0.5.
    [(0, 1 + 0.5 * 6), (0.25, 1 + 0.5 * 7), (0.75, 1 + 0.5 * 8)],
)
def test_td3(noise, target):
    algorithm = Td3Algorithm(OBSERVATION, BOX, NORMAL, LINEAR, target_noise=noise)
    give([algorithm.actor, algorithm.target_actor], [1.5, 1], [1, 1])
    give([*algorithm.critics, *algorithm.target_critics], [1, 2], [0, 1], [5, 1], [1, 2])
    critic = (7 - target) ** 2 + (3 - target) ** 2
    assert terms(algorithm, [3.0]) == {"loss": critic, "critic": critic}
    assert algorithm.actor.weight.grad is None

    algorithm.zero_grad()
    algorithm.num_updates = 1
    assert terms(algorithm, [3.0]) == {"loss": critic - 4, "critic": critic, "actor": -4}
    assert algorithm.actor.weight.grad.tolist() == [-2, 0]
    assert algorithm.critics[0].weight.grad.tolist() == [2 * (7 - target), 6 * (7 - target)]


@pytest.mark.parametrize("use_entropy_reward", [True, False])
def test_discrete_sac_without_an_actor_follows_the_softmax_of_its_values(use_entropy_reward):
    options = {"initial_alpha": 2, "huber_delta": 1, "use_entropy_reward": use_entropy_reward}
    algorithm = SacAlgorithm(OBSERVATION, TWO, None, TABLE, target_entropy=0.2, **options)
    # Over alpha, the smaller values are log 3 apart, and at the next observation log 9.
    high = 4 + 2 * math.log(3)
    give([*algorithm.critics, *algorithm.target_critics], [4, 9], [6, high], [1, 5], [2, 4])
    entropy, next_entropy = (-p * math.log(p) - (1 - p) * math.log(1 - p) for p in (0.25, 0.1))
    target = 1 + 0.5 * (0.1 * 2 + 0.9 * 8 + use_entropy_reward * 2 * next_entropy)
    found = terms(algorithm, 1)
    assert found["critic"] == pytest.approx((9 - target - 0.5) + (high - target - 0.5), 1e-5)
    assert found["alpha"] == pytest.approx(math.log(2) * (entropy - 0.2), 1e-5)
    assert [critic.weight.grad.tolist() for critic in algorithm.critics] == [[0, 1], [0, 1]]
    assert algorithm.log_alpha.grad.item() == pytest.approx(entropy - 0.2, 1e-5)
    with pytest.raises(InputError, match="only for Discrete"):
        SacAlgorithm(OBSERVATION, BOX, None)


def test_sacs_lambda_return_has_every_steps_entropy_and_stops_at_an_episodes_end():
    algorithm = SacAlgorithm(OBSERVATION, TWO, td_lambda=0.25, initial_alpha=2)
    reward, value, entropy = torch.tensor([[1.0, 2, 4], [16, 32, 64], [3, 5, 7]])[..., None]
    done, zeros = torch.tensor([[False], [True], [False]]), torch.zeros(3, 1)
    info = SacInfo(torch.zeros(3, 1, 2), zeros, zeros, value, entropy)
    batch = Transitions(zeros, zeros, reward, zeros + 0.5, zeros, done, info=info)
    second, third = 2 + 0.5 * (10 + 32), 4 + 0.5 * (14 + 64)
    first = 1 + 0.5 * (6 + 0.75 * 16 + 0.25 * second)
    targets = algorithm.calc_loss(batch).extra["critic"].sqrt()
    assert targets[:, 0].tolist() == pytest.approx([first, second, third])


def test_td3_with_a_huber_loss_and_a_cost_for_large_actions():
    options = {"policy_delay": 1, "target_noise": 0, "num_critics": 1}
    algorithm = Td3Algorithm(
        OBSERVATION, BOX, NORMAL, LINEAR, **options, action_l2=4, huber_delta=2
    )
    give([algorithm.actor, algorithm.target_actor], [3, 1], [1, 1])
    give([*algorithm.critics, *algorithm.target_critics], [1, 2], [1, 2])
    # The error is 7 - 4, and the action 3 is 0.5 in the unit box.
    assert terms(algorithm, [3.0]) == {"loss": -2, "critic": 2 * (3 - 1), "actor": -7 + 4 * 0.25}


def test_td3s_noise_can_remember_and_its_actions_can_be_random():
    algorithm = Td3Algorithm(OBSERVATION, BOX, NORMAL, exploration_damping=0.25)
    give([algorithm.actor], [2, 1])
    step, state, actions = TimeStep(torch.ones(1, 1), *[None] * 5), algorithm.initial_state(1), []
    for _ in range(3):
        with context(noise=Ones(), draws=Draws()):
            action, state, _ = algorithm.rollout_step(step, state)
        actions.append(action.item())
    assert actions == pytest.approx([2.2, 2.35, 2.4625])
    assert algorithm.predict_step(step, state).output.item() == 2

    options = {"exploration_noise": 0, "random_action_probability": 0.3}
    algorithm = Td3Algorithm(OBSERVATION, BOX, NORMAL, **options)
    give([algorithm.actor], [2, 1])
    with context(noise=SlotNoise(0, "test", range(10_000)), draws=Draws()):
        action = algorithm.rollout_step(TimeStep(torch.ones(10_000, 1), *[None] * 5), ()).output
    quarters = torch.histc(action[action != 2].detach(), 4, 0, 4) / 10_000
    assert quarters.tolist() == pytest.approx([0.075] * 4, abs=0.01)


@pytest.mark.parametrize("native", [True, False])
def test_each_tensors_gradient_can_be_clipped_alone(native):
    optimizer = Adam(gradient_clipping=0.01, clip_by_global_norm=False)
    settings = {"num_updates_per_train_iter": 1, "dtype": "float64", "native": native}
    recipe, moments = create_environment("CartPole-v1", 2), []
    for each in (Adam(), optimizer):
        engine = start_engine(partial(DqnAlgorithm, optimizer=each), recipe, **settings)
        engine.iterate(0)
        states = learner_of(engine).optimizers.torch_optimizers[0].state.values()
        moments.append([10 * state["exp_avg"].norm().item() for state in states])
    assert sum(norm > 0.01 for norm in moments[0]) > 1
    assert moments[1] == pytest.approx([min(norm, 0.01) for norm in moments[0]], rel=1e-3)


@pytest.mark.parametrize(
    ("ctor", "space", "name", "expected"),
    [
        (partial(DqnAlgorithm, target_update_period=3), TWO, "q", [0, 0, 8, 8]),
        (partial(SacAlgorithm, target_update_tau=0.5), BOX, "critics", [4, 6, 7, 7.5]),
        (
            partial(SacAlgorithm, target_update_period=3, target_update_tau=1),
            BOX,
            "critics",
            [0, 0, 8, 8],
        ),
        (
            partial(Td3Algorithm, target_update_period=2, target_update_tau=1),
            BOX,
            "actor",
            [0, 0, 0, 8],
        ),
        (partial(Td3Algorithm, target_update_tau=0.5), BOX, "critics", [0, 4, 4, 6]),
        (partial(Td3Algorithm, target_update_tau=0.5), BOX, "actor", [0, 4, 4, 6]),
    ],
)
def test_targets_follow_at_their_pace(ctor, space, name, expected):
    algorithm, seen = ctor(OBSERVATION, space), []
    weight, target = (next(getattr(algorithm, n).parameters()) for n in (name, f"target_{name}"))
    weight.data.fill_(8), target.data.fill_(0)
    for algorithm.num_updates in range(1, 5):
        algorithm.after_update()
        seen.append(target[0, 0].item())
    assert seen == expected


def test_a_target_and_its_network_the_wrong_way_round_are_refused():
    network = nn.Linear(1, 1)
    with pytest.raises(InputError, match="first the target"):
        move_target(network, target_copy(network), 0.1)


def test_each_optimizer_trains_and_clips_its_own_part():
    ctor = partial(
        SacAlgorithm,
        optimizer=SGD(lr=0),
        actor_optimizer=SGD(lr=1, gradient_clipping=1e-3),
        alpha_optimizer=SGD(lr=1, gradient_clipping=0.1),
    )
    recipe = create_environment("Pendulum-v1", 2)
    engine = start_engine(
        ctor, recipe, unroll_length=4, num_updates_per_train_iter=1, dtype="float64"
    )
    algorithm = engine.algorithm

    def parts():
        groups = algorithm.actor.parameters(), algorithm.critics.parameters(), [algorithm.log_alpha]
        return [nn.utils.parameters_to_vector(group).detach() for group in groups]

    before = parts()
    engine.iterate(0)
    moved = [(new - old).norm().item() for new, old in zip(parts(), before, strict=True)]
    assert moved == pytest.approx([1e-3, 0, 0.1], rel=1e-4)
