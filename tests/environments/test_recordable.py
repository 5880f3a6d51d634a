"""An environment in tensors that is marked @recordable steps within the policy's recording."""

from collections import deque
from dataclasses import dataclass
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from torch import nn

from alf_ddp import InputError, recordable
from alf_ddp.algorithms import PPOAlgorithm
from alf_ddp.environments import TensorCartPole, TensorPendulum, create_environment, slot_noise
from alf_ddp.environments.backends.batched import open_environment
from alf_ddp.recording.backends.native import queue
from alf_ddp.training import TrainerConfig, train
from examples.batched_environment import Pucks
from tests.commands import (
    assert_same_run,
    counting_calls,
    episodes,
    execution,
    gin_flags,
    train_here,
)
from tests.engines import learner_of, start_engine
from tests.training.test_equivalence import EPOCHS, EXACT, REPLAY
from tests.training.test_exact import assert_same_bits
from tests.training.test_resume import kill
from tests.workers import in_workers


def recipe_of(kind, slots=5, **options):
    return create_environment(None, slots, kind, options, batched=True)


@pytest.mark.parametrize(
    ("kind", "name"), [(TensorCartPole, "CartPole-v1"), (TensorPendulum, "Pendulum-v1")]
)
def test_each_step_of_the_bundled_tasks_is_gymnasiums(kind, name):
    environment, theirs = open_environment(recipe_of(kind, 3), 0, range(3)), gymnasium.make(name)
    (ours,) = environment.recordable_simulators
    assert ours.single_observation_space == theirs.observation_space
    assert ours.single_action_space == theirs.action_space
    assert ours.max_episode_steps == theirs.spec.max_episode_steps
    environment.reset()
    theirs.action_space.seed(0)
    for _ in range(210):
        states = ours.state.double().numpy().copy()
        actions = np.array([theirs.action_space.sample() for _ in states])
        step = environment.step(torch.from_numpy(actions))
        for row, (state, action) in enumerate(zip(states, actions, strict=True)):
            theirs.reset(seed=0)
            theirs.unwrapped.state = state
            observation, reward, terminated, *_ = theirs.step(action)
            np.testing.assert_allclose(step.next_observation[row], observation, atol=1e-5)
            assert step.reward[row].item() == pytest.approx(reward, abs=1e-4)
            assert step.terminated[row] == terminated
    lengths = [episode.length for _, episode in environment.take_episodes()]
    assert lengths == [200] * 3 if kind is TensorPendulum else len(lengths) > 10


@pytest.mark.parametrize(
    ("kind", "limits"), [(TensorCartPole, [0.05] * 4), (TensorPendulum, [np.pi, 1])]
)
def test_the_bundled_tasks_start_uniformly_within_gymnasiums_limits(kind, limits):
    environment = open_environment(recipe_of(kind, 4000), 0, range(4000))
    environment.reset()
    starts = environment.recordable_simulators[0].state.numpy() / limits
    quartiles = np.quantile(starts, [0, 0.25, 0.5, 0.75, 1], axis=0).T
    np.testing.assert_allclose(quartiles, [[-1, -0.5, 0, 0.5, 1]] * len(limits), atol=0.06)
    assert np.abs(starts).max() <= 1


IN_TENSORS = "create_environment.env_name=None", "create_environment.batched=True"
CART_POLE = *IN_TENSORS, "create_environment.env_load_fn=@TensorCartPole"
PENDULUM = *IN_TENSORS, "create_environment.env_load_fn=@TensorPendulum"
FLAGS = {
    "ppo": gin_flags("ppo_pendulum_tensors.gin", *EPOCHS),
    "ppo-lstm": gin_flags(
        "ppo_cartpole_tensors.gin",
        *EPOCHS,
        "ActorDistributionNetwork.lstm_hidden_size=4",
        "TrainerConfig.mini_batch_length=2",
    ),
    "ac": gin_flags("ac_cartpole.gin", *EXACT, *CART_POLE, "TrainerConfig.num_iterations=5"),
    "sac": gin_flags("sac_pendulum.gin", *REPLAY, *PENDULUM),
}


def flags(name, *settings):
    return FLAGS[name] + gin_flags("", *(f"TrainerConfig.{each}" for each in settings))[2:]


@pytest.mark.parametrize("name", FLAGS)
def test_the_recorded_unroll_is_pythons(name):
    train_here(flags(name), "native")
    train_here(flags(name, "record_steps=False"), "python")
    assert execution("native") == {"acting": "native", "learning": "native", "reason": ""}
    assert_same_run("native", "python", tolerance=1e-4)  # the tasks compute in float32


@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_a_run_killed_on_three_workers_and_resumed_on_two_has_the_bits_of_one(name):
    settings = flags(name, "dtype='float32'", "exact_blocks=3", "checkpoint_interval=2")
    train_here(settings, "alone")
    kill(partial(train_here, settings, "run"), 3, iteration=5)
    in_workers(partial(train_here, settings, "run"), 2)
    assert_same_bits("run", "alone")


def test_a_whole_unroll_is_one_native_call():
    engine = start_engine(PPOAlgorithm, recipe_of(TensorCartPole), unroll_length=40, exact_blocks=2)
    engine.iterate(0)
    with (
        learner_of(engine).running(),
        torch.no_grad(),
        counting_calls(queue._run, TensorCartPole.step) as calls,
    ):
        unroll = learner_of(engine).unroll(40)
    assert (calls["_run"], calls["step"]) == (1, 0)
    assert unroll.done.any()


@recordable
class MarkedPucks(Pucks):
    """The example, which replaces its tensors in each step, and draws from its own generators."""


@recordable
class Tangled(Pucks):
    """Its attributes begin as one tensor, hand tensors on to each other, and lie in a dict."""

    def reset(self, *, seed, options):
        self.position = self.previous = torch.zeros(self.num_envs, 2)
        self.parts = {"age": torch.zeros(1).expand(self.num_envs)}
        self.total = torch.zeros(2, self.num_envs)
        self.first_row = self.total[0]  # a view, which must go on following `total`
        return self.position, {}

    def step(self, action):
        self.total += action.T
        final = 0.5 * (self.position + self.previous) + 0.1 * slot_noise("normal", action)
        self.previous, self.position = self.position, final
        done = self.parts["age"] == 6
        self.parts["age"] = torch.where(done, 0, self.parts["age"] + 1)
        return final, self.first_row + final[:, 0], done, done, {"final_obs": final}


class PlainTangled(Tangled):
    pass


@dataclass(slots=True)
class Body:
    speed: torch.Tensor


@recordable
class Delayed(Pucks):
    """Its state is in slots and a queue. It draws a network and a wind from torch's generator."""

    def __init__(self, *arguments, gain=1.0, **options):
        super().__init__(*arguments, **options)
        self.gain, self.motor = torch.tensor(gain), nn.Sequential(nn.Linear(2, 2), nn.LeakyReLU())

    def reset(self, **arguments):
        self.body, self.wind = Body(torch.zeros(self.num_envs, 2)), torch.randn(self.num_envs, 2)
        self.actions = deque([torch.zeros(self.num_envs, 2)] * 2, maxlen=2)
        self.home = torch.ones(self.num_envs, 2)
        return self.motor(super().reset(**arguments)[0]), {}

    def step(self, action):
        self.body.speed += self.gain * self.motor(self.actions[0]) + 0.1 * self.wind
        self.actions.append(action)
        return super().step(self.body.speed.sin())

    def go_home(self, slope):
        self.left_at = self.position
        self.position, self.motor[1].negative_slope = self.home, slope


@recordable
class Viewing(Pucks):
    """It writes through a view of a tensor that it also replaces."""

    def reset(self, **arguments):
        self.state = torch.zeros(self.num_envs, 4)
        self.speed = self.state[:, 2:]
        return super().reset(**arguments)

    def step(self, action):
        self.speed += action
        self.state = 0.9 * self.state
        self.speed = self.state[:, 2:]
        return super().step(self.speed)


class PlainViewing(Viewing):
    pass


class Impatient(Pucks):
    def step(self, action):
        result = super().step(action)
        return result if result[2].any() else (*result[:4], result[4] | {"success": result[2]})


@recordable
class MarkedImpatient(Impatient):
    pass


@recordable
class Counting(Pucks):
    count = 0

    def step(self, action):
        self.count += 1
        observation, reward, *rest = super().step(action)
        return observation, reward + self.count, *rest


class PlainCounting(Counting):
    pass


def train_on(kind, folder, **settings):
    settings = {"num_iterations": 4, "exact_blocks": 0, "dtype": "float64"} | settings
    config = TrainerConfig(algorithm_ctor=PPOAlgorithm, unroll_length=5, **settings)
    train(config, recipe_of(kind, steps=7), folder, device="cpu", threads_per_worker=1)


@pytest.mark.parametrize(
    ("marked", "plain", "reason"),
    [
        (MarkedPucks, Pucks, ""),
        (Tangled, PlainTangled, ""),
        (Viewing, PlainViewing, "So the environment runs as Python"),
        (MarkedImpatient, Impatient, "MarkedImpatient.step with the policy reads a tensor's value"),
        (Counting, PlainCounting, "Counting.step with the policy changes Counting.count"),
    ],
)
def test_the_decorator_changes_no_result_of_a_users_environment(marked, plain, reason):
    train_on(marked, "marked")
    train_on(plain, "plain")
    assert_same_run("marked", "plain", tolerance=1e-4)
    found = execution("marked")
    assert found["acting"] == "native"
    assert reason in found["reason"] if reason else not found["reason"]


def test_a_call_that_replaces_a_tensor_and_changes_a_module_has_its_effect_and_no_other():
    def observations(record_steps):
        torch.manual_seed(0)
        engine = start_engine(PPOAlgorithm, recipe_of(Delayed), record_steps=record_steps)
        with learner_of(engine).running(), torch.no_grad():
            learner_of(engine).unroll(3)
            simulator = engine.environment.recordable_simulators[0]
            position = simulator.position.clone()
            engine.environment.call("go_home", (0.9,), {})
            learner_of(engine).execution.quiet.disturb()
            observation = learner_of(engine).unroll(3).observation
        assert simulator.home.unique().tolist() == [1]
        assert simulator.left_at.equal(position)
        assert learner_of(engine).execution.describe()["reason"] == "" or not record_steps
        return observation

    torch.testing.assert_close(observations(True), observations(False), rtol=0, atol=1e-5)


def test_a_setting_that_is_a_tensor_is_not_taken_from_the_checkpoint():
    first, second = (open_environment(recipe_of(Delayed, gain=x), 0, range(5)) for x in (1.0, 2.0))
    first.reset()
    first.step(torch.ones(5, 2))
    assert not second.restore(first.state_dict())[1].any()
    old, new = (each.recordable_simulators[0] for each in (first, second))
    assert (new.gain, new.body.speed.tolist()) == (2, old.body.speed.tolist())


def test_an_environment_with_a_generator_of_its_own_starts_new_episodes():
    environment = open_environment(recipe_of(MarkedPucks), 0, range(5))
    environment.recordable_simulators[0].generator = torch.Generator()
    environment.reset()
    assert environment.restore(environment.state_dict())[1].all()


@pytest.mark.parametrize("kind", [Tangled, Delayed])
def test_tensors_in_any_place_come_back_on_other_workers(kind):
    run = partial(train_on, kind, exact_blocks=2, checkpoint_interval=2)
    run("alone")
    kill(partial(run, "run"), 1, iteration=4)
    in_workers(partial(run, "run"), 2)
    assert len(episodes("run")) >= 10
    assert_same_bits("run", "alone")


@recordable
class Breaking(Pucks):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward / (self.age != 3), *rest


def test_a_bad_value_within_a_recorded_unroll_is_refused_before_it_is_learned_from():
    engine = start_engine(PPOAlgorithm, recipe_of(Breaking), unroll_length=5)
    with pytest.raises(InputError, match="at step 3 of an episode, the reward is not finite"):
        engine.iterate(0)
    assert engine.algorithm.num_updates == 0


def test_slot_noise_outside_a_run_says_where_it_works():
    with pytest.raises(InputError, match="only while alf_ddp calls"):
        slot_noise("uniform", torch.zeros(2))
