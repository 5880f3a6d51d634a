"""How far two runs agree, and whether two groups differ by more than their seeds do."""

from typing import NamedTuple

import numpy as np
from scipy import stats

from alf_ddp.comparison.runs import Array, Run

MIN_SEEDS = 3
CONFIDENCE = 0.95

_ROUNDING = 1e-9


class Agreement(NamedTuple):
    """This many `episodes` are the same, up to `steps`. `parts_at` is None if all of them are."""

    episodes: int
    steps: int
    parts_at: int | None


class Difference(NamedTuple):
    mean: float
    low: float
    high: float


def agreement(first: Run, second: Run) -> Agreement:
    """Compares the episodes over the steps that both runs have taken."""
    common = min(first.steps, second.steps)
    a, b = (run.episodes[run.episodes[:, 0] <= common] for run in (first, second))
    size = min(len(a), len(b))
    same = np.isclose(a[:size], b[:size], rtol=0, atol=_ROUNDING, equal_nan=True).all(axis=1)
    if same.all() and len(a) == len(b):
        return Agreement(size, common, None)
    row = size if same.all() else int(same.argmin())
    parts_at = int(min(rows[row, 0] for rows in (a, b) if row < len(rows)))
    before = a[a[:, 0] < parts_at]
    return Agreement(len(before), int(before[:, 0].max(initial=0)), parts_at)


def are_identical(first: Run, second: Run) -> bool:
    """Whether both have come equally far, with the same bits in their episodes and weights."""
    return (
        first.steps == second.steps
        and np.array_equal(first.episodes, second.episodes, equal_nan=True)
        and first.weights_digest is not None
        and first.weights_digest == second.weights_digest
    )


def difference(first: Array, second: Array) -> Difference:
    """The mean of `second` less that of `first`, with Welch's confidence interval."""
    mean = float(second.mean() - first.mean())
    variances = np.array([values.var(ddof=1) / len(values) for values in (first, second)])
    if not variances.any():
        return Difference(mean, mean, mean)
    freedom = variances.sum() ** 2 / (variances**2 / [len(first) - 1, len(second) - 1]).sum()
    margin = float(stats.t.ppf((1 + CONFIDENCE) / 2, freedom) * np.sqrt(variances.sum()))
    return Difference(mean, mean - margin, mean + margin)
