"""Measures the gradient noise scale, and grows the batch to several unrolls per update."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from alf_ddp.adaptive.batch_size import BatchSizeTuner, rate_factor
from alf_ddp.adaptive.noise_scale import NoiseScale
from alf_ddp.distributed.summaries import Summaries
from alf_ddp.engine.gradients import Gradient
from alf_ddp.engine.settings import EngineSettings, Sizes


class BatchGrowth:
    """Groups unrolls into rounds. The algorithm learns from a round as from a single unroll.

    Between two rounds, the state of this object is the same on all workers.

    Attributes:
        unrolls: the number of unrolls in the current round.
        collected: how many of the round's unrolls have been collected so far.
        noise_scale: the estimator of the gradient noise scale, or None if that is not measured.
    """

    def __init__(
        self,
        settings: EngineSettings,
        sizes: Sizes,
        optimizers: Sequence[torch.optim.Optimizer],
        summaries: Summaries,
        folder: Path | None,
    ) -> None:
        self.unrolls, self.collected = 1, 0
        self._base, self._most = sizes.base_batch, settings.max_unrolls_per_update
        self._tuner = BatchSizeTuner(NoiseScale(optimizers), folder, sizes.replayed_choices)
        is_measured = settings.summarize_noise_scale or self._most > 1
        self.noise_scale = self._tuner.noise if is_measured else None
        self._optimizers, self._summaries = optimizers, summaries
        self._rounds, self._seconds = 0, 0.0
        self._sizes: list[int] = []  # the sizes of this worker's groups of samples in this update
        self._total = 0  # the sum of those sizes over all workers

    @contextmanager
    def iteration(self, remaining: int | None) -> Iterator[None]:
        """Wraps one iteration. `remaining` counts the iterations left, or is None if unknown."""
        base, most = self._base, self._most
        if not self.collected and most > 1:
            counts = [*(2**n for n in range((most - 1).bit_length())), most]
            self._tuner.limit(self._rounds, base, {base * count: 1 for count in counts})
            self.unrolls = min(self._tuner.choice.batch_size // base, remaining or most)
        start = time.perf_counter()
        yield
        if self.noise_scale is None:
            return
        self._seconds += time.perf_counter() - start
        self.collected = (self.collected + 1) % self.unrolls
        if not self.collected:
            self._rounds += 1
            self.noise_scale.merge()
            if most > 1:
                self._tuner.after_step(self._rounds, self._seconds)
            self._seconds = 0.0
        if most > 1:
            self._summaries.add("unrolls_per_update", self.unrolls)
        if (value := self.noise_scale.value) is not None:
            self._summaries.add("gradient_noise_scale", value)

    def rate_factors(self) -> list[float]:
        """Returns the factor by which each optimizer's learning rate grows with the batch."""
        if self.unrolls == 1:
            return [1.0] * len(self._optimizers)
        sizes = self._base * self.unrolls, self._base, self._tuner.choice.noise_scale
        return [rate_factor(optimizer, *sizes) for optimizer in self._optimizers]

    def note_gradients(
        self,
        parameters: Sequence[Tensor],
        groups: Sequence[tuple[Gradient, int]],
        scale: float,
        total: int,
    ) -> None:
        """Adds the gradients of some groups of samples to the estimate of the noise scale.

        Args:
            groups: pairs of a gradient and a number of samples. Each gradient is `scale` times the
                sum of its samples' gradients.
            total: the number of samples in the groups of all workers.
        """
        assert self.noise_scale is not None
        self._total += total
        for gradient, size in groups:
            self._sizes.append(size)
            for parameter, tensor in zip(parameters, gradient, strict=True):
                if size and tensor is not None:
                    self.noise_scale.add(parameter, tensor, 1 / (scale**2 * size))

    def measure_noise(self) -> None:
        """Updates the noise scale. Call it once `.grad` holds the mean of the noted gradients."""
        if self.noise_scale:
            self.noise_scale.measure(sum(map(bool, self._sizes)), sum(self._sizes), self._total)
            self._sizes, self._total = [], 0

    def state_dict(self) -> dict[str, Any] | None:
        state = {"rounds": self._rounds, "growth": self._tuner.state_dict()}
        return state if self.noise_scale else None

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        if self.noise_scale and state:
            self._rounds = state["rounds"]
            self._tuner.load_state_dict(state["growth"])
