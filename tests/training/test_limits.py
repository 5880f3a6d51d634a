"""Absurd sizes get a short answer, and no start harms a run folder or runs what lies in it."""

import json
import os
import shutil
import signal
import sys
import tempfile
from functools import partial
from pathlib import Path

import gymnasium
import pytest

from alf_ddp import InputError, Interrupted, compare, load_policy
from alf_ddp.environments import create_environment, current_slot
from tests.commands import Command, assert_same_run, episodes, metrics, train_gin
from tests.toys import Toy, toys, train_briefly
from tests.training.test_resume_settings import contents, dqn
from tests.workers import outcomes

BILLION_VALUES = "\n".join(f"M{n} = [{f'%M{n + 1}, ' * 10}]" for n in range(9)) + "\nM9 = 1"
TOO_MUCH = {
    "create_environment.num_parallel_environments = 1000000000": "the limit is 100,000.",
    "TrainerConfig.unroll_length = 1e9": "unroll_length is 1,000,000,000, and the limit",
    "DqnAlgorithm.n_step = 1000000000": "n_step is 1,000,000,000, and the limit is 10,000",
    "TrainerConfig.mini_batch_size = 1e10": "mini_batch_size is 10,000,000,000, and the limit",
    "TrainerConfig.mini_batch_size = 1e9": "which has 6.0 GB. Lower TrainerConfig.mini_batch_size",
    "TrainerConfig.num_updates_per_train_iter = 1e9": "train_iter is 1,000,000,000, and the limit",
    "TrainerConfig.num_eval_episodes = 1e9": "num_eval_episodes is 1,000,000,000, and the limit",
    "TrainerConfig.replay_buffer_length = 1e12": "Lower TrainerConfig.replay_buffer_length",
    "QNetwork.fc_layer_params = (1000000000,)": "fc_layer_params makes a layer of 4,000,000,000",
    "include 'ac_cartpole.gin'\nTrainerConfig.unroll_length = 1e6\n"
    "create_environment.num_parallel_environments = 10000": "An unroll of 10,000,000,000 steps",
    f"Adam.lr = {'[' * 5000}{']' * 5000}": "deeper than the limit of 50",
    f"Adam.lr = {'[' * 60}{']' * 60}": "Adam.lr nests its lists or macros deeper",
    "A = [%B]\nB = %A\nAdam.lr = %A": "The macros %A -> %B -> %A are defined by each other",
    f"{BILLION_VALUES}\nAdam.lr = %M0": "and the limit is 10,000,000",
    "Adam.lr = 'LONG'": "Adam.lr is 'xxx",
    "Adam.lr = 'LONGER'": "larger than the limit of 10,000,000 bytes",
}

CAPPED = """
import contextlib, io, json, resource, sys, time, gin
from alf_ddp import train
import alf_ddp.settings.gin_run
resource.setrlimit(resource.RLIMIT_AS, (6 * 10**9,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (120,) * 2)
results = []
for number in range(int(sys.argv[1])):
    gin.clear_config()
    with contextlib.redirect_stderr(io.StringIO()) as said:
        status = train.main([f"--gin_file={number}.gin", "--root_dir=run"])
    results.append([status, said.getvalue()])
json.dump(results, open("results.json", "w"))
"""


def test_absurd_sizes_get_one_short_line_under_a_cap_on_memory_and_time():
    for number, text in enumerate(TOO_MUCH):
        text = text.replace("LONGER", "x" * 50_000_000).replace("LONG", "x" * 1_000_000)
        base = "" if text.startswith("include") else "include 'dqn_cartpole.gin'\n"
        Path(f"{number}.gin").write_text(base + text)
    with Command("-c", CAPPED, len(TOO_MUCH)) as command:
        assert command.finish() == 0, command.output
    results = json.loads(Path("results.json").read_text())
    for words, (status, said) in zip(TOO_MUCH.values(), results, strict=True):
        assert (status, said.count("\n"), len(said) < 700) == (2, 1, True), said[:700]
        assert words in said
    assert not Path("run").exists()


def test_a_temporary_folder_that_cannot_be_written_is_named_at_the_start(monkeypatch):
    Path("file").touch()
    monkeypatch.setattr(tempfile, "tempdir", os.path.abspath("file"))
    with pytest.raises(InputError, match=f"{tempfile.tempdir}, which cannot be written.*TMPDIR"):
        train_briefly(toys(), flags={"num_workers": 2})
    assert os.listdir() == ["file"]


def test_a_folder_whose_name_is_not_utf8_is_refused_at_the_start():
    with pytest.raises(InputError, match=r"caf\\udce9 is not UTF-8"):
        train_briefly(toys(), os.fsdecode(b"caf\xe9"))
    assert not os.listdir()


@pytest.mark.parametrize("change", ["QNetwork.activation='tanh'", "TrainerConfig.dtype='float64'"])
def test_a_start_that_trains_nothing_changes_nothing(change):
    def kept():
        return {path: content for path, content in contents().items() if "logs" not in path.parts}

    assert dqn(2) == 0
    before = kept()
    assert dqn(2, change, flags=["--allow_config_change"]) == dqn(1) == 0
    assert kept() == before
    load_policy("run")


def test_a_finished_run_that_has_lost_its_model_gets_it_back():
    first = train_briefly(toys())
    shutil.copytree("run", "whole")
    os.remove("run/model.safetensors")
    assert train_briefly(toys()) == first
    assert_same_run("run", "whole", 0)


def test_a_stored_run_imports_only_what_its_config_names_and_what_that_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    train_gin("run", "ppo_cartpole.gin", "TrainerConfig.num_iterations=1")
    config = Path("run/config.gin")
    config.write_text(f"import named_module\n{config.read_text()}")
    asks = "import importlib.util, its_helper\nimport pydoc\nFOUND = pydoc.locate('stowaway')"
    for name, text in {"named_module": asks, "its_helper": "", "stowaway": "1 / 0"}.items():
        Path(f"run/{name}.py").write_text(text)
    before = list(sys.path), list(sys.meta_path)
    load_policy("run").evaluate(1)
    assert sys.modules.pop("named_module").FOUND is None
    assert sys.modules.pop("its_helper")
    assert (sys.path, sys.meta_path) == before


def test_training_from_a_stored_config_leaves_its_folder_off_the_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    train_gin("run", "ppo_cartpole.gin", "TrainerConfig.num_iterations=1")
    train_gin("again", "run/config.gin")
    assert os.path.abspath("run") not in sys.path


@pytest.mark.parametrize("name", ["episodes.csv", "metrics.jsonl"])
@pytest.mark.parametrize("cut", [1, 2, 5, "into the line before"])
def test_a_table_that_was_cut_loses_the_fragment_and_no_more(name, cut):
    run = partial(
        train_briefly, create_environment("CartPole-v1", 3), unroll_length=30, summary_interval=1
    )
    run()
    path = Path("run", name)
    lines = path.read_text().splitlines(True)
    lost = {1: 0, 2: 1, 5: 1}.get(cut, 2)
    os.truncate(path, path.stat().st_size - (len(lines[-1]) + 3 if lost == 2 else cut))
    run(num_iterations=3)
    now, kept = path.read_text().splitlines(True), len(lines) - lost
    assert now[:kept] == lines[:kept]
    assert (
        episodes("run")[kept - 1, 0] if "csv" in name else metrics("run")[kept]["env_steps"]
    ) > 180
    if lost == 2:
        assert compare.main(["run"]) == 0


class SignalsInEvaluation(gymnasium.Wrapper):
    """Slot 0 sends SIGTERM to its own worker, in the evaluation whose number a file has."""

    def __init__(self, env):
        super().__init__(env)
        slot = current_slot()
        if slot.is_evaluation and slot.number == 0 and (file := Path("countdown")).exists():
            file.write_text(str(left := int(file.read_text()) - 1))
            if not left:
                signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize(("evaluation", "workers"), [(1, 1), (2, 1), (2, 2)])
def test_an_evaluation_that_a_signal_has_cut_is_made_by_the_resumed_run(evaluation, workers):
    recipe = create_environment(None, 4, Toy, wrappers=[SignalsInEvaluation])
    options = {"evaluate": True, "eval_interval": 2, "num_iterations": 4, "dtype": "float64"}
    run = partial(train_briefly, recipe, **options)
    run("whole")
    Path("countdown").write_text(str(evaluation))
    for outcome in outcomes(run, workers):
        assert (type(outcome), outcome.signal_number) == (Interrupted, signal.SIGTERM)
    run()
    assert_same_run("run", "whole")
    assert ["eval/average_return" in row for row in metrics("run")] == [True, True]
    before = metrics("run")
    run()
    assert metrics("run") == before


def test_a_checkpoint_whose_manifest_lacks_files_is_damaged(capsys):
    run = partial(train_briefly, toys(), checkpoint_interval=1, num_checkpoints=3, num_iterations=3)
    run()
    shutil.copytree("run", "whole")
    for path, keeps in zip(
        sorted(Path("run").glob("checkpoints/*/manifest.json"))[1:], ("slots", "none"), strict=True
    ):
        manifest = json.loads(path.read_text())
        manifest["files"] = {k: v for k, v in manifest["files"].items() if keeps in k}
        path.write_text(json.dumps(manifest))
    run()
    assert capsys.readouterr().err.count("does not list all of its files") == 2
    assert_same_run("run", "whole", 0)


def test_exact_and_partitioned_sac_gives_no_warning(capsys):
    settings = "exact_blocks=2", "partition_optimizer=True", "initial_collect_steps=0"
    settings += ("num_iterations=5", "num_updates_per_train_iter=1")
    train_gin("run", "sac_pendulum.gin", *(f"TrainerConfig.{each}" for each in settings))
    assert "warning" not in capsys.readouterr().err


def test_overlap_may_be_turned_on_at_a_resume_and_changes_only_the_rounding():
    train_briefly(toys(), "whole", num_iterations=4, dtype="float64", summary_interval=2)
    train_briefly(toys(), dtype="float64", summary_interval=2)
    train_briefly(
        toys(options={"overlap": True}), num_iterations=4, dtype="float64", summary_interval=2
    )
    assert_same_run("run", "whole")
