"""The settings of the training loop."""

from collections.abc import Callable
from dataclasses import dataclass

from alf_ddp.algorithms import Algorithm
from alf_ddp.errors import InputError, check_constructor, check_flag, check_integer


@dataclass(frozen=True, kw_only=True)
class TrainerConfig:
    """With the environment, this defines a run. Nothing here depends on the number of workers.

    Args:
        algorithm_ctor: makes the algorithm from an observation space and an action space.
        unroll_length: the steps that each slot takes in an iteration.
        num_iterations: end after this many iterations; 0 for no limit.
        num_env_steps: end with the iteration that reaches this many steps; 0 for no limit.
        random_seed: None draws one, which the run folder records.
        dtype: 'float32' or 'float64'.
        summary_interval: the iterations between two summaries.
        summarize_grads_and_vars: add histograms of parameters and gradients to TensorBoard.
    """

    algorithm_ctor: Callable[..., Algorithm] | None = None
    unroll_length: int = 8
    num_iterations: int = 0
    num_env_steps: int = 0
    random_seed: int | None = 0
    dtype: str = "float32"
    summary_interval: int = 50
    summarize_grads_and_vars: bool = False

    def __post_init__(self) -> None:
        if self.algorithm_ctor is None:
            raise InputError(
                "No algorithm is chosen. Set TrainerConfig.algorithm_ctor, "
                "for example to @ActorCriticAlgorithm."
            )
        check_constructor("TrainerConfig.algorithm_ctor", self.algorithm_ctor)
        for name in ("num_iterations", "num_env_steps"):
            value = getattr(self, name)
            if isinstance(value, float) and value.is_integer():  # people write 5e6
                object.__setattr__(self, name, int(value))
            check_integer(f"TrainerConfig.{name}", getattr(self, name), 0)
        check_integer("TrainerConfig.unroll_length", self.unroll_length, 1)
        check_integer("TrainerConfig.summary_interval", self.summary_interval, 1)
        check_flag("TrainerConfig.summarize_grads_and_vars", self.summarize_grads_and_vars)
        if self.random_seed is not None:
            check_integer("TrainerConfig.random_seed", self.random_seed, 0)
        if self.dtype not in ("float32", "float64"):
            raise InputError(
                f"TrainerConfig.dtype is {self.dtype!r}; it must be 'float32' or 'float64'."
            )


def total_iterations(config: TrainerConfig, num_slots: int) -> int | None:
    """The iterations until the first limit is reached; None if there is no limit."""
    by_steps = -(-config.num_env_steps // (config.unroll_length * num_slots))
    return min((limit for limit in (config.num_iterations, by_steps) if limit), default=None)
