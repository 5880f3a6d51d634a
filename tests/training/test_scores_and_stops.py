"""Success rates, thresholds, patience and the best model mean what their names say."""

from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.wrappers import NormalizeObservation, NormalizeReward
from safetensors import safe_open

from alf_ddp import InputError, load_policy
from alf_ddp.algorithms import Adam, DqnAlgorithm, PPOAlgorithm
from alf_ddp.environments import create_environment
from alf_ddp.training import Callback, StopAtReturn, StopWithoutImprovement
from tests.commands import episodes, metrics, train_gin
from tests.toys import (
    Bandit,
    Toy,
    bandits,
    interval,
    joined,
    noting_batches,
    policy_of,
    toys,
    train_briefly,
)
from tests.workers import in_workers


def best_score(folder="run"):
    with safe_open(f"{folder}/best_model.safetensors", "pt") as file:
        return float(file.metadata()["score"])


class Lucky(Bandit):
    """Says nothing of a failure. Only a success has a `time`."""

    def __init__(self):
        super().__init__(lambda _, generator: generator.random() < 0.2)

    def step(self, action):
        *result, _ = super().step(action)
        return *result, {"is_success": True, "time": 7.0} if result[1] else {}


@pytest.mark.parametrize("workers", [1, 2])
def test_a_flag_that_is_missing_is_false_and_a_number_that_is_missing_is_left_out(workers):
    recipe = create_environment(None, 4, Lucky, info_keys=["is_success", "time"])
    in_workers(partial(train_briefly, recipe, evaluate=True, num_eval_episodes=40), workers)
    last = metrics("run")[-1]
    assert 0 < last["info/is_success"] == pytest.approx(episodes("run")[:, 2].mean())
    assert 0 < last["eval/info/is_success"] == pytest.approx(last["eval/average_return"])
    assert last["info/time"] == 7


@pytest.mark.parametrize(("options", "stop"), [({}, 5), ({"min_episodes": 30}, 2)])
def test_a_threshold_waits_for_enough_episodes(options, stop):
    settings = {"callbacks": [StopAtReturn(1, **options)], "summary_interval": 1}
    result = train_briefly(bandits(lambda *_: 1), num_iterations=9, **settings)
    assert (result.stopped_by, result.iterations) == ("StopAtReturn", stop)  # 24 in an iteration


def test_patience_starts_with_the_first_update():
    settings = {"initial_collect_steps": 5 * 24, "evaluate": True, "eval_interval": 1}
    stop = StopWithoutImprovement(patience=2)
    result = train_briefly(
        bandits(), ctor=DqnAlgorithm, num_iterations=20, callbacks=[stop], **settings
    )
    first = next(row["iteration"] for row in metrics("run") if row["updates"])
    assert first >= 5
    assert result.iterations == first + 2


def test_patience_does_not_run_out_between_the_ends_of_long_episodes():
    settings = {"unroll_length": 1, "summary_interval": 1, "num_iterations": 40}
    recipe, stop = toys(reward=lambda *_: 1.0), StopWithoutImprovement(patience=2)
    assert train_briefly(recipe, callbacks=[stop], **settings).iterations == 3 * 5


class PaysTheAction(gymnasium.Wrapper):
    def step(self, action):
        observation, _, *rest = self.env.step(action)
        return observation, float(action[0]), *rest


@pytest.mark.parametrize(
    "wrappers",
    [[PaysTheAction], [PaysTheAction, NormalizeReward], [NormalizeReward, PaysTheAction]],
)
def test_the_best_model_is_chosen_by_the_reward_that_a_wrapper_gives(wrappers):
    recipe = bandits(actions=interval(-1, 1), wrappers=wrappers)
    ctor = partial(PPOAlgorithm, optimizer=Adam(lr=1e-3))
    train_briefly(recipe, ctor=ctor, evaluate=True, eval_interval=1, num_iterations=6)
    scores = [row["eval/wrapped_return"] for row in metrics("run")]
    assert {row["eval/average_return"] for row in metrics("run")} == {0}
    best = load_policy("run", checkpoint="best", algorithm_ctor=ctor, environment=recipe)
    assert best.act(Bandit.SHOWN)[0][0] == pytest.approx(max(scores))
    assert best_score() == max(scores) > scores[0]


def test_best_metric_chooses_by_another_metric():
    settings = {"evaluate": True, "best_metric": "eval/info/steps"}
    train_briefly(toys(options={"info_keys": ["steps"]}, reward=lambda *_: 9.0), **settings)
    assert best_score() == 5


class Levels(gymnasium.RewardWrapper):
    def __init__(self, env, level=0):
        super().__init__(env)
        self.level = level

    def set_level(self, level):
        self.level = level

    def reward(self, reward):
        return self.level


class Raising(Callback):
    def on_iteration(self, run):
        run.call_environments("set_level", run.iteration)


def test_a_curriculum_is_evaluated_on_the_level_that_eval_environment_gives():
    hardest = bandits(wrappers=[partial(Levels, level=9)])
    run = partial(train_briefly, bandits(wrappers=[Levels]), evaluate=True, callbacks=[Raising()])
    run("default")
    run("run", eval_environment=hardest)
    assert (best_score("default"), best_score("run")) == (0, 9)
    with pytest.raises(InputError, match="trained on the action space Discrete"):
        run("other", eval_environment=bandits(actions=interval(-1, 1)))


def test_eval_environment_from_gin_is_also_that_of_a_loaded_policy():
    train_gin(
        "run",
        "ppo_cartpole.gin",
        "TrainerConfig.num_iterations=1",
        "TrainerConfig.record_steps=False",
        "TrainerConfig.evaluate=True",
        "TrainerConfig.eval_environment=@eval/create_environment()",
        "eval/create_environment.env_kwargs={'max_episode_steps': 3}",
    )
    assert metrics("run")[-1]["eval/average_return"] == 3
    assert episodes("run")[:, 3].min() > 3
    assert load_policy("run").evaluate(2).returns == [3, 3]


def test_evaluation_keeps_the_noise_that_it_is_given_whatever_a_curriculum_has_set():
    used = set()

    class Noisy(gymnasium.ObservationWrapper):
        def __init__(self, env, level=0):
            super().__init__(env)
            self.level = level

        set_level = Levels.set_level

        def observation(self, observation):
            used.add(self.level)
            return observation

    train_briefly(bandits(wrappers=[Noisy]), callbacks=[Raising()])
    policy = policy_of(bandits(wrappers=[partial(Noisy, level=7)]))
    used.clear()
    policy.evaluate(4)
    assert used == {7}


def test_make_environment_lets_a_user_act_as_evaluation_does():
    seen = []

    class Noting(gymnasium.ObservationWrapper):
        def observation(self, observation):
            seen.append(observation)
            return observation

    def make():
        return Toy(interval(100, 101), interval(-1, 1))

    recipe = create_environment(None, 1, make, wrappers=[NormalizeObservation, Noting])
    policy = train_briefly(recipe, unroll_length=50).policy
    env, shown = policy.make_environment(), []
    for seed in range(20):
        shown.append(env.reset(seed=seed)[0])
    seen.clear()
    policy.evaluate(20)
    for observations in (shown, seen):  # raw, they would lie above 100
        assert abs(np.mean(observations)) < 0.7 < np.std(observations) < 1.3
    assert env.reset(seed=0)[0] == shown[0]  # the statistics stand still


@pytest.mark.parametrize(("limit", "clipped"), [(10, 1), (3, 1), (None, 0)])
def test_the_limit_of_normalized_rewards_is_a_setting_and_the_share_clipped_a_metric(
    limit, clipped
):
    class Jackpot(Bandit):
        steps = 0

        def __init__(self):
            super().__init__(lambda *_: 1000 * (self.steps == 400))

        def step(self, action):
            self.steps += 1
            return super().step(action)

    ctor, batches = noting_batches(PPOAlgorithm)
    settings = {"normalize_rewards": True, "normalized_reward_clip": limit, "unroll_length": 400}
    train_briefly(create_environment(None, 1, Jackpot), ctor=ctor, num_iterations=1, **settings)
    # One 1,000 among 400 returns has a deviation of 1000 * sqrt(399) / 400.
    largest = joined(batches, lambda batch: batch.reward).max()
    assert largest == pytest.approx(limit or 400 / 399**0.5)
    assert metrics("run")[-1]["reward_clip_fraction"] == pytest.approx(clipped / 400)


def test_a_time_limit_of_a_batched_simulator_bootstraps_from_final_observation():
    asked = []

    class Counters:
        single_observation_space = single_action_space = interval(0, 9)

        def __init__(self, num_envs, device):
            self.metadata = {"autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP}
            self._ones = torch.ones(num_envs)

        def reset(self, seed=None, options=None):
            self._count = 0
            return 0 * self._ones[:, None], {}

        def step(self, action):
            self._count = (self._count + 1) % 4
            info = {} if self._count else {"final_observation": 4 * self._ones[:, None]}
            ends = self._ones < 0, self._ones > self._count
            return self._count * self._ones[:, None], self._ones, *ends, info

        def close(self):
            pass

    class Asked(PPOAlgorithm):
        def estimate_value(self, time_step, state):
            asked.extend(time_step.observation.flatten().tolist())
            return super().estimate_value(time_step, state)

    recipe = create_environment(None, 2, Counters, batched=True)
    train_briefly(recipe, ctor=Asked, unroll_length=5, num_iterations=1)
    assert set(asked) == {4, 1}  # the episode's last, and where the unroll ends
