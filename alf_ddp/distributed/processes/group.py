"""Joins a process group: our launcher's, or the one that torchrun describes."""

import os
import secrets
import socket
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from alf_ddp.distributed.collectives import (
    all_gather,
    batch_scheduling,
    group_for,
    rank,
    share_memory,
    stop_sharing_memory,
    waiting_for,
    world_size,
)
from alf_ddp.distributed.processes.leaving import leave_at_exit
from alf_ddp.distributed.processes.signals import die_with_parent
from alf_ddp.errors import InputError

# Starting Python and torch can take far longer than a training step may.
_START_UP = timedelta(minutes=10)
_LOCK_SECONDS = 120

# The store, the back end and the timeout of each group that was made here.
_joined: weakref.WeakKeyDictionary[Any, tuple[dist.Store, str, float]] = weakref.WeakKeyDictionary()


def under_torchrun() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def torchrun_layout() -> tuple[int, int, int]:
    """The number of workers in all, the number on this machine, and our index among those."""
    try:
        total = int(os.environ["WORLD_SIZE"])
        local_rank = int(os.environ.get("LOCAL_RANK", 0))
        return total, int(os.environ.get("LOCAL_WORLD_SIZE", local_rank + 1)), local_rank
    except ValueError as error:
        raise InputError(f"WORLD_SIZE, LOCAL_WORLD_SIZE or LOCAL_RANK is wrong: {error}") from None


def joined_layout() -> tuple[int, int, int]:
    """As `torchrun_layout`. A group that the caller made is taken to be on one machine."""
    return torchrun_layout() if under_torchrun() else (world_size(), world_size(), rank())


def join_torchrun(backend: str, timeout: float) -> None:
    if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT") if name not in os.environ]:
        raise InputError(
            f"RANK and WORLD_SIZE are set, but not {' or '.join(missing)}. Start the command "
            "with torchrun, or unset RANK and WORLD_SIZE."
        )
    if "TORCHELASTIC_RUN_ID" in os.environ:
        die_with_parent()  # a killed torchrun would leave its workers training
    with waiting_for("the other workers to start"):
        store, rank, size = next(dist.rendezvous("env://", timeout=_START_UP))
        attempt = agree_on_attempt(store, rank, size)
        store = dist.PrefixStore(f"alf_ddp/{attempt}", store)
        backend = agree_on_backend(store, rank, size, backend)
    _join(store, rank, size, backend, timeout)
    leave_at_exit()


def agree_on_backend(store: dist.Store, rank: int, size: int, wanted: str) -> str:
    """gloo, unless all workers want the same. Hosts may have different numbers of GPUs."""
    store.set(f"backend/{rank}", wanted)
    choices = {store.get(f"backend/{worker}").decode() for worker in range(size)}
    return wanted if len(choices) == 1 else "gloo"


def torchrun_count(name: str) -> int:
    """torchrun's `MAX_RESTARTS`, or this host's `RESTART_COUNT`; 0 without torchrun."""
    return int(os.environ.get(f"TORCHELASTIC_{name}", 0))


def lock_patience(timeout: float) -> float:
    """How long to wait for a folder. A lost host's lock lasts until the file server gives it up."""
    restarted = torchrun_count("RESTART_COUNT") or "SLURM_RESTART_COUNT" in os.environ
    return min(timeout, _LOCK_SECONDS) if restarted or _spans_hosts() else 0


def _spans_hosts() -> bool:
    return os.environ.get("GROUP_WORLD_SIZE", "1") != "1"


def elastic_warning() -> str | None:
    """Returns a warning if a host that joins this elastic job later would hang, or else None.

    torchrun announces its shared store only once, so a later host would wait for it in vain.
    """
    if (
        torchrun_count("MAX_RESTARTS")
        and _spans_hosts()
        and os.environ.get("TORCHELASTIC_RUN_ID") != "none"  # a static job, which none can join
        and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    ):
        return (
            "A host that joins this job later would make torchrun fail. To allow that, start "
            "torchrun with TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 on every host."
        )
    return None


def agree_on_attempt(store: dist.Store, rank: int, size: int) -> str:
    """A name that this set of workers shares, and that no earlier set on `store` had.

    torchrun keeps its store through restarts, and its count of them differs between hosts. So each
    worker greets with a new word, and believes only the answer to that word.
    """
    word = secrets.token_hex(8)
    if rank != 0:
        store.set(f"alf_ddp/greeting/{rank}", word)
        attempt = store.get(f"alf_ddp/answer/{word}").decode()
        store.set(f"alf_ddp/{attempt}/heard/{rank}", "")
        return attempt
    waiting, deadline = list(range(1, size)), time.monotonic() + _START_UP.total_seconds()
    while waiting := [w for w in waiting if not store.check([f"alf_ddp/{word}/heard/{w}"])]:
        if time.monotonic() > deadline:
            raise dist.DistStoreError("timed out")
        for worker in waiting:
            store.set(f"alf_ddp/answer/{store.get(f'alf_ddp/greeting/{worker}').decode()}", word)
        time.sleep(0.02)
    return word


def join_local(path: str, rank: int, size: int, backend: str, timeout: float) -> None:
    """Meets the other workers through a file, so no port is claimed, and talks over loopback."""
    loopback = "lo0" if "lo0" in dict(socket.if_nameindex()).values() else "lo"  # macOS's name
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    _join(dist.FileStore(path, size), rank, size, backend, timeout)


def use_backend(backend: str) -> None:
    """Joins again with gloo, if the group is one of ours with NCCL, and any worker needs that.

    A script may name its devices only after it has been started. All workers call this.
    """
    if joined := _joined.get(dist.group.WORLD):
        store, before, timeout = joined
        if "nccl" in before and "gloo" in all_gather(backend, "the other workers' devices"):
            layout = rank(), world_size()
            leave()
            _join(dist.PrefixStore("again", store), *layout, "gloo", timeout)


@contextmanager
def second_group(timeout: float) -> Iterator[Any]:
    """All workers again, on the CPU, for collectives that run beside the others. None if alone."""
    if world_size() == 1:
        yield None
        return
    with waiting_for("the other workers to get ready"), batch_scheduling():
        group = dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout))
        _wait_until_connected(group)
    yield group
    dist.destroy_process_group(group)  # not after a failure: the others may still be in it


def _wait_until_connected(group: Any) -> None:
    """gloo lets a worker go on as soon as its own connections stand.

    If that worker then left the group, as after a short job, the others would fail to connect.
    """
    dist.all_reduce(torch.zeros(1), group=group)


def leave() -> None:
    if dist.is_initialized():
        stop_sharing_memory()
        dist.destroy_process_group()


def _join(store: dist.Store, rank: int, size: int, backend: str, timeout: float) -> None:
    with waiting_for("the other workers to start"), batch_scheduling():
        store.set(f"started/{rank}", "")
        store.wait([f"started/{worker}" for worker in range(size)], _START_UP)
        dist.init_process_group(
            backend, store=store, rank=rank, world_size=size, timeout=timedelta(seconds=timeout)
        )
        _wait_until_connected(group_for(torch.device("cpu")))
    share_memory(timeout)
    _joined[dist.group.WORLD] = store, backend, timeout
