"""The BERT example, with a tiny BERT that is made here."""

import csv
import os
import random
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from alf_ddp.adaptive.loop_run import Run
from tests.commands import ROOT, Command, run

transformers = pytest.importorskip("transformers")

SCRIPT = ROOT / "examples/bert_classifier.py"
# Command starts Python; this makes it any other program.
EXEC = ("-c", "import os, sys; os.execvp(sys.argv[1], sys.argv[1:])")
TOPICS = {"fruit": ["pear", "plum"], "pet": ["cat", "dog"], "tool": ["saw", "axe"]}
FILLERS = [f"word{number}" for number in range(12)]
FOLDER = Path("a $$ run")
FLAGS = [
    *("--model=bert", "--train_file=my rows.csv", f"--root_dir={FOLDER}", "--device=cpu"),
    *("--pair_column=reply", "--max_length=16", "--batch_size=8", "--lr=3e-3", "--epochs=3"),
]
STEPS_PER_EPOCH = 45


def write_rows(name, count, seed):
    """Pairs whose label shows only in the second text."""
    rng = random.Random(seed)
    labels = rng.choices(list(TOPICS), k=count)
    with open(name, "w", newline="") as file:
        csv.writer(file).writerow(["text", "reply", "label"])
        for label in labels:
            text = " ".join(rng.choices(FILLERS, k=rng.randint(4, 7)))
            csv.writer(file).writerow([text, rng.choice(TOPICS[label]), label])
    return labels


@pytest.fixture(autouse=True)
def _files(_isolated, monkeypatch):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *FILLERS]
    words += [word for topic in TOPICS.values() for word in topic]
    sizes = {"hidden_size": 32, "intermediate_size": 32, "max_position_embeddings": 16}
    config = transformers.BertConfig(
        vocab_size=len(words), num_hidden_layers=1, num_attention_heads=2, **sizes
    )
    transformers.set_seed(0)
    transformers.BertModel(config).save_pretrained("bert")
    Path("bert/vocab.txt").write_text("\n".join(words))
    write_rows("my rows.csv", 400, seed=0)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.syspath_prepend(SCRIPT.parent)


def run_here(monkeypatch, *flags):
    monkeypatch.setattr(sys, "argv", [str(SCRIPT), *FLAGS, *flags])
    try:
        runpy.run_path(str(SCRIPT), run_name="__main__")
    finally:
        if Run.current:  # as the end of a process would
            Run.current.close()
            Run.current = None


def refusal(monkeypatch, capsys, *flags):
    capsys.readouterr()
    with pytest.raises(SystemExit) as stop:
        run_here(monkeypatch, *flags)
    assert stop.value.code == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ")
    return line


def install_torchrun(monkeypatch, body):
    Path("bin").mkdir()
    Path("bin/torchrun").write_text(f"#!/usr/bin/env bash\n{body}\n")
    Path("bin/torchrun").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path("bin").resolve()), prepend=os.pathsep)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--train_file=absent.csv", "absent.csv: No such file"),
        ("--predict_file=bert/vocab.txt", "no column is named 'text'"),
        ("--eval_fraction=0", "holds out 0 of"),
        ("--batch_size=many", "--batch_size"),
        ("--max_batch_size=4", "at least 8"),
        ("--device=gpu", "invalid choice"),
        ("--root_dir=my rows.csv", "is a file"),
        ("--max_length=17", "from 8 to 16"),
        ("--model=./absent", "cannot be loaded"),
    ],
)
def test_bad_input_is_one_line_and_makes_no_folder(monkeypatch, capsys, flag, message):
    assert message in refusal(monkeypatch, capsys, flag)
    assert not FOLDER.exists()


def test_launch_script_describes_an_elastic_job_to_torchrun(monkeypatch):
    install_torchrun(monkeypatch, 'printf "%s\\n" "share=$TORCH_DISABLE_SHARE_RDZV_TCP_STORE" "$@"')
    monkeypatch.setenv("RDZV_ENDPOINT", "127.0.0.1:29400")
    assert subprocess.run([SCRIPT.with_suffix(".sh")], capture_output=True).returncode == 2
    monkeypatch.setenv("NNODES", "1:4")
    words = subprocess.check_output([SCRIPT.with_suffix(".sh")], text=True).splitlines()
    assert {"share=1", "--nnodes=1:4", "--rdzv-endpoint=127.0.0.1:29400", str(SCRIPT)} <= set(words)


def predictions():
    with (FOLDER / "predictions.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_a_killed_run_resumes_on_fewer_workers_learns_and_predicts_in_order(monkeypatch, capsys):
    install_torchrun(
        monkeypatch, f'exec {shlex.quote(sys.executable)} -m torch.distributed.run "$@"'
    )
    monkeypatch.setenv("WORKERS_PER_NODE", "2")
    flags = "--checkpoint_interval=1", "--partition_optimizer"
    with Command(*EXEC, SCRIPT.with_suffix(".sh"), *FLAGS, *flags) as job:
        job.wait_until(
            lambda: list(FOLDER.glob("checkpoints/[0-9]*[0-9]")) or job.process.poll() is not None
        )
        assert job.process.poll() is None, job.output
    # Leaving the block has sent SIGKILL to all of them.
    assert list(FOLDER.glob("checkpoints/*/worker-1*"))

    expected = write_rows("new.csv", 33, seed=1)  # the last batch has no row for a second worker
    run_here(monkeypatch, "--predict_file=new.csv")
    output = capsys.readouterr().out
    step = int(re.search(r"from step (\d+)", output)[1])
    assert 0 < step < STEPS_PER_EPOCH
    accuracy, majority = re.search(r"accuracy (\S+), majority class (\S+),", output).groups()
    assert float(accuracy) > 0.9 > 0.6 > float(majority)
    alone = predictions()
    assert [row["label"] for row in alone] == expected
    assert [row["predicted_label"] for row in alone] == expected

    classify = transformers.pipeline("text-classification", str(FOLDER / "model"), device="cpu")
    later = classify({"text": alone[0]["text"], "text_pair": alone[0]["reply"]})
    assert later["label"] == expected[0]
    assert later["score"] == pytest.approx(float(alone[0]["probability"]), abs=1e-3)

    shutil.copytree("bert", "other")
    assert "--model bert, not other" in refusal(monkeypatch, capsys, "--model=other")
    write_rows("changed.csv", 400, seed=2)
    assert "training rows" in refusal(monkeypatch, capsys, "--train_file=changed.csv")
    Path("changed.csv").write_text(Path("my rows.csv").read_text().replace(",pet", ",animal"))
    assert "'animal'" in refusal(monkeypatch, capsys, "--train_file=changed.csv")

    (FOLDER / "predictions.csv").unlink()
    output = run(
        "-m", "alf_ddp.launch", "--num_workers=2", SCRIPT, *FLAGS, "--predict_file=new.csv"
    )
    assert f"from step {3 * STEPS_PER_EPOCH}" in output
    assert f"accuracy {accuracy}," in output
    assert [row["predicted_label"] for row in predictions()] == expected
