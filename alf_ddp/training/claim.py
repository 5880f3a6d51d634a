"""Takes a folder for a new run, and writes what defines the run into it."""

import itertools
import json
import platform
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime
from importlib import metadata
from pathlib import Path

import alf_ddp
from alf_ddp import run_folder
from alf_ddp.distributed.files import try_lock, write_atomically
from alf_ddp.errors import InputError

_PACKAGES = ("torch", "numpy", "gymnasium", "ale-py", "gin-config")
_RESULTS = (run_folder.EPISODES, run_folder.METRICS, run_folder.MODEL)


@contextmanager
def claim_folder(
    root_dir: Path | None, name: str, config_text: str, seed: int, devices: list[str]
) -> Iterator[Path]:
    """Holds `root_dir`, or a new folder under `runs/`, so that no other run can use it."""
    with ExitStack() as stack:
        try:
            folder = root_dir or _new_folder(name)
            folder.mkdir(parents=True, exist_ok=True)
            lock = try_lock(folder / ".lock")
            if lock is None:
                raise InputError(f"Another run is training in {folder}. Choose another --root_dir.")
            stack.enter_context(lock)
            _require_unused(folder)
            (folder / run_folder.LOGS).mkdir(exist_ok=True)
            write_atomically(folder / run_folder.DESCRIPTION, _description(seed, devices).encode())
            write_atomically(folder / run_folder.CONFIG, config_text.encode())
        except OSError as error:
            reason = "It is a file" if isinstance(error, FileExistsError) else error.strerror
            raise InputError(
                f"The run cannot be written to {root_dir or 'runs'}: {reason}. "
                "Choose another --root_dir."
            ) from error
        yield folder


def _new_folder(name: str) -> Path:
    stem = re.sub(r"[^\w.-]+", "_", name)[:80] + datetime.now().strftime("-%Y%m%d-%H%M%S")
    Path("runs").mkdir(exist_ok=True)
    for attempt in itertools.count(1):
        folder = Path("runs", stem if attempt == 1 else f"{stem}-{attempt}")
        try:
            folder.mkdir()
            break
        except FileExistsError:
            continue
    return folder


def _require_unused(folder: Path) -> None:
    """A run that failed in its first iteration has no results, and may be started again."""
    if any(_has_results(folder / name) for name in _RESULTS):
        raise InputError(
            f"{folder} already holds a run, which this version cannot resume. "
            "Choose another --root_dir."
        )
    description = folder / run_folder.DESCRIPTION
    if description.exists() and b'"alf_ddp"' in description.read_bytes():
        return
    for name in (run_folder.CONFIG, run_folder.DESCRIPTION):
        if (folder / name).exists():
            raise InputError(
                f"The run would overwrite {folder / name}. Move it, or choose another --root_dir."
            )


def _has_results(path: Path) -> bool:
    if not path.exists():
        return False
    with path.open("rb") as file:
        return file.read(100).strip() not in (b"", run_folder.EPISODES_HEADER.encode())


def _description(seed: int, devices: list[str]) -> str:
    versions = {"alf_ddp": alf_ddp.__version__, "python": platform.python_version()}
    start = {
        "time": datetime.now().astimezone().isoformat(timespec="seconds"),
        "workers": len(devices),
        "devices": devices,
        "versions": versions | {name: metadata.version(name) for name in _PACKAGES},
    }
    content = {"format_version": run_folder.FORMAT_VERSION, "seed": int(seed), "starts": [start]}
    return json.dumps(content, indent=2) + "\n"
