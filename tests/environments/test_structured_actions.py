"""`Dict`, `Tuple` and `MultiBinary` actions, from the policy to the environment and the export."""

import math
from functools import partial

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from torch.distributions import Categorical, Independent, Normal

from alf_ddp import InputError, recordable, train_from_gin
from alf_ddp.algorithms import (
    ActorCriticAlgorithm,
    AlgStep,
    DqnAlgorithm,
    LossInfo,
    OffPolicyAlgorithm,
    PPOAlgorithm,
)
from alf_ddp.environments import create_environment
from alf_ddp.networks import (
    ActorDistributionNetwork,
    StructuredDistribution,
    make_network,
    masked,
    mode,
)
from tests.agents.test_same_run import run
from tests.commands import NATIVE, assert_same_run, execution, metrics
from tests.toys import train_briefly
from tests.training.test_resume import kill

ACTIONS = spaces.Dict(
    move=spaces.Discrete(3, start=-1),
    arm=spaces.Tuple([spaces.Box(2, 5, (2,), np.float64), spaces.MultiDiscrete([2, 3])]),
    lights=spaces.MultiBinary(2),
)


class Rover(gymnasium.Env):
    """It refuses an action that is outside its space, or that its mask has ruled out."""

    observation_space = spaces.Box(-1, 1, (2,), np.float32)
    action_space = ACTIONS

    def __init__(self, is_masked=False):
        self._is_masked = is_masked

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._steps = 0
        return self._observe()

    def step(self, action):
        assert ACTIONS.contains(action), action
        chosen = [action["move"] + 1, *action["arm"][1], *action["lights"]]
        assert not self._is_masked or all(x[y] for x, y in zip(self._legal, chosen, strict=True))
        self._steps += 1
        observation, info = self._observe()
        return observation, sum(chosen) + action["arm"][0].sum(), self._steps == 7, False, info

    def _observe(self):
        draws = [self.np_random.random(count) for count in (3, 2, 3, 2, 2)]
        self._legal = legal = [x >= min(x.max(), 0.5) for x in draws]
        mask = {"lights": np.stack(legal[3:]), "arm": (None, tuple(legal[1:3])), "move": legal[0]}
        return self.np_random.uniform(-1, 1, 2), {"action_mask": mask}


def rovers(is_masked=True):
    return create_environment(None, 5, partial(Rover, is_masked), action_mask=is_masked)


@recordable
class Imitating(OffPolicyAlgorithm):
    """A user's algorithm, which raises the probability of replayed actions by their rewards."""

    def __init__(self, observation_space, action_space):
        super().__init__()
        both = observation_space, action_space
        self.actor = make_network("actor", "actor", ActorDistributionNetwork, *both)

    def rollout_step(self, time_step, state):
        return AlgStep(self.sample(self.actor(time_step.observation)[0]))

    def train_step(self, batch, state):
        return AlgStep(info=self.actor(batch.observation)[0].log_prob(batch.action))

    def calc_loss(self, experience):
        return LossInfo(-experience.info * experience.reward)


def test_a_structured_policy_adds_up_its_parts_and_masks_each_by_its_name():
    aim = Independent(Normal(torch.tensor([[3.0]]), 2.0), 1)
    move = Categorical(torch.tensor([[0.5, 0.3, 0.2]]))
    policy = StructuredDistribution({"z": (aim, move)})
    policy = masked(policy, {"z.1": torch.tensor([[False, True, True]])})
    action = {"z": (torch.tensor([[5.0]]), torch.tensor([2]))}
    density = math.exp(-0.5) / (2 * math.sqrt(2 * math.pi))
    assert policy.log_prob(action).item() == pytest.approx(math.log(0.4 * density))
    entropy = math.log(2 * math.sqrt(2 * math.pi * math.e) / (0.6**0.6 * 0.4**0.4))
    assert policy.entropy().item() == pytest.approx(entropy)
    assert [part.item() for part in mode(policy)["z"]] == [3, 1]


@pytest.mark.parametrize(
    ("ctor", "settings"),
    [
        (PPOAlgorithm, {"mini_batch_size": 10, "num_updates_per_train_iter": 1}),
        (Imitating, {"mini_batch_size": 10, "initial_collect_steps": 60}),
    ],
)
def test_masked_runs_are_recorded_and_keep_their_bits_through_a_kill_on_two_workers(ctor, settings):
    job = partial(run, ctor, rovers(), settings)
    job("alone")
    assert execution("alone") == NATIVE
    kill(job, workers=2, iteration=5)
    job()
    assert_same_run("run", "alone", tolerance=1e-12, weights_tolerance=0)


def test_act_and_the_export_give_the_same_valid_and_legal_actions():
    policy, env = train_briefly(rovers(), ctor=ActorCriticAlgorithm).policy, Rover(is_masked=True)
    names = ["action.move", "action.arm.0", "action.arm.1", "action.lights"]
    assert sorted(
        line.split()[1][:-1] for line in policy.export("a.onnx").splitlines()[2:]
    ) == sorted(names)
    session, (observation, info) = onnxruntime.InferenceSession("a.onnx"), env.reset(seed=0)
    for _ in range(6):
        mask = info["action_mask"]
        action, _ = policy.act(observation, action_mask=mask)
        parts = {"move": [mask["move"]], "arm": mask["arm"][1], "lights": mask["lights"]}
        flat = np.concatenate([row for key in ACTIONS for row in parts[key]])
        inputs = {"observation": [observation.astype(np.float32)], "action_mask": [flat]}
        expected = action["move"], *action["arm"], action["lights"]
        for exported, own in zip(session.run(names, inputs), expected, strict=True):
            np.testing.assert_allclose(exported[0], own, atol=1e-6)
        observation, *_, info = env.step(action)
    batch, _ = policy.act(np.zeros((4, 2)), greedy=False, action_mask=np.ones((4, 12)))
    assert batch["arm"][0].shape == (4, 2)


def test_multi_binary_actions_are_learned():
    class Switches(gymnasium.Env):
        observation_space, action_space = spaces.Discrete(1), spaces.MultiBinary((2, 2))

        def reset(self, *, seed=None, options=None):
            return 0, {}

        def step(self, action):
            assert self.action_space.contains(action)
            return 0, (action == np.eye(2)).sum(), True, False, {}

    result = train_briefly(create_environment(None, 8, Switches), num_iterations=5)
    assert result.policy.act(0)[0].tolist() == [[1, 0], [0, 1]]


def test_the_bundled_task_with_a_discrete_and_a_continuous_part_is_solved():
    result = train_from_gin("ppo_tools.gin", {"TrainerConfig.num_env_steps": 30_000}, "run")
    assert metrics("run")[-1]["average_return"] > 7  # random actions get under 2
    assert result.policy.evaluate(20).mean > 9


def test_a_batched_simulator_gets_nested_tensors():
    class Rovers:
        single_observation_space, single_action_space = Rover.observation_space, ACTIONS
        metadata = {"autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP}  # noqa: RUF012

        def __init__(self, num_envs, device):
            self._shown, self._mask = torch.zeros(num_envs, 2), torch.ones(num_envs, 12)
            self._mask[:, -3:] = torch.tensor([0, 0, 1])

        def reset(self, **_):
            return self._shown, {"action_mask": self._mask}

        def step(self, action):
            sent.append(action)
            ends = torch.ones(len(self._shown), dtype=torch.bool)
            return self._shown, action["move"].float(), ends, ~ends, self.reset()[1]

        def close(self):
            pass

    sent, space = [], spaces.Dict([(key, ACTIONS[key]) for key in ("arm", "lights", "move")])
    Rovers.single_action_space = space
    train_briefly(create_environment(None, 3, Rovers, batched=True, action_mask=True))
    assert len(sent) == 12
    for action in sent:
        assert action["move"].tolist() == [1] * 3
        assert action["lights"].dtype == torch.int8
        assert ((action["arm"][0] >= 2) & (action["arm"][0] <= 5)).all()


def test_what_cannot_take_nested_actions_is_refused():
    class Flat(Imitating):
        def rollout_step(self, time_step, state):
            return AlgStep(time_step.reward)

    with pytest.raises(InputError, match=r"action\['\w+'\].* is missing\. It must be a tensor \[B"):
        train_briefly(rovers(is_masked=False), ctor=Flat)
    with pytest.raises(InputError, match="Use ActorCriticAlgorithm or PPOAlgorithm"):
        train_briefly(rovers(), "other", DqnAlgorithm)
