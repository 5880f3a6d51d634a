import pytest

from alf_ddp.distributed.collectives import WorkerTimeout, waiting_for


def test_a_collective_closed_by_anothers_timeout_counts_as_timed_out():
    with (
        pytest.raises(WorkerTimeout, match="waiting for the gradients"),
        waiting_for("the gradients"),
    ):
        raise RuntimeError("Application timeout caused pair closure")


def test_a_models_own_error_passes_through():
    with pytest.raises(RuntimeError, match=r"^simulator timeout$"), waiting_for("the gradients"):
        raise RuntimeError("simulator timeout")
