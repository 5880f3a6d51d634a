"""A group of seeds. That each is the run of its seed alone is in `test_manual.py`."""

import os
import re
import signal
from pathlib import Path
from unittest import mock

import pytest

from alf_ddp import InputError, train, train_from_gin
from alf_ddp.distributed.processes import hardware
from alf_ddp.training.reporting.console import GroupProgress
from tests.commands import TRAIN, Command, assert_same_run, gin_flags, metrics

CALLBACK = """
import os, pathlib, time
from alf_ddp.training import Callback

class Trouble(Callback):
    def on_iteration(self, run):
        if run.iteration == 2 and os.path.exists("wait"):
            pathlib.Path(f"waiting-{run.seed}").touch()
            while os.path.exists("wait"):
                time.sleep(0.05)
        if run.iteration == 30 and run.seed == 2 and not run.is_chief:
            raise KeyError("only this seed")
"""


def test_a_group_stops_at_a_signal_resumes_on_more_workers_and_outlives_one_seeds_error():
    Path("trouble.py").write_text(CALLBACK)
    Path("wait").touch()
    settings = "TrainerConfig.num_iterations=30", "TrainerConfig.dtype='float64'"
    settings += "TrainerConfig.unroll_length=2", "TrainerConfig.summary_interval=100"
    flags = gin_flags("ac_cartpole.gin", *settings, "TrainerConfig.callbacks=[@trouble.Trouble()]")
    flags += ["--root_dir=my group", "--parallel_seeds=2"]
    with Command(*TRAIN, *flags, "--seeds=1-3") as command:
        command.wait_until(lambda: len(list(Path().glob("waiting-*"))) == 2)
        command.process.send_signal(signal.SIGTERM)
        command.wait_until(lambda: "2 of 3 seeds at a time" in command.output)
        with pytest.raises(InputError, match="Another run is training"):
            train_from_gin("ac_cartpole.gin", root_dir="my group", seeds=[4])
        os.remove("wait")
        assert command.finish() == 128 + signal.SIGTERM
        assert command.output.count("stopped by SIGTERM") == 2
        assert "with --root_dir 'my group'" in command.output
    assert sorted(path.name for path in Path("my group").glob("s*")) == ["seed-1", "seed-2"]
    stopped_at = metrics("my group/seed-1")[-1]["iteration"]

    with Command(*TRAIN, *flags, "--seeds=2,1", "--num_workers=2") as command:
        assert command.finish() == 1
        assert "seed 1: Finished" in command.output
        _, error = command.output.split("error: ")
        assert error.startswith("seed 2: worker 1 failed in Trouble.on_iteration:\nTraceback")
        assert re.search(r'trouble.py", line 12.*\n.*raise KeyError', error)
    lines = Path("my group/seed-1/metrics.jsonl").read_text().splitlines(keepends=True)
    Path("my group/seed-1/metrics.jsonl").write_text(lines[1])
    train_from_gin("ac_cartpole.gin", [*settings, "TrainerConfig.random_seed=1"], "alone")
    assert stopped_at < 30
    assert_same_run("my group/seed-1", "alone")


def refusal(capsys, *flags):
    assert train.main([*gin_flags("ac_cartpole.gin"), *flags]) == 2
    return capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--seeds=1,x"], "as in 1,2,3 or 1-5"),
        (["--seeds="], "as in 1,2,3 or 1-5"),
        (["--seeds=-1"], "as in 1,2,3 or 1-5"),
        (["--seeds=3-1"], "as in 1,2,3 or 1-5"),
        (["--seeds=1, 2, 1,"], "1 is given twice"),
        (["--seeds=1-99999999999"], "the limit is 1,000"),
        (["--seeds", "1", "2"], "commas and no spaces"),
        (["--parallel_seeds=2"], "without --seeds"),
        (["--seeds=1", "--parallel_seeds=0"], "at least 1"),
        (["--seeds=1,2", "--gin_param=create_environment.env_name='CartPol-v1'"], "CartPole"),
    ],
)
def test_bad_input_is_refused_once_and_leaves_no_folder(capsys, flags, words):
    output = refusal(capsys, *flags, "--root_dir=group")
    assert words in output
    assert len(output.splitlines()) == 1
    assert not Path("group").exists()


def test_a_group_takes_neither_other_settings_nor_a_single_run(capsys):
    settings = {"TrainerConfig.num_iterations": 1, "TrainerConfig.random_seed": 1, "Adam.lr": 0.1}
    train_from_gin("ac_cartpole.gin", settings, "group/seed-1")
    assert "holds a single run" in refusal(capsys, "--seeds=2", "--root_dir=group/seed-1")
    assert "Adam.lr from 0.1" in refusal(capsys, "--seeds=2", "--root_dir=group")
    lines = "TrainerConfig.num_iterations=1", "Adam.lr=0.1", "import tests.training.test_callbacks"
    other = gin_flags("", *lines, "TrainerConfig.callbacks=[@Counting()]")[2:]
    assert "from [] to [Counting" in refusal(capsys, *other, "--seeds=2", "--root_dir=group")
    assert "give --seeds" in refusal(capsys, "--root_dir=group")


@pytest.mark.parametrize(
    ("cores", "gpus", "device", "workers", "at_once", "expected"),
    [
        (4, 0, "auto", 1, None, [[None]] * 4),
        (64, 0, "auto", 1, None, [[None]] * 5),
        (5, 4, "cpu", 2, None, [[None, None]] * 2),
        (1, 0, "auto", 2, None, [[None, None]]),
        (64, 5, "auto", 2, None, [[0, 1], [2, 3]]),
        (2, 4, "cuda", 1, None, [[0], [1]]),
        (64, 4, "cuda:3,1", 1, None, [[3], [1]]),
        (64, 2, "cuda", 1, 3, [[0], [1], [0]]),
        (64, 1, "auto", 2, None, [[0, 0]]),
    ],
)
def test_seeds_run_side_by_side_as_far_as_cores_and_gpus_allow(
    cores, gpus, device, workers, at_once, expected
):
    with (
        mock.patch.object(hardware, "usable_cores", return_value=cores),
        mock.patch("torch.cuda.device_count", return_value=gpus),
    ):
        found = hardware.devices_side_by_side(device, workers, 1, 5, at_once)
    assert found == [["cpu" if x is None else f"cuda:{x}" for x in each] for each in expected]


def test_one_bar_shows_all_seeds_and_a_shared_warning_once(capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "140")
    progress = GroupProgress([1, 2, 3], 100)
    progress.relay(1, ["warning: of the settings", "\x1eprogress [100, 1, 5]"])
    progress.end(1, "Finished.", is_finished=True)
    progress.relay(2, ["warning: of the settings", "own words\x1eprogress [30, 3, 7.5]"])
    progress.relay(3, ["\x1eprogress [20, 1, null]"])
    progress.close()
    output = capsys.readouterr().err
    assert output.count("of the settings") == output.count("seed 2: own words\n") == 1
    assert "| 1/3 seeds, 30 steps/s, 00:05 left, return 7.50" in output


def test_more_seeds_at_once_than_the_memory_holds_are_refused(capsys):
    flags = gin_flags("sac_pendulum.gin", "TrainerConfig.replay_buffer_length=10000000")
    with mock.patch("alf_ddp.training.launch.seeds.usable_memory", return_value=2.2e9):
        assert train.main([*flags, "--seeds=1-3", "--parallel_seeds=3"]) == 2
    assert "Lower parallel_seeds to 2" in capsys.readouterr().err
