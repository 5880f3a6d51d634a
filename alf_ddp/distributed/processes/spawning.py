"""Runs a function in local processes, and turns their failures into one error."""

import logging
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from multiprocessing import connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, TypeVar, cast

import torch.multiprocessing

from alf_ddp.distributed.collectives import WorkerLost, WorkerTimeout
from alf_ddp.distributed.processes.group import join_local
from alf_ddp.distributed.processes.leaving import leave_at_exit
from alf_ddp.distributed.processes.pickling import serialize
from alf_ddp.distributed.processes.signals import (
    StopRequest,
    deferred_signals,
    describe_exit,
    die_with_parent,
    exit_now,
    spawning,
)
from alf_ddp.errors import (
    CallbackError,
    InputError,
    Interrupted,
    NotFinite,
    TrainingError,
    describe,
    printable,
)

T = TypeVar("T")

# After one worker fails, how long the others get to notice and to close their files.
_GRACE_SECONDS = 2.0
_POLL_SECONDS = 0.1


@dataclass
class _Outcome:
    value: Any = None
    error: BaseException | None = None
    traceback: str = ""


def launch(
    function: Callable[[], T],
    num_workers: int,
    backend: str = "gloo",
    timeout: float = 300,
    max_restarts: int = 0,
) -> list[T]:
    """Calls `function` in each of `num_workers` new processes that form a process group.

    No worker outlives this call or this process. Stop signals are passed on, and stay pending in
    a worker until it enters `deferred_signals`.

    Args:
        max_restarts: how often to start all workers again after a failure that is not bad input.

    Returns:
        What each worker returned, by rank.
    """
    attempt = partial(_attempt, serialize(function), num_workers, backend, timeout)
    with deferred_signals() as stop:
        for restart in range(1, max_restarts + 1):
            try:
                return attempt(stop)
            except TrainingError as error:
                if stop.signal_number or isinstance(error, NotFinite):  # that would only repeat
                    raise
                sys.stderr.write(f"warning: {error} Restart {restart} of {max_restarts} follows.\n")
        return attempt(stop)


def _attempt(
    function: bytes, num_workers: int, backend: str, timeout: float, stop: StopRequest
) -> list[Any]:
    with _meeting_place(function) as folder:
        workers = _start(folder, num_workers, backend, timeout)
        try:
            _supervise(workers, stop)
        finally:
            codes = [worker.exitcode for worker in workers]
            for worker in workers:
                worker.kill()
            for worker in workers:
                worker.join()
        outcomes = [_read_outcome(folder, rank) for rank in range(num_workers)]
    if error := _first_cause(outcomes, codes):
        raise error
    return [outcome.value for outcome in outcomes if outcome]


def check_launch(value: object) -> None:
    """Refuses now what `launch` would refuse of a function that holds `value`."""
    with _meeting_place(serialize(value)):
        pass


@contextmanager
def _meeting_place(function: bytes) -> Iterator[Path]:
    with ExitStack() as stack:
        try:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="alf_ddp-")))
            (folder / "function").write_bytes(function)
        except OSError as error:
            where = tempfile.tempdir or os.environ.get("TMPDIR", "/tmp")
            raise InputError(
                f"Workers meet in the temporary folder {printable(where)}, which cannot be "
                f"written: {error.strerror}. Set TMPDIR to a folder that can be written."
            ) from error
        yield folder


def _start(folder: Path, num_workers: int, backend: str, timeout: float) -> list[BaseProcess]:
    with spawning():
        context = torch.multiprocessing.start_processes(
            _work, (folder, num_workers, backend, timeout), num_workers, join=False
        )
    return list(context.processes)


def _work(rank: int, folder: Path, num_workers: int, backend: str, timeout: float) -> None:
    def in_group() -> Any:
        function = pickle.loads((folder / "function").read_bytes())
        join_local(str(folder / "store"), rank, num_workers, backend, timeout)
        leave_at_exit()
        return function()

    die_with_parent()
    _leave_outcome(in_group, folder, rank)


def _leave_outcome(function: Callable[[], Any], folder: Path, rank: int) -> None:
    try:
        outcome = _Outcome(value=function())
    except BaseException as error:
        outcome = _Outcome(error=_portable(error, rank), traceback=traceback.format_exc())
    (folder / f"{rank}.part").write_bytes(serialize(outcome))
    (folder / f"{rank}.part").rename(folder / f"{rank}.outcome")
    if outcome.error is not None:
        logging.shutdown()
        exit_now(1)


def _portable(error: BaseException, rank: int) -> BaseException:
    """The error as one of our own types, which the launcher can always unpickle."""
    if isinstance(error, Interrupted):
        return Interrupted(error.signal_number)
    for kind in (WorkerLost, WorkerTimeout, NotFinite, CallbackError, TrainingError, InputError):
        if isinstance(error, kind):
            return kind(describe(error))
    return TrainingError(f"worker {rank} failed: {describe(error)}")


def _supervise(workers: Sequence[BaseProcess], stop: StopRequest) -> None:
    """Returns when all workers have ended, or soon after one has failed."""
    deadline = float("inf")
    passed_on = False
    while time.monotonic() < deadline:
        running = [worker for worker in workers if worker.exitcode is None]
        if not running:
            return
        if any(worker.exitcode for worker in workers):
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        if stop.signal_number and not passed_on:
            passed_on = True
            for worker in running:
                os.kill(cast(int, worker.pid), stop.signal_number)
        connection.wait([worker.sentinel for worker in running], _POLL_SECONDS)


def _read_outcome(folder: Path, rank: int) -> _Outcome | None:
    path = folder / f"{rank}.outcome"
    return pickle.loads(path.read_bytes()) if path.exists() else None


def _first_cause(
    outcomes: Sequence[_Outcome | None], codes: Sequence[int | None]
) -> BaseException | None:
    """The failure that the others follow from. A code of None marks a worker that we killed."""
    errors: list[BaseException] = []
    aborted = [rank for rank, code in enumerate(codes) if code == -signal.SIGABRT]
    stuck = [r for r, outcome in enumerate(outcomes) if outcome is None and codes[r] is None]
    if aborted and stuck and not any(outcomes):  # NCCL raises nothing, and ends the one that waits
        return WorkerTimeout(
            f"No answer from worker {', '.join(map(str, stuck))}. Worker {aborted[0]} was killed "
            "by SIGABRT, as NCCL does to a worker that has waited too long. NCCL's own message "
            f"is above. If worker {stuck[0]} is only slow, raise --collective_timeout."
        )
    for rank, (outcome, code) in enumerate(zip(outcomes, codes, strict=True)):
        if outcome is None and code is not None:
            errors.append(TrainingError(f"worker {rank} {describe_exit(code)}."))
        elif outcome is not None and outcome.error is not None:
            outcome.error.add_note(f"In worker {rank}:\n{outcome.traceback}")
            errors.append(outcome.error)
    silent = [str(rank) for rank, outcome in enumerate(outcomes) if outcome is None]
    cause = min(
        errors,
        key=lambda error: (isinstance(error, WorkerLost), isinstance(error, WorkerTimeout)),
        default=None,
    )
    if silent and (cause is None or isinstance(cause, WorkerTimeout)):
        return WorkerTimeout(f"No answer from worker {', '.join(silent)}; {cause or 'it hung.'}")
    return cause


class WatchedProcess:
    """Calls a function in a new process, alone, and hands its standard error to this one.

    It has signals as a worker of `launch` does, may start workers itself, and dies with this one.
    """

    def __init__(self, function: Callable[[], object]) -> None:
        context = multiprocessing.get_context("spawn")
        self._stack = ExitStack()
        self._folder = self._stack.enter_context(_meeting_place(serialize(function)))
        self.stderr, theirs = context.Pipe(duplex=False)
        self._stack.enter_context(self.stderr)
        self._process = context.Process(target=_work_alone, args=(self._folder, theirs))
        with spawning(), theirs:
            self._process.start()
        self.pid, self._open_line = cast(int, self._process.pid), b""

    def poll(self) -> tuple[list[str], Any]:
        """Returns the process's new lines of standard error, and its outcome.

        The outcome is None while the process runs, and then what its function returned or raised.
        """
        code, text = self._process.exitcode, self._open_line
        while self.stderr.poll() and (more := os.read(self.stderr.fileno(), 2**16)):
            text += more
        *lines, self._open_line = (text if code is None else text + b"\n").split(b"\n")
        decoded = [line.decode(errors="replace") for line in lines if line.strip()]
        if code is None:
            return decoded, None
        with self._stack:
            if (outcome := _read_outcome(self._folder, 0)) is None:
                return decoded, TrainingError(f"its process {describe_exit(code)}.")
        return decoded, outcome.error or outcome.value

    def kill(self) -> None:
        with self._stack:
            self._process.kill()
            self._process.join()


def _work_alone(folder: Path, stderr: connection.Connection) -> None:
    die_with_parent()
    with stderr:
        os.dup2(stderr.fileno(), 2)
    _leave_outcome(lambda: pickle.loads((folder / "function").read_bytes())(), folder, 0)
