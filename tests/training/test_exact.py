"""Exact mode: the same bits on any number of workers and threads, through any restart."""

import runpy
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch
from torch import nn

from alf_ddp import InputError, TrainingError, compare
from alf_ddp.algorithms import ActorCriticAlgorithm, ActorCriticLoss, AlgStep
from alf_ddp.distributed import global_mean
from alf_ddp.environments import create_environment
from alf_ddp.training import TrainerConfig, train
from tests.commands import ROOT, assert_same_run, gin_flags, metrics, train_here, weights
from tests.training.test_equivalence import FLAGS
from tests.training.test_growth import train_slope
from tests.training.test_resume import flags, kill
from tests.workers import in_workers, outcomes

EXACT = "dtype='float32'", "exact_blocks=4"


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    @cache
    def alone(name):
        folder = tmp_path_factory.mktemp("alone")
        train_here(flags(name, *EXACT), folder)
        return folder

    return alone


def assert_same_bits(actual, expected):
    text = Path(expected, "episodes.csv").read_bytes()
    assert text.count(b"\n") > 1
    assert Path(actual, "episodes.csv").read_bytes() == text
    torch.testing.assert_close(weights(actual), weights(expected), rtol=0, atol=0)
    assert_same_run(actual, expected, tolerance=1e-12)


# Three workers own unequal numbers of blocks. Two and four are in the test of a killed run.
@pytest.mark.parametrize(
    "name",
    [
        *("ac-gru-normalized", "ppo-lstm", "ppo-kl", "dqn-own-network"),
        "sac-mixed-normalized-sequences",
    ],
)
def test_three_workers_give_the_bits_of_one(alone, name):
    in_workers(partial(train_here, flags(name, *EXACT), "run"), 3)
    assert_same_bits("run", alone(name))


@pytest.mark.parametrize("name", ["ac-gru-normalized", "ppo-kl", "sac", "td3-normalized"])
def test_it_computes_what_the_plain_mode_does(name):
    train_here(flags(name, "exact_blocks=0"), "plain")
    train_here(flags(name, "exact_blocks=3"), "exact")
    assert_same_run("exact", "plain")


@pytest.mark.parametrize(
    ("name", "partitioned"),
    [
        ("ac-gru-normalized", (True, True, True)),
        ("ppo-normalized", (False, False, False)),
        ("dqn", (True, False, True)),
        ("sac", (True, True, True)),
        ("td3-normalized", (False, True, True)),
    ],
)
def test_a_run_killed_from_one_to_four_to_two_workers_has_the_same_bits(alone, name, partitioned):
    first, second, third = (
        partial(train_here, flags(name, *EXACT, f"partition_optimizer={each}"), "run")
        for each in partitioned
    )
    kill(first, 1, iteration=5)
    kill(second, 4, iteration=11)
    in_workers(third, 2)
    assert_same_bits("run", alone(name))


def test_breakout_has_the_same_bits_on_two_threads_and_through_a_kill_on_three_workers(capsys):
    settings = *EXACT, "num_iterations=4", "unroll_length=4", "checkpoint_interval=2"
    run = FLAGS["breakout"] + gin_flags("", *(f"TrainerConfig.{s}" for s in settings))[2:]
    run += ["--gin_param=create_environment.num_parallel_environments=5"]
    run += ["--gin_param=create_environment.env_kwargs={'max_episode_steps': 11}"]
    in_workers(partial(train_here, run, "threads", threads=2), 1)
    kill(partial(train_here, run, "run"), 2, iteration=3)
    in_workers(partial(train_here, run, "run"), 3)
    assert_same_bits("run", "threads")
    assert compare.main(["threads", "run"]) == 0
    assert "the same 5 episodes and the same weights, bit for bit" in capsys.readouterr().out


def train_with(algorithm=ActorCriticAlgorithm, folder="run", wrappers=(), workers=None, **settings):
    settings = {"num_iterations": 6, "exact_blocks": 4, "unroll_length": 5} | settings
    environment = create_environment("CartPole-v1", 7, wrappers=wrappers)
    config = TrainerConfig(algorithm_ctor=algorithm, **settings)
    train(config, environment, folder, num_workers=workers, device="cpu", threads_per_worker=1)


class Tempered(ActorCriticAlgorithm):
    """Has a mask, a learned first state, and a parameter that enters the loss directly."""

    def __init__(self, *spaces):
        super().__init__(*spaces, loss=ActorCriticLoss(normalize_advantages=True))
        self.temperature, self.start = nn.Parameter(torch.ones(())), nn.Parameter(torch.ones(3))
        self.unused = nn.Parameter(torch.ones(2))

    def initial_state(self, batch_size):
        return self.start.expand(batch_size, 3)

    def rollout_step(self, time_step, state):
        action, _, info = super().rollout_step(time_step, ())
        return AlgStep(action, state.sin(), info._replace(value=info.value + state.sum(1)))

    def estimate_value(self, time_step, state):
        return super().estimate_value(time_step, ()) + state.sum(1)

    def calc_loss(self, experience):
        loss = super().calc_loss(experience)
        scale = self.temperature.exp() * global_mean(experience.info.entropy)
        return loss._replace(loss=loss.loss * scale, mask=experience.observation[..., 0] > 0)


class Handicapped(gymnasium.RewardWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.factor = np.random.rand()

    def reward(self, reward):
        return reward * self.factor


@pytest.mark.parametrize("name", ["Reinforce", "Tempered"])
def test_a_users_own_algorithm_and_environment_get_it_too(name):
    def run(folder):
        known = runpy.run_path(ROOT / "examples/own_algorithm.py") | {"Tempered": Tempered}
        train_with(known[name], folder, [Handicapped])

    run("alone")
    in_workers(partial(run, "run"), 3)
    assert_same_bits("run", "alone")
    if name == "Tempered":
        assert weights("run")["unused"].tolist() == [1, 1]
        assert all((weights("run")[key] != 1).all() for key in ("start", "temperature"))


class Summing(ActorCriticAlgorithm):
    """Takes sums that are long enough for torch to split them among its threads."""

    def __init__(self, *spaces):
        super().__init__(*spaces)
        self.register_buffer("terms", torch.randn(16, 100_000))
        self.register_buffer("sums", torch.zeros(16))

    def calc_loss(self, experience):
        loss = super().calc_loss(experience)
        return loss._replace(loss=loss.loss * sum(row.sum() ** 2 for row in self.terms))

    def after_update(self):
        self.sums += torch.stack([row.sum() for row in self.terms])


def test_the_number_of_threads_changes_no_bit():
    for threads in (1, 2):
        config = TrainerConfig(algorithm_ctor=Summing, num_iterations=4, exact_blocks=2)
        environment = create_environment("CartPole-v1", 4)
        train(config, environment, f"run-{threads}", device="cpu", threads_per_worker=threads)
    assert_same_bits("run-2", "run-1")


def test_the_noise_scale_is_found_from_the_blocks():
    in_workers(partial(train_slope, summarize_noise_scale=True, exact_blocks=3), 2)
    assert metrics("run")[-1]["gradient_noise_scale"] == pytest.approx(16, rel=0.15)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"exact_blocks": 8}, "8 blocks for 7 environments"),
        ({"exact_blocks": -1}, "at least 0"),
        ({"workers": 5}, "5 workers for 4 blocks"),
        ({"max_unrolls_per_update": 2}, "from measured times"),
        ({"partition_optimizer": True, "reduce_scatter_gradients": True}, "cannot be exact"),
    ],
)
def test_what_cannot_be_exact_is_refused_before_there_is_a_folder(settings, message):
    with pytest.raises(InputError, match=message):
        train_with(**settings)
    assert not Path("run").exists()


def doing(action):
    class Doing(ActorCriticAlgorithm):
        calls = 0

        def __init__(self, *spaces):
            super().__init__(*spaces)
            self.helper = SimpleNamespace(visits=np.zeros(3))

        def calc_loss(self, experience):
            action(self, experience)
            return super().calc_loss(experience)

    return Doing


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda *_: torch.rand(1), InputError, "global generator of torch"),
        (lambda self, _: setattr(self, "calls", self.calls + 1), InputError, "changes calls"),
        (lambda self, _: np.add.at(self.helper.visits, 1, 1), InputError, "changes helper"),
        (
            lambda _, batch: batch.done.shape[1] == 1 and global_mean(batch.reward),
            InputError,
            "One block came to the end while another came to a mean",
        ),
        (lambda _, batch: 1 / (batch.done.shape[1] - 1), TrainingError, "ZeroDivisionError"),
        (
            lambda _, batch: batch.info.advantage[:, 1:].fill_(torch.nan),
            TrainingError,
            "loss/policy",
        ),
    ],
)
def test_what_goes_wrong_in_a_block_ends_the_run(action, error, message):
    with pytest.raises(error, match=message):
        train_with(doing(action))


class NeverRepeats(gymnasium.ObservationWrapper):
    def observation(self, observation):
        return observation + np.random.default_rng().normal(0, 0.01, 4).astype(np.float32)


def test_episodes_that_cannot_be_brought_back_are_refused_on_every_worker():
    run = partial(train_with, wrappers=[NeverRepeats])
    run(num_iterations=20)
    for error in outcomes(partial(run, num_iterations=21), 2):
        assert isinstance(error, InputError)
        assert "cannot go on exactly" in str(error)


class DrawsItsLevel(gymnasium.Wrapper):
    level = None

    def reset(self, **arguments):
        self.level = self.level or np.random.rand()
        return super().reset(**arguments)


def test_a_global_draw_in_the_first_reset_is_the_same_on_other_workers():
    class Paying(DrawsItsLevel):
        def step(self, action):
            observation, reward, *rest = self.env.step(action)
            return observation, reward * self.level, *rest

    train_with(folder="alone", wrappers=[Paying])
    in_workers(partial(train_with, wrappers=[Paying]), 2)
    assert_same_bits("run", "alone")


def test_an_attribute_that_changes_after_each_update_comes_back(capsys):
    class Annealed(ActorCriticAlgorithm):
        def after_update(self):
            self.gamma *= 0.99

    run = partial(train_with, Annealed, normalize_rewards=True, summary_interval=3)
    run("unbroken")
    run(num_iterations=3)
    run()
    assert_same_bits("run", "unbroken")
    assert "warning:" not in capsys.readouterr().err
