"""A folder of checkpoints, of which all workers write parts. Only whole ones appear in it."""

import errno
import glob
import itertools
import json
import logging
import os
import re
import secrets
import shutil
import zlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from alf_ddp.common.tensor_files import file_content, stored_tensors
from alf_ddp.common.tensor_trees import join_state, split_state
from alf_ddp.distributed.collectives import all_gather, on_each_worker, rank, world_size
from alf_ddp.distributed.shared_files import sync
from alf_ddp.errors import InputError, TrainingError, printable

_log = logging.getLogger(__name__)

FORMAT_VERSION = 1

_MANIFEST = "manifest.json"
_DAMAGED = "DAMAGED"  # a note in a checkpoint that is neither used nor removed
_HOW_TO_USE = "Once the checkpoint is repaired, delete this note to have it used again."
_NAME = re.compile(r"(\d+)(?:-(\d+))?")
_CHUNK_BYTES = 2**22

_together = partial(on_each_worker, shared=OSError)  # if the disk fails one, it fails all


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint whose checksums have been verified.

    `passed_over` lists the newer checkpoints that were just found to be damaged.
    """

    path: Path
    parts: tuple[str, ...]
    passed_over: tuple[Path, ...]

    def read(self, part: str) -> Any:
        """The part's state, with a `StoredTensor` for each tensor."""
        outline = json.loads((self.path / f"{part}.json").read_bytes())
        return join_state(outline, stored_tensors(self.path / f"{part}.safetensors"))


class CheckpointFolder:
    """Every worker has one, on the same storage, and calls `save` and `latest` with the others."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._prefix = f".{path.name}.part-"  # of folders that are not, or no longer, whole

    def holds_any(self) -> bool:
        return bool(self._all())

    def save(self, step: int, parts: Callable[[], Mapping[str, Any]], keep: int) -> None:
        """Adds a checkpoint, and only then removes all but the last `keep`.

        Args:
            step: orders the checkpoints, and names this one.
            parts: gives this worker's states, under names that no other worker uses.
        """
        try:
            unfinished = _together("a checkpoint's folder", self._prepare)[0]
            written = _together("a checkpoint to be written", lambda: _write(unfinished, parts()))
            files = {name: entry for each in written for name, entry in each.items()}
            finish = partial(self._finish, unfinished, step, files, keep)
            _together("a checkpoint to be finished", finish)
        except OSError as error:
            if rank() == 0:
                self._sweep()
            raise TrainingError(
                f"A checkpoint could not be written to {printable(str(self._path))}: "
                f"{error.strerror or error}. Any earlier ones are intact. Fix the cause, and run "
                "the same command to resume."
            ) from error

    def latest(self) -> Checkpoint | None:
        """The newest that is not damaged; None if there has never been one."""
        try:
            return self._latest()
        except OSError as error:
            raise InputError(
                f"{error.filename or self._path} cannot be read: {error.strerror}."
            ) from error

    def by_step(self) -> dict[int, Path]:
        """The newest checkpoint of each step, but for those that are marked as damaged."""
        return {int(path.name.partition("-")[0]): path for path in self._usable()}

    @staticmethod
    def read_alone(path: Path, part: str) -> Any:
        """One part of a checkpoint, without the other workers. Raises ValueError if damaged."""
        files = _manifest(path)
        for name in (f"{part}.json", f"{part}.safetensors"):
            if _measured(path / name) != files[name]:
                raise ValueError(f"the checksum of {name} is wrong")
        return Checkpoint(path, (part,), ()).read(part)

    def _latest(self) -> Checkpoint | None:
        # Rank 0's list: a network file system may show another host an older one.
        everything, candidates = all_gather((self._all(), self._usable()), "the checkpoints")[0]
        damaged: dict[Path, str] = {}
        for path in reversed(candidates):
            findings = _together("a checkpoint to be verified", partial(_find_damage, path))
            if any(findings):
                damaged[path] = next(filter(None, findings))
                continue
            for other, damage in damaged.items() if rank() == 0 else ():
                _log.warning(
                    "The checkpoint %s is damaged (%s). Using %s.", other, damage, path.name
                )
                (other / _DAMAGED).write_text(f"{damage}. {_HOW_TO_USE}\n", encoding="utf-8")
            parts = [name.removesuffix(".json") for name in _manifest(path) if ".json" in name]
            return Checkpoint(path, tuple(parts), tuple(damaged))
        if everything:
            reasons = "; ".join(f"{path.name}: {damage}" for path, damage in damaged.items())
            raise InputError(
                f"Every checkpoint in {printable(str(self._path))} is damaged "
                f"({reasons or f'see their files {_DAMAGED}'}). Restore one from a copy, or start "
                "again in another folder."
            )
        return None

    def _all(self) -> list[Path]:
        found = {
            (int(match[1]), int(match[2] or 1)): path
            for path in self._path.glob("*")
            if (match := _NAME.fullmatch(path.name)) and path.is_dir()
        }
        return [found[key] for key in sorted(found)]

    def _usable(self) -> list[Path]:
        return [path for path in self._all() if not (path / _DAMAGED).exists()]

    def _prepare(self) -> Path:
        """Makes a folder for an unfinished checkpoint.

        Its name is new each time, because an NFS client would follow a reused name to the renamed
        folder.
        """
        inside = self._path / f"{self._prefix}{secrets.token_hex(8)}"
        if rank() == 0:
            self._sweep()
            inside.mkdir(parents=True)
            with suppress(OSError):  # the checkpoints may have a disk of their own
                return inside.rename(self._path.parent / inside.name)
        return inside

    def _finish(self, unfinished: Path, step: int, files: Mapping[str, Any], keep: int) -> None:
        if rank() != 0:
            return
        for name, entry in files.items():
            if (unfinished / name).stat().st_size != entry["bytes"]:
                raise OSError(errno.EIO, f"worker 0 does not see all of {name}")
        manifest = json.dumps({"format_version": FORMAT_VERSION, "files": files}, indent=1)
        _write_file(unfinished / _MANIFEST, [manifest.encode()])
        sync(unfinished)
        names = (f"{step:09d}" + (f"-{n}" if n > 1 else "") for n in itertools.count(1))
        unfinished.rename(next(p for name in names if not (p := self._path / name).exists()))
        sync(self._path)
        sync(unfinished.parent)
        for old in self._usable()[:-keep]:
            try:  # renamed first, so that no half of one is ever seen
                old.rename(unfinished.with_name(f"{unfinished.name}-{old.name}"))
            except OSError as error:
                _log.warning("The old checkpoint %s cannot be removed: %s.", old, error.strerror)
        self._sweep()

    def _sweep(self) -> None:
        for folder in (self._path, self._path.parent):
            for path in folder.glob(f"{glob.escape(self._prefix)}*"):
                path.unlink() if path.is_symlink() else shutil.rmtree(path, ignore_errors=True)


def _write(folder: Path, parts: Mapping[str, Any]) -> dict[str, dict[str, int]]:
    contents: dict[str, Iterable[bytes | memoryview]] = {}
    for name, state in parts.items():
        outline, tensors = split_state(state)
        contents[f"{name}.json"] = [json.dumps(outline).encode()]
        contents[f"{name}.safetensors"] = file_content(tensors)
    return {name: _write_file(folder / name, content) for name, content in contents.items()}


def _write_file(path: Path, content: Iterable[bytes | memoryview]) -> dict[str, int]:
    checksum = 0
    with path.open("xb") as file:
        for chunk in content:
            file.write(chunk)
            checksum = zlib.crc32(chunk, checksum)
        file.flush()
        os.fsync(file.fileno())
        return {"bytes": file.tell(), "crc32": checksum}


def _measured(path: Path) -> dict[str, int]:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            checksum = zlib.crc32(chunk, checksum)
        return {"bytes": file.tell(), "crc32": checksum}


def _manifest(path: Path) -> dict[str, dict[str, int]]:
    manifest = json.loads((path / _MANIFEST).read_bytes())
    if manifest["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"The checkpoint {printable(str(path))} has format version "
            f"{manifest['format_version']}, and this alf_ddp reads up to {FORMAT_VERSION}. "
            "Upgrade alf_ddp."
        )
    return dict(manifest["files"])


def _find_damage(path: Path) -> str | None:
    """What is wrong with this worker's share of the files."""
    try:
        files = _manifest(path)
        parts = [(x.name, f"{x.stem}.json") for x in path.glob("[!.]*.safetensors")]
        if not files or any(name not in files for part in parts for name in part):
            return f"{_MANIFEST} does not list all of its files"
        for name, expected in list(files.items())[rank() :: world_size()]:
            if _measured(path / name) != expected:
                return f"the checksum of {printable(name)} is wrong"
    except FileNotFoundError as error:
        return f"{printable(Path(error.filename).name)} is missing"
    except OSError as error:
        if error.errno != errno.EIO:  # such as a missing permission, which is no damage
            raise
        return "the disk cannot read it"
    except InputError:
        raise
    except (ValueError, LookupError, TypeError):
        return f"{_MANIFEST} cannot be read"
    return None
