import gc
import os
import sys
from contextlib import closing
from functools import partial

import gymnasium
import numpy as np
import psutil
import pytest
import torch
from gymnasium import spaces
from torch.utils._pytree import tree_map

from alf_ddp import InputError, TrainingError
from alf_ddp.environments import create_environment, load_gym
from alf_ddp.environments.environment import Environment
from tests.envs import Counter, Faulty, Mixed


def play(recipe, steps, action=0, slots=None, seed=0):
    """The time steps, stacked to `[T, B]`, and the episodes, when every action is the same."""
    slots = slots or range(recipe.num_parallel_environments)
    with closing(Environment(recipe, seed, slots)) as environment:
        actions = torch.tensor([action] * len(slots))
        seen = [environment.reset(), *(environment.step(actions) for _ in range(steps))]
        return tree_map(lambda *leaves: torch.stack(leaves), *seen), environment.take_episodes()


def test_an_ending_step_shows_both_the_last_and_the_first_observation():
    seen, _ = play(create_environment(None, 1, Counter), 4)
    assert seen.observation.flatten().tolist() == [0, 1, 2, 0, 1]
    assert seen.next_observation.flatten().tolist() == [0, 1, 2, 3, 1]
    assert seen.is_first.flatten().tolist() == [1, 0, 0, 1, 0]


def test_rewards_are_shaped_for_learning_and_reported_raw():
    doubled = partial(gymnasium.wrappers.TransformReward, func=lambda reward: 2 * reward)
    recipe = create_environment(
        None, 4, Counter, wrappers=[doubled], reward_clip=8, reward_scale=0.5, info_keys=["count"]
    )
    seen, episodes = play(recipe, 3, slots=range(2, 4))
    assert seen.reward[1:].unique().tolist() == [4]
    assert episodes == [(12, (slot, 15.0, 3, {"count": 3.0}, 30.0)) for slot in (2, 3)]


class EveryStepIsALife(gymnasium.Wrapper):
    over = True

    def step(self, action):
        self.last, reward, terminated, truncated, info = self.env.step(action)
        self.over = terminated or truncated
        return self.last, reward, True, False, info

    def reset(self, **arguments):
        return self.env.reset(**arguments) if self.over else (self.last, {})


def test_returns_are_over_whole_games_when_a_wrapper_ends_episodes_early():
    seen, episodes = play(create_environment(None, 1, Counter, wrappers=[EveryStepIsALife]), 7)
    assert seen.terminated[1:].all()
    assert episodes == [(3, (0, 15.0, 3, {}, None)), (6, (0, 15.0, 3, {}, None))]


@pytest.mark.parametrize(
    ("space", "action", "sent"),
    [
        (spaces.Discrete(3, start=-5), 2, -3),
        (spaces.Box(np.float32([0, -7]), np.float32([0.1, -3])), [4.0, -9.0], [0.1, -7]),
    ],
)
def test_actions_reach_the_environment_valid(space, action, sent):
    received = []
    recipe = create_environment(None, 1, Counter, {"action_space": space, "actions": received})
    play(recipe, 1, action)
    np.testing.assert_allclose(received, [sent])


def test_no_episode_shares_its_seed_with_another_slot_or_a_nearby_run():
    seeds = []
    for seed in (1, 2):
        play(create_environment(None, 8, Counter, {"seeds": seeds}), 30, seed=seed)
    assert len(set(seeds)) == len(seeds) == 2 * 8 * 11


@pytest.mark.parametrize(
    ("recipe", "action"),
    [
        (create_environment("CartPole-v1", 3), 1),
        (create_environment(None, 3, Mixed), [0.5, -4.0]),
        (create_environment("ALE/Breakout-v5", 3, env_kwargs={"max_episode_steps": 25}), 3),
        (create_environment("CartPole-v1", 3, load_gym), 1),
    ],
    ids=["cartpole", "nested", "atari", "old_gym"],
)
def test_a_slot_behaves_the_same_in_any_company(recipe, action):
    together, episodes = play(recipe, 60, action)
    alone, own_episodes = play(recipe, 60, action, slots=range(2, 3))
    torch.testing.assert_close(alone, tree_map(lambda x: x[:, 2:], together), rtol=0, atol=0)
    assert own_episodes == [row for row in episodes if row[1].slot == 2] != []


def test_subprocesses_give_the_same_steps_and_are_gone_after_closing():
    before = psutil.Process().children()
    here, there = (
        play(create_environment(None, 7, Mixed, slots_per_process=n), 30, [0.5, -4.0], range(2, 7))
        for n in (0, 2)
    )
    torch.testing.assert_close(there[0], here[0], rtol=0, atol=0)
    assert there[1] == here[1] != []
    assert psutil.Process().children() == before


class OfOneProcess:
    """Like a process group or an emulator's threads, which no fork may clean up."""

    def __init__(self):
        self.process, self.cycle = os.getpid(), self

    def __del__(self):
        if os.getpid() != self.process:
            os._exit(3)


def test_subprocesses_leave_the_garbage_of_their_parent_alone():
    collecting = partial(gymnasium.wrappers.TransformReward, func=lambda _: 0 * gc.collect())
    recipe = create_environment(None, 1, Counter, wrappers=[collecting], slots_per_process=1)
    held = [OfOneProcess()]
    gc.collect()  # makes it old, so that only a full collection finds it
    held.clear()
    assert play(recipe, 1)[0].reward.tolist() == [[0], [0]]


def test_subprocesses_have_their_own_repeatable_global_generators():
    noisy = partial(gymnasium.wrappers.TransformReward, func=lambda _: np.random.rand())
    recipe = create_environment(None, 2, Counter, wrappers=[noisy], slots_per_process=1)
    first, again = (play(recipe, 1)[0].reward[1].tolist() for _ in range(2))
    assert first == again
    assert first[0] != first[1]


@pytest.mark.parametrize(
    ("fault", "words"), [("raise", "ValueError: the simulator broke"), ("crash", "SIGKILL")]
)
def test_a_failing_subprocess_is_reported_with_its_slots(fault, words):
    wrapper = partial(Faulty, fault=fault, worker=0)
    recipe = create_environment("CartPole-v1", 4, wrappers=[wrapper], slots_per_process=2)
    with pytest.raises(TrainingError, match=f"slots 0 to 1 .*{words}"):
        play(recipe, 30)


def test_atari_cuts_episodes_at_the_step_limit_and_keeps_their_last_frames():
    recipe = create_environment("BreakoutNoFrameskip-v4", 1, env_kwargs={"max_episode_steps": 20})
    seen, episodes = play(recipe, 21, action=2)
    assert seen.observation.shape[2:] == (4, 84, 84)
    assert seen.observation.dtype == torch.uint8
    assert seen.truncated.flatten().nonzero().tolist() == [[20]]
    assert episodes[0][1].length == 20
    assert torch.equal(seen.next_observation[20, 0, :3], seen.observation[19, 0, 1:])
    assert not torch.equal(seen.next_observation[20], seen.observation[20])


def test_atari_reports_raw_scores_over_all_lives():
    seen, episodes = play(
        create_environment("SpaceInvadersNoFrameskip-v4", 1, reward_clip=1), 900, 1
    )
    game = episodes[0][1]
    hits = seen.reward[: game.length + 1].sum()
    assert seen.reward.max() == 1
    assert game.episode_return >= 5 * hits > 0  # the cheapest invader is worth 5
    assert game.length > 400


def test_a_name_may_have_a_module_and_lack_a_version():
    _, episodes = play(create_environment("tests.envs:Counter", 1), 3)
    assert episodes[0][1].episode_return == 15


def test_old_gym_without_its_extra_names_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "gym", None)
    with pytest.raises(InputError, match="pip install"):
        load_gym("CartPole-v1")
