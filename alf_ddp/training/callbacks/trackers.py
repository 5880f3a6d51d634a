"""Callbacks that send a run to Weights & Biases or MLflow, through `tracker_process.py`."""

import importlib.util
import json
import logging
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from alf_ddp.common import run_folder
from alf_ddp.environments import EnvironmentRecipe
from alf_ddp.errors import InputError, missing_extra, printable
from alf_ddp.training.callbacks import tracker_process
from alf_ddp.training.callbacks.bundled import BundledCallback
from alf_ddp.training.callbacks.callback import Metrics
from alf_ddp.training.config import TrainerConfig

if TYPE_CHECKING:
    from alf_ddp.training.callbacks.runner import Run

_log = logging.getLogger(__name__)

_RETRY_SECONDS = 300


class Tracker(BundledCallback):
    """The base class of callbacks that send a run to an experiment tracker.

    The tracker's client runs in its own process, so that it cannot stall, crash or reseed the run.
    """

    kind: ClassVar[str]
    _process: "subprocess.Popen[bytes] | None" = None

    def check(self, config: TrainerConfig, recipe: EnvironmentRecipe) -> None:
        for name, value in self._options().items():
            is_list = name == "tags" and isinstance(value, list | tuple)
            texts = value if is_list else [] if value is None else [value]
            if (name == "tags" and not is_list) or not all(isinstance(x, str) for x in texts):
                form = "a list of texts" if name == "tags" else "text, in quotes"
                raise InputError(f"{type(self).__name__}.{name} is {value!r}; it must be {form}.")
        if importlib.util.find_spec(self.kind) is None:
            raise missing_extra(type(self).__name__, self.kind)

    def catch_up(self, folder: Path, env_steps: int) -> None:
        """Sends whatever the tracker still lacks of a run that has already finished."""
        # Only the client knows where it sends to, and what has arrived there.
        self._follow(folder, finished_at=env_steps)
        self._end(tracker_process.FINISHED)
        self.close()

    def on_start(self, run: "Run") -> None:
        if run.is_chief:
            self._follow(run.root_dir)

    def on_summary(self, run: "Run", metrics: Metrics) -> None:
        if self._has_failed() and time.monotonic() - self._started > _RETRY_SECONDS:
            self._start()

    def on_end(self, run: "Run") -> None:
        if self._has_failed() and run.is_finished:
            self._start()
        self._end(tracker_process.FINISHED if run.is_finished else tracker_process.STOPPED)

    def close(self) -> None:
        if self._process is None:
            return
        if self._has_ended:
            self._process.wait()  # it keeps a time limit itself
            self._has_failed()
        else:  # Training has failed. Do not delay its error by waiting for the tracker.
            self._tell(tracker_process.FAILED)
        self._process = None

    def _options(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)}  # type: ignore[arg-type]

    def _follow(self, folder: Path, finished_at: int | None = None) -> None:
        self._folder, self._finished_at = folder.absolute(), finished_at
        self._has_warned = self._has_ended = False
        self._log_file = self._folder / run_folder.LOGS / f"{self.kind}.log"
        self._start()

    def _end(self, ending: str) -> None:
        self._has_ended = True
        self._tell(ending)

    def _start(self) -> None:
        self._tell(tracker_process.FAILED)  # closes the pipe to an earlier one
        command = [
            sys.executable,
            "-P",
            tracker_process.__file__,
            self.kind,
            str(self._folder),
            json.dumps(self._options()),
            json.dumps(self._finished_at),
        ]
        paths = [str(Path(tracker_process.__file__).parents[3]), os.environ.get("PYTHONPATH", "")]
        self._started = time.monotonic()
        self._log_file.parent.mkdir(exist_ok=True)  # a finished run may have been tidied
        with self._log_file.open("ab") as log:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))},
                start_new_session=True,  # out of reach of Ctrl-C
            )

    def _tell(self, ending: str) -> None:
        if self._process and (pipe := self._process.stdin) and not pipe.closed:
            with suppress(BrokenPipeError), pipe:
                pipe.write(f"{ending}\n".encode())

    def _has_failed(self) -> bool:
        """Whether the tracker's process has failed. The first failure logs a warning."""
        if self._process is None or not self._process.poll():
            return False
        if not self._has_warned:
            self._has_warned = True
            lines = self._log_file.read_text("utf-8", "replace").strip().splitlines()
            _log.warning(
                "%s has failed: %s (more is in %s). The run does not depend on it. If anything "
                "is missing in the tracker at the end, give the same command again.",
                type(self).__name__,
                printable(lines[-1][:300]) if lines else "it was killed",
                self._log_file,
            )
        return True


@dataclass(eq=False)
class WandbTracker(Tracker):
    """A callback that sends the configuration and the metrics to one run of Weights & Biases.

    Args:
        project, entity, name, group, tags, mode: these are passed to `wandb.init`. By default,
            `name` is the name of the run folder. With `--seeds`, `group` defaults to the name of
            the folder that holds all the seeds.
    """

    kind = "wandb"

    project: str | None = None
    entity: str | None = None
    name: str | None = None
    group: str | None = None
    tags: Sequence[str] = ()
    mode: str | None = None


@dataclass(eq=False)
class MlflowTracker(Tracker):
    """A callback that sends the configuration and the metrics to one run of MLflow.

    Args:
        experiment: the name of the experiment, which is created if it does not exist. The default
            is the environment variable `MLFLOW_EXPERIMENT_NAME`, or else 'Default'.
        tracking_uri: the address of the tracking store. By default MLflow chooses it, for example
            from `MLFLOW_TRACKING_URI`.
        name: the name of the MLflow run. The default is the name of the run folder.
    """

    kind = "mlflow"

    experiment: str | None = None
    tracking_uri: str | None = None
    name: str | None = None

    def check(self, config: TrainerConfig, recipe: EnvironmentRecipe) -> None:
        super().check(config, recipe)
        if (uri := self.tracking_uri or "").endswith(".db") and ":" not in uri:
            raise InputError(f"MlflowTracker.tracking_uri is a file. Write 'sqlite:///{uri}'.")
