"""Starts helper processes, such as those that step environments or load data."""

import multiprocessing
import os
from multiprocessing.connection import wait
from multiprocessing.context import ForkContext, ForkProcess
from typing import Any

from alf_ddp.distributed.processes.signals import start_method

_FORK_SECONDS = 5.0  # a healthy fork reports within milliseconds


class _CheckedFork(ForkProcess):
    """A fork that is made again if the child hangs before it runs any code of ours.

    That happens now and then in Python 3.11.7. Just after a collective, one of gloo's threads may
    hold the interpreter's lock on its list of threads. The child of a fork at that moment inherits
    the lock without the thread, and waits for it forever inside `os.fork`.
    """

    _report: int  # the end of a pipe, on which the child says that it runs

    @staticmethod
    def _Popen(process: Any) -> Any:
        seconds = _FORK_SECONDS
        while True:
            reader, process._report = os.pipe()
            try:
                child = ForkProcess._Popen(process)
                if wait([reader, child.sentinel], timeout=seconds):
                    return child
            finally:
                os.close(reader)
                os.close(process._report)
            child.kill()
            child.wait()
            seconds *= 2  # in case the machine is merely slow

    def run(self) -> None:
        os.write(self._report, b"!")
        os.close(self._report)
        super().run()


class _CheckedForkContext(ForkContext):
    Process = _CheckedFork


def helper_context() -> Any:
    """Returns the `multiprocessing` context for helper processes."""
    method = start_method()
    return _CheckedForkContext() if method == "fork" else multiprocessing.get_context(method)
