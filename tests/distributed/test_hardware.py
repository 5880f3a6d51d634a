import os

import pytest
import torch

from alf_ddp import InputError
from alf_ddp.distributed.processes.cores import usable_cores, usable_memory
from alf_ddp.distributed.processes.hardware import (
    choose_backend,
    choose_devices,
    workers_for_mode,
)


@pytest.fixture
def three_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)


@pytest.mark.usefixtures("three_gpus")
@pytest.mark.parametrize(
    ("asked", "devices", "backend"),
    [
        ("auto", ["cuda:0", "cuda:1"], "cpu:gloo,cuda:nccl"),
        ("cuda:0,2", ["cuda:0", "cuda:2"], "cpu:gloo,cuda:nccl"),
        ("cuda:1,1", ["cuda:1", "cuda:1"], "gloo"),
        ("cpu", ["cpu", "cpu"], "gloo"),
    ],
)
def test_two_workers_get_their_devices_and_backend(asked, devices, backend):
    assert choose_devices(asked, 2) == devices
    assert choose_backend(devices) == backend


@pytest.mark.usefixtures("three_gpus")
@pytest.mark.parametrize(
    ("asked", "words"), [("cuda", "4 workers .* 3 GPUs"), ("cuda:0,1,2,3", "cuda:3 .* 3 GPUs")]
)
def test_more_workers_than_gpus_is_refused_with_both_numbers(asked, words):
    with pytest.raises(InputError, match=words):
        choose_devices(asked, 4)


@pytest.mark.usefixtures("three_gpus")
def test_alfs_flag_means_a_worker_for_each_gpu():
    assert workers_for_mode("multi-gpu", None, "auto") == 3
    assert workers_for_mode("multi-gpu", None, "cuda:0,2") == 2
    assert workers_for_mode("none", None, "auto") == 1


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "350000 100000"}, 3),
        ("0::/", {"cpu.max": "20000 100000"}, 1),
        ("0::/job/task", {"job/cpu.max": "400000 100000", "job/task/cpu.max": "max 100000"}, 4),
        ("3:cpu,cpuacct:/x", {"cpu/cpu.cfs_quota_us": "200", "cpu/cpu.cfs_period_us": "100"}, 2),
        ("3:cpu,cpuacct:/x", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 16),
    ],
)
def test_usable_cores_respect_cgroup_quotas(tmp_path, monkeypatch, membership, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cores(tmp_path) == cores


def test_slurms_allotment_limits_the_cores(monkeypatch, tmp_path):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64))
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "3")
    assert usable_cores(tmp_path) == 3


def test_a_cgroups_limit_bounds_the_memory(tmp_path):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text("0::/job/step\n")
    (tmp_path / "sys/fs/cgroup/job/step").mkdir(parents=True)
    (tmp_path / "sys/fs/cgroup/job/step/memory.max").write_text("max\n")
    (tmp_path / "sys/fs/cgroup/job/memory.max").write_text("1000\n")
    assert usable_memory(tmp_path) == 1000
