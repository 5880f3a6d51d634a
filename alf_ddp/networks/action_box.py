"""Converts continuous actions between an environment's units and [-1, 1]."""

from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from numpy.typing import NDArray
from torch import Tensor, nn

from alf_ddp.errors import InputError
from alf_ddp.recording import recordable


def is_continuous(space: Space[Any]) -> bool:
    return isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating)


def bounded_entries(space: spaces.Box) -> NDArray[np.bool_]:
    # Some environments write "unbounded" as the largest float.
    return (np.abs(space.low) < 1e30) & (np.abs(space.high) < 1e30)


@recordable(parts=False)
class ActionBox(nn.Module):
    """Converts actions `[B, ...]` between the bounds of a `Box` and [-1, 1].

    `to_unit` maps actions to [-1, 1], and `from_unit` maps them back. A dimension that is
    unbounded, or whose bounds are equal, is left unchanged.
    """

    def __init__(self, space: spaces.Box) -> None:
        super().__init__()
        bounded = bounded_entries(space) & (space.low < space.high)
        low, high = np.where(bounded, space.low, -1), np.where(bounded, space.high, 1)
        self.bounded: Tensor
        self.centre: Tensor
        self.radius: Tensor
        self.register_buffer("bounded", torch.tensor(bounded))
        self.register_buffer("centre", torch.tensor((high + low) / 2, dtype=torch.float32))
        self.register_buffer("radius", torch.tensor((high - low) / 2, dtype=torch.float32))
        self._find_short_cuts()
        self.register_load_state_dict_post_hook(ActionBox._find_short_cuts)

    def _find_short_cuts(self, *_: object) -> None:
        """Notes which conversions can be skipped, since even a no-op slows a small step."""
        self._is_unit = bool((self.centre == 0).all() and (self.radius == 1).all())
        self._some_are_bounded = bool(self.bounded.any())

    def from_unit(self, unit: Tensor) -> Tensor:
        return unit if self._is_unit else self.centre + self.radius * unit

    def to_unit(self, action: Tensor) -> Tensor:
        return action if self._is_unit else (action - self.centre) / self.radius


def bounded_box(algorithm: str, space: Space[Any]) -> ActionBox:
    """Returns the `ActionBox` of a bounded `Box` of floats.

    Any other space raises an `InputError`, whose message names `algorithm`.
    """
    if not (
        isinstance(space, spaces.Box) and is_continuous(space) and bounded_entries(space).all()
    ):
        raise InputError(
            f"{algorithm} needs continuous actions to be floats with bounds, and cannot use "
            f"{space}. Bound them with a wrapper, or use PPOAlgorithm or ActorCriticAlgorithm."
        )
    return ActionBox(space)
