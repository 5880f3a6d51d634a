"""How far two runs agree, and whether two groups differ by more than their seeds do.

The interquartile mean, the probability of improvement and their intervals are those of Agarwal et
al. (2021), "Deep Reinforcement Learning at the Edge of the Statistical Precipice".
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from alf_ddp.comparison.means import Array, mean, standard_deviation, unit_of
from alf_ddp.comparison.run_data import Group, Run, common_steps

MIN_SEEDS = 3
CONFIDENCE = 0.95

_ROUNDING = 1e-9
_RESAMPLES = 50_000
_MOST_VALUES = 5_000_000  # of all resamples together
_VALUES_AT_ONCE = 250_000  # resamples are worked through in batches, to bound the memory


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
    """How far the episodes of two runs are the same.

    Attributes:
        episodes, steps: the number of equal episodes, and the step up to which they are equal.
        parts_at: the step of the first episode that differs; None if none does.
        is_identical: whether the runs are equally long, with the same bits in episodes and weights.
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
    middle = Estimate(*map(float, interquartile_mean(values))) if can_judge(values) else None
    return Summary(
        mean=float(mean(values)),
        standard_deviation=standard_deviation(values),
        interquartile_mean=middle,
    )


def contrast(baseline: Group, group: Group) -> Contrast:
    """At the last step for which all of their runs have values."""
    pairs = [(baseline.runs[0], group.runs[0])]
    if len(baseline.runs + group.runs) > 2:
        seeds = sorted(baseline.by_seed.keys() & group.by_seed.keys())
        pairs = [(baseline.by_seed[seed], group.by_seed[seed]) for seed in seeds]
    steps = common_steps([baseline, group])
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

    change = float(mean(second)) - float(mean(first))
    errors = np.array([standard_deviation(x) / math.sqrt(len(x)) for x in (first, second)])
    if not errors.any():
        return Estimate(value=change, low=change, high=change)
    unit = float(unit_of(errors))  # the degrees of freedom take the errors' fourth powers
    with np.errstate(invalid="ignore"):
        variances = (errors / unit) ** 2
        freedom = variances.sum() ** 2 / (variances**2 / [len(first) - 1, len(second) - 1]).sum()
    margin = float(stats.t.ppf((1 + CONFIDENCE) / 2, freedom)) * math.sqrt(variances.sum()) * unit
    return Estimate(value=change, low=change - margin, high=change + margin)


def interquartile_mean(values: Array) -> Array:
    """The mean of the middle half of the seeds, with its percentile bootstrap interval.

    Args:
        values: `[seeds, ...]`, all finite. A quarter of the seeds, rounded down, is dropped at
            each end.

    Returns:
        `[3, ...]`: the value, and the interval's two ends.
    """
    seeds, cut = len(values), len(values) // 4

    def middle(samples: Array) -> Array:
        return mean(np.sort(samples, axis=-1)[..., cut : seeds - cut])

    count = min(_RESAMPLES, max(_MOST_VALUES // values.size, 1000))
    random = np.random.default_rng(0)
    chosen = np.empty((count, seeds), dtype=np.min_scalar_type(seeds))
    for place in range(seeds):
        chosen[:, place] = random.integers(seeds, size=count)
    batches = _batches(chosen)
    estimates = []
    for column in values.reshape(seeds, -1).T:
        resampled = np.concatenate([middle(column[batch]) for batch in batches])
        estimates.append([middle(column), *_interval(resampled)])
    return np.array(estimates).T.reshape(3, *values.shape[1:])


def wins(first: Array, second: Array) -> Array:
    """`[len(second), len(first)]`: 1 where that of `second` is above, and 0.5 for a tie."""
    return np.asarray((second[:, None] > first) + 0.5 * (second[:, None] == first))


def probability_of_improvement(first: Array, second: Array) -> Estimate:
    """Estimates the probability that a seed of `second` scores above a seed of `first`.

    A tie counts half. The interval is a percentile bootstrap that resamples each side separately.
    """
    table = wins(first, second)
    random, count = np.random.default_rng(0), min(_RESAMPLES, _MOST_VALUES // max(table.shape))

    def times_chosen(seeds: int) -> NDArray[Any]:
        """`[count, seeds]`: how often each resample has each seed."""
        times = np.empty((count, seeds), dtype=np.min_scalar_type(seeds))
        for batch in _batches(times):
            batch[:] = random.multinomial(seeds, [1 / seeds] * seeds, size=len(batch))
        return times

    both = np.hstack([times_chosen(len(second)), times_chosen(len(first))])
    totals = [
        ((batch[:, : len(second)] @ table) * batch[:, len(second) :]).sum(axis=1)
        for batch in _batches(both)
    ]
    low, high = _interval(np.concatenate(totals) / table.size)
    return Estimate(value=float(table.mean()), low=float(low), high=float(high))


def _batches(resamples: NDArray[Any]) -> list[NDArray[Any]]:
    """Views of the rows of `[resamples, seeds]`."""
    return np.array_split(resamples, math.ceil(resamples.size / _VALUES_AT_ONCE))


def _interval(resampled: Array) -> Array:
    # Halved, since the quantile takes the difference of two neighbours, which could overflow.
    return 2 * np.quantile(resampled / 2, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])


def can_judge(values: Array) -> bool:
    return len(values) >= MIN_SEEDS and bool(np.isfinite(values).all())


def _are_identical(first: Run, second: Run) -> bool:
    return (
        first.steps == second.steps
        and np.array_equal(first.episodes, second.episodes, equal_nan=True)
        and first.weights_digest is not None
        and first.weights_digest == second.weights_digest
    )
