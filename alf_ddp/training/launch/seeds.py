"""Trains a run for each of several seeds, side by side, each in a process of its own."""

import os
import pickle
import shlex
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import replace
from functools import partial
from multiprocessing import connection
from pathlib import Path

from alf_ddp.common import run_folder
from alf_ddp.distributed.processes.cores import default_threads, usable_memory
from alf_ddp.distributed.processes.hardware import devices_side_by_side
from alf_ddp.distributed.processes.pickling import serialize
from alf_ddp.distributed.processes.signals import StopRequest, deferred_signals
from alf_ddp.distributed.processes.spawning import WatchedProcess, check_launch
from alf_ddp.environments.global_state import GlobalState
from alf_ddp.errors import (
    MOST_SEEDS,
    InputError,
    Interrupted,
    TrainingError,
    check_integer,
    describe,
)
from alf_ddp.storage.folder import has_trained, read_description, taken_group_folder
from alf_ddp.training.changes import require_same_run
from alf_ddp.training.config_file import SEED
from alf_ddp.training.horizon import find_horizon
from alf_ddp.training.launch.checks import KeptSimulator
from alf_ddp.training.launch.job import Job, Placement, Settings, Source, is_joining, prepare
from alf_ddp.training.launch.worker import Outcome
from alf_ddp.training.reporting.console import GroupProgress, closing_line
from alf_ddp.training.result import RunResult

_POLL_SECONDS = 0.1
_PROCESS_BYTES = 3e8  # about what Python takes with torch

Execute = Callable[[Job], Outcome]


def run_seeds(
    source: Source,
    settings: Settings,
    placement: Placement,
    given: Iterable[int],
    most: int | None,
    execute: Execute,
) -> list[RunResult]:
    """A seed that fails leaves the others to finish, and is reported then."""
    seeds, workers = _checked(given, most), placement.num_workers or 1
    with closing(KeptSimulator()) as simulator:
        jobs = [
            prepare(source, settings, _for_seed(placement, placement.folder, x), simulator, seed=x)
            for x in seeds
        ]
    device = "cpu" if all(job.why_cpu for job in jobs) else placement.device
    threads, count = placement.threads_per_worker, _fitting_in_memory(jobs, most)
    lanes = devices_side_by_side(device, workers, threads or 1, count, most)
    threads = threads or default_threads(len(lanes) * workers)
    check_launch(source.settings)
    state, (config, recipe) = GlobalState.capture(), settings
    steps = find_horizon(config, recipe.num_parallel_environments).last_step
    with taken_group_folder(placement.folder, source.name) as folder:
        _require_same_group(folder, jobs[0], seeds)
        jobs = [
            replace(
                job,
                placement=_for_seed(placement, folder, job.seed),
                threads=threads,
                in_group=True,
            )
            for job in jobs
        ]
        with closing(GroupProgress(seeds, steps)) as progress, deferred_signals() as stop:
            progress.say(f"Training into {folder}, {len(lanes)} of {len(seeds)} seeds at a time")
            ended = _run_all(jobs, lanes, partial(_in_process, state, execute), progress, stop)
    results = [each for seed in seeds if isinstance(each := ended.get(seed), RunResult)]
    if len(results) < len(seeds):
        raise _failure(ended, stop, folder)
    sys.stderr.write(f"Every seed has finished. Results: {folder}\n")
    return results


def _checked(given: Iterable[int], most: int | None) -> list[int]:
    if is_joining():
        raise InputError("--seeds starts its own workers. Under torchrun, give each seed a job.")
    if most is not None:
        check_integer("parallel_seeds", most, 1)
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise InputError(f"seeds is {given!r}; it must be a list of numbers, such as [1, 2, 3].")
    seeds = list(given)
    check_integer("The number of seeds", len(seeds), 1, MOST_SEEDS)
    for seed in seeds:
        check_integer("A seed", seed, 0)
    if twice := [seed for seed, count in Counter(seeds).items() if count > 1]:
        raise InputError(f"The seed {twice[0]} is given twice. Give each once.")
    return list(map(int, seeds))


def _fitting_in_memory(jobs: list[Job], wanted: int | None) -> int:
    each = jobs[0].least_bytes + _PROCESS_BYTES * len(jobs[0].devices)
    count = min(len(jobs), max(int(usable_memory() // each), 1))
    if min(wanted or 0, len(jobs)) > count:
        raise InputError(
            f"Each seed takes {each / 1e9:,.1f} GB or more, and this machine has "
            f"{usable_memory() / 1e9:,.1f} GB. Lower parallel_seeds to {count}."
        )
    return count


def _for_seed(placement: Placement, folder: Path | None, seed: int) -> Placement:
    return replace(placement, root_dir=folder and folder / f"seed-{seed}")


def _require_same_group(folder: Path, job: Job, seeds: list[int]) -> None:
    """Checks the settings of every seed in the folder, since `compare` treats them as one group."""
    for path in sorted(folder.glob(f"seed-*/{run_folder.DESCRIPTION}")):
        if has_trained(path.parent):
            seed, allowed = read_description(path.parent).seed, job.placement.allow_config_change
            ours = replace(job.description, settings=job.description.settings | {SEED: str(seed)})
            require_same_run(ours, allowed, path.parent, same_callbacks=seed not in seeds)


def _in_process(state: GlobalState, execute: Execute, job: bytes) -> RunResult:
    state.restore()
    return execute(pickle.loads(job)).result


def _run_all(
    jobs: list[Job],
    lanes: list[list[str]],
    run: Callable[[bytes], RunResult],
    progress: GroupProgress,
    stop: StopRequest,
) -> dict[int, RunResult | BaseException]:
    """How each seed that was started has ended. `lanes` are the devices of one run each."""
    waiting, free = list(jobs), list(lanes)
    running: dict[WatchedProcess, Job] = {}
    ended: dict[int, RunResult | BaseException] = {}
    has_passed_on = False
    try:
        while waiting or running:
            if stop.signal_number and not has_passed_on:
                waiting, has_passed_on = [], True
                for process in running:
                    os.kill(process.pid, stop.signal_number)
            while waiting and free:
                job = replace(waiting.pop(0), devices=free.pop(0))
                sent = replace(job, devices=["cpu"] * len(job.devices)) if job.why_cpu else job
                running[WatchedProcess(partial(run, serialize(sent)))] = job
            connection.wait([process.stderr for process in running], _POLL_SECONDS)
            for process, job in list(running.items()):
                lines, outcome = process.poll()
                progress.relay(job.seed, lines)
                if outcome is None:
                    continue
                ended[job.seed] = outcome
                free.append(running.pop(process).devices)
                progress.end(job.seed, _last_words(outcome), isinstance(outcome, RunResult))
                if isinstance(outcome, Interrupted):
                    waiting = []
    finally:
        for process in running:
            process.kill()
    return ended


def _last_words(outcome: RunResult | BaseException) -> str:
    if isinstance(outcome, RunResult):
        return closing_line(outcome)
    return f"The run was {outcome}." if isinstance(outcome, Interrupted) else "The run has failed."


def _failure(
    ended: dict[int, RunResult | BaseException], stop: StopRequest, folder: Path
) -> BaseException:
    errors = {seed: x for seed, x in sorted(ended.items()) if isinstance(x, BaseException)}
    if failed := {k: x for k, x in errors.items() if isinstance(x, InputError | TrainingError)}:
        (seed, error), *others = failed.items()
        also = f" (also failed: {', '.join(str(each) for each, _ in others)})" if others else ""
        return type(error)(f"seed {seed}{also}: {describe(error)}")
    sys.stderr.write(
        f"To go on, give the command again, with --root_dir {shlex.quote(str(folder))}\n"
    )
    return next(iter(errors.values()), Interrupted(stop.signal_number))
