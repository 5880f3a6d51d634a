import shutil
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch

from alf_ddp import InputError, evaluate, train
from alf_ddp.environments import create_environment
from alf_ddp.environments.backends.batched import open_environment
from alf_ddp.training.reporting import evaluation
from examples.batched_environment import Pucks
from tests.commands import ROOT, TRAIN, assert_same_run, gin_flags, metrics, run, train_here
from tests.simulated_device import DEVICE, simulated_device

EXAMPLE = ROOT / "examples/batched_environment.gin"


class Clocks(Pucks):
    """Slot `i` counts up, and its episodes end at `i + 2`. All results share their memory."""

    def reset(self, *, seed, options):
        self.now = torch.zeros(self.num_envs, 2)
        return self.now, {}

    def step(self, action):
        self.action = action
        self.now += 1
        final, ended = self.now.clone(), self.now[:, 0] == torch.arange(self.num_envs) + 2
        self.now[ended] = 0
        info = {"final_obs": final, "size": final[:, 0]} if self.steps else {}
        return self.now, final[:, 0], torch.zeros_like(ended), ended, info


def clocks(says_how_it_ended=True, **options):
    settings = {"env_load_fn": Clocks, "env_kwargs": {"steps": says_how_it_ended}} | options
    recipe = create_environment(None, 5, batched=True, **settings)
    environment = open_environment(recipe, 0, range(3, 5))
    environment.reset()
    return environment


def test_steps_and_episodes_by_hand():
    environment = clocks(reward_clip=2, reward_scale=0.5, info_keys=["size"])
    steps = [environment.step(torch.full((2, 2), 9.0)) for _ in range(4)]
    assert environment._simulators[0].layers[0].action.tolist() == [[1, 1], [1, 1]]
    assert [x.observation[:, 0].tolist() for x in steps] == [[1, 1], [0, 2], [1, 0], [0, 1]]
    assert [x.next_observation[:, 0].tolist() for x in steps] == [[1, 1], [2, 2], [1, 3], [2, 1]]
    assert [x.reward[1].item() for x in steps] == [0.5, 1, 1, 0.5]
    assert [x.truncated.tolist() for x in steps] == [[0, 0], [1, 0], [0, 1], [1, 0]]
    assert environment.take_episodes() == [
        (10, (3, 3.0, 2, {"size": 2.0}, None)),
        (15, (4, 6.0, 3, {"size": 3.0}, None)),
        (20, (3, 3.0, 2, {"size": 2.0}, None)),
    ]


def test_without_a_final_observation_the_one_before_stands_in():
    environment = clocks(says_how_it_ended=False)
    steps = [environment.step(torch.zeros(2, 2)) for _ in range(2)]
    assert steps[1].next_observation[:, 0].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda **_: gymnasium.make("CartPole-v1"), "needs a vector environment"),
        (lambda **_: gymnasium.make_vec("CartPole-v1", 2), "SAME_STEP"),
        (
            lambda **_: gymnasium.make_vec(
                "CartPole-v1", 1, "sync", {"autoreset_mode": "SameStep"}
            ),
            "must return tensors",
        ),
    ],
)
def test_what_is_not_a_batched_environment_is_refused(make, cause):
    with pytest.raises(InputError, match=cause):
        clocks(env_load_fn=make)


class Shuffled(Pucks):
    def __init__(self, **options):
        super().__init__(**options)
        self.single_observation_space = gymnasium.spaces.Dict(
            dict.fromkeys("ab", self.single_observation_space)
        )

    def reset(self, **options):
        position, info = super().reset(**options)
        return {"b": position, "a": -position}, info


def test_dicts_come_in_the_order_of_the_space():
    assert list(clocks(env_load_fn=Shuffled).reset().observation) == ["a", "b"]


def test_an_evaluation_without_an_end_is_stopped(monkeypatch, capsys):
    monkeypatch.setattr(evaluation, "_MOST_STEPS", 5)
    flags = gin_flags(EXAMPLE, "TrainerConfig.num_iterations=1", "TrainerConfig.evaluate=True")
    assert train.main([*flags, "--root_dir=run"]) == 2
    assert "Give the batched environment a time limit" in capsys.readouterr().err


def test_the_example_learns_resumes_and_can_be_evaluated(capsys):
    flags = gin_flags(EXAMPLE, "TrainerConfig.checkpoint_interval=20")
    train_here(flags, "run")
    shutil.rmtree("run/checkpoints/000000030")
    train_here(flags, "run")
    assert metrics("run")[-1]["info/success"] > 0.9
    assert evaluate.main(["--root_dir=run"]) == 0
    assert evaluate.main(["--root_dir=run", "--video=film.gif"]) == 2
    assert "batched" in capsys.readouterr().err


def test_a_simulator_that_draws_by_slot_is_the_same_run_on_two_workers():
    settings = "TrainerConfig.dtype='float64'", "TrainerConfig.num_iterations=6"
    flags = gin_flags(EXAMPLE, *settings, "create_environment.num_parallel_environments=7")
    train_here(flags, "one")
    run(*TRAIN, *flags, "--root_dir=two", "--num_workers=2")
    assert_same_run("two", "one")


class Altered(Pucks):
    """`alter` changes the results of its third step, as a list."""

    def __init__(self, alter, metadata=None, **options):
        super().__init__(**options, steps=3)
        self.alter, self.count = alter, 0
        self.metadata = self.metadata if metadata is None else metadata

    def step(self, action):
        self.count += 1
        results = list(super().step(action))
        if self.count == 3:
            self.alter(results)
        return results


def altered(alter, device="cpu", **env_kwargs):
    factory = partial(Altered, alter, **env_kwargs)
    recipe = create_environment(None, 5, factory, info_keys=["won"], batched=True)
    environment = open_environment(recipe, 0, range(3, 5), device)
    environment.reset()
    for _ in range(3):
        environment.step(torch.zeros(2, 2, device=device))
    return [episode for _, episode in environment.take_episodes()]


@pytest.mark.parametrize(
    ("info", "reported"),
    [
        ({"won": torch.zeros(2), "final_info": {"won": torch.ones(2)}}, [{"won": 1}] * 2),
        ({"final_info": {"won": np.ones(2), "_won": np.array([True, False])}}, [{"won": 1}, {}]),
        ({"won": "yes"}, [{}, {}]),
        ({"won": None}, [{}, {}]),
    ],
)
def test_an_ending_is_read_from_final_info_and_what_is_no_number_is_left_out(info, reported):
    assert [x.info for x in altered(lambda results: results[4].update(info))] == reported


def test_a_column_of_rewards_is_as_a_vector():
    assert altered(lambda x: x.__setitem__(1, x[1][:, None])) == altered(id)


@pytest.mark.parametrize(
    ("alter", "words"),
    [
        (lambda x: x[0][1].fill_(torch.nan), "slot 4, at step 3 .*observation is not finite.*nan"),
        (lambda x: x[4]["final_obs"][1].fill_(torch.inf), "slot 4, at step 3 .*not finite.*inf"),
        (lambda x: x[1][0].fill_(torch.nan), "slot 3, at step 3 .*reward.*nan"),
        (lambda x: x.__setitem__(0, torch.zeros(2, 3)), r"step 3 .*\(2, 3\).*\(2,\)"),
        (lambda x: x.pop(), "terminated, truncated"),
    ],
)
def test_what_cannot_be_right_is_refused_as_in_any_back_end(alter, words):
    with pytest.raises(InputError, match=words):
        altered(alter)


def test_on_a_device_that_comes_with_the_episodes_since_no_step_waits():
    with simulated_device(), pytest.raises(InputError, match=r"slot 4, at step 3 .*not finite"):
        altered(lambda x: x[0][1].fill_(torch.nan), DEVICE)


def test_without_an_autoreset_mode_only_a_final_observation_shows_the_same_step():
    assert altered(id, metadata={}) == altered(id)
    with pytest.raises(InputError, match=r"states no autoreset_mode.*SAME_STEP"):
        altered(lambda results: results[4].clear(), metadata={})
