"""Runs a function in several local workers, and turns their failures into one error."""

import logging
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
from multiprocessing import connection, resource_tracker
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, TypeVar, cast

import torch.distributed as dist
import torch.multiprocessing

from alf_ddp.distributed.collectives import WorkerLost, WorkerTimeout
from alf_ddp.distributed.group import join_local
from alf_ddp.distributed.pickling import serialize
from alf_ddp.distributed.processes import (
    STOP_SIGNALS,
    StopRequest,
    deferred_signals,
    describe_exit,
    die_with_parent,
    exit_now,
)
from alf_ddp.errors import InputError, Interrupted, NotFinite, TrainingError, describe, printable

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
                f"written: {error.strerror}. Set TMPDIR to one that can."
            ) from error
        yield folder


def _start(folder: Path, num_workers: int, backend: str, timeout: float) -> list[BaseProcess]:
    # Workers inherit the mask, so Ctrl-C cannot hit them in the middle of their imports.
    # Starting multiprocessing's tracker clears the mask, so that comes first.
    resource_tracker.ensure_running()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        context = torch.multiprocessing.start_processes(
            _work, (folder, num_workers, backend, timeout), num_workers, join=False
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return list(context.processes)


def _work(rank: int, folder: Path, num_workers: int, backend: str, timeout: float) -> None:
    die_with_parent()
    try:
        function = pickle.loads((folder / "function").read_bytes())
        join_local(str(folder / "store"), rank, num_workers, backend, timeout)
        outcome = _Outcome(value=function())
        dist.destroy_process_group()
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
    for kind in (WorkerLost, WorkerTimeout, NotFinite, TrainingError, InputError):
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
            "by SIGABRT, as NCCL does to one that has waited too long; its own words are above. "
            f"If worker {stuck[0]} is only slow, raise --collective_timeout."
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
