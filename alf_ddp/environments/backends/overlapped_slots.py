"""Splits slots into two halves, so that one half steps while the networks act for the other."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from alf_ddp.environments.backends.interface import (
    MethodCall,
    Question,
    Slots,
    Transition,
    joined_arrays,
    joined_transition,
)


class OverlappedSlots:
    """Steps two halves in a background thread, with the same results as `open_slots(slots)`."""

    def __init__(self, open_slots: Callable[[range], Slots], slots: range) -> None:
        self._middle = (len(slots) + 1) // 2
        self.ranges = slots[: self._middle], slots[self._middle :]
        self._halves: list[Any] = [open_slots(each) for each in self.ranges]
        first = self._halves[0]
        self.observation_space, self.action_space = first.observation_space, first.action_space
        self.frame_stack = first.frame_stack
        # One thread, so that no two environments ever run at once in this process.
        self._thread = ThreadPoolExecutor(1, "environments")
        self._under_way: deque[Future[Transition]] = deque()

    def start(self, half: int, actions: NDArray[Any]) -> None:
        self._under_way.append(self._thread.submit(self._halves[half].step, actions))

    def finish(self) -> Transition:
        """Waits for the half that was started first."""
        return self._under_way.popleft().result()

    def reset(self) -> Any:
        return joined_arrays([half.reset() for half in self._halves])

    def step(self, actions: NDArray[Any]) -> Transition:
        return joined_transition([half.step(part) for half, part in self._dealt(actions)])

    def call(self, call: MethodCall) -> list[Any]:
        return [result for half in self._halves for result in half.call(call)]

    def ask(self, questions: Sequence[Question | None]) -> list[Any]:
        return [answer for half, part in self._dealt(questions) for answer in half.ask(part)]

    def take_over(self, memory: dict[str, Any]) -> None:
        for half in self._halves:
            half.take_over(memory)

    def set_earlier_calls(self, calls: Sequence[MethodCall]) -> None:
        for half in self._halves:
            half.set_earlier_calls(calls)

    def state_dict(self) -> list[Any]:
        return [state for half in self._halves for state in half.state_dict()]

    def restore(self, states: Sequence[Any], steps: int) -> tuple[Any, NDArray[np.bool_]]:
        parts = [half.restore(part, steps) for half, part in self._dealt(states)]
        observation, restarted = joined_arrays(parts)
        return observation, restarted

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        for half in self._halves:
            half.close()

    def _dealt(self, rows: Any) -> list[tuple[Any, Any]]:
        return list(zip(self._halves, (rows[: self._middle], rows[self._middle :]), strict=True))
