"""Measures the memory that dqn_breakout.gin's full replay takes, over 2 workers.

    python benchmarks replay_memory

It plays 120,000 random steps twice, with the replay of 100,000 steps and with one of 800, and
takes the difference between the peaks of all the job's processes together.
"""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress

import psutil

STEPS = 120_000  # more than the replay holds, so that all of its memory is touched
TARGET = 0.9e9


def peak_bytes(replay_length: int) -> int:
    settings = {
        "replay_buffer_length": replay_length,
        "num_env_steps": STEPS,
        "initial_collect_steps": STEPS - 100,
    }
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "alf_ddp.train", "--gin_file=dqn_breakout.gin"]
        command += ["--num_workers=2", "--device=cpu", f"--root_dir={folder}"]
        command += [f"--gin_param=TrainerConfig.{name}={value}" for name, value in settings.items()]
        job, peak = psutil.Popen(command), 0
        while job.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(p.memory_info().rss for p in [job, *job.children(True)]))
            time.sleep(0.1)
    if job.returncode:
        raise subprocess.CalledProcessError(job.returncode, command)
    return peak


if __name__ == "__main__":
    full, small = peak_bytes(100_000), peak_bytes(800)
    replay = (full - small) * 100_000 / (100_000 - 800)
    print(f"Peaks of {full / 1e9:.2f} and {small / 1e9:.2f} GB: replay takes {replay / 1e9:.2f} GB")
    sys.exit(int(replay >= TARGET))
