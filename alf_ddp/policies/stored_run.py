"""Rebuilds a run's algorithm and environment from its folder."""

import json
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

import gin
from torch import Tensor

from alf_ddp import run_folder
from alf_ddp.algorithms import Algorithm
from alf_ddp.environments import EnvironmentRecipe
from alf_ddp.environments.environment import Environment
from alf_ddp.errors import InputError, printable, suggest
from alf_ddp.randomness import global_generators_kept
from alf_ddp.training import TrainerConfig, gin_names
from alf_ddp.training.assembly import as_bad_input, build_algorithm
from alf_ddp.training.gin_files import GinReader
from alf_ddp.training.gin_tables import GinTables
from alf_ddp.training.model_file import Spaces, activations, load_model

_ENVIRONMENT = f"{gin_names.MODULE}.create_environment"


class StoredRun:
    """What a run folder says. Its gin bindings are its own, and leave the caller's alone."""

    def __init__(self, folder: Path) -> None:
        self.name = printable(str(folder))
        _require_files(folder)
        with _reading(folder / run_folder.DESCRIPTION) as path:
            description = json.loads(path.read_text(encoding="utf-8-sig"))
            run_folder.check_version(description["format_version"])
            self.seed = int(description["seed"])
        with _reading(folder / run_folder.MODEL) as path:
            self._weights, self._spaces, self._activations = load_model(path)
        self._config_name = printable(str(folder / run_folder.CONFIG))
        self.bindings = GinTables().in_force
        with self.bindings():
            self._left_open = GinReader().read_stored(folder / run_folder.CONFIG)

    def recipe(self) -> EnvironmentRecipe:
        if _ENVIRONMENT in self._left_open:
            raise InputError(
                f"{self.name} was trained from Python, on an environment that its config.gin "
                "cannot name. Define the macros that are left open there, or pass environment= "
                "to alf_ddp.load_policy."
            )
        with self.bindings(), self._blaming_config():
            recipe: EnvironmentRecipe = gin_names.create_environment()
        return recipe

    def spaces(self, recipe: EnvironmentRecipe | None) -> Spaces:
        """Those of the model; older files have none, and then the environment is asked."""
        return self._spaces or self.spaces_of(recipe or self.recipe())

    def spaces_of(self, recipe: EnvironmentRecipe) -> Spaces:
        with (
            self.bindings(),
            global_generators_kept(),
            as_bad_input("The environment cannot be made"),
        ):
            environment = Environment(recipe, self.seed, range(1))
        with closing(environment):
            return environment.observation_space, environment.action_space

    def algorithm(self, spaces: Spaces, ctor: Callable[..., Algorithm] | None) -> Algorithm:
        """With the stored weights. A given `ctor` gets none of the stored bindings."""
        if ctor is None and self._left_open - {_ENVIRONMENT}:
            raise InputError(
                f"{self.name} was trained from Python, with a class that its config.gin cannot "
                "name. Define the macros that are left open there, or pass algorithm_ctor= to "
                "alf_ddp.load_policy."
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
            algorithm = build_algorithm(config, *spaces, self.seed)
        self._load_weights(algorithm, "algorithm_ctor" if ctor else self._config_name)
        algorithm.progress = 1.0
        return algorithm.eval()

    def _load_weights(self, algorithm: Algorithm, source: str) -> None:
        expected = {k: v for k, v in algorithm.state_dict().items() if isinstance(v, Tensor)}
        misfits = sorted(expected.keys() ^ self._weights.keys())
        if self._activations is not None and not misfits:
            misfits = sorted(
                {name for name, _ in activations(algorithm).items() ^ self._activations.items()}
            )
        if not misfits:
            try:
                algorithm.load_state_dict(self._weights, strict=False)
                return
            except RuntimeError:
                misfits = [k for k, v in expected.items() if v.shape != self._weights[k].shape]
        raise InputError(
            f"The weights in {self.name} do not fit the algorithm that {source} makes: they differ "
            f"in {printable(', '.join(misfits[:3]))}. Use the settings and code of the training."
        )

    @contextmanager
    def _blaming_config(self) -> Iterator[None]:
        try:
            with as_bad_input("it cannot be used"):
                yield
        except InputError as error:
            raise InputError(f"{self._config_name} is damaged, or was changed: {error}") from error


def _require_files(folder: Path) -> None:
    name = printable(str(folder))
    with _reading(folder):
        if not folder.is_dir():
            nearby = [printable(str(other)) for other in folder.parent.glob("*") if other.is_dir()]
            remedy = suggest(name, nearby) or " Give the --root_dir of a run."
            raise InputError(f"There is no folder {name}.{remedy}")
        if not (folder / run_folder.DESCRIPTION).exists():
            inner = sorted(folder.glob(f"*/{run_folder.DESCRIPTION}"))
            example = f", such as {printable(str(inner[0].parent))}" if inner else ""
            raise InputError(
                f"{name} holds no run: it has no {run_folder.DESCRIPTION}. "
                f"Give the --root_dir of a run{example}."
            )
        if not (folder / run_folder.MODEL).exists():
            raise InputError(
                f"{name} has no {run_folder.MODEL}. Let the run train first, or restore the file."
            )
        if not (folder / run_folder.CONFIG).is_file():
            raise InputError(f"{name} has no {run_folder.CONFIG}. Restore it from a copy.")


@contextmanager
def _reading(path: Path) -> Iterator[Path]:
    name = printable(str(path))
    try:
        yield path
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"{name} cannot be read: {error.strerror}.") from error
    except (ValueError, LookupError, TypeError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise InputError(
            f"{name} is damaged ({printable(reason)}). Restore it from a copy."
        ) from error
