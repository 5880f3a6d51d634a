"""Callbacks that stop a run or record videos. They use only the public interface of `Run`."""

import logging
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from alf_ddp.common import run_folder
from alf_ddp.common.validation import Count, NonNegative, Number, Positive, check_fields, integers
from alf_ddp.environments import EnvironmentRecipe
from alf_ddp.errors import InputError, describe, import_extra, suggest
from alf_ddp.training.callbacks.callback import Callback, Metrics, trained_return
from alf_ddp.training.config import TrainerConfig
from alf_ddp.training.reporting.video import SUFFIXES

if TYPE_CHECKING:
    from alf_ddp.training.callbacks.runner import Run

_log = logging.getLogger(__name__)


class BundledCallback(Callback):
    """A callback that does not affect learning, so its settings may change when a run resumes."""

    def check(self, config: TrainerConfig, recipe: EnvironmentRecipe) -> None:
        """Raises `InputError` if this callback cannot work with the run's settings.

        The trainer calls this method before it creates the run folder.
        """

    def _require_evaluation(self, config: TrainerConfig) -> None:
        if not config.evaluate:
            raise InputError(f"{type(self).__name__} needs TrainerConfig.evaluate = True. Set it.")


class _MetricWatch(BundledCallback):
    metric: str | None
    _is_settled = False  # the metric has been seen, or warned of

    def check(self, config: TrainerConfig, recipe: EnvironmentRecipe) -> None:
        if not isinstance(self.metric, str | None):
            raise InputError(f"{type(self).__name__}.metric must be a metric's name, in quotes.")
        if (self.metric or "").startswith("eval/"):
            self._require_evaluation(config)

    def _value(self, run: "Run", metrics: Metrics, key: str) -> float | None:
        could_be_there = metrics["episodes"] and metrics["updates"]
        if key.startswith("eval/"):
            could_be_there = "eval/average_return" in metrics
        if could_be_there and not self._is_settled and key not in metrics and run.is_chief:
            name, remedy = type(self).__name__, suggest(key, metrics)
            remedy = remedy or f" The reported metrics are {', '.join(metrics)}."
            _log.warning("%s watches %r, which the run has not reported.%s", name, key, remedy)
        self._is_settled |= bool(could_be_there) or key in metrics
        return metrics.get(key)


def _is_over_episodes(metric: str) -> bool:
    """Whether it is a mean over training's latest episodes."""
    names = "average_return", "wrapped_return", "average_episode_length"
    return metric in names or metric.startswith("info/")


@dataclass(eq=False)
class StopAtReturn(_MetricWatch):
    """A callback that ends the run at the first summary whose return is at least `threshold`.

    Args:
        threshold: the value to reach.
        metric: the name of the metric to watch. The default is `eval/average_return` if the run
            evaluates, and otherwise `average_return`.
        min_episodes: a mean over training episodes counts only once it covers this many episodes,
            because the first few to end are often the lucky ones.
    """

    threshold: Number
    metric: str | None = None
    min_episodes: Annotated[int, integers(1, run_folder.RECENT_EPISODES)] = (
        run_folder.RECENT_EPISODES
    )

    def __post_init__(self) -> None:
        check_fields(self, StopAtReturn)

    def on_summary(self, run: "Run", metrics: Metrics) -> None:
        key = self.metric or ("eval/average_return" if run.config.evaluate else "average_return")
        value = self._value(run, metrics, key)
        if _is_over_episodes(key) and run.num_recent_episodes < self.min_episodes:
            return
        if value is not None and value >= self.threshold:
            run.stop()


@dataclass(eq=False)
class StopWithoutImprovement(_MetricWatch):
    """A callback that ends the run when a metric has stopped improving.

    A summary counts only if the metric could have improved since the last one that counted. For
    that, the policy must have been updated. If the metric is a mean over training episodes, another
    episode must also have ended.

    Args:
        patience: the run ends after this many summaries in a row without an improvement.
        min_delta: an improvement must beat the best value by more than this.
        metric: the name of the metric to watch. If the run evaluates, the default is the metric
            that chooses the best model. Otherwise it is the mean return of training episodes.
    """

    patience: Count = 10
    min_delta: NonNegative = 0.0
    metric: str | None = None

    def __post_init__(self) -> None:
        check_fields(self, StopWithoutImprovement)
        self._forget()

    def _forget(self) -> None:
        self._best, self._waited = -math.inf, 0
        self._updates = self._episodes = 0  # as of the last value that counted

    def on_start(self, run: "Run") -> None:
        # The same callback object may have been used in another run.
        if not run.iteration or run.has_new_task:
            self._forget()
        elif self._waited >= self.patience and not run.is_finished:  # the user lets it go on
            self._waited = 0

    def on_summary(self, run: "Run", metrics: Metrics) -> None:
        if run.config.evaluate:
            key = self.metric or run.config.best_metric or trained_return(metrics, "eval/")
        else:
            key = self.metric or trained_return(metrics, "")
        value = self._value(run, metrics, key)
        is_stale = _is_over_episodes(key) and metrics["episodes"] == self._episodes
        if value is None or is_stale or metrics["updates"] == self._updates:
            return
        self._updates, self._episodes = metrics["updates"], metrics["episodes"]
        self._waited += 1
        if value > self._best + self.min_delta:
            self._best, self._waited = value, 0
        if self._waited >= self.patience:
            run.stop()

    def state_dict(self) -> dict[str, Any]:
        counts = {"waited": self._waited, "updates": self._updates, "episodes": self._episodes}
        return {"best": self._best, "watched": self.metric, **counts}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._forget()
        if state.get("watched", self.metric) == self.metric:
            self._best, self._waited = state["best"], state["waited"]
            self._updates, self._episodes = state.get("updates", 0), state.get("episodes", 0)


@dataclass(eq=False)
class StopAfterTime(BundledCallback):
    """A callback that ends the run once it has trained for `seconds`.

    Training time from before a resume counts too.
    """

    seconds: Positive

    def __post_init__(self) -> None:
        check_fields(self, StopAfterTime)

    def on_iteration(self, run: "Run") -> None:
        if run.seconds >= self.seconds:
            run.stop()


@dataclass(eq=False)
class SaveVideos(BundledCallback):
    """A callback that records a video of one episode at each evaluation.

    The videos are saved in the run folder, as `videos/<iteration><suffix>`.

    Args:
        suffix: the video format, which is '.mp4', '.webm' or '.gif'.
    """

    suffix: str = ".mp4"

    def __post_init__(self) -> None:
        if self.suffix not in SUFFIXES:
            allowed = " or ".join(map(repr, SUFFIXES))
            raise InputError(f"SaveVideos.suffix is {self.suffix!r}; it must be {allowed}.")
        self._has_failed = False

    def check(self, config: TrainerConfig, recipe: EnvironmentRecipe) -> None:
        self._require_evaluation(config)
        if recipe.batched:
            raise InputError("A batched environment cannot be filmed. Leave out SaveVideos.")
        import_extra("av", "SaveVideos", "video")

    def on_start(self, run: "Run") -> None:
        self._has_failed = False

    def on_evaluation(self, run: "Run", metrics: Metrics) -> None:
        if self._has_failed:
            return
        try:
            run.record_video(run.root_dir / run_folder.VIDEOS / f"{run.iteration:09d}{self.suffix}")
        except Exception as error:  # a failed video should not end the run
            self._has_failed = True
            _log.warning("The run goes on without videos: %s", describe(error))
