"""Reads a run's config.gin as text, without importing or running anything that it names."""

import tokenize
from typing import Any

from gin import config_parser


class _Name(str):
    def __repr__(self) -> str:
        return str(self)


class _AsWritten(config_parser.ParserDelegate):
    def configurable_reference(self, name: str, evaluate: bool) -> _Name:
        return _Name(f"@{name}()" if evaluate else f"@{name}")

    def macro(self, name: str) -> _Name:
        return _Name(f"%{name}")


def read_settings(text: str) -> dict[str, str]:
    """Each `scope/Name.argument` with its value, in one spelling and with macros filled in."""
    settings, macros = {}, {}
    try:
        for statement in config_parser.ConfigParser(text + "\n", _AsWritten()):
            if isinstance(statement, config_parser.BindingStatement):
                name = "/".join(filter(None, (statement.scope, statement.selector)))
                if statement.arg_name:
                    settings[f"{name}.{statement.arg_name}"] = statement.value
                else:
                    macros[f"%{name}"] = statement.value
        return {name: repr(_normalized(value, macros)) for name, value in settings.items()}
    except (SyntaxError, tokenize.TokenError, RecursionError, MemoryError) as error:
        raise ValueError("it is not in gin's syntax") from error


def _normalized(value: Any, macros: dict[str, Any]) -> Any:
    if isinstance(value, _Name) and value in macros:
        return _normalized(macros[value], {k: v for k, v in macros.items() if k != value})
    if isinstance(value, list | tuple):
        return tuple(_normalized(member, macros) for member in value)
    if isinstance(value, dict):
        return {key: _normalized(value[key], macros) for key in sorted(value, key=repr)} or None
    return int(value) if isinstance(value, float) and value.is_integer() else value
