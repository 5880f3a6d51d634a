"""Breakout's emulation and preprocessing alone: ours beside ale-py's vector environment.

python benchmarks atari_emulation
"""

import statistics
import time

import gymnasium
import numpy as np
import torch
from ale_py.vector_env import AtariVectorEnv

from alf_ddp.environments.backends.atari import AtariSlots

SLOTS, STEPS, ROUNDS = 16, 40, 5


def main() -> None:
    actions = np.random.default_rng(0).integers(4, size=(ROUNDS, STEPS, SLOTS))
    for threads in (1, 2):
        torch.set_num_threads(threads)
        start = time.perf_counter()
        ours = AtariSlots(gymnasium.spec("BreakoutNoFrameskip-v4"), {}, 0, range(SLOTS))
        ours.reset()
        middle = time.perf_counter()
        theirs = AtariVectorEnv("breakout", SLOTS, num_threads=threads, autoreset_mode="SameStep")
        theirs.reset(seed=0)
        starts = middle - start, time.perf_counter() - middle
        speeds = [], []
        for stretch in actions:
            for slots, seen in zip((ours, theirs), speeds, strict=True):
                start = time.perf_counter()
                for action in stretch:
                    slots.step(action)
                seen.append(SLOTS * STEPS / (time.perf_counter() - start))
        start = time.perf_counter()
        ours.restore(ours.state_dict(), 0)
        saving = (time.perf_counter() - start) / SLOTS
        ours.close()
        for name, seen, seconds in zip(("ours", "ale-py's"), speeds, starts, strict=True):
            speed = statistics.median(seen)
            print(f"{threads} thread(s), {name}: {speed:,.0f} steps/s, {seconds:.1f} s to start")
        print(f"Saving and restoring a slot: {1000 * saving:.1f} ms")


if __name__ == "__main__":
    main()
