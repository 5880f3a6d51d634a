"""Robot simulators, through stand-ins with their interfaces."""

import sys
from collections import Counter
from functools import partial

import gin
import numpy as np
import pytest
import torch
from gymnasium import spaces

from alf_ddp import InputError, load_policy, recordable
from alf_ddp.algorithms import PPOAlgorithm
from alf_ddp.environments import TensorPendulum, create_environment, load_mjlab, slot_noise
from alf_ddp.environments.backends.batched import open_environment
from alf_ddp.training import TrainerConfig, train
from tests import robots
from tests.commands import NATIVE, assert_same_run, episodes, execution, metrics
from tests.toys import toys, train_briefly
from tests.training.test_exact import assert_same_bits
from tests.training.test_resume import kill
from tests.workers import in_workers, with_quick_spawning

WITH_LAST_OBSERVATIONS = [
    robots.MjlabLike,
    robots.RslRlWrapper,
    robots.isaac_like,
    robots.ManiSkillLike,
]


def simulator(make, slots=2, **options):
    return create_environment(None, slots, make, batched=True, **options)


def three_steps(make, **env_kwargs):
    """Each field of the time steps, as lists `[T, B]`. An observation is its `critic` group."""
    environment = open_environment(simulator(make, env_kwargs=env_kwargs), 0, range(2))
    environment.reset()
    steps = [environment.step(torch.zeros(2, 2)) for _ in range(3)]
    found = {
        name: [getattr(step, name)["critic"][:, 0].tolist() for step in steps]
        for name in ("observation", "next_observation")
    }
    for name in ("reward", "terminated", "truncated"):
        found[name] = [getattr(step, name).int().tolist() for step in steps]
    return found


@pytest.mark.parametrize("make", [*WITH_LAST_OBSERVATIONS, robots.VecEnvLike])
def test_falls_terminate_and_time_limits_show_the_true_last_observation(make):
    last = [[10, 10], [20, 20], [30, 10]]
    if make is robots.VecEnvLike:  # the observation before the last step stands in
        last = [[10, 10], [20, 10], [20, 10]]
    assert three_steps(make) == {
        "observation": [[10, 10], [20, 0], [0, 10]],
        "next_observation": last,
        "reward": [[1, 1]] * 3,
        "terminated": [[0, 0], [0, 1], [0, 0]],
        "truncated": [[0, 0], [0, 0], [1, 0]],
    }


def test_the_limit_of_a_task_with_a_finite_horizon_is_a_termination():
    steps = three_steps(robots.MjlabLike, is_finite_horizon=True)
    assert (steps["terminated"][2], steps["truncated"][2]) == ([1, 0], [0, 0])


@pytest.mark.parametrize("make", [robots.MjlabLike, robots.VecEnvLike])
def test_a_simulators_own_spaces_become_gymnasiums(make):
    environment = open_environment(simulator(make), 0, range(2))
    group = spaces.Box(-np.inf, np.inf, (1,))
    assert environment.observation_space == spaces.Dict(actor=group, critic=group)
    assert environment.action_space == spaces.Box(-np.inf, np.inf, (2,))


@pytest.mark.parametrize("make", [robots.MjlabLike, robots.RslRlWrapper])
def test_the_log_becomes_metrics_with_what_the_resets_have_added(make):
    train_briefly(simulator(make), unroll_length=3, num_iterations=1)
    logged = {key: x for key, x in metrics("run")[-1].items() if key.startswith("environment/")}
    # The stand-in's tensor is its counter, which has been reset by then where an episode ended.
    assert logged == {
        "environment/age": pytest.approx((1 + 1 + 2 + 0 + 0 + 1) / 6),
        "environment/Level/now": 7,
        "environment/resets": 1,
    }


@pytest.mark.parametrize("make", [robots.VecEnvLike, robots.ManiSkillLike])
def test_one_process_makes_one_simulator_with_all_its_environments(make):
    train_briefly(simulator(make, slots=5), unroll_length=3, num_iterations=1)
    assert robots.made() == [[5]]
    assert episodes("run")[:, -1].tolist() == [2, 3, 3, 3, 3]  # no trial has moved it on


def test_each_worker_and_each_evaluation_makes_one_in_a_process_of_its_own():
    run = partial(train_briefly, simulator(robots.isaac_like, slots=5), unroll_length=3)
    in_workers(partial(run, evaluate=True, num_eval_episodes=4), 2, spares=1)
    assert Counter(map(tuple, robots.made())) == {(3,): 1, (2,): 3}
    assert metrics("run")[-1]["eval/average_return"] == (3 + 2) / 2
    in_workers(partial(run, "plain"), 2)
    evaluation = [key for key in metrics("run")[-1] if key.startswith("eval/")]
    assert_same_run("run", "plain", tolerance=0, ignored=evaluation)


def test_the_process_that_starts_the_workers_makes_only_one_too():
    recipe = simulator(robots.VecEnvLike, slots=4)
    with_quick_spawning(partial(train_briefly, recipe, flags={"num_workers": 2}), processes=2)
    assert robots.made() == [[2]] * 3


def test_a_stored_policy_is_evaluated_on_one_simulator():
    recipe = simulator(robots.MjlabLike)
    in_workers(partial(train_briefly, recipe), 1)
    with open("run/config.gin", "a") as config:
        config.write("import tests.robots\nenv_load_fn = @robot_stand_in\n")
    gin.external_configurable(robots.MjlabLike, "robot_stand_in")
    assert load_policy("run").evaluate(2).returns == [3, 2]
    assert robots.made() == [[2], [2]]


def test_a_simulator_without_a_reset_reports_no_part_of_an_episode_after_a_resume():
    recipe = simulator(robots.VecEnvLike, slots=1)
    train_briefly(recipe, unroll_length=4, num_iterations=1)
    train_briefly(recipe, unroll_length=4, num_iterations=3)
    assert episodes("run")[:, [0, -1]].tolist() == [[3, 3], [9, 3], [12, 3]]
    assert metrics("run")[-1]["environment/score"] == 4


def test_a_factory_that_ignores_num_envs_is_refused():
    with pytest.raises(InputError, match="num_envs=2, and made 9"):
        train_briefly(simulator(lambda num_envs, device: robots.VecEnvLike(9, device)))


def test_load_mjlab_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "mjlab", None)
    with pytest.raises(InputError, match="needs the package mjlab"):
        load_mjlab("Mjlab-Cartpole-Balance", num_envs=2, device="cpu")


@recordable
class Drifting:
    """With rsl_rl's interface, and written so that it can be recorded."""

    num_actions, max_episode_length = 1, 5

    def __init__(self, num_envs, device):
        self.position = torch.zeros(num_envs, 1, device=device)
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.long, device=device)

    def get_observations(self):
        return {"actor": self.position}

    def step(self, actions):
        final = self.position + 0.1 * (actions + slot_noise("normal", like=self.position))
        done = self.episode_length_buf + 1 >= self.max_episode_length
        self.episode_length_buf = torch.where(done, 0, self.episode_length_buf + 1)
        self.position = torch.where(done[:, None], 0, final)
        extras = {"time_outs": done, "final_obs": {"actor": final}, "log": {"far": final.abs()}}
        return self.get_observations(), -final[:, 0].abs(), done, extras


STAGGERED = {
    "gymnasium": create_environment(
        "Pendulum-v1", 16, env_kwargs={"max_episode_steps": 5}, stagger_episodes=True
    ),
    "tensors": simulator(
        TensorPendulum, 16, env_kwargs={"max_episode_steps": 5}, stagger_episodes=True
    ),
    "rsl_rl": simulator(Drifting, 16, stagger_episodes=True),
}


@pytest.mark.parametrize("name", STAGGERED)
def test_staggered_episodes_end_in_all_steps_are_reported_whole_and_resume_exactly(name):
    def run(folder):
        config = TrainerConfig(
            algorithm_ctor=PPOAlgorithm, unroll_length=2, num_iterations=5, checkpoint_interval=1
        )
        train(config, STAGGERED[name], folder, device="cpu", threads_per_worker=1)

    run("alone")
    steps, lengths = episodes("alone")[:, 0], episodes("alone")[:, -1]
    assert set(lengths) == {5}
    assert len(steps) == 16
    assert set(steps / 16) <= {6, 7, 8, 9, 10}
    assert len(set(steps)) >= 4
    assert execution("alone") == NATIVE
    kill(partial(run, "run"), 1, iteration=2)  # while first episodes are still open
    in_workers(partial(run, "run"), 2)
    assert_same_bits("run", "alone")
    assert ("environment/far" in metrics("run")[-1]) == (name == "rsl_rl")


def test_staggering_needs_a_time_limit():
    with pytest.raises(InputError, match="stagger_episodes needs a time limit"):
        train_briefly(toys(options={"stagger_episodes": True}))
