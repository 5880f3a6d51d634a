"""The decorator on an ordinary nn.Module: a regression whose data is dealt out unequally.

    python examples/plain_module.py
    torchrun --standalone --nproc_per_node 3 examples/plain_module.py

Both print the same loss.
"""

import os

import torch
import torch.distributed as dist
from torch import Tensor, nn

from alf_ddp import activate_ddp, data_distributed, global_mean_loss


class Regression(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 1))

    @data_distributed
    def errors(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """The squared error of each row, `[B]`."""
        return (self.layers(inputs).squeeze(1) - targets).square()


def main() -> None:
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    inputs = torch.randn(101, 4)
    targets = inputs.sin().sum(1)
    model = Regression()

    rank, workers = 0, 1
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        rank, workers = dist.get_rank(), dist.get_world_size()
        activate_ddp(model, rank)

    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(100):
        errors = model.errors(inputs[rank::workers], targets[rank::workers])
        optimizer.zero_grad()
        global_mean_loss(errors).backward()  # errors.mean() would overweight the smaller shares
        optimizer.step()

    if rank == 0:
        with torch.no_grad():
            print(f"loss {model.errors(inputs, targets).mean():.10f}")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
