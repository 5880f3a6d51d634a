"""What a new worker needs of its launcher's global state: gin's, and Gymnasium's registry."""

import contextlib
import importlib
import pickle
import sys
import warnings
from dataclasses import dataclass

import gin
import gymnasium

from alf_ddp.distributed.launch import serialize
from alf_ddp.errors import InputError

_GIN_NAMES = "alf_ddp.settings.gin_names"


@dataclass(frozen=True)
class GlobalState:
    gin_modules: list[str]
    gin_text: str
    gin_values: bytes  # gin's text leaves out what is not a literal, and sorts dicts
    env_specs: dict[str, bytes]

    @classmethod
    def capture(cls) -> "GlobalState":
        gin_text = gin.config_str()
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
            with contextlib.suppress(InputError):  # it may have nothing to do with this run
                specs[name] = serialize(spec)
        return cls(sorted(modules) if gin_text else [], gin_text, serialize(values), specs)

    def restore(self) -> None:
        for module in self.gin_modules:
            importlib.import_module(module)
        with gin.unlock_config():
            gin.parse_config(self.gin_text)
            for key, value in pickle.loads(self.gin_values).items():
                gin.bind_parameter(key, value)
        for name, spec in self.env_specs.items():
            with contextlib.suppress(ImportError, AttributeError):  # as above
                gymnasium.registry[name] = pickle.loads(spec)
        # The module that registered one of these does so again when it is imported here.
        warnings.filterwarnings("ignore", message=".*Overriding environment")
