"""One script alone, under our launcher and under torchrun."""

import os
import re
import signal
from pathlib import Path

import pytest

from alf_ddp import launch
from tests.commands import ROOT, Command, run, torchrun

LAUNCH = ("-m", "alf_ddp.launch")

SCRIPT = """
import os, sys, time
from tests.adaptive.loops import *

model = AdaptiveDataParallel(*(parts := regression()), root_dir="run", checkpoint_interval=3)
print("starts at", model.steps, "with", sys.argv[1:], flush=True)
for batch in AdaptiveDataIterator(rows(), 8, repeat=True, loader_processes=1):
    learn(model, *parts[1:], *batch[:2])
    if model.steps == 4 and model.rank == 1 and not os.path.exists("failed"):
        open("failed", "w").close()
        raise ValueError("a bad sample")
    if model.steps == 9:
        print("training", flush=True)
    time.sleep(0.01)
"""


def test_the_language_model_goes_on_alone_and_under_torchrun_to_the_same_perplexity():
    text = "".join(f"{n} times {n} is {n * n}, ça va.\r\n" for n in range(300))
    Path("my text.txt").write_bytes(text.encode("utf-8-sig"))
    script = ROOT / "examples/language_model.py", "my text.txt", "--width=32", "--lr=0.02"
    script += ("--batch_size=5", "--bptt_len=16")
    alone = run(*script, "--root_dir=alone", "--epochs=2")
    run(*script, "--root_dir=run", "--epochs=1")
    together = run(*torchrun(2), *script, "--root_dir=run", "--epochs=2")
    assert "epoch 1" not in together
    first, second = (
        float(re.findall(r"epoch 2.* ([\d.]+) training", output)[0]) for output in (alone, together)
    )
    assert first == pytest.approx(second, rel=0.01)
    assert first < 2.5  # of 23 characters


def test_the_launcher_restarts_a_failed_script_and_a_signal_to_all_saves_it():
    Path("script.py").write_text(SCRIPT)
    flags = "--num_workers", 2, "--max_restarts=1"
    with Command(*LAUNCH, *flags, "script.py", "--help", "a b") as command:
        command.wait_until(lambda: "training" in command.output or command.process.poll())
        os.killpg(command.process.pid, signal.SIGTERM)  # the loader processes get it too
        assert command.finish() == 128 + signal.SIGTERM, command.output
    assert "worker 1 failed: ValueError: a bad sample (script.py, line 11)" in command.output
    assert "starts at 3 with ['--help', 'a b']" in command.output
    assert "The run was stopped by SIGTERM" in command.output
    assert "Traceback" not in command.output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "No script"),
        (["--num_workers=2", "scirpt.py"], "Did you mean script.py?"),
        (["--num_workers", "0", "script.py"], "--num_workers is 0"),
        (["--workers=2", "script.py"], "Did you mean --num_workers"),
    ],
)
def test_bad_input_is_named(arguments, message, capsys):
    Path("script.py").touch()
    assert launch.main(arguments) == 2
    assert message in capsys.readouterr().err
