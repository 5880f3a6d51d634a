"""Means and deviations that are right for values of any size.

A simulator that blows up gives returns such as 1e200, whose squares overflow. These functions
therefore compute in a unit near the largest value. The unit is a power of two, so that dividing by
it rounds nothing. A value that is not finite gives a result that is not finite, without a warning.
"""

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]


def unit_of(values: Array) -> Array:
    """`[..., N]` to `[...]`: a power of two that is above half of the largest finite magnitude."""
    largest = np.abs(values).max(axis=-1, initial=0, where=np.isfinite(values))
    return np.asarray(np.ldexp(0.5, np.frexp(largest)[1]))


def mean(values: Array) -> Array:
    """Over the last axis. NaN if it is empty."""
    with np.errstate(invalid="ignore", over="ignore"):
        total = values.sum(axis=-1)
        if np.isfinite(total).all():
            return np.asarray(total / values.shape[-1])
        unit = unit_of(values)
        return np.asarray((values / unit[..., None]).mean(axis=-1) * unit)


def standard_deviation(values: Array) -> float:
    """Of a sample, `[N]`. NaN for fewer than two values."""
    if len(values) < 2:
        return float("nan")
    unit = float(unit_of(values))
    with np.errstate(invalid="ignore"):
        return float((values / unit).std(ddof=1)) * unit
