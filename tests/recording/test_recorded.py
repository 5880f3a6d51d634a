from contextlib import nullcontext
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from alf_ddp.recording.recorded import Recorded
from torch import nn

from alf_ddp import InputError
from alf_ddp.recording import branch, kernels, recorded, varying
from alf_ddp.recording.tape import from_host, step_with

ONES, GAIN = torch.ones(2), 1.0


@dataclass(slots=True)
class Slotted:
    rate: float = 1.0


class Holder(nn.Module):
    """Its `step` is `function(self, x, ...)`, recorded."""

    shared = 1.0

    def __init__(self, function):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor([2.0, 3.0]))
        self.register_buffer("scale", torch.tensor(1.0))
        self.beta, self.table, self.options = 1.0, {"a": [1.0]}, SimpleNamespace(rate=1.0)
        self.slotted, self.function, self.layers = (
            Slotted(),
            torch.abs,
            nn.ModuleList([nn.Identity()]),
        )
        calls = []

        def counted(*arguments):
            calls.append(1)
            with step_with(like=self.weight):
                return function(self, *arguments)

        self.__dict__["step"], self.calls = Recorded("step", counted, self), lambda: len(calls)

    def amplified(self, x):
        return GAIN * x


def test_later_results_follow_inputs_and_parameters_and_python_runs_ever_more_rarely():
    def gradient(self, x):
        return torch.autograd.grad((1 - self.weight * x).square().sum(), self.weight)[0]

    holder = Holder(gradient)
    for _ in range(5):
        assert holder.step(torch.tensor([1.0, 1.0])).tolist() == [2, 4]
    assert holder.calls() == 3  # to be recorded, and as plays 1 and 4
    assert holder.step(torch.tensor([2.0, 0.0])).tolist() == [12, 0]
    with torch.no_grad():
        holder.weight += 1
    assert holder.step(torch.tensor([1.0, 1.0])).tolist() == [4, 6]
    assert holder.calls() == 3
    for _ in range(2048 - 6):
        holder.step(ONES)
    assert holder.calls() == 1 + len([1, 4, 16, 64, 256, 1024, 2048])


def test_each_of_any_number_of_shapes_and_constants_has_its_own_recording():
    holder = Holder(lambda _, x, factor: (factor * x).sum())
    cases = [(size, factor) for size in range(1, 21) for factor in (1, 5)]
    for _ in range(4):
        for size, factor in cases:
            assert holder.step(torch.ones(size), factor) == size * factor
    assert holder.calls() == 2 * len(cases)


def test_values_from_the_host_are_asked_for_once_at_each_call_in_their_order():
    numbers = iter(range(99))

    def function(_, x):
        from_host(lambda: next(numbers), x.device, x.dtype)  # unused, and drawn all the same
        return x + from_host(lambda: np.full(2, next(numbers)), x.device, x.dtype)

    holder = Holder(function)
    assert [holder.step(ONES).tolist() for _ in range(6)] == [[n, n] for n in range(2, 14, 2)]
    assert not holder.step.refusal


def test_varying_numbers_and_branches_follow_the_attributes():
    def function(self, x):
        beta = varying(lambda: self.beta)
        return x * varying(lambda b: b * b, beta) + (beta if branch(lambda: self.beta % 2) else 0)

    holder = Holder(function)
    for holder.beta in range(16):
        assert holder.step(ONES)[0] == holder.beta**2 + holder.beta % 2 * holder.beta
    assert holder.calls() == 2 * 3


def test_what_is_changed_in_place_starts_anew_in_each_call():
    holder = Holder(lambda _, x: (torch.ones(3).index_add_(0, x, torch.ones(2)), torch.ones(1)))
    for _ in range(5):
        holder.step(torch.tensor([0, 0]))[1].mul_(5)
    counts, one = holder.step(torch.tensor([1, 2]))
    assert (counts.tolist(), one.item(), holder.step.refusal) == ([1, 2, 2], 1, None)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[torch.arange(len(x)), x.argmax(1)],
        lambda x: torch.distributions.Categorical(logits=x).log_prob(x.argmin(1)),
        lambda x: nn.functional.scaled_dot_product_attention(*[x[None, None]] * 3),
    ],
    ids=["indices", "validated distribution", "attention"],
)
def test_usual_ways_to_write_a_step_are_recorded(function):
    holder = Holder(lambda _, x: function(x))
    for x in torch.randn(8, 3, 4):
        assert torch.equal(holder.step(x), function(x))
    assert not holder.step.refusal
    with pytest.raises(ValueError, match="constraint"):
        torch.distributions.Normal(0.0, -1.0)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda _, x: x + 1 if x.sum() > 0 else x, "reads a tensor's value"),
        (lambda self, x: x + self.weight.tolist()[0], "reads a tensor's value in Python (tolist)"),
        (lambda self, x: x + float(np.asarray(self.scale)), "reads a tensor's value"),
        (lambda _, x: x[x > 0], "shape depends on values"),
        (lambda _, x: x + torch.rand(2), "draws from torch's generator"),
        (lambda self, x: self.scale.add_(1), "one that it did not make"),
        (lambda _, x: x.add_(1), "one that it did not make"),
        (lambda _, x: x.new_zeros(recorded._MOST_BYTES), "so large"),
        (lambda self, x: setattr(self, "beta", self.beta + 1) or x + 1, "changes beta"),
        (lambda _, x: x + np.random.rand(), "other bits"),
        (lambda _, x: x + varying(np.random.rand), "other bits"),
        (lambda _, x: x + branch(np.random.rand), "a branch with over 32"),
    ],
)
def test_what_cannot_be_repeated_stays_python_and_says_why(function, reason):
    holder = Holder(function)
    for _ in range(40):
        holder.step(torch.ones(2))
    assert holder.calls() == 40
    assert reason in (holder.step.refusal or holder.step.too_large)


@pytest.mark.parametrize("forgets", [False, True])
def test_a_full_memory_leaves_new_shapes_to_python_unless_old_ones_may_go(monkeypatch, forgets):
    monkeypatch.setattr(recorded, "_MOST_BYTES_IN_ALL", 10_000)
    calls = []
    step = Recorded("step", lambda x: calls.append(1) or x + 1, nn.Module(), forgets=forgets)

    def calls_for(size):
        calls.clear()
        for _ in range(20):
            assert step(torch.ones(size)).tolist() == [2] * size
        return len(calls)

    first = calls_for(1000)
    assert calls_for(1001) == first < 20
    assert calls_for(1002) == (first if forgets else 20)
    assert calls_for(1001) < first
    assert (calls_for(1000) == first) is forgets


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda self: setattr(self, "beta", 2.0), "Holder.beta"),
        (lambda self: setattr(self, "shared", 2.0), "Holder.shared"),
        (lambda self: setattr(self, "scale", self.scale * 2), "Holder.scale"),
        (lambda self: setattr(self.scale, "data", self.scale * 2), "a parameter or another tensor"),
        (lambda self: self.table["a"].insert(0, 2.0), "Holder.table"),
        (lambda self: setattr(self.options, "rate", 2.0), "Holder.options"),
        (lambda self: setattr(self.slotted, "rate", 2.0), "Holder.slotted"),
        (lambda self: setattr(self, "function", lambda x: 2 * x), "Holder.function"),
        (lambda self: self.layers.__setitem__(0, nn.Hardtanh(2.0, 3.0)), "ModuleList.0"),
        (lambda _: globals().update(GAIN=2.0), "the global GAIN"),
    ],
)
def test_an_attribute_that_changes_is_named_before_its_old_value_is_used(change, name, monkeypatch):
    monkeypatch.setitem(globals(), "GAIN", 1.0)

    def product(self, x):
        x = self.layers[0](self.function(self.amplified(x))) * self.slotted.rate
        return x * self.beta * self.shared * self.scale * self.table["a"][0] * self.options.rate

    holder = Holder(product)
    for holder.unread in range(6):
        holder.beta = float("1")  # another object, and the same number
        holder.step(ONES)
    assert not holder.step.refusal
    change(holder)
    assert holder.step(ONES).tolist() == [2, 2]
    assert f"reads {name}" in holder.step.refusal
    assert "__getattribute__" not in vars(Holder)


def test_a_change_that_only_a_check_can_find_is_an_error():
    outside = [1.0]
    holder = Holder(lambda _, x: x * outside[0])
    for _ in range(6):
        holder.step(ONES)
    outside[0] = 2.0
    for _ in range(10):
        holder.step(ONES)
    with pytest.raises(InputError, match=r"step depends on a Python value .* up to 11 recorded"):
        holder.step(ONES)


def test_a_varying_number_that_is_taken_from_the_steps_own_tensors_is_noticed():
    holder = Holder(lambda _, x: x * varying(lambda: x.sum().item()))
    assert [holder.step(n * ONES)[0] for n in range(6)] == [2 * n * n for n in range(6)]
    assert "other bits" in holder.step.refusal


def test_a_cache_that_the_first_call_fills_is_no_obstacle():
    def function(self, x):
        if "cache" not in vars(self):
            self.cache = torch.arange(2.0)
        return x + self.cache

    holder = Holder(function)
    assert [holder.step(ONES).tolist() for _ in range(9)] == [[1, 2]] * 9
    assert not holder.step.refusal


def test_a_kernel_that_is_bound_wrongly_is_noticed(monkeypatch):
    monkeypatch.setattr(kernels, "_quickest", lambda operation: operation.results[0].zero_)
    holder = Holder(lambda _, x: -x)
    assert [holder.step(torch.tensor(x)).item() for x in (1.0, 2.0)] == [-1, -2]


def in_turn(holder, shared, own):
    """Two keys, with one row of `shared` and two, as the engine calls them; and if in one pass."""
    parts = list(zip([slice(0, 1), slice(1, 3)], own, strict=True))
    played = holder.step.play_in_turn([(nullcontext(), x, (), rows) for rows, x in parts], shared)
    results = played or [holder.step((shared[r], x), key=k) for k, (r, x) in enumerate(parts)]
    return [result.tolist() for result in results], played is not None


def test_keys_played_in_turn_get_their_own_rows_and_leave_out_no_check():
    holder = Holder(
        lambda self, pair: pair[0] * self.weight[0] + pair[1] + varying(lambda: self.beta)
    )
    one_by_one = []
    for n in range(18):
        holder.beta, own = n, [torch.tensor(100.0 * n), torch.tensor(-100.0)]
        results, is_one_pass = in_turn(holder, torch.tensor([1.0, 2, 3]) * n, own)
        assert results == [[103 * n], [5 * n - 100, 7 * n - 100]]
        one_by_one += [] if is_one_pass else [n]
    assert one_by_one == [0, 1, 4, 16]


@pytest.mark.parametrize(
    "change",
    [
        lambda holder: setattr(holder, "beta", 2.0),
        lambda holder: setattr(holder.weight, "data", 2 * holder.weight.data),
    ],
    ids=["attribute", "memory"],
)
def test_a_change_that_only_a_later_key_reads_ends_the_playing_in_turn(change):
    def function(self, pair):
        return pair[0] * self.beta * self.weight[0] if len(pair[0]) == 2 else -pair[0]

    holder, arguments = Holder(function), (torch.ones(3), [(), ()])
    for _ in range(5):
        in_turn(holder, *arguments)
    assert in_turn(holder, *arguments) == ([[-1], [2, 2]], True)
    change(holder)
    assert in_turn(holder, *arguments) == ([[-1], [4, 4]], False)
