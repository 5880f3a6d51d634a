"""The work that every contestant does: bundled configurations, in terms that any library has."""

from dataclasses import dataclass, field, replace


@dataclass(frozen=True, kw_only=True)
class Workload:
    """An iteration is `unroll` steps in each of `slots` environments, and then `updates` updates.

    Attributes:
        gin: turns the bundled `file`, by default that of the same name, into this work.
        one_core_peer: the one peer that does this work. Both are then held to one core.
        hidden: the dense layers, which on Atari follow the convolutions of Mnih et al.
        shared: actor and value function have one encoder.
        parameters: how many are trained. Every contestant checks this.
        warm_up, timed: iterations. Learning from replay starts within the first, and JAX's
            compiling ends there. Ours takes a summary every `warm_up` iterations.
    """

    algorithm: str
    env: str
    slots: int
    unroll: int
    updates: int
    batch: int
    hidden: tuple[int, ...]
    parameters: int
    warm_up: int
    timed: int
    activation: str = "relu"
    shared: bool = False
    clip_gradients: float | None = None
    normalize_observations: bool = False
    normalize_rewards: bool = False
    initial_steps: int = 0
    replay: int = 0
    file: str | None = None
    one_core_peer: str | None = None
    gin: tuple[str, ...] = field(default=())

    @property
    def is_atari(self) -> bool:
        return "Breakout" in self.env

    @property
    def epochs(self) -> int:
        return self.updates * self.batch // (self.slots * self.unroll)


WORKLOADS = {
    "ac_breakout": Workload(
        algorithm="ac",
        env="BreakoutNoFrameskip-v4",
        slots=64,
        unroll=8,
        updates=1,
        batch=512,
        hidden=(512,),
        parameters=3_370_821,
        warm_up=3,
        timed=6,
    ),
    "ppo_breakout": Workload(
        algorithm="ppo",
        env="BreakoutNoFrameskip-v4",
        slots=8,
        unroll=128,
        updates=12,
        batch=256,
        hidden=(512,),
        shared=True,
        clip_gradients=0.5,
        parameters=1_686_693,
        warm_up=1,
        timed=2,
    ),
    "ppo_cartpole": Workload(
        algorithm="ppo",
        env="CartPole-v1",
        slots=8,
        unroll=50,
        updates=20,
        batch=200,
        hidden=(64, 64),
        activation="tanh",
        clip_gradients=0.5,
        normalize_rewards=True,
        parameters=9_155,
        warm_up=10,
        timed=100,
    ),
    "ppo_halfcheetah": Workload(
        algorithm="ppo",
        env="HalfCheetah-v5",
        slots=8,
        unroll=250,
        updates=80,
        batch=250,
        hidden=(256, 256),
        clip_gradients=0.5,
        normalize_observations=True,
        normalize_rewards=True,
        parameters=142_605,
        warm_up=3,
        timed=12,
    ),
    "dqn_cartpole": Workload(
        algorithm="dqn",
        env="CartPole-v1",
        slots=8,
        unroll=4,
        updates=4,
        batch=128,
        hidden=(128, 128),
        initial_steps=1000,
        replay=100_000,
        parameters=17_410,
        warm_up=100,
        timed=1000,
        # The plain DQN of 2015, since Stable-Baselines3 has no other.
        gin=(
            "DqnAlgorithm.double_q=False",
            "DqnAlgorithm.n_step=1",
            "DqnAlgorithm.huber_delta=1.0",
            "QNetwork.dueling=False",
            "TrainerConfig.normalize_observations=False",
        ),
    ),
    "sac_pendulum": Workload(
        algorithm="sac",
        env="Pendulum-v1",
        slots=4,
        unroll=2,
        updates=4,
        batch=128,
        hidden=(128, 128),
        initial_steps=1000,
        replay=20_000,
        parameters=51_845,
        warm_up=150,
        timed=360,
    ),
}
ON_ALL_CORES = list(WORKLOADS)

WORKLOADS["ppo_cartpole_tensors"] = replace(
    WORKLOADS["ppo_cartpole"], timed=500, one_core_peer="rejax"
)
# The defaults of RLtools' SAC.
WORKLOADS["sac_pendulum_small"] = replace(
    WORKLOADS["sac_pendulum"],
    slots=1,
    unroll=1,
    updates=1,
    batch=100,
    hidden=(64, 64),
    initial_steps=100,
    parameters=13_638,
    warm_up=1000,
    timed=9000,
    file="sac_pendulum.gin",
    one_core_peer="RLtools",
    gin=(
        "create_environment.num_parallel_environments=1",
        "ActorDistributionNetwork.fc_layer_params=(64, 64)",
        "CriticNetwork.fc_layer_params=(64, 64)",
        "TrainerConfig.unroll_length=1",
        "TrainerConfig.initial_collect_steps=100",
        "TrainerConfig.mini_batch_size=100",
        "TrainerConfig.num_updates_per_train_iter=1",
    ),
)
