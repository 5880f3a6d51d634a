"""The metrics that show how learning goes, and the messages when it goes badly."""

import math
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from alf_ddp.algorithms import (
    SGD,
    ActorCriticAlgorithm,
    Adam,
    DqnAlgorithm,
    PPOAlgorithm,
    PPOLoss,
    SacAlgorithm,
)
from alf_ddp.environments import create_environment
from tests.commands import metrics
from tests.toys import bandits, interval, joined, noting_batches, toys, train_briefly

MESSAGES = "entropy has collapsed", "critic is diverging", "KL stays far above"


def warnings_of(folder):
    lines = Path(folder, "logs/worker-0.log").read_text().splitlines()
    return [line for line in lines if any(message in line for message in MESSAGES)]


def test_the_critics_metrics_are_those_of_all_rows_since_the_last_summary():
    noting, batches = noting_batches(DqnAlgorithm)
    train_briefly(toys(), ctor=noting, exact_blocks=3, mini_batch_size=7)
    value, reward = joined(batches, lambda x: x.info[0]), joined(batches, lambda x: x.reward)
    target = reward + joined(batches, lambda x: x.discount * x.info[1])
    expected = {
        "q_value": value.mean(),
        "td_error": math.sqrt(np.mean((target - value) ** 2)),
        "explained_variance": 1 - (target - value).var() / target.var(),
        "reward_size": math.sqrt(np.mean(reward**2)),
    }
    (row,) = metrics("run")
    assert {name: row[name] for name in expected} == pytest.approx(expected, abs=1e-5)
    assert not any(name.startswith("moments") for name in row)


def test_constant_targets_have_no_explained_variance():
    train_briefly(bandits(lambda *_: 0.3), ctor=DqnAlgorithm)
    assert metrics("run")[-1]["explained_variance"] is None


@pytest.mark.parametrize("kind", [ActorCriticAlgorithm, PPOAlgorithm, SacAlgorithm])
def test_tensorboard_has_them_against_environment_steps(kind):
    ctor = partial(kind, optimizer=Adam(lr=0))
    train_briefly(
        bandits(lambda action, _: action[0], interval(-2, 2)), ctor=ctor, summary_interval=1
    )
    board = EventAccumulator("run/tensorboard").Reload()
    is_sac = kind is SacAlgorithm
    tags = ["q_value", "gradient_norm/actor"] if is_sac else ["value", "gradient_norm"]
    for tag in (*tags, "explained_variance", "td_error", "policy_std"):
        assert [event.step for event in board.Scalars(tag)] == [24, 48]
    # It starts at half of the box's half-width; for SAC that is before its tanh.
    assert board.Scalars("policy_std")[0].value == pytest.approx(0.5 if is_sac else 1)


CARTPOLE = create_environment("CartPole-v1", 4)
STEPS = {"unroll_length": 32, "num_iterations": 20, "summary_interval": 2, "record_steps": True}


def test_a_collapsed_entropy_is_reported_once(capsys):
    train_briefly(CARTPOLE, ctor=partial(ActorCriticAlgorithm, optimizer=Adam(lr=0.1)), **STEPS)
    (warning,) = warnings_of("run")
    assert "entropy has collapsed" in warning
    assert "ActorCriticLoss.entropy_regularization" in warning
    assert capsys.readouterr().err.count("entropy has collapsed") == 1


def test_a_policy_that_has_solved_its_task_may_have_no_entropy():
    ctor = partial(ActorCriticAlgorithm, optimizer=Adam(lr=0.02))
    train_briefly(bandits(lambda action, _: action), ctor=ctor, **STEPS)
    assert metrics("run")[-1]["loss/entropy"] < 0.01
    assert not warnings_of("run")
    train_briefly(bandits(lambda action, _: action), "tuned", ctor, {"init_from": "run"}, **STEPS)
    assert not warnings_of("tuned")


def test_sacs_deviation_is_not_measured_against_a_wide_box():
    train_briefly(bandits(actions=interval(-100, 100)), ctor=SacAlgorithm, num_iterations=4)
    assert not warnings_of("run")


def test_a_diverging_critic_is_reported_once():
    ctor = partial(DqnAlgorithm, gamma=0.9, target_update_period=1, optimizer=SGD(lr=0.5))
    train_briefly(CARTPOLE, ctor=ctor, **STEPS | {"num_iterations": 6, "summary_interval": 1})
    (warning,) = warnings_of("run")
    assert "critic is diverging" in warning
    assert "DqnAlgorithm.target_update_period" in warning


def test_large_values_are_no_divergence_if_the_rewards_are_large():
    ctor = partial(DqnAlgorithm, gamma=0.5, huber_delta=None, optimizer=Adam(lr=0.05))
    train_briefly(bandits(lambda *_: 1e4), ctor=ctor, **STEPS)
    assert metrics("run")[-1]["q_value"] > 1000
    assert not warnings_of("run")


def test_a_kl_that_stays_high_is_reported_once():
    loss = PPOLoss(importance_ratio_clipping=1000)
    ctor = partial(PPOAlgorithm, loss=loss, optimizer=Adam(lr=0.01))
    recipe = toys(interval(-1, 1, 16), interval(-1, 1, 8), slots=4)
    train_briefly(recipe, ctor=ctor, num_updates_per_train_iter=10, **STEPS)
    (warning,) = [each for each in warnings_of("run") if "KL" in each]
    assert "PPOAlgorithm.adaptive_kl" in warning
