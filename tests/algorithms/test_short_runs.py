"""One short run of each algorithm from its bundled file, so that `make check` trains them all."""

import math

import pytest
import torch

from alf_ddp import load_policy
from tests.commands import metrics, train_gin, weights


@pytest.mark.parametrize(
    "name", ["ac_cartpole", "ppo_pendulum", "dqn_cartpole", "sac_pendulum", "td3_pendulum"]
)
def test_a_short_run_learns_resumes_and_is_evaluated(name):
    def train(iterations):
        settings = f"num_iterations={iterations}", "initial_collect_steps=0", "unroll_length=8"
        train_gin("run", f"{name}.gin", *(f"TrainerConfig.{each}" for each in settings))
        return weights("run")

    before, after = train(1), train(2)
    assert [row["iteration"] for row in metrics("run")] == [1, 2]
    assert math.isfinite(metrics("run")[-1]["loss"])
    trained = [key for key in before if key.endswith("weight") and "target" not in key]
    assert not any(torch.equal(before[key], after[key]) for key in trained)
    assert math.isfinite(load_policy("run").evaluate(num_episodes=1).mean)
