"""File operations that stay safe beside other processes, and when this one is killed."""

import errno
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from alf_ddp.distributed.collectives import all_gather, patiently, rank, world_size
from alf_ddp.errors import InputError, printable

_VISIBLE_SECONDS = 10  # for a new file to show on another host


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a file to write. Readers of `path` find the old content or the new, never a part."""
    partial = path.with_name(f".{path.name}.part")
    try:
        yield partial
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def sync(path: Path) -> None:
    """Has a file's content, or a folder's list of names, reach the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def require_shared(folder: Path) -> None:
    """Refuses a folder that is not the same on all hosts. Every worker calls this."""
    if world_size() > 1 and (strangers := _unshared_workers(folder)):
        raise InputError(
            f"Worker {strangers[0]} does not see worker 0's folder {folder}. All hosts must "
            "share it, for the checkpoints: give a --root_dir on a network file system."
        )


def _unshared_workers(folder: Path) -> list[int]:
    token = folder / f".shared-{secrets.token_hex(8)}"
    if rank() == 0:
        token.touch()
    try:
        token = all_gather(token, "the check of the storage")[0]
        with patiently("the check of the storage"):
            deadline = time.monotonic() + _VISIBLE_SECONDS
            while not (seen := token in folder.glob(".shared-*")) and time.monotonic() < deadline:
                time.sleep(0.2)
        return [w for w, ok in enumerate(all_gather(seen, "the check of the storage")) if not ok]
    finally:
        if rank() == 0:
            token.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)


def take_folder(folder: Path, patience: float, setting: str) -> IO[bytes]:
    """Creates and locks `folder`. The lock lasts until the returned file is closed.

    Args:
        patience: how many seconds to wait for another run to release the folder.
        setting: the name of the flag or argument that chooses the folder, for error messages.
    """
    deadline = time.monotonic() + patience
    if any("\ud800" <= char <= "\udfff" for char in str(folder)):  # how Python holds such bytes
        raise InputError(
            f"The name {printable(str(folder))} is not UTF-8, which safetensors and TensorBoard "
            f"need. Choose another {setting}."
        )
    with writing_into(folder, setting):
        folder.mkdir(parents=True, exist_ok=True)
        while (lock := try_lock(folder / ".lock")) is None:
            if time.monotonic() >= deadline:
                raise InputError(f"Another run is training in {folder}. Choose another {setting}.")
            time.sleep(0.2)
    return lock


@contextmanager
def writing_into(folder: Path, setting: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = "It is a file" if isinstance(error, FileExistsError) else error.strerror
        raise InputError(
            f"The run cannot be written to {printable(str(folder))}: {reason}. "
            f"Choose another {setting}."
        ) from error


def try_lock(path: Path) -> IO[bytes] | None:
    """A lock that lasts until the file is closed or its process dies; None if another has it."""
    # Imported here because Windows lacks it, and `signals` gives Windows a clear error.
    import fcntl

    file = path.open("ab")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    except OSError:
        pass  # Some cluster file systems have no locks, which must not prevent training there.
    return file
