"""Every private name of torch that the package uses. A new torch may change any of them.

Each is looked for as this loads. Where one is missing, what depends on it takes a slower way. Only
pytree, a tensor's version and a module's own tables have no substitute.
"""

from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any, Literal

import torch
import torch.multiprocessing
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten_with_path as tree_flatten_with_path
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map
from torch.utils._pytree import tree_map_only as tree_map_only

Feature = Literal[
    "recording",
    "backward hooks",
    "the direct exchange",
    "fused Adam",
    "kernels over many tensors",
    "the kill of orphans",
]

_missing: dict[str, Feature] = {}


def _find(path: str, feature: Feature, substitute: Any = None) -> Any:
    try:
        return attrgetter(path)(torch)
    except AttributeError:
        _missing[f"torch.{path}"] = feature
        return substitute


def lacking(feature: Feature) -> str | None:
    """Why this torch cannot have it; None if it can."""
    names = [name for name, needs in _missing.items() if needs == feature]
    return f"torch {torch.__version__} lacks {names[0]}" if names else None


def missing_names_warning() -> str | None:
    if not _missing:
        return None
    return (
        f"torch {torch.__version__} lacks {', '.join(_missing)}. The run goes without "
        f"{' and '.join(dict.fromkeys(_missing.values()))}, and may be slower. Install torch "
        "2.13, which has everything that alf_ddp uses."
    )


def _for_each(method: Callable[..., Any]) -> Callable[..., list[Tensor]]:
    def call(tensors: Sequence[Tensor], *others: Any, **options: Any) -> list[Tensor]:
        lists = [x if isinstance(x, list | tuple) else [x] * len(tensors) for x in others]
        return [method(*each, **options) for each in zip(tensors, *lists, strict=True)]

    return call


def _foreach(name: str, method: Callable[..., Any]) -> Any:
    return _find(f"_foreach_{name}", "kernels over many tensors", _for_each(method))


def one_by_one(function: Any) -> Callable[..., Any] | None:
    """For a function of torch's over lists of tensors, the same with a kernel for each tensor."""
    prefix, _, name = getattr(function, "__name__", "").partition("_foreach_")
    return _for_each(getattr(Tensor, name)) if not prefix and hasattr(Tensor, name) else None


TorchDispatchMode: Any = _find("utils._python_dispatch.TorchDispatchMode", "recording", object)
without_dispatch_modes = _find("utils._python_dispatch._disable_current_modes", "recording")
KERNEL_BINDINGS = _find("_C._VariableFunctions", "recording"), _find("_C._nn", "recording")
_find("ops.aten.neg.default._schema", "recording")
_find("ops.aten.neg.default._op", "recording")
_find("UntypedStorage._cdata", "recording")
_find("distributions.Distribution._validate_args", "recording")
_decompositions = _find("_decomp.decomposition_table", "recording", {})
_has_global_hooks = _find("nn.modules.module._has_any_global_hook", "recording", lambda: False)

# The id of the running pass; -1 outside any.
current_backward_pass = _find("_C._current_graph_task_id", "backward hooks", lambda: -1)
after_backward_pass = _find("autograd.Variable._execution_engine.queue_callback", "backward hooks")
_reset_reducer = _find("distributed.Reducer._reset_state", "the direct exchange", lambda _: None)
_report_to_reducer = _find("distributed.Reducer._autograd_hook", "the direct exchange")

foreach_add_, foreach_copy_ = _foreach("add_", Tensor.add_), _foreach("copy_", Tensor.copy_)
foreach_lerp_, foreach_mul_ = _foreach("lerp_", Tensor.lerp_), _foreach("mul_", Tensor.mul_)
foreach_norm = _foreach("norm", torch.linalg.vector_norm)
fused_adam_ = _find("_fused_adam_", "fused Adam")
fused_adamw_ = _find("_fused_adamw_", "fused Adam")

# A torch without CUDA has none.
clear_cublas_workspaces = getattr(torch._C, "_cuda_clearCublasWorkspaces", lambda: None)

# Does nothing outside Linux.
signal_when_parent_dies = _find(
    "multiprocessing._prctl_pr_set_pdeathsig", "the kill of orphans", lambda _: None
)

# Their names are private, but not their subclasses'.
BatchNorm: Any = nn.SyncBatchNorm.__base__
Dropout: Any = nn.Dropout.__base__
NormWithStatistics: Any = BatchNorm.__base__
MODULE_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"}

# Attributes by which GradScaler and the schedulers know an optimizer, or its `step`.
UNSCALES_ITSELF, HAS_STEPPED = "_step_supports_amp_scaling", "_opt_called"
KNOWN_TO_SCHEDULERS = "_wrapped_by_lr_sched"

_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
_TENSOR_HOOKS = "_backward_hooks", "_post_accumulate_grad_hooks"
_STEP_HOOKS = "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"


def storage_id(tensor: Tensor) -> int:
    storage = tensor.untyped_storage()
    return int(getattr(storage, "_cdata", 0) or storage.data_ptr())


def version(tensor: Tensor) -> int:
    """Counts the changes made in place."""
    return tensor._version


def schema(kernel: Any) -> Any:
    return kernel._schema


def decomposition_of(kernel: Any) -> Any:
    """A function that computes the same with simpler kernels; None if torch has none."""
    return _decompositions.get(kernel)


def unwrapped(kernel: Any) -> Any:
    """The same call, without the Python around it."""
    return kernel._op


def mark_static(tensor: Tensor) -> None:
    import torch._dynamo  # slow to import

    getattr(torch._dynamo, "mark_static_address", id)(tensor)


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


def hook_finder(modules: Iterable[nn.Module]) -> Callable[[], bool]:
    """A quick test of whether a hook runs when they are called, or in their backward pass."""
    modules = list(modules)
    tables = [
        getattr(x, name, True) for x in modules for name in _HOOKS
    ]  # a moved one may hold any
    trained = [p for module in modules for p in module.parameters(recurse=False)]
    first, second = map(attrgetter, _TENSOR_HOOKS)

    def has_hooks() -> bool:
        on_tensors = any(map(first, trained)) or any(map(second, trained))
        return on_tensors or any(tables) or bool(_has_global_hooks())

    return has_hooks


def has_hooks(module: nn.Module) -> bool:
    return hook_finder([module])()


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return any(getattr(optimizer, name, True) for name in _STEP_HOOKS)


def validates_distributions() -> bool:
    return bool(torch.distributions.Distribution._validate_args)


def set_normalized_logits(categorical: torch.distributions.Categorical, logits: Tensor) -> None:
    categorical.logits = categorical._param = logits
    categorical._num_events = logits.shape[-1]


def reset_reducer(ddp: nn.parallel.DistributedDataParallel) -> None:
    _reset_reducer(ddp.reducer)


def mark_gradient_ready(ddp: nn.parallel.DistributedDataParallel, index: int) -> None:
    """What autograd tells the reducer once a parameter's `.grad` is written."""
    _report_to_reducer(ddp.reducer, index)
