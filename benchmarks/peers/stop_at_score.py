"""A gin import that ends our run by the rule that run_to_score.py has for the peers."""

import statistics
from collections.abc import Mapping
from typing import Any

import gin

from alf_ddp.training import Callback, Run


@gin.configurable
class StopAtScore(Callback):
    """`StopAtReturn` takes the mean of 100 episodes, which are all that a run on Pendulum has."""

    def __init__(self, score: float, episodes: int) -> None:
        self.score, self.episodes = score, episodes

    def on_summary(self, run: Run, metrics: Mapping[str, Any]) -> None:
        rows = (run.root_dir / "episodes.csv").read_text().splitlines()[1:]
        returns = [float(row.split(",")[2]) for row in rows[-self.episodes :]]
        if len(returns) == self.episodes and statistics.fmean(returns) >= self.score:
            run.stop()
