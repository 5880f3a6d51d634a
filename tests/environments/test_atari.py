"""Our Atari slots, against ale-py's vector environment and against themselves."""

from contextlib import closing

import gymnasium
import numpy as np
import pytest
from ale_py.vector_env import AtariVectorEnv

from alf_ddp.environments.backends.atari import AtariSlots


def open_game(name, seed=0, **options):
    return closing(AtariSlots(gymnasium.spec(name), options, seed, range(1)))


def moves(slots, count):
    return np.random.default_rng(0).integers(slots.action_space.n, size=(count, 1))


@pytest.mark.parametrize(
    ("name", "steps", "options"),
    [
        ("Breakout", 400, {}),
        ("Pong", 90, {"max_num_frames_per_episode": 162, "img_height": 64, "img_width": 96}),
        ("Freeway", 30, {"frameskip": 3, "maxpool": False, "stack_num": 2}),
        ("Seaquest", 30, {"full_action_space": True, "use_fire_reset": False}),
    ],
)
def test_games_go_as_in_the_vector_environment(name, steps, options):
    options = options | {"noop_max": 0}  # the two draw their no-ops differently
    theirs = AtariVectorEnv(
        name.lower(), 1, autoreset_mode="SameStep", reward_clipping=False, **options
    )
    with open_game(f"{name}NoFrameskip-v4", **options) as ours:
        assert ours.observation_space == theirs.single_observation_space
        assert ours.action_space == theirs.single_action_space
        errors, ends = [ours.reset().astype(int) - theirs.reset(seed=1)[0]], 0
        for action in moves(ours, steps):
            observation, *outcome, _ = theirs.step(action)
            result = ours.step(action)
            np.testing.assert_array_equal(result[1:4], outcome)
            errors.append(result.observation.astype(int) - observation)
            ends += len(result.episodes)
    assert np.abs(errors).max() <= 1  # where a mean lies halfway between two levels
    assert np.abs(errors).mean() < 0.01
    assert ends >= (2 if steps > 30 else 0)


@pytest.mark.parametrize("name", ["BreakoutNoFrameskip-v4", "ALE/Pong-v5", "ALE/Seaquest-v5"])
def test_a_restored_game_goes_on_as_if_unbroken_even_with_sticky_actions(name):
    with (
        open_game(name, max_episode_steps=50) as first,
        open_game(name, 0, max_episode_steps=50) as second,
    ):
        first.reset()
        actions = moves(first, 140)
        for action in actions[:73]:
            observation = first.step(action).observation
        restored, restarted = second.restore(first.state_dict(), 73)
        assert not restarted.any()
        np.testing.assert_array_equal(restored, observation)
        for action in actions[73:]:
            np.testing.assert_equal(second.step(action), first.step(action))


def test_no_ops_and_sticky_actions_make_games_differ():
    def frames(name, seed, **options):
        with open_game(name, seed, **options) as slots:
            slots.reset()
            return [slots.step(action).observation.tobytes() for action in moves(slots, 20)]

    assert frames("BreakoutNoFrameskip-v4", 0) != frames("BreakoutNoFrameskip-v4", 1)
    plain, sticky = (
        frames(n, 0, noop_max=0) for n in ("BreakoutNoFrameskip-v4", "ALE/Breakout-v5")
    )
    assert plain == frames("BreakoutNoFrameskip-v4", 1, noop_max=0) != sticky
