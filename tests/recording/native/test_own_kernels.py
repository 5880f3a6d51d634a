"""Native noise and recurrences against NumPy's and torch's, and blocks that run side by side."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from alf_ddp.common.randomness import NOISE_KINDS, SlotNoise, SomeRows
from alf_ddp.data.samplers import MemberNoise, deal
from alf_ddp.distributed.blocks import Blocks
from alf_ddp.recording.backends.native import writer
from alf_ddp.recording.backends.native.queue import using_threads
from alf_ddp.recording.own_kernels import drawn, linear_recurrence
from tests.recording.native.test_kernels import native

CPU = torch.device("cpu")


@settings(max_examples=25)
@given(
    kind=st.sampled_from(NOISE_KINDS),
    row_shape=st.sampled_from([(), (3,), (2, 4), (9,)]),
    steps=st.integers(1, 3),
    size=st.integers(5, 23),
    is_part=st.booleans(),
)
def test_native_noise_is_numpys(kind, row_shape, steps, size, is_part):
    slots = SlotNoise(7, "a test", range(2, 5))

    def noise_of(update):
        share = deal(range(update * size, (update + 1) * size), range(2, 5), 5, blocks=(3,))
        noise = MemberNoise(slots, update, share, steps)
        return SomeRows(noise, slice(1, 3)) if is_part else noise

    def draw(_):
        return drawn(lambda: noise, kind, (2 * steps, *row_shape), 11, rows, CPU, torch.float64)

    recorded, rows = native(draw), slice(2)
    for update in (0, 5, 10, 5 * 2**40):  # all of which deal out the same members
        noise = noise_of(update)
        expected = noise.draw(kind, (2 * steps, *row_shape), 11, rows)
        np.testing.assert_allclose(recorded(()), expected, rtol=1e-13, atol=1e-15)
    assert recorded._made[0][1]._program.words[0, 0] == writer.NOISE


@pytest.mark.parametrize(("is_reversed", "expected"), [(False, [1, 4, 4]), (True, [6, 10, 4])])
def test_a_recurrence_by_hand(is_reversed, expected):
    recorded = native(lambda pair: linear_recurrence(*pair, is_reversed))
    pair = torch.tensor([[1.0], [2], [4]]), torch.tensor([[0.5], [2], [0]])
    recorded((pair[1], pair[0]))
    assert recorded(pair).flatten().tolist() == expected
    assert linear_recurrence(*pair, is_reversed).flatten().tolist() == expected


def test_rows_out_of_range_are_an_error():
    table = torch.arange(6, dtype=torch.uint8).view(3, 2)
    recorded = native(lambda rows: table.index_select(0, rows))
    assert recorded(torch.tensor([2, 0])).tolist() == [[4, 5], [0, 1]]
    recorded(torch.tensor([1, 1]))
    with pytest.raises(IndexError, match="out of range"):
        recorded(torch.tensor([0, 3]))


def in_blocks(function):
    def stage(inputs):
        shared = inputs * 2  # every block reads it, so none may reuse its memory
        return torch.stack(Blocks(count=3, total_slots=3).map(function, [shared] * 3, range(3)))

    return native(stage)


def count_lanes(recorded):
    return (recorded._made[0][1]._program.words[:, 0] == writer.LANE).sum()


def test_blocks_run_side_by_side_with_the_bits_of_one_thread():
    torch.manual_seed(0)
    weight = torch.randn(128, 128) / 11

    def block(inputs, number):
        values = inputs + number
        for _ in range(6):
            values = (values @ weight).tanh() + (inputs if number < 2 else 0)
        return values

    alone, side_by_side = in_blocks(block), in_blocks(block)
    for inputs in torch.randn(12, 64, 128):
        with using_threads(1):
            expected = alone(inputs)
        with using_threads(3):
            assert side_by_side(inputs).equal(expected)
    assert (count_lanes(alone), count_lanes(side_by_side)) == (0, 3)
    assert side_by_side.describe() == ("native", [])


def test_blocks_that_use_each_others_tensors_run_in_turn():
    cache = nn.Module()

    def block(inputs, number):
        cache.latest = inputs + cache.latest if number else inputs + 1
        return cache.latest

    with using_threads(3):
        assert (recorded := in_blocks(block))(torch.ones(1)).flatten().tolist() == [3, 5, 7]
    assert count_lanes(recorded) == 0
