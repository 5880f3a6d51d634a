"""Whether SAC, TD3 and DQN learn as quickly as Stable-Baselines3's do, with the same settings.

    python benchmarks learning [sac] [td3] [dqn] [--seeds 3] [--by sb3]

A run's figure is the mean return of the training episodes that end in its last 2,400 steps. The
runs are short, so that this shows how far each has come and not where all would end.
It needs `pip install stable-baselines3`.
"""

import argparse
import statistics
import tempfile
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch

from alf_ddp import train_from_gin

LAST_STEPS = 2400
ENVIRONMENTS = 4
RANDOM_STEPS = 1000
LEARNING_RATE = 1e-3
BATCH_SIZE = 128
LAYERS = [128, 128]  # as the three gin files have them


@dataclass(frozen=True)
class Task:
    """The settings that both libraries get, and then those that each has its own name for."""

    algorithm: str
    env_name: str
    steps: int
    updates: int  # after each step of all environments
    gin_file: str
    ours: dict[str, Any] = field(default_factory=dict)
    theirs: dict[str, Any] = field(default_factory=dict)


TASKS = {
    "sac": Task(
        algorithm="SAC",
        env_name="Pendulum-v1",
        steps=6400,
        updates=4,
        gin_file="sac_pendulum.gin",
        ours={
            "ActorDistributionNetwork.initial_std": 1.0,
            "SacAlgorithm.gamma": 0.99,
            "SacAlgorithm.target_update_tau": 0.005,
        },
    ),
    "td3": Task(
        algorithm="TD3",
        env_name="Pendulum-v1",
        steps=6400,
        updates=4,
        gin_file="td3_pendulum.gin",
        ours={"Td3Algorithm.gamma": 0.99, "Td3Algorithm.target_update_tau": 0.005},
    ),
    "dqn": Task(
        algorithm="DQN",
        env_name="Acrobot-v1",
        steps=24_000,
        updates=1,
        gin_file="dqn_cartpole.gin",
        ours={
            "create_environment.reward_scale": 1.0,
            "TrainerConfig.normalize_observations": False,
            "QNetwork.dueling": False,
            "DqnAlgorithm.double_q": False,
            "DqnAlgorithm.n_step": 1,
            "DqnAlgorithm.huber_delta": 1.0,
            "Adam.gradient_clipping": 10.0,
        },
        theirs={
            "exploration_fraction": 0.2,
            "exploration_final_eps": 0.05,
            "target_update_interval": 100 * ENVIRONMENTS,  # in steps: 100 updates
        },
    ),
}


def ours(task: Task, seed: int, weight_init: str) -> float:
    settings = task.ours | {
        "create_environment.env_name": task.env_name,
        "create_environment.num_parallel_environments": ENVIRONMENTS,
        "Adam.lr": LEARNING_RATE,
        "TrainerConfig.random_seed": seed,
        "TrainerConfig.weight_init": weight_init,
        "TrainerConfig.num_env_steps": task.steps,
        "TrainerConfig.unroll_length": 1,
        "TrainerConfig.initial_collect_steps": RANDOM_STEPS,
        "TrainerConfig.replay_buffer_length": 1_000_000,
        "TrainerConfig.mini_batch_size": BATCH_SIZE,
        "TrainerConfig.num_updates_per_train_iter": task.updates,
    }
    with tempfile.TemporaryDirectory() as folder:
        train_from_gin(task.gin_file, settings, folder, device="cpu", threads_per_worker=1)
        episodes = np.genfromtxt(Path(folder, "episodes.csv"), delimiter=",", skip_header=1)
    return float(episodes[episodes[:, 0] > task.steps - LAST_STEPS, 2].mean())


def stable_baselines3(task: Task, seed: int) -> float:
    import stable_baselines3 as sb3
    from stable_baselines3.common.noise import NormalActionNoise
    from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor

    envs = VecMonitor(DummyVecEnv([partial(gymnasium.make, task.env_name)] * ENVIRONMENTS))
    options, returns = dict(task.theirs), []
    if task.algorithm == "TD3":
        zeros = np.zeros(envs.action_space.shape)
        options["action_noise"] = NormalActionNoise(mean=zeros, sigma=zeros + 0.1)
    torch.set_num_threads(1)
    model = getattr(sb3, task.algorithm)(
        "MlpPolicy",
        envs,
        learning_rate=LEARNING_RATE,
        learning_starts=RANDOM_STEPS,
        batch_size=BATCH_SIZE,
        train_freq=1,
        gradient_steps=task.updates,
        policy_kwargs={"net_arch": LAYERS},
        seed=seed,
        device="cpu",
        **options,
    )

    def note_returns(variables: dict[str, Any], _: object) -> bool:
        if model.num_timesteps > task.steps - LAST_STEPS:
            returns.extend(x["episode"]["r"] for x in variables["infos"] if "episode" in x)
        return True

    model.learn(task.steps, callback=note_returns)
    return float(np.mean(returns))


LEARNERS = {
    "torch": partial(ours, weight_init="torch"),
    "he": partial(ours, weight_init="he"),
    "sb3": stable_baselines3,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=TASKS, help=", ".join(TASKS))
    parser.add_argument("--seeds", type=int, default=3, help="how many, counted from 0")
    text = "ours with one of the two values of weight_init, or the peer"
    parser.add_argument("--by", nargs="+", choices=LEARNERS, default=LEARNERS, help=text)
    flags = parser.parse_args()
    print("| Algorithm | Task | Steps | Trained by | Each seed | Median |\n" + "|---" * 6 + "|")
    for task in map(TASKS.get, flags.names):
        for learner in flags.by:
            scores = [LEARNERS[learner](task, seed) for seed in range(flags.seeds)]
            each = "; ".join(f"{score:,.0f}" for score in scores)
            cells = task.algorithm, task.env_name, f"{task.steps:,}", learner, each
            print(f"| {' | '.join(cells)} | {statistics.median(scores):,.0f} |", flush=True)


if __name__ == "__main__":
    main()
