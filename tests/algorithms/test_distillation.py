"""A student learns from a stored run's policy."""

import math
import shutil
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

from alf_ddp import InputError, StoredPolicy, load_policy
from alf_ddp.algorithms import (
    Adam,
    DistillationAlgorithm,
    Experience,
    PPOAlgorithm,
    RandomNetworkDistillation,
)
from alf_ddp.environments import create_environment
from alf_ddp.networks import ActorDistributionNetwork
from tests.commands import NATIVE, execution, metrics, weights
from tests.simulated_device import simulated_device
from tests.toys import VECTOR, interval, toys, train_briefly
from tests.training.test_exact import assert_same_bits
from tests.training.test_resume import kill
from tests.workers import in_workers

# Far from 0 and from a deviation of 1, so that it matters who normalizes with which statistics.
GROUPS = spaces.Dict(actor=VECTOR, critic=interval(20, 90, 3))
ACTIONS = interval(-2, 2, 2)


def reading(key, **options):
    return partial(ActorDistributionNetwork, observation_keys=[key], **options)


def train_teacher(folder, recipe, seed=0, **options):
    actor = reading("critic", **options)
    ctor = partial(PPOAlgorithm, actor_network_ctor=actor, optimizer=Adam(lr=0.01))
    train_briefly(recipe, folder, ctor, normalize_observations=True, random_seed=seed)


def student(teacher="teacher", kind=DistillationAlgorithm, **options):
    return partial(
        kind, teacher=StoredPolicy(teacher), actor_network_ctor=reading("actor", **options)
    )


@pytest.fixture(scope="module")
def recurrent_teacher(tmp_path_factory):
    folder = tmp_path_factory.mktemp("teacher")
    train_teacher(folder, toys(GROUPS, ACTIONS), gru_hidden_size=4)
    return folder


def test_the_losses_are_the_squared_error_and_the_cross_entropy():
    def loss(actions, target):
        algorithm = DistillationAlgorithm(VECTOR, actions, StoredPolicy("unused"))
        for parameter in algorithm.parameters():  # so the mean is 0, or the policy uniform
            parameter.detach().zero_()
        batch = Experience(torch.ones(1, 4), *[None] * 4, info=torch.tensor([target]))
        return algorithm.train_step(batch, ()).info.item()

    assert loss(ACTIONS, [1.0, -2.0]) == pytest.approx((1 + 4) / 2)
    assert loss(spaces.Discrete(5), 3) == pytest.approx(math.log(5))


def test_the_targets_are_the_teachers_own_actions_on_the_raw_observations(recurrent_teacher):
    seen, targets = [], []

    class Noting(DistillationAlgorithm):
        def rollout_step(self, time_step, state):
            step = super().rollout_step(time_step, state)
            targets.append(step.info[0].numpy().copy())
            return step

    def note(observation, step):
        seen.append((observation, step))
        return observation

    recipe = toys(GROUPS, ACTIONS, slots=1, observation=note)
    train_briefly(recipe, ctor=student(recurrent_teacher, Noting), normalize_observations=True)
    acted_on = [each for each in seen if each[1] < 5][-13:-1]
    teacher, expected, state = load_policy(recurrent_teacher), [], None
    for observation, step in acted_on:
        action, state = teacher.act(observation, state if step else None)
        expected.append(action)
    assert np.std(expected, axis=0).min() > 0.01
    np.testing.assert_allclose(targets, expected, atol=1e-6)


@pytest.mark.parametrize("options", [{}, {"lstm_hidden_size": 4}], ids=["plain", "recurrent"])
def test_it_is_native_and_has_the_same_bits_through_a_kill_on_other_workers(
    recurrent_teacher, options
):
    run = partial(
        train_briefly,
        toys(GROUPS, ACTIONS, slots=4),
        ctor=student(recurrent_teacher, **options),
        normalize_observations=True,
        record_steps=True,
        unroll_length=3,
        num_iterations=6,
        checkpoint_interval=2,
    )
    run("alone")
    kill(partial(run, "run"), 1, iteration=3)
    in_workers(partial(run, "run"), 2)
    assert_same_bits("run", "alone")
    assert execution("run") == NATIVE


def test_a_student_on_the_device_learns_what_one_on_the_cpu_does(recurrent_teacher):
    ctor = student(recurrent_teacher)
    run = partial(train_briefly, toys(GROUPS, ACTIONS), ctor=ctor, dtype="float64")
    run("cpu", record_steps=True)
    with simulated_device():
        run("device", record_steps=True, flags={"device": "cuda"})
    torch.testing.assert_close(weights("device"), weights("cpu"), rtol=0, atol=1e-9)


def test_a_student_learns_discrete_actions_and_needs_no_teacher_afterwards():
    recipe = create_environment("CartPole-v1", 8)
    train_briefly(recipe, "teacher", unroll_length=64, num_iterations=4, record_steps=True)
    ctor = partial(DistillationAlgorithm, teacher=StoredPolicy(Path("teacher")))
    train_briefly(recipe, ctor=ctor, unroll_length=64, num_iterations=30, record_steps=True)
    observations = np.random.default_rng(0).normal(0, 0.1, (200, 4))
    expected, _ = load_policy("teacher").act(observations)
    shutil.rmtree("teacher")

    policy = load_policy("run")
    assert 0.2 < expected.mean() < 0.8
    assert (policy.act(observations)[0] == expected).mean() > 0.9
    assert policy.act(observations, greedy=False)[0].shape == (200,)
    assert "output action" in policy.export("student.onnx")
    assert {name.partition(".")[0] for name in weights("run")} == {"actor"}


@pytest.mark.parametrize("std_type", ["log", "scalar"])
def test_ppo_goes_on_from_the_student(recurrent_teacher, std_type):
    recipe = toys(GROUPS, ACTIONS)
    train_briefly(recipe, "student", student(recurrent_teacher), normalize_observations=True)
    ctor = partial(
        PPOAlgorithm, actor_network_ctor=reading("actor", std_type=std_type), optimizer=Adam(lr=0)
    )
    start = {"init_from": "student", "init_networks": ["actor"]}
    train_briefly(recipe, ctor=ctor, flags=start, normalize_observations=True)
    actor = {name: x for name, x in weights("student").items() if name.startswith("actor")}
    del actor["actor.head.log_std"]
    torch.testing.assert_close({name: weights("run")[name] for name in actor}, actor)


def test_a_resume_refuses_a_teacher_whose_weights_have_changed():
    recipe = toys(GROUPS, ACTIONS)
    train_teacher("teacher", recipe)
    train_briefly(recipe, ctor=student())
    shutil.rmtree("teacher")
    train_teacher("teacher", recipe, seed=1)
    with pytest.raises(InputError, match="the checksum of the weights of teacher"):
        train_briefly(recipe, ctor=student(), num_iterations=3)


def test_the_environment_may_lack_what_only_the_teachers_critic_read(recurrent_teacher):
    groups = spaces.Dict(camera=VECTOR, critic=GROUPS["critic"])
    ctor = partial(student(recurrent_teacher), actor_network_ctor=reading("camera"))
    train_briefly(toys(groups, ACTIONS), ctor=ctor)
    assert metrics("run")[-1]["loss"] > 0


def test_a_teacher_with_action_masks_needs_a_student_with_them():
    masked, plain = (create_environment("Taxi", 2, action_mask=each) for each in (True, False))
    train_briefly(masked, "teacher")
    ctor = partial(DistillationAlgorithm, teacher=StoredPolicy("teacher"))
    with pytest.raises(InputError, match="action_mask = True"):
        train_briefly(plain, ctor=ctor)
    train_briefly(masked, ctor=ctor)
    assert metrics("run")[-1]["loss"] < math.log(6)


@pytest.mark.parametrize(
    ("recipe", "words"),
    [
        (toys(spaces.Dict(actor=VECTOR), ACTIONS), r"teacher reads observation\['critic'\]"),
        (toys(GROUPS, interval(-1, 1, 2)), "teacher was trained on the actions"),
    ],
)
def test_an_environment_that_does_not_fit_the_teacher_is_refused(recurrent_teacher, recipe, words):
    with pytest.raises(InputError, match=words):
        train_briefly(recipe, ctor=student(recurrent_teacher))
    assert not Path("run").exists()


def test_a_teacher_that_cannot_be_used_is_refused():
    recipe = create_environment("CartPole-v1", 2)
    with pytest.raises(InputError, match="There is no folder nowhere"):
        train_briefly(recipe, ctor=partial(DistillationAlgorithm, teacher=StoredPolicy("nowhere")))
    with pytest.raises(InputError, match="must be a StoredPolicy"):
        train_briefly(recipe, ctor=partial(DistillationAlgorithm, teacher="teacher"))
    wrappers = [gymnasium.wrappers.NormalizeObservation]
    train_briefly(create_environment("CartPole-v1", 2, wrappers=wrappers), "teacher")
    with pytest.raises(InputError, match="behind NormalizeObservation"):
        train_briefly(recipe, ctor=partial(DistillationAlgorithm, teacher=StoredPolicy("teacher")))


def test_a_reward_bonus_is_refused(recurrent_teacher):
    with pytest.raises(InputError, match="reads no rewards"):
        train_briefly(
            toys(GROUPS, ACTIONS),
            ctor=student(recurrent_teacher),
            reward_bonus=RandomNetworkDistillation,
        )
