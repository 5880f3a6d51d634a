"""What `train` returns."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any

import alf_ddp
from alf_ddp.environments import EnvironmentRecipe
from alf_ddp.training.config import TrainerConfig


@dataclass(frozen=True)
class RunResult:
    """The result of a run, as `train` returns it.

    Attributes:
        root_dir: the run folder.
        iterations: the number of iterations that the run has made.
        env_steps: the number of environment steps that the run has taken.
        seconds: the training time, including that before any resume.
        average_return: the mean return of the last 100 episodes, or None if no episode ended.
        time_split: the fraction of the time that went to each phase, since the run last started or
            resumed.
        stopped_by: the class name of the callback that ended the run, or None if a limit ended it.
    """

    root_dir: Path
    iterations: int
    env_steps: int
    seconds: float
    average_return: float | None
    time_split: Mapping[str, float] = field(default_factory=dict, compare=False)
    stopped_by: str | None = None

    @cached_property
    def policy(self) -> "alf_ddp.Policy":
        """The policy after the run's last iteration.

        It is loaded with `load_policy`, using the classes that you passed to `train`.
        """
        folder, options, bindings = vars(self).get("_source", (self.root_dir, {}, nullcontext))
        # `alf_ddp.policies` imports this package, so reach it through the top-level package.
        with bindings():
            return alf_ddp.load_policy(folder, checkpoint=self.iterations, **options)

    def __getstate__(self) -> dict[str, Any]:
        """Without the settings, which may hold lambdas."""
        return {each.name: getattr(self, each.name) for each in fields(self)}


def note_source(
    result: RunResult,
    config: TrainerConfig,
    recipe: EnvironmentRecipe,
    bindings: Callable[[], AbstractContextManager[None]],
) -> RunResult:
    """Tells `policy` what no config.gin can name. `bindings` puts the training's gin in force."""
    options = {
        "algorithm_ctor": config.algorithm_ctor,
        "environment": config.eval_environment or recipe,
    }
    vars(result)["_source"] = result.root_dir.absolute(), options, bindings
    return result
