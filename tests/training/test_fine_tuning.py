"""Stored weights meet another task: through `init_from`, in a resume, and in `load_policy`."""

import json
from argparse import Namespace
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import NormalizeObservation
from safetensors.torch import load_file

from alf_ddp import InputError, load_policy
from alf_ddp.algorithms import (
    Adam,
    DqnAlgorithm,
    LinearSchedule,
    PPOAlgorithm,
    SacAlgorithm,
    Td3Algorithm,
    Td7Algorithm,
)
from alf_ddp.environments import create_environment
from alf_ddp.networks import ActorDistributionNetwork, ValueNetwork
from tests.commands import assert_same_run, metrics, weights
from tests.toys import (
    Bandit,
    bandits,
    interval,
    joined,
    noting_batches,
    policy_of,
    toys,
    train_briefly,
)
from tests.workers import in_workers

FROM_OLD, CHANGED = {"init_from": "old"}, {"allow_config_change": True}


def frozen(kind=PPOAlgorithm, **arguments):
    return partial(kind, optimizer=Adam(lr=0), **arguments)


def same(name, one="run", other="old"):
    """Whether all of the tensors whose names start with `name` are equal in the two runs."""
    pairs = [(x, weights(other)[k]) for k, x in weights(one).items() if k.startswith(name)]
    assert pairs
    return all(torch.equal(*pair) for pair in pairs)


@pytest.mark.parametrize("kind", [PPOAlgorithm, SacAlgorithm, Td3Algorithm])
@pytest.mark.parametrize("is_resume", [False, True])
def test_actions_follow_the_new_bounds(kind, is_resume):
    old = train_briefly(bandits(actions=interval(-1, 1)), "old", frozen(kind))
    before = old.policy.act(Bandit.SHOWN)[0]
    folder, flags = ("old", CHANGED) if is_resume else ("run", FROM_OLD)
    wide = bandits(actions=interval(2, 8))
    new = train_briefly(wide, folder, frozen(kind), flags, num_iterations=3)
    assert new.policy.act(Bandit.SHOWN)[0] == pytest.approx(5 + 3 * before)


def test_a_policy_is_not_loaded_for_other_action_bounds():
    train_briefly(bandits(actions=interval(-1, 1)))
    with pytest.raises(InputError, match=r"Box\(-1, 1.*has Box\(-3, 3.*RescaleAction"):
        policy_of(bandits(actions=interval(-3, 3)))


PARTS = [("position", interval(-1, 1)), ("speed", interval(-1, 1))]


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        (PARTS[::-1], "in the order position, speed, and are now speed, position"),
        ([PARTS[0], ("fuel", PARTS[1][1])], "were position, speed, and are now position, fuel"),
    ],
)
def test_weights_are_not_given_other_keys_of_the_same_sizes(parts, message):
    train_briefly(toys(spaces.Dict(PARTS)), "old")
    with pytest.raises(InputError, match=message):
        train_briefly(toys(spaces.Dict(parts)), flags=FROM_OLD)
    assert not Path("run").exists()
    with pytest.raises(InputError, match=message):
        train_briefly(toys(spaces.Dict(parts)), "old", flags=CHANGED, num_iterations=3)


def test_a_loaded_policy_finds_its_keys_in_any_order():
    train_briefly(toys(spaces.Dict(PARTS), interval(-1, 1)))
    seen = {"position": np.float32([0.5]), "speed": np.float32([-0.5])}
    one, other = (policy_of(toys(spaces.Dict(x), interval(-1, 1))) for x in (PARTS, PARTS[::-1]))
    assert one.act(seen)[0] == other.act(seen)[0]


@pytest.mark.parametrize("state_dependent_std", [False, True])
def test_a_new_initial_std_wins_and_an_unchanged_one_leaves_the_learned_deviation(
    state_dependent_std,
):
    def ppo(std, lr):
        actor = partial(
            ActorDistributionNetwork, initial_std=std, state_dependent_std=state_dependent_std
        )
        return partial(PPOAlgorithm, actor_network_ctor=actor, optimizer=Adam(lr=lr))

    task = bandits(lambda action, _: -abs(action[0]), interval(-np.inf, np.inf))
    train_briefly(task, "old", ppo(0.05, lr=0.01))
    train_briefly(task, "unchanged", ppo(0.05, lr=0), FROM_OLD)
    assert same("actor", "unchanged")
    policy = train_briefly(task, "run", ppo(2.0, lr=0), FROM_OLD).policy
    actions, _ = policy.act(np.ones((2000, 1), np.float32), greedy=False)
    assert actions.std() == pytest.approx(2, rel=0.1)
    assert same("actor.body")


def test_a_new_initial_alpha_wins():
    task = bandits(actions=interval(-1, 1))
    train_briefly(task, "old", SacAlgorithm)
    train_briefly(task, "run", frozen(SacAlgorithm, initial_alpha=0.2), FROM_OLD)
    assert weights("run")["log_alpha"].exp().item() == pytest.approx(0.2)
    assert same("actor")


def test_rewards_are_normalized_on_the_new_tasks_scale():
    def task(scale):
        return bandits(lambda _, generator: scale * generator.normal())

    run = partial(train_briefly, normalize_rewards=True)
    run(task(1000), "old")
    run(task(1), "scratch")
    run(task(1), flags=FROM_OLD)
    assert same("normalizers.returns", other="scratch")
    assert 0.5 < weights("run")["normalizers.returns.variance"] < 2


def test_statistics_of_observations_are_kept_unless_their_bounds_are_others():
    def count(space, folder):
        train_briefly(toys(space), folder, flags=FROM_OLD, normalize_observations=True)
        return weights(folder)["normalizers.observations.0.count"]

    train_briefly(toys(interval(-1, 1)), "old", normalize_observations=True)
    assert (count(interval(-1, 1), "same"), count(interval(0, 500), "other")) == (72, 36)


def test_a_wrappers_statistics_come_with_the_weights():
    made = []
    recipe = toys(
        options={"wrappers": [lambda x: made.append(NormalizeObservation(x)) or made[-1]]}
    )
    train_briefly(recipe, "old")
    before = made[-1].obs_rms.count
    train_briefly(recipe, flags=FROM_OLD)
    assert made[-1].obs_rms.count == pytest.approx(2 * before, abs=0.01)


@pytest.mark.parametrize(
    ("which", "file", "words"),
    [
        (None, "model.safetensors", "the latest model"),
        ("best", "best_model.safetensors", "the best model"),
        (1, "checkpoints/000000001/shared.safetensors", "checkpoint 1"),
    ],
)
def test_init_checkpoint_chooses_the_model_and_the_run_says_so(which, file, words, capsys):
    # All scores are 0, so the best model is that of the first evaluation.
    settings = {"evaluate": True, "eval_interval": 2, "num_iterations": 3, "num_checkpoints": 3}
    train_briefly(bandits(), "old", checkpoint_interval=1, **settings)
    train_briefly(bandits(), ctor=frozen(), flags=FROM_OLD | {"init_checkpoint": which})
    stored = {k.removeprefix("model/"): x for k, x in load_file(Path("old", file)).items()}
    torch.testing.assert_close(weights("run"), {k: stored[k] for k in weights("run")})
    assert same("critic") == (which is None)
    assert f"Starting from {words} of old, with actor, critic." in capsys.readouterr().err
    (start,) = json.loads(Path("run/run.json").read_text())["starts"]
    assert start["init_checkpoint"] == str(which or "latest")


def test_init_networks_takes_only_those_so_that_the_others_may_differ(capsys):
    train_briefly(toys(), "old", random_seed=1)
    ctor = frozen(value_network_ctor=partial(ValueNetwork, fc_layer_params=(3,)))
    with pytest.raises(InputError, match="--init_networks"):
        train_briefly(toys(), ctor=ctor, flags=FROM_OLD)
    with pytest.raises(InputError, match=r"names 'acter'.*Did you mean"):
        train_briefly(toys(), ctor=ctor, flags=FROM_OLD | {"init_networks": ["acter"]})
    train_briefly(toys(), "scratch", ctor)
    train_briefly(toys(), ctor=ctor, flags=FROM_OLD | {"init_networks": ["actor"]})
    assert same("actor")
    assert same("critic", other="scratch")
    assert "of old, with actor." in capsys.readouterr().err


def test_td7s_actor_is_not_taken_without_the_embeddings_that_it_reads():
    recipe, ctor = toys(interval(-1, 1), interval(-1, 1)), partial(Td7Algorithm, width=8)
    train_briefly(recipe, "old", ctor)
    with pytest.raises(InputError, match="only be taken together"):
        train_briefly(recipe, ctor=ctor, flags=FROM_OLD | {"init_networks": "actor"})


def test_a_target_network_follows_the_network_that_is_taken():
    train_briefly(toys(), "old", DqnAlgorithm, random_seed=1)
    train_briefly(toys(), ctor=frozen(DqnAlgorithm), flags=FROM_OLD | {"init_networks": "q"})
    assert torch.equal(weights("run")["target_q.head.weight"], weights("old")["q.head.weight"])


def test_fine_tuning_is_the_same_run_on_two_workers():
    settings = {"ctor": SacAlgorithm, "exact_blocks": 2, "normalize_rewards": True}
    train_briefly(toys(interval(-1, 1), interval(-1, 1)), "old", **settings)
    task, flags = toys(interval(-1, 1), interval(-3, 3)), FROM_OLD | {"init_networks": ["actor"]}
    tune = partial(train_briefly, task, flags=flags, **settings)
    tune("one")
    in_workers(partial(tune, "two"), 2)
    assert_same_run("two", "one", weights_tolerance=0)


# A resume with changed settings.


def paying(reward, **options):
    return create_environment(
        None, 4, lambda reward: Bandit(lambda *_: reward), {"reward": reward}, **options
    )


@pytest.mark.parametrize(
    "task", [paying(100, reward_scale=0.01), paying(100, reward_clip=1), paying(1)]
)
def test_replay_holds_no_reward_of_the_earlier_task(task, capsys):
    ctor, batches = noting_batches(DqnAlgorithm)
    train_briefly(paying(100), ctor=ctor)
    with pytest.raises(InputError, match="replay then starts empty"):
        train_briefly(task, ctor=ctor, num_iterations=3)
    batches.clear()
    train_briefly(task, ctor=ctor, flags=CHANGED, num_iterations=3)
    assert set(joined(batches, lambda batch: batch.reward)) == {1}
    assert "Replay starts empty, since this changed create_env" in capsys.readouterr().err


def test_scores_and_statistics_of_the_earlier_task_do_not_count_for_the_new_one():
    settings = {"evaluate": True, "normalize_rewards": True}
    train_briefly(paying(100), **settings)
    earlier = Path("run/best_model.safetensors").read_bytes()
    train_briefly(paying(1), flags=CHANGED, num_iterations=3, **settings)
    assert metrics("run")[-1]["average_return"] == 1
    assert weights("run")["normalizers.returns.count"] == 24
    assert Path("run/best_model_until_2.safetensors").read_bytes() == earlier
    best = load_file("run/best_model.safetensors")
    torch.testing.assert_close(best, weights("run"))


@pytest.mark.parametrize("name", ["time_limit", "port", "now", "steps_2024"])
def test_a_changed_setting_is_found_whatever_its_variable_is_called(name):
    def recipe(value):
        text = f"lambda {name}: lambda: gymnasium.make('CartPole-v1', max_episode_steps={name})"
        return create_environment(None, 2, eval(text, {"gymnasium": gymnasium})(value))

    train_briefly(recipe(500))
    with pytest.raises(InputError, match=f"{name}.* from 500 to 20"):
        train_briefly(recipe(20), num_iterations=3)


def falling(**arguments):
    return partial(PPOAlgorithm, optimizer=Adam(lr=LinearSchedule(0.006, **arguments)))


def test_a_higher_limit_stretches_a_rate_that_has_fallen_to_zero():
    for limit in (2, 6):
        train_briefly(toys(), ctor=falling(), num_iterations=limit, summary_interval=1)
    rates = [row["learning_rate"] for row in metrics("run")]
    assert rates == pytest.approx([0.006, 0.003, 0.004, 0.003, 0.002, 0.001])


def test_a_higher_limit_leaves_a_rate_that_ends_above_zero_at_its_end(capsys):
    for limit in (2, 4):
        train_briefly(toys(), ctor=falling(end=0.002), num_iterations=limit, summary_interval=1)
    rates = [row["learning_rate"] for row in metrics("run")]
    assert rates == pytest.approx([0.006, 0.004, 0.002, 0.002])
    assert "stay at their end from step 36 on" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("ctor", "settings"), [(falling(fraction=0.5), {}), (falling(), {"schedule_env_steps": 36})]
)
def test_a_run_whose_last_steps_would_teach_nothing_is_refused(ctor, settings):
    with pytest.raises(InputError, match="brings the learning rate to 0 before the run ends"):
        train_briefly(toys(), ctor=ctor, num_iterations=4, **settings)
    assert not Path("run").exists()


def test_a_policy_of_the_first_task_still_loads_after_a_refused_change():
    train_briefly(toys(spaces.Dict(PARTS)))
    with pytest.raises(InputError):
        train_briefly(toys(spaces.Dict(PARTS[::-1])), flags=CHANGED, num_iterations=3)
    policy = load_policy("run", environment=toys(spaces.Dict(PARTS)))
    assert len(policy.evaluate(2).returns) == 2


def test_a_field_that_only_shares_its_name_with_an_attribute_is_no_change_of_the_task():
    class Counting(Bandit):
        def __init__(self, arguments):
            super().__init__(lambda *_: arguments.reward)
            self.steps = 0

        def step(self, action):
            self.steps += 1
            return super().step(action)

    def run(**fields):
        arguments = Namespace(**fields)
        recipe = create_environment(None, 2, lambda: Counting(arguments))
        return train_briefly(recipe, num_iterations=arguments.steps)

    run(steps=1, reward=1)
    assert run(steps=2, reward=1).iterations == 2
    with pytest.raises(InputError, match=r"arguments\.reward .* from 1 to 2"):
        run(steps=3, reward=2)


def test_a_head_can_be_taken_to_a_task_with_wider_normalized_observations():
    train_briefly(toys(interval(-1, 1, 2)), "old", normalize_observations=True)
    flags = FROM_OLD | {"init_networks": "actor.head"}
    train_briefly(toys(interval(-1, 1, 3)), ctor=frozen(), flags=flags, normalize_observations=True)
    assert same("actor.head")
    assert weights("run")["normalizers.observations.0.count"] == 36
