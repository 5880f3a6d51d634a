"""Callbacks steer a run alike on any number of workers, and through a restart."""

import json
import os
import random
import signal
import time
from datetime import timedelta
from functools import partial
from pathlib import Path

import av
import gymnasium
import numpy as np
import pytest
import torch
import torch.distributed as dist
from gymnasium import spaces

from alf_ddp import InputError, Interrupted, TrainingError, load_policy, train_from_gin
from alf_ddp.algorithms import Adam, PPOAlgorithm
from alf_ddp.distributed.collectives import rank, world_size
from alf_ddp.environments import create_environment, current_slot
from alf_ddp.training import (
    Callback,
    SaveVideos,
    StopAfterTime,
    StopAtReturn,
    StopWithoutImprovement,
    TrainerConfig,
    train,
)
from tests.commands import ROOT, assert_same_run, episodes, metrics, weights
from tests.training.test_resume import kill, starts
from tests.workers import in_workers, outcomes


class Ladder(gymnasium.Env):
    """Its level shows at once in the reward, and from the next reset on in the episode's length."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (2,)), spaces.Discrete(2)

    def __init__(self):
        self.level, self._slot = 1, current_slot().number

    def climb(self, by):
        self.level += by
        return self._slot, self.level

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._left = int(self.np_random.integers(3, 9)) + self.level
        return self._observe(), {}

    def step(self, action):
        self._left -= 1
        return self._observe(), float(action) + self.level / 20, not self._left, False, {}

    def _observe(self):
        return np.float32([self._left / 10, self.level])


class Curriculum(Callback):
    def __init__(self):
        self.level = 1

    def on_iteration(self, run):
        run.summarize("level", self.level)

    def on_summary(self, run, metrics):
        if (metrics["average_return"] or 0) > 3 + 1.5 * self.level:
            self.level += 1
            results = run.call_environments("climb", by=np.int64(1))
            assert results == [(slot, self.level) for slot in range(5)]

    def state_dict(self):
        return {"level": self.level}

    def load_state_dict(self, state):
        self.level = state["level"]


class Calling(Callback):
    """Each hook is a given function."""

    def __init__(self, **hooks):
        for name, function in hooks.items():
            setattr(self, name, lambda *given, function=function: function(*given) or None)


def go(folder, *callbacks, recipe=None, flags=None, **settings):
    defaults = {
        "algorithm_ctor": partial(PPOAlgorithm, optimizer=Adam(lr=0.01)),
        "unroll_length": 4,
        "num_iterations": 6,
        "summary_interval": 2,
        "num_updates_per_train_iter": 1,
        "record_steps": False,
        "dtype": "float64",
    }
    config = TrainerConfig(callbacks=callbacks, **defaults | settings)
    recipe = recipe or create_environment(None, 5, Ladder)
    return train(config, recipe, folder, device="cpu", threads_per_worker=1, **flags or {})


def climb(folder, *more, **settings):
    settings = {"num_iterations": 100, "checkpoint_interval": 5, "record_steps": True} | settings
    return go(folder, Curriculum(), StopAtReturn(10, min_episodes=1), *more, **settings)


def iterations(folder):
    return [row["iteration"] for row in metrics(folder)]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    result = climb(tmp_path_factory.mktemp("curriculum"))
    rows = metrics(result.root_dir)
    assert result.stopped_by == "StopAtReturn"
    assert rows[-1]["average_return"] >= 10 > max(row["average_return"] for row in rows[:-1])
    levels = {row["iteration"]: row["level"] for row in rows}
    assert 1 < levels[10] < levels[16] < rows[-1]["level"]  # what follows cuts in between
    return result.root_dir


def test_a_curriculum_with_a_stop_is_the_same_run_on_three_workers(unbroken):
    in_workers(partial(climb, "run"), 3)
    assert_same_run("run", unbroken)


def test_a_curriculum_goes_on_after_kills_on_other_workers(unbroken):
    kill(partial(climb, "run"), 1, iteration=13)
    kill(partial(climb, "run"), 2, iteration=18)
    climb("run")
    assert starts("run") == [(1, 0), (2, 10), (1, 15)]
    assert_same_run("run", unbroken)
    assert "WARNING" not in Path("run/logs/worker-0.log").read_text()


@pytest.mark.parametrize("options", [{"slots_per_process": 2}, {"overlap": True}], ids=str)
def test_calls_reach_and_come_back_to_slots_in_processes_and_in_halves(unbroken, options):
    recipe = create_environment(None, 5, Ladder, **options)
    kill(partial(climb, "run", recipe=recipe), 1, iteration=13)
    in_workers(partial(climb, "run", recipe=recipe), 1)
    assert_same_run("run", unbroken)


def test_in_exact_mode_a_killed_curriculum_has_the_same_bits():
    run = partial(climb, exact_blocks=2, dtype="float32", num_iterations=16, record_steps=False)
    run("unbroken")
    kill(partial(run, "run"), 2, iteration=13)
    run("run")
    assert_same_run("run", "unbroken", weights_tolerance=0)


def test_a_signal_shows_callbacks_no_summary_that_an_unbroken_run_lacks(unbroken):
    ends = []
    strike = Calling(
        on_iteration=lambda run: run.iteration == 11 and signal.raise_signal(signal.SIGTERM),
        on_end=lambda run: ends.append((run.iteration, run.is_finished)),
    )
    with pytest.raises(Interrupted):
        climb("run", strike)
    climb("run", strike)
    assert ends == [(11, False), (iterations(unbroken)[-1], True)]
    lines = Path("run/metrics.jsonl").read_text().splitlines(keepends=True)
    assert json.loads(lines.pop(5))["iteration"] == 11
    Path("run/metrics.jsonl").write_text("".join(lines))
    assert_same_run("run", unbroken, tolerance=1e-12, weights_tolerance=0)


def test_calls_hold_where_the_open_episodes_cannot_come_back():
    seen = []
    go("run", Calling(on_start=lambda run: run.call_environments("climb", 2)), num_iterations=1)
    look = Calling(on_start=lambda run: seen.extend(run.call_environments("climb", 0)))
    recipe = create_environment(None, 2, Ladder)
    go("run", look, recipe=recipe, num_iterations=2, flags={"allow_config_change": True})
    assert seen == [(0, 3), (1, 3)]


def test_calls_reach_a_batched_environment_and_hold_after_a_resume(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    from batched_environment import Pucks

    class Counting(Pucks):
        count = 0

        def add(self):
            self.count += 1
            return self.count

    seen = []
    add = Calling(on_iteration=lambda run: seen.extend(run.call_environments("add")))
    for limit in (2, 3):
        recipe = create_environment(None, 4, Counting, batched=True)
        go("run", add, recipe=recipe, num_iterations=limit, dtype="float32")
    assert seen == [1, 2, 3]


def test_every_worker_has_every_hook_with_the_lines_of_the_file_and_the_same_draws():
    def noted():
        log = []

        def note(hook, run, *row):
            draws = random.random(), np.random.rand(), torch.rand(()).item()
            log.append((hook, run.iteration, run.env_steps, *row, draws))

        hooks = "on_start", "on_iteration", "on_evaluation", "on_summary", "on_end"
        every = Calling(**{hook: partial(note, hook) for hook in hooks})
        chiefs = []
        chief = Calling(
            on_end=lambda run: chiefs.append(run.is_chief), close=lambda: chiefs.append(9)
        )
        settings = {"evaluate": True, "eval_interval": 3, "num_eval_episodes": 2}
        go("run", every, chief, num_iterations=4, exact_blocks=2, **settings)
        return log, chiefs

    (log, chiefs), (other_log, other_chiefs) = in_workers(noted, 2)
    assert log == other_log
    assert (chiefs, other_chiefs) == ([True, 9], [False, 9])
    assert " ".join(f"{hook[3:]}:{iteration}" for hook, iteration, *_ in log) == (
        "start:0 iteration:1 iteration:2 summary:2 iteration:3 evaluation:3 summary:3 "
        "iteration:4 evaluation:4 summary:4 end:4"
    )
    assert all(steps == 20 * iteration for _, iteration, steps, *_ in log)
    assert [entry[3] for entry in log if entry[0] == "on_summary"] == metrics("run")
    assert len({entry[-1] for entry in log}) == len(log)


@pytest.mark.parametrize(("hook", "last"), [("on_iteration", 1), ("on_summary", 2)])
def test_one_workers_stop_ends_the_run_as_a_finished_one(hook, last):
    stop = Calling(**{hook: lambda run, *_: rank() == 1 and run.stop()})
    run = partial(go, "run", stop, evaluate=True, num_eval_episodes=2)
    for result in in_workers(run, 2):
        assert (result.iterations, result.stopped_by) == (last, "Calling")
    assert iterations("run") == [last]
    assert json.loads(Path("run/run.json").read_text())["starts"][0]["stopped_by"] == "Calling"
    assert "eval/average_return" in metrics("run")[0]
    assert Path("run/best_model.safetensors").exists()
    assert (run().iterations, run().stopped_by, len(starts("run"))) == (last, "Calling", 1)


def test_a_stopped_run_goes_on_once_its_limit_or_that_callback_has_changed():
    stop_at = partial(StopAtReturn, min_episodes=1)
    assert go("run", stop_at(0)).iterations == 2
    assert go("run", StopAfterTime(1e6), stop_at(0)).iterations == 2
    assert go("run", stop_at(0), num_iterations=9).iterations == 4
    assert go("run", stop_at(0.5), num_iterations=9).iterations == 6
    result = go("run", num_iterations=9)
    assert (result.iterations, result.stopped_by) == (9, None)
    go("unbroken", num_iterations=9)
    assert_same_run("run", "unbroken", tolerance=0)


def test_patience_counts_values_in_a_row_and_comes_through_a_resume():
    scores = [1, 3, 3.4, 2, 4, 4.5, 4.2, 4.1, 9]
    score = Calling(on_iteration=lambda run: run.summarize("score", scores[run.iteration - 1]))
    used = StopWithoutImprovement(patience=3, min_delta=0.5, metric="score")
    run = partial(go, summary_interval=1, num_iterations=9)
    assert run("run", score, used, num_iterations=7).stopped_by is None
    assert run("run", score, StopWithoutImprovement(3, 0.5, "score")).iterations == 8
    assert run("again", score, used).iterations == 8


def test_a_time_limit_ends_a_run_without_another():
    result = go("run", StopAfterTime(0.3), num_iterations=0, summary_interval=1)
    seconds = [row["seconds"] for row in metrics("run")]
    assert result.stopped_by == "StopAfterTime"
    assert max(seconds[:-2], default=0) < 0.3 <= seconds[-2]


def test_a_misspelt_metric_gets_one_warning(capsys):
    go("run", StopAtReturn(1, "average_retrun"))
    assert capsys.readouterr().err.count("Did you mean average_return") == 1


def test_habits_that_do_nothing_here_get_one_warning_each(capsys):
    class Habits(Callback):
        def on_iteration(self, run):
            return False

        def on_evaluation(self, run, metrics): ...

    assert go("run", Habits()).iterations == 6
    output = capsys.readouterr().err
    assert output.count("call run.stop()") == output.count("on_evaluation needs") == 1


def test_a_callbacks_metric_is_not_mixed_into_the_runs():
    with pytest.raises(InputError, match="has a metric 'learning_rate'"):
        go("run", Calling(on_start=lambda run: run.summarize("learning_rate", 5)))


def test_a_slow_callback_is_waited_for_and_may_communicate():
    def slowly(run, metrics):
        time.sleep(0.5 * run.is_chief)
        total = torch.tensor(1)
        dist.all_reduce(total)
        assert total == world_size()
        time.sleep(3 * run.is_chief)

    def run():
        flags = {"collective_timeout": 2}
        shorten = partial(dist.distributed_c10d._set_pg_timeout, timedelta(seconds=2))
        slow = Calling(on_summary=slowly, on_iteration=lambda run: shorten())
        return go("run", slow, num_iterations=1, flags=flags).seconds

    assert max(in_workers(run, 2)) < 3


@pytest.mark.parametrize("hook", ["on_iteration", "on_summary"])
def test_a_call_on_one_worker_alone_is_refused(hook):
    alone = Calling(**{hook: lambda run, *_: run.is_chief and run.call_environments("climb", 1)})
    error = outcomes(partial(go, "run", alone), 2)[0]
    assert isinstance(error, InputError)
    assert "Calling uses call_environments on some workers only" in str(error)


def test_an_error_has_the_callbacks_own_traceback_and_keeps_the_summary():
    def divide(run, metrics):
        return 1 / 0

    with pytest.raises(TrainingError, match=r"failed in Calling\.on_summary") as caught:
        go("run", Calling(on_summary=divide))
    assert "in divide\n    return 1 / 0" in str(caught.value)
    assert "alf_ddp/" not in str(caught.value)
    assert iterations("run") == [2]


class Counting(Callback):
    def __init__(self, size=1):
        self.size, self.count = size, 0

    def on_iteration(self, run):
        self.count += 1


def test_a_resume_brings_a_callbacks_count_back_and_warns_of_changed_callbacks(capsys):
    go("run", Counting(), num_iterations=1)
    go("run", StopAfterTime(1e6), counting := Counting(), num_iterations=2)
    assert counting.count == 2
    assert "warning" not in capsys.readouterr().err
    go("run", Counting(2), num_iterations=3)
    assert "from [Counting {'size': 1}] to [Counting {'size': 2}]" in capsys.readouterr().err
    with pytest.raises(InputError, match="holds a finished run"):
        go("run", Counting(3), num_iterations=3)


def test_a_gin_file_names_a_users_callback_which_a_policy_does_without():
    Path("mine.py").write_text(
        "from alf_ddp.training import Callback\n"
        "class StopAt(Callback):\n"
        "    def __init__(self, last):\n"
        "        self.last = last\n"
        "        open('made', 'w').close()\n"
        "    def on_iteration(self, run):\n"
        "        if run.iteration == self.last:\n"
        "            run.stop()\n"
    )
    Path("mine.gin").write_text(
        "include 'ac_cartpole.gin'\nimport mine\n"
        "TrainerConfig.callbacks = [@StopAt()]\nStopAt.last = 2\n"
    )
    assert train_from_gin("mine.gin", (), "run").iterations == 2
    assert train_from_gin("run/config.gin", ["StopAt.last = 3"], "run").iterations == 3
    os.remove("made")
    load_policy("run")
    assert not Path("made").exists()


def test_a_video_at_each_evaluation_leaves_the_run_as_it_is():
    recipe = create_environment("CartPole-v1", 2, env_kwargs={"max_episode_steps": 6})
    run = partial(go, recipe=recipe, evaluate=True, eval_interval=4, num_eval_episodes=1)
    run("run", SaveVideos(".gif"))
    run("plain")
    assert_same_run("run", "plain", tolerance=0)
    assert sorted(os.listdir("run/videos")) == ["000000004.gif", "000000006.gif"]
    with av.open("run/videos/000000006.gif") as video:
        assert len(list(video.decode(video=0))) == 6


def test_an_environment_that_cannot_be_drawn_costs_one_warning(capsys):
    go("run", SaveVideos(), evaluate=True, eval_interval=2, num_eval_episodes=1)
    assert capsys.readouterr().err.count("goes on without videos") == 1
    assert len(episodes("run"))
    assert weights("run")


class Misspelt(Callback):
    def on_evalution(self, run, metrics): ...


class HalfSaved(Callback):
    def state_dict(self):
        return {}


class Unsavable(HalfSaved):
    def state_dict(self):
        return {"file": Path()}

    def load_state_dict(self, state): ...


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Curriculum, r"Write Curriculum\(\) with parentheses"),
        (lambda: print, "subclass of alf_ddp.training.Callback"),
        (Misspelt, "Did you mean on_evaluation"),
        (type("Old", (Callback,), {"_on_step": lambda self: True}), "Use on_iteration"),
        (HalfSaved, "needs both"),
        (Unsavable, "cannot hold users/Unsavable/file"),
        (SaveVideos, "needs TrainerConfig.evaluate"),
        (partial(SaveVideos, "avi"), "must be '.mp4'"),
        (partial(StopAtReturn, "475"), "must be a number"),
        (partial(StopAtReturn, 1, "eval/average_return"), "needs TrainerConfig.evaluate"),
        (partial(StopWithoutImprovement, 0), "at least 1"),
    ],
)
def test_a_callback_that_cannot_work_is_refused_before_there_is_a_folder(make, words):
    with pytest.raises(InputError, match=words):
        go("run", make())
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("clmb", 1), "Did you mean climb"),
        (("reset",), "cannot call 'reset'"),
        (("climb", print), "cannot hold the arguments of climb"),
    ],
)
def test_a_call_that_cannot_be_made_or_kept_is_refused(arguments, words):
    with pytest.raises(InputError, match=words):
        go("run", Calling(on_start=lambda run: run.call_environments(*arguments)))


class Gadgets(gymnasium.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.boosted, self.steps, self.weights = 0, 0, np.ones(1)

    def boost(self, steps):
        self.boosted = steps

    def weigh(self, weights):
        self.weights = weights

    def inverse_steps(self):
        return 1 / self.steps

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        reward = reward * self.weights[0] + self.boosted
        self.boosted, self.steps = max(self.boosted - 1, 0), self.steps + 1
        return observation, reward, *rest


def test_calls_that_read_or_wear_off_or_reuse_an_array_and_late_metrics_come_through_a_kill():
    weights = np.ones(1)

    def meddle(run, metrics):
        weights[:] = run.iteration
        run.call_environments("weigh", weights)
        run.call_environments("inverse_steps")
        run.summarize("late", run.iteration)
        if run.iteration == 1:
            run.call_environments("boost", 3)

    recipe = create_environment(None, 5, Ladder, wrappers=[Gadgets])
    settings = {"recipe": recipe, "summary_interval": 1, "checkpoint_interval": 5}
    run = partial(go, num_iterations=7, **settings)
    run("unbroken", Calling(on_summary=meddle))
    kill(partial(run, "run", Calling(on_summary=meddle)), 1, iteration=6)
    run("run", Calling(on_summary=meddle))
    assert_same_run("run", "unbroken", tolerance=1e-12, weights_tolerance=0)
    assert Path("run/logs/worker-0.log").read_text().count("call of inverse_steps failed") == 1


def test_after_a_signal_no_worker_leaves_before_all_have_closed():
    def close():
        time.sleep(0.5 * (rank() == 0))
        Path(f"closed-{rank()}").touch()

    def run():
        strike = Calling(on_start=lambda run: signal.raise_signal(signal.SIGTERM), close=close)
        with pytest.raises(Interrupted):
            go("run", strike)
        return Path("closed-0").exists()

    assert in_workers(run, 2) == [True, True]
