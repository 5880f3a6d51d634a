import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from alf_ddp.common.randomness import SlotNoise, derive_seed


def draw(seed=0, purpose="a", slots=range(50), step=0, size=9):
    noise = SlotNoise(seed, purpose, slots, step)
    return np.stack([noise.draw("uniform", (len(slots), size), x) for x in range(2)], axis=1)


@given(st.integers(0, 49), st.integers(1, 50), st.integers(0, 2**40), st.integers(1, 9))
def test_a_slots_noise_is_the_same_in_any_range(start, length, step, size):
    slots = range(50)[start : start + length]
    everything = draw(step=step, size=size)
    assert np.array_equal(draw(slots=slots, step=step, size=size), everything[slots])


def test_no_number_repeats_across_slots_draws_steps_purposes_or_nearby_seeds():
    values = np.ravel([draw(), draw(seed=1), draw(seed=2), draw(purpose="b"), draw(step=1)])
    assert len(np.unique(values)) == len(values)


@pytest.mark.parametrize(
    ("kind", "law"),
    [("uniform", stats.uniform), ("normal", stats.norm), ("gumbel", stats.gumbel_r)],
)
def test_noise_has_its_distribution(kind, law):
    values = SlotNoise(0, "a", range(1000)).draw(kind, (1000, 20))
    assert stats.kstest(values.ravel(), law.cdf).pvalue > 0.01


def test_numpy_integers_give_the_same_seed_as_plain_ones():
    assert derive_seed(np.int64(3), "a", np.int32(1)) == derive_seed(3, "a", 1)
