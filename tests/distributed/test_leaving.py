"""A worker that has done its work ends, whenever Python collects its garbage."""

import faulthandler
import gc
import time
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from alf_ddp import activate_ddp
from alf_ddp.distributed.processes.spawning import launch
from tests.distributed.uses import make_net
from tests.workers import in_workers, with_quick_spawning


class CollectsGarbageWhenPickled:
    """Pickling any large result may start the collector. This result always does."""

    def __reduce__(self):
        gc.collect()
        return str, ("done",)


def end_while_a_thread_of_gloo_needs_python(uses_torchs_ddp=False):
    faulthandler.dump_traceback_later(30, exit=True)  # a deadlock would stop every other clock
    net = make_net()
    if uses_torchs_ddp:
        net = DistributedDataParallel(net)
    else:
        activate_ddp(net, dist.get_rank())
    gc.disable()
    cycle = [net]
    cycle.append(cycle)  # so the net's reducer outlives this call, as garbage

    time.sleep(0.2 * dist.get_rank())  # rank 0 adds its callback before the sum is complete
    work = dist.all_reduce(torch.ones(1), async_op=True)
    work.get_future().then(lambda _: time.sleep(1))
    time.sleep(0.4)
    return CollectsGarbageWhenPickled()


@pytest.mark.parametrize("uses_torchs_ddp", [False, True])
def test_a_launched_worker_ends_though_its_reducer_is_garbage(uses_torchs_ddp):
    work = partial(end_while_a_thread_of_gloo_needs_python, uses_torchs_ddp=uses_torchs_ddp)
    start = partial(launch, work, num_workers=2)
    assert with_quick_spawning(start, processes=2) == ["done", "done"]


def test_a_worker_leaves_its_group_though_its_reducer_is_garbage():
    assert in_workers(end_while_a_thread_of_gloo_needs_python, workers=2) == ["done", "done"]
