"""A module's optimizers: which parameters each has, their step, and their state."""

import logging
import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from alf_ddp.distributed import PartitionedOptimizer
from alf_ddp.distributed.collectives import rank
from alf_ddp.distributed.nested_state import read_tensors
from alf_ddp.distributed.partitioned import (
    load_optimizer_state,
    local_optimizer,
    own_optimizer_state,
)
from alf_ddp.distributed.summaries import Summaries, entry
from alf_ddp.errors import InputError, NotFinite
from alf_ddp.native.adam import NativeAdam
from alf_ddp.optim.optimizers import Optimizer
from alf_ddp.torch_internals import (
    foreach_add_,
    foreach_mul_,
    foreach_norm,
    fused_adam_,
    has_step_hooks,
)

_log = logging.getLogger(__name__)

_MARGIN = 1e-6  # what torch adds to a norm before it divides by it
_OURS = ("params", "lr")  # the entries of an optimizer's groups that we fill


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
                f"{owner}'s. Give each of its parameters to one optimizer."
            )
        groups.append(ParameterGroup(name, settings, [free.pop(key) for key in dict.fromkeys(ids)]))
    groups.append(ParameterGroup("", main, list(free.values())))
    is_used = any(p.requires_grad for g in groups if g.settings is main for p in g.parameters)
    if main_is_given and added and not is_used:
        raise InputError(
            f"{owner}.optimizer is never used, since every part has its own. Set it to None."
        )
    return [group for group in groups if group.parameters]


class Optimizers:
    """Their state is the same on all workers, unless it is partitioned.

    Attributes:
        torch_optimizers: torch's optimizer for each group.
        parameters: those of all groups, in order.
        are_torchs: none is of a user's own class.
    """

    def __init__(
        self, module: nn.Module, groups: Sequence[ParameterGroup], summaries: Summaries
    ) -> None:
        self._module, self._groups, self._summaries = module, groups, summaries
        self._failed: Tensor | None = None  # on the device: 1 once a gradient was not finite
        self.parameters = [parameter for group in groups for parameter in group.parameters]
        self.torch_optimizers = [group.settings.build(group.parameters) for group in groups]
        self.are_torchs = all(type(x) in vars(torch.optim).values() for x in self.torch_optimizers)
        self._native: list[NativeAdam | None] = [None] * len(groups)
        self._first_settings = [
            [{k: repr(v) for k, v in group.items()} for group in optimizer.param_groups]
            for optimizer in self.torch_optimizers
        ]

    def partition(self, reduce_scatter: bool = False, exact: bool = False) -> None:
        if reduce_scatter and any(group.tensor_limit for group in self._groups):
            raise InputError(
                "clip_by_global_norm = False needs whole gradients, which no worker has with "
                "TrainerConfig.reduce_scatter_gradients. Set that to False."
            )
        self.torch_optimizers = [
            PartitionedOptimizer(
                optimizer,
                reduce_scatter=reduce_scatter,
                exact=exact,
                elementwise=group.settings.elementwise,
            )
            for group, optimizer in zip(self._groups, self.torch_optimizers, strict=True)
        ]

    def step_natively(self) -> None:
        """From now on, for each plain Adam. Call this after `partition`."""
        for index, optimizer in enumerate(self.torch_optimizers):
            local, parameters = local_optimizer(optimizer), self._groups[index].parameters
            kinds = {(p.dtype, p.is_cpu and p.is_contiguous()) for p in parameters}
            if _is_plain_adam(local) and kinds in (
                {(torch.float32, True)},
                {(torch.float64, True)},
            ):
                native = NativeAdam(parameters)
                if local is not optimizer:
                    vars(local)["step"] = partial(native.step, local)
                if not getattr(optimizer, "reduce_scatter", False):  # which finds its own norm
                    self._native[index] = native

    def set_gradients(self, gradient: Sequence[Tensor | None]) -> None:
        for optimizer in self.torch_optimizers:
            if type(optimizer) is not torch.optim.Adam:  # another may do more there than forget
                optimizer.zero_grad()
        for parameter, tensor in zip(self.parameters, gradient, strict=True):
            parameter.grad = tensor

    def step(self, progress: float, rate_factors: Sequence[float]) -> None:
        """Clips each group's gradient, and steps at its learning rate times its factor.

        Raises:
            NotFinite: naming the gradient that has kept it from that.
        """
        parts = list(zip(self._groups, self.torch_optimizers, self._native, strict=True))
        norms = [
            native.norm(group.parameters)
            if native
            else clip(optimizer, group.parameters, group.whole_limit)
            for group, optimizer, native in parts
        ]
        self._guard([norm for norm in norms if norm is not None])
        for (group, optimizer, native), norm, factor in zip(
            parts, norms, rate_factors, strict=True
        ):
            if norm is None:
                continue
            if group.tensor_limit:
                _clip_each(group.parameters, group.tensor_limit)
            rate = group.settings.learning_rate(progress) * factor
            for each in optimizer.param_groups:
                each["lr"] = rate
            if native:
                _clip_and_step(native, optimizer, group, float(norm))
            else:
                take_step(optimizer)
            suffix = group.name and f"/{group.name}"
            self._summaries.add_entries(
                [entry(f"gradient_norm{suffix}", norm), entry(f"learning_rate{suffix}", rate)]
            )

    def has_skipped(self) -> bool:
        """Whether the device has met a gradient that is not finite. This waits for it."""
        return self._failed is not None and bool(self._failed)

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
                # Not the settings, which a resume may change; only what the optimizer keeps there.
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
            elif rank() == 0:
                _log.warning("The %s optimizer is of another kind now, and starts anew.", name)

    def _guard(self, norms: list[Any]) -> None:
        """Keeps a gradient that is not finite from the parameters."""
        if not norms:
            raise InputError("The loss depends on no parameter. Do not detach it, or use no_grad.")
        if not self.parameters[0].is_cpu and all(map(_is_fused_adam, self.torch_optimizers)):
            # Those skip a step by a flag on the device, so the host need not wait.
            failed = (~torch.stack(norms).isfinite().all()).float()
            self._failed = failed if self._failed is None else self._failed.maximum(failed)
            for optimizer in self.torch_optimizers:
                cast(Any, optimizer).found_inf = self._failed
        elif not all(map(math.isfinite, norms)):
            for name, parameter in self._module.named_parameters():
                if parameter.grad is not None and not parameter.grad.sum().isfinite():
                    raise NotFinite(f"the gradient of {name}")
            raise NotFinite("the norm of the gradient")


def clip(
    optimizer: torch.optim.Optimizer, parameters: list[nn.Parameter], limit: float | None
) -> Tensor | None:
    """As torch's, in less time. Gives the norm before; None if no worker has a gradient."""
    if isinstance(optimizer, PartitionedOptimizer) and optimizer.reduce_scatter:
        norm = optimizer.clip_grad_norm_(limit or math.inf)
        return norm if any(p.grad is not None for p in parameters) else None
    if not (gradients := [gradient for p in parameters if (gradient := p.grad) is not None]):
        return None
    norm = torch.linalg.vector_norm(torch.stack(foreach_norm(gradients)))
    # On the CPU, a gradient that is not finite stays as it is: the error names its parameter.
    if limit is not None and (not norm.is_cpu or limit - 2 * _MARGIN < norm.item() < math.inf):
        foreach_mul_(gradients, (limit / (norm + _MARGIN)).clamp_(max=1))
    return norm


def _clip_each(parameters: list[nn.Parameter], limit: float) -> None:
    gradients = [gradient for p in parameters if (gradient := p.grad) is not None]
    norms = torch.stack(foreach_norm(gradients))
    foreach_mul_(gradients, (limit / (norms + _MARGIN)).clamp_(max=1).unbind())


def _clip_and_step(
    native: NativeAdam, optimizer: torch.optim.Optimizer, group: ParameterGroup, norm: float
) -> None:
    scale = min((group.whole_limit or math.inf) / (norm + _MARGIN), 1)
    if not isinstance(optimizer, PartitionedOptimizer):
        return native.step(optimizer, scale)
    if scale < 1:
        foreach_mul_([p.grad for p in group.parameters if p.grad is not None], scale)
    optimizer.step()


def take_step(optimizer: torch.optim.Optimizer) -> None:
    """`optimizer.step()`, of which most goes to Python if the parameters are small."""
    if not (_is_plain_adam(optimizer) and _step_plain_adam(optimizer)):
        optimizer.step()


def _is_fused_adam(optimizer: torch.optim.Optimizer) -> bool:
    return type(optimizer) is torch.optim.Adam and all(x["fused"] for x in optimizer.param_groups)


def _is_plain_adam(optimizer: torch.optim.Optimizer) -> bool:
    if not _is_fused_adam(optimizer):
        return False
    group, *others = optimizer.param_groups
    options = group["amsgrad"] or group["maximize"] or group["decoupled_weight_decay"]
    return not (others or options or has_step_hooks(optimizer) or hasattr(optimizer, "found_inf"))


def _step_plain_adam(optimizer: torch.optim.Optimizer) -> bool:
    (group,) = optimizer.param_groups
    parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
    states = [optimizer.state.get(parameter) for parameter in parameters]
    if not all(states) or len({parameter.dtype for parameter in parameters}) != 1:
        return False
    counts, means, squares = (
        [state[name] for state in states if state] for name in ("step", "exp_avg", "exp_avg_sq")
    )
    with torch.no_grad():
        foreach_add_(counts, counts[0].new_ones(()), alpha=1)
        fused_adam_(
            *(parameters, [parameter.grad for parameter in parameters], means, squares, [], counts),
            lr=group["lr"],
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            amsgrad=False,
            maximize=False,
        )
    return True
