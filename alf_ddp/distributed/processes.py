"""How a process ends: when a signal asks it to, and when its parent dies."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import NoReturn

from alf_ddp.errors import Interrupted
from alf_ddp.torch_internals import signal_when_parent_dies

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)

# Programs such as make and timeout pass on a signal that the terminal has already sent.
_ECHO_SECONDS = 1.0


@dataclass
class StopRequest:
    signal_number: int = 0  # 0 until a signal comes
    time: float = 0.0


@contextmanager
def deferred_signals() -> Iterator[StopRequest]:
    """Notes the first stop signal for the block to act on. A later Ctrl-C raises `Interrupted`."""
    request = StopRequest()
    if threading.current_thread() is not threading.main_thread():
        yield request
        return

    # A launcher's worker gets each Ctrl-C twice. The second Ctrl-C is for the launcher to act on.
    launched = multiprocessing.parent_process() is not None

    def note(number: int, _: FrameType | None) -> None:
        if not request.signal_number:
            request.signal_number, request.time = number, time.monotonic()
        elif number != signal.SIGINT or launched:
            pass  # a scheduler may repeat itself, which must not cut the last save short
        elif time.monotonic() - request.time > _ECHO_SECONDS:
            raise Interrupted(number)

    handlers = {number: signal.signal(number, note) for number in STOP_SIGNALS}
    mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    try:
        yield request
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for number, handler in handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)


def die_with_parent() -> None:
    """Has Linux kill this process, even a frozen one, when the one that started it dies."""
    signal_when_parent_dies(signal.SIGKILL)
    parent = multiprocessing.parent_process()
    if parent is not None and os.getppid() != parent.pid:  # it died before we asked
        os._exit(1)


def exit_now(status: int) -> NoReturn:
    """Exits without the interpreter's clean-up, in which a broken process group can hang."""
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)


def describe_exit(code: int | None) -> str:
    if code is None or code >= 0:
        return f"exited with status {code}"
    hint = ", as happens when memory runs out" if code == -signal.SIGKILL else ""
    return f"was killed by {signal.Signals(-code).name}{hint}"
