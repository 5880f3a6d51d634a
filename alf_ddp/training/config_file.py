"""A run's `config.gin`: written from settings made in Python, and read back as text."""

import ast
import dataclasses
import enum
import inspect
import re
import zlib
from collections.abc import Mapping
from functools import partial
from pathlib import PurePath
from typing import Any

import gin
import numpy as np
import torch

from alf_ddp.common.gin_tree import read_settings
from alf_ddp.environments import EnvironmentRecipe
from alf_ddp.training.callbacks.callback import Callback
from alf_ddp.training.config import TrainerConfig

SEED = "TrainerConfig.random_seed"
EVALUATION = "TrainerConfig.eval_environment"
BLOCKS = "TrainerConfig.exact_blocks"
CALLBACK_MACRO = "callback_"
_WEIGHT_INIT = "TrainerConfig.weight_init"
_FROM_PYTHON = "# Written from settings made in Python."
_FROM_GIN = "# Parameters for TrainerConfig:"
_OPEN_MACRO = re.compile(r"^# To train from this file, define (\w+)\. It was (.*?) *$", re.M)


def settings_as_gin(config: TrainerConfig, recipe: EnvironmentRecipe, seed: int) -> str:
    """Returns the settings as the text of a config.gin.

    A value that gin has no name for, such as a user's own class, is written as an undefined macro.
    """
    lines = [_FROM_PYTHON]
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


def implied_bindings(text: str) -> str:
    """Returns the lines that an older run's config.gin lacks, because the settings are newer.

    With these lines, the file still reproduces its run although a default has changed.
    """
    is_written_by_a_run = re.search(f"^({_FROM_PYTHON}|{_FROM_GIN})", text, re.M)
    return f"{_WEIGHT_INIT} = 'he'\n" if is_written_by_a_run and _WEIGHT_INIT not in text else ""


def as_it_began(text: str, earlier: Mapping[str, str]) -> str:
    """Rewrites a resumed run's config.gin to keep its original `weight_init` and its blocks."""
    line = f"{_WEIGHT_INIT} = {earlier.get(_WEIGHT_INIT, repr('he'))}"
    text = re.sub(f"^{_WEIGHT_INIT} = .*$", lambda _: line, text, flags=re.M)
    line = f"{BLOCKS} = {earlier.get(BLOCKS, 0)}"
    return re.sub(f"^{BLOCKS} = None$", lambda _: line, text, flags=re.M)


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
    if argument == "algorithm_ctor" and isinstance(value, Mapping):  # each group gets a scope
        members = [
            f"{k!r}: {_text(lines, f'{k}/', f'{argument}_{k}', x)}" for k, x in value.items()
        ]
        return f"{{{', '.join(members)}}}"
    if isinstance(value, EnvironmentRecipe):
        _bind(lines, f"{argument}/", "create_environment", _fields(value))
        return f"@{argument}/create_environment()"
    target, arguments, call = value, {}, ""
    if isinstance(value, partial) and not value.args:
        target, arguments = value.func, value.keywords
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        target, arguments, call = type(value), _fields(value), "()"
    name = getattr(target, "__name__", type(target).__name__)
    if not str(getattr(target, "__module__", "")).startswith("alf_ddp."):
        if isinstance(value, Callback):  # by its class, since it may move within the list
            argument = f"{CALLBACK_MACRO}{name}"
            argument += "_" * sum(f"define {argument}" in line for line in lines)
        elif outer.startswith("eval_environment"):  # training's environment has such a macro too
            argument = f"eval_{argument}"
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
    """Describes `value` in one line that is the same in every process.

    A resume compares these lines to notice a change.
    """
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
    """Returns the callback's simple constructor arguments, from attributes of the same names.

    Those that are part of its `state_dict` are left out.
    """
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
