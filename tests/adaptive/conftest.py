import pytest

from alf_ddp.adaptive.loop_run import Run


@pytest.fixture(autouse=True)
def _no_run_is_left():
    yield
    if Run.current is not None:
        Run.current.close()
        Run.current = None
