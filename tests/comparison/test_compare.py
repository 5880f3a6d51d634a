import itertools
import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from scipy import stats

from alf_ddp import InputError, comparison, load_run, train
from alf_ddp.compare import main
from alf_ddp.comparison import analysis
from alf_ddp.comparison.analysis import difference, interquartile_mean, probability_of_improvement
from alf_ddp.comparison.run_data import read_groups
from tests.commands import gin_flags

NESTED = "[" * 100_000 + "]" * 100_000


def write_run(path, returns, seed=0, seconds=10, config="Adam.lr = 0.001"):
    """A run whose episodes end every 10 steps."""
    folder = Path(path)
    folder.mkdir(parents=True)
    description = {"format_version": 1, "seed": seed, "starts": [{"workers": 1}]}
    rows = "".join(f"{10 * n},0,{value},10\n" for n, value in enumerate(returns, start=1))
    summary = {"env_steps": 10 * max(len(returns), 1), "seconds": seconds}
    (folder / "run.json").write_text(json.dumps(description))
    (folder / "config.gin").write_text(f"{config}\nTrainerConfig.random_seed = {seed}\n")
    (folder / "episodes.csv").write_text(f"env_steps,env_index,return,length\n{rows}")
    (folder / "metrics.jsonl").write_text(json.dumps(summary) + "\n")


def write_group(path, finals):
    for seed, value in enumerate(finals):
        write_run(f"{path}/{seed}", [value] * 5, seed)


@pytest.fixture
def compare(capsys):
    def compare(*arguments, status=0):
        assert main(arguments) == status
        output = capsys.readouterr()
        return " ".join((output.err if status else output.out).split())

    return compare


@pytest.mark.parametrize(
    ("weight", "last_return", "same"),
    [(1.0, 2, True), (1 + 1e-15, 2, False), (1.0, 2 + 1e-12, False)],
)
def test_runs_are_the_same_bit_for_bit_only_if_they_are(compare, weight, last_return, same):
    for name, value, last in (("a", 1.0, 2), ("b", weight, last_return)):
        write_run(name, [1, last])
        save_file({"w": np.array([value])}, f"{name}/model.safetensors", {"name": name})
    output = compare("a", "b")
    assert ("bit for bit" in output, "Too few seeds" in output) == (same, not same)


def test_table_has_the_final_return_the_speed_and_the_speed_up(compare):
    write_run("slow", [0] * 50 + [3] * 100, seconds=10)
    write_run("fast", [1, 2] * 75, seconds=4)
    assert "slow 1 1 1,500 3.00 150 1.00 fast 1 1 1,500 1.50 375 2.50" in compare("slow", "fast")
    assert Path("comparison.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("returns", "words"),
    [
        ([1, 2, 3, 4], "identical up to step 40 (4 episodes), which is as far as both go"),
        ([1, 2, 3, 4, 9], "identical up to step 40 (4 episodes), which is as far as both go"),
        ([1, 2, 9, 4], "identical up to step 20 (2 episodes), and part at step 30"),
        ([9, 2, 3, 4], "differ from the first episode on"),
        ([], "differ from the first episode on"),
    ],
)
def test_says_how_far_two_runs_are_identical(compare, returns, words):
    write_run("a", [1, 2, 3, 4])
    write_run("b", returns)
    assert words in compare("a", "b")


def test_shows_settings_that_differ_and_not_those_spelt_differently(compare):
    write_run("a", [1], config="Adam.lr = 0.001\nAdam.betas = (0.5, 1)\nX.y = @Z()")
    write_run("b", [1], config="B = [0.5, 1.0]\nAdam.lr = 3e-4\nAdam.betas = %B")
    output = compare("a", "b")
    assert "Adam.lr 0.001 0.0003 X.y @Z() -" in output
    assert "betas" not in output


@pytest.mark.parametrize(
    ("finals", "words"),
    [
        # A standard error of sqrt(2/3) at 4 degrees of freedom, where t is 2.776.
        ([11, 12, 13], "+10.00 (95% confidence interval +7.73 to +12.27): more than the seeds"),
        ([2, 3, 4], "+1.00 (95% confidence interval -1.27 to +3.27): within what the seeds"),
        ([11, 12], "Too few seeds (2 against 3)"),
    ],
)
def test_groups_are_judged_against_their_seeds(compare, finals, words):
    write_group("a", [1, 2, 3])
    write_group("b", finals)
    assert words in compare("a", "b")


def test_interval_is_welchs():
    first, second = np.array([1.0, 2, 4]), np.array([3.0, 9, 27, 4, 8])
    expected = stats.ttest_ind(second, first, equal_var=False).confidence_interval()
    assert difference(first, second)[1:] == pytest.approx(tuple(expected))


def test_repeats_of_one_seed_are_no_evidence(compare):
    write_group("a", [1, 2, 3])
    for name in "xyz":
        write_run(f"b/{name}", [50] * 5)
    assert "Too few seeds (1 against 3)" in compare("a", "b")


def test_names_stay_text_in_the_picture_and_the_table(compare):
    name = "_é $\\frac$ <b>\x1b"
    write_run(name, [1, 2])
    assert "_é $\\frac$ <b>\\x1b 1 1" in compare(name, "--output", "new folder/curves.svg")
    assert "_é $\\frac$ &lt;b&gt;" in Path("new folder/curves.svg").read_text()


def test_reads_a_run_saved_by_a_spreadsheet_or_still_being_written():
    write_run("a", [1, 2])
    path = Path("a/episodes.csv")
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-8-sig") + b"30,0")
    assert read_groups(["a"])[0].runs[0].episodes[:, 2].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("file", "content", "words"),
    [
        ("run.json", "{", "run.json is damaged"),
        ("run.json", '{"format_version": 99}', "Upgrade alf_ddp"),
        ("episodes.csv", "env_steps,env_index,return,length\n1,2\n", "line 2 cannot be read"),
        ("metrics.jsonl", "[]\n", "metrics.jsonl is damaged"),
        ("config.gin", "x = (", "config.gin is damaged"),
        pytest.param("run.json", NESTED, "it is nested too deeply", id="nested run.json"),
        pytest.param("metrics.jsonl", NESTED, "line 1 is nested too deeply", id="nested line"),
        pytest.param("config.gin", f"x = {NESTED}", "config.gin is damaged", id="nested gin"),
        ("run.json", '{"format_version": 1, "seed": 1e999, "starts": [{}]}', "is damaged"),
        ("episodes.csv", "env_steps,env_index,return,length\nnan,0,1,1\n", "line 2 cannot be"),
        ("metrics.jsonl", '{"env_steps": 1e999, "seconds": 1}\n', "line 1 cannot be read"),
    ],
)
def test_a_damaged_run_is_refused(compare, file, content, words):
    write_run("a", [1])
    Path("a", file).write_text(content)
    assert words in compare("a", status=2)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "No run was given"),
        (["baselin"], "Did you mean baseline"),
        (["baseline", "--metric", "second"], "Did you mean seconds"),
        (["baseline", "--metric", "eval/average_return"], "TrainerConfig.evaluate"),
        (["baseline", "--labels", "a,b"], "one for each"),
        (["baseline", "--json", "empty"], "cannot be written"),
        (["empty"], "holds no run"),
        (["baseline", "--output", "x.jpg"], ".png or .svg"),
        (["baseline", "--output", "baseline/run.json/x.png"], "cannot be written"),
    ],
)
def test_bad_arguments_are_refused(compare, arguments, words):
    write_run("baseline", [1])
    Path("empty").mkdir()
    assert words in compare(*arguments, status=2)


def test_reads_what_training_writes(compare):
    flags = gin_flags("ac_cartpole.gin", "TrainerConfig.num_iterations=3")
    for name in "ab":
        assert train.main([*flags, "--root_dir", name]) == 0
    output = compare("a", "b")
    assert "The configurations are the same." in output
    assert "identical up to step 768" in output


TEN = np.array([312.0, 455.5, 198.25, 500.0, 421.0, 87.5, 366.0, 500.0, 274.75, 403.0])
SEVEN = np.array([500.0, 468.0, 390.5, 500.0, 244.0, 481.25, 433.0])


# The expected values are from rliable 1.2.0's `get_interval_estimates`, with 20,000+ resamples.
@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (TEN, [372.04166667, 264.125, 451.41666667]),
        (SEVEN, [454.55, 358.55, 492.5]),
        (TEN[:5], [396.16666667, 236.16666667, 485.16666667]),
    ],
)
def test_the_interquartile_mean_and_its_interval_are_rliables(values, expected):
    found = interquartile_mean(values)
    assert found[0] == pytest.approx(expected[0])
    assert found[1:] == pytest.approx(expected[1:], rel=0.01)  # another draw of resamples


def test_the_probability_of_improvement_and_its_interval_are_rliables():
    value, *interval = probability_of_improvement(TEN, SEVEN)
    assert value == pytest.approx(0.6857142857142857)
    assert interval == pytest.approx([0.41428571, 0.92857143], abs=0.015)  # steps of 1/140


def write_metrics(path, **columns):
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    lines = [json.dumps({"env_steps": 10 * n, "seconds": n} | x) for n, x in enumerate(rows, 1)]
    Path(path, "metrics.jsonl").write_text("\n".join(lines) + "\n")


def test_json_has_any_metric_as_of_the_last_common_step_and_equals_pythons(compare):
    for name, finals in (("a", [1, 2, 3, 100]), ("b", [2, 5, 6])):
        for seed, value in enumerate(finals):
            write_run(f"{name}/{seed}", [0] * 3, seed)
            later = [7] * (seed == 0)
            write_metrics(f"{name}/{seed}", **{"eval/é $x$": [0, value / 1000, None, *later]})
    flags = "--metric", "eval/é $x$", "--json", "out/c.json", "--labels", "Old,New one"
    output = compare("a", "b", *flags, "--output", "c.pdf")
    content = json.loads(Path("out/c.json").read_text())
    assert content == comparison.compare(["a", "b"], "eval/é $x$", ["Old", "New one"]).as_dict()
    old, (new,) = content["groups"][0], content["comparisons"]
    assert [run["value"] for run in old["runs"]] == [0.001, 0.002, 0.003, 0.1]
    assert (old["steps"], old["interquartile_mean"]["value"]) == (30, 0.0025)
    assert (new["name"], new["probability_of_improvement"]["value"]) == ("New one", 7.5 / 12)
    assert "Old 0.0025 (0.001 to 0.1)" in output
    assert "a seed's is above one of the baseline's, is 0.62" in output
    assert "Old has runs of up to 40 steps" in output
    assert b"Type3" not in Path("c.pdf").read_bytes()


def test_what_cannot_be_estimated_is_null_in_json(compare):
    write_run("a", [])
    write_run("b", [1])
    compare("a", "b", "--json", "c.json")
    content = json.loads(Path("c.json").read_text(), parse_constant=pytest.fail)
    assert [group["mean"] for group in content["groups"]] == [None, 1]
    assert content["comparisons"][0]["probability_of_improvement"] is None


def test_the_picture_draws_the_interquartile_mean_of_a_group():
    write_group("a", [1, 2, 3, 100])
    by_steps, _, finals = comparison.compare(["a"]).plot().axes
    assert by_steps.lines[0].get_ydata()[-1] == 2.5
    assert finals.lines[0].get_ydata().tolist() == [1, 2, 3, 100]


def test_a_run_loads_as_arrays():
    write_run("group/a", [1.5, 2], seed=7)
    write_metrics("group/a", iteration=[1, 2], loss=[None, 0.5])
    run = load_run("group/a")
    assert (run.seed, run.settings["Adam.lr"]) == (7, "0.001")
    np.testing.assert_equal(run.metrics["loss"], [np.nan, 0.5])
    assert {key: column.tolist() for key, column in run.episodes.items()} == {
        "env_steps": [10, 20],
        "env_index": [0, 0],
        "return": [1.5, 2],
        "length": [10, 10],
    }
    assert run.metrics["iteration"].dtype == run.episodes["length"].dtype == np.int64
    with pytest.raises(InputError, match="such as group/a"):
        load_run("group")


def test_a_run_that_a_callback_stopped_keeps_its_last_value():
    write_group("a", [1, 2, 3])
    for seed, returns in enumerate([[10], [0, 0, 0, 0, 0, 0, 140], [30] * 3]):
        write_run(f"b/{seed}", returns, seed)
        path = Path(f"b/{seed}/run.json")
        path.write_text(path.read_text().replace('"workers"', '"stopped_by": "X", "workers"'))
    content = comparison.compare(["a", "b"]).as_dict()
    assert [run["value"] for run in content["groups"][1]["runs"]] == [10, 20, 30]
    (found,) = content["comparisons"]
    assert (found["steps"], found["difference"]["value"]) == (50, pytest.approx(40 / 3 - 2))


def test_a_last_evaluation_counts_though_one_run_ends_a_little_later():
    for name, rows in (("a", 50), ("b", 51)):
        for seed in range(3):
            write_run(f"{name}/{seed}", [0], seed)
            write_metrics(f"{name}/{seed}", score=[0, *[None] * (rows - 2), rows])
    (found,) = comparison.compare(["a", "b"], "score").as_dict()["comparisons"]
    assert (found["steps"], found["difference"]["value"]) == (500, 1)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("outlier", [-1e18, 1.7e308, "inf", "nan"])
def test_one_huge_return_long_ago_leaves_no_trace_in_the_mean(outlier):
    for seed in range(3):
        write_run(f"a/{seed}", [outlier, outlier] + [7] * 200, seed)
    found = comparison.compare(["a"])
    (group,) = found.as_dict()["groups"]
    assert (group["mean"], group["standard_deviation"]) == (7, 0)
    assert group["interquartile_mean"] == {"value": 7, "low": 7, "high": 7}
    figure = found.plot()
    figure.draw_without_rendering()
    axes = figure.axes[0]
    assert (axes.lines[0].get_ydata()[-200:] == 7).all()
    if not isinstance(outlier, str):  # 7 must not be flattened into 0
        zero, seven = axes.transData.transform([(0, 0), (0, 7)])[:, 1]
        assert seven - zero > 0.15 * axes.bbox.height


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("unit", [1e-200, 1e100, 1e307])
def test_the_figures_are_right_for_values_of_any_size(unit):
    write_group("a", [unit * value for value in (1, 2, 3)])
    write_group("b", [unit * value for value in (11, 12, 13)])
    content = comparison.compare(["a", "b"]).as_dict()
    group, (found,) = content["groups"][1], content["comparisons"]
    figures = [
        group["mean"],
        group["standard_deviation"],
        *group["interquartile_mean"].values(),
        *found["difference"].values(),
    ]
    expected = [12, 1, 12, 11, 13, 10, 7.73304, 12.26696]
    assert [figure / unit for figure in figures] == pytest.approx(expected, rel=1e-5)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("returns", "words"),
    [([], "has finished no episode by step 10"), (["inf"], "has a return that is not finite")],
)
def test_the_text_names_the_run_that_has_no_value(returns, words):
    write_group("a", [1, 2, 3])
    write_group("b", [1, 2])
    write_run("b/2", returns, seed=2)
    text = str(comparison.compare(["a", "b"]))
    assert f"b has no final return: b/2 {words}" in text
    assert f"cannot be judged: b/2 {words}" in text


def test_a_repeated_seed_counts_in_no_figure():
    write_group("a", [1, 2, 3])
    write_run("a/repeat", [50], seed=0, seconds=1000)
    found = comparison.compare(["a"])
    assert "a 3 1 50 2.00 +/- 1.00 5 1.00" in " ".join(str(found).split())


def test_a_run_without_a_summary_does_not_hide_its_groups_speed():
    write_group("a", [1, 2])
    Path("a/1/metrics.jsonl").write_text("")
    assert "a 2 1 50 1.50 +/- 0.71 5 1.00" in " ".join(str(comparison.compare(["a"])).split())


def test_episodes_that_a_spreadsheet_has_sorted_give_the_same_mean():
    write_run("a", [9] * 50 + [1] * 100)
    header, *rows = Path("a/episodes.csv").read_text().splitlines(keepends=True)
    Path("a/episodes.csv").write_text("".join([header, *reversed(rows)]))
    assert comparison.compare(["a"]).as_dict()["groups"][0]["mean"] == 1


def test_the_picture_has_a_last_evaluation_though_one_seed_ends_a_little_later():
    for seed, rows in enumerate([50, 51]):
        write_run(f"a/{seed}", [0], seed)
        write_metrics(f"a/{seed}", score=[*[None] * (rows - 1), rows])
    line = comparison.compare(["a"], "score").plot().axes[0].lines[0]
    assert line.get_xydata().tolist() == [[500, 50.5]]


def test_the_bootstrap_works_in_batches_that_change_no_figure(monkeypatch):
    curves = np.random.default_rng(0).normal(size=(10, 3))
    expected = interquartile_mean(curves), probability_of_improvement(TEN, SEVEN)
    sizes, sort = [], np.sort
    monkeypatch.setattr(analysis, "_VALUES_AT_ONCE", 10_000)
    monkeypatch.setattr(np, "sort", lambda x, axis: sizes.append(x.size) or sort(x, axis=axis))
    np.testing.assert_array_equal(interquartile_mean(curves), expected[0])
    assert probability_of_improvement(TEN, SEVEN) == expected[1]
    assert max(sizes) <= 10_000


def test_a_metric_is_kept_only_for_the_summaries_that_have_it():
    write_run("a", [1])
    rows = [{"env_steps": n, "seconds": n, f"level/{n}": n} for n in range(1, 4)]
    Path("a/metrics.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    assert read_groups(["a"])[0].runs[0].metrics["level/2"].values.tolist() == [2]
    np.testing.assert_equal(load_run("a").metrics["level/2"], [np.nan, 2, np.nan])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("count", "seeds", "name"), [(30, 1, "run"), (2, 1, "W" * 200), (7, 3, "")]
)
def test_the_legend_names_every_curve_and_covers_none(count, seeds, name):
    names = [f"{name}{number}" for number in range(count)]
    for number, folder in enumerate(names):
        write_group(folder, [number] * seeds)
    figure = comparison.compare(names).plot()
    figure.draw_without_rendering()
    (legend,) = figure.legends
    for folder, text in zip(names, legend.get_texts(), strict=True):
        assert folder in text.get_text().replace("\n", "")
    box = legend.get_window_extent()
    assert 0 <= box.x0 < box.x1 <= figure.bbox.width
    for axes in figure.axes:
        assert not box.overlaps(axes.get_tightbbox())
        assert min(axes.bbox.size) > 2.3 * figure.dpi
    assert len({line.get_color() for line in figure.axes[0].lines}) == count
    ticks = [label.get_window_extent() for label in figure.axes[-1].get_xticklabels()]
    assert not any(left.overlaps(right) for left, right in itertools.pairwise(ticks))


def test_the_sheet_has_a_panel_for_each_main_metric_that_a_run_has(compare):
    rows = {
        "a": {"q_value": 3, "gradient_norm/actor": 4, "loss/other": 5},
        "b": {"q_value": 6, "explained_variance": None},
    }
    for name, row in rows.items():
        write_run(name, [1, 2, 3])
        lines = [json.dumps({"env_steps": steps, "seconds": 1} | row) for steps in (10, 30)]
        Path(name, "metrics.jsonl").write_text("\n".join(lines) + "\n")
    panels = {x.get_title("left"): x for x in comparison.compare(["a", "b"]).sheet().axes}
    assert list(panels)[:2] == ["return, last 100 episodes", "q_value"]
    assert "gradient_norm/actor" in panels
    assert "loss/other" not in panels
    lines = [line.get_xydata().tolist() for line in panels["q_value"].lines]
    assert lines == [[[10, 3], [30, 3]], [[10, 6], [30, 6]]]
    compare("a", "--sheet", "--output=sheet.svg")
    assert "q_value" in Path("sheet.svg").read_text()
