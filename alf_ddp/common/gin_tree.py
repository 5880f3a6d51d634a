"""The one reader of gin's text. It imports and runs nothing that the text names.

A value comes as a plain tree: Python's literals, lists, tuples and dicts, with a `Reference` for
each `@name` and a `Macro` for each `%name`. Training, `compare` and the translation of ALF's files
all start from that tree.
"""

import keyword
import tokenize
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gin import config_parser

from alf_ddp.common.text_files import shortened
from alf_ddp.errors import InputError

DEEPEST = 50  # of lists and macros within each other, and of includes

# Of what macros make of the settings. A few lines can double a value again and again.
_MOST_CHARACTERS = 10**7
_MOST_VALUES = 10**6
_MOST_MACRO_USES = 10**4  # gin fills in each by a call of its own
_MOST_BITS = 1023  # a larger integer cannot be compared with a float


@dataclass(frozen=True)
class Macro:
    """A use of `%name` in a value."""

    name: str

    def __repr__(self) -> str:
        return f"%{self.name}"


@dataclass(frozen=True, eq=False)
class Reference:
    """`@scope/selector`, or with `is_called`, `@scope/selector(arguments)`.

    Attributes:
        arguments: only ALF's dialect has any. One without a name has its position, from "0" on.
    """

    selector: str
    scope: str = ""
    is_called: bool = False
    arguments: Mapping[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return short_name(self.selector)

    @property
    def scoped_selector(self) -> str:
        return f"{self.scope}/{self.selector}" if self.scope else self.selector

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.arguments.items())
        call = f"({arguments})" if self.is_called else ""
        return f"@{self.scoped_selector}{call}"


def short_name(selector: str) -> str:
    """Without its module, unless that is one of ALF's suites of environments: each has a `load`."""
    parts = selector.split(".")
    return ".".join(parts[-2:] if parts[-1] in ("load", "wrap_env") else parts[-1:])


class Parser(config_parser.ConfigParser):
    """gin's parser, giving plain trees, in a time that is linear in the length of the text.

    Args:
        takes_arguments: it reads ALF's dialect, in which `@Adam(lr=3e-4)` is a value.
        on_token: is called for each token, and may raise to end the reading.
    """

    def __init__(
        self,
        text: str,
        takes_arguments: bool = False,
        on_token: Callable[[tokenize.TokenInfo], None] = lambda _: None,
    ) -> None:
        super().__init__(text, parser_delegate=None)
        self._takes_arguments, self._on_token = takes_arguments, on_token
        self._token_generator: Iterator[tokenize.TokenInfo] = self._joined(self._token_generator)

    def _maybe_parse_macro(self) -> tuple[bool, Macro | None]:
        if self.current_token.string != "%":
            return False, None
        self._advance_one_token()
        return True, Macro(self._parse_selector(allow_periods_in_scope=True))

    def _maybe_parse_configurable_reference(self) -> tuple[bool, Reference | None]:
        if self.current_token.string != "@":
            return False, None
        self._advance_one_token()
        scope, _, selector = self._parse_selector(allow_periods_in_scope=True).rpartition("/")
        if self.current_token.string != "(":
            return True, Reference(selector, scope)
        self._advance()
        arguments: dict[str, Any] = {}
        while self._takes_arguments and self.current_token.string != ")":
            name, token = str(len(arguments)), self.current_token
            if token.type == tokenize.NAME and not keyword.iskeyword(token.string):
                name = self._parse_identifier()
                self._pass_over("=")
            arguments[name] = self.parse_value()
            if self.current_token.string != ")":
                self._pass_over(",")
        self._pass_over(")")
        return True, Reference(selector, scope, is_called=True, arguments=arguments)

    def _pass_over(self, sign: str) -> None:
        if self.current_token.string != sign:
            self._raise_syntax_error(f"Expected '{sign}'.")
        self._advance()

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


def replaced(value: Any, replace: Callable[[Macro | Reference], Any]) -> Any:
    """The tree `value`, with `replace(name)` in the place of each macro and reference."""
    if isinstance(value, Macro | Reference):
        return replace(value)
    if isinstance(value, list | tuple):
        return type(value)(replaced(member, replace) for member in value)
    if isinstance(value, dict):
        return {replaced(key, replace): replaced(value[key], replace) for key in value}
    return value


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
    most_characters: int = _MOST_CHARACTERS,
) -> None:
    """Refuses values that would be endless, too deep or too large once their macros are filled in.

    It fills in nothing, and measures each macro once.

    Args:
        settings, macros: the values by name, as they were written.
    """
    sizes: dict[str, _Size] = {}

    def measure(value: Any, within: tuple[str, ...], depth: int) -> _Size:
        if depth > DEEPEST:
            raise too_deep(within[0])
        if isinstance(value, Reference):
            value = (
                [value.scoped_selector, value.arguments]
                if value.arguments
                else value.scoped_selector
            )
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


def read_settings(text: str) -> dict[str, str]:
    """Each `scope/Name.argument` with its value, in one spelling and with macros filled in."""
    settings, macros = {}, {}
    try:
        for statement in Parser(text + "\n"):
            if isinstance(statement, config_parser.BindingStatement):
                name = "/".join(filter(None, (statement.scope, statement.selector)))
                if statement.arg_name:
                    settings[f"{name}.{statement.arg_name}"] = statement.value
                else:
                    macros[name] = statement.value
        check_macros(settings=settings, macros=macros)
        return {name: repr(_normalized(value, macros)) for name, value in settings.items()}
    except (SyntaxError, tokenize.TokenError, RecursionError, MemoryError) as error:
        raise ValueError("it is not in gin's syntax") from error


def _normalized(value: Any, macros: dict[str, Any]) -> Any:
    if isinstance(value, Macro) and value.name in macros:
        return _normalized(macros[value.name], macros)
    if isinstance(value, list | tuple):
        return tuple(_normalized(member, macros) for member in value)
    if isinstance(value, dict):
        return {key: _normalized(value[key], macros) for key in sorted(value, key=repr)} or None
    return int(value) if isinstance(value, float) and value.is_integer() else value
