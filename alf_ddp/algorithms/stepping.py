"""Lets an algorithm act in its slots: all at once, block by block, or in overlapping halves."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import torch

from alf_ddp.algorithms.algorithm import Algorithm
from alf_ddp.algorithms.overlap import overlapped_steps
from alf_ddp.algorithms.records import AlgStep, Choice, joined
from alf_ddp.algorithms.rollout import BlockRollout, Rollout
from alf_ddp.distributed.blocks import together
from alf_ddp.environments import TimeStep


def choose(algorithm: Algorithm, rollout: Rollout) -> Choice:
    """`rollout_step`, where `rollout` stands."""

    def act(now: tuple[TimeStep, Any]) -> tuple[Any, AlgStep]:
        time_step = algorithm.normalizers.time_step(now[0])
        return time_step.observation, algorithm._choose(time_step, now[1])

    now, recordings = (rollout.time_step, rollout.state), algorithm._recordings
    observation, step = recordings.act(act, now) if recordings else act(now)
    return Choice(observation, step.output, step.state, step.info, rollout.state)


def take_steps(
    algorithm: Algorithm,
    count: int,
    act: Callable[[Rollout], Choice],
    store: Callable[[Choice], None] | None = None,
) -> Iterator[Choice]:
    """Takes `count` steps in the caller's slots, and gives each choice once it is taken.

    Args:
        store: is called after each step with the choice of all this worker's slots, which may
            lack its observation.
    """

    def note(before: TimeStep, choice: Choice) -> None:
        algorithm.normalizers.record(before.observation, algorithm._attached().time_step)
        if store:
            store(choice)

    def advance_all(blocks: list[Choice]) -> None:
        whole, choice = algorithm._attached(), blocks[0]
        before = whole.time_step
        # Blocks keep their own graphs.
        with torch.no_grad() if algorithm._block_rollouts else nullcontext():
            if len(blocks) > 1:
                unneeded: dict[str, Any] = {} if store else {"info": (), "before": ()}
                choice = joined([each._replace(observation=(), **unneeded) for each in blocks])
            whole.advance(choice.action, choice.state)
        note(before, choice)

    rollout, initial_state = algorithm._attached(), algorithm._placed_initial_state
    rollout.begin_unroll(initial_state)
    if rollout.environment.halves:
        before = rollout.time_step
        for choice in overlapped_steps(rollout, count, act, initial_state):
            note(before, choice)
            before = rollout.time_step
            yield choice
        return
    for _ in range(count):
        choice = act(rollout)
        together("a step of the environments", advance_all, choice)
        if isinstance(rollout, BlockRollout):
            rollout.follow(choice.state)
        yield choice
