import time
from functools import partial

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from alf_ddp import TrainingError, activate_ddp, global_mean_loss
from alf_ddp.distributed import check_parameters_agree, standardize
from alf_ddp.distributed.collectives import patiently, share
from alf_ddp.distributed.processes.spawning import launch
from tests.distributed.uses import gradients, make_input, make_net
from tests.workers import with_quick_spawning

SHARES = [slice(0, 3), slice(3, 4), slice(4, 4)]  # the last one is empty
MASK = torch.tensor([[True], [False], [True], [True]])
TIMEOUT = 4


def in_each_worker():
    rank = dist.get_rank()
    x, mask, seen = make_input(0)[SHARES[rank]], MASK[SHARES[rank]], {}
    net = make_net()
    activate_ddp(net, rank)
    for name, arguments in {"plain": {}, "masked": {"mask": mask}, "known": {"count": 12}}.items():
        net.zero_grad()
        global_mean_loss(net.first(x), **arguments).backward()
        seen[name] = gradients(net)
    seen["standardized"] = standardize(x), standardize(x, mask)

    check_parameters_agree(net)
    if rank == 2:
        net.b.bias.data[1] += 1e-15
    with pytest.raises(TrainingError) as error:
        check_parameters_agree(net)
    seen["drift"] = str(error.value)

    with patiently("a slow job"):
        time.sleep((TIMEOUT + 1) * (rank == 0))
    seen["after waiting"] = standardize(x)
    return seen


def wait_too_long():
    with patiently("a job that hangs", limit=1):
        time.sleep(600 * dist.get_rank())


def test_patience_can_have_a_limit():
    def attempt():
        with pytest.raises(TrainingError, match=r"No answer from worker 1.* a job that hangs"):
            launch(wait_too_long, 2)

    with_quick_spawning(attempt, processes=2)


@pytest.fixture(scope="module")
def workers():
    start = partial(launch, in_each_worker, len(SHARES), timeout=TIMEOUT)
    return with_quick_spawning(start, processes=len(SHARES))


@pytest.mark.parametrize("kind", ["plain", "masked", "known"])
def test_unequal_shares_give_the_gradient_of_the_global_mean(workers, kind):
    net = make_net()
    losses = net.first(make_input(0))
    (losses[MASK[:, 0]] if kind == "masked" else losses).mean().backward()
    for seen in workers:
        torch.testing.assert_close(seen[kind], gradients(net), rtol=0, atol=1e-12)


def test_standardizing_unequal_shares_equals_the_global_computation(workers):
    x = make_input(0)
    for index, counted in enumerate([x, x[MASK[:, 0]]]):
        joined = torch.cat([seen["standardized"][index] for seen in workers])
        expected = (x - counted.mean()) / (counted.std(correction=0) + 1e-8)
        torch.testing.assert_close(joined, expected, rtol=0, atol=1e-12)


def test_checksum_names_the_parameter_and_the_worker_that_drifted(workers):
    for seen in workers:
        assert "Workers 0 and 2 hold different values of b.bias." in seen["drift"]


def test_a_slow_job_may_outlast_the_collective_timeout(workers):
    for seen in workers:
        assert torch.equal(seen["after waiting"], seen["standardized"][0])


def test_masked_entries_do_not_count_even_if_they_are_not_finite():
    loss = torch.tensor([1.0, torch.nan, 5.0])
    assert global_mean_loss(loss, torch.tensor([1, 0, 1])) == 3
    assert global_mean_loss(loss, torch.zeros(3)) == 0


def test_eight_slots_over_three_workers():
    assert [share(8, rank, 3) for rank in range(3)] == [range(3), range(3, 6), range(6, 8)]


@given(st.integers(0, 200), st.integers(1, 20))
def test_shares_are_contiguous_complete_and_nearly_equal(total, workers):
    shares = [share(total, rank, workers) for rank in range(workers)]
    assert [slot for part in shares for slot in part] == list(range(total))
    assert max(map(len, shares)) - min(map(len, shares)) <= 1
