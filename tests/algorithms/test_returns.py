import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from alf_ddp.algorithms import generalized_advantages


def advantages(reward, value, done, bootstrap, gamma, td_lambda):
    reward, value, bootstrap = (
        torch.tensor(x).double()[:, None] for x in (reward, value, bootstrap)
    )
    done = torch.tensor(done).bool()[:, None]
    return generalized_advantages(reward, value, done, bootstrap, gamma, td_lambda)[:, 0].tolist()


def test_advantages_within_an_episode():
    # delta = 1 + 4/2 - 2, 2 + 6/2 - 4, 3 + 10/2 - 6 = 1, 1, 2; each step decays by 1/4.
    assert advantages([1, 2, 3], [2, 4, 6], [0, 0, 0], [0, 0, 10], 0.5, 0.5) == [1.375, 1.5, 2]


def test_termination_bootstraps_nothing_and_stops_the_trace():
    assert advantages([1, 2, 3], [2, 4, 6], [0, 1, 0], [0, 0, 10], 0.5, 0.5) == [0.5, -2, 2]


def test_time_limit_bootstraps_its_own_value_and_stops_the_trace():
    assert advantages([1, 2, 3], [2, 4, 6], [0, 1, 0], [0, 20, 10], 0.5, 0.5) == [3, 8, 2]


numbers = st.floats(-10, 10)


@given(st.lists(st.tuples(numbers, numbers, st.booleans(), numbers), min_size=1), st.floats(0, 1))
def test_lambda_one_gives_the_discounted_return(steps, gamma):
    reward, value, done, bootstrap = zip(*steps, strict=True)
    result = advantages(reward, value, done, bootstrap, gamma, 1.0)
    for start in range(len(steps)):
        end = next((t for t in range(start, len(steps)) if done[t]), len(steps) - 1)
        future = [*reward[start : end + 1], bootstrap[end]]
        expected = sum(gamma**k * each for k, each in enumerate(future))
        assert result[start] + value[start] == pytest.approx(expected, abs=1e-4)


def test_shapes_that_would_broadcast_are_refused():
    flat = torch.zeros(3, 2)
    with pytest.raises(ValueError, match=r"\[3, 2, 1\]"):
        generalized_advantages(flat, flat[..., None], flat.bool(), flat, 1, 1)
