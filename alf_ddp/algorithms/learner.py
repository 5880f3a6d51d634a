"""One gradient step on the mean loss of the global batch."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from alf_ddp.algorithms import descent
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
from alf_ddp.recording.tape import address

_log = logging.getLogger(__name__)

_OURS = ("params", "lr")  # the entries of an optimizer's groups that we fill


class Partition(NamedTuple):
    """Asks for partitioned optimizers. With `reduce_scatter`, DDP must leave gradients local."""

    reduce_scatter: bool = False
    exact: bool = False


class _Report(NamedTuple):
    """What a block, or a whole worker, brings to an update. Only a block has a flat `gradient`."""

    info: LossInfo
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
        self._failed: Tensor | None = None  # on the device: 1 once a gradient was not finite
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

    @property
    def trained(self) -> list[nn.Parameter]:
        return [p for group in self._groups for p in group.parameters if p.requires_grad]

    @property
    def has_torchs_optimizers(self) -> bool:
        """Those leave parameters where they are. Another may give them new memory in each step."""
        kinds = [type(holdings(optimizer)[0]) for optimizer in self._optimizers]
        return all(kind.__module__.startswith("torch.optim.") for kind in kinds)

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
        backward: Callable[[], None] | None = None,
        adds_up: bool = False,
    ) -> None:
        """Descends `info.loss`, of which `count` entries count over all workers, if known.

        Args:
            backward: hands over `gradients(info, count)`, and adds the loss's summaries.
            adds_up: the step waits for the last unroll of the pace's round.
        """
        gradient = None
        if block_index() is None:
            self._zero_gradients()
            with waiting_for("the exchange of gradients"):
                if backward:
                    backward()
                else:
                    loss, seed = _seeded_mean(info, count)
                    with self.pace.backward(info, count, adds_up) if self.pace else nullcontext():
                        loss.backward(seed)
        else:
            gradient = block_gradient(*_seeded_mean(info, count), self.trained)
        if not (adds_up and self.pace and not self.pace.is_last_unroll):
            descend = partial(self._descend, progress, after_step)
            together("an update", descend, _Report(info, gradient))
        if not backward:
            add_loss_summaries(self._summaries, info)

    def gradients(self, info: LossInfo, count: int | None) -> list[Tensor | None]:
        """What this worker's backward pass would give each of `trained`."""
        loss, seed = _seeded_mean(info, count)
        gradients = torch.autograd.grad(loss, self.trained, seed, allow_unused=True)
        own: list[Tensor | None] = []
        for gradient in gradients:
            # Two may share their memory, as an LSTM's biases do on CUDA, and be clipped twice.
            if gradient is not None and any(
                x is not None and address(x) == address(gradient) for x in own
            ):
                gradient = gradient.clone()
            own.append(None if gradient is None else gradient.contiguous())
        return own

    def check(self) -> None:
        """Raises what the updates on a device could not, since that would have made them wait."""
        if self._failed is not None and self._failed:
            totals = self._summaries.totals().items()
            mine = [
                k for k, (total, _) in totals if k.startswith("loss") and not math.isfinite(total)
            ]
            # Later updates have replaced the gradient that could name a parameter.
            raise NotFinite(f"{_blamed_terms(mine) or 'the gradient'} is not finite")

    def _descend(
        self, progress: float, after_step: Callable[[], None], reports: list[_Report]
    ) -> None:
        if blocks := [report.gradient for report in reports if report.gradient is not None]:
            self._zero_gradients()
            set_gradients(blocks, trained := self.trained)
            if self.pace:
                losses = [report.info for report in reports]
                self.pace.measure_blocks(losses, [unpacked(block, trained) for block in blocks])
        norms = [
            descent.clip(optimizer, group.parameters, group.settings.gradient_clipping)
            for group, optimizer in zip(self._groups, self._optimizers, strict=True)
        ]
        self._guard([norm for norm in norms if norm is not None], reports)
        for group, optimizer, norm in zip(self._groups, self._optimizers, norms, strict=True):
            if norm is not None:
                self._step(group, optimizer, norm, progress)
        after_step()

    def _guard(self, norms: list[Tensor], reports: list[_Report]) -> None:
        """Keeps a gradient that is not finite from the parameters."""
        if norms and _is_queued(norms[0]) and all(map(descent.is_fused_adam, self._optimizers)):
            failed = (~torch.stack(norms).isfinite().all()).float()
            self._failed = failed if self._failed is None else self._failed.maximum(failed)
            for optimizer in self._optimizers:
                cast(Any, optimizer).found_inf = self._failed
        elif not all(math.isfinite(norm.item()) for norm in norms):
            terms = [(k, v, info.mask) for info, _ in reports for k, v in _terms(info).items()]
            mine = [name for name, values, mask in terms if not _is_finite(values, mask)]
            raise NotFinite(f"{_blamed_terms(mine) or self._blamed_gradient()} is not finite")

    def _zero_gradients(self) -> None:
        for group, optimizer in zip(self._groups, self._optimizers, strict=True):
            if type(optimizer) is torch.optim.Adam:  # the same, in a tenth of the time
                for parameter in group.parameters:
                    parameter.grad = None
            else:
                optimizer.zero_grad()

    def _step(
        self, group: Group, optimizer: torch.optim.Optimizer, norm: Tensor, progress: float
    ) -> None:
        rate = group.settings.learning_rate(progress)
        if self.pace:
            rate *= self.pace.rate_factor(optimizer)
        for each in optimizer.param_groups:
            each["lr"] = rate
        descent.step(optimizer)
        suffix = group.name and f"/{group.name}"
        self._summaries.add(f"gradient_norm{suffix}", norm.item() if norm.is_cpu else norm)
        self._summaries.add(f"learning_rate{suffix}", rate)

    def _blamed_gradient(self) -> str:
        for name, parameter in self._module.named_parameters():
            if parameter.grad is not None and not _is_finite(parameter.grad.flatten()):
                return f"the gradient of {name}"
        return "the norm of the gradient"


def add_loss_summaries(summaries: Summaries, info: LossInfo) -> None:
    for name, values in _terms(info).items():
        summaries.add(name, values, info.mask if values.shape == info.loss.shape else None)


def _terms(info: LossInfo) -> dict[str, Tensor]:
    return {"loss": info.loss} | {f"loss/{k}": v for k, v in (info.extra or {}).items()}


def _seeded_mean(info: LossInfo, count: int | None) -> tuple[Tensor, Tensor]:
    loss = global_mean_loss(info.loss, info.mask, count)
    # The seed is 1, or NaN if this worker's loss is not finite. So the averaged gradient tells
    # every worker about it, at no further collective.
    return loss, 1 + 0 * loss.detach()


def _blamed_terms(mine: list[str]) -> str | None:
    """Names the terms that are not finite on any worker. `mine` are this one's."""
    names = {name for part in all_gather(mine, "the other workers' losses") for name in part}
    if parts := ", ".join(sorted(names - {"loss"})):
        return f"the loss ({parts})"
    return "the loss" if names else None


def _is_finite(values: Tensor, mask: Tensor | None = None) -> bool:
    if mask is not None and values.shape == mask.shape:
        values = torch.where(mask.bool(), values, 0)
    return bool(values.sum().isfinite())


def _is_queued(tensor: Tensor) -> bool:
    return not tensor.is_cpu
