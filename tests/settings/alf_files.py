"""Gin files in ALF's dialect."""

from pathlib import Path

FILES = {
    "off_policy.gin": """
import alf.algorithms.agent
TrainerConfig.algorithm_ctor = @Agent
TrainerConfig.whole_replay_buffer_training = 0
TrainerConfig.clear_replay_buffer = 0
spec = @get_observation_spec()
""",
    "ac.gin": """
import alf
create_environment.env_name = "Acrobot-v1"
create_environment.num_parallel_environments = 6
TrainerConfig.algorithm_ctor = @ActorCriticAlgorithm
TrainerConfig.data_transformer_ctor = [@FrameStacker, @RewardScaling, @RewardClipping]
FrameStacker.stack_size = 2
RewardScaling.scale = 0.25
suite_gym.load.max_episode_steps = 20
ActorDistributionNetwork.fc_layer_params = (99,)
pi/ActorDistributionNetwork.fc_layer_params = (12,  # a comment, with a ) in it
                                               7)
ActorCriticAlgorithm.actor_network_ctor = @pi/ActorDistributionNetwork
ActorCriticAlgorithm.optimizer = @Adam(lr=2e-3, gradient_clipping=0.1)
ActorCriticLoss.td_error_loss_fn = @losses.element_wise_huber_loss
TrainerConfig.debug_summaries = 1
""",
    "ppo.gin": """
import alf.algorithms.ppo_algorithm
create_environment.env_name = 'Pendulum-v0'
create_environment.num_parallel_environments = 5
suite_gym.load.max_episode_steps = 20
TrainerConfig.algorithm_ctor = @Agent
Agent.rl_algorithm_cls = @PPOAlgorithm
ActorCriticAlgorithm.loss_class = @PPOLoss
ActorCriticAlgorithm.value_network_ctor = @v/ValueRNNNetwork
v/ValueRNNNetwork.lstm_hidden_size = (3,)
v/ValueRNNNetwork.value_fc_layer_params = (4,)
ActorDistributionNetwork.fc_layer_params = (6,)
ActorDistributionNetwork.activation = @torch.tanh
PPOLoss.gamma = 0.9
PPOLoss.entropy_regularization = 0.03
ActorCriticLoss.td_loss_weight = 7
Agent.optimizer = @AdamTF()
AdamTF.lr = @LinearScheduler(progress_type='env_steps', schedule=[(0, 1e-3), (100, 1e-4)])
AdamTF.gradient_clipping = 0.5
AdamTF.clip_by_global_norm = 1
TrainerConfig.data_transformer_ctor = @ObservationNormalizer
ObservationNormalizer.clipping = 0.5
TrainerConfig.unroll_length = 4
TrainerConfig.num_iterations = 20
""",
    "sac.gin": """
include 'off_policy.gin'
Agent.rl_algorithm_cls = @SacAlgorithm
create_environment.env_name = 'Pendulum-v0'
create_environment.num_parallel_environments = 3
suite_gym.load.max_episode_steps = 10
WIDTHS = (9, 5)
ActorDistributionNetwork.input_tensor_spec = %spec
ActorDistributionNetwork.fc_layer_params = %WIDTHS
NormalProjectionNetwork.state_dependent_std = True
NormalProjectionNetwork.scale_distribution = True
NormalProjectionNetwork.std_transform = @clipped_exp
q/CriticNetwork.joint_fc_layer_params = (11,)
SacAlgorithm.critic_network_cls = @q/CriticNetwork
Adam.lr = 4e-4
slow/Adam.lr = 1e-4
Agent.optimizer = @Adam()
SacAlgorithm.actor_optimizer = @slow/Adam(name="actor")
SacAlgorithm.alpha_optimizer = @slow/AdamTF(lr=7e-3)
SacAlgorithm.initial_log_alpha = -1
SacAlgorithm.critic_loss_ctor = @TDLoss
SacAlgorithm.calculate_priority = 1
TDLoss.gamma = 0.97
OneStepTDLoss.gamma = 0.5
TrainerConfig.priority_replay = True
TrainerConfig.unroll_length = 2
TrainerConfig.mini_batch_length = 3
TrainerConfig.mini_batch_size = 4
TrainerConfig.initial_collect_steps = 12
TrainerConfig.replay_buffer_length = 50
""",
    "sac_discrete.gin": """
include 'off_policy.gin'
Agent.rl_algorithm_cls = @SacAlgorithm
Agent.optimizer = @Adam()
create_environment.num_parallel_environments = 4
QNetwork.fc_layer_params = (8,)
SacAlgorithm.target_update_period = 3
TrainerConfig.mini_batch_length = 2
TrainerConfig.unroll_length = 3
""",
    "dqn.gin": """
include 'sac_discrete.gin'
Agent.rl_algorithm_cls = @DqnAlgorithm
DqnAlgorithm.rollout_epsilon_greedy = @LinearScheduler('percent')
LinearScheduler.schedule = [(0, 1.0), (0.5, 0.05), (1, 0.05)]
""",
    "ddpg.gin": """
include 'off_policy.gin'
Agent.rl_algorithm_cls = @DdpgAlgorithm
create_environment.env_name = 'MountainCarContinuous-v0'
create_environment.num_parallel_environments = 4
suite_gym.load.max_episode_steps = 10
ActorNetwork.fc_layer_params = (5,)
DdpgAlgorithm.actor_optimizer = @Adam(lr=1e-4)
DdpgAlgorithm.critic_optimizer = @SGD(lr=0.01, gradient_clipping=0.01)
DdpgAlgorithm.rollout_random_action = 0.3
DdpgAlgorithm.action_l2 = 0.1
TrainerConfig.mini_batch_length = 2
TrainerConfig.unroll_length = 2
""",
    "her.gin": """
include 'ddpg.gin'
create_environment.env_load_fn = @suite_robotics.load
create_environment.env_name = 'FetchReach-v1'
suite_robotics.load.concat_desired_goal = False
ActorNetwork.preprocessing_combiner = @NestConcat()
TrainerConfig.data_transformer_ctor = [@HindsightExperienceTransformer, @ObservationNormalizer]
""",
    "atari.gin": """
import alf.environments.suite_gym
suite_gym.load.gym_env_wrappers = [@DMAtariPreprocessing]
TrainerConfig.data_transformer_ctor = [@FrameStacker, @ImageScaleTransformer, @RewardClipping]
ImageScaleTransformer.min = 0.0
""",
    "breakout.gin": """
include 'atari.gin'
create_environment.env_name = 'BreakoutNoFrameskip-v4'
create_environment.num_parallel_environments = 64
suite_gym.load.max_episode_steps = 4500
CONVOLUTIONS = ((32, 8, 4), (64, 4, 2), (64, 3, 1, 0))
ActorDistributionNetwork.conv_layer_params = %CONVOLUTIONS
ActorDistributionNetwork.fc_layer_params = (512,)
ValueNetwork.conv_layer_params = %CONVOLUTIONS
ValueNetwork.fc_layer_params = (512,)
ActorCriticLoss.use_gae = 1
ActorCriticLoss.td_loss_weight = 0.5
ActorCriticLoss.entropy_regularization = 0.01
Agent.optimizer = @Adam()
TrainerConfig.algorithm_ctor = @Agent
TrainerConfig.num_iterations = 0
TrainerConfig.num_env_steps = 5e6
TrainerConfig.summary_interval = 20
""",
}


def write_files(folder="."):
    Path(folder).mkdir(exist_ok=True)
    for name, text in FILES.items():
        Path(folder, name).write_text(text)
