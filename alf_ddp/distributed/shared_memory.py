"""Carries tensors between the workers of one Linux host, without gloo's sockets and threads.

The workers map one file in /dev/shm, which has no name and so cannot be left behind. To exchange,
each writes its rows there, signals the others through semaphores, waits for their signals, and
combines all rows. Each worker also holds a lock on one byte of the file. The kernel releases that
lock when the worker dies, which is how the others tell a dead worker from a slow one.
"""

import ctypes
import mmap
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

_FOLDER = "/dev/shm"
_LINE = 64  # bytes of a cache line. Each semaphore has one to itself, and each row begins at one.
_BYTES_PER_WORKER = 2**19  # in each of two tables. A larger tensor goes in pieces.
_SMALL_BYTES = 2**16  # of a table; above it, dividing the work pays for a second wait
_SPIN_SECONDS = 2e-3  # before a worker sleeps. Waking it again takes longer than most exchanges.
_SLEEP_SECONDS = 0.05  # between two looks at whether the awaited worker is alive

# Takes rows `[N, size]` and a tensor `[size]`, into which it writes their sum or maximum.
Combine = Callable[[Sequence[Tensor], Tensor], object]


class NoAnswer(Exception):
    """Another worker has died, or with `is_alive`, has not arrived in time."""

    def __init__(self, worker: int, is_alive: bool) -> None:
        super().__init__(f"worker {worker} {'does not answer' if is_alive else 'has ended'}")
        self.is_alive = is_alive


class SharedMemory:
    """Every worker makes the same calls of `reduce`, from one thread."""

    def __init__(self, file: IO[bytes], rank: int, workers: int, timeout: float) -> None:
        self._file, self._rank, self._workers, self._timeout = file, rank, workers, timeout
        self._others = [worker for worker in range(workers) if worker != rank]
        # With more workers than cores, a spinning worker would hold up the one that it waits for.
        self._spin_seconds = _SPIN_SECONDS if workers <= len(os.sched_getaffinity(0)) else 0
        memory = torch.frombuffer(mmap.mmap(file.fileno(), _size(workers)), dtype=torch.uint8)
        self._address = memory.data_ptr()
        # Two tables take turns, so a worker can fill one while a slower worker reads the other.
        self._tables = memory[workers**2 * _LINE :].chunk(2)
        self._turn = 0
        self._rows = cache(self._find_rows)
        for sender in self._others:
            if _libc().sem_init(self._semaphore(sender, rank), 1, 0):
                raise OSError("This system has no semaphores between processes.")
        self._lock(rank)

    def reduce(self, parts: Sequence[Tensor], counts: Sequence[int], combine: Combine) -> Tensor:
        """Overwrites the first of `parts` with the combination of all workers' parts, and gives it.

        Args:
            parts: contiguous, and all of one shape and type.
            counts: how many parts each worker has.
        """
        count, first_row, out = sum(counts), sum(counts[: self._rank]), parts[0]
        flat = [part.detach().view(-1) for part in parts]
        most = len(self._tables[0]) // count // _LINE * _LINE // out.itemsize
        for start in range(0, out.numel(), most):
            pieces = flat if out.numel() <= most else [x[start : start + most] for x in flat]
            result = pieces[0]
            rows = self._next_rows(count, like=result)
            for row, piece in zip(rows[first_row:], pieces, strict=False):
                row.copy_(piece)
            self._meet()
            if self._workers == 2 or count * result.nbytes <= _SMALL_BYTES:
                combine(rows, result)
                continue
            # Each worker combines one slice, and so reads no more than in an all-reduce.
            (shared_result,) = self._next_rows(1, like=result)
            width = -(-len(result) // self._workers)
            own = slice(self._rank * width, (self._rank + 1) * width)
            combine([row[own] for row in rows], shared_result[own])
            self._meet()
            result.copy_(shared_result)
        return out

    def close(self) -> None:
        """The others then take this worker to have ended."""
        self._file.close()

    def _next_rows(self, count: int, like: Tensor) -> Sequence[Tensor]:
        self._turn = 1 - self._turn
        return self._rows(self._turn, count, len(like), like.dtype)

    def _find_rows(self, turn: int, count: int, size: int, dtype: torch.dtype) -> Sequence[Tensor]:
        row_bytes = -(-size * dtype.itemsize // _LINE) * _LINE
        with torch.inference_mode(False):  # they are used again, in any mode
            table = self._tables[turn][: count * row_bytes].view(dtype).view(count, -1)
            return table[:, :size].unbind()

    def _meet(self) -> None:
        """Returns once all workers have called this. What they wrote before can then be read."""
        for receiver in self._others:
            _libc().sem_post(self._semaphore(self._rank, receiver))
        start = time.monotonic()
        for sender in self._others:
            semaphore = self._semaphore(sender, self._rank)
            while _libc().sem_trywait(semaphore):
                waited = time.monotonic() - start
                if waited < self._spin_seconds:
                    os.sched_yield()
                elif _take_within(semaphore, _SLEEP_SECONDS):
                    break
                elif not (is_alive := self._is_alive(sender)) or waited > self._timeout:
                    if _take_within(semaphore, 0):  # it has signalled just before it ended
                        break
                    raise NoAnswer(sender, is_alive)

    def _semaphore(self, sender: int, receiver: int) -> int:
        return self._address + (sender * self._workers + receiver) * _LINE

    def _lock(self, worker: int) -> None:
        """Locks that worker's byte. Several workers may lock that of a dead one."""
        import fcntl  # which Windows lacks; `signals` says so

        kind = fcntl.LOCK_EX if worker == self._rank else fcntl.LOCK_SH
        fcntl.lockf(self._file, kind | fcntl.LOCK_NB, 1, worker)

    def _is_alive(self, worker: int) -> bool:
        try:
            self._lock(worker)
        except (BlockingIOError, PermissionError):
            return True
        return False


def connect(
    rank: int, workers: int, timeout: float, all_gather: Callable[[Any], list[Any]]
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
        with suppress(OSError, AttributeError):  # only Linux has all that this needs
            file = file or stack.enter_context(open(path, "r+b"))
            shared = SharedMemory(file, rank, workers, timeout)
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
    libc.sem_post.argtypes = libc.sem_trywait.argtypes = (ctypes.c_void_p,)
    libc.sem_timedwait.argtypes = ctypes.c_void_p, ctypes.c_void_p
    return libc
