"""The real clients: Weights & Biases offline, and MLflow on a local database."""

import json
import sqlite3
import sys
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest

from alf_ddp import InputError
from alf_ddp.distributed import group
from alf_ddp.distributed.collectives import rank
from alf_ddp.training import MlflowTracker, WandbTracker
from tests.commands import metrics
from tests.training.test_callbacks import go
from tests.training.test_resume import kill
from tests.workers import in_workers


def wandb_records(folder):
    """Those of each start."""
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(Path(folder).glob("trackers/wandb/offline-run-*/*.wandb")):
        data, records, position, payload = path.read_bytes(), [], 7, b""
        while position + 7 <= len(data):  # LevelDB's log: pieces of records, in blocks of 32 kB
            if (room := -position % 2**15) < 7:
                position += room
            size, kind = (
                int.from_bytes(data[position + 4 : position + 6], "little"),
                data[position + 6],
            )
            payload += data[position + 7 : position + 7 + size]
            position += 7 + size
            if kind in (1, 4):
                records.append(Record.FromString(payload))
                payload = b""
        yield records


def as_dict(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def query(statement):
    with closing(sqlite3.connect("store.db")) as database:
        return database.execute(statement).fetchall()


def test_each_tracker_has_one_run_with_every_step_once_through_a_kill_and_other_workers():
    trackers = WandbTracker("p", tags=["t"]), MlflowTracker("e", "sqlite:///store.db")
    run = partial(go, "my run", *trackers, summary_interval=1, checkpoint_interval=3)
    kill(partial(run, num_iterations=7), 2, iteration=6)
    assert len(metrics("my run")) == 5
    # Once their run is gone, they send what it had written, and end.
    for name in ("wandb", "mlflow"):
        memory = Path(f"my run/trackers/{name}.json")
        wait_until(lambda file=memory: file.exists() and '"step": 100' in file.read_text())
    run(num_iterations=8)
    expected = [(row["env_steps"], pytest.approx(row["loss"])) for row in metrics("my run")]
    assert len(expected) == 8

    assert query("select name, status from runs") == [("my run", "FINISHED")]
    assert query("select step, value from metrics where key = 'loss' order by step") == expected
    limit = "select value from {} where key = 'TrainerConfig.num_iterations'"
    assert [query(limit.format(table)) for table in ("params", "tags")] == [[("7",)], [("8",)]]

    first, second = wandb_records("my run")
    runs = {(x.run.run_id, x.run.display_name) for x in first + second if x.HasField("run")}
    assert [name for _, name in runs] == ["my run"]
    rows = [as_dict(x.history.item) for x in first + second if x.HasField("history")]
    assert [(row["_step"], row["loss"]) for row in rows] == expected
    settings = [as_dict(x.config.update) for x in second if x.HasField("config")]
    assert any(each.get("TrainerConfig.num_iterations") == 8 for each in settings)
    assert [x.exit.exit_code for x in first + second if x.HasField("exit")] == [1, 0]


def wait_until(condition):
    deadline = time.monotonic() + 100
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_a_tracker_that_fails_costs_one_warning(capsys):
    result = go("run", MlflowTracker(tracking_uri="nothing://here"))
    assert result.iterations == 6
    (warning,) = [x for x in capsys.readouterr().err.splitlines() if x.startswith("warning")]
    assert "MlflowTracker has failed" in warning
    assert "nothing://here" in warning


def test_finished_runs_are_sent_later_and_side_by_side_to_one_new_store():
    def send():
        name = f"run-{rank()}"
        group.leave()  # so that each is a run of one worker
        go(name, MlflowTracker(tracking_uri="sqlite:///store.db"))

    for name in ("run-0", "run-1"):
        go(name)
    in_workers(send, 2)
    assert query("select status from runs") == [("FINISHED",)] * 2
    steps = query("select step from metrics where key = 'loss' order by step")
    assert [step for (step,) in steps] == [40, 40, 80, 80, 120, 120]


@pytest.mark.parametrize(
    ("tracker", "words"),
    [(WandbTracker(tags="a"), "a list of texts"), (MlflowTracker(3), "text, in quotes")],
)
def test_bad_options_are_refused(tracker, words):
    with pytest.raises(InputError, match=words):
        go("run", tracker)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(InputError, match="pip install wandb"):
        go("run", WandbTracker())
