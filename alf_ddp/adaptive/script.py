"""Runs a user's script in each of several local workers."""

import os
import runpy
import signal
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from types import FrameType

import torch

from alf_ddp.adaptive.joining import default_backend
from alf_ddp.distributed.collectives import rank, waiting_for, world_size
from alf_ddp.distributed.group import under_torchrun
from alf_ddp.distributed.hardware import usable_cores
from alf_ddp.distributed.launch import launch
from alf_ddp.distributed.processes import STOP_SIGNALS
from alf_ddp.errors import InputError, Interrupted, TrainingError


def launch_script(
    command: Sequence[str], workers: int, threads: int | None, timeout: float, max_restarts: int
) -> None:
    """`command` is the script and its arguments."""
    if under_torchrun():
        raise InputError("torchrun starts the workers itself. Give it the script directly.")
    function = partial(_run, list(command), threads or max(usable_cores() // workers, 1))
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
        raise InputError(f"{script} refused its input.")
    if code:
        how = f"status {code}" if isinstance(code, int) else f"the message: {code}"
        raise TrainingError(f"{script} ended on worker {rank()} with {how}")
