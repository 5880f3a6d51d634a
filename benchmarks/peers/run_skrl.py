"""skrl on one workload. Prints the result as a line of JSON."""

import math
from typing import Any

import gymnasium
import measure
import torch
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.wrappers.vector import NormalizeObservation, NormalizeReward
from skrl.agents.torch import Agent
from skrl.agents.torch.a2c import A2C
from skrl.agents.torch.dqn import DQN
from skrl.agents.torch.ppo import PPO
from skrl.agents.torch.sac import SAC
from skrl.envs.wrappers.torch import wrap_env
from skrl.memories.torch import RandomMemory
from skrl.models.torch import CategoricalMixin, DeterministicMixin, GaussianMixin, Model
from skrl.trainers.torch import SequentialTrainer
from skrl.utils import set_seed
from torch import Tensor, nn
from workloads import Workload

Inputs = dict[str, Any]
Outputs = tuple[Tensor, dict[str, Any]]


def make_envs(work: Workload, gamma: float, threads: int, subprocesses: bool) -> VectorEnv:
    if work.is_atari:
        from ale_py.vector_env import AtariVectorEnv

        # Its threads take the place of subprocesses.
        return AtariVectorEnv(
            "breakout", work.slots, num_threads=threads, autoreset_mode=AutoresetMode.SAME_STEP
        )
    # CartPole's NumPy vector environment is no faster with so few slots.
    mode = "async" if subprocesses else "sync"
    envs = gymnasium.make_vec(work.env, work.slots, mode, disable_env_checker=True)
    if work.normalize_observations:
        envs = NormalizeObservation(envs)
    return NormalizeReward(envs, gamma) if work.normalize_rewards else envs


class Frames(nn.Module):
    """skrl hands over observations as flat rows of floats."""

    def forward(self, rows: Tensor) -> Tensor:
        return rows.view(-1, 4, 84, 84).contiguous(memory_format=torch.channels_last).div_(255)


def network(work: Workload, inputs: int, outputs: int | None) -> nn.Sequential:
    layers: list[nn.Module] = []
    if work.is_atari:
        layers.append(Frames())
        for shape in ((4, 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1)):
            layers += [nn.Conv2d(*shape), nn.ReLU(inplace=True)]
        layers.append(nn.Flatten())
        inputs = 64 * 7 * 7
    for size in work.hidden:
        activation = nn.Tanh() if work.activation == "tanh" else nn.ReLU(inplace=True)
        layers += [nn.Linear(inputs, size), activation]
        inputs = size
    if outputs:
        layers.append(nn.Linear(inputs, outputs))
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


class Values(DeterministicMixin, Model):
    def __init__(self, work: Workload, outputs: int, **spaces: Any):
        Model.__init__(self, **spaces)
        DeterministicMixin.__init__(self)
        self.net = network(work, self.num_observations, outputs)

    def compute(self, inputs: Inputs, role: str) -> Outputs:
        return self.net(inputs["observations"]), {}


class Critic(DeterministicMixin, Model):
    def __init__(self, work: Workload, **spaces: Any):
        Model.__init__(self, **spaces)
        DeterministicMixin.__init__(self)
        self.net = network(work, self.num_observations + self.num_actions, 1)

    def compute(self, inputs: Inputs, role: str) -> Outputs:
        return self.net(torch.cat([inputs["observations"], inputs["taken_actions"]], 1)), {}


class DiscreteActor(CategoricalMixin, Model):
    def __init__(self, work: Workload, **spaces: Any):
        Model.__init__(self, **spaces)
        CategoricalMixin.__init__(self)
        self.net = network(work, self.num_observations, self.num_actions)

    def compute(self, inputs: Inputs, role: str) -> Outputs:
        return self.net(inputs["observations"]), {}


class SharedActor(DiscreteActor):
    """Also the value function, which the agent always asks for right after the policy."""

    def __init__(self, work: Workload, **spaces: Any):
        super().__init__(work, **spaces)
        self.net, self.logits = self.net[:-1], self.net[-1]
        self.value = nn.Linear(work.hidden[-1], 1)
        self._features: Tensor | None = None

    def compute(self, inputs: Inputs, role: str) -> Outputs:
        self._features = self.net(inputs["observations"])
        return self.logits(self._features), {}

    def act(self, inputs: Inputs, *, role: str = "") -> Outputs:
        if role == "policy":
            return super().act(inputs, role=role)
        features, self._features = self._features, None
        return self.value(self.net(inputs["observations"]) if features is None else features), {}


class GaussianActor(GaussianMixin, Model):
    def __init__(self, work: Workload, **spaces: Any):
        Model.__init__(self, **spaces)
        GaussianMixin.__init__(self, clip_log_std=False)
        self.net = network(work, self.num_observations, self.num_actions)
        self.log_std = nn.Parameter(torch.full([self.num_actions], math.log(measure.INITIAL_STD)))

    def compute(self, inputs: Inputs, role: str) -> Outputs:
        return self.net(inputs["observations"]), {"log_std": self.log_std}


class SacActor(GaussianMixin, Model):
    """skrl has no squashed Gaussian, so this squashes the mean and clips the sample."""

    def __init__(self, work: Workload, **spaces: Any):
        Model.__init__(self, **spaces)
        GaussianMixin.__init__(self, clip_actions=True)
        self.net = network(work, self.num_observations, 2 * self.num_actions)
        self._bound = float(self.action_space.high.max())

    def compute(self, inputs: Inputs, role: str) -> Outputs:
        mean, log_std = self.net(inputs["observations"]).chunk(2, 1)
        return self._bound * mean.tanh(), {"log_std": log_std}


def make_agent(work: Workload, settings: measure.Settings, envs: VectorEnv, device: str) -> Agent:
    actions = envs.single_action_space
    spaces = {
        "observation_space": envs.single_observation_space,
        "action_space": actions,
        "device": device,
    }
    iterations = settings.total_steps // (work.slots * work.unroll)
    cfg: dict[str, Any] = {
        "discount_factor": settings.gamma,
        "learning_rate": settings.lr,
        "experiment": {"write_interval": 0, "checkpoint_interval": 0},
    }
    if settings.lr_decays:
        per_iteration = work.epochs if work.algorithm == "ppo" else work.updates
        cfg["learning_rate_scheduler"] = torch.optim.lr_scheduler.LambdaLR
        cfg["learning_rate_scheduler_kwargs"] = {
            "lr_lambda": lambda step: 1 - step / (iterations * per_iteration)
        }
    if work.replay:
        # Without replacement, each batch would take a permutation of the whole replay.
        memory = RandomMemory(
            memory_size=work.replay // work.slots,
            num_envs=work.slots,
            device=device,
            replacement=True,
        )
        start = work.initial_steps // work.slots
        cfg |= {"batch_size": work.batch, "random_timesteps": start, "learning_starts": start}
    else:
        memory = RandomMemory(memory_size=work.unroll, num_envs=work.slots, device=device)
    common = {"memory": memory, "cfg": cfg, **spaces}

    if work.algorithm == "dqn":
        slope = (1 - measure.FINAL_EPSILON) / (
            measure.EXPLORATION_FRACTION * iterations * work.unroll
        )
        cfg |= {
            "update_interval": work.unroll,
            "gradient_steps": work.updates,
            "target_update_interval": measure.TARGET_PERIOD,
            "polyak": 1,
            "exploration_scheduler": lambda step, _: max(1 - slope * step, measure.FINAL_EPSILON),
        }
        names = ("q_network", "target_q_network")
        return DQN(models={name: Values(work, actions.n, **spaces) for name in names}, **common)
    if work.algorithm == "sac":
        cfg |= {
            "gradient_steps": work.updates // work.unroll,  # it trains after every step
            "polyak": measure.SAC_TAU,
            "initial_entropy_value": 1.0,
        }
        names = ("critic_1", "critic_2", "target_critic_1", "target_critic_2")
        critics = {name: Critic(work, **spaces) for name in names}
        return SAC(models={"policy": SacActor(work, **spaces), **critics}, **common)

    if work.shared:
        models = dict.fromkeys(("policy", "value"), SharedActor(work, **spaces))
    else:
        actor = DiscreteActor if isinstance(actions, gymnasium.spaces.Discrete) else GaussianActor
        models = {"policy": actor(work, **spaces), "value": Values(work, 1, **spaces)}
    cfg |= {
        "rollouts": work.unroll,
        "mini_batches": work.updates // work.epochs,
        "gae_lambda": settings.td_lambda,
        "entropy_loss_scale": settings.entropy,
        "grad_norm_clip": work.clip_gradients or 0,
        "time_limit_bootstrap": True,
    }
    if work.algorithm == "ac":
        return A2C(models=models, **common)
    cfg |= {
        "learning_epochs": work.epochs,
        "ratio_clip": settings.ratio_clip,
        "value_clip": 0,
        "value_loss_scale": 0.5,
    }
    return PPO(models=models, **common)


class Marker(VectorWrapper):
    """The trainer has no callbacks, so the environment tells the meter how far it has come."""

    def __init__(self, envs: VectorEnv, meter: measure.Meter):
        super().__init__(envs)
        self._meter = meter
        self._steps = 0

    def step(self, actions: Any) -> Any:
        self._meter.mark(self._steps)
        self._steps += len(actions)
        return self.env.step(actions)


def main() -> None:
    flags, work, settings = measure.set_up(__doc__)
    set_seed(0)
    envs = make_envs(work, settings.gamma, flags.threads, flags.subprocesses)
    envs.unwrapped.device = flags.device  # where skrl's wrapper puts the observations
    agent = make_agent(work, settings, envs, flags.device)
    if isinstance(agent, SAC):
        optimizers = [agent.critic_optimizer, agent.policy_optimizer, agent.entropy_optimizer]
    else:
        optimizers = [agent.optimizer]
    for optimizer in optimizers:  # the agents take no options for Adam
        optimizer.param_groups[0].update(fused=True, eps=settings.adam_eps)
    meter = measure.TorchMeter(work, flags.device, optimizers)
    cfg = {
        "timesteps": (work.warm_up + work.timed) * work.unroll + 1,  # the last stops the clock
        "headless": True,
        "disable_progressbar": True,
        "close_environment_at_exit": False,
    }
    env = wrap_env(Marker(envs, meter), "gymnasium", verbose=False)
    SequentialTrainer(env=env, agents=agent, cfg=cfg).train()
    envs.close()
    meter.report()


if __name__ == "__main__":
    main()
