"""Splits a worker's time into phases. A process has one stopwatch, which runs while it trains."""

import ctypes
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch

ENVIRONMENT, INFERENCE, LEARNING, OTHER = "environment", "inference", "learning", "other"
COMMUNICATION, WAITING = "communication", "waiting"
PHASES = (ENVIRONMENT, INFERENCE, LEARNING, COMMUNICATION, WAITING, OTHER)


class Lap(NamedTuple):
    """One worker's seconds in each phase, and apart from those, in each exchange."""

    seconds: dict[str, float]
    exchanges: list[float]


class Stopwatch:
    """Measures the time of each phase. While `labels` is set, torch's profiler sees them too.

    Attributes:
        in_shared_memory: the seconds that native code has spent on exchanges so far, as a pair:
            working and waiting. The phase in which an exchange happens does not count them.
    """

    def __init__(self) -> None:
        self.labels = False
        self.in_shared_memory = (ctypes.c_double * 2)()
        self._counted = [0.0, 0.0]  # as much of that as earlier laps have
        self._phase: str | None = None
        self._since = 0.0
        self._lap = _new_lap()
        self._label = ExitStack()
        self._thread = 0
        self._queued: list[tuple[int, torch.cuda.Event, torch.cuda.Event]] = []

    @contextmanager
    def running(self) -> Iterator[None]:
        self._phase, self._since, self._lap = OTHER, self._now(), _new_lap()
        self._counted = self.in_shared_memory[:]
        self._thread, self._queued = threading.get_ident(), []
        try:
            yield
        finally:
            self._label.close()
            self._phase = None

    @contextmanager
    def paused(self) -> Iterator[None]:
        phase, self._phase = self.switch(self._phase), None
        self._count_shared_memory()
        try:
            yield
        finally:
            self._phase, self._since = phase, self._now()
            self._counted = self.in_shared_memory[:]

    def switch(self, phase: str | None) -> str | None:
        """Begins `phase`, and gives the one that this ends."""
        before = self._phase
        if before is not None and phase is not None:
            now = self._now()
            if before == COMMUNICATION:
                self._lap.exchanges.append(now - self._since)
            else:
                self._lap.seconds[before] += now - self._since
            self._phase, self._since = phase, now
            if self.labels and threading.get_ident() == self._thread:
                self._label.close()
                self._label.enter_context(torch.profiler.record_function(phase))
        return before

    def end_labels(self) -> None:
        self.labels = False
        self._label.close()

    def begin_exchange(self, device: torch.device) -> ExitStack:
        """Times an exchange until the result is closed. Every worker makes the same ones."""
        ending = ExitStack()
        if self._phase in (None, COMMUNICATION):
            return ending
        index = len(self._lap.exchanges)
        ending.callback(self.switch, self.switch(COMMUNICATION))
        if device.type == "cuda":  # the host only queues the exchange, and the stream waits for it
            stream = torch.cuda.current_stream(device)
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record(stream)
            ending.callback(self._queued.append, (index, start, end))
            ending.callback(end.record, stream)
        return ending

    def take_lap(self) -> Lap:
        """The time since the last call."""
        self.switch(self._phase)
        self._count_shared_memory()
        lap, self._lap = self._lap, _new_lap()
        for index, start, end in self._queued:
            end.synchronize()
            # The host met this delay later, when it waited for the update's end.
            unseen = start.elapsed_time(end) / 1000 - lap.exchanges[index]
            unseen = max(0, min(unseen, lap.seconds[LEARNING]))
            lap.exchanges[index] += unseen
            lap.seconds[LEARNING] -= unseen
        self._queued.clear()
        return lap

    def _now(self) -> float:
        return time.perf_counter() - self.in_shared_memory[0] - self.in_shared_memory[1]

    def _count_shared_memory(self) -> None:
        before, self._counted = self._counted, self.in_shared_memory[:]
        for phase, old, new in zip((COMMUNICATION, WAITING), before, self._counted, strict=True):
            self._lap.seconds[phase] += new - old


def mean_split(laps: Sequence[Lap]) -> dict[str, float]:
    """The seconds of each phase, as the mean over all workers' laps.

    The last worker to reach an exchange waits for nobody. So the shortest time that any spent in
    it is communication, and the rest is waiting.
    """
    split: dict[str, float] = dict.fromkeys(PHASES, 0.0)
    for lap in laps:
        for phase, seconds in [*lap.seconds.items(), (WAITING, sum(lap.exchanges))]:
            split[phase] += seconds / len(laps)
    shortest = sum(map(min, zip(*(lap.exchanges for lap in laps), strict=False)))
    split[COMMUNICATION] += shortest
    split[WAITING] = max(0.0, split[WAITING] - shortest)
    return split


def _new_lap() -> Lap:
    return Lap(dict.fromkeys(PHASES, 0.0), [])


stopwatch = Stopwatch()
