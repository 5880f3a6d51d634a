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

_GIN_NAMES = "alf_ddp.training.gin_names"


@dataclass(frozen=True)
class Inheritance:
    gin_modules: list[str]
    gin_text: str
    env_specs: dict[str, bytes]

    @classmethod
    def capture(cls) -> "Inheritance":
        gin_text = gin.config_str()
        modules = {getattr(c.wrapped, "__module__", "") for _, c in gin.config._REGISTRY.items()}
        modules = (modules | {_GIN_NAMES}) & (sys.modules.keys() - {"__main__"})
        specs = {}
        for name, spec in gymnasium.registry.items():
            with contextlib.suppress(InputError):  # it may have nothing to do with this run
                specs[name] = serialize(spec)
        return cls(sorted(modules) if gin_text else [], gin_text, specs)

    def restore(self) -> None:
        for module in self.gin_modules:
            importlib.import_module(module)
        with gin.unlock_config():
            gin.parse_config(self.gin_text)
        for name, spec in self.env_specs.items():
            if name not in gymnasium.registry:
                gymnasium.registry.setdefault(name, pickle.loads(spec))
        # The module that registered one of these does so again when it is imported here.
        warnings.filterwarnings("ignore", message=".*Overriding environment")
