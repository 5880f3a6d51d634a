"""skrl's MAPPO on simple_spread, with the settings of mappo_spread.gin.

After each unroll it prints a line of JSON: the steps so far, and the mean return of an agent.
skrl's own PettingZoo wrapper takes one environment, so this script steps the 16 of them itself.
"""

import argparse
import json
import time
from typing import Any

import numpy as np
import torch
from mpe2 import simple_spread_v4
from skrl.memories.torch import RandomMemory
from skrl.models.torch import CategoricalMixin, DeterministicMixin, Model
from skrl.multi_agents.torch.mappo import MAPPO
from skrl.resources.preprocessors.torch import RunningStandardScaler
from skrl.utils import set_seed
from torch import Tensor, nn

SLOTS, UNROLL, EPISODE = 16, 50, 25


def layers(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    )


class Actor(CategoricalMixin, Model):
    def __init__(self, **spaces: Any):
        Model.__init__(self, **spaces)
        CategoricalMixin.__init__(self)
        self.net = layers(self.num_observations, self.num_actions)

    def compute(self, inputs: dict[str, Any], role: str) -> tuple[Tensor, dict[str, Any]]:
        return self.net(inputs["observations"]), {}


class Critic(DeterministicMixin, Model):
    def __init__(self, **spaces: Any):
        Model.__init__(self, **spaces)
        DeterministicMixin.__init__(self)
        self.net = layers(self.num_observations + self.num_states, 1)

    def compute(self, inputs: dict[str, Any], role: str) -> tuple[Tensor, dict[str, Any]]:
        return self.net(torch.cat([inputs["observations"], inputs["states"]], 1)), {}


def make_agent(env: Any) -> MAPPO:
    """All agents share one actor and one critic, as ours do."""
    names = env.possible_agents
    spaces = {
        "observation_space": env.observation_space(names[0]),
        "state_space": env.state_space,
        "action_space": env.action_space(names[0]),
    }
    models = {"policy": Actor(device="cpu", **spaces), "value": Critic(device="cpu", **spaces)}
    settings = {
        "rollouts": UNROLL,
        "learning_epochs": 5,
        "mini_batches": 4,
        "discount_factor": 0.95,
        "learning_rate": 7e-4,
        "entropy_loss_scale": 0.01,
        "value_loss_scale": 0.5,
        "learning_rate_scheduler_kwargs": {name: {} for name in names},
        "time_limit_bootstrap": True,
        "experiment": {"write_interval": 0, "checkpoint_interval": 0},
    }
    sizes = {"observation": spaces["observation_space"], "state": env.state_space, "value": 1}
    for name, size in sizes.items():
        settings[f"{name}_preprocessor"] = RunningStandardScaler
        settings[f"{name}_preprocessor_kwargs"] = {
            agent: {"size": size, "device": "cpu"} for agent in names
        }
    return MAPPO(
        possible_agents=names,
        models=dict.fromkeys(names, models),
        memories={x: RandomMemory(memory_size=UNROLL, num_envs=SLOTS, device="cpu") for x in names},
        device="cpu",
        cfg=settings,
        **{f"{name}s": dict.fromkeys(names, space) for name, space in spaces.items()},
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=2_000_000)
    flags = parser.parse_args()
    torch.set_num_threads(1)
    set_seed(flags.seed)
    envs = [simple_spread_v4.parallel_env() for _ in range(SLOTS)]
    names, seeds = envs[0].possible_agents, np.random.default_rng(flags.seed)
    agent = make_agent(envs[0])
    agent.init()
    agent.enable_training_mode(True)

    def by_agent(by_slot: Any, dtype: torch.dtype = torch.float32) -> dict[str, Tensor]:
        columns = {x: np.array([own[x] for own in by_slot]).reshape(SLOTS, -1) for x in names}
        return {name: torch.tensor(column, dtype=dtype) for name, column in columns.items()}

    def states() -> dict[str, Tensor]:
        return dict.fromkeys(names, torch.tensor(np.array([env.state() for env in envs])))

    start, total, length = time.monotonic(), 0.0, flags.steps // SLOTS
    for step in range(length):
        clock = {"timestep": step, "timesteps": length}
        if step % EPISODE == 0:
            first = [env.reset(seed=int(seeds.integers(2**31)))[0] for env in envs]
            observed, state = by_agent(first), states()
        with torch.no_grad():
            actions, _ = agent.act(observed, state, **clock)
            results = [
                env.step({name: int(actions[name][slot]) for name in names})
                for slot, env in enumerate(envs)
            ]
            following, rewards, terminated, truncated, _ = zip(*results, strict=True)
            following, next_state = by_agent(following), states()
            total += sum(sum(own.values()) for own in rewards)
            agent.record_transition(
                observations=observed,
                states=state,
                actions=actions,
                rewards=by_agent(rewards),
                next_observations=following,
                next_states=next_state,
                terminated=by_agent(terminated, torch.bool),
                truncated=by_agent(truncated, torch.bool),
                infos={},
                **clock,
            )
        agent.post_interaction(**clock)
        observed, state = following, next_state
        if (step + 1) % UNROLL == 0:
            episodes = SLOTS * UNROLL // EPISODE
            line = {"env_steps": (step + 1) * SLOTS, "return": total / episodes / len(names)}
            print(json.dumps(line | {"seconds": time.monotonic() - start}), flush=True)
            total = 0.0


if __name__ == "__main__":
    main()
