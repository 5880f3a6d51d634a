"""The trainer's noise scale, and updates that take several unrolls."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributions import Normal

from alf_ddp import InputError
from alf_ddp.algorithms import SGD, AlgStep, DqnAlgorithm, LossInfo, OnPolicyAlgorithm
from alf_ddp.environments import create_environment
from alf_ddp.training import TrainerConfig, train
from tests.commands import assert_same_run, metrics, train_here, weights
from tests.training.test_resume import board, flags, kill
from tests.workers import in_workers


class Slope(OnPolicyAlgorithm):
    """A step's gradient has a mean of 1 and a deviation of 4, so the noise scale is 16."""

    def __init__(self, observation_space, action_space, deviation=4):
        super().__init__(SGD(lr=0.1, gradient_clipping=deviation or None))
        self.weight, self.deviation = nn.Parameter(torch.zeros(50)), deviation

    def rollout_step(self, time_step, state):
        noise = self.sample(Normal(torch.zeros(len(time_step.reward), 50), 1))
        return AlgStep(time_step.reward.long() * 0, info=(1 + self.deviation * noise) @ self.weight)

    def calc_loss(self, experience):
        return LossInfo(experience.info)


def train_slope(algorithm=Slope, iterations=120, **settings):
    config = TrainerConfig(
        algorithm_ctor=algorithm, unroll_length=2, num_iterations=iterations, **settings
    )
    train(config, create_environment("CartPole-v1", 7), "run", device="cpu", threads_per_worker=1)


def write_sizes(base, *steps_and_unrolls):
    choices = [
        {"step": step, "batch_size": base * unrolls, "base": base, "noise_scale": 2 * base}
        for step, unrolls in steps_and_unrolls
    ]
    Path("sizes.json").write_text(json.dumps({"format_version": 1, "choices": choices}))


@pytest.mark.parametrize(("workers", "unrolls"), [(1, 1), (3, 1), (1, 2)])
def test_the_reported_noise_scale_is_within_15_percent_of_its_closed_form(workers, unrolls):
    write_sizes(14, (0, unrolls))
    growth = {"max_unrolls_per_update": 2, "batch_sizes_from": "sizes.json"} if unrolls > 1 else {}
    in_workers(partial(train_slope, summarize_noise_scale=True, **growth), workers)
    assert metrics("run")[-1]["gradient_noise_scale"] == pytest.approx(16, rel=0.15)
    assert ("gradient_noise_scale", metrics("run")[-1]["env_steps"]) in board("run")


@pytest.mark.parametrize(("name", "workers"), [("pendulum", 1), ("ppo-kl", 1), ("sac", 2)])
def test_reporting_the_noise_scale_leaves_the_bits_as_they_are(name, workers):
    in_workers(partial(train_here, flags(name), "plain"), workers)
    in_workers(partial(train_here, flags(name, "summarize_noise_scale=True"), "run"), workers)
    assert metrics("run")[-1]["gradient_noise_scale"] > 0
    torch.testing.assert_close(weights("run"), weights("plain"), rtol=0, atol=0)


def test_updates_of_several_unrolls_by_hand():
    write_sizes(14, (0, 1), (2, 4))
    growth = {"max_unrolls_per_update": 4, "batch_sizes_from": "sizes.json"}
    train_slope(partial(Slope, deviation=0), 8, **growth)
    # Rounds of 1, 1, 4 and the 2 that are left, with gains of 1, 1, 2 and 1.5.
    assert metrics("run")[-1]["updates"] == 4
    assert weights("run")["weight"].tolist() == pytest.approx([-0.55] * 50)


@pytest.mark.parametrize(("name", "base"), [("pendulum", 7 * 4), ("ppo-normalized", 11)])
def test_replayed_rounds_are_the_same_through_a_kill_on_other_workers(name, base):
    write_sizes(base, (0, 1), (2, 3))
    settings = "unroll_length=4", "max_unrolls_per_update=3", "batch_sizes_from='sizes.json'"
    run = partial(train_here, flags(name, *settings))
    run("alone")
    kill(partial(run, "run"), 2, iteration=10)  # the checkpoint due at 6 had to wait until 8
    in_workers(partial(run, "run"), 3)
    assert [s["iteration"] for s in json.loads(Path("run/run.json").read_text())["starts"]] == [
        0,
        8,
    ]
    assert_same_run("run", "alone", ignored=["gradient_noise_scale"])


def test_a_run_that_chose_its_own_sizes_can_be_replayed():
    train_slope(partial(Slope, deviation=100), max_unrolls_per_update=4)
    Path("run").rename("first")
    train_slope(partial(Slope, deviation=100), max_unrolls_per_update=4, batch_sizes_from="first")
    assert metrics("first")[-1]["updates"] < 120
    torch.testing.assert_close(weights("run"), weights("first"), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"algorithm": DqnAlgorithm, "max_unrolls_per_update": 2}, "is for on-policy"),
        ({"batch_sizes_from": "sizes.json"}, "needs TrainerConfig.max_unrolls_per_update"),
        ({"batch_sizes_from": "sizes.json", "max_unrolls_per_update": 2}, "from 14 up to 28"),
        ({"batch_sizes_from": "nowhere", "max_unrolls_per_update": 2}, "cannot be read"),
        (
            dict.fromkeys(
                ("summarize_noise_scale", "partition_optimizer", "reduce_scatter_gradients"), True
            ),
            "whole gradients",
        ),
    ],
)
def test_settings_that_cannot_work_are_refused_before_there_is_a_folder(settings, message):
    write_sizes(14, (0, 4))
    with pytest.raises(InputError, match=message):
        train_slope(**settings)
    assert not Path("run").exists()
