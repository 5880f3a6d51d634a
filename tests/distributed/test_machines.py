"""What users' machines do otherwise than ours, shown by taking things away or standing in."""

import os
import signal
import sys
import time
from functools import partial
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest
import torch
import torch.distributed as dist

from alf_ddp import TrainingError
from alf_ddp.adaptive.joining import join_on
from alf_ddp.distributed import collectives
from alf_ddp.distributed.collectives import WorkerLost, WorkerTimeout, waiting_for
from alf_ddp.distributed.processes import group, spawning
from alf_ddp.distributed.processes.hardware import choose_backend, choose_devices
from alf_ddp.engine.block_choice import repeatable_kernels
from tests.commands import TRAIN, Command, assert_same_run, gin_flags, run, torchrun, train_here
from tests.toys import toys, train_briefly
from tests.workers import in_workers

HANGING = """
import sys, time, torch.distributed as dist
from alf_ddp import train
from alf_ddp.distributed.processes import leaving
leaving._DESTROY_SECONDS = 600
dist.destroy_process_group = lambda: time.sleep(600)  # as NCCL's, while the others compute
sys.exit(train.main(sys.argv[1:]))
"""


def test_a_worker_that_fails_under_torchrun_exits_without_destroying_the_group():
    Path("script.py").write_text(HANGING)
    flags = gin_flags(
        "ac_cartpole.gin", "import tests.envs", "create_environment.wrappers=[@Faulty]"
    )
    with Command(*torchrun(2), "script.py", *flags, "--root_dir=run") as command:
        assert command.finish(90) != 0
    assert "the simulator broke" in command.output


LATE_THREADS = """
import atexit, glob
def threads():
    return [x for x in glob.glob("/proc/self/task/*/comm") if "gloo" in open(x).read()]
atexit.register(lambda: print("gloo threads at the end:", len(threads())))

import torch, torch.distributed as dist
from alf_ddp import activate_ddp, data_distributed

class Model(torch.nn.Linear):
    forward = data_distributed(torch.nn.Linear.forward)

dist.init_process_group("gloo")
activate_ddp(model := Model(2, 1), dist.get_rank())
torch.optim.SGD(model.parameters())  # imports a module that keeps the group
model(torch.ones(2)).backward()
assert threads()
if dist.get_rank() == 0:
    dist.destroy_process_group()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_thread_of_gloo_lives_into_pythons_shutdown_where_it_would_abort():
    Path("script.py").write_text(LATE_THREADS)
    assert run(*torchrun(2), "script.py").count("gloo threads at the end: 0") == 2


@pytest.mark.parametrize("is_second", [False, True])
def test_no_worker_can_leave_a_group_while_another_is_still_connecting(is_second):
    """gloo lets the quicker worker go on, and the slower then fails with "Connection closed"."""
    name = "new_group" if is_second else "init_process_group"

    def join_and_leave(store):
        rank, connect = dist.get_rank(), getattr(dist, name)

        def slowly(*args, **kwargs):
            result = connect(*args, **kwargs)
            time.sleep(0.3 * rank)
            Path(f"connected-{rank}").touch()
            return result

        with patch.object(dist, name, slowly):
            if is_second:
                with group.second_group(timeout=60):
                    return Path("connected-1").exists()
            group.leave()
            group.join_local(store, rank, 2, "gloo", 60)
            return Path("connected-1").exists()

    assert in_workers(partial(join_and_leave, os.path.abspath("store")), 2) == [True, True]


def test_a_group_of_the_users_own_without_a_cpu_back_end_works():
    def work_and_train(store, **settings):
        rank = dist.get_rank()
        group.leave()
        dist.init_process_group(
            "cuda:gloo", store=dist.FileStore(store, 2), rank=rank, world_size=2
        )
        with pytest.raises(RuntimeError, match="cpu"):
            dist.all_reduce(torch.ones(1))
        train_briefly(toys(), "two", **settings)

    settings = {"dtype": "float64", "evaluate": True, "partition_optimizer": True}
    in_workers(partial(work_and_train, os.path.abspath("store"), **settings), 2)
    train_briefly(toys(), "one", **settings)
    assert_same_run("two", "one")


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("ncclSystemError.\nLast error:\nError while creating /dev/shm/nccl-x", TrainingError),
        ("ncclInvalidUsage.\nLast error:\nDuplicate GPU detected", TrainingError),
        ("NCCL error: CUDA driver version is insufficient", TrainingError),
        ("NCCL error: remote process exited", WorkerLost),
        ("NCCL operation timed out", WorkerTimeout),
    ],
)
def test_the_back_ends_own_words_are_in_the_message(text, kind):
    with pytest.raises(TrainingError) as caught, waiting_for("the gradients"):
        raise dist.DistBackendError(f"{text}\nException raised from f at a.cpp:1\nframe #0")
    assert type(caught.value) is kind
    assert str(caught.value).endswith(text.replace("\n", " "))


def test_when_nccl_aborts_the_worker_that_waited_the_other_is_blamed():
    error = spawning._first_cause([None, None, None], [-signal.SIGABRT, None, -signal.SIGABRT])
    assert str(error).startswith("No answer from worker 1.")
    assert "--collective_timeout" in str(error)
    lost = spawning._Outcome(error=WorkerLost("lost the others"))
    crash = spawning._first_cause([None, lost], [-signal.SIGABRT, 1])
    assert str(crash) == "worker 0 was killed by SIGABRT."


def test_on_a_gpu_convolutions_repeat_for_the_length_of_a_run_and_keep_their_precision():
    cudnn = torch.backends.cudnn
    with repeatable_kernels(torch.device("cuda"), is_exact=False):
        assert (cudnn.deterministic, cudnn.allow_tf32) == (True, True)
    assert (cudnn.deterministic, cudnn.allow_tf32) == (False, True)


@pytest.mark.parametrize(("cards", "devices"), [(1, "000"), (2, "010")])
def test_by_default_workers_share_the_gpus_that_there_are(cards, devices, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: cards)
    assert choose_devices("auto", 3) == [f"cuda:{card}" for card in devices]
    assert choose_backend(choose_devices("auto", 3)) == "gloo"


def test_a_launched_script_that_puts_two_workers_on_one_card_gets_gloo():
    def work(store):
        asked, rank, real = [], dist.get_rank(), dist.init_process_group

        def without_nccl(backend, **options):
            asked.append(backend)
            real("gloo", **options)

        group.leave()
        with (
            patch.object(dist, "init_process_group", without_nccl),
            patch.multiple(
                torch.cuda, device_count=lambda: 2, is_available=lambda: True, set_device=id
            ),
        ):
            group.join_local(store, rank, 2, "cpu:gloo,cuda:nccl", 60)
            join_on("cuda:0,1", 60)
            join_on("cuda:0,0", 60)
        return asked, collectives.all_gather(rank, "the ranks")

    results = in_workers(partial(work, os.path.abspath("store")), 2)
    assert results == [(["cpu:gloo,cuda:nccl", "gloo"], [0, 1])] * 2


def without(lines):
    """Has each Python that a test starts run `lines` first."""
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text(lines)
    return "env", f"PYTHONPATH={os.path.abspath('site')}:{Path(__file__).parents[2]}"


MAC = """
import os, signal, sys, torch.multiprocessing
del signal.sigwaitinfo, signal.sigtimedwait, os.sched_getaffinity, os.fork
del os.sched_getscheduler, os.sched_setscheduler
torch.multiprocessing._prctl_pr_set_pdeathsig = lambda number: None
from alf_ddp.distributed.processes import signals
signals.sys = type("sys", (), vars(sys) | {"platform": "darwin"})
"""


def test_without_what_macos_lacks_workers_train_and_leave_no_orphan():
    flags = gin_flags(
        "ac_cartpole.gin",
        "create_environment.wrappers=[@scope/tests.envs.Appended]",
        "scope/Appended.value=1",
        "create_environment.num_parallel_environments=2",
        "create_environment.slots_per_process=1",
    )
    with Command(*TRAIN, *flags, "--num_workers=2", prefix=without(MAC)) as command:
        command.wait_for_training()
        assert len(psutil.Process(command.process.pid).children(recursive=True)) >= 4
        command.process.kill()
        assert command.finish() == -signal.SIGKILL


def test_gloos_threads_are_scheduled_as_batch_jobs_and_the_workers_own_as_before():
    def policies():
        threads = Path("/proc/self/task").iterdir()
        gloo = [int(each.name) for each in threads if "gloo" in (each / "comm").read_text()]
        return {os.sched_getscheduler(thread) for thread in gloo}, os.sched_getscheduler(0)

    if os.sched_getscheduler(0) != os.SCHED_OTHER:
        pytest.skip("a policy that the user has chosen is left as it is")
    assert in_workers(policies, 2) == [({os.SCHED_BATCH}, os.SCHED_OTHER)] * 2


def test_without_sigwaitinfo_loader_processes_work(monkeypatch):
    from alf_ddp.adaptive import AdaptiveDataIterator

    monkeypatch.delattr(signal, "sigwaitinfo", raising=False)
    with torch.no_grad():
        batches = list(AdaptiveDataIterator(list(range(6)), 3, shuffle=False, loader_processes=1))
    assert torch.cat(batches).tolist() == list(range(6))


def test_windows_gets_one_line():
    prefix = without("import signal, sys; del signal.SIGUSR1; sys.modules['fcntl'] = None")
    with Command(*TRAIN, *gin_flags("ac_cartpole.gin"), prefix=prefix) as command:
        assert command.finish() == 2
    assert (
        command.output == "error: alf_ddp trains on Linux and macOS. On Windows, run it in WSL.\n"
    )


OTHER_TORCH = """
import sys, torch
from alf_ddp import train

# Only while we look for them, since this torch needs them itself.
gone = [(torch, f"_foreach_{x}") for x in ("norm", "lerp_", "copy_", "mul_", "add_")]
gone += [(torch, "_fused_adam_"), (torch._C, "_current_graph_task_id")]
gone += [(torch.distributed.Reducer, name) for name in ("_autograd_hook", "_reset_state")]
gone += [(torch.utils._python_dispatch, "_disable_current_modes")]
kept = [vars(owner)[name] for owner, name in gone]
for each in gone:
    delattr(*each)
import alf_ddp.common.torch_internals
for each, value in zip(gone, kept):
    setattr(*each, value)
sys.exit(train.main(sys.argv[1:]))
"""


def test_a_torch_without_our_private_names_costs_the_fast_paths_and_not_the_run():
    Path("script.py").write_text(OTHER_TORCH)
    settings = "num_iterations=3", "dtype='float64'", "initial_collect_steps=0", "unroll_length=8"
    flags = gin_flags(
        "dqn_cartpole.gin",
        *(f"TrainerConfig.{each}" for each in (*settings, "num_updates_per_train_iter=2")),
    )
    output = run(*torchrun(2), "script.py", *flags, "--root_dir=two")
    assert output.count("warning: torch 2.") == 1
    assert "torch._fused_adam_" in output
    assert "Acting: python" in output
    train_here(flags, "one")
    assert_same_run("two", "one")
