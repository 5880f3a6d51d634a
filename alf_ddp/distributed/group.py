"""Joins a process group: our launcher's, or the one that torchrun describes."""

import os
from datetime import timedelta

import torch.distributed as dist

from alf_ddp.distributed.collectives import waiting_for
from alf_ddp.errors import InputError

# Starting Python and torch can take far longer than a training step may.
_START_UP = timedelta(minutes=10)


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


def join_torchrun(backend: str, timeout: float) -> None:
    if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT") if name not in os.environ]:
        raise InputError(
            f"RANK and WORLD_SIZE are set, but not {' or '.join(missing)}. Start the command "
            "with torchrun, or unset RANK and WORLD_SIZE."
        )
    with waiting_for("the other workers to start"):
        store, rank, size = next(dist.rendezvous("env://", timeout=_START_UP))
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    _join(dist.PrefixStore(f"alf_ddp/{attempt}", store), rank, size, backend, timeout)


def join_local(path: str, rank: int, size: int, backend: str, timeout: float) -> None:
    """Meets the other workers through a file, so no port is claimed, and talks over loopback."""
    loopback = "lo" if os.uname().sysname == "Linux" else "lo0"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    _join(dist.FileStore(path, size), rank, size, backend, timeout)


def leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _join(store: dist.Store, rank: int, size: int, backend: str, timeout: float) -> None:
    with waiting_for("the other workers to start"):
        store.set(f"started/{rank}", "")
        store.wait([f"started/{worker}" for worker in range(size)], _START_UP)
        dist.init_process_group(
            backend, store=store, rank=rank, world_size=size, timeout=timedelta(seconds=timeout)
        )
