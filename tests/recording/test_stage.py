from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from alf_ddp import InputError
from alf_ddp.recording import branch, stage, varying
from alf_ddp.recording.backends import torch_kernels
from alf_ddp.recording.backends.native import queue
from alf_ddp.recording.backends.native.queue import one_native_call
from alf_ddp.recording.stage import Stage, StageOptions
from alf_ddp.recording.tape import from_host, writing_state
from tests.commands import counting_calls

ONES, GAIN = torch.ones(2), 1.0


@dataclass(slots=True)
class Slotted:
    rate: float = 1.0


class Holder(nn.Module):
    """Its `step` is `function(self, x, ...)`, recorded."""

    shared = 1.0

    def __init__(self, function, backend="recorded"):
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
            return function(self, *arguments)

        self.updates = SimpleNamespace(count=0)
        options = StageOptions(
            backend=backend, like=self.weight, count_updates=lambda: self.updates.count
        )
        self.__dict__["step"] = Stage("step", counted, self, options)
        self.calls = lambda: len(calls)

    def amplified(self, x):
        return GAIN * x


def test_later_results_follow_inputs_and_parameters_and_python_runs_ever_more_rarely():
    def gradient(self, x):
        return torch.autograd.grad((1 - self.weight * x).square().sum(), self.weight)[0]

    holder = Holder(gradient)
    for _ in range(5):
        assert holder.step(torch.tensor([1.0, 1.0])).tolist() == [2, 4]
    assert holder.calls() == 2  # to be recorded, and as play 1
    assert holder.step(torch.tensor([2.0, 0.0])).tolist() == [12, 0]
    with torch.no_grad():
        holder.weight += 1
    assert holder.step(torch.tensor([1.0, 1.0])).tolist() == [4, 6]
    assert holder.calls() == 2
    for _ in range(4096 - 6):
        holder.step(ONES)
    assert holder.calls() == 1 + len([1, 16, 256, 4096])


def test_each_of_any_number_of_shapes_and_constants_has_its_own_recording():
    holder = Holder(lambda _, x, factor: (factor * x).sum())
    cases = [(size, factor) for size in range(1, 21) for factor in (1, 5)]
    for _ in range(4):
        for size, factor in cases:
            assert holder.step(torch.ones(size), factor) == size * factor
    assert holder.calls() == 2 * len(cases)


def test_values_from_the_host_are_asked_for_at_each_call():
    outside = [0]
    holder = Holder(lambda _, x: x + from_host(lambda: np.full(2, outside[0]), x.device, x.dtype))
    for outside[0] in range(6):
        assert holder.step(ONES).tolist() == [outside[0] + 1] * 2
    assert holder.calls() == 2
    assert not holder.step.refusal


def test_varying_numbers_and_branches_follow_the_attributes():
    def function(self, x):
        beta = varying(lambda: self.beta)
        return x * varying(lambda b: b * b, beta) + (beta if branch(lambda: self.beta % 2) else 0)

    holder = Holder(function)
    for holder.beta in range(16):
        assert holder.step(ONES)[0] == holder.beta**2 + holder.beta % 2 * holder.beta
    assert holder.calls() == 2 * 2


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
        (lambda self, x: self.scale.add_(1), "a tensor that it did not make"),
        (lambda _, x: x.add_(1), "a tensor that it did not make"),
        (lambda _, x: x.new_zeros(stage._MOST_BYTES["recorded"]), "so large"),
        (lambda self, x: setattr(self, "beta", self.beta + 1) or x + 1, "changes beta"),
        (lambda _, x: x + np.random.rand(), "keeps changing"),
        (lambda _, x: x + varying(np.random.rand), "does not repeat"),
        (lambda _, x: x + branch(np.random.rand), "a branch with over 32"),
    ],
)
def test_what_cannot_be_repeated_stays_python_and_says_why(function, reason):
    holder = Holder(function)
    for _ in range(40):
        holder.step(torch.ones(2))
    way, (found,) = holder.step.describe()
    assert way == "python"
    assert reason in found
    before = holder.calls()
    holder.step(torch.ones(2))
    assert holder.calls() == before + 1


@pytest.mark.parametrize(("backend", "room"), [("recorded", 6_000), ("native", 20_000)])
def test_a_full_memory_leaves_new_shapes_to_python_but_native_code_drops_old_ones(
    monkeypatch, backend, room
):
    monkeypatch.setattr(stage, "_MOST_BYTES_IN_ALL", room)
    calls, forgets = [], backend == "native"
    step = Stage(
        "step", lambda x: calls.append(1) or x + 1, nn.Module(), StageOptions(backend=backend)
    )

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
        (lambda self: setattr(self.scale, "data", self.scale * 2), "another tensor"),
        (lambda self: self.table["a"].insert(0, 2.0), "Holder.table"),
        (lambda self: setattr(self.options, "rate", 2.0), "Holder.options"),
        (lambda self: setattr(self.slotted, "rate", 2.0), "Holder.slotted"),
        (lambda self: setattr(self, "function", lambda x: 2 * x), "Holder.function"),
        (lambda self: self.layers.__setitem__(0, nn.Hardtanh(2.0, 3.0)), "ModuleList.0"),
        (lambda _: globals().update(GAIN=2.0), "the global GAIN"),
    ],
)
def test_an_attribute_that_changes_is_recorded_again_before_it_is_used(change, name, monkeypatch):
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
    assert name in holder.step._guard.find_change()
    before = holder.calls()
    assert [holder.step(ONES).tolist() for _ in range(8)] == [[2, 2]] * 8
    assert holder.calls() == before + 2
    assert holder.step.describe() == ("recorded", [])
    assert "__getattribute__" not in vars(Holder)


def test_a_change_that_only_a_check_can_find_is_an_error():
    outside = [1.0]
    holder = Holder(lambda _, x: x * outside[0])
    for _ in range(6):
        holder.step(ONES)
    outside[0] = 2.0
    for _ in range(10):
        holder.step(ONES)
    with pytest.raises(InputError, match=r"step depends on a Python value .* up to 14 recorded"):
        holder.step(ONES)


def test_a_varying_number_that_is_taken_from_the_steps_own_tensors_is_noticed():
    holder = Holder(lambda _, x: x * varying(lambda: x.sum().item()))
    assert [holder.step(n * ONES)[0] for n in range(6)] == [2 * n * n for n in range(6)]
    assert holder.step.refusal


def test_a_cache_that_the_first_call_fills_is_no_obstacle():
    def function(self, x):
        if "cache" not in vars(self):
            self.cache = torch.arange(2.0)
        return x + self.cache

    holder = Holder(function)
    assert [holder.step(ONES).tolist() for _ in range(9)] == [[1, 2]] * 9
    assert not holder.step.refusal


def test_a_kernel_that_is_bound_wrongly_is_noticed(monkeypatch):
    monkeypatch.setattr(torch_kernels, "_quickest", lambda operation: operation.results[0].zero_)
    holder = Holder(lambda _, x: -x)
    assert [holder.step(torch.tensor(x)).item() for x in (1.0, 2.0)] == [-1, -2]


@pytest.mark.parametrize(("updates_between", "way"), [(1, "python"), (1000, "recorded")])
def test_only_an_attribute_that_changes_often_ends_the_recording(updates_between, way):
    holder = Holder(lambda self, x: x * self.beta)
    for holder.beta in range(6):
        holder.updates.count += updates_between
        assert [holder.step(ONES)[0] for _ in range(3)] == [holder.beta] * 3
    assert holder.step.describe()[0] == way
    assert way != "python" or "reads Holder.beta, which keeps changing" in holder.step.refusal


@pytest.mark.parametrize("backend", ["recorded", "native"])
def test_declared_state_is_written_once_in_each_call_also_in_those_that_check(backend):
    def function(self, x):
        with writing_state():
            self.scale.add_(x.sum())
        return x * self.scale

    holder = Holder(function, backend)
    assert [holder.step(ONES)[0].item() for _ in range(20)] == list(range(3, 43, 2))
    assert holder.step.describe() == (backend, [])
    assert holder.calls() == 1 + len([1, 16])


@pytest.mark.parametrize("backend", ["recorded", "native"])
def test_a_hook_is_obeyed_for_as_long_as_it_is_there(backend):
    holder = Holder(lambda self, x: self.layers[0](x) + 1, backend)
    for _ in range(6):
        holder.step(ONES)
    hook = holder.layers[0].register_forward_hook(lambda _, __, output: 5 * output)
    assert holder.step(ONES).tolist() == [6, 6]
    assert holder.step.describe() == ("python", ["Identity has a hook"])
    hook.remove()
    assert holder.step(ONES).tolist() == [2, 2]
    assert holder.step.has_played


@pytest.mark.parametrize("backend", ["recorded", "native"])
def test_a_weight_that_is_given_other_strides_in_the_same_memory_is_read_as_it_now_is(backend):
    holder = Holder(lambda self, x: self.matrix @ x, backend)
    holder.matrix = nn.Parameter(torch.tensor([[1.0, 2.0], [3.0, 4.0]]), requires_grad=False)
    assert [holder.step(ONES).tolist() for _ in range(6)] == [[3, 7]] * 6
    holder.matrix.data = holder.matrix.data.T
    assert holder.step(ONES).tolist() == [4, 6]


def test_a_wrong_result_of_torch_compile_is_found_before_it_is_used(monkeypatch):
    def compile_wrongly(graph, **_):
        return lambda *inputs: [2 * output for output in graph(*inputs)]

    monkeypatch.setattr(torch, "compile", compile_wrongly)
    holder = Holder(lambda _, x: x + 1, "compiled")
    assert [holder.step(n * ONES)[0].item() for n in range(4)] == [1, 2, 3, 4]
    assert holder.step.describe() == ("recorded", ["step gave a wrong result as compiled code"])


def test_stages_with_nothing_between_them_are_one_native_call():
    total = torch.zeros(())

    def add(_, amount):
        with writing_state():
            total.mul_(2).add_(amount)
        return ()

    step = Stage("step", add, nn.Module(), StageOptions(backend="native"))
    for _ in range(5):
        step((), 1), step((), 3)
    total.zero_()
    with counting_calls(queue._run) as calls, one_native_call():
        step((), 1), step((), 3)
        assert total == 0
    assert (total.item(), calls["_run"]) == (5, 1)
