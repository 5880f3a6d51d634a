"""Settings of optimizers, which can be written down before the parameters exist."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import nn

from alf_ddp.common.torch_internals import lacking
from alf_ddp.common.validation import Fraction, NonNegative, Positive, check_fields
from alf_ddp.errors import InputError
from alf_ddp.optim.schedules import Scheduled, value_at


@dataclass(frozen=True, kw_only=True)
class Optimizer(ABC):
    """The base class of optimizer settings. Subclass it to train with another torch optimizer.

    Args:
        lr: the learning rate, as a number or as a function of the fraction of the run that is done.
        gradient_clipping: the largest norm allowed for the gradient, after it has been averaged
            over the workers. None turns clipping off.
        clip_by_global_norm: if True, the limit applies to all of this optimizer's parameters
            together. If False, it applies to each parameter's gradient separately.

    Attributes:
        elementwise: set this to True if your optimizer is not one of torch's and updates each
            element independently. Its state can then be partitioned among the workers.
    """

    elementwise: ClassVar[bool] = False

    lr: Scheduled = 1e-3
    gradient_clipping: Positive | None = None
    clip_by_global_norm: bool = True

    def __post_init__(self) -> None:
        check_fields(self, Optimizer)

    def learning_rate(self, progress: float) -> float:
        return value_at(self.lr, progress)

    @abstractmethod
    def build(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        """Returns the torch optimizer for `parameters`.

        The trainer sets its rate before each step.
        """


@dataclass(frozen=True, kw_only=True)
class Adam(Optimizer):
    """Settings for `torch.optim.Adam`, which runs with a fused kernel where that is possible."""

    decouples_decay: ClassVar[bool] = False

    betas: tuple[float, float] = (0.9, 0.999)
    eps: Positive = 1e-8
    weight_decay: NonNegative = 0.0

    def __post_init__(self) -> None:
        check_fields(self, Adam)
        if not (
            isinstance(self.betas, list | tuple)
            and len(self.betas) == 2
            and all(isinstance(beta, int | float) and 0 <= beta < 1 for beta in self.betas)
        ):
            raise InputError(
                f"{type(self).__name__}.betas is {self.betas!r}; it must be two numbers in [0, 1)."
            )

    def build(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        return torch.optim.Adam(
            parameters,
            betas=(float(self.betas[0]), float(self.betas[1])),
            eps=self.eps,
            weight_decay=self.weight_decay,
            decoupled_weight_decay=self.decouples_decay,
            # The fused kernel takes every tensor's memory to be in the same order.
            fused=not lacking("fused Adam") and all(x.is_contiguous() for x in parameters),
        )


@dataclass(frozen=True, kw_only=True)
class AdamW(Adam):
    """Adam whose weight decay shrinks the weights directly (Loshchilov and Hutter, 2019)."""

    decouples_decay: ClassVar[bool] = True

    weight_decay: NonNegative = 0.01


@dataclass(frozen=True, kw_only=True)
class RMSprop(Optimizer):
    """Settings for `torch.optim.RMSprop`."""

    alpha: Fraction = 0.99
    eps: Positive = 1e-8

    def __post_init__(self) -> None:
        check_fields(self, RMSprop)

    def build(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        return torch.optim.RMSprop(parameters, alpha=self.alpha, eps=self.eps)


@dataclass(frozen=True, kw_only=True)
class SGD(Optimizer):
    """Settings for `torch.optim.SGD`."""

    momentum: Fraction = 0.0

    def __post_init__(self) -> None:
        check_fields(self, SGD)

    def build(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        return torch.optim.SGD(parameters, momentum=self.momentum)
