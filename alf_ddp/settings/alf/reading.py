"""Reads ALF's dialect of gin, in which a reference can have arguments: `@Adam(lr=3e-4)`.

Nothing that a file names is looked up or run here.
"""

import re
import tokenize
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from alf_ddp.common.gin_tree import (
    DEEPEST,
    Macro,
    Parser,
    Reference,
    check_macros,
    replaced,
    short_name,
    too_deep,
)
from alf_ddp.common.text_files import shortened
from alf_ddp.errors import InputError, printable, suggest
from alf_ddp.settings.gin_files import (
    BUNDLED,
    IMPORTS_ALF,
    QUOTED,
    FileTexts,
    MissingFile,
    find_file,
    unclosed_quote,
)

# Of all files together. ALF's examples have about a hundred lines, and no data.
_MOST_CHARACTERS = 10**5  # without comments; and again once the macros are filled in
_MOST_STATEMENTS = 2000
MOST_LISTED = 50  # of the lines in one refusal

# A line's end takes the comments and empty lines around it along, however many they are.
_PIECES = re.compile(
    rf"(?P<text>{QUOTED})|(?P<end>(?:\n|#.*+)(?:\s++|#.*+)*+)|\\\n|[^][(){{}}\n#'\"\\]++|."
)
_INCLUDE = re.compile(r"""^[ \t]*+include[ \t]*+['"](.*?)['"]""", re.M)
_IMPORT = re.compile(r"(?:import|from)\s+([\w.]+)(?:\s+(?:import|as)\s[\w\s]*)?")
_ASSIGNMENT = re.compile(r"((?:[\w.]++/)*+)([\w.]++)\s*=(.*)", re.S)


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
    """Whether one of them, or a file that they include, imports `alf`.

    Raises:
        InputError: if a file that might have the import cannot be read.
    """
    texts, seen, is_found = FileTexts(), set(), False

    def look_in(name: str, beside: Path | None, prefix: str, including: tuple[Path, ...]) -> None:
        nonlocal is_found
        if name.endswith(".py"):
            raise InputError(
                f"{shortened(name)} is Python, and a configuration is never run as a program. If "
                "it is ALF's, make a gin file of it. Begin with the line `import alf`. Then "
                "write each alf.config('Name', argument=value) as the line Name.argument = "
                "value, with @ before a class or a function. Or call alf_ddp.training.train from "
                "a script."
            )
        path = find_file(name, beside=beside, prefix=prefix)
        if not path.is_file() or path.resolve() in seen:  # a pipe can be read only once
            texts.count(path)
            return
        seen.add(path.resolve())
        text = texts.read(path, including=including)
        is_found |= bool(IMPORTS_ALF.search(text))
        line, start = 1, 0
        for match in _INCLUDE.finditer(text):
            line, start = line + text.count("\n", start, match.start()), match.start()
            look_in(
                match[1],
                beside=path,
                prefix=f"{shortened(str(path))}, line {line}: ",
                including=(*including, path.resolve()),
            )

    try:
        for name in files:
            look_in(name, beside=None, prefix="", including=())
    except MissingFile:
        if not is_found:  # otherwise `AlfFiles` says so, with the remedy for a file of ALF's
            raise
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
        self._texts = FileTexts()
        self._statements_read = self._characters_read = 0
        for name in files:
            self._read_file(name, None, "", ())
        for param in params:
            self._read(param, None, ())
        check_macros(
            settings={each.setting: each.value for each in self.bindings.values()},
            macros={name: each.value for name, each in self._macros.items()},
            most_characters=_MOST_CHARACTERS,
        )
        for key, binding in list(self.bindings.items()):
            try:
                binding.value = self._filled(binding.value)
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
        except MissingFile:
            if not prefix:
                raise
            path = None
        if path is None or path.parent == BUNDLED:  # some of its names mean something else to ALF
            raise InputError(
                f"{prefix}There is no file '{shortened(name)}' of ALF's here, and a bundled one "
                "cannot be mixed with its files. Copy it from ALF's examples."
            )
        text = self._texts.read(path, including=including)
        self.folders.append(path.resolve().parent)
        self._read(text, path=path, including=(*including, path.resolve()))

    def _read(self, text: str, path: Path | None, including: tuple[Path, ...]) -> None:
        for place, words in self._statements(text, path=path):
            self._statements_read += 1
            if self._statements_read > _MOST_STATEMENTS:
                raise _too_long(place, limit=f"{_MOST_STATEMENTS:,} lines")
            statement = Statement(place, words, self._statements_read, is_parameter=path is None)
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
        except (
            ValueError,
            SyntaxError,
            TypeError,
            tokenize.TokenError,
            RecursionError,
            MemoryError,
        ):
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

    def _filled(self, value: Any, macro: str = "") -> Any:
        """`value` with its macros filled in. It is itself the value of any `macro`."""

        def fill(name: Macro | Reference) -> Any:
            if isinstance(name, Reference):
                # gin makes what a macro calls in the scope of that macro's name.
                scope = name.scope or (macro if name.is_called else "")
                return replace(name, scope=scope, arguments=self._filled(name.arguments, macro))
            if name.name not in self._macros:
                # Finding a like name is slow, so it is done only for the lines that are shown.
                is_shown = len(self.faults) < MOST_LISTED
                remedy = suggest(shortened(name.name), self._macros) if is_shown else ""
                raise ValueError(f"The macro {name} is not defined.{remedy}")
            self._macros[name.name].is_used = True
            return self._filled(self._macros[name.name].value, macro=name.name)

        return replaced(value, fill)

    def _statements(self, text: str, path: Path | None) -> Iterator[tuple[str, str]]:
        """Each with its place, on one line and without comments."""

        def place(line: int) -> str:
            return f"{shortened(str(path))}, line {line}" if path else f"--gin_param {text[:200]!r}"

        pieces: list[str] = []
        line = first = 1
        depth = 0
        for match in _PIECES.finditer(text + "\n"):
            piece = match[0]
            if piece in ("'", '"'):  # going on would search the line again for each later quote
                raise unclosed_quote(place(line))
            depth = max(0, depth + (piece in ("(", "[", "{")) - (piece in (")", "]", "}")))
            if depth > DEEPEST:
                raise too_deep(place(first))
            self._characters_read += 1 if match["end"] else len(piece)
            if self._characters_read > _MOST_CHARACTERS:
                raise _too_long(place(line), limit=f"{_MOST_CHARACTERS:,} characters")
            line += piece.count("\n")
            if match["text"]:
                pieces.append(piece)
            elif not match["end"]:
                pieces.append(re.sub(r"\\\n|\s+", " ", piece))
            elif depth:
                pieces.append(" ")
            else:
                if words := "".join(pieces).strip():
                    yield place(first), words
                pieces, first = [], line
        if pieces:
            yield place(first), "".join(pieces)


def _too_long(place: str, limit: str) -> InputError:
    return InputError(
        f"{place}: the settings are longer than the limit of {limit} for ALF's files. Shorten them."
    )


def _parsed(text: str) -> Any:
    with warnings.catch_warnings(action="ignore"):
        (binding,) = Parser(f"value = {text}\n", takes_arguments=True)
    return binding.value
