"""Stable-Baselines3 and sb3-contrib with the settings of ppo_taxi.gin and dqn_bit_flipping.gin."""

from collections.abc import Callable
from typing import Any

import gymnasium
import torch

from alf_ddp.environments.tasks import BitFlipping


class MaskedTaxi(gymnasium.Wrapper):
    def __init__(self) -> None:
        super().__init__(gymnasium.make("Taxi"))

    def action_masks(self) -> Any:
        return self.unwrapped.action_mask(self.unwrapped.s).astype(bool)


def taxi(seed: int, goal: float) -> tuple[int, float]:
    from sb3_contrib import MaskablePPO
    from sb3_contrib.common.maskable.evaluation import evaluate_policy
    from stable_baselines3.common.vec_env import DummyVecEnv

    def scaled() -> gymnasium.Env:
        return gymnasium.wrappers.TransformReward(MaskedTaxi(), lambda reward: 0.1 * reward)

    model = MaskablePPO(
        "MlpPolicy",
        DummyVecEnv([scaled] * 16),
        learning_rate=lambda left: 1e-3 * left,
        n_steps=128,
        batch_size=256,
        ent_coef=0.02,
        seed=seed,
        device="cpu",
    )
    envs = DummyVecEnv([MaskedTaxi] * 100)

    def score() -> float:
        envs.seed(1000 * seed)
        return evaluate_policy(model, envs, 100, warn=False)[0]

    return _until(model, score, goal, every=8192, most=200_000)


def bits(seed: int, goal: float) -> tuple[int, float]:
    from stable_baselines3 import DQN, HerReplayBuffer
    from stable_baselines3.common.vec_env import DummyVecEnv

    model = DQN(
        "MultiInputPolicy",
        DummyVecEnv([BitFlipping] * 8),
        replay_buffer_class=HerReplayBuffer,  # by default it relabels 4 steps in 5
        learning_rate=1e-3,
        buffer_size=100_000,
        learning_starts=1000,
        batch_size=128,
        gamma=0.95,
        train_freq=4,
        gradient_steps=8,
        target_update_interval=400,  # in steps: 100 updates
        exploration_initial_eps=0.05,
        exploration_final_eps=0.05,
        policy_kwargs={"net_arch": [256]},
        seed=seed,
        device="cpu",
    )
    env = BitFlipping()

    def succeeds(episode: int) -> bool:
        observation, reached, cut = env.reset(seed=1000 * seed + episode)[0], False, False
        while not (reached or cut):
            action = model.predict(observation, deterministic=True)[0]
            observation, _, reached, cut, _ = env.step(action)
        return reached

    return _until(model, lambda: sum(map(succeeds, range(100))) / 100, goal, 1024, 20_000)


def _until(
    model: Any, score: Callable[[], float], goal: float, every: int, most: int
) -> tuple[int, float]:
    """The steps taken, and the best score. A score comes after its steps were learned from."""
    from stable_baselines3.common.callbacks import BaseCallback

    scores: dict[int, float] = {}

    class Evaluate(BaseCallback):
        def _on_rollout_start(self) -> None:
            if model.num_timesteps and model.num_timesteps % every == 0:
                scores[model.num_timesteps] = score()

        def _on_step(self) -> bool:
            return max(scores.values(), default=-1e9) < goal

    torch.set_num_threads(1)
    model.learn(most, Evaluate())
    if max(scores.values()) < goal:
        scores[model.num_timesteps] = score()
    return max(scores), max(scores.values())
