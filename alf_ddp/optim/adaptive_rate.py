"""A learning rate that follows how far the policy has moved, as in rsl_rl (Rudin et al., 2022)."""

import torch
from torch import Tensor, nn

from alf_ddp.common.validation import Positive, check_arguments
from alf_ddp.distributed import global_moments, update_once
from alf_ddp.errors import InputError
from alf_ddp.recording import recordable

_CHANGE = 1.5
# A policy that has not been updated yet has a KL of 0, or nearly 0 by rounding. It says nothing
# about the rate.
_LEAST_KL = 1e-9


@recordable(parts=False)
class AdaptiveRate(nn.Module):
    """Scales an algorithm's learning rates, to keep the KL divergence of each update near a target.

    Keep this module as an attribute of the algorithm, and call `follow` in `calc_loss`. The rate is
    divided by 1.5 when the KL is above twice the target, and multiplied by 1.5 when the KL is below
    half the target. If the optimizer has a schedule, that schedule still applies on top.

    Args:
        target_kl: the mean KL divergence to aim for, such as 0.01.
        lowest, highest: the limits of the learning rate, before any schedule lowers it.

    Attributes:
        factor: the scalar by which the optimizers' own rates are multiplied. A checkpoint saves it
            with the optimizers' state, so it is not part of a stored model.
    """

    def __init__(
        self, target_kl: Positive, lowest: Positive = 1e-5, highest: Positive = 1e-2
    ) -> None:
        super().__init__()
        check_arguments("AdaptiveRate", AdaptiveRate.__init__, locals())
        if lowest > highest:
            raise InputError(f"AdaptiveRate.lowest is {lowest}; it must not exceed {highest}.")
        self.target_kl, self.lowest, self.highest = target_kl, lowest, highest
        self._own_rate = highest
        self.factor: Tensor
        self.register_buffer("factor", torch.ones(()), persistent=False)

    def start(self, own_rate: float) -> None:
        """Resets the factor to 1.

        The trainer calls this method before training, with the largest learning rate that the
        optimizers' settings give.
        """
        self._own_rate = own_rate or self.highest
        self.factor = torch.ones((), dtype=torch.float64, device=self.factor.device)

    def follow(self, kl: Tensor) -> None:
        """Adjusts the learning rate for the coming update.

        Args:
            kl: the KL divergence `[T, B]` from the policy that took each step to the current
                policy. The rate follows its mean over all workers.
        """
        mean = global_moments(kl.detach().flatten()).mean
        lower = (self.factor / _CHANGE).clamp(min=self.lowest / self._own_rate)
        higher = (self.factor * _CHANGE).clamp(max=self.highest / self._own_rate)
        is_small = (mean > _LEAST_KL) & (mean < self.target_kl / 2)
        factor = torch.where(is_small, higher, self.factor)
        factor = torch.where(mean > 2 * self.target_kl, lower, factor)
        update_once(lambda: self.factor.copy_(factor))
