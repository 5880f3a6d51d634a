"""The settings of the training loop."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from alf_ddp.algorithms import Algorithm
from alf_ddp.environments import EnvironmentRecipe
from alf_ddp.errors import (
    MOST_EPISODES,
    InputError,
    check_constructor,
    check_flag,
    check_integer,
    check_number,
    check_positive,
)
from alf_ddp.networks.layers import WEIGHT_INITS
from alf_ddp.networks.observation_format import check_setting
from alf_ddp.optim.schedules import Schedule, check_schedule
from alf_ddp.training.callback import Callback, check_callbacks

# Each with its least value, and its limit.
_COUNTS = {
    "unroll_length": (1, 10**6),
    "num_iterations": (0, math.inf),
    "num_env_steps": (0, math.inf),
    "schedule_env_steps": (0, math.inf),
    "summary_interval": (1, math.inf),
    "eval_interval": (1, math.inf),
    "num_eval_episodes": (1, MOST_EPISODES),
    "checkpoint_interval": (0, math.inf),
    "num_checkpoints": (1, math.inf),
    "exact_blocks": (0, 10**4),
    "max_unrolls_per_update": (1, 10**5),
    "mini_batch_size": (1, 10**9),
    "mini_batch_length": (1, 10**6),
    "num_updates_per_train_iter": (1, 10**6),
    "replay_buffer_length": (1, math.inf),  # memory is its limit
    "initial_collect_steps": (0, math.inf),
    "burn_in_length": (0, 10**6),
}
_FLAGS = (
    "summarize_grads_and_vars",
    "summarize_noise_scale",
    "normalize_observations",
    "normalize_rewards",
    "evaluate",
    "partition_optimizer",
    "reduce_scatter_gradients",
    "record_steps",
    "compile",
    "bfloat16",
    "priority_replay",
)


@dataclass(frozen=True, kw_only=True)
class TrainerConfig:
    """With the environment, this defines a run. Nothing here depends on the number of workers.

    Args:
        algorithm_ctor: makes the algorithm from an observation space and an action space.
        unroll_length: the steps that each slot takes in an iteration.
        num_iterations: end after this many iterations; 0 for no limit.
        num_env_steps: end with the iteration that reaches this many steps; 0 for no limit.
        schedule_env_steps: the steps at which schedules end; 0 for the run's limit.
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
            the same bits; 0 for off.
        max_unrolls_per_update: on-policy batches may grow to this many unrolls, where that pays.
        batch_sizes_from: with that, a run's folder whose choices to take in place of timing.
        record_steps: run `@recordable` classes' steps from recordings, which give the same bits.
        native: on the CPU, run recordings and large products as C code, which rounds otherwise.
            None is on for a new run, and keeps a resumed one as it was.
        compile: run the steps, or else the networks, through `torch.compile`.
        bfloat16: the bundled networks' convolutions and dense layers compute in bfloat16.
        mini_batch_size: the sequences in a minibatch.
        mini_batch_length: the consecutive steps in each.
        num_updates_per_train_iter: minibatches from replay in an iteration; for PPO, epochs.
        replay_buffer_length: the steps that replay holds.
        initial_collect_steps: steps with random actions, before learning from replay starts.
        burn_in_length: the steps before each sequence from replay that only renew its stored state.
        priority_replay: draw with a chance that follows `(priority + eps) ** alpha`.
        priority_replay_beta: how far importance weights undo that, 0 to 1: a number or a schedule.
        her_proportion: the share of sequences from replay that get a goal which was reached later.
        demonstrations: the id or the folder of a Minari data set, with which replay starts.

    From `mini_batch_size` on, None is the algorithm's default, and what it never reads is refused.
    """

    algorithm_ctor: Callable[..., Algorithm] | None = None
    unroll_length: int = 8
    num_iterations: int = 0
    num_env_steps: int = 0
    schedule_env_steps: int = 0
    callbacks: Sequence[Callback] = ()
    random_seed: int | None = 0
    dtype: str = "float32"
    weight_init: str | None = None
    summary_interval: int = 50
    summarize_grads_and_vars: bool = False
    summarize_noise_scale: bool = False
    normalize_observations: bool = False
    normalized_observation_clip: float | None = 10
    normalize_rewards: bool = False
    normalized_reward_clip: float | None = 10
    observation_format: str | Mapping[str, str] | None = None
    evaluate: bool = False
    eval_interval: int = 100
    num_eval_episodes: int = 10
    eval_environment: EnvironmentRecipe | None = None
    best_metric: str | None = None
    checkpoint_interval: int = 0
    num_checkpoints: int = 2
    partition_optimizer: bool = False
    reduce_scatter_gradients: bool = False
    exact_blocks: int = 0
    max_unrolls_per_update: int = 1
    batch_sizes_from: str | None = None
    record_steps: bool = True
    native: bool | None = None
    compile: bool = False
    bfloat16: bool = False
    mini_batch_size: int | None = None
    mini_batch_length: int | None = None
    num_updates_per_train_iter: int | None = None
    replay_buffer_length: int | None = None
    initial_collect_steps: int = 0
    burn_in_length: int = 0
    priority_replay: bool = False
    priority_replay_alpha: float = 0.7
    priority_replay_beta: float | Schedule = 0.4
    priority_replay_eps: float = 1e-6
    her_proportion: float = 0.0
    demonstrations: str | None = None

    def __post_init__(self) -> None:
        if self.algorithm_ctor is None:
            raise InputError(
                "No algorithm is chosen. Set TrainerConfig.algorithm_ctor, "
                "for example to @ActorCriticAlgorithm."
            )
        check_constructor("TrainerConfig.algorithm_ctor", self.algorithm_ctor)
        for name, limits in _COUNTS.items():
            value = getattr(self, name)
            if isinstance(value, float) and value.is_integer():  # people write 5e6
                object.__setattr__(self, name, int(value))
            if value is not None or getattr(TrainerConfig, name) is not None:
                check_integer(f"TrainerConfig.{name}", getattr(self, name), *limits)
        for name in _FLAGS:
            check_flag(f"TrainerConfig.{name}", getattr(self, name))
        if self.native is not None:
            check_flag("TrainerConfig.native", self.native)
        for name in ("normalized_observation_clip", "normalized_reward_clip"):
            if getattr(self, name) is not None:
                check_positive(f"TrainerConfig.{name}", getattr(self, name))
        self._check_evaluation()
        self._check_replay()
        check_setting(self.observation_format)
        check_callbacks(self.callbacks)
        object.__setattr__(self, "callbacks", tuple(self.callbacks))
        if self.random_seed is not None:
            check_integer("TrainerConfig.random_seed", self.random_seed, 0)
        if self.dtype not in ("float32", "float64"):
            raise InputError(
                f"TrainerConfig.dtype is {self.dtype!r}; it must be 'float32' or 'float64'."
            )
        if self.weight_init not in (None, *WEIGHT_INITS):
            raise InputError(
                f"TrainerConfig.weight_init is {self.weight_init!r}; it must be 'he', 'torch' "
                "or None."
            )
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
        if self.exact_blocks and self.max_unrolls_per_update > 1:
            raise InputError(
                "TrainerConfig.max_unrolls_per_update chooses by the clock, so it cannot be exact. "
                "Remove it, or set TrainerConfig.exact_blocks = 0."
            )
        if self.exact_blocks and self.reduce_scatter_gradients:
            raise InputError(
                "TrainerConfig.reduce_scatter_gradients adds in an order that depends on the "
                "workers, so it cannot be exact. Remove it, or set TrainerConfig.exact_blocks = 0."
            )
        if self.exact_blocks and self.compile:
            raise InputError(
                "TrainerConfig.compile chooses kernels by the machine and by timing, so it cannot "
                "be exact. Remove it, or set TrainerConfig.exact_blocks = 0."
            )
        if self.bfloat16 and self.dtype != "float32":
            raise InputError("TrainerConfig.bfloat16 needs TrainerConfig.dtype = 'float32'.")
        if self.batch_sizes_from is not None:
            if not isinstance(self.batch_sizes_from, str | os.PathLike):
                raise InputError("TrainerConfig.batch_sizes_from must name a folder, in quotes.")
            object.__setattr__(self, "batch_sizes_from", os.fspath(self.batch_sizes_from))
            if self.max_unrolls_per_update == 1:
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

    def _check_replay(self) -> None:
        check_number("TrainerConfig.priority_replay_alpha", self.priority_replay_alpha, 0, 10)
        check_schedule("TrainerConfig.priority_replay_beta", self.priority_replay_beta, high=1)
        check_positive("TrainerConfig.priority_replay_eps", self.priority_replay_eps)
        check_number("TrainerConfig.her_proportion", self.her_proportion, 0, 1)
        if self.demonstrations is not None:
            if not (isinstance(self.demonstrations, str | os.PathLike) and self.demonstrations):
                raise InputError("TrainerConfig.demonstrations must name a data set, in quotes.")
            object.__setattr__(self, "demonstrations", os.fspath(self.demonstrations))
