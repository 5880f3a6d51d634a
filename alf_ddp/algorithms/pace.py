"""Measures the noise scale of an algorithm's gradients, and lets its updates take more unrolls."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from alf_ddp.adaptive.accumulator import Accumulator, Part
from alf_ddp.adaptive.choices import Choice
from alf_ddp.adaptive.goodput import rate_factor
from alf_ddp.adaptive.growth import Growth
from alf_ddp.adaptive.noise_scale import NoiseScale
from alf_ddp.algorithms.records import LossInfo
from alf_ddp.distributed.collectives import all_sum, world_size
from alf_ddp.distributed.partitioned import holdings
from alf_ddp.distributed.summaries import Summaries


class PaceSettings(NamedTuple):
    """`base` is the steps of a batch from one unroll, and `most` the unrolls that it may take."""

    base: int
    most: int
    folder: Path | None = None
    replayed: Sequence[Choice] = ()


class Pace:
    """Groups unrolls into rounds, from each of which the algorithm learns as it would from one.

    Between two rounds its state is the same on all workers.

    Attributes:
        unrolls: how many the current round has.
    """

    def __init__(
        self,
        module: nn.Module,
        optimizers: Sequence[torch.optim.Optimizer],
        summaries: Summaries,
        settings: PaceSettings,
    ) -> None:
        self.unrolls = 1
        self._module, self._summaries, self._settings = module, summaries, settings
        self._accumulator = Accumulator(module)
        self._noise = NoiseScale(optimizers)
        self._growth = Growth(self._noise, settings.folder, settings.replayed)
        self._rounds = self._done = 0
        self._seconds = 0.0

    @property
    def is_last_unroll(self) -> bool:
        return self._done + 1 == self.unrolls

    @property
    def is_amid_round(self) -> bool:
        return self._done > 0

    @contextmanager
    def unroll(self, remaining: int | None) -> Iterator[None]:
        """Around each `train_iter`. The run has `remaining` of those left, if it has an end."""
        base, most, *_ = self._settings
        if not self._done and most > 1:
            counts = [*(2**n for n in range((most - 1).bit_length())), most]
            self._growth.limit(self._rounds, base, {base * count: 1 for count in counts})
            self.unrolls = min(self._growth.choice.batch_size // base, remaining or most)
        start = time.perf_counter()
        yield
        self._seconds += time.perf_counter() - start
        self._done = (self._done + 1) % self.unrolls
        if not self._done:
            self._end_round()
        if most > 1:
            self._summaries.add("unrolls_per_update", self.unrolls)
        if (noise_scale := self._noise.value) is not None:
            self._summaries.add("gradient_noise_scale", noise_scale)

    def rate_factor(self, optimizer: torch.optim.Optimizer) -> float:
        if self.unrolls == 1:
            return 1.0
        _, _, base, noise_scale = self._growth.choice
        return rate_factor(holdings(optimizer)[0], base * self.unrolls, base, noise_scale)

    @contextmanager
    def backward(self, info: LossInfo, count: int | None, adds_up: bool) -> Iterator[None]:
        """Around the backward pass of `info`'s global mean.

        Args:
            adds_up: whether the loss is of one unroll, and so a part of the round's gradient.
        """
        mask = _counted(info)
        own = int(mask.sum())
        total = max(count or int(all_sum(mask.sum(), "the size of the batch")), 1)
        index, parts = (self._done, self.unrolls) if adds_up else (0, 1)
        if parts * world_size() == 1:
            with self._in_halves(info.loss, mask):
                yield
            return
        scale = own * world_size() / total
        part = Part(own, total * parts, index == 0, index == parts - 1, 1 / parts, scale)
        self._accumulator.begin(part, self._noise)
        try:
            yield
        finally:
            self._accumulator.part = None

    def measure_blocks(
        self, losses: Sequence[LossInfo], gradients: Sequence[Mapping[Tensor, Tensor]]
    ) -> None:
        """In exact mode, in place of `backward`: from each block's part of the global gradient."""
        sizes = [int(_counted(info).sum()) for info in losses]
        total = max(int(all_sum(torch.tensor(sum(sizes)), "the size of the batch")), 1)
        for size, block in zip(sizes, gradients, strict=True):
            for parameter, gradient in block.items() if size else ():
                self._noise.add(parameter, gradient, total**2 / size)
        self._noise.measure(sum(map(bool, sizes)), sum(sizes), total)

    def state_dict(self) -> dict[str, Any]:
        return {"rounds": self._rounds, "growth": self._growth.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._rounds = state["rounds"]
        self._growth.load_state_dict(state["growth"])

    def _end_round(self) -> None:
        self._rounds += 1
        self._noise.merge()
        if self._settings.most > 1:
            self._growth.after_step(self._rounds, self._seconds)
        self._seconds = 0.0

    @contextmanager
    def _in_halves(self, loss: Tensor, mask: Tensor) -> Iterator[None]:
        """A lone batch is compared with its halves, in a pass that leaves the gradient as it is."""
        middle = loss.shape[1] // 2
        first, total = int(mask[:, :middle].sum()), int(mask.sum())
        if not 0 < first < total:
            yield
            return
        parameters = [p for p in self._module.parameters() if p.requires_grad]
        mean = loss[:, :middle][mask[:, :middle]].mean()
        halves = torch.autograd.grad(mean, parameters, retain_graph=True, materialize_grads=True)
        yield
        for parameter, half in zip(parameters, halves, strict=True):
            if parameter.grad is not None:
                other = (total * parameter.grad - first * half) / (total - first)
                self._noise.add(parameter, half, first)
                self._noise.add(parameter, other, total - first)
        self._noise.measure(2, total, total)


def _counted(info: LossInfo) -> Tensor:
    mask = torch.ones_like(info.loss, dtype=torch.bool) if info.mask is None else info.mask
    return mask.bool().expand_as(info.loss)
