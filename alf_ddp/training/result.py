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
    """How a run ended.

    Attributes:
        average_return: over its last 100 episodes; None if none ended.
        time_split: the fraction of the time since its last start that went to each phase.
        stopped_by: the class of the callback that ended it; None if a limit did.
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
        """That of the run's last iteration, as `load_policy` gives it, with your own classes."""
        folder, options, bindings = vars(self).get("_source", (self.root_dir, {}, nullcontext))
        # Policies are built on this package, so the way to them is through the one above both.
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
