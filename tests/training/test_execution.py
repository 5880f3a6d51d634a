"""Which steps of the bundled files run natively. All ways give the same results, so nothing else
would show that a fast path has been lost."""

import json
import runpy
from pathlib import Path

import pytest

import alf_ddp
from alf_ddp.algorithms import (
    ActorCriticAlgorithm,
    DqnAlgorithm,
    PPOAlgorithm,
    SacAlgorithm,
    Td3Algorithm,
)
from alf_ddp.recording.backends.native.translation import translate
from tests.commands import ROOT, counting_calls, execution, metrics, train_gin

NATIVE, RECORDED, PYTHON = "native", "recorded", "python"
SLOTS = 2


def actor_critic(updates):
    return ActorCriticAlgorithm, updates, {"unroll_length": 2, "num_iterations": updates}


def ppo(steps, updates=24):
    """One unroll of the `steps` that fill a bundled minibatch, so that all have one shape."""
    settings = {"unroll_length": steps // SLOTS, "num_updates_per_train_iter": updates}
    return PPOAlgorithm, updates, settings | {"num_iterations": 1}


def replay(algorithm, updates=32):
    settings = {"unroll_length": 16, "num_iterations": 2, "replay_buffer_length": 64}
    settings |= {"initial_collect_steps": 0, "num_updates_per_train_iter": updates // 2}
    return algorithm, updates, settings


# Acting, learning, and a short run that keeps the file's networks and minibatch size.
TABLE = {
    "ac_breakout.gin": (NATIVE, NATIVE, actor_critic(12)),
    "ac_cartpole.gin": (NATIVE, NATIVE, actor_critic(32)),
    "ac_pendulum.gin": (NATIVE, NATIVE, actor_critic(32)),
    "dqn_breakout.gin": (NATIVE, NATIVE, replay(DqnAlgorithm, 12)),
    "dqn_bit_flipping.gin": (NATIVE, NATIVE, replay(DqnAlgorithm)),
    "dqn_cartpole.gin": (NATIVE, NATIVE, replay(DqnAlgorithm)),
    "dqn_chain_prioritized.gin": (NATIVE, NATIVE, replay(DqnAlgorithm)),
    "dqn_lstm_cartpole.gin": (NATIVE, NATIVE, replay(DqnAlgorithm)),
    "dqn_mountain_car.gin": (NATIVE, NATIVE, replay(DqnAlgorithm)),
    "dqn_taxi.gin": (NATIVE, NATIVE, replay(DqnAlgorithm)),
    "mappo_spread.gin": (NATIVE, NATIVE, ppo(600 // 3)),
    "ppo_breakout.gin": (NATIVE, NATIVE, ppo(256, 12)),
    "ppo_cartpole.gin": (NATIVE, NATIVE, ppo(200)),
    "ppo_cartpole_tensors.gin": (NATIVE, NATIVE, ppo(200)),
    "ppo_connect_four.gin": (NATIVE, NATIVE, ppo(512 // 2)),
    "ppo_halfcheetah.gin": (NATIVE, NATIVE, ppo(250)),
    "ppo_lstm_cartpole.gin": (NATIVE, NATIVE, ppo(64 * 8)),
    "ppo_pendulum.gin": (NATIVE, NATIVE, ppo(250)),
    "ppo_pendulum_tensors.gin": (NATIVE, NATIVE, ppo(250)),
    "ppo_taxi.gin": (NATIVE, NATIVE, ppo(256)),
    "ppo_tictactoe.gin": (NATIVE, NATIVE, ppo(512 // 2)),
    "ppo_tools.gin": (NATIVE, NATIVE, ppo(256)),
    "sac_halfcheetah.gin": (NATIVE, NATIVE, replay(SacAlgorithm)),
    "sac_lstm_pendulum.gin": (NATIVE, NATIVE, replay(SacAlgorithm)),
    "sac_pendulum.gin": (NATIVE, NATIVE, replay(SacAlgorithm)),
    "sac_point_maze.gin": (NATIVE, NATIVE, replay(SacAlgorithm)),
    "td3_pendulum.gin": (NATIVE, NATIVE, replay(Td3Algorithm, 48)),  # two kinds of update
}


def verdict(calls, steps, is_native):
    """A recorded step may run as Python now and then, to be made and to be checked."""
    if calls >= steps:
        return PYTHON
    if not 0 < calls <= steps * 2 / 3:
        return f"unclear: {calls} calls in {steps} steps"
    return NATIVE if is_native else RECORDED


def observe(file, *params, blocks=2):
    """How the run acted and learned, which must be what it says."""
    algorithm, updates, settings = TABLE[file][2]
    short = [f"TrainerConfig.{name}={value}" for name, value in settings.items()]
    short.append(f"create_environment.num_parallel_environments={SLOTS}")
    with counting_calls(algorithm.rollout_step, algorithm.calc_loss, translate) as calls:
        train_gin("run", file, *short, *params)
    last, said = metrics("run")[-1], execution("run")
    assert last["updates"] == updates
    assert json.loads(Path("run/run.json").read_text())["blocks"] == blocks
    blocks = blocks or 1
    steps = blocks * last["env_steps"] // SLOTS
    is_native = calls["translate"] >= 2
    acting = verdict(calls["rollout_step"], steps, is_native)
    learning = verdict(calls["calc_loss"], blocks * updates, is_native)
    assert (said["acting"], said["learning"]) == (acting, learning)
    assert bool(said["reason"]) == ({acting, learning} != {NATIVE})
    line = f"Acting: {acting}. Learning: {learning}."
    assert Path("run/logs/worker-0.log").read_text().count(line) == 1
    return acting, learning


def test_the_table_has_every_bundled_file():
    bundled = {path.name for path in Path(alf_ddp.__file__).parent.glob("configs/*.gin")}
    assert set(TABLE) == bundled - {"atari.gin", "robots.gin"}  # which are only included


@pytest.mark.parametrize("file", TABLE)
def test_a_bundled_file_acts_and_learns_as_the_table_says(file, monkeypatch):
    params = ["TrainerConfig.evaluate=False"]
    if file == "dqn_mountain_car.gin":
        monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path.cwd()))
        runpy.run_path(ROOT / "examples/record_demonstrations.py", run_name="__main__")
        params.append("TrainerConfig.replay_buffer_length=10000")
    assert observe(file, *params) == TABLE[file][:2]


@pytest.mark.parametrize("file", ["ppo_cartpole.gin", "dqn_cartpole.gin"])
def test_without_record_steps_every_step_runs_as_python(file):
    assert observe(file, "TrainerConfig.record_steps=False") == (PYTHON, PYTHON)


def test_without_native_code_the_steps_are_recorded():
    assert observe("ppo_cartpole.gin", "TrainerConfig.native=False") == (RECORDED,) * 2


@pytest.mark.parametrize("file", ["ppo_cartpole.gin", "td3_pendulum.gin"])
def test_a_run_without_blocks_is_native(file):
    assert observe(file, "TrainerConfig.exact_blocks=0", blocks=0) == (NATIVE, NATIVE)


@pytest.mark.parametrize(
    "param",
    [
        "TrainerConfig.summarize_noise_scale=True",
        "PPOLoss.importance_ratio_clipping=@LinearSchedule()",
    ],
)
def test_the_noise_scale_and_schedules_are_native(param):
    assert observe("ppo_cartpole.gin", param) == (NATIVE, NATIVE)
