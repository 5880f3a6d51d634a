"""How far two runs agree, and whether two groups differ by more than their seeds do.

The interquartile mean, the probability of improvement and their intervals are those of Agarwal et
al. (2021), "Deep Reinforcement Learning at the Edge of the Statistical Precipice".
"""

from typing import NamedTuple

import numpy as np

from alf_ddp.comparison.runs import Array, Group, Run, common_steps

MIN_SEEDS = 3
CONFIDENCE = 0.95

_ROUNDING = 1e-9
_RESAMPLES = 50_000
_MOST_VALUES = 5_000_000  # of all resamples together


class Estimate(NamedTuple):
    """A value with its confidence interval."""

    value: float
    low: float
    high: float


class Summary(NamedTuple):
    """Of a group's final values. With too few seeds for it, `interquartile_mean` is None."""

    mean: float
    standard_deviation: float
    interquartile_mean: Estimate | None


class Agreement(NamedTuple):
    """This many `episodes` are the same, up to `steps`. `parts_at` is None if all of them are.

    Attributes:
        is_identical: both have come equally far, with the same bits in episodes and weights.
    """

    seeds: list[int]
    episodes: int
    steps: int
    parts_at: int | None
    is_identical: bool


class Contrast(NamedTuple):
    """A group against the baseline, at `steps`. The estimates are None if they cannot be made."""

    steps: int
    difference: Estimate | None
    probability_of_improvement: Estimate | None
    agreements: list[Agreement]


def summary(group: Group) -> Summary:
    values = group.values_at(group.steps)
    deviation = float(values.std(ddof=1)) if len(values) > 1 else float("nan")
    middle = Estimate(*map(float, interquartile_mean(values))) if can_judge(values) else None
    return Summary(float(values.mean()), deviation, middle)


def contrast(baseline: Group, group: Group) -> Contrast:
    """At the last step for which all of their runs have values."""
    pairs = [(baseline.runs[0], group.runs[0])]
    if len(baseline.runs + group.runs) > 2:
        seeds = sorted(baseline.by_seed.keys() & group.by_seed.keys())
        pairs = [(baseline.by_seed[seed], group.by_seed[seed]) for seed in seeds]
    steps = common_steps(baseline.runs + group.runs)
    agreements = [agreement(*pair) for pair in pairs]
    both = baseline.values_at(steps), group.values_at(steps)
    if not all(map(can_judge, both)):
        return Contrast(steps, None, None, agreements)
    return Contrast(steps, difference(*both), probability_of_improvement(*both), agreements)


def agreement(first: Run, second: Run) -> Agreement:
    """Compares the episodes over the steps that both runs have taken."""
    seeds, common = [first.seed, second.seed], min(first.steps, second.steps)
    a, b = (run.episodes[run.episodes[:, 0] <= common] for run in (first, second))
    size = min(len(a), len(b))
    same = np.isclose(a[:size], b[:size], rtol=0, atol=_ROUNDING, equal_nan=True).all(axis=1)
    if same.all() and len(a) == len(b):
        return Agreement(seeds, size, common, None, _are_identical(first, second))
    row = size if same.all() else int(same.argmin())
    parts_at = int(min(rows[row, 0] for rows in (a, b) if row < len(rows)))
    before = a[a[:, 0] < parts_at]
    return Agreement(seeds, len(before), int(before[:, 0].max(initial=0)), parts_at, False)


def difference(first: Array, second: Array) -> Estimate:
    """The mean of `second` less that of `first`, with Welch's confidence interval."""
    from scipy import stats  # slow to import

    mean = float(second.mean() - first.mean())
    variances = np.array([values.var(ddof=1) / len(values) for values in (first, second)])
    if not variances.any():
        return Estimate(mean, mean, mean)
    freedom = variances.sum() ** 2 / (variances**2 / [len(first) - 1, len(second) - 1]).sum()
    margin = float(stats.t.ppf((1 + CONFIDENCE) / 2, freedom) * np.sqrt(variances.sum()))
    return Estimate(mean, mean - margin, mean + margin)


def interquartile_mean(values: Array) -> Array:
    """The mean of the middle half of the seeds, with its percentile bootstrap interval.

    Args:
        values: `[seeds, ...]`. A quarter of the seeds, rounded down, is dropped at each end.

    Returns:
        `[3, ...]`: the value, and the interval's two ends.
    """

    def middle(samples: Array) -> Array:
        cut = len(samples) // 4
        return np.asarray(np.sort(samples, axis=0)[cut : len(samples) - cut].mean(axis=0))

    count = min(_RESAMPLES, max(_MOST_VALUES // values.size, 1000))
    chosen = np.random.default_rng(0).integers(len(values), size=(len(values), count))
    return np.stack([middle(values), *_interval(middle(values[chosen]))])


def probability_of_improvement(first: Array, second: Array) -> Estimate:
    """That a seed of `second` is above one of `first`, a tie counting half.

    The interval is a percentile bootstrap that resamples each side by itself.
    """
    wins = (np.sign(second[:, None] - first) + 1) / 2
    random, count = np.random.default_rng(0), min(_RESAMPLES, _MOST_VALUES // max(wins.shape))
    rows, columns = (random.multinomial(n, [1 / n] * n, count) / n for n in wins.shape)
    low, high = _interval(((rows @ wins) * columns).sum(axis=1)).clip(0, 1)
    return Estimate(float(wins.mean()), float(low), float(high))


def _interval(resampled: Array) -> Array:
    return np.quantile(resampled, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2], axis=0)


def can_judge(values: Array) -> bool:
    return len(values) >= MIN_SEEDS and bool(np.isfinite(values).all())


def _are_identical(first: Run, second: Run) -> bool:
    return (
        first.steps == second.steps
        and np.array_equal(first.episodes, second.episodes, equal_nan=True)
        and first.weights_digest is not None
        and first.weights_digest == second.weights_digest
    )
