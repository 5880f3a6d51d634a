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
    """With the environment, this defines a run. Nothing here depends on the number of workers.

    Args:
        algorithm_ctor: makes the algorithm from an observation space and an action space. With
            groups of agents it is called for each group, or it is a dict with one for each.
        unroll_length: the steps that each slot takes in an iteration.
        num_iterations: end after this many iterations; 0 for no limit.
        num_env_steps: end with the iteration that reaches this many steps; 0 for no limit.
        schedule_env_steps: the steps at which schedules end; 0 for the run's limit.
        reward_bonus: makes a `RewardBonus` from the observation space, as the class
            `RandomNetworkDistillation` does. The algorithm learns from the rewards plus that bonus.
        callbacks: code that runs between iterations, in this order.
        random_seed: None draws one, which the run folder records.
        dtype: 'float32' or 'float64'.
        weight_init: the bundled networks' first weights: 'torch' for those of `nn.Linear`, or
            'he' for larger ones. None is 'torch' for an off-policy algorithm with `Box` actions,
            and otherwise 'he'.
        summary_interval: the iterations between two summaries.
        summarize_grads_and_vars: add histograms of parameters and gradients to TensorBoard.
        summarize_noise_scale: report the gradient noise scale, in steps.
        normalize_observations: standardize their floating-point parts by running statistics.
        normalized_observation_clip: those are then clipped to this, either way; None for never.
        normalize_rewards: divide them by the running deviation of the discounted return.
        normalized_reward_clip: those are then clipped to this, either way; None for never.
        observation_format: how the bundled networks read observations, where their shapes and
            types mislead: 'pixels' or 'raw', and 'flat' or axes such as 'HWC'; or that by key.
        evaluate: play `num_eval_episodes` greedily every `eval_interval` iterations, and last.
        eval_environment: a result of `create_environment` to evaluate on; None for training's.
        best_metric: the metric of evaluation by which the best model is chosen. None is the return
            that the run learns to raise: with the rewards as your wrappers give them.
        checkpoint_interval: the iterations between two checkpoints; 0 for every five minutes.
        num_checkpoints: how many of the latest are kept.
        partition_optimizer: divide the optimizers' state among the workers.
        reduce_scatter_gradients: with that, send each worker only the gradients that it needs.
        exact_blocks: cut the slots into this many blocks, so that from 1 to as many workers give
            the same bits. None lets the run choose, and 0 is one block for each worker.
        max_unrolls_per_update: on-policy batches may grow to this many unrolls, where that pays.
        batch_sizes_from: with that, a run's folder whose choices to take in place of timing.
        record_steps: run `@recordable` classes' steps from recordings, which skip Python.
        native: on the CPU, run recordings and large products as C code, which rounds otherwise.
            None is on for a new run, and keeps a resumed one as it was.
        cuda_graphs: on a GPU, launch each recording as a CUDA graph. That changes no bit.
        tf32: on a GPU, whether products, convolutions and recurrent layers may round their factors
            to TF32's three digits. None leaves torch's own switches as they are.
        compile: run the steps, or else the networks, through `torch.compile`.
        bfloat16: the bundled networks' convolutions and dense layers compute in bfloat16.
        mini_batch_size: the sequences in a minibatch.
        mini_batch_length: the consecutive steps in each.
        num_updates_per_train_iter: minibatches from replay in an iteration; for PPO, epochs.
        shuffle_each_epoch: if False, all epochs of an unroll have the same minibatches.
        replay_buffer_length: the steps that replay holds.
        initial_collect_steps: steps with random actions, before learning from replay starts.
        burn_in_length: the steps before each sequence from replay that only renew its stored state.
        priority_replay: draw with a chance that follows `(priority + eps) ** alpha`.
        priority_replay_beta: how far importance weights undo that, 0 to 1: a number or a schedule.
        her_proportion: the share of sequences from replay that get a goal which was reached later.
        demonstrations: the id or the folder of a Minari data set, with which replay starts.
        opponent_pool_size: in a game of PettingZoo, keep this many past versions of the policy as
            opponents. With 0, the current policy plays all agents.
        opponent_pool_interval: the iterations between two versions that join the pool.
        opponent_pool_share: the share of the games that are played against a past version.

    For minibatches and replay, None is the algorithm's default, and what it never reads is refused.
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
                "TrainerConfig.reduce_scatter_gradients. Set that to False."
            )
        if self.bfloat16 and self.dtype != "float32":
            raise InputError("TrainerConfig.bfloat16 needs TrainerConfig.dtype = 'float32'.")
        if self.batch_sizes_from is not None and self.max_unrolls_per_update == 1:
            raise InputError(
                "TrainerConfig.batch_sizes_from needs TrainerConfig.max_unrolls_per_update. "
                "Set that as the other run had it."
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
