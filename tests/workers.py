"""Real workers in a real process group, forked from a server that has done the slow imports."""

import gc
import pickle
import tempfile
from pathlib import Path

import cloudpickle
import torch

from alf_ddp.distributed.processes import group
from alf_ddp.distributed.processes.signals import exit_now
from tests.started import context, keep_spares


def outcomes(function, workers, timeout=120, spares=0):
    """What each worker returned or raised; its exit code if it died. One worker has no group.

    Args:
        spares: how many processes `function` will spawn, which then start at once.
    """
    with tempfile.TemporaryDirectory() as folder:
        arguments = cloudpickle.dumps(function), Path(folder), workers, timeout, spares
        processes = [context.Process(target=_work, args=(*arguments, r)) for r in range(workers)]
        try:
            for process in processes:
                process.start()
            for process in processes:
                process.join()
        finally:
            for process in processes:
                process.kill()
        files = [Path(folder, str(rank)) for rank in range(workers)]
        return [
            pickle.loads(file.read_bytes()) if file.exists() else process.exitcode
            for file, process in zip(files, processes, strict=True)
        ]


def in_workers(function, workers, timeout=120, spares=0):
    results = outcomes(lambda: [function()], workers, timeout, spares)
    for result in results:
        assert isinstance(result, list), results
    return [result[0] for result in results]


def with_quick_spawning(function, processes):
    """The result of `function`, whose first `processes` children start at once."""
    return in_workers(function, workers=1, timeout=240, spares=processes)[0]


def _work(function, folder, workers, timeout, spares, rank):
    gc.freeze()  # one collection of the server's objects takes longer than many a test
    torch.set_num_threads(1)
    keep_spares(spares)
    try:
        if workers > 1:
            group.join_local(str(folder / "store"), rank, workers, "gloo", timeout)
        result = pickle.loads(function)()
        group.leave()
    except BaseException as error:
        result = error
    (folder / str(rank)).write_bytes(cloudpickle.dumps(result))
    exit_now(0)
