"""The DistributedDataParallel behind one module's decorated methods.

DDP arms its reducer in `forward`, for one `backward` that must reach every parameter once. Here
it is armed by `backward` itself. Each result is tied to an anchor that depends on all trainable
parameters and passes them no gradient. A backward pass that reaches an anchor therefore runs
each parameter's hook exactly once, after the anchor, however many calls it spans and whichever
parameters they used. The first of those hooks arms the reducer; when the pass ends, the hooks
that it left out (`backward(inputs=...)`) are run too.
"""

import warnings
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from alf_ddp.common.stopwatch import stopwatch
from alf_ddp.common.torch_internals import (
    after_backward_pass,
    current_backward_pass,
    lacking,
    mark_gradient_ready,
    reset_reducer,
)
from alf_ddp.distributed.collectives import all_max, copy_from_first_worker, group_for
from alf_ddp.distributed.returned_tensors import map_tensors
from alf_ddp.errors import InputError


class _Roster:
    """The proxies that have a reducer, in the same order on every worker.

    Workers collect garbage at different times, so a dead proxy is removed only during an exchange,
    on all workers at once.
    """

    def __init__(self) -> None:
        self.members: list[weakref.ref[Proxy]] = []
        self._group: object = None

    def alive(self) -> list["Proxy"]:
        return [proxy for member in self.members if (proxy := member())]

    def add(self, proxy: "Proxy", device: torch.device) -> None:
        if self._group != id(dist.group.WORLD):
            self._group, self.members = id(dist.group.WORLD), []
        if proxy not in self.alive():
            if self.members:
                self.union([], device)
            self.members.append(weakref.ref(proxy))

    def union(self, mine: list["Proxy"], device: torch.device) -> list["Proxy"]:
        """The proxies that any worker names, in order."""
        proxies = [member() for member in self.members]
        flags = torch.tensor([[p in mine, p is None] for p in proxies], device=device).int()
        named, gone = all_max(flags, "the modules to be averaged").T.tolist()
        self.members = [each for each, dead in zip(self.members, gone, strict=True) if not dead]
        return [proxy for proxy, due in zip(proxies, named, strict=True) if proxy and due]


_roster = _Roster()

# The process groups that have had a reducer. A reducer that held the last reference to its group
# would join the group's threads while holding Python's lock. If one of those threads needed the
# lock, both would wait forever.
_groups_with_reducers: set[object] = set()


def release_groups() -> list[object]:
    """Returns the process groups that have had a reducer, and drops this module's references.

    The caller must keep the groups until the reducers are gone.
    """
    groups = list(_groups_with_reducers)
    _groups_with_reducers.clear()
    return groups


class _Anchor(torch.autograd.Function):
    """A scalar that depends on the parameters, and calls `on_backward` when a pass reaches it."""

    @staticmethod
    def forward(ctx: Any, on_backward: Callable[[], None] | None, *parameters: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.on_backward = on_backward
        return parameters[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[None, ...]:
        if ctx.on_backward:
            ctx.on_backward()
        return (None,) * len(ctx.needs_input_grad)


class _Tie(torch.autograd.Function):
    """The identity on one result. One node for all results would join their graphs."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, anchor: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return result.detach()  # returning the input itself would forbid in-place changes

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return gradients[0], None


class _Holder(nn.Module):
    """What DDP wraps. It has the parameters only, so buffers are never broadcast."""

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        super().__init__()
        self.held = nn.ParameterList(parameters)

    def forward(self, function: Callable[[], Any]) -> Any:
        return function()


class Proxy:
    """Runs calls inside DDP and averages the gradients of the backward passes through them."""

    def __init__(self, module: nn.Module) -> None:
        self.synchronize = True
        self._module = weakref.ref(module)
        self._options: dict[str, Any] = {}
        self._comm_hook: tuple[object, Callable[..., Any]] | None = None
        self._shared = WeakIdKeyDictionary()  # parameters that have had rank 0's values
        self._signature: list[object] = []
        self._parameters: list[nn.Parameter] = []
        self._ddp: DistributedDataParallel | None = None
        self._hooks: list[tuple[object, Any]] = []
        self._untied = False  # gradients may arrive that pass no anchor
        self._forget_pass()

    def _forget_pass(self) -> None:
        self._pass: int | None = None  # autograd's id of the pass to be averaged
        self._overlap = False  # whether to exchange buckets while it still runs
        self._accumulated = False  # it writes .grad, which torch.autograd.grad does not
        self._reported: set[int] | None = None  # parameters that the armed reducer has seen

    def activate(self, comm_hook: Any, options: dict[str, Any]) -> None:
        """Takes new options for a module whose parameters are already equal on all workers."""
        module = self._module()
        assert module is not None
        self._shared = WeakIdKeyDictionary(dict.fromkeys(_materialized(module.parameters())))
        self._comm_hook, self._options, self._signature = comm_hook, options, []
        self._refresh()

    def set_comm_hook(self, comm_hook: tuple[object, Callable[..., Any]]) -> None:
        self._comm_hook, self._signature = comm_hook, []
        self._refresh()

    def call(self, function: Callable[[], Any]) -> Any:
        if current_backward_pass() >= 0:
            # Checkpointing repeats the call, which was tied when it was first made.
            return self._tie(function(), _refuse_reentrant, repeated=True)
        self._refresh()
        results: list[Any] = []
        untied, self._untied = self._untied, self.synchronize  # it may call backward() itself
        try:
            if self._ddp is None:
                results.append(function())
                self._refresh()  # a lazy module has its parameters now
            else:
                # The result goes around DDP, which would clone it and arm the reducer.
                with self._ddp.no_sync():
                    self._ddp(lambda: results.append(function()))
        finally:
            self._untied = untied and self.synchronize
        return self._tie(results[0], self._begin_pass if self.synchronize else None)

    def average(self) -> None:
        """Exchanges gradients that are in `.grad` already."""
        self._refresh()
        if (ddp := self._ddp) is None:
            return
        if lacking("the direct exchange"):
            self._forget_pass()
            return self._report_the_rest()

        def report_all(_: Tensor) -> None:
            self._arm()
            self._forget_pass()
            for index in range(len(self._parameters)):
                mark_gradient_ready(ddp, index)

        # The reducer ends its work with a backward pass. This one runs no parameter's own hooks.
        trigger = torch.zeros((), device=self._device, requires_grad=True)
        trigger.register_hook(report_all)
        with stopwatch.begin_exchange(self._device):
            trigger.backward()

    def release(self) -> None:
        """Lets go of the reducer."""
        self._ddp, self._signature = None, []

    def expect_nothing(self) -> None:
        self._untied = False

    def _tie(
        self, result: Any, on_backward: Callable[[], None] | None, repeated: bool = False
    ) -> Any:
        if not self._parameters:
            return result
        if self.synchronize and (reason := lacking("backward hooks")):
            raise InputError(f"@data_distributed cannot work: {reason}. Install torch 2.13.")
        anchor = _Anchor.apply(on_backward, *self._parameters)
        originals: list[Tensor] = []

        def tie(tensor: Tensor) -> Tensor:
            if not tensor.requires_grad:
                return tensor
            originals.append(tensor)
            return _Tie.apply(tensor, anchor)

        tied = map_tensors(tie, result)
        if repeated:
            return tied
        for original in originals:
            # It may stay within reach: in a closure, or as an attribute of the module.
            if on_backward and original.grad_fn is not None:
                original.grad_fn.register_prehook(lambda _: on_backward())
        if originals:
            return tied
        # This worker used no parameter and must still join the others, or it returns no loss.
        self._untied = self.synchronize
        return map_tensors(lambda x: _Tie.apply(x, anchor) if x.is_floating_point() else x, result)

    def _survey(self) -> tuple[list[nn.Parameter], list[object]]:
        """The module's parameters, and everything about them that a reducer is built for."""
        module = self._module()
        if module is None:
            return self._parameters, self._signature
        parameters = _materialized(module.parameters())
        details = [
            (id(p), p.requires_grad, p.dtype, p.device, p.shape, p.stride()) for p in parameters
        ]
        return parameters, [id(dist.group.WORLD), *details]

    def _refresh(self) -> None:
        """Builds the reducer again if parameters were added, frozen, unfrozen or moved."""
        parameters, signature = self._survey()
        if signature == self._signature:
            return
        new = [parameter for parameter in parameters if parameter not in self._shared]
        copy_from_first_worker(new, "rank 0's parameters")
        self._shared.update(dict.fromkeys(new))

        for _, handle in self._hooks:
            handle.remove()
        self._hooks, self._ddp = [], None
        self._parameters = [parameter for parameter in parameters if parameter.requires_grad]
        if self._parameters:
            with torch.enable_grad():
                self._build()
        self._signature = signature

    def _build(self) -> None:
        # DDP never finds an unused parameter here. The option is set so that a gradient that is
        # None on every worker stays None.
        warnings.filterwarnings("ignore", message="find_unused_parameters=True was specified")
        self._ddp = DistributedDataParallel(
            _Holder(self._parameters),
            process_group=group_for(self._parameters[0].device),
            init_sync=False,
            find_unused_parameters=True,
            **self._options,
        )
        _groups_with_reducers.add(self._ddp.process_group)
        if self._comm_hook:
            self._ddp.register_comm_hook(*self._comm_hook)
        for index, parameter in enumerate(self._parameters):
            node = torch.autograd.graph.get_gradient_edge(parameter).node
            hook = partial(_before_accumulation, weakref.ref(self), index)
            self._hooks.append((node, node.register_prehook(hook)))
        self._device = self._parameters[0].device
        _roster.add(self, self._device)

    def _begin_pass(self) -> None:
        current = current_backward_pass()
        if self._pass == current:
            return
        self._forget_pass()
        self._pass = current
        # Two reducers exchanging as they go could do so in another order on another worker.
        self._overlap = len(_roster.members) == 1 and self._survey()[1] == self._signature
        after_backward_pass(partial(_end_pass, current))

    def _before_accumulation(self, index: int) -> None:
        if self._untied and self._pass is None:
            self._begin_pass()
        if self._pass != current_backward_pass():
            if self._reported is not None:
                self._forget_pass()
                _refuse_reentrant()
            return
        self._accumulated = True
        if self._overlap:
            self._arm().add(index)

    def _arm(self) -> set[int]:
        if self._reported is None:
            assert self._ddp is not None
            # Local passes since the last exchange have marked parameters as used.
            reset_reducer(self._ddp)
            self._ddp.require_backward_grad_sync = True  # it is off inside a call
            with torch.enable_grad():
                self._ddp(lambda: _Anchor.apply(None, *self._parameters))
            self._reported = set()
        return self._reported

    def _report_the_rest(self) -> None:
        """Completes the exchange, with an empty backward pass to the parameters it still awaits."""
        if self._reported is None:
            self._refresh()
        if self._ddp is None:
            return
        reported = self._arm()
        rest = [p for index, p in enumerate(self._parameters) if index not in reported]
        self._forget_pass()
        if rest:
            with torch.enable_grad():
                _Anchor.apply(None, *rest).backward()


def _materialized(parameters: Any) -> list[nn.Parameter]:
    return [parameter for parameter in parameters if not nn.parameter.is_lazy(parameter)]


def _before_accumulation(reference: "weakref.ref[Proxy]", index: int, _: object) -> None:
    if proxy := reference():
        proxy._before_accumulation(index)


def _refuse_reentrant() -> None:
    raise RuntimeError(
        "A backward pass ran inside another, so their gradients cannot be averaged. With "
        "torch.utils.checkpoint, pass use_reentrant=False."
    )


def _end_pass(finished: int) -> None:
    reached = [proxy for proxy in _roster.alive() if proxy._pass == finished]
    due = [proxy for proxy in reached if proxy._accumulated]
    if due:  # the reducers await their buckets in callbacks that lie between this one and that
        ending = stopwatch.begin_exchange(due[0]._device)
        after_backward_pass(ending.close)
    try:
        if due and len(_roster.members) > 1:
            # Another worker's pass may have reached a module that ours did not.
            due = _roster.union(due, due[0]._device)
        for proxy in due:
            proxy.expect_nothing()
        for proxy in due:
            proxy._report_the_rest()
    finally:
        for proxy in reached:
            proxy._forget_pass()
