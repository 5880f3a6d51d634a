"""Deals out the machine's devices and cores among its workers."""

import itertools
import re

import torch

from alf_ddp.distributed.processes.cores import usable_cores
from alf_ddp.distributed.processes.group import under_torchrun
from alf_ddp.errors import InputError, suggest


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
    """Those of each job that runs `at_once`: by default, all that have cores and GPUs to spare."""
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
