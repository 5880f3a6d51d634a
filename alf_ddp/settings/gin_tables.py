"""A gin configuration apart from the process's own, for which gin has no interface."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import gin


class GinTables:
    """Starts without bindings. The registered names stay shared."""

    def __init__(self) -> None:
        self._tables: dict[str, Any] = {
            "_CONFIG": {},
            "_OPERATIVE_CONFIG": {},
            "_SINGLETONS": {},
            "_IMPORTS": set(),
            "_CONFIG_IS_LOCKED": False,
        }

    @contextmanager
    def in_force(self) -> Iterator[None]:
        before = {name: vars(gin.config)[name] for name in self._tables}
        vars(gin.config).update(self._tables)
        try:
            with gin.config_scope(None):
                yield
        finally:
            vars(gin.config).update(before)
