"""The benchmarks' arithmetic and commands, and the tables behind the README's picture."""

import re
import runpy
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from benchmarks import gpu, kernel_rates
from benchmarks.long_runs import CURVES
from benchmarks.peers import report
from tests.commands import ROOT, run

MACHINE = {"cpu": "A CPU", "gpu": None, "cores": 2, "versions": {"torch": "2"}}


def measured(speed):
    return {"steps_per_second": speed, "start_up": 3.0, "memory": 1e9}


def records(*rounds):
    chosen = {"alf_ddp": report.TWO_WORKERS, "SB3": "2 threads", "skrl": "2 threads"}
    rounds = [
        {
            "alf_ddp": {report.ONE_WORKER: measured(one), report.TWO_WORKERS: measured(two)},
            "SB3": {"2 threads": measured(sb3)},
            "skrl": {"2 threads": measured(skrl)} if skrl else {},
        }
        for one, two, sb3, skrl in rounds
    ]
    return {"ac_breakout": {"chosen": chosen, "rounds": rounds}}


def with_sbx():
    """It ran `ppo_breakout`, was cut off in the second round there, and lacks `ac_breakout`."""
    both = records((50, 100, 50, 80))
    shared = both["ppo_breakout"] = records((50, 100, 50, 80), (1, 1, 1, 1))["ac_breakout"]
    shared["chosen"]["SBX"] = "1 thread"
    shared["rounds"][0]["SBX"] = {"1 thread": measured(25)}
    return both


def test_ratios_are_taken_within_whole_rounds():
    drifting = records((50, 100, 50, 80), (125, 200, 25, 100), (160, 300, 100, 600), (1, 1, 1, 0))
    text = report.markdown(MACHINE, report.whole_rounds(drifting))
    assert "of 3 rounds" in text
    assert "| 3.00 (2.00 to 8.00) | 1.25 (0.50 to 2.00) | 1.88 (1.60 to 2.00) |\n" in text
    assert "target" not in text.lower()


def test_a_workload_that_a_peer_lacks_gets_a_dash():
    text = report.markdown(MACHINE, report.whole_rounds(with_sbx()))
    others = "2.00 (2.00 to 2.00) | 1.25 (1.25 to 1.25)"
    assert "| Workload | Our speed ÷ SB3's | Our speed ÷ skrl's | Our speed ÷ SBX's |" in text
    assert f"| `ac_breakout` | {others} | {report.DASH} |" in text
    assert f"| `ppo_breakout` | {others} | 4.00 (4.00 to 4.00) |" in text
    assert text.count("|  | SBX |" + f" {report.DASH} |" * 5) == 1
    assert "On `ppo_breakout`, SBX runs and trains the encoder twice" in text


@pytest.mark.parametrize("peers", [["SB3", "skrl", "SBX"], ["SB3", "skrl"], ["SBX"], []], ids=str)
def test_any_peer_can_be_left_out(peers, tmp_path):
    whole = report.whole_rounds(with_sbx(), [report.OURS, *peers])
    text = report.markdown(MACHINE, whole)
    assert [library for library in report.LIBRARIES[1:] if library in text] == peers
    report.draw(MACHINE, whole, tmp_path / "speed.png")
    assert (tmp_path / "speed.png").stat().st_size


def test_a_workload_on_one_core_is_compared_with_its_own_peer_alone():
    chosen = {"alf_ddp": report.ONE_WORKER, "rejax": "1 thread"}
    one = {"alf_ddp": {report.ONE_WORKER: measured(30)}, "rejax": {"1 thread": measured(40)}}
    both = with_sbx() | {"ppo_cartpole_tensors": {"chosen": chosen, "rounds": [one]}}
    text = report.markdown(MACHINE, report.whole_rounds(both))
    assert "| `ppo_cartpole_tensors` | rejax | 0.75 (0.75 to 0.75) |" in text
    assert "÷ rejax" not in text


def test_a_workload_that_was_cut_off_in_its_trial_is_left_out():
    assert report.whole_rounds({"ppo_cartpole": {"trial": {}, "rounds": []}}) == {}


def test_only_the_part_between_the_markers_is_rewritten():
    page = report.with_table("# Speed\n", "old") + "Prose.\n"
    assert report.with_table(page, "new") == page.replace("old", "new")
    with pytest.raises(SystemExit, match="/table"):
        report.with_table(page.replace(report.END, ""), "new")


def test_the_curves_of_the_readmes_picture_are_one_and_have_learned():
    single, ddp = (
        np.loadtxt(CURVES / f"breakout_{name}.csv", delimiter=",", skiprows=1)
        for name in ("single", "ddp")
    )
    # A run that is stopped reports once more, at a step of its own.
    _, in_single, in_ddp = np.intersect1d(single[:, 0], ddp[:, 0], return_indices=True)
    np.testing.assert_array_equal(single[in_single], ddp[in_ddp])
    shared_steps = ddp[in_ddp, 0]
    assert np.diff(shared_steps, prepend=0).max() <= 10_240
    assert shared_steps[-1] >= 1e6
    steps, _, score = ddp[-1]
    assert steps >= 5e6
    assert score > 230  # ALF's published score; random play gets 1.4


def test_the_gpu_report_goes_on_after_a_failure_and_a_hang(monkeypatch, tmp_path):
    def instead_of_measuring(seconds, *arguments):
        programs = "raise ValueError('no such card')", "import time; time.sleep(99)"
        if "--line=2" in arguments:
            return run_for(seconds, "-c", "print('noise\\nresult: 1,234')")
        return run_for(
            0.5 if "--line=1" in arguments else seconds, "-c", programs["--line=1" in arguments]
        )

    run_for, line = gpu.run_for, partial(gpu.Line, "Speed", measure=None)
    lines = [line("fails"), line("hangs"), line("works"), line("peer", needs="no_such_peer")]
    monkeypatch.setattr(gpu, "run_for", instead_of_measuring)
    monkeypatch.setattr(gpu, "lines", lambda device, cards: lines)
    monkeypatch.setattr(gpu, "describe_machine", lambda: ("1 x A card", 1))
    monkeypatch.setattr(sys, "argv", ["gpu.py", f"--output={tmp_path}/report.md"])
    assert gpu.main() == 1
    text = (tmp_path / "report.md").read_text()
    results = "fails: failed", "hangs: ran out of time", "works: 1,234", "peer: no_such_peer is not"
    assert all(f"\n- {result}" in text for result in results)
    assert "The tests failed" in text
    assert "    ValueError: no such card" in text


def test_one_command_lists_and_runs_the_benchmarks_that_the_manual_names(capfd):
    command = runpy.run_path(ROOT / "benchmarks/__main__.py")
    pages = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    named = set(re.findall(r"python benchmarks (\w+)", pages))
    assert named - {"timings"} == command["SCRIPTS"].keys() - {"gpu"}  # which `make gpu` runs
    assert (command["main"]([]), command["main"](["sped"])) == (0, 2)
    assert "\nspeed  " in capfd.readouterr().out

    Path("fine.py").write_text("import sys; print(*sys.argv[1:])")
    for name, *_ in command["TIMINGS"]:
        assert name in command["SCRIPTS"]
        command["SCRIPTS"][name] = "missing.py" if name == "scale" else "fine.py"
    assert command["main"](["timings", "out"]) == 1
    assert "failed: scale" in capfd.readouterr().err
    assert Path("out/01-recording_gain.txt").read_text().startswith("ppo_cartpole dqn")
    assert len(list(Path("out").iterdir())) == len(command["TIMINGS"]) - 1


def test_the_count_of_collectives_finds_the_gradients_bytes():
    """This benchmark and the next reach into the engine, so a change there can break them."""
    output = run(ROOT / "benchmarks/collectives.py", "--workers", "2", "--workloads=ppo_cartpole")
    actor, critic = (4 * 64 + 64 + 64 * 64 + 64 + 64 * outputs + outputs for outputs in (2, 1))
    used_flags = 12  # one for each of the networks' tensors
    assert f"| 2 all_reduce, {4 * (actor + critic + used_flags):,} B |" in output


def test_each_layer_of_the_kernel_rates_has_native_code(monkeypatch):
    def run_once(flops, call):
        call()
        return flops

    monkeypatch.setattr(kernel_rates, "rate", run_once)
    for _, flops, forward, _ in kernel_rates.layers():
        assert kernel_rates.rates(flops, forward) == f"{flops} | {flops}"
