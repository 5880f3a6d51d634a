"""Ways to use the decorator. Each runs one worker's forward and backward passes on a `Net`."""

import collections
import copy
import dataclasses
import functools
import types
from contextlib import nullcontext

import torch
from torch import distributions, nn
from torch.utils.checkpoint import checkpoint

from alf_ddp import data_distributed, data_distributed_when, no_sync


class Part(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)

    @data_distributed
    def forward(self, x):
        return self.layer(x).tanh()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 3)
        self.part = Part()
        self.temperature = nn.Parameter(torch.randn(()))
        self.frozen = nn.Linear(3, 3).requires_grad_(False)
        self.register_buffer("seen", torch.randn(()))
        self.distribute = True

    @data_distributed
    def first(self, x):
        return self.a(x).tanh()

    @data_distributed
    def second(self, x):
        return self.b(x).sin()

    @data_distributed
    def do(self, function):
        return function()

    @data_distributed_when(lambda net: net.distribute)
    def sometimes(self, x):
        return self.a(x)


def make_net(seed=0):
    torch.manual_seed(seed)
    return Net().double()


def make_input(rank):
    return torch.randn(4, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(rank))


USES = {}


def use(function):
    USES[function.__name__] = function
    return function


@use
def one_call(net, x, rank):
    net.first(x).sum().backward()


@use
def every_parameter_used(net, x, rank):
    net.do(lambda: net.part(net.c(net.b(net.a(x)))) * net.temperature).sum().backward()


@use
def several_methods_before_one_backward(net, x, rank):
    (net.first(x).sum() + net.second(x).square().sum()).backward()


@use
def one_call_feeds_the_next(net, x, rank):
    net.first(net.second(net.first(x))).sum().backward()


@use
def workers_make_different_numbers_of_calls(net, x, rank):
    for _ in range(rank + 1):
        x = net.first(x)
    x.sum().backward()


@use
def two_calls_then_a_backward_for_each(net, x, rank):
    first, second = net.first(x), net.second(x)
    first.sum().backward()
    second.sum().backward()


@use
def a_backward_for_each_result_of_one_call(net, x, rank):
    first, second = net.do(lambda: (net.a(x).tanh(), net.b(x).tanh()))
    first.sum().backward()
    second.sum().backward()


@use
def a_call_whose_result_is_dropped(net, x, rank):
    loss = net.first(x).sum()
    if rank == 0:
        net.second(x)
    loss.backward()


@use
def calls_within_calls(net, x, rank):
    net.do(lambda: net.c(net.first(x) + net.do(lambda: net.second(x)))).sum().backward()


@use
def an_activated_child_called_by_one_worker(net, x, rank):
    net.part._ddp_activated_rank = getattr(net, "_ddp_activated_rank", -1)
    net.do(lambda: net.a(net.part(x) if rank else x)).sum().backward()


@use
def parent_and_child_called_separately(net, x, rank):
    net.part._ddp_activated_rank = getattr(net, "_ddp_activated_rank", -1)
    net.first(net.part(x)).sum().backward()


@use
def two_modules_whose_order_differs_by_worker(net, x, rank):
    other = copy.deepcopy(net)
    other.first(x)
    y = net.first(other.second(x)) if rank else other.second(net.first(x))
    y.sum().backward()
    net.c = other.b


@use
def parameter_used_outside_the_method(net, x, rank):
    (net.first(x).sum() * net.temperature.exp()).backward()


@use
def parameter_used_before_inside_and_after(net, x, rank):
    net.a(net.first(net.a(x))).sum().backward()


@use
def workers_use_different_parameters(net, x, rank):
    (net.second(x) if rank else net.first(x)).sum().backward()


@use
def a_worker_has_an_empty_batch(net, x, rank):
    net.first(x[: 4 * rank]).sum().backward()


@use
def a_worker_uses_no_parameter(net, x, rank):
    loss = net.do(lambda: net.a(x).sum() if rank else x.new_zeros(()))
    if loss.requires_grad:  # always, once DDP is active
        loss.backward()


@use
def used_in_one_step_and_not_in_the_next(net, x, rank):
    net.first(x).sum().backward()
    net.zero_grad()
    net.second(x).sum().backward()


@use
def used_locally_and_then_not_at_all(net, x, rank):
    net.c(x).sum().backward()
    net.zero_grad()
    net.second(x).sum().backward()


@use
def second_backward_through_one_result(net, x, rank):
    y = net.first(x)
    y.sum().backward(retain_graph=True)
    y.square().sum().backward()


@use
def backward_to_chosen_inputs(net, x, rank):
    net.second(net.first(x)).sum().backward(inputs=[net.a.weight, net.b.bias])


@use
def backward_to_inputs_that_one_worker_leaves_unused(net, x, rank):
    (net.second(x) if rank else net.first(x)).sum().backward(inputs=[net.a.weight])


@use
def gradient_penalty(net, x, rank):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(net.first(x).sum(), x, create_graph=True)
    slope.square().sum().backward()


@use
def parameter_unfrozen_later(net, x, rank):
    net.first(x).sum().backward()
    net.frozen.requires_grad_(True)
    net.do(lambda: net.frozen(net.a(x))).sum().backward()


@use
def parameter_unfrozen_between_call_and_backward(net, x, rank):
    y = net.first(x)
    net.frozen.requires_grad_(True)
    net.frozen(y).sum().backward()


@use
def parameter_frozen_between_call_and_backward(net, x, rank):
    y = net.second(net.first(x))
    net.b.requires_grad_(False)
    y.sum().backward()


@use
def parameter_added_later(net, x, rank):
    net.first(x).sum().backward()
    net.added = nn.Parameter(x.new_ones(3))
    net.do(lambda: net.a(x * net.added)).sum().backward()


@use
def accumulation_without_exchange(net, x, rank):
    with no_sync(net):
        net.first(x).sum().backward()
    net.second(2 * x).sum().backward()


@use
def accumulation_with_exchange(net, x, rank):
    for scale in (1, 2, 3):
        net.first(scale * x).sum().backward()


@use
def backward_inside_the_method(net, x, rank):
    net.do(lambda: net.first(x).sum().backward())


@use
def result_changed_in_place(net, x, rank):
    net.do(lambda: net.a(x)).mul_(3).sum().backward()


@use
def activation_checkpointing(net, x, rank):
    net.do(lambda: checkpoint(net.first, net.b(x), use_reentrant=False)).sum().backward()


@use
def condition_that_holds(net, x, rank):
    net.sometimes(x).sum().backward()


@use
def calls_without_gradients_on_one_worker(net, x, rank):
    for mode in (torch.no_grad, torch.inference_mode) if rank == 0 else (nullcontext,):
        with mode():
            net.first(x)
    net.second(x).sum().backward()


@use
def module_cast_after_activation(net, x, rank):
    net.float().first(x.float()).sum().backward()
    net.zero_grad()
    net.double().first(x).sum().backward()


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    value: torch.Tensor


class Cyclic:
    def __init__(self, value):
        self.value, self.itself = value, self


Pair = collections.namedtuple("Pair", "value label")


def _closure(value):
    return lambda: value


_CONTAINERS = {
    "closure": (_closure, lambda r: r()),
    "partial": (lambda y: functools.partial(torch.sin, y), lambda r: r()),
    "read_only_dict": (lambda y: types.MappingProxyType({"k": y}), lambda r: r["k"]),
    "nest": (lambda y: {"k": [(y, None)], "n": 3}, lambda r: r["k"][0][0]),
    "named_tuple": (lambda y: Pair(y, "text"), lambda r: r.value),
    "frozen_dataclass": (Slotted, lambda r: r.value),
    "namespace": (lambda y: types.SimpleNamespace(value=y), lambda r: r.value),
    "deque": (lambda y: collections.deque([y]), lambda r: r[0]),
    "torch_max": (lambda y: y.max(1), lambda r: r.values),
    "cyclic_object": (Cyclic, lambda r: r.itself.value),
    "categorical": (lambda y: distributions.Categorical(logits=y), lambda r: r.entropy()),
    "squashed_normal": (
        lambda y: distributions.TransformedDistribution(
            distributions.Independent(distributions.Normal(y, y.exp()), 1),
            [distributions.TanhTransform(cache_size=1)],
        ),
        lambda r: r.log_prob(torch.full_like(r.base_dist.mean, 0.3)),
    ),
}


def _in_container(pack, unpack):
    def in_container(net, x, rank):
        # Beside a plain tensor, so that a container that was not opened shows.
        _, result = net.do(lambda: (net.b(x), pack(net.a(x))))
        unpack(result).sum().backward()

    return in_container


USES.update({f"result_in_{name}": _in_container(*ways) for name, ways in _CONTAINERS.items()})


@use
def result_kept_on_the_module(net, x, rank):
    net.do(lambda: setattr(net, "loss", net.a(x).sum()))
    net.loss.backward()


@use
def two_backward_passes_through_a_closure(net, x, rank):
    result = net.do(lambda: _closure(net.a(x)))
    result().sum().backward(retain_graph=True)
    result().square().sum().backward()


@use
def workers_use_different_modules(net, x, rank):
    twin = copy.deepcopy(net)
    twin.first(x)
    (twin if rank else net).first(x).sum().backward()
    net.c = twin.a


@use
def checkpoint_around_a_call(net, x, rank):
    checkpoint(net.first, net.c(x), use_reentrant=False).sum().backward()


def gradients(net):
    return {
        name: None if p.grad is None else p.grad.detach().cpu().clone()
        for name, p in net.named_parameters()
    }


def mean_of_separate_runs(function, workers):
    """The oracle: this process does each worker's work without DDP, and averages."""
    results = []
    for rank in range(workers):
        net = make_net()
        function(net, make_input(rank), rank)
        results.append(gradients(net))
    present = {name: [r[name] for r in results if r[name] is not None] for name in results[0]}
    return {name: sum(found) / workers if found else None for name, found in present.items()}
