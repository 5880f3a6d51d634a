"""Takes a folder for a run: a new one, or that of the same run to resume it."""

import itertools
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime
from pathlib import Path

from alf_ddp import run_folder
from alf_ddp.distributed.checkpoints import CheckpointFolder
from alf_ddp.distributed.files import lock_folder
from alf_ddp.errors import InputError, printable
from alf_ddp.training.changes import changes, settings_of
from alf_ddp.training.description import read_description

_RESULTS = (run_folder.EPISODES, run_folder.METRICS, run_folder.MODEL)


def has_checkpoint(folder: Path | None) -> bool:
    return folder is not None and CheckpointFolder(folder / run_folder.CHECKPOINTS).holds_any()


def has_trained(folder: Path | None) -> bool:
    """A run that failed in its first iteration has not, and its folder counts as new."""
    if folder is None:
        return False
    return has_checkpoint(folder) or any(_has_results(folder / name) for name in _RESULTS)


@contextmanager
def claim_folder(
    root_dir: Path | None, name: str, config_text: str, allow_change: bool, patience: float = 0
) -> Iterator[Path]:
    """Holds `root_dir`, or a new folder under `runs/`, so that no other run can use it.

    Args:
        patience: the seconds to wait for another process to let go of it.
    """
    with ExitStack() as stack:
        try:
            folder = root_dir or _new_folder(name)
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(lock_folder(folder, patience))
            if has_trained(folder):
                _require_same_run(folder, config_text, allow_change)
            else:
                _start_anew(folder)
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


def _require_same_run(folder: Path, config_text: str, allow_change: bool) -> None:
    if not has_checkpoint(folder) and not (folder / run_folder.UNSAVED).exists():
        raise InputError(
            f"{folder} holds results, but no checkpoint to resume from. Choose another --root_dir; "
            "--init_from can carry the weights over."
        )
    changed = changes(read_description(folder).settings, settings_of(config_text))
    if changed and not allow_change:
        raise InputError(
            f"{folder} holds a run with other settings: this would change "
            f"{printable('; '.join(changed))}. To go on with them, add --allow_config_change; for "
            "a new run, choose another --root_dir."
        )


def _start_anew(folder: Path) -> None:
    description = folder / run_folder.DESCRIPTION
    is_ours = description.exists() and b'"alf_ddp"' in description.read_bytes()
    for name in (run_folder.CONFIG, run_folder.DESCRIPTION):
        if (folder / name).exists() and not is_ours:
            raise InputError(
                f"The run would overwrite {folder / name}. Move it, or choose another --root_dir."
            )
    (folder / run_folder.UNSAVED).touch()


def _has_results(path: Path) -> bool:
    if not path.exists():
        return False
    with path.open("rb") as file:
        return file.read(100).strip() not in (b"", run_folder.EPISODES_HEADER.encode())
