"""The number of workers only decides who does the work."""

import json
import re
from functools import cache, partial
from pathlib import Path

import gin
import gymnasium
import pytest
import torch

from alf_ddp.algorithms import ActorCriticAlgorithm, ActorCriticLoss, RMSprop
from alf_ddp.environments import create_environment
from alf_ddp.networks import EncodingNetwork
from alf_ddp.training import TrainerConfig, train
from tests.commands import (
    ROOT,
    TRAIN,
    assert_same_run,
    execution,
    gin_flags,
    metrics,
    run,
    torchrun,
    train_here,
    weights,
)
from tests.envs import Counter, Mixed
from tests.workers import in_workers

EXACT = (
    "TrainerConfig.dtype='float64'",
    "TrainerConfig.num_iterations=50",
    "TrainerConfig.summary_interval=10",
    "create_environment.num_parallel_environments=7",
)
# 11 is divided by neither the slots nor the workers; 2 leaves some workers without a member.
EPOCHS = (
    *EXACT,
    "TrainerConfig.num_iterations=5",
    "TrainerConfig.unroll_length=6",
    "TrainerConfig.mini_batch_size=11",
    "TrainerConfig.num_updates_per_train_iter=2",
    "create_environment.env_kwargs={'max_episode_steps': 13}",
)
REPLAY = (
    *EPOCHS,
    "TrainerConfig.num_iterations=13",
    "TrainerConfig.unroll_length=2",
    "TrainerConfig.initial_collect_steps=30",
    "TrainerConfig.replay_buffer_length=100",
)
NORMALIZED = ("TrainerConfig.normalize_observations=True", "TrainerConfig.normalize_rewards=True")
EVALUATED = (
    "TrainerConfig.evaluate=True",
    "TrainerConfig.eval_interval=4",
    "TrainerConfig.num_eval_episodes=9",
)
MIXED = "create_environment.env_name='tests.envs:Mixed-v0'"
FLAGS = {
    "ac-gru-normalized": gin_flags(
        "ac_cartpole.gin",
        *EXACT,
        *NORMALIZED,
        "TrainerConfig.num_iterations=20",
        "TrainerConfig.unroll_length=4",
        "ActorDistributionNetwork.gru_hidden_size=8",
        "ValueNetwork.lstm_hidden_size=8",
    ),
    "ppo-normalized": gin_flags("ppo_pendulum.gin", *EPOCHS, *EVALUATED),
    "ppo-kl": gin_flags(
        "ppo_cartpole.gin",
        *EPOCHS,
        "TrainerConfig.mini_batch_size=2",
        "PPOAlgorithm.target_kl=0.001",
    ),
    "ppo-lstm": gin_flags(
        "ppo_lstm_cartpole.gin", *EPOCHS, *EVALUATED, "TrainerConfig.mini_batch_length=3"
    ),
    "ppo-multi-discrete": gin_flags(
        "ppo_cartpole.gin", *EPOCHS, "create_environment.env_name='tests.envs:Dials-v0'"
    ),
    "dqn": gin_flags(
        "dqn_cartpole.gin",
        *REPLAY,
        *EVALUATED,
        "TrainerConfig.num_eval_episodes=2",
        "DqnAlgorithm.target_update_period=3",
    ),
    "dqn-own-network": gin_flags(
        "dqn_cartpole.gin",
        *REPLAY,
        "import tests.envs",
        "DqnAlgorithm.q_network_ctor=@OwnQNetwork",
        "OwnQNetwork.width=5",
        "TrainerConfig.mini_batch_size=2",
    ),
    "sac": gin_flags("sac_pendulum.gin", *REPLAY),
    "sac-discrete": gin_flags(
        "sac_pendulum.gin", *REPLAY, "create_environment.env_name='CartPole-v1'"
    ),
    "sac-mixed-normalized-sequences": gin_flags(
        "sac_pendulum.gin",
        *REPLAY,
        *NORMALIZED,
        MIXED,
        "CriticNetwork.conv_layer_params=[(4, 3, 2)]",
        "SacAlgorithm.n_step=2",
        "TrainerConfig.mini_batch_length=3",
        "TrainerConfig.mini_batch_size=2",
    ),
    "td3-normalized": gin_flags("td3_pendulum.gin", *REPLAY, *NORMALIZED),
    "ddpg": gin_flags(
        "td3_pendulum.gin",
        *REPLAY,
        "Td3Algorithm.num_critics=1",
        "Td3Algorithm.policy_delay=1",
        "Td3Algorithm.target_noise=0",
    ),
    "cartpole": gin_flags("ac_cartpole.gin", *EXACT),
    "pendulum": gin_flags("ac_pendulum.gin", *EXACT),
    "breakout": gin_flags(
        "ac_breakout.gin",
        "TrainerConfig.dtype='float64'",
        "TrainerConfig.num_iterations=5",
        "create_environment.num_parallel_environments=3",
        "create_environment.env_kwargs={'max_episode_steps': 18}",
    ),
}


class Masked(ActorCriticAlgorithm):
    """Counts a different number of steps on each worker, and reports a value of its own."""

    def calc_loss(self, experience):
        mask = experience.action[..., 0] > 0.6
        self.summarize("chosen_rewards", experience.reward[mask])
        return super().calc_loss(experience)._replace(mask=mask)


def train_the_rest(folder):
    """Everything that the bundled files leave out."""
    algorithm = partial(
        Masked,
        encoder_ctor=partial(EncodingNetwork, conv_layer_params=[(4, 3, 2)]),
        loss=ActorCriticLoss(normalize_advantages=True, entropy_regularization=0.01),
        optimizer=RMSprop(lr=1e-4, eps=1e-5, gradient_clipping=0.1),
    )
    config = TrainerConfig(algorithm_ctor=algorithm, num_iterations=20, dtype="float64")
    recipe = create_environment(None, 7, Mixed, info_keys=["x"], slots_per_process=2)
    train(config, recipe, folder, device="cpu")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Gives the folder of a run by its name and its workers, and trains it when first asked."""

    @cache
    def folder_of(name, workers):
        folder = tmp_path_factory.mktemp(f"{name}-{workers}")
        work = train_the_rest if name == "rest" else partial(train_here, FLAGS[name])
        work(folder) if workers == 1 else in_workers(partial(work, folder), workers)
        return folder

    return folder_of


# Three workers are more than these runs' blocks, so each worker is then one block. With two, the
# run keeps its blocks, which test_exact.py and test_default_blocks.py try on more algorithms.
@pytest.mark.parametrize(
    ("name", "workers"),
    [
        *((name, 3) for name in [*FLAGS, "rest"]),
        *((name, 2) for name in ("cartpole", "dqn", "rest")),
    ],
)
def test_episodes_weights_and_metrics_equal_those_of_one_worker(runs, name, workers):
    folder = runs(name, workers)
    assert json.loads((folder / "run.json").read_text())["starts"][0]["workers"] == workers
    assert_same_run(folder, runs(name, 1))
    assert execution(folder) == execution(runs(name, 1))
    assert metrics(folder)[-1]["updates"] >= 20 or name == "breakout"


def test_the_kl_stop_and_the_users_network_took_part(runs):
    assert metrics(runs("ppo-kl", 3))[-1]["updates"] < 5 * 2 * 21
    assert weights(runs("dqn-own-network", 3))["target_q.mine.weight"].shape == (5, 4)


def test_normalizers_count_each_step_once(runs):
    saved = weights(runs("td3-normalized", 3))
    assert saved["normalizers.observations.0.count"] == saved["normalizers.returns.count"] == 182


def test_no_algorithm_file_mentions_ranks_or_collectives():
    for name in ("actor_critic", "ppo", "dqn", "sac", "td3"):
        text = (ROOT / f"alf_ddp/algorithms/{name}.py").read_text()
        assert not re.search(r"\brank|world_size|torch\.distributed|collective|\ball_[a-z]", text)


def test_own_summaries_and_info_keys_are_reported(runs):
    last = metrics(runs("rest", 3))[-1]
    assert 0 < last["info/x"] < 1
    assert -7 < last["chosen_rewards"] < -2


def test_num_workers_flag_gives_the_same_run_and_a_log_for_each_worker(runs):
    output = run(*TRAIN, *FLAGS["cartpole"], "--num_workers", 3, "--root_dir", "run", is_new=True)
    assert_same_run("run", runs("cartpole", 1))
    assert output.count("Finished 5,600 steps") == 1
    assert "warning" not in output.lower()
    for rank, slots in enumerate(["0, 3", "3, 5", "5, 7"]):
        assert f"slots range({slots})" in Path(f"run/logs/worker-{rank}.log").read_text()


def test_torchrun_gives_the_same_run_in_one_new_folder(runs):
    run(*torchrun(2), *TRAIN, *FLAGS["pendulum"])
    (folder,) = Path("runs").iterdir()
    assert_same_run(folder, runs("pendulum", 1))


def test_another_seed_gives_another_run(runs):
    train_here([*FLAGS["cartpole"], "--gin_param", "TrainerConfig.random_seed=1"], "run")
    name = "actor.body.dense.0.weight"
    assert not torch.allclose(weights("run")[name], weights(runs("cartpole", 1))[name], atol=0.01)


@gin.configurable
def make_counter(length=lambda: 3):
    return Counter(length())


def test_workers_inherit_gin_bindings_and_environments_registered_by_the_caller(monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("CartPole-v1", lambda: make_counter())
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    gin.bind_parameter("make_counter.length", lambda: 6)
    config = TrainerConfig(algorithm_ctor=ActorCriticAlgorithm, num_iterations=1)
    result = train(config, create_environment(spec.id, 2), num_workers=2, device="cpu")
    assert result.average_return == 30
