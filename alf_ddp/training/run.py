"""Starts a run: checks it, gives it a folder, and finds or starts its workers."""

import atexit
import multiprocessing
import os
import secrets
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from alf_ddp.distributed import collectives, group
from alf_ddp.distributed.hardware import choose_backend, choose_devices, usable_cores
from alf_ddp.distributed.launch import launch, serialize
from alf_ddp.environments import EnvironmentRecipe
from alf_ddp.errors import InputError, check_integer, check_positive
from alf_ddp.training.assembly import as_bad_input, check_run
from alf_ddp.training.claim import claim_folder
from alf_ddp.training.config import TrainerConfig
from alf_ddp.training.gin_text import settings_as_gin
from alf_ddp.training.inheritance import Inheritance
from alf_ddp.training.trainer import RunResult
from alf_ddp.training.worker import Job, Settings, work


@dataclass(frozen=True)
class Placement:
    """Who does a run's work, and where the results go. None of it changes the results."""

    root_dir: str | os.PathLike[str] | None
    num_workers: int | None
    threads_per_worker: int | None
    device: str
    collective_timeout: float

    def __post_init__(self) -> None:
        for name in ("num_workers", "threads_per_worker"):
            if getattr(self, name) is not None:
                check_integer(name, getattr(self, name), 1)
        check_positive("collective_timeout", self.collective_timeout)
        if self.root_dir == "":
            raise InputError("root_dir is empty. Name a folder, or leave it out for a new one.")


def train(
    config: TrainerConfig,
    environment: EnvironmentRecipe,
    root_dir: str | os.PathLike[str] | None = None,
    *,
    num_workers: int | None = None,
    threads_per_worker: int | None = None,
    device: str = "auto",
    collective_timeout: float = 300,
) -> RunResult:
    """Trains, as `python -m alf_ddp.train` does. The last five arguments are its flags.

    With several workers, call this under `if __name__ == "__main__":`, since each imports your
    script. Under torchrun, it joins that job.

    Args:
        config: the algorithm and the length of the run.
        environment: the result of `create_environment`.

    Raises:
        InputError: a setting cannot be used.
        TrainingError: a worker failed.
        Interrupted: a signal ended the run; its results so far are saved.
    """
    if not isinstance(config, TrainerConfig) or not isinstance(environment, EnvironmentRecipe):
        raise InputError("train takes a TrainerConfig, then the result of create_environment.")
    placement = Placement(root_dir, num_workers, threads_per_worker, device, collective_timeout)
    return start(
        partial(tuple, (config, environment)),  # type: ignore[arg-type]
        partial(settings_as_gin, config, environment),
        environment.env_name or "run",
        placement,
    )


def start(
    settings: Callable[[], Settings], as_gin: Callable[[int], str], name: str, placement: Placement
) -> RunResult:
    """Runs what `settings` returns, in any process that has this one's gin bindings.

    Args:
        as_gin: gives the text of `config.gin` for a seed, once everything has been built.
        name: starts the name of a new folder.
    """
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        raise SystemExit('error: put the call of train under `if __name__ == "__main__":`.')
    joining = collectives.in_group() or group.under_torchrun()
    workers, local_workers, local_rank = _count_workers(placement.num_workers, joining)
    with as_bad_input("The configuration cannot be used"):
        config, recipe = settings()
    seed = secrets.randbits(31) if config.random_seed is None else config.random_seed
    check_run(config, recipe, seed, workers, local_workers)
    devices = choose_devices(placement.device, local_workers)
    threads = placement.threads_per_worker or max(1, usable_cores() // local_workers)
    backend, timeout = choose_backend(devices), placement.collective_timeout
    root_dir = None if placement.root_dir is None else Path(placement.root_dir).expanduser()
    claim = partial(claim_folder, root_dir, name, as_gin(seed), seed)

    if not joining:
        inheritance = None
        if workers > 1:
            serialize(settings)  # refuse what cannot be sent before there is a folder
            inheritance = Inheritance.capture()
        with claim(devices) as folder:
            job = partial(work, Job(settings, seed, folder, devices, threads, timeout, inheritance))
            return job() if workers == 1 else launch(job, workers, backend, timeout)[0]

    if devices[local_rank] != "cpu":
        torch.cuda.set_device(devices[local_rank])
    if not collectives.in_group():
        group.join_torchrun(backend, timeout)
        atexit.register(group.leave)
    devices = collectives.all_gather(devices[local_rank], "the other workers' devices")
    with ExitStack() as stack:
        mine: tuple[Path, int] | InputError | None = None
        if collectives.rank() == 0:
            try:
                mine = stack.enter_context(claim(devices)), seed
            except InputError as error:
                mine = error
        first = collectives.all_gather(mine, "the run folder")[0]
        if isinstance(first, InputError):
            raise first
        assert first is not None
        return work(Job(settings, first[1], first[0], devices, threads, timeout))


def _count_workers(requested: int | None, joining: bool) -> tuple[int, int, int]:
    """The workers in all, those on this machine, and this process's index among those."""
    if not joining:
        return requested or 1, requested or 1, 0
    if group.under_torchrun():
        layout = group.torchrun_layout()
    else:  # a group that the caller made, taken to be on one machine
        layout = dist.get_world_size(), dist.get_world_size(), dist.get_rank()
    if requested not in (None, layout[0]):
        raise InputError(
            f"num_workers is {requested}, but this process belongs to a job of {layout[0]} "
            "workers. Leave num_workers out under torchrun."
        )
    return layout
