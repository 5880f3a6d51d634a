"""Bad input gets one line with the cause and the remedy, status 2, and no run folder."""

import sys
from pathlib import Path

import pytest
import torch

from alf_ddp.train import main
from tests.commands import gin_flags

BASE = gin_flags("ac_cartpole.gin", "TrainerConfig.num_iterations=1")


@pytest.fixture
def refusal(capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)

    def refusal(*flags):
        before = set(Path().rglob("*"))
        assert main(flags) == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert line.startswith("error: ")
        assert set(Path().rglob("*")) == before
        return line

    return refusal


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--num_worker 2", "no flag --num_worker. Did you mean --num_workers"),
        ("--num_workers two", "--num_workers=two: not a number"),
        ("--num_workers 0", "num_workers is 0; it must be a whole number, at least 1"),
        ("--num_workers 17", "17 workers for 16 environments"),
        ("--threads_per_worker -1", "threads_per_worker is -1"),
        ("--collective_timeout 0", "above 0"),
        ("--device cdua", "Did you mean cuda"),
        ("--device cuda --num_workers 2", "2 workers need a GPU each, but --device cuda has 0"),
        ("--distributed multi-gpu", "0 GPUs"),
        ("--distributed none --num_workers 2", "only one of them"),
        ("--distributed many", "none|multi-gpu"),
        ("--gin_file ac_brekout.gin", "Did you mean ac_breakout.gin"),
        ("--gin_file .", "There is no gin file"),
        ("--root_dir=", "root_dir is empty"),
        ("stray", "'stray' follows no flag"),
    ],
)
def test_bad_flags(refusal, flags, words):
    assert words in refusal(*BASE, *flags.split())


def test_no_gin_file(refusal):
    assert "Try --gin_file ac_cartpole.gin" in refusal()


@pytest.mark.parametrize(
    ("param", "words"),
    [
        ("TrainerConfg.unroll_length=4", "gin knows no TrainerConfg. Did you mean TrainerConfig"),
        ("TrainerConfig.unrol_length=4", "no setting 'unrol_length'. Did you mean unroll_length"),
        ("TrainerConfig.algorithm_ctor=@ActorCritic", "ActorCriticAlgorithm"),
        ("TrainerConfig.algorithm_ctor='ActorCriticAlgorithm'", "@Name"),
        ("TrainerConfig.algorithm_ctor=None", "No algorithm is chosen"),
        (
            "TrainerConfig.unroll_length=0",
            "unroll_length is 0; it must be a whole number, at least 1",
        ),
        ("TrainerConfig.num_env_steps=-5", "num_env_steps is -5"),
        ("TrainerConfig.dtype='half'", "'float32' or 'float64'"),
        ("TrainerConfig.dtype=float64", "the value cannot be read. A setting"),
        ("TrainerConfig.mini_batch_size=32", "back to the default: TrainerConfig.mini_batch_size"),
        ("TrainerConfig.unroll_length=%LENGTH", "the macro %LENGTH is not defined"),
        ("create_environment.env_name='CartPol-v1'", "Did you mean CartPole-v1"),
        ("create_environment.env_name='nowhere:Thing-v0'", "importing 'nowhere' failed"),
        ("create_environment.env_name='tests.envs:Words-v0'", "cannot use Text"),
        ("create_environment.num_parallel_environments=-1", "environments is -1"),
        ("create_environment.env_kwargs={'mass': 2}", "unexpected keyword argument 'mass'"),
        ("create_environment.info_keys='success'", "must be a list"),
        ("ActorCriticAlgorithm.gamma=1.5", "from 0 to 1"),
        ("ActorCriticAlgorithm.optimizer=@Adam", "with parentheses"),
        ("ActorCriticLoss.use_gae='False'", "True or False"),
        ("Adam.lr='1e-3'", "Adam.lr is '1e-3'; it must be a number"),
        ("Adam.lr=@LinearSchedule", "with parentheses"),
        ("ValueNetwork.activation='rleu'", "Did you mean relu"),
        ("ValueNetwork.fc_layer_params=(64, 0)", "sizes of at least 1"),
        ("ValueNetwork.fc_layer_params=(64,", "is not closed"),
        ("RMSprop.lr=0.1", "RMSprop.lr is set, but this run never reads it"),
        ("critic/Adam.lr=0.1", "critic/Adam.lr is set, but this run never reads it"),
        ("EncodingNetwork.fc_layer_params=(8,)", "never reads it"),
        ("num_env_steps=5", "Did you mean TrainerConfig.num_env_steps"),
        ("SPARE=5", "nothing uses the macro SPARE"),
        ("import nowhere", "importing nowhere failed"),
    ],
)
def test_bad_settings(refusal, param, words):
    line = refusal(*BASE, "--gin_param", param, "--num_workers", "2")
    assert words in line
    assert line.count("--gin_param") <= 1  # the place of the mistake is not repeated


@pytest.mark.parametrize(
    ("param", "words"),
    [
        ("create_environment.env_kwargs={'frame_skip': 2}", "Did you mean frameskip"),
        ("create_environment.env_kwargs={'frameskip': 0}", "frameskip is 0"),
        ("create_environment.wrappers=[@FlattenObservation]", "@load_gymnasium"),
    ],
)
def test_bad_atari_settings(refusal, param, words):
    assert words in refusal(*gin_flags("ac_breakout.gin", param))


@pytest.mark.parametrize(
    ("file", "param", "words"),
    [
        (
            "dqn_cartpole",
            "create_environment.env_name='Pendulum-v1'",
            "SacAlgorithm or Td3Algorithm",
        ),
        ("td3_pendulum", "create_environment.env_name='CartPole-v1'", "DqnAlgorithm or PPO"),
        (
            "sac_pendulum",
            "create_environment.env_name='tests.envs:Dials-v0'",
            "Use ActorCriticAlgorithm or PPOAlgorithm.",
        ),
        ("sac_pendulum", "SacAlgorithm.target_entropy=1", "at most 0.69"),
        ("sac_pendulum", "SacAlgorithm.actor_optimizer=@Adam", "with parentheses"),
        ("sac_pendulum", "QNetwork.dueling=True", "never reads it"),
        ("td3_pendulum", "ActorDistributionNetwork.initial_std=0.2", "exploration_noise"),
        ("td3_pendulum", "Td3Algorithm.target_update_tau=0", "above 0"),
        ("ppo_cartpole", "ActorDistributionNetwork.initial_std=0.2", "only to continuous"),
        ("ppo_cartpole", "TrainerConfig.replay_buffer_length=1e4", "PPOAlgorithm never reads"),
        ("ppo_cartpole", "TrainerConfig.mini_batch_length=7", "does not divide"),
        ("ppo_cartpole", "TrainerConfig.mini_batch_size=0", "mini_batch_size is 0"),
        ("ppo_lstm_cartpole", "EncodingNetwork.gru_hidden_size=8", "Set one to None"),
        ("ppo_lstm_cartpole", "KeepObservations.indices=(0, 4)", "from 0 to 3"),
        ("ppo_breakout", "TrainerConfig.normalize_observations=True", "has none"),
        ("dqn_cartpole", "epsilon/LinearSchedule.end=5", "from 0 to 1"),
        ("dqn_cartpole", "DqnAlgorithm.epsilon_greedy=2", "from 0 to 1"),
        ("dqn_cartpole", "TrainerConfig.replay_buffer_length=7", "at least 8"),
        ("dqn_breakout", "TrainerConfig.replay_buffer_length=1e10", "takes 79,720.0 GB"),
        ("dqn_breakout", "TrainerConfig.num_env_steps=0", "has no end"),
    ],
)
def test_bad_algorithm_settings(refusal, file, param, words):
    assert words in refusal(*gin_flags(f"{file}.gin", param))


def test_an_optimizer_that_trains_nothing_is_refused(refusal):
    params = [f"Td3Algorithm.{part}optimizer=@SGD()" for part in ("", "actor_", "critic_")]
    assert "optimizer is never used" in refusal(*gin_flags("td3_pendulum.gin", *params))


def test_a_missing_extra_names_its_install_command(refusal, monkeypatch):
    monkeypatch.setitem(sys.modules, "mujoco", None)
    assert "pip install 'gymnasium[mujoco]'" in refusal(*gin_flags("sac_halfcheetah.gin"))


def test_a_schedule_needs_a_run_with_an_end(refusal):
    assert "has no end" in refusal(*gin_flags("ac_cartpole.gin", "TrainerConfig.num_env_steps=0"))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"# one\n\nAdam.rl = 1\n", "mine.gin, line 3: Adam has no setting 'rl'"),
        (b"Adam:\n  lr = 1\n  esp = 1\n", "mine.gin, line 3: Adam has no setting 'esp'"),
        (b"\nAdam.lr 1\n", "mine.gin, line 2: "),
        (b"include 'atary.gin'", "mine.gin, line 1: There is no gin file 'atary.gin'"),
        (b"include 'mine.gin'", "includes itself"),
        (b"\x89PNG\x00\x00", "not a text file"),
        (b"", "No algorithm is chosen"),
    ],
)
def test_bad_files_are_reported_with_the_line(refusal, content, words):
    Path("mine.gin").write_bytes(content)
    assert words in refusal("--gin_file", "mine.gin")


def test_root_dir_that_is_a_file(refusal):
    Path("taken").write_text("mine")
    assert "It is a file" in refusal(*BASE, "--root_dir", "taken")


@pytest.mark.parametrize("name", ["config.gin", "run.json", "episodes.csv"])
def test_files_in_root_dir_are_never_overwritten(refusal, name):
    Path("run").mkdir()
    Path("run/.lock").touch()
    Path("run", name).write_text("mine")
    assert "another --root_dir" in refusal(*BASE, "--root_dir", "run")
    assert Path("run", name).read_text() == "mine"
