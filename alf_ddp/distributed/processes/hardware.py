"""Deals out the machine's devices and cores among its workers."""

import itertools
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from operator import attrgetter
from typing import Any

import torch

from alf_ddp.distributed.processes.cores import usable_cores
from alf_ddp.distributed.processes.group import under_torchrun
from alf_ddp.errors import InputError, describe, suggest

# torch's switches for TF32, as paths in `torch.backends`. Setting one of the older, `allow_tf32`,
# also sets the newer ones. So does setting a newer one that is listed before others.
_OLDER_SWITCHES = "cuda.matmul", "cudnn"
_NEWER_SWITCHES = "", "cudnn", "cuda.matmul", "cudnn.conv", "cudnn.rnn"


def why_no_gpu(request: str) -> str | None:
    """Returns why the device `auto` must use the CPU although torch counts GPUs, or else None.

    torch counts GPUs through the driver's management library, which also sees cards that the CUDA
    runtime cannot use. If `request` asks for such GPUs explicitly, this raises `InputError`.
    """
    if request == "cpu" or not torch.cuda.device_count():
        return None
    with warnings.catch_warnings(record=True, action="always") as caught:
        if torch.cuda.is_available():
            return None
    texts = [describe(each.message) for each in caught if isinstance(each.message, Warning)]
    cause = re.split(r"\.\s", texts[0])[0].rstrip(".") if texts else "CUDA is not available"
    if request != "auto":
        raise InputError(
            f"--device is {request}, but torch cannot use the GPUs ({cause}). Install a torch that "
            "fits the driver, or use --device cpu."
        )
    return f"torch cannot use it ({cause})"


def choose_devices(request: str, num_workers: int) -> list[str]:
    """A device for each of this machine's workers, from `auto`, `cpu`, `cuda` or `cuda:0,2`."""
    cards = _cards(request)
    if request in ("auto", "cpu") and not cards:
        return ["cpu"] * num_workers
    if request == "auto":  # they take turns, and then talk through gloo
        cards *= num_workers
    if num_workers > len(cards):
        raise InputError(
            f"{num_workers} workers need a GPU each, but --device {request} has {len(cards)} GPUs. "
            "Use fewer workers, --device auto to share the GPUs, or --device cpu."
        )
    return [f"cuda:{card}" for card in cards[:num_workers]]


def devices_side_by_side(
    request: str, num_workers: int, threads: int, jobs: int, at_once: int | None
) -> list[list[str]]:
    """Returns the devices of each of the jobs that run at the same time.

    `at_once` is the number of those jobs. By default, as many run as the cores and GPUs allow.
    """
    first, cards = choose_devices(request, num_workers), _cards(request)
    room = usable_cores() // (num_workers * threads)
    if cards:
        room = min(room, len(cards) // num_workers)
    count = min(jobs, at_once or max(room, 1))
    if not cards:
        return [first] * count
    turns = itertools.cycle(cards)
    return [[f"cuda:{next(turns)}" for _ in first] for _ in range(count)]


def _cards(request: str) -> list[int]:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+(,\d+)*)?", request):
        raise InputError(
            f"The device {request!r} is not one of auto, cpu, cuda or a list such as cuda:0,2."
            + suggest(request, ["auto", "cpu", "cuda"])
        )
    visible = 0 if request == "cpu" else torch.cuda.device_count()
    listed = request.partition(":")[2]
    cards = [int(index) for index in listed.split(",")] if listed else list(range(visible))
    if listed and max(cards) >= visible:
        raise InputError(
            f"The device cuda:{max(cards)} does not exist: torch sees {visible} GPUs. "
            "Name GPUs that it sees, counting from 0, or use --device cpu."
        )
    return cards


def workers_for_mode(mode: str | None, num_workers: int | None, device: str) -> int | None:
    """The number of workers, given ALF's `--distributed` flag as well as our own."""
    if mode is None or (mode == "multi-gpu" and under_torchrun()):
        return num_workers
    wanted = 1
    if mode == "multi-gpu":
        wanted = device.count(",") + 1 if ":" in device else torch.cuda.device_count()
        if device == "cpu" or not wanted:
            raise InputError(
                "--distributed multi-gpu starts a worker for each GPU, and there are 0 GPUs to "
                "use. For workers on the CPU, use --num_workers."
            )
    if num_workers not in (None, wanted):
        raise InputError(
            f"--distributed {mode} makes the number of workers {wanted}, but --num_workers is "
            f"{num_workers}. Give only one of them."
        )
    return wanted


def choose_backend(devices: list[str]) -> str:
    """NCCL for gradients where each worker has a GPU to itself; gloo for everything else."""
    own_cards = devices[0] != "cpu" and len(set(devices)) == len(devices)
    return "cpu:gloo,cuda:nccl" if own_cards else "gloo"


def get_tf32() -> list[tuple[str, str, Any]]:
    """torch's switches for TF32, each with the path of its owner, its name and its value."""
    switches = []
    for path in _OLDER_SWITCHES:
        with suppress(RuntimeError):  # torch will not say once the newer ones contradict it
            switches.append((path, "allow_tf32", _backend(path).allow_tf32))
    return switches + [(x, "fp32_precision", _backend(x).fp32_precision) for x in _NEWER_SWITCHES]


def set_tf32(switches: list[tuple[str, str, Any]]) -> None:
    """Takes a result of `get_tf32`."""
    if switches != get_tf32():
        for path, name, value in switches:
            setattr(_backend(path), name, value)


@contextmanager
def using_tf32(is_allowed: bool | None) -> Iterator[None]:
    """As `TrainerConfig.tf32`, for this block."""
    if is_allowed is None:
        yield
        return
    before = get_tf32()
    precision = "tf32" if is_allowed else "ieee"
    set_tf32(
        [(path, "allow_tf32", is_allowed) for path in _OLDER_SWITCHES]
        + [(path, "fp32_precision", precision) for path in _NEWER_SWITCHES[2:]]
    )
    try:
        yield
    finally:
        set_tf32(before)


def _backend(path: str) -> Any:
    return attrgetter(path)(torch.backends) if path else torch.backends
