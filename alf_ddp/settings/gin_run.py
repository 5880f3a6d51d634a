"""Runs what gin files describe."""

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import gin

from alf_ddp.common.gin_text import operative_settings
from alf_ddp.errors import InputError
from alf_ddp.settings import gin_names, stored_run  # noqa: F401  (both give gin their names)
from alf_ddp.settings.alf.reading import is_alfs
from alf_ddp.settings.alf.translator import translate
from alf_ddp.settings.cookbook import Recipe, choose_recipe
from alf_ddp.settings.gin_files import GinReader, GinTables
from alf_ddp.training.config import TrainerConfig
from alf_ddp.training.config_file import is_literal, with_objects
from alf_ddp.training.launch.job import Settings, Source
from alf_ddp.training.launch.start import placement_of, start, start_seeds

File = str | os.PathLike[str]


def train_from_gin(
    gin_file: File | Sequence[File],
    overrides: Mapping[str, Any] | Sequence[str] = (),
    root_dir: File | None = None,
    *,
    seeds: Iterable[int] | None = None,
    parallel_seeds: int | None = None,
    **flags: Any,
) -> Any:
    """Trains from gin files, as `python -m alf_ddp.train --gin_file` does.

    Gin bindings that your own program has made are not changed.

    Args:
        gin_file: the name of a bundled gin file, the path of your own, or a list of these. Later
            files override earlier ones.
        overrides: settings that override the files. Give a dict of Python values, such as
            `{"Adam.lr": 3e-4}`, or a list of lines in gin's syntax.
        root_dir: the run's folder. If it already holds the run, training resumes. The default is a
            new folder under `runs/`.
        seeds: if given, one run is trained for each of these seeds, as by `train_seeds`.
        parallel_seeds: how many of those runs train at once. The default is as many as the cores
            and GPUs allow.
        flags: further keyword arguments of `alf_ddp.training.train`, such as `num_workers`.

    Returns:
        A `RunResult`, or with `seeds`, a list with one for each seed.
    """
    files = [gin_file] if isinstance(gin_file, str | os.PathLike) else gin_file
    if not files or not isinstance(files, Sequence):
        raise InputError("train_from_gin takes a gin file first, such as 'ppo_cartpole.gin'.")
    paths = [os.fspath(file) for file in files]
    return _train(paths, None, overrides, root_dir, seeds, parallel_seeds, flags)


def train_from_recipe(
    algo: str,
    env: str,
    overrides: Mapping[str, Any] | Sequence[str] = (),
    root_dir: File | None = None,
    *,
    seeds: Iterable[int] | None = None,
    parallel_seeds: int | None = None,
    **flags: Any,
) -> Any:
    """Trains from a recipe, as `python -m alf_ddp.train --algo ALGO --env ENV` does.

    A recipe is a bundled set of settings for an algorithm and a family of environments. The
    arguments after `env`, and the result, are those of `train_from_gin`.

    Args:
        algo: one of 'ac', 'ppo', 'dqn', 'qrdqn', 'pqn', 'sac', 'td3', 'td7' and 'crossq'.
        env: a Gymnasium id, or `module:Id` to import the module that registers the id first.
    """
    recipe = choose_recipe(algo, env, params=_separated(overrides)[0])
    return _train([], recipe, overrides, root_dir, seeds, parallel_seeds, flags)


def _train(
    files: Sequence[str],
    recipe: Recipe | None,
    overrides: Mapping[str, Any] | Sequence[str],
    root_dir: File | None,
    seeds: Iterable[int] | None,
    parallel_seeds: int | None,
    flags: dict[str, Any],
) -> Any:
    if parallel_seeds is not None and seeds is None:
        raise InputError("parallel_seeds has no effect without seeds. Give both, or neither.")
    placement, tables = placement_of(root_dir, flags), GinTables()
    with tables.in_force():
        source = read_source(files, *_separated(overrides), recipe=recipe)
        if seeds is None:
            return start(source, placement, tables.in_force)
        return start_seeds(source, placement, seeds, parallel_seeds, tables.in_force)


def read_source(
    files: Sequence[str],
    params: Sequence[str],
    objects: Mapping[str, Any] | None = None,
    recipe: Recipe | None = None,
) -> Source:
    """Binds any recipe, the files, the parameters, and then the values that gin has no text for."""
    reader, objects = GinReader(), objects or {}
    placeholders, remarks = [f"{setting}=None" for setting in objects], ""
    is_first_worker = not int(os.environ.get("RANK", 0))  # under torchrun, each reads the files
    if recipe is not None:
        if files and is_alfs(files):
            raise InputError(
                "A gin file of ALF's cannot follow a recipe. Leave out --algo and --env."
            )
        reader.read_recipe(recipe.text)
        reader.read(files, [*params, *placeholders])
        remarks = f"# {recipe.sentence}\n"
        if is_first_worker:
            print(recipe.sentence, file=sys.stderr)
    elif is_alfs(files):
        translation = translate(files, params, reader.imports)
        reader.read_translation(translation.text, translation.origins)
        reader.read([], placeholders)
        remarks = translation.remarks
        if is_first_worker:
            print(translation.summary, file=sys.stderr)
    else:
        reader.read(files, [*params, *placeholders])
    for setting, value in objects.items():
        gin.bind_parameter(setting, _AsItIs(value))

    def operative_config(seed: int) -> str:
        reader.refuse_unread()
        operative = gin.config._OPERATIVE_CONFIG
        operative["", f"{gin_names.MODULE}.TrainerConfig"]["random_seed"] = seed
        # The user's own configurables may be first called in training, after this is written.
        for (scope, name), arguments in gin.config._CONFIG.items():
            if not gin_names.is_ours(name):
                operative[scope, name] = arguments | operative.get((scope, name), {})
        text = reader.import_folder_lines() + operative_settings()
        return remarks + (with_objects(text, objects) if objects else text)

    return Source(_settings, operative_config, recipe.name if recipe else Path(files[-1]).stem)


class _AsItIs:
    """Protects a bound object from gin's deep copy: copying this gives the object itself."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __deepcopy__(self, _: object) -> Any:
        return self._value


def _separated(overrides: Mapping[str, Any] | Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    is_table = isinstance(overrides, Mapping | list | tuple)
    if not is_table or not all(isinstance(each, str) for each in overrides):
        raise InputError(
            "overrides must be a dict by setting, as in {'Adam.lr': 3e-4}, or a list of gin's "
            "lines. Give a folder as root_dir=."
        )
    if not isinstance(overrides, Mapping):
        return list(overrides), {}
    objects = {name: value for name, value in overrides.items() if not is_literal(value)}
    return [f"{k}={value!r}" for k, value in overrides.items() if k not in objects], objects


def _settings() -> Settings:
    return TrainerConfig(), gin_names.create_environment()
