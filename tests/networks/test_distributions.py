import pytest
import torch
from torch import distributions as D

from alf_ddp import InputError
from alf_ddp.algorithms.context import Draws, context
from alf_ddp.common.randomness import SlotNoise

ROWS = 40_000


def draw(distribution):
    with context(noise=SlotNoise(0, "test", range(ROWS))):
        return Draws().sample(distribution.expand([ROWS]))


def test_categorical_samples_have_its_frequencies():
    chances = torch.tensor([0.7, 0.0, 0.2, 0.1])
    counts = draw(D.Categorical(chances)).bincount()
    torch.testing.assert_close(counts / ROWS, chances, rtol=0.05, atol=0)


@pytest.mark.parametrize(
    "distribution",
    [
        D.Independent(D.Normal(torch.tensor([1.0, -2.0]), torch.tensor([0.5, 3.0])), 1),
        D.LogNormal(0.0, 0.3),
        D.Bernoulli(0.2),
        D.Uniform(-1.0, 5.0),
    ],
)
def test_samples_have_the_distributions_mean_and_deviation(distribution):
    samples = draw(distribution)
    torch.testing.assert_close(samples.mean(0), distribution.mean, rtol=0.03, atol=0)
    torch.testing.assert_close(samples.std(0), distribution.stddev, rtol=0.03, atol=0)


def test_normal_samples_carry_gradients():
    mean = torch.zeros((), requires_grad=True)
    draw(D.Normal(mean, 1.0)).sum().backward()
    assert mean.grad == ROWS


def test_other_distributions_are_refused():
    with pytest.raises(InputError, match="cannot sample a Poisson"):
        draw(D.Poisson(1.0))
