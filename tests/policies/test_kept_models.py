"""The best model, and those of checkpoints. The oracle is a run that ends there."""

import shutil
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from safetensors.torch import load_file

from alf_ddp import InputError, evaluate, export, load_policy, train_from_gin
from tests.commands import metrics, weights
from tests.training.test_resume import kill

SETTINGS = {
    "Adam.lr": 0.02,
    "TrainerConfig.unroll_length": 8,
    "TrainerConfig.mini_batch_size": 64,
    "TrainerConfig.num_updates_per_train_iter": 1,
    "TrainerConfig.record_steps": False,
    "TrainerConfig.evaluate": True,
    "TrainerConfig.eval_interval": 1,
    "TrainerConfig.num_eval_episodes": 2,
    "TrainerConfig.checkpoint_interval": 3,
    "TrainerConfig.num_checkpoints": 3,
}


def go(folder, iterations=8, *lines):
    settings = SETTINGS | {"TrainerConfig.num_iterations": iterations}
    lines = [*(f"{name} = {value}" for name, value in settings.items()), *lines]
    return train_from_gin("ppo_cartpole.gin", lines, folder, device="cpu", threads_per_worker=1)


def scores(folder):
    return [row["eval/average_return"] for row in metrics(folder)]


def assert_has_weights_of(policy, folder):
    torch.testing.assert_close(dict(policy.algorithm.state_dict()), weights(folder), rtol=0, atol=0)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = go(tmp_path_factory.mktemp("kept")).root_dir
    assert 0 < np.argmax(scores(folder)) < 7
    return folder


def test_the_best_model_is_that_of_the_first_highest_evaluation(run, capsys):
    go("short", int(np.argmax(scores(run))) + 1)
    assert_has_weights_of(load_policy(run, checkpoint="best"), "short")
    assert evaluate.main([f"--root_dir={run}", "--checkpoint=best", "--num_episodes=2"]) == 0
    assert f"Mean return {max(scores(run)):.2f}" in capsys.readouterr().out


def test_a_checkpoint_is_chosen_by_its_iteration(run):
    short = go("short", 3)
    assert_has_weights_of(load_policy(run, checkpoint=3), "short")
    assert_has_weights_of(load_policy(run, checkpoint="000000008"), run)
    assert export.main([f"--root_dir={run}", "--checkpoint=3", "--output=3.onnx"]) == 0
    observations = np.random.default_rng(0).normal(size=(200, 4)).astype(np.float32)
    (actions,) = onnxruntime.InferenceSession("3.onnx").run(None, {"observation": observations})
    assert (actions == short.policy.act(observations)[0]).all()
    assert (actions != load_policy(run).act(observations)[0]).any()


def test_a_checkpoint_brings_the_statistics_that_its_wrappers_had():
    go("run", 6, "create_environment.wrappers = [@NormalizeObservation]")
    assert load_policy("run", checkpoint=3).evaluate(2).mean == scores("run")[2]
    stored = [load_policy("run", checkpoint=n)._run.wrapper_state for n in (3, 6, "latest")]
    assert str(stored[0]) != str(stored[1]) == str(stored[2])


def test_a_resume_takes_back_a_best_model_from_after_its_checkpoint(run):
    best = int(np.argmax(scores(run))) + 1
    every = f"TrainerConfig.checkpoint_interval = {best - 1}"
    kill(partial(go, "run", 8, every), 1, iteration=best + 1)
    Path("run/model.safetensors").unlink()  # so that a start has something to do
    go("run", best - 1, every)
    assert load_policy("run", checkpoint="best").evaluate(2).mean == max(scores(run)[: best - 1])
    go("run", 8)
    ours, theirs = (load_file(Path(each, "best_model.safetensors")) for each in ("run", run))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("choice", "words"),
    [
        (4, "Choose from latest, best, 3, 6, 8"),
        ("bset", "Did you mean best"),
        (True, "must be best, latest"),
        (6, "checksum of shared.safetensors"),
        ("best", "Let the run evaluate"),
    ],
)
def test_a_model_that_is_not_there_is_refused(run, choice, words):
    shutil.copytree(run, "run")
    Path("run/best_model.safetensors").unlink()
    with Path("run/checkpoints/000000006/shared.safetensors").open("ab") as file:
        file.write(b" ")
    with pytest.raises(InputError, match=words):
        load_policy("run", checkpoint=choice)


def test_predict_restarts_the_rows_that_begin_an_episode(runs):
    policy = load_policy(runs / "gru-float64")
    observations = np.random.default_rng(0).normal(size=(2, 3)).astype(np.float32)
    fresh, state = policy.act(observations)
    later, _ = policy.act(observations, state)
    mixed, _ = policy.predict(observations, state, np.array([True, False]), deterministic=True)
    assert (fresh != later).all()
    assert mixed.tolist() == [fresh[0].tolist(), later[1].tolist()]
    sampled, _ = policy.predict(observations[0])
    assert sampled.shape == (1,)
    assert sampled != fresh[0]
