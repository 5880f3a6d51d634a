"""What a worker shows and keeps of a run as it goes: its log, and the progress bar."""

import json
import logging
import shutil
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from tqdm import tqdm

from alf_ddp.training.result import RunResult

_log = logging.getLogger(__name__)

_LINE_SECONDS = 10
_PROGRESS = "\x1eprogress "  # starts a line from one of several seeds, for their common display


class _Console(logging.Handler):
    """Shows rank 0's messages and any worker's warnings, unless a record says `console=False`."""

    def __init__(self, rank: int, is_quiet: bool) -> None:
        super().__init__(logging.WARNING if rank or is_quiet else logging.INFO)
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
def worker_log(path: Path, rank: int, is_quiet: bool) -> Iterator[None]:
    """Handles every logger, users' included, for the length of the block."""
    # The default lock is a named semaphore, which a killed worker would leave behind.
    tqdm.set_lock(threading.RLock())
    file = _File(path, encoding="utf-8", errors="backslashreplace")
    file.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    root = logging.getLogger()
    # A program's own console handler would repeat our lines, once for each worker.
    aside = [h for h in root.handlers if getattr(h, "stream", None) in (sys.stdout, sys.stderr)]
    ours = [file, _Console(rank, is_quiet)]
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
    def __init__(self, total_steps: int | None, in_group: bool) -> None:
        self._total, self._in_group = total_steps, in_group
        self._last_line = -float("inf")
        self._bar = _new_bar(total_steps)

    def update(self, steps: int, seconds: float, average_return: float | None) -> None:
        if self._in_group:
            sys.stderr.write(f"{_PROGRESS}{json.dumps([steps, seconds, average_return])}\n")
        parts = _pace(steps, self._total, steps / seconds)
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


class GroupProgress:
    """One display for the runs of several seeds, from what they write to their standard error."""

    def __init__(self, seeds: Sequence[int], steps_of_each: int | None) -> None:
        tqdm.set_lock(threading.RLock())  # as in `worker_log`
        self._each = steps_of_each
        self._steps = dict.fromkeys(seeds, 0)
        self._running: dict[int, tuple[float, float | None]] = {}  # steps/s, and the return
        self._finished, self._said = 0, set[str]()
        self._last_line = time.monotonic()
        self._bar = _new_bar(steps_of_each and steps_of_each * len(seeds))

    def say(self, text: str) -> None:
        tqdm.write(f"{text}\n", file=sys.stderr, end="")

    def relay(self, seed: int, lines: Sequence[str]) -> None:
        for line in lines:
            text, _, progress = line.partition(_PROGRESS)
            # Every seed has the same warnings about the settings.
            if text and not (text.startswith("warning") and text in self._said):
                self._said.update([text] if text.startswith("warning") else [])
                self.say(f"seed {seed}: {text}")
            if progress:
                self._steps[seed], seconds, average_return = json.loads(progress)
                self._running[seed] = self._steps[seed] / seconds, average_return
                self._draw()

    def end(self, seed: int, words: str, is_finished: bool) -> None:
        self._running.pop(seed, None)
        self._finished += is_finished
        if is_finished and self._each:
            self._steps[seed] = self._each
        self._draw()
        self.say(f"seed {seed}: {words}")

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _draw(self) -> None:
        steps, seeds = sum(self._steps.values()), len(self._steps)
        parts = [f"{self._finished}/{seeds} seeds"]
        if rate := sum(rate for rate, _ in self._running.values()):
            pace = _pace(steps, self._each and self._each * seeds, rate)
            parts += pace[1:] if self._bar is not None and self._each else pace  # for 80 columns
        if returns := [x for _, x in self._running.values() if x is not None]:
            ends = dict.fromkeys(f"{x:,.2f}" for x in (min(returns), max(returns)))
            parts.append(f"return {' to '.join(ends)}")
        if self._bar is not None:
            self._bar.n = min(steps, self._bar.total or steps)
            self._bar.set_description_str(", ".join(parts))
        elif rate and time.monotonic() - self._last_line >= _LINE_SECONDS:
            self._last_line = time.monotonic()
            self.say(", ".join(parts))


def closing_line(result: RunResult) -> str:
    average = result.average_return
    score = "no episode ended" if average is None else f"average return {average:,.2f}"
    why = f"{result.stopped_by} ended the run. " if result.stopped_by else ""
    return (
        f"{why}Finished {result.env_steps:,} steps in {result.seconds:,.1f} s "
        f"({result.env_steps / result.seconds:,.0f} steps/s), {score}."
    )


def _new_bar(total_steps: int | None) -> "tqdm[NoReturn] | None":
    if not sys.stderr.isatty():
        return None
    layout = "{percentage:3.0f}%|{bar}| {desc}" if total_steps else "{desc}"
    # tqdm draws nothing on a terminal that reports a size of 0.
    columns, rows = shutil.get_terminal_size()
    columns -= 3  # room for the echo of Ctrl-C, which would wrap the line
    return tqdm(total=total_steps, desc="starting", bar_format=layout, ncols=columns, nrows=rows)


def _pace(steps: int, total: int | None, rate: float) -> list[str]:
    if not total:
        return [f"{steps:,} steps", f"{rate:,.0f} steps/s"]
    left = tqdm.format_interval(max(total - steps, 0) / rate)
    return [f"{steps:,}/{total:,} steps", f"{rate:,.0f} steps/s", f"{left} left"]
