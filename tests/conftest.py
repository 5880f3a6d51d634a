import gc
import importlib.util
import os

import gin
import pytest

# Tests run side by side, and threads that spin while they wait would starve each other.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# The trackers' clients must talk to nobody.
os.environ.update(
    WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", MLFLOW_DISABLE_TELEMETRY="true"
)

if importlib.util.find_spec("hypothesis"):  # `make gpu` may have to do without
    from hypothesis import settings

    settings.register_profile(
        "seeded", derandomize=True, max_examples=50, deadline=None, database=None
    )
    settings.load_profile("seeded")


# These slow cases run only with --all, so that `make test` stays under 20 minutes. Other cases of
# the same tests always run.
SLOW_CASES = {
    "test_a_run_killed_from_one_to_four_to_two_workers_has_the_same_bits": [
        "td3-normalized-partitioned4",
        "sac-partitioned3",
    ],
    "test_three_workers_give_the_bits_of_one": ["ppo-kl", "ppo-lstm"],
    "test_on_the_same_workers_the_bits_are_those_of_an_unbroken_run": [
        "ppo-multi-discrete-3",
        "td3-normalized-3",
    ],
    "test_from_2_to_3_to_1_workers_with_the_optimizer_partitioned_or_not": [
        "sac-mixed-normalized-sequences"
    ],
    "test_each_algorithm_evaluates_resumes_on_the_other_side_and_exports": [
        "sac-nested",
        "ac-gru",
        "td3",
    ],
    "test_a_short_run_gets_far_beyond_chance": ["ppo_lstm_cartpole-40000-params3-100"],
    "test_a_bundled_file_acts_and_learns_as_the_table_says": ["sac_lstm_pendulum.gin"],
    "test_compiled_steps_give_the_same_run": ["td3-normalized"],
    "test_it_is_native_has_the_same_bits_through_a_kill_on_other_workers_and_exports": [
        "td3 with an encoder"
    ],
}


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the slow cases")


def pytest_collection_modifyitems(config, items):
    names = {f"{test}[{case}]" for test, cases in SLOW_CASES.items() for case in cases}
    for item in items:
        if item.name in names and not config.getoption("--all"):
            item.add_marker(pytest.mark.skip(reason="a slow case, which `make test-all` runs"))


def pytest_collection_finish():
    gc.freeze()  # or each of the collector's passes would go over all that has been imported


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    """Each test has a folder of its own, and leaves no gin bindings or global switches behind."""
    from torch.distributions import Distribution  # not before OMP_WAIT_POLICY is set

    monkeypatch.chdir(tmp_path)
    yield
    gin.clear_config()
    Distribution.set_default_validate_args(True)  # torch.compile turns it off for good
