import math

import numpy as np
import pytest
import torch
from gymnasium import spaces

from alf_ddp import InputError
from alf_ddp.networks import ActorDistributionNetwork, EncodingNetwork, QNetwork, ValueNetwork
from alf_ddp.networks.action_box import ActionBox

FRAMES = spaces.Box(0, 255, (4, 84, 84), np.uint8)
ATARI = {"conv_layer_params": ((32, 8, 4), (64, 4, 2), (64, 3, 1)), "fc_layer_params": (512,)}


def test_atari_networks_have_the_published_size_and_start_uniform():
    torch.manual_seed(0)
    actor = ActorDistributionNetwork(FRAMES, spaces.Discrete(4), **ATARI)
    body = 8_224 + 32_832 + 36_928 + 1_606_144
    assert sum(p.numel() for p in actor.parameters()) == body + 513 * 4
    assert sum(p.numel() for p in ValueNetwork(FRAMES, **ATARI).parameters()) == body + 513
    policy, _ = actor(torch.randint(256, (2, 4, 84, 84), dtype=torch.uint8))
    torch.testing.assert_close(policy.probs, torch.full((2, 4), 0.25), rtol=0, atol=0.01)


@pytest.mark.parametrize("channels_first", [True, False])
def test_images_are_scaled_and_convolved_in_either_layout(channels_first):
    images = torch.randint(256, (2, 3, 9, 7), dtype=torch.uint8)
    given = images if channels_first else images.permute(0, 2, 3, 1).contiguous()
    network = EncodingNetwork(spaces.Box(0, 255, given.shape[1:], np.uint8), [(5, 3, 2)], None)
    expected = network.body.inputs[0].layers[0](images / 255).relu().permute(0, 2, 3, 1)
    torch.testing.assert_close(network(given)[0], expected.flatten(1))


def test_nested_observations_are_flattened_with_discrete_ones_one_hot():
    space = spaces.Dict(
        a=spaces.Discrete(3, start=-1),
        b=spaces.Tuple((spaces.Box(0, 9, ()), spaces.MultiDiscrete([2, 2]))),
    )
    observation = {"a": torch.tensor([1]), "b": (torch.tensor([7.0]), torch.tensor([[1, 0]]))}
    features, _ = EncodingNetwork(space, fc_layer_params=None)(observation)
    assert features.tolist() == [[0, 0, 1, 7, 0, 1, 1, 0]]


def test_normal_policy_starts_in_the_middle_of_a_lopsided_box():
    box = spaces.Box(np.float32([0, -7, -np.inf]), np.float32([1, -3, np.inf]))
    policy, _ = ActorDistributionNetwork(spaces.Box(-1, 1, (2,)), box)(torch.zeros(1, 2))
    assert policy.mean.tolist() == [[0.5, -5, 0]]
    assert policy.stddev[0].tolist() == pytest.approx([0.25, 1, 0.5])
    peak = -math.log(0.25 * 1 * 0.5) - 1.5 * math.log(2 * math.pi)
    assert policy.log_prob(policy.mean).item() == pytest.approx(peak)


def test_normal_policys_mean_stays_within_the_bounds_that_exist():
    box = spaces.Box(np.float32([-7, -np.inf]), np.float32([-3, np.inf]))
    actor = ActorDistributionNetwork(spaces.Box(-1, 1, (2,)), box)
    actor.head.mean.bias.data.fill_(50)
    assert actor(torch.zeros(1, 2))[0].mean.tolist() == [[-3, 50]]


@pytest.mark.parametrize(
    ("space", "settings", "words"),
    [
        (spaces.Text(5), {}, "cannot read observations of a Text"),
        (spaces.Box(0, 1, (4,)), ATARI, "needs images"),
        (FRAMES, {"conv_layer_params": [(8, 8, 20), (8, 5, 1)]}, "down to 4x4"),
        (FRAMES, {"conv_layer_params": (32, 8, 4)}, "filters, kernel size, stride"),
        (FRAMES, {"fc_layer_params": 512}, r"\(512,\)"),
    ],
)
def test_unusable_settings_are_refused(space, settings, words):
    with pytest.raises(InputError, match=words):
        EncodingNetwork(space, **settings)


def test_multi_discrete_policy_gives_each_entry_its_own_choices():
    actor = ActorDistributionNetwork(spaces.Box(0, 1, (1,)), spaces.MultiDiscrete([2, 3]))
    actor.head.logits.bias.data = torch.tensor([1.0, 3, 1, 5, 2]).log()
    policy, _ = actor(torch.zeros(1, 1))
    assert policy.mode.tolist() == [[1, 1]]
    assert policy.log_prob(torch.tensor([[0, 2]])).exp().item() == pytest.approx(1 / 4 * 2 / 8)
    chances = torch.tensor([1 / 4, 3 / 4, 1 / 8, 5 / 8, 2 / 8])
    assert policy.entropy().item() == pytest.approx(-(chances * chances.log()).sum().item())
    policy.entropy().backward()
    assert actor.head.logits.bias.grad.isfinite().all()


def test_dueling_values_are_a_value_plus_centred_advantages():
    network = QNetwork(spaces.Box(0, 1, (1,)), spaces.Discrete(3), dueling=True)
    network.head.bias.data, network.value.bias.data = (
        torch.tensor([1.0, 2, 6]),
        torch.tensor([10.0]),
    )
    assert network(torch.zeros(1, 1))[0].tolist() == [[8, 9, 13]]


@pytest.mark.parametrize("core", ["lstm_hidden_size", "gru_hidden_size"])
def test_a_recurrent_core_remembers_through_its_state_alone(core):
    network, seen = ValueNetwork(spaces.Box(0, 1, (1,)), **{core: 4}), torch.ones(1, 1)
    first, state = network(seen, network.initial_state(1))
    assert network(seen, state)[0] != first
    assert network(seen, network.initial_state(1))[0] == first


def test_a_loaded_box_converts_by_its_stored_bounds():
    box = ActionBox(spaces.Box(-1, 1, (1,)))
    box.load_state_dict(ActionBox(spaces.Box(0, 4, (1,))).state_dict())
    assert box.from_unit(torch.ones(1)).item() == 4
