"""Where a run ends, and where its schedules do."""

from dataclasses import dataclass, replace

from alf_ddp.algorithms import Algorithm
from alf_ddp.errors import InputError
from alf_ddp.training.build import rate_left_at_zero
from alf_ddp.training.config import TrainerConfig


@dataclass(frozen=True)
class Horizon:
    """The end of a run, and of its schedules. Without a limit, the first three fields are None.

    Attributes:
        last_iteration: the iteration in which the first of the run's limits is reached.
        last_step: the number of environment steps at the end of that iteration.
        schedule_steps: the step at which schedules end. It is `schedule_env_steps` if that is set,
            and otherwise the run's original `last_step`. A run may go on beyond it.
        steps_per_iteration: the environment steps in one iteration, over all slots.
    """

    last_iteration: int | None
    last_step: int | None
    schedule_steps: int | None
    steps_per_iteration: int

    def progress(self, env_steps: int) -> float:
        return min(env_steps / self.schedule_steps, 1.0) if self.schedule_steps else 0.0

    def remaining(self, iteration: int) -> int | None:
        return None if self.last_iteration is None else self.last_iteration - iteration

    def is_reached(self, iteration: int) -> bool:
        return self.last_iteration is not None and iteration >= self.last_iteration


def find_horizon(
    config: TrainerConfig,
    num_slots: int,
    iteration: int = 0,
    env_steps: int = 0,
    schedule_steps: int | None = None,
) -> Horizon:
    """Returns a run's horizon. The last three arguments say how far a resumed run has come."""
    per_iteration, remaining = config.unroll_length * num_slots, []
    if config.schedule_env_steps:  # in whole iterations, as the same limit would give
        schedule_steps = -(-config.schedule_env_steps // per_iteration) * per_iteration
    if config.num_iterations:
        remaining.append(config.num_iterations - iteration)
    if config.num_env_steps:
        remaining.append(-((env_steps - config.num_env_steps) // per_iteration))
    if not remaining:
        return Horizon(None, None, schedule_steps, per_iteration)
    more = max(min(remaining), 0)
    last_step = env_steps + more * per_iteration
    return Horizon(iteration + more, last_step, schedule_steps or last_step, per_iteration)


def with_rates_above_zero(horizon: Horizon, config: TrainerConfig, algorithm: Algorithm) -> Horizon:
    """A horizon up to which the run goes on learning.

    Where a higher limit would add steps at a learning rate of 0, the schedules are stretched to the
    new limit, unless the user has stated their end.
    """

    def zero_rate(horizon: Horizon) -> str | None:
        last_start = (horizon.last_step or 0) - horizon.steps_per_iteration
        progress = 1.0 if horizon.last_step is None else horizon.progress(last_start)
        return rate_left_at_zero(algorithm, progress)

    if zero_rate(horizon) and not config.schedule_env_steps:
        horizon = replace(horizon, schedule_steps=horizon.last_step)
    if name := zero_rate(horizon):
        remedy = "let it fall over the whole run, with fraction = 1"
        if config.schedule_env_steps:
            remedy = "give the run a limit of at most TrainerConfig.schedule_env_steps"
        raise InputError(
            f"A schedule brings {name} to 0 before the run ends, so the later steps would teach "
            f"nothing. Give the schedule an end above 0, or {remedy}."
        )
    return horizon
