"""Records a scripted driver on MountainCar as a Minari data set, for dqn_mountain_car.gin."""

import warnings

import gymnasium
import minari
import numpy as np
from minari.data_collector import EpisodeBuffer


def drive(env: gymnasium.Env, seed: int) -> EpisodeBuffer:
    """Pushes the way that the car rolls, and one time in five at random."""
    random = np.random.default_rng(seed)
    observations, steps, is_over = [env.reset(seed=seed)[0]], [], False
    while not is_over:
        action = 2 if observations[-1][1] > 0 else 0
        action = random.integers(3) if random.random() < 0.2 else action
        observation, reward, terminated, truncated, _ = env.step(action)
        observations.append(observation)
        steps.append((action, reward, terminated, truncated))
        is_over = terminated or truncated
    actions, rewards, terminations, truncations = map(list, zip(*steps, strict=True))
    return EpisodeBuffer(
        observations=observations,
        actions=actions,
        rewards=rewards,
        terminations=terminations,
        truncations=truncations,
    )


if __name__ == "__main__":
    env = gymnasium.make("MountainCar-v0")
    episodes = [drive(env, seed) for seed in range(40)]
    warnings.filterwarnings("ignore", module="minari")  # it asks for an author, a link and more
    dataset = minari.create_dataset_from_buffers("mountaincar/scripted-v0", episodes, env)
    print(f"{dataset.total_steps:,} steps are in {dataset.storage.data_path}")
