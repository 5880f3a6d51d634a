"""Trains one of the peers with its published settings, and prints its episodes as a line of JSON.

With --score it stops once the mean return of the last --episodes episodes has reached that.
"""

import argparse
import json
import statistics
import time

import torch
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import make_vec_env


def from_the_zoo(env: str, seed: int) -> BaseAlgorithm:
    """The settings are those of RL Baselines3 Zoo 2.9.2."""
    common = {"policy": "MlpPolicy", "seed": seed, "device": "cpu"}
    if env == "CartPole-v1":
        return PPO(
            env=make_vec_env(env, n_envs=8),
            n_steps=32,
            batch_size=256,
            gae_lambda=0.8,
            gamma=0.98,
            n_epochs=20,
            learning_rate=lambda left: 1e-3 * left,
            clip_range=lambda left: 0.2 * left,
            **common,
        )
    if env == "LunarLander-v3":
        return PPO(
            env=make_vec_env(env, n_envs=16),
            n_steps=1024,
            batch_size=64,
            gae_lambda=0.98,
            gamma=0.999,
            n_epochs=4,
            ent_coef=0.01,
            **common,
        )
    return SAC(env=make_vec_env(env), learning_rate=1e-3, **common)


def crossq(env: str, seed: int) -> BaseAlgorithm:
    """SBX's defaults, but for the critics' width and the number of random steps."""
    from sbx import CrossQ

    layers = {"net_arch": {"pi": [256, 256], "qf": [256, 256]}}
    envs = make_vec_env(env)
    return CrossQ("MlpPolicy", envs, learning_starts=1000, policy_kwargs=layers, seed=seed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=["zoo", "crossq"])
    parser.add_argument("env")
    for name in ("steps", "seed", "threads", "episodes"):
        parser.add_argument(f"--{name}", type=int, default=1)
    parser.add_argument("--score", type=float, default=float("inf"))
    flags, episodes = parser.parse_args(), []
    torch.set_num_threads(flags.threads)
    model = {"zoo": from_the_zoo, "crossq": crossq}[flags.peer](flags.env, flags.seed)

    def has_score() -> bool:
        recent = episodes[-flags.episodes :]
        is_enough = len(recent) == flags.episodes
        return is_enough and statistics.fmean(value for _, value in recent) >= flags.score

    def goes_on(variables: dict, _: object) -> bool:
        ended = [info["episode"]["r"] for info in variables["infos"] if "episode" in info]
        episodes.extend((model.num_timesteps, float(value)) for value in ended)
        return not (ended and has_score())

    start = time.monotonic()
    model.learn(flags.steps, callback=goes_on)
    print(json.dumps({"seconds": time.monotonic() - start, "episodes": episodes}))


if __name__ == "__main__":
    main()
