"""What a run does when nobody has set `exact_blocks`."""

import json
import math
from functools import partial
from pathlib import Path

import pytest
import torch

from alf_ddp import InputError
from alf_ddp.algorithms import (
    ActorCriticAlgorithm,
    DqnAlgorithm,
    PPOAlgorithm,
    PPOLoss,
)
from alf_ddp.distributed import exchange
from alf_ddp.distributed.collectives import rank
from alf_ddp.engine import gradients
from alf_ddp.environments import create_environment
from alf_ddp.networks import QNetwork
from alf_ddp.recording.tape import Tape
from alf_ddp.training import Callback, TrainerConfig, train
from alf_ddp.training.launch import set_up
from tests.commands import (
    NATIVE,
    assert_same_run,
    counting_calls,
    execution,
    gin_flags,
    metrics,
    train_here,
)
from tests.envs import OwnQNetwork
from tests.training.test_equivalence import FLAGS
from tests.training.test_exact import assert_same_bits
from tests.training.test_resume import kill
from tests.workers import in_workers, outcomes

SHORT = "TrainerConfig.dtype='float32'", "TrainerConfig.num_iterations=8"


def blocks_of(folder):
    return json.loads(Path(folder, "run.json").read_text())["blocks"]


def log_of(folder):
    return Path(folder, "logs/worker-0.log").read_text()


def run(ctor=PPOAlgorithm, folder="run", slots=4, **settings):
    config = TrainerConfig(algorithm_ctor=ctor, **{"num_iterations": 6} | settings)
    recipe = create_environment("CartPole-v1", slots)
    train(config, recipe, folder, device="cpu", threads_per_worker=1)


@pytest.mark.parametrize("file", ["ac_cartpole.gin", "ppo_cartpole.gin"])
def test_a_bundled_file_has_the_same_bits_on_two_workers_and_through_a_kill(file):
    flags = gin_flags(file, "TrainerConfig.num_iterations=7", "TrainerConfig.checkpoint_interval=2")
    train_here(flags, "alone")
    kill(partial(train_here, flags, "run"), workers=2, iteration=5)
    train_here(flags, "run")
    assert_same_bits("run", "alone")
    assert "workers give this run bit for bit" in log_of("run")


@pytest.mark.parametrize("name", ["ac-gru-normalized", "ppo-normalized", "td3-normalized"])
def test_a_recording_of_all_blocks_has_the_bits_of_one_that_is_played_for_each(name, monkeypatch):
    flags = [*FLAGS[name], *gin_flags("", *SHORT)[2:]]
    for folder, usual in [("each", math.inf), ("all", 1)]:
        monkeypatch.setattr(gradients, "_USUAL_LAYOUT", usual)
        monkeypatch.setattr(gradients, "_MOST_LAYOUTS", 1)
        with counting_calls(gradients.LearningStage._all_blocks) as calls:
            train_here(flags, folder)
        assert bool(calls) == (folder == "all")
    assert_same_run("all", "each", tolerance=1e-12, weights_tolerance=0)


def test_the_gradients_go_through_ddps_reducer_to_the_hook():
    def job():
        with counting_calls(exchange.fixed_order_hook) as calls:
            run(ActorCriticAlgorithm)
        return calls["fixed_order_hook"]

    assert in_workers(job, 2) == [6, 6]


def test_more_workers_than_blocks_go_on_up_to_rounding_and_the_run_keeps_its_choice():
    job = partial(run, dtype="float64")
    job(folder="alone")
    in_workers(partial(job, num_iterations=3), 3)
    assert "up to rounding, since it has more workers than its 2 blocks" in log_of("run")
    job()
    assert "With 2 blocks" in log_of("run")
    assert blocks_of("run") == blocks_of("alone") == 2
    torch.testing.assert_close(metrics("run")[-1]["episodes"], metrics("alone")[-1]["episodes"])


def test_an_unmarked_class_with_small_networks_has_no_blocks_and_says_how_to_get_them():
    run(partial(DqnAlgorithm, q_network_ctor=OwnQNetwork))
    assert blocks_of("run") == 0
    assert "OwnQNetwork is not marked @recordable, so blocks would be slow" in log_of("run")


def test_a_setting_that_rules_blocks_out_is_not_refused():
    run(max_unrolls_per_update=2)
    assert "up to rounding, since TrainerConfig.max_unrolls_per_update" in log_of("run")


class CountingCalls(DqnAlgorithm):
    calls = 0

    def __init__(self, *spaces):
        super().__init__(*spaces, partial(QNetwork, fc_layer_params=(1024, 1024)))

    def calc_loss(self, batch):
        self.calls += 1
        return super().calc_loss(batch)


def test_an_algorithm_that_changes_itself_in_a_step_loses_its_blocks_and_goes_on():
    run(CountingCalls, num_iterations=2, mini_batch_size=8)
    assert blocks_of("run") == 2
    assert "up to rounding, since CountingCalls changes calls" in log_of("run")


@pytest.mark.parametrize("blocks", [None, 2])
def test_workers_with_other_kinds_of_cpu_are_named_at_the_start(blocks):
    def job():
        set_up.cpu_kind = lambda: ("AVX2", "DEFAULT")[rank()]
        run(exact_blocks=blocks, num_iterations=1)

    first, _ = outcomes(job, 2)
    assert isinstance(first, InputError) == bool(blocks)
    said = str(first) if blocks else log_of("run")
    assert "different kinds of CPU (AVX2 and DEFAULT" in said


class NewEntropyWeight(Callback):
    def on_iteration(self, run):
        if run.iteration == 3:
            run.algorithm.loss = PPOLoss(entropy_regularization=5.0)


def test_a_loss_that_a_callback_replaces_is_recorded_again():
    job = partial(run, callbacks=[NewEntropyWeight()], dtype="float64")
    job(folder="python", record_steps=False)
    job()
    run(folder="unchanged", dtype="float64")
    assert execution("run") == NATIVE
    assert_same_run("run", "python")
    assert metrics("run")[-1]["loss"] < metrics("unchanged")[-1]["loss"] - 1


def test_priorities_with_many_blocks_do_not_record_anew_for_each_update():
    """Each block's share of a minibatch keeps changing. One recording serves each size."""
    ctor = partial(DqnAlgorithm, q_network_ctor=partial(QNetwork, lstm_hidden_size=8))
    sizes = {"mini_batch_size": 16, "mini_batch_length": 2, "num_updates_per_train_iter": 20}
    with counting_calls(Tape.running) as calls:
        run(ctor, slots=16, exact_blocks=16, priority_replay=True, unroll_length=2, **sizes)
    assert execution("run") == NATIVE
    assert calls["running"] < metrics("run")[-1]["updates"] / 2
