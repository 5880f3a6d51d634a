"""What users stored with a release opens whole. `write_release_data.py` wrote the data."""

import json
import re
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

from alf_ddp import compare, export, load_policy
from tests.commands import (
    ROOT,
    assert_same_as_stored,
    episodes,
    execution,
    gin_flags,
    metrics,
    same_pendulum,
    train_here,
)
from tests.releases.write_release_data import float32_draws
from tests.workers import in_workers

STORED = ROOT / "tests/stored"
RUNS = sorted(path.parent for path in STORED.glob("*/*/facts.json"))
EXPORTS = [stored for stored in RUNS if (stored / "policy.onnx").exists()]
SIZES = "batch_sizes.json"


def each(folders):
    ids = [f"{folder.parent.name}-{folder.name}" for folder in folders]
    cases = [pytest.param(x, marks=[same_pendulum] * ("pendulum" in x.name)) for x in folders]
    return pytest.mark.parametrize("stored", cases, ids=ids)


def read(path):
    return json.loads(Path(path).read_text())


def facts(stored):
    return read(stored / "facts.json")


def assert_trains_as_the_release(stored, flags, workers=1, tolerance=1e-9):
    sizes = stored / "unbroken" / SIZES
    if sizes.exists():  # the file that the release wrote is the one to replay
        shutil.copy(sizes, SIZES)
    if workers == 1:
        train_here(flags, "run")
    else:
        in_workers(partial(train_here, flags, "run"), workers)
    assert_same_as_stored("run", stored / "unbroken", tolerance)
    if sizes.exists():
        assert read(Path("run", SIZES)) == read(sizes)


def assert_starts_as_the_release(stored, flags):
    has_its_initial_weights = float32_draws() == facts(stored)["float32_draws"]
    assert_trains_as_the_release(stored, flags, tolerance=1e-9 if has_its_initial_weights else 1e-5)


def assert_resumes(stored, workers):
    shutil.copytree(stored / "run", "run")
    assert_trains_as_the_release(stored, facts(stored)["flags"], workers)
    # Starting again from the beginning would give the same results.
    starts = [(start["workers"], start["iteration"]) for start in read("run/run.json")["starts"]]
    assert starts == [(facts(stored)["workers"], 0), (workers, facts(stored)["iteration"])]
    if stored.parent.name == "bf843a4":  # which had no native code, so its rounding is torch's
        assert "native" not in execution("run").values()


@pytest.mark.parametrize(("release", "runs"), [("bf843a4", 8), ("3e439d5", 9)])
def test_the_data_of_each_release_is_all_found(release, runs):
    assert sum(stored.parent.name == release for stored in RUNS) == runs
    assert STORED / release / "ppo_lstm_cartpole" in EXPORTS


@each(RUNS)
def test_the_same_command_gives_the_run_that_the_release_gave(stored):
    # The upgrade step in the changelog, for the algorithms whose default has changed.
    upgrade = ["--gin_param", "TrainerConfig.weight_init='he'"] * stored.name.startswith(
        ("sac", "td3")
    )
    if "gradient_noise_scale" in metrics(stored / "unbroken")[-1]:  # blocks give another estimate
        upgrade += ["--gin_param", "TrainerConfig.exact_blocks=0"]
    assert_starts_as_the_release(stored, [*facts(stored)["flags"], *upgrade])


@each(RUNS)
def test_a_stored_config_repeats_its_run(stored):
    assert_starts_as_the_release(stored, gin_flags(stored / "run/config.gin"))


@each(RUNS)
def test_a_stored_run_resumes_with_the_same_command_as_if_unbroken(stored):
    assert_resumes(stored, facts(stored)["workers"])


@each([STORED / "bf843a4/td3_pendulum"])
def test_the_config_that_a_resume_writes_still_repeats_the_run(stored):
    assert_resumes(stored, 1)
    Path("run").rename("resumed")
    assert_starts_as_the_release(stored, gin_flags("resumed/config.gin"))


@each([stored for stored in RUNS if facts(stored)["workers"] > 1])
def test_a_run_stored_by_several_workers_resumes_on_one(stored):
    assert_resumes(stored, 1)


@each(RUNS)
def test_a_stored_policy_acts_and_scores_as_it_did(stored):
    policy, then = load_policy(shutil.copytree(stored / "run", "run")), facts(stored)
    assert policy.evaluate(4).returns == pytest.approx(then["greedy_returns"], abs=1e-9)
    sampled = policy.evaluate(4, greedy=False)
    assert sampled.returns == pytest.approx(then["sampled_returns"], abs=1e-9)
    seen = then["observations"]
    is_dict = isinstance(seen, dict)
    actions, _ = policy.act(
        {k: np.array(x) for k, x in seen.items()} if is_dict else np.float32(seen)
    )
    np.testing.assert_allclose(actions, then["actions"], rtol=0, atol=1e-6)  # they are float32


def test_compare_reads_the_workers_steps_and_returns_of_stored_runs(capsys):
    names = [f"{stored.parent.name}-{stored.name}" for stored in RUNS]
    for name, stored in zip(names, RUNS, strict=True):
        shutil.copytree(stored / "run", name)
        shutil.copytree(stored / "unbroken", name, dirs_exist_ok=True)
    assert compare.main(names) == 0
    report = capsys.readouterr().out
    for name, stored in zip(names, RUNS, strict=True):
        workers, steps = facts(stored)["workers"], metrics(name)[-1]["env_steps"]
        average = episodes(name)[:, 2].mean()
        assert re.search(rf"^{name} +1 +{workers} +{steps:,} +{average:,.2f} ", report, re.M)
    assert Path("comparison.png").stat().st_size


def assert_gives_the_stored_outputs(file, stored):
    then = read(stored / "policy.json")
    inputs = {name: np.float32(values) for name, values in then["inputs"].items()}
    outputs = onnxruntime.InferenceSession(file).run(list(then["outputs"]), inputs)
    for (name, expected), actual in zip(then["outputs"].items(), outputs, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5, err_msg=name)


def contract(file):
    """What a program that serves the model relies on."""
    session = onnxruntime.InferenceSession(file)
    return {
        "inputs": [(x.name, x.type, x.shape) for x in session.get_inputs()],
        "outputs": [(x.name, x.type, x.shape) for x in session.get_outputs()],
        "metadata": session.get_modelmeta().custom_metadata_map,
        "opsets": {entry.domain: entry.version for entry in onnx.load(file).opset_import},
    }


@each(EXPORTS)
def test_a_stored_export_gives_the_actions_that_it_gave(stored):
    assert_gives_the_stored_outputs(stored / "policy.onnx", stored)


@each(EXPORTS)
def test_a_new_export_of_a_stored_run_can_take_the_place_of_the_old(stored):
    shutil.copytree(stored / "run", "run")
    assert export.main(["--root_dir=run", "--output=policy.onnx"]) == 0
    assert contract("policy.onnx") == contract(stored / "policy.onnx")
    assert_gives_the_stored_outputs("policy.onnx", stored)
