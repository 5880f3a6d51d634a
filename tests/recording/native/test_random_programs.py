"""Seeded random programs, as native code and in torch. They find what no single kernel shows:
faults in views, in writes in place, and in the fusing of kernels and the sharing of memory."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from alf_ddp.recording.stage import Stage, StageOptions
from alf_ddp.recording.tape import writing_state


def changed(method):
    """Applies `method` in place to a copy of `x`. It may take that copy as an argument too."""
    return lambda x, y: method(x.clone(), y)


def with_part_overwritten(x, y):
    x = x * 1
    x[::2, 1:] = y[::2, :-1]
    return x


# Each takes two square matrices and gives one. Values stay of a moderate size.
STEPS = [
    torch.add,
    torch.sub,
    torch.mul,
    torch.maximum,
    lambda x, y: x / (1 + y * y),
    lambda x, y: (x @ y).tanh(),
    lambda x, y: F.linear(x, y, y[0]).relu(),
    lambda x, y: F.linear(x, y).relu_() - y,
    lambda x, y: x.T,
    lambda x, y: x[:1].expand_as(x) + y[:, -1:],
    lambda x, y: x.flip(0) * y.sigmoid(),
    lambda x, y: torch.cat([x[:, 1:], y[:, :1]], 1),
    lambda x, y: torch.stack([x, y], 2).mean(2),
    lambda x, y: x.softmax(0) + y.log_softmax(1),
    lambda x, y: x - y.sum(0) / len(y) + x.amax(1, keepdim=True),
    lambda x, y: x.cumsum(1).sin(),
    lambda x, y: F.layer_norm(x + torch.arange(len(x)), [len(x)]) * y,
    lambda x, y: F.elu(x) + F.softplus(y) - F.huber_loss(x, y),
    lambda x, y: torch.where(x > y + 0.1, x, -y),
    lambda x, y: x.masked_fill(y.abs() < 0.3, 0.5).clamp(-1, 2),
    lambda x, y: x.gather(1, (y.detach().cos() * 97).long() % len(y)),
    lambda x, y: x + ((y > 0.2).to(torch.uint8) * 200 + 100 > 127),
    lambda x, y: x * ((y.detach().sin() * 97).to(torch.int8) < -3),
    lambda x, y: x.sort(1).values,  # which is left to torch
    lambda x, y: F.conv2d(x[None, None], y[None, None, :3, :3], padding=1)[0, 0].tanh(),
    changed(lambda x, y: x.add_(y.T, alpha=-0.5)),
    changed(lambda x, y: x.lerp_(y, 0.25).relu_()),
    changed(lambda x, y: x.T.sub_(y)),
    lambda x, y: x + (z := y.detach().clone()).clamp_(x.detach() - 1, z),
    lambda x, y: x + (z := y.detach().clone()).addcmul_(z, z, value=0.1),
    with_part_overwritten,
]


def random_program(seed, state):
    """A function of three matrices. It gives values and gradients, and updates `state`."""
    generator = random.Random(seed)
    plan = [
        (generator.choice(STEPS), generator.randrange(count), generator.randrange(count))
        for count in range(4, 4 + generator.randint(3, 12))
    ]

    def program(inputs):
        inputs = [x.detach().requires_grad_() for x in inputs]
        values = [*inputs, state.clone()]
        for step, one, other in plan:
            values.append(step(values[one], values[other]))
        loss = sum(x.sin().mean() for x in (*values[4:], inputs[0]))
        gradients = torch.autograd.grad(loss, inputs, materialize_grads=True)
        with writing_state(), torch.no_grad():
            state.lerp_(values[-1].tanh(), 0.5)
        return values[-1].detach(), *gradients

    return program


@pytest.mark.parametrize("seed", range(60))
def test_a_random_program_gives_torchs_values_gradients_and_state(seed):
    torch.manual_seed(seed)
    size = (4, 7, 16, 19)[seed % 4]
    ours = torch.randn(size, size, dtype=torch.float64)
    theirs = ours.clone()
    stage = Stage("it", random_program(seed, ours), nn.Module(), StageOptions(backend="native"))
    in_torch = random_program(seed, theirs)
    for _ in range(4):
        inputs = tuple(torch.randn(3, size, size, dtype=torch.float64))
        torch.testing.assert_close(stage(inputs), in_torch(inputs), rtol=1e-9, atol=1e-9)
        torch.testing.assert_close(ours, theirs, rtol=1e-9, atol=1e-9)
    way, remarks = stage.describe()
    assert way == "native"
    assert all(remark.endswith("to torch") for remark in remarks)
