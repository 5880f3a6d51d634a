"""Trains rsl_rl's PPO on examples/drones.py, with the settings of examples/drones.gin.

It prints one line of JSON: the steps per second after the warm-up, and the episodes.
"""

import argparse
import json
import time

import torch
from rsl_rl.runners import OnPolicyRunner
from tensordict import TensorDict

from examples.drones import Drones

UNROLL = 24


class RecordedDrones(Drones):
    """With the `TensorDict` that rsl_rl needs. It keeps rewards and ends, to add up later."""

    def __init__(self, num_envs: int, device: str) -> None:
        super().__init__(num_envs, torch.device(device))
        self.history: list[tuple[torch.Tensor, torch.Tensor]] = []

    def get_observations(self) -> TensorDict:
        return TensorDict(super().get_observations(), batch_size=[self.num_envs])

    def step(self, actions: torch.Tensor) -> tuple:
        result = super().step(actions)
        self.history.append(result[1:3])
        return result

    def episodes(self) -> list[tuple[int, float]]:
        """The steps at each end, and the return. As alf_ddp does, it omits the staggered ones."""
        found, returns = [], torch.zeros(self.num_envs)
        is_whole = torch.zeros(self.num_envs, dtype=torch.bool)
        for step, (reward, done) in enumerate(self.history, 1):
            returns, done = returns + reward.cpu(), done.cpu()
            found += [(step * self.num_envs, each) for each in returns[done & is_whole].tolist()]
            returns, is_whole = returns.masked_fill(done, 0), is_whole | done
        return found


def settings(layers: list[int]) -> dict:
    """What is not named has rsl_rl's default, which `robots.gin` has too."""
    network = {"class_name": "MLPModel", "hidden_dims": layers, "activation": "elu"}
    return {
        "num_steps_per_env": UNROLL,
        "obs_groups": {"actor": ["actor"], "critic": ["critic"]},
        "actor": network | {"distribution_cfg": {"class_name": "GaussianDistribution"}},
        "critic": dict(network),
        "algorithm": {"class_name": "PPO"},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("seed", "threads", "slots", "warm_up", "timed"):
        parser.add_argument(f"--{name}", type=int, required=True)
    parser.add_argument("--layers", type=int, nargs="+", required=True)
    parser.add_argument("--device", default="cpu")
    flags = parser.parse_args()
    torch.set_num_threads(flags.threads)
    torch.manual_seed(flags.seed)
    env = RecordedDrones(flags.slots, flags.device)
    runner = OnPolicyRunner(env, settings(flags.layers), log_dir=None, device=flags.device)
    runner.learn(flags.warm_up, init_at_random_ep_len=True)
    start = time.perf_counter()  # each update has waited for the device, for its losses
    runner.learn(flags.timed)
    speed = flags.timed * UNROLL * flags.slots / (time.perf_counter() - start)
    print(json.dumps({"steps_per_second": speed, "episodes": env.episodes()}))


if __name__ == "__main__":
    main()
