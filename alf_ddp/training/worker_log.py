"""Sends a worker's log to its own file, and what deserves it to the console."""

import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tqdm import tqdm


class _Console(logging.Handler):
    """Shows rank 0's messages and any worker's warnings, unless a record says `console=False`."""

    def __init__(self, rank: int) -> None:
        super().__init__(logging.WARNING if rank else logging.INFO)
        self._rank = rank

    def emit(self, record: logging.LogRecord) -> None:
        if not getattr(record, "console", True):
            return
        try:
            text = self.format(record).rstrip()
            if record.levelno >= logging.WARNING:
                worker = f" (worker {self._rank})" if self._rank else ""
                text = f"{record.levelname.lower()}{worker}: {text}"
            tqdm.write(f"{text}\n", file=sys.stderr, end="")  # one write, above the bar
        except Exception:
            self.handleError(record)


class _File(logging.FileHandler):
    """A full disk is reported once, by whatever writes results, and not for each line of log."""

    def flush(self) -> None:
        with suppress(OSError):
            super().flush()

    def close(self) -> None:
        with suppress(OSError):
            super().close()


@contextmanager
def worker_log(path: Path, rank: int) -> Iterator[None]:
    """Handles every logger, users' included, for the length of the block."""
    # The default lock is a named semaphore, which a killed worker would leave behind.
    tqdm.set_lock(threading.RLock())
    file = _File(path, encoding="utf-8", errors="backslashreplace")
    file.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    root = logging.getLogger()
    # A program's own console handler would repeat our lines, once for each worker.
    aside = [h for h in root.handlers if getattr(h, "stream", None) in (sys.stdout, sys.stderr)]
    ours = [file, _Console(rank)]
    level = root.level
    root.setLevel(min(level, logging.INFO))
    root.handlers = [handler for handler in root.handlers if handler not in aside] + ours
    logging.captureWarnings(True)
    try:
        yield
    finally:
        logging.captureWarnings(False)
        root.handlers = [handler for handler in root.handlers if handler not in ours] + aside
        root.setLevel(level)
        file.close()
