"""Native code against torch, on other values than those that it was translated with."""

from contextlib import contextmanager

import pytest
import torch
from alf_ddp.native.adam import NativeAdam
from alf_ddp.recording.recorded import Recorded
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from alf_ddp.native import instructions
from alf_ddp.native.large_products import LargeProducts
from alf_ddp.native.program import Program
from tests.commands import counting_calls

DTYPES = [torch.float32, torch.float64]
TOLERANCE = {torch.float32: 3e-5, torch.float64: 1e-12}


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def with_gradients(function):
    def both(inputs):
        inputs = [x.detach().requires_grad_() for x in inputs]
        result = function(*inputs)
        if not result.requires_grad:
            return (result,)
        weights = torch.arange(result.numel(), dtype=result.dtype).cos().view(result.shape)
        found = torch.autograd.grad((result * weights).sum(), inputs, allow_unused=True)
        return result.detach(), *(x for x in found if x is not None)

    return both


def native(function):
    return Recorded("it", function, nn.Module(), is_native=True)


def assert_as_torch(function, shapes, dtype):
    torch.manual_seed(0)
    recorded = native(both := with_gradients(function))
    for _ in range(3):
        inputs = tuple(torch.randn(shape, dtype=dtype) for shape in shapes)
        with threads(1):
            ours = [x.clone() for x in recorded(inputs)]
        for one, other in zip(ours, both(inputs), strict=True):
            most = TOLERANCE[dtype] * max(1, float(other.double().abs().max()))
            torch.testing.assert_close(one, other, rtol=0, atol=most)
    assert (recorded.refusal, recorded.lack) == (None, None)
    with threads(3):
        torch.testing.assert_close(list(recorded(inputs)), ours, rtol=0, atol=0)


def changed_in_place(x, y):
    z = x * 1
    z[:, 1:3] = y[:, :2]
    return z.add_(y, alpha=2).relu_().t()


def relu_and_its_input(x, y):
    product = x @ y.T
    return product.relu() * product


FUNCTIONS = {
    "arithmetic": lambda x, y: (x + y[0]) * y[:, :1] / (y * y + 1) - (1 - x) + 2 / (3 + x.abs()),
    "powers": lambda x, y: x**2 + (y.abs() + 1) ** 1.5 + (y * y + 1).rsqrt() + x.exp().log1p(),
    "waves": lambda x, y: x.sin() * y.cos() + x.erf() + (x.tanh() / 2).atanh() + y.expm1(),
    "activations": lambda x, y: F.elu(x) + F.silu(y) + F.gelu(x) + F.softplus(9 * y) + x.sigmoid(),
    "limits": lambda x, y: x.clamp(-0.5, 0.5) + torch.minimum(x, y) + F.leaky_relu(y) + x.sign(),
    "truths": lambda x, y: torch.where((x > 0) & ~(y > 0) | (x < -1), x, y).masked_fill(y > 1, 2),
    "sums": lambda x, y: x.sum(0) + y.T.mean(1) + x.sum() + y.std(0) + x.cumsum(1)[2],
    "extremes": lambda x, y: x.amax(0) + y.min(0).values + x.max() + y.argmin(0),
    "softmax": lambda x, y: x.softmax(0) + y.log_softmax(1) + x.logsumexp(1, keepdim=True),
    "gather": lambda x, y: x.gather(1, y.argmax(1, keepdim=True)) + x[y.argmax(0)][:5, :1],
    "scatter": lambda x, y: x.scatter(1, y.argmax(1, keepdim=True), 3.0),
    "pieces": lambda x, y: torch.cat([x[:, ::2], torch.stack([x[:, 0], y[:, 3]], 1)], 1),
    "casts": lambda x, y: (10 * x).long() * (y > 0).to(torch.uint8) + (x > y).any(0),
    "losses": lambda x, y: F.huber_loss(x, y, reduction="none") + F.mse_loss(x, y),
    "layer_norm": lambda x, y: F.layer_norm(x, [37], y[0], y[1]),
    "embedding": lambda x, y: F.embedding(y.argmax(0), x),
    "batched": lambda x, y: torch.stack([x, y]) @ torch.stack([y.T, x.T]),
    "in_place": changed_in_place,
    "relu_and_its_input": relu_and_its_input,
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients_are_torchs(name, dtype):
    assert_as_torch(FUNCTIONS[name], [(5, 37)] * 2, dtype)


SIZES = st.sampled_from([1, 2, 7, 12, 13, 16, 33, 64, 130, 272])


@settings(max_examples=30)
@given(SIZES, SIZES, SIZES, st.sampled_from(DTYPES))
def test_dense_layers_of_any_size(rows, inputs, hidden, dtype):
    def layers(x, weight, bias, last):
        return F.linear(x, weight, bias).relu_() @ last

    assert_as_torch(layers, [(rows, inputs), (hidden, inputs), (hidden,), (hidden, 140)], dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows", [9, 131, 777])
def test_products_larger_than_the_parts_that_the_cache_holds(rows, dtype):
    assert_as_torch(F.linear, [(rows, 530), (275, 530), (275,)], dtype)


@settings(max_examples=20)
@given(*[st.integers(1, 3)] * 3, st.integers(0, 2), SIZES.filter(lambda x: x < 70), st.booleans())
def test_convolutions_of_any_shape(kernel, stride, dilation, padding, channels, channels_last):
    def convolve(images, weight, bias):
        images = images.permute(0, 3, 1, 2)
        images = images if channels_last else images.contiguous()
        return F.conv2d(images, weight, bias, stride, padding, dilation).relu()

    assert_as_torch(convolve, [(9, 14, 11, channels), (40, channels, kernel, 2), (40,)], DTYPES[1])


@pytest.mark.parametrize("function", [torch.exp, torch.tanh, torch.sigmoid, torch.relu])
def test_our_own_functions_hold_over_the_whole_range(function):
    sizes = torch.cat([torch.logspace(-30, 3, 5000), torch.tensor([0, torch.inf, torch.nan])])
    recorded, values = native(function), torch.cat([sizes, -sizes])
    recorded(torch.zeros_like(values))
    expected = function(values.double()).float()
    torch.testing.assert_close(recorded(values), expected, rtol=4e-7, atol=1e-38, equal_nan=True)


def test_an_index_out_of_range_is_an_error_and_reads_nothing():
    recorded = native(lambda pair: pair[0].gather(0, pair[1]))
    for _ in range(2):
        recorded((torch.ones(3), torch.tensor([2])))
    with pytest.raises(IndexError, match="out of range"):
        recorded((torch.ones(3), torch.tensor([3])))


def test_an_unknown_kernel_is_named_and_the_recording_played():
    recorded = native(lambda x: x.sort().values + 1)
    for values in torch.randn(3, 5):
        assert recorded(values).equal(values.sort().values + 1)
    assert "aten.sort" in recorded.lack


@pytest.mark.parametrize("function", [lambda x: x.sum().flip(0), lambda x: x.cumsum(1)])
def test_what_cannot_be_translated_or_would_take_long_is_played(function):
    recorded = native(function)
    for values in torch.randn(3, 8, 1500):
        assert recorded(values).equal(function(values))
    assert "has no native kernel" in recorded.lack


def test_memory_that_a_tensor_has_left_is_not_read():
    table = torch.ones(100_000)
    recorded = native(lambda x: x * table[1:])
    for _ in range(3):
        recorded(torch.ones(1))
    assert not recorded.is_ending()
    table.share_memory_().add_(1)
    assert recorded.is_ending()
    assert recorded(torch.ones(1)).unique().tolist() == [2]


def test_which_blocks_are_native_does_not_depend_on_their_workers_other_blocks(monkeypatch):
    def results(blocks):
        recorded = Recorded("it", lambda x: x.exp().tanh(), nn.Module(), is_native=True, keys=8)
        return [recorded(values[:size], key=key).clone() for key in blocks for size in (999, 1000)]

    monkeypatch.setattr("alf_ddp.recording.recorded._MOST_BYTES_IN_ALL", 80_000)
    values = torch.linspace(-3, 1, 1000)
    together, apart = results(range(8)), results(range(4)) + results(range(4, 8))
    torch.testing.assert_close(together, apart, rtol=0, atol=0)


def test_sparse_factors_and_an_empty_out_are_as_in_torch():
    sparse, dense = torch.eye(200).to_sparse(), torch.randn(200, 200)
    with LargeProducts():
        assert torch.mm(sparse, dense).equal(dense)
        assert torch.mm(torch.eye(200), dense, out=torch.empty(0)).equal(dense)
    (module := nn.Module()).adjacency = sparse
    recorded = Recorded("it", lambda x: module.adjacency @ x, module, is_native=True)
    assert recorded(dense).equal(dense)
    assert "has a sparse tensor" in recorded.refusal


def test_a_kernel_with_a_wrong_result_is_found_before_it_is_used(monkeypatch):
    monkeypatch.setitem(instructions._RULES, "neg", instructions._RULES["clone"])
    recorded = native(lambda x: -x)
    for values in torch.randn(3, 5):
        assert recorded(values).equal(-values)
    assert "its result is not torch's" in recorded.lack


def test_pythons_large_products_are_taken_over_with_the_same_bits_on_any_threads():
    torch.manual_seed(0)
    layers = nn.Conv2d(4, 32, 8, 4), nn.ReLU(), nn.Conv2d(32, 8, 3), nn.Flatten()
    network, results = nn.Sequential(*layers, nn.Linear(392, 300)), []

    def gradient(images):
        return torch.autograd.grad(network(images).square().mean(), list(network.parameters()))

    first, images = torch.randn(2, 70, 4, 40, 40)
    for count in (1, 3):
        with threads(count), LargeProducts():
            gradient(first)
            with counting_calls(Program.run) as calls:
                results.append(gradient(images))
        assert calls["run"] >= 7
    torch.testing.assert_close(results[0], gradient(images), rtol=0, atol=1e-6)
    torch.testing.assert_close(results[0], results[1], rtol=0, atol=0)


@pytest.mark.parametrize("dtype", DTYPES)
def test_adam_is_torchs_also_for_parameters_that_rest(dtype):
    torch.manual_seed(0)
    ours = [nn.Parameter(torch.randn(size, dtype=dtype)) for size in (5, 200_003, 3)]
    theirs = [nn.Parameter(each.detach().clone()) for each in ours]
    options = {"lr": 0.1, "betas": (0.8, 0.9), "weight_decay": 0.1, "fused": True}
    our_adam, their_adam = (torch.optim.Adam(each, **options) for each in (ours, theirs))
    adam = NativeAdam(ours)
    for used in (2, 2, 3, 1, 3):
        for index, (one, other) in enumerate(zip(ours, theirs, strict=True)):
            one.grad = torch.randn_like(one) if index < used else None
            other.grad = one.grad / 4 if index < used else None
        norm = torch.cat([x.grad for x in ours[:used]]).double().norm()
        assert adam.norm(ours) == pytest.approx(float(norm), rel=1e-12)
        with threads(used):
            adam.step(our_adam, scale=0.25)
        their_adam.step()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=TOLERANCE[dtype])
    torch.testing.assert_close(our_adam.state_dict()["state"], their_adam.state_dict()["state"])
