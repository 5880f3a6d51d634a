import json
import logging
import re
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from alf_ddp import TrainingError
from alf_ddp.algorithms import ActorCriticAlgorithm, Adam, CosineSchedule
from alf_ddp.environments import create_environment
from alf_ddp.networks import ValueNetwork
from alf_ddp.train import main
from alf_ddp.training import TrainerConfig, train
from tests.commands import assert_same_run, episodes, gin_flags, metrics, train_gin, weights
from tests.envs import Counter

SHORT = "TrainerConfig.num_iterations=3"


def train_counter(**settings):
    config = TrainerConfig(algorithm_ctor=ActorCriticAlgorithm, unroll_length=2, **settings)
    return train(config, create_environment(None, 2, Counter), "run", device="cpu")


def test_folder_holds_what_the_format_says():
    result = train_counter(
        num_iterations=3, summary_interval=2, random_seed=7, summarize_grads_and_vars=True
    )
    assert (result.iterations, result.env_steps, result.average_return) == (3, 12, 15)
    assert Path("run/episodes.csv").read_text().splitlines() == [
        "env_steps,env_index,return,length",
        *("6,0,15.0,3", "6,1,15.0,3", "12,0,15.0,3", "12,1,15.0,3"),
    ]
    first, last = metrics("run")
    assert (first["iteration"], first["env_steps"], first["average_return"]) == (2, 8, 15)
    assert (last["iteration"], last["env_steps"]) == (3, 12)
    assert 0 < first["seconds"] < last["seconds"]
    assert last["loss"] == pytest.approx(last["loss/policy"] + last["loss/value"] / 2)

    description = json.loads(Path("run/run.json").read_text())
    assert (description["format_version"], description["seed"]) == (1, 7)
    assert description["starts"][0]["devices"] == ["cpu"]
    fresh = ActorCriticAlgorithm(Counter.observation_space, Counter().action_space)
    assert weights("run").keys() == fresh.state_dict().keys()

    board = EventAccumulator("run/tensorboard").Reload()
    for tag, steps in {"Metrics": [2, 3], "Metrics_vs_EnvironmentSteps": [8, 12]}.items():
        points = board.Scalars(f"{tag}/AverageReturn")
        assert [(point.step, point.value) for point in points] == [(step, 15) for step in steps]
    assert "summarize_grads/critic.head.weight" in board.Tags()["histograms"]


@pytest.mark.parametrize(
    ("iterations", "steps", "expected"), [(0, 9, 3), (0, 8, 2), (2, 100, 2), (100, 4, 1)]
)
def test_the_first_limit_ends_the_run_with_one_last_summary(iterations, steps, expected):
    train_counter(num_iterations=iterations, num_env_steps=steps, summary_interval=1)
    assert [row["iteration"] for row in metrics("run")] == list(range(1, expected + 1))


def test_config_gin_repeats_a_run_whose_seed_was_drawn():
    train_gin("first", "ac_cartpole.gin", SHORT, "TrainerConfig.random_seed=None")
    train_gin("again", "first/config.gin")
    assert_same_run("again", "first", tolerance=0)
    assert Path("again/config.gin").read_text() == Path("first/config.gin").read_text()


def test_config_gin_repeats_a_run_made_in_python():
    algorithm = partial(
        ActorCriticAlgorithm,
        value_network_ctor=partial(ValueNetwork, fc_layer_params=(5,)),
        optimizer=Adam(lr=CosineSchedule(np.float64(0.01))),
    )
    config = TrainerConfig(algorithm_ctor=algorithm, num_iterations=4, random_seed=np.int64(3))
    train(config, create_environment("CartPole-v1", 5), "first", device="cpu", threads_per_worker=1)
    train_gin("again", "first/config.gin")
    assert_same_run("again", "first", tolerance=0)


TEXT = f"# Réglages\ninclude 'ac_cartpole.gin'\ninclude 'près.gin'  # à côté\n{SHORT}"


@pytest.mark.parametrize(
    "content",
    [
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.encode("cp1252"),
    ],
    ids=["crlf", "byte_order_mark", "utf16", "cp1252"],
)
def test_a_file_as_people_save_it_trains_like_a_clean_one(content):
    folder = Path("mes expériences")
    folder.mkdir()
    (folder / "essai 1.gin").write_bytes(content)
    (folder / "près.gin").write_bytes("Adam.lr = \\\r\n  0.01\r\n".encode("utf-8-sig"))
    train_gin("résultats 1", folder / "essai 1.gin")
    train_gin("clean", "ac_cartpole.gin", SHORT, "Adam.lr=0.01")
    assert_same_run("résultats 1", "clean", tolerance=0)


def test_a_file_may_include_the_bundled_one_of_its_own_name():
    Path("ac_cartpole.gin").write_text(f"include 'ac_cartpole.gin'\n{SHORT}")
    train_gin("run", "ac_cartpole.gin")
    assert metrics("run")[-1]["env_steps"] == 3 * 16 * 16


def test_an_unread_setting_is_fine_at_its_default():
    train_gin("run", "ac_cartpole.gin", SHORT, "RMSprop.alpha=0.99")
    assert "RMSprop" not in Path("run/config.gin").read_text()


def test_wrappers_take_their_settings_in_subprocesses():
    params = "create_environment.wrappers=[@TimeLimit]", "TimeLimit.max_episode_steps=4"
    train_gin("run", "ac_cartpole.gin", SHORT, *params, "create_environment.slots_per_process=8")
    assert set(episodes("run")[:, 3]) == {4}
    assert "TimeLimit.max_episode_steps = 4" in Path("run/config.gin").read_text()


class Broken(Counter):
    stepped = False

    def step(self, action):
        self.stepped = True
        raise ValueError("the cause")

    def close(self):
        if self.stepped:
            raise ValueError("a consequence")


def test_a_run_that_fails_at_once_shows_the_cause_and_frees_its_folder():
    config = TrainerConfig(algorithm_ctor=ActorCriticAlgorithm)
    with pytest.raises(TrainingError, match="the cause"):
        train(config, create_environment(None, 2, Broken), "run")
    train_counter(num_iterations=3)
    assert len(episodes("run")) == 4


def test_runs_without_root_dir_get_folders_of_their_own():
    for _ in range(2):
        assert main(gin_flags("ac_cartpole.gin", SHORT)) == 0
    assert len(list(Path("runs").glob("ac_cartpole-*/model.safetensors"))) == 2


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_is_a_bar_on_a_terminal_and_lines_elsewhere(capsys, monkeypatch, terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    monkeypatch.setenv("COLUMNS", "120")
    handlers = list(logging.getLogger().handlers)
    train_counter(num_iterations=3)
    output = capsys.readouterr().err
    assert re.search(r"/12 steps, [\d,]+ steps/s, 00:0\d left", output)
    assert "return 15.00" in output
    assert ("\r" in output) == ("100%|" in output) == terminal
    assert logging.getLogger().handlers == handlers


def test_a_misspelt_info_key_is_reported_even_in_a_short_run(capsys):
    config = TrainerConfig(algorithm_ctor=ActorCriticAlgorithm, num_iterations=1)
    train(config, create_environment(None, 2, Counter, info_keys=["count", "cuont"]), device="cpu")
    assert capsys.readouterr().err.count("info_keys has 'cuont', which") == 1
