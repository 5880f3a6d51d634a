"""Steps half of a worker's slots while the networks choose for the other half."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from alf_ddp.algorithms.records import Choice, joined
from alf_ddp.algorithms.rollout import BlockRollout, Rollout
from alf_ddp.algorithms.sampling import drawing_from


def overlapped_steps(
    whole: Rollout,
    count: int,
    act: Callable[[Rollout], Choice],
    initial_state: Callable[[int], Any],
) -> Iterator[Choice]:
    """Advances `whole` `count` times. Nothing is under way once the last choice is given."""
    environment = whole.environment
    halves = [BlockRollout(whole, slots) for slots in environment.halves]
    under_way: deque[Choice] = deque()

    def start(index: int) -> None:
        with drawing_from(halves[index].noise):
            under_way.append(act(halves[index]))
        environment.start_half(index, under_way[-1].action)

    for index, half in enumerate(halves):
        half.begin_unroll(initial_state)
        start(index)
    for remaining in reversed(range(count)):
        choices = []
        for index, half in enumerate(halves):
            choices.append(under_way.popleft())
            half.arrive(environment.finish_half(), choices[-1].state)
            if remaining:
                start(index)
        choice: Choice = joined(choices)
        whole.arrive(environment.join_halves([half.time_step for half in halves]), choice.state)
        yield choice
