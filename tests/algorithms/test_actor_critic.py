import pytest
import torch
from gymnasium import spaces

from alf_ddp import InputError
from alf_ddp.algorithms import ActorCriticAlgorithm, ActorCriticLoss, Experience
from alf_ddp.algorithms.actor_critic import ActorCriticInfo
from alf_ddp.environments import TimeStep

SPACES = spaces.Box(-1, 1, (2,)), spaces.Discrete(3)


def column(*values):
    return torch.tensor(values, dtype=torch.float64)[:, None]


def loss_of(**settings):
    """With gamma = 1/2, the TD errors are 1 and 3."""
    info = ActorCriticInfo(column(-1, -2), column(0.5, 0.25), column(2, 4))
    for leaf in info[:3]:
        leaf.requires_grad_()
    experience = Experience(None, None, column(1, 2), column(0, 0).bool(), column(0, 10), info)
    loss = ActorCriticLoss(td_lambda=0.5, td_loss_weight=0.5, entropy_regularization=2, **settings)
    algorithm = ActorCriticAlgorithm(*SPACES, gamma=0.5, loss=loss)
    return algorithm.calc_loss(algorithm.preprocess_experience(experience)), info


def test_loss_and_its_gradients_match_values_worked_out_by_hand():
    result, info = loss_of()  # advantages: 1 + 3/4, and 3
    assert torch.equal(result.extra["policy"], column(1.75, 6))
    assert torch.equal(result.extra["value"], column(1.75**2, 9))
    assert torch.equal(result.loss, column(1.75 + 1.75**2 / 2 - 1, 6 + 4.5 - 0.5))
    result.loss.sum().backward()
    assert torch.equal(info.log_prob.grad, column(-1.75, -3))
    assert torch.equal(info.value.grad, column(-1.75, -3))  # none through the targets
    assert torch.equal(info.entropy.grad, column(-2, -2))


@pytest.mark.parametrize(
    ("setting", "policy", "value"),
    [
        ({"use_gae": False}, (2.5, 6), (1.75**2, 9)),
        ({"use_td_lambda_return": False}, (1.75, 6), (2.5**2, 9)),
        ({"normalize_advantages": True}, (-1, 2), (1.75**2, 9)),
    ],
)
def test_each_switch_changes_only_its_term(setting, policy, value):
    result, _ = loss_of(**setting)
    torch.testing.assert_close(result.extra["policy"], column(*policy))
    torch.testing.assert_close(result.extra["value"], column(*value))


def test_gamma_may_be_set_on_the_loss_but_not_twice():
    assert ActorCriticAlgorithm(*SPACES, loss=ActorCriticLoss(gamma=0.9)).gamma == 0.9
    with pytest.raises(InputError, match="one setting"):
        ActorCriticAlgorithm(*SPACES, gamma=0.8, loss=ActorCriticLoss(gamma=0.9))


def test_predict_step_takes_the_likeliest_action():
    algorithm = ActorCriticAlgorithm(*SPACES)
    algorithm.actor.head.logits.bias.data[1] = 0.5
    time_step = TimeStep(torch.zeros(20, 2), *[None] * 5)
    assert algorithm.predict_step(time_step, ()).output.tolist() == [1] * 20
