import json
import os
import resource
import shutil
import signal
import tempfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load

from alf_ddp import InputError, TrainingError
from alf_ddp.common import tensor_files
from alf_ddp.common.tensor_files import Pieces, file_content
from alf_ddp.common.tensor_trees import join_state, read_tensors, split_state
from alf_ddp.distributed import checkpoint_folder
from alf_ddp.distributed.checkpoint_folder import CheckpointFolder
from alf_ddp.distributed.collectives import rank
from tests.workers import in_workers, outcomes

LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text()


def save(step, keep=2, size=100):
    parts = {f"part-{rank()}": {"values": torch.full((size,), step)}}
    CheckpointFolder(Path("saved")).save(step, lambda: parts, keep)


def latest_step():
    return CheckpointFolder(Path("saved")).latest().read("part-0")["values"].read()[0].item()


def files():
    return {path: path.read_bytes() for path in Path("saved").glob("*/*")}


@given(
    st.recursive(
        LEAVES,
        lambda inner: (
            st.lists(inner) | st.tuples(inner) | st.dictionaries(st.text() | st.integers(), inner)
        ),
        max_leaves=8,
    )
)
def test_plain_values_come_back_through_strict_json(state):
    text = json.dumps(split_state(state)[0], allow_nan=False)
    assert repr(join_state(json.loads(text), {})) == repr(state)


def is_known_to_safetensors(tensor):
    """Its older versions lack some types, and cannot load an empty tensor."""
    try:
        load(safetensors.torch.save({"x": torch.zeros(tensor.shape, dtype=tensor.dtype)}))
    except Exception:
        return False
    return True


def test_tensors_come_back_and_the_safetensors_package_reads_the_same():
    base = torch.arange(6).view(2, 3)
    state = {str(dtype): base.to(dtype).T for dtype in tensor_files._DTYPES}
    state |= {"scalar": torch.tensor(2.5), "one": base[:1, 1], "none": torch.empty(0, 3)}
    expected = state | {"pieces": torch.cat([base[1:], base[:1]])}
    state["pieces"] = Pieces([base[1:], base[:1]])
    known = [name for name in state if is_known_to_safetensors(expected[name])]
    theirs = load(b"".join(file_content({name: state[name] for name in known})))
    torch.testing.assert_close(theirs, {name: expected[name] for name in known}, rtol=0, atol=0)
    assert len(known) > 12

    folder = CheckpointFolder(Path("saved"))
    folder.save(
        1, lambda: {"part": [state, np.arange(3)[::-1], {"a/b": base, "a": {"b": -base}}]}, 1
    )
    tensors, array, alike = read_tensors(folder.latest().read("part"))
    torch.testing.assert_close(tensors, expected, rtol=0, atol=0)
    assert array.tolist() == [2, 1, 0]
    assert alike["a/b"].sum() == -alike["a"]["b"].sum() == 15


def test_a_part_that_does_not_arrive_fails_the_save_and_costs_no_checkpoint():
    def run():
        save(1)
        if rank() == 1:
            write, _ = checkpoint_folder._write, os.mkdir("elsewhere")
            checkpoint_folder._write = lambda _, parts: write(Path("elsewhere"), parts)
        save(2, keep=1)

    assert all(isinstance(error, TrainingError) for error in outcomes(run, 2))
    assert latest_step() == 1


def test_checkpoints_may_lie_on_another_disk_or_be_linked_from_an_archive():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as disk:
        Path("saved").symlink_to(disk)
        save(1)
        shutil.move("saved/000000001", "archive")
        Path("saved/000000001").symlink_to(Path("archive").resolve())
        save(2, keep=1)
        assert (os.listdir(disk), latest_step()) == (["000000002"], 2)
        assert Path("archive/manifest.json").exists()


def test_what_would_need_a_pickle_is_refused_by_its_name():
    with pytest.raises(InputError, match="cannot hold model/thing, which is a set"):
        split_state({"model": {"thing": {1}}})


def test_only_the_latest_are_kept():
    for step in (5, 10, 15):
        save(step)
    assert sorted(os.listdir("saved")) == ["000000010", "000000015"]
    assert (os.listdir(), latest_step()) == (["saved"], 15)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("part-0.safetensors", lambda data: data[:-1] + b"\1"),
        ("part-0.safetensors", lambda data: data[:-8]),
        ("part-0.json", lambda data: data.replace(b"values", b"valves")),
        ("part-0.json", None),
        ("manifest.json", lambda data: b""),
        ("manifest.json", None),
    ],
)
def test_a_damaged_checkpoint_is_passed_over_with_a_warning_and_never_removed(caplog, name, damage):
    save(1), save(2)
    path = Path("saved/000000002", name)
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    before = {path: data for path, data in files().items() if path.parent.name == "000000002"}
    assert latest_step() == 1
    assert "000000002 is damaged" in caplog.text
    assert name in caplog.text
    save(2)
    assert latest_step() == 2
    save(3), save(4)
    assert before.items() <= files().items()
    assert sorted(os.listdir("saved")) == ["000000002", "000000003", "000000004"]


@pytest.mark.parametrize(
    ("text", "words"), [("{", "Every checkpoint"), ('{"format_version": 2}', "Upgrade alf_ddp")]
)
def test_with_no_checkpoint_to_use_nothing_is_touched(text, words):
    save(1)
    Path("saved/000000001/manifest.json").write_text(text)
    before = files()
    with pytest.raises(InputError, match=words):
        latest_step()
    assert files() == before


def test_workers_agree_on_damage_that_only_one_of_them_sees():
    in_workers(lambda: (save(1), save(2)), 3)
    Path("saved/000000002/part-2.safetensors").write_bytes(b"")
    assert in_workers(latest_step, 3) == [1, 1, 1]


def test_a_disk_that_is_full_for_one_worker_stops_all_and_leaves_the_last_checkpoint():
    def run():
        save(1)
        if rank() == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (10**5, 10**5))
        save(2, keep=1, size=10**6)

    for error in outcomes(run, 2):
        assert isinstance(error, TrainingError)
        assert "could not be written to saved: File too large" in str(error)
    assert (os.listdir(), latest_step()) == (["saved"], 1)


def test_a_kill_at_any_point_of_a_save_leaves_only_whole_checkpoints():
    def run(step, calls):
        def fatal(function):
            def wrapper(*arguments):
                if next(calls) == 0:
                    os.kill(os.getpid(), signal.SIGKILL)
                return function(*arguments)

            return wrapper

        os.fsync, Path.rename = fatal(os.fsync), fatal(Path.rename)
        checkpoint_folder.shutil._rmtree_safe_fd = fatal(checkpoint_folder.shutil._rmtree_safe_fd)
        save(step, keep=1)

    save(0)
    for step in range(1, 30):
        before = latest_step()
        (outcome,) = outcomes(lambda step=step: run(step, iter(range(step - 1, -99, -1))), 1)
        assert latest_step() in (before, step)
        assert not any(map(checkpoint_folder._find_damage, Path("saved").glob("[0-9]*")))
        if outcome is None:
            break
    assert 8 < step == latest_step()
