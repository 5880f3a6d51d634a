"""Reads gin's text without importing or running anything that it names, and limits its size."""

import tokenize
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from gin import config_parser

from alf_ddp.errors import InputError
from alf_ddp.text_files import shortened

DEEPEST = 50  # of lists and macros within each other, and of includes

# Of what macros make of the settings. A few lines can double a value again and again.
_MOST_CHARACTERS = 10**7
_MOST_VALUES = 10**6
_MOST_MACRO_USES = 10**4  # gin fills in each by a call of its own
_MOST_BITS = 1023  # a larger integer cannot be compared with a float


class Parser(config_parser.ConfigParser):
    """gin's parser, in a time that is linear in the length of the text.

    Args:
        on_token: is called for each token, and may raise to end the reading.
    """

    def __init__(
        self,
        text: str,
        delegate: config_parser.ParserDelegate,
        on_token: Callable[[tokenize.TokenInfo], None] = lambda _: None,
    ) -> None:
        super().__init__(text, delegate)
        self._on_token = on_token
        self._token_generator: Iterator[tokenize.TokenInfo] = self._joined(self._token_generator)

    def _joined(self, tokens: Iterator[tokenize.TokenInfo]) -> Iterator[tokenize.TokenInfo]:
        """Joins adjacent strings. gin would evaluate all the earlier ones again for each."""
        strings: list[tokenize.TokenInfo] = []
        for token in tokens:
            self._on_token(token)
            if token.type == tokenize.STRING:
                strings.append(token)
            elif not strings:
                yield token
            elif token.type not in (tokenize.NL, tokenize.COMMENT):
                yield strings[0]._replace(string=" ".join(each.string for each in strings))
                yield token
                strings = []


@dataclass(frozen=True)
class Macro:
    """A use of `%name` in a value."""

    name: str


class _Size(NamedTuple):
    characters: int = 0
    values: int = 0
    macro_uses: int = 0
    depth: int = 0

    def beside(self, other: "_Size") -> "_Size":
        return _Size(
            characters=self.characters + other.characters,
            values=self.values + other.values,
            macro_uses=self.macro_uses + other.macro_uses,
            depth=max(self.depth, other.depth),
        )


def check_macros(
    settings: Mapping[str, Any],
    macros: Mapping[str, Any],
    plain: Callable[[Any], Any],
    most_characters: int = _MOST_CHARACTERS,
) -> None:
    """Refuses values that would be endless, too deep or too large once their macros are filled in.

    It fills in nothing, and measures each macro once.

    Args:
        settings, macros: the values by name, as they were written.
        plain: turns a reader's own kinds of value into a `Macro`, a text or a list.
    """
    sizes: dict[str, _Size] = {}

    def measure(value: Any, within: tuple[str, ...], depth: int) -> _Size:
        if depth > DEEPEST:
            raise too_deep(within[0])
        value = plain(value)
        if isinstance(value, Macro) and value.name in macros:
            if (name := f"%{value.name}") in within:
                cycle = " -> ".join([*within[within.index(name) :], name])
                raise InputError(
                    f"The macros {shortened(cycle)} are defined by each other. Give one a value."
                )
            if name not in sizes:
                sizes[name] = measure(macros[value.name], within=(*within, name), depth=depth + 1)
            size = sizes[name]
            if depth + 1 + size.depth > DEEPEST:
                raise too_deep(within[0])
            return size._replace(macro_uses=size.macro_uses + 1, depth=size.depth + 1)
        if isinstance(value, list | tuple | set | dict):
            size = _Size(characters=1, values=1)
            for member in [*value, *value.values()] if isinstance(value, dict) else value:
                size = size.beside(measure(member, within=within, depth=depth + 1))
            return size._replace(depth=size.depth + 1) if value else size
        if isinstance(value, int) and value.bit_length() > _MOST_BITS:
            raise InputError(f"{shortened(within[0])} has a number of over 300 digits. Lower it.")
        return _Size(
            characters=max(len(value), 1) if isinstance(value, str | bytes) else 1, values=1
        )

    def check(what: str, size: _Size) -> None:
        for unit, number, limit in (
            ("characters", size.characters, most_characters),
            ("values", size.values, _MOST_VALUES),
            ("uses of macros", size.macro_uses, _MOST_MACRO_USES),
        ):
            if size.macro_uses and number > limit:
                raise InputError(
                    f"Filling in the macros of {shortened(what)} gives {number:,} {unit}, and the "
                    f"limit is {limit:,}. Use the macros less often, or shorten them."
                )

    for name, value in macros.items():
        check(f"%{name}", measure(value, within=(f"%{name}",), depth=0))
    total = _Size()
    for name, value in settings.items():
        size = measure(value, within=(name,), depth=0)
        if size.macro_uses:
            check(name, size)
            total = total.beside(size)
    check("all settings", total)


def too_deep(what: str) -> InputError:
    return InputError(
        f"{shortened(what)} nests its lists or macros deeper than the limit of {DEEPEST}. "
        "Flatten them."
    )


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
        for statement in Parser(text + "\n", _AsWritten()):
            if isinstance(statement, config_parser.BindingStatement):
                name = "/".join(filter(None, (statement.scope, statement.selector)))
                if statement.arg_name:
                    settings[f"{name}.{statement.arg_name}"] = statement.value
                else:
                    macros[name] = statement.value
        check_macros(settings=settings, macros=macros, plain=_plain)
        return {name: repr(_normalized(value, macros)) for name, value in settings.items()}
    except (SyntaxError, tokenize.TokenError, RecursionError, MemoryError) as error:
        raise ValueError("it is not in gin's syntax") from error


def _plain(value: Any) -> Any:
    return Macro(value[1:]) if isinstance(value, _Name) and value.startswith("%") else value


def _normalized(value: Any, macros: dict[str, Any]) -> Any:
    if isinstance(macro := _plain(value), Macro) and macro.name in macros:
        return _normalized(macros[macro.name], macros)
    if isinstance(value, list | tuple):
        return tuple(_normalized(member, macros) for member in value)
    if isinstance(value, dict):
        return {key: _normalized(value[key], macros) for key in sorted(value, key=repr)} or None
    return int(value) if isinstance(value, float) and value.is_integer() else value
