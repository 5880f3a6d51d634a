"""CSV and TSV files of texts, or pairs of texts, and their labels, as people save them.

A row is read, or refused with its line number. Whatever had to be assumed is in `Table.notes`.
"""

import csv
import io
import os
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from bs4 import UnicodeDammit

from alf_ddp.errors import InputError, suggest

HEADER_LINES = 30  # how far down the header may be
NO_SEPARATOR = "\0"  # in a file of one column, a comma is part of the text
QUOTING = 'Put the field in quotes, and write each quote inside it as "".'
NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")
# Soft hyphens, spaces without width, marks of direction, and the selectors of an emoji's style.
INVISIBLE = re.compile("[\u00ad\u200b\u200e\u200f\u2060\ufe0e\ufe0f\ufeff]")

csv.field_size_limit(2**31 - 1)


class Row(NamedTuple):
    line: int
    texts: tuple[str, ...]  # one text, or a pair
    label: str | None
    cells: list[str]  # all columns, for writing the row out again


@dataclass
class Table:
    path: Path
    header: list[str]
    rows: list[Row]
    notes: list[str]


class Record(NamedTuple):
    line: int
    cells: list[str]
    source: list[str]  # its lines in the file


def read_table(
    path: Path, text_columns: Sequence[str], label_column: str | None, encoding: str | None = None
) -> Table:
    """Reads the named columns. Without a `label_column`, each row's label is None."""
    names = [*text_columns, *([label_column] if label_column is not None else [])]
    notes: list[str] = []
    try:
        lines = io.StringIO(_decode(path, encoding, notes), newline="").readlines()
        start, separator, header = _find_header(lines, names, path.suffix.lower() == ".tsv")
        if any(line.strip() and not line.startswith("sep=") for line in lines[:start]):
            notes.append(f"the header is line {start + 1}; what is above it is not read.")
        places = [_keys(header).index(_key(name)) for name in names]
        records = _records(lines, start, separator, len(header))
        rows = []
        for record in records:
            cells = _checked_cells(record, header, places)
            values = [cells[place].strip() for place in places]
            label = values.pop() if label_column is not None else None
            rows.append(Row(record.line, tuple(values), label, cells))
        if not rows:
            raise InputError("there are no rows below the header.")
        if spanning := [record for record in records if len(record.source) > 1]:
            labels = {row.label for row in rows}
            for record in spanning:
                _check_not_merged(record, separator, len(header), places[-1], labels)
            notes.append(
                f"quoted line breaks in {len(spanning)} of {len(rows)} rows, "
                f"first at line {spanning[0].line}."
            )
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return Table(
        path, header, _with_one_form_of_each_label(rows), [f"{path}: {note}" for note in notes]
    )


def label_names(table: Table) -> list[str]:
    """The classes of a training file, sorted."""
    first: dict[str | float, Row] = {}
    for row in table.rows:
        label = str(row.label)
        folded = _folded(label)
        other = first.setdefault(float(folded) if NUMBER.fullmatch(folded) else folded, row)
        if other.label != label:
            # Unless they differ in case alone, only their code points may tell the two apart.
            show = repr if str(other.label).casefold() == label.casefold() else ascii
            raise InputError(
                f"{table.path}: line {row.line} has the label {show(label)}, and line "
                f"{other.line} has {show(other.label)}. Spell each label in one way."
            )
    if not 2 <= len(first) <= max(20, len(table.rows) // 2):
        raise InputError(
            f"{table.path}: the number of different labels is {len(first)}, in {len(table.rows)} "
            "rows. A classifier needs two or more, with several rows each. Check --label_column."
        )
    return sorted(str(row.label) for row in first.values())


def check_labels(table: Table, known: Sequence[str]) -> None:
    """Refuses a label that is not `known`. Rewrites the others in their known Unicode form."""
    forms = {_composed(label): label for label in known}
    for index, row in enumerate(table.rows):
        label = forms.get(_composed(str(row.label)))
        if label is None:
            raise InputError(
                f"{table.path}: line {row.line} has the label {row.label!r}, which no training "
                f"row has.{suggest(str(row.label), known) or ' Correct it, or remove the row.'}"
            )
        table.rows[index] = row._replace(label=label)


def write_table(path: Path, rows: Iterable[Sequence[str]]) -> None:
    """Writes a CSV that is safe to open in a spreadsheet. It appears whole or not at all."""
    partial = path.with_name(f".{path.name}.partial")
    # Without the byte-order mark, Excel garbles accents.
    with partial.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, quoting=csv.QUOTE_ALL).writerows(map(_as_text, row) for row in rows)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def _as_text(cell: str) -> str:
    is_formula = cell.lstrip().startswith(("=", "+", "-", "@")) and not NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell


def _decode(path: Path, encoding: str | None, notes: list[str]) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"{error.strerror}. Give the path of a CSV or TSV file.") from None
    if encoding:
        try:
            return data.decode(encoding).removeprefix("\ufeff")
        except (LookupError, UnicodeDecodeError) as error:
            raise InputError(
                f"--encoding {encoding} does not fit ({error}). Try another."
            ) from None
    if not data:
        return ""
    text = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"])
    if "\0" in text.unicode_markup:
        raise InputError("this is not plain text. Save it as CSV UTF-8, or give its --encoding.")
    if not text.original_encoding.startswith("utf-"):
        notes.append(
            f"read as {text.original_encoding.title()}. If it is not, give its --encoding."
        )
    return text.unicode_markup


def _composed(text: str) -> str:
    """Unicode can write "é" as one character, or as "e" and an accent. This gives the first."""
    return unicodedata.normalize("NFC", text)


def _folded(text: str) -> str:
    """Without the differences of case, width, ligatures and invisible characters."""
    plain = unicodedata.normalize("NFKD", INVISIBLE.sub("", text))
    return unicodedata.normalize("NFKC", plain.casefold())


def _with_one_form_of_each_label(rows: list[Row]) -> list[Row]:
    """A label that has only one form keeps it, so that predictions match the user's own files."""
    forms: dict[str, str] = {}
    for label in {row.label for row in rows if row.label is not None}:
        composed = _composed(label)
        forms[composed] = composed if composed in forms else label
    return [
        row if row.label is None else row._replace(label=forms[_composed(row.label)])
        for row in rows
    ]


def _key(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", _folded(name).strip())


def _keys(names: Iterable[str]) -> list[str]:
    return [_key(name) for name in names]


def _find_header(lines: list[str], names: list[str], is_tsv: bool) -> tuple[int, str, list[str]]:
    """The index, separator and cells of the first line that names all the columns."""
    wanted = _keys(names)
    if len(set(wanted)) < len(wanted):
        raise InputError(f"the columns to read, {names}, must differ.")
    candidates = [
        (index, separator, next(csv.reader([line], delimiter=separator, skipinitialspace=True)))
        for index, line in enumerate(lines[:HEADER_LINES])
        for separator in "\t,;|"
        if line.strip()
    ]
    if not candidates:
        raise InputError(f"it is empty. It needs a header with the columns {names}, and rows.")
    # The first of equals wins, so that a row cannot be taken for the header.
    index, separator, cells = max(candidates, key=lambda c: len({*wanted} & {*_keys(c[2])}))
    if not {*wanted} & {*_keys(cells)}:
        index, separator, cells = max(candidates[:4], key=lambda c: len(c[2]))
    header = [cell.strip() for cell in cells]
    for name in names:
        count = _keys(header).count(_key(name))
        if count == 0:
            raise InputError(
                f"no column is named {name!r}; line {index + 1} has "
                f"{[cell[:30] for cell in header[:12]]}. Add a header, or name the columns with "
                "--text_column, --pair_column and --label_column."
            )
        if count > 1:
            raise InputError(f"line {index + 1} has {count} columns named {name!r}. Rename one.")
    if len(header) == 1 and not is_tsv:
        separator = NO_SEPARATOR
    return index, separator, header


def _records(lines: list[str], start: int, separator: str, width: int) -> list[Record]:
    """What is below the header, without the empty rows."""
    body = lines[start + 1 :]
    reader = csv.reader(body, delimiter=separator, strict=True, skipinitialspace=True)
    records, done, failure = [], 0, None
    try:
        for cells in reader:
            records.append(Record(start + 2 + done, cells, body[done : reader.line_num]))
            done = reader.line_num
    except csv.Error:
        failure = InputError(f"the row at line {start + 2 + done} has a stray quote. {QUOTING}")

    # Many TSVs know no quoting. If each line is a whole row, a quote must not join two of them.
    if separator == "\t" and (failure or (width > 1 and len(records) < len(body))):
        plain = [
            Record(number, line.rstrip("\r\n").split("\t"), [line])
            for number, line in enumerate(body, start + 2)
            if line.strip()
        ]
        if all(len(record.cells) == width for record in plain):
            return plain
    if failure:
        raise failure
    return [record for record in records if "".join(record.cells).strip()]


def _checked_cells(record: Record, header: list[str], places: list[int]) -> list[str]:
    """The record's cells, one for each column."""
    named = max(place for place, name in enumerate(header) if name) + 1
    if "".join(record.cells[named:]).strip():
        raise InputError(
            f"line {record.line} has {len(record.cells)} fields, and the header names {named}. "
            f"Does a text hold the separator? {QUOTING}"
        )
    cells = (record.cells + [""] * len(header))[: len(header)]
    for place in places:
        if not cells[place].strip():
            raise InputError(
                f"line {record.line} has nothing in the column {header[place]!r}. "
                "Fill it in, or remove the row."
            )
    if all(_key(cells[place]) == _key(header[place]) for place in places) and len(header) > 1:
        raise InputError(f"line {record.line} repeats the header. Remove it.")
    return cells


def _check_not_merged(
    record: Record, separator: str, width: int, label_place: int, labels: set[str | None]
) -> None:
    """Two stray quotes make one valid field of all that is between them."""

    def is_row(line: str) -> bool:
        cells = line.rstrip("\r\n").split(separator)
        if separator == "\t" and len(cells) == width:
            return True
        # The label's place, counted from either end: the text may hold separators.
        places = [p for p in (label_place, label_place - width) if -len(cells) <= p < len(cells)]
        return len(cells) > 1 and any(cells[place] in labels for place in places)

    if is_row(record.source[0]) and is_row(record.source[-1]):
        raise InputError(
            f"quotes join lines {record.line} to {record.line + len(record.source) - 1}, which "
            f"look like separate rows. {QUOTING} If they are one text, remove its line breaks."
        )
