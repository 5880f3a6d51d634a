"""Native code against torch, on other values than those that it was translated with."""

from contextlib import contextmanager

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from alf_ddp import TrainingError
from alf_ddp.optim.adam import adam_step, total_norm
from alf_ddp.recording.backends.native import instructions, program, translation
from alf_ddp.recording.backends.native.large_products import LargeProducts
from alf_ddp.recording.backends.native.program import Program
from alf_ddp.recording.stage import Stage, StageOptions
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


def native(function, module=None):
    return Stage("it", function, module or nn.Module(), StageOptions(backend="native"))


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
    assert recorded.describe() == ("native", [])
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
    "remainders": lambda x, y: x % 0.7 + x % -0.3 + (9 * x).long() % 4 + (9 * y).long() % -3,
    "lerp": lambda x, y: x.lerp(y, 0.01) + x.lerp(y, 0.9) + x.lerp(y, y[0].sigmoid()),
    "in_place": changed_in_place,
    "relu_and_its_input": relu_and_its_input,
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients_are_torchs(name, dtype):
    assert_as_torch(FUNCTIONS[name], [(5, 37)] * 2, dtype)


SIZES = st.sampled_from([1, 2, 4, 7, 12, 13, 16, 33, 64, 130, 272])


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


def test_only_an_unknown_kernel_is_left_to_torch():
    recorded = native(lambda x: x.sort().values + 1)
    for values in torch.randn(3, 5):
        assert recorded(values).equal(values.sort().values + 1)
    assert recorded.describe() == ("native", ["it leaves aten.sort to torch"])


@pytest.mark.parametrize("function", [lambda x: x.sum().flip(0), lambda x: x.cumsum(1)])
def test_what_cannot_be_translated_or_would_take_long_is_left_to_torch(function):
    recorded = native(function)
    for values in torch.randn(3, 8, 1500):
        torch.testing.assert_close(recorded(values), function(values), rtol=1e-4, atol=1e-4)
    assert "to torch" in recorded.describe()[1][0]


def test_memory_that_a_tensor_has_left_is_not_read():
    table = torch.ones(100_000)
    recorded = native(lambda x: x * table[1:])
    for _ in range(3):
        recorded(torch.ones(1))
    table.share_memory_().add_(1)
    assert recorded(torch.ones(1)).unique().tolist() == [2]


def test_sparse_factors_and_an_empty_out_are_as_in_torch():
    sparse, dense = torch.eye(200).to_sparse(), torch.randn(200, 200)
    with LargeProducts():
        assert torch.mm(sparse, dense).equal(dense)
        assert torch.mm(torch.eye(200), dense, out=torch.empty(0)).equal(dense)
    (module := nn.Module()).adjacency = sparse
    recorded = native(lambda x: module.adjacency @ x, module)
    assert recorded(dense).equal(dense)
    assert "has a sparse tensor" in recorded.refusal


def test_a_kernel_with_a_wrong_result_is_found_before_it_is_used(monkeypatch):
    monkeypatch.setitem(instructions._RULES, "neg", instructions._RULES["clone"])
    monkeypatch.setattr(translation, "_verdicts", {})
    recorded = native(lambda x: -x)
    for values in torch.randn(3, 5):
        assert recorded(values).equal(-values)
    assert recorded.describe() == ("native", ["it leaves aten.neg to torch"])


def test_a_fault_in_the_sharing_of_memory_is_found_before_it_is_used(monkeypatch):
    """Each kernel is right by itself, so only a comparison of the whole result can see this."""
    monkeypatch.setattr(program, "_shared_places", lambda _, keys: (dict.fromkeys(keys, 0), 4096))
    recorded = native(lambda x: x.sin() - x.cos())
    for values in torch.randn(3, 5):
        assert recorded(values).equal(values.sin() - values.cos())
    assert recorded.describe() == ("recorded", ["it gave a wrong result as native code"])


def test_native_code_that_goes_wrong_later_ends_the_run_at_its_next_check():
    recorded, values = native(lambda x: x.sin() - x.cos()), torch.randn(5)
    for _ in range(6):
        recorded(values)
    words = recorded._made[0][1]._program.words
    words[0, 2] = words[1, 2]  # the sine becomes a cosine
    with pytest.raises(TrainingError, match="native code of it gives another result"):  # noqa: PT012
        for _ in range(11):
            recorded(values)


def clamped_by_itself(x):
    y = x.clone()
    return y.clamp_(x.flip(0) * 0.5, y)


# Each takes random values `[6, 8]`.
ODD_CASES = {
    "a bound that is the tensor itself": clamped_by_itself,
    "uint8 against a negative number": lambda x: (x > 0).to(torch.uint8) * 255 == -1,
    "uint8 above a negative number": lambda x: (x.abs() * 100).to(torch.uint8) > -1,
    "padded labels": lambda x: F.multilabel_margin_loss(
        x, torch.where(torch.arange(8) < 2, x.argmax(1, keepdim=True), -1)
    ),
    "int8": lambda x: (x * 40).to(torch.int8).float() * ((x > 0).to(torch.int8) != 0),
    "max pooling": with_gradients(lambda x: F.max_pool2d(x[None], 2)),
    "Conv1d": with_gradients(lambda x: F.conv1d(x[None], x[:, :6, None].expand(6, 6, 3))),
    "attention": with_gradients(lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3)),
}


@pytest.mark.parametrize("name", ODD_CASES)
def test_odd_cases_give_torchs_results_in_a_native_step(name):
    torch.manual_seed(0)
    function = ODD_CASES[name]
    recorded = native(function)
    for values in [torch.zeros(6, 8), *torch.randn(7, 6, 8)]:
        values = (values,) if function.__name__ == "both" else values
        torch.testing.assert_close(recorded(values), function(values), rtol=1e-4, atol=1e-5)
    assert recorded.describe()[0] == "native"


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
@pytest.mark.parametrize("is_native", [False, True])
def test_adam_is_torchs_also_for_parameters_that_rest(dtype, is_native):
    torch.manual_seed(0)
    ours = [nn.Parameter(torch.randn(size, dtype=dtype)) for size in (5, 200_003, 3)]
    theirs = [nn.Parameter(each.detach().clone()) for each in ours]
    options = {"lr": 0.1, "betas": (0.8, 0.9), "weight_decay": 0.1, "fused": True}
    our_adam, their_adam = (torch.optim.Adam(each, **options) for each in (ours, theirs))
    for used in (2, 2, 3, 1, 3):
        for index, (one, other) in enumerate(zip(ours, theirs, strict=True)):
            one.grad = torch.randn_like(one) if index < used else None
            other.grad = one.grad.clone() if index < used else None
        norm = torch.cat([x.grad for x in ours[:used]]).double().norm()
        found = total_norm([x.grad for x in ours[:used]], is_native)
        assert float(found) == pytest.approx(float(norm), rel=1e-12 if is_native else 1e-5)
        with threads(used):
            adam_step(our_adam, skips=torch.zeros(()), is_native=is_native)
        their_adam.step()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=TOLERANCE[dtype])
    torch.testing.assert_close(our_adam.state_dict()["state"], their_adam.state_dict()["state"])
