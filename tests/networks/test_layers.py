"""The normalizations, the residual network, and the encoder that actors and critics share."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from alf_ddp import InputError
from alf_ddp.algorithms import (
    Adam,
    AdamW,
    CrossQAlgorithm,
    PqnAlgorithm,
    SacAlgorithm,
    Td3Algorithm,
    Transitions,
)
from alf_ddp.algorithms.context import Draws, context
from alf_ddp.data.samplers import Rows
from alf_ddp.engine.losses import find_loss
from alf_ddp.networks import BatchRenorm, EncodingNetwork, QNetwork
from tests.algorithms.test_off_policy_losses import Ones
from tests.commands import NATIVE, assert_same_run, execution, weights
from tests.toys import VECTOR, interval, pixels, toys, train_briefly


@pytest.mark.parametrize("shape", [(6, 3), (2, 3, 4, 4)])
def test_batch_renorm_warms_up_as_plain_batch_normalization(shape):
    values, direction = torch.randn(shape, requires_grad=True), torch.randn(shape)
    ours = BatchRenorm(3)(values)
    plain = F.batch_norm(values, None, None, training=True, eps=1e-3)
    torch.testing.assert_close(ours, plain)
    slopes = [torch.autograd.grad(each, values, direction) for each in (ours, plain)]
    torch.testing.assert_close(*slopes, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("batch", "expected"),
    # The running mean is 0, and the deviation 1. In the second case r is cut from 4 to 3, and d
    # from 10 to 5.
    [([1.0, 5.0], [1, 5]), ([6.0, 14.0], [5 - 3, 5 + 3])],
)
def test_batch_renorm_then_gives_the_output_of_evaluation_within_its_limits(batch, expected):
    layer, values = BatchRenorm(1, 0.5, warm_up=0, eps=1e-12), torch.tensor(batch)[:, None]
    output = layer(values.requires_grad_())
    assert output[:, 0].tolist() == pytest.approx(expected, abs=1e-5)
    # As in plain batch normalization, shifting the whole batch has no gradient.
    assert torch.autograd.grad(output.sum(), values)[0].abs().max() < 1e-5
    mean, variance = values.mean().item() / 2, (1 + values.var(correction=0).item()) / 2
    assert layer.eval()(torch.zeros(1, 1)).item() == pytest.approx(-mean / variance**0.5)


def test_layer_normalization_makes_the_features_independent_of_the_weights_scale():
    network = EncodingNetwork(pixels(3, 6, 6), ((4, 3, 1),), (8,), normalization="layer")
    images = torch.randint(256, (2, 3, 6, 6), dtype=torch.uint8)
    before = network(images, ())[0]
    layers = [x for x in network.modules() if isinstance(x, nn.Linear | nn.Conv2d)]
    for parameter in nn.ModuleList(layers).parameters():
        parameter.detach().mul_(7)
    assert len(layers) == 2
    torch.testing.assert_close(network(images, ())[0], before, atol=0.01, rtol=0)


def test_the_residual_network_is_impalas():
    network = EncodingNetwork(pixels(4, 84, 84), None, None, residual_layer_params=(16, 32, 32))
    convolutions = [x for x in network.modules() if isinstance(x, nn.Conv2d)]
    assert len(convolutions) == 15
    assert network.output_space.shape == (32 * 11 * 11,)

    images = torch.randint(256, (2, 4, 84, 84), dtype=torch.uint8)
    values, layers = images / 255, iter(convolutions)
    for _ in range(3):
        values = F.max_pool2d(next(layers)(values), 3, stride=2, padding=1)
        for _ in range(2):
            first, second = next(layers), next(layers)
            values = values + second(first(values.relu()).relu())
    found = network(images, ())[0]
    torch.testing.assert_close(found.sort().values, values.relu().flatten(1).sort().values)


@pytest.mark.parametrize("normalization", ["layer", "batch_renorm"])
def test_a_residual_network_learns_the_same_from_recordings(normalization):
    network = partial(QNetwork, residual_layer_params=(2,), normalization=normalization)
    ctor = partial(PqnAlgorithm, q_network_ctor=network)
    run = partial(train_briefly, toys(pixels(3, 6, 6), slots=4), ctor=ctor, dtype="float64")
    run("python", exact_blocks=2, num_iterations=3)
    run("recorded", exact_blocks=2, num_iterations=3, record_steps=True)
    assert execution("recorded")["learning"] != "python"
    assert_same_run("recorded", "python", tolerance=1e-6)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"normalization": "batch"}, "'layer'"),
        ({"residual_layer_params": 16}, "must list the channels"),
        ({"residual_layer_params": (2,), "conv_layer_params": ((2, 3, 1),)}, "Set one to None"),
    ],
)
def test_layers_that_cannot_be_made_are_refused(options, words):
    with pytest.raises(InputError, match=words):
        EncodingNetwork(pixels(3, 6, 6), **options)


@pytest.mark.parametrize("kind", [SacAlgorithm, Td3Algorithm, CrossQAlgorithm])
def test_only_the_critics_term_trains_a_shared_encoder(kind):
    algorithm = kind(VECTOR, interval(-1, 1), encoder_ctor=EncodingNetwork)
    algorithm.num_updates = 3  # at which each of the three trains its actor
    ones = torch.ones(1, 5)
    observation, following = torch.randn(2, 1, 5, 4)
    batch = Transitions(observation, 0.5 * ones[..., None], ones, ones, following, ones < 0)
    with context(noise=Ones(), draws=Draws()):
        terms = find_loss(algorithm, Rows(batch, kept={}), burn_in=0, is_padding=False)[1].extra
    weight = next(algorithm.shared_encoder.parameters())
    of_critic, of_actor = (
        torch.autograd.grad(terms[name].sum(), weight, retain_graph=True, materialize_grads=True)[0]
        for name in ("critic", "actor")
    )
    assert of_critic.any()
    assert not of_actor.any()


@pytest.mark.parametrize("record_steps", [False, True])
def test_adamw_shrinks_the_weights_apart_from_adams_step(record_steps):
    def trained(folder, optimizer):
        ctor = partial(PqnAlgorithm, optimizer=optimizer)
        # An epsilon this large leaves next to nothing of Adam's own step.
        settings = {"num_updates_per_train_iter": 3, "record_steps": record_steps}
        train_briefly(toys(slots=4), folder, ctor, **settings)
        return weights(folder)

    first = trained("first", Adam(lr=0))
    decayed = trained("decayed", AdamW(lr=0.1, weight_decay=0.5, eps=1e9))
    torch.testing.assert_close(decayed, {name: x * 0.95**6 for name, x in first.items()})
    assert (execution("decayed") == NATIVE) == record_steps
