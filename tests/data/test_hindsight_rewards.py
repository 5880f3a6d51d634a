"""Relabelling changes only what depends on the goal, and touches no episode in progress."""

import copy
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import NormalizeReward, TransformObservation, TransformReward

from alf_ddp import InputError
from alf_ddp.algorithms import DqnAlgorithm, SacAlgorithm
from alf_ddp.environments import create_environment
from tests.commands import assert_same_run
from tests.environments.test_wrapper_state import resumed
from tests.hard_tasks import Ring
from tests.toys import joined, noting_batches, train_briefly

SETTINGS = {"her_proportion": 0.8, "unroll_length": 20, "mini_batch_size": 64}


class PenaltyInStep(Ring):
    """As highway-env's parking: `step` adds the cost of a crash to `compute_reward`."""

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward - 10 * observation["observation"][2], *rest


class PenaltyFromInfo(PenaltyInStep):
    def step(self, action):
        *result, info = super().step(action)
        return *result, info | {"fell": bool(result[0]["observation"][2])}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return super().compute_reward(achieved_goal, desired_goal, {}) - 10 * info.get("fell", 0)


class WrongForBatches(PenaltyInStep):
    """The result has the right shape, but a batch's rows all get the value of the first."""

    def compute_reward(self, achieved_goal, desired_goal, info):
        values = super().compute_reward(achieved_goal, desired_goal, info)
        return np.full_like(values, np.ravel(values)[0])


class Silent(PenaltyFromInfo):
    """A success ends its episode, and no method says so."""

    compute_terminated = None


def learned(make, ctor=DqnAlgorithm, slots=3, **options):
    """The minibatches of a short run."""
    ctor, batches = noting_batches(ctor)
    train_briefly(create_environment(None, slots, make, **options), ctor=ctor, **SETTINGS)
    return batches


def outcomes(batches):
    """For each step: whether it reached its goal, whether it fell, its reward and its discount."""
    seen = [batch.next_observation for batch in batches]
    return (
        joined(seen, lambda x: x["achieved_goal"] == x["desired_goal"]),
        joined(seen, lambda x: x["observation"][..., 2] > 0),
        joined(batches, lambda x: x.reward),
        joined(batches, lambda x: x.discount),
    )


@pytest.mark.parametrize("slots_per_process", [0, 2])
@pytest.mark.parametrize("kind", [PenaltyInStep, PenaltyFromInfo, WrongForBatches, Silent])
def test_a_crash_keeps_its_penalty_and_a_success_ends_the_episode(kind, slots_per_process):
    reached, fell, reward, discount = outcomes(learned(kind, slots_per_process=slots_per_process))
    assert (reached & fell).any()
    assert reward.tolist() == (reached - 1.0 - 10 * fell).tolist()
    assert not discount[reached].any()
    assert discount[~reached & ~fell].all()


@pytest.mark.parametrize(
    "copy_of",
    [
        dict,
        copy.deepcopy,
        lambda info: info.copy(),
        lambda info: info | {},
        lambda info: {**info},
        lambda info: {"fell": info.pop("fell", 0)},
        lambda info: {"fell": info.setdefault("fell", 0)},
        lambda info: {} if info == {} else info,
    ],
    ids=["dict", "deepcopy", "copy", "union", "unpacking", "pop", "setdefault", "comparison"],
)
def test_compute_reward_gets_the_steps_info_however_it_reads_it(copy_of):
    class BonusFromInfo(PenaltyFromInfo):
        """Reaching the goal is worth 5 more in a step that falls."""

        def step(self, action):
            observation, _, terminated, truncated, info = super().step(action)
            goals = observation["achieved_goal"], observation["desired_goal"]
            return observation, self.compute_reward(*goals, dict(info)), terminated, truncated, info

        def compute_reward(self, achieved_goal, desired_goal, info):
            reward = Ring.compute_reward(self, achieved_goal, desired_goal, {})
            return reward + 5 * (reward == 0) * copy_of(info).get("fell", 0)

    reached, fell, reward, _ = outcomes(learned(BonusFromInfo))
    assert (reached & fell).any()
    assert reward.tolist() == (reached - 1.0 + 5 * (reached & fell)).tolist()


def test_a_method_that_reads_info_only_after_its_trial_calls_is_refused():
    class Late(PenaltyFromInfo):
        has_stepped = False

        def step(self, action):
            self.has_stepped = True
            return super().step(action)

        def compute_reward(self, achieved_goal, desired_goal, info):
            seen = info if self.has_stepped else {}
            return super().compute_reward(achieved_goal, desired_goal, seen)

    with pytest.raises(InputError, match="compute_reward reads its info only in some calls"):
        learned(Late)


def test_a_success_that_does_not_end_real_episodes_does_not_end_relabelled_ones():
    class Endless(Silent):
        def step(self, action):
            observation, reward, _, truncated, info = super().step(action)
            return observation, reward, False, truncated, info

    reached, _, _, discount = outcomes(learned(Endless))
    assert reached.any()
    assert discount.all()


def test_scaling_by_a_wrapper_and_the_clip_apply_to_the_whole_new_reward():
    wrappers = [partial(TransformReward, func=lambda reward: 2 * reward + 1)]
    reached, fell, reward, _ = outcomes(learned(PenaltyInStep, wrappers=wrappers, reward_clip=20))
    assert reward.tolist() == np.clip(2 * (reached - 1.0 - 10 * fell) + 1, -20, 20).tolist()


class Doubled(Ring):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, 2 * reward, *rest


class WithBonus(Ring):
    def step(self, action):
        observation, _, *rest, info = super().step(action)
        goals = observation["achieved_goal"], observation["desired_goal"]
        return observation, self.compute_reward(*goals, {}) + 10 * info["is_success"], *rest, info

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -abs(achieved_goal - desired_goal).sum(-1)


class Unreachable(Ring):
    def reset(self, **arguments):
        super().reset(**arguments)
        self._goal = 0.5
        return self._observe(False, False)


class Scaling(gymnasium.Wrapper):
    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, 10 * reward, *rest


def halved_goals_with_their_reward(env):
    wrapper = halved_goals(env)
    wrapper.compute_reward = env.unwrapped.compute_reward
    return wrapper


def halved_goals(env):
    def halve(seen):
        return seen | {key: seen[key] / 2 + 0.25 for key in ("achieved_goal", "desired_goal")}

    return TransformObservation(env, halve, env.observation_space)


@pytest.mark.parametrize(
    ("kind", "wrappers", "message"),
    [
        (Ring, [NormalizeReward], "NormalizeReward changes rewards.*normalize_rewards"),
        (Ring, [partial(TransformReward, func=np.tanh)], "TransformReward changes rewards"),
        (Ring, [halved_goals], "goals in other units"),
        (Ring, [halved_goals_with_their_reward], "Give that wrapper a compute_terminated"),
        (Unreachable, [Scaling], "turns the reward -1 into -10"),
        (WithBonus, [], "adds a bonus at the goal"),
        (Doubled, [], "depend on the goal in a way that compute_reward does not tell"),
    ],
)
def test_rewards_that_cannot_be_worked_out_for_a_new_goal_are_refused(kind, wrappers, message):
    with pytest.raises(InputError, match=message):
        learned(kind, wrappers=wrappers)


def test_kept_infos_and_what_is_known_of_ends_move_to_other_workers_at_a_resume():
    settings = {"ctor": DqnAlgorithm, "exact_blocks": 2, "her_proportion": 0.8}
    resumed(create_environment(None, 3, Silent), workers=2, mini_batch_size=16, **settings)
    assert_same_run("run", "whole", weights_tolerance=0)


def test_relabelling_moves_no_goal_of_an_ant_that_is_on_its_way():
    """This version's `compute_terminated` draws a new goal whenever it is asked of a success."""
    moved = []

    class Watching(gymnasium.Wrapper):
        def reset(self, **arguments):
            result = self.env.reset(**arguments)
            self.goal = self.unwrapped.goal.copy()
            return result

        def step(self, action):
            moved.append(not np.array_equal(self.goal, self.unwrapped.goal))
            result = self.env.step(action)
            self.goal = self.unwrapped.goal.copy()
            return result

    recipe = create_environment("gymnasium_robotics:AntMaze_UMaze-v3", 1, wrappers=[Watching])
    settings = SETTINGS | {"unroll_length": 2, "num_iterations": 6}
    train_briefly(recipe, ctor=SacAlgorithm, num_updates_per_train_iter=1, **settings)
    assert len(moved) >= 12
    assert not any(moved)


def test_the_pens_rewards_are_those_of_one_call_for_each_step():
    """Its `compute_reward` takes a batch, and ignores the wrong part of the rotations in it."""
    make = partial(gymnasium.make, "gymnasium_robotics:HandManipulatePenRotate-v1")
    batches, env = learned(make, SacAlgorithm, slots=1), make().unwrapped
    achieved, desired = (
        joined(batches, lambda x, key=key: x.next_observation[key]).reshape(-1, 7).astype(float)
        for key in ("achieved_goal", "desired_goal")
    )
    one_by_one = [env.compute_reward(*pair, {}) for pair in zip(achieved, desired, strict=True)]
    assert joined(batches, lambda x: x.reward).tolist() == one_by_one
    assert env.compute_reward(achieved, desired, {}).tolist() != one_by_one
