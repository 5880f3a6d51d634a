"""Reads the text files that people write."""

import codecs
import re
from pathlib import Path

from bs4 import UnicodeDammit

from alf_ddp.errors import InputError, printable


def read_text(path: Path, most_bytes: int = -1) -> str:
    """UTF-8, UTF-16 with a byte-order mark, or Windows-1252. All lines end in `\\n`."""
    name = shortened(str(path))
    try:
        with path.open("rb") as file:
            content, rest = file.read(most_bytes), file.read(1)
    except OSError as error:
        raise InputError(f"{name} cannot be read: {error.strerror}.") from error
    if rest:
        raise InputError(f"{name} is larger than the limit of {most_bytes:,} bytes. Shorten it.")
    content += b"\n" * (content in (b"", codecs.BOM_UTF8))  # or the library logs a failure
    text = UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""
    if "\0" in text:
        raise InputError(f"{name} is not a text file. Save it as plain text, in UTF-8.")
    return re.sub(r"\r\n?", "\n", text)


def shortened(text: str, most: int = 200) -> str:
    """What a user wrote, fit for a message: on one line, and without the middle if it is long."""
    if len(text) > most:
        text = f"{text[: most // 2]} ... {text[-(most // 2) :]}"
    return printable(text)
