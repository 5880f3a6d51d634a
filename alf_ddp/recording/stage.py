"""A function of tensors that runs as Python once, and from then on as a list of kernels."""

import gc
import math
import operator
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from alf_ddp.common.nests import map_tensors, tensors_in, with_tensors
from alf_ddp.common.torch_internals import has_hooks, hook_finder, storage_id
from alf_ddp.errors import InputError, TrainingError
from alf_ddp.recording.backends.native.queue import run_queued
from alf_ddp.recording.declarations import parts_of
from alf_ddp.recording.fingerprints import Guard, changed, fingerprints, snapshot
from alf_ddp.recording.recording import Backend, Recording, Trace
from alf_ddp.recording.tape import TOO_LARGE, Tape, step_with

# The most that a block's tensors may take in one call. torch plays a recording in those very
# tensors, and gains nothing on large ones. Native code needs them only while it is checked.
# A CUDA graph keeps them too, and a robot simulator's minibatch takes most of a gigabyte.
_MOST_BYTES = {"recorded": 2**26, "native": 2**30, "cuda_graph": 2**31, "compiled": math.inf}
_MOST_BYTES_IN_ALL = 2**30
_MOST_OF_A_GPU = 1 / 4  # of its free memory, for one call. A check needs as much again.
_MOST_BRANCHES = 32  # recordings for one shape
_SMALL_BYTES = 2**20  # of an argument that may be kept alive until the next call
_CHECK_INTERVAL = 4096  # plays, once the checks at plays 1, 16 and 256 are over
# Recording takes as long as a few hundred calls of Python. So a stage stays in Python once what
# it reads has changed this often in a row, each time within this many updates.
_MOST_QUICK_CHANGES, _QUICK = 3, 256

_SET_BY_THE_ENGINE = "num_updates", "progress"  # also while no code of the user's runs

_REMEDY = "Read a changing value through alf_ddp.recording.varying or branch"


class Quiet:
    """Tells stages that no code of the user's has run, so that nothing they read can have changed.

    A stage searches for changes only once in each period.

    Attributes:
        period: a new object for each one; None while the user's code may run at any time.
    """

    def __init__(self) -> None:
        self.period: object | None = None

    def disturb(self) -> None:
        """The user's code runs now, and so a new period begins."""
        self.period = self.period and object()

    @contextmanager
    def holding(self, holds: bool = True) -> Iterator[None]:
        """Has a period last through this block, in which callers of the user's code must `disturb`.

        Args:
            holds: False for a block that cannot promise that, which then has no effect.
        """
        if self.period or not holds:
            yield
            return
        self.period = object()
        try:
            yield
        finally:
            self.period = None


@dataclass(frozen=True, kw_only=True)
class StageOptions:
    """What the stages of one run have in common.

    Attributes:
        backend: what plays the recordings; None to run as Python.
        like: has the device and the dtype of the tensors that `varying` gives; None for numbers.
        around_kernels: surrounds all that torch computes.
        find_obstacle: says why the module's code cannot be recorded as it now is.
        count_updates: the run's clock, by which changes count as quick.
        first_update: before this one, the stage runs as Python.
        pool: the memory that native programs share for their temporary values.
    """

    backend: Backend | None
    like: Tensor | None = None
    around_kernels: Callable[[], AbstractContextManager[Any]] = nullcontext
    find_obstacle: Callable[[], str | None] = lambda: None
    count_updates: Callable[[], int] = lambda: 0
    first_update: int = 0
    quiet: Quiet = field(default_factory=Quiet)
    pool: list[Tensor] = field(default_factory=list)


@contextmanager
def _without_collecting() -> Iterator[None]:
    """A tape keeps so many objects alive that the garbage collector would take a third longer."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _copied(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)


class Stage:
    """Calls a function that returns a nest of tensors without gradients.

    The function may read its arguments, tensors that stay in place such as parameters, and what it
    gets through `from_host`, `varying` and `branch`. It may write the state that it declares with
    `writing_state`. If it does more, it runs as Python from then on.

    Args:
        name: for messages.
        module: the one whose code and attributes `function` uses.

    Attributes:
        refusal: why the function runs as Python for good; None unless it does.
        is_broken: the function has done something that `@recordable` rules out, or a back end has
            given a wrong result.
        has_played: the last result is a recording's, so the next call may overwrite it.
        rule: what the function may change, for the message if it changes more.
        blocks: how many blocks a call computes. The limit on its memory grows with that.
    """

    def __init__(
        self, name: str, function: Callable[..., Any], module: nn.Module, options: StageOptions
    ) -> None:
        self.refusal: str | None = None
        self.is_broken = self.has_played = False
        self.blocks, self.rule = 1, "Only buffers may change, and in place"
        self._name, self._function, self._module, self._options = name, function, module, options
        self._backend = options.backend
        self._has_users_code = type(module) is not nn.Module or bool([*module.children()])
        self._remarks: dict[str, None] = {}  # for `describe`, in order
        self._quick_changes, self._last_change = 0, -_QUICK
        self._unchanged_in: object  # the period of the last search that found no change
        self._last: tuple[Any, list[Tensor], Hashable]  # an argument, its tensors and their shapes
        self._has_hooks: Callable[[], bool]
        self.forget()

    def __call__(self, argument: Any, *constants: Hashable) -> Any:
        """`function(argument, *constants)`. There is a recording for each shape and constant."""
        self.has_played = False
        if not self.can_play():
            return self.as_python(argument, *constants)
        last_argument, inputs, shapes = self._last
        if argument is not last_argument:  # another stage's result is the same object each time
            inputs = tensors_in(argument)
            shapes = tuple([tensor.shape for tensor in inputs])
            if self._options.quiet.period and sum([x.nbytes for x in inputs]) < _SMALL_BYTES:
                self._last = argument, inputs, shapes
        key = constants, shapes
        if self._has_users_functions:  # they may read what the queue has yet to write
            run_queued()
        for recording in self._recordings[key]:
            if list(map(operator.call, recording.conditions)) == recording.outcomes:
                recording.plays += 1
                if recording.plays == recording.next_check:
                    return self._record(key, argument, constants, earlier=recording)
                self._play(recording, inputs)
                return recording.result
        if key in self._too_large:
            return self.as_python(argument, *constants)
        return self._record(key, argument, constants, earlier=None)

    def can_play(self) -> bool:
        """Whether the next call may use a recording. It drops those that are out of date."""
        if self.refusal or not self._backend:
            return False
        period = self._options.quiet.period
        if period and period is self._unchanged_in:
            return True
        if self._options.count_updates() < self._options.first_update:
            return False
        if name := self._guard.find_change():
            self._start_over(f"reads {name}, which keeps changing. {_REMEDY}")
        if self.refusal or self._has_hooks():
            return False
        if not any(map(self._guard.watches, _SET_BY_THE_ENGINE)):
            self._unchanged_in = period
        return True

    @property
    def has_recordings(self) -> bool:
        return bool(self._made)

    def check_soon(self) -> None:
        """Has each recording compared with Python when it is next played."""
        for _, recording in self._made:
            recording.next_check = recording.plays + 1

    def describe(self) -> tuple[str, list[str]]:
        """How it runs now, and the reasons why that is not the quickest way."""
        if self.refusal:
            return "python", [self.refusal]
        if self._backend and self._has_hooks():
            hooked = next(filter(has_hooks, self._module.modules()))
            return "python", [f"{type(hooked).__name__} has a hook"]
        is_python = not self._backend or (self._too_large and not self._made)
        return "python" if is_python else str(self._backend), list(self._remarks)

    def state_dict(self) -> dict[str, Any]:
        """What decides between native code and Python, whose rounding a resumed run must repeat."""
        # A new stage could not see a change that is still to be found. Networks have another mode
        # between the calls than in them.
        is_changing = not self.refusal and self._guard.find_change(ignored="training")
        changes = self._changes_with_next() if is_changing else self._quick_changes
        is_ending = changes >= _MOST_QUICK_CHANGES
        return {
            "refusal": self.refusal or (f"{self._name} reads changing values" if is_ending else ""),
            "quick_changes": changes,
            "last_change": self._options.count_updates() if is_changing else self._last_change,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.refusal = state["refusal"] or None
        self._quick_changes, self._last_change = state["quick_changes"], state["last_change"]

    def as_python(self, argument: Any, *constants: Hashable) -> Any:
        """A call that uses no recording."""
        self.has_played = False
        run_queued()
        if self._has_users_code:
            self._options.quiet.disturb()
        with self._options.around_kernels(), step_with(like=self._options.like):
            return self._function(argument, *constants)

    def _play(self, recording: Recording, inputs: list[Tensor]) -> None:
        if recording.backend == "recorded":
            with self._options.around_kernels():
                recording.play(inputs)
        else:
            recording.play(inputs)
        self.has_played = True

    @_without_collecting()
    def _record(
        self, key: Hashable, argument: Any, constants: tuple[Any, ...], earlier: Recording | None
    ) -> Any:
        """Tapes a call of Python, to make a recording or to check the `earlier` one.

        The result is always the recording's, so that a run's bits do not depend on when it checks.
        """
        run_queued()
        self._options.quiet.disturb()
        # Whatever strides the arguments have in this call, later calls may have others.
        inputs = list(map(_copied, tensors_in(argument)))
        if earlier:  # whose own last result may be among the arguments
            argument = map_tensors(_copied, argument)
        given = tensors_in(argument)
        tape = Tape(
            most_bytes=self._room_for_a_call(is_check=earlier is not None),
            is_native=self._backend == "native",
        )
        restore_attributes = snapshot(self._module)
        result, changed_names = self._run_taped(tape, with_tensors(argument, inputs), constants)
        if not earlier and len(self._recordings[key]) == _MOST_BRANCHES:
            tape.refuse(f"has a branch with over {_MOST_BRANCHES} results")
        # A first change may only have filled a cache, unless the call has updated its state.
        # A tape that has refused the call has not seen all of that state.
        has_updated = tape.has_declared_state and not tape.refusal
        if changed_names and (key in self._has_changed_once or has_updated):
            self._refuse(f"changes {changed_names[0]}. {self.rule}", is_broken=True)
        elif tape.refusal == TOO_LARGE:
            self._too_large.add(key)
            self._remarks[f"{self._name} {TOO_LARGE}"] = None
        elif tape.refusal:
            self._refuse(tape.refusal)
        if not (tape.refusal or self.refusal):
            trace = Trace(tape, inputs, result)
            if earlier and not (earlier.trace.repeats(trace) and earlier.has_host_values_of(tape)):
                self._handle_stale(earlier)
                earlier = None
        if tape.refusal or self.refusal:
            if not tape.has_skipped_exchange:
                return result
            tape.undo()
            restore_attributes()
            return self.as_python(argument, *constants)

        with tape.rehearsing():
            recording = self._verified(earlier, tape, trace, (inputs, result), given)
        if recording is None:
            return self._record(key, argument, constants, earlier=None)
        recording.checked = recording.plays
        recording.next_check = recording.plays + max(1, min(15 * recording.plays, _CHECK_INTERVAL))
        if changed_names:
            self._has_changed_once.add(key)
        elif not earlier:
            self._keep(key, recording, tape)
        self._play(recording, given)
        run_queued()
        return recording.result

    def _room_for_a_call(self, is_check: bool) -> float:
        assert self._backend is not None
        room = _MOST_BYTES[self._backend] * self.blocks
        if is_check or self._backend in (
            "native",
            "compiled",
        ):  # `_keep` makes room for native code
            return room
        is_graph = self._backend == "cuda_graph"
        if self._count_bytes() > (room if is_graph else _MOST_BYTES_IN_ALL):
            return 0
        if is_graph:  # which rounds as Python does, so this changes no bit
            return min(room, _MOST_OF_A_GPU * torch.cuda.mem_get_info()[0])
        return room

    def _run_taped(self, tape: Tape, argument: Any, constants: Any) -> tuple[Any, list[str]]:
        """The result, and the attributes that the call has changed without declaring them."""

        def own(tensor: Tensor) -> Tensor:
            # A result that lay in an argument's memory could not be the next call's argument.
            is_made = tape.refusal or storage_id(tensor) in tape.created
            return tensor.contiguous() if is_made else _copied(tensor)

        before = fingerprints(self._module)
        with (
            self._options.around_kernels(),
            step_with(like=self._options.like),
            tape.running(parts_of(self._module)),
        ):
            result = map_tensors(own, self._function(argument, *constants))
        state = set(map(storage_id, tape.state))
        return result, changed(before, fingerprints(self._module), ignored=state)

    def _verified(
        self,
        earlier: Recording | None,
        tape: Tape,
        trace: Trace,
        taped: tuple[list[Tensor], Any],
        given: list[Tensor],
    ) -> Recording | None:
        """`earlier` or a new recording, if it agrees with the tape. The state is then as before."""
        assert self._backend is not None
        inputs, result = taped
        recording = earlier
        if recording is None:
            written = {
                tensor: tensor.detach().clone() for tensor in (*tensors_in(result), *tape.state)
            }
            tape.undo()
            recording = Recording(tape, trace, inputs, result, self._backend, self._options.pool)
            for tensor, values in written.items():  # as Python has left them
                tensor.detach().copy_(values)
            if reason := recording.why_no_graph:
                self._remarks[f"{self._name} cannot be a CUDA graph ({reason})"] = None
                self._backend = "recorded"
        with self._options.around_kernels() if recording.backend == "recorded" else nullcontext():
            if recording.agrees_with(tape, trace, given, result):
                return recording
        if recording.backend == "native" and recording.plays > recording.checked + 1:
            raise TrainingError(
                f"The native code of {self._name} gives another result than torch, so up to "
                f"{recording.plays - recording.checked - 1} calls may have been wrong. Set "
                "TrainerConfig.native = False, and please report this."
            )
        form = "a CUDA graph" if recording.backend == "cuda_graph" else f"{recording.backend} code"
        self._remarks[f"{self._name} gave a wrong result as {form}"] = None
        self._backend, self.is_broken = "recorded", True
        self.forget()
        if recording.backend == "recorded":
            self._refuse("does not repeat its result on the same inputs")
        return None

    def _handle_stale(self, recording: Recording) -> None:
        """Python no longer does what the recording does, for a cause that no guard has seen."""
        if (unchecked := recording.plays - recording.checked - 1) > 0:
            raise InputError(
                f"{self._name} depends on a Python value that has changed, such as a closure's, "
                f"so up to {unchecked} recorded calls used the old one. {_REMEDY}, or remove "
                "@recordable; then start a new run."
            )
        self._start_over(f"reads a Python value that keeps changing. {_REMEDY}")

    def _keep(self, key: Hashable, recording: Recording, tape: Tape) -> None:
        self._recordings[key].append(recording)
        self._made.append((key, recording))
        self._has_users_functions |= tape.has_users_functions
        outside = {storage_id(tensor): tensor for tensor in recording.trace.outside}
        owned = [*self._module.parameters(), *self._module.buffers()]
        outside |= {key: tensor for tensor in owned if (key := storage_id(tensor)) in outside}
        self._guard.add(tape.attributes, outside.values())
        if recording.left_to_torch:
            self._remarks[f"{self._name} leaves {', '.join(recording.left_to_torch)} to torch"] = (
                None
            )
        # Python would round otherwise than native code, so old recordings make room for new ones.
        while self._backend == "native" and self._count_bytes() > _MOST_BYTES_IN_ALL:
            old_key, oldest = self._made.popleft()
            self._recordings[old_key].remove(oldest)

    def _count_bytes(self) -> int:
        return sum(recording.nbytes for _, recording in self._made)

    def _start_over(self, complaint: str) -> None:
        """Has the next call record again, unless that has been needed too often."""
        self._quick_changes = self._changes_with_next()
        self._last_change = self._options.count_updates()
        self.forget()
        if obstacle := self._options.find_obstacle():
            self.refusal = obstacle
        elif self._quick_changes >= _MOST_QUICK_CHANGES:
            self._refuse(complaint, is_broken=True)

    def _changes_with_next(self) -> int:
        is_quick = self._options.count_updates() - self._last_change < _QUICK
        return self._quick_changes + 1 if is_quick else 1

    def _refuse(self, reason: str, is_broken: bool = False) -> None:
        self.refusal, self.is_broken = f"{self._name} {reason}", is_broken
        self.forget()

    def forget(self) -> None:
        """Drops all recordings."""
        self._recordings: dict[Hashable, list[Recording]] = defaultdict(list)
        self._made: deque[tuple[Hashable, Recording]] = deque()
        self._too_large: set[Hashable] = set()
        self._has_changed_once: set[Hashable] = set()
        self._guard, self._has_users_functions = Guard(), False
        self._unchanged_in, self._last = None, ((), [], ())
        self._has_hooks = hook_finder(self._module.modules())
