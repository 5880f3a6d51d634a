"""What a script or a notebook can do, beyond the manual's examples."""

import pickle
import subprocess
import sys
from dataclasses import asdict
from functools import partial
from pathlib import Path

import gin
import pytest
import torch

from alf_ddp import InputError, load_policy, train_from_gin
from alf_ddp.algorithms import Adam, CosineSchedule, LinearSchedule, PPOAlgorithm
from alf_ddp.training import StopAtReturn
from tests.commands import assert_same_run, metrics, weights
from tests.training.test_callbacks import Calling, Ladder, go

SHORT = {"TrainerConfig.num_iterations": 2, "TrainerConfig.unroll_length": 16}

PROGRAM = """
import gin, gymnasium
from pathlib import Path
from alf_ddp import train_from_gin
from alf_ddp.algorithms import PPOAlgorithm
from alf_ddp.training import Callback

@gin.configurable
class Scaled(gymnasium.RewardWrapper):
    def __init__(self, env, factor=1):
        super().__init__(env)
        self.factor = factor

    def reward(self, reward):
        return self.factor * reward

class Mine(PPOAlgorithm):
    def train_step(self, *arguments):
        self.summarize("mine", 7)
        return super().train_step(*arguments)

class Factors(Callback):
    def on_start(self, run):
        assert run.call_environments("reward", 1) == [3] * 8

Path("mine.gin").write_text("create_environment.wrappers = [@Scaled]")
settings = {"Scaled.factor": 3, "TrainerConfig.algorithm_ctor": Mine}
settings |= {"TrainerConfig.callbacks": [Factors()], "TrainerConfig.num_iterations": 1}
files = ["ppo_cartpole.gin", "mine.gin"]
result = train_from_gin(files, settings, "run", num_workers=2, device="cpu")
assert type(result.policy.algorithm) is Mine
assert result.policy.evaluate(1).mean > 0
"""


def test_two_workers_take_the_classes_of_a_program_on_standard_input():
    done = subprocess.run([sys.executable, "-"], input=PROGRAM, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert metrics("run")[-1]["mine"] == 7


def test_calls_with_a_stated_horizon_are_one_run():
    ctor = partial(PPOAlgorithm, optimizer=Adam(lr=LinearSchedule(0.01)))
    run = partial(go, algorithm_ctor=ctor, num_iterations=0)
    run("whole", num_env_steps=110)
    parts = [run("parts", num_env_steps=n, schedule_env_steps=110) for n in (40, 80, 110)]
    assert_same_run("parts", "whole", tolerance=0)
    assert "WARNING" not in Path("parts/logs/worker-0.log").read_text()
    assert parts[1].policy.algorithm.state_dict().keys() == weights("parts").keys()
    first, last = (next(each.policy.algorithm.parameters()) for each in parts[1:])
    assert not first.equal(last)
    with pytest.raises(InputError, match="no checkpoint of iteration 2"):
        _ = parts[0].policy


def test_a_result_has_the_policy_of_classes_that_gin_cannot_name_and_still_pickles():
    result = go("run", Calling(), algorithm_ctor=lambda *spaces: PPOAlgorithm(*spaces))
    torch.testing.assert_close(dict(result.policy.algorithm.state_dict()), weights("run"))
    assert result.policy.evaluate(2).lengths[0] >= 4
    assert pickle.loads(pickle.dumps(result)) == result
    assert asdict(result)["iterations"] == 6


def test_a_run_with_a_callback_from_python_loads_without_it():
    train_from_gin("ac_cartpole.gin", SHORT | {"TrainerConfig.callbacks": [Calling()]}, "run")
    assert load_policy("run").evaluate(1).mean > 0


def test_objects_among_the_overrides_are_in_the_config_which_repeats_the_run():
    gin.bind_parameter("Adam.eps", 0.5)  # the caller's own
    objects = {"Adam.lr": CosineSchedule(0.01), "TrainerConfig.callbacks": [StopAtReturn(1e3)]}
    result = train_from_gin("ac_cartpole.gin", SHORT | objects, "run")
    assert gin.query_parameter("Adam.eps") == 0.5
    assert "Adam.eps = 0.5" not in Path("run/config.gin").read_text()
    assert metrics("run")[-1]["learning_rate"] == pytest.approx((0.01 + 0.005) / 2)
    train_from_gin(result.root_dir / "config.gin", root_dir="again")
    assert_same_run("again", "run", tolerance=0)
    with pytest.raises(InputError, match=r"CosineSchedule\.start from 0\.01 to 0\.02"):
        train_from_gin("ac_cartpole.gin", SHORT | {"Adam.lr": CosineSchedule(0.02)}, "run")


@pytest.mark.parametrize(
    ("arguments", "options", "words"),
    [
        (({"Adam.lrr": 1},), {}, "Did you mean lr"),
        (({"create_environment.env_load_f": Ladder},), {}, "Did you mean env_load_fn"),
        (({"num_env_steps": 1},), {}, "TrainerConfig.num_env_steps"),
        (([1],), {}, "must be a dict"),
        (("folder",), {}, "as root_dir="),
        ((["TrainerConfig.callbacks = [@StopAtReturn()]"],), {}, "StopAtReturn.threshold has no"),
        ((), {"num_worker": 2}, "Did you mean num_workers"),
        ((), {"seeds": 5}, "a list of numbers"),
    ],
)
def test_bad_arguments_are_refused(arguments, options, words):
    with pytest.raises(InputError, match=words):
        train_from_gin("ac_cartpole.gin", *arguments, **options)
