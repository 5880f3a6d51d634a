"""Leaves the process group as Python exits, without a hang and without an abort.

gloo's threads let go of a collective's tensors after its result is out, and need Python's lock for
that. If Python is shutting down by then, it ends the thread, which aborts the process. The threads
are joined only as the last reference to their group goes, and `destroy_process_group` leaves some.
"""

import atexit
import gc
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType

import torch.distributed as dist

from alf_ddp.distributed.processes.signals import exit_now
from alf_ddp.errors import InputError, TrainingError, exit_status

_DESTROY_SECONDS = 5  # in case of a failure that left no trace, as `sys.exit(1)` does

_releases: dict[Callable[[], object], int] = {}  # each with the process that asked for it
_asked, _done = threading.Event(), threading.Event()
_failures: list[int] = []  # the exit status, if a command has failed


def leave_at_exit(release: Callable[[], object] = list) -> None:
    """Has this process leave its process group cleanly when Python exits.

    `release` must drop all of the caller's references to process groups, and return those groups.
    """
    if not _releases:  # now, since no thread can be started at the exit
        threading.Thread(target=_let_go, name="leaving", daemon=True).start()
    _releases[release] = os.getpid()


@contextmanager
def noting_failure() -> Iterator[None]:
    """For a block whose errors a command turns into its exit status."""
    _failures.clear()
    try:
        yield
    except (InputError, TrainingError) as error:
        _failures.append(exit_status(error))
        raise


@atexit.register  # as early as can be, since the first to be registered is the last to run
def _leave() -> None:
    if os.getpid() not in _releases.values():
        return
    # After a failure the others may be in a collective, and NCCL's destruction would wait for them.
    if _failures:
        exit_now(_failures[0])
    if not hasattr(sys, "last_value"):  # which an uncaught exception leaves
        _asked.set()
        _done.wait(_DESTROY_SECONDS)


def _let_go() -> None:
    _asked.wait()
    # The groups go last: a reducer would join the threads while it holds Python's lock.
    groups = [dist.group.WORLD, *(release() for release in _releases)]
    if dist.is_initialized():
        dist.destroy_process_group()
    _forget_default_arguments()
    gc.collect()
    groups.clear()
    _done.set()


def _forget_default_arguments() -> None:
    """A module of torch that is imported late, as by an optimizer, keeps `group=group.WORLD`."""
    modules = [each for name, each in sys.modules.items() if name.startswith("torch.distributed")]
    for function in [x for each in modules for x in vars(each).values()]:
        if type(function) is FunctionType and (defaults := function.__defaults__):
            function.__defaults__ = tuple(
                None if isinstance(each, dist.ProcessGroup) else each for each in defaults
            )
