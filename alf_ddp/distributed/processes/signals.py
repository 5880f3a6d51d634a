"""How a process ends: when a signal asks it to, and when its parent dies."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing import resource_tracker
from types import FrameType
from typing import NoReturn

from alf_ddp.common.torch_internals import signal_when_parent_dies
from alf_ddp.errors import InputError, Interrupted

if not hasattr(signal, "SIGUSR1"):
    raise InputError("alf_ddp trains on Linux and macOS. On Windows, run it in WSL.")

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)

# Programs such as make and timeout pass on a signal that the terminal has already sent.
_ECHO_SECONDS = 1.0
_PARENT_SECONDS = 0.5


@dataclass
class StopRequest:
    signal_number: int = 0  # 0 until a signal comes
    time: float = 0.0


@contextmanager
def deferred_signals() -> Iterator[StopRequest]:
    """Records the first stop signal in a `StopRequest`, for the caller to act on later.

    A second Ctrl-C raises `Interrupted` at once.
    """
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


@contextmanager
def spawning() -> Iterator[None]:
    """A block that starts new Pythons, in which stop signals wait for `deferred_signals`."""
    # They inherit the mask, so Ctrl-C cannot hit them in the middle of their imports.
    # Starting multiprocessing's tracker clears the mask, so that comes first.
    resource_tracker.ensure_running()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    # multiprocessing has each of them run the script, even one whose file is called <stdin>.
    main = vars(sys.modules["__main__"])
    hidden = {"__file__": main.pop("__file__")} if "__file__" in main and not has_script() else {}
    try:
        yield
    finally:
        main.update(hidden)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def has_script() -> bool:
    """Whether a new Python can import this one's `__main__`. It cannot a notebook's."""
    return os.path.isfile(getattr(sys.modules["__main__"], "__file__", ""))


def start_method() -> str:
    """For helper processes. A fork starts at once, but macOS's libraries do not survive one."""
    return "spawn" if sys.platform == "darwin" else "fork"


def start_helper() -> None:
    """The first call of a process that was started with `start_method`."""
    gc.freeze()  # the parent's garbage may own threads, which a fork would abort on joining
    die_with_parent()


def die_with_parent() -> None:
    """Ends this process when the one that started it dies. Linux kills even a frozen one."""
    signal_when_parent_dies(signal.SIGKILL)
    known = multiprocessing.parent_process()  # which may have died before we asked
    parent = os.getppid() if known is None else known.pid

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_PARENT_SECONDS)
        os._exit(1)

    threading.Thread(target=watch, name="parent", daemon=True).start()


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
