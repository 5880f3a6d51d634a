"""Collectives that say what they waited for when they fail, and do nothing for a lone process."""

import math
import os
import re
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from alf_ddp.common.stopwatch import stopwatch
from alf_ddp.distributed.shared_memory import SHARED_TYPES, SharedMemory, connect
from alf_ddp.errors import InputError, TrainingError, printable
from alf_ddp.recording.backends.native.queue import run_queued

T = TypeVar("T")

_CPU = torch.device("cpu")
_HEARTBEAT_SECONDS = 0.2
# When one collective times out, others in flight get the second text, which names no source file.
_FROM_GLOO = re.compile("gloo/transport|Application timeout caused pair closure")
_PEER_IS_GONE = re.compile("remote process exited|closed by|reset by|ncclRemoteError|Broken pipe")

_cpu_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
_shared_memory: weakref.WeakKeyDictionary[Any, SharedMemory] = weakref.WeakKeyDictionary()


class WorkerTimeout(TrainingError):
    """Another worker did not arrive in time."""


class WorkerLost(TrainingError):
    """Another worker went away. Its own error is the one worth reading."""


def in_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    return dist.get_rank() if in_group() else 0


def world_size() -> int:
    return dist.get_world_size() if in_group() else 1


def group_for(device: torch.device) -> Any:
    """None, for the default group, unless that is NCCL's alone and `device` is the CPU.

    A gloo group is then made beside it, by all workers, as they come to the same collective.
    """
    if device.type != "cpu":
        return None
    if (world := dist.group.WORLD) not in _cpu_groups:
        has_cpu = "cpu:" in dist.get_backend_config()
        with batch_scheduling():
            _cpu_groups[world] = None if has_cpu else dist.new_group(backend="gloo")
    return _cpu_groups[world]


def share_memory(timeout: float) -> None:
    """If all workers are on one host, their CPU tensors go through shared memory from now on."""
    gather = partial(all_gather, what="the other workers to start")
    if world_size() > 1 and (shared := connect(rank(), world_size(), timeout, gather, _no_answer)):
        _shared_memory[dist.group.WORLD] = shared


def stop_sharing_memory() -> None:
    if shared := _shared_memory.pop(dist.group.WORLD, None):
        shared.close()


def shared_memory_for(tensor: torch.Tensor) -> SharedMemory | None:
    """None if the tensor has to travel over gloo or NCCL."""
    is_plain = tensor.is_cpu and tensor.is_contiguous() and tensor.dtype in SHARED_TYPES
    return _shared_memory.get(dist.group.WORLD) if is_plain else None


@contextmanager
def batch_scheduling() -> Iterator[None]:
    """Threads that start in here, as a new group's do, interrupt no other when they wake.

    gloo's receiving thread would take the core from one that holds its lock, and then spin for a
    time slice. Where workers fill the cores, that is most of a small collective's time.
    """
    with ExitStack() as stack:
        with suppress(AttributeError, OSError):  # only Linux has it, and a sandbox may refuse it
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def share(total: int, worker: int, num_workers: int) -> range:
    """The contiguous part of `range(total)` that a worker owns: 8 over 3 are 3, 3 and 2."""
    size, extra = divmod(total, num_workers)
    start = worker * size + min(worker, extra)
    return range(start, start + size + (worker < extra))


@contextmanager
def waiting_for(what: str) -> Iterator[None]:
    """Turns the transport's errors into ones that name `what` was awaited."""
    try:
        yield
    except RuntimeError as error:
        # gloo raises plain RuntimeErrors, which only their text tells from the model's own.
        text = str(error)
        if not isinstance(error, dist.DistError) and not _FROM_GLOO.search(text):
            raise
        # NCCL names the cause in its last line. Any C++ stack follows that.
        said = printable(" ".join(text.partition("Exception raised from")[0].split()))
        if re.search(r"timed out|timeout", said, re.IGNORECASE):
            raise _timeout(what, said if "NCCL" in said.upper() else "") from error
        if isinstance(error, dist.DistBackendError) and not _PEER_IS_GONE.search(said):
            raise TrainingError(
                f"worker {rank()} failed while waiting for {what}: {said}"
            ) from error
        raise _lost(what, said) from error


@contextmanager
def exchanging(what: str, device: torch.device = _CPU) -> Iterator[None]:
    """`waiting_for`, around a block that does nothing but communicate."""
    run_queued()  # another worker may be waiting in an exchange that this one has only queued
    with waiting_for(what), stopwatch.begin_exchange(device):
        yield


def _no_answer(what: str, worker: int, is_alive: bool) -> TrainingError:
    return _timeout(what) if is_alive else _lost(what, f"worker {worker} has ended")


def _lost(what: str, said: str) -> WorkerLost:
    return WorkerLost(f"worker {rank()} lost the others while waiting for {what}: {said}")


def _timeout(what: str, said: str = "") -> WorkerTimeout:
    return WorkerTimeout(
        f"worker {rank()} timed out waiting for {what}: another worker is frozen. "
        "If it is only slow, raise --collective_timeout." + (said and f" {said}")
    )


def all_sum(tensor: torch.Tensor, what: str) -> torch.Tensor:
    """Replaces `tensor` by its sum over the workers, and returns it."""
    return _all_reduce(tensor, dist.ReduceOp.SUM, what)


def all_max(tensor: torch.Tensor, what: str) -> torch.Tensor:
    """Replaces `tensor` by its elementwise maximum over the workers, and returns it."""
    return _all_reduce(tensor, dist.ReduceOp.MAX, what)


def _all_reduce(tensor: torch.Tensor, op: Any, what: str) -> torch.Tensor:
    if (workers := world_size()) == 1:
        return tensor
    is_sum = op == dist.ReduceOp.SUM
    # gloo adds three or more floats in an order of its own, and the transport must change no bit.
    needs_gloos_order = workers > 2 and is_sum and tensor.is_floating_point()
    if not needs_gloos_order and (shared := shared_memory_for(tensor)):
        one_each, in_turn = (1,) * workers, (0,) + (1,) * (workers - 1)
        shared.plan("add" if is_sum else "maximum", one_each, in_turn).run(tensor, what)
    else:
        with exchanging(what, tensor.device):
            dist.all_reduce(tensor, op, group_for(tensor.device))
    return tensor


def all_gather(value: T, what: str) -> list[T]:
    """Every worker's `value`, by rank."""
    values = [value] * world_size()
    if len(values) > 1:
        with exchanging(what):
            dist.all_gather_object(values, value, group_for(_CPU))
    return values


def copy_from_first_worker(tensors: Iterable[torch.Tensor], what: str) -> None:
    with waiting_for(what):
        for tensor in tensors:
            # Through .data, so that a graph that already holds the tensor stays usable.
            received = tensor.data.contiguous()
            dist.broadcast(received, 0, group_for(received.device))
            tensor.data.copy_(received)


@contextmanager
def patiently(what: str, limit: float = math.inf, group: Any = None) -> Iterator[None]:
    """A block that all workers leave together, the first waiting up to `limit` seconds.

    Workers exchange heartbeats meanwhile, so the timeout still catches a stopped process.
    The block itself must not communicate, unless the heartbeats have a `group` of their own.
    """
    if world_size() == 1:
        yield
        return
    with waiting_for(what):
        group = group or group_for(_CPU)
    done = threading.Event()
    errors: list[Exception] = []
    abandoned = False

    def beat() -> None:
        try:
            while True:
                busy = torch.tensor(int(not done.wait(_HEARTBEAT_SECONDS)))
                if abandoned:
                    return
                with waiting_for(what):  # not timed: the worker's own thread is at work
                    dist.all_reduce(busy, dist.ReduceOp.MAX, group)
                if not busy:
                    return
        except Exception as error:
            errors.append(error)

    heart = threading.Thread(target=beat, name="heartbeat", daemon=True)
    heart.start()
    try:
        yield
    except BaseException:
        abandoned = True
        raise
    finally:
        done.set()
    heart.join(None if limit == math.inf else limit)
    if heart.is_alive():
        abandoned = True
        raise _timeout(what)
    if errors:
        raise errors[0]


def on_each_worker(what: str, action: Callable[[], T], shared: type[Exception]) -> list[T]:
    """Every worker's result of `action`. If that raises a `shared` on any, all raise it."""
    mine: Any
    with patiently(what):
        try:
            mine = action()
        except shared as error:
            mine = error
    results = all_gather(mine, what)
    if errors := [result for result in results if isinstance(result, shared)]:
        raise errors[0]
    return results


def on_first_worker(what: str, action: Callable[[], T]) -> T:
    """Rank 0 alone does `action`. Every worker gets its result, or raises its `InputError`."""
    return cast(T, on_each_worker(what, lambda: rank() or action(), InputError)[0])
