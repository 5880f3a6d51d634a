"""How the bundled networks read each part of an observation, and what the run says of it."""

import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces

from alf_ddp import InputError, load_policy
from alf_ddp.algorithms import PPOAlgorithm, SacAlgorithm
from alf_ddp.environments.nested_spaces import build_nest, leaf_at
from alf_ddp.networks import CriticNetwork, EncodingNetwork
from alf_ddp.networks.observation_format import RULES_VERSION, plan_reading
from tests.commands import ROOT, assert_same_as_stored, gin_flags, train_here, weights
from tests.toys import pixels, policy_of, toys, train_briefly


def floats(*shape, high=1):
    return spaces.Box(0, high, shape, np.float32)


def read(space, setting=None):
    """A sample, what the first convolution is given of it, `[C, H, W]`, and the run's lines."""
    reading = plan_reading(space, setting, RULES_VERSION)
    with reading.in_force():
        network = EncodingNetwork(reading.space, [(2, 2, 1)])
    seen = []
    layer = next(x for x in network.modules() if isinstance(x, torch.nn.Conv2d))
    layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0].numpy()))
    space.seed(0)
    sample = space.sample()
    network(build_nest(space, lambda path, _: torch.tensor(leaf_at(sample, path))[None]))
    return sample, seen[0], list(reading.lines(False))


def channels_last(x):
    return np.moveaxis(x, -1, 0)


IMAGES = {
    "colour": (pixels(6, 9, 3), None, lambda x: channels_last(x) / 255),
    "stacked grey": (pixels(4, 9, 9), None, lambda x: x / 255),
    "grey": (pixels(6, 9), None, lambda x: x[None] / 255),
    "grey floats": (floats(3, 5), None, lambda x: x[None]),
    "planes last": (floats(8, 8, 12), None, channels_last),
    "planes first": (floats(12, 8, 8), None, lambda x: x),
    "binary planes": (spaces.MultiBinary((6, 6, 7)), None, channels_last),
    "stacked colour": (
        pixels(4, 6, 9, 3),
        None,
        lambda x: np.concatenate([channels_last(frame) for frame in x]) / 255,
    ),
    "stacked, colours first": (floats(4, 3, 9, 9), None, np.concatenate),
    "grid of categories": (
        spaces.MultiDiscrete(np.full((4, 5), 3), start=np.full((4, 5), -1)),
        None,
        lambda x: np.stack([x == code for code in (-1, 0, 1)]),
    ),
    "given raw": (pixels(7, 7, 3), "raw", channels_last),
    "given pixels": (floats(6, 9, high=255), "pixels", lambda x: x[None] / 255),
    "given layout": (floats(8, 8, 12), "chw", lambda x: x),
    "given both": (pixels(5, 3, 6), "HCW raw", lambda x: x.swapaxes(0, 1)),
}


@pytest.mark.parametrize("name", IMAGES)
def test_an_image_reaches_the_convolutions_as_worked_out_by_hand(name):
    space, setting, expected = IMAGES[name]
    sample, seen, [(line, is_guess)] = read(space, setting)
    np.testing.assert_allclose(seen, expected(sample), rtol=1e-6)
    assert f"{seen.shape[1]}x{seen.shape[2]} with {len(seen)} channel" in line
    assert not is_guess


@pytest.mark.parametrize("name", IMAGES)
def test_likewise_inside_a_dict(name):
    space, setting, expected = IMAGES[name]
    nest = spaces.Dict(eyes=spaces.Tuple((space,)), speed=floats(4, 1))
    sample, seen, lines = read(nest, setting and {"eyes.0": setting})
    np.testing.assert_allclose(seen, expected(sample["eyes"][0]), rtol=1e-6)
    assert lines[1] == (
        "Reading observation['speed'], [4, 1] float32, as a vector of numbers, unscaled.",
        False,
    )


@pytest.mark.parametrize(
    ("space", "remedy"),
    [
        (floats(8, 8, 8), "= 'HWC'"),
        (floats(6, 7, 9), "= 'HWC'"),
        (floats(3, 3, 20), "= 'CHW'"),
        (pixels(9, 9, 3, 4), "= 'HWCC'"),
        (pixels(4, 128), "= 'flat'"),
        (spaces.Dict(a=pixels(9, 9, 3), b=floats(8, 17)), "= {'b': 'flat'}"),
        (floats(9, 9, 3, high=255), "= 'pixels'"),
    ],
)
def test_a_guess_is_called_one_and_names_the_setting(space, remedy):
    (guess,) = [line for line, is_guess in read(space)[2] if is_guess]
    assert guess.endswith(f"set TrainerConfig.observation_format {remedy}.")


def test_two_keys_that_share_one_space_object_are_read_apart():
    shared = pixels(6, 6, 3)
    _, _, lines = read(spaces.Dict(a=shared, b=shared), {"b": "raw"})
    assert ["pixels" in line for line, _ in lines] == [True, False]


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("rae", "'rae'.*'pixels' or 'raw'"),
        ({"grid": "HW"}, "a letter for each axis, as in 'CHW'"),
        ({"gird": "raw"}, "Did you mean grid"),
        (["raw"], "must be a text"),
    ],
)
def test_a_setting_that_does_not_fit_is_refused(setting, words):
    with pytest.raises(InputError, match=words):
        train_briefly(toys(spaces.Dict(grid=pixels(5, 5, 3))), observation_format=setting)


GRID = pixels(5, 5, 3)


@pytest.mark.parametrize(
    ("change", "setting", "warnings"),
    [
        (lambda x, _: x % 11, None, 1),
        (lambda x, _: x % 11, "pixels", 0),
        (lambda x, _: x % 11, "raw", 0),
        (lambda x, _: x, None, 0),
        (lambda x, _: x * 0, None, 0),
    ],
)
def test_codes_that_are_scaled_as_pixels_get_one_warning(change, setting, warnings, capsys):
    train_briefly(toys(GRID, observation=change), observation_format=setting, num_iterations=8)
    said = capsys.readouterr().err
    assert said.count("at or below 10") == said.count("observation_format = 'raw'") == warnings


def test_the_setting_reaches_a_critic_and_a_loaded_policy():
    critic = partial(CriticNetwork, fc_layer_params=(4,))
    ctor, actions = partial(SacAlgorithm, critic_network_ctor=critic), spaces.Box(-1, 1, (2,))
    codes = toys(pixels(3), actions)
    train_briefly(codes, ctor=ctor, observation_format="raw", mini_batch_size=4)
    algorithm = policy_of(codes, ctor=ctor).algorithm
    layers = [x.inputs[0] for x in algorithm.modules() if hasattr(x, "inputs")]
    assert len(layers) > 2
    assert {layer(torch.tensor([[9, 9, 9]]), torch.float32).max().item() for layer in layers} == {9}


def test_a_board_that_the_first_release_read_with_8_channels_is_still_read_so():
    stored = ROOT / "tests/stored/bf843a4/board"

    def channels(folder):
        return {x.shape[1] for x in weights(folder).values() if x.dim() == 4}

    flags = gin_flags(stored / "run/config.gin", "TrainerConfig.num_iterations=4")
    shutil.copytree(stored / "run", "run")
    assert load_policy("run").evaluate(2).lengths == [5, 5]
    train_here([*flags, "--init_from=run"], "from_it")
    train_here(flags, "run")
    train_here(flags, "anew")
    assert_same_as_stored("run", stored / "unbroken")
    assert [channels(x) for x in ("run", "from_it", "anew")] == [{8}, {8}, {12}]
    assert load_policy("run").evaluate(1).lengths == load_policy("from_it").evaluate(1).lengths
    assert "8x12 with 8 channels" in Path("run/logs/worker-0.log").read_text()


class KeepsItsSpace(PPOAlgorithm):
    def __init__(self, observation_space, action_space):
        super().__init__(observation_space, action_space)
        self.given = observation_space


@pytest.mark.parametrize(
    ("settings", "low", "high"),
    [
        ({"normalize_observations": False}, 0, 1),
        ({"normalize_observations": True}, -10, 10),
        ({"normalize_observations": True, "normalized_observation_clip": None}, -np.inf, np.inf),
    ],
)
def test_an_algorithms_space_has_the_bounds_of_the_values_that_it_gets(settings, low, high):
    space = spaces.Dict(camera=pixels(5, 5, 3), speed=floats(4))
    train_briefly(toys(space), ctor=KeepsItsSpace, **settings)
    policy = policy_of(toys(space), ctor=KeepsItsSpace)
    speed = spaces.Box(low, high, (4,), np.float32)
    assert policy.algorithm.given == spaces.Dict(camera=pixels(5, 5, 3), speed=speed)
    assert policy.observation_space == space


def test_a_run_of_the_second_rules_keeps_the_environments_bounds():
    recipe = toys(floats(4))
    train_briefly(recipe, ctor=KeepsItsSpace, normalize_observations=True)
    file = Path("run/run.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"observation_rules": 2}))
    train_briefly(recipe, ctor=KeepsItsSpace, normalize_observations=True, num_iterations=3)
    assert policy_of(recipe, ctor=KeepsItsSpace).algorithm.given == floats(4)
