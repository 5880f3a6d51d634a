"""Moves data between the host and a device. Only `fetch` makes the host wait."""

from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

_ALIGNMENT = 256  # bytes, as for a tensor of its own: a GPU's libraries choose kernels by that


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


def send_together(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """The CPU's `tensors` on `device`, after one copy. The results lie in one buffer."""
    return unpacked(packed(tensors, device).to(device, non_blocking=True), like=tensors)


def packed(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """The CPU's `tensors` as one tensor of bytes, from which a copy to `device` does not wait.

    It is new each time, since the copy may run much later. torch reuses pinned memory safely.
    """
    buffer = torch.empty(packed_size(tensors), dtype=torch.uint8, pin_memory=device.type == "cuda")
    for place, tensor in zip(unpacked(buffer, like=tensors), tensors, strict=True):
        place.copy_(tensor)
    return buffer


def packed_size(tensors: Sequence[Tensor]) -> int:
    return sum(map(_room_for, tensors))


def unpacked(buffer: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    """Views of a `packed` buffer, with the shapes and types of the tensors that went into it."""
    views, start = [], 0
    for tensor in like:
        views.append(buffer[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape))
        start += _room_for(tensor)
    return views


def _room_for(tensor: Tensor) -> int:
    return -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT


def fetch(tensor: Tensor) -> NDArray[Any]:
    return tensor.numpy(force=tensor.requires_grad or not tensor.is_cpu)  # forcing takes longer
