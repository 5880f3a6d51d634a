"""A program that follows a run's `metrics.jsonl` and sends it to a tracker. It loads no torch.

Its arguments are those of `follow`. It ends when a line on its standard input says how the run has
ended, or when that input closes.

A client may only queue what it is given, and a kill loses that queue. Each start therefore finds
out what the tracker really holds, and sends the rest.
"""

import ast
import json
import os
import re
import secrets
import signal
import struct
import sys
import threading
import time
import traceback
import zlib
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NoReturn, Protocol
from urllib.parse import unquote, urlparse

from alf_ddp.common import run_folder

FINISHED, STOPPED, FAILED = "finished", "stopped", "failed"
FORMAT_VERSION = 1

_POLL_SECONDS = 0.2
_LAST_SECONDS = {FINISHED: 60, STOPPED: 20, FAILED: 20}  # schedulers kill 30 s after their signal
_ROWS_AT_ONCE = 500

# Limits that every store of MLflow accepts. A name leaves room for a few more characters.
_LONGEST_VALUE = 500
_LONGEST_NAME = 240

# W&B's offline files are in LevelDB's log format: a header, and then records in pieces that do not
# cross the border of a block. A piece starts with its checksum, its size and its type.
_FILE_HEADER_BYTES = 7
_BLOCK_BYTES = 2**15
_PIECE_HEADER = struct.Struct("<IHB")
_TYPES_THAT_END_A_RECORD = (1, 4)

Row = dict[str, Any]


class _Client(Protocol):
    def is_complete(self, last_step: int) -> bool:
        """Whether the tracker needs nothing more of a run that has finished at that step."""

    def start(self, settings: Row) -> None:
        """Makes the tracker's run, or continues it."""

    def send(self, rows: list[Row]) -> None:
        """Leaves out what the tracker already holds. A resumed run makes some steps again."""

    def finish(self, ending: str) -> None:
        """Waits until the tracker has everything."""


def follow(
    kind: str, folder: Path, options: Row, ending: "Future[str]", finished_at: int | None = None
) -> None:
    """Sends the summaries that the tracker lacks, and new ones until the run has ended.

    Args:
        kind: "wandb" or "mlflow".
        folder: the run's.
        options: the arguments of the tracker's callback.
        ending: will hold `FINISHED`, `STOPPED` or `FAILED`.
        finished_at: the last step of a run that had finished before this start.
    """
    own = folder / run_folder.TRACKERS
    with _locked(own / f".{kind}.lock"):  # the process of a killed start may still be sending
        state = _State(own / f"{kind}.json")
        connect = _Wandb if kind == "wandb" else _Mlflow
        client: _Client = connect(folder=folder, options=options, state=state)
        if finished_at is not None and client.is_complete(finished_at):
            return
        description = json.loads((folder / run_folder.DESCRIPTION).read_bytes())
        client.start(description["settings"])
        for rows in _new_rows(folder / run_folder.METRICS, ending):
            client.send(rows)
        client.finish(ending.result())


@dataclass(eq=False)
class _Entry:
    """One of the runs that a tracker keeps for this folder.

    Attributes:
        place: W&B's entity and project, or MLflow's address and experiment.
        step: the last that the client was given. It may not have arrived.
        confirmed_step: for W&B, the last that is known to have arrived. It is remembered because
            users move or delete offline files. The first release did not write it.
        server: for W&B, the address of a server that is known to have every step up to `step`.
    """

    place: list[str | None]
    id: str
    step: int = -1
    confirmed_step: int | None = None
    server: str | None = None


class _State:
    """The file `trackers/<kind>.json`. It has an entry for each place, the latest first."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.entries: list[_Entry] = []
        if not path.exists():
            return
        try:
            content = json.loads(path.read_bytes())
            version = int(content.pop("format_version"))
            others = content.pop("other_runs", [])
            if version <= FORMAT_VERSION:
                self.entries = [_Entry(**each) for each in (content, *others)]
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise ValueError(
                f"{path} is damaged. Restore it, or delete it to send everything to a new run"
            ) from error
        run_folder.check_version(version)

    def save(self, latest: _Entry) -> None:
        self.entries = [latest, *(each for each in self.entries if each is not latest)]
        content = {
            "format_version": FORMAT_VERSION,
            **asdict(latest),
            "other_runs": [asdict(each) for each in self.entries[1:]],
        }
        partial = self._path.with_suffix(".part")
        with partial.open("w") as file:
            json.dump(content, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(self._path)


class _Wandb:
    """Online, the server says what has arrived. Offline, the files of the earlier starts do."""

    def __init__(self, folder: Path, options: Row, state: _State) -> None:
        import wandb

        self._wandb, self._folder, self._state = wandb, folder, state
        self._options = {key: value for key, value in options.items() if value}
        # The client completes these from its environment variables and its settings files.
        given = {key: self._options.get(key) for key in ("entity", "project", "mode")}
        settings = wandb.Settings(**{key: value for key, value in given.items() if value})
        self._settings = wandb.setup(settings=settings).settings
        self._entry = self._find_entry(place_as_given=[options["entity"], options["project"]])
        self._confirmed_step = max(self._remembered_step(), self._last_step_in_files())
        if self._settings.mode != "disabled":
            self._entry.confirmed_step = self._confirmed_step
            state.save(self._entry)

    def is_complete(self, last_step: int) -> bool:
        if self._settings.mode == "disabled":
            return True
        is_offline = self._settings.mode in ("offline", "dryrun")
        if not is_offline and self._entry.server != self._settings.base_url:
            return False
        return self._confirmed_step >= last_step

    def start(self, settings: Row) -> None:
        defaults: Row = {"name": _name(self._folder), "group": _group(self._folder)}
        self._run = run = self._wandb.init(
            **defaults | self._options,
            id=self._entry.id,
            resume="allow",
            dir=self._folder / run_folder.TRACKERS,
            # Both would describe this process, and not the training.
            settings=self._wandb.Settings(console="off", x_disable_meta=True),
        )
        values = {key: _literal(value) for key, value in settings.items()}
        run.config.update(values, allow_val_change=True)
        # The run has the last word on the mode, which a login that times out can change.
        self._is_disabled, self._is_offline = run.disabled, run.offline
        if self._is_disabled or self._is_offline or self._settings.mode == "shared":
            self._step = self._confirmed_step
        else:
            self._step = run.step - 1  # a resumed run's next step follows the server's last

    def send(self, rows: list[Row]) -> None:
        if self._is_disabled:
            return
        for row in rows:
            if row["env_steps"] > self._step:
                self._step = row["env_steps"]
                self._run.log(row, step=self._step, commit=True)
        self._entry.step, self._entry.server = self._step, None
        self._state.save(self._entry)

    def finish(self, ending: str) -> None:
        self._run.finish(exit_code=int(ending != FINISHED))
        self._wandb.teardown()  # waits for W&B's service to close its files
        if self._is_disabled:
            return
        if self._is_offline:
            arrived = self._last_step_in_files()
        else:
            arrived, self._entry.server = self._step, self._settings.base_url
        self._entry.confirmed_step = max(self._confirmed_step, arrived)
        self._state.save(self._entry)
        if self._entry.confirmed_step < self._step:
            raise OSError("W&B has not written every summary to its file. The disk may be full")

    def _find_entry(self, place_as_given: list[str | None]) -> _Entry:
        place = [self._settings.entity, self._settings.project]
        for entry in self._state.entries:
            # The first release noted the callback's arguments, without the client's own settings.
            if entry.place == (place_as_given if entry.confirmed_step is None else place):
                entry.place = place
                return entry
        return _Entry(place=place, id=secrets.token_hex(8), confirmed_step=-1)

    def _remembered_step(self) -> int:
        if self._entry.confirmed_step is not None:
            return self._entry.confirmed_step
        # The first release also counted what was only queued, and what a disabled client dropped.
        # Its count is used only for a run that was online, which has no better record here.
        return self._entry.step if self._files(prefix="run") else -1

    def _last_step_in_files(self) -> int:
        return max(map(_recover_offline_file, self._files(prefix="offline-run")), default=-1)

    def _files(self, prefix: str) -> list[Path]:
        pattern = f"*wandb/{prefix}-*/run-{self._entry.id}.wandb"
        return list((self._folder / run_folder.TRACKERS).glob(pattern))


def _recover_offline_file(path: Path) -> int:
    """Gives the last step in a file that W&B wrote offline, or -1.

    A kill can leave the file empty, or end it inside a record. `wandb sync` stops with an error at
    such a file, so the part of a record is cut off, and a file without any run is deleted.
    """
    from wandb.proto.wandb_internal_pb2 import Record

    last_step, whole_bytes, has_run = -1, 0, False
    for content, end in _records(path):
        record, whole_bytes = Record.FromString(content), end
        has_run |= record.HasField("run")
        for item in record.history.item:
            if (item.key or ".".join(item.nested_key)) == "env_steps":
                last_step = max(last_step, int(json.loads(item.value_json)))
    if not has_run:
        path.unlink()
        return -1
    with path.open("r+b") as file:
        if path.stat().st_size > whole_bytes:
            file.truncate(whole_bytes)
        os.fsync(file.fileno())  # these steps are about to be noted as confirmed
    return last_step


def _records(path: Path) -> Iterator[tuple[bytes, int]]:
    """Each whole record of an offline file, with the position at which it ends."""
    data, position, content = path.read_bytes(), _FILE_HEADER_BYTES, b""
    while True:
        if (room := -position % _BLOCK_BYTES) < _PIECE_HEADER.size:
            position += room
        start = position + _PIECE_HEADER.size
        if start > len(data):
            return
        checksum, size, piece_type = _PIECE_HEADER.unpack_from(data, position)
        position = start + size
        piece = data[start:position]
        if checksum != zlib.crc32(bytes([piece_type]) + piece):
            # A kill leaves nothing after the broken piece, and a power cut may leave zeros.
            if size > _BLOCK_BYTES or data[position:].strip(b"\0"):
                raise ValueError(f"{path} is damaged. Move its folder out of the run's folder")
            return
        content += piece
        if piece_type in _TYPES_THAT_END_A_RECORD:
            yield content, position
            content = b""


class _Mlflow:
    """The store says what has arrived, for each metric, since a kill can come inside a row."""

    def __init__(self, folder: Path, options: Row, state: _State) -> None:
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")  # the run tries again later
        os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")  # or MLflow refuses a folder
        import mlflow

        self._mlflow, self._state = mlflow, state
        uri = options["tracking_uri"] or mlflow.get_tracking_uri()
        experiment = options["experiment"] or os.environ.get("MLFLOW_EXPERIMENT_NAME", "Default")
        self._is_file_store = urlparse(uri).scheme in ("", "file")
        # Two clients that set up one new store at once leave it broken, or with two experiments.
        path = self._local_path(uri)
        with _locked(Path(f"{path}.lock")) if path else nullcontext():
            self._client = client = mlflow.MlflowClient(tracking_uri=uri)
            if client.get_experiment_by_name(experiment) is None:
                with suppress(mlflow.MlflowException):  # another seed may have been quicker
                    client.create_experiment(experiment)
        found = client.get_experiment_by_name(experiment)
        if found is None:
            raise ValueError(f"MLflow cannot make the experiment {experiment!r}. Choose another")
        place: list[str | None] = [re.sub("//[^/]*@", "//", uri), experiment]  # no password
        entry = self._find_entry(place=place, experiment_id=found.experiment_id)
        if entry is None:
            run = client.create_run(
                experiment_id=found.experiment_id,
                tags={"group": group} if (group := _group(folder)) else {},
                run_name=options["name"] or _name(folder),
            )
            entry = _Entry(place=place, id=run.info.run_id)
        self._entry, entry.place = entry, place
        state.save(entry)
        self._stored = client.get_run(entry.id)
        self._last_steps = {each.key: each.step for each in self._stored.data.to_proto().metrics}
        self._names = _Names(stored=self._last_steps, are_paths=self._is_file_store)

    def is_complete(self, last_step: int) -> bool:
        has_finished = self._stored.info.status == "FINISHED"
        return has_finished and bool(self._last_steps.get("env_steps", -1) >= last_step)

    def start(self, settings: Row) -> None:
        self._client.update_run(self._entry.id, status="RUNNING")
        entities, stored = self._mlflow.entities, self._stored.data.params
        names = _Names(stored=stored, are_paths=self._is_file_store)
        params, tags = [], []
        for key, text in settings.items():
            name, value = names.of(key), text[:_LONGEST_VALUE]
            if name not in stored:
                params.append(entities.Param(key=name, value=value))
            elif stored[name] != value:  # a parameter cannot change, as a run's limit may
                tags.append(entities.RunTag(key=name, value=value))
        self._client.log_batch(self._entry.id, params=params, tags=tags, synchronous=True)

    def send(self, rows: list[Row]) -> None:
        now, metrics = int(1000 * time.time()), []
        for row in rows:
            step = row["env_steps"]
            for key in sorted(row):  # so that `loss` keeps its name, and not `loss/policy`
                name = self._names.of(key)
                if step > self._last_steps.get(name, -1):
                    self._last_steps[name] = step
                    metric = self._mlflow.entities.Metric(
                        key=name, value=row[key], timestamp=now, step=step
                    )
                    metrics.append(metric)
        self._client.log_batch(self._entry.id, metrics=metrics, synchronous=True)
        self._entry.step = self._last_steps["env_steps"]
        self._state.save(self._entry)

    def finish(self, ending: str) -> None:
        status = {FINISHED: "FINISHED", STOPPED: "KILLED", FAILED: "FAILED"}[ending]
        self._client.set_terminated(self._entry.id, status=status)

    def _local_path(self, uri: str) -> Path | None:
        if self._is_file_store:
            return Path(unquote(urlparse(uri).path))
        database = re.match("sqlite:///([^?]+)", uri)
        return Path(database[1]) if database else None

    def _find_entry(self, place: list[str | None], experiment_id: str) -> _Entry | None:
        """Asks the store, since one address can lead to two stores, and two to the same."""
        for entry in self._state.entries:
            try:
                info = self._client.get_run(entry.id).info
            except self._mlflow.MlflowException as error:
                # Servers refuse another store's id in many ways. At the run's own place, only this
                # answer means that the run is gone: an outage must not make a second one.
                if entry.place == place and error.error_code != "RESOURCE_DOES_NOT_EXIST":
                    raise
                continue
            if info.experiment_id == experiment_id and info.lifecycle_stage == "active":
                return entry
        return None


class _Names:
    """Gives each key a name of its own that MLflow accepts, and changes as few keys as it can.

    Every start goes through the keys in the same order, and so arrives at the same names.

    Args:
        stored: the names that the store already has.
        are_paths: the store keeps each name as a file, so `loss` cannot also be the folder of
            `loss/policy`. The one that comes later becomes `loss.policy`, or `loss_`.
    """

    def __init__(self, stored: Iterable[str], are_paths: bool) -> None:
        self._are_paths = are_paths
        self._by_key: dict[str, str] = {}
        self._files = set(stored)

    def of(self, key: str) -> str:
        if key not in self._by_key:
            self._by_key[key] = name = self._free_name(key)
            self._files.add(name)
        return self._by_key[key]

    def _free_name(self, key: str) -> str:
        name = re.sub(r"[^\w./ -]", "_", key)
        name = name.encode()[:_LONGEST_NAME].decode(errors="ignore")
        # Every store refuses a name that reads as another path, such as `a//b` or `../a`.
        parts = [part if part.strip(".") else "_" for part in name.split("/")]
        name = re.sub(r"^\.\.", "__", "/".join(parts))
        if self._are_paths and any(name.startswith(f"{file}/") for file in self._files):
            name = name.replace("/", ".")
        free, number = name, 1
        while free in self._by_key.values() or self._is_folder(free):
            free = f"{name}_" if number == 1 else f"{name}_{number}"
            number += 1
        return free

    def _is_folder(self, name: str) -> bool:
        return self._are_paths and any(file.startswith(f"{name}/") for file in self._files)


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    import fcntl  # which Windows lacks

    with ExitStack() as stack:
        # Not every file system has locks, and the folder around a store may be read-only.
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context(path.open("ab")), fcntl.LOCK_EX)
        yield


def _new_rows(path: Path, ending: "Future[str]") -> Iterator[list[Row]]:
    """All the summaries, a batch at a time as they are written, without the missing values."""
    position, is_last = 0, False
    while not is_last:
        with suppress(TimeoutError):
            ending.result(_POLL_SECONDS)
        is_last = ending.done()
        with path.open("rb") as file:
            file.seek(position)
            *lines, _ = file.read().split(b"\n")
        position += sum(len(line) + 1 for line in lines)
        lines = [line for line in lines if line.strip()]
        for first in range(0, len(lines), _ROWS_AT_ONCE):
            rows = map(json.loads, lines[first : first + _ROWS_AT_ONCE])
            yield [{key: value for key, value in row.items() if value is not None} for row in rows]


def _name(folder: Path) -> str:
    return f"{group}/{folder.name}" if (group := _group(folder)) else folder.name


def _group(folder: Path) -> str | None:
    return folder.parent.name if (folder.parent / run_folder.GROUP).exists() else None


def _literal(text: str) -> Any:
    try:
        return json.loads(json.dumps(ast.literal_eval(text)))
    except (ValueError, SyntaxError, TypeError):
        return text


def _await_the_end(ending: "Future[str]") -> None:
    ending.set_result(sys.stdin.readline().strip() or FAILED)
    time.sleep(seconds := _LAST_SECONDS[ending.result()])
    _give_up(f"it had not finished {seconds} s after the run")


def _give_up(reason: str) -> NoReturn:
    print(" ".join(reason.split()), flush=True)  # the last line is the run's warning
    os.killpg(os.getpid(), signal.SIGKILL)  # with any process that the client has started
    os._exit(1)


if __name__ == "__main__":
    for number in (signal.SIGTERM, signal.SIGUSR1):  # a scheduler signals every process
        signal.signal(number, lambda *_: None)
    end = Future[str]()
    threading.Thread(target=_await_the_end, args=(end,), daemon=True).start()
    try:
        follow(
            kind=sys.argv[1],
            folder=Path(sys.argv[2]),
            options=json.loads(sys.argv[3]),
            ending=end,
            finished_at=json.loads(sys.argv[4]),
        )
    except Exception as error:
        traceback.print_exc()
        _give_up(f"{type(error).__name__}: {error}")
