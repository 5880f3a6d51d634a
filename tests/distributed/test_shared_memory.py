"""Workers of one host exchange through shared memory, with the results and errors of gloo."""

import errno
import os
import signal
from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from alf_ddp.distributed import collectives, shared_memory
from alf_ddp.distributed.blocks import Blocks
from alf_ddp.distributed.collectives import (
    WorkerLost,
    WorkerTimeout,
    all_max,
    all_sum,
    rank,
    share,
    world_size,
)
from alf_ddp.distributed.exchange import QueuedExchange, fixed_order_hook, shared_plan
from tests.commands import assert_same_run, counting_calls, gin_flags, train_here
from tests.workers import in_workers, outcomes

SIZES = 0, 1, 1000, 50_001, 700_001  # the last two go in slices, and the last also in pieces


def is_shared():
    return collectives.shared_memory_for(torch.ones(1)) is not None


def exchanges():
    results, blocks = [], Blocks(count=7, total_slots=7)
    for size in SIZES:
        values = torch.randn(7, size, generator=torch.Generator().manual_seed(size))
        values *= torch.logspace(-3, 3, 7)[:, None]
        own = [values[number].clone() for number in share(7, rank(), world_size())]
        results.append(blocks.sum(own, "a test"))
        results.append(all_sum(own[0].clone(), "a test"))
        results.append(all_sum((1000 * own[0]).long(), "a test"))
        results.append(all_max(own[0].double(), "a test"))
    return results


@pytest.mark.parametrize("workers", [2, 3])
def test_sums_and_maxima_have_the_bits_that_they_have_over_gloo(workers):
    def job():
        with counting_calls(dist.all_reduce, dist.all_to_all_single) as calls:
            shared = exchanges()
        collectives.stop_sharing_memory()
        torch.testing.assert_close(shared, exchanges(), rtol=0, atol=0)
        return calls.total()

    # Only three workers' sums of floats in no fixed order are left to gloo.
    assert in_workers(job, workers) == [len(SIZES) * (workers == 3)] * workers


def test_a_quick_worker_never_overwrites_what_a_slow_one_has_yet_to_read():
    def job():
        # Three workers on two cores lose their cores at any moment.
        parts = [torch.full((size,), n + rank()) for n in range(200) for size in (3, 20_000)]
        return [all_sum(part, "a test").unique().tolist() for part in parts]

    assert in_workers(job, 3) == [[[3 * n + 3] for n in range(200) for _ in range(2)]] * 3


@pytest.mark.parametrize("blocks", [None, 0])
def test_a_run_has_the_bits_that_it_has_over_gloo(blocks):
    settings = "TrainerConfig.num_iterations=7", f"TrainerConfig.exact_blocks={blocks}"
    flags = gin_flags("ppo_cartpole.gin", *settings)

    def job():
        with counting_calls(dist.all_reduce, fixed_order_hook) as calls:
            train_here(flags, "shared")
        assert calls["all_reduce"] < 20  # of 140 updates
        assert calls["fixed_order_hook"] == (140 if blocks == 0 else 128)  # the rest are queued
        collectives.stop_sharing_memory()
        train_here(flags, "gloo")

    in_workers(job, 2)
    assert_same_run("shared", "gloo", tolerance=0)


def test_the_queued_exchange_leaves_none_only_where_no_worker_has_a_gradient():
    def job():
        parameters = [torch.zeros(2, requires_grad=index < 3) for index in range(4)]
        exchange = QueuedExchange(parameters, shared_plan(parameters[0], count=2))
        own = torch.full((2,), 1.0 + rank())
        sums = []
        for gradient in (
            (own, own, own, None),
            (own, own if rank() else None, None, None),
            (own, own if rank() else None, own if rank() else None, None),
        ):
            sums.append([x if x is None else x[0].item() for x in exchange([gradient])])
        return sums

    assert in_workers(job, 2) == [[[3, 3, 3, None], [3, 2, None, None], [3, 2, 2, None]]] * 2


def test_a_dead_worker_is_noticed_long_before_the_timeout():
    def job():
        if rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        all_sum(torch.ones(1), "a sum")

    error, _ = outcomes(job, 2, timeout=1000)
    assert isinstance(error, WorkerLost)
    assert "lost the others while waiting for a sum: worker 1 has ended" in str(error)


def test_a_worker_that_does_not_come_ends_the_wait_at_the_timeout():
    def job():
        collectives.stop_sharing_memory()
        collectives.share_memory(timeout=0.2)
        if rank() == 0:
            with pytest.raises(WorkerTimeout, match="waiting for a sum: another worker is frozen"):
                all_sum(torch.ones(1), "a sum")
        dist.barrier()

    in_workers(job, 2)


@pytest.mark.parametrize(("cores", "spins"), [({0, 1}, True), ({0}, False)])
def test_workers_spin_only_if_each_has_a_core(cores, spins):
    def job():
        collectives.stop_sharing_memory()
        with mock.patch("os.sched_getaffinity", return_value=cores):
            collectives.share_memory(timeout=60)
        return collectives.shared_memory_for(torch.ones(1))._meeting.spin_seconds > 0

    assert in_workers(job, 2) == [spins] * 2


def small_folder():
    return mock.patch("os.posix_fallocate", side_effect=OSError(errno.ENOSPC, "No space left"))


def other_hosts():
    return mock.patch.object(shared_memory, "_host", partial(str, rank()))


def one_without_access():
    return mock.patch("fcntl.lockf", side_effect=PermissionError if rank() else None)


def one_without_a_compiler():
    return mock.patch.dict(os.environ, CC="no-such-compiler") if rank() else nullcontext()


@pytest.mark.parametrize(
    "obstacle", [small_folder, other_hosts, one_without_access, one_without_a_compiler]
)
def test_if_any_worker_cannot_share_memory_all_use_gloo(obstacle):
    def job():
        assert is_shared()
        collectives.stop_sharing_memory()
        with obstacle():
            collectives.share_memory(timeout=60)
        return is_shared(), all_sum(torch.tensor(1.0 + rank()), "a sum").item()

    assert in_workers(job, 2) == [(False, 3)] * 2
