"""Takes a run's folder, and keeps what defines the run there: `config.gin` and `run.json`."""

import itertools
import json
import platform
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import alf_ddp
from alf_ddp.common import run_folder
from alf_ddp.distributed.checkpoint_folder import CheckpointFolder
from alf_ddp.distributed.shared_files import take_folder, write_atomically, writing_into
from alf_ddp.errors import InputError
from alf_ddp.storage.model_file import reading

_PACKAGES = ("torch", "numpy", "gymnasium", "ale-py", "gin-config")
_RESULTS = (run_folder.EPISODES, run_folder.METRICS, run_folder.MODEL)


@dataclass(frozen=True)
class Description:
    """The content of `run.json`. A field that an older file lacks has its default.

    Attributes:
        blocks: the run's number of blocks, whether the run or the user chose it; 0 for none.
    """

    seed: int
    settings: dict[str, str]
    starts: list[dict[str, Any]] = field(default_factory=list)
    hidden_settings: dict[str, str] = field(default_factory=dict)
    observation_rules: int = 1
    blocks: int = 0


def read_description(folder: Path) -> Description:
    with reading(folder / run_folder.DESCRIPTION) as path:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
        run_folder.check_version(content["format_version"])
        settings, starts = dict(content.get("settings", {})), list(content["starts"])
        hidden, rules = content.get("hidden_settings", {}), content.get("observation_rules", 1)
        return Description(
            seed=int(content["seed"]),
            settings=settings,
            starts=starts,
            hidden_settings=dict(hidden),
            observation_rules=int(rules),
            # A run from before the choice of blocks has them only as a setting.
            blocks=int(content.get("blocks", settings.get("TrainerConfig.exact_blocks", 0))),
        )


def record_start(folder: Path, config_text: str, description: Description, **details: Any) -> None:
    """Writes `config.gin` and `run.json`, and adds this start to the list of the run's starts."""
    versions = {"alf_ddp": alf_ddp.__version__, "python": platform.python_version()}
    versions |= {name: metadata.version(name) for name in _PACKAGES}
    start = {"time": datetime.now().astimezone().isoformat(timespec="seconds"), **details}
    starts = read_description(folder).starts if (folder / run_folder.DESCRIPTION).exists() else []
    _write_description(
        folder, replace(description, starts=[*starts, start | {"versions": versions}])
    )
    write_atomically(folder / run_folder.CONFIG, config_text.encode())


def amend_start(folder: Path, **details: Any) -> None:
    """Adds `details` to the entry of the latest start in `run.json`."""
    description = read_description(folder)
    description.starts[-1].update(details)
    _write_description(folder, description)


def _write_description(folder: Path, description: Description) -> None:
    content = asdict(description) | {"seed": int(description.seed)}
    text = json.dumps({"format_version": run_folder.FORMAT_VERSION} | content, indent=2)
    write_atomically(folder / run_folder.DESCRIPTION, f"{text}\n".encode())


def has_checkpoint(folder: Path | None) -> bool:
    return folder is not None and CheckpointFolder(folder / run_folder.CHECKPOINTS).holds_any()


def has_trained(folder: Path | None) -> bool:
    """Whether the folder holds a checkpoint or results.

    The folder of a run that failed in its first iteration holds neither, and counts as new.
    """
    if folder is None:
        return False
    return has_checkpoint(folder) or any(_has_results(folder / name) for name in _RESULTS)


@contextmanager
def taken_folder(
    root_dir: Path | None, name: str, check_resume: Callable[[Path], None], patience: float = 0
) -> Iterator[Path]:
    """Locks `root_dir`, or a new folder under `runs/`, so that no other run can use it.

    Args:
        check_resume: raises if the folder holds a run that this one may not resume.
        patience: how many seconds to wait for another process to release the folder.
    """
    with writing_into(Path("runs"), "--root_dir"):
        folder = root_dir or _new_folder(name)
    with take_folder(folder, patience, "--root_dir"):
        if (folder / run_folder.GROUP).exists():
            raise InputError(
                f"{folder} holds the runs of several seeds. To resume them, give --seeds; for a "
                "single run, choose another --root_dir."
            )
        with writing_into(folder, "--root_dir"):
            if not has_trained(folder):
                _start_anew(folder)
            elif has_checkpoint(folder) or (folder / run_folder.UNSAVED).exists():
                check_resume(folder)
            else:
                raise InputError(
                    f"{folder} holds results, but no checkpoint to resume from. Choose another "
                    "--root_dir; --init_from can carry the weights over."
                )
        yield folder


@contextmanager
def taken_group_folder(root_dir: Path | None, name: str) -> Iterator[Path]:
    """Locks a folder that holds one run for each seed, as `taken_folder` does for one run."""
    with writing_into(Path("runs"), "--root_dir"):
        folder = root_dir or _new_folder(name)
    with take_folder(folder, 0, "--root_dir"):
        if (folder / run_folder.DESCRIPTION).exists():
            raise InputError(
                f"{folder} holds a single run. To resume it, leave out --seeds; for several, "
                "choose another --root_dir."
            )
        with writing_into(folder, "--root_dir"):
            (folder / run_folder.GROUP).touch()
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
