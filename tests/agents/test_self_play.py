"""The pool of past versions, fixed opponents, and stored policies of games."""

import threading
from collections import Counter
from functools import partial
from pathlib import Path

import av
import numpy as np
import onnxruntime
import pytest
import torch

from alf_ddp import InputError, StoredPolicy, evaluate, load_policy, train_from_gin
from alf_ddp.algorithms import AlgStep, DistillationAlgorithm, DqnAlgorithm, PPOAlgorithm
from alf_ddp.distributed import global_moments, present_steps
from alf_ddp.environments import create_environment, load_pettingzoo
from tests.agents.games import Duel, EpochsEcho, Herd, Relay, Sticks, games, moves_of
from tests.agents.test_same_run import GROUPS, RECURRENT_PPO
from tests.commands import assert_same_run, metrics, weights
from tests.engines import start_engine
from tests.toys import toys, train_briefly


class Dated(EpochsEcho):
    """Its action is the number of updates that its weights have had."""

    def __init__(self, *_):
        super().__init__()
        self.register_buffer("date", torch.zeros((), dtype=torch.long))

    def rollout_step(self, time_step, state):
        return AlgStep(self.date.expand(len(time_step.reward)))

    def after_update(self):
        self.date += 1


class NotingDuel(Duel):
    def reset(self, seed=None, options=None):
        self.last_game, self.game = getattr(self, "game", None), {}
        super().reset(seed)

    def _move(self, agent, action):
        self.game[agent] = int(action)
        return super()._move(agent, action)


def test_the_pool_holds_the_latest_versions_and_only_the_current_one_is_learned_from():
    engine = start_engine(
        Dated,
        games(NotingDuel, 200),
        unroll_length=5,  # one game
        num_updates_per_train_iter=1,
        mini_batch_size=2000,
        opponent_pool_size=2,
        opponent_pool_interval=2,
    )
    for _ in range(8):
        engine.iterate(0)
    versions = engine.state_dict()["opponent_pool"]["versions"]
    assert sorted(version[""]["model"]["date"].item() for version in versions) == [4, 6]
    last_games = engine.environment.ask([lambda x: x.bare_env.inner_layers[0].last_game] * 200)
    counts = Counter((game["a"], game["b"]) for game in last_games)
    expected = {(7, 7): 100, (7, 4): 25, (7, 6): 25, (4, 7): 25, (6, 7): 25}
    assert counts == pytest.approx(expected, abs=15)
    for slot, game in enumerate(last_games):
        for row, (agent, moves) in enumerate({"a": 3, "b": 2}.items()):
            learned = moves_of(engine.algorithm.unrolls[-1:], 2 * slot + row, "action")
            assert learned == [7] * moves * (game[agent] == 7)


def test_a_pool_that_is_resized_drops_its_oldest_versions():
    def dates_after(size, state, iterations):
        settings = {"opponent_pool_size": size, "opponent_pool_interval": 1, "unroll_length": 5}
        engine = start_engine(Dated, games(Duel), num_updates_per_train_iter=1, **settings)
        if state:
            engine.load_state_dict(state)
        for _ in range(iterations):
            engine.iterate(0)
        return sorted((state := engine.state_dict())["opponent_pool"]["dates"]), state

    dates, state = dates_after(size=2, state=None, iterations=5)
    assert dates == [3, 4]
    assert dates_after(size=4, state=state, iterations=3)[0] == [4, 5, 6, 7]
    assert dates_after(size=1, state=state, iterations=0)[0] == [4]


def test_an_open_game_keeps_its_past_version_when_the_pool_shrinks():
    def start(size):
        settings = {"opponent_pool_size": size, "opponent_pool_interval": 1, "unroll_length": 1}
        return start_engine(Dated, games(Duel, 40), num_updates_per_train_iter=1, **settings)

    def opponents_dates(engine):
        dates = [*engine.state_dict()["opponent_pool"]["dates"], None]  # -1 is the current policy
        return [dates[slot["opponent"][0]] for slot in engine.slot_states()]

    large, small = start(size=4), start(size=2)
    for _ in range(7):
        large.iterate(0)
    small.load_state_dict(large.state_dict())
    small.resume(large.slot_states())
    assert {4, 5} <= set(before := opponents_dates(large))
    assert opponents_dates(small) == [date if date in (5, 6) else None for date in before]


class Cycling:
    """An opponent with a memory that outlasts a game."""

    turns = 0

    def __call__(self, agent, observation, info):
        self.turns += 1
        return 1 + self.turns % observation["action_mask"].sum()


def test_an_opponents_memory_belongs_to_its_slot_and_comes_back_in_a_resume():
    bot = Cycling()
    train_briefly(games(Sticks, 2, opponent=bot), "whole", num_iterations=4)
    for iterations in (2, 4):
        train_briefly(games(Sticks, 2, opponent=bot), "parts", num_iterations=iterations)
    torch.testing.assert_close(weights("parts"), weights("whole"), rtol=0, atol=0)
    assert bot.turns == 0


def test_groups_may_have_different_kinds_of_algorithm_and_teach_groups():
    recipe = games(Herd, 2, agent_groups={"sheep": "sheep_*", "dog": "dog"})
    train_briefly(
        recipe, ctor={"sheep": DqnAlgorithm, "dog": PPOAlgorithm}, initial_collect_steps=4
    )
    assert {"groups/sheep/q_value", "groups/dog/loss/kl"} < metrics("run")[-1].keys()
    train_briefly(recipe, "student", partial(DistillationAlgorithm, teacher=StoredPolicy("run")))
    assert metrics("student")[-1]["groups/dog/loss"] > 0


def test_a_past_version_must_not_wait_for_other_workers():
    class Measuring(EpochsEcho):
        def rollout_step(self, time_step, state):
            global_moments(time_step.reward)
            return super().rollout_step(time_step, state)

    with pytest.raises(InputError, match="which a past version in the pool cannot do"):
        train_briefly(games(Duel, 4), ctor=Measuring, opponent_pool_size=1)


def take_one(agent, observation, info):
    return 1


def test_wins_draws_and_losses_are_counted_for_the_policys_side():
    result = train_briefly(games(Duel))
    assert result.policy.evaluate(3).outcomes is None
    as_a, as_b = (result.policy.evaluate(3, opponent=take_one, side=side) for side in "ab")
    assert (as_a.outcomes, as_a.returns, as_a.lengths) == ((0, 0, 3), [11] * 3, [3] * 3)
    assert (as_b.outcomes, as_b.returns, as_b.lengths) == ((3, 0, 0), [60] * 3, [2] * 3)
    assert "wins 3 (100.0%), draws 0 (0.0%), losses 0 (0.0%)" in str(as_b)
    wins, draws, losses = result.policy.evaluate(60, opponent="random").outcomes
    assert (draws, wins + losses) == (0, 60)
    assert 20 < wins < 40


def test_teams_with_equal_returns_draw():
    class Even(Relay):
        def step(self, actions):
            observations, _, *rest = super().step(actions)
            return (
                observations,
                {1: 1, 2: 1, 3: 1.5},
                *rest,
            )  # 4 for one team, 2 and 6 for the other

    recipe = games(Even, teams=[[1], [2, 3]], opponent="random")
    train_briefly(recipe)
    last = metrics("run")[-1]
    assert [last[f"info/{key}"] for key in ("win", "draw", "loss")] == [0, 1, 0]
    assert last["average_return"] == 4


def test_a_stored_run_plays_as_its_own_act_does():
    def as_loaded(agent, observation, info):
        return policy.act(observation)[0]

    train_briefly(games(Sticks, 2), "first", PPOAlgorithm)
    policy = load_policy("first", environment=games(Sticks, 2))
    policy.algorithm.actor.head.logits.weight.data *= 1e9  # so that sampling is greedy
    scores = [policy.evaluate(20, opponent=each) for each in (policy, as_loaded)]
    assert scores[0] == scores[1]
    assert len(set(scores[0].returns)) == 2

    train_briefly(games(Sticks, 2), "recurrent", RECURRENT_PPO)
    for folder in ("second", "again"):
        train_briefly(games(Sticks, 2, opponent=StoredPolicy("recurrent")), folder)
    assert_same_run("again", "second", tolerance=0)
    train_briefly(games(Sticks, 2), "recurrent", RECURRENT_PPO, num_iterations=3)
    with pytest.raises(InputError, match=r"weights of create_environment\.opponent from"):
        train_briefly(
            games(Sticks, 2, opponent=StoredPolicy("recurrent")), "second", num_iterations=3
        )
    with pytest.raises(InputError, match="The opponent cannot play 'a'"):
        train_briefly(games(Duel, opponent=StoredPolicy("first")), "other")


def test_a_stored_policy_of_a_board_game_is_played_evaluated_and_filmed(capsys):
    settings = {
        "TrainerConfig.num_iterations": 1,
        "TrainerConfig.num_eval_episodes": 4,
        "TrainerConfig.record_steps": False,
        "create_environment.num_parallel_environments": 2,
        "create_environment.env_kwargs": {"screen_height": 100},
    }
    policy = train_from_gin("ppo_tictactoe.gin", settings, "run", device="cpu").policy
    assert sum(metrics("run")[-1][f"eval/info/{key}"] for key in ("win", "draw", "loss")) == 1
    env, moves = policy.make_environment(), 0
    env.reset(seed=0)
    for _ in env.agent_iter():
        observation, _, terminated, _, _ = env.last()
        action = None if terminated else policy.act(observation)[0]
        assert terminated or observation["action_mask"][action]
        env.step(action)
        moves += not terminated
    assert moves >= 5

    flags = ["--root_dir=run", "--opponent=run", "--side=player_1", "--num_episodes=1"]
    assert evaluate.main([*flags, "--video=game.mp4"]) == 0
    output = capsys.readouterr().out
    assert "Against the opponent: wins" in output
    own_moves = float(output.partition("mean length of ")[2].split()[0])
    with av.open("game.mp4") as film:  # the empty board, and then each move of both players
        assert len(list(film.decode(video=0))) == 1 + 2 * own_moves - ("losses 0" in output)


def test_each_group_acts_and_is_exported_without_the_global_state():
    recipe = games(Herd, 2, global_state=True, **GROUPS)
    policy = train_briefly(recipe, normalize_observations=True).policy
    sizes = {name: x.shape[1] for name, x in weights("run").items() if "dense.0.weight" in name}
    assert sizes == {
        f"groups.{group}.{network}.body.dense.0.weight": size + (network == "critic")
        for group, size in (("sheep", 2), ("dog", 3))
        for network in ("actor", "critic")
    }
    observation = np.array([0.1, -0.2, 0.3], np.float32)
    assert policy.act(observation[:2], agent="sheep_1")[0] in range(3)
    action, _ = policy.act(observation, agent="dog", greedy=True)
    policy.export("dog.onnx", agent="dog")
    session = onnxruntime.InferenceSession("dog.onnx")
    aim, bark = session.run(
        ["action.aim", "action.bark"], {"observation.observation": [observation]}
    )
    np.testing.assert_allclose(aim[0], action["aim"], atol=1e-6)
    assert bark[0] == action["bark"]
    with pytest.raises(InputError, match=r"groups sheep, dog\. Name the agent"):
        policy.act(observation)
    with pytest.raises(InputError, match="no policy for an agent 'dgo'"):
        policy.act(observation, agent="dgo")


def test_groups_have_their_own_networks_in_gin_and_start_from_a_shared_policy():
    Path("game.gin").write_text(
        """
create_environment.env_name = 'butterfly/knights_archers_zombies-v11'
create_environment.env_load_fn = @load_pettingzoo
create_environment.num_parallel_environments = 1
TrainerConfig.algorithm_ctor = @PPOAlgorithm
TrainerConfig.num_iterations = 1
TrainerConfig.record_steps = False
"""
    )
    train_from_gin("game.gin", {}, "shared", device="cpu")
    groups = ["create_environment.agent_groups = {'archers': 'archer_*', 'knights': 'knight_*'}"]
    train_from_gin("game.gin", [*groups, "Adam.lr = 0"], "tuned", device="cpu", init_from="shared")
    for name, tensor in weights("shared").items():
        assert weights("tuned")[f"groups.knights.{name}"].equal(tensor)
    groups += [
        "TrainerConfig.algorithm_ctor = {'archers': @PPOAlgorithm, 'knights': @small/PPOAlgorithm}",
        "small/ActorDistributionNetwork.fc_layer_params = (5,)",
    ]
    train_from_gin("game.gin", groups, "own", device="cpu")
    stored = load_policy("own").algorithm.groups
    assert [stored[name].actor.body.size for name in ("archers", "knights")] == [64, 5]


def test_the_config_of_groups_from_python_makes_the_same_networks():
    ctors = {"sheep": RECURRENT_PPO, "dog": PPOAlgorithm}
    train_briefly(games(Herd, **GROUPS), ctor=ctors)
    stored = load_policy("run", environment=games(Herd, **GROUPS)).algorithm.groups
    assert [stored[name].actor.body.core is None for name in ctors] == [False, True]


def test_knights_and_archers_die_and_the_run_repeats_through_a_resume():
    # With zombies in every step, some of the agents die long before the others.
    settings = {"spawn_delay": 1, "max_zombies": 20}
    recipe = create_environment(
        "butterfly/knights_archers_zombies-v11", 1, load_pettingzoo, settings
    )
    absent = []

    class Counting(PPOAlgorithm):
        def observe(self, experience):
            absent.append((~present_steps()).sum().item())

    train_briefly(recipe, "whole", Counting, unroll_length=100, num_iterations=3)
    assert sum(absent) > 0
    for iterations in (2, 3):
        train_briefly(recipe, "parts", Counting, unroll_length=100, num_iterations=iterations)
    torch.testing.assert_close(weights("parts"), weights("whole"), rtol=0, atol=0)


class Mute(Relay):
    def step(self, actions):
        observations, *rest = super().step(actions)
        return {1: observations[1]}, *rest


class Lingering(Relay):
    def step(self, actions):
        result = super().step({agent: actions[agent] for agent in self.agents})
        self.agents = [1, 2]
        return *result[:2], {2: True}, *result[3:]


class Writing(PPOAlgorithm):
    def __init__(self, *spaces):
        super().__init__(*spaces)
        self.lock = threading.Lock()


def test_a_dead_agent_that_stays_in_the_list_is_named():
    with pytest.raises(InputError, match=r"agent 2 has left the game.*still in env\.agents"):
        train_briefly(games(Lingering))


class Oblong(Relay):
    def reset(self, seed=None, options=None):
        return super().reset(seed)[0] | {2: np.zeros(3)}, {}


@pytest.mark.parametrize(
    ("recipe", "settings", "message"),
    [
        (
            games(Herd, env_kwargs={"aims": True}),
            {},
            r"agent_groups = \{'sheep_0': \['sheep_0', 'sheep_1'\], 'dog': \['dog'\]\}",
        ),
        (games(Herd, agent_groups={"all": "sheep*"}), {}, "agent_groups lacks 'dog'"),
        (games(Herd, teams=["*", "dog"]), {}, "teams names the agent 'dog' 2 times"),
        (games(Herd, agent_groups={"all": ["dgo"]}), {}, "'dgo', which is none of"),
        (games(Herd, opponent="random", side="cat"), {}, "side names 'cat'"),
        (games(Herd, teams=["*"], opponent="random"), {}, "at least two teams"),
        (games(Relay, global_state=True), {}, "has no state_space"),
        (games(Relay, wrappers=[lambda env: env]), {}, "wrap a PettingZoo environment in"),
        (games(Relay, action_mask=True), {}, "agent 1, there is no 'action_mask'"),
        (games(Mute), {}, "at step 1 .* agent 2 must move, and has no observation"),
        (games(Oblong), {}, r"for the agent 2, observation has the shape \(3,\)"),
        (toys(options={"opponent": "random"}), {}, "has a single agent"),
        (toys(), {"opponent_pool_size": 2}, "the environment has only one agent"),
        (games(Duel), {"opponent_pool_size": 1, "ctor": Writing}, "deepcopy fails on it"),
        (games(Duel, agent_groups={"train": "*"}), {}, "a group 'train', and torch"),
        (games(Duel), {"opponent_pool_share": 1}, "needs a pool"),
        (games(Duel), {"ctor": {"a": PPOAlgorithm}}, "names the groups a, but"),
    ],
)
def test_a_game_that_cannot_be_trained_is_refused_before_it_has_a_folder(recipe, settings, message):
    with pytest.raises(InputError, match=message):
        train_briefly(recipe, **settings)
    assert not Path("run").exists()


def test_the_order_of_the_groups_changes_nothing():
    for folder, names in (("one", ["sheep", "dog"]), ("two", ["dog", "sheep"])):
        groups = {name: f"{name}*" for name in names}
        train_briefly(games(Herd, agent_groups=groups), folder)
    assert_same_run("one", "two")
