"""What the engine sets around each call of an algorithm: its noise, its reports and the engine."""

from collections import Counter
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol, cast

import torch
from torch import Tensor
from torch.distributions import Distribution

from alf_ddp.common.randomness import ALL_ROWS, Noise, uniforms_in
from alf_ddp.data.records import Experience
from alf_ddp.distributed.summaries import Entry, entry
from alf_ddp.environments import TimeStep
from alf_ddp.networks.distributions import StructuredDistribution, sample
from alf_ddp.recording.own_kernels import drawn

Report = Callable[[str, Tensor | float], None]
Kept = dict[str, Tensor]  # draws of one step by name, each `[B, ...]`

# The draws of methods such as `preprocess_experience` begin here, far after those of a step.
LATER_DRAWS = 2**20
_VALUE = "value"


class Runner(Protocol):
    """The part of the engine that `Algorithm.train_iter` and `Algorithm.unroll` call."""

    def train_iter(self, unroll_length: int) -> None: ...

    def unroll(self, unroll_length: int) -> Experience: ...


class Draws:
    """Draws one block's random numbers from the context's `noise`, which covers the whole worker.

    An on-policy algorithm learns from the very steps in which it has acted. So acting keeps some of
    its draws, and learning is given them again.

    Args:
        rows: the block's rows among those of the worker.
        size: how many rows the networks get in one call.
        position: the position of the first draw, as for `Noise.draw`.
        keeps_dropout, keeps_samples: which draws go into `kept`.
        keeps_values: it also keeps each continuous sample beside its noise. The weights may have
            changed by the time that the step is repeated, and the sample must stay the same.
    """

    def __init__(
        self,
        rows: slice = ALL_ROWS,
        size: int = 0,
        position: int = 0,
        keeps_dropout: bool = False,
        keeps_samples: bool = False,
        keeps_values: bool = False,
    ) -> None:
        self.rows, self.size, self.position = rows, size, position
        self._keeps_dropout, self._keeps_samples = keeps_dropout, keeps_samples
        self._keeps_values = keeps_values
        self.kept: Kept = {}
        self.begin_step(given={})

    def begin_step(self, given: Kept) -> None:
        """Starts a step, which reuses the draws in `given` instead of drawing them again."""
        self._given, self._counts = given, Counter[str]()

    def noise(self, kind: str, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """New values of that kind, in the shape of `like`."""
        position, self.position = self.position, self.position + uniforms_in(kind)
        return drawn(
            find_noise=_current_noise,
            kind=kind,
            shape=tuple(like.shape),
            position=position,
            rows=self.rows,
            device=like.device,
            dtype=dtype or like.dtype,
        )

    def sample(self, distribution: Distribution) -> Any:
        if isinstance(distribution, StructuredDistribution):
            return distribution.map(lambda _, part: self.sample(part))

        def noise(kind: str, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
            return self._repeated(
                "noise", self._keeps_samples, lambda: self.noise(kind, like, dtype)
            )

        if distribution.has_rsample:
            value = sample(distribution, noise)
            if self._keeps_values:
                self._repeated(_VALUE, keeps=True, draw=value.detach)
            elif f"{_VALUE} 1" in self._given:  # the played value, with this sample's gradient
                value = self._repeated(_VALUE, False, value.detach) + (value - value.detach())
            return value
        # Keep the choice and not its noise: with other rounding, the same noise could give another
        # choice.
        return self._repeated(
            "choice", self._keeps_samples, lambda: sample(distribution, self.noise)
        )

    def dropout_mask(self, layer: str, like: Tensor, chance: float) -> Tensor:
        """Booleans shaped as `like`, `[B, N]`, each true with that `chance`."""
        return self._repeated(
            f"dropout of {like.shape[1]} in {layer}",
            self._keeps_dropout,
            lambda: self.noise("uniform", like, torch.float32) < chance,
        )

    def _repeated(self, purpose: str, keeps: bool, draw: Callable[[], Tensor]) -> Tensor:
        self._counts[purpose] += 1
        name = f"{purpose} {self._counts[purpose]}"
        result = self._given[name] if name in self._given else draw()
        if keeps:
            self.kept[name] = result
        return result


def report_nothing(name: str, values: Tensor | float) -> None:
    pass


def summaries_into(entries: list[Entry], is_padding: bool = False) -> Report:
    """A `report` for a stage, which returns its summaries. Rows that are padding have none."""

    def report(name: str, values: Tensor | float) -> None:
        if not (is_padding and isinstance(values, Tensor) and values.dim()):
            entries.append(entry(name, values))

    return report


class Context(NamedTuple):
    """What `sample` draws from, what `summarize` reports to, and what runs the training.

    Attributes:
        raw_time_step: while a block acts, its time step as it was before the normalizers.
    """

    noise: Noise | None = None
    draws: Draws | None = None
    report: Report = report_nothing
    runner: Runner | None = None
    raw_time_step: TimeStep | None = None


_NO_CONTEXT = Context()
_context = ContextVar("context", default=_NO_CONTEXT)
current_context = _context.get


def _current_noise() -> Noise:
    return cast(Noise, _context.get().noise)


class context:
    """Sets these fields of the `Context` for the length of a `with` block."""

    def __init__(
        self,
        noise: Noise | None = None,
        draws: Draws | None = None,
        report: Report | None = None,
        runner: Runner | None = None,
        raw_time_step: TimeStep | None = None,
    ) -> None:
        outer = _context.get()  # A `contextmanager` with `_replace` would slow down every step.
        self._inner = Context(
            noise or outer.noise,
            draws or outer.draws,
            report or outer.report,
            runner or outer.runner,
            raw_time_step or outer.raw_time_step,
        )

    def __enter__(self) -> None:
        self._token = _context.set(self._inner)

    def __exit__(self, *_: object) -> None:
        _context.reset(self._token)
