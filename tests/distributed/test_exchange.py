import pytest
import torch

from alf_ddp.distributed.blocks import Blocks, owned
from alf_ddp.distributed.collectives import rank, share, world_size
from tests.workers import in_workers

SIZES = (1, 7, 100_001)  # the last goes in slices


def blocks(size):
    values = torch.randn(5, size, generator=torch.Generator().manual_seed(0))
    return values * torch.tensor([1e6, 1, -1e6, 1e-3, 7])[:, None]


def sums():
    mine = share(5, rank(), world_size())
    return [Blocks(5, 5).sum(list(blocks(n)[mine.start : mine.stop]), "a test") for n in SIZES]


@pytest.mark.parametrize("workers", [1, 2, 3])
def test_blocks_are_added_as_a_fixed_tree_whoever_has_them(workers):
    expected = [((a + b) + (c + d)) + e for a, b, c, d, e in map(blocks, SIZES)]
    assert not torch.equal(expected[-1], blocks(SIZES[-1]).flip(0).sum(0))
    torch.testing.assert_close(in_workers(sums, workers), [expected] * workers, rtol=0, atol=0)


def test_workers_own_whole_blocks():
    assert [owned(10, w, 3, blocks=4) for w in range(3)] == [range(6), range(6, 8), range(8, 10)]
    assert [owned(10, w, 3, blocks=0) for w in range(3)] == [range(4), range(4, 7), range(7, 10)]
