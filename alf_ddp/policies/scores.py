"""The result of an evaluation."""

import math
import statistics
from dataclasses import dataclass
from typing import NamedTuple

from alf_ddp.environments.agents.adapter import OUTCOMES
from alf_ddp.environments.backends.interface import mean_infos


class Outcomes(NamedTuple):
    """Numbers of games. A game is won if the policy's team has a higher return than any other."""

    wins: int
    draws: int
    losses: int


@dataclass(frozen=True)
class Scores:
    """A `Scores` holds the results of an evaluation, with one list entry for each episode.

    Attributes:
        returns: each episode's sum of raw rewards. If a wrapper splits a game into several
            episodes, such as one for each life, the sum covers the whole game.
        lengths: each episode's number of steps.
        infos: the values in each episode's last `info` whose keys `create_environment.info_keys`
            names.
    """

    returns: list[float]
    lengths: list[int]
    infos: list[dict[str, float]]

    @property
    def mean(self) -> float:
        return statistics.fmean(self.returns)

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% Student's t confidence interval of the mean. One episode gives (-inf, inf)."""
        from scipy import stats  # slow to import

        if len(self.returns) < 2:
            return -math.inf, math.inf
        margin = float(stats.t.ppf(0.975, len(self.returns) - 1) * stats.sem(self.returns))
        return self.mean - margin, self.mean + margin

    @property
    def outcomes(self) -> "Outcomes | None":
        """The numbers of wins, draws and losses, or None if there was no opponent."""
        if not all(info.keys() >= set(OUTCOMES) for info in self.infos):
            return None
        return Outcomes(*(int(sum(info[key] for info in self.infos)) for key in OUTCOMES))

    def __str__(self) -> str:
        count, (low, high) = len(self.returns), self.interval
        spread = f"95% confidence interval {low:,.2f} to {high:,.2f}"
        if count < 2:
            spread = "one episode gives no confidence interval"
        lines = [
            f"Mean return {self.mean:,.2f} ({spread})",
            f"Episodes: {count:,}, with returns from {min(self.returns):,.2f} to "
            f"{max(self.returns):,.2f} and a mean length of {statistics.fmean(self.lengths):,.1f}",
        ]
        if outcomes := self.outcomes:
            shares = [f"{k} {x:,} ({x / count:.1%})" for k, x in outcomes._asdict().items()]
            lines.append(f"Against the opponent: {', '.join(shares)}")
        for key, mean in mean_infos(self.infos).items():
            if not (outcomes and key in OUTCOMES):
                lines.append(f"Mean {key}: {mean:,.4g}")
        return "\n".join(lines)
