"""One gradient step on the mean loss of the global batch."""

import torch
from torch import Tensor, nn

from alf_ddp.algorithms.optimizers import Optimizer
from alf_ddp.algorithms.records import LossInfo
from alf_ddp.algorithms.summaries import Summaries
from alf_ddp.distributed import global_mean_loss
from alf_ddp.distributed.collectives import all_gather, waiting_for
from alf_ddp.errors import TrainingError


class NotFinite(TrainingError):
    """Raised on all workers at once, before the update is applied."""


class Learner:
    """Trains a module's parameters. Its state, the optimizer's, is the same on all workers."""

    def __init__(self, module: nn.Module, settings: Optimizer, summaries: Summaries) -> None:
        self._module = module
        self._settings = settings
        self._summaries = summaries
        self._parameters = list(module.parameters())
        self._optimizer = settings.build(self._parameters)

    def update(self, info: LossInfo, batch_size: int, progress: float) -> None:
        """Descends `info.loss`, which has `batch_size` entries over all workers before masking."""
        terms = {"loss": info.loss} | {f"loss/{k}": v for k, v in (info.extra or {}).items()}
        loss = global_mean_loss(info.loss, info.mask, batch_size if info.mask is None else None)
        self._optimizer.zero_grad()
        with waiting_for("the exchange of gradients"):
            # The factor is 1, or NaN if this worker's loss is not finite. So the averaged
            # gradient tells every worker about it, at no further collective.
            loss.backward(1 + 0 * loss.detach())

        gradients = [p.grad for p in self._parameters if p.grad is not None]
        norm = nn.utils.get_total_norm(gradients)
        if not norm.isfinite():
            raise NotFinite(f"{self._blame(terms, info.mask)} is not finite")
        if self._settings.gradient_clipping is not None:
            nn.utils.clip_grads_with_norm_(self._parameters, self._settings.gradient_clipping, norm)
        rate = self._settings.learning_rate(progress)
        for group in self._optimizer.param_groups:
            group["lr"] = rate
        self._optimizer.step()

        for name, values in terms.items():
            self._summaries.add(
                name, values, info.mask if values.shape == info.loss.shape else None
            )
        self._summaries.add("gradient_norm", norm)
        self._summaries.add("learning_rate", rate)

    def _blame(self, terms: dict[str, Tensor], mask: Tensor | None) -> str:
        def is_finite(values: Tensor) -> bool:
            if mask is not None and values.shape == mask.shape:
                values = torch.where(mask.bool(), values, 0)
            return bool(values.sum().isfinite())

        mine = [name for name, values in terms.items() if not is_finite(values)]
        names = {name for part in all_gather(mine, "the other workers' losses") for name in part}
        if names:
            parts = ", ".join(sorted(names - {"loss"}))
            return f"the loss ({parts})" if parts else "the loss"
        for name, parameter in self._module.named_parameters():
            if parameter.grad is not None and not is_finite(parameter.grad.flatten()):
                return f"the gradient of {name}"
        return "the norm of the gradient"
