"""A run that goes wrong ends soon, says why, and leaves no process behind."""

import os
import signal
import time
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

from alf_ddp import TrainingError
from alf_ddp import train as command
from alf_ddp.algorithms import ActorCriticAlgorithm
from alf_ddp.distributed import checkpoint_folder
from alf_ddp.environments import create_environment
from alf_ddp.storage import writer
from alf_ddp.training import TrainerConfig, train
from tests.commands import TRAIN, Command, episodes, gin_flags, metrics, torchrun, weights
from tests.workers import in_workers

SOON = 30
ENDLESS = gin_flags("ac_cartpole.gin", "TrainerConfig.num_env_steps=1e9")


def endless(*flags, workers=2, folder="run", is_new=False):
    placement = "--num_workers", workers, "--root_dir", folder
    return Command(*TRAIN, *ENDLESS, *placement, *flags, is_new=is_new)


def faulty(fault):
    params = "import tests.envs", "create_environment.wrappers=[@Faulty]", f"Faulty.fault='{fault}'"
    return gin_flags("ac_cartpole.gin", *params)[2:]


def error_lines(job):
    assert "Traceback" not in job.output
    return [line for line in job.output.splitlines() if line.startswith("error")]


def test_an_environments_error_on_worker_one_is_the_only_error_shown():
    with endless(*faulty("raise"), workers=3) as job:
        assert job.finish() == 1
        (line,) = error_lines(job)
    assert "worker 1 failed: ValueError: the simulator broke" in line
    assert "envs.py, line" in line
    assert "Traceback" in Path("run/logs/worker-1.log").read_text()


def test_under_torchrun_the_failing_workers_error_comes_first():
    with Command(*torchrun(2), *TRAIN, *ENDLESS, *faulty("raise")) as job:
        assert job.finish() != 0
        first = next(line for line in job.output.splitlines() if line.startswith("error"))
    assert "worker 1 failed: ValueError: the simulator broke" in first


def test_a_killed_worker_ends_the_job_and_its_environment_processes():
    with endless("--gin_param", "create_environment.slots_per_process=4") as job:
        job.wait_for_training()
        victim = job.workers()[1]
        assert len(victim.children()) == 2
        victim.kill()
        assert job.finish(SOON) == 1
        (line,) = error_lines(job)
    assert "worker 1 was killed by SIGKILL" in line


def test_a_killed_launcher_takes_its_workers_along_even_a_stopped_one():
    with endless() as job:
        job.wait_for_training()
        job.workers()[0].suspend()
        job.process.kill()
        assert job.finish(SOON) == -signal.SIGKILL


def test_a_frozen_worker_fails_the_job_which_says_what_it_waited_for():
    with endless(*faulty("hang"), "--collective_timeout", 4) as job:
        job.wait_until(Path("run/episodes.csv").exists)
        assert job.finish(SOON) == 1
        (line,) = error_lines(job)
    assert "No answer from worker 1" in line
    assert "waiting for the exchange of gradients" in line


@pytest.mark.parametrize(
    ("workers", "target", "number"),
    [
        (1, "group", signal.SIGINT),
        (2, "group", signal.SIGINT),
        (2, "worker", signal.SIGTERM),
        (2, "launcher", signal.SIGUSR1),
    ],
)
def test_a_signal_ends_the_run_cleanly_and_saves_it(workers, target, number):
    with endless(workers=workers) as job:
        job.wait_for_training()
        if target == "group":
            os.killpg(job.process.pid, number)
        else:
            (job.workers()[1] if target == "worker" else job.process).send_signal(number)
        assert job.finish(SOON) == 128 + number
        assert error_lines(job) == []
        assert job.output.count(f"stopped by {number.name}") == 1
    assert metrics("run")[-1]["episodes"] == len(episodes("run")) > 0
    assert weights("run")
    assert os.listdir("run/checkpoints") == [f"{metrics('run')[-1]['iteration']:09d}"]


def test_max_restarts_resumes_after_a_kill_until_they_are_used_up():
    with endless("--max_restarts=1", "--gin_param=TrainerConfig.checkpoint_interval=2") as job:
        job.wait_until(lambda: list(Path().glob("run/checkpoints/[0-9]*")))
        job.workers()[1].kill()
        job.wait_until(lambda: "Resuming after iteration" in job.output)
        job.workers()[0].kill()
        assert job.finish(SOON) == 1
        (line,) = error_lines(job)
        assert "warning: worker 1 was killed by SIGKILL" in job.output
    assert "worker 0 was killed" in line


def test_ctrl_c_while_workers_start_shows_no_traceback():
    with endless(is_new=True) as job:
        job.wait_until(lambda: len(job.workers()) == 2)
        os.killpg(job.process.pid, signal.SIGINT)
        assert job.finish() == 130
        assert error_lines(job) == []


def test_two_jobs_share_a_machine_on_loopback_but_not_a_folder(capsys):
    with endless() as first, endless(folder="other") as second:
        for job in (first, second):
            job.wait_for_training()
            sockets = [each for process in job.processes() for each in process.net_connections()]
            listening = {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}
            assert listening == {"127.0.0.1"}
        assert command.main([*ENDLESS, "--root_dir", "run"]) == 2
        assert "Another run is training in run" in capsys.readouterr().err
        first.process.terminate()
        assert first.finish(SOON) == 143


class Meddling(ActorCriticAlgorithm):
    def after_update(self):
        self.critic.head.bias.data += 1e-6 * dist.get_rank()


class NotANumber(ActorCriticAlgorithm):
    def preprocess_experience(self, experience):
        if self.num_updates == 2 and dist.get_rank() == 1:
            experience = experience._replace(reward=experience.reward * torch.nan)
        return super().preprocess_experience(experience)


class Bypassing(ActorCriticAlgorithm):
    unroll = ActorCriticAlgorithm.unroll.__wrapped__


class Noisy(ActorCriticAlgorithm):
    def after_update(self):
        torch.rand(1)


def go_wrong_in_step(root):
    """Faults that leave the workers in step, so that one job can try them all."""
    cases = {"nan": NotANumber, "meddling": Meddling, "bypassing": Bypassing, "noisy": Noisy}
    errors = {}
    for name, algorithm in cases.items():
        config = TrainerConfig(
            algorithm_ctor=algorithm, num_iterations=4, summary_interval=1, checkpoint_interval=1
        )
        try:
            train(config, create_environment("CartPole-v1", 4), root / name, device="cpu")
        except TrainingError as error:
            errors[name] = str(error)
    return errors


@pytest.fixture(scope="module")
def in_step(tmp_path_factory):
    root = tmp_path_factory.mktemp("faults")
    return root, in_workers(partial(go_wrong_in_step, root), 2)


def test_a_nan_on_one_worker_stops_all_with_the_iteration_and_the_term(in_step):
    root, errors = in_step
    for seen in errors:
        assert "In iteration 3, the loss (loss/policy, loss/value) is not finite" in seen["nan"]
    assert all(torch.isfinite(tensor).all() for tensor in weights(root / "nan").values())
    assert sorted(os.listdir(root / "nan/checkpoints")) == ["000000001", "000000002"]


def test_workers_that_drift_apart_are_stopped_with_the_parameters_name(in_step):
    for seen in in_step[1]:
        assert "hold different values of critic.head.bias." in seen["meddling"]


def test_gradients_are_averaged_even_if_the_decorator_is_bypassed(in_step):
    root, errors = in_step
    assert not any("bypassing" in seen for seen in errors)
    config = TrainerConfig(algorithm_ctor=ActorCriticAlgorithm, num_iterations=4)
    train(config, create_environment("CartPole-v1", 4), "alone", device="cpu")
    torch.testing.assert_close(weights(root / "bypassing"), weights("alone"))


def test_draws_from_a_global_generator_get_one_warning(in_step):
    root, errors = in_step
    log = (root / "noisy/logs/worker-0.log").read_text()
    assert "noisy" not in errors[0]
    assert log.count("global generator of torch") == 1


def train_with_a_slow_disk(folder):
    def slow(function):
        return lambda *arguments: (time.sleep(4), function(*arguments))[1]

    writer.save_model = slow(writer.save_model)
    if dist.get_rank() == 1:
        checkpoint_folder._write = slow(checkpoint_folder._write)
    config = TrainerConfig(algorithm_ctor=ActorCriticAlgorithm, num_iterations=1)
    return train(config, create_environment("CartPole-v1", 2), folder, device="cpu").iterations


def test_saving_may_take_longer_than_the_collective_timeout(tmp_path):
    assert in_workers(partial(train_with_a_slow_disk, "run"), 2, timeout=3) == [1, 1]
    assert weights(tmp_path / "run")


def test_a_script_without_a_main_guard_is_told_so():
    Path("script.py").write_text(
        "from alf_ddp import algorithms, environments, training\n"
        "config = training.TrainerConfig(algorithm_ctor=algorithms.ActorCriticAlgorithm)\n"
        "training.train(config, environments.create_environment('CartPole-v1'), num_workers=2)\n"
    )
    with Command("script.py") as job:
        assert job.finish() == 1
        assert 'under `if __name__ == "__main__":`' in job.output
    assert len(list(Path("runs").iterdir())) == 1
