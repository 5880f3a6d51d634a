"""An algorithm of your own, REINFORCE, trained from Python without gin.

python examples/own_algorithm.py --num_workers 2
"""

import argparse
from typing import Any

import torch
from gymnasium import Space

from alf_ddp.algorithms import (
    Adam,
    AlgStep,
    Experience,
    LossInfo,
    OnPolicyAlgorithm,
    generalized_advantages,
)
from alf_ddp.distributed import standardize
from alf_ddp.environments import TimeStep, create_environment
from alf_ddp.networks import ActorDistributionNetwork
from alf_ddp.training import TrainerConfig, train


class Reinforce(OnPolicyAlgorithm):
    """Makes each action more likely in proportion to the return that followed it."""

    def __init__(self, observation_space: Space, action_space: Space, gamma: float = 0.97) -> None:
        super().__init__(optimizer=Adam(lr=5e-3))
        self.actor = ActorDistributionNetwork(observation_space, action_space, activation="tanh")
        self.gamma = gamma

    def rollout_step(self, time_step: TimeStep, state: Any) -> AlgStep:
        policy, _ = self.actor(time_step.observation)
        action = self.sample(policy).detach()
        self.summarize("entropy", policy.entropy())
        return AlgStep(output=action, info={"log_prob": policy.log_prob(action)})

    def preprocess_experience(self, experience: Experience) -> Experience:
        # With no value function, the advantage at lambda = 1 is the discounted return.
        zero = torch.zeros_like(experience.reward)
        returns = generalized_advantages(
            experience.reward, zero, experience.done, zero, self.gamma, td_lambda=1.0
        )
        return experience._replace(info={**experience.info, "weight": standardize(returns)})

    def calc_loss(self, experience: Experience) -> LossInfo:
        return LossInfo(-experience.info["weight"] * experience.info["log_prob"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--num_workers", type=int)
    parser.add_argument("--root_dir")
    flags = parser.parse_args()

    config = TrainerConfig(algorithm_ctor=Reinforce, unroll_length=100, num_iterations=25)
    environment = create_environment("CartPole-v1", num_parallel_environments=8)
    train(config, environment, flags.root_dir, num_workers=flags.num_workers)
