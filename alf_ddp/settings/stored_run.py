"""Rebuilds a run's algorithm and environment from its folder."""

import copy
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import gin

from alf_ddp.algorithms import Algorithm
from alf_ddp.algorithms.base import track_attributes
from alf_ddp.algorithms.groups import algorithms_by_group
from alf_ddp.algorithms.stored_opponent import StoredOpponent
from alf_ddp.common import run_folder
from alf_ddp.common.randomness import global_generators_kept
from alf_ddp.environments import EnvironmentRecipe
from alf_ddp.environments.agents.opponents import MakePlayer
from alf_ddp.environments.backends.batched import open_environment
from alf_ddp.environments.backends.memory import USE_OURS, has_running_statistics
from alf_ddp.environments.environment import closing_environment
from alf_ddp.errors import InputError, printable
from alf_ddp.settings import gin_names
from alf_ddp.settings.gin_files import GinReader, GinTables
from alf_ddp.storage.folder import read_description
from alf_ddp.storage.kept_models import read_kept_model
from alf_ddp.storage.model_file import Spaces, load_weights
from alf_ddp.training import TrainerConfig
from alf_ddp.training.build import as_bad_input, build_algorithm
from alf_ddp.training.config import AlgorithmCtor

_ENVIRONMENT = f"{gin_names.MODULE}.create_environment"


class StoredRun:
    """What a run folder says. Its gin bindings are its own, and leave the caller's alone."""

    def __init__(self, folder: Path, checkpoint: str | int) -> None:
        self.name = printable(str(folder))
        self._model = read_kept_model(folder, checkpoint)
        self.wrapper_state = self._model.wrapper_state
        description = read_description(folder)
        self.seed, self._observation_rules = description.seed, description.observation_rules
        self._settings = description.settings
        if not (folder / run_folder.CONFIG).is_file():
            raise InputError(f"{self.name} has no {run_folder.CONFIG}. Restore it from a copy.")
        self._config_name = printable(str(folder / run_folder.CONFIG))
        self._tables, self._reader = GinTables(), GinReader()
        with self._tables.in_force():
            self._left_open = self._reader.read_stored(folder / run_folder.CONFIG)
            # Taken out, since gin would make it with each TrainerConfig, and may not be able to.
            trainer = gin.config._CONFIG.get(("", f"{gin_names.MODULE}.TrainerConfig"), {})
            self._eval_environment = trainer.pop("eval_environment", None)

    @contextmanager
    def bindings(self) -> Iterator[None]:
        """The run's settings are in force in this block, and its modules can be imported."""
        with self._tables.in_force(), self._reader.imports.searched():
            yield

    def recipe(self) -> EnvironmentRecipe:
        """Returns the recipe of the environment that the run uses for evaluation."""
        if _ENVIRONMENT in self._left_open:
            raise InputError(
                f"{self.name} was trained from Python, on an environment that its config.gin "
                "cannot name. In Python, pass environment= to alf_ddp.load_policy. "
                + _how_to_define("env_load_fn = @my_module.MyEnv")
            )
        with self.bindings(), self._blaming_config():
            given = copy.deepcopy(self._eval_environment)  # which is how gin calls a reference
            recipe: EnvironmentRecipe = given or gin_names.create_environment()
        return recipe

    def wrappers_with_memory(self) -> list[str]:
        """Returns the names of the stateful wrappers that change observations.

        An older model file does not name them, so the run's settings are consulted too.
        """
        is_named = "NormalizeObservation" in self._settings.get("create_environment.wrappers", "")
        return list(self.wrapper_state) or ["NormalizeObservation"] * is_named

    def spaces(self, recipe: EnvironmentRecipe | None) -> Spaces:
        """Those of the model; older files have none, and then the environment is asked."""
        return self._model.spaces or self.spaces_of(recipe or self.recipe())

    def spaces_of(self, recipe: EnvironmentRecipe) -> Spaces:
        with (
            self.bindings(),
            global_generators_kept(),
            as_bad_input("The environment cannot be made"),
        ):
            environment = open_environment(recipe, self.seed, range(1), evaluation={})
        with closing_environment(environment):
            return environment.observation_space, environment.action_space

    def algorithm(self, spaces: Spaces, ctor: AlgorithmCtor | None) -> Algorithm:
        """Builds the algorithm with its stored weights. A given `ctor` gets no stored bindings."""
        if ctor is None and self._left_open - {_ENVIRONMENT}:
            raise InputError(
                f"{self.name} was trained from Python, with a class that its config.gin cannot "
                "name. In Python, pass algorithm_ctor= to alf_ddp.load_policy. "
                + _how_to_define("algorithm_ctor = @my_module.MyAlgorithm")
            )
        with self.bindings(), self._blaming_config():
            if ctor is not None:
                gin.bind_parameter(f"{gin_names.MODULE}.TrainerConfig.algorithm_ctor", Algorithm)
            config = TrainerConfig()
            if ctor is not None:
                config = replace(config, algorithm_ctor=ctor)
        with (
            self.bindings() if ctor is None else nullcontext(),
            global_generators_kept(),
            as_bad_input("The algorithm cannot be made"),
        ):
            algorithm, _ = build_algorithm(config, spaces, self.seed, self._observation_rules)
        groups, source = (
            algorithms_by_group(algorithm),
            "algorithm_ctor" if ctor else self._config_name,
        )
        for group, own in groups.items():
            model = self._model._replace(spaces=spaces).of_group(group)
            activations = model.activations and _without_bonus(own, model.activations)
            if misfits := load_weights(own, _without_bonus(own, model.weights), activations):
                raise InputError(
                    f"The weights in {self.name} do not fit the algorithm that {source} makes: "
                    f"they differ in {misfits}. Use the settings and code of the training."
                )
            track_attributes(own).load_state_dict(model.attributes)
            own.progress = 1.0
        return algorithm.eval()

    @contextmanager
    def _blaming_config(self) -> Iterator[None]:
        try:
            with as_bad_input("it cannot be used"):
                yield
        except InputError as error:
            raise InputError(f"{self._config_name} is damaged, or was changed: {error}") from error


def _how_to_define(example: str) -> str:
    return (
        "Or mark your class @gin.configurable, and define each macro that a comment in config.gin "
        f"asks for, by adding lines such as 'import my_module' and '{example}' at that file's top."
    )


def _without_bonus(algorithm: Algorithm, by_name: Mapping[str, Any]) -> Mapping[str, Any]:
    """A policy is built without `TrainerConfig.reward_bonus`, whose code need not be at hand."""
    if hasattr(algorithm, "reward_bonus"):  # then the name is the algorithm's own
        return by_name
    return {name: x for name, x in by_name.items() if not name.startswith("reward_bonus.")}


@gin.configurable(module=gin_names.MODULE)
@dataclass(frozen=True)
class StoredPolicy:
    """Refers to a trained run's policy, for use as a teacher or as the opponent in a game.

    Args:
        root_dir: the folder of the trained run.
        checkpoint: which model to use: 'latest', 'best' by evaluation, or the iteration number of a
            kept checkpoint.
        algorithm_ctor: the algorithm's class, as for `load_policy`. It is needed only if the run
            was trained from Python with classes that its `config.gin` cannot name.
    """

    root_dir: str | os.PathLike[str]
    checkpoint: str | int = "latest"
    algorithm_ctor: AlgorithmCtor | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.root_dir, str | os.PathLike) and self.root_dir):
            raise InputError(f"StoredPolicy.root_dir is {self.root_dir!r}; it must name a folder.")
        object.__setattr__(self, "root_dir", os.fspath(self.root_dir))  # as config.gin can hold it

    def load(self) -> tuple[Algorithm, Spaces]:
        """Returns the trained algorithm, and its observation and action spaces as a pair."""
        run = StoredRun(Path(self.root_dir).expanduser(), self.checkpoint)
        if has_running_statistics(run.wrapper_state):
            raise InputError(
                f"{run.name} was trained behind NormalizeObservation, so in another run it would "
                f"see observations on another scale. To use it there, {USE_OURS}."
            )
        spaces = run.spaces(recipe=None)
        return run.algorithm(spaces, self.algorithm_ctor), spaces

    def as_opponent(self) -> MakePlayer:
        """Loads the policy, and returns a function that makes a player from it.

        `create_environment` calls this method when its `opponent` is a `StoredPolicy`.
        """
        return StoredOpponent(*self.load())
