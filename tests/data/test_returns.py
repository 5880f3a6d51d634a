import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from alf_ddp.algorithms import generalized_advantages
from alf_ddp.data.returns import n_step_returns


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


def test_n_step_returns_by_hand():
    # Columns: no end, terminated at the second step, cut there, terminated at once.
    reward = torch.tensor([[1.0] * 4, [2.0] * 4, [4.0] * 4])
    terminated = torch.tensor([[0, 0, 0, 1], [0, 1, 0, 0], [0, 0, 1, 0]]).bool()
    cut = torch.tensor([[0, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 0]]).bool()
    total, discount, steps = n_step_returns(reward, terminated, cut, 0.5)
    assert total.tolist() == [3, 2, 2, 1]
    assert discount.tolist() == [0.125, 0, 0.25, 0]
    assert steps.tolist() == [3, 2, 2, 1]


@given(
    st.lists(st.tuples(st.floats(-9, 9), st.booleans(), st.booleans()), min_size=1, max_size=6),
    st.floats(0, 1),
    st.floats(-9, 9),
)
def test_n_step_return_is_the_full_return_of_its_first_step(steps, gamma, value):
    reward, terminated, cut = (
        torch.tensor(column, dtype=dtype)
        for column, dtype in zip(zip(*steps, strict=True), [torch.float64, bool, bool], strict=True)
    )
    total, discount, _ = n_step_returns(reward, terminated, cut, gamma)
    zero, bootstrap = torch.zeros_like(reward), (~terminated).double() * value
    full = generalized_advantages(reward, zero, terminated | cut, bootstrap, gamma, 1.0)[0]
    torch.testing.assert_close(total + discount * value, full, rtol=0, atol=1e-12)
