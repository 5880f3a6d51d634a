"""An iteration's updates, with their sampling and their noise, wait in a queue and run together."""

import math
from functools import partial
from unittest import mock

import pytest
import torch

from alf_ddp import recordable
from alf_ddp.algorithms import DqnAlgorithm, PPOAlgorithm, SacAlgorithm
from alf_ddp.engine import execution as execution_module
from alf_ddp.environments import create_environment
from alf_ddp.errors import NotFinite
from alf_ddp.recording import varying
from alf_ddp.recording.backends.native import queue
from alf_ddp.recording.fingerprints import Guard
from alf_ddp.recording.stage import Stage
from tests.commands import assert_same_run, counting_calls, execution, train_here
from tests.engines import learner_of, start_engine
from tests.training.test_exact import EXACT, assert_same_bits
from tests.training.test_resume import flags, kill
from tests.workers import in_workers

REPLAY = {"initial_collect_steps": 8, "replay_buffer_length": 200, "unroll_length": 2}


@pytest.fixture(autouse=True)
def _early_minor_stages(monkeypatch):
    """A short run would otherwise end before the samplers and the targets are recorded."""
    monkeypatch.setattr(execution_module, "_FIRST_MINOR_UPDATE", 3)


def warmed_up(ctor, env="CartPole-v1", iterations=5, **settings):
    settings = {"mini_batch_size": 8, "num_updates_per_train_iter": 4} | settings
    engine = start_engine(ctor, create_environment(env, 4), **settings)
    for _ in range(iterations):
        engine.iterate(0)
    return engine


@pytest.mark.parametrize(
    ("ctor", "env", "settings", "calls_besides"),
    [
        # Two for each step, then the values at the unroll's end, the normalizers and the targets.
        (PPOAlgorithm, "CartPole-v1", {"unroll_length": 2, "normalize_rewards": True}, 7),
        (SacAlgorithm, "Pendulum-v1", REPLAY, 2),
    ],
)
def test_an_iterations_updates_are_one_native_call(ctor, env, settings, calls_besides):
    engine = warmed_up(ctor, env, iterations=20, **settings)
    engine.iterate(0, is_undisturbed=True)
    before = engine.algorithm.num_updates
    with counting_calls(queue._run, Stage.as_python, Stage._record, Guard.find_change) as calls:
        engine.iterate(0, is_undisturbed=True)
    assert engine.algorithm.num_updates == before + 4
    assert calls == {"_run": 1 + calls_besides}


@pytest.mark.parametrize("name", ["ppo-lstm", "dqn", "sac-mixed-normalized-sequences"])
def test_recorded_samplers_normalizers_and_targets_give_pythons_run(name):
    train_here(flags(name, "num_iterations=9"), "native")
    train_here(flags(name, "num_iterations=9", "record_steps=False"), "python")
    assert "torch" not in execution("native")["reason"]
    assert_same_run("native", "python")


@pytest.mark.parametrize("name", ["ppo-normalized", "td3-normalized"])
def test_they_keep_their_bits_through_a_kill_and_on_other_workers(name):
    def run(folder):
        with mock.patch.object(execution_module, "_FIRST_MINOR_UPDATE", 3):  # in the workers too
            train_here(flags(name, *EXACT, "num_iterations=9"), folder)

    run("alone")
    kill(partial(run, "run"), 3, iteration=8)
    in_workers(partial(run, "run"), 2)
    assert_same_bits("run", "alone")


def test_stacked_frames_are_gathered_as_python_does():
    def minibatch(**settings):
        recipe = create_environment(
            "BreakoutNoFrameskip-v4",
            1,
            env_kwargs={"img_height": 8, "img_width": 8, "max_episode_steps": 5},
        )
        engine = start_engine(
            DqnAlgorithm, recipe, **REPLAY | settings | {"initial_collect_steps": 99}
        )
        engine.algorithm.num_updates = 3
        with learner_of(engine).running():
            learner_of(engine)._collector.fill_replay(12, keeps_unroll=False)
        sampler = learner_of(engine)._replay_sampler
        *_, last = sampler.minibatches(range(2), n_step=3, gamma=0.5, beta=0)
        return last.rows.batch, sampler._stage.has_played

    (ours, has_played), (theirs, _) = minibatch(), minibatch(record_steps=False)
    assert has_played
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@recordable
class ReadsItsOwnBuffer(DqnAlgorithm):
    def __init__(self, *spaces):
        super().__init__(*spaces)
        self.register_buffer("count", torch.zeros(()))

    def calc_loss(self, experience):
        self.summarize("count", varying(lambda: self.count.item()))
        return super().calc_loss(experience)

    @recordable
    def after_update(self):
        self.count += 1


def test_a_users_function_sees_what_the_updates_before_it_have_written():
    engine = warmed_up(ReadsItsOwnBuffer, **REPLAY)
    assert learner_of(engine).execution.describe()["reason"] == ""
    assert engine.summaries.totals()["count"] == (sum(range(20)), 20)


class Poisoned(DqnAlgorithm):
    def calc_loss(self, experience):
        losses = super().calc_loss(experience)
        extra = varying(self.poison) * losses.loss
        return losses._replace(loss=losses.loss + extra, extra={"poison": extra})

    def poison(self):
        return math.nan if self.num_updates == 21 else 0.0


def test_a_loss_that_is_not_finite_drops_the_updates_that_were_queued_after_it(monkeypatch):
    monkeypatch.setattr(Poisoned.poison, "__module__", "alf_ddp.test")  # so that nothing waits
    ctor = partial(recordable(Poisoned), target_update_period=1, target_update_tau=0.5)
    engine, twin = (warmed_up(ctor, **REPLAY) for _ in range(2))
    with counting_calls(queue._run) as calls, pytest.raises(NotFinite, match="loss/poison"):
        engine.iterate(0)
    assert (calls["_run"], engine.algorithm.num_updates) == (3, 21)
    learner_of(twin).sizes = learner_of(twin).sizes._replace(updates=1)
    twin.iterate(0)
    torch.testing.assert_close(
        engine.algorithm.state_dict(), twin.algorithm.state_dict(), rtol=0, atol=0
    )


@recordable
class ReadsTheProgress(DqnAlgorithm):
    def calc_loss(self, experience):
        self.summarize("progress", self.progress)
        return super().calc_loss(experience)


def test_what_the_engine_itself_changes_is_seen_although_no_users_code_has_run():
    engine = warmed_up(ReadsTheProgress, **REPLAY)
    for progress in (0, 0, 0.5):
        engine.iterate(progress, is_undisturbed=True)
    assert engine.summaries.totals()["progress"][0] == 4 * 0.5
