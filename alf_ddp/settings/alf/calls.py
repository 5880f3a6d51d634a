"""Looks up what ALF would call a class with, and collects what that becomes in our names."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from alf_ddp.common.gin_tree import Reference
from alf_ddp.common.text_files import shortened
from alf_ddp.errors import suggest
from alf_ddp.settings.alf.converters import Lacking
from alf_ddp.settings.alf.reading import AlfFiles, Statement
from alf_ddp.settings.alf.table import FORMER_NAMES, INHERITED, POSITIONS, Kind, settings_of

MISSPELT = 0.87  # likeness, below which a name is more likely another of ALF's

_ITS_OWN: Any = object()


class Line(NamedTuple):
    """A setting of ours. `origin` is None for a default."""

    name: str
    value: Any
    note: str = ""
    origin: Statement | None = None


@dataclass
class Draft:
    """A translation so far.

    Attributes:
        needs_simulator: the translation is to be trained, so a missing simulator is an obstacle.
        notes: on differences that no setting of ours goes with.
        obstacles: what cannot be had, by its statement, or by the name of a setting left out.
        is_partial: some class is unknown, so it is not known which settings ALF would read.
    """

    files: AlfFiles
    needs_simulator: bool
    lines: list[Line] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    ignored: dict[Statement, str] = field(default_factory=dict)
    obstacles: dict[Statement | str, str] = field(default_factory=dict)
    is_partial: bool = False

    def add(self, name: str, value: Any, note: str = "", origin: Statement | None = None) -> None:
        self.lines.append(Line(name, value, note, origin))

    def converted(self, statement: Statement, owner: str, argument: str) -> Any:
        """Its value as ours take it; or after noting why that cannot be, the default."""
        setting = settings_of(owner)[argument]
        try:
            return setting.convert(statement.value)
        except Lacking as lack:
            self.obstacles[statement] = str(lack)
            return None if setting.kind is Kind.IGNORED else setting.convert(setting.default)


class Call:
    """One use of a class or a function of the table, in gin's `scope`.

    Making it deals with the settings that have no counterpart.

    Args:
        given: the arguments that the reference to it has.
    """

    def __init__(
        self, draft: Draft, name: str, scope: str = "", given: dict[str, Statement] | None = None
    ) -> None:
        self.draft, self.name, self._scope, self._given = draft, name, scope, given or {}
        self._settings = settings_of(name)
        for argument in self._given.keys() - self._settings.keys():
            draft.obstacles[self._given[argument]] = unknown_setting(name, argument)
        for argument, setting in self._settings.items():
            has_none = setting.kind in (Kind.CLOSE, Kind.IGNORED, Kind.FIXED)
            if has_none and (statement := self.statement(argument)):
                self.get(argument)
                if setting.kind is Kind.IGNORED:
                    draft.ignored[statement] = setting.note
                elif setting.kind is Kind.CLOSE and statement.value != setting.default:
                    self.remark(argument)

    def statement(self, argument: str) -> Statement | None:
        """The one that sets `argument`, which then counts as used."""
        if argument in self._given:
            return self._given[argument]
        base, inherited = INHERITED.get(self.name, ("", ()))
        scopes = self._scope.split("/")
        for owner in (self.name, base) if argument in inherited else (self.name,):
            for depth in range(len(scopes), -1, -1):
                for name in (argument, *FORMER_NAMES.get(argument, ())):
                    if found := self.draft.files.bindings.get(
                        ("/".join(scopes[:depth]), owner, name)
                    ):
                        found.is_used = True
                        return found
        return None

    def get(self, argument: str) -> Any:
        setting, statement = self._settings[argument], self.statement(argument)
        if statement is None:
            return setting.convert(setting.default)
        return self.draft.converted(statement, self.name, argument)

    def part(self, argument: str, otherwise: str | None = None) -> "Call | None":
        """Returns the `Call` of the class that `argument` names; None if unknown or not set."""
        reference, statement = self.get(argument), self.statement(argument)
        if statement in self.draft.obstacles:
            self.draft.is_partial = True
            return None
        reference = reference or self._settings[argument].default or otherwise
        if isinstance(reference, str):
            reference = Reference(reference)
        return reference and self.follow(argument, reference)

    def follow(self, argument: str, reference: Reference) -> "Call":
        """`reference` is in the value of `argument`. Without a scope, it has this call's."""
        given = {}
        for name, value in reference.arguments.items():
            origin = self.statement(argument)
            assert origin is not None
            name = POSITIONS.get((reference.name, name), name)
            text = f"{name}={value!r} in {shortened(origin.text)}"
            where = origin.place, text, origin.number, origin.is_parameter
            given[name] = Statement(*where, reference.scope, reference.selector, name, value)
        return Call(self.draft, reference.name, reference.scope or self._scope, given)

    def put(
        self, argument: str, owner: str = "", value: Any = _ITS_OWN, noted: bool = True
    ) -> None:
        """Adds the alf_ddp setting that corresponds to ALF's `argument` to the draft.

        The setting belongs to the class `owner`, unless the table names another class.
        """
        setting = self._settings[argument]
        name = setting.ours if "." in setting.ours else f"{owner or self.name}.{setting.ours}"
        value = self.get(argument) if value is _ITS_OWN else value
        self.draft.add(name, value, setting.note if noted else "", self.statement(argument))

    def copy(self, owner: str = "") -> None:
        """Calls `put` for each argument whose value the table says to copy."""
        for argument, setting in self._settings.items():
            if setting.kind is Kind.COPIED:
                self.put(argument, owner)

    def note(self, argument: str) -> str:
        return self._settings[argument].note

    def remark(self, argument: str) -> None:
        """Gives the table's note, where no setting of ours goes with it."""
        setting, statement = self._settings[argument], self.statement(argument)
        value = statement.value if statement else setting.default
        self.draft.notes.append(f"ALF's {self.name}.{argument} is {value!r}. {setting.note}")

    def refuse(self, argument: str, why: str) -> None:
        default = f"{self.name}.{argument} is left at {self._settings[argument].default!r}"
        self.draft.obstacles.setdefault(self.statement(argument) or default, why)


def unknown_setting(owner: str, argument: str) -> str:
    if argument.isdigit():
        return f"Name each argument of {owner}, as in name=value."
    remedy = suggest(argument, settings_of(owner), MISSPELT)
    return f"{owner}.{argument} has no counterpart here.{remedy}"
