"""Settings of optimizers, which can be written down before the parameters exist."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import nn

from alf_ddp.errors import InputError
from alf_ddp.optim.schedules import Schedule, check_schedule, value_at
from alf_ddp.torch_internals import lacking
from alf_ddp.validation import check_flag, check_number, check_positive


@dataclass(frozen=True, kw_only=True)
class Optimizer(ABC):
    """Subclass this to train with another of torch's optimizers.

    Args:
        lr: the learning rate: a number, or a function of the fraction of the run that is done.
        gradient_clipping: the largest norm allowed for the whole averaged gradient.
        clip_by_global_norm: if False, that limit is for each parameter's gradient alone.

    Attributes:
        elementwise: set it in a subclass whose optimizer is not torch's and can be partitioned.
    """

    elementwise: ClassVar[bool] = False

    lr: float | Schedule = 1e-3
    gradient_clipping: float | None = None
    clip_by_global_norm: bool = True

    def __post_init__(self) -> None:
        name = type(self).__name__
        check_schedule(f"{name}.lr", self.lr)
        if self.gradient_clipping is not None:
            check_positive(f"{name}.gradient_clipping", self.gradient_clipping)
        check_flag(f"{name}.clip_by_global_norm", self.clip_by_global_norm)

    def learning_rate(self, progress: float) -> float:
        return value_at(self.lr, progress)

    @abstractmethod
    def build(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        """The torch optimizer. Its learning rate is set before each step."""


@dataclass(frozen=True, kw_only=True)
class Adam(Optimizer):
    """`torch.optim.Adam`, fused."""

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (
            isinstance(self.betas, list | tuple)
            and len(self.betas) == 2
            and all(isinstance(beta, int | float) and 0 <= beta < 1 for beta in self.betas)
        ):
            raise InputError(f"Adam.betas is {self.betas!r}; it must be two numbers in [0, 1).")
        check_positive("Adam.eps", self.eps)
        check_number("Adam.weight_decay", self.weight_decay)

    def build(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        return torch.optim.Adam(
            parameters,
            betas=(float(self.betas[0]), float(self.betas[1])),
            eps=self.eps,
            weight_decay=self.weight_decay,
            fused=not lacking("fused Adam"),
        )


@dataclass(frozen=True, kw_only=True)
class RMSprop(Optimizer):
    """`torch.optim.RMSprop`."""

    alpha: float = 0.99
    eps: float = 1e-8

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("RMSprop.alpha", self.alpha, 0, 1)
        check_positive("RMSprop.eps", self.eps)

    def build(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        return torch.optim.RMSprop(parameters, alpha=self.alpha, eps=self.eps)


@dataclass(frozen=True, kw_only=True)
class SGD(Optimizer):
    """`torch.optim.SGD`."""

    momentum: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("SGD.momentum", self.momentum, 0, 1)

    def build(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        return torch.optim.SGD(parameters, momentum=self.momentum)
