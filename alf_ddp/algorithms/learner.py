"""One gradient step on the mean loss of the global batch."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from alf_ddp.algorithms.block_gradients import block_gradient, set_gradients, unpacked
from alf_ddp.algorithms.groups import Group
from alf_ddp.algorithms.pace import Pace, PaceSettings
from alf_ddp.algorithms.records import LossInfo
from alf_ddp.distributed import PartitionedOptimizer, global_mean_loss
from alf_ddp.distributed.blocks import block_index, together
from alf_ddp.distributed.collectives import all_gather, rank, waiting_for
from alf_ddp.distributed.nested_state import read_tensors
from alf_ddp.distributed.optimizer_state import Piece, load_stretches, save_stretches
from alf_ddp.distributed.partitioned import holdings
from alf_ddp.distributed.summaries import Summaries
from alf_ddp.errors import NotFinite

_log = logging.getLogger(__name__)

_OURS = ("params", "lr")  # the entries of an optimizer's groups that we fill


class Partition(NamedTuple):
    """Asks for partitioned optimizers. With `reduce_scatter`, DDP must leave gradients local."""

    reduce_scatter: bool = False
    exact: bool = False


class _Report(NamedTuple):
    """What a block, or a whole worker, brings to an update. Only a block has a flat `gradient`."""

    terms: dict[str, Tensor]
    mask: Tensor | None
    gradient: Tensor | None


class Learner:
    """Trains a module's parameters. The optimizers' state is shared, unless it is partitioned.

    There is one backward pass, and so one exchange, however many optimizers share the parameters.
    """

    def __init__(
        self,
        module: nn.Module,
        groups: Sequence[Group],
        summaries: Summaries,
        partition: Partition | None = None,
    ) -> None:
        self.is_partitioned = partition is not None
        self.pace: Pace | None = None
        self._module = module
        self._groups = groups
        self._summaries = summaries
        self._optimizers = [group.settings.build(group.parameters) for group in groups]
        self._first_groups = [
            [
                {k: repr(v) for k, v in group.items() if k not in _OURS}
                for group in each.param_groups
            ]
            for each in self._optimizers
        ]
        if partition is not None:
            self._optimizers = [
                PartitionedOptimizer(
                    optimizer,
                    reduce_scatter=partition.reduce_scatter,
                    exact=partition.exact,
                    elementwise=group.settings.elementwise,
                )
                for group, optimizer in zip(groups, self._optimizers, strict=True)
            ]

    def set_pace(self, settings: PaceSettings) -> None:
        self.pace = Pace(self._module, self._optimizers, self._summaries, settings)

    def state_dict(self) -> dict[str, Any]:
        """What this worker holds of each optimizer's state."""
        return {
            name: {
                "kind": type(local).__name__,
                "state": save_stretches(local, pieces, names),
                # Not the settings, which a resume may change; only what the optimizer keeps there.
                "groups": [
                    {k: v for k, v in group.items() if k not in _OURS and repr(v) != first.get(k)}
                    for group, first in zip(optimizer.param_groups, firsts, strict=True)
                ],
            }
            for (name, local, pieces, names), optimizer, firsts in zip(
                self._holdings(), self._optimizers, self._first_groups, strict=True
            )
        }

    def load_state_dict(self, parts: Sequence[dict[str, Any]]) -> None:
        """Takes all workers' `state_dict`, whether they were partitioned or not."""
        for holding, optimizer in zip(self._holdings(), self._optimizers, strict=True):
            name, local, pieces, names = holding
            if parts[0].get(name, {}).get("kind") == type(local).__name__:
                load_stretches(local, pieces, names, [part[name]["state"] for part in parts])
                kept = read_tensors(parts[0][name]["groups"])
                for group, entries in zip(optimizer.param_groups, kept, strict=False):
                    group.update(entries)
            elif rank() == 0:
                _log.warning("The %s optimizer is of another kind now, and starts anew.", name)

    def _holdings(self) -> Iterator[tuple[str, torch.optim.Optimizer, list[Piece], Any]]:
        names = {parameter: name for name, parameter in self._module.named_parameters()}
        for group, optimizer in zip(self._groups, self._optimizers, strict=True):
            yield group.name or "main", *holdings(optimizer), names

    def update(
        self,
        info: LossInfo,
        count: int | None,
        progress: float,
        after_step: Callable[[], None],
        adds_up: bool = False,
    ) -> None:
        """Descends `info.loss`, of which `count` entries count over all workers, if known.

        Args:
            adds_up: the step waits for the last unroll of the pace's round.
        """
        terms = {"loss": info.loss} | {f"loss/{k}": v for k, v in (info.extra or {}).items()}
        loss = global_mean_loss(info.loss, info.mask, count)
        # This is 1, or NaN if this worker's loss is not finite. So the averaged gradient tells
        # every worker about it, at no further collective.
        seed, gradient = 1 + 0 * loss.detach(), None
        if block_index() is None:
            self._zero_gradients()
            measuring = self.pace.backward(info, count, adds_up) if self.pace else nullcontext()
            with waiting_for("the exchange of gradients"), measuring:
                loss.backward(seed)
        else:
            gradient = block_gradient(loss, seed, self._trained())
        if not (adds_up and self.pace and not self.pace.is_last_unroll):
            descend = partial(self._descend, progress, after_step)
            together("an update", descend, _Report(terms, info.mask, gradient))
        for name, values in terms.items():
            self._summaries.add(
                name, values, info.mask if values.shape == info.loss.shape else None
            )

    def _descend(
        self, progress: float, after_step: Callable[[], None], reports: list[_Report]
    ) -> None:
        if blocks := [report.gradient for report in reports if report.gradient is not None]:
            self._zero_gradients()
            set_gradients(blocks, trained := self._trained())
            if self.pace:
                losses = [LossInfo(report.terms["loss"], mask=report.mask) for report in reports]
                self.pace.measure_blocks(losses, [unpacked(block, trained) for block in blocks])
        norms = list(map(_clip, self._groups, self._optimizers))
        if not all(norm is None or norm.isfinite() for norm in norms):
            raise NotFinite(f"{self._blame(reports)} is not finite")
        for group, optimizer, norm in zip(self._groups, self._optimizers, norms, strict=True):
            if norm is not None:
                self._step(group, optimizer, norm, progress)
        after_step()

    def _zero_gradients(self) -> None:
        for optimizer in self._optimizers:
            optimizer.zero_grad()

    def _trained(self) -> list[nn.Parameter]:
        return [p for group in self._groups for p in group.parameters if p.requires_grad]

    def _step(
        self, group: Group, optimizer: torch.optim.Optimizer, norm: Tensor, progress: float
    ) -> None:
        rate = group.settings.learning_rate(progress)
        if self.pace:
            rate *= self.pace.rate_factor(optimizer)
        for each in optimizer.param_groups:
            each["lr"] = rate
        optimizer.step()
        suffix = group.name and f"/{group.name}"
        self._summaries.add(f"gradient_norm{suffix}", norm)
        self._summaries.add(f"learning_rate{suffix}", rate)

    def _blame(self, reports: list[_Report]) -> str:
        def is_finite(values: Tensor, mask: Tensor | None = None) -> bool:
            if mask is not None and values.shape == mask.shape:
                values = torch.where(mask.bool(), values, 0)
            return bool(values.sum().isfinite())

        mine = [k for terms, mask, _ in reports for k, v in terms.items() if not is_finite(v, mask)]
        names = {name for part in all_gather(mine, "the other workers' losses") for name in part}
        if names:
            parts = ", ".join(sorted(names - {"loss"}))
            return f"the loss ({parts})" if parts else "the loss"
        for name, parameter in self._module.named_parameters():
            if parameter.grad is not None and not is_finite(parameter.grad.flatten()):
                return f"the gradient of {name}"
        return "the norm of the gradient"


def _clip(group: Group, optimizer: torch.optim.Optimizer) -> Tensor | None:
    """The gradient's norm before clipping; None if no worker has a gradient."""
    limit = group.settings.gradient_clipping
    if isinstance(optimizer, PartitionedOptimizer) and optimizer.reduce_scatter:
        norm = optimizer.clip_grad_norm_(limit or math.inf)
        return norm if any(p.grad is not None for p in group.parameters) else None
    if not (gradients := [p.grad for p in group.parameters if p.grad is not None]):
        return None
    norm = nn.utils.get_total_norm(gradients)
    if limit is not None and norm.isfinite():
        nn.utils.clip_grads_with_norm_(group.parameters, limit, norm)
    return norm
