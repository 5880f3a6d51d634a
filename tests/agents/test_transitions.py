"""What each agent learns from, against values that are worked out by hand."""

import copy
from functools import partial
from typing import ClassVar

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from alf_ddp import InputError
from alf_ddp.algorithms import (
    ActorCriticAlgorithm,
    AdamW,
    AlgStep,
    LossInfo,
    PPOAlgorithm,
    RandomNetworkDistillation,
)
from alf_ddp.distributed import global_extremes, global_moments, present_steps, standardize
from alf_ddp.networks import ValueNetwork
from tests.agents.games import (
    Duel,
    EpochsEcho,
    OffPolicyEcho,
    OnPolicyEcho,
    Relay,
    games,
    moves_of,
)
from tests.commands import assert_same_run, episodes, metrics
from tests.engines import learner_of, start_engine
from tests.toys import train_briefly

# Of Relay's three agents, in one episode.
OBSERVED = [10, 11, 12, 13], [20, 21], [31, 32, 33]
REWARDS = [1, 1.125, 1.25, 1.375], [2, 2.125], [3.125, 3.25, 3.375]
ALL_OBSERVED, ALL_REWARDS = np.concatenate(OBSERVED), np.concatenate(REWARDS)

ON_POLICY = pytest.mark.parametrize("kind", [OnPolicyEcho, EpochsEcho])


def played(kind, recipe, iterations=1, **settings):
    if kind is not OnPolicyEcho:
        settings = {"num_updates_per_train_iter": 1} | settings
    engine = start_engine(kind, recipe, **{"unroll_length": 4, "dtype": "float64"} | settings)
    for _ in range(iterations):
        engine.iterate(0)
    return engine


def means(engine):
    return {name: total / count for name, (total, count) in engine.summaries.totals().items()}


def drawn_transitions(engine):
    """The distinct ones, as (observation, reward, discount, next observation)."""
    batch, _ = engine.algorithm.batches[-1]
    fields = batch.observation[..., 0], batch.reward, batch.discount, batch.next_observation[..., 0]
    return set(map(tuple, torch.stack(fields, -1).flatten(0, 1).tolist()))


@ON_POLICY
def test_an_agent_that_dies_or_appears_has_exactly_its_own_moves(kind):
    unrolls = played(kind, games(Relay)).algorithm.unrolls
    for row in range(3):
        assert moves_of(unrolls, row, "observation") == OBSERVED[row]
        assert moves_of(unrolls, row, "reward") == REWARDS[row]
        assert moves_of(unrolls, row, "done") == [False] * (len(REWARDS[row]) - 1) + [True]


def test_each_action_goes_to_the_agent_that_chose_it():
    engine = played(EpochsEcho, games(Relay, env_kwargs={"shuffles": True}))
    sent = engine.environment.ask_first(lambda slot: slot.bare_env.inner_layers[-1].sent)
    assert sent == [{1: 10, 2: 20}, {1: 11, 2: 21, 3: 31}, {1: 12, 3: 32}, {1: 13, 3: 33}]


@ON_POLICY
def test_absent_steps_count_in_no_loss_and_no_summary(kind):
    engine = played(kind, games(Relay))
    assert engine.algorithm.weight.item() == pytest.approx(1 - ALL_REWARDS.mean())
    assert means(engine)["loss"] == pytest.approx(ALL_REWARDS.mean())
    assert means(engine)["acted_on"] == pytest.approx(ALL_OBSERVED.mean())


def test_absent_steps_count_in_no_statistic_of_an_algorithm():
    class Measuring(EpochsEcho):
        def __init__(self, *_):
            super().__init__()
            self.norm = nn.BatchNorm1d(1, momentum=1.0)

        def observe(self, experience):
            found["moments"] = global_moments(experience.observation.flatten(0, 1))
            found["extremes"] = global_extremes(experience.reward)
            found["standardized"] = standardize(experience.reward)[:, 1][present_steps()[:, 1]]

        def train_step(self, batch, state):
            return AlgStep(info=self.norm(batch.observation))

    found = {}
    engine = played(Measuring, games(Relay))
    expected = [ALL_OBSERVED.mean(), ALL_OBSERVED.var(), 9]
    assert [each.item() for each in found["moments"]] == pytest.approx(expected)
    assert [each.item() for each in found["extremes"]] == [1, 3.375]
    standardized = (np.array(REWARDS[1]) - ALL_REWARDS.mean()) / ALL_REWARDS.std()
    assert found["standardized"].tolist() == pytest.approx(standardized)
    assert engine.algorithm.norm.running_mean.item() == pytest.approx(ALL_OBSERVED.mean())


def test_a_statistic_of_rearranged_steps_is_refused_unless_it_is_given_a_mask():
    class Slicing(EpochsEcho):
        def calc_loss(self, experience):
            standardize(experience.reward[:, 1:], present_steps()[:, 1:] if has_mask else None)
            return LossInfo(self.weight * experience.reward)

    has_mask = True
    played(Slicing, games(Relay))
    has_mask = False
    with pytest.raises(InputError, match=r"cannot tell which belong to absent .*present_steps"):
        played(Slicing, games(Relay))


@pytest.mark.parametrize(("length", "iterations"), [(4, 1), (1, 4)])
def test_absent_steps_count_in_no_normalizer(length, iterations):
    settings = {"normalize_observations": True, "normalize_rewards": True, "unroll_length": length}
    normalizers = played(EpochsEcho, games(Relay), iterations, **settings).algorithm.normalizers
    (moments,) = normalizers.observations
    assert moments.count == 9
    assert moments.mean.item() == pytest.approx(ALL_OBSERVED.mean())
    assert moments.variance.item() == pytest.approx(ALL_OBSERVED.var())
    returns = [np.polyval(own[: end + 1], 0.99) for own in REWARDS for end in range(len(own))]
    assert normalizers.returns.variance.item() == pytest.approx(np.var(returns))


def test_a_waiting_agents_return_is_discounted_once_for_each_of_its_moves():
    settings = {"normalize_rewards": True, "unroll_length": 2}
    normalizers = played(EpochsEcho, games(Duel), 5, **settings).algorithm.normalizers
    returns = [3, 0.99 * 3, 0.99**2 * 3 + 8, 0, -4]
    assert normalizers.returns.count == 10
    assert normalizers.returns.variance.item() == pytest.approx(np.var(returns))


@pytest.mark.parametrize("priority_replay", [False, True])
def test_replay_holds_each_real_move_and_no_other(priority_replay):
    engine = played(OffPolicyEcho, games(Relay), priority_replay=priority_replay)
    expected = {
        (seen, reward, 0 if seen == 21 else 0.5, seen + 1)
        for seen, reward in zip(ALL_OBSERVED, ALL_REWARDS, strict=True)
    }
    assert drawn_transitions(engine) == expected


def test_replay_draws_all_moves_of_a_game_equally_often_whoever_made_them():
    engine = played(OffPolicyEcho, games(Relay), mini_batch_size=9000)
    _, counts = engine.algorithm.batches[0][0].observation.unique(return_counts=True)
    assert counts.tolist() == pytest.approx([1000] * 9, rel=0.12)


def test_absent_steps_have_no_priority():
    engine = played(OffPolicyEcho, games(Relay), priority_replay=True, priority_replay_alpha=1.0)
    for row, rewards in zip(learner_of(engine).row_states(), REWARDS, strict=True):
        assert row["priorities"]["values"].tolist() == pytest.approx(rewards, abs=1e-5)


def test_a_full_replay_forgets_each_agents_oldest_moves():
    engine = played(OffPolicyEcho, games(Relay), iterations=3, replay_buffer_length=6)
    assert {each[0] for each in drawn_transitions(engine)} == {12, 13, 20, 21, 32, 33}


def test_the_order_of_the_environments_dicts_changes_nothing():
    for folder in ("ordered", "shuffled"):
        recipe = games(Relay, 3, env_kwargs={"shuffles": folder == "shuffled"})
        train_briefly(recipe, folder, PPOAlgorithm)
    assert_same_run("shuffled", "ordered", tolerance=0)


@ON_POLICY
@pytest.mark.parametrize("length", [1, 2, 3, 5, 10])
def test_rewards_between_turns_go_to_the_last_move_wherever_the_unrolls_end(kind, length):
    unrolls = played(kind, games(Duel), 30 // length, unroll_length=length).algorithm.unrolls
    assert moves_of(unrolls, 0, "observation") == [10, 13, 14] * 6
    assert moves_of(unrolls, 0, "reward") == [1 + 2, 0, 8] * 6
    assert moves_of(unrolls, 1, "observation") == [21, 22] * 6
    assert moves_of(unrolls, 1, "reward") == [0, -4] * 6
    assert moves_of(unrolls, 1, "done") == [False, True] * 6
    assert moves_of(unrolls, 1, "action") == moves_of(unrolls, 1, "info") == [21, 22] * 6


def test_an_unrolls_last_move_bootstraps_from_the_agents_next_turn():
    unrolls = played(EpochsEcho, games(Duel), unroll_length=3).algorithm.unrolls
    assert moves_of(unrolls, 0, "bootstrap_value") == [1300]
    assert moves_of(unrolls, 1, "bootstrap_value") == [2200]  # its second move is still open


def test_n_step_returns_run_over_an_agents_own_turns():
    ctor = partial(OffPolicyEcho, n_step=2)
    assert drawn_transitions(played(ctor, games(Duel), iterations=5, unroll_length=1)) == {
        (10, 3, 0.25, 14),
        (13, 4, 0, 15),
        (14, 8, 0, 15),
        (21, -2, 0, 25),
        (22, -4, 0, 25),
    }


def test_an_agents_recurrent_state_moves_only_with_its_own_turns():
    class Counting(EpochsEcho):
        def initial_state(self, batch_size):
            return torch.zeros(batch_size)

    algorithm = played(Counting, games(Duel), iterations=5, unroll_length=4).algorithm
    assert moves_of(algorithm.unrolls, 0, "state") == [0, 1, 2] * 4
    assert moves_of(algorithm.unrolls, 1, "state") == [0, 1] * 4
    for batch, present in algorithm.batches:  # learning has come to the same states
        assert batch.info[present].tolist() == batch.state[present].tolist()


def test_at_a_time_limit_each_living_agent_bootstraps_from_its_own_last_observation():
    unrolls = played(EpochsEcho, games(Relay), unroll_length=8).algorithm.unrolls
    assert moves_of(unrolls, 0, "bootstrap_value") == [0, 0, 0, 1400] * 2
    assert moves_of(unrolls, 1, "bootstrap_value") == [0, 0] * 2
    assert moves_of(unrolls, 2, "bootstrap_value") == [0, 0, 3400] * 2
    recipe = games(Duel, env_kwargs={"has_time_limit": True})
    unrolls = played(EpochsEcho, recipe, unroll_length=10).algorithm.unrolls
    assert moves_of(unrolls, 0, "bootstrap_value") == [0, 0, 1500] * 2
    assert moves_of(unrolls, 1, "bootstrap_value") == [0, 2500] * 2


@pytest.mark.parametrize("slots", [1, 3])
def test_a_reported_return_is_the_raw_mean_over_the_agents(slots):
    groups = {"odd": [1, 3], "even": [2]}
    recipe = games(Relay, slots, agent_groups=groups, reward_scale=9, info_keys=["number"])
    train_briefly(recipe, unroll_length=4)
    expected = [(4.75 + 4.125 + 9.75) / 3, 4]
    assert episodes("run")[:, 2:].tolist() == [pytest.approx(expected)] * 2 * slots
    last = metrics("run")[-1]
    assert (last["env_steps"], last["info/number"]) == (8 * slots, 2)
    assert (last["info/return/odd"], last["info/return/even"]) == ((4.75 + 9.75) / 2, 4.125)
    assert last["groups/even/reward_size"] == pytest.approx(9 * np.hypot(2, 2.125) / 2**0.5)
    assert "groups/odd/explained_variance" in last


def test_a_reward_before_an_agents_first_move_counts_in_its_return():
    train_briefly(games(Duel))
    assert episodes("run")[:, 2:].tolist() == [[(11 + 60) / 2, 5]] * 2


def test_a_reused_array_gives_each_agent_its_own_last_observation():
    class Thrifty(Duel):
        def observe(self, agent):
            array[:] = super().observe(agent)
            return array

    array, recipe = np.zeros(1, np.float32), games(Thrifty, env_kwargs={"has_time_limit": True})
    unrolls = played(EpochsEcho, recipe, unroll_length=5).algorithm.unrolls
    assert [moves_of(unrolls, row, "bootstrap_value")[-1] for row in (0, 1)] == [1500, 2500]


def test_actor_critic_learns_from_the_continuous_action_that_was_played():
    class Aiming(Duel):
        def action_space(self, agent):
            return spaces.Box(-np.inf, np.inf, (1,), np.float64)

        def _move(self, agent, action):
            sent[agent].append(action.item())
            return super()._move(agent, action)

    class Noting(ActorCriticAlgorithm):
        def preprocess_experience(self, experience):
            unrolls.append((experience, present_steps()))
            return super().preprocess_experience(experience)

    sent, unrolls = {"a": [], "b": []}, []
    engine = start_engine(Noting, games(Aiming), unroll_length=2, dtype="float64")
    for _ in range(5):  # each update changes the policy while a move is open
        engine.iterate(0)
    assert [moves_of(unrolls, row, "action") for row in (0, 1)] == [sent["a"], sent["b"]]


def test_a_group_that_never_moves_is_left_as_it_is():
    network = partial(ValueNetwork, normalization="batch_renorm")
    ctor = partial(PPOAlgorithm, value_network_ctor=network, optimizer=AdamW())
    recipe = games(Duel, agent_groups={"a": "a", "b": "b"}, opponent="random", side="a")
    settings = {"reward_bonus": RandomNetworkDistillation, "normalize_observations": True}
    engine = start_engine(ctor, recipe, record_steps=False, **settings)
    before = copy.deepcopy(engine.algorithm.groups["b"].state_dict())
    engine.iterate(0)
    assert [x.num_updates for x in engine.algorithm.groups.values()] == [4, 0]
    torch.testing.assert_close(engine.algorithm.groups["b"].state_dict(), before, rtol=0, atol=0)


def test_a_slot_draws_the_same_from_a_shared_space_whatever_the_other_slots_do():
    class Slipping(Relay):
        action_spaces: ClassVar = {agent: spaces.Discrete(40) for agent in (1, 2, 3)}

        def action_space(self, agent):
            return self.action_spaces[agent]

        def step(self, actions):
            return super().step({agent: self.action_space(agent).sample() for agent in actions})

    def sent(slots):
        engine = played(EpochsEcho, games(Slipping, slots))
        return engine.environment.ask_first(lambda slot: slot.bare_env.inner_layers[-1].sent)

    assert sent(slots=1) == sent(slots=2)


def test_the_state_before_stands_in_if_the_last_one_needs_living_agents():
    class Stateful(Relay):
        state_space = spaces.Box(0, 9, (1,))

        def state(self):
            return [np.stack(self.agents).size]

    engine = start_engine(PPOAlgorithm, games(Stateful, global_state=True), unroll_length=4)
    engine.iterate(0)
    assert learner_of(engine).time_step.next_observation["state"][0].item() == 2
