"""Helper processes that are forked from a worker."""

import os
import time
from pathlib import Path

from alf_ddp.distributed.processes import forking
from alf_ddp.environments import create_environment
from alf_ddp.environments.backends.batched import open_environment
from tests.workers import in_workers


def test_a_child_that_hangs_inside_the_fork_is_replaced():
    def hang_once():
        if not Path("hung").exists():
            Path("hung").write_text(str(os.getpid()))
            time.sleep(30)

    def job():
        forking._FORK_SECONDS = 0.5
        os.register_at_fork(after_in_child=hang_once)
        recipe = create_environment("CartPole-v1", 2, slots_per_process=1)
        environment = open_environment(recipe, 0, range(2))
        rows = len(environment.reset().observation)
        is_left = Path("/proc", Path("hung").read_text()).exists()
        environment.close()
        return rows, is_left

    assert in_workers(job, 1) == [(2, False)]
