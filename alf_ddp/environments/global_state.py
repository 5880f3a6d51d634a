"""Carries the global state of gin, Gymnasium and torch from a process to one that it starts."""

import contextlib
import importlib
import pickle
import sys
import warnings
from dataclasses import dataclass
from typing import Any

import gin
import gymnasium

from alf_ddp.common.gin_text import bound_settings
from alf_ddp.distributed.processes.hardware import get_tf32, set_tf32
from alf_ddp.distributed.processes.pickling import script_globals, serialize
from alf_ddp.distributed.processes.signals import has_script
from alf_ddp.errors import InputError

_GIN_NAMES = "alf_ddp.settings.gin_names"

_found: list[tuple[str, str]] = []


def name_in_gin(module: str, name: str) -> bool:
    """Registers a wrapper, an environment or a callback with gin, and returns whether it did.

    Nothing else is registered, because a gin file must not be able to call arbitrary code.
    """
    kind = getattr(importlib.import_module(module), name, None)
    bases = {(x.__module__.partition(".")[0], x.__name__) for x in getattr(kind, "__mro__", ())}
    if not bases & {("gym", "Env"), ("gymnasium", "Env"), ("alf_ddp", "Callback")}:
        return False
    if f"{module}.{name}" not in gin.config._REGISTRY:
        gin.external_configurable(kind, name, module)
        _found.append((module, name))
    return True


def serialize_with_gin(value: object) -> bytes:
    """Pickles `value`, with gin's configurables by name. Restore `GlobalState` before loading."""
    references = gin.config.iterate_references(gin.config._CONFIG)
    names = {id(x.scoped_configurable_fn): x.scoped_selector for x in references}
    return serialize(value, {key: (gin.get_configurable, (name,)) for key, name in names.items()})


@dataclass(frozen=True)
class GlobalState:
    gin_modules: list[str]
    gin_text: str
    # The bound values are also pickled, because gin's text omits values that are not literals, and
    # reorders the keys of dicts.
    gin_values: bytes
    env_specs: dict[str, bytes]
    found_classes: list[tuple[str, str]]
    # gin's registry entries for what a notebook has defined. A new process cannot import the
    # notebook's `__main__` to register them itself.
    notebooks_names: bytes
    tf32: list[tuple[str, str, Any]]

    @classmethod
    def capture(cls) -> "GlobalState":
        gin_text = bound_settings()
        modules = {getattr(c.wrapped, "__module__", "") for _, c in gin.config._REGISTRY.items()}
        modules = (modules | {_GIN_NAMES}) & (sys.modules.keys() - {"__main__"})
        values = {}
        for (scope, name), arguments in gin.config._CONFIG.items():
            for argument, value in arguments.items():
                if not list(gin.config.iterate_references(value)):
                    values[scope, name, argument] = value
                elif not gin.config._is_literally_representable(value):
                    raise InputError(
                        f"{name}.{argument} cannot be sent to workers: it mixes gin references "
                        "with values that are not literals. Bind those separately."
                    )
        specs = {}
        for name, spec in gymnasium.registry.items():
            # An entry that cannot be pickled is skipped, because this run may never use it.
            with contextlib.suppress(InputError):
                specs[name] = serialize(spec)
        entries = [entry for _, entry in gin.config._REGISTRY.items()]
        own = [x for x in entries if getattr(x.wrapped, "__module__", "") == "__main__"]
        names = serialize(own if gin_text and not has_script() else [])
        imported = sorted(modules) if gin_text else []
        return cls(imported, gin_text, serialize(values), specs, list(_found), names, get_tf32())

    def restore(self) -> None:
        set_tf32(self.tf32)
        for module in self.gin_modules:
            try:
                importlib.import_module(module)
            except ModuleNotFoundError as error:
                # The module may belong to an earlier run in the parent process, and may no longer
                # be importable. If this run needs the module, gin reports that itself.
                if error.name not in (module, module.partition(".")[0]):
                    raise
        for entry in pickle.loads(self.notebooks_names):
            gin.config._REGISTRY[entry.selector] = gin.config._INVERSE_REGISTRY[entry.wrapped] = (
                entry
            )
        with gin.unlock_config():
            for module, name in self.found_classes:
                name_in_gin(module, name)
            gin.parse_config(self.gin_text)
            for key, value in pickle.loads(self.gin_values).items():
                gin.bind_parameter(key, value)
        for name, spec in self.env_specs.items():
            with contextlib.suppress(ImportError, AttributeError):  # this run may never use it
                gymnasium.registry[name] = pickle.loads(spec)
        # An entry point such as "__main__:Name" looks its class up in `__main__`. In a new process,
        # that module is only a copy of the script's globals, so the copy is refreshed here.
        vars(sys.modules["__main__"]).update(script_globals())
        # When this process imports a module that registered one of these environments, the module
        # registers it a second time, and Gymnasium would warn about that.
        warnings.filterwarnings("ignore", message=".*Overriding environment")
