"""Small games whose every number can be worked out by hand, and algorithms that take notes."""

from functools import partial
from typing import ClassVar

import numpy as np
import torch
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv
from torch import nn

from alf_ddp.algorithms import SGD, AlgStep, LossInfo, OffPolicyAlgorithm, OnPolicyAlgorithm
from alf_ddp.common.nests import map_tensors
from alf_ddp.distributed import present_steps
from alf_ddp.environments import create_environment

NUMBER = spaces.Box(-1000, 1000, (1,), np.float32)


def shown(number):
    return np.array([number], np.float32)


class Relay(ParallelEnv):
    """Four steps, ended by a time limit. Agent 2 dies in the second, and 3 appears after the first.

    At time `t`, agent `i` observes `10 i + t`, and its move earns `i + t / 8`.
    """

    metadata: ClassVar = {}
    possible_agents: ClassVar = [1, 2, 3]

    def __init__(self, shuffles=False):
        self._shuffles, self.sent = shuffles, []

    def observation_space(self, agent):
        return NUMBER

    def action_space(self, agent):
        return spaces.Discrete(40)

    def reset(self, seed=None, options=None):
        self._order, self._time, self.agents = np.random.default_rng(seed), 0, [1, 2]
        return self._by_agent(self.agents, lambda i: shown(10 * i)), {}

    def step(self, actions):
        assert set(actions) == set(self.agents)
        self.sent.append({agent: int(action) for agent, action in actions.items()})
        moved, self._time = list(actions), self._time + 1
        named = moved + [3] * (self._time == 1)
        dead = [2] * (self._time == 2)
        self.agents = self._shuffled([x for x in named if x not in dead and self._time < 4])
        return (
            self._by_agent(named, lambda i: shown(10 * i + self._time)),
            self._by_agent(moved, lambda i: i + (self._time - 1) / 8),
            self._by_agent(named, lambda i: i in dead),
            self._by_agent(named, lambda i: self._time == 4),
            self._by_agent(named, lambda i: {"number": i}),
        )

    def _by_agent(self, agents, value):
        return {agent: value(agent) for agent in self._shuffled(agents)}

    def _shuffled(self, agents):
        return self._order.permutation(agents).tolist() if self._shuffles else agents


class TakingTurns(AECEnv):
    """The bookkeeping of a turn-based game. `_move` gives the rewards, and whose turn is next."""

    metadata: ClassVar = {}

    def reset(self, seed=None, options=None):
        self.agents, self.time = list(self.possible_agents), 0
        self.generator, self.agent_selection = np.random.default_rng(seed), self.agents[0]
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0) for _ in "rc")
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in "tt")
        self.infos = {agent: {} for agent in self.agents}

    def step(self, action):
        if self.terminations[self.agent_selection] or self.truncations[self.agent_selection]:
            return self._was_dead_step(action)
        self._cumulative_rewards[self.agent_selection], self.time = 0, self.time + 1
        rewards, self.agent_selection = self._move(self.agent_selection, action)
        self.rewards = dict.fromkeys(self.agents, 0) | rewards
        return self._accumulate_rewards()


class Duel(TakingTurns):
    """Five moves, by a, b, b, a, a. At time `t`, a observes `10 + t` and b observes `20 + t`.

    The first move pays b 64, before b has moved. The second and the third pay a 1 and 2. The last
    pays a 8 and costs b 4, and ends the game.
    """

    possible_agents: ClassVar = ["a", "b"]

    def __init__(self, has_time_limit=False):
        self._has_time_limit = has_time_limit

    def observation_space(self, agent):
        return NUMBER

    def action_space(self, agent):
        return spaces.Discrete(40)

    def observe(self, agent):
        return shown({"a": 10, "b": 20}[agent] + self.time)

    def _move(self, agent, action):
        if self.time == 5:
            ends = self.truncations if self._has_time_limit else self.terminations
            ends.update(a=True, b=True)
        rewards = [{"b": 64}, {"a": 1}, {"a": 2}, {}, {"a": 8, "b": -4}][self.time - 1]
        return rewards, "abbaab"[self.time]


class Sticks(TakingTurns):
    """Take one to three of some sticks, and sometimes move again. Who takes the last one wins."""

    possible_agents: ClassVar = ["a", "b"]
    state_space = NUMBER

    def observation_space(self, agent):
        return spaces.Dict(observation=NUMBER, action_mask=spaces.MultiBinary(3))

    def action_space(self, agent):
        return spaces.Discrete(3, start=1)

    def reset(self, seed=None, options=None):
        super().reset(seed)
        self._left = int(self.generator.integers(4, 12))

    def observe(self, agent):
        mask = (np.arange(1, 4) <= self._left) & (agent == self.agent_selection)
        return {"observation": shown(self._left / 10), "action_mask": mask.astype(np.int8)}

    def state(self):
        return shown(self.time / 10)

    def _move(self, agent, action):
        assert 1 <= action <= self._left
        self._left, other = self._left - action, "b" if agent == "a" else "a"
        if self._left:
            return {}, agent if self.generator.random() < 0.2 else other
        self.terminations.update(a=True, b=True)
        return {agent: 1, other: -1}, other


class Herd(ParallelEnv):
    """Two sheep that may be lost, and a dog that comes late. A dog that aims has other spaces."""

    metadata: ClassVar = {}
    possible_agents: ClassVar = ["sheep_0", "dog", "sheep_1"]
    state_space = NUMBER

    def __init__(self, aims=False):
        self._aims = aims

    def observation_space(self, agent):
        return spaces.Box(-1, 1, (3 if self._aims and agent == "dog" else 2,), np.float32)

    def action_space(self, agent):
        if self._aims and agent == "dog":
            return spaces.Dict(aim=spaces.Box(-1, 1, (2,)), bark=spaces.Discrete(2))
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self._generator, self._time = np.random.default_rng(seed), 0
        self.agents = ["sheep_0", "sheep_1"]
        return self._observations(self.agents), {}

    def state(self):
        return shown(self._time / 7)

    def step(self, actions):
        assert all(self.action_space(x).contains(actions[x]) for x in self.agents)
        assert len(actions) == len(self.agents)
        self._time += 1
        named = self.agents + ["dog"] * (self._time == 2)
        lost = {x: x != "dog" and self._generator.random() < 0.15 for x in named}
        rewards = {
            x: float(np.sum(spaces.flatten(self.action_space(x), y)[:2] * (1, 2)))
            for x, y in actions.items()
        }
        self.agents = [x for x in named if not lost[x] and self._time < 7]
        return self._observations(named), rewards, lost, dict.fromkeys(named, self._time == 7), {}

    def _observations(self, agents):
        return {x: self._generator.uniform(-1, 1, self.observation_space(x).shape) for x in agents}


def games(kind, slots=1, env_kwargs=None, **options):
    return create_environment(None, slots, partial(kind, **env_kwargs or {}), **options)


class Echoing:
    """Its action is its observation, its state counts its moves, its loss is `weight * reward`."""

    def set_up(self):
        self.weight = nn.Parameter(torch.ones(()))
        self.unrolls, self.batches = [], []

    def rollout_step(self, time_step, state):
        seen = time_step.observation[:, 0]
        self.summarize("acted_on", seen)
        return AlgStep(seen.long().clamp(0, 39), map_tensors(lambda x: x + 1, state), info=seen)

    predict_step = rollout_step

    def calc_loss(self, experience):
        self.batches.append((map_tensors(torch.Tensor.detach, experience), present_steps()))
        return LossInfo(self.weight * experience.reward)


class OnPolicyEcho(Echoing, OnPolicyAlgorithm):
    """The value of an observation is 100 times the observation."""

    def __init__(self, *_):
        super().__init__(SGD(lr=1.0))
        self.set_up()

    def estimate_value(self, time_step, state):
        return 100 * time_step.observation[:, 0]

    def preprocess_experience(self, experience):
        self.unrolls.append((experience, present_steps()))
        return experience


class EpochsEcho(OnPolicyEcho):
    def train_step(self, batch, state):
        return AlgStep(state=map_tensors(lambda x: x + 1, state), info=state)


class OffPolicyEcho(Echoing, OffPolicyAlgorithm):
    def __init__(self, *_, n_step=1):
        super().__init__(SGD(lr=1e-9), gamma=0.5, n_step=n_step)
        self.set_up()

    def train_step(self, batch, state):
        return AlgStep()


def moves_of(unrolls, row, field):
    """A field of the row's real moves, over all unrolls."""
    found = []
    for experience, present in unrolls:
        found += getattr(experience, field)[:, row][present[:, row]].flatten().tolist()
    return found
