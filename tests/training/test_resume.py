"""A run that is killed and started again goes on as if nothing had happened."""

import itertools
import json
import os
import signal
from functools import partial
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
from torch import nn

from alf_ddp.algorithms import ActorCriticAlgorithm
from alf_ddp.distributed.collectives import rank, world_size
from alf_ddp.distributed.stop_vote import StopVote
from alf_ddp.environments import create_environment
from alf_ddp.training import TrainerConfig, train
from tests.commands import assert_same_run, gin_flags, metrics, train_here
from tests.training.test_equivalence import FLAGS
from tests.workers import in_workers, outcomes

NAMES = [
    *("pendulum", "ac-gru-normalized", "ppo-normalized", "ppo-lstm", "ppo-multi-discrete", "dqn"),
    *("sac", "sac-discrete", "sac-mixed-normalized-sequences", "td3-normalized"),
]


def flags(name, *params):
    often = "checkpoint_interval=3", "summary_interval=2", "num_iterations=13"
    short = "create_environment.env_kwargs={'max_episode_steps': 13}"
    more = [f"TrainerConfig.{p}" for p in (*often, *params)]
    more += [short] if name == "pendulum" else []
    return [*FLAGS[name], *gin_flags("", *more)[2:]]


def kill(function, workers, iteration):
    """Calls `function` in workers, the last of which gets SIGKILL in that iteration."""

    def doomed():
        vote = StopVote.vote

        def strike(self, now, what):
            if now == iteration and rank() == world_size() - 1:
                os.kill(os.getpid(), signal.SIGKILL)
            return vote(self, now, what)

        StopVote.vote = strike
        function()

    assert outcomes(doomed, workers)[-1] == -signal.SIGKILL


def starts(folder):
    entries = json.loads(Path(folder, "run.json").read_text())["starts"]
    return [(start["workers"], start["iteration"]) for start in entries]


def board(folder):
    """Every point in TensorBoard's files, as written."""
    files = Path(folder, "tensorboard").iterdir()
    events = [event for file in files for event in EventFileLoader(str(file)).Load()]
    return sorted((value.tag, event.step) for event in events for value in event.summary.value)


@pytest.mark.parametrize(("name", "workers"), list(zip(NAMES, itertools.cycle([1, 2, 1, 1, 3]))))
def test_on_the_same_workers_the_bits_are_those_of_an_unbroken_run(name, workers):
    run = partial(train_here, flags(name, "dtype='float32'"))
    in_workers(partial(run, "unbroken"), workers)
    kill(partial(run, "run"), workers, iteration=12)
    assert metrics("run")[-1]["iteration"] >= 10  # it has logged past its last checkpoint
    in_workers(partial(run, "run"), workers)
    assert starts("run") == [(workers, 0), (workers, 9)]
    assert_same_run("run", "unbroken", weights_tolerance=0)
    assert Path("run/episodes.csv").read_bytes() == Path("unbroken/episodes.csv").read_bytes()
    assert board("run") == board("unbroken")


@pytest.mark.parametrize(
    "name", ["pendulum", "ac-gru-normalized", "dqn", "sac-mixed-normalized-sequences"]
)
def test_from_2_to_3_to_1_workers_with_the_optimizer_partitioned_or_not(name):
    train_here(flags(name), "unbroken")
    on, scattered = "partition_optimizer=True", "reduce_scatter_gradients=True"
    first, second, third = [([on], [on], []), ([], [on, scattered], [on])][NAMES.index(name) % 2]
    kill(partial(train_here, flags(name, *first), "run"), 2, iteration=8)
    kill(partial(train_here, flags(name, *second), "run"), 3, iteration=11)
    train_here(flags(name, *third), "run")
    assert starts("run") == [(2, 0), (3, 6), (1, 9)]
    assert_same_run("run", "unbroken")


def test_a_run_killed_before_its_first_checkpoint_starts_again():
    run = partial(train_here, flags("pendulum"))
    run("unbroken")
    kill(partial(run, "run"), 1, iteration=3)
    assert metrics("run")
    run("run")
    assert_same_run("run", "unbroken", tolerance=0)
    assert board("run") == board("unbroken")


class Habits(ActorCriticAlgorithm):
    """Draws from torch's generator, and keeps a plain number that its learning depends on."""

    def __init__(self, *spaces):
        super().__init__(*spaces)
        self.critic.body.dense.append(nn.Dropout(0.5))
        self.weight = 1.0

    def calc_loss(self, experience):
        self.weight *= 0.5
        result = super().calc_loss(experience)
        return result._replace(loss=result.loss * self.weight)

    def get_extra_state(self):
        return {"weight": self.weight}

    def set_extra_state(self, state):
        self.weight = state["weight"]


def test_global_generators_extra_state_and_environment_processes_come_back():
    def run(folder):
        config = TrainerConfig(algorithm_ctor=Habits, num_iterations=9, checkpoint_interval=4)
        recipe = create_environment("CartPole-v1", 5, slots_per_process=2)
        train(config, recipe, folder, device="cpu", threads_per_worker=1)

    in_workers(partial(run, "unbroken"), 2)
    kill(partial(run, "run"), 2, iteration=6)
    in_workers(partial(run, "run"), 2)
    assert_same_run("run", "unbroken", weights_tolerance=0)


def test_mujoco_episodes_come_back():
    params = "unroll_length=10", "mini_batch_size=40", "num_updates_per_train_iter=1"
    params += "num_iterations=5", "checkpoint_interval=2"
    more = [f"TrainerConfig.{p}" for p in params]
    more.append("create_environment.env_kwargs={'max_episode_steps': 17}")
    run = partial(train_here, gin_flags("ppo_halfcheetah.gin", *more))
    in_workers(partial(run, "unbroken"), 2)
    kill(partial(run, "run"), 2, iteration=5)
    in_workers(partial(run, "run"), 2)
    assert_same_run("run", "unbroken", weights_tolerance=0)


def test_atari_resumes_bit_for_bit_with_its_replay():
    settings = "initial_collect_steps=0", "num_updates_per_train_iter=1", "mini_batch_size=4"
    settings += "num_iterations=4", "checkpoint_interval=2"
    params = [f"TrainerConfig.{p}" for p in settings]
    params.append("create_environment.num_parallel_environments=2")
    params.append("create_environment.env_kwargs={'max_episode_steps': 11}")
    run = partial(train_here, gin_flags("dqn_breakout.gin", *params))
    run("unbroken")
    kill(partial(run, "run"), 2, iteration=3)
    run("run")
    assert_same_run("run", "unbroken", weights_tolerance=0)
