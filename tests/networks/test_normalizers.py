import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from alf_ddp.distributed.blocks import Blocks
from alf_ddp.errors import NotFinite
from alf_ddp.networks.normalizers import Moments, Normalizers, Seen, update_moments

ALONE = Blocks(count=0, total_slots=0).sum


@given(st.lists(st.integers(2, 9), min_size=1, max_size=5), st.sampled_from([0, 1e7]))
def test_moments_are_those_of_all_the_data_however_far_from_0(sizes, offset):
    data = offset + torch.from_numpy(np.random.default_rng(0).normal(size=(sum(sizes), 2, 3)))
    moments = Moments((2, 3))
    for part in data.split(sizes):
        update_moments([moments], ALONE, [part])
    assert moments.count == len(data)
    torch.testing.assert_close(moments.mean, data.mean(0), rtol=1e-14, atol=1e-14)
    torch.testing.assert_close(moments.variance, data.var(0, correction=0), rtol=1e-6, atol=0)


def update(normalizers, observation, rewards, done):
    """With the steps of one slot."""
    seen = Seen(normalizers.needed(observation), torch.tensor([rewards]).T, torch.tensor([done]).T)
    assert normalizers.update(seen, [slice(None)], ALONE, report=lambda *_: None)


def test_floats_are_standardized_and_clipped_and_the_rest_is_left():
    normalizers = Normalizers(spaces.Dict(x=spaces.Box(0, 9, (1,)), n=spaces.Discrete(9)))
    steps = {"x": torch.tensor([[[1.0]], [[5.0]]]), "n": torch.tensor([[2], [2]])}
    update(normalizers, steps, [0.0, 0.0], [False, False])
    seen = normalizers.observation({"x": torch.tensor([[4.0], [99.0]]), "n": torch.tensor([7, 8])})
    assert (seen["x"].tolist(), seen["n"].tolist()) == ([[0.5], [10]], [7, 8])


@pytest.mark.parametrize("length", [1, 2, 3, 4])
def test_rewards_are_divided_by_the_deviation_of_returns_that_restart_with_episodes(length):
    normalizers = Normalizers(gamma=0.5)
    normalizers.open_returns = torch.zeros(1, dtype=torch.float64)
    rewards, done = [4.0, 6.0, 4.0, 6.0], [False, True, False, False]
    for start in range(0, 4, length):
        update(normalizers, None, rewards[start : start + length], done[start : start + length])
    assert normalizers.reward(torch.tensor([3.0])).item() == pytest.approx(1.5)  # of 4, 8, 4, 8


def test_what_is_not_finite_leaves_the_statistics_as_they_were():
    moments = Moments(())
    with pytest.raises(NotFinite):
        update_moments([moments], ALONE, [torch.tensor([1.0, torch.nan])])
    assert (moments.count, moments.mean, moments.variance) == (0, 0, 1)
