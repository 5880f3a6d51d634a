"""The log of a run's batch sizes, from which another run can take them."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from alf_ddp.distributed.files import write_atomically
from alf_ddp.errors import (
    InputError,
    check_integer,
    check_number,
    printable,
    what_is_wrong,
)

FILE_NAME = "batch_sizes.json"
FORMAT_VERSION = 1


class Choice(NamedTuple):
    """After `step` steps, `batch_size` took the place of `base`. `noise_scale` fixes the gain."""

    step: int
    batch_size: int
    base: int
    noise_scale: float | None


def write_choices(folder: Path, choices: Sequence[Choice]) -> None:
    lines = ",\n".join(json.dumps(choice._asdict()) for choice in choices)
    text = f'{{"format_version": {FORMAT_VERSION}, "choices": [\n{lines}\n]}}\n'
    write_atomically(folder / FILE_NAME, text.encode())


def read_choices(source: str | os.PathLike[str]) -> list[Choice]:
    """From a run's folder, or from the file itself."""
    path = Path(source).expanduser()
    path = path / FILE_NAME if path.is_dir() else path
    name = printable(str(path))
    remedy = f"Give the folder of a run whose batch size could grow, or its {FILE_NAME}."
    try:
        content = json.loads(path.read_bytes())
        is_newer = content["format_version"] > FORMAT_VERSION
        choices = [] if is_newer else [_checked(entry) for entry in content["choices"]]
    except OSError as error:
        raise InputError(f"{name} cannot be read: {error.strerror}. {remedy}") from error
    except (ValueError, LookupError, TypeError) as error:
        reason = printable(what_is_wrong(error)).rstrip(".")
        raise InputError(f"{name} is no list of batch sizes ({reason}). {remedy}") from error
    if is_newer:
        raise InputError(f"{name} has a format that is newer than this alf_ddp. Upgrade alf_ddp.")
    if not choices:
        raise InputError(f"{name} lists no batch size. {remedy}")
    return sorted(choices, key=lambda choice: choice.step)


def check_choices(choices: Sequence[Choice], base: int, most: int) -> None:
    for choice in choices:
        if choice.base != base or not base <= choice.batch_size <= most:
            raise InputError(
                f"The batch size to replay goes from {choice.base} to {choice.batch_size}, and "
                f"this run's from {base} up to {most}. Use the other run's settings."
            )


def _checked(entry: dict[str, object]) -> Choice:
    for field, least in (("step", 0), ("batch_size", 1), ("base", 1)):
        check_integer(field, entry[field], least)
    if entry["noise_scale"] is not None:
        check_number("noise_scale", entry["noise_scale"])
    return Choice._make(entry[field] for field in Choice._fields)
