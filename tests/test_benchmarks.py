"""The arithmetic of the speed report."""

import pytest

from benchmarks.peers import report
from benchmarks.peers.workloads import WORKLOADS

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


def test_ratios_are_taken_within_whole_rounds_and_misses_are_marked():
    drifting = records((50, 100, 50, 80), (125, 200, 25, 100), (160, 300, 100, 600), (1, 1, 1, 0))
    text = report.markdown(MACHINE, report.whole_rounds(drifting))
    assert "of 3 rounds" in text
    assert "| 3.00 (2.00 to 8.00) | 2.5 | 1.25 (0.50 to 2.00) | above 1 |" in text
    assert "0.94 (0.80 to 1.00)" in text
    assert "missed" not in text
    assert report.markdown(MACHINE, records((100, 100, 50, 100))).count("missed") == 3


def test_only_the_part_between_the_markers_is_rewritten():
    page = report.with_table("# Speed\n", "old") + "Prose.\n"
    assert report.with_table(page, "new") == page.replace("old", "new")
    with pytest.raises(SystemExit, match="/table"):
        report.with_table(page.replace(report.END, ""), "new")


def test_every_workload_has_a_target():
    assert report.TARGETS.keys() == WORKLOADS.keys()
