"""Files that are too large, too deep or too repetitive get one short line with the cause."""

import json
from pathlib import Path

import pytest

from alf_ddp import InputError, convert
from alf_ddp.common.gin_tree import read_settings
from tests.commands import Command
from tests.settings.alf_files import write_files

SETTING = "create_environment.env_name"


def chain(first, step, length):
    """Macros of which each is `step` with the one before in place of X, and a use of the last."""
    later = [f"M{n + 1} = {step.replace('X', f'%M{n}')}" for n in range(length)]
    return "\n".join([f"M0 = {first}", *later, f"{SETTING} = %M{length}"])


def nested(text, depth):
    return "[" * depth + text + "]" * depth


def cases():
    """Each text, with the cause in a file of ALF's and, if that differs, in one of ours."""
    quotes = "\\'" * 100_000
    return [
        ("#" * 10_000_001, "larger than the limit of 10,000,000 bytes"),
        ("include 'large.gin'\n" * 11, "files together are larger than the limit"),
        ("include 'empty.gin'\n" * 100_000, "more often than the limit of 1,000 times"),
        ("include 'twice30.gin'", "more often than the limit of 1,000 times"),
        ("include 'deep60.gin'", "more than 50 files deep"),
        (f"include '{'x' * 300}'", "cannot be opened: File name too long"),
        ("include '~nobody_at_all/a.gin'", "There is no file", "There is no gin file"),
        (chain("1", nested("X", 45), 10), "deeper than the limit of 50"),
        (chain("1", nested("X", 20), 10), "deeper than the limit of 50"),
        (chain("1", nested("X", 150), 10), "deeper than the limit of 50"),
        (chain("1", "X", 500), "deeper than the limit of 50"),
        (f"{SETTING} = '{quotes}", "line 2: a quote is not closed"),
        (f"{SETTING} = {quotes}", "line 2: a quote is not closed", "line 2: Unable to parse"),
        (f"{SETTING} = '{quotes}'", "limit of 100,000 characters", "does not know"),
        (f"{SETTING} = '{quotes * 40}'", "limit of 100,000 char", "limit of 2,000,000 characters"),
        (f"{SETTING} = " + "'a' " * 50_000, "limit of 100,000 characters", "does not know"),
        (chain(repr("x" * 10**6), "[X, X]", 13), "limit of 100,000 char", "limit is 10,000,000"),
        (chain(repr("x" * 10**4), "[X, X]", 11), "limit is 100,000", "limit is 10,000,000"),
        (chain("1", "[X, X]", 15), "uses of macros, and the limit is 10,000"),
        (f"{SETTING} = 0x{'f' * 10_000}", "a number of over 300 digits"),
        ("A = 1\n" * 3000 + "\n" * 10**6, "limit of 2,000 lines", "500,000 words, signs and lines"),
    ]


# The caps turn a fault that would take the machine's memory, or never end, into a failure.
CAPPED = """
import contextlib, io, json, resource, sys, gin
from alf_ddp import convert, train
import alf_ddp.settings.gin_run
resource.setrlimit(resource.RLIMIT_AS, (6 * 10**9,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (120,) * 2)
results = []
for number in range(int(sys.argv[1])):
    results.append([])
    for main, flags in (
        (convert.main, [f"alfs{number}.gin"]),
        (train.main, [f"--gin_file=alfs{number}.gin", "--root_dir=run"]),
        (train.main, [f"--gin_file=ours{number}.gin", "--root_dir=run"]),
    ):
        gin.clear_config()
        with contextlib.redirect_stderr(io.StringIO()) as said:
            status = main(flags)
        results[-1].append([status, said.getvalue()])
json.dump(results, open("results.json", "w"))
"""


def write_cases():
    write_files()
    Path("large.gin").write_text("#" * 10**6)
    for name in ("empty", "twice0", "deep0"):
        Path(f"{name}.gin").touch()
    for n in range(60):
        Path(f"twice{n + 1}.gin").write_text(f"include 'twice{n}.gin'\n" * 2)
        Path(f"deep{n + 1}.gin").write_text(f"include 'deep{n}.gin'")
    for number, (text, *_) in enumerate(cases()):
        Path(f"alfs{number}.gin").write_text(f"include 'sac.gin'\n{text}")
        Path(f"ours{number}.gin").write_text(f"include 'dqn_cartpole.gin'\n{text}")


def test_convert_and_train_refuse_absurd_files_in_one_short_line():
    write_cases()
    with Command("-c", CAPPED, len(cases())) as command:
        assert command.finish() == 0, command.output
    results = json.loads(Path("results.json").read_text())
    for (text, *causes), answers in zip(cases(), results, strict=True):
        for cause, (status, said) in zip((causes[0], causes[0], causes[-1]), answers, strict=True):
            assert (status, said.count("\n"), len(said) < 700) == (2, 1, True), said[:700]
            assert cause in said, text[:100]
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("binary.gin", "binary.gin is not a text file"),
        ("includes_binary.gin", "binary.gin is not a text file"),
        ("includes_nothing.gin", "line 2: There is no gin file 'nothing.gin'"),
        ("x" * 300, "File name too long"),
        ("/dev/null", "is a pipe or a device"),
    ],
    ids=lambda text: text[:20],
)
def test_a_file_that_cannot_be_read_is_not_said_to_be_ours(capsys, name, cause):
    Path("binary.gin").write_bytes(b"import alf\n\0")
    Path("includes_binary.gin").write_text("include 'binary.gin'")
    Path("includes_nothing.gin").write_text("\ninclude 'nothing.gin'")
    assert convert.main([name]) == 2
    assert cause in capsys.readouterr().err


def test_a_refusal_of_many_long_lines_stays_readable(capsys):
    write_files()
    lines = [f"Adam.x{n} = %{'M' * 900}{n}" for n in range(80)]
    Path("many.gin").write_text("\n".join(["include 'sac.gin'", *lines]))
    assert convert.main(["many.gin"]) == 2
    message = capsys.readouterr().err
    assert message.endswith("There are 30 more.\n")
    assert max(map(len, message.splitlines())) < 500


def test_a_stored_config_limits_its_macros_but_not_the_values_that_are_written_out():
    with pytest.raises(InputError, match="the limit is 10,000,000"):
        read_settings(chain(repr("x" * 10**4), "[X, X]", 11))
    text = "x" * 10_000_001
    assert read_settings(f"a.b = '{text}'") == {"a.b": repr(text)}


def test_adjacent_texts_are_joined():
    assert read_settings("""a.b = ('x' # and\n "y" '', 'z')""") == {"a.b": "('xy', 'z')"}
