"""`evaluate` and `export`. Bad input gets one line, status 2, and no file."""

import shutil
import sys
from pathlib import Path

import pytest

from alf_ddp import evaluate, export
from tests.commands import metrics, run

COMMANDS = [(evaluate, []), (export, ["--output", "policy.onnx"])]


@pytest.fixture
def refusal(capsys, runs):
    shutil.copytree(runs / "mixed", "run")

    def refusal(command, *flags):
        capsys.readouterr()
        before = set(Path().rglob("*"))
        assert command.main(flags) == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert set(Path().rglob("*")) == before
        return line

    return refusal


def test_evaluate_reports_the_mean_with_its_interval_and_the_info_keys(runs):
    output = run("-m", "alf_ddp.evaluate", "--root_dir", runs / "mixed", "--num_episodes", 5)
    last = metrics(runs / "mixed")[-1]
    first, _, third = output.splitlines()
    assert first.startswith(f"Mean return {last['eval/average_return']:.2f} (95% confidence")
    assert third == f"Mean x: {last['eval/info/x']:.4g}"


def test_export_lists_the_inputs_and_outputs(runs):
    output = run("-m", "alf_ddp.export", "--root_dir", runs / "mixed", "--output", "new/p.onnx")
    assert output.splitlines()[:4] == [
        "input  observation.image: uint8 [batch, 8, 8, 3]",
        "input  observation.rest.0: int64 [batch]",
        "input  observation.rest.1: float32 [batch, 2]",
        "output action: float32 [batch, 2]",
    ]
    assert [path.name for path in Path("new").iterdir()] == ["p.onnx"]


@pytest.mark.parametrize(("command", "flags"), COMMANDS)
@pytest.mark.parametrize(
    ("folder", "words"),
    [
        ("rnu", "There is no folder rnu. Did you mean run?"),
        ("run/model.safetensors", "Give run."),
        ("run/checkpoints/000000003", "Give run."),
        ("empty", "empty holds no run"),
        (".", "such as run."),
        ("", "No --root_dir"),
    ],
)
def test_a_missing_or_empty_folder(refusal, command, flags, folder, words):
    Path("empty").mkdir()
    assert words in refusal(command, f"--root_dir={folder}", *flags)


@pytest.mark.parametrize(("command", "flags"), COMMANDS)
@pytest.mark.parametrize(
    ("name", "damage", "words"),
    [
        ("model.safetensors", None, "has no model.safetensors"),
        ("model.safetensors", lambda data: b"", "model.safetensors is damaged"),
        ("model.safetensors", lambda data: data[:-9], "model.safetensors is damaged"),
        ("model.safetensors", lambda data: data[:-999] + b"x" * 999, "checksum is wrong"),
        ("run.json", lambda data: data[:20], "run.json is damaged"),
        ("run.json", lambda data: b"[]", "run.json is damaged"),
        ("run.json", lambda data: b'{"format_version": 99}', "Upgrade alf_ddp"),
        ("config.gin", None, "has no config.gin"),
        ("config.gin", lambda data: b"", "config.gin is damaged"),
        ("config.gin", lambda data: b"\0" + data, "not a text file"),
        ("config.gin", lambda data: data + b"Adam.", "config.gin, line"),
        ("config.gin", lambda data: data.replace(b"(128,", b"(7,"), "do not fit"),
        ("config.gin", lambda data: data.replace(b"relu", b"tanh"), "differ in actor.body"),
    ],
)
def test_a_damaged_folder(refusal, command, flags, name, damage, words):
    path = Path("run", name)
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    assert words in refusal(command, "--root_dir", "run", *flags)


@pytest.mark.parametrize(
    ("command", "flags", "words"),
    [
        (evaluate, "--num_episodes 0", "--num_episodes is 0"),
        (evaluate, "--seed -1", "seed is -1"),
        (evaluate, "--video a.avi", "must end in .mp4 or .webm or .gif"),
        (evaluate, "--video a.mp4", "cannot be drawn"),
        (export, "", "No --output"),
        (export, "--output run/model.safetensors", "must end in .onnx"),
        (export, "--output run/run.json/a.onnx", "cannot be written"),
    ],
)
def test_bad_flags(refusal, command, flags, words):
    assert words in refusal(command, "--root_dir", "run", *flags.split())


@pytest.mark.parametrize(
    ("command", "flag", "module"),
    [(evaluate, "--video=a.mp4", "av"), (export, "--output=a.onnx", "onnxscript")],
)
def test_a_missing_extra_names_its_install_command(refusal, monkeypatch, command, flag, module):
    monkeypatch.setitem(sys.modules, module, None)
    assert module in refusal(command, "--root_dir", "run", flag).partition("pip install")[2]
