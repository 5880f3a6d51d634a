"""`@data_distributed`, and the functions that switch it on and off."""

import functools
import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from alf_ddp.distributed import collectives
from alf_ddp.distributed.processes.leaving import leave_at_exit
from alf_ddp.distributed.proxy import Proxy, release_groups
from alf_ddp.errors import InputError

Method = TypeVar("Method", bound=Callable[..., Any])

# Kept outside the modules, so that no state_dict, copy or pickle holds a proxy.
_proxies = WeakIdKeyDictionary()


class _Running(threading.local):
    """The modules whose proxies are running a call in this thread."""

    modules: tuple[nn.Module, ...] = ()


_running = _Running()

_RESERVED_OPTIONS = {
    "broadcast_buffers",
    "device_ids",
    "find_unused_parameters",
    "init_sync",
    "process_group",
    "static_graph",
}


def data_distributed(method: Method) -> Method:
    """Decorates a method of an `nn.Module`, so that its gradients are averaged over the workers.

    Until `activate_ddp` is called on the module, the method runs unchanged. After that, the method
    runs inside `DistributedDataParallel`, and each `backward()` through its results averages the
    gradients over the workers. Every worker must make that `backward()` call. `torch.autograd.grad`
    still gives this worker's own gradients.
    """
    return data_distributed_when(lambda module: True)(method)


def data_distributed_when(cond: Callable[[Any], bool]) -> Callable[[Method], Method]:
    """Returns a decorator like `data_distributed` that applies only while a condition holds.

    Args:
        cond: a function that is given the module at each call of the method. If it returns False,
            the method runs unchanged.
    """

    def decorate(method: Method) -> Method:
        @functools.wraps(method)
        def wrapper(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if (
                not is_activated(module)
                or not torch.is_grad_enabled()
                or _inside_outer_call(module)
            ):
                return method(module, *args, **kwargs)
            if not cond(module):
                _proxy(module).expect_nothing()
                return method(module, *args, **kwargs)
            _require_process_group(" To use a saved module alone, set _ddp_activated_rank = -1.")
            _running.modules += (module,)
            try:
                return _proxy(module).call(lambda: method(module, *args, **kwargs))
            finally:
                _running.modules = _running.modules[:-1]

        return cast(Method, wrapper)

    return decorate


def activate_ddp(
    module: nn.Module,
    rank: int,
    *,
    comm_hook: tuple[object, Callable[..., Any]] | None = None,
    **ddp_options: Any,
) -> None:
    """Turns on data parallelism for a module's `@data_distributed` methods.

    The module also gets rank 0's parameters and buffers. Every worker must call this function.

    Args:
        module: the module, which must already be on its device.
        rank: this worker's global rank.
        comm_hook: the pair `(state, hook)` for `DistributedDataParallel.register_comm_hook`.
        ddp_options: further arguments of `DistributedDataParallel`, such as `bucket_cap_mb`.
    """
    _require_process_group()
    if rank != collectives.rank():
        raise InputError(
            f"activate_ddp was given rank {rank} in the process of rank {collectives.rank()}. "
            "Pass torch.distributed.get_rank(), not a device index."
        )
    if reserved := sorted(_RESERVED_OPTIONS.intersection(ddp_options)):
        raise InputError(f"@data_distributed sets {', '.join(reserved)} itself; leave it out.")
    _take_first_workers_tensors(module)
    leave_at_exit(_release_proxies)
    _proxy(module).activate(comm_hook, ddp_options)
    cast(Any, module)._ddp_activated_rank = rank


def is_activated(module: nn.Module) -> bool:
    return getattr(module, "_ddp_activated_rank", -1) >= 0


def average_gradients(module: nn.Module) -> None:
    """Has an activated module's DDP average each `.grad` as it stands. Every worker calls this."""
    if is_activated(module):
        with collectives.waiting_for("the exchange of gradients"):
            _proxy(module).average()


def _take_first_workers_tensors(module: nn.Module) -> None:
    """Gives `module` rank 0's parameters and buffers. Every worker calls this."""
    tensors = {
        name: tensor
        for name, tensor in itertools.chain(module.named_parameters(), module.named_buffers())
        if not nn.parameter.is_lazy(tensor)
    }
    _require_same_layout(tensors)
    collectives.copy_from_first_worker(tensors.values(), "rank 0's parameters")


@contextmanager
def no_sync(module: nn.Module) -> Iterator[None]:
    """Returns a context in which the module's gradients accumulate without being averaged.

    The next backward pass that does synchronize averages the accumulated gradients too. As with
    DDP's `no_sync`, the forward call must be inside the `with` block, and `backward()` need not be.
    """
    proxy = _proxy(module)
    before, proxy.synchronize = proxy.synchronize, False
    try:
        yield
    finally:
        proxy.synchronize = before


@contextmanager
def bypassing_ddp(module: nn.Module) -> Iterator[None]:
    """Decorated methods run untouched in this block. `average_gradients` exchanges the result."""
    _running.modules += (module,)
    try:
        yield
    finally:
        _running.modules = _running.modules[:-1]


def set_comm_hook(module: nn.Module, state: object, hook: Callable[..., Any]) -> None:
    """Gives an activated module's DDP this communication hook, in place of any other."""
    _proxy(module).set_comm_hook((state, hook))


def _proxy(module: nn.Module) -> Proxy:
    if module not in _proxies:
        _proxies[module] = Proxy(module)
    return cast(Proxy, _proxies[module])


def _release_proxies() -> list[object]:
    for proxy in list(_proxies.values()):
        proxy.release()
    return release_groups()


def _inside_outer_call(module: nn.Module) -> bool:
    return any(module is member for outer in _running.modules for member in outer.modules())


def _require_process_group(hint: str = "") -> None:
    if not collectives.in_group():
        raise RuntimeError(
            "DDP needs a process group, and this process has none. Call "
            "torch.distributed.init_process_group first, or train with --num_workers." + hint
        )


def _require_same_layout(tensors: dict[str, torch.Tensor]) -> None:
    # A broadcast between tensors of different sizes aborts the process or corrupts it.
    layout = [f"{name} {list(tensor.shape)} {tensor.dtype}" for name, tensor in tensors.items()]
    first, *others = collectives.all_gather(layout, "the other workers' modules")
    for worker, other in enumerate(others, start=1):
        for ours, theirs in itertools.zip_longest(first, other, fillvalue="nothing"):
            if ours != theirs:
                raise InputError(
                    f"Worker 0's module has {ours} where worker {worker}'s has {theirs}. "
                    "Build the same module on every worker."
                )
