"""Starts a script in several local workers, and makes a process one of its job's workers."""

import logging
import os
import runpy
import signal
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from types import FrameType

import torch

from alf_ddp.distributed import collectives
from alf_ddp.distributed.collectives import rank, waiting_for, world_size
from alf_ddp.distributed.processes import group
from alf_ddp.distributed.processes.cores import default_threads
from alf_ddp.distributed.processes.group import under_torchrun
from alf_ddp.distributed.processes.hardware import choose_backend, choose_devices, why_no_gpu
from alf_ddp.distributed.processes.signals import STOP_SIGNALS
from alf_ddp.distributed.processes.spawning import launch
from alf_ddp.errors import InputError, Interrupted, TrainingError

_log = logging.getLogger(__name__)

DEFAULT_TIMEOUT = 1800  # a script may well do long work on rank 0 alone


def launch_script(
    command: Sequence[str], workers: int, threads: int | None, timeout: float, max_restarts: int
) -> None:
    """`command` is the script and its arguments."""
    if under_torchrun():
        raise InputError("torchrun starts the workers itself. Give it the script directly.")
    function = partial(_run, list(command), threads or default_threads(workers))
    launch(function, workers, default_backend(workers), timeout, max_restarts)


def _run(command: list[str], threads: int) -> None:
    torch.set_num_threads(threads)
    mine, total = str(rank()), str(world_size())
    os.environ.update(RANK=mine, LOCAL_RANK=mine, WORLD_SIZE=total, LOCAL_WORLD_SIZE=total)
    sys.argv = command
    sys.path.insert(0, str(Path(command[0]).resolve().parent))
    for number in STOP_SIGNALS:  # outside a training loop there is nothing to save
        signal.signal(number, _interrupt)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    try:
        with waiting_for("the exchange of gradients"):
            runpy.run_path(command[0], run_name="__main__")
    except SystemExit as end:
        _raise_unless_finished(end.code, command[0])
    finally:
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)


def _interrupt(number: int, _: FrameType | None) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # the launcher passes it on again
    raise Interrupted(number)


def _raise_unless_finished(code: object, script: str) -> None:
    if isinstance(code, int) and code - 128 in STOP_SIGNALS:
        raise Interrupted(code - 128)
    if code == 2:  # which a restart would only repeat
        raise InputError(
            f"{script} refused its input: it exited with status 2. Check the script's arguments."
        )
    if code:
        how = f"status {code}" if isinstance(code, int) else f"the message: {code}"
        raise TrainingError(f"{script} ended on worker {rank()} with {how}")


def join(timeout: float = DEFAULT_TIMEOUT, backend: str | None = None) -> None:
    if group.under_torchrun() and not collectives.in_group():
        group.join_torchrun(backend or default_backend(group.torchrun_layout()[1]), timeout)
        if collectives.rank() == 0 and (warning := group.elastic_warning()):
            _log.warning("%s", warning)


def default_backend(local_workers: int) -> str:
    """For a script whose devices are not yet known."""
    has_enough = torch.cuda.device_count() >= local_workers and not why_no_gpu("auto")
    return choose_backend(choose_devices("auto" if has_enough else "cpu", local_workers))


def join_on(request: str | torch.device, timeout: float) -> torch.device:
    """Joins, and gives this worker's device among those of `request`, as in `--device`."""
    _, local_workers, index = group.joined_layout()
    if reason := why_no_gpu(str(request)):
        _log.warning("The loop leaves the GPU unused, since %s.", reason)
    devices = choose_devices("cpu" if reason else str(request), local_workers)
    if devices[index] != "cpu":
        torch.cuda.set_device(devices[index])
    join(timeout, backend := choose_backend(devices))
    if collectives.in_group():
        group.use_backend(backend)
    return torch.device(devices[index])
