"""What ALF's settings default to and mean, and what each becomes. The manual prints this too."""

from collections.abc import Mapping
from enum import Enum, auto
from typing import Any, NamedTuple

from alf_ddp.common.gin_tree import Reference
from alf_ddp.settings.alf import converters as v


class Kind(Enum):
    COPIED = auto()  # to `ours`, through `convert`
    WORKED_OUT = auto()  # by the translator, from several settings or from the environment
    CLOSE = auto()  # ours has no such setting, and does the same job a little otherwise
    IGNORED = auto()  # it does not change what is learned
    FIXED = auto()  # only the default can be had


class Setting(NamedTuple):
    """`ours` is a whole name, or an argument of the counterpart. `note` says how that differs."""

    kind: Kind
    default: Any = None
    convert: v.Convert = v.anything
    ours: str = ""
    note: str = ""


Settings = Mapping[str, Setting]


def _copied(default: Any, convert: v.Convert, ours: str, note: str = "") -> Setting:
    return Setting(Kind.COPIED, default, convert, ours, note)


def _read(default: Any, convert: v.Convert, ours: str = "", note: str = "") -> Setting:
    return Setting(Kind.WORKED_OUT, default, convert, ours, note)


def _part(default: str | None, *others: str, ours: str = "", note: str = "") -> Setting:
    """A class of ALF's, which has settings of its own here."""
    convert = v.one_of(*filter(None, (default, *others)))
    return _read(default and Reference(default), v.optional(convert), ours, note)


def _close(default: Any, note: str, convert: v.Convert = v.anything) -> Setting:
    return Setting(Kind.CLOSE, default, convert, note=note)


def _ignored(why: str, names: str, convert: v.Convert = v.anything) -> Settings:
    return dict.fromkeys(names.split(), Setting(Kind.IGNORED, None, convert, note=why))


def _fixed(default: Any, names: str, *the_same: Any) -> Settings:
    def plain(value: Any) -> Any:
        return value.name if isinstance(value, Reference) else None if value in ([], ()) else value

    def convert(value: Any) -> None:
        if plain(value) not in map(plain, (default, *the_same)):
            raise v.Lacking(f"It can only be {default!r} here.")

    return dict.fromkeys(names.split(), Setting(Kind.FIXED, default, convert))


def _for_each(settings: Settings, *names: str) -> dict[str, Settings]:
    return dict.fromkeys(names, settings)


EVERYWHERE = (
    "In every translation, the first weights are drawn in our way, and no step is spent between "
    "two episodes. So a curve is like ALF's, not equal to it."
)

_SUMMARIES = "only for ALF's summaries and checks"
_MACHINE = "only for how ALF uses the machine"
_GREEDY = "only for evaluation, which is greedy here"
_SAVING = "checkpoints hold everything here, and come every five minutes"
_REPORTS = "This changes only the reports."

_ANY: Settings = {
    **_ignored(_SUMMARIES, "name debug_summaries"),
    **_ignored(
        "the environment gives it",
        "input_tensor_spec observation_spec action_spec reward_spec",
        v.own_spec,
    ),
}

# Networks.

_ACTIVATION = v.named(
    {f"{name}{end}": name for name in ("relu", "tanh", "elu", "silu") for end in ("", "_")}
    | {"swish": "silu"}
)
_JOINED = "the parts of an input are always joined"
_CONCAT = v.optional(v.named({"NestConcat": None}))
_LAYERS: Settings = {
    "activation": _copied(Reference("torch.relu_"), _ACTIVATION, "activation"),
    **_fixed(None, "kernel_initializer"),
    **_fixed(False, "use_fc_bn use_fc_ln"),
    **_ignored(_MACHINE, "use_naive_parallel_network"),
}
_NETWORK: Settings = {
    "conv_layer_params": _copied(None, v.convolutions, "conv_layer_params"),
    "fc_layer_params": _copied(None, v.layers, "fc_layer_params"),
    **_ignored(_JOINED, "preprocessing_combiner", _CONCAT),
    **_fixed(None, "input_preprocessors"),
    **_LAYERS,
}
_CRITIC: Settings = {
    "observation_conv_layer_params": _copied(None, v.convolutions, "conv_layer_params"),
    "joint_fc_layer_params": _copied(None, v.layers, "fc_layer_params"),
    **_ignored(
        _JOINED, "observation_preprocessing_combiner action_preprocessing_combiner", _CONCAT
    ),
    **_fixed(None, "observation_fc_layer_params action_fc_layer_params"),
    **_fixed(None, "observation_input_processors action_input_processors"),
    **_LAYERS,
}
_ACTOR: Settings = {**_NETWORK, **_fixed(Reference("torch.tanh"), "squashing_func")}
_POLICY: Settings = {
    **_NETWORK,
    "discrete_projection_net_ctor": _part("CategoricalProjectionNetwork"),
    "continuous_projection_net_ctor": _part(
        "NormalProjectionNetwork", "StableNormalProjectionNetwork"
    ),
}
_SMALL_OUTPUT = "No effect. TrainerConfig.weight_init decides the last layer's initial weights."
_NORMAL: Settings = {
    "state_dependent_std": _copied(False, v.flag, "ActorDistributionNetwork.state_dependent_std"),
    "scale_distribution": _read(
        False,
        v.flag,
        note="Here SAC always takes its samples through tanh, and the others never do: they "
        "squash the mean, and clip a sample.",
    ),
    "squash_mean": _close(True, "The mean always stays in the box here."),
    "projection_output_init_gain": _close(0.3, _SMALL_OUTPUT),
    **_fixed(Reference("identity"), "activation"),
}


def _recurrent(settings: Settings, after: str) -> Settings:
    return {
        **settings,
        "lstm_hidden_size": _copied(100, v.one_cell, "lstm_hidden_size"),
        after: _copied(None, v.layers, "output_fc_layer_params"),
    }


_NETWORKS: dict[str, Settings] = {
    "ActorDistributionNetwork": _POLICY,
    "ActorDistributionRNNNetwork": _recurrent(_POLICY, "actor_fc_layer_params"),
    "ActorNetwork": _ACTOR,
    "ActorRNNNetwork": _recurrent(_ACTOR, "actor_fc_layer_params"),
    **_for_each(_NETWORK, "ValueNetwork", "QNetwork"),
    **_for_each(_recurrent(_NETWORK, "value_fc_layer_params"), "ValueRNNNetwork", "QRNNNetwork"),
    "CriticNetwork": _CRITIC,
    "CriticRNNNetwork": _recurrent(_CRITIC, "critic_fc_layer_params"),
    "CategoricalProjectionNetwork": {"logits_init_output_factor": _close(0.1, _SMALL_OUTPUT)},
    "NormalProjectionNetwork": {
        **_NORMAL,
        "std_bias_initializer_value": _read(
            0.0,
            v.logarithm,
            "ActorDistributionNetwork.initial_std",
            "The initial standard deviation is the same as in ALF. From there on, the translated "
            "run learns its logarithm.",
        ),
        "std_transform": _read(Reference("softplus"), v.one_of("softplus", "exp", "clipped_exp")),
    },
    "StableNormalProjectionNetwork": {
        **_NORMAL,
        "projection_output_init_gain": _close(1e-5, _SMALL_OUTPUT),
        "init_std": _copied(
            1.0,
            v.positive,
            "ActorDistributionNetwork.initial_std",
            "ALF learns 1 / std and mean / std, where std is the standard deviation. alf_ddp "
            "learns log(std) and the mean.",
        ),
        "inverse_std_transform": _close("softplus", "alf_ddp always uses the exponential."),
        **_fixed(0.0, "min_std"),
        **_fixed(None, "max_std"),
    },
    "clipped_exp": {
        "clip_value_min": _close(-20, "A deviation's logarithm is at least -20 here."),
        "clip_value_max": _close(2, "A deviation's logarithm is at most 2 here."),
    },
}

# Optimizers.

_SCHEDULED = v.number_or("LinearScheduler")
_OPTIMIZER: Settings = {
    "lr": _read(1e-3, _SCHEDULED, "lr"),
    "gradient_clipping": _copied(None, v.optional(v.positive), "gradient_clipping"),
    "clip_by_global_norm": _read(
        False,
        v.flag,
        "clip_by_global_norm",
        "With False, each tensor is clipped separately, as in ALF.",
    ),
}
_ADAM: Settings = {
    **_OPTIMIZER,
    "betas": _copied((0.9, 0.999), v.sequence, "betas"),
    "eps": _copied(1e-8, v.positive, "eps"),
    "weight_decay": _copied(0, v.number, "weight_decay"),
    **_fixed(False, "amsgrad"),
}
_OPTIMIZERS: dict[str, Settings] = {
    "Adam": _ADAM,
    "AdamTF": {
        **_ADAM,
        "eps": _copied(
            1e-7, v.positive, "eps", "AdamTF adds this before its bias correction, and Adam after."
        ),
    },
    "SGD": {
        **_OPTIMIZER,
        "momentum": _copied(0, v.number, "momentum"),
        **_fixed(0, "weight_decay dampening"),
        **_fixed(False, "nesterov"),
    },
    "LinearScheduler": {
        "progress_type": _read(
            "percent",
            v.text,
            "LinearSchedule.fraction",
            "ALF's schedule counts in this unit. The translator converts the schedule's last point "
            "into the share of the run after which the value stays constant.",
        ),
        "schedule": _read(
            None,
            v.sequence,
            "LinearSchedule.start",
            "It also sets the schedule's end. The schedule must be a single linear segment that "
            "starts at the beginning of the run. After that segment, the value stays constant.",
        ),
    },
}


def _optimizer(ours: str) -> Setting:
    return _part(None, "Adam", "AdamTF", "SGD", ours=ours)


# Algorithms.

_ERROR = _copied(
    Reference("element_wise_squared_loss"),
    v.named({"element_wise_squared_loss": None, "element_wise_huber_loss": 1.0}),
    "huber_delta",
)
_ON_POLICY_LOSS: Settings = {
    "gamma": _read(0.99, v.number, "gamma"),
    "td_lambda": _copied(0.95, v.number, "td_lambda"),
    "td_loss_weight": _copied(1.0, v.number, "td_loss_weight"),
    "entropy_regularization": _copied(None, v.optional(v.number, 0.0), "entropy_regularization"),
    "td_error_loss_fn": _ERROR,
    **_fixed(None, "advantage_clip"),
}
_TD_LOSS: Settings = {"gamma": _copied(0.99, v.number, "gamma"), "td_error_loss_fn": _ERROR}
_ALGORITHM: Settings = {
    **_ignored(_GREEDY, "epsilon_greedy"),
    **_fixed(None, "reward_weights checkpoint"),
}
_ACTOR_CRITIC: Settings = {
    "actor_network_ctor": _part("ActorDistributionNetwork", "ActorDistributionRNNNetwork"),
    "value_network_ctor": _part("ValueNetwork", "ValueRNNNetwork"),
    "loss_class": _part(
        None,
        "ActorCriticLoss",
        "PPOLoss",
        note="PPO always uses PPOLoss, even if the file names no loss class, and actor-critic "
        "uses ActorCriticLoss. Any other class is refused.",
    ),
    "optimizer": _optimizer("optimizer"),
    **_ALGORITHM,
}
_OFF_POLICY: Settings = {
    "critic_loss_ctor": _part("OneStepTDLoss", "TDLoss"),
    "target_update_tau": _copied(0.05, v.positive, "target_update_tau"),
    "target_update_period": _copied(1, v.count, "target_update_period"),
    "calculate_priority": _read(False, v.flag),
    **_ignored(_MACHINE, "use_parallel_network"),
    **_ALGORITHM,
}
_RL = "ActorCriticAlgorithm", "PPOAlgorithm", "SacAlgorithm", "DdpgAlgorithm", "DqnAlgorithm"
_Q_NETWORK = _part("QNetwork", "QRNNNetwork")

_ALGORITHMS: dict[str, Settings] = {
    "Agent": {
        "rl_algorithm_cls": _part(*_RL, ours="TrainerConfig.algorithm_ctor"),
        "optimizer": _optimizer("the optimizer of each part that has none"),
        **_fixed(None, "representation_learner_cls goal_generator intrinsic_reward_module"),
        **_fixed(None, "entropy_target_cls reward_weight_algorithm_cls"),
        **_fixed(False, "enforce_entropy_target"),
        **_fixed(1.0, "extrinsic_reward_coef intrinsic_reward_coef"),
    },
    **_for_each(_ACTOR_CRITIC, "ActorCriticAlgorithm", "PPOAlgorithm"),
    "ActorCriticLoss": {
        **_ON_POLICY_LOSS,
        "use_gae": _copied(False, v.flag, "use_gae"),
        "use_td_lambda_return": _read(True, v.flag, "use_td_lambda_return"),
        "normalize_advantages": _copied(False, v.flag, "normalize_advantages"),
    },
    "PPOLoss": {
        **_ON_POLICY_LOSS,
        "importance_ratio_clipping": _copied(0.2, v.number, "importance_ratio_clipping"),
        "normalize_advantages": _read(
            True,
            v.flag,
            "normalize_advantages",
            "ALF normalizes each minibatch, and ours the whole unroll.",
        ),
        **_fixed(0.0, "log_prob_clipping"),
        **_ignored(_SUMMARIES, "check_numerics"),
    },
    "SacAlgorithm": {
        "actor_network_cls": _part(
            "ActorDistributionNetwork",
            "ActorDistributionRNNNetwork",
            ours="actor_network_ctor",
            note="For discrete actions ALF has no actor: its policy is the softmax of Q / alpha.",
        ),
        "critic_network_cls": _part("CriticNetwork", "CriticRNNNetwork"),
        "q_network_cls": _Q_NETWORK,
        "target_entropy": _read(
            None,
            v.optional(v.number_or("calc_default_target_entropy")),
            "target_entropy",
        ),
        "initial_log_alpha": _copied(0.0, v.exponential, "initial_alpha"),
        "use_entropy_reward": _copied(True, v.flag, "use_entropy_reward"),
        **{f"{x}_optimizer": _optimizer(f"{x}_optimizer") for x in ("actor", "critic", "alpha")},
        "reproduce_locomotion": _close(
            False, "No effect. During initial_collect_steps, alf_ddp always acts at random."
        ),
        **_fixed(2, "num_critic_replicas"),
        **_fixed(None, "prior_actor_ctor max_log_alpha"),
        **_fixed(None, "dqda_clipping", 0),
        **_fixed(False, "normalize_entropy_reward"),
        **_OFF_POLICY,
    },
    "calc_default_target_entropy": {
        "min_prob": _read(
            0.1,
            v.probability,
            "SacAlgorithm.target_entropy",
            "The value is the one that ALF would compute for this environment's actions.",
        )
    },
    "DdpgAlgorithm": {
        "actor_network_ctor": _part("ActorNetwork", "ActorRNNNetwork"),
        "critic_network_ctor": _part("CriticNetwork", "CriticRNNNetwork"),
        "num_critic_replicas": _read(
            1,
            v.count,
            "num_critics",
            "With several critics, ALF trains the actor on their minimum, and alf_ddp on the first "
            "critic.",
        ),
        "ou_stddev": _copied(0.2, v.number, "exploration_noise"),
        "ou_damping": _copied(
            0.15, v.number, "exploration_damping", "Here the noise restarts with each episode."
        ),
        "rollout_random_action": _copied(0.0, v.number, "random_action_probability"),
        "action_l2": _copied(0, v.number, "action_l2"),
        **{f"{x}_optimizer": _optimizer(f"{x}_optimizer") for x in ("actor", "critic")},
        **_fixed(None, "dqda_clipping", 0),
        **_OFF_POLICY,
    },
    "DqnAlgorithm": {
        "q_network_cls": _Q_NETWORK,
        "q_optimizer": _optimizer("optimizer"),
        "rollout_epsilon_greedy": _read(0.1, _SCHEDULED, "epsilon_greedy"),
        "num_critic_replicas": _read(
            2,
            lambda value: v.count(value) > 1,
            "double_q",
            "Against overestimation, ALF takes the smallest of several Q networks. alf_ddp has "
            "one, and uses double Q-learning instead.",
        ),
        **_OFF_POLICY,
    },
    "OneStepTDLoss": {**_TD_LOSS, **_fixed(False, "normalize_target")},
    "TDLoss": {
        **_TD_LOSS,
        "td_lambda": _copied(0.95, v.number, "td_lambda"),
        **_fixed(False, "normalize_target"),
    },
}

# Environments, and what is done to their data.

_LOAD: Settings = {
    "max_episode_steps": _read(None, v.optional(v.whole), "create_environment.env_kwargs"),
    "gym_env_wrappers": _read((), v.some_of("DMAtariPreprocessing", "FrameStack")),
    **_fixed(1.0, "discount"),
    **_fixed((), "alf_env_wrappers"),
    **_ignored(_MACHINE, "image_channel_first wrap_with_process"),
}
_STACK: Settings = {
    "stack_size": _read(4, v.count, "FrameStackObservation.stack_size"),
    **_fixed(None, "fields"),
    **_ignored("the networks take stacked frames as channels", "stack_axis channel_order"),
}
_PIXELS = "Pixels always go from 0 to 1 here."
_PLAIN_STATISTICS = "alf_ddp uses the plain mean and variance of all steps so far."
_STATISTICS = f"No effect. {_PLAIN_STATISTICS}"
_ANY_MODE = "ALF's normalizer turns normalization on here, whatever its mode."
_HINDSIGHT: Settings = {
    "her_proportion": _copied(
        0.8,
        v.number,
        "TrainerConfig.her_proportion",
        "ALF rewards a relabelled step if it is within a distance of 0.05 from the goal. alf_ddp "
        "calls the environment's compute_reward instead. Goals are relabelled before they are "
        "normalized.",
    ),
    **_fixed(Reference("l2_dist_close_reward_fn"), "reward_fn"),
    **{
        f"{goal}_field": _fixed(f"observation.{goal}", goal, f"time_step.observation.{goal}")[goal]
        for goal in ("achieved_goal", "desired_goal")
    },
}

_ENVIRONMENTS: dict[str, Settings] = {
    "create_environment": {
        "env_name": _read(
            "CartPole-v0",
            v.text,
            "env_name",
            "If Gymnasium has retired ALF's version, the nearest is used, and scores may differ.",
        ),
        "num_parallel_environments": _read(30, v.count, "num_parallel_environments"),
        "nonparallel": _read(False, v.flag, "num_parallel_environments"),
        "env_load_fn": _part("suite_gym.load", "suite_robotics.load"),
        **_fixed((), "batched_wrappers"),
        **_fixed(1, "batch_size_per_env", None),
        **_ignored(_MACHINE, "flatten start_serially num_spare_envs"),
        **_ignored("TrainerConfig.random_seed seeds the environments too", "seed"),
    },
    "suite_gym.load": _LOAD,
    "suite_robotics.load": {
        **_LOAD,
        "concat_desired_goal": _read(
            True,
            v.flag,
            "FilterObservation.filter_keys",
            "ALF joins the observation and the desired goal into one vector. In alf_ddp, the "
            "networks join them.",
        ),
        **_fixed(False, "sparse_reward"),
        **_ignored(_SUMMARIES, "use_success_wrapper"),
    },
    "suite_gym.wrap_env": {
        "clip_action": _close(True, "An action outside the box is always clipped here."),
        **_fixed(True, "normalize_action"),
    },
    "DMAtariPreprocessing": {
        "frame_skip": _read(
            4,
            v.count,
            "create_environment.env_kwargs",
            "The rest of the preprocessing differs a little. ALF presses FIRE after each lost "
            "life. At an episode's start, ALF fills the frame stack with copies of the first "
            "frame, and alf_ddp with black frames. If the file sets no max_episode_steps, "
            "alf_ddp cuts a game at 108,000 frames.",
        ),
        "noop_max": _read(30, v.whole, "create_environment.env_kwargs"),
        "screen_size": _read(84, v.count, "create_environment.env_kwargs"),
        **_fixed(True, "gray_scale"),
    },
    **_for_each(_STACK, "FrameStacker", "FrameStack"),
    "ImageScaleTransformer": {
        "min": _read(-1.0, v.number, note=_PIXELS),
        "max": _read(1.0, v.number, note=_PIXELS),
        **_fixed(None, "fields"),
    },
    "ObservationNormalizer": {
        "clipping": _read(0.0, v.number, "TrainerConfig.normalized_observation_clip"),
        "mode": _read(
            "adaptive",
            v.text,
            "TrainerConfig.normalize_observations",
            f"{_ANY_MODE} ALF's statistics favour recent minibatches. {_PLAIN_STATISTICS}",
        ),
        "speed": _close(8.0, _STATISTICS),
        "window_size": _close(10000, _STATISTICS),
        "update_rate": _close(1e-4, _STATISTICS),
        "update_mode": _close("replay", _STATISTICS),
        **_fixed(True, "zero_mean"),
        **_fixed(None, "fields"),
    },
    "RewardNormalizer": {
        "update_mode": _read(
            "replay",
            v.text,
            "TrainerConfig.normalize_rewards",
            f"{_ANY_MODE} ALF gives rewards a mean of 0 and a deviation of 1. alf_ddp keeps their "
            "sign, and gives the discounted return a deviation of 1.",
        ),
        "clip_value": _close(-1.0, "Normalized rewards are clipped at 10 here."),
        **_fixed(None, "normalizer"),
        **_fixed(0, "update_max_calls"),
    },
    "RewardClipping": {"minmax": _read((-1, 1), v.symmetric, "create_environment.reward_clip")},
    "RewardScaling": {"scale": _read(1.0, v.positive, "create_environment.reward_scale")},
    **_for_each(_HINDSIGHT, "HindsightExperienceTransformer", "hindsight_relabel_fn"),
    "l2_dist_close_reward_fn": _fixed(0.05, "threshold"),
}

# The trainer.

_TRANSFORMERS = v.some_of(
    *("FrameStacker", "ImageScaleTransformer", "ObservationNormalizer", "RewardNormalizer"),
    *("RewardClipping", "RewardScaling", "HindsightExperienceTransformer"),
)
_TRAINER: dict[str, Settings] = {
    "TrainerConfig": {
        "algorithm_ctor": _part(None, "Agent", *_RL, ours="algorithm_ctor"),
        "data_transformer_ctor": _read(None, _TRANSFORMERS),
        "random_seed": _read(
            None,
            v.optional(v.whole),
            "random_seed",
            "If the file gives no seed, ALF draws one, but the translation uses a fixed one, so "
            "that two runs can be compared.",
        ),
        "num_iterations": _read(1000, v.whole, "num_iterations"),
        "num_env_steps": _read(
            0,
            v.whole,
            "num_env_steps",
            "If both limits are set, the run ends at num_iterations. PPO, SAC, DDPG and DQN are "
            "refused if they would reach num_env_steps first.",
        ),
        "unroll_length": _read(
            8,
            v.count,
            "unroll_length",
            "In on-policy training, ALF uses an unroll's last step only as a bootstrap value. "
            "alf_ddp also computes a loss for that step.",
        ),
        "mini_batch_size": _read(
            None,
            v.optional(v.count),
            "mini_batch_size",
            "None means the number of parallel environments.",
        ),
        "mini_batch_length": _read(
            None,
            v.optional(v.count),
            "mini_batch_length",
            "With replay, ALF counts time steps and alf_ddp counts transitions, so 2 becomes 1. "
            "ALF's actor also learns from the extra time step. None means the unroll_length.",
        ),
        "num_updates_per_train_iter": _read(
            4, v.count, "num_updates_per_train_iter", "For PPO these are epochs, as in ALF."
        ),
        "replay_buffer_length": _read(
            1024,
            v.count,
            "replay_buffer_length",
            "In ALF this is the length for each environment, and in alf_ddp it is the total.",
        ),
        "initial_collect_steps": _read(
            0,
            v.whole,
            "initial_collect_steps",
            "ALF acts with its untrained policy until then, and ours uniformly at random.",
        ),
        "whole_replay_buffer_training": _read(True, v.flag),
        "clear_replay_buffer": _read(True, v.flag),
        "use_rollout_state": _read(
            False, v.flag, note="A sequence always starts from its stored state here, not from 0."
        ),
        "priority_replay": _read(
            False,
            v.flag,
            "priority_replay",
            "ALF draws by priority only if the algorithm has calculate_priority = True. Its "
            "importance weights can exceed 1; ours are divided by their largest.",
        ),
        "priority_replay_alpha": _read(0.7, v.number, "priority_replay_alpha"),
        "priority_replay_beta": _read(0.4, _SCHEDULED, "priority_replay_beta"),
        "priority_replay_eps": _read(1e-6, v.positive, "priority_replay_eps"),
        "evaluate": _copied(False, v.flag, "evaluate"),
        "eval_interval": _read(10, v.count, "eval_interval"),
        "num_evals": _read(None, v.optional(v.count), "eval_interval"),
        "num_eval_episodes": _read(10, v.count, "num_eval_episodes"),
        "summary_interval": _read(50, v.count, "summary_interval", _REPORTS),
        "num_summaries": _read(None, v.optional(v.count), "summary_interval", _REPORTS),
        "summarize_grads_and_vars": _read(False, v.flag, "summarize_grads_and_vars", _REPORTS),
        **_fixed("rl", "ml_type"),
        **_fixed(False, "unroll_with_grad async_unroll enable_amp"),
        **_fixed(None, "offline_buffer_dir"),
        **_ignored(_GREEDY, "epsilon_greedy"),
        **_ignored(_SAVING, "num_checkpoints confirm_checkpoint_upon_crash load_checkpoint_strict"),
        **_ignored("a run that evaluates keeps its best model", "save_checkpoint_for_best_eval"),
        **_ignored("give the folder as --root_dir", "root_dir"),
        **_fixed(True, "mask_out_loss_for_last_step"),
        **_ignored(
            _SUMMARIES,
            "summarize_first_interval summarize_action_distributions summarize_output "
            "summarize_gradient_noise_scale summaries_flush_secs summary_max_queue "
            "update_counter_every_mini_batch metric_min_buffer_size profiling code_snapshots "
            "ddp_paras_check_interval eval_uncertainty",
        ),
        **_ignored(
            _MACHINE,
            "temporally_independent_train_step async_eval num_eval_environments empty_cache "
            "no_thread_env_for_conf sync_progress_to_envs use_root_inputs_for_after_train_iter",
        ),
    },
    "ReplayBuffer": {
        "postprocess_exp_fn": _part(None, "hindsight_relabel_fn"),
        "initial_priority": _close(1.0, "A new step gets the largest priority so far here."),
        **_fixed(0.0, "recent_data_ratio"),
        **_ignored(_SAVING, "enable_checkpoint"),
        **_ignored(_MACHINE, "keep_episodic_info device allow_multiprocess"),
        **_ignored("it serves only features that are off", "recent_data_steps gamma"),
    },
    **_for_each(
        _ignored(_SUMMARIES, "with_histogram"), "summarize_gradients", "summarize_variables"
    ),
    "estimated_entropy": _ignored(_SUMMARIES, "check_numerics"),
    "EncodingNetwork": {
        **_fixed(None, "conv_layer_params fc_layer_params"),
        **_fixed(Reference("torch.relu_"), "activation", Reference("relu")),
    },
}

TABLE: Mapping[str, Settings] = _TRAINER | _ENVIRONMENTS | _ALGORITHMS | _NETWORKS | _OPTIMIZERS

# ALF's networks are built of it, so its settings count though no file names it.
USED_WITHIN = ("EncodingNetwork",)

# Settings of a base class that reach its subclass in ALF.
INHERITED: Mapping[str, tuple[str, tuple[str, ...]]] = {
    "PPOAlgorithm": ("ActorCriticAlgorithm", (*_ACTOR_CRITIC, *_ANY)),
    "DqnAlgorithm": (
        "SacAlgorithm",
        ("target_update_tau", "target_update_period", "calculate_priority"),
    ),
    "OneStepTDLoss": ("TDLoss", ("normalize_target",)),
}

# What earlier versions of ALF called a setting.
FORMER_NAMES: Mapping[str, tuple[str, ...]] = {
    "num_updates_per_train_iter": ("num_updates_per_train_step",),
    "loss_class": ("loss",),
    "critic_loss_ctor": ("critic_loss",),
    **{
        f"{part}_network_{end}": (f"{part}_network",)
        for part in ("actor", "value", "critic", "q")
        for end in ("ctor", "cls")
    },
}

# Arguments that are often given without their names.
POSITIONS = {("LinearScheduler", "0"): "progress_type", ("LinearScheduler", "1"): "schedule"}


def settings_of(owner: str) -> Settings:
    """Empty for what is not in the table."""
    return {**_ANY, **TABLE[owner]} if owner in TABLE else {}


def as_markdown() -> str:
    """A row for each setting; one for all that are alike but for their names or their owners."""
    owners: dict[tuple[str, Setting], list[str]] = {}
    for owner, settings in {"Any": _ANY, **TABLE}.items():
        for argument, setting in settings.items():
            plain = setting._replace(convert=v.anything, default=repr(setting.default))
            owners.setdefault((argument, plain), []).append(owner)
    rows: dict[tuple[str, Setting], list[str]] = {}
    for (argument, setting), names in owners.items():
        rows.setdefault((", ".join(names), setting), []).append(f"`{argument}`")
    lines = ["| Of | Setting | ALF's default | Here |", "|---|---|---|---|"]
    for (of, setting), arguments in rows.items():
        default = "" if setting.kind is Kind.IGNORED else f"`{setting.default}`"
        lines.append(f"| {of} | {', '.join(arguments)} | {default} | {_fate(setting)} |")
    return "\n".join(lines)


def _fate(setting: Setting) -> str:
    if setting.kind is Kind.IGNORED:
        return f"Ignored: {setting.note}."
    if setting.kind is Kind.FIXED:
        return "Only the default."
    ours = setting.ours if " " in setting.ours else f"`{setting.ours}`"
    return f"{f'Sets {ours}. ' if setting.ours else ''}{setting.note}".strip() or "Followed."
