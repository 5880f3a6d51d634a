"""Reads ALF's dialect of gin, in which a reference can have arguments: `@Adam(lr=3e-4)`.

Nothing that a file names is looked up or run here.
"""

import ast
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from alf_ddp.errors import InputError, printable, suggest
from alf_ddp.settings.gin_files import BUNDLED, DEEPEST, IMPORTS_ALF, MOST_BYTES, find_file
from alf_ddp.text_files import read_text

_MOST_VALUES = 10**5  # in all settings, once their macros are filled in

_QUOTED = r"""'(?:\\.|[^'\\\n])*+'|"(?:\\.|[^"\\\n])*+\""""
_PIECES = re.compile(rf"{_QUOTED}|#.*|\\\n|[][(){{}}\n]|[^][(){{}}\n#'\"\\]+|.")
_NAMES = re.compile(rf"{_QUOTED}|([@%])([\w./]+)")
_INCLUDE = re.compile(r"""^[ \t]*+include[ \t]*+['"](.*?)['"]""", re.M)
_IMPORT = re.compile(r"(?:import|from)\s+([\w.]+)(?:\s+(?:import|as)\s[\w\s]*)?")
_ASSIGNMENT = re.compile(r"((?:[\w.]+/)*)([\w.]+)\s*=(.*)", re.S)


def short_name(selector: str) -> str:
    """Without its module, unless that is a suite of environments: each has a `load`."""
    parts = selector.split(".")
    return ".".join(parts[-2:] if parts[-1] in ("load", "wrap_env") else parts[-1:])


@dataclass(frozen=True, eq=False)
class Reference:
    """`@scope/selector`, or with `is_called`, `@scope/selector(arguments)`."""

    selector: str
    scope: str = ""
    is_called: bool = False
    arguments: Mapping[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return short_name(self.selector)

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.arguments.items())
        call = f"({arguments})" if self.is_called else ""
        return f"@{self.scope and self.scope + '/'}{self.selector}{call}"


@dataclass(frozen=True)
class _Macro:
    name: str


@dataclass(eq=False)
class Statement:
    """A line that imports `selector`, or binds its `argument` to `value`; or a macro's."""

    place: str
    text: str
    number: int  # in the order of reading
    is_parameter: bool
    scope: str = ""
    selector: str = ""
    argument: str = ""
    value: Any = None
    is_used: bool = False

    @property
    def owner(self) -> str:
        return short_name(self.selector)

    @property
    def setting(self) -> str:
        return f"{self.scope and self.scope + '/'}{self.selector}.{self.argument}"

    def __str__(self) -> str:
        text = self.text if len(self.text) <= 120 else f"{self.text[:117]}..."
        return self.place if self.is_parameter else f"{self.place}: {printable(text)}"


def is_alfs(files: Sequence[str]) -> bool:
    """Whether one of them, or a file that they include, imports `alf`."""
    waiting: list[tuple[str, Path | None]] = [(name, None) for name in files]
    seen, is_found = set(), False
    while waiting:
        name, beside = waiting.pop()
        if name.endswith(".py"):
            raise InputError(
                f"{printable(name)} is Python, and a configuration is never run as a program. If "
                "it is ALF's, make a gin file of it: the line `import alf`, and for each "
                "alf.config('Name', argument=value), the line Name.argument = value, with @ before "
                "a class or a function. Or call alf_ddp.training.train from a script."
            )
        with suppress(InputError):  # whichever reader comes next will say so
            path = find_file(name, beside, "")
            if path.is_file() and path.resolve() not in seen:  # a pipe can be read only once
                seen.add(path.resolve())
                text = read_text(path, MOST_BYTES)
                is_found |= bool(IMPORTS_ALF.search(text))
                waiting += [(included, path) for included in _INCLUDE.findall(text)]
    return is_found


class AlfFiles:
    """What files and parameters say, with the macros filled in.

    Attributes:
        bindings: the last for each scope, owner and argument.
        imports: those of modules other than ALF's.
        faults: why a statement cannot be read.
    """

    def __init__(self, files: Sequence[str], params: Sequence[str]) -> None:
        self.bindings: dict[tuple[str, str, str], Statement] = {}
        self.imports: list[Statement] = []
        self.faults: dict[Statement, str] = {}
        self.folders: list[Path] = []
        self._macros: dict[str, Statement] = {}
        self._statements = self._values = 0
        for name in files:
            self._read_file(name, None, "", ())
        for param in params:
            self._read(param, None, ())
        for key, binding in list(self.bindings.items()):
            try:
                binding.value = self._filled(binding.value, ())
            except ValueError as error:
                self.faults[self.bindings.pop(key)] = str(error)
        for name, macro in self._macros.items():
            if macro.is_parameter and not macro.is_used:
                meant = [x.setting for x in self.bindings.values() if x.argument == name]
                used = [other for other, each in self._macros.items() if each.is_used]
                remedy = f" Did you mean {meant[0]}?" if meant else suggest(name, used)
                self.faults[macro] = f"Nothing uses this macro.{remedy}"

    def _read_file(
        self, name: str, beside: Path | None, prefix: str, including: tuple[Path, ...]
    ) -> None:
        try:
            path = find_file(name, beside, prefix, including)
        except InputError:
            if not prefix:
                raise
            path = BUNDLED / name
        if path.parent == BUNDLED:  # some of its names mean something else to ALF
            raise InputError(
                f"{prefix}There is no file {name!r} of ALF's here, and a bundled one cannot be "
                "mixed with its files. Copy it from ALF's examples."
            )
        if path.resolve() in including or len(including) > DEEPEST:
            raise InputError(f"{prefix}{name!r} includes itself. Remove that include.")
        self.folders.append(path.resolve().parent)
        self._read(read_text(path, MOST_BYTES), path, (*including, path.resolve()))

    def _read(self, text: str, path: Path | None, including: tuple[Path, ...]) -> None:
        for line, words in _statements(text):
            self._statements += 1
            if self._statements > _MOST_VALUES:
                raise InputError(f"The files have over {_MOST_VALUES:,} lines, which is the limit.")
            place = (
                f"{printable(str(path))}, line {line}" if path else f"--gin_param {words[:200]!r}"
            )
            statement = Statement(place, words, self._statements, is_parameter=path is None)
            if match := _INCLUDE.fullmatch(words):
                self._read_file(match[1], path, f"{place}: ", including)
            elif match := _IMPORT.fullmatch(words):
                if not IMPORTS_ALF.match(words):
                    self.imports.append(replace(statement, selector=match[1]))
            else:
                self._assign(statement)

    def _assign(self, statement: Statement) -> None:
        try:
            if not (match := _ASSIGNMENT.fullmatch(statement.text)):
                raise ValueError
            statement.value = _parsed(match[3])
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            self.faults[statement] = (
                "This cannot be read. A setting reads Name.argument = value, with any text in "
                "quotes, its brackets closed, and no arithmetic."
            )
            return
        statement.selector, _, statement.argument = match[2].rpartition(".")
        if statement.selector:
            statement.scope = match[1].rstrip("/")
            self.bindings[statement.scope, statement.owner, statement.argument] = statement
        else:
            self._macros[match[1] + match[2]] = statement

    def _filled(self, value: Any, within: tuple[str, ...]) -> Any:
        self._values += 1
        if self._values > _MOST_VALUES:
            raise InputError(f"The settings have over {_MOST_VALUES:,} values, which is the limit.")
        if isinstance(value, _Macro):
            if value.name in within or len(within) > DEEPEST:
                raise ValueError(f"The macro %{value.name} is defined by itself. Give it a value.")
            if value.name not in self._macros:
                remedy = suggest(value.name, self._macros)
                raise ValueError(f"The macro %{value.name} is not defined.{remedy}")
            self._macros[value.name].is_used = True
            return self._filled(self._macros[value.name].value, (*within, value.name))
        if isinstance(value, Reference):
            # gin makes what a macro calls in the scope of that macro's name.
            scope = value.scope or (within[-1] if within and value.is_called else "")
            return replace(value, scope=scope, arguments=self._filled(value.arguments, within))
        if isinstance(value, list | tuple):
            return type(value)(self._filled(member, within) for member in value)
        if isinstance(value, dict):
            return {key: self._filled(member, within) for key, member in value.items()}
        return value


def _statements(text: str) -> Iterator[tuple[int, str]]:
    """Each on one line and without comments, with the number of its first."""
    pieces: list[str] = []
    line = first = 1
    depth = 0
    for piece in _PIECES.findall(text + "\n"):
        depth = max(0, depth + (piece in "([{") - (piece in ")]}"))
        line += piece.endswith("\n")
        if piece == "\n" and not depth:
            if words := "".join(pieces).strip():
                yield first, words
            pieces, first = [], line
        elif piece[0] != "#":
            pieces.append(piece if piece[0] in "'\"" else re.sub(r"\\\n|\s+", " ", piece))
    if pieces:
        yield first, "".join(pieces)


def _parsed(text: str) -> Any:
    def as_python(match: re.Match[str]) -> str:
        return f"_[{match[0]!r}]" if match[1] else match[0]

    with warnings.catch_warnings(action="ignore"):
        return _value(ast.parse(_NAMES.sub(as_python, text).strip(), mode="eval").body)


def _value(node: ast.expr) -> Any:
    match node:
        case ast.Subscript(ast.Name("_"), ast.Constant(str(name))) if name.startswith("%"):
            return _Macro(name[1:])
        case ast.Subscript(ast.Name("_"), ast.Constant(str(name))):
            scope, _, selector = name[1:].rpartition("/")
            return Reference(selector, scope)
        case ast.Call(function, given, named) if isinstance(called := _value(function), Reference):
            arguments = {str(index): _value(each) for index, each in enumerate(given)}
            arguments |= {str(each.arg): _value(each.value) for each in named}
            return replace(called, is_called=True, arguments=arguments)
        case ast.List(members):
            return list(map(_value, members))
        case ast.Tuple(members):
            return tuple(map(_value, members))
        case ast.Dict(keys, values):
            return {ast.literal_eval(k or ""): _value(v) for k, v in zip(keys, values, strict=True)}
    return ast.literal_eval(node)
