"""Moves data between the host and a device. Only `fetch` makes the host wait."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def send(
    values: Tensor | NDArray[Any], device: torch.device, dtype: torch.dtype | None = None
) -> Tensor:
    """`values` on `device`. If they are there already, with that dtype, nothing is copied."""
    tensor = values if isinstance(values, Tensor) else torch.from_numpy(values)
    if dtype is not None and tensor.dtype != dtype:
        tensor = tensor.to(dtype)
    if tensor.device == device:
        return tensor
    if tensor.is_cpu and device.type == "cuda":
        # A copy from pageable memory would first wait for all that the device has queued.
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def fetch(tensor: Tensor) -> NDArray[Any]:
    return tensor.numpy(force=tensor.requires_grad or not tensor.is_cpu)  # forcing takes longer
