"""What a batch size is worth, as in Pollux (Qiao et al., 2021): throughput times efficiency."""

import math
from collections.abc import Mapping

import numpy as np
import torch

Ladder = Mapping[int, int]  # batch sizes, rising, each with the parts that a worker takes it in


def gain(size: float, base: float, noise_scale: float | None) -> float:
    """How many steps of `base` samples one of `size` is worth: from 1, up to `size / base`.

    This is AdaScale's gain (Johnson et al., 2020). Per sample, it is the statistical efficiency.
    """
    if size <= base or noise_scale is None:
        return 1.0
    return size / base * (noise_scale + base) / (noise_scale + size)


def rate_factor(
    optimizer: torch.optim.Optimizer, size: float, base: float, noise_scale: float | None
) -> float:
    """For the learning rate: the gain for SGD, and a square root for those that normalize steps."""
    if isinstance(optimizer, torch.optim.SGD):
        return gain(size, base, noise_scale)
    return math.sqrt(max(size / base, 1))


def step_seconds(ladder: Ladder, measured: Mapping[int, float]) -> dict[int, float]:
    """The time of a step at each size: a cost for the step, for each part, and for each sample.

    A cost that the measurements cannot yet show is taken to be 0, so that larger sizes get tried.
    """
    from scipy.optimize import nnls  # slow to import, and most runs never choose a size

    shown = min(len(measured), 3 if len({ladder[size] for size in measured}) > 1 else 2)
    terms = {size: np.array([1, size, parts][:shown], float) for size, parts in ladder.items()}
    # Each row is divided by its time, so that the errors are relative.
    rows = np.stack([terms[size] / seconds for size, seconds in measured.items()])
    costs, _ = nnls(rows, np.ones(len(rows)))
    return {size: float(terms[size] @ costs) for size in ladder}


def goodputs(
    ladder: Ladder, measured: Mapping[int, float], base: int, noise_scale: float
) -> dict[int, float]:
    """For each size, the progress in a second, in steps of `base` samples."""
    times = step_seconds(ladder, measured)
    return {size: gain(size, base, noise_scale) / seconds for size, seconds in times.items()}
