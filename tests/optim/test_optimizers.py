import pytest
import torch
from torch import nn

from alf_ddp.algorithms import SGD, Adam, CosineSchedule, LinearSchedule, RMSprop


def test_schedules_pass_through_values_worked_out_by_hand():
    linear, cosine = LinearSchedule(4, 2, fraction=0.5), CosineSchedule(4)
    assert [linear(progress) for progress in (0, 0.25, 0.5, 1)] == [4, 3, 2, 2]
    assert [cosine(progress) for progress in (0, 1 / 3, 1)] == pytest.approx([4, 3, 0])


@pytest.mark.parametrize(
    ("settings", "kind", "arguments"),
    [
        (Adam, torch.optim.Adam, {"betas": (0.5, 0.7), "eps": 0.1, "weight_decay": 0.2}),
        (RMSprop, torch.optim.RMSprop, {"alpha": 0.5, "eps": 0.1}),
        (SGD, torch.optim.SGD, {"momentum": 0.5}),
    ],
)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_steps_equal_those_of_torchs_plain_optimizer(settings, kind, arguments, layout):
    torch.manual_seed(0)
    start = torch.randn(2, 3, 4, 4)
    ours, theirs = nn.Parameter(start.clone(memory_format=layout)), nn.Parameter(start.clone())
    optimizers = settings(**arguments).build([ours]), kind([theirs], **arguments)
    for _ in range(3):
        ours.grad = torch.randn(start.shape)
        theirs.grad = ours.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs)
