"""Action masks, from the environment to the policy."""

import copy
import math
import runpy
from collections import Counter
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn
from torch.distributions import Categorical

from alf_ddp import InputError, load_policy
from alf_ddp.algorithms import AlgStep, DqnAlgorithm, PPOAlgorithm, SacAlgorithm, Transitions
from alf_ddp.environments import create_environment
from alf_ddp.environments.action_masks import MaskLayout, WithMask
from alf_ddp.environments.backends.batched import open_environment
from alf_ddp.environments.nested_spaces import MaskedObservation
from alf_ddp.environments.wrappers import is_library_code
from alf_ddp.networks import masked
from alf_ddp.networks.masking import MaskedNetwork
from tests.commands import ROOT, weights
from tests.engines import start_engine
from tests.hard_tasks import Ring
from tests.toys import train_briefly


def rings(slots=3, **options):
    return create_environment(None, slots, Ring, options, action_mask=True)


@pytest.mark.parametrize("source", ["key", "method", "info"])
def test_each_source_gives_the_same_masks_in_the_shape_of_the_logits(source):
    mask = open_environment(rings(mask=source, actions="multi"), 0, range(3)).reset().observation[1]
    plain = create_environment(None, 3, Ring, {"mask": "key", "actions": "multi"})
    given = open_environment(plain, 0, range(3)).reset().observation["action_mask"].bool()
    assert torch.equal(mask[:, 0], given[:, :4])
    assert torch.equal(mask[:, 1, :2], given[:, 4:])
    assert not mask[:, 1, 2:].any()


def test_a_mask_may_come_as_one_for_each_entry_and_must_have_only_zeros_and_ones():
    layout = MaskLayout(spaces.MultiDiscrete([3, 2]))
    assert layout.clean((np.int8([0, 1, 1]), [True, False])).tolist() == [0, 1, 1, 1, 0]
    for wrong in ([1, 1, 1, 1], [0, 0, 1, 1, 0.5], [0, -np.inf, 0, 0, 0], None, "11111", []):
        with pytest.raises(ValueError, match="a 0 or a 1 for each of 5 actions"):
            layout.clean(wrong)


def test_an_illegal_action_with_the_highest_logit_has_no_chance_entropy_or_gradient():
    logits = torch.tensor([[0.0, 1e4, math.log(3)]], dtype=torch.float64, requires_grad=True)
    policy = masked(Categorical(logits=logits), torch.tensor([[True, False, True]]))
    assert policy.probs[0].tolist() == pytest.approx([0.25, 0, 0.75])
    assert policy.entropy().item() == pytest.approx(-0.25 * math.log(0.25) - 0.75 * math.log(0.75))
    (policy.log_prob(torch.tensor([0])) + 0 * policy.entropy()).backward()
    assert logits.grad[0].tolist() == pytest.approx([0.75, 0, -0.75])


class Fixed(nn.Module):
    """A user's network, which knows nothing of masks."""

    def __init__(self, observation_space, action_space):
        super().__init__()
        assert isinstance(observation_space, spaces.Dict | spaces.Box)
        self.values = nn.Parameter(torch.tensor([1.0, 9.0, 2.0, 3.0]))

    def forward(self, observation, state):
        rows = observation["observation"] if isinstance(observation, dict) else observation
        return self.values.expand(len(rows), 4), state


@pytest.mark.parametrize("double_q", [False, True])
def test_the_targets_maximum_is_over_the_next_legal_actions(double_q):
    actions, vector = spaces.Discrete(4), torch.zeros(2, 1)
    space = MaskLayout(actions).beside(spaces.Box(0, 1, (1,)))
    dqn = DqnAlgorithm(space, actions, Fixed, double_q=double_q)
    now, following = torch.ones(2, 4).bool(), torch.tensor([[1, 0, 1, 0], [1, 0, 0, 1]]).bool()
    first, second = (MaskedObservation(vector, each) for each in (now, following))
    batch = Transitions(first, torch.tensor([1, 0]), None, None, second, None)
    assert [x.tolist() for x in dqn.train_step(batch, ()).info] == [[9, 1], [2, 3]]


class AllButTheBest(gymnasium.Env):
    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(4)

    def __init__(self, seen):
        self._seen = seen

    def action_masks(self):
        return [1, 0, 1, 1]

    def reset(self, *, seed=None, options=None):
        return np.zeros(1), {}

    def step(self, action):
        self._seen[int(action)] += 1
        return np.zeros(1), 0.0, False, False, {}


@pytest.mark.parametrize(
    ("warm_up", "shares"), [(10**6, [1 / 3, 0, 1 / 3, 1 / 3]), (0, [0.2, 0, 0.2, 0.6])]
)
def test_random_actions_are_uniform_over_the_legal_ones(warm_up, shares):
    seen = Counter()
    recipe = create_environment(None, 100, partial(AllButTheBest, seen), action_mask=True)
    ctor = partial(DqnAlgorithm, q_network_ctor=Fixed, epsilon_greedy=0.6)
    start_engine(ctor, recipe, unroll_length=40, initial_collect_steps=warm_up).iterate(0)
    assert [seen[action] / 4000 for action in range(4)] == pytest.approx(shares, abs=0.025)


def test_sacs_target_entropy_follows_the_number_of_legal_actions():
    actions = spaces.Discrete(4)
    sac = SacAlgorithm(
        MaskLayout(actions).beside(spaces.Box(0, 1, (1,))), actions, initial_alpha=math.e
    )
    mask = torch.tensor([[1, 0, 0, 0], [1, 1, 0, 0]]).bool()
    observation, zeros = MaskedObservation(torch.zeros(2, 1), mask), torch.zeros(2)
    batch = Transitions(observation, zeros.long(), zeros, zeros, observation, zeros.bool())
    terms = sac.calc_loss(batch._replace(info=sac.train_step(batch, ()).info)).extra
    assert terms["alpha"].tolist() == pytest.approx([0, 0.7 * math.log(2)], abs=1e-4)


def test_no_legal_action_is_an_error_with_the_slot_and_the_step():
    with pytest.raises(InputError, match=r"slot \d, at step 3 of an episode, no action is legal"):
        train_briefly(rings(stuck_at=3))


def test_a_users_algorithm_gets_masks_through_the_bundled_networks():
    reinforce = runpy.run_path(ROOT / "examples/own_algorithm.py")["Reinforce"]
    assert train_briefly(rings(), ctor=reinforce).average_return < 0


def test_an_algorithm_that_ignores_the_mask_is_told():
    class Careless(DqnAlgorithm):
        def rollout_step(self, time_step, state):
            return AlgStep(torch.zeros_like(time_step.reward).long())

    with pytest.raises(InputError, match=r"-1, which the mask rules out.*networks\.masked"):
        train_briefly(rings(), ctor=Careless)


def test_a_mask_in_the_observation_is_not_normalized_and_an_unused_one_is_mentioned_once():
    train_briefly(rings(mask="key"), normalize_observations=True)
    assert [len(x) for key, x in weights("run").items() if key.endswith("mean")] == [1, 1, 3]
    train_briefly(create_environment(None, 3, Ring), "plain", evaluate=True)
    said = "offers info['action_mask']. To use it, set create_environment.action_mask"
    assert Path("plain/logs/worker-0.log").read_text().count(said) == 1
    assert "offers" not in Path("run/logs/worker-0.log").read_text()


def test_a_policy_asks_for_the_mask_and_keeps_to_it():
    train_briefly(create_environment("Taxi", 2, action_mask=True))
    policy = load_policy("run")
    assert policy.observation_space == spaces.Discrete(500)
    assert policy.act(np.arange(6), action_mask=np.eye(6))[0].tolist() == list(range(6))
    assert policy.predict(7, action_masks=[0, 0, 0, 1, 0, 0])[0] == 3
    for mask, message in ((None, "Pass it"), ([0] * 6, "no action is legal"), ([1], "each of 6")):
        with pytest.raises(InputError, match=message):
            policy.act(7, action_mask=mask)
    with pytest.raises(InputError, match="action_mask = True"):
        load_policy("run", environment=create_environment("Taxi")).evaluate(1)


class Turns:
    """A batched environment in which the legal action moves on with each step."""

    single_observation_space, single_action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(3)

    def __init__(self, num_envs, device, stuck_at=None):
        self.metadata, self._size, self._stuck_at = (
            {"autoreset_mode": "SameStep"},
            num_envs,
            stuck_at,
        )

    def reset(self, **_):
        self._step = 0
        return torch.zeros(self._size, 1), self._info()

    def step(self, action):
        assert (action == self._step % 3).all()
        self._step += 1
        ended = torch.full((self._size,), self._step % 4 == 0)
        return torch.zeros(self._size, 1), torch.ones(self._size), ended, ended, self._info()

    def close(self):
        pass

    def _info(self):
        mask = torch.eye(3)[self._step % 3].repeat(self._size, 1)
        mask[-1] *= self._step != self._stuck_at
        return {"action_mask": mask}


def test_a_batched_environment_has_masks_too():
    recipe = partial(create_environment, None, 2, Turns, batched=True, action_mask=True)
    assert train_briefly(recipe(), ctor=PPOAlgorithm).average_return == 4
    with pytest.raises(InputError, match="slot 1, at step 2 of an episode, no action is legal"):
        train_briefly(recipe({"stuck_at": 6}), "stuck")


def test_an_episodes_last_mask_is_kept_for_hindsight_to_go_on_from():
    class Ending(gymnasium.Env):
        observation_space = action_space = gymnasium.spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            return 0, {"action_mask": [1, 1]}

        def step(self, action):
            return 0, 0, True, False, {"action_mask": [0, 1]} if action else {}

    env = WithMask(Ending())
    for action, expected in ((1, [False, True]), (0, [True, True])):
        env.reset()
        assert env.step(action)[0].action_mask.tolist() == expected


def test_a_users_network_keeps_its_attributes_under_a_mask():
    network = MaskedNetwork(torch.nn.Linear(2, 3), "q", None)
    assert copy.deepcopy(network).out_features == 3
    assert not hasattr(network, "nothing")


def test_masks_do_not_make_gymnasiums_environment_count_as_a_users():
    """A user's environment is searched for attributes to save, which takes seconds for Taxi."""
    assert is_library_code(WithMask(gymnasium.make("Taxi")))
