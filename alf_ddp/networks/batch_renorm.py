"""Batch renormalization (Ioffe, 2017), with the statistics of all workers' rows."""

import torch
from torch import Tensor, nn

from alf_ddp.common.validation import CountOrZero, Positive, PositiveFraction, check_arguments
from alf_ddp.distributed import global_moments, update_once
from alf_ddp.recording import recordable

_MOST_SCALE, _MOST_SHIFT = 3, 5  # r_max and d_max of the paper


@recordable(parts=False)
class BatchRenorm(nn.Module):
    """Batch renormalization, which corrects the output in training towards that in evaluation.

    In training, the layer computes `(x - batch mean) / batch std * r + d`. The corrections `r` and
    `d` carry no gradient. Within their limits, they make the result equal to
    `(x - running mean) / running std`. The batch's statistics are taken over all workers.

    Args:
        num_features: the size of the input's second dimension.
        momentum: the fraction by which each batch moves the running statistics.
        warm_up: the number of initial batches that get plain batch normalization, as in CrossQ.
    """

    def __init__(
        self,
        num_features: int,
        momentum: PositiveFraction = 0.01,
        warm_up: CountOrZero = 100_000,
        eps: Positive = 1e-3,
    ) -> None:
        super().__init__()
        check_arguments("BatchRenorm", BatchRenorm.__init__, locals())
        self.momentum, self.warm_up, self.eps = momentum, warm_up, eps
        self.weight = nn.Parameter(torch.ones(num_features))
        self.bias = nn.Parameter(torch.zeros(num_features))
        self.running_mean: Tensor
        self.running_var: Tensor
        self.batches: Tensor
        self.register_buffer("running_mean", torch.zeros(num_features))
        self.register_buffer("running_var", torch.ones(num_features))
        self.register_buffer("batches", torch.zeros((), dtype=torch.long))

    def forward(self, values: Tensor) -> Tensor:
        """Normalizes `values`, `[B, num_features, ...]`. The result has the same shape."""
        mean, scale = self.running_mean, (self.running_var + self.eps).rsqrt()
        shift: Tensor = self.bias
        if self.training:
            mean, variance, count = global_moments(values, dim=[0, *range(2, values.dim())])
            r, d = self._corrections(mean.detach(), variance.detach(), running_scale=scale)
            scale, shift = r * (variance + self.eps).rsqrt(), self.bias + d * self.weight
            update_once(lambda: self._update(mean, variance, has_rows=count > 0))
        scale = scale * self.weight
        shape = -1, *[1] * (values.dim() - 2)
        return values * scale.view(shape) + (shift - mean * scale).view(shape)

    def _corrections(
        self, mean: Tensor, variance: Tensor, running_scale: Tensor
    ) -> tuple[Tensor, Tensor]:
        r = ((variance + self.eps).sqrt() * running_scale).clamp(1 / _MOST_SCALE, _MOST_SCALE)
        d = ((mean - self.running_mean) * running_scale).clamp(-_MOST_SHIFT, _MOST_SHIFT)
        is_warm = self.batches >= self.warm_up
        return torch.where(is_warm, r, 1), torch.where(is_warm, d, 0)

    def _update(self, mean: Tensor, variance: Tensor, has_rows: Tensor) -> None:
        """A batch has no rows if all of its agents are absent."""
        mean = torch.where(has_rows, mean, self.running_mean)
        variance = torch.where(has_rows, variance, self.running_var)
        self.running_mean.lerp_(mean.to(self.running_mean.dtype), self.momentum)
        self.running_var.lerp_(variance.to(self.running_var.dtype), self.momentum)
        self.batches.add_(has_rows.long())
