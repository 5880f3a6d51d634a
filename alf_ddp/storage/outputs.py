"""The files that users ask for by name."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from alf_ddp.distributed.shared_files import replacing
from alf_ddp.errors import InputError, printable


@contextmanager
def output_file(path: Path, suffixes: Collection[str]) -> Iterator[Path]:
    """Gives a file to fill, which becomes `path` once it is whole. A bad `path` fails at once."""
    name = printable(str(path))
    if path.suffix.lower() not in suffixes:
        raise InputError(f"The file {name} must end in {' or '.join(suffixes)}.")
    try:
        if path.is_dir():
            raise IsADirectoryError(0, "It is a folder")
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as partial:
            partial.touch()
            yield partial
    except OSError as error:
        reason = error.strerror or error
        raise InputError(f"{name} cannot be written: {reason}. Choose another file.") from error
