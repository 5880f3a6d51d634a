"""What defines a run in its folder: `config.gin` and `run.json`."""

import json
import platform
from dataclasses import dataclass
from datetime import datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import alf_ddp
from alf_ddp import run_folder
from alf_ddp.distributed.files import write_atomically
from alf_ddp.training.changes import changes, settings_of
from alf_ddp.training.reading import reading

_PACKAGES = ("torch", "numpy", "gymnasium", "ale-py", "gin-config")


@dataclass(frozen=True)
class Description:
    seed: int
    settings: dict[str, str]
    starts: list[dict[str, Any]]


def read_description(folder: Path) -> Description:
    with reading(folder / run_folder.DESCRIPTION) as path:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
        run_folder.check_version(content["format_version"])
        settings, starts = dict(content.get("settings", {})), list(content["starts"])
        return Description(int(content["seed"]), settings, starts)


def record_start(
    folder: Path, config_text: str, seed: int, devices: list[str], **details: Any
) -> None:
    """Makes `config_text` the run's, and adds this start to the earlier ones."""
    versions = {"alf_ddp": alf_ddp.__version__, "python": platform.python_version()}
    start = {
        "time": datetime.now().astimezone().isoformat(timespec="seconds"),
        "workers": len(devices),
        "devices": devices,
        "versions": versions | {name: metadata.version(name) for name in _PACKAGES},
    } | details
    settings, starts = settings_of(config_text), []
    if (folder / run_folder.DESCRIPTION).exists():
        before = read_description(folder)
        starts = before.starts
        if changed := changes(before.settings, settings):
            start["changes"] = changed
    content = {"format_version": run_folder.FORMAT_VERSION, "seed": int(seed)}
    text = json.dumps(content | {"starts": [*starts, start], "settings": settings}, indent=2)
    write_atomically(folder / run_folder.DESCRIPTION, f"{text}\n".encode())
    write_atomically(folder / run_folder.CONFIG, config_text.encode())
