"""One gradient step on the mean loss of the global batch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from alf_ddp.algorithms.optimizers import Optimizer
from alf_ddp.algorithms.records import LossInfo
from alf_ddp.algorithms.summaries import Summaries
from alf_ddp.distributed import global_mean_loss
from alf_ddp.distributed.collectives import all_gather, waiting_for
from alf_ddp.errors import NotFinite


class Group(NamedTuple):
    """The parameters that one optimizer trains. `name` is empty for the algorithm's main one."""

    name: str
    settings: Optimizer
    parameters: list[nn.Parameter]


class Learner:
    """Trains a module's parameters. Its state, the optimizers', is the same on all workers.

    There is one backward pass, and so one exchange, however many optimizers share the parameters.
    """

    def __init__(self, module: nn.Module, groups: Sequence[Group], summaries: Summaries) -> None:
        self._module = module
        self._groups = groups
        self._summaries = summaries
        self._optimizers = [group.settings.build(group.parameters) for group in groups]

    def update(self, info: LossInfo, count: int | None, progress: float) -> None:
        """Descends `info.loss`, of which `count` entries count over all workers, if known."""
        terms = {"loss": info.loss} | {f"loss/{k}": v for k, v in (info.extra or {}).items()}
        loss = global_mean_loss(info.loss, info.mask, count)
        for group in self._groups:
            for parameter in group.parameters:
                parameter.grad = None
        with waiting_for("the exchange of gradients"):
            # The factor is 1, or NaN if this worker's loss is not finite. So the averaged
            # gradient tells every worker about it, at no further collective.
            loss.backward(1 + 0 * loss.detach())

        norms = [_gradient_norm(group.parameters) for group in self._groups]
        if not all(norm is None or norm.isfinite() for norm in norms):
            raise NotFinite(f"{self._blame(terms, info.mask)} is not finite")
        for group, optimizer, norm in zip(self._groups, self._optimizers, norms, strict=True):
            if norm is not None:
                self._step(group, optimizer, norm, progress)
        for name, values in terms.items():
            self._summaries.add(
                name, values, info.mask if values.shape == info.loss.shape else None
            )

    def _step(
        self, group: Group, optimizer: torch.optim.Optimizer, norm: Tensor, progress: float
    ) -> None:
        if group.settings.gradient_clipping is not None:
            nn.utils.clip_grads_with_norm_(group.parameters, group.settings.gradient_clipping, norm)
        rate = group.settings.learning_rate(progress)
        for each in optimizer.param_groups:
            each["lr"] = rate
        optimizer.step()
        suffix = group.name and f"/{group.name}"
        self._summaries.add(f"gradient_norm{suffix}", norm)
        self._summaries.add(f"learning_rate{suffix}", rate)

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


def _gradient_norm(parameters: list[nn.Parameter]) -> Tensor | None:
    gradients = [p.grad for p in parameters if p.grad is not None]
    return nn.utils.get_total_norm(gradients) if gradients else None
