from functools import partial

import gymnasium
import minari
import numpy as np
import pytest
import torch
from gymnasium.wrappers import RescaleAction, TransformAction, TransformObservation, TransformReward

from alf_ddp import InputError
from alf_ddp.algorithms import AlgStep, SacAlgorithm
from alf_ddp.environments import create_environment
from tests.data.test_hindsight import Keeping
from tests.engines import start_engine
from tests.hard_tasks import Ring, record
from tests.toys import train_briefly


class Legal(Keeping):
    def rollout_step(self, time_step, state):
        return AlgStep(time_step.observation.action_mask.long().argmax(1))


@pytest.mark.parametrize("slots", [1, 4, 40])
def test_replay_starts_with_every_recorded_step_as_it_was(slots, monkeypatch, tmp_path):
    _, episodes = record(monkeypatch, tmp_path / "é data", episodes=7)
    recipe = create_environment(None, slots, Ring, reward_scale=3, action_mask=True)
    settings = {"mini_batch_size": 2000, "unroll_length": 1, "dtype": "float64"}
    engine = start_engine(Legal, recipe, demonstrations="ring-v0", **settings)
    engine.iterate(0)
    batch = engine.algorithm.batches[0]
    (now, mask), following = batch.observation, batch.next_observation.observation
    columns = now["observation"], mask, batch.action, batch.reward, batch.discount
    found = torch.column_stack([x[0] for x in (*columns, following["observation"])])
    found = set(map(tuple, found.tolist()))
    expected = set()
    for each in episodes:
        seen, mask = each.observations["observation"], each.infos["action_mask"][:-1]
        outcome = 3 * np.array(each.rewards), 0.5 * ~np.array(each.terminations)
        rows = np.column_stack([seen[:-1], mask, np.array(each.actions) + 1, *outcome, seen[1:]])
        expected |= set(map(tuple, rows.tolist()))
    assert expected <= found
    assert len(found - expected) == slots  # the slots' own first steps, from their own starts
    assert {(row[1], row[0] == row[-3]) for row in found - expected} == {(0, True)}
    assert engine.environment.env_steps == slots


def test_a_data_set_without_masks_or_with_a_damaged_file_is_refused(monkeypatch, tmp_path):
    folder, _ = record(monkeypatch, tmp_path, mask="method")
    recipe = create_environment(None, 2, Ring, action_mask=True)
    with pytest.raises(InputError, match="nor the infos have the key 'action_mask'"):
        start_engine(Legal, recipe, demonstrations=folder).iterate(0)
    next(folder.rglob("*.hdf5")).write_bytes(b"cut")
    with pytest.raises(InputError, match="cannot be read"):
        start_engine(Legal, recipe, demonstrations=folder).iterate(0)


class Doubling(gymnasium.Wrapper):
    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, 2 * reward - 1, *rest


@pytest.mark.parametrize(
    ("wrapper", "message"),
    [
        (
            partial(RescaleAction, min_action=np.float32([-1]), max_action=np.float32([1])),
            r"its action is a Box\(-1.0, 2.0.*the environment's a Box\(-1.0, 1.0",
        ),
        (
            lambda env: TransformAction(env, np.negative, env.action_space),
            "TransformAction changes the actions",
        ),
        (
            lambda env: TransformObservation(env, dict, env.observation_space),
            "TransformObservation changes the observations",
        ),
        (partial(TransformReward, func=abs), "TransformReward changes the rewards"),
        (Doubling, "Doubling changes the rewards"),
    ],
)
def test_data_in_other_units_than_the_runs_is_refused(wrapper, message, monkeypatch, tmp_path):
    folder, _ = record(monkeypatch, tmp_path, actions="box")
    recipe = create_environment(None, 2, partial(Ring, actions="box"), wrappers=[wrapper])
    with pytest.raises(InputError, match=message):
        train_briefly(recipe, ctor=SacAlgorithm, demonstrations=folder)


def test_a_data_set_can_say_which_wrappers_it_was_recorded_behind(monkeypatch, tmp_path):
    folder, _ = record(monkeypatch, tmp_path, actions="box")
    recipe = create_environment(None, 2, partial(Ring, actions="box"), wrappers=[Doubling])
    run = partial(train_briefly, recipe, ctor=SacAlgorithm, demonstrations=folder)
    with pytest.raises(InputError, match=r"update_metadata\({'wrappers': \['Doubling'\]}\)"):
        run()
    minari.load_dataset("ring-v0").storage.update_metadata({"wrappers": ["Doubling"]})
    assert run().iterations == 2
