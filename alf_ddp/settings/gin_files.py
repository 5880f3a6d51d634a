"""Reads gin files and parameters, and says where and why when one is wrong."""

import contextlib
import inspect
import json
import os
import re
import stat
import sys
import tokenize
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gin
from gin import config_parser

from alf_ddp.common.gin_tree import (
    DEEPEST,
    Macro,
    Parser,
    Reference,
    check_macros,
    replaced,
    too_deep,
)
from alf_ddp.common.text_files import read_text, shortened
from alf_ddp.environments.global_state import name_in_gin
from alf_ddp.errors import InputError, describe, suggest
from alf_ddp.settings import gin_names
from alf_ddp.settings.imports import ImportFolders
from alf_ddp.training.config_file import implied_bindings

BUNDLED = Path(__file__).parent.parent / "configs"
IMPORTS_ALF = re.compile(r"^[ \t]*+(?:import|from)[ \t]++alf\b", re.M)
QUOTED = r"""'(?:\\[\s\S]|[^'\\\n])*+'|"(?:\\[\s\S]|[^"\\\n])*+\""""
_IMPORT_FOLDER = "# Imports are also looked for in "

# Of all the files of a run together. A file counts each time that it is included.
_MOST_BYTES = 10**7
_MOST_FILES = 1000
_MOST_TOKENS = 500_000

# Python's tokenizer takes hundreds of bytes for each escape or digit of one value.
_LONGEST_LINE = 2_000_000

Key = tuple[str, str, str]  # scope, full name of the configurable, argument


class MissingFile(InputError):
    """No gin file has the name."""


class FileTexts:
    """Reads the files of one run, in either dialect, and limits them together."""

    def __init__(self) -> None:
        self._files = self._characters = 0

    def count(self, path: Path) -> None:
        self._files += 1
        if self._files > _MOST_FILES:
            raise InputError(
                f"With {shortened(str(path))}, files are included more often than the limit of "
                f"{_MOST_FILES:,} times. Include each file once."
            )

    def read(self, path: Path, including: Sequence[Path] = ()) -> str:
        name = shortened(str(path))
        if path.resolve() in including:
            raise InputError(f"{name} includes itself. Remove the include that leads back to it.")
        if len(including) > DEEPEST:
            raise InputError(
                f"{name} is included more than {DEEPEST} files deep, which is the limit. "
                "Join some of the files."
            )
        self.count(path)
        text = read_text(path, most_bytes=_MOST_BYTES)
        self._characters += len(text)
        if self._characters > _MOST_BYTES:
            raise InputError(
                f"With {name}, the files together are larger than the limit of {_MOST_BYTES:,} "
                "bytes. Shorten them, and include each file once."
            )
        return text


@dataclass
class _Source:
    """A file's text, that of one --gin_param, or a translation with its lines' `origins`."""

    text: str
    path: Path | None = None
    origins: Sequence[str] = ()

    def place(self, line: int | None) -> str:
        if self.origins:
            return self.origins[min(line or 1, len(self.origins)) - 1]
        return f"{self.path}, line {line}" if self.path else f"--gin_param {self.text[:200]!r}"


@dataclass
class GinReader:
    """Binds what it reads, and remembers where the user wrote each binding."""

    _written: dict[Key, str] = field(default_factory=dict)
    imports: ImportFolders = field(default_factory=ImportFolders)
    _macro_uses: dict[Key, tuple[list[str], str]] = field(default_factory=dict)
    _settings: dict[str, Any] = field(default_factory=dict)  # as plain trees, and so are the macros
    _macros: dict[str, Any] = field(default_factory=dict)
    _texts: FileTexts = field(default_factory=FileTexts)
    _tokens: int = 0
    _is_stored: bool = False
    _imported: set[str] = field(default_factory=set)

    def read(self, files: Sequence[str], params: Sequence[str]) -> None:
        for name in files:
            self._read_file(find_file(name, None, ""), ())
        for param in params:
            self.imports.note_names(param)
            with self.imports.searched():
                self._read_source(_Source(param.strip()), ())
        self._check_macros()
        # These folders stay on `sys.path`, because the workers inherit it. A run's folder is added
        # only if the run imports a module from it.
        sys.path += [str(folder) for folder in self.imports.needed() if str(folder) not in sys.path]
        for _, macro, place in self._open_macros():
            name = shortened(macro)
            remedy = suggest(name, self._macros) or f" Add a line '{name} = ...'."
            raise InputError(f"{place}: the macro %{name} is not defined.{remedy}")
        self._refuse_unused_macros()

    def read_translation(self, text: str, origins: Sequence[str]) -> None:
        """Binds a translation of ALF's files. Call `read` afterwards, even with no files."""
        self.imports.note_names(text)
        with self.imports.searched():
            self._read_source(_Source(text, origins=origins), ())

    def read_recipe(self, text: str) -> None:
        """Binds a recipe. As in a bundled file, it is no error if a setting ends up unused."""
        self._read_source(_Source(text, BUNDLED / "the recipe"), ())

    def read_stored(self, path: Path) -> set[str]:
        """Reads a run's config.gin, and gives the configurables that use macros left open.

        Its callbacks and its reward bonus are left out, since only training has a use for them.
        """
        self._is_stored = True
        self._read_file(path, ())
        for name, nothing in (("callbacks", ()), ("reward_bonus", None)):
            gin.bind_parameter(key := ("", f"{gin_names.MODULE}.TrainerConfig", name), nothing)
            self._macro_uses.pop(key, None)
            self._settings.pop(f"TrainerConfig.{name}", None)
        self._check_macros()
        left_open = {name for (_, name, _), *_ in self._open_macros()}
        return left_open - {f"{gin_names.MODULE}.RandomNetworkDistillation"}

    def _check_macros(self) -> None:
        """gin fills in macros as it goes, and would find a cycle only as it runs out of stack."""
        check_macros(settings=self._settings, macros=self._macros)

    def _open_macros(self) -> Iterator[tuple[Key, str, str]]:
        defined = set(self._macros)
        for key, (macros, place) in self._macro_uses.items():
            for macro in sorted(set(macros) - defined):
                yield key, macro, place

    def _refuse_unused_macros(self) -> None:
        """To gin, a setting without its class's name is a macro that nobody uses."""
        used = {macro for macros, _ in self._macro_uses.values() for macro in macros}
        settings = [
            f"{name.rpartition('.')[2]}.{argument}"
            for name, _ in gin.config._REGISTRY.items()
            if gin_names.is_ours(name)
            for argument in parameters_of(name)
        ]
        for (macro, name, _), place in self._written.items():
            if name != "gin.macro" or macro in used:
                continue
            meant = [setting for setting in settings if setting.endswith(f".{macro}")]
            if meant or place.startswith("--gin_param"):  # a shared file may have spare macros
                remedy = f" Did you mean {' or '.join(meant)}?" if meant else suggest(macro, used)
                raise InputError(
                    f"{place}: nothing uses the macro {macro}."
                    + (remedy or " A setting reads Name.argument = value.")
                )

    def import_folder_lines(self) -> str:
        """Comments that let a file elsewhere find the modules that were imported."""
        files = [
            getattr(sys.modules.get(each.module), "__file__", None) for each in gin.config._IMPORTS
        ]
        folders = {
            str(folder)
            for folder in self.imports.folders
            for file in files
            if file and Path(file).is_relative_to(folder)
        }
        return "".join(f"{_IMPORT_FOLDER}{json.dumps(folder)}\n" for folder in sorted(folders))

    def refuse_unread(self) -> None:
        """Refuses the user's settings of our classes that building the run did not read."""
        for (scope, name, argument), place in self._written.items():
            if not gin_names.is_ours(name):
                continue  # others may be called later, or in another process
            prefix = f"{scope}/" if scope else ""
            if any(
                used_name == name and argument in read and f"{used_scope}/".startswith(prefix)
                for (used_scope, used_name), read in gin.config._OPERATIVE_CONFIG.items()
            ):
                continue
            parameter = parameters_of(name).get(argument)
            if parameter is None or gin.config._CONFIG[scope, name][argument] != parameter.default:
                short = prefix + name.rpartition(".")[2]
                raise InputError(
                    f"{place}: {short}.{argument} is set, but this run never reads it. "
                    f"Remove the setting, or make the run use {short}."
                )

    def _read_file(self, path: Path, including: tuple[Path, ...]) -> None:
        text = self._texts.read(path, including=including) + "\n"
        text += implied_bindings(text)
        # So that `import` finds a module beside the file, or where it was for an earlier run.
        folders = [path.resolve().parent] if path.parent != BUNDLED else []
        for quoted in re.findall(f'^{_IMPORT_FOLDER}(".*")$', text, re.MULTILINE):
            with contextlib.suppress(ValueError):
                if os.path.isdir(folder := json.loads(quoted)):
                    folders.append(Path(folder))
        self.imports.folders = list(dict.fromkeys([*self.imports.folders, *folders]))
        self.imports.note_names(text)
        with self.imports.searched():
            self._read_source(_Source(text, path), (*including, path.resolve()))

    def _read_source(self, source: _Source, including: tuple[Path, ...]) -> None:
        # A long list that is given in Python arrives as a parameter, and is stored in config.gin.
        is_limited = source.path is not None and not self._is_stored
        if is_limited:
            _check_line_lengths(source)

        def count(token: tokenize.TokenInfo) -> None:
            self._tokens += is_limited
            if self._tokens > _MOST_TOKENS:
                raise InputError(
                    f"{source.place(token.start[0])}: the files have more than the limit of "
                    f"{_MOST_TOKENS:,} words, signs and lines. Keep data in a file of its own."
                )

        for statement in _statements(source, on_token=count):
            place = source.place(statement.location.line_num)
            if isinstance(statement, config_parser.IncludeStatement):
                found = find_file(statement.filename, source.path, f"{place}: ", including)
                self._read_file(found, including)
            elif isinstance(statement, config_parser.ImportStatement):
                if statement.format() not in self._imported:
                    _import(statement, place)
                    self._imported.add(statement.format())
            elif isinstance(statement, config_parser.BindingStatement):
                key = self._bind(statement, place)
                # What a bundled file sets may fall out of use through the user's overrides.
                if source.path is None or source.path.parent != BUNDLED:
                    self._written[key] = place

    def _bind(self, statement: Any, place: str) -> Key:
        macros, delegate = [], gin.config.ParserDelegate()

        def for_gin(name: Macro | Reference) -> Any:
            if isinstance(name, Reference):
                _look_up(name.selector, place)
                return delegate.configurable_reference(name.scoped_selector, name.is_called)
            if not gin.config._CONSTANTS.matching_selectors(name.name):
                macros.append(name.name)
            return delegate.macro(name.name)

        try:
            value = replaced(statement.value, for_gin)
        except InputError:
            raise
        except ValueError as error:  # a constant's name is ambiguous
            raise InputError(f"{place}: {describe(error)}") from error
        scope, name, argument = statement.scope, statement.selector, statement.arg_name
        prefix = f"{scope}/" if scope else ""
        if argument:
            key = scope, _look_up(name, place), argument
            self._settings[f"{prefix}{name.rpartition('.')[2]}.{argument}"] = statement.value
        else:
            key = prefix + name, "gin.macro", "value"
            self._macros[prefix + name] = statement.value
        try:
            gin.bind_parameter(key, value)
        except ValueError as error:
            valid = parameters_of(key[1])
            remedy = suggest(argument, valid) or f" It has {', '.join(valid)}."
            raise InputError(f"{place}: {name} has no setting {argument!r}.{remedy}") from error
        self._macro_uses[key] = macros, place
        return key


def _check_line_lengths(source: _Source) -> None:
    if match := re.search(f"^.{{{_LONGEST_LINE + 1}}}", source.text, re.MULTILINE):
        line = source.text.count("\n", 0, match.start()) + 1
        raise InputError(
            f"{source.place(line)} is longer than the limit of {_LONGEST_LINE:,} characters. "
            "Keep data in a file of its own."
        )


def find_file(name: str, beside: Path | None, prefix: str, skip: Sequence[Path] = ()) -> Path:
    given = Path(os.path.expanduser(name))  # Path's own method raises for an unknown user
    candidates = [given, *([beside.parent / given] if beside else []), BUNDLED / given]
    try:
        found = [path for path in candidates if _is_file(path)]
    except OSError as error:
        raise InputError(
            f"{prefix}The gin file '{shortened(name, most=60)}' cannot be opened: "
            f"{error.strerror}. Check its name and its folder."
        ) from error
    if beside and beside.parent == BUNDLED:  # ALF has an atari.gin too
        found = [path for path in found if not IMPORTS_ALF.search(read_text(path, _MOST_BYTES))]
    if found:
        # A file may include the bundled one of its own name.
        return next((path for path in found if path.resolve() not in skip), found[0])
    bundled = sorted(path.name for path in BUNDLED.glob("*.gin"))
    nearby = [str(given.parent / p.name) for c in candidates for p in c.parent.glob("*.gin")]
    raise MissingFile(
        f"{prefix}There is no gin file '{shortened(name)}'."
        + (suggest(name, [*nearby, *bundled]) or f" The bundled ones are {', '.join(bundled)}.")
    )


def _is_file(path: Path) -> bool:
    """A pipe counts as one."""
    try:
        return not stat.S_ISDIR(path.stat().st_mode)
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return False


def _statements(source: _Source, on_token: Callable[[tokenize.TokenInfo], None]) -> Iterator[Any]:
    try:
        yield from Parser(source.text, on_token=on_token)
    except InputError:
        raise
    except SyntaxError as error:
        # Before Python 3.12, the tokenizer gives a quote that is not closed as a stray sign.
        if error.text and error.offset is not None and _is_open_quote(error.text, error.offset):
            raise unclosed_quote(source.place(error.lineno)) from error
        reason = re.sub(
            "^malformed node.*", "the value cannot be read.", str(error.msg).splitlines()[0]
        )
        example = "create_environment.env_name='CartPole-v1'"
        raise InputError(
            f"{source.place(error.lineno)}: {reason} A setting reads Name.argument = value, with "
            f"any text in quotes: {example if source.path else json.dumps(example)}"
        ) from error
    except tokenize.TokenError as error:
        raise InputError(
            f"{source.place(error.args[1][0])}: a bracket or a quote is not closed."
        ) from error
    except (RecursionError, MemoryError):
        raise too_deep(str(source.path or source.place(None))) from None
    except (TypeError, ValueError) as error:
        raise InputError(f"{source.path or source.place(None)}: {describe(error)}") from error


def _is_open_quote(line: str, start: int) -> bool:
    return line.startswith(("'", '"'), start) and not re.match(QUOTED, line[start:])


def unclosed_quote(place: str) -> InputError:
    return InputError(f"{place}: a quote is not closed. End the text with a quote like its first.")


def _import(statement: Any, place: str) -> None:
    if statement.module.startswith("__gin__"):
        raise InputError(f"{place}: dynamic registration is not supported; use @gin.configurable.")
    try:
        gin.parse_config(statement.format())
    except Exception as error:
        reason = re.sub(r"\n  In bindings string.*\n.*", "", describe(error))
        if isinstance(error, ModuleNotFoundError):
            reason += ". Install it, or run from the folder that holds it."
        raise InputError(f"{place}: importing {statement.module} failed: {reason}") from error


def matches_of(name: str) -> list[str]:
    """Returns the full gin names that match `name`.

    A wrapper or a callback is registered on demand, if `name` includes its module or if it is found
    in `gymnasium.wrappers` or in an imported module.
    """
    if not gin.config._REGISTRY.matching_selectors(name):
        module, _, short = name.rpartition(".")
        imported = [each.module for each in gin.config._IMPORTS]
        for each in [module] if module else [*sorted(imported), "gymnasium.wrappers"]:
            with contextlib.suppress(ImportError):
                if name_in_gin(each, short):
                    gin.parse_config(f"import {each}")  # config.gin gives it by its short name
                    break
    return list(gin.config._REGISTRY.matching_selectors(name))


def _look_up(name: str, place: str) -> str:
    matches = matches_of(name)
    if len(matches) > 1:
        raise InputError(f"{place}: {name} is ambiguous. Write {' or '.join(sorted(matches))}.")
    if not matches:
        known = [full.rpartition(".")[2] for full, _ in gin.config._REGISTRY.items()]
        remedy = (
            suggest(name, known)
            or " Import its module, and unless it is a wrapper or a callback, mark it "
            "@gin.configurable."
        )
        raise InputError(f"{place}: gin knows no {name}.{remedy}")
    return matches[0]


def parameters_of(full_name: str) -> dict[str, inspect.Parameter]:
    return dict(inspect.signature(gin.config._REGISTRY[full_name].wrapped).parameters)


class GinTables:
    """A separate set of gin bindings, at first empty. Registered names stay shared with gin."""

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
