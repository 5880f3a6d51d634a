"""Runs the commands as users do, and reads what they wrote."""

import inspect
import json
import os
import subprocess
import sys
import time
import uuid
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

import gin
import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import load_file

from alf_ddp import train
from tests.started import WORKER_NAME, StartedPython

ROOT = Path(__file__).parent.parent
TRAIN = ("-m", "alf_ddp.train")
NATIVE = {"acting": "native", "learning": "native", "reason": ""}

same_pendulum = pytest.mark.skipif(
    np.__version__.startswith("1."), reason="Gymnasium's Pendulum rounds otherwise with NumPy 1"
)


def torchrun(workers):
    return (
        *("-m", "torch.distributed.run", f"--nproc_per_node={workers}", "--local_addr=127.0.0.1"),
        *("--rdzv_backend=c10d", "--rdzv_endpoint=127.0.0.1:0"),
    )


def gin_flags(file, *params):
    return ["--gin_file", str(file), *(word for p in params for word in ("--gin_param", p))]


def train_here(flags, folder, threads=1):
    """The train command, in this process."""
    gin.clear_config()
    placement = f"--root_dir={folder}", "--device=cpu", f"--threads_per_worker={threads}"
    assert train.main([*flags, *placement]) == 0
    gin.clear_config()


def train_gin(folder, file, *params):
    train_here(gin_flags(file, *params), folder)


def has_ended(process):
    """A killed process keeps its locks until its last thread has gone."""
    try:
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
    except psutil.NoSuchProcess:
        return True


class Command:
    """Python in a session of its own. Its descendants can be found even after it has died.

    Args:
        prefix: a command that starts Python.
        is_new: it and its workers are really new Pythons, for a test of how they start. Otherwise
            a module or a script runs in one that has done the slow imports.
    """

    def __init__(self, *arguments, prefix=(), is_new=False):
        self._mark = uuid.uuid4().hex
        self._output = Path(f"output-{self._mark}.txt").resolve()
        env = os.environ | {"PYTHONPATH": str(ROOT), "TEST_COMMAND": self._mark}
        env |= {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
        if "torch.distributed.run" not in arguments:
            del env["GLOO_SOCKET_IFNAME"]  # our launcher must choose loopback itself
        self._output.touch()
        if not (prefix or is_new or arguments[0] == "-c"):
            self.process = StartedPython(list(map(str, arguments)), env, self._output)
            return
        with self._output.open("w") as output:
            self.process = subprocess.Popen(
                [*prefix, sys.executable, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=env,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        # A worker that is dying with its parent can no longer be recognized, but still has locks.
        killed = self.processes()
        self.process.kill()  # a fork may not have its session yet
        killed += self.processes()
        for process in killed:
            with suppress(psutil.Error):
                process.kill()
        self.process.wait()
        self.wait_until(lambda: all(map(has_ended, killed)))

    @property
    def output(self):
        return self._output.read_text()

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                # A fork keeps the server's environment, as far as others can see.
                is_fork = os.getsid(process.pid) == self.process.pid and not has_ended(process)
                if is_fork or process.environ().get("TEST_COMMAND") == self._mark:
                    found.append(process)
        return found

    def workers(self):
        children = psutil.Process(self.process.pid).children()
        spawned = [
            child for child in children if WORKER_NAME in str([child.name(), child.cmdline()])
        ]
        return sorted(spawned, key=lambda child: (child.create_time(), child.pid))

    def wait_until(self, condition, seconds=120):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, self.output
            time.sleep(0.05)

    def wait_for_training(self):
        self.wait_until(lambda: "steps/s" in self.output or self.process.poll() is not None)
        assert self.process.poll() is None, self.output

    def finish(self, seconds=200):
        """The exit status, once nothing that the command started is left."""
        self.wait_until(lambda: self.process.poll() is not None, seconds)
        self.wait_until(lambda: not self.processes(), 10)
        return self.process.returncode


def run(*arguments, **options):
    with Command(*arguments, **options) as command:
        assert command.finish() == 0, command.output
        return command.output


@contextmanager
def counting_calls(*functions):
    """By name. It observes from outside, since a patch or a hook would turn recording off."""
    names, calls = {inspect.unwrap(each).__code__: each.__name__ for each in functions}, Counter()

    def note(frame, *_):
        if frame.f_code in names:
            calls[names[frame.f_code]] += 1

    before = sys.gettrace()
    sys.settrace(note)
    try:
        yield calls
    finally:
        sys.settrace(before)


def execution(folder):
    return json.loads(Path(folder, "run.json").read_text())["starts"][-1]["execution"]


def episodes(folder):
    return np.loadtxt(Path(folder, "episodes.csv"), delimiter=",", skiprows=1, ndmin=2)


def metrics(folder):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def weights(folder):
    return load_file(Path(folder, "model.safetensors"))


def assert_same_as_stored(actual, stored, tolerance=1e-9):
    """A release wrote `stored`, which lacks the metrics that have been added since."""
    written = [{key for row in metrics(folder) for key in row} for folder in (actual, stored)]
    assert_same_run(actual, stored, tolerance, ignored=written[0] - written[1])


def assert_same_run(actual, expected, tolerance=1e-9, weights_tolerance=None, ignored=()):
    assert len(episodes(expected)) > 0
    np.testing.assert_allclose(episodes(actual), episodes(expected), rtol=0, atol=tolerance)
    most = tolerance if weights_tolerance is None else weights_tolerance
    torch.testing.assert_close(weights(actual), weights(expected), rtol=0, atol=most)
    untimed = [
        [
            {k: v for k, v in row.items() if "second" not in k and k not in ignored}
            for row in metrics(folder)
        ]
        for folder in (actual, expected)
    ]
    for ours, theirs in zip(*untimed, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)
