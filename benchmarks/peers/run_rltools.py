"""RLtools, a library of C++ templates, on one workload. Prints the result as a line of JSON.

It steps Gymnasium's own Python environment, as we do. Its first run compiles for about a minute.

Each of its steps trains both critics, the actor and the temperature on one shared minibatch, and
moves the target critics. It gives no count of updates or parameters, so those are not checked; the
arguments below fix them. It computes the TD target once for each critic, where we do so once.
"""

import time

import gymnasium
import measure
from gymnasium.wrappers import RescaleAction
from rltools import SAC


def main() -> None:
    _, work, settings = measure.set_up(__doc__)
    assert (work.slots, work.unroll, work.updates) == (1, 1, 1)
    (width,), total = set(work.hidden), work.warm_up + work.timed
    module = SAC(
        lambda: RescaleAction(gymnasium.make(work.env), -1, 1),
        interface_name="alf_ddp_benchmark",
        enable_evaluation=False,
        GAMMA=settings.gamma,
        ACTOR_BATCH_SIZE=work.batch,
        CRITIC_BATCH_SIZE=work.batch,
        ACTOR_TRAINING_INTERVAL=1,
        CRITIC_TRAINING_INTERVAL=1,
        CRITIC_TARGET_UPDATE_INTERVAL=1,
        CRITIC_POLYAK=1 - measure.SAC_TAU,
        N_WARMUP_STEPS=work.initial_steps,
        STEP_LIMIT=total,
        REPLAY_BUFFER_CAP=work.replay,
        ACTOR_HIDDEN_DIM=width,
        CRITIC_HIDDEN_DIM=width,
        ACTOR_NUM_LAYERS=len(work.hidden) + 1,
        CRITIC_NUM_LAYERS=len(work.hidden) + 1,
        OPTIMIZER_ALPHA=settings.lr,
    )
    state = module.State(0)
    for step in range(work.warm_up):
        state.step()
        if step == work.initial_steps:
            first_update = time.time()
    start = time.perf_counter()
    for _ in range(work.timed):
        state.step()
    measure.print_result(work, time.perf_counter() - start, first_update)


if __name__ == "__main__":
    main()
