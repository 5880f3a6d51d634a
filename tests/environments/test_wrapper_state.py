"""Wrappers with a memory: across a resume, in evaluation and in export."""

import shutil
from collections import Counter, deque
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.wrappers import NormalizeObservation, NormalizeReward

from alf_ddp import InputError
from alf_ddp.environments import create_environment
from tests.commands import assert_same_run, metrics
from tests.toys import Toy, policy_of, toys, train_briefly
from tests.workers import in_workers


class Mean:
    def __init__(self):
        self.total, self.count = np.zeros(4), 0


class Centred(gymnasium.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.mean = Mean()

    def observation(self, observation):
        self.mean.total += observation
        self.mean.count += 1
        return observation - self.mean.total / self.mean.count


class Curriculum(gymnasium.Wrapper):
    """It has a memory of each ordinary kind, and sets itself up at its first reset."""

    def __init__(self, env, rate=1.0):
        super().__init__(env)
        self.rate, self.episodes, self.is_ready = rate, 0, False
        self.recent, self.visits = deque(maxlen=3), Counter()
        self.random = np.random.default_rng(0)

    def reset(self, **arguments):
        if not self.is_ready:
            self.bonus, self.is_ready = lambda: self.random.random() * self.rate, True
        self.episodes += 1
        return self.env.reset(**arguments)

    def step(self, action):
        observation, _, *rest = self.env.step(action)
        self.recent.append(np.float32(observation[0]))
        self.visits[int(action), 0] += 1
        reward = self.episodes + sum(self.recent) + self.visits[1, 0] + self.bonus()
        return observation, reward, *rest


class Novelty(gymnasium.RewardWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.seen = ["start"]

    def reward(self, reward):
        self.seen.append("more")
        return reward / len(self.seen)


class SavedNovelty(Novelty):
    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


class Huge(gymnasium.RewardWrapper):
    def reward(self, reward):
        self.history = np.zeros(70 * 2**20, bool)
        return reward


def wrapped(*wrappers):
    return toys(options={"wrappers": wrappers})


def resumed(recipe, workers=1, **settings):
    run = partial(train_briefly, num_iterations=4, checkpoint_interval=2, **settings)
    run(recipe, "whole")
    shutil.copytree("whole", "run")
    shutil.rmtree("run/checkpoints/000000004")
    run(recipe) if workers == 1 else in_workers(partial(run, recipe), workers)


@pytest.mark.parametrize(
    "wrapper", [NormalizeObservation, NormalizeReward, Centred, Curriculum, Novelty, SavedNovelty]
)
def test_a_wrappers_memory_comes_back(wrapper, capsys):
    resumed(wrapped(wrapper))
    assert_same_run("run", "whole", 0)
    assert "warning" not in capsys.readouterr().err


def test_it_belongs_to_the_slot_and_so_moves_to_another_worker():
    resumed(wrapped(NormalizeObservation, Curriculum), 2, exact_blocks=2, evaluate=True)
    assert_same_run("run", "whole", weights_tolerance=0)


def test_a_memory_that_no_checkpoint_holds_is_named(capsys):
    resumed(wrapped(Huge))
    assert capsys.readouterr().err.count("Huge.history could not be brought back") == 1


def test_a_wrappers_setting_is_not_part_of_its_memory():
    made = []

    def wrap(rate, env):
        made.append(Curriculum(env, rate))
        return made[-1]

    train_briefly(wrapped(partial(wrap, 1.0)))
    flags = {"allow_config_change": True}
    train_briefly(wrapped(partial(wrap, 2.0)), flags=flags, num_iterations=3)
    assert (made[-1].rate, made[-1].episodes > 3) == (2.0, True)


def test_evaluation_has_the_statistics_of_training_and_leaves_them_as_they_are():
    made = []

    def normalize(env):
        made.append(NormalizeObservation(env))
        return made[-1]

    recipe = create_environment(None, 1, Toy, wrappers=[normalize])
    train_briefly(recipe, evaluate=True)
    trained, evaluated = made[-2:]
    scores = policy_of(recipe).evaluate(10)
    assert scores.mean == metrics("run")[-1]["eval/average_return"]
    assert trained.obs_rms.count == pytest.approx(12 + 3, abs=0.01)  # steps and resets
    np.testing.assert_equal(vars(evaluated.obs_rms), vars(trained.obs_rms))
    np.testing.assert_equal(vars(made[-1].obs_rms), vars(trained.obs_rms))


def test_evaluation_starts_from_the_statistics_of_a_users_own_wrapper():
    made = []
    recipe = wrapped(lambda env: made.append(Centred(env)) or made[-1])
    train_briefly(recipe)
    policy_of(recipe).evaluate(1)
    assert made[-1].mean.count == 12 + 3 + 5 + 2


def test_other_statistics_than_trainings_are_refused_with_our_normalizer_as_the_remedy():
    train_briefly(wrapped(NormalizeObservation))
    train_briefly(toys(), "plain")
    for attempt in (
        lambda: policy_of(wrapped(NormalizeObservation)).export("policy.onnx"),
        lambda: policy_of(toys()).evaluate(1),
        lambda: policy_of(wrapped(NormalizeObservation), "plain").evaluate(1),
    ):
        with pytest.raises(InputError, match="normalize_observations"):
            attempt()


class Counting(gymnasium.Wrapper):
    """Shifts observations, with a memory that is large, in a tensor, and in a list of objects."""

    def __init__(self, env):
        super().__init__(env)
        self.large, self.tensor, self.means = np.zeros(20_000), torch.zeros(1), [Mean()]

    def reset(self, **arguments):
        observation, info = self.env.reset(**arguments)
        self.large += 1
        self.tensor += 1
        self.means[0].count += 1
        return observation + self.means[0].count, info


class SavedCounting(Counting):
    def state_dict(self):
        return {"name": "counts", "all": [self.large, self.tensor, self.means[0].count]}

    def load_state_dict(self, state):
        self.large, self.tensor, self.means[0].count = state["all"]


@pytest.mark.parametrize("kind", [Counting, SavedCounting])
def test_evaluation_has_the_whole_memory_of_any_wrapper_that_changes_observations(kind, caplog):
    made = []
    recipe = wrapped(lambda env: made.append(kind(env)) or made[-1], Curriculum)
    train_briefly(recipe)
    policy = policy_of(recipe)
    policy.evaluate(1)
    last = made[-1]
    assert (last.large[0], last.tensor.item(), last.means[0].count) == (3 + 2,) * 3
    policy.export("policy.onnx")
    assert f"trained behind {kind.__name__}. Give it" in caplog.text


def test_objects_in_a_list_come_back():
    resumed(wrapped(Counting))
    assert_same_run("run", "whole", 0)


def test_another_wrappers_memory_does_not_stand_in_for_missing_statistics():
    train_briefly(wrapped(Centred, NormalizeObservation))
    with pytest.raises(InputError, match="which this environment lacks"):
        policy_of(wrapped(Centred)).evaluate(1)


def test_init_from_says_that_observations_will_have_another_scale(capsys):
    train_briefly(wrapped(NormalizeObservation), "old", observation_format="pixels")
    train_briefly(wrapped(NormalizeObservation), flags={"init_from": "old"})
    warnings = capsys.readouterr().err
    assert "observation_format = 'pixels', and this run has None" in warnings


def test_a_category_out_of_range_is_seen_before_it_becomes_one_hot():
    options = {"wrappers": [gymnasium.wrappers.FlattenObservation]}
    space = gymnasium.spaces.Discrete(3)
    recipe = toys(space, options=options, observation=lambda x, step: -1 if step == 2 else x)
    with pytest.raises(InputError, match=r"slot 0, at step 2 .* out of range"):
        train_briefly(recipe)
