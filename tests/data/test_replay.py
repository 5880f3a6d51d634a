from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import FrameStackObservation, TransformObservation
from hypothesis import given
from hypothesis import strategies as st

from alf_ddp.data.frames import frames_needed
from alf_ddp.data.replay import Replay
from alf_ddp.environments import create_environment
from alf_ddp.environments.environment import Environment
from tests.envs import Mixed

GAMMA = 0.5


class Serial(gymnasium.Env):
    """No two observations or rewards are alike. Episodes end at random, in either way."""

    observation_space = spaces.Box(0, 1, (2,), np.float64)
    action_space = spaces.Discrete(1000)

    def __init__(self, chance):
        self._chance = chance

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.random(2), {}

    def step(self, action):
        terminated, truncated = self.np_random.random(2) < self._chance
        return self.np_random.random(2), self.np_random.random(), terminated, truncated, {}


def fill(recipe, steps, capacity, frames, stack=None, action=torch.tensor):
    """A replay, and a plain list of everything that went into it."""
    size = recipe.num_parallel_environments
    environment = Environment(recipe, 0, range(size), dtype=torch.float64)
    now, history = environment.reset(), []
    replay = Replay(now.observation, size, capacity, frames, stack or environment.frame_stack)
    for t in range(steps):
        result = environment.step(action([t] * size))
        replay.add(action([t] * size), {"t": torch.full((size,), t)}, torch.ones(size, 1), result)
        history.append((now.observation, result))
        now = result
    return replay, history


def sample(replay, rows, where, length, n_step, gamma):
    """`where` goes from 0, for a slot's oldest sequence, to 1."""
    oldest, stop = replay.sequence_starts(rows, length)
    starts = oldest + (where * (stop - oldest)).astype(np.int64)
    return replay.sequences(rows, starts, length, n_step, gamma)


def everything(replay, row, length=1, n_step=1):
    """A sample dense enough to hold each sequence that can be drawn."""
    uniform = (np.arange(2 * replay.steps) + 0.5) / (2 * replay.steps)
    return sample(replay, np.full(len(uniform), row), uniform, length, n_step, GAMMA)


def check(batch, history, row, n_step):
    for index in np.ndindex(batch.done.shape):
        t = batch.info["t"][index].item()
        reward, discount = 0.0, 1.0
        for _, result in history[t : t + n_step]:
            reward += discount * result.reward[row].item()
            discount *= 0 if result.terminated[row] else GAMMA
            if result.is_first[row]:
                break
        assert batch.action[index] == t
        assert batch.done[index] == history[t][1].is_first[row]
        assert batch.reward[index].item() == pytest.approx(reward)
        assert batch.discount[index] == discount
        assert torch.equal(batch.observation[index], history[t][0][row])
        assert torch.equal(batch.next_observation[index], result.next_observation[row])


@given(
    steps=st.integers(3, 25),
    capacity=st.integers(3, 12),
    length=st.integers(1, 3),
    n_step=st.integers(1, 4),
    stack=st.integers(1, 3),
    chance=st.sampled_from([0, 0.15, 1]),
    nbytes=st.sampled_from([16, 10**6]),
)
def test_samples_are_the_steps_that_were_added(
    steps, capacity, length, n_step, stack, chance, nbytes
):
    wrappers = [partial(FrameStackObservation, stack_size=stack)]
    recipe = create_environment(None, 2, Serial, {"chance": chance}, wrappers)
    replay, history = fill(recipe, steps, capacity, frames_needed(capacity, length, stack, nbytes))
    batch = everything(replay, 1, length, n_step)
    check(batch, history, 1, n_step)
    times = batch.info["t"]
    assert (times.diff(dim=0) == 1).all()
    assert set(times[0].tolist()) == set(range(times.min(), steps - length + 1))
    if nbytes == 16 or chance == 0:  # large observations have room for long episodes only
        assert times.min() == max(0, steps - capacity)


def test_observations_that_are_no_stack_after_all_come_back_whole():
    replay, history = fill(create_environment(None, 2, Serial, {"chance": 0.1}), 9, 9, 99, stack=2)
    check(everything(replay, 0), history, 0, 1)


def test_nested_observations_keep_their_types():
    def action(times):
        return torch.zeros(len(times), 2)

    replay, history = fill(create_environment(None, 2, Mixed), 4, 4, 12, action=action)
    batch = sample(replay, np.array([0, 1]), np.array([0.6, 0.6]), 1, 1, GAMMA)
    first = torch.utils._pytree.tree_map(lambda x: x[0], batch.observation)
    torch.testing.assert_close(first, history[2][0], rtol=0, atol=0)


def test_atari_frames_are_stored_once_as_bytes():
    def action(times):
        return torch.tensor(times) % 4

    recipe = create_environment("BreakoutNoFrameskip-v4", 1, env_kwargs={"max_episode_steps": 25})
    replay, history = fill(recipe, 40, 40, 60, action=action)
    episodes = 1 + sum(result.is_first.item() for _, result in history)
    assert episodes > 1
    assert replay._frames.written[0] == 40 + 4 * episodes
    assert (replay._frames._frames.dtype, replay._frames._frames.shape) == (
        torch.uint8,
        (60, 84, 84),
    )
    batch = sample(replay, np.zeros(40, int), (np.arange(40) + 0.5) / 40, 1, 1, GAMMA)
    assert torch.equal(batch.observation[0], torch.cat([seen for seen, _ in history]))
    assert torch.equal(
        batch.next_observation[0], torch.cat([r.next_observation for _, r in history])
    )


def test_depth_images_of_16_bits_are_kept():
    def depth(env):
        space = spaces.Box(0, 60000, (2,), np.uint16)
        return TransformObservation(env, lambda x: (x * 60000).astype(np.uint16), space)

    replay, history = fill(create_environment(None, 2, Serial, {"chance": 0.3}, [depth]), 9, 9, 30)
    check(everything(replay, 0), history, 0, 1)


def test_steps_that_go_early_are_reported_once(caplog):
    fill(create_environment(None, 2, Serial, {"chance": 1}), 20, 10, 12)
    assert caplog.text.count("holds fewer steps than asked") == 1
