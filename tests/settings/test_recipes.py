"""`train --algo NAME --env ID`."""

import re
from pathlib import Path

import gin
import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from alf_ddp import InputError, load_policy, train, train_from_gin, train_from_recipe
from alf_ddp.settings.cookbook import ALGORITHMS, choose_recipe
from tests.commands import ROOT, episodes, metrics, train_here
from tests.toys import VECTOR, Toy, interval, pixels
from tests.training.test_exact import assert_same_bits

DISCRETE, BOX = spaces.Discrete(3), interval(-1, 1, 2)
for _name, _spaces in {
    "Vector": (VECTOR, DISCRETE),
    "Control": (VECTOR, BOX),
    "Unbounded": (VECTOR, interval(-np.inf, np.inf)),
    "Switches": (VECTOR, spaces.MultiDiscrete([2, 3])),
    "Camera": (pixels(36, 36, 3), DISCRETE),
    "Grey": (pixels(40, 40), DISCRETE),
    "CameraControl": (pixels(36, 36, 3), BOX),
    "Mission": (spaces.Dict(image=pixels(7, 7, 3), mission=spaces.Text(4)), DISCRETE),
}.items():
    gymnasium.register(f"Recipe{_name}-v0", lambda spaces=_spaces: Toy(*spaces))

RING = "tests.hard_tasks:Ring-v0"


def shortened(algo):
    settings = {
        "TrainerConfig.num_env_steps": 0,
        "TrainerConfig.num_iterations": 2,
        "TrainerConfig.unroll_length": 6,
        "TrainerConfig.record_steps": False,
        "create_environment.num_parallel_environments": 2,
    }
    if algo != "ac":
        settings["TrainerConfig.num_updates_per_train_iter"] = 1
        settings["TrainerConfig.mini_batch_size"] = 4
    if algo not in ("ac", "ppo", "pqn"):
        settings["TrainerConfig.initial_collect_steps"] = 0
        settings["TrainerConfig.replay_buffer_length"] = 100
    return settings


def flags_for(settings):
    return [f"--gin_param={name}={value}" for name, value in settings.items()]


@pytest.mark.parametrize(
    ("algo", "env", "words"),
    [
        ("ppo", "CartPole-v1", "is ppo, since CartPole-v1 is of the family classic"),
        ("ppo", "Hopper-v5", "is ppo_mujoco,"),
        ("ppo", "FrozenLake-v1", "is ppo_grids,"),
        ("dqn", "ALE/Pong-v5", "is dqn_atari, since ALE/Pong-v5 is an Atari game"),
        ("qrdqn", "PongNoFrameskip-v4", "is dqn_atari with qrdqn_atari,"),
        ("crossq", "Hopper-v5", "is sac_mujoco with crossq_mujoco,"),
        ("dqn", RING, "is dqn_goals, since Ring-v0 has goals"),
        ("ppo", "RecipeVector-v0", "is ppo_box2d, since RecipeVector-v0 is of no known family"),
        ("td7", "RecipeControl-v0", "is td7_mujoco,"),
        ("ppo", "RecipeCamera-v0", "is ppo_atari, since RecipeCamera-v0 shows images"),
        ("dqn", "RecipeGrey-v0", "is dqn_atari,"),
        ("ppo", "RecipeMission-v0", "is ppo_grids,"),
    ],
)
def test_the_recipe_follows_the_family_or_the_spaces(algo, env, words):
    assert words in choose_recipe(algo, env).sentence


FOR_DISCRETE = "CartPole-v1", "RecipeVector-v0", "RecipeCamera-v0", "RecipeMission-v0", "Taxi", RING
FOR_BOXES = "Pendulum-v1", "RecipeControl-v0", "RecipeCameraControl-v0"


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_each_printed_recipe_trains_as_a_file_of_the_users(algo):
    """In a file that is not bundled, a setting that the run never reads would be refused."""
    kinds = ALGORITHMS[algo].action_spaces
    names = [*FOR_DISCRETE * (spaces.Discrete in kinds), *FOR_BOXES * (spaces.Box in kinds)]
    for number, env in enumerate(names):
        Path("mine.gin").write_text(choose_recipe(algo, env).text)
        train_from_gin("mine.gin", shortened(algo), f"run-{number}", device="cpu")
        assert metrics(f"run-{number}")[-1]["updates"] >= 2, env
        assert "has no effect" not in Path(f"run-{number}/logs/worker-0.log").read_text()


def test_the_spaces_are_those_with_the_environments_arguments():
    settings = shortened("td3") | {"create_environment.env_kwargs": {"actions": "box"}}
    train_from_recipe("td3", RING, settings, "run", device="cpu")
    assert "The recipe is sac_goals with td3" in Path("run/config.gin").read_text()


def test_every_file_serves_some_algorithm_and_family(capsys):
    assert train.main(["--show_recipe"]) == 0
    files = {file.stem for file in (ROOT / "alf_ddp/configs/recipes").iterdir()}
    assert files <= set(re.findall(r"\w+", capsys.readouterr().out))


def test_the_command_python_and_the_printed_file_give_one_run(capsys):
    choice, settings = ["--algo=qrdqn", "--env=CartPole-v1"], shortened("qrdqn")
    settings |= {"TrainerConfig.num_iterations": 8, "QrDqnAlgorithm.num_quantiles": 3}
    train_here([*choice, *flags_for(settings)], "command")
    assert "The recipe is dqn_classic with qrdqn, since" in capsys.readouterr().err
    assert "QrDqnAlgorithm.num_quantiles = 3" in Path("command/config.gin").read_text()

    train_from_recipe("qrdqn", "CartPole-v1", settings, "python", device="cpu")
    assert not gin.config_str().strip()
    assert train.main([*choice, "--show_recipe"]) == 0
    Path("mine.gin").write_text(capsys.readouterr().out)
    train_here(["--gin_file=mine.gin", *flags_for(settings)], "printed")
    train_here(["--gin_file=command/config.gin"], "stored")
    for folder in ("python", "printed", "stored"):
        assert_same_bits(folder, "command")
    assert load_policy("command").evaluate(1).mean > 0


def test_a_run_from_a_recipe_goes_on_with_two_workers():
    settings = shortened("ppo") | {"Adam.lr": 1e-3, "TrainerConfig.record_steps": True}
    longer = settings | {"TrainerConfig.num_iterations": 8}
    train_from_recipe("ppo", "CartPole-v1", longer, "whole", device="cpu")
    train_from_recipe("ppo", "CartPole-v1", settings, "parts", device="cpu")
    train_from_recipe("ppo", "CartPole-v1", longer, "parts", device="cpu", num_workers=2)
    assert len(episodes("whole"))
    np.testing.assert_array_equal(episodes("parts"), episodes("whole"))


@pytest.mark.parametrize(
    ("algo", "env", "words"),
    [
        ("dqn", "Pendulum-v1", "These can: ac, ppo, sac, td3, td7, crossq."),
        ("td7", "CartPole-v1", "These can: ac, ppo, dqn, qrdqn, pqn, sac."),
        ("sac", "RecipeUnbounded-v0", "These can: ac, ppo."),
        ("pqn", "RecipeSwitches-v0", "These can: ac, ppo."),
        ("PPO", "CartPole-v1", "Did you mean ppo"),
        ("ppo", "Cartpole-v1", "CartPole"),
        ("ppo", "", "it must be an id"),
    ],
)
def test_what_does_not_fit_is_refused(algo, env, words):
    with pytest.raises(InputError, match=words):
        train_from_recipe(algo, env, root_dir="run")
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--algo=ppo"], "--algo and --env go together"),
        (["--env=CartPole-v1", "--gin_file=ppo_cartpole.gin"], "--algo and --env go together"),
        (["--show_recipe", "--gin_param=Adam.lr=1"], "prints a recipe as it is"),
        (["--algo=ppo", "--env=CartPole-v1", "--gin_param=QNetwork.dueling=True"], "QNetwork"),
    ],
)
def test_flags_that_do_not_go_together_are_refused(capsys, flags, words):
    assert train.main(flags) == 2
    assert words in capsys.readouterr().err
