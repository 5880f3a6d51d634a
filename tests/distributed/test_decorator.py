import copy
import gc
import pickle
import weakref
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from alf_ddp import Algorithm, InputError, activate_ddp, data_distributed, no_sync
from alf_ddp.distributed import proxy
from alf_ddp.distributed.processes.spawning import launch
from tests.distributed.uses import (
    USES,
    gradients,
    make_input,
    make_net,
    mean_of_separate_runs,
    one_call,
)
from tests.workers import with_quick_spawning

WORKERS = 3
# One bucket for each parameter makes the order of exchanges matter.
OPTIONS = {"default": {}, "tiny_buckets": {"bucket_cap_mb": 1e-6, "gradient_as_bucket_view": True}}


def error_of(function):
    try:
        function()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "no error"


class Critic(Algorithm):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(3, 1)
        self.target = nn.Linear(3, 1).requires_grad_(False)
        self.register_buffer("mean", torch.randn(3))

    @data_distributed
    def train_step(self, x):
        return self.net(x)


def observe_activation(rank, x):
    torch.manual_seed(rank)
    critic = Critic().double()
    before = copy.deepcopy(critic.state_dict())
    critic.activate_ddp(rank)
    after = copy.deepcopy(critic.state_dict())
    critic.mean.fill_(rank)
    critic.train_step(x).sum().backward()
    copies = [copy.deepcopy(critic), pickle.loads(pickle.dumps(critic))]
    return {
        "before": before,
        "after": after,
        "buffer": critic.mean[0].item(),
        "keys": [list(each.state_dict()) for each in (critic, *copies)],
        "pickle": pickle.dumps(critic),
    }


def observe_bare_rank(rank, x):
    net = make_net(seed=rank)
    net._ddp_activated_rank = rank
    one_call(net, x, rank)
    return gradients(net)


def observe_exchanges(rank, x):
    net, calls, counts = make_net(), [], {}

    def hook(state, bucket):
        state.append(bucket.index())
        return allreduce_hook(None, bucket)

    def count(name, function):
        calls.clear()
        net.zero_grad()
        result = function()
        counts[name] = len(calls)
        return result

    activate_ddp(net, rank, comm_hook=(calls, hook))
    count("calls", lambda: (net.first(x) + net.second(x) + net.first(x)).sum().backward())
    with no_sync(net):
        count("no_sync", lambda: net.first(x).sum().backward())
    slope = count("grad", lambda: torch.autograd.grad(net.first(x).sum(), net.a.weight)[0])
    net.distribute = False
    count("condition", lambda: net.sometimes(x).sum().backward())
    local = gradients(net)
    activate_ddp(net, rank, comm_hook=(calls, hook), bucket_cap_mb=1e-6)
    count("buckets", lambda: net.first(x).sum().backward())
    return {"counts": counts, "slope": slope, "local": local}


def observe_overlap(rank, x):
    net, events = make_net(), []

    def hook(state, bucket):
        events.append("exchange")
        return allreduce_hook(None, bucket)

    def method():
        hidden = net.a(x)
        hidden.register_hook(lambda _: events.append("reached the first layer"))
        return net.part(net.c(net.b(hidden)))

    activate_ddp(net, rank, comm_hook=(None, hook), bucket_cap_mb=1e-6)
    net.do(method).sum().backward()
    return events


def observe_proxy(rank, x):
    net = make_net()
    activate_ddp(net, rank)
    inside = net.do(lambda: type(DistributedDataParallel._get_active_ddp_module()).__name__)
    net.added = nn.Parameter(torch.full((1,), float(rank)))
    one_call(net, x, rank)
    added, reference = net.added.item(), weakref.ref(net)
    net = None
    gc.collect()
    return {
        "inside": inside,
        "added": added,
        "freed": reference() is None and not proxy._roster.alive(),
    }


def observe_errors(rank, x):
    net = make_net()
    errors = {
        "rank": error_of(lambda: activate_ddp(net, rank + 1)),
        "option": error_of(lambda: activate_ddp(net, rank, static_graph=True)),
        "layout": error_of(lambda: activate_ddp(nn.Linear(3, 1 + rank), rank)),
    }
    activate_ddp(net, rank)
    errors["generator"] = error_of(lambda: net.do(lambda: (net.a(x) for _ in range(2))))
    around = checkpoint(net.first, net.c(x), use_reentrant=True).sum()
    errors["reentrant around"] = error_of(around.backward)
    inside = net.do(lambda: checkpoint(net.b, net.a(x), use_reentrant=True)).sum()
    return errors | {"reentrant inside": error_of(inside.backward)}


def in_each_worker():
    rank = dist.get_rank()
    x, seen = make_input(rank), {}
    for label, options in OPTIONS.items():
        for name, function in USES.items():
            net = make_net(seed=rank)
            activate_ddp(net, rank, **options)
            function(net, x, rank)
            seen[label, name] = gradients(net)
            del net
            if proxy._roster.alive():
                gc.collect()
            assert not proxy._roster.alive(), f"{name} would switch off overlapping for the rest"
    for observe in (
        observe_activation,
        observe_bare_rank,
        observe_exchanges,
        observe_overlap,
        observe_proxy,
        observe_errors,
    ):
        seen[observe.__name__] = observe(rank, x)
        gc.collect()
    return seen


@pytest.fixture(scope="module")
def workers():
    return with_quick_spawning(partial(launch, in_each_worker, WORKERS, timeout=60), WORKERS)


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("name", USES)
def test_every_worker_gets_the_gradients_of_one_process(workers, name, options):
    expected = mean_of_separate_runs(USES[name], WORKERS)
    assert any(gradient is not None for gradient in expected.values())
    for seen in workers:
        torch.testing.assert_close(seen[options, name], expected, rtol=0, atol=1e-12)


def test_activation_gives_everyone_rank_zeros_parameters_targets_and_buffers(workers):
    first, *others = (seen["observe_activation"] for seen in workers)
    for other in others:
        assert not torch.equal(other["before"]["target.weight"], first["before"]["target.weight"])
        torch.testing.assert_close(other["after"], first["before"], rtol=0, atol=0)


def test_calls_leave_each_workers_buffers_alone(workers):
    assert [seen["observe_activation"]["buffer"] for seen in workers] == [0, 1, 2]


def test_proxy_is_in_no_state_dict_copy_or_pickle(workers):
    seen = workers[0]["observe_activation"]
    assert seen["keys"] == [list(Critic().state_dict())] * 3
    assert b"DistributedDataParallel" not in seen["pickle"]
    assert pickle.loads(seen["pickle"]).train_step(make_input(0)).requires_grad  # with no group


def test_setting_the_rank_by_hand_is_enough_even_with_different_seeds(workers):
    expected = mean_of_separate_runs(one_call, WORKERS)
    for seen in workers:
        torch.testing.assert_close(seen["observe_bare_rank"], expected, rtol=0, atol=1e-12)


def test_a_backward_exchanges_once_and_only_when_it_should(workers):
    counts = workers[0]["observe_exchanges"]["counts"]
    assert counts == {"calls": 1, "no_sync": 0, "grad": 0, "condition": 0, "buckets": 9}


def test_autograd_grad_and_a_false_condition_stay_local(workers):
    for rank, seen in enumerate(workers):
        net, x = make_net(), make_input(rank)
        (slope,) = torch.autograd.grad(net.first(x).sum(), net.a.weight)
        net.sometimes(x).sum().backward()
        torch.testing.assert_close(seen["observe_exchanges"]["slope"], slope)
        torch.testing.assert_close(seen["observe_exchanges"]["local"], gradients(net))


def test_exchange_overlaps_the_backward_pass(workers):
    events = workers[0]["observe_overlap"]
    assert events[0] == events[-1] == "exchange"
    assert "reached the first layer" in events


def test_method_runs_inside_real_ddp(workers):
    assert workers[0]["observe_proxy"]["inside"] == "DistributedDataParallel"


def test_parameter_added_later_takes_rank_zeros_value(workers):
    assert [seen["observe_proxy"]["added"] for seen in workers] == [0, 0, 0]


def test_proxy_does_not_keep_its_module_alive(workers):
    assert workers[0]["observe_proxy"]["freed"]


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("rank", "not a device index"),
        ("option", "static_graph"),
        ("layout", "weight [1, 3] torch.float32 where worker 1's has weight [2, 3]"),
        ("generator", "Return a list"),
        ("reentrant around", "use_reentrant=False"),
        ("reentrant inside", "use_reentrant=False"),
    ],
)
def test_misuse_says_what_to_do(workers, mistake, words):
    for seen in workers:
        assert words in seen["observe_errors"][mistake]


@pytest.mark.parametrize("rank", [None, -1])
def test_method_runs_untouched_until_activated(rank):
    net, result = make_net(), [torch.ones(1, requires_grad=True)]
    if rank is not None:
        net._ddp_activated_rank = rank
    assert net.do(lambda: result) is result


def test_activation_without_a_process_group_is_refused():
    with pytest.raises(RuntimeError, match="init_process_group"):
        Critic().activate_ddp(0)


def test_an_algorithm_refuses_a_torch_optimizer():
    with pytest.raises(InputError, match="@Adam"):
        Algorithm(torch.optim.SGD)
