"""The parts of rsl_rl's recipe: observation keys, the adaptive rate, and the loss's options."""

import math
from functools import partial

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from torch import nn
from torch.distributions import Categorical

from alf_ddp import InputError
from alf_ddp.algorithms import (
    SGD,
    ActorCriticAlgorithm,
    ActorCriticLoss,
    Adam,
    AdaptiveRate,
    LinearSchedule,
    PPOAlgorithm,
    PPOLoss,
    clipped_value_loss,
)
from alf_ddp.algorithms.ppo import PPOInfo, PPOTargets
from alf_ddp.environments import create_environment
from alf_ddp.environments.nested_spaces import example_batch
from alf_ddp.networks import (
    ActorDistributionNetwork,
    CriticNetwork,
    EncodingNetwork,
    QNetwork,
    ValueNetwork,
)
from tests.commands import NATIVE, assert_same_run, execution, metrics, train_here, weights
from tests.toys import VECTOR, interval, noting_batches, policy_of, toys, train_briefly
from tests.training.test_exact import assert_same_bits
from tests.training.test_resume import flags, kill
from tests.workers import in_workers

GROUPS = spaces.Dict(
    actor=VECTOR,
    critic=spaces.Dict(level=spaces.Discrete(3, start=5), wind=interval(-1, 1, 2)),
)


# Observation keys.


@pytest.mark.parametrize(
    ("kind", "actions", "inputs"),
    [
        (EncodingNetwork, (), 6),
        (ValueNetwork, (), 6),
        (ActorDistributionNetwork, (spaces.Discrete(2),), 6),
        (QNetwork, (spaces.Discrete(2),), 6),
        (CriticNetwork, (interval(-1, 1),), 7),
    ],
)
def test_a_network_reads_only_its_observation_keys(kind, actions, inputs):
    network = kind(GROUPS, *actions, observation_keys=["critic.wind", "actor"])
    assert network.body.dense[0].in_features == inputs
    observation = example_batch(GROUPS, rows=3)
    del observation["critic"]["level"]
    network((observation, torch.zeros(3, 1)) if kind is CriticNetwork else observation)


@pytest.mark.parametrize(
    ("space", "keys", "words"),
    [
        (GROUPS, ["actr"], "names 'actr'.* Did you mean actor.* 'critic.wind'"),
        (GROUPS, "actor", r"must list keys, such as \['actor'\]"),
        (GROUPS, [], "must list keys"),
        (VECTOR, ["actor"], "chooses parts of a Dict"),
    ],
)
def test_wrong_observation_keys_are_refused(space, keys, words):
    with pytest.raises(InputError, match=f"ValueNetwork.observation_keys .*{words}"):
        ValueNetwork(space, observation_keys=keys)


class OwnActor(nn.Module):
    """It reads `actor` at once, and `wind` only through its memory."""

    def __init__(self, observation_space, action_space):
        super().__init__()
        self.logits = nn.Linear(6, 2)

    def initial_state(self, batch_size):
        return torch.zeros(batch_size, 2)

    def forward(self, observation, state):
        logits = self.logits(torch.cat([observation["actor"], state], dim=1))
        return Categorical(logits=logits), observation["critic"]["wind"] + 0


@pytest.mark.parametrize(
    ("actor", "inputs"),
    [
        (partial(ActorDistributionNetwork, observation_keys=["actor"]), ["actor"]),
        (OwnActor, ["actor", "critic.wind"]),
    ],
    ids=["bundled", "own"],
)
def test_acting_and_the_export_ask_only_for_what_the_actor_reads(actor, inputs):
    critic = partial(ValueNetwork, gru_hidden_size=4)
    ctor = partial(PPOAlgorithm, actor_network_ctor=actor, value_network_ctor=critic)
    train_briefly(toys(GROUPS), ctor=ctor, normalize_observations=True)
    GROUPS.seed(0)
    samples = [GROUPS.sample() for _ in range(20)]
    wind = np.stack([x["critic"]["wind"] for x in samples])
    few = {"actor": np.stack([x["actor"] for x in samples])}
    whole = few | {"critic": {"wind": wind, "level": np.full(20, 6)}}
    if "critic.wind" in inputs:
        with pytest.raises(InputError, match=r"\['wind'\] is missing"):
            policy_of(toys(GROUPS), ctor=ctor).act(few)
        few["critic"] = {"wind": wind}
    for greedy in (False, True):  # sampling runs the critic too
        expected, _ = policy_of(toys(GROUPS), ctor=ctor).act(whole, greedy=greedy)
        policy = policy_of(toys(GROUPS), ctor=ctor)
        np.testing.assert_array_equal(policy.act(few, greedy=greedy)[0], expected)
    with pytest.raises(InputError, match=r"observation\['actor'\] is missing"):
        policy.act({"critic": whole["critic"]})

    policy.export("policy.onnx")
    session = onnxruntime.InferenceSession("policy.onnx")
    names = [each.name for each in session.get_inputs() if not each.name.startswith("state")]
    assert names == [f"observation.{name}" for name in inputs]
    feed = {x.name: np.zeros((20, x.shape[1]), np.float32) for x in session.get_inputs()}
    feed |= dict(zip(names, [few["actor"], wind], strict=False))
    np.testing.assert_array_equal(session.run(["action"], feed)[0], expected)


class Branching(OwnActor):
    def forward(self, observation, state):
        if observation["actor"].sum() > 100:  # which a step on an example never comes to
            state = state + observation["critic"]["level"][:, None]
        return super().forward(observation, state)


def test_an_actor_whose_course_depends_on_the_values_needs_every_part():
    ctor = partial(PPOAlgorithm, actor_network_ctor=Branching)
    train_briefly(toys(GROUPS), ctor=ctor)
    with pytest.raises(InputError, match=r"\['level'\] is missing"):
        policy_of(toys(GROUPS), ctor=ctor).act({"actor": np.zeros(4), "critic": {"wind": [0, 0]}})


# The learning rate.


@pytest.mark.parametrize(
    ("own_rate", "kls", "rates"),
    [
        (9e-4, [0.021, 0.019, 0.0051, 0.0049], [6e-4, 6e-4, 6e-4, 9e-4]),
        (8e-3, [0.001, 0.001, 0.03], [1e-2, 1e-2, 1e-2 / 1.5]),
        (1.2e-5, [1.0, 1.0, 0.001], [1e-5, 1e-5, 1.5e-5]),
        (1e-3, [0.0, 1e-13], [1e-3, 1e-3]),  # the policy has not been updated yet
    ],
)
def test_the_rate_follows_the_mean_kl_within_its_limits(own_rate, kls, rates):
    rule, found = AdaptiveRate(target_kl=0.01), []
    rule.start(own_rate)
    for kl in kls:
        rule.follow(torch.tensor([[0.0, 2 * kl]]))
        found.append(own_rate * rule.factor.item())
    assert found == pytest.approx(rates)


class AlwaysFar(PPOAlgorithm):
    """It tells the rule that the policy has moved far, so each update's rate is known."""

    def __init__(self, *spaces, **options):
        super().__init__(*spaces, **options)
        self.rule = AdaptiveRate(target_kl=0.01)

    def calc_loss(self, experience):
        self.rule.follow(torch.ones_like(experience.reward))
        return super().calc_loss(experience)


@pytest.mark.parametrize(("kind", "is_partitioned"), [(Adam, False), (Adam, True), (SGD, False)])
def test_each_update_steps_with_the_rate_that_its_own_kl_has_set(kind, is_partitioned):
    settings = {"num_iterations": 3, "num_updates_per_train_iter": 1, "summary_interval": 1}
    settings |= {"dtype": "float64", "partition_optimizer": is_partitioned}
    train_briefly(toys(), "rule", partial(AlwaysFar, optimizer=kind(lr=9e-3)), **settings)
    by_hand = kind(lr=lambda progress: 9e-3 / 1.5 ** (1 + round(3 * progress)))
    train_briefly(toys(), "by_hand", partial(PPOAlgorithm, optimizer=by_hand), **settings)
    assert [row["learning_rate"] for row in metrics("rule")] == pytest.approx(
        [6e-3, 4e-3, 8e-3 / 3]
    )
    assert_same_run("rule", "by_hand", tolerance=1e-12)


def test_the_recipe_is_native_and_has_the_same_bits_through_a_kill_on_other_workers():
    settings = flags("ppo-normalized", "dtype='float32'", "exact_blocks=None")
    for param in (
        "PPOAlgorithm.adaptive_kl=0.01",
        "PPOAlgorithm.critic_optimizer=@Adam()",
        "TrainerConfig.shuffle_each_epoch=False",
        "PPOLoss.value_clipping=0.2",
        "PPOLoss.entropy_regularization=@entropy/LinearSchedule()",
        "entropy/LinearSchedule.start=0.01",
        "ValueNetwork.activation='elu'",
    ):
        settings.append(f"--gin_param={param}")
    train_here([*settings, "--gin_param=Adam.lr=1e-3"], "alone")
    run = partial(train_here, [*settings, "--gin_param=Adam.lr=1e-3"], "run")
    kill(run, 2, iteration=8)
    in_workers(run, 2)
    assert_same_bits("run", "alone")
    assert execution("run") == NATIVE
    assert len({round(row["learning_rate"], 7) for row in metrics("run")}) > 3


def test_three_workers_without_blocks_take_the_rates_of_one():
    def run(folder):
        ctor, recipe = partial(PPOAlgorithm, adaptive_kl=0.01), create_environment("CartPole-v1", 5)
        settings = {"num_iterations": 50, "mini_batch_size": 16, "dtype": "float64"}
        settings["num_updates_per_train_iter"] = 1
        train_briefly(recipe, folder, ctor, exact_blocks=0, record_steps=True, **settings)

    run("one")
    in_workers(partial(run, "three"), 3)
    assert_same_run("three", "one")


def test_a_run_without_the_rule_can_be_fine_tuned_with_it():
    train_briefly(toys(), "plain")
    ctor = partial(PPOAlgorithm, adaptive_kl=0.01)
    train_briefly(toys(), ctor=ctor, flags={"init_from": "plain"})
    assert weights("run").keys() == weights("plain").keys()


@pytest.mark.parametrize("shuffles", [True, False])
def test_epochs_can_repeat_their_minibatches(shuffles):
    ctor, batches = noting_batches(PPOAlgorithm)
    settings = {"mini_batch_size": 9, "num_updates_per_train_iter": 2, "num_iterations": 1}
    train_briefly(toys(), ctor=ctor, shuffle_each_epoch=shuffles, **settings)
    first, second, third, fourth = (batch.observation for batch in batches)
    assert not first.equal(second)
    assert (first.equal(third), second.equal(fourth)) == (not shuffles, not shuffles)


def test_a_scalar_deviation_is_learned_as_it_is():
    network = ActorDistributionNetwork(VECTOR, interval(-2, 2), initial_std=0.3, std_type="scalar")
    policy, _ = network(torch.zeros(1, 4))
    assert policy.stddev.item() == pytest.approx(2 * 0.3)
    assert torch.autograd.grad(policy.entropy(), network.head.std)[0] == pytest.approx(1 / 0.3)


def test_a_critic_optimizer_clips_the_critics_gradient_alone():
    optimizers = {"optimizer": SGD(lr=1), "critic_optimizer": SGD(lr=1, gradient_clipping=1e-3)}
    settings = {"num_iterations": 1, "num_updates_per_train_iter": 1, "dtype": "float64"}
    train_briefly(toys(), "still", partial(PPOAlgorithm, optimizer=SGD(lr=0)), **settings)
    train_briefly(toys(), ctor=partial(PPOAlgorithm, **optimizers), **settings)
    moved = {"actor": 0.0, "critic": 0.0}
    for name, weight in weights("run").items():
        moved[name.partition(".")[0]] += (weight - weights("still")[name]).square().sum().item()
    assert moved["critic"] ** 0.5 == pytest.approx(1e-3, rel=1e-4)
    assert moved["actor"] ** 0.5 == pytest.approx(metrics("run")[0]["gradient_norm"])


# The loss.


def test_the_clipped_value_loss_stops_pulling_beyond_the_limit():
    value = torch.tensor([1.1, 1.5, 0.5, 4.0], requires_grad=True)
    loss = clipped_value_loss(value, torch.ones(4), target=torch.full((4,), 2.0), limit=0.2)
    # Within the limit; beyond it towards the target; away from the target; far past the target.
    assert loss.tolist() == pytest.approx([0.9**2, 0.8**2, 1.5**2, 2.0**2])
    assert torch.autograd.grad(loss.sum(), value)[0].tolist() == pytest.approx([-1.8, 0, -3, 4])


def test_ppos_loss_clips_around_the_unrolls_value_and_follows_the_entropys_schedule():
    one = torch.ones(1, 1)
    old = PPOTargets(log_prob=0 * one, advantage=0 * one, value_target=2 * one, value=one)
    info = PPOInfo(log_prob=0 * one, entropy=3 * one, value=1.5 * one, old=old)
    loss = PPOLoss(value_clipping=0.2, entropy_regularization=LinearSchedule(0.1))
    assert loss(info, progress=0.75).loss.item() == pytest.approx(0.5 * 0.8**2 - 0.025 * 3)


@pytest.mark.parametrize(
    ("kind", "loss"), [(ActorCriticAlgorithm, ActorCriticLoss), (PPOAlgorithm, PPOLoss)]
)
def test_a_recorded_run_lowers_the_entropys_weight(kind, loss):
    ctor = partial(kind, loss=loss(entropy_regularization=LinearSchedule(1.0), td_loss_weight=0))
    train_briefly(toys(), ctor=ctor, num_iterations=4, summary_interval=1, record_steps=True)
    used = [(x["loss/policy"] - x["loss"]) / x["loss/entropy"] for x in metrics("run")]
    assert used == pytest.approx([1, 0.75, 0.5, 0.25], abs=1e-5)
    assert execution("run") == NATIVE
    assert math.isclose(metrics("run")[0]["loss/entropy"], math.log(2), abs_tol=0.01)
