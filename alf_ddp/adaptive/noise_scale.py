"""The gradient noise scale, `tr(Σ) / |G|²` (McCandlish et al., 2018).

`G` is the true gradient and `Σ` the covariance of one sample's. A batch of `b` samples has
`E[b |g|²] = tr(Σ) + b |G|²`, so the parts of a batch and the whole of it give both unknowns.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from alf_ddp.distributed.collectives import all_sum, world_size
from alf_ddp.distributed.partitioned import PartitionedOptimizer, local_optimizer, local_pieces
from alf_ddp.errors import InputError

_WARM_UP = 2  # steps in which Adam's second moment is missing, or mere noise
_WINDOW = (8, 1000)  # the least and the most steps averaged over; between them, a quarter of all
# Where no signal shows through the noise, the estimate is capped at this many times the number of
# samples that it averages over.
_REACH = 30
# Adam bounds the step of a weight that it has hardly seen, such as a rare word's. So do we.
_OUTLIER = 1e-3


class NoiseScale:
    """A running estimate, in samples. With Adam or RMSprop, of the preconditioned gradient.

    Each worker adds up what it has seen, and communicates only in `merge`.
    """

    def __init__(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        self._optimizers = optimizers
        self._squares: dict[Tensor, Tensor] = {}
        self._count = 0
        self._merged = torch.zeros(5, dtype=torch.float64)
        self._mine = torch.zeros_like(self._merged)

    @property
    def value(self) -> float | None:
        """As of the last `merge`; None while there is nothing to go by."""
        spread, freedom, whole, steps, samples = self._merged.tolist()
        if freedom < 1e-9 or whole <= 0:
            return None
        trace = max(spread / freedom, 0.0)
        signal = max((whole - trace * steps) / samples, trace / (_REACH * samples))
        return float(trace / signal)

    def add(self, parameter: Tensor, gradient: Tensor, size: float) -> None:
        """Notes the mean `gradient` of a part that has `size` samples."""
        if gradient.is_sparse or gradient.is_complex():
            raise InputError(
                "The noise scale needs dense, real gradients. Use sparse=False in embedding "
                "layers, or leave out max_batch_size."
            )
        if parameter not in self._squares:
            dtype = torch.promote_types(parameter.dtype, torch.float32)
            self._squares[parameter] = parameter.new_zeros(parameter.shape, dtype=dtype)
        self._squares[parameter].addcmul_(gradient, gradient, value=size)

    def forget_parts(self) -> None:
        self._squares = {}

    @torch.no_grad()
    def measure(self, parts: int, own: float, total: float) -> None:
        """Ends a step, whose mean gradient over all workers is in `.grad`, not yet clipped.

        Args:
            parts: how many this worker has added.
            own, total: the samples in those, and in all workers'.
        """
        squares, self._squares = self._squares, {}
        self._count += 1
        if self._count <= _WARM_UP:
            return
        decay = 1 - 1 / min(max(self._count / 4, _WINDOW[0]), _WINDOW[1])
        self._merged *= decay
        self._mine *= decay
        in_parts, in_whole = self._norms(squares)
        # A partitioned worker has measured its slices alone, so the workers' norms add up.
        workers = world_size()
        slices = workers if isinstance(self._optimizers[0], PartitionedOptimizer) else 1
        sample = in_whole.new_tensor(
            [0, (parts - own / total) / slices, 0, 1 / workers, total / workers]
        )
        sample[0] = in_parts - own * in_whole
        sample[2] = total * in_whole * slices / workers
        self._mine = self._mine.to(sample) + torch.where(sample.isfinite().all(), sample, 0)

    def merge(self) -> None:
        """Every worker calls this."""
        self._merged += all_sum(self._mine.cpu(), "the gradient noise scale")
        self._mine = torch.zeros_like(self._mine)

    def follow_batch_size(self, old: int, new: int, noise_scale: float) -> None:
        """Moves Adam's mean squares to what they would be at the `new` size.

        They would take a thousand steps to get there, and until then its steps would be too short.
        """
        ratio = (1 + noise_scale / new) / (1 + noise_scale / old)
        for optimizer in map(local_optimizer, self._optimizers):
            for state in optimizer.state.values():
                for name in state.keys() & {"exp_avg_sq", "max_exp_avg_sq"}:
                    state[name].mul_(ratio)

    def state_dict(self) -> dict[str, Any]:
        """As of the last `merge`, and so the same on all workers."""
        return {"count": self._count, "sums": self._merged.tolist()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._count, self._merged = state["count"], self._merged.new_tensor(state["sums"])

    def _norms(self, squares: Mapping[Tensor, Tensor]) -> Tensor:
        """`[2]`: the sum of `size |g|²` over this worker's parts, and `|g|²` of the whole batch."""
        norms = []
        for optimizer in self._optimizers:
            moments = _second_moments(local_optimizer(optimizer))
            for parameter, span, holder in local_pieces(optimizer):
                if parameter.grad is None or (moments and holder not in moments):
                    continue
                mine = slice(span.start, span.stop)
                whole = parameter.grad.reshape(-1)[mine]
                whole = whole.to(torch.promote_types(whole.dtype, torch.float32)).square()
                parts = squares[parameter].view(-1)[mine] if parameter in squares else whole * 0
                if not moments:
                    norms += [parts.sum(), whole.sum()]
                    continue
                moment, correction, epsilon = moments[holder]
                weight = torch.maximum(moment.reshape(-1), whole * (_OUTLIER * correction))
                weight = weight.add_(epsilon**2 * correction).reciprocal_()
                norms += [parts.dot(weight) * correction, whole.dot(weight) * correction]
        return torch.stack(norms).double().view(-1, 2).sum(0) if norms else self._mine[:2] * 0


def _second_moments(optimizer: torch.optim.Optimizer) -> dict[Tensor, tuple[Tensor, float, float]]:
    """For each parameter: its running mean square, that mean's bias, and the optimizer's eps."""
    moments = {}
    for group in optimizer.param_groups:
        correction = None
        for parameter in group["params"]:
            state = optimizer.state.get(parameter, {})
            if (moment := state.get("exp_avg_sq", state.get("square_avg"))) is None:
                continue
            if correction is None:  # once, since reading the step may wait for a GPU
                decay = group["betas"][1] if "betas" in group else group.get("alpha", 0)
                correction = 1 - float(decay) ** float(state.get("step", torch.inf))
            epsilon = group.get("eps")
            moments[parameter] = moment, correction, epsilon if isinstance(epsilon, float) else 1e-8
    return moments
