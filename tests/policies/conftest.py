import pytest

from tests.commands import train_gin

SHORT = (
    "TrainerConfig.num_iterations=3",
    "TrainerConfig.unroll_length=16",
    "TrainerConfig.num_updates_per_train_iter=2",
    "TrainerConfig.evaluate=True",
    "TrainerConfig.num_eval_episodes=5",
    "Adam.lr=0.01",
)
REPLAY = (*SHORT, "TrainerConfig.initial_collect_steps=0")
RUNS = {
    "lstm": ("ppo_lstm_cartpole.gin", *SHORT),
    "gru-float64": (
        "ppo_pendulum.gin",
        *SHORT,
        "ActorDistributionNetwork.gru_hidden_size=8",
        "ValueNetwork.lstm_hidden_size=4",
        "TrainerConfig.dtype='float64'",
    ),
    "dials": ("ppo_cartpole.gin", *SHORT, "create_environment.env_name='tests.envs:Dials-v0'"),
    "mixed": (
        "sac_pendulum.gin",
        *REPLAY,
        "create_environment.env_name='tests.envs:Mixed-v0'",
        "create_environment.info_keys=['x']",
        "ActorDistributionNetwork.conv_layer_params=[(4, 3, 2)]",
        "TrainerConfig.normalize_observations=True",
    ),
    "td3": ("td3_pendulum.gin", *REPLAY),
    "breakout": (
        "dqn_breakout.gin",
        *REPLAY,
        "create_environment.num_parallel_environments=1",
        "create_environment.env_kwargs={'max_episode_steps': 20}",
    ),
}


@pytest.fixture(scope="session")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("policies")
    for name, settings in RUNS.items():
        train_gin(root / name, *settings)
    return root
