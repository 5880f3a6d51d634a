"""A run's `config.gin`: written from settings made in Python, and compared at a resume."""

import ast
import dataclasses
import enum
import inspect
import re
import zlib
from collections.abc import Mapping
from functools import partial
from pathlib import Path, PurePath
from typing import Any

import gin
import numpy as np
import torch

from alf_ddp import algorithms, environments, networks
from alf_ddp.environments import EnvironmentRecipe
from alf_ddp.errors import InputError, printable
from alf_ddp.gin_settings import read_settings
from alf_ddp.storage.folder import Description, read_description
from alf_ddp.training import config
from alf_ddp.training.config import TrainerConfig

# These leave what has been learned as it is, and how it goes on, up to rounding.
_FREE = {
    *(
        f"TrainerConfig.{name}"
        for name in (
            *("num_iterations", "num_env_steps", "summary_interval", "summarize_grads_and_vars"),
            *("evaluate", "eval_interval", "num_eval_episodes", "summarize_noise_scale"),
            *("checkpoint_interval", "num_checkpoints"),
            *("partition_optimizer", "reduce_scatter_gradients", "record_steps", "compile"),
            "native",
        )
    ),
    "create_environment.info_keys",
    "create_environment.overlap",
    "create_environment.slots_per_process",
}
PERHAPS = "perhaps "  # starts the name of a hidden setting that may be none
_OPEN_MACRO = re.compile(r"^# To train from this file, define (\w+)\. It was (.*?) *$", re.M)


def settings_as_gin(config: TrainerConfig, recipe: EnvironmentRecipe, seed: int) -> str:
    """What gin has no name for, such as a user's own class, is written as a macro left open."""
    lines = ["# Written from settings made in Python."]
    _bind(lines, "", "TrainerConfig", _fields(config) | {"random_seed": seed})
    _bind(lines, "", "create_environment", _fields(recipe))
    # Bindings that the caller made also reach the networks that are built by default.
    for (scope, name), arguments in list(gin.config._OPERATIVE_CONFIG.items()):
        short = name.rpartition(".")[2]
        if arguments and not scope and not any(line.startswith(f"{short}.") for line in lines):
            _bind(lines, "", short, _bound_in_gin(name))
    return "\n".join(lines) + "\n"


def _bind(lines: list[str], scope: str, name: str, arguments: Mapping[str, Any]) -> None:
    for argument, value in arguments.items():
        lines.append(f"{scope}{name}.{argument} = {_text(lines, scope, argument, value)}")


def _text(lines: list[str], outer: str, argument: str, value: Any) -> str:
    value = _without_numpy(value)
    if is_literal(value):
        return repr(value)
    if isinstance(value, list | tuple):
        members = [_text(lines, outer, f"{argument}{i}", each) for i, each in enumerate(value)]
        return f"[{', '.join(members)}]"
    target, arguments, call = value, {}, ""
    if isinstance(value, partial) and not value.args:
        target, arguments = value.func, value.keywords
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        target, arguments, call = type(value), _fields(value), "()"
    name = getattr(target, "__name__", type(target).__name__)
    if not getattr(target, "__module__", "").startswith("alf_ddp."):
        lines.append(f"# To train from this file, define {argument}. It was {sketch(value)}")
        return f"%{argument}"
    # One class may serve twice with different arguments, which takes a scope. Without one, a
    # part's optimizer would also set the main one that is made by default.
    taken = any(line.startswith(f"{name}.") for line in lines)
    scoped = taken or outer or argument.endswith("_optimizer")
    scope = f"{outer.replace('/', '_')}{argument}/" if scoped else ""
    defaults = {
        key: parameter.default
        for key, parameter in inspect.signature(target).parameters.items()
        if is_literal(parameter.default)
    }
    _bind(lines, scope, name, defaults | _bound_in_gin(f"alf_ddp.{name}") | dict(arguments))
    return f"@{scope}{name}{call}"


def sketch(value: Any) -> str:
    """One line that is the same in every process, by which a resume notices a change."""
    value = _without_numpy(value)
    if is_literal(value) or isinstance(value, float | PurePath | enum.Enum):
        return repr(value)
    if isinstance(value, np.ndarray | torch.Tensor):
        return f"array {list(value.shape)} {zlib.crc32(repr(value.tolist()).encode())}"
    if isinstance(value, Mapping):
        return "{" + ", ".join(sorted(f"{sketch(k)}: {sketch(v)}" for k, v in value.items())) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(sketch, value))}]"
    if isinstance(value, partial):
        return " ".join(map(sketch, (value.func, *value.args, value.keywords)))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return f"{type(value).__name__} {sketch(_fields(value))}"
    return str(getattr(value, "__name__", type(value).__name__))


def _bound_in_gin(name: str) -> dict[str, Any]:
    if not name.startswith("alf_ddp.") or ("", name) not in gin.config._CONFIG:
        return {}
    return dict(gin.get_bindings(name))


def _without_numpy(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if type(value) in (list, tuple):
        return type(value)(map(_without_numpy, value))
    if type(value) is dict:
        return {key: _without_numpy(member) for key, member in value.items()}
    return value


def _fields(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}


def is_literal(value: Any) -> bool:
    try:
        return bool(ast.literal_eval(repr(value)) == value)
    except (ValueError, SyntaxError, TypeError, RecursionError):
        return False


def settings_of(config_text: str) -> dict[str, str]:
    """The settings in a config.gin, with what its comments say of the user's own classes."""
    return read_settings(config_text) | {f"%{k}": v for k, v in _OPEN_MACRO.findall(config_text)}


def changes(folder: Path, now: Description) -> list[str]:
    """Those that need `--allow_config_change`. A setting that one side lacks has its default."""
    earlier = read_description(folder)
    old, new, found = earlier.settings, now.settings, []
    for name in sorted((old.keys() | new.keys()) - _FREE):
        before, after = (side[name] if name in side else _default(name) for side in (old, new))
        if before != after:
            found.append(f"{name} from {before} to {after}")
    # These would mostly say the same again.
    return found or [x for x in _hidden_changes(earlier, now) if not x.startswith(PERHAPS)]


def possible_changes(folder: Path, now: Description) -> list[str]:
    """Those that may leave the run as it is, as a new folder for an environment's log does."""
    found = _hidden_changes(read_description(folder), now)
    return [printable(x.removeprefix(PERHAPS)) for x in found if x.startswith(PERHAPS)]


def _hidden_changes(earlier: Description, now: Description) -> list[str]:
    """A setting that one side lacks is another version's."""
    old, new = earlier.hidden_settings, now.hidden_settings
    names = [name for name in sorted(old.keys() & new.keys()) if old[name] != new[name]]
    return [f"{name} from {old[name]} to {new[name]}" for name in names]


def require_same_run(description: Description, allow_change: bool, folder: Path) -> None:
    if (changed := changes(folder, description)) and not allow_change:
        raise InputError(
            f"{folder} holds a run with other settings: this would change "
            f"{printable('; '.join(changed))}. To go on with them, add --allow_config_change; for "
            "a new run, choose another --root_dir."
        )


def _default(setting: str) -> str:
    owner, _, argument = setting.rpartition("/")[2].rpartition(".")
    for module in (config, algorithms, networks, environments):
        if callable(target := getattr(module, owner, None)):
            parameter = inspect.signature(target).parameters.get(argument)
            if parameter is not None and parameter.default is not parameter.empty:
                value = parameter.default
                text = f"@{value.__name__}" if callable(value) else repr(value)
                return read_settings(f"a.b = {text}")["a.b"]
    return "nothing"
