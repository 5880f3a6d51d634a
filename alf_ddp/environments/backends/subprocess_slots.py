"""Slots stepped side by side in child processes, for environments that are slow."""

import contextlib
import pickle
import signal
import time
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from alf_ddp.distributed.processes.forking import helper_context
from alf_ddp.distributed.processes.pickling import serialize
from alf_ddp.distributed.processes.signals import (
    STOP_SIGNALS,
    describe_exit,
    exit_now,
    start_helper,
    start_method,
)
from alf_ddp.environments.backends.interface import (
    MethodCall,
    Question,
    Slots,
    Transition,
    joined_arrays,
    joined_transition,
)
from alf_ddp.environments.global_state import GlobalState, serialize_with_gin
from alf_ddp.errors import InputError, TrainingError, describe

_CLOSE_SECONDS = 2.0


class _Child:
    def __init__(self, open_slots: Callable[[range], Slots], slots: range) -> None:
        context = helper_context()
        self.slots = slots
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(open_slots, slots, theirs))
        self.process.start()
        theirs.close()

    def send(self, method: str, *arguments: Any) -> None:
        with contextlib.suppress(OSError):  # receive() reports a dead child
            self.pipe.send((method, arguments))

    def receive(self) -> Any:
        name = f"The environment process of slots {self.slots[0]} to {self.slots[-1]}"
        try:
            value, failure = self.pipe.recv()
        except (EOFError, OSError):
            self.process.join(_CLOSE_SECONDS)
            raise TrainingError(f"{name} {describe_exit(self.process.exitcode)}.") from None
        if failure:
            text, is_bad_input, trace = failure
            error = InputError(text) if is_bad_input else TrainingError(f"{name} failed: {text}")
            error.add_note(trace)
            raise error
        return value


class _InThisProcess:
    """Acts like a `_Child`, but does the work in this process when `receive` is called."""

    def __init__(self, open_slots: Callable[[range], Slots], slots: range) -> None:
        self.slots = slots
        self._answer: Callable[[], Any] = partial(self._open, open_slots)

    def send(self, method: str, *arguments: Any) -> None:
        self._answer = lambda: getattr(self._opened, method)(*arguments)

    def receive(self) -> Any:
        return self._answer()

    def _open(self, open_slots: Callable[[range], Slots]) -> Any:
        self._opened = opened = open_slots(self.slots)
        return opened.observation_space, opened.action_space, opened.frame_stack


def _open_anew(state: bytes, open_slots: bytes, slots: range) -> Slots:
    pickle.loads(state).restore()
    opened: Slots = pickle.loads(open_slots)(slots)
    return opened


def _serve(open_slots: Callable[[range], Slots], slots: range, pipe: Connection) -> None:
    start_helper()
    for number in STOP_SIGNALS:
        # The child ignores stop signals, so that the worker can finish its iteration first. It uses
        # an empty handler, because a simulator's process that it starts would inherit SIG_IGN.
        signal.signal(number, lambda *_: None)
    torch.set_num_threads(1)
    try:
        opened = open_slots(slots)
        pipe.send(((opened.observation_space, opened.action_space, opened.frame_stack), None))
        method = ""
        while method != "close":
            method, arguments = pipe.recv()
            pipe.send((getattr(opened, method)(*arguments), None))
    except Exception as error:
        pipe.send((None, (describe(error), isinstance(error, InputError), traceback.format_exc())))
    exit_now(0)


class SubprocessSlots:
    """Steps slots in child processes, with the same results as `open_slots(slots)` in this process.

    Args:
        per_process: the number of slots in each process.
        joins_in: if True, this process steps the first `per_process` slots itself, instead of
            waiting idly. Those slots are never closed, so use this only for slots that need no
            closing.
    """

    def __init__(
        self,
        open_slots: Callable[[range], Slots],
        slots: range,
        per_process: int,
        joins_in: bool = False,
    ) -> None:
        self._first = slots.start
        self._children: list[_Child | _InThisProcess] = []
        if joins_in:
            self._children.append(_InThisProcess(open_slots, slots[:per_process]))
        # A forked child inherits every registered environment and gin binding. Any other child must
        # be sent them.
        if start_method() != "fork":
            open_slots = partial(
                _open_anew, serialize(GlobalState.capture()), serialize_with_gin(open_slots)
            )
        try:
            for start in range(per_process * joins_in, len(slots), per_process):
                self._children.append(_Child(open_slots, slots[start : start + per_process]))
            self.observation_space, self.action_space, self.frame_stack = self._receive()[0]
        except BaseException:
            self.close()
            raise

    def reset(self) -> Any:
        return joined_arrays(self._ask_all("reset"))

    def step(self, actions: NDArray[Any]) -> Transition:
        self._deal("step", actions)
        return joined_transition(self._receive())

    def call(self, call: MethodCall) -> list[Any]:
        return [result for part in self._ask_all("call", call) for result in part]

    def ask(self, questions: Sequence[Question | None]) -> list[Any]:
        self._deal("ask", questions)
        return [answer for part in self._receive() for answer in part]

    def take_over(self, memory: dict[str, Any]) -> None:
        self._ask_all("take_over", memory)

    def set_earlier_calls(self, calls: Sequence[MethodCall]) -> None:
        self._ask_all("set_earlier_calls", calls)

    def state_dict(self) -> list[Any]:
        return [state for part in self._ask_all("state_dict") for state in part]

    def restore(self, states: Sequence[Any], steps: int) -> tuple[Any, NDArray[np.bool_]]:
        self._deal("restore", states, steps)
        observation, restarted = joined_arrays(self._receive())
        return observation, restarted

    def close(self) -> None:
        children = [child for child in self._children if isinstance(child, _Child)]
        for child in children:
            child.send("close")
        deadline = time.monotonic() + _CLOSE_SECONDS
        for child in children:
            child.process.join(max(0, deadline - time.monotonic()))
            child.process.kill()
            child.process.join()
            child.pipe.close()

    def _ask_all(self, method: str, *arguments: Any) -> list[Any]:
        for child in self._children:
            child.send(method, *arguments)
        return self._receive()

    def _deal(self, method: str, rows: Any, *arguments: Any) -> None:
        for child in self._children:
            start = child.slots.start - self._first
            child.send(method, rows[start : start + len(child.slots)], *arguments)

    def _receive(self) -> list[Any]:
        return [child.receive() for child in self._children]
