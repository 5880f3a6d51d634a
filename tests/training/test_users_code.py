"""Users' networks, algorithms and scripts mean in a run what they seem to mean."""

from argparse import Namespace
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from torch import nn

from alf_ddp import InputError, recordable
from alf_ddp.algorithms import (
    ActorCriticAlgorithm,
    Adam,
    DqnAlgorithm,
    PPOAlgorithm,
    PPOLoss,
    SacAlgorithm,
)
from alf_ddp.distributed import standardize
from alf_ddp.environments import create_environment
from alf_ddp.networks import ValueNetwork
from tests.commands import assert_same_run, episodes, execution, run, weights
from tests.toys import VECTOR, Toy, toys, train_briefly
from tests.workers import in_workers


class Normalized(nn.Module):
    """An encoder or a Q-network. It notes its mode, and whether it is being learned through."""

    output_space = VECTOR

    def __init__(self, calls, observation_space, action_space=None):
        super().__init__()
        self.note, self.norm = calls.append, nn.BatchNorm1d(4)
        self.last = nn.Linear(4, 2 if action_space else 4)

    def forward(self, observation, state=()):
        if self.norm.weight.requires_grad:
            self.note((len(observation), self.norm.training, torch.is_grad_enabled()))
        else:
            self.note(("target", self.norm.training))
        return self.last(self.norm(observation)), state


def test_ppo_acts_and_bootstraps_in_evaluation_mode_and_learns_in_training_mode():
    calls = []
    train_briefly(toys(), ctor=partial(PPOAlgorithm, encoder_ctor=partial(Normalized, calls)))
    assert set(calls) == {(3, False, False), (18, True, True)}
    assert weights("run")["encoder.norm.num_batches_tracked"] == 2 * 4


def test_actor_critic_learns_from_its_steps_and_so_only_bootstraps_in_evaluation_mode():
    calls = []
    ctor = partial(ActorCriticAlgorithm, encoder_ctor=partial(Normalized, calls))
    train_briefly(toys(), ctor=ctor)
    assert set(calls) == {(3, False, False), (3, True, True)}


def test_dqn_acts_and_takes_its_targets_in_evaluation_mode():
    calls = []
    ctor = partial(DqnAlgorithm, q_network_ctor=partial(Normalized, calls))
    train_briefly(toys(slots=1), ctor=ctor, mini_batch_size=8)
    assert {x for x in calls if x[0] != 3} == {
        (1, False, False),
        (8, True, True),
        (8, False, False),
        ("target", False),
    }


def test_sac_draws_its_target_action_in_evaluation_mode():
    class Actor(Normalized):
        def forward(self, observation, state=()):
            return torch.distributions.Categorical(logits=super().forward(observation)[0]), state

    calls = []
    ctor = partial(SacAlgorithm, actor_network_ctor=partial(Actor, calls))
    train_briefly(toys(slots=1), ctor=ctor, mini_batch_size=8)
    assert {x for x in calls if x[0] == 8} == {(8, True, True), (8, False, False)}


def test_a_network_whose_train_keeps_it_exploring_is_left_so():
    class Noisy(Normalized):
        def train(self, mode=True):
            return self

    calls = []
    train_briefly(toys(), ctor=partial(PPOAlgorithm, encoder_ctor=partial(Noisy, calls)))
    assert {training for _, training, _ in calls} == {True}


@recordable
class Doubled(DqnAlgorithm):
    def preprocess_experience(self, experience):
        return experience._replace(reward=2 * experience.reward)


class Standardized(DqnAlgorithm):
    def preprocess_experience(self, experience):
        return experience._replace(reward=standardize(experience.observation[..., 0]))


def test_an_off_policy_algorithm_learns_from_what_its_preprocess_experience_gives():
    train_briefly(toys(), ctor=Doubled, record_steps=True)
    train_briefly(toys(options={"reward_scale": 2}), "scaled", DqnAlgorithm, record_steps=True)
    assert_same_run("run", "scaled", 0)
    assert execution("run")["learning"] == "native"


def test_statistics_taken_there_are_global_even_where_a_worker_has_no_member():
    options = {"ctor": Standardized, "dtype": "float64", "mini_batch_size": 2}
    train_briefly(toys(), "one", **options)
    in_workers(partial(train_briefly, toys(), "three", **options), 3)
    assert_same_run("three", "one")


def made_by(factory=Toy, wrappers=()):
    return create_environment(None, 2, factory, wrappers=wrappers)


def with_arguments(arguments):
    return lambda env: gymnasium.wrappers.TimeLimit(env, arguments.limit)


HIDDEN = {
    "PPOAlgorithm.gamma": lambda x: {"ctor": lambda *both: PPOAlgorithm(*both, gamma=1 / x)},
    "optimizer.lr": lambda x: {"ctor": lambda *both: PPOAlgorithm(*both, optimizer=Adam(lr=x))},
    "td_lambda": lambda x: {
        "ctor": partial(
            lambda v, *both: PPOAlgorithm(*both, loss=PPOLoss(td_lambda=v())), lambda: 1 / x
        )
    },
    "ValueNetwork.activation": lambda x: {
        "ctor": partial(
            PPOAlgorithm,
            value_network_ctor=lambda space: ValueNetwork(space, activation=["elu", "tanh"][x - 2]),
        )
    },
    "x in PPOAlgorithm.optimizer.lr": lambda x: {
        "ctor": partial(PPOAlgorithm, optimizer=Adam(lr=lambda progress: 1e-3 * x))
    },
    "the algorithm from": lambda x: {
        "ctor": lambda *both: [PPOAlgorithm, ActorCriticAlgorithm][x - 2](*both)
    },
    "x in create_environment.env_load_fn": lambda x: {
        "recipe": made_by(lambda: gymnasium.wrappers.TimeLimit(Toy(), x))
    },
    "the code of create_environment.wrappers": lambda x: {
        "recipe": made_by(
            wrappers=[
                (lambda env: gymnasium.wrappers.TimeLimit(env, 2))
                if x == 2
                else (lambda env: gymnasium.wrappers.TimeLimit(env, 3))
            ]
        )
    },
    "arguments.limit": lambda x: {"recipe": made_by(wrappers=[with_arguments(Namespace(limit=x))])},
}


@pytest.mark.parametrize("name", HIDDEN)
def test_a_setting_that_changes_inside_a_function_is_a_changed_run(name):
    def attempt(value, iterations=1, **flags):
        options = {"recipe": made_by()} | HIDDEN[name](value)
        return train_briefly(**options, num_iterations=iterations, flags=flags)

    first = attempt(2)
    assert attempt(2) == first
    with pytest.raises(InputError, match=f"would change .*{name}.*--allow_config_change"):
        attempt(3)
    assert attempt(2, iterations=2).iterations == 2
    if name != "the algorithm from":
        attempt(3, iterations=3, allow_config_change=True)
        assert attempt(3, iterations=3).iterations == 3


def test_what_a_factory_counts_is_no_setting():
    made = [0]

    def make():
        made[0] += 1
        return Toy()

    for iterations in (1, 2, 3):
        assert train_briefly(made_by(make), num_iterations=iterations).iterations == iterations


SCRIPT = """
import gymnasium
from alf_ddp.algorithms import ActorCriticAlgorithm
from alf_ddp.environments import create_environment
from tests.toys import Toy, train_briefly

LEVEL = 0

class Levels(Toy):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, LEVEL, *rest

class Raising(ActorCriticAlgorithm):
    def after_update(self):
        global LEVEL
        LEVEL += 1

gymnasium.register("ByName-v0", "__main__:Levels")

def make():
    return Both(gymnasium.make("ByName-v0"), gymnasium.make("ByClass-v0"))

class Both(gymnasium.Wrapper):
    def __init__(self, env, other):
        super().__init__(env)
        self.other = other

    def reset(self, **arguments):
        self.other.reset(**arguments)
        return self.env.reset(**arguments)

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, reward + 100 * self.other.step(action)[1], *rest

if __name__ == "__main__":
    gymnasium.register("ByClass-v0", Levels)
    for workers in (2, 1):
        LEVEL = 1
        recipe = create_environment(None, 2, make)
        train_briefly(recipe, str(workers), Raising, {"num_workers": workers}, unroll_length=5)
"""


def test_a_scripts_global_is_one_for_its_algorithm_and_its_environments_on_any_workers():
    Path("script.py").write_text(SCRIPT)
    run("script.py")
    for folder in ("1", "2"):
        assert episodes(folder)[:, 2].tolist() == [505, 505, 1010, 1010]


class Maker:
    def __init__(self, limit):
        self.limit = limit

    def __call__(self, env):
        return gymnasium.wrappers.TimeLimit(env, self.limit)


class Own(DqnAlgorithm):
    def __init__(self, *both, scale):
        super().__init__(*both)


def reward_by(function):
    return lambda env: gymnasium.wrappers.TransformReward(env, function)


def handing_on(arguments):
    return lambda env: with_arguments(arguments)(env)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: {"wrappers": [handing_on(Namespace(limit=x))]},
        lambda x: {"wrappers": [Maker(x)]},
        lambda x: {"wrappers": [Maker(x).__call__]},
        lambda x: {"wrappers": [reward_by([np.sign, np.tanh][x - 2])]},
        lambda x: {"wrappers": [reward_by([lambda r: r * 10, lambda r: r / 10][x - 2])]},
        lambda x: {"ctor": lambda *both: Own(*both, scale=x)},
    ],
)
def test_no_changed_function_passes_for_that_of_a_finished_run(make):
    def attempt(value):
        options = make(value)
        return train_briefly(made_by(wrappers=options.pop("wrappers", ())), **options)

    assert attempt(2) == attempt(2)
    with pytest.raises(InputError, match="would change"):
        attempt(3)


def test_a_run_goes_on_with_a_warning_when_its_factory_has_another_path_and_port(capsys):
    for port, logs in [(1, "logs/first"), (2, "logs/second")]:
        recipe = made_by(lambda logs=logs, port=port: Toy())
        assert train_briefly(recipe, num_iterations=port).iterations == port
    assert capsys.readouterr().err.count("Since the last start, this has changed") == 2


def test_a_resume_is_refused_if_the_path_to_its_data_is_mistyped():
    def attempt(folder, iterations):
        def make():
            toy = Toy()
            toy.levels = sorted(map(str, Path(folder).glob("*.txt")))
            return toy

        return train_briefly(made_by(make), num_iterations=iterations)

    Path("data/levels").mkdir(parents=True)
    Path("data/levels/first.txt").touch()
    attempt(folder="data/levels", iterations=1)
    with pytest.raises(
        InputError, match=r"would change folder in .*data/levels.* to .*data/lveels"
    ):
        attempt(folder="data/lveels", iterations=2)


def test_a_folder_that_the_run_itself_has_filled_may_change_at_any_later_start(capsys):
    def attempt(folder, iterations):
        def make():
            Path(folder).mkdir(exist_ok=True)
            Path(folder, "log.txt").touch()
            return Toy()

        return train_briefly(made_by(make), num_iterations=iterations)

    Path("logs").mkdir()
    for iterations, folder in enumerate(["logs/first", "logs/first", "logs/second"], start=1):
        assert attempt(folder=folder, iterations=iterations).iterations == iterations
    assert capsys.readouterr().err.count("Since the last start, this has changed") == 1
