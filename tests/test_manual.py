"""The manual's examples, run as they are written but for their length."""

import re
import runpy
import shlex
import sys
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path

import gin
import gymnasium
import nbformat
import numpy as np
import pytest
from nbclient import NotebookClient

from alf_ddp import InputError, TrainingError, train_from_gin
from tests.commands import ROOT, assert_same_run, execution, metrics, run
from tests.hard_tasks import record
from tests.workers import in_workers

SHORT = ["--gin_param=TrainerConfig.num_iterations=2", "--device=cpu"]


def blocks(page, language):
    text = (ROOT / "docs" / page).read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.M | re.S)


def run_commands(block, *training_flags):
    for line in block.replace("\\\n", " ").splitlines():
        _, _, module, *arguments = shlex.split(line)
        gin.clear_config()
        more = training_flags if module == "alf_ddp.train" else []
        assert import_module(module).main([*arguments, *more]) == 0, line


def test_the_tutorial(capsys, monkeypatch):
    environment, settings, use = blocks("tutorial.md", "python")
    Path("thermostat.py").write_text(environment)
    Path("thermostat.gin").write_text(settings)
    workers, _, export = blocks("tutorial.md", "sh")
    monkeypatch.setattr(sys, "path", list(sys.path))
    run_commands(workers, "--gin_param=TrainerConfig.num_env_steps=12000", "--device=cpu")
    assert "bit for bit" in capsys.readouterr().out
    run_commands(export)
    exec(use, {})
    assert capsys.readouterr().out.endswith("[2 0]\n")


def test_the_environment_in_tensors_is_recorded_and_is_learned(capsys):
    (script,) = blocks("tensor-environments.md", "python")
    Path("windy.py").write_text(script)
    runpy.run_path("windy.py", run_name="__main__")
    (folder,) = Path("runs").iterdir()
    assert execution(folder) == {"acting": "native", "learning": "native", "reason": ""}
    assert float(capsys.readouterr().out) > -7  # to stand still earns -16


def test_the_page_for_rsl_rls_users(capsys, monkeypatch):
    Path("examples").symlink_to(ROOT / "examples")
    monkeypatch.setattr(sys, "path", list(sys.path))
    few = "--gin_param=create_environment.num_parallel_environments=4"
    for commands in blocks("robots.md", "sh"):
        run_commands(commands, *SHORT, few)
    assert re.findall("^input  (.*?):", capsys.readouterr().out, re.M) == ["observation.actor"]
    for name in ("drones", "teacher", "student", "tuned"):
        assert execution(f"runs/{name}")["learning"] == "native"
    settings = re.findall(
        r"`([A-Z]\w+|create_environment)\.(\w+)`", (ROOT / "docs/robots.md").read_text()
    )
    assert len(settings) > 25
    for owner, argument in settings:
        gin.bind_parameter(f"{owner}.{argument}", None)


def test_the_two_algorithms_of_a_user(monkeypatch):
    on_policy, off_policy, settings = blocks("writing-an-algorithm.md", "python")[:3]
    Path("my_algorithms.py").write_text(on_policy + off_policy)
    Path("mine.gin").write_text(settings)
    monkeypatch.setattr(sys, "path", list(sys.path))
    run_commands(blocks("writing-an-algorithm.md", "sh")[0].splitlines()[0], *SHORT)
    assert metrics("runs/mine-1")[-1]["updates"] == 8
    more = ["TrainerConfig.algorithm_ctor=@MyActorCritic", "TrainerConfig.num_iterations=150"]
    result = train_from_gin("mine.gin", [*more, "Adam.lr=0.01"], device="cpu", threads_per_worker=1)
    assert result.policy.evaluate(5).mean > 50

    monkeypatch.setattr(
        sys.modules["my_algorithms"].MyActorCritic, "preprocess_experience", lambda *_: None
    )
    with pytest.raises(
        (InputError, TrainingError), match="preprocess_experience returned a NoneType"
    ):
        train_from_gin("mine.gin", more, device="cpu")


def test_the_names_for_stable_baselines3s_users():
    page = (ROOT / "docs/stable-baselines3.md").read_text()
    exec(blocks("stable-baselines3.md", "python")[0].replace("10_000,", "200,"), {})
    settings = re.findall(
        r"`(\w+(?:Config|Algorithm|Loss|Network|_environment)|Adam)\.(\w+)`", page
    )
    assert len(settings) > 25
    for owner, argument in settings:
        gin.bind_parameter(f"{owner}.{argument}", None)


class Unbounded(gymnasium.ActionWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.action_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,))

    def action(self, action):
        return action


class Nested(gymnasium.ActionWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.action_space = gymnasium.spaces.Dict(push=env.action_space)

    def action(self, action):
        return action["push"]


def test_the_table_of_what_works_with_what(monkeypatch):
    lines = (ROOT / "docs/algorithms.md").read_text().split("\n\n")[2].splitlines()
    (_, *algorithms), _, *rows = (re.split(r"`? \| `?", line.strip("| `")) for line in lines)
    data = {
        x: str(record(monkeypatch, Path(x).resolve(), actions=x)[0]) for x in ("discrete", "box")
    }
    for column, name in enumerate(algorithms):
        usual = "discrete" if rows[0][1 + column] == "yes" else "box"
        network = "QNetwork" if "qn" in name else "ActorDistributionNetwork"
        cases = [
            ("Discrete", "discrete", {}),
            ("MultiDiscrete", "multi", {}),
            ("Dict", "box", {"create_environment.wrappers": [Nested]}),
            ("Box", "box", {}),
            ("without bounds", "box", {"create_environment.wrappers": [Unbounded]}),
            ("masks", usual, {"create_environment.action_mask": True}),
            ("Recurrent", usual, {f"{network}.gru_hidden_size": 2}),
            ("Prioritized", usual, {"TrainerConfig.priority_replay": True}),
            ("Hindsight", usual, {"TrainerConfig.her_proportion": 0.5}),
            ("Demonstrations", usual, {"TrainerConfig.demonstrations": data[usual]}),
        ]
        Path("ring.gin").write_text(
            f"TrainerConfig.algorithm_ctor = @{name}\nTrainerConfig.num_iterations = 2\n"
            "TrainerConfig.record_steps = False\ncreate_environment.num_parallel_environments = 2\n"
            "create_environment.env_name = 'tests.hard_tasks:Ring-v0'"
        )
        for (label, *cells), (feature, actions, settings) in zip(rows, cases, strict=True):
            assert feature in label
            settings["create_environment.env_kwargs"] = {"actions": actions}
            with pytest.raises(InputError) if cells[column] == "no" else nullcontext():
                result = train_from_gin("ring.gin", settings, f"{name} {feature}", device="cpu")
            assert cells[column] == "no" or metrics(result.root_dir)[-1]["updates"]


def test_recipes_and_the_sheet(capsys):
    first, printing = blocks("recipes.md", "sh")
    run_commands(first, *SHORT)
    assert blocks("recipes.md", "text")[0].strip() in capsys.readouterr().err
    run_commands(blocks("diagnosing.md", "sh")[0])
    assert Path("sheet.png").stat().st_size
    run_commands(printing.splitlines()[1].removesuffix(" > mine.gin"))
    assert "= @DqnAlgorithm" in capsys.readouterr().out
    exec(blocks("recipes.md", "python")[0].replace("20_000", "500"), {})


def test_the_reward_bonus():
    run_commands(blocks("reward-bonuses.md", "sh")[0], *SHORT)
    assert metrics("runs/rnd")[-1]["reward_bonus"] > 0
    gin.clear_config()
    exec(blocks("reward-bonuses.md", "python")[0], {})
    assert metrics("runs/speed")[-1]["reward_bonus"] > 0
    assert execution("runs/speed")["learning"] == "native"


@pytest.mark.parametrize(
    ("page", "block", "folder", "metric"),
    [
        ("environments.md", 0, "own", "alpha"),
        ("callbacks.md", 0, "watched", "largest_weight"),
        ("curricula.md", 1, "randomized", "average_return"),
        ("privileged-observations.md", 0, "privileged", "average_return"),
        ("extending.md", 0, "modest", "loss/value_size"),
    ],
)
def test_a_guides_example(page, block, folder, metric):
    exec(blocks(page, "python")[block], {})
    assert metrics(f"runs/{folder}")[-1][metric] > 0
    assert execution(f"runs/{folder}")["learning"] == "native"


def test_fine_tuning(capsys):
    run_commands(blocks("fine-tuning.md", "sh")[0], *SHORT)
    page = (ROOT / "docs/fine-tuning.md").read_text()
    assert re.search("^Starting from .*$", page, re.M)[0] in capsys.readouterr().err


def test_the_bundled_callbacks():
    run_commands(blocks("callbacks.md", "sh")[0], *SHORT, "--gin_param=Adam.lr=0")
    assert Path("runs/solved/videos/000000002.mp4").stat().st_size


def test_the_curriculum(capsys):
    exec(blocks("curricula.md", "python")[0], {"__name__": "__main__"})
    assert "Curriculum stopped the run" in capsys.readouterr().out


def test_seeds_and_their_comparison(capsys):
    block = blocks("experiments.md", "sh")[0].replace("1,2,3,4,5", "1,2,3").replace("\\\n", " ")
    *trainings, comparison = block.splitlines()
    output = "".join(run(*shlex.split(line)[1:], *SHORT) for line in trainings)
    run_commands(comparison)
    assert "probability of improvement" in capsys.readouterr().out
    assert Path("seeds.png").stat().st_size
    assert len(re.findall(r"^seed \d: Finished", output, re.M)) == 6
    assert "Acting" not in output

    threads = int(
        re.search(r"(\d+) thread", Path("runs/ppo/seed-2/logs/worker-0.log").read_text())[1]
    )
    settings = {"TrainerConfig.num_iterations": 2, "TrainerConfig.random_seed": 2}
    train_from_gin("ppo_cartpole.gin", settings, "alone", device="cpu", threads_per_worker=threads)
    assert_same_run("runs/ppo/seed-2", "alone", tolerance=0)
    assert Path("runs/ppo/seed-2/config.gin").read_text() == Path("alone/config.gin").read_text()

    exec(blocks("experiments.md", "python")[0], {})
    assert "'value': " in capsys.readouterr().out
    assert Path("lengths.pdf").stat().st_size


def test_the_trackers():
    exec(blocks("experiments.md", "python")[1], {})
    assert "WARNING" not in Path("runs/tracked/logs/worker-0.log").read_text()
    for name in ("wandb", "mlflow"):
        assert '"step": 8000' in Path(f"runs/tracked/trackers/{name}.json").read_text()


def test_optuna_prunes_some_trials_and_finishes_others():
    def tune():
        _, script, *_ = shlex.split(blocks("experiments.md", "sh")[1])
        study = runpy.run_path(ROOT / script)["main"](["--trials=5", "--steps=4400"])
        return {(trial.state.name, trial.value is not None) for trial in study.trials}

    assert in_workers(tune, 1)[0] == {("COMPLETE", True), ("PRUNED", True)}


def test_masks_in_a_trained_policy_and_in_a_users_algorithm(capsys):
    run_commands(blocks("hard-tasks.md", "sh")[0], *SHORT)
    for block in blocks("hard-tasks.md", "python"):
        exec(block, {})
    assert capsys.readouterr().out.startswith("1\n")
    assert metrics("runs/table")[-1]["priority/spread"] > 1


def test_actions_with_several_parts(capsys):
    run_commands(blocks("structured-actions.md", "sh")[0], *SHORT)
    for block in blocks("structured-actions.md", "python"):
        exec(block, {})
    assert capsys.readouterr().out.endswith("torch.Size([8]) torch.Size([8, 1]) torch.Size([8])\n")


def test_several_agents_and_self_play(capsys):
    few = "create_environment.num_parallel_environments=2", "TrainerConfig.num_eval_episodes=2"
    for block in blocks("multi-agent.md", "sh"):
        run_commands(block, *SHORT, *(f"--gin_param={setting}" for setting in few))
    assert "Against the opponent: wins" in capsys.readouterr().out
    assert Path("game.mp4").stat().st_size
    gin.clear_config()
    for block in blocks("multi-agent.md", "python"):
        exec(block, {})
    assert capsys.readouterr().out.startswith("Outcomes(wins=")
    assert {"groups/prey/loss", "info/return/prey"} < metrics("runs/tag")[-1].keys()


def test_the_iterators_options(capsys):
    exec(next(x for x in blocks("adaptive.md", "python") if "drop_last" in x), {})
    ones, squares = capsys.readouterr().out.splitlines()
    assert [8 < int(count) < 24 for count in re.findall(r"\d+", ones)] == [True] * 3
    assert squares.endswith("tensor([64, 81])]")


def test_the_notebook_in_a_jupyter_kernel(monkeypatch):
    for name in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(Path("jupyter").resolve()))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    at_once = """
        assert len(returns.values) == 3
        train(replace(config, num_env_steps=1920, callbacks=[]), environment, "at-once")
        """
    cells = [*blocks("python.md", "python"), re.sub(r"\n +", "\n", at_once)]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    NotebookClient(notebook, timeout=200, kernel_name="python3").execute()
    assert any("image/png" in output.get("data", {}) for output in notebook.cells[-2].outputs)
    shown = "".join(output.get("text", "") for output in notebook.cells[2].outputs)
    assert f"[{metrics('runs/parts')[0]['average_return']}]" in shown
    parts, whole = (metrics(name)[-1] for name in ("runs/parts", "at-once"))
    assert 0 < parts["learning_rate"] < 4e-4
    assert abs(parts["loss"] - whole["loss"]) < 1e-3 * abs(whole["loss"])
