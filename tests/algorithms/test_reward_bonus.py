"""A bonus joins the rewards that any algorithm learns from. RND is the bundled one."""

from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

from alf_ddp import InputError, load_policy, recordable, train_from_recipe
from alf_ddp.algorithms import (
    ActorCriticAlgorithm,
    Adam,
    DqnAlgorithm,
    LinearSchedule,
    PPOAlgorithm,
    RandomNetworkDistillation,
    RewardBonus,
)
from alf_ddp.environments import create_environment
from tests.commands import episodes, execution, metrics, weights
from tests.toys import (
    VECTOR,
    bandits,
    interval,
    joined,
    noting_batches,
    pixels,
    toys,
    train_briefly,
)


@recordable
class Three(RewardBonus):
    def __init__(self, observation_space, weight=0.5):
        super().__init__(weight)

    def forward(self, observation):
        return 3 * observation[:, 0]


@pytest.mark.parametrize("kind", [ActorCriticAlgorithm, PPOAlgorithm, DqnAlgorithm])
def test_the_algorithm_learns_from_the_bonus_and_the_reported_returns_stay_raw(kind):
    noting, batches = noting_batches(kind)
    train_briefly(bandits(lambda *_: 1), ctor=noting, reward_bonus=Three)
    assert set(joined(batches, lambda batch: batch.reward)) == {1 + 0.5 * 3}
    assert set(episodes("run")[:, 2]) == {1}
    assert metrics("run")[-1]["reward_bonus"] == 1.5


@pytest.mark.parametrize("record_steps", [False, True])
def test_the_weight_follows_its_schedule(record_steps):
    bonus = partial(Three, weight=LinearSchedule(start=1))
    settings = {"num_iterations": 4, "summary_interval": 1, "record_steps": record_steps}
    train_briefly(bandits(), reward_bonus=bonus, **settings)
    assert [row["reward_bonus"] for row in metrics("run")] == pytest.approx([3, 2.25, 1.5, 0.75])
    assert execution("run")["learning"] == ("native" if record_steps else "python")


def test_rnd_by_hand():
    rnd = RandomNetworkDistillation(interval(-99, 99), fc_layer_params=(), output_size=2)
    rnd.head.weight.data, rnd.random_head.weight.data = torch.tensor([[[1.0], [0]], [[0], [3]]])
    rnd.head.bias.data = rnd.random_head.bias.data
    with torch.no_grad():
        rnd.observe(torch.tensor([[8.0], [12.0]]))  # a mean of 10, and a deviation of 2
        observations = torch.tensor([[10.0], [14.0], [90.0]])
        # The error is (x² + 9x²) / 2, for inputs x of 0, 2, and 5 after clipping.
        assert rnd.calc_loss(observations).tolist() == pytest.approx([0, 20, 125])
        assert rnd(observations).tolist() == pytest.approx([-1, (20 - 5) / 5, (125 - 5) / 5])
        rnd.observe(torch.tensor([[10.0], [10.0]]))
    assert rnd.whitening[0].variance.item() == pytest.approx(2)
    assert rnd.moments.tolist() == pytest.approx([0.998 * 5, 0.998 * 25])


def test_rnd_pays_less_for_what_it_has_seen():
    recipe = toys(observation=lambda observation, _: np.abs(observation))
    bonus = partial(RandomNetworkDistillation, optimizer=Adam(lr=3e-3))
    train_briefly(recipe, reward_bonus=bonus, unroll_length=100, num_iterations=12)
    seen, rnd = torch.rand(100, 4), RandomNetworkDistillation(VECTOR)
    torch.nn.ModuleDict({"reward_bonus": rnd}).load_state_dict(weights("run"), strict=False)
    assert rnd(seen).mean() < 0 < rnd(-seen).mean()


class Chain(gymnasium.Env):
    """The fifth cell pays 1 and ends the episode. Some noise keeps every observation novel."""

    observation_space, action_space = interval(-9, 9, 2), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell = 0
        return np.float32([0, self.np_random.random()]), {}

    def step(self, action):
        self.cell = max(0, self.cell + (1 if action else -1))
        observation = np.float32([self.cell, self.np_random.random()])
        return observation, float(self.cell == 4), self.cell == 4, False, {}


gymnasium.register("BonusChain-v0", Chain, max_episode_steps=30)


def test_rnd_does_not_teach_the_policy_to_avoid_a_goal_that_ends_the_episode():
    settings = {
        "TrainerConfig.reward_bonus": RandomNetworkDistillation,
        "TrainerConfig.num_env_steps": 10_000,
        "QNetwork.fc_layer_params": (32,),
    }
    result = train_from_recipe("dqn", "BonusChain-v0", settings, device="cpu")
    assert result.policy.evaluate(10).mean == 1


@pytest.mark.parametrize(
    "bonus",
    [
        lambda space: Three(space),
        partial(RandomNetworkDistillation, fc_layer_params=(8,), weight=lambda progress: 1.0),
    ],
    ids=["lambda", "partial"],
)
def test_a_policy_loads_without_its_bonus(bonus):
    train_briefly(create_environment("CartPole-v1", 2), reward_bonus=bonus)
    for ctor in (None, PPOAlgorithm):
        assert load_policy("run", algorithm_ctor=ctor).evaluate(1).mean > 0


def test_a_resume_refuses_a_changed_bonus():
    def train(weight, **settings):
        train_briefly(toys(), reward_bonus=lambda space: Three(space, weight), **settings)

    train(weight=1)
    with pytest.raises(InputError, match=r"TrainerConfig\.reward_bonus"):
        train(weight=50, num_iterations=3)


def test_rnd_reads_any_observation_and_ignores_a_mask():
    space = spaces.Dict(camera=pixels(5, 5, 3), cell=spaces.Discrete(4), speed=VECTOR)
    bonus = partial(RandomNetworkDistillation, conv_layer_params=((2, 3, 1),))
    train_briefly(toys(space), "parts", reward_bonus=bonus)
    taxi = create_environment("Taxi", 2, action_mask=True)
    train_briefly(taxi, "masked", DqnAlgorithm, reward_bonus=RandomNetworkDistillation)
    assert all(metrics(folder)[-1]["loss/reward_bonus"] > 0 for folder in ("parts", "masked"))
    assert load_policy("masked").evaluate(1).mean < 0


@pytest.mark.parametrize(
    ("settings", "bound"),
    [
        ({"normalize_observations": False}, 1),
        ({"normalize_observations": True}, 10),
        ({"normalize_observations": True, "normalized_observation_clip": None}, np.inf),
    ],
)
def test_the_space_of_a_bonus_describes_the_observations_that_it_gets(settings, bound):
    given, speeds = [], []

    class Noting(RewardBonus):
        def __init__(self, observation_space):
            super().__init__()
            given.append(observation_space)

        def forward(self, observation):
            speeds.extend(observation["speed"].numpy().copy())
            return observation["speed"][:, 0]

    space = spaces.Dict(camera=pixels(5, 5, 3), cell=spaces.Discrete(4), speed=VECTOR)
    train_briefly(toys(space), reward_bonus=Noting, **settings)
    assert given[-1] == spaces.Dict({**space, "speed": interval(-bound, bound, size=4)})
    assert speeds
    assert all(speed in given[-1]["speed"] for speed in speeds)


def test_what_is_no_bonus_is_refused():
    with pytest.raises(InputError, match="it must make a RewardBonus"):
        train_briefly(toys(), reward_bonus=lambda space: torch.nn.Linear(4, 1))


def test_a_bonus_of_another_shape_is_refused():
    class Column(Three):
        def forward(self, observation):
            return observation

    with pytest.raises(InputError, match=r"Column.forward must give one number for each"):
        train_briefly(toys(), reward_bonus=Column)
