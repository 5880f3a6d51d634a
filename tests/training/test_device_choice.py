"""Which device a run takes, and with which precision."""

import json
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from alf_ddp import InputError
from alf_ddp.distributed.processes.group import agree_on_backend
from alf_ddp.distributed.processes.hardware import get_tf32, set_tf32
from alf_ddp.environments import TensorPendulum, create_environment
from alf_ddp.environments.global_state import GlobalState
from alf_ddp.training import Callback
from tests import robots
from tests.commands import assert_same_run
from tests.simulated_device import DEVICE, simulated_device
from tests.toys import convolutional, pixels, toys, train_briefly
from tests.workers import in_workers, outcomes

NCCL = "cpu:gloo,cuda:nccl"
AUTO = {"device": "auto"}
IMAGES = partial(train_briefly, toys(pixels(1, 4, 4)), ctor=convolutional(), dtype="float64")


def devices(folder="run"):
    return json.loads(Path(folder, "run.json").read_text())["starts"][-1]["devices"]


def log(folder="run"):
    return Path(folder, "logs/worker-0.log").read_text()


@pytest.fixture
def old_driver(monkeypatch):
    def is_available():
        text = "CUDA initialization: The NVIDIA driver on your system is too old. Please update it."
        warnings.warn(text, stacklevel=1)
        return False

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", is_available)


@pytest.mark.usefixtures("old_driver")
@pytest.mark.filterwarnings("ignore:CUDA initialization")
def test_with_a_driver_that_is_too_old_auto_takes_the_cpu_and_cuda_is_refused():
    with pytest.raises(InputError, match=r"too old\). .* or use --device cpu"):
        IMAGES(flags={"device": "cuda"})
    assert not Path("run").exists()
    IMAGES(flags=AUTO)
    assert devices() == ["cpu"]
    assert "leaves the GPU unused, since torch cannot use it (" in log()


@pytest.mark.parametrize(
    ("run", "expected"),
    [
        (partial(train_briefly, toys()), "cpu"),
        (partial(train_briefly, create_environment(None, 4, TensorPendulum, batched=True)), "cpu"),
        (
            partial(train_briefly, create_environment(None, 2, robots.MjlabLike, batched=True)),
            DEVICE,
        ),
        (IMAGES, DEVICE),
    ],
    ids=["small", "small-tensors", "simulator", "convolutions"],
)
def test_auto_takes_the_gpu_only_where_that_pays(run, expected):
    with simulated_device():
        run(flags=AUTO)
    assert devices() == [str(expected)]
    assert ("quicker on the CPU" in log()) == (expected == "cpu")


def test_a_small_run_that_began_on_the_gpu_stays_there():
    with simulated_device():
        train_briefly(toys(), flags={"device": "cuda"})
        train_briefly(toys(), flags=AUTO, num_iterations=3)
    assert devices() == [str(DEVICE)]


@pytest.mark.parametrize(
    ("wanted", "agreed"), [([NCCL, NCCL], NCCL), ([NCCL, "gloo", NCCL], "gloo")]
)
def test_hosts_agree_on_one_back_end(wanted, agreed):
    store, size = dist.HashStore(), len(wanted)
    with ThreadPoolExecutor(size) as pool:
        found = pool.map(
            lambda rank: agree_on_backend(store, rank, size, wanted[rank]), range(size)
        )
        assert list(found) == [agreed] * size


def test_if_one_host_has_no_gpu_auto_takes_the_cpu_on_all():
    def run(folder, device):
        if dist.get_rank() == 1:
            return IMAGES(folder, flags=AUTO).env_steps
        with simulated_device():
            return IMAGES(folder, flags={"device": device}).env_steps

    IMAGES("alone")
    in_workers(partial(run, "run", "auto"), 2)
    assert devices() == ["cpu", "cpu"]
    assert "since another host of the job has none" in log()
    assert_same_run("run", "alone", tolerance=1e-12)
    for error in outcomes(partial(run, "mixed", "cuda"), 2):
        assert "Give every host the same --device" in str(error)


class Precisions(Callback):
    def on_iteration(self, run):
        backends = torch.backends
        self.seen = backends.cuda.matmul.fp32_precision, backends.cudnn.conv.fp32_precision


@pytest.fixture
def _tf32_kept():
    before = get_tf32()
    yield
    set_tf32(before)


@pytest.mark.usefixtures("_tf32_kept")
@pytest.mark.parametrize(
    ("choose", "setting", "seen"),
    [
        (lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True), None, ("tf32", "tf32")),
        (
            lambda: setattr(torch.backends.cudnn.conv, "fp32_precision", "ieee"),
            None,
            ("none", "ieee"),
        ),
        (
            lambda: setattr(torch.backends.cudnn.conv, "fp32_precision", "ieee"),
            True,
            ("tf32", "tf32"),
        ),
        (lambda: torch.set_float32_matmul_precision("high"), False, ("ieee", "ieee")),
    ],
)
def test_the_users_choice_of_tf32_holds_unless_the_setting_overrides_it(choose, setting, seen):
    at_first = get_tf32()
    choose()
    chosen, sent = get_tf32(), GlobalState.capture()
    train_briefly(toys(), tf32=setting, callbacks=[callback := Precisions()])
    assert callback.seen == seen
    assert get_tf32() == chosen
    set_tf32(at_first)
    sent.restore()  # as in a new worker
    assert get_tf32() == chosen != at_first
