"""Merges what all workers saw into one account of the run."""

import logging
import math
import time
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from alf_ddp.algorithms.diagnostics import with_critics_metrics
from alf_ddp.algorithms.groups import metrics_prefix
from alf_ddp.common.run_folder import RECENT_EPISODES
from alf_ddp.common.stopwatch import mean_split, stopwatch
from alf_ddp.distributed.collectives import all_gather, patiently, rank
from alf_ddp.distributed.summaries import Totals, merged
from alf_ddp.engine.engine import Engine
from alf_ddp.environments.backends.interface import Episode, flag_keys, mean_infos
from alf_ddp.storage.writer import RunWriter
from alf_ddp.training.callbacks.callback import Callback
from alf_ddp.training.reporting.console import Progress
from alf_ddp.training.reporting.profiler import fractions

if TYPE_CHECKING:
    from alf_ddp.training.callbacks.runner import Run

_log = logging.getLogger(__name__)

_SAVE_SECONDS = 60
_FIRST_EPISODES = 20


class Reporter(Callback):
    """Every worker has one, and calls it at the same points. Only rank 0 has the outputs."""

    def __init__(
        self,
        engine: Engine,
        info_keys: Sequence[str],
        writer: RunWriter | None,
        progress: Progress | None,
    ) -> None:
        self.iteration = self._first_iteration = 0
        self.seconds = 0.0
        self.owes_evaluation = False  # one is due at `iteration`, and a signal has prevented it
        self.split: dict[str, float] = defaultdict(float)  # seconds by phase, since this start
        self._recent_split: dict[str, float] = defaultdict(float)  # since the last summary
        self._engine, self._environment = engine, engine.environment
        self._first_update = engine.algorithm.num_updates
        self._execution: dict[str, str] = {}  # as last reported
        self._unseen_keys = set(info_keys)
        self._writer, self._progress = writer, progress
        self._recent: deque[Episode] = deque(maxlen=RECENT_EPISODES)
        self._flags: set[str] = set()  # keys of `info` that are False where they are missing
        self._num_episodes = 0
        self.first_returns: list[float] = []  # of the run's first episodes
        self._start = time.monotonic()
        self._last_summary = (0, 0.0)  # env_steps and seconds
        self._last_save = -float("inf")
        self._totals: Totals = {}  # of all workers, since the last summary

    @property
    def average_return(self) -> float | None:
        return _mean([episode.episode_return for episode in self._recent])

    @property
    def num_recent_episodes(self) -> int:
        return len(self._recent)

    @contextmanager
    def off_the_clock(self) -> Iterator[None]:
        """A block that does not count as training time."""
        start = time.monotonic()
        with stopwatch.paused():
            yield
        self._start += time.monotonic() - start

    def on_iteration(self, run: "Run") -> None:
        if self._engine.algorithm.num_updates > self._first_update:
            self._report_execution()

    def on_end(self, run: "Run") -> None:
        if run.iteration > self._first_iteration:
            self._report_execution()
        if run.is_finished:
            self._warn_of_unseen_keys()

    def evaluation_metrics(self, episodes: list[Episode]) -> dict[str, float | None]:
        """`episodes` are all workers'."""
        if rank() == 0:
            _log.info(
                "Evaluation at %s steps: return %s over %d episodes",
                f"{self._environment.env_steps:,}",
                f"{_mean([episode.episode_return for episode in episodes]):,.2f}",
                len(episodes),
            )
        averages = _averages(episodes, self._flags)
        return _finite({f"eval/{name}": value for name, value in averages.items()})

    def _report_execution(self) -> None:
        """Reports how acting and learning run, after the first update and whenever that changes."""
        engine = self._engine
        if self._writer and (execution := engine.describe_execution()) != self._execution:
            self._execution = execution
            self._writer.add_execution(execution)
            line = "Acting: {acting}. Learning: {learning}.".format_map(execution)
            line += execution["reason"] and f" Why: {execution['reason']}."
            is_broken = any(each.execution.is_broken for each in engine.learners.values())
            _log.log(logging.WARNING if is_broken else logging.INFO, "%s", line)

    def report(self, iteration: int) -> None:
        """Gathers what all workers have seen, and records the episodes that have ended."""
        mine = (
            self._environment.take_episodes(),
            self._engine.summaries.totals(),
            time.monotonic() - self._start,
            stopwatch.take_lap(),
        )
        episodes, totals, seconds, laps = zip(
            *all_gather(mine, "the other workers' metrics"), strict=True
        )
        for phase, spent in mean_split(laps).items():
            self.split[phase] += spent
            self._recent_split[phase] += spent
        self._totals = merged(totals)
        # One clock for all, so that they agree on when to save.
        self.iteration, self.seconds = iteration, seconds[0]
        ended = sorted((row for part in episodes for row in part), key=lambda r: (r[0], r[1].slot))
        self._recent.extend(episode for _, episode in ended)
        room = max(_FIRST_EPISODES - self._num_episodes, 0)
        self.first_returns += [episode.episode_return for _, episode in ended[:room]]
        self._num_episodes += len(ended)
        self._flags |= flag_keys([episode.info for _, episode in ended])
        self._unseen_keys.difference_update(*(episode.info for _, episode in ended))
        if self._num_episodes >= RECENT_EPISODES:
            self._warn_of_unseen_keys()
        if self._writer:
            self._writer.add_episodes(ended)
        if self._progress:
            self._progress.update(self._environment.env_steps, self.seconds, self.average_return)

    def summary(self, is_interim: bool = False) -> dict[str, float | None]:
        """The metrics as of the last report. An interim summary's means go on into the next."""
        steps = self._environment.env_steps
        old_steps, old_seconds = self._last_summary
        self._last_summary = steps, self.seconds
        metrics = {
            "iteration": self.iteration,
            "env_steps": steps,
            "seconds": self.seconds,
            "steps_per_second": (steps - old_steps) / (self.seconds - old_seconds),
            "episodes": self._num_episodes,
            "updates": self._engine.algorithm.num_updates,
        } | _averages(self._recent, self._flags)
        means = {name: total / count for name, (total, count) in self._totals.items() if count}
        for group in self._engine.learners:
            means = with_critics_metrics(means, metrics_prefix(group))
        for name, mean in means.items():
            metrics.setdefault(name, mean)
        if not is_interim:
            self._engine.summaries.start_from({})
        return _finite(metrics)

    def write(self, metrics: Mapping[str, float | None]) -> None:
        if self._writer:
            self._writer.add_summary(metrics)
            self._writer.add_split(fractions(self._recent_split), self._environment.env_steps)
        self._recent_split.clear()

    def save_model(self, force: bool) -> None:
        if force or self.seconds - self._last_save > _SAVE_SECONDS:
            self._last_save = self.seconds
            with patiently("the model to be saved"):
                if self._writer:
                    self._writer.save_model()

    def saved_state(self) -> dict[str, Any]:
        """As of the last report. Every worker calls this, and rank 0 syncs its files."""
        with patiently("the results to reach the disk"):
            files = self._writer and self._writer.sync()
        # Callbacks may have added to them since.
        totals = all_gather(self._engine.summaries.totals(), "the other workers' metrics")
        return {
            "iteration": self.iteration,
            "seconds": self.seconds,
            "episodes": self._num_episodes,
            "recent": [tuple(episode) for episode in self._recent],
            "first_returns": self.first_returns,
            "flags": sorted(self._flags),
            "last_summary": self._last_summary,
            "totals": merged(totals),
            "files": files,
            "owes_evaluation": self.owes_evaluation,
        }

    def resume(self, state: dict[str, Any], keeps_episodes: bool) -> None:
        """Takes `saved_state`, which has a place of its own in a checkpoint.

        Args:
            keeps_episodes: False if the recent ones are of another task, and count in no mean.
        """
        self._first_iteration = state["iteration"]
        self.iteration, self.seconds = state["iteration"], state["seconds"]
        self.owes_evaluation = state.get("owes_evaluation", False)
        self._start = time.monotonic() - self.seconds
        self._num_episodes, self._last_summary = state["episodes"], state["last_summary"]
        self._recent.extend(Episode(*episode) for episode in state["recent"] if keeps_episodes)
        self.first_returns = list(state.get("first_returns", ())) if keeps_episodes else []
        self._flags.update(state.get("flags", ()))
        self._unseen_keys.difference_update(*(episode.info for episode in self._recent))
        if rank() == 0:
            self._engine.summaries.start_from(state["totals"])

    def _warn_of_unseen_keys(self) -> None:
        if self._unseen_keys and self._num_episodes and rank() == 0:
            _log.warning(
                "create_environment.info_keys has %s, which no episode has ended with so far, or "
                "not as a number. Check that the info of an episode's last step has a number "
                "under that key.",
                ", ".join(map(repr, sorted(self._unseen_keys))),
            )
        self._unseen_keys.clear()


def stored_average_return(state: dict[str, Any]) -> float | None:
    return _mean([Episode(*episode).episode_return for episode in state["recent"]])


def _finite(metrics: Mapping[str, float | None]) -> dict[str, float | None]:
    """JSON has no NaN."""
    return {k: v if v is not None and math.isfinite(v) else None for k, v in metrics.items()}


def _averages(episodes: Sequence[Episode], flags: set[str]) -> dict[str, float | None]:
    averages = {
        "average_return": _mean([episode.episode_return for episode in episodes]),
        "average_episode_length": _mean([episode.length for episode in episodes]),
    }
    if any(episode.wrapped_return is not None for episode in episodes):
        averages["wrapped_return"] = _mean(
            [x.episode_return if x.wrapped_return is None else x.wrapped_return for x in episodes]
        )
    for key, mean in mean_infos([episode.info for episode in episodes], flags).items():
        averages[f"info/{key}"] = mean
    return averages


def _mean(values: Sequence[float]) -> float | None:
    return sum(values) / len(values) if values else None
