"""Each algorithm learns, briefly. benchmarks/scores.py has the full runs."""

import pytest

from tests.commands import metrics, train_gin
from tests.training.test_health import warnings_of

DIALS = "create_environment.env_name='tests.envs:Dials-v0'"
CARTPOLE = "create_environment.env_name='CartPole-v1'"
SMALL = [f"{name}Network.fc_layer_params=(64, 64)" for name in ("ActorDistribution", "Critic")]


@pytest.fixture(autouse=True)
def _no_healthy_run_is_warned_of(tmp_path):
    yield
    assert not [line for logs in tmp_path.rglob("logs") for line in warnings_of(logs.parent)]


# At random, CartPole gets 22, Pendulum -1,200, and Dials 0.83 a step. Without a memory,
# CartPole's velocities hidden, about 45 is the most.
@pytest.mark.parametrize(
    ("file", "steps", "params", "least"),
    [
        ("ac_cartpole", 30_000, [], 80),
        ("ac_cartpole", 20_000, ["create_environment.env_load_fn=@load_gym"], 50),
        ("ppo_cartpole", 10_000, [], 120),
        ("ppo_lstm_cartpole", 40_000, [], 100),
        ("dqn_cartpole", 15_000, [], 80),
        ("sac_pendulum", 4_000, [CARTPOLE], 100),
        ("sac_pendulum", 6_000, [*SMALL, "Adam.lr=3e-3"], -500),
        ("td3_pendulum", 9_000, [*SMALL, "Adam.lr=3e-3"], -500),
    ],
)
def test_a_short_run_gets_far_beyond_chance(file, steps, params, least):
    assert final_evaluation(file, steps, *params)["eval/average_return"] > least


def test_ppo_learns_multi_discrete_actions():
    last = final_evaluation("ppo_cartpole", 4_000, DIALS, "PPOAlgorithm.gamma=0")
    assert last["eval/average_return"] == pytest.approx(2 * last["eval/average_episode_length"])


def final_evaluation(file, steps, *params):
    settings = f"num_env_steps={steps}", "evaluate=True", "eval_interval=1e9"
    train_gin("run", f"{file}.gin", *(f"TrainerConfig.{each}" for each in settings), *params)
    return metrics("run")[-1]
