"""A module's optimizers: which parameters each has, their step, and their state."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from alf_ddp.common.nests import map_tensors
from alf_ddp.common.tensor_trees import read_tensors
from alf_ddp.common.torch_internals import foreach_mul_
from alf_ddp.distributed import PartitionedOptimizer
from alf_ddp.distributed.collectives import rank
from alf_ddp.distributed.partitioned import (
    load_optimizer_state,
    local_optimizer,
    own_optimizer_state,
)
from alf_ddp.distributed.summaries import Entry
from alf_ddp.errors import InputError
from alf_ddp.optim.adam import adam_step, is_plain_adam, total_norm
from alf_ddp.optim.adaptive_rate import AdaptiveRate
from alf_ddp.optim.optimizers import Optimizer
from alf_ddp.recording.backends.native.queue import read_later, run_queued
from alf_ddp.recording.tape import from_host, writing_state

_log = logging.getLogger(__name__)

_MARGIN = 1e-6  # what torch adds to a norm before it divides by it
_NATIVE_TYPES = {torch.float32, torch.float64}
_OURS = ("params", "lr")  # the entries of an optimizer's groups that we fill
_SAMPLED_PROGRESS = [step / 100 for step in range(100)]  # where to look for a schedule's peak


class ParameterGroup(NamedTuple):
    """The parameters that one optimizer trains. `name` is empty for the algorithm's main one."""

    name: str
    settings: Optimizer
    parameters: list[nn.Parameter]

    @property
    def whole_limit(self) -> float | None:
        return self.settings.gradient_clipping if self.settings.clip_by_global_norm else None

    @property
    def tensor_limit(self) -> float | None:
        return None if self.settings.clip_by_global_norm else self.settings.gradient_clipping


class StepResult(NamedTuple):
    """What one group's step has used.

    Attributes:
        norm: of the gradient before the clipping; None if no worker has a gradient for the group.
        rate: the learning rate, if an `AdaptiveRate` has set it.
    """

    norm: Tensor | None
    rate: Tensor | None


def make_groups(
    module: nn.Module,
    added: Sequence[tuple[str, Optimizer, Sequence[nn.Module | Tensor]]],
    main: Optimizer,
    main_is_given: bool,
) -> list[ParameterGroup]:
    """A group for each call of `add_optimizer`, and one with `main` for the parameters left."""
    owner = type(module).__name__
    free = {id(parameter): parameter for parameter in module.parameters()}
    groups = []
    for name, settings, parts in added:
        ids = [id(p) for x in parts for p in ([x] if isinstance(x, Tensor) else x.parameters())]
        if not free.keys() >= set(ids):
            raise InputError(
                f"The optimizer {name!r} has a parameter that another has too, or that is not "
                f"{owner}'s. Give each parameter of the algorithm to only one optimizer."
            )
        groups.append(ParameterGroup(name, settings, [free.pop(key) for key in dict.fromkeys(ids)]))
    groups.append(ParameterGroup("", main, list(free.values())))
    is_used = any(p.requires_grad for g in groups if g.settings is main for p in g.parameters)
    if main_is_given and added and not is_used:
        raise InputError(
            f"{owner}.optimizer is never used, since every part has its own optimizer. Set it to "
            "None."
        )
    return [group for group in groups if group.parameters]


class Optimizers:
    """All optimizers of a module. Their state is the same on all workers, unless partitioned.

    Args:
        is_native: whether gradient norms and the steps of each plain Adam run as native code.

    Attributes:
        torch_optimizers: torch's optimizer for each group.
        parameters: the parameters of all groups, in order.
        scatters_gradients: whether the optimizers are partitioned, and exchange the workers'
            gradients themselves.
    """

    def __init__(
        self, module: nn.Module, groups: Sequence[ParameterGroup], is_native: bool = False
    ) -> None:
        self._module, self._groups = module, groups
        self.parameters = [parameter for group in groups for parameter in group.parameters]
        self.torch_optimizers = [group.settings.build(group.parameters) for group in groups]
        self.scatters_gradients = False
        self._are_torchs = all(type(x) in vars(torch.optim).values() for x in self.torch_optimizers)
        self._is_native = is_native and {x.dtype for x in self.parameters} <= _NATIVE_TYPES
        self._is_first_worker = rank() == 0
        self._is_on_cpu = self.parameters[0].is_cpu
        # 1 once a gradient was not finite. Adam then skips its steps, so the host need not wait.
        self._failed = torch.zeros((), dtype=torch.float32, device=self.parameters[0].device)
        self._adaptive_rate = _find_adaptive_rate(module)
        if self._adaptive_rate:
            rates = [x.settings.learning_rate(at) for x in groups for at in _SAMPLED_PROGRESS]
            self._adaptive_rate.start(own_rate=max(rates))
        self._first_settings = [
            [
                {k: repr(v) for k, v in group.items() if k not in _OURS}
                for group in optimizer.param_groups
            ]
            for optimizer in self.torch_optimizers
        ]

    def partition(self, reduce_scatter: bool = False, exact: bool = False) -> None:
        if reduce_scatter and any(group.tensor_limit for group in self._groups):
            raise InputError(
                "clip_by_global_norm = False needs whole gradients, which no worker has with "
                "TrainerConfig.reduce_scatter_gradients. Set reduce_scatter_gradients to False."
            )
        self.scatters_gradients = reduce_scatter
        self.torch_optimizers = [
            PartitionedOptimizer(
                optimizer,
                reduce_scatter=reduce_scatter,
                exact=exact,
                elementwise=group.settings.elementwise,
            )
            for group, optimizer in zip(self._groups, self.torch_optimizers, strict=True)
        ]
        for local in filter(is_plain_adam, map(local_optimizer, self.torch_optimizers)):
            vars(local)["step"] = partial(adam_step, local, self._failed, self._is_native)

    def set_gradients(self, gradient: Sequence[Tensor | None]) -> None:
        for optimizer in self.torch_optimizers:
            # Another optimizer's `zero_grad` may do more than drop the gradients.
            if type(optimizer) is not torch.optim.Adam:
                run_queued()
                optimizer.zero_grad()
        # A recording reuses its tensors, and a user's optimizer may hold on to them.
        if not self._are_torchs:
            gradient = map_tensors(Tensor.clone, tuple(gradient))
        for parameter, tensor in zip(self.parameters, gradient, strict=True):
            parameter.grad = tensor

    def scale_gradients(self, factor: Tensor) -> None:
        if gradients := _gradients_of(self.parameters):
            foreach_mul_(gradients, factor)

    def set_rates(self, progress: float, factors: Sequence[float]) -> None:
        """Sets each group's learning rate to its scheduled value, times the group's factor."""
        for group, optimizer, factor in zip(
            self._groups, self.torch_optimizers, factors, strict=True
        ):
            for each in optimizer.param_groups:
                each["lr"] = group.settings.learning_rate(progress) * factor

    def can_be_recorded(self) -> bool:
        """Whether `step` consists of kernels alone."""
        return all(map(is_plain_adam, self.torch_optimizers))

    def step(self, weight: Tensor | None) -> list[StepResult]:
        """Multiplies the gradients by any `weight`, clips them, and steps if all are finite."""
        with writing_state(), torch.no_grad():
            if weight is not None:
                self.scale_gradients(weight)
            norms = list(map(self._clip, self._groups, self.torch_optimizers))
            if not (found := [norm.double() for norm in norms if norm is not None]):
                raise InputError(
                    "The loss depends on no parameter, so there is nothing to train. Check that "
                    "the loss is not detached, and is not computed under no_grad."
                )
            self.fail_unless(torch.stack(found).sum() < math.inf)
        results = list(map(StepResult, norms, map(self._adapted_rate, self.torch_optimizers)))
        if not self.can_be_recorded() and self.has_failed():
            return results
        for optimizer, (norm, rate) in zip(self.torch_optimizers, results, strict=True):
            if norm is not None and is_plain_adam(optimizer):
                with writing_state():
                    adam_step(optimizer, self._failed, self._is_native, rate)
            elif norm is not None:
                with _using_rate(optimizer, rate):
                    _step_in_any_layout(optimizer)
        return results

    def _adapted_rate(self, optimizer: torch.optim.Optimizer) -> Tensor | None:
        if not self._adaptive_rate:
            return None
        factor = self._adaptive_rate.factor
        own = from_host(lambda: optimizer.param_groups[0]["lr"], factor.device, factor.dtype)
        return own * factor

    def fail_unless(self, is_finite: Tensor) -> None:
        """Has all later steps skipped if the scalar `is_finite` is False. It does not wait."""
        self._failed.masked_fill_(~is_finite, 1)

    def summaries(self, results: Sequence[StepResult]) -> list[Entry]:
        """Returns the metrics of a `step`.

        Their tensors may still be waiting in the native queue.
        """
        entries: list[Entry] = []
        columns = self._groups, self.torch_optimizers, results
        for group, optimizer, (norm, adapted) in zip(*columns, strict=True):
            if norm is not None and self._is_first_worker:
                suffix = group.name and f"/{group.name}"
                entries.append((f"gradient_norm{suffix}", norm, 1))
                rate = optimizer.param_groups[0]["lr"] if adapted is None else adapted
                entries.append((f"learning_rate{suffix}", rate, 1))
        return entries

    def has_failed(self) -> bool:
        """Whether a gradient was not finite. This waits for a device."""
        return bool(self._failed)

    def on_failure(self, fail: Callable[[], None]) -> None:
        """Calls `fail` if the last `step` was skipped, and then drops all work queued after it.

        If finding out would mean waiting for a GPU, this method does nothing. The caller then
        learns of the failure from `has_failed`.
        """
        if self._is_on_cpu or not self.can_be_recorded():
            read_later([self._failed], lambda values: fail() if values[0] else None, stops=True)

    def name_failure(self) -> str:
        if not self._is_on_cpu and self.can_be_recorded():
            return "the gradient"  # later updates have replaced the one that could name a parameter
        for name, parameter in self._module.named_parameters():
            if parameter.grad is not None and not parameter.grad.sum().isfinite():
                return f"the gradient of {name}"
        return "the norm of the gradient"

    def state_dict(self) -> dict[str, Any] | None:
        """What this worker must save of each optimizer's state; None if another does that."""
        states = [
            own_optimizer_state(optimizer, self._module) for optimizer in self.torch_optimizers
        ]
        if states[0] is None:
            return None
        return {
            group.name or "main": {
                "kind": type(local_optimizer(optimizer)).__name__,
                "state": state,
                "rate_factor": self._adaptive_rate and self._adaptive_rate.factor.item(),
                # Save only the entries that the optimizer itself has changed. The others are
                # settings, which a resume may change.
                "groups": [
                    {k: v for k, v in now.items() if k not in _OURS and repr(v) != first.get(k)}
                    for now, first in zip(optimizer.param_groups, firsts, strict=True)
                ],
            }
            for group, optimizer, state, firsts in zip(
                self._groups, self.torch_optimizers, states, self._first_settings, strict=True
            )
        }

    def load_state_dict(self, parts: Sequence[dict[str, Any]]) -> None:
        """Takes all workers' `state_dict`, whether they were partitioned or not."""
        for group, optimizer in zip(self._groups, self.torch_optimizers, strict=True):
            name = group.name or "main"
            if parts[0].get(name, {}).get("kind") == type(local_optimizer(optimizer)).__name__:
                load_optimizer_state(optimizer, self._module, [x[name]["state"] for x in parts])
                kept = read_tensors(parts[0][name]["groups"])
                for now, entries in zip(optimizer.param_groups, kept, strict=False):
                    now.update(entries)
                if self._adaptive_rate:
                    self._adaptive_rate.factor.fill_(parts[0][name].get("rate_factor") or 1)
            elif rank() == 0:
                _log.warning(
                    "The %s optimizer is of another kind now than in the checkpoint, and starts "
                    "anew without its saved state.",
                    name,
                )

    def _clip(self, group: ParameterGroup, optimizer: torch.optim.Optimizer) -> Tensor | None:
        if isinstance(optimizer, PartitionedOptimizer) and optimizer.reduce_scatter:
            norm = optimizer.clip_grad_norm_(group.whole_limit or math.inf)
            return norm if _gradients_of(group.parameters) else None
        if not (gradients := _gradients_of(group.parameters)):
            return None
        norm = total_norm(gradients, self._is_native)
        if group.whole_limit:
            foreach_mul_(gradients, _clipping_factor(norm, group.whole_limit))
        for gradient in gradients if group.tensor_limit else ():
            own_norm = total_norm([gradient], self._is_native)
            gradient.mul_(_clipping_factor(own_norm, cast(float, group.tensor_limit)))
        return norm


def _find_adaptive_rate(module: nn.Module) -> AdaptiveRate | None:
    found = [each for each in module.modules() if isinstance(each, AdaptiveRate)]
    if len(found) > 1:
        raise InputError(
            f"{type(module).__name__} has {len(found)} AdaptiveRate modules. One scales all of an "
            "algorithm's learning rates, so keep only one."
        )
    return found[0] if found else None


@contextmanager
def _using_rate(optimizer: torch.optim.Optimizer, rate: Tensor | None) -> Iterator[None]:
    """With a `rate`, this waits for a device."""
    groups = optimizer.param_groups if rate is not None else []
    own_rates = [group["lr"] for group in groups]
    for group in groups:
        group["lr"] = cast(Tensor, rate).item()
    yield
    for group, own in zip(groups, own_rates, strict=True):
        group["lr"] = own


def _gradients_of(parameters: Sequence[Tensor]) -> list[Tensor]:
    return [gradient for parameter in parameters if (gradient := parameter.grad) is not None]


def _clipping_factor(norm: Tensor, limit: float) -> Tensor:
    """A gradient that is not finite stays as it is, so that the error can name its parameter."""
    return torch.where(norm < math.inf, (limit / (norm + _MARGIN)).clamp(max=1), 1)


def _step_in_any_layout(optimizer: torch.optim.Optimizer) -> None:
    """torch's fused kernels go wrong, in silence, unless all tensors have the same layout."""
    for group in optimizer.param_groups:
        if group.get("fused") and not all(x.is_contiguous() for x in group["params"]):
            group["fused"] = False
    optimizer.step()
