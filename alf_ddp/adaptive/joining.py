"""Makes this process one of its job's workers, if it has a job."""

import logging

import torch

from alf_ddp.distributed import collectives, group
from alf_ddp.distributed.hardware import choose_backend, choose_devices

_log = logging.getLogger(__name__)

DEFAULT_TIMEOUT = 1800  # a script may well do long work on rank 0 alone


def join(timeout: float = DEFAULT_TIMEOUT, backend: str | None = None) -> None:
    if group.under_torchrun() and not collectives.in_group():
        group.join_torchrun(backend or default_backend(group.torchrun_layout()[1]), timeout)
        if collectives.rank() == 0 and (warning := group.elastic_warning()):
            _log.warning("%s", warning)


def default_backend(local_workers: int) -> str:
    """For a script whose devices are not yet known."""
    has_enough = torch.cuda.device_count() >= local_workers
    return choose_backend(choose_devices("auto" if has_enough else "cpu", local_workers))


def join_on(request: str | torch.device, timeout: float) -> torch.device:
    """Joins, and gives this worker's device among those of `request`, as in `--device`."""
    _, local_workers, index = group.joined_layout()
    devices = choose_devices(str(request), local_workers)
    if devices[index] != "cpu":
        torch.cuda.set_device(devices[index])
    join(timeout, choose_backend(devices))
    return torch.device(devices[index])
