"""Takes over the `step` of a user's optimizer and scheduler, which the loop calls for each part."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from alf_ddp.common.tensor_trees import read_tensors
from alf_ddp.common.torch_internals import HAS_STEPPED, KNOWN_TO_SCHEDULERS, UNSCALES_ITSELF
from alf_ddp.distributed.collectives import rank
from alf_ddp.distributed.optimizer_state import whole_pieces
from alf_ddp.distributed.partitioned import (
    PartitionedOptimizer,
    load_optimizer_state,
    local_optimizer,
    parameter_names,
)
from alf_ddp.errors import InputError

_log = logging.getLogger(__name__)

# These say how to compute, and belong to the machine rather than to the run.
_NOT_SAVED = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")


class StepWeight(NamedTuple):
    """What the optimizer's `step` does during one batch.

    The step counts as `gain` steps of the schedule. With a `gain` of 0 it is skipped, because more
    parts of the batch are to come.
    """

    gain: float
    rate_factor: float = 1.0


class OptimizerWrapper:
    """Replaces the `step` methods of an optimizer and of its scheduler.

    Outside a batch, `step_weight` is None, and both methods behave as they originally did.

    Args:
        before_step, after_step: called around each real step of the optimizer.

    Attributes:
        optimizer: the user's optimizer, or the `PartitionedOptimizer` that works in its place.
    """

    def __init__(
        self,
        module: nn.Module,
        optimizer: torch.optim.Optimizer,
        scheduler: Any,
        partition: bool,
        before_step: Callable[[], None],
        after_step: Callable[[], None],
    ) -> None:
        self.step_weight: StepWeight | None = None
        self._module, self._given, self._scheduler = module, optimizer, scheduler
        self._before_step, self._after_step = before_step, after_step
        self._owed = 0.0  # the fraction of a step by which the schedule is behind
        self.optimizer = optimizer
        replacements: dict[str, Any] = {}
        if partition and not isinstance(optimizer, PartitionedOptimizer):
            self.optimizer = PartitionedOptimizer(optimizer)
            self.optimizer.param_groups = optimizer.param_groups
            replacements = {
                "add_param_group": self.optimizer.add_param_group,
                "state_dict": self.optimizer.state_dict,
                "load_state_dict": self._load_partitioned,
                UNSCALES_ITSELF: False,  # the twin would never get the scale
            }
        self._real_step = self.optimizer.step

        def step(*args: Any, **kwargs: Any) -> Any:
            return self._step(*args, **kwargs)

        vars(step)[KNOWN_TO_SCHEDULERS] = True  # or torch's schedulers would warn
        replacements["step"] = step
        self._replaced = {name: vars(optimizer).get(name) for name in replacements}
        vars(optimizer).update(replacements)
        if scheduler is not None:
            # Not an attribute, which would end up in the scheduler's state_dict.
            kind = self._scheduler_type = type(scheduler)
            members = {"step": lambda _, *args, **kwargs: self._step_schedule(*args, **kwargs)}
            scheduler.__class__ = type(kind.__name__, (kind,), members)

    def close(self) -> None:
        """Gives both back as they were. A partitioned optimizer keeps its state to itself."""
        for name, value in self._replaced.items():
            del vars(self._given)[name]
            if value is not None:
                vars(self._given)[name] = value
        if self._scheduler is not None:
            self._scheduler.__class__ = self._scheduler_type

    def _step(self, *args: Any, **kwargs: Any) -> Any:
        self._before_step()
        step_weight = self.step_weight or StepWeight(1.0)
        if not step_weight.gain:
            closure = args[0] if args else kwargs.get("closure")
            return closure and closure()
        groups = self._given.param_groups if step_weight.rate_factor != 1 else []
        rates = [group["lr"] for group in groups]
        try:
            # Only for this step, since many schedulers compute each rate from the last.
            for group in groups:
                group["lr"] = group["lr"] * step_weight.rate_factor
            result = self._real_step(*args, **kwargs)
        finally:
            for group, rate in zip(groups, rates, strict=True):
                group["lr"] = rate
        vars(self._given)[HAS_STEPPED] = True
        self._after_step()
        return result

    def _step_schedule(self, *args: Any, **kwargs: Any) -> None:
        steps = 1.0
        if self.step_weight is not None and not (args or kwargs):
            steps, self._owed = divmod(self._owed + self.step_weight.gain, 1)
        for _ in range(int(steps)):
            self._scheduler_type.step(self._scheduler, *args, **kwargs)

    def _load_partitioned(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state)
        self._given.param_groups = self.optimizer.param_groups

    def shared_state(self) -> dict[str, Any]:
        names = parameter_names(self._module)
        return {
            "optimizer": type(local_optimizer(self.optimizer)).__name__,
            "groups": [
                {key: value for key, value in group.items() if key not in _NOT_SAVED}
                for group in self._given.param_groups
            ],
            "members": [[names[p] for p in group["params"]] for group in self._given.param_groups],
            "trained": [name for parameter, name in names.items() if parameter.requires_grad],
            "scheduler": self._scheduler_name(),
            "schedule": None if self._scheduler is None else self._scheduler.state_dict(),
            "owed": self._owed,
        }

    def load_layout(self, shared: Mapping[str, Any]) -> None:
        """Restores which parameters are frozen, and adds the optimizer groups that were saved.

        A resumed script skips the epochs in which it made those changes itself.
        """
        parameters, trained = dict(self._module.named_parameters()), set(shared["trained"])
        for name, parameter in parameters.items():
            parameter.requires_grad_(name in trained)
        names = parameter_names(self._module)
        now = [[names[p] for p in group["params"]] for group in self._given.param_groups]
        if now != shared["members"][: len(now)]:
            raise InputError(
                "The optimizer's groups have other parameters than the checkpoint's. Build the "
                "optimizer as the saved run did, or choose another root_dir."
            )
        for members in shared["members"][len(now) :]:
            self._given.add_param_group({"params": [parameters[name] for name in members]})

    def load_states(self, shared: Mapping[str, Any], parts: Sequence[Mapping[str, Any]]) -> None:
        """Takes `shared_state` and all workers' `own_optimizer_state`."""
        then = shared["optimizer"], shared["scheduler"]
        if then != (
            now := (type(local_optimizer(self.optimizer)).__name__, self._scheduler_name())
        ):
            raise InputError(
                f"The checkpoint is of {' with '.join(then)}, and the script now has "
                f"{' with '.join(now)}. Use the checkpoint's optimizer and scheduler, or choose "
                "another root_dir."
            )
        load_optimizer_state(self.optimizer, self._module, parts)
        for group, saved in zip(self._given.param_groups, shared["groups"], strict=False):
            group.update(read_tensors(saved))
        if self._scheduler is not None:
            self._scheduler.load_state_dict(read_tensors(shared["schedule"]))
        self._owed = shared["owed"]

    def _scheduler_name(self) -> str:
        return "no scheduler" if self._scheduler is None else type(self._scheduler).__name__


def check_parts(module: nn.Module, optimizer: torch.optim.Optimizer, scheduler: Any) -> None:
    """Refuses a model, an optimizer and a scheduler that do not belong together."""
    if not isinstance(module, nn.Module) or not isinstance(optimizer, torch.optim.Optimizer):
        raise InputError(
            f"AdaptiveDataParallel takes an nn.Module and a torch optimizer, and was given a "
            f"{type(module).__name__} and a {type(optimizer).__name__}."
        )
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        raise InputError(
            f"The model is a {type(module).__name__} already. Give its .module to "
            "AdaptiveDataParallel instead."
        )
    known = set(module.parameters())
    if strangers := [p for p, *_ in whole_pieces(optimizer) if p not in known]:
        raise InputError(
            f"The optimizer has a parameter of shape {list(strangers[0].shape)} that the model "
            "has not registered, so its gradient would not be averaged over the workers. Put "
            "everything that is trained into one nn.Module."
        )
    if isinstance(optimizer, torch.optim.LBFGS):
        raise InputError(
            "LBFGS chooses its steps from each worker's own loss, so the workers' weights would "
            "drift apart. Use another optimizer."
        )
    if getattr(optimizer, "reduce_scatter", False):
        raise InputError(
            "AdaptiveDataParallel averages the gradients already. Turn off reduce_scatter in the "
            "PartitionedOptimizer."
        )
    if scheduler is not None and getattr(scheduler, "optimizer", None) is not optimizer:
        raise InputError("lr_scheduler must be a torch scheduler of the optimizer given, or None.")
    if scheduler is None and "initial_lr" in optimizer.param_groups[0] and rank() == 0:
        _log.warning(
            "The optimizer has a scheduler that checkpoints will not hold. Give it as "
            "lr_scheduler to AdaptiveDataParallel, to have it saved."
        )
