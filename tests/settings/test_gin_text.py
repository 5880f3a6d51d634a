"""Settings that are written as text, and read again."""

import gin
import pytest

from alf_ddp import InputError, load_policy, train_from_gin
from alf_ddp.environments.global_state import GlobalState
from tests.commands import train_gin


def test_config_gin_keeps_the_order_of_a_dict():
    train_gin(
        "run",
        "ppo_tictactoe.gin",
        "create_environment.agent_groups = {'x': 'player_1', 'o': 'player_2'}",
        "create_environment.num_parallel_environments = 2",
        "TrainerConfig.evaluate = False",
        "TrainerConfig.eval_environment = None",
        "TrainerConfig.num_iterations = 1",
    )
    with open("run/config.gin") as file:
        assert "{'x': 'player_1', 'o': 'player_2'}" in file.read()
    assert len(load_policy("run").evaluate(2).returns) == 2


def test_a_worker_gets_a_dict_with_a_macro_in_its_order():
    gin.parse_config(
        "ONE = 1\ncreate_environment.env_kwargs = {'z': [{'b': %ONE, 'a': 2}], 'y': 3}"
    )
    state = GlobalState.capture()
    assert type(gin.query_parameter("create_environment.env_kwargs")) is dict
    gin.clear_config()
    state.restore()
    kwargs = gin.query_parameter("create_environment.env_kwargs")
    assert [*kwargs, *kwargs["z"][0]] == ["z", "y", "b", "a"]


def test_parentheses_after_a_class_that_takes_a_space_are_named_as_the_mistake():
    bonus = "TrainerConfig.reward_bonus = @RandomNetworkDistillation()"
    with pytest.raises(InputError, match="@RandomNetworkDistillation without parentheses"):
        train_from_gin("ppo_cartpole.gin", [bonus], "run")
