"""Shows how far a run is: one bar on a terminal, and plain lines elsewhere."""

import logging
import shutil
import sys

from tqdm import tqdm

_log = logging.getLogger(__name__)

_LINE_SECONDS = 10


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
