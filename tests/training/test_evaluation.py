import random
import time
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.wrappers import MaxAndSkipObservation

from alf_ddp import InputError
from alf_ddp.algorithms import ActorCriticAlgorithm, Algorithm, DqnAlgorithm
from alf_ddp.environments import create_environment
from alf_ddp.training import TrainerConfig, train
from alf_ddp.training.reporting import evaluation
from alf_ddp.training.reporting.evaluation import play_episodes
from tests.commands import episodes, metrics, weights
from tests.envs import Counter
from tests.workers import with_quick_spawning


def algorithm_for(env):
    return ActorCriticAlgorithm(env.observation_space, env.action_space)


def test_each_slot_plays_its_number_of_episodes_however_short_they_are():
    lengths = iter([1, 20, 3])
    recipe = create_environment(None, 3, lambda: Counter(next(lengths)))
    played = play_episodes(algorithm_for(Counter()), recipe, {}, 0, count=7)
    assert [episode.length for episode in played] == [1, 1, 1, 20, 20, 3, 3]


def test_an_episode_without_an_end_is_cut_with_a_warning(monkeypatch, caplog):
    monkeypatch.setattr(evaluation, "_MOST_STEPS", 30)
    recipe = create_environment(
        None, 1, Counter, {"length": -1}, [partial(MaxAndSkipObservation, skip=2)]
    )
    (episode,) = play_episodes(algorithm_for(Counter()), recipe, {}, 0, count=1)
    assert (episode.length, episode.episode_return) == (30, 300)
    assert "cut an episode at 30 steps" in caplog.text


class GlobalNoise(gymnasium.RewardWrapper):
    def reward(self, reward):
        return reward + random.random() + np.random.rand() + torch.rand(()).item()


def test_evaluation_leaves_training_as_it_would_have_been():
    recipe = create_environment("CartPole-v1", 3, wrappers=[GlobalNoise])
    settings = {"normalize_observations": True, "normalize_rewards": True, "num_iterations": 7}
    config = partial(TrainerConfig, algorithm_ctor=DqnAlgorithm, **settings)
    train(config(), recipe, "plain", device="cpu")
    train(config(evaluate=True, eval_interval=3), recipe, "evaluated", device="cpu")
    assert np.array_equal(episodes("evaluated"), episodes("plain"))
    torch.testing.assert_close(weights("evaluated"), weights("plain"), rtol=0, atol=0)
    assert [row["iteration"] for row in metrics("evaluated") if row["eval/average_return"]] == [
        3,
        6,
        7,
    ]


class SlowToPredict(ActorCriticAlgorithm):
    def predict_step(self, time_step, state):
        time.sleep(6)
        return super().predict_step(time_step, state)


def test_evaluation_may_take_longer_than_the_collective_timeout_and_is_not_training_time():
    settings = {"evaluate": True, "num_eval_episodes": 1, "num_iterations": 1}
    config = TrainerConfig(algorithm_ctor=SlowToPredict, **settings)
    recipe = create_environment(None, 2, Counter, {"length": 1})
    run = partial(train, config, recipe, "run", device="cpu", num_workers=2, collective_timeout=4)
    seconds = with_quick_spawning(lambda: run().seconds, processes=2)
    assert metrics("run")[-1]["eval/average_return"] == 5
    assert seconds < 6


class NeverGreedy(ActorCriticAlgorithm):
    predict_step = Algorithm.predict_step


def test_evaluation_without_predict_step_is_refused_at_the_start():
    config = TrainerConfig(algorithm_ctor=NeverGreedy, evaluate=True)
    with pytest.raises(InputError, match=r"needs NeverGreedy\.predict_step"):
        train(config, create_environment("CartPole-v1"), "run")


class Bare(ActorCriticAlgorithm):
    def predict_step(self, time_step, state):
        return super().predict_step(time_step, state).output


def test_a_predict_step_that_returns_bare_actions_is_named():
    algorithm = Bare(Counter.observation_space, Counter().action_space)
    with pytest.raises(InputError, match=r"Bare\.predict_step returned a Tensor"):
        play_episodes(algorithm, create_environment(None, 3, Counter), {}, 0, count=3)
