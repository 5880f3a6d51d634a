import logging

import numpy as np
import pytest
import torch

from alf_ddp.recording import kernels, recorded
from alf_ddp.recording.recorded import Recorded
from alf_ddp.recording.tape import from_host


class Counted:
    def __init__(self, function):
        self.function, self.calls = function, 0

    def __call__(self, argument):
        self.calls += 1
        return self.function(argument)


def test_python_runs_once_and_later_results_follow_inputs_and_parameters():
    weight = torch.nn.Parameter(torch.tensor([2.0, 3.0]))

    def gradient(x):
        return torch.autograd.grad((1 - weight * x).square().sum(), weight)[0]

    function, tape = Counted(gradient), Recorded("test")
    assert tape(function, torch.tensor([1.0, 1.0])).tolist() == [2, 4]
    assert tape(function, torch.tensor([2.0, 0.0])).tolist() == [12, 0]
    with torch.no_grad():
        weight += 1
    assert tape(function, torch.tensor([1.0, 1.0])).tolist() == [4, 6]
    assert function.calls == 1


def test_each_shape_and_key_has_its_own_recording():
    tape = Recorded("test")
    for _ in range(2):
        for size, factor in [(2, 1), (3, 1), (2, 5)]:
            total = tape(lambda x, factor=factor: (factor * x).sum(), torch.ones(size), factor)
            assert total == size * factor


def test_values_from_the_host_are_asked_for_at_each_call_in_their_order():
    numbers = iter(range(10))

    def function(x):
        from_host(lambda: next(numbers), x)  # unused, and drawn all the same
        return x + from_host(lambda: np.full(2, next(numbers)), x)

    tape = Recorded("test")
    assert [tape(function, torch.ones(2)).tolist() for _ in range(3)] == [[2, 2], [4, 4], [6, 6]]


def test_what_is_changed_in_place_starts_anew_in_each_call():
    def function(x):
        return torch.ones(3).index_add_(0, x, torch.ones(2)), torch.ones(1)

    tape = Recorded("test")
    tape(function, torch.tensor([0, 0]))[1].mul_(5)
    counts, one = tape(function, torch.tensor([1, 2]))
    assert (counts.tolist(), one.item()) == ([1, 2, 2], 1)


OUTSIDE = torch.zeros(2)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + 1 if x.sum() > 0 else x,
        lambda x: x[x > 0],
        lambda x: x + torch.rand(2),
        lambda x: OUTSIDE.add_(x),
        lambda x: x.add_(1),
        lambda x: x.new_zeros(recorded._MOST_BYTES),
    ],
    ids=["branch", "mask", "random", "outside", "input", "large"],
)
def test_what_cannot_be_repeated_stays_python_and_says_so(function, caplog):
    counted, tape = Counted(function), Recorded("test")
    with caplog.at_level(logging.INFO):
        for _ in range(3):
            tape(counted, torch.ones(2))
    assert counted.calls == 3
    assert caplog.text.count("test runs as Python") == 1


def test_a_kernel_that_is_bound_wrongly_is_noticed(monkeypatch):
    monkeypatch.setattr(kernels, "_quickest", lambda operation: operation.results[0].zero_)
    tape = Recorded("test")
    assert [tape(torch.neg, torch.tensor(x)).item() for x in (1.0, 2.0)] == [-1, -2]
