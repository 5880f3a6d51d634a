"""Every private name of torch that the package uses. A new torch may change any of them."""

from typing import Any

import torch
import torch.multiprocessing
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_flatten_with_path as tree_flatten_with_path
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map
from torch.utils._pytree import tree_map_only as tree_map_only

without_dispatch_modes = _disable_current_modes
current_backward_pass = torch._C._current_graph_task_id  # its id; -1 outside any
after_backward_pass = torch.autograd.Variable._execution_engine.queue_callback

foreach_add_, foreach_copy_ = torch._foreach_add_, torch._foreach_copy_
foreach_lerp_, foreach_mul_ = torch._foreach_lerp_, torch._foreach_mul_
foreach_norm, fused_adam_ = torch._foreach_norm, torch._fused_adam_
KERNEL_BINDINGS = torch._C._VariableFunctions, torch._C._nn

BatchNorm, Dropout = nn.modules.batchnorm._BatchNorm, nn.modules.dropout._DropoutNd
NormWithStatistics = nn.modules.batchnorm._NormBase
MODULE_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"}

# Attributes by which GradScaler and the schedulers know an optimizer, or its `step`.
UNSCALES_ITSELF, HAS_STEPPED = "_step_supports_amp_scaling", "_opt_called"
KNOWN_TO_SCHEDULERS = "_wrapped_by_lr_sched"

_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"


def storage_id(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def version(tensor: Tensor) -> int:
    """Counts the changes made in place."""
    return tensor._version


def schema(kernel: Any) -> Any:
    return kernel._schema


def unwrapped(kernel: Any) -> Any:
    """The same call, without the Python around it."""
    return kernel._op


def mark_static(tensor: Tensor) -> None:
    torch._dynamo.mark_static_address(tensor)


def attribute_tables(module: object) -> list[dict[str, Any]]:
    """Where it keeps its own parameters, buffers and children, if it is a module."""
    return [vars(module).get(name, {}) for name in ("_parameters", "_buffers", "_modules")]


def module_tensors(root: nn.Module) -> tuple[list[Tensor], list[Tensor]]:
    """Its parameters and its buffers, each once. torch's own walks are slow: they build names."""
    modules: list[Any] = [root]
    for module in modules:
        if module._modules:
            modules += [x for x in module._modules.values() if x is not None]
    parameters = {id(x): x for m in modules for x in m._parameters.values() if x is not None}
    buffers = {id(x): x for m in modules for x in m._buffers.values() if x is not None}
    return list(parameters.values()), list(buffers.values())


def has_hooks(module: nn.Module) -> bool:
    """Whether a hook runs when it is called, or in the backward pass through its own parameters."""
    hooks = [getattr(module, name) for name in _HOOKS]
    for parameter in module.parameters(recurse=False):
        hooks += [parameter._backward_hooks, parameter._post_accumulate_grad_hooks]
    return any(hooks) or bool(nn.modules.module._has_any_global_hook())


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def validates_distributions() -> bool:
    return bool(torch.distributions.Distribution._validate_args)


def set_normalized_logits(categorical: torch.distributions.Categorical, logits: Tensor) -> None:
    categorical.logits = categorical._param = logits
    categorical._num_events = logits.shape[-1]


def reset_reducer(ddp: nn.parallel.DistributedDataParallel) -> None:
    ddp.reducer._reset_state()


def mark_gradient_ready(ddp: nn.parallel.DistributedDataParallel, index: int) -> None:
    """What autograd tells the reducer once a parameter's `.grad` is written."""
    ddp.reducer._autograd_hook(index)


def signal_when_parent_dies(number: int) -> None:
    torch.multiprocessing._prctl_pr_set_pdeathsig(number)  # type: ignore[attr-defined]
