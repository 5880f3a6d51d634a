"""Stable-Baselines3 on one workload. Prints the result as a line of JSON."""

import functools
import math
from typing import Any

import gymnasium
import measure
import torch
from stable_baselines3 import A2C, DQN, PPO, SAC
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecEnv,
    VecFrameStack,
    VecNormalize,
)
from workloads import Workload


def make_env(work: Workload) -> gymnasium.Env:
    if not work.is_atari:
        return gymnasium.make(work.env, disable_env_checker=True)
    from stable_baselines3.common.atari_wrappers import AtariWrapper

    env = gymnasium.make(f"ale_py:{work.env}", disable_env_checker=True)
    return AtariWrapper(env, terminal_on_life_loss=False)


def make_envs(work: Workload, gamma: float, subprocesses: bool) -> VecEnv:
    # Not make_vec_env(), which adds a Monitor to log episodes.
    makers = [functools.partial(make_env, work)] * work.slots
    envs = SubprocVecEnv(makers, start_method="fork") if subprocesses else DummyVecEnv(makers)
    if work.is_atari:
        return VecFrameStack(envs, 4)
    if work.normalize_observations or work.normalize_rewards:
        return VecNormalize(
            envs,
            norm_obs=work.normalize_observations,
            norm_reward=work.normalize_rewards,
            gamma=gamma,
        )
    return envs


def make_model(
    work: Workload, settings: measure.Settings, envs: VecEnv, device: str
) -> BaseAlgorithm:
    policy: dict[str, Any] = {
        "net_arch": [] if work.is_atari else list(work.hidden),  # NatureCNN has the dense layer
        "activation_fn": {"relu": torch.nn.ReLU, "tanh": torch.nn.Tanh}[work.activation],
        "optimizer_kwargs": {"fused": True, "eps": settings.adam_eps},
    }
    common: dict[str, Any] = {
        "policy": "CnnPolicy" if work.is_atari else "MlpPolicy",
        "env": envs,
        "learning_rate": (lambda left: left * settings.lr) if settings.lr_decays else settings.lr,
        "gamma": settings.gamma,
        "policy_kwargs": policy,
        "seed": 0,
        "device": device,
    }
    if work.algorithm != "sac":
        common["max_grad_norm"] = work.clip_gradients or math.inf  # there is no switch
    if work.algorithm in ("ac", "ppo"):
        policy["share_features_extractor"] = work.shared or not work.is_atari
        policy["log_std_init"] = math.log(measure.INITIAL_STD)
        policy["ortho_init"] = False  # ours are not orthogonal either, and it delays the start
        common |= {
            "n_steps": work.unroll,
            "gae_lambda": settings.td_lambda,
            "ent_coef": settings.entropy,
        }
        if work.algorithm == "ac":
            return A2C(**common, use_rms_prop=False)
        return PPO(
            **common, batch_size=work.batch, n_epochs=work.epochs, clip_range=settings.ratio_clip
        )
    common |= {
        "buffer_size": work.replay,
        "learning_starts": work.initial_steps,
        "batch_size": work.batch,
        "train_freq": work.unroll,
        "gradient_steps": work.updates,
    }
    if work.algorithm == "sac":
        model = SAC(**common, tau=measure.SAC_TAU)
        model.ent_coef_optimizer.param_groups[0]["fused"] = True  # optimizer_kwargs skips this one
        return model
    return DQN(
        **common,
        target_update_interval=measure.TARGET_PERIOD * work.slots * work.unroll // work.updates,
        exploration_fraction=measure.EXPLORATION_FRACTION,
        exploration_final_eps=measure.FINAL_EPSILON,
    )


class Marker(BaseCallback):
    def __init__(self, meter: measure.Meter):
        super().__init__()
        self._meter = meter

    def _on_rollout_start(self) -> None:
        self._meter.mark(self.model.num_timesteps)

    def _on_step(self) -> bool:
        return not self._meter.done


def main() -> None:
    flags, work, settings = measure.set_up(__doc__)
    envs = make_envs(work, settings.gamma, flags.subprocesses)
    model = make_model(work, settings, envs, flags.device)
    if work.is_atari:
        model.policy.to(memory_format=torch.channels_last)
    if isinstance(model, SAC):
        optimizers = [model.ent_coef_optimizer, model.critic.optimizer, model.actor.optimizer]
    else:
        optimizers = [model.policy.optimizer]
    meter = measure.TorchMeter(work, flags.device, optimizers)
    model.learn(settings.total_steps, Marker(meter), log_interval=None)
    envs.close()
    meter.report()


if __name__ == "__main__":
    main()
