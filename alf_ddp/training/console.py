"""What a worker shows and keeps of a run as it goes: its log, and the progress bar."""

import logging
import shutil
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tqdm import tqdm

_log = logging.getLogger(__name__)

_LINE_SECONDS = 10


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


class Progress:
    def __init__(self, total_steps: int | None) -> None:
        self._total = total_steps
        self._last_line = -float("inf")
        self._bar = None
        if sys.stderr.isatty():
            layout = "{percentage:3.0f}%|{bar}| {desc}" if total_steps else "{desc}"
            # tqdm draws nothing on a terminal that reports a size of 0.
            columns, rows = shutil.get_terminal_size()
            columns -= 3  # room for the echo of Ctrl-C, which would wrap the line
            self._bar = tqdm(
                total=total_steps, desc="starting", bar_format=layout, ncols=columns, nrows=rows
            )

    def update(self, steps: int, seconds: float, average_return: float | None) -> None:
        rate = steps / seconds
        parts = [f"{steps:,} steps", f"{rate:,.0f} steps/s"]
        if self._total:
            parts[0] = f"{steps:,}/{self._total:,} steps"
            parts.append(f"{tqdm.format_interval((self._total - steps) / rate)} left")
        if average_return is not None:
            parts.append(f"return {average_return:,.2f}")
        line = ", ".join(parts)
        if self._bar is not None:
            self._bar.n = steps
            self._bar.set_description_str(line)
        if seconds - self._last_line >= _LINE_SECONDS:
            self._last_line = seconds
            _log.info("%s", line, extra={"console": self._bar is None})

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
