"""Where a run ends, and where its schedules do."""

from dataclasses import dataclass

from alf_ddp.training.config import TrainerConfig


@dataclass(frozen=True)
class Horizon:
    """Each is None in a run without a limit.

    Attributes:
        last_iteration: that in which the first limit is reached.
        last_step: the environment steps by then.
        schedule_steps: as stated, or else `last_step` as it was first set. A run may go beyond it.
    """

    last_iteration: int | None
    last_step: int | None
    schedule_steps: int | None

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
    """For a run that has come as far as the last three arguments say."""
    per_iteration, remaining = config.unroll_length * num_slots, []
    if config.schedule_env_steps:  # in whole iterations, as the same limit would give
        schedule_steps = -(-config.schedule_env_steps // per_iteration) * per_iteration
    if config.num_iterations:
        remaining.append(config.num_iterations - iteration)
    if config.num_env_steps:
        remaining.append(-((env_steps - config.num_env_steps) // per_iteration))
    if not remaining:
        return Horizon(None, None, schedule_steps)
    more = max(min(remaining), 0)
    last_step = env_steps + more * per_iteration
    return Horizon(iteration + more, last_step, schedule_steps or last_step)
