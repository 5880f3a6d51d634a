"""Sends functions and classes to another process, those of the user's script included."""

import importlib
import inspect
import io
import pickle
import sys
from collections.abc import Mapping
from typing import Any

import cloudpickle

from alf_ddp.distributed.processes.signals import has_script
from alf_ddp.errors import InputError, describe


class _Pickler(cloudpickle.Pickler):
    recipes: Mapping[int, Any]

    def reducer_override(self, value: object) -> Any:
        reduced = self.recipes.get(id(value)) or super().reducer_override(value)
        if reduced is NotImplemented or not inspect.isfunction(value) or has_script():
            return reduced
        # What a library's decorator, such as gin's, has made of a notebook's function keeps that
        # library's globals, and no copy of them. A script's would go by its name.
        module = value.__globals__.get("__name__", "__main__")
        if module in sys.modules and value.__module__ == "__main__" != module:
            make, (code, _, *rest), (attributes, slots), *more = reduced
            state = attributes, slots | {"__globals__": {}}
            return make, (code, _ModuleGlobals(module), *rest), state, *more
        return reduced


def serialize(value: object, recipes: Mapping[int, Any] | None = None) -> bytes:
    """Pickles lambdas and a script's own classes by value, and failing that, by name.

    Args:
        recipes: by an object's id, a function and its arguments, which make it on the other side.
    """
    try:
        pickler = _Pickler(file := io.BytesIO())
        pickler.recipes = recipes or {}
        # Each pickle would otherwise bring a copy of the script's globals that is its own.
        pickler.globals_ref[id(script_globals())] = _ScriptGlobals()
        pickler.dump(value)
        return file.getvalue()
    except Exception:
        try:
            return pickle.dumps(value)
        except Exception as error:
            raise InputError(
                f"The run cannot be sent to its workers: {describe(error)}. Pass classes and "
                "functions, and let them open files and connections themselves."
            ) from error


class _ScriptGlobals(dict[str, Any]):
    def __reduce__(self) -> Any:
        return script_globals, ()


class _ModuleGlobals:
    def __init__(self, name: str) -> None:
        self._name = name

    def __reduce__(self) -> Any:
        return _globals_of, (self._name,)


def _globals_of(module: str) -> dict[str, Any]:
    return vars(importlib.import_module(module))


def script_globals() -> dict[str, Any]:
    """Those of the script's functions. A new process gives its `__main__` only a copy of them."""
    main = vars(sys.modules["__main__"])
    classes = [each for each in main.values() if isinstance(each, type)]
    for member in [*main.values(), *(x for kind in classes for x in vars(kind).values())]:
        if inspect.isfunction(member) and member.__globals__.get("__name__") == main["__name__"]:
            return member.__globals__
    return main
