import ctypes
import operator
import threading

import pytest
import torch
from torch import nn

from alf_ddp import InputError
from alf_ddp.algorithms import frozen
from alf_ddp.distributed import global_mean
from alf_ddp.distributed.blocks import Blocks, block_index

VALUES = [torch.tensor([1.0]), torch.tensor([2.0]), torch.tensor([6.0])]


@pytest.fixture
def blocks():
    return Blocks(3, total_slots=3)


def test_without_a_statistic_blocks_are_a_loop_in_the_callers_thread():
    seen = []

    def function(name):
        seen.extend([(name, block_index(), threading.current_thread())] * 2)
        return name.upper()

    assert Blocks(3, 3).map(function, "abc") == ["A", "B", "C"]
    assert seen == [(x, i, threading.current_thread()) for i, x in enumerate("abc") for _ in "12"]
    assert block_index() is None


def test_blocks_wait_for_each_statistic(blocks):
    def variance(x):
        return global_mean((x - global_mean(x)).square())

    assert blocks.map(variance, VALUES) == pytest.approx([14 / 3] * 3)


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu"), "frozen"]
)
def test_a_block_that_waits_keeps_its_modes_to_itself(blocks, mode):
    layer = nn.Linear(1, 1)

    def look():
        output = layer(VALUES[0])
        return output.requires_grad, output.dtype, output.is_inference()

    def function(x):
        before = look()
        with frozen(layer) if mode == "frozen" else mode():
            inside = look()
            global_mean(x)
            return before, inside == look() != before

    assert blocks.map(function, VALUES) == [((True, torch.float32, False), True)] * 3
    assert look() == (True, torch.float32, False)


@pytest.mark.parametrize(
    ("last", "error"), [(lambda: 1 / 0, ZeroDivisionError), (lambda: None, InputError)]
)
def test_when_one_block_fails_or_does_not_wait_the_others_are_unwound(blocks, last, error):
    layer, unwound = nn.Linear(1, 1), []

    def function(x):
        try:
            with frozen(layer):
                return last() if block_index() == 2 else global_mean(x)
        finally:
            unwound.append(block_index())

    with pytest.raises(error):
        blocks.map(function, VALUES)
    assert sorted(unwound) == [0, 1, 2]
    assert layer.weight.requires_grad
    assert torch.is_grad_enabled()


def test_the_backtrace_of_a_torch_error_stays_within_the_blocks_own_stack():
    def walk(_):
        addresses = (ctypes.c_void_p * 65)()  # as many as c10::Error asks for
        return addresses[: ctypes.CDLL(None).backtrace(addresses, len(addresses))]

    def from_below(depth):
        return operator.call(from_below, depth - 1) if depth else Blocks(1, 1).map(walk, [0])[0]

    def first_deep_then_shallow():
        found.extend(map(from_below, (50, 0)))

    found = []
    thread = threading.Thread(target=first_deep_then_shallow)  # which has no greenlet yet
    thread.start()
    thread.join()
    assert len(found[0]) == 65
    assert found[0] == found[1]
