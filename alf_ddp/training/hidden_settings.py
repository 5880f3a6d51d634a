"""Finds the settings that a function hides from `config.gin`, so that a resume can compare them."""

import dataclasses
import dis
import enum
import functools
import glob
import inspect
import itertools
import sys
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path, PurePath
from types import CodeType, ModuleType
from typing import Any

import numpy as np
from torch import nn

from alf_ddp import algorithms, networks
from alf_ddp.common.plain_values import is_ordinary_object
from alf_ddp.environments import EnvironmentRecipe
from alf_ddp.errors import is_installed
from alf_ddp.training.config import TrainerConfig
from alf_ddp.training.config_file import EVALUATION, sketch

# What a function's code holds differs between versions of Python.
_PYTHON = f"Python {sys.version_info.major}.{sys.version_info.minor}"
_MOST_ITEMS = 10_000  # a larger container counts as data, not as a setting
_DEEPEST_FIELD = 3  # as in arguments.task.limits.steps
PERHAPS = "perhaps "


# Their arguments follow from those of the networks and the spaces.
_LAYERS = networks.ActionBox, networks.BatchRenorm


class HiddenSettings:
    """What our constructors receive, and the values that the run's factories hold.

    A name starts with `PERHAPS` if its value can change without changing the run: the form of a
    function's code, a value that no code names, or a path at which there is nothing to read.
    """

    def __init__(self, config: TrainerConfig, recipe: EnvironmentRecipe) -> None:
        self._values: dict[str, set[str]] = defaultdict(set)
        ctors = config.algorithm_ctor
        for ctor in ctors.values() if isinstance(ctors, Mapping) else [ctors]:
            self._note_function("TrainerConfig.algorithm_ctor", ctor)
        self._note_function("TrainerConfig.reward_bonus", config.reward_bonus)
        self._note_recipe("create_environment", recipe)
        if config.eval_environment:
            self._note_recipe(EVALUATION, config.eval_environment)
        self._factories, self._of_factories = (config, recipe), set(self._values)

    def as_text(self) -> dict[str, str]:
        """Returns the settings as text.

        A value that has changed since this object was made is a factory's state rather than a
        setting, and is left out.
        """
        now = HiddenSettings(*self._factories)._values
        # A path that had nothing to read may have by now, if the environment writes there.
        now |= {PERHAPS + name: x for name, x in now.items() if PERHAPS + name not in now}
        return {
            name: _brief(" and ".join(sorted(texts)))
            for name, texts in self._values.items()
            if name not in self._of_factories or now.get(name) == texts
        }

    def note(self, name: str, value: Any) -> None:
        """Records a setting.

        A dataclass is recorded field by field, because a later version may add fields.
        """
        if isinstance(value, functools.partial):
            for key, member in [*enumerate(value.args), *value.keywords.items()]:
                self.note(f"{name}.{key}", member)
            value = value.func
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            for field in dataclasses.fields(value):
                self.note(f"{name}.{field.name}", getattr(value, field.name))
            value = type(value)
        self._note_function(name, value)  # such as a schedule
        self._values[name].add(sketch(_in_one_form(value)))

    @contextmanager
    def watching_constructors(self) -> Iterator[None]:
        with ExitStack() as stack:
            for module in (algorithms, networks):
                for kind in (getattr(module, name) for name in module.__all__):
                    is_module = isinstance(kind, type) and issubclass(kind, nn.Module)
                    if is_module and kind not in _LAYERS and (init := vars(kind).get("__init__")):
                        stack.callback(setattr, kind, "__init__", init)
                        kind.__init__ = self._noting(kind.__name__, init)
            yield

    def _noting(self, owner: str, init: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(init)
        def noting(*args: Any, **kwargs: Any) -> None:
            init(*args, **kwargs)
            call = inspect.signature(init).bind_partial(*args, **kwargs)
            call.apply_defaults()
            for name, value in list(call.arguments.items())[1:]:
                if not name.endswith("_space"):
                    self.note(f"{owner}.{name}", value)

        return noting

    def _note_recipe(self, name: str, recipe: EnvironmentRecipe) -> None:
        self._note_function(f"{name}.env_load_fn", recipe.env_load_fn)
        self._note_function(f"{name}.opponent", recipe.opponent)
        self._note_arguments(f"{name}.env_kwargs", recipe.env_load_fn, recipe.env_kwargs, depth=2)
        for index, wrapper in enumerate(recipe.wrappers):
            self._note_function(f"{name}.wrappers[{index}]", wrapper)

    def _note_arguments(
        self, name: str, function: Any, arguments: Mapping[Any, Any], depth: int
    ) -> None:
        """config.gin has the literal ones, and only the name of a function or of an object."""
        for key, value in arguments.items():
            self._note_function(name, value, depth)
            if is_ordinary_object(value) and not callable(value):
                self._note_fields(
                    str(key), name, value, read=_names_in(function), is_handed_on=True
                )

    def _note_function(self, name: str, function: Any, depth: int = 2) -> None:
        if isinstance(function, functools.partial):
            self._note_function(name, function.func, depth)
            arguments = dict(enumerate(function.args)) | function.keywords
            self._note_arguments(name, function.func, arguments, depth)
        owner = getattr(function, "__self__", function)
        if inspect.ismethod(function):
            function = function.__func__
        elif callable(function) and inspect.isfunction(type(function).__call__):
            function = type(function).__call__
        if not inspect.isfunction(function) or hasattr(function, "__wrapped__"):
            return  # gin's bindings are in config.gin
        if is_installed(function.__code__.co_filename):
            return  # a library's code may change with its version
        codes = list(_codes(function.__code__))
        names = [each for code in codes for each in code.co_names]
        constants = [
            repr(each)
            for code in codes
            for each in code.co_consts
            if isinstance(each, int | float | str | tuple) and each not in (None, function.__doc__)
        ]
        classes = [each for each in names if each[0].isupper()]
        self._values[f"the code of {name} ({_PYTHON})"].add(f"[{', '.join(classes + constants)}]")
        checksum = zlib.crc32(b"".join(code.co_code for code in codes) + ascii(names).encode())
        self._values[f"{PERHAPS}the code of {name} ({_PYTHON})"].add(f"checksum {checksum}")
        variables, handed_on = _variables(function, names), _handed_on(codes)
        if owner is not function and function.__code__.co_argcount:
            variables[function.__code__.co_varnames[0]] = owner
        for variable, value in variables.items():
            if callable(value) and value is not owner:
                self._values[f"{variable} in {name}"].add(sketch(getattr(value, "func", value)))
                if depth:
                    self._note_function(name, value, depth - 1)
            elif _is_setting(value):
                self._note_variable(variable, name, value, is_read=variable in _loaded(codes))
            elif not isinstance(value, ModuleType | type):  # such as parsed arguments
                is_handed_on = variable in handed_on
                read = _names_in(function, depth=3 if is_handed_on else 0)
                self._note_fields(variable, name, value, read, is_handed_on)

    def _note_fields(
        self, variable: str, function: str, holder: Any, read: set[str], is_handed_on: bool
    ) -> None:
        table = holder if isinstance(holder, Mapping) else getattr(holder, "__dict__", {})
        for key, value in table.items():
            is_read = str(key) in read
            if (is_read or is_handed_on) and _is_setting(value):
                self._note_variable(f"{variable}.{key}", function, value, is_read)
            elif is_read and is_ordinary_object(value) and variable.count(".") < _DEEPEST_FIELD:
                self._note_fields(f"{variable}.{key}", function, value, read, is_handed_on)

    def _note_variable(self, variable: str, function: str, value: Any, is_read: bool) -> None:
        is_sure = is_read and not _is_empty_place(value)
        self.note(f"{'' if is_sure else PERHAPS}{variable} in {function}", value)


def keep_uncertain(now: Mapping[str, str], earlier: Mapping[str, str]) -> dict[str, str]:
    """Returns `now`, with `PERHAPS` kept before each unchanged setting that had it in `earlier`.

    A folder for logs is empty only at the run's first start. At a later start, the files that the
    run itself has written must not make the folder look like the environment's data.
    """
    kept = {}
    for name, value in now.items():
        was_uncertain = PERHAPS + name not in now and earlier.get(PERHAPS + name) == value
        kept[PERHAPS + name if was_uncertain else name] = value
    return kept


def _is_empty_place(value: Any) -> bool:
    """Whether it is a path with nothing to read, as a new folder for logs is."""
    if not isinstance(value, str | PurePath):
        return False
    try:
        path = Path(value)
        # An id such as "ALE/Pong-v5" starts with no folder that exists.
        is_path = isinstance(value, PurePath) or (
            len(path.parts) > 1 and Path(path.parts[0]).is_dir()
        )
        found = map(Path, glob.iglob(f"{glob.escape(str(path))}*"))
        return is_path and all(each.is_dir() and not any(each.iterdir()) for each in found)
    except (OSError, ValueError):  # a text that is too long for a path, or has a null in it
        return False


def _names_in(function: Any, depth: int = 3, is_method: bool = False) -> set[str]:
    """The fields that the user's function or class may read of an object that it is given.

    Those are its arguments, attributes and texts, and those of the code that it refers to. A
    method's `self.steps` is its own attribute, and says nothing of a field that is called `steps`.
    """
    if isinstance(function, type):
        methods = [x for base in function.__mro__ for x in vars(base).values()]
        methods = list(filter(inspect.isfunction, methods))
        return set().union(*(_names_in(x, depth, is_method=True) for x in methods))
    function = inspect.unwrap(getattr(function, "func", function))
    if not inspect.isfunction(function) or is_installed(function.__code__.co_filename):
        return set()
    codes, found = list(_codes(function.__code__)), set[str]()
    arguments = list(inspect.signature(function).parameters)
    if not is_method or function.__name__ == "__init__":  # as for Env(**vars(settings))
        found.update(arguments)
    for code in codes:
        found.update(str(each) for each in code.co_consts if isinstance(each, str | int))
        steps = [x for x in dis.get_instructions(code) if x.opname not in ("COPY", "EXTENDED_ARG")]
        for holder, use in itertools.pairwise(steps):
            loaded = holder.argval[-1:] if isinstance(holder.argval, tuple) else [holder.argval]
            is_own = is_method and list(loaded) == arguments[:1]
            if use.opname in ("LOAD_ATTR", "LOAD_METHOD") and not is_own:
                found.add(use.argval)
    names = [name for code in codes for name in code.co_names]
    for value in _variables(function, names).values() if depth else ():
        if callable(value):
            found |= _names_in(value, depth - 1)
    return found


def _is_setting(value: Any, depth: int = 4) -> bool:
    if isinstance(value, list | tuple | set | frozenset | dict):
        members = [*value, *value.values()] if isinstance(value, dict) else value
        is_small = depth > 0 and len(value) <= _MOST_ITEMS
        return is_small and all(_is_setting(member, depth - 1) for member in members)
    if isinstance(value, np.ndarray):
        return value.size <= _MOST_ITEMS and value.dtype.kind in "biuf"
    return isinstance(value, int | float | str | np.number | enum.Enum | PurePath | None)


def _in_one_form(value: Any) -> Any:
    """The order of a set differs between processes."""
    if isinstance(value, set | frozenset):
        return sorted(map(sketch, value))
    if type(value) in (list, tuple):
        return list(map(_in_one_form, value))
    if type(value) is dict:
        return {key: _in_one_form(value[key]) for key in sorted(value, key=sketch)}
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _brief(text: str) -> str:
    return (
        text if len(text) < 100 else f"{text[:60]}... (checksum {zlib.crc32(ascii(text).encode())})"
    )


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _handed_on(codes: list[CodeType]) -> set[str]:
    """The variables that are used whole, as an argument is, and not just for an attribute."""
    found: set[str] = set()
    for code in codes:
        for one, following in itertools.pairwise(dis.get_instructions(code)):
            is_load = one.opname.startswith(("LOAD_DEREF", "LOAD_GLOBAL", "LOAD_FAST"))
            if is_load and following.opname not in ("LOAD_ATTR", "LOAD_METHOD"):
                found.update(one.argval if isinstance(one.argval, tuple) else [one.argval])
    return found


def _loaded(codes: list[CodeType]) -> set[str]:
    """The variables that the code uses. It may have an argument that it never does."""
    loads = [x for code in codes for x in dis.get_instructions(code) if "LOAD" in x.opname]
    return {
        str(y) for x in loads for y in (x.argval if isinstance(x.argval, tuple) else [x.argval])
    }


def _variables(function: Any, names: list[str]) -> dict[str, Any]:
    """Its defaults, and what it reads from around it."""
    found = {name: function.__globals__[name] for name in names if name in function.__globals__}
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.default is not parameter.empty:
            found[name] = parameter.default
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not yet assigned
            found[name] = cell.cell_contents
    return found
