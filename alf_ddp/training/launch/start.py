"""Starts a run: gives its job a folder, and finds or starts its workers."""

import multiprocessing
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from alf_ddp.distributed import collectives
from alf_ddp.distributed.processes import group
from alf_ddp.distributed.processes.hardware import choose_backend
from alf_ddp.distributed.processes.spawning import check_launch, launch
from alf_ddp.distributed.shared_files import require_shared
from alf_ddp.environments import EnvironmentRecipe
from alf_ddp.environments.environment import Environment
from alf_ddp.environments.global_state import GlobalState
from alf_ddp.errors import InputError, suggest
from alf_ddp.storage.folder import taken_folder
from alf_ddp.training.callbacks.runner import UsersState
from alf_ddp.training.changes import require_same_run
from alf_ddp.training.config import TrainerConfig
from alf_ddp.training.config_file import settings_as_gin
from alf_ddp.training.launch.checks import KeptSimulator
from alf_ddp.training.launch.job import Job, Placement, Source, is_joining, prepare
from alf_ddp.training.launch.seeds import run_seeds
from alf_ddp.training.launch.worker import Outcome, work
from alf_ddp.training.result import RunResult, note_source

Bindings = Callable[[], AbstractContextManager[None]]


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
    init_checkpoint: str | int | None = None,
    init_networks: Sequence[str] | None = None,
) -> RunResult:
    """Trains an algorithm, or resumes the run in `root_dir`, as `python -m alf_ddp.train` does.

    `root_dir` and the arguments after it mean the same as that command's flags of the same names.

    With several workers, call this function under `if __name__ == "__main__":`, because each worker
    imports your script. The workers then run copies of the callbacks. When training ends, your
    original callbacks receive the final state of those copies. Under torchrun, this function joins
    torchrun's job instead of starting workers.

    Args:
        config: the algorithm and the settings of training.
        environment: the result of `create_environment`.

    Raises:
        InputError: a setting cannot be used.
        TrainingError: a worker failed.
        Interrupted: a signal ended the run. The run has been saved, and can be resumed.
    """
    source = _source(config, environment)
    placement = Placement(
        root_dir=root_dir,
        num_workers=num_workers,
        threads_per_worker=threads_per_worker,
        device=device,
        collective_timeout=collective_timeout,
        max_restarts=max_restarts,
        init_from=init_from,
        init_checkpoint=init_checkpoint,
        init_networks=init_networks,
        allow_config_change=allow_config_change,
        profile=profile,
    )
    return start(source, placement)


def train_seeds(
    config: TrainerConfig,
    environment: EnvironmentRecipe,
    seeds: Iterable[int],
    root_dir: str | os.PathLike[str] | None = None,
    *,
    parallel_seeds: int | None = None,
    **flags: Any,
) -> list[RunResult]:
    """Trains or resumes one run for each seed, in parallel, in `root_dir/seed-1` and so on.

    Call this function under `if __name__ == "__main__":`, because each run imports your script.

    Args:
        parallel_seeds: the number of runs that train at once. The default is as many as the cores
            and GPUs allow.
        flags: keyword arguments of `train`, which apply to each run.
    """
    source = _source(config, environment)
    return start_seeds(source, placement_of(root_dir, flags), seeds, parallel_seeds)


def placement_of(root_dir: str | os.PathLike[str] | None, flags: dict[str, Any]) -> Placement:
    known = Placement.__dataclass_fields__
    for name in sorted(flags.keys() - known.keys()):
        remedy = suggest(name, known) or f" The arguments of train are {', '.join(known)}."
        raise InputError(f"There is no argument {name}.{remedy}")
    return Placement(root_dir, **flags)


def start(source: Source, placement: Placement, bindings: Bindings = nullcontext) -> RunResult:
    """`bindings` puts the caller's gin in force again, for the result's policy."""
    _require_main_guard()
    config, recipe = settings = source.read()
    with closing(KeptSimulator()) as simulator:
        job = prepare(source, settings, placement, simulator)
        if is_joining():
            job = _meet_others(job, partial(prepare, source, settings, placement, simulator))
        if _needs_processes(job) or not simulator.for_training:
            simulator.close()
        result, callback_states = _execute(job, source.name, simulator.for_training)
    if _needs_processes(job):
        UsersState(config.callbacks).load_state_dict(callback_states, is_of_copies=True)
    return note_source(result, config, recipe, bindings)


def start_seeds(
    source: Source,
    placement: Placement,
    seeds: Iterable[int],
    parallel: int | None,
    bindings: Bindings = nullcontext,
) -> list[RunResult]:
    _require_main_guard()
    settings = source.read()
    results = run_seeds(source, settings, placement, seeds, parallel, _execute)
    return [note_source(result, *settings, bindings) for result in results]


def _source(config: TrainerConfig, environment: EnvironmentRecipe) -> Source:
    if not isinstance(config, TrainerConfig) or not isinstance(environment, EnvironmentRecipe):
        raise InputError("train takes a TrainerConfig, then the result of create_environment.")
    return Source(
        partial(tuple, (config, environment)),  # type: ignore[arg-type]
        partial(settings_as_gin, config, environment),
        environment.env_name or "run",
    )


def _require_main_guard() -> None:
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        raise SystemExit('error: put the call of train under `if __name__ == "__main__":`.')


def _needs_processes(job: Job) -> bool:
    return not is_joining() and (len(job.devices) > 1 or job.placement.max_restarts > 0)


def _execute(job: Job, name: str = "", simulator: Environment | None = None) -> Outcome:
    placement = job.placement
    check_resume = partial(require_same_run, job.description, placement.allow_config_change)
    take_folder = partial(taken_folder, placement.folder, name, check_resume)
    if is_joining():
        return _work_in_group(job, take_folder, simulator)
    if not _needs_processes(job):
        with take_folder() as folder:
            return work(replace(job, folder=folder), simulator)
    check_launch(job.settings)  # before there is a folder
    job = replace(job, global_state=GlobalState.capture())
    with take_folder() as folder:
        function, backend = partial(work, replace(job, folder=folder)), choose_backend(job.devices)
        limits = placement.collective_timeout, placement.max_restarts
        return launch(function, len(job.devices), backend, *limits)[0]


def _meet_others(job: Job, prepare_again: Callable[..., Job]) -> Job:
    """Joins a job that another has started. The result has the devices of all its workers."""
    placement, timeout = job.placement, job.placement.collective_timeout
    if placement.max_restarts:
        raise InputError(
            "Under torchrun, max_restarts has no effect, because torchrun restarts the workers. "
            "Give --max-restarts to torchrun."
        )
    if placement.root_dir is None and group.torchrun_count("MAX_RESTARTS"):
        raise InputError("A job that restarts must find its checkpoints again. Give a --root_dir.")
    device = job.devices[group.joined_layout()[2]]
    if device != "cpu":
        torch.cuda.set_device(device)
    if not collectives.in_group():
        group.join_torchrun(choose_backend(job.devices), timeout)
    devices = collectives.all_gather(device, "the other workers' devices")
    if "cpu" in devices and set(devices) != {"cpu"}:
        can_use_cpu = device == "cpu" or placement.device == "auto"
        if not all(collectives.all_gather(can_use_cpu, "the other workers' devices")):
            raise InputError(
                "Some workers of this job have a GPU, and others have the CPU. Give every host "
                "the same --device."
            )
        if device != "cpu":
            job = prepare_again(why_cpu="another host of the job has none")
        devices = ["cpu"] * len(devices)
    return replace(job, devices=devices)


def _work_in_group(
    job: Job,
    take_folder: Callable[[float], AbstractContextManager[Path]],
    simulator: Environment | None,
) -> Outcome:
    with ExitStack() as stack:
        patience = group.lock_patience(job.placement.collective_timeout)
        folder, description = collectives.on_first_worker(
            "the run folder", lambda: (stack.enter_context(take_folder(patience)), job.description)
        )
        require_shared(folder)
        return work(replace(job, folder=folder, description=description), simulator)
