"""Runs with native code, and where there can be none."""

import os
import shutil
import time
from functools import partial
from pathlib import Path

import pytest

from alf_ddp.distributed.collectives import rank
from alf_ddp.recording.backends.native import library
from alf_ddp.train import main
from alf_ddp.training.launch import set_up
from tests.commands import NATIVE, assert_same_run, execution, gin_flags, train_here
from tests.training.test_equivalence import FLAGS, REPLAY
from tests.workers import in_workers

FLOAT32 = "--gin_param=TrainerConfig.dtype='float32'"
OFF, ON = (f"--gin_param=TrainerConfig.native={on}" for on in (False, True))
EXACT = "--gin_param=TrainerConfig.exact_blocks=2"
SAVING = [*FLAGS["dqn"], FLOAT32, "--gin_param=TrainerConfig.checkpoint_interval=10"]


def cut_short(flags):
    """Leaves `unbroken`, and `run` as if it had been killed after its first checkpoint."""
    train_here(flags, "run")
    shutil.copytree("run", "unbroken")
    shutil.rmtree("run/checkpoints/000000013")


def test_the_number_of_threads_changes_no_bit():
    sizes = "TrainerConfig.mini_batch_size=256", "TrainerConfig.num_iterations=7"
    flags = [*gin_flags("sac_pendulum.gin", *REPLAY, *sizes), FLOAT32]
    for threads in (1, 3):
        train_here(flags, f"on-{threads}", threads)
    assert execution("on-3") == NATIVE
    assert_same_run("on-3", "on-1", tolerance=0)


@pytest.mark.parametrize(
    ("compiler", "cause"), [("no-such-compiler", "cannot be run"), ("false", "failed")]
)
def test_without_a_compiler_recordings_are_played_and_the_run_says_so(compiler, cause, monkeypatch):
    train_here([*SAVING, OFF], "played")
    monkeypatch.setenv("CC", compiler)
    train_here(SAVING, "run")
    line = f"Acting: recorded. Learning: recorded. Why: the C compiler '{compiler}' {cause}"
    assert line in Path("run/logs/worker-0.log").read_text()
    assert_same_run("run", "played", tolerance=0)


def test_if_one_worker_lacks_a_compiler_none_uses_one():
    def job():
        os.environ["CC"] = ("cc", "no-such-compiler")[rank()]
        train_here([*SAVING, EXACT], "run")

    in_workers(job, 2)
    train_here([*SAVING, EXACT, OFF], "played")
    assert_same_run("run", "played", tolerance=0)


def test_a_worker_may_be_slow_to_build_its_algorithm_and_its_library():
    def job():
        for name in "compiler_lack", "build_algorithm":
            quick = getattr(set_up, name)
            setattr(set_up, name, lambda *args, f=quick: time.sleep(0.5 * rank()) or f(*args))
        train_here([*SAVING, "--gin_param=TrainerConfig.num_iterations=3"], "run")

    in_workers(job, 2, timeout=20)
    assert execution("run") == NATIVE


@pytest.mark.parametrize(("first", "way"), [([], "native"), ([OFF], "recorded")])
def test_a_resume_keeps_the_choice(first, way):
    cut_short([*SAVING, *first])
    train_here(SAVING, "run")
    assert execution("run")["learning"] == way
    assert_same_run("run", "unbroken", tolerance=0)


def test_a_resume_can_be_told_to_change_it():
    cut_short([*SAVING, OFF])
    train_here([*SAVING, ON], "run")
    assert execution("run") == NATIVE


def test_an_exact_run_does_not_go_on_with_other_rounding_unless_told(monkeypatch, capsys):
    cut_short([*SAVING, EXACT])
    monkeypatch.setenv("CC", "no-such-compiler")
    assert main([*SAVING, EXACT, "--root_dir=run", "--device=cpu"]) == 2
    assert "set TrainerConfig.native = False" in capsys.readouterr().err
    train_here([*SAVING, EXACT, OFF], "run")
    assert execution("run")["learning"] == "recorded"


def test_the_library_is_compiled_once_and_again_if_it_is_damaged(tmp_path):
    def load(cache):
        os.environ["XDG_CACHE_HOME"] = str(cache)
        library.library()
        return [(path, path.stat().st_ino) for path in cache.glob("alf_ddp/*")]

    job = partial(load, tmp_path / "a caché")
    first = in_workers(job, 2)  # at the same time
    ((path, _),) = kept = in_workers(job, 1)[0]
    assert kept[0] in first[0] + first[1]
    whole = path.read_bytes()
    for length in (0, len(whole) // 4):  # as after a full disk; loading that would kill a process
        path.write_bytes(whole[:length])
        in_workers(job, 1)
        assert path.stat().st_size == len(whole)
