"""QR-DQN, PQN, TD7 and CrossQ: their losses by hand, and what every algorithm is promised."""

import ast
import importlib
import math
from functools import partial

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

from alf_ddp import load_policy
from alf_ddp.algorithms import (
    AdamW,
    CrossQAlgorithm,
    DqnAlgorithm,
    Experience,
    PPOAlgorithm,
    PqnAlgorithm,
    QrDqnAlgorithm,
    RandomNetworkDistillation,
    SacAlgorithm,
    Td3Algorithm,
    Td7Algorithm,
)
from alf_ddp.algorithms.context import Draws, context
from alf_ddp.environments import create_environment
from alf_ddp.networks import BatchRenorm, EncodingNetwork
from tests.algorithms.test_off_policy_losses import (
    BOX,
    LINEAR,
    NORMAL,
    OBSERVATION,
    TABLE,
    TWO,
    Ones,
    Simple,
    give,
    terms,
)
from tests.commands import NATIVE, ROOT, assert_same_run, execution
from tests.toys import train_briefly
from tests.training.test_exact import assert_same_bits
from tests.training.test_resume import kill
from tests.workers import in_workers


@pytest.mark.parametrize(
    ("double_q", "loss", "slopes"),
    # The quantiles are 1 and 2, for the fractions 1/4 and 3/4. The target network prefers action 1,
    # which gives the targets 1.25 and 4. The trained one prefers action 0, which gives 0.75 and -2.
    [
        (
            False,
            (0.25 * (0.03125 + 2.5) + 0.25 * 0.28125 + 0.75 * 1.5) / 2,
            [-0.25 * (0.25 + 1) / 2, (0.25 * 0.75 - 0.75) / 2],
        ),
        (True, (0.75 * (0.03125 + 2.5) + 0.25 * (0.75 + 3.5)) / 2, [0.75 * 1.25 / 2, 0.25]),
    ],
)
def test_qr_dqn(double_q, loss, slopes):
    network = partial(Simple, lambda w, s: torch.cat([w, -w]) * s)
    algorithm = QrDqnAlgorithm(OBSERVATION, TWO, network, num_quantiles=2, double_q=double_q)
    give([algorithm.q, algorithm.target_q], [1, 2], [-0.25, -3])
    assert terms(algorithm, 0) == {"loss": loss}
    assert algorithm.q.weight.grad.tolist() == slopes


def test_pqn():
    algorithm = PqnAlgorithm(OBSERVATION, TWO, TABLE, gamma=0.5, td_lambda=0.5)
    give([algorithm.q], [6, 4])
    unroll = Experience(
        observation=torch.ones(3, 1, 1),
        action=torch.tensor([[0], [1], [1]]),
        reward=torch.tensor([[1.0], [2], [3]]),
        done=torch.tensor([[False], [True], [False]]),
        bootstrap_value=torch.tensor([[0.0], [0], [8]]),
        info=torch.tensor([[10.0], [20], [30]]),  # the best value, as it was during the unroll
    )
    with context(noise=Ones(), draws=Draws()):
        unroll = algorithm.preprocess_experience(unroll)
        assert unroll.info[:, 0].tolist() == [1 + 0.5 * (0.5 * 20 + 0.5 * 2), 2, 3 + 0.5 * 8]
        rows = Experience(*(field[:, 0] for field in unroll[:-1]))
        loss = algorithm.calc_loss(rows._replace(info=algorithm.train_step(rows, ()).info)).loss
    assert loss.tolist() == [0.5 * 0.5**2, 0.5 * 2**2, 0.5 * 3**2]


class NormalizingCritic(nn.Module):
    def __init__(self, *spaces):
        super().__init__()
        self.norm, self.linear = BatchRenorm(1, momentum=0.5, eps=1e-12), LINEAR()

    def forward(self, inputs, state):
        return self.linear((self.norm(inputs[0]), inputs[1]), state)


def test_crossq():
    algorithm = CrossQAlgorithm(OBSERVATION, BOX, NORMAL, NormalizingCritic, initial_alpha=0.5)
    give([algorithm.actor], [0.25, 0.5])
    give([critic.linear for critic in algorithm.critics], [1, 1], [0, 3])

    def action_and_entropy(sample):
        log_density = -0.5 - math.log(0.5 * math.sqrt(2 * math.pi))
        return 2 + 2 * math.tanh(sample), math.log(1 - math.tanh(sample) ** 2) - log_density

    # In one batch, the observations 1 and 2 become -1 and 1. The actor's term has the running
    # statistics, which that batch has moved half way from 0 and 1.
    (action, entropy), (next_action, next_entropy) = map(action_and_entropy, (0.75, 1.0))
    target = 1 + 0.5 * (1 + next_action + 0.5 * next_entropy)
    expected = {
        "critic": 0.5 * ((2 - target) ** 2 + (9 - target) ** 2),
        "actor": -((1 - 0.75) / math.sqrt(0.625) + action + 0.5 * entropy),
        "alpha": math.log(0.5) * (entropy + 1),
    }
    found = terms(algorithm.train(), [3.0])
    assert found == pytest.approx(expected | {"loss": sum(expected.values())}, 1e-5)
    slopes = algorithm.critics[0].linear.weight.grad.tolist()
    assert slopes == pytest.approx([target - 2, 3 * (2 - target)], 1e-5)
    algorithm.num_updates = 1
    assert terms(algorithm, [3.0]).keys() == {"loss", "critic"}


def td7_in_numpy(weights, target_range):
    """The paper's equations for what `terms` gives, with an action of 0.5 and noise of 0.2."""

    def linear(name, *inputs):
        return weights[f"{name}.weight"] @ np.concatenate(inputs) + weights[f"{name}.bias"]

    def layers(name, *inputs, leak=np.expm1):
        values = np.concatenate(inputs)
        for number in (0, 2):
            values = linear(f"{name}.{number}", values)
            values = np.where(values > 0, values, leak(values))
        return linear(f"{name}.4", values)

    def norm(values):
        return values / np.abs(values).mean()

    def actor(name, embeddings, s):
        inputs = norm(linear(f"{name}.first", s)), norm(layers(f"{embeddings}.f", s))
        return np.tanh(layers(f"{name}.rest", *inputs, leak=np.zeros_like))

    def critics(name, embeddings, s, a):
        z_s = norm(layers(f"{embeddings}.f", s))
        z_sa = layers(f"{embeddings}.g", z_s, a)
        firsts = [norm(linear(f"{name}.first.{i}", s, a)) for i in (0, 1)]
        return np.concatenate([layers(f"{name}.rest.{i}", firsts[i], z_sa, z_s) for i in (0, 1)])

    s, a, next_s = np.array([[1], [0.5], [2]])
    next_a = np.clip(actor("target_actor", "target_embeddings", next_s) + 0.2, -1, 1)
    next_value = critics("target_critics", "target_embeddings", next_s, next_a).min()
    target = 1 + 0.5 * np.clip(next_value, *target_range)
    errors = np.abs(critics("critics", "fixed_embeddings", s, a) - target)
    predicted = layers("embeddings.g", norm(layers("embeddings.f", s)), a)
    own_a = actor("actor", "fixed_embeddings", s)
    return target, {
        "embeddings": np.mean((predicted - norm(layers("embeddings.f", next_s))) ** 2),
        "critic": np.where(errors < 1, errors**2 / 2, errors - 0.5).sum(),
        "actor": -critics("critics", "fixed_embeddings", s, own_a).mean(),
    }


@pytest.mark.parametrize("target_range", [(-99, 99), (7, 8)], ids=["free", "clipped"])
def test_td7(target_range):
    torch.manual_seed(0)
    algorithm = Td7Algorithm(OBSERVATION, BOX, width=4)
    for parameter in algorithm.parameters():  # so that no copy equals its original
        parameter.detach().normal_(std=0.5)
    algorithm.target_range.copy_(torch.tensor(target_range))
    algorithm.num_updates = 1
    weights = {name: x.double().numpy() for name, x in algorithm.state_dict().items()}
    target, expected = td7_in_numpy(weights, target_range)
    assert terms(algorithm, [3.0]) == pytest.approx(
        expected | {"loss": sum(expected.values())}, 1e-4
    )
    assert algorithm.seen_range.tolist() == pytest.approx([target, target], 1e-5)

    # The actor's term trains the actor alone.
    with_actor = {
        name: x.grad.clone() for name, x in algorithm.named_parameters() if x.grad is not None
    }
    algorithm.zero_grad()
    algorithm.num_updates = 0
    assert "actor" not in terms(algorithm, [3.0])
    without = {name: x.grad for name, x in algorithm.named_parameters() if x.grad is not None}
    assert {name.partition(".")[0] for name in with_actor.keys() - without.keys()} == {"actor"}
    torch.testing.assert_close(without, {name: with_actor[name] for name in without})


def test_td7s_embeddings_reach_its_targets_after_two_copies():
    algorithm = Td7Algorithm(OBSERVATION, BOX, width=2, target_update_period=3)
    copies = algorithm.embeddings, algorithm.fixed_embeddings, algorithm.target_embeddings
    for value, copy in enumerate(copies):
        copy.f[0].bias.detach().fill_(value)
    algorithm.seen_range.copy_(torch.tensor([-1, 5]))
    found = []
    for algorithm.num_updates in (2, 3, 6):
        with torch.no_grad():
            algorithm.after_update()
        biases = [copy.f[0].bias[0].item() for copy in copies]
        found.append(biases + algorithm.target_range.tolist())
    assert found == [[0, 1, 2, 0, 0], [0, 0, 1, -1, 5], [0, 0, 0, -1, 5]]


SHARED = partial(EncodingNetwork, fc_layer_params=(8,), normalization="layer")
RND = {"reward_bonus": RandomNetworkDistillation}
RUNS = {
    "qr_dqn": (partial(QrDqnAlgorithm, num_quantiles=5, target_update_period=3), "CartPole-v1", {}),
    "pqn": (partial(PqnAlgorithm, optimizer=AdamW(weight_decay=0.1)), "CartPole-v1", {}),
    "td7": (
        partial(Td7Algorithm, width=8, target_update_period=3),
        "Pendulum-v1",
        {"priority_replay": True},
    ),
    "crossq": (CrossQAlgorithm, "Pendulum-v1", {}),
    "ppo with rnd": (PPOAlgorithm, "CartPole-v1", RND),
    "dqn with rnd": (DqnAlgorithm, "CartPole-v1", RND),
    "sac with an encoder": (partial(SacAlgorithm, encoder_ctor=SHARED), "Pendulum-v1", {}),
    "td3 with an encoder": (partial(Td3Algorithm, encoder_ctor=SHARED), "Pendulum-v1", {}),
}


def short_run(name):
    ctor, env_name, settings = RUNS[name]
    return partial(
        train_briefly,
        create_environment(env_name, 4, env_kwargs={"max_episode_steps": 7}),
        ctor=ctor,
        normalize_observations=True,
        record_steps=True,
        unroll_length=4,
        mini_batch_size=8,
        num_iterations=6,
        checkpoint_interval=2,
        **settings,
    )


@pytest.mark.parametrize("name", RUNS)
def test_it_is_native_has_the_same_bits_through_a_kill_on_other_workers_and_exports(name):
    run = short_run(name)
    run("alone")
    kill(partial(run, "run"), 1, iteration=3)
    in_workers(partial(run, "run"), 2)
    assert_same_bits("run", "alone")
    assert execution("run") == execution("alone") == NATIVE

    policy = load_policy("run", algorithm_ctor=RUNS[name][0])
    policy.export("policy.onnx")
    size = 4 if RUNS[name][1] == "CartPole-v1" else 3
    observations = np.random.default_rng(0).normal(0, 0.5, (50, size)).astype(np.float32)
    (actions,) = onnxruntime.InferenceSession("policy.onnx").run(
        None, {"observation": observations}
    )
    np.testing.assert_allclose(actions, policy.act(observations)[0], atol=1e-5)


@pytest.mark.parametrize("name", list(RUNS)[:6])
def test_its_recordings_learn_what_its_python_does(name):
    run = partial(short_run(name), dtype="float64", exact_blocks=2)
    run("recorded")
    run("python", record_steps=False)
    assert_same_run("recorded", "python", tolerance=1e-7)


@pytest.mark.parametrize("file", ["qr_dqn", "pqn", "td7", "crossq"])
def test_it_uses_only_public_names_apart_from_the_checks_of_its_arguments(file):
    public = {"Scheduled", "ScheduledFraction", "check_number"}
    for package in ("algorithms", "distributed", "environments", "networks", "recording"):
        public.update(importlib.import_module(f"alf_ddp.{package}").__all__)
    tree = ast.parse((ROOT / f"alf_ddp/algorithms/{file}.py").read_text())
    used = {
        name.name
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom) and node.module.startswith("alf_ddp")
        if node.module != "alf_ddp.common.validation"
        for name in node.names
    }
    assert len(used) > 10
    assert used <= public
