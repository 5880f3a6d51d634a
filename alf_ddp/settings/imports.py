"""Finds the modules that a stored configuration names, and nothing else in a run's folder."""

import inspect
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

import gymnasium

from alf_ddp.common import run_folder

# After `import` or `from`, in a reference, or in an environment's name.
_MODULE_NAMES = re.compile(r"""^ *+(?:import|from) ++(\w+)|[@/](\w++)\.|["'](\w++)[\w.]*+:""", re.M)


def is_run_folder(folder: Path) -> bool:
    return (folder / run_folder.DESCRIPTION).exists()


class ImportFolders:
    """The folders in which a configuration's modules are looked for, after all of `sys.path`.

    A run's folder is kept off `sys.path`, where any library's optional import would search it. A
    module in such a folder is imported only if the configuration names it, or if another module of
    these folders imports it.
    """

    def __init__(self) -> None:
        self.folders: list[Path] = []
        self._names: set[str] = set()

    def note_names(self, config_text: str) -> None:
        self._names.update(map("".join, _MODULE_NAMES.findall(config_text)))

    def needed(self) -> list[Path]:
        """All but the runs' folders that hold no named module."""
        return [
            folder
            for folder in self.folders
            if not is_run_folder(folder)
            or any(PathFinder.find_spec(name, [str(folder)]) for name in self._names)
        ]

    @contextmanager
    def searched(self) -> Iterator[None]:
        sources = [str(x) for x in self.folders if not is_run_folder(x) and str(x) not in sys.path]
        sys.path += sources
        sys.meta_path.append(self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)
            sys.path[:] = [entry for entry in sys.path if entry not in sources]

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = None if path else PathFinder.find_spec(name, list(map(str, self.folders)))
        return spec if spec and (name in self._names or self._is_asked_for(name)) else None

    def _is_asked_for(self, name: str) -> bool:
        entry_points = [str(spec.entry_point) for spec in gymnasium.registry.values()]
        files = (frame.filename for frame in inspect.stack(0)[2:])
        importer = Path(next((file for file in files if "importlib" not in file), ""))
        is_ours = any(importer.is_relative_to(folder) for folder in self.folders)
        return is_ours or any(x.startswith((f"{name}:", f"{name}.")) for x in entry_points)
