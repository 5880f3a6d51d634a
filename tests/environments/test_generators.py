"""One seed gives one run, wherever an environment or a wrapper takes its random numbers from."""

import random
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

from alf_ddp.environments import create_environment
from tests.commands import assert_same_run, episodes
from tests.environments.test_wrapper_state import resumed
from tests.toys import train_briefly
from tests.workers import in_workers

SOURCES = {
    "np_random": lambda env: env.np_random.random(),
    "a space of the class": lambda env: float(env.observation_space.sample()[0]),
    "a space of its own": lambda env: float(env.noise.sample()["size"]),
    "numpy": lambda _: np.random.normal(),
    "random": lambda _: random.gauss(),
    "torch": lambda _: torch.rand(()).item(),
}


class Careless(gymnasium.Env):
    """Pays what it draws, from its constructor on, and makes no use of the seed of `reset`."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Discrete(2)

    def __init__(self, sources):
        self.noise, self._sources = spaces.Dict(size=spaces.Box(0, 1, ())), sources
        self._bonus = np.random.random() if "numpy" in sources else 0

    def _draw(self):
        return self._bonus + sum(SOURCES[source](self) for source in self._sources)

    def reset(self, *, seed=None, options=None):
        self._steps = 0
        return np.float32([self._draw()]), {}

    def step(self, action):
        self._steps += 1
        return np.float32([self._draw()]), self._draw(), self._steps == 5, False, {}


def careless(*sources, **options):
    return create_environment(None, 4, partial(Careless, sources), **options)


@pytest.mark.parametrize("source", SOURCES)
def test_a_seed_repeats_its_run_and_no_episode_repeats_another(source):
    for folder, seed in (("first", 0), ("again", 0), ("other", 1)):
        train_briefly(careless(source), folder, random_seed=seed)
    assert_same_run("again", "first", tolerance=0)
    returns = [*episodes("first")[:, 2], *episodes("other")[:, 2]]
    assert len(set(returns)) == len(returns) == 16


@pytest.mark.parametrize(("workers", "slots_per_process"), [(2, 0), (1, 1), (2, 2)])
def test_the_streams_belong_to_the_slot_in_any_worker_and_child(workers, slots_per_process):
    run = partial(train_briefly, exact_blocks=2, evaluate=True)
    run(careless(*SOURCES), "alone")
    in_workers(partial(run, careless(*SOURCES, slots_per_process=slots_per_process)), workers)
    assert_same_run("run", "alone", weights_tolerance=0)


def test_the_streams_go_on_through_a_resume_on_other_workers():
    resumed(careless(*SOURCES), workers=2, exact_blocks=2)
    assert_same_run("run", "whole", weights_tolerance=0)


class Randomized(gymnasium.Wrapper):
    """Draws the physics of an episode before it passes the seed on."""

    def reset(self, **arguments):
        self.unwrapped.length = self.np_random.uniform(0.1, 2)
        return self.env.reset(**arguments)


def test_a_wrapper_that_draws_before_it_resets_gives_one_run():
    lengths = []

    class Noting(Randomized):
        def reset(self, **arguments):
            result = super().reset(**arguments)
            lengths[-1].append(self.unwrapped.length)
            return result

    for folder in ("first", "again"):
        lengths.append([])
        recipe = create_environment("CartPole-v1", 3, wrappers=[Noting])
        train_briefly(recipe, folder, unroll_length=30)
    assert lengths[0] == lengths[1]
    assert len(set(lengths[0])) == 3 + len(episodes("first"))  # each episode has its own
    assert_same_run("again", "first", tolerance=0)


class DrawingEarly(Careless):
    def __init__(self):
        super().__init__(["np_random"])
        self._bonus = self.np_random.random() + self.noise.sample()["size"]


class OldFashioned(Careless):
    def __init__(self):
        super().__init__([])
        self.np_random = np.random.RandomState()

    def _draw(self):
        return self.np_random.randn()


@pytest.mark.parametrize("kind", [DrawingEarly, OldFashioned])
def test_a_constructors_draws_and_a_random_state_follow_the_seed(kind):
    for folder in ("first", "again"):
        train_briefly(create_environment(None, 2, kind), folder)
    assert_same_run("again", "first", tolerance=0)


def test_a_users_wrapper_draws_no_warning_from_gymnasiums_checker(recwarn):
    train_briefly(create_environment("CartPole-v1", 1, wrappers=[Randomized]))
    assert not [each for each in recwarn if "reset" in str(each.message)]
