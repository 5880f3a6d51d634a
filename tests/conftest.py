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
