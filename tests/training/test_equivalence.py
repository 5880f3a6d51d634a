"""The number of workers only decides who does the work."""

import json
from functools import partial
from pathlib import Path

import gin
import gymnasium
import pytest
import torch
import torch.distributed as dist

from alf_ddp import train as command
from alf_ddp.algorithms import ActorCriticAlgorithm, ActorCriticLoss, RMSprop
from alf_ddp.distributed.launch import launch
from alf_ddp.environments import create_environment
from alf_ddp.networks import EncodingNetwork
from alf_ddp.training import TrainerConfig, train
from tests.commands import TRAIN, assert_same_run, gin_flags, metrics, run, torchrun, weights
from tests.envs import Counter, Mixed

EXACT = (
    "TrainerConfig.dtype='float64'",
    "TrainerConfig.num_iterations=50",
    "TrainerConfig.summary_interval=10",
    "create_environment.num_parallel_environments=7",
)
FLAGS = {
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


def train_here(flags, folder):
    gin.clear_config()
    assert command.main([*flags, "--root_dir", str(folder), "--device", "cpu"]) == 0
    gin.clear_config()


def train_all(root):
    workers = dist.get_world_size() if dist.is_initialized() else 1
    for name, flags in FLAGS.items():
        train_here(flags, root / f"{name}-{workers}")
    train_the_rest(root / f"rest-{workers}")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    train_all(root)
    for workers in (2, 3):
        launch(partial(train_all, root), workers)
    return root


@pytest.mark.parametrize("workers", [2, 3])
@pytest.mark.parametrize("name", [*FLAGS, "rest"])
def test_episodes_weights_and_metrics_equal_those_of_one_worker(runs, name, workers):
    folder = runs / f"{name}-{workers}"
    assert json.loads((folder / "run.json").read_text())["starts"][0]["workers"] == workers
    assert_same_run(folder, runs / f"{name}-1")


def test_own_summaries_and_info_keys_are_reported(runs):
    last = metrics(runs / "rest-3")[-1]
    assert 0 < last["info/x"] < 1
    assert -7 < last["chosen_rewards"] < -2


def test_num_workers_flag_gives_the_same_run_and_a_log_for_each_worker(runs):
    output = run(*TRAIN, *FLAGS["cartpole"], "--num_workers", 3, "--root_dir", "run")
    assert_same_run("run", runs / "cartpole-1")
    assert output.count("Finished 5,600 steps") == 1
    assert "warning" not in output.lower()
    for rank, slots in enumerate(["0, 3", "3, 5", "5, 7"]):
        assert f"slots range({slots})" in Path(f"run/logs/worker-{rank}.log").read_text()


def test_torchrun_gives_the_same_run_in_one_new_folder(runs):
    run(*torchrun(2), *TRAIN, *FLAGS["pendulum"])
    (folder,) = Path("runs").iterdir()
    assert_same_run(folder, runs / "pendulum-1")


def test_another_seed_gives_another_run(runs):
    train_here([*FLAGS["cartpole"], "--gin_param", "TrainerConfig.random_seed=1"], "run")
    name = "actor.body.dense.0.weight"
    assert not torch.allclose(weights("run")[name], weights(runs / "cartpole-1")[name], atol=0.01)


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
