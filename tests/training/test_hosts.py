"""One run on several hosts, which come and go."""

import json
import os
import shutil
import subprocess
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

from alf_ddp import InputError
from alf_ddp.algorithms import ActorCriticAlgorithm
from alf_ddp.distributed import shared_files
from alf_ddp.distributed.processes.group import agree_on_attempt
from alf_ddp.environments import create_environment
from alf_ddp.training import TrainerConfig, train
from benchmarks import soak
from tests.commands import TRAIN, Command, episodes, gin_flags, train_here, weights
from tests.started import StartedPython
from tests.workers import outcomes

FLAGS = gin_flags(
    "ppo_cartpole.gin",
    "import tests.envs",
    "create_environment.wrappers=[@Paced]",
    "create_environment.num_parallel_environments=4",
    *(
        f"TrainerConfig.{setting}"
        for setting in (
            *("dtype='float64'", "unroll_length=4", "num_updates_per_train_iter=1"),
            *("num_iterations=100", "checkpoint_interval=2", "partition_optimizer=True"),
        )
    ),
)


@pytest.fixture
def hosts():
    """Two network namespaces, joined by a cable: 10.77.0.1 and 10.77.0.2."""
    names = [f"alf-ddp-{uuid.uuid4().hex[:8]}" for _ in range(2)]
    if not shutil.which("ip"):
        pytest.skip("network namespaces need the program ip, of iproute2")
    steps = [f"netns add {name}" for name in names]
    steps.append(f"-n {names[0]} link add cable type veth peer name cable netns {names[1]}")
    for number, name in enumerate(names, start=1):
        steps.append(f"-n {name} address add 10.77.0.{number}/24 dev cable")
        steps += [f"-n {name} link set {device} up" for device in ("lo", "cable")]
    try:
        for step in steps:
            result = subprocess.run(["ip", *step.split()], capture_output=True, text=True)
            if result.returncode:
                pytest.skip(f"network namespaces cannot be made here: {result.stderr.strip()}")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


def on_host(hosts, index):
    meeting = f"is_host={int(index == 0)},last_call_timeout=1,keep_alive_interval=2"
    variables = "GLOO_SOCKET_IFNAME=cable", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1"
    return Command(
        *("-m", "torch.distributed.run", "--nnodes=1:2", "--nproc-per-node=1", "--max-restarts=5"),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=10.77.0.1:29400", f"--rdzv-conf={meeting}"),
        *("--rdzv-id=run", f"--local-addr=10.77.0.{index + 1}", *TRAIN, *FLAGS),
        *("--root_dir=run", "--threads_per_worker=1"),
        prefix=["ip", "netns", "exec", hosts[index], "env", *variables],
    )


def has_saved_on(workers):
    """Whether the latest start has that many workers, and has made a checkpoint."""
    if not Path("run/run.json").exists():
        return False
    start = json.loads(Path("run/run.json").read_text())["starts"][-1]
    saved = [int(path.name) for path in Path().glob("run/checkpoints/[0-9]*")]
    return start["workers"] == workers and max(saved, default=0) > start["iteration"]


def test_a_run_goes_on_when_a_host_is_killed_and_when_it_joins_again(hosts):
    train_here(FLAGS, "unbroken")
    Path("slowly").touch()
    with on_host(hosts, 0) as first:
        with on_host(hosts, 1) as second:
            first.wait_until(lambda: has_saved_on(2))
            second.process.kill()  # torchrun alone; its worker must follow
            second.finish()
        first.wait_until(lambda: has_saved_on(1))
        with on_host(hosts, 1) as again:
            first.wait_until(lambda: has_saved_on(2))
            Path("slowly").unlink()
            assert (first.finish(), again.finish()) == (0, 0), first.output + again.output
    # The metrics have one more row, from the signal with which torchrun let the host in.
    np.testing.assert_array_equal(episodes("run"), episodes("unbroken"))
    torch.testing.assert_close(weights("run"), weights("unbroken"), rtol=0, atol=1e-9)


def test_keys_of_earlier_attempts_on_the_same_store_do_no_harm():
    store, names = dist.HashStore(), []

    def arrive(rank, size, delay):
        threading.Event().wait(delay)
        return agree_on_attempt(store, rank, size)

    for delays in [(0, 0, 0), (0, 0.2), (0.2, 0, 0)]:
        with ThreadPoolExecutor(3) as pool:
            size = len(delays)
            (name,) = set(pool.map(arrive, range(size), [size] * size, delays))
        names.append(name)
    assert len(set(names)) == 3


def test_hosts_that_do_not_share_the_folder_are_refused():
    def on_its_own_disk():
        shared_files._VISIBLE_SECONDS = 0.5
        os.makedirs(f"host-{dist.get_rank()}/run")
        os.chdir(f"host-{dist.get_rank()}")
        config = TrainerConfig(algorithm_ctor=ActorCriticAlgorithm, num_iterations=1)
        train(config, create_environment("CartPole-v1"), "run", device="cpu")

    for error in outcomes(on_its_own_disk, 2):
        assert isinstance(error, InputError)
        assert "Worker 1 does not see worker 0's folder run" in str(error)


def test_restarts_need_a_folder_that_they_can_find_again(monkeypatch):
    for name, value in {"RANK": 0, "WORLD_SIZE": 1, "TORCHELASTIC_MAX_RESTARTS": 3}.items():
        monkeypatch.setenv(name, str(value))
    config = TrainerConfig(algorithm_ctor=ActorCriticAlgorithm)
    with pytest.raises(InputError, match="Give a --root_dir"):
        train(config, create_environment("CartPole-v1"), device="cpu")


@pytest.mark.parametrize(("shared_store", "warnings"), [(True, 1), (False, 0)])
def test_a_job_that_no_host_could_join_is_told_so(monkeypatch, shared_store, warnings):
    monkeypatch.setenv("GROUP_WORLD_SIZE", "2")
    for name, value in {
        "MAX_RESTARTS": 3,
        "RUN_ID": "run",
        "USE_AGENT_STORE": shared_store,
    }.items():
        monkeypatch.setenv(f"TORCHELASTIC_{name}", str(value))
    config = TrainerConfig(algorithm_ctor=ActorCriticAlgorithm, num_iterations=1)
    train(config, create_environment("CartPole-v1"), "run", device="cpu")
    log = Path("run/logs/worker-0.log").read_text()
    assert log.count("TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1") == warnings


def test_the_soak_script_in_short(monkeypatch, capsys):
    def start_python(arguments, log):
        return StartedPython(arguments, dict(os.environ), log.resolve())

    monkeypatch.setattr(soak, "start_python", start_python)
    soak.main(["soak", "--kills=3"])
    assert capsys.readouterr().out.count("Equal ") == 4
