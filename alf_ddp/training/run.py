"""Starts a run: checks it, gives it a folder, and finds or starts its workers."""

import multiprocessing
import os
import secrets
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from alf_ddp import run_folder
from alf_ddp.distributed import collectives, group
from alf_ddp.distributed.files import require_shared
from alf_ddp.distributed.hardware import choose_backend, choose_devices, usable_cores
from alf_ddp.distributed.launch import check_launch, launch
from alf_ddp.environments import EnvironmentRecipe
from alf_ddp.environments.global_state import GlobalState
from alf_ddp.errors import MOST_PROCESSES, InputError, check_integer, check_positive
from alf_ddp.networks.observation_format import RULES_VERSION
from alf_ddp.storage.folder import (
    Description,
    has_checkpoint,
    has_trained,
    read_description,
    taken_folder,
)
from alf_ddp.training.build import as_bad_input
from alf_ddp.training.checks import check_run
from alf_ddp.training.config import TrainerConfig
from alf_ddp.training.config_file import require_same_run, settings_as_gin, settings_of
from alf_ddp.training.trainer import RunResult
from alf_ddp.training.worker import Job, Settings, work


@dataclass(frozen=True)
class Placement:
    """The flags: who does a run's work, where it starts from, and where the results go."""

    root_dir: str | os.PathLike[str] | None
    num_workers: int | None
    threads_per_worker: int | None
    device: str
    collective_timeout: float
    max_restarts: int = 0
    init_from: str | os.PathLike[str] | None = None
    allow_config_change: bool = False
    profile: bool = False

    def __post_init__(self) -> None:
        for name in ("num_workers", "threads_per_worker"):
            if getattr(self, name) is not None:
                check_integer(name, getattr(self, name), 1, MOST_PROCESSES)
        check_positive("collective_timeout", self.collective_timeout)
        check_integer("max_restarts", self.max_restarts, 0)
        if self.init_from == "":
            raise InputError("init_from is empty. Name the folder of a run, or leave it out.")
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
    max_restarts: int = 0,
    init_from: str | os.PathLike[str] | None = None,
    allow_config_change: bool = False,
    profile: bool = False,
) -> RunResult:
    """Trains, as `python -m alf_ddp.train` does, or resumes the run in `root_dir`.

    The arguments from `root_dir` on are its flags.

    With several workers, call this under `if __name__ == "__main__":`, since each imports your
    script. Under torchrun, it joins that job.

    Args:
        config: the algorithm and the length of the run.
        environment: the result of `create_environment`.

    Raises:
        InputError: a setting cannot be used.
        TrainingError: a worker failed.
        Interrupted: a signal ended the run; it is saved, and can be resumed.
    """
    if not isinstance(config, TrainerConfig) or not isinstance(environment, EnvironmentRecipe):
        raise InputError("train takes a TrainerConfig, then the result of create_environment.")
    workers = num_workers, threads_per_worker, device, collective_timeout, max_restarts
    placement = Placement(root_dir, *workers, init_from, allow_config_change, profile)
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
    root_dir, init_from = (
        None if path is None else Path(path).expanduser()
        for path in (placement.root_dir, placement.init_from)
    )
    with as_bad_input("The configuration cannot be used"):
        config, recipe = settings()
    with as_bad_input(f"{root_dir} cannot be read"):
        earlier = _earlier_description(root_dir)
        seed = _choose_seed(config, earlier)
        init_from = _choose_origin(init_from, root_dir, earlier)
        rules = _observation_rules(earlier, init_from)
    devices = choose_devices(placement.device, local_workers)
    layout = workers, local_workers, devices[local_rank]
    hidden = check_run(config, recipe, seed, *layout, init_from, rules)
    threads = placement.threads_per_worker or max(1, usable_cores() // local_workers)
    backend, timeout = choose_backend(devices), placement.collective_timeout
    text, use_ddp = as_gin(seed), joining or workers > 1
    description = Description(seed, settings_of(text), [], hidden, rules)
    job = Job(settings, description, Path(), devices, threads, timeout, text, init_from, use_ddp)
    job = replace(job, profile=placement.profile, allows_change=placement.allow_config_change)
    check_resume = partial(require_same_run, description, placement.allow_config_change)
    take_folder = partial(taken_folder, root_dir, name, check_resume)
    if joining:
        return _join(job, take_folder, placement, local_rank)
    if workers == 1 and not placement.max_restarts:
        with take_folder() as folder:
            return work(replace(job, folder=folder))
    check_launch(settings)  # before there is a folder
    job = replace(job, global_state=GlobalState.capture())
    with take_folder() as folder:
        function = partial(work, replace(job, folder=folder))
        return launch(function, workers, backend, timeout, placement.max_restarts)[0]


def _earlier_description(root_dir: Path | None) -> Description | None:
    if root_dir and has_trained(root_dir) and (root_dir / run_folder.DESCRIPTION).exists():
        return read_description(root_dir)
    return None


def _choose_seed(config: TrainerConfig, earlier: Description | None) -> int:
    if config.random_seed is not None:
        return config.random_seed
    return earlier.seed if earlier else secrets.randbits(31)


def _observation_rules(earlier: Description | None, init_from: Path | None) -> int:
    """Weights go on being read as they were trained."""
    source = earlier or _earlier_description(init_from)
    return source.observation_rules if source else RULES_VERSION


def _choose_origin(
    init_from: Path | None, root_dir: Path | None, earlier: Description | None
) -> Path | None:
    """The run whose weights this start takes. Once there is a checkpoint, it may be gone."""
    if earlier is None:
        return init_from
    firsts = [start for start in earlier.starts if not start.get("iteration")]
    recorded = firsts[-1].get("init_from") if firsts else None
    # By name, since both folders may have been moved.
    if init_from and (recorded is None or Path(recorded).name != init_from.resolve().name):
        raise InputError(
            f"{root_dir} holds a run that did not start from {init_from}. To resume it, leave out "
            "--init_from; for a new run, choose another --root_dir."
        )
    if has_checkpoint(root_dir):
        return None
    return init_from or (Path(recorded) if recorded else None)


def _join(
    job: Job,
    take_folder: Callable[[float], AbstractContextManager[Path]],
    placement: Placement,
    index: int,
) -> RunResult:
    """Works as number `index` of this machine's workers, in a job that another has started."""
    if placement.max_restarts:
        raise InputError("Under torchrun, restarts are its own. Give --max-restarts to torchrun.")
    if placement.root_dir is None and group.torchrun_count("MAX_RESTARTS"):
        raise InputError("A job that restarts must find its checkpoints again. Give a --root_dir.")
    device = job.devices[index]
    if device != "cpu":
        torch.cuda.set_device(device)
    if not collectives.in_group():
        group.join_torchrun(choose_backend(job.devices), job.timeout)
    devices = collectives.all_gather(device, "the other workers' devices")
    with ExitStack() as stack:
        patience = group.lock_patience(job.timeout)
        folder, description = collectives.on_first_worker(
            "the run folder", lambda: (stack.enter_context(take_folder(patience)), job.description)
        )
        require_shared(folder)
        return work(replace(job, folder=folder, description=description, devices=devices))


def _count_workers(requested: int | None, joining: bool) -> tuple[int, int, int]:
    """The workers in all, those on this machine, and this process's index among those."""
    if not joining:
        return requested or 1, requested or 1, 0
    layout = group.joined_layout()
    if requested not in (None, layout[0]):
        raise InputError(
            f"num_workers is {requested}, but this process belongs to a job of {layout[0]} "
            "workers. Leave num_workers out under torchrun."
        )
    return layout
