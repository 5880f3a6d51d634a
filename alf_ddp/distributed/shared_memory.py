"""Carries tensors between the workers of one Linux host, without gloo's sockets and threads.

The workers map one file in /dev/shm, which has no name and so cannot be left behind. To exchange,
each writes its rows there, signals the others through semaphores, waits for their signals, and
combines all rows. The native library does that, in `exchange.h`, and comes back here if it has to
wait for long. Each worker also holds a lock on one byte of the file. The kernel releases that lock
when the worker dies, which is how the others tell a dead worker from a slow one.
"""

import ctypes
import mmap
import os
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import IO, Any

import torch

from alf_ddp.common.stopwatch import stopwatch
from alf_ddp.distributed.processes.cores import usable_cores
from alf_ddp.recording.backends.native.library import Unavailable, library
from alf_ddp.recording.backends.native.queue import fail_with
from alf_ddp.recording.backends.native.writer import TYPES, ExchangePlan, map_functions

SHARED_TYPES = TYPES[:3]

_FOLDER = "/dev/shm"
_LINE = 64  # bytes of a cache line. Each semaphore has one to itself.
_BYTES_PER_WORKER = 2**19  # in each of two tables. A larger tensor goes in pieces.
_SPIN_SECONDS = 2e-3  # before a worker sleeps. Waking it again takes longer than most exchanges.
_SLEEP_SECONDS = 0.05  # between two looks at whether the awaited worker is alive

_SleepFor = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int64, ctypes.c_char_p)

# Makes the error for a worker that has not come. It takes what was awaited, the worker's rank, and
# whether that worker is still alive.
Complain = Callable[[str, int, bool], Exception]


class _Meeting(ctypes.Structure):
    """The struct of the same name in `exchange.h`."""

    _fields_ = (
        ("rank", ctypes.c_int64),
        ("workers", ctypes.c_int64),
        ("semaphores", ctypes.c_void_p),
        ("tables", ctypes.c_void_p),
        ("table_bytes", ctypes.c_int64),
        ("turn", ctypes.c_int64),
        ("spin_seconds", ctypes.c_double),
        ("sleep_for", _SleepFor),
        ("seconds", ctypes.c_void_p),
    )


class SharedMemory:
    """Exchanges tensors among one host's workers through a shared file.

    Every worker must make the same exchanges, from one thread.

    Attributes:
        plan: a cached version of `_plan`.
    """

    def __init__(
        self, file: IO[bytes], rank: int, workers: int, timeout: float, complain: Complain
    ) -> None:
        self._file, self._rank, self._workers = file, rank, workers
        self._timeout, self._complain = timeout, complain
        library()
        self._memory = torch.frombuffer(mmap.mmap(file.fileno(), _size(workers)), dtype=torch.uint8)
        self._meeting = _Meeting(
            rank=rank,
            workers=workers,
            semaphores=self._memory.data_ptr(),
            tables=self._memory.data_ptr() + workers**2 * _LINE,
            table_bytes=workers * _BYTES_PER_WORKER,
            # With more workers than cores, a spinning worker would hold up the one it waits for.
            spin_seconds=_SPIN_SECONDS if workers <= usable_cores() else 0,
            sleep_for=_SleepFor(self._sleep_for),
            seconds=ctypes.addressof(stopwatch.in_shared_memory),
        )
        self.plan = cache(self._plan)
        for sender in range(workers):
            if _libc().sem_init(self._semaphore_from(sender), 1, 0):
                raise OSError("This system has no semaphores between processes.")
        self._lock(rank)

    def close(self) -> None:
        """The others then take this worker to have ended."""
        self._file.close()

    def _plan(
        self, function: str, counts: tuple[int, ...], merges: tuple[int, ...]
    ) -> ExchangePlan:
        """How to combine all workers' rows with `function`, which is "add" or "maximum".

        Args:
            counts: how many rows each worker has.
            merges: for each row, how many times the last two results are combined after it.
        """
        return ExchangePlan(
            function=map_functions().index(function),
            first_row=sum(counts[: self._rank]),
            own_rows=counts[self._rank],
            merges=torch.frombuffer((ctypes.c_int64 * len(merges))(*merges), dtype=torch.long),
            meeting=ctypes.addressof(self._meeting),
        )

    def _sleep_for(self, sender: int, what: bytes) -> int:
        """Waits for the sender's signal. Returns 0 once it has come, or 1 after an error.

        An exception cannot pass through the calling C code, so `fail_with` is given the error.
        """
        try:
            semaphore, start = self._semaphore_from(sender), time.monotonic()
            while not _take_within(semaphore, _SLEEP_SECONDS):
                is_alive = self._is_alive(sender)
                if is_alive and time.monotonic() - start <= self._timeout:
                    continue
                if _take_within(semaphore, 0):  # it has signalled just before it ended
                    break
                raise self._complain(what.decode(), sender, is_alive)
        except BaseException as error:
            fail_with(error)
            return 1
        return 0

    def _semaphore_from(self, sender: int) -> int:
        return self._memory.data_ptr() + (sender * self._workers + self._rank) * _LINE

    def _lock(self, worker: int) -> None:
        """Locks that worker's byte. Several workers may lock that of a dead one."""
        # Imported here because Windows lacks it, and `signals` gives Windows a clear error.
        import fcntl

        kind = fcntl.LOCK_EX if worker == self._rank else fcntl.LOCK_SH
        fcntl.lockf(self._file, kind | fcntl.LOCK_NB, 1, worker)

    def _is_alive(self, worker: int) -> bool:
        try:
            self._lock(worker)
        except (BlockingIOError, PermissionError):
            return True
        return False


def connect(
    rank: int,
    workers: int,
    timeout: float,
    all_gather: Callable[[Any], list[Any]],
    complain: Complain,
) -> SharedMemory | None:
    """Every worker calls this. It gives None to all unless all can share memory."""
    with ExitStack() as stack:
        file = host = path = shared = None
        with suppress(OSError):
            host = _host()
            if rank == 0:
                file = stack.enter_context(tempfile.TemporaryFile(dir=_FOLDER))
                # Without this, a small /dev/shm would show only later, by a bus error.
                os.posix_fallocate(file.fileno(), 0, _size(workers))
                path = f"/proc/{os.getpid()}/fd/{file.fileno()}"
        hosts, (path, *_) = zip(*all_gather((host, path)), strict=True)
        if path is None or len(set(hosts)) > 1:
            return None
        with suppress(OSError, AttributeError, Unavailable):  # only Linux has all that this needs
            file = file or stack.enter_context(open(path, "r+b"))
            shared = SharedMemory(file, rank, workers, timeout, complain)
        if not all(all_gather(shared is not None)):
            return None
        stack.pop_all()
        return shared


def _host() -> tuple[str, ...]:
    """The same for processes that run on one kernel and in one container."""
    namespaces = [os.readlink(f"/proc/self/ns/{kind}") for kind in ("pid", "net")]
    return Path("/proc/sys/kernel/random/boot_id").read_text(), *namespaces


def _size(workers: int) -> int:
    return workers**2 * _LINE + 2 * workers * _BYTES_PER_WORKER


def _take_within(semaphore: int, seconds: float) -> bool:
    deadline = (ctypes.c_long * 2)(*divmod(time.time_ns() + int(seconds * 1e9), 10**9))
    return not _libc().sem_timedwait(semaphore, deadline)


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None)
    libc.sem_init.argtypes = ctypes.c_void_p, ctypes.c_int, ctypes.c_uint
    libc.sem_timedwait.argtypes = ctypes.c_void_p, ctypes.c_void_p
    return libc
