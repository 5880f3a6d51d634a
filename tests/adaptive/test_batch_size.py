"""The noise scale, and what is chosen from it."""

import itertools
import json
import math
import random
import shutil
import signal
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from alf_ddp.adaptive import AdaptiveDataIterator, AdaptiveDataParallel
from alf_ddp.adaptive.batch_size import BatchSizeTuner, gain, step_seconds
from alf_ddp.adaptive.iterator import Limits
from tests.adaptive import loops
from tests.workers import in_workers, outcomes


class Slope(nn.Module):
    """The gradient of a sample is the sample."""

    def __init__(self, size):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(size, dtype=torch.float64))

    def forward(self, samples):
        return (samples @ self.weight).mean()


def estimate(mean, deviation, kind, bounds=None, partition=False, steps=320):
    generator = torch.Generator().manual_seed(0)
    samples = mean + deviation * torch.randn(16 * steps, len(mean), generator=generator).double()
    net = Slope(len(mean))
    optimizer = kind(net.parameters(), lr=0.01)
    model = AdaptiveDataParallel(net, optimizer, partition_optimizer=partition)
    data = AdaptiveDataIterator(
        TensorDataset(samples), 16, max_batch_size=16, local_bsz_bounds=bounds
    )
    for (batch,) in data:
        optimizer.zero_grad()
        model(batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1e3 if kind is torch.optim.Adam else 0.1)
        optimizer.step()
    return model.noise_scale


# Half the weights have a large gradient with little noise, and half a small one with much.
MEAN = torch.tensor([10.0, 0.01]).double().repeat_interleave(40)
DEVIATION = torch.tensor([20.0, 0.2]).double().repeat_interleave(40)


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam])
@pytest.mark.parametrize(
    ("workers", "bounds", "partition"), [(1, None, False), (3, None, False), (2, (1, 3), True)]
)
def test_the_noise_scale_is_within_15_percent_of_its_closed_form(kind, workers, bounds, partition):
    # Adam divides by the root of a batch's mean square, which makes it 19.8 in place of 4.
    second = MEAN**2 + DEVIATION**2 / 16 if kind is torch.optim.Adam else 1
    expected = float((DEVIATION**2 / second).sum() / (MEAN**2 / second).sum())
    estimates = in_workers(partial(estimate, MEAN, DEVIATION, kind, bounds, partition), workers)
    assert estimates == [estimates[0]] * workers
    assert estimates[0] == pytest.approx(expected, rel=0.15)


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam])
def test_zero_gradients_give_no_estimate_and_equal_ones_no_noise(kind):
    assert estimate(MEAN * 0, 0, kind, steps=32) is None
    assert estimate(MEAN, 0, kind, steps=32) == pytest.approx(0, abs=1e-9)


def test_gain_by_hand():
    assert gain(32, 8, 24) == pytest.approx(4 * 32 / 56)
    assert (gain(32, 8, 0), gain(8, 8, 24), gain(3, 8, 24)) == (1, 1, 1)


def test_the_time_of_a_step_is_found_from_three_sizes():
    candidates = {8: 1, 16: 1, 32: 2, 64: 4}
    truth = {size: 5 + 2 * parts + 0.5 * size for size, parts in candidates.items()}
    assert step_seconds(candidates, {size: truth[size] for size in (8, 16, 32)}) == pytest.approx(
        truth
    )


def test_sizes_keep_within_the_bounds():
    assert Limits(6, 100, (4, 16)).candidates(2, 1000) == {12: 1, 24: 1, 48: 2, 96: 3, 100: 4}
    assert Limits(6, 100, None).candidates(1, 20) == {6: 1, 12: 1, 20: 1}
    assert Limits(6, 100, (6, None)).candidates(1, 24) == {12: 1, 24: 1}  # 6 has no two parts


@pytest.mark.parametrize(("noise_scale", "best"), [(1, [8, 16]), (256, [128, 256]), (1e5, [1024])])
def test_the_size_settles_near_the_best_and_does_not_flap(noise_scale, best):
    """A step costs as much as 128 samples more, so the best size is `sqrt(128 * noise_scale)`."""
    jitter = partial(random.Random(0).lognormvariate, 0, 0.3)
    noise = SimpleNamespace(value=None, merge=lambda: None, follow_batch_size=lambda *_: None)
    growth, sizes = BatchSizeTuner(noise, None), []
    growth.limit(0, 8, {8 * 2**n: 1 for n in range(8)})
    for step in range(1, 3000):
        noise.value = noise_scale * jitter()
        growth.after_step(step, (128 + growth.choice.batch_size) * jitter())
        sizes.append(growth.choice.batch_size)
    assert set(sizes[1000:]) <= set(best)
    assert sum(a != b for a, b in itertools.pairwise(sizes[1000:])) <= 1


@pytest.mark.parametrize(("kind", "factor"), [(torch.optim.SGD, 2.5), (torch.optim.Adam, 2)])
def test_the_rate_is_scaled_and_the_schedule_follows_progress(kind, factor):
    choices = [{"step": 0, "batch_size": 16, "base": 4, "noise_scale": 16}]  # a gain of 2.5
    Path("sizes.json").write_text(json.dumps({"format_version": 1, "choices": choices}))
    net = Slope(1)
    optimizer = kind(net.parameters(), lr=1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    model = AdaptiveDataParallel(net, optimizer, scheduler, batch_sizes_from="sizes.json")
    for (batch,) in AdaptiveDataIterator(
        TensorDataset(torch.ones(34, 1).double()), 4, max_batch_size=16
    ):
        optimizer.zero_grad()
        model(batch).backward()
        optimizer.step()
        scheduler.step()
    # The last step has two samples, and so the plain rate.
    assert -net.weight.item() == pytest.approx(factor * (1 + 0.5**2) + 0.5**5)
    assert (model.steps, model.progress, scheduler.last_epoch) == (3, 6, 6)


def test_adams_mean_square_follows_the_batch_size():
    choices = [
        {"step": 0, "batch_size": 4, "base": 4, "noise_scale": None},
        {"step": 1, "batch_size": 16, "base": 4, "noise_scale": 16},
    ]
    Path("sizes.json").write_text(json.dumps({"format_version": 1, "choices": choices}))
    optimizer = torch.optim.Adam((net := Slope(1)).parameters())
    model = AdaptiveDataParallel(net, optimizer, batch_sizes_from="sizes.json")
    for batch in AdaptiveDataIterator(torch.ones(16, 1).double(), 4, max_batch_size=16):
        if model.steps == 0:
            optimizer.zero_grad()
            model(batch).backward()
            optimizer.step()
    assert optimizer.state[net.weight]["exp_avg_sq"].item() == pytest.approx(0.001 * 2 / 5)


def growing(folder, kill=None, **options):
    net, optimizer, scheduler = loops.regression(kind=torch.optim.SGD)
    model = AdaptiveDataParallel(net, optimizer, scheduler, root_dir=folder, **options)
    data = AdaptiveDataIterator(loops.rows(700), 4, max_batch_size=64, local_bsz_bounds=(1, 12))
    sizes = set()
    for _ in model.epochs(3):
        for inputs, targets, index in data:
            loops.die_at(model, kill)
            loops.learn(model, optimizer, scheduler, inputs, targets + index % 3)
            model.metrics.add("index", index)
            sizes.add(model.batch_size)
    assert model.metrics.sums() == {"index": 3 * math.comb(700, 2)}
    return net.state_dict(), model.progress, sorted(sizes)


def test_the_size_grows_through_a_restart_and_its_choices_replay_on_other_workers():
    killed = outcomes(partial(growing, "run", kill=41, checkpoint_interval=10), 3)
    assert killed == [-signal.SIGKILL] * 3
    first, second = in_workers(partial(growing, "run"), 2)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert max(first[2]) >= 16
    shutil.rmtree("run/checkpoints")
    replayed = growing("again", batch_sizes_from="run")
    torch.testing.assert_close(replayed[:2], first[:2], rtol=0, atol=1e-9)
    assert Path("again/batch_sizes.json").read_text() == Path("run/batch_sizes.json").read_text()
