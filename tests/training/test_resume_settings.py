"""What may change between two starts of a run, and what happens to its folder."""

import json
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import gin
import gymnasium
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from alf_ddp import InputError, load_policy
from alf_ddp.algorithms import ActorCriticAlgorithm, Adam, DqnAlgorithm, Optimizer
from alf_ddp.distributed import stop_vote
from alf_ddp.environments import create_environment
from alf_ddp.train import main
from alf_ddp.training import TrainerConfig, train
from tests.commands import (
    ROOT,
    assert_same_as_stored,
    assert_same_run,
    episodes,
    gin_flags,
    metrics,
    same_pendulum,
    weights,
)
from tests.envs import Counter

BASE = (
    "TrainerConfig.initial_collect_steps=16",
    "TrainerConfig.replay_buffer_length=160",
    "TrainerConfig.num_updates_per_train_iter=1",
    "TrainerConfig.summary_interval=1",
    "QNetwork.fc_layer_params=(8,)",
)


def dqn(iterations, *params, flags=(), folder="run"):
    """The exit status. An iteration is 32 steps."""
    gin.clear_config()
    settings = gin_flags("dqn_cartpole.gin", *BASE, f"TrainerConfig.num_iterations={iterations}")
    settings += [f"--gin_param={param}" for param in params]
    return main(
        [*settings, *flags, f"--root_dir={folder}", "--device=cpu", "--threads_per_worker=1"]
    )


def contents(folder="run"):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_limits_reporting_evaluation_and_saving_may_change_and_a_rate_of_zero_is_stretched(capsys):
    assert dqn(4) == 0
    free = "evaluate=True", "summary_interval=2", "num_checkpoints=1", "partition_optimizer=True"
    assert dqn(8, *(f"TrainerConfig.{each}" for each in free)) == 0
    rates = {row["iteration"]: row["learning_rate"] for row in metrics("run")}
    stretched = {6: (5e-4 + 3.75e-4) / 2, 8: (2.5e-4 + 1.25e-4) / 2}
    assert rates == pytest.approx({1: 1e-3, 2: 7.5e-4, 3: 5e-4, 4: 2.5e-4} | stretched)
    assert "The schedules now end at step 256" in capsys.readouterr().err
    assert "num_iterations = 8" in Path("run/config.gin").read_text()
    assert os.listdir("run/checkpoints") == ["000000008"]
    assert (np.diff([row["seconds"] for row in metrics("run")]) > 0).all()


def test_a_finished_run_is_left_as_it_is(capsys):
    dqn(4)
    shutil.copytree("run", "before")
    assert dqn(4) == dqn(2) == 0
    assert "has reached its limit already" in capsys.readouterr().err
    assert_same_run("run", "before", tolerance=0)
    assert "num_iterations = 4" in Path("run/config.gin").read_text()


def test_any_other_change_is_refused_with_the_difference_and_nothing_is_touched(capsys):
    dqn(2)
    before = contents()
    capsys.readouterr()
    assert dqn(4, "DqnAlgorithm.gamma=0.5", "lr/LinearSchedule.start=0.1") == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "DqnAlgorithm.gamma from 0.99 to 0.5; lr/LinearSchedule.start from 0.001 to 0.1" in line
    assert "--allow_config_change" in line
    assert contents() == before


def test_an_edited_config_gin_counts_as_a_change():
    dqn(2)
    path = Path("run/config.gin")
    path.write_text(path.read_text().replace("gamma = 0.99", "gamma = 0.5"))
    gin.clear_config()
    assert main(["--gin_file=run/config.gin", "--root_dir=run"]) == 2


def test_a_setting_that_an_earlier_version_lacked_is_no_change_at_its_default():
    dqn(2)
    description = json.loads(Path("run/run.json").read_text())
    for name in ("DqnAlgorithm.double_q", "DqnAlgorithm.q_network_ctor", "Adam.betas"):
        description["settings"].pop(name, None)
    Path("run/run.json").write_text(json.dumps(description))
    assert dqn(3, "DqnAlgorithm.double_q=False") == 2
    assert dqn(3) == 0


@pytest.mark.parametrize(
    ("param", "steps", "kept", "words"),
    [
        ("TrainerConfig.replay_buffer_length=80", 352, 10, ""),
        ("TrainerConfig.replay_buffer_length=800", 352, 24, ""),
        ("TrainerConfig.unroll_length=1", 328, 20, ""),
        ("DqnAlgorithm.optimizer=@SGD()", 352, 20, "of another kind"),
        ("create_environment.num_parallel_environments=3", 332, 4, "replay starts empty"),
        ("TrainerConfig.dtype='float64'", 352, 4, "replay starts empty"),
    ],
)
def test_an_allowed_change_keeps_all_that_still_fits(capsys, param, steps, kept, words):
    dqn(10)
    assert dqn(11, param, flags=["--allow_config_change"]) == 0
    assert words in capsys.readouterr().err
    assert metrics("run")[-1]["env_steps"] == steps
    start = json.loads(Path("run/run.json").read_text())["starts"][1]
    assert any(param.partition("=")[0] in change for change in start["changes"])
    old, new = (
        load_file(f"run/checkpoints/0000000{n}/slots-0.safetensors")["slots/2/replay/columns/4"]
        for n in (10, 11)
    )
    assert len(new) == kept
    added = 1 if "unroll" in param else 4
    assert torch.equal(new[: kept - added], old[len(old) - kept + added :])


def test_other_networks_are_refused_even_so_and_the_run_still_loads(capsys):
    dqn(2)
    assert dqn(3, "QNetwork.fc_layer_params=(9,)", flags=["--allow_config_change"]) == 2
    assert "do not fit the algorithm" in capsys.readouterr().err
    assert load_policy("run").algorithm.q.head.in_features == 8


def test_a_drawn_seed_is_kept():
    assert dqn(2, "TrainerConfig.random_seed=None") == dqn(3, "TrainerConfig.random_seed=None") == 0
    assert metrics("run")[-1]["iteration"] == 3


def test_init_from_takes_the_weights_once_and_nothing_else(capsys):
    dqn(3, folder="old")
    flags, frozen = ["--init_from=old"], ("Adam.lr=0", "TrainerConfig.random_seed=1")
    assert dqn(1, "QNetwork.dueling=False", flags=flags) == 2
    assert "leave out --init_from" in capsys.readouterr().err
    assert not Path("run").exists()
    assert dqn(1, *frozen, flags=flags) == 0
    assert torch.equal(weights("run")["q.head.weight"], weights("old")["q.head.weight"])
    assert weights("run")["normalizers.observations.0.count"] == 96 + 32
    assert metrics("run")[-1]["env_steps"] == 32
    shutil.rmtree("old")
    assert dqn(2, *frozen, flags=flags) == 0
    assert dqn(3, *frozen, flags=["--init_from=other"]) == 2


def test_a_run_that_starts_again_from_the_beginning_remembers_init_from():
    dqn(3, folder="old")
    dqn(1, "Adam.lr=0", flags=["--init_from=old"])
    shutil.rmtree("run/checkpoints")
    Path("run/.no-checkpoint-yet").touch()
    assert dqn(1, "Adam.lr=0") == 0
    assert torch.equal(weights("run")["q.head.weight"], weights("old")["q.head.weight"])


class Counting(torch.optim.Optimizer):
    """Keeps its step in its groups, and a setting as an attribute."""

    def __init__(self, parameters, factor=1):
        super().__init__(parameters, {"lr": 0, "k": 0})
        self.factor = factor

    def step(self):
        for group in self.param_groups:
            group["k"] += 1
            for parameter in group["params"]:
                parameter.data -= self.factor * group["lr"] / group["k"] * parameter.grad


class CountingSettings(Optimizer):
    elementwise = True

    def build(self, parameters):
        return Counting(parameters, factor=5)


def test_an_optimizer_of_ones_own_is_partitioned_and_resumed_with_all_that_it_keeps():
    ctor = partial(ActorCriticAlgorithm, optimizer=CountingSettings())
    for folder, limit, on in [("plain", 4, False), ("run", 2, True), ("run", 4, True)]:
        config = TrainerConfig(algorithm_ctor=ctor, num_iterations=limit, partition_optimizer=on)
        train(config, create_environment("CartPole-v1"), folder, device="cpu")
    torch.testing.assert_close(weights("run"), weights("plain"), rtol=0, atol=1e-7)


def test_a_change_inside_what_gin_cannot_name_is_refused_too():
    def run(rate, table):
        ctor = partial(type("Mine", (DqnAlgorithm,), {}), optimizer=Adam(lr=rate))
        recipe = create_environment(None, 2, lambda table: Counter(), {"table": np.array(table)})
        train(TrainerConfig(algorithm_ctor=ctor, num_iterations=1), recipe, "run", device="cpu")

    run(0.1, [1]), run(0.1, [1])
    for changed in [(0.2, [1]), (0.1, [2])]:
        with pytest.raises(InputError, match="holds a run with other settings"):
            run(*changed)


def test_results_without_a_checkpoint_are_not_trained_over(capsys):
    dqn(2)
    shutil.rmtree("run/checkpoints")
    before = contents()
    assert dqn(2) == 2
    assert "no checkpoint to resume from" in capsys.readouterr().err
    assert contents() == before


def test_after_a_damaged_checkpoint_the_run_is_that_of_an_unbroken_one(capsys):
    for folder in ("unbroken", "run"):
        dqn(9, "TrainerConfig.checkpoint_interval=3", folder=folder)
    Path("run/checkpoints/000000009/shared.safetensors").write_bytes(b"")
    assert dqn(9, "TrainerConfig.checkpoint_interval=3") == 0
    assert "warning: The checkpoint run/checkpoints/000000009 is damaged" in capsys.readouterr().err
    assert_same_run("run/checkpoints/000000009/results", "unbroken", tolerance=0)
    assert_same_run("run", "unbroken", tolerance=0)


def test_tables_that_were_saved_again_with_crlf_lose_no_line():
    dqn(9, "Adam.lr=0.1", "DqnAlgorithm.epsilon_greedy=0.5", folder="unbroken")
    dqn(5, "Adam.lr=0.1", "DqnAlgorithm.epsilon_greedy=0.5")
    for path in (Path("run/episodes.csv"), Path("run/metrics.jsonl")):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n").rstrip())
    dqn(9, "Adam.lr=0.1", "DqnAlgorithm.epsilon_greedy=0.5")
    assert_same_run("run", "unbroken", tolerance=0)


def test_by_default_the_clock_decides_when_to_save(monkeypatch):
    monkeypatch.setattr(stop_vote, "SAVE_SECONDS", 0)
    dqn(3)
    assert sorted(os.listdir("run/checkpoints")) == ["000000002", "000000003"]


class Unrepeatable(gymnasium.ObservationWrapper):
    def observation(self, observation):
        return observation + np.random.default_rng().random(1, np.float32)


def test_episodes_that_do_not_repeat_start_again_and_are_not_reported(capsys):
    recipe = create_environment(None, 2, Counter, {"length": 5}, [Unrepeatable])
    for limit in (1, 2):
        config = TrainerConfig(algorithm_ctor=DqnAlgorithm, num_iterations=limit)
        train(config, recipe, "run", device="cpu")
    assert capsys.readouterr().err.count("2 of 2 open episodes could not be brought back") == 1
    assert episodes("run")[::2].tolist() == [[10, 0, 25, 5], [26, 0, 25, 5]]
    saved = load_file("run/checkpoints/000000002/slots-0.safetensors")
    positions, done = (saved[f"slots/0/replay/columns/{column}"] for column in (0, 3))
    assert torch.nonzero(done)[:, 0].tolist() == [4, 7, 12]
    counts = saved["slots/0/replay/frames/leaves/0"][positions, 0].floor()
    assert counts[7:9].tolist() == [[2, 3], [0, 1]]


class Lives(gymnasium.Wrapper):
    """Ends an episode every second step, and resets only when the game is over."""

    over = True

    def reset(self, **arguments):
        if self.over:
            self.seen, _ = self.env.reset(**arguments)
        return self.seen, {}

    def step(self, action):
        self.seen, reward, _, self.over, info = self.env.step(action)
        return self.seen, reward, self.seen[0] % 2 == 0, self.over, info


def test_a_game_of_several_episodes_comes_back_whole(capsys):
    recipe = create_environment(None, 2, Counter, {"length": 13}, [Lives])
    for limit in (1, 2):
        config = TrainerConfig(algorithm_ctor=ActorCriticAlgorithm, num_iterations=limit)
        train(config, recipe, "run", device="cpu")
    assert "warning" not in capsys.readouterr().err
    assert episodes("run").tolist() == [[26, 0, 65, 13], [26, 1, 65, 13]]


def test_an_optimizer_that_cannot_be_partitioned_is_refused_at_the_start():
    class Factored(Optimizer):
        def build(self, parameters):
            return torch.optim.Adafactor(parameters)

    ctor = partial(ActorCriticAlgorithm, optimizer=Factored())
    config = TrainerConfig(algorithm_ctor=ctor, partition_optimizer=True)
    with pytest.raises(InputError, match="Adafactor cannot be partitioned"):
        train(config, create_environment("CartPole-v1"), "run")
    assert not Path("run").exists()


def test_a_really_full_disk_ends_the_run_in_one_line_and_it_resumes_elsewhere():
    Path("disk").mkdir()
    mount = "mount -t tmpfs -o size=1200k none disk"
    if subprocess.run(["sh", "-c", f"unshare -rm {mount}"], capture_output=True).returncode:
        pytest.skip("a small disk cannot be mounted here: it takes a mount namespace")
    params = "QNetwork.fc_layer_params=(128, 128)", "TrainerConfig.checkpoint_interval=2"
    params += ("TrainerConfig.num_checkpoints=99",)
    flags = gin_flags("dqn_cartpole.gin", *BASE, "TrainerConfig.num_iterations=12", *params)
    command = [sys.executable, "-m", "alf_ddp.train", *flags, "--root_dir=disk/run"]
    script = f'{mount} && "$@" --device=cpu --threads_per_worker=1; echo $?; cp -r disk/run run'
    result = subprocess.run(
        ["unshare", "-rm", "sh", "-c", script, "sh", *command], capture_output=True, text=True
    )
    assert result.stdout == "1\n"
    assert "Traceback" not in result.stderr
    assert "No space left on device" in result.stderr.splitlines()[-1]
    assert os.listdir("run/checkpoints")
    assert dqn(12, *params) == dqn(12, *params, folder="unbroken") == 0
    assert_same_run("run", "unbroken", tolerance=0)


@same_pendulum
def test_a_run_stored_in_format_1_resumes_and_loads():
    """Made by 2 workers with a partitioned optimizer, and stopped after iteration 4 of 8."""
    stored = ROOT / "tests/stored/format-1"
    shutil.copytree(stored / "run", "run")
    assert load_policy("run").act(np.zeros(3))[0].shape == (1,)
    flags = gin_flags("run/config.gin", "TrainerConfig.num_iterations=8")
    assert main([*flags, "--root_dir=run", "--device=cpu"]) == 0
    assert_same_as_stored("run", stored / "unbroken")
