"""The settings of the training loop."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

from alf_ddp.algorithms import Algorithm, RewardBonus
from alf_ddp.common.validation import (
    Count,
    CountOrZero,
    Positive,
    check_constructor,
    check_fields,
    integers,
)
from alf_ddp.engine.settings import EngineSettings
from alf_ddp.environments import EnvironmentRecipe
from alf_ddp.errors import MOST_EPISODES, InputError
from alf_ddp.networks.observation_format import check_setting
from alf_ddp.training.callbacks.callback import Callback, check_callbacks

AlgorithmCtor = Callable[..., Algorithm] | Mapping[str, Callable[..., Algorithm]]


def _check_algorithm_ctor(name: str, value: object) -> None:
    for ctor in value.values() if isinstance(value, Mapping) and value else [value]:
        check_constructor(name, ctor)


@dataclass(frozen=True, kw_only=True)
class TrainerConfig(EngineSettings):
    """The settings of training. Together with the environment, they define a run.

    No setting depends on the number of workers: every size is a total for the whole run.

    For the settings of minibatches and replay, None means the algorithm's default. Giving such a
    setting to an algorithm that does not use it is an error.

    Args:
        algorithm_ctor: a class or function that makes the algorithm from an observation space and
            an action space. With groups of agents, it is called once for each group. It can also be
            a dict with a constructor for each group.
        unroll_length: the number of steps that each slot takes in an iteration.
        num_iterations: the run ends after this many iterations. 0 means no limit.
        num_env_steps: the run ends with the iteration that reaches this many environment steps. 0
            means no limit.
        schedule_env_steps: the number of environment steps at which schedules reach their end. With
            0, they end at the run's limit.
        reward_bonus: a class or function that makes a `RewardBonus` from the observation space,
            such as `RandomNetworkDistillation`. The algorithm learns from the rewards plus that
            bonus.
        callbacks: the `Callback` objects that run between iterations, in this order.
        random_seed: the seed of the run. With None, a seed is drawn and saved in the run folder.
        dtype: the floating-point type of the algorithm, either 'float32' or 'float64'.
        weight_init: how the bundled networks are initialized. 'torch' keeps the default of
            `nn.Linear`, and 'he' gives larger weights. None means 'torch' for an off-policy
            algorithm with `Box` actions, and 'he' otherwise.
        summary_interval: the number of iterations between two summaries of the metrics.
        summarize_grads_and_vars: whether to add histograms of parameters and gradients to
            TensorBoard.
        summarize_noise_scale: whether to report the gradient noise scale, measured in steps.
        normalize_observations: whether to standardize the floating-point parts of observations by
            their running mean and standard deviation.
        normalized_observation_clip: normalized observations are clipped to plus or minus this
            value. None turns the clipping off.
        normalize_rewards: whether to divide rewards by the running standard deviation of the
            discounted return.
        normalized_reward_clip: normalized rewards are clipped to plus or minus this value. None
            turns the clipping off.
        observation_format: tells the bundled networks how to read an observation whose shape or
            dtype would mislead them. For the values, give 'pixels' (divided by 255) or 'raw'. For
            the layout, give 'flat' or axes such as 'HWC'. A dict sets the format of each part, as
            in `{'camera': 'HWC pixels'}`.
        evaluate: whether to evaluate the greedy policy, every `eval_interval` iterations and at the
            end of the run. Each evaluation plays `num_eval_episodes` episodes.
        eval_environment: the environment to evaluate on, as a result of `create_environment`. With
            None, evaluation uses new copies of the training environment.
        best_metric: the evaluation metric by which the best model is chosen. None means the return
            that the run learns to maximize, which has the rewards as your wrappers give them.
        checkpoint_interval: the number of iterations between two checkpoints. With 0, a checkpoint
            is saved every five minutes.
        num_checkpoints: the number of recent checkpoints to keep.
        partition_optimizer: whether to divide the optimizers' state among the workers.
        reduce_scatter_gradients: whether each worker receives only the gradients for its part of
            the optimizers' state. This needs `partition_optimizer`.
        exact_blocks: the number of blocks into which the slots are cut. The run then gives the same
            bits on any number of workers from 1 up to this one. None lets the run choose, and 0
            makes one block for each worker.
        max_unrolls_per_update: lets an on-policy algorithm's batch grow to this many unrolls, when
            a larger batch makes training more efficient.
        batch_sizes_from: the folder of an earlier run. This run then repeats that run's batch
            sizes, instead of choosing them from its own timings. This needs
            `max_unrolls_per_update`.
        record_steps: whether the steps of `@recordable` classes are recorded, and then replayed
            without Python.
        native: whether recordings and large matrix products run as C code on the CPU. That code
            rounds differently from torch. None means True for a new run, and keeps a resumed run as
            it was.
        cuda_graphs: whether each recording is launched as a CUDA graph on a GPU. This does not
            change any result.
        tf32: whether matrix products, convolutions and recurrent layers on a GPU may round their
            inputs to TF32, which has about three decimal digits. None leaves torch's own settings
            as they are.
        compile: whether to run the recorded steps through `torch.compile`. If the steps are not
            recorded, the networks are compiled instead.
        bfloat16: whether the convolutions and dense layers of the bundled networks compute in
            bfloat16.
        mini_batch_size: the number of sequences in a minibatch.
        mini_batch_length: the number of consecutive steps in each sequence of a minibatch.
        num_updates_per_train_iter: for an off-policy algorithm, the number of minibatches in each
            iteration. For PPO, the number of epochs over each unroll.
        shuffle_each_epoch: if False, all epochs over an unroll use the same minibatches.
        replay_buffer_length: the number of steps that the replay buffer holds.
        initial_collect_steps: the number of steps with random actions, before learning from replay
            starts.
        burn_in_length: the number of extra steps before each sequence from replay. They only
            refresh the stored recurrent state, and are not learned from.
        priority_replay: whether to use prioritized replay. A step is then sampled with a
            probability proportional to `(priority + priority_replay_eps) ** priority_replay_alpha`.
        priority_replay_beta: how far importance weights correct the bias of prioritized replay,
            from 0 (not at all) to 1 (fully). It is a number or a schedule.
        her_proportion: for hindsight experience replay, the fraction of sampled sequences whose
            goal is replaced by a goal that was reached later.
        demonstrations: the id or the folder of a Minari data set, which is loaded into the replay
            buffer before training.
        opponent_pool_size: in a PettingZoo game, the number of past versions of the policy to keep
            as opponents. With 0, the current policy plays all agents.
        opponent_pool_interval: the number of iterations between two additions to that pool.
        opponent_pool_share: the fraction of games that are played against a past version.
    """

    algorithm_ctor: Annotated[AlgorithmCtor, _check_algorithm_ctor] | None = None
    reward_bonus: Annotated[Callable[..., RewardBonus], check_constructor] | None = None
    num_iterations: CountOrZero = 0
    num_env_steps: CountOrZero = 0
    schedule_env_steps: CountOrZero = 0
    callbacks: Sequence[Callback] = ()
    random_seed: CountOrZero | None = 0
    dtype: Literal["float32", "float64"] = "float32"
    weight_init: Literal["he", "torch"] | None = None
    summary_interval: Count = 50
    normalize_observations: bool = False
    normalized_observation_clip: Positive | None = 10
    normalize_rewards: bool = False
    normalized_reward_clip: Positive | None = 10
    observation_format: str | Mapping[str, str] | None = None
    evaluate: bool = False
    eval_interval: Count = 100
    num_eval_episodes: Annotated[int, integers(1, MOST_EPISODES)] = 10
    eval_environment: EnvironmentRecipe | None = None
    best_metric: str | None = None
    checkpoint_interval: CountOrZero = 0
    num_checkpoints: Count = 2

    def __post_init__(self) -> None:
        if self.algorithm_ctor is None:
            raise InputError(
                "No algorithm is chosen. Set TrainerConfig.algorithm_ctor, "
                "for example to @ActorCriticAlgorithm."
            )
        check_fields(self, TrainerConfig, owner="TrainerConfig")
        self._check_evaluation()
        check_setting(self.observation_format)
        check_callbacks(self.callbacks)
        object.__setattr__(self, "callbacks", tuple(self.callbacks))
        if self.reduce_scatter_gradients and not self.partition_optimizer:
            raise InputError(
                "TrainerConfig.reduce_scatter_gradients needs TrainerConfig.partition_optimizer. "
                "Set both to True, or neither."
            )
        if self.reduce_scatter_gradients and (
            self.summarize_noise_scale or self.max_unrolls_per_update > 1
        ):
            raise InputError(
                "The noise scale needs whole gradients, which no worker has with "
                "TrainerConfig.reduce_scatter_gradients. Set that to False, or do without "
                "summarize_noise_scale and max_unrolls_per_update, which measure the noise scale."
            )
        if self.bfloat16 and self.dtype != "float32":
            raise InputError("TrainerConfig.bfloat16 needs TrainerConfig.dtype = 'float32'.")
        if self.batch_sizes_from is not None and self.max_unrolls_per_update == 1:
            raise InputError(
                "TrainerConfig.batch_sizes_from needs TrainerConfig.max_unrolls_per_update. Set "
                "max_unrolls_per_update to the value that the other run had."
            )

    def _check_evaluation(self) -> None:
        if not isinstance(self.eval_environment, EnvironmentRecipe | None):
            raise InputError(
                "TrainerConfig.eval_environment must be a result of create_environment (in gin: "
                "@eval/create_environment(), with parentheses), or None."
            )
        metric = self.best_metric
        if metric is not None and not (isinstance(metric, str) and metric.startswith("eval/")):
            raise InputError(
                f"TrainerConfig.best_metric is {metric!r}; it must name a metric of evaluation, "
                "such as 'eval/average_return' or 'eval/info/is_success'."
            )
