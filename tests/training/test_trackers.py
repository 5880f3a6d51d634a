"""The real clients: Weights & Biases offline, and MLflow on a local database or folder."""

import json
import shutil
import sqlite3
import sys
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from alf_ddp import InputError
from alf_ddp.distributed.collectives import rank
from alf_ddp.distributed.processes import group
from alf_ddp.training import MlflowTracker, WandbTracker
from alf_ddp.training.callbacks import tracker_process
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
            assert position + 7 + size <= len(data), "`wandb sync` stops at half a record"
            payload += data[position + 7 : position + 7 + size]
            position += 7 + size
            if kind in (1, 4):
                records.append(Record.FromString(payload))
                payload = b""
        assert not payload, "`wandb sync` stops at half a record"
        assert any(record.HasField("run") for record in records), "`wandb sync` needs a run"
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


def test_a_finished_run_goes_to_a_new_place_when_the_command_is_given_again():
    go("run", WandbTracker(project="first"))
    go("run", WandbTracker(project="second"))
    assert wandb_steps("run") == {"first": [40, 80, 120], "second": [40, 80, 120]}


# The tests below call the trackers' program in this process, on summaries that they write.


def write_summaries(folder, steps, **values):
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "run.json").write_text(json.dumps({"settings": {"Adam.lr": "0.1"}}))
    rows = [{"env_steps": step, "loss": step / 2} | values for step in steps]
    Path(folder, "metrics.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))


@pytest.fixture
def follow(monkeypatch):
    """Ends at once, unless it is given an `ending` to wait for."""
    for name in ("MLFLOW_ALLOW_FILE_STORE", "MLFLOW_HTTP_REQUEST_MAX_RETRIES"):
        monkeypatch.setenv(name, "")  # so that what the program sets is undone
        monkeypatch.delenv(name)

    def follow(folder, tracker, finished_at=None, ending=None):
        if ending is None:
            ending = Future()
            ending.set_result(tracker_process.FINISHED)
        try:
            tracker_process.follow(
                kind=tracker.kind,
                folder=Path(folder).absolute(),
                options=asdict(tracker),
                ending=ending,
                finished_at=finished_at,
            )
        finally:
            if tracker.kind == "wandb":
                sys.modules["wandb"].teardown()  # as the end of its process would

    return follow


def wandb_steps(folder):
    """By project, in the order of the starts. Each project must have one run."""
    steps, ids = {}, {}
    for records in wandb_records(folder):
        run = next(record.run for record in records if record.HasField("run"))
        assert ids.setdefault(run.project, run.run_id) == run.run_id
        rows = [as_dict(x.history.item) for x in records if x.HasField("history")]
        steps.setdefault(run.project, []).extend(row["_step"] for row in rows)
    return steps


def as_first_released(path, **changes):
    """Gives the state file exactly the keys that the first release wrote."""
    content = json.loads(Path(path).read_text())
    old = {key: content[key] for key in ("place", "id", "step")}
    Path(path).write_text(json.dumps({"format_version": 1} | old | changes))


def copy_as_a_kill_would_leave_it(follow, last_step):
    """Copies "run" to "killed" while W&B has been given every row, and is still running."""
    state, ending = Path("run/trackers/wandb.json"), Future()
    with ThreadPoolExecutor() as threads:
        following = threads.submit(follow, "run", WandbTracker("p"), ending=ending)
        try:
            wait_until(lambda: state.exists() and f'"step": {last_step},' in state.read_text())
            shutil.copytree("run", "killed", symlinks=True)
        finally:
            ending.set_result(tracker_process.FAILED)
        following.result()


@pytest.mark.parametrize("is_first_release", [False, True])
def test_wandb_gets_the_rows_that_were_only_queued_at_a_kill(follow, is_first_release):
    write_summaries("run", range(1, 10))
    copy_as_a_kill_would_leave_it(follow, last_step=9)
    if is_first_release:
        as_first_released("killed/trackers/wandb.json")
    follow("killed", WandbTracker("p"), finished_at=9)
    assert wandb_steps("killed") == {"p": list(range(1, 10))}


@pytest.mark.parametrize("zeros", [0, 5000])
def test_wandb_gets_each_row_once_after_a_kill_inside_a_record(follow, zeros):
    write_summaries("run", range(1, 41), **{f"term/{n}": 0.5 for n in range(100)})
    follow("run", WandbTracker("p"))
    (file,) = Path("run").glob("trackers/wandb/offline-run-*/*.wandb")
    file.write_bytes(file.read_bytes()[:40_000] + bytes(zeros))
    as_first_released("run/trackers/wandb.json")  # which says that all 40 were sent
    write_summaries("run", range(1, 46))
    follow("run", WandbTracker("p"))
    assert wandb_steps("run") == {"p": list(range(1, 46))}
    assert any(record.HasField("history") for record in next(wandb_records("run")))


def test_an_offline_file_that_is_damaged_in_its_middle_is_left_as_it_is(follow):
    write_summaries("run", [1, 2])
    follow("run", WandbTracker("p"))
    (file,) = Path("run").glob("trackers/wandb/offline-run-*/*.wandb")
    file.write_bytes(damaged := file.read_bytes().replace(b"env_steps", b"ENV_STEPS", 1))
    with pytest.raises(ValueError, match="Move its folder"):
        follow("run", WandbTracker("p"))
    assert file.read_bytes() == damaged


def test_offline_files_that_were_taken_away_are_not_written_again(follow):
    write_summaries("run", [1, 2])
    follow("run", WandbTracker("p"))
    shutil.rmtree("run/trackers/wandb")
    write_summaries("run", [1, 2, 3])
    follow("run", WandbTracker("p"))
    assert wandb_steps("run") == {"p": [3]}


def test_wandb_gets_what_it_dropped_while_disabled(follow):
    write_summaries("run", [1, 2])
    follow("run", WandbTracker("p", mode="disabled"))
    follow("run", WandbTracker("p", mode="offline"), finished_at=2)
    write_summaries("run", [1, 2, 3])
    follow("run", WandbTracker("p", mode="disabled"))
    follow("run", WandbTracker("p", mode="offline"), finished_at=3)
    assert wandb_steps("run") == {"p": [1, 2, 3]}


def test_wandb_gets_what_it_dropped_while_disabled_in_the_first_release(follow):
    write_summaries("run", [1, 2])
    Path("run/trackers").mkdir()
    Path("run/trackers/wandb.json").write_text(
        '{"format_version": 1, "place": [null, "p"], "id": "5f0c1e2d3a4b6978", "step": 2}'
    )
    follow("run", WandbTracker("p"), finished_at=2)
    assert wandb_steps("run") == {"p": [1, 2]}
    assert list(Path("run/trackers/wandb").glob("offline-run-*-5f0c1e2d3a4b6978"))


def test_each_project_that_the_environment_names_gets_the_run_once(follow, monkeypatch):
    write_summaries("run", [1, 2])
    for start, project in enumerate(["a", "a", "b", "a", "b"]):
        monkeypatch.setenv("WANDB_PROJECT", project)
        follow("run", WandbTracker(), finished_at=2)
        if start == 0:
            as_first_released("run/trackers/wandb.json", place=[None, None])
    assert wandb_steps("run") == {"a": [1, 2], "b": [1, 2]}
    assert len(list(wandb_records("run"))) == 2  # a start with nothing to send leaves no folder


def test_online_the_server_says_what_has_arrived(follow, monkeypatch):
    """With a stand-in for the client, whose server has the steps in `arrived`."""
    write_summaries("run", [1, 2, 3])
    follow("run", WandbTracker("p"))  # offline files are not on the server
    arrived = [1]
    run = Mock(offline=False, disabled=False, step=2)
    run.log.side_effect = lambda row, step, commit: arrived.append(step)
    settings = SimpleNamespace(mode="online", entity=None, project="p", base_url="server")
    client = Mock(**{"setup.return_value.settings": settings, "init.return_value": run})
    monkeypatch.setitem(sys.modules, "wandb", client)
    for _ in range(2):
        follow("run", WandbTracker("p"), finished_at=3)
    assert (arrived, client.init.call_count) == ([1, 2, 3], 1)


def address(folder):
    """MLflow remembers its stores by address, so each test needs its own."""
    return Path(folder).absolute().as_uri()


def file_store(folder):
    """For each run, the steps and values of each metric."""
    return [
        {
            str(file.relative_to(metrics_folder)): [
                (int(line.split()[2]), float(line.split()[1]))
                for line in file.read_text().splitlines()
            ]
            for file in metrics_folder.rglob("*")
            if file.is_file()
        }
        for metrics_folder in Path(folder).glob("*/*/metrics")
    ]


def test_every_key_gets_a_name_of_its_own_in_mlflows_file_store(follow):
    names = {
        "loss/policy": "loss.policy",
        "loss/policy/a": "loss.policy.a",
        "eval/return": "eval/return",
        "a$": "a_",
        "a%": "a__",
        "../b//c/": "_/b/_/c/_",
        "é" * 200: "é" * 120,
    }
    values = {key: number for number, key in enumerate(names)}
    write_summaries("run", [2], **values)
    follow("run", MlflowTracker(tracking_uri=address("store")))
    with Path("run/metrics.jsonl").open("a") as file:
        file.write(json.dumps({"env_steps": 4, "loss": 2, "eval": 9} | values) + "\n")
    follow("run", MlflowTracker(tracking_uri=address("store")))
    expected = {names[key]: [(2, value), (4, value)] for key, value in values.items()}
    expected |= {"env_steps": [(2, 2), (4, 4)], "loss": [(2, 1), (4, 2)], "eval_": [(4, 9)]}
    assert file_store("store") == [expected]


def test_mlflow_gets_the_rest_of_a_row_that_was_stored_in_part(follow):
    write_summaries("run", [2])
    follow("run", MlflowTracker(tracking_uri=address("store")))
    as_first_released("run/trackers/mlflow.json")
    write_summaries("run", [2, 4], **{"loss/policy": 7})
    follow("run", MlflowTracker(tracking_uri=address("store")), finished_at=4)
    (run,) = file_store("store")
    assert (run["loss"], run["loss.policy"]) == ([(2, 1), (4, 2)], [(2, 7), (4, 7)])


def test_each_store_and_experiment_of_mlflow_gets_a_finished_run_once(follow):
    write_summaries("run", [2])
    whole = {"env_steps": [(2, 2)], "loss": [(2, 1)]}
    places = [("a", "e"), (address("b"), "e"), (address("a"), "e"), ("a", "other")]
    for uri, experiment in places:
        follow("run", MlflowTracker(experiment=experiment, tracking_uri=uri), finished_at=2)
    assert (file_store("a"), file_store("b")) == ([whole, whole], [whole])
    (lost,) = Path("b").glob("*/*/metrics")
    shutil.rmtree(lost.parent)
    follow("run", MlflowTracker(experiment="e", tracking_uri=address("b")), finished_at=2)
    assert file_store("b") == [whole]


@pytest.mark.parametrize(
    ("content", "words"),
    [("", "delete it to send"), ("[]", "is damaged"), ('{"format_version": 2}', "Upgrade")],
)
def test_a_state_file_that_cannot_be_read_is_refused(follow, content, words):
    Path("run/trackers").mkdir(parents=True)
    Path("run/trackers/mlflow.json").write_text(content)
    with pytest.raises(ValueError, match=words):
        follow("run", MlflowTracker(tracking_uri=address("store")))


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
