import json
import time
from pathlib import Path

import gymnasium
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from alf_ddp.algorithms import ActorCriticAlgorithm
from alf_ddp.common import stopwatch as module
from alf_ddp.common.stopwatch import PHASES, Lap, mean_split
from alf_ddp.distributed.collectives import rank
from alf_ddp.environments import create_environment
from alf_ddp.training import TrainerConfig, train
from tests.commands import gin_flags, train_here
from tests.workers import in_workers


def test_the_shortest_stay_in_each_exchange_is_communication_and_the_rest_is_waiting():
    laps = [Lap({"learning": 10}, [1, 8]), Lap({"learning": 12}, [5, 2])]
    expected = {"learning": 11, "communication": 3, "waiting": 5}
    assert mean_split(laps) == dict.fromkeys(PHASES, 0) | expected


class Ticking(gymnasium.Wrapper):
    now = 0.0

    def step(self, action):
        Ticking.now += 1
        return super().step(action)


class TickingAlgorithm(ActorCriticAlgorithm):
    def rollout_step(self, time_step, state):
        Ticking.now += 3
        return super().rollout_step(time_step, state)

    def after_update(self):
        Ticking.now += 20


def test_the_split_by_a_clock_that_only_the_run_moves(monkeypatch):
    monkeypatch.setattr(module, "time", type("Clock", (), {"perf_counter": lambda: Ticking.now}))
    config = TrainerConfig(
        algorithm_ctor=TickingAlgorithm,
        unroll_length=4,
        num_iterations=4,
        summary_interval=2,
        evaluate=True,
    )
    result = train(config, create_environment("CartPole-v1", 2, wrappers=[Ticking]), "run")
    expected = dict.fromkeys(PHASES, 0) | {"environment": 0.2, "inference": 0.3, "learning": 0.5}
    assert result.time_split == pytest.approx(expected)
    board = EventAccumulator("run/tensorboard").Reload()
    for phase, fraction in expected.items():
        assert [x.value for x in board.Scalars(f"time/{phase}")] == pytest.approx([fraction] * 2)
    log = Path("run/logs/worker-0.log").read_text()
    assert "Time: environment 20%, inference 30%, learning 50%, other 0%." in log


class Straggler(gymnasium.Wrapper):
    def step(self, action):
        time.sleep(0.05 * rank())
        return super().step(action)


def train_with_a_straggler():
    config = TrainerConfig(algorithm_ctor=ActorCriticAlgorithm, num_iterations=4)
    recipe = create_environment("CartPole-v1", 2, wrappers=[Straggler])
    return train(config, recipe, "run", device="cpu").time_split


def test_a_slow_workers_delay_is_the_others_waiting_and_not_their_learning():
    split, _ = in_workers(train_with_a_straggler, 2)
    assert split["waiting"] > max(split["learning"], split["communication"])
    assert split["communication"] > 0


def test_the_profile_holds_three_iterations_and_names_their_phases():
    flags = gin_flags(
        "ac_cartpole.gin", "TrainerConfig.num_iterations=8", "TrainerConfig.native=False"
    )
    train_here([*flags, "--gin_param=TrainerConfig.unroll_length=2", "--profile"], "run")
    events = json.loads(Path("run/profile/worker-0.json").read_text())["traceEvents"]
    names = [event["name"] for event in events]
    assert (names.count("aten::_fused_adam_"), names.count("environment")) == (3, 6)
    assert {"inference", "learning"} <= set(names)


def test_a_run_too_short_to_profile_says_so():
    train_here(
        [*gin_flags("ac_cartpole.gin", "TrainerConfig.num_iterations=2"), "--profile"], "run"
    )
    assert "No profile was taken" in Path("run/logs/worker-0.log").read_text()
