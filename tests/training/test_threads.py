"""Which threads a run uses by default."""

import ctypes
import time
from functools import partial
from unittest import mock

import psutil
import pytest
import torch

from alf_ddp.algorithms import PPOAlgorithm
from alf_ddp.distributed.processes import cores
from alf_ddp.environments import create_environment
from alf_ddp.networks import ValueNetwork
from alf_ddp.recording.backends.native import queue
from alf_ddp.training import Callback, TrainerConfig, train


@pytest.mark.parametrize(
    ("asked", "processes", "threads"),
    [("", 2, 4), ("3", 2, 3), ("2,1", 1, 2), ("16", 2, 4), ("0", 1, 8), ("many", 16, 1)],
)
def test_omp_num_threads_lowers_a_workers_share_of_the_cores(
    monkeypatch, asked, processes, threads
):
    monkeypatch.setenv("OMP_NUM_THREADS", asked)
    with mock.patch.object(cores, "usable_cores", return_value=8):
        assert cores.default_threads(processes) == threads


class Unmarked(PPOAlgorithm):
    pass


class NotesThreads(Callback):
    def on_start(self, run):
        self.threads = torch.get_num_threads(), queue.threads()
        run.stop()


@pytest.mark.parametrize(
    ("width", "asked", "expected"), [(64, None, (1, 2)), (64, 2, (2, 2)), (900, None, (2, 2))]
)
def test_torch_gets_threads_only_for_large_work_or_when_asked(monkeypatch, width, asked, expected):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    critic, notes = partial(ValueNetwork, fc_layer_params=(width, width)), NotesThreads()
    config = TrainerConfig(
        algorithm_ctor=partial(Unmarked, value_network_ctor=critic),
        num_iterations=1,
        unroll_length=100,
        mini_batch_size=200,
        callbacks=[notes],
    )
    with mock.patch.object(cores, "usable_cores", return_value=2):
        train(
            config,
            create_environment("CartPole-v1", 2),
            "run",
            device="cpu",
            threads_per_worker=asked,
        )
    assert notes.threads == expected


@pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "GOMP_parallel"), reason="needs GNU OpenMP")
def test_the_threads_that_shorten_torchs_spinning_end_with_the_run(monkeypatch):
    def wait_for(condition):
        deadline = time.monotonic() + 20
        while not condition({thread.id for thread in psutil.Process().threads()} - before):
            assert time.monotonic() < deadline
            time.sleep(0.01)

    for name in ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT"):
        monkeypatch.delenv(name, raising=False)
    before = {thread.id for thread in psutil.Process().threads()}
    with cores.spinning_briefly(threads=2):
        wait_for(lambda new: len(new) >= 2)
    wait_for(lambda new: not new)
