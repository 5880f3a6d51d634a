"""Games give the same bits on one and two workers, through a kill, and are recorded."""

from functools import partial

import pytest
import torch
from torch.distributions import Categorical

from alf_ddp.algorithms import (
    ActorCriticAlgorithm,
    AlgStep,
    DqnAlgorithm,
    PPOAlgorithm,
    RandomNetworkDistillation,
)
from alf_ddp.networks import ActorDistributionNetwork, QNetwork
from alf_ddp.training import TrainerConfig, train
from tests.agents.games import Herd, Sticks, games
from tests.commands import NATIVE, assert_same_run, execution, metrics
from tests.simulated_device import DEVICE, simulated_device
from tests.toys import train_briefly
from tests.training.test_resume import kill
from tests.workers import in_workers

RECURRENT_PPO = partial(
    PPOAlgorithm, actor_network_ctor=partial(ActorDistributionNetwork, gru_hidden_size=4)
)
RECURRENT_DQN = partial(DqnAlgorithm, q_network_ctor=partial(QNetwork, gru_hidden_size=4))
EPOCHS = {"mini_batch_size": 30, "num_updates_per_train_iter": 2}
NORMALIZED = {"normalize_observations": True, "normalize_rewards": True}
REPLAY = {"mini_batch_size": 8, "num_updates_per_train_iter": 2, "replay_buffer_length": 150}
REPLAY |= {"initial_collect_steps": 40}
POOL = {"opponent_pool_size": 2, "opponent_pool_interval": 2, "opponent_pool_share": 0.8}
GROUPS = {"agent_groups": {"sheep": "sheep_*", "dog": "dog"}, "env_kwargs": {"aims": True}}


class Observing(ActorCriticAlgorithm):
    """It is not marked, and it reads the unroll's `info`, so it learns through a Python graph."""

    def observe(self, experience):
        self.summarize("observed_value", experience.info.value)


CASES = {
    "mappo": (PPOAlgorithm, games(Herd, 5, global_state=True), EPOCHS | NORMALIZED),
    "parallel dqn": (partial(DqnAlgorithm, n_step=2), games(Herd, 5), REPLAY),
    "groups": (
        {"sheep": PPOAlgorithm, "dog": RECURRENT_PPO},
        games(Herd, 5, **GROUPS),
        {"mini_batch_size": 30, "num_updates_per_train_iter": 1} | POOL,
    ),
    "turns ac": (ActorCriticAlgorithm, games(Sticks, 5), NORMALIZED),
    "turns ppo against a pool": (RECURRENT_PPO, games(Sticks, 5), EPOCHS | POOL),
    "turns dqn against a pool": (
        DqnAlgorithm,
        games(Sticks, 5),
        REPLAY | POOL | {"priority_replay": True},
    ),
}


def run(ctor, recipe, settings, folder="run", device="cpu"):
    usual = {"num_iterations": 8, "unroll_length": 6, "summary_interval": 2, "exact_blocks": 2}
    config = TrainerConfig(algorithm_ctor=ctor, checkpoint_interval=2, **usual | settings)
    train(config, recipe, folder, device=device, threads_per_worker=1)


@pytest.mark.parametrize("name", CASES)
def test_the_same_bits_on_one_worker_and_through_a_kill_on_two(name):
    job = partial(run, *CASES[name])
    job("alone")
    assert execution("alone") == NATIVE
    assert metrics("alone")[-1]["updates"] >= 8
    kill(job, workers=2, iteration=5)
    job()  # on another number of workers
    assert_same_run("run", "alone", tolerance=1e-12, weights_tolerance=0)


@pytest.mark.parametrize(
    ("ctor", "recipe", "settings"),
    [
        (Observing, games(Sticks, 5), {"reward_bonus": RandomNetworkDistillation}),
        (
            RECURRENT_DQN,
            games(Sticks, 5, opponent="random", slots_per_process=2),
            REPLAY | {"mini_batch_length": 2, "burn_in_length": 1},
        ),
    ],
)
def test_without_blocks_three_workers_go_on_with_the_run_of_one(ctor, recipe, settings):
    usual = {"exact_blocks": 0, "dtype": "float64", "record_steps": False, "evaluate": True}
    job = partial(run, ctor, recipe, usual | settings | {"num_eval_episodes": 3})
    job("alone")
    kill(job, workers=1, iteration=5)
    in_workers(job, 3)
    assert_same_run("run", "alone")


@pytest.mark.parametrize("name", ["groups", "turns ac", "turns dqn against a pool"])
def test_a_simulated_gpu_gives_the_run_of_the_cpu_also_through_a_resume(name):
    ctor, recipe, settings = CASES[name]
    settings = settings | {"dtype": "float64", "exact_blocks": 0, "record_steps": False}
    run(ctor, recipe, settings | {"num_iterations": 4, "evaluate": True}, "cpu")
    with simulated_device():
        for iterations in (2, 4):
            more = {"num_iterations": iterations, "evaluate": iterations == 4}
            run(ctor, recipe, settings | more, device=str(DEVICE))
    assert_same_run("run", "cpu")


def test_acting_again_as_a_recording_learns_what_the_python_graph_does():
    settings = {"dtype": "float64"} | NORMALIZED
    run(ActorCriticAlgorithm, games(Sticks, 5), settings, "recorded")
    run(Observing, games(Sticks, 5), settings, "graph")
    assert_same_run("graph", "recorded", ignored=["observed_value"])


def test_an_algorithm_that_could_not_repeat_its_actions_is_refused():
    class Drawing(ActorCriticAlgorithm):
        def rollout_step(self, time_step, state):
            step = super().rollout_step(time_step, state)
            return AlgStep(Categorical(torch.ones(len(step.output), 3)).sample(), info=step.info)

    with pytest.raises(Exception, match=r"draws from a global generator.*self\.sample"):
        train_briefly(games(Herd), ctor=Drawing)
