"""Measures Adam's state and an update's time on 2 workers, plain and partitioned.

    python benchmarks partitioned_optimizer

An update here is the exchange of gradients and the optimizer's step, without the network's passes.
"""

import statistics
import time
from functools import partial

import torch
import torch.distributed as dist
from gymnasium import spaces
from torch import nn

from alf_ddp import activate_ddp, data_distributed, no_sync
from alf_ddp.algorithms import ActorCriticAlgorithm
from alf_ddp.distributed import PartitionedOptimizer
from alf_ddp.distributed.processes.cores import keep_freed_memory
from alf_ddp.distributed.processes.spawning import launch
from alf_ddp.networks import ActorDistributionNetwork, ValueNetwork

MODES, ROUNDS = ("plain", "partitioned", "with reduce-scatter"), 15


def atari() -> nn.Module:
    layers = {"conv_layer_params": ((32, 8, 4), (64, 4, 2), (64, 3, 1)), "fc_layer_params": (512,)}
    networks = partial(ActorDistributionNetwork, **layers), partial(ValueNetwork, **layers)
    return ActorCriticAlgorithm(
        spaces.Box(0, 255, (4, 84, 84), "uint8"), spaces.Discrete(4), *networks
    )


def large() -> nn.Module:
    return nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(12)))


class Summed(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    @data_distributed
    def loss(self) -> torch.Tensor:
        return sum(parameter.sum() for parameter in self.parameters())


def measure(make_network, mode: str) -> tuple[int, int, float]:
    """The parameters, the bytes of this worker's state, and the median seconds of an update."""
    module = Summed(make_network())
    activate_ddp(module, dist.get_rank(), gradient_as_bucket_view=True)
    optimizer = local = torch.optim.Adam(module.parameters(), fused=True)
    if mode != "plain":
        optimizer = PartitionedOptimizer(optimizer, reduce_scatter=mode == MODES[2])
        local = optimizer.local
    times = []
    for _ in range(ROUNDS):
        dist.barrier()
        start = time.perf_counter()
        optimizer.zero_grad()
        if mode == MODES[2]:
            with no_sync(module):
                module.loss().backward()
        else:
            module.loss().backward()
        optimizer.step()
        times.append(time.perf_counter() - start)
    state = sum(value.nbytes for each in local.state.values() for value in each.values())
    return sum(p.numel() for p in module.parameters()), state, statistics.median(times)


def work() -> list[list[tuple[int, int, float]]]:
    torch.set_num_threads(1)
    keep_freed_memory()
    return [[measure(network, mode) for mode in MODES] for network in (atari, large)]


if __name__ == "__main__":
    print("| Parameters |", " | ".join(MODES).capitalize(), "|\n" + "|---" * 4 + "|")
    for row in launch(work, 2)[0]:
        cells = [f"{state / 1e6:,.1f} MB, {seconds * 1e3:,.0f} ms" for _, state, seconds in row]
        print(f"| {row[0][0] / 1e6:.1f}M |", " | ".join(cells), "|")
