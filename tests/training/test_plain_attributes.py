"""What environments, algorithms and callbacks keep in plain attributes outlives a restart."""

import enum
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch

from alf_ddp import load_policy
from alf_ddp.algorithms import DqnAlgorithm, PPOAlgorithm
from alf_ddp.environments import create_environment
from alf_ddp.environments.backends.replayable import Slot
from alf_ddp.training import Callback
from tests.commands import assert_same_run, metrics, weights
from tests.environments.test_wrapper_state import resumed
from tests.toys import Toy, toys, train_briefly
from tests.workers import with_quick_spawning


class Level(enum.IntEnum):
    EASY, HARD = 0, 10


class Hardening(Toy):
    """Each of its memories changes the reward that ends an episode."""

    def __init__(self):
        super().__init__()
        self.games, self.level, self.mood, self.seen = 0, Level.EASY, "calm", set()

    def reset(self, **arguments):
        self.games += 1
        if self.games == 2:
            self.level, self.mood = Level.HARD, "very angry"
        return super().reset(**arguments)

    def step(self, action):
        observation, reward, ended, *rest = super().step(action)
        self.seen.add(round(float(observation[0]), 1))
        reward += ended * (self.games + self.level + len(self.mood) + len(self.seen))
        return observation, reward, ended, *rest


class Visits(gymnasium.Wrapper):
    """A bonus from a table that is too large to copy before every episode."""

    def __init__(self, env):
        super().__init__(env)
        self.counts = np.zeros(50_000)

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        self.counts[action] += 1
        return observation, reward + self.counts[action] ** -0.5, *rest


@pytest.mark.parametrize(
    ("workers", "options"),
    [(1, {}), (2, {}), (1, {"slots_per_process": 2}), (1, {"wrappers": [Visits]})],
)
def test_an_environment_that_remembers_earlier_episodes_resumes_exactly(workers, options, capsys):
    resumed(create_environment(None, 3, Hardening, **options), workers, exact_blocks=2)
    assert_same_run("run", "whole", weights_tolerance=0)
    assert "warning" not in capsys.readouterr().err


class Decaying(DqnAlgorithm):
    def after_update(self):
        super().after_update()
        self.epsilon_greedy *= 0.9
        if self.num_updates == 3:
            self.q.body.requires_grad_(False)


@pytest.mark.parametrize("workers", [1, 2])
def test_an_algorithms_attributes_and_frozen_parameters_come_back(workers):
    ctor = partial(Decaying, epsilon_greedy=1.0)
    resumed(toys(), workers, ctor=ctor, exact_blocks=2, summary_interval=1)
    assert_same_run("run", "whole", weights_tolerance=0)
    epsilons = [row["epsilon"] for row in metrics("run")]
    assert epsilons == pytest.approx([0.9 ** (4 * iteration) for iteration in range(4)])


def test_a_loaded_policy_has_the_attributes_that_training_left():
    train_briefly(toys(), ctor=Decaying)
    policy = load_policy("run", algorithm_ctor=Decaying, environment=toys())
    assert policy.algorithm.epsilon_greedy == pytest.approx(0.1 * 0.9**8)


def test_a_new_first_value_of_a_changing_attribute_is_taken_at_a_resume():
    train_briefly(toys(), ctor=partial(Decaying, epsilon_greedy=1.0))
    ctor, flags = partial(Decaying, epsilon_greedy=0.75), {"allow_config_change": True}
    train_briefly(toys(), ctor=ctor, flags=flags, num_iterations=3)
    assert metrics("run")[-1]["epsilon"] == 0.75


class Freezing(Callback):
    """It has no `state_dict`."""

    def __init__(self):
        self.iterations = []

    def on_iteration(self, run):
        self.iterations.append(run.iteration)
        if run.iteration == 1:
            run.algorithm.actor.requires_grad_(False)


def test_a_callback_needs_no_state_dict_and_what_it_has_frozen_stays_frozen():
    train_briefly(toys(), callbacks=[Freezing()])
    before, callback = weights("run"), Freezing()
    train_briefly(toys(), callbacks=[callback], num_iterations=4)
    assert callback.iterations == [1, 2, 3, 4]
    moved = {k.split(".")[0] for k, x in weights("run").items() if not torch.equal(x, before[k])}
    assert moved == {"critic"}


def test_the_callers_callback_gets_the_attributes_of_its_copy_in_a_worker():
    def train_in_parts():
        callback, seen = Freezing(), []
        for limit in (2, 3):
            train_briefly(
                toys(), flags={"max_restarts": 1}, callbacks=[callback], num_iterations=limit
            )
            seen.append(list(callback.iterations))
        return seen

    assert with_quick_spawning(train_in_parts, processes=2) == [[1, 2], [1, 2, 3]]


def test_a_simulator_that_the_first_reset_starts_is_not_given_its_old_port():
    ports = iter(range(5000, 6000))

    class Connecting(Toy):
        port = None

        def reset(self, **arguments):
            if self.port is None:
                self.port = next(ports)
                self.is_own = lambda port=self.port: self.port == port
            return super().reset(**arguments)

        def step(self, action):
            assert self.is_own()
            return super().step(action)

    resumed(create_environment(None, 2, Connecting), ctor=PPOAlgorithm)
    assert_same_run("run", "whole", 0)
    assert "WARNING" not in Path("run/logs/worker-0.log").read_text()


def test_a_checkpoint_that_holds_only_a_curriculums_calls_keeps_its_level(monkeypatch):
    """The first releases saved no attributes of the environment itself."""
    lengths, whole_state = [], Slot.state_dict

    class Pole(gymnasium.Wrapper):
        def set_length(self, length):
            self.unwrapped.length = length

        def step(self, action):
            lengths.append(self.unwrapped.length)
            return self.env.step(action)

    class Lengthening(Callback):
        def on_iteration(self, run):
            if run.iteration == 1:
                run.call_environments("set_length", 2.0)

    def as_released(slot):
        state = whole_state(slot)
        return {key: state[key] for key in ("first_reset", "actions", "check", "calls")}

    recipe = create_environment(
        "CartPole-v1", 2, env_kwargs={"max_episode_steps": 4}, wrappers=[Pole]
    )
    with monkeypatch.context() as patch:
        patch.setattr(Slot, "state_dict", as_released)
        train_briefly(recipe, callbacks=[Lengthening()], num_iterations=3)
    train_briefly(recipe, callbacks=[Lengthening()], num_iterations=4)
    assert lengths[-12:] == [2.0] * 12
