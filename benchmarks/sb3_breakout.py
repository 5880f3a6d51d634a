"""Stable-Baselines3's A2C with the networks and batch of ac_breakout.gin. Prints steps/s.

Run by breakout_speed.py, in an environment that has Stable-Baselines3.
"""

import argparse
import time

import ale_py
import gymnasium
import torch
from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack

SLOTS, UNROLL = 64, 8
PARAMETERS = 3_370_821  # of our actor and value networks together


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--subprocesses", action="store_true")
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--warm_up", type=int, required=True)
    parser.add_argument("--iterations", type=int, required=True)
    flags = parser.parse_args()

    gymnasium.register_envs(ale_py)
    torch.set_num_threads(flags.threads)
    envs = make_atari_env(
        "BreakoutNoFrameskip-v4",
        SLOTS,
        seed=0,
        wrapper_kwargs={"terminal_on_life_loss": False},
        vec_env_cls=SubprocVecEnv if flags.subprocesses else DummyVecEnv,
        vec_env_kwargs={"start_method": "fork"} if flags.subprocesses else None,
    )
    model = A2C(
        "CnnPolicy",
        VecFrameStack(envs, 4),
        n_steps=UNROLL,
        learning_rate=1e-3,
        gae_lambda=0.95,
        ent_coef=0.01,
        use_rms_prop=False,
        policy_kwargs={"share_features_extractor": False, "optimizer_kwargs": {"fused": True}},
        device="cpu",
    )
    assert sum(parameter.numel() for parameter in model.policy.parameters()) == PARAMETERS
    model.learn(flags.warm_up * SLOTS * UNROLL)
    steps = flags.iterations * SLOTS * UNROLL
    start = time.perf_counter()
    model.learn(steps, reset_num_timesteps=False)
    print(f"steps/s: {steps / (time.perf_counter() - start)}")
    envs.close()


if __name__ == "__main__":
    main()
