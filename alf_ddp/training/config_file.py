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

from alf_ddp import algorithms, environments, networks, training
from alf_ddp.environments import EnvironmentRecipe
from alf_ddp.errors import InputError, printable
from alf_ddp.gin_settings import read_settings
from alf_ddp.storage.folder import Description, read_description
from alf_ddp.training import config
from alf_ddp.training.callback import Callback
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
            *("native", "callbacks"),
        )
    ),
    "create_environment.info_keys",
    "create_environment.overlap",
    "create_environment.slots_per_process",
}
SEED = "TrainerConfig.random_seed"
_CALLBACKS, _CALLBACK_MACRO = "TrainerConfig.callbacks", "callback_"
_LIMITS = "TrainerConfig.num_iterations", "TrainerConfig.num_env_steps"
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


def with_objects(text: str, objects: Mapping[str, Any]) -> str:
    """Adds to a config.gin the settings that were given as Python objects, which gin leaves out."""
    lines = text.splitlines()
    for setting, value in objects.items():
        scope, _, name = setting.rpartition("/")
        owner, _, argument = name.rpartition(".")
        _bind(lines, scope and f"{scope}/", owner, {argument: value})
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
        if isinstance(value, Callback):  # by its class, since it may move within the list
            argument = f"{_CALLBACK_MACRO}{name}"
            argument += "_" * sum(f"define {argument}" in line for line in lines)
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
    if isinstance(value, Callback):
        return f"{type(value).__name__} {sketch(_arguments_of(value))}"
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return f"{type(value).__name__} {sketch(_fields(value))}"
    return str(getattr(value, "__name__", type(value).__name__))


def _arguments_of(callback: Callback) -> dict[str, Any]:
    """The simple ones, which it keeps under their names and which are not its state."""
    own = {name.lstrip("_"): value for name, value in vars(callback).items()}
    names = inspect.signature(type(callback).__init__).parameters.keys() & own.keys()
    if isinstance(state := callback.state_dict(), Mapping):
        names -= state.keys()
    return {name: own[name] for name in names if isinstance(own[name], int | float | str | tuple)}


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
        if before != after and not (_callback_of(name, old) or _callback_of(name, new)):
            found.append(f"{name} from {before} to {after}")
    # These would mostly say the same again.
    return found or [x for x in _hidden_changes(earlier, now) if not x.startswith(PERHAPS)]


def possible_changes(folder: Path, now: Description) -> list[str]:
    """Those that may leave the run as it is, as a new folder for an environment's log does."""
    earlier = read_description(folder)
    hidden = _hidden_changes(earlier, now)
    found = [x.removeprefix(PERHAPS) for x in hidden if x.startswith(PERHAPS)]
    return list(map(printable, found + _callback_changes(earlier, now)))


def _callback_changes(earlier: Description, now: Description) -> list[str]:
    before, after = (_users_callbacks(side.settings) for side in (earlier, now))
    return [f"your callbacks from {before} to {after}"] if before != after else []


def stop_conditions(settings: Mapping[str, str], callback: str) -> dict[str, str]:
    """The settings under which a run stays stopped, once a callback of that class has ended it."""
    return {
        name: value
        for name, value in settings.items()
        if name in _LIMITS or _callback_of(name, settings) == callback
    }


def _callback_of(setting: str, settings: Mapping[str, str]) -> str | None:
    """The class of the callback that a setting belongs to, if it belongs to one."""
    if setting.startswith(f"%{_CALLBACK_MACRO}"):
        return setting.removeprefix(f"%{_CALLBACK_MACRO}").rstrip("_")
    owner = re.split("[./]", setting.rpartition(".")[0])[-1]
    return owner if owner in _named_callbacks(settings) else None


def _named_callbacks(settings: Mapping[str, str]) -> list[str]:
    return re.findall(r"(\w+)\(\)", settings.get(_CALLBACKS, ""))


def _users_callbacks(settings: Mapping[str, str]) -> str:
    """With their settings. The bundled ones leave the learning as it is."""
    bundled = None, *training.__all__
    parts = [name for name in _named_callbacks(settings) if name not in bundled]
    for name, value in settings.items():
        if _callback_of(name, settings) not in bundled:
            parts.append(value if name.startswith("%") else f"{name} = {value}")
    return f"[{', '.join(sorted(parts))}]"


def _hidden_changes(earlier: Description, now: Description) -> list[str]:
    """A setting that one side lacks is another version's."""
    old, new = earlier.hidden_settings, now.hidden_settings
    names = [name for name in sorted(old.keys() & new.keys()) if old[name] != new[name]]
    return [f"{name} from {old[name]} to {new[name]}" for name in names]


def require_same_run(
    description: Description, allow_change: bool, folder: Path, same_callbacks: bool = False
) -> None:
    changed = changes(folder, description)
    if same_callbacks:
        changed += _callback_changes(read_description(folder), description)
    if changed and not allow_change:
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
