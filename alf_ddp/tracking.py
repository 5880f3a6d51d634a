"""A program that follows a run's `metrics.jsonl` and sends it to a tracker. It loads no torch.

Its arguments are the kind of tracker, the run's folder, and the tracker's options as JSON. It ends
when a line on its standard input says how the run has ended, or when that input closes.
"""

import ast
import json
import os
import re
import secrets
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, NoReturn

from alf_ddp import run_folder

FINISHED, STOPPED, FAILED = "finished", "stopped", "failed"
FORMAT_VERSION = 1

_POLL_SECONDS = 0.2
_LAST_SECONDS = {FINISHED: 60, STOPPED: 20, FAILED: 20}  # schedulers kill 30 s after their signal
_LONGEST_VALUE = 500  # that every store of MLflow takes

Row = dict[str, Any]


class _Memory:
    """Which of the tracker's runs this is, and the last step that it was given."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.id: str | None = None
        self.step = -1

    def load(self, place: list[Any]) -> None:
        """Another `place`, such as another project, gets a new run."""
        self._place = place
        with suppress(FileNotFoundError):
            content = json.loads(self._path.read_bytes())
            run_folder.check_version(content["format_version"])
            if content["place"] == place:
                self.id, self.step = content["id"], content["step"]

    def save(self) -> None:
        content = {"place": self._place, "id": self.id, "step": self.step}
        partial = self._path.with_suffix(".part")
        partial.write_text(json.dumps({"format_version": FORMAT_VERSION} | content))
        partial.replace(self._path)


class _Wandb:
    def __init__(self, folder: Path, options: Row, settings: Row, memory: _Memory) -> None:
        import wandb

        memory.load([options["entity"], options["project"]])
        memory.id = memory.id or secrets.token_hex(8)
        memory.save()
        defaults: Row = {"name": _name(folder), "group": _group(folder)}
        self._run = wandb.init(
            **defaults | {key: value for key, value in options.items() if value},
            id=memory.id,
            resume="allow",
            dir=folder / run_folder.TRACKERS,
            # Both would describe this process, and not the training.
            settings=wandb.Settings(console="off", x_disable_meta=True),
        )
        self._run.config.update(
            {k: _literal(v) for k, v in settings.items()}, allow_val_change=True
        )

    def send(self, row: Row) -> None:
        self._run.log(row, step=row["env_steps"], commit=True)

    def finish(self, ending: str) -> None:
        self._run.finish(exit_code=int(ending != FINISHED))


class _Mlflow:
    def __init__(self, folder: Path, options: Row, settings: Row, memory: _Memory) -> None:
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")  # the run tries again later
        import mlflow

        self._entities = entities = mlflow.entities
        uri = options["tracking_uri"] or mlflow.get_tracking_uri()
        # Two clients that set up one new database at once leave it broken.
        database = re.match("sqlite:///([^?]+)", uri)
        with _locked(Path(f"{database[1]}.lock")) if database else nullcontext():
            self._client = client = mlflow.MlflowClient(uri)
        experiment = options["experiment"] or os.environ.get("MLFLOW_EXPERIMENT_NAME", "Default")
        memory.load([re.sub("//[^/]*@", "//", client.tracking_uri), experiment])  # no password
        if memory.id is None:
            if client.get_experiment_by_name(experiment) is None:
                with suppress(mlflow.MlflowException):  # another seed may have been quicker
                    client.create_experiment(experiment)
            found: Any = client.get_experiment_by_name(experiment)
            tags = {"group": group} if (group := _group(folder)) else {}
            name = options["name"] or _name(folder)
            memory.id = client.create_run(found.experiment_id, tags=tags, run_name=name).info.run_id
            memory.save()
        self._id, stored = memory.id, client.get_run(memory.id).data
        memory.step = int(stored.metrics.get("env_steps", -1))  # the store knows best
        client.update_run(self._id, status="RUNNING")
        values = {_key(key): value[:_LONGEST_VALUE] for key, value in settings.items()}
        new = [entities.Param(k, v) for k, v in values.items() if k not in stored.params]
        # A parameter cannot change, as a run's limit may.
        changed = [entities.RunTag(k, v) for k, v in values.items() if stored.params.get(k, v) != v]
        client.log_batch(self._id, params=new, tags=changed)

    def send(self, row: Row) -> None:
        now, step = int(1000 * time.time()), row["env_steps"]
        metrics = [self._entities.Metric(_key(k), v, now, step) for k, v in row.items()]
        self._client.log_batch(self._id, metrics)

    def finish(self, ending: str) -> None:
        status = {FINISHED: "FINISHED", STOPPED: "KILLED", FAILED: "FAILED"}[ending]
        self._client.set_terminated(self._id, status)


def _follow(kind: str, folder: Path, options: Row, ending: "Future[str]") -> None:
    own = folder / run_folder.TRACKERS
    with _locked(own / f".{kind}.lock"):  # that of a start that was killed may still be sending
        description = json.loads((folder / run_folder.DESCRIPTION).read_bytes())
        memory, client = _Memory(own / f"{kind}.json"), _Wandb if kind == "wandb" else _Mlflow
        tracker = client(folder, options, description["settings"], memory)
        for row in _rows(folder / run_folder.METRICS, ending):
            if row["env_steps"] > memory.step:  # a resumed run makes some steps again
                tracker.send({key: value for key, value in row.items() if value is not None})
                memory.step = row["env_steps"]
                memory.save()
        tracker.finish(ending.result())


def last_step_sent(kind: str, folder: Path) -> int:
    with suppress(OSError, ValueError, LookupError):
        return int(json.loads((folder / run_folder.TRACKERS / f"{kind}.json").read_bytes())["step"])
    return -1


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    import fcntl  # which Windows lacks

    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as lock:
        with suppress(OSError):  # not every file system has locks
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _rows(path: Path, ending: "Future[str]") -> Iterator[Row]:
    position, is_last = 0, False
    while not is_last:
        with suppress(TimeoutError):
            ending.result(_POLL_SECONDS)
        is_last = ending.done()
        with path.open("rb") as file:
            file.seek(position)
            *lines, _ = file.read().split(b"\n")
        for line in lines:
            position += len(line) + 1
            if line.strip():
                yield json.loads(line)


def _name(folder: Path) -> str:
    return f"{group}/{folder.name}" if (group := _group(folder)) else folder.name


def _group(folder: Path) -> str | None:
    return folder.parent.name if (folder.parent / run_folder.GROUP).exists() else None


def _key(name: str) -> str:
    """With only the characters that MLflow allows."""
    return re.sub(r"[^\w./ -]", "_", name)[:250]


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
        _follow(sys.argv[1], Path(sys.argv[2]), json.loads(sys.argv[3]), end)
    except Exception as error:
        traceback.print_exc()
        _give_up(f"{type(error).__name__}: {error}")
