import math
from functools import partial

import pytest
import torch

from alf_ddp.algorithms import Adam, Experience, LinearSchedule, PPOAlgorithm, PPOLoss
from alf_ddp.algorithms.ppo import PPOInfo, PPOTargets
from alf_ddp.environments import create_environment
from alf_ddp.networks import ActorDistributionNetwork
from tests.engines import start_engine
from tests.envs import Counter


def test_loss_and_gradient_by_hand():
    log_prob = torch.tensor([1.5, 1.5, 0.5, 0.5, 1.1]).log().requires_grad_()
    advantage, ones = torch.tensor([2.0, -2, 2, -2, 2]), torch.ones(5)
    info = PPOInfo(log_prob, 3 * ones, ones, PPOTargets(0 * ones, advantage, 3 * ones))
    loss = PPOLoss(importance_ratio_clipping=LinearSchedule(0.4), entropy_regularization=0.1)
    result = loss(info, progress=0.5)
    policy = [-2.4, 3, -1, 1.6, -2.2]
    assert result.loss.tolist() == pytest.approx([p + 0.5 * 4 - 0.3 for p in policy], abs=1e-6)
    assert result.extra["kl"][0].item() == pytest.approx(0.5 - math.log(1.5))
    assert result.extra["clip_fraction"].tolist() == [1, 1, 1, 1, 0]
    result.loss.sum().backward()
    assert log_prob.grad.tolist() == pytest.approx([0, 3, -1, 0, -2.2])


def test_value_targets_use_the_advantages_before_they_are_scaled():
    spaces = Counter.observation_space, Counter().action_space
    algorithm = PPOAlgorithm(*spaces, gamma=0.5, loss=PPOLoss(td_lambda=0.5))
    reward, value, last = (torch.tensor(x)[:, None] for x in ([1.0, 2], [1.0, 2], [0.0, 8]))
    experience = Experience((), (), reward, reward < 0, last, (0 * value, value))
    targets = algorithm.preprocess_experience(experience).info
    # The TD errors are 1 and 4, so the advantages are 2 and 4.
    assert targets.value_target[:, 0].tolist() == [3, 6]
    assert targets.advantage[:, 0].tolist() == pytest.approx([-1, 1])


@pytest.mark.parametrize(("target_kl", "updates"), [(None, 4), (1e-9, 1)])
def test_epochs_stop_once_the_policy_has_moved_too_far(target_kl, updates):
    ctor = partial(PPOAlgorithm, target_kl=target_kl)
    engine = start_engine(ctor, create_environment("CartPole-v1", 4), dtype="float64")
    engine.iterate(0)
    assert engine.algorithm.num_updates == updates


@pytest.mark.parametrize("core", ["lstm_hidden_size", "gru_hidden_size"])
def test_an_unchanged_policy_has_the_ratio_1_despite_states_and_moving_normalizers(core):
    actor = partial(ActorDistributionNetwork, **{core: 8})
    ctor = partial(PPOAlgorithm, actor_network_ctor=actor, optimizer=Adam(lr=0))
    settings = {"mini_batch_length": 8, "normalize_observations": True, "dtype": "float64"}
    engine = start_engine(ctor, create_environment("CartPole-v1", 4), unroll_length=24, **settings)
    engine.algorithm.actor.head.logits.weight.data *= 100
    for _ in range(2):
        engine.iterate(0)
    assert engine.summaries.totals()["loss/kl"][0] < 1e-12
