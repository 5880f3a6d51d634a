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

# The memory limit for one block's tensors in one call, by back end. torch plays a recording in
# those same tensors, and gains nothing on large ones. Native code needs them only during a check. A
# CUDA graph keeps them too, and a robot simulator's minibatch takes most of a gigabyte.
_MOST_BYTES = {"recorded": 2**26, "native": 2**30, "cuda_graph": 2**31, "compiled": math.inf}
_MOST_BYTES_IN_ALL = 2**30
# The share of a GPU's free memory that one call may take. A check needs as much again.
_MOST_OF_A_GPU = 1 / 4
_MOST_BRANCHES = 32  # the limit on recordings for one shape of the inputs
_SMALL_BYTES = 2**20  # only an argument smaller than this may be kept alive until the next call
_CHECK_INTERVAL = 4096  # plays between two checks, after those at plays 1, 16 and 256
# Making a recording takes as long as a few hundred Python calls. So a stage falls back to Python
# for good once a value that it reads has changed `_MOST_QUICK_CHANGES` times in a row, each time
# within `_QUICK` updates.
_MOST_QUICK_CHANGES, _QUICK = 3, 256

# These attributes change even while none of the user's code runs.
_SET_BY_THE_ENGINE = "num_updates", "progress"

_REMEDY = "Read a changing value through alf_ddp.recording.varying or branch"


class Quiet:
    """Tracks the periods in which none of the user's code runs.

    Within such a period, nothing that a stage reads can change. So a stage searches for changes
    only once in each period.

    Attributes:
        period: a new object for each period, or None while the user's code may run at any time.
    """

    def __init__(self) -> None:
        self.period: object | None = None

    def disturb(self) -> None:
        """Starts a new period, because the user's code is about to run."""
        self.period = self.period and object()

    @contextmanager
    def holding(self, holds: bool = True) -> Iterator[None]:
        """Tracks periods inside a `with` block. Whoever calls the user's code there must `disturb`.

        Args:
            holds: False if the caller cannot promise that. The `with` block then has no effect.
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
    """The options that the stages of one run have in common.

    Attributes:
        backend: the back end that plays the recordings, or None to run as Python.
        like: a tensor with the device and dtype for the results of `varying`. With None, `varying`
            returns plain numbers.
        around_kernels: makes a context manager that surrounds everything that torch computes.
        find_obstacle: returns why the module's code cannot be recorded at present, or None.
        count_updates: returns the number of updates so far, which measures how often values change.
        first_update: the stage runs as Python until this many updates have been made.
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
    """Pauses the garbage collector.

    A tape keeps so many objects alive that collecting would make taping a third slower.
    """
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
    """Wraps a function, records its kernels in the first call, and replays them in later calls.

    The function must return a nest of tensors without gradients. It may read its arguments, tensors
    that stay in place such as parameters, and what it gets through `from_host`, `varying` and
    `branch`. It may write the state that it declares with `writing_state`. If it does anything
    else, the stage runs it as Python from then on.

    Args:
        name: the stage's name in messages.
        module: the module whose code and attributes `function` uses.

    Attributes:
        refusal: why the stage has fallen back to Python for good, or None if it has not.
        is_broken: whether the function has done something that `@recordable` rules out, or a back
            end has given a wrong result.
        has_played: whether the last result came from a recording. The next call may then overwrite
            it.
        rule: a sentence on what the function may change, which is shown if it changes more.
        blocks: the number of blocks that one call computes. The memory limit grows with it.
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
        self._remarks: dict[str, None] = {}  # an ordered set of notes for `describe`
        self._quick_changes, self._last_change = 0, -_QUICK
        self._unchanged_in: object  # the period of the last search that found no change
        self._last: tuple[Any, list[Tensor], Hashable]  # an argument, its tensors and their shapes
        self._has_hooks: Callable[[], bool]
        self.forget()

    def __call__(self, argument: Any, *constants: Hashable) -> Any:
        """Returns `function(argument, *constants)`, from a recording if possible.

        Each combination of input shapes and constants has recordings of its own.
        """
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
        if self._has_users_functions:  # the user's functions may read results that are still queued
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
        """Whether the next call may use a recording. This also drops outdated recordings."""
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
        """Makes the next play of each recording compare its result with Python's."""
        for _, recording in self._made:
            recording.next_check = recording.plays + 1

    def describe(self) -> tuple[str, list[str]]:
        """Returns the name of the back end in use, and the reasons why no quicker one is used."""
        if self.refusal:
            return "python", [self.refusal]
        if self._backend and self._has_hooks():
            hooked = next(filter(has_hooks, self._module.modules()))
            return "python", [f"{type(hooked).__name__} has a hook"]
        is_python = not self._backend or (self._too_large and not self._made)
        return "python" if is_python else str(self._backend), list(self._remarks)

    def state_dict(self) -> dict[str, Any]:
        """Returns the state that decides between native code and Python.

        The two round differently, so a resumed run must make the same choice.
        """
        # Count a change that has happened but has not been noticed yet, because the stage of a
        # resumed run could not see it. Ignore `training`, because networks are in another mode
        # between calls than during them.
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
        """Calls the function directly, without any recording."""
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
        """Tapes a Python call, to make a new recording or to check the `earlier` one.

        The result always comes from playing the recording, so that a run's bits do not depend on
        when the checks happen.
        """
        run_queued()
        self._options.quiet.disturb()
        # Record on contiguous copies, because later calls may pass arguments with other strides.
        inputs = list(map(_copied, tensors_in(argument)))
        # the arguments may include that recording's last result, which a play overwrites
        if earlier:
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
        # An attribute that changes only once may just be a cache being filled, so the first change
        # is tolerated. That is not so if the call also updated its declared state. A tape that gave
        # up on the call has not seen all of that state, and so does not count.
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
        ):  # for native code, `_keep` makes room by dropping old recordings
            return room
        is_graph = self._backend == "cuda_graph"
        if self._count_bytes() > (room if is_graph else _MOST_BYTES_IN_ALL):
            return 0
        # A graph rounds as Python does, so depending on the free memory changes no bit.
        if is_graph:
            return min(room, _MOST_OF_A_GPU * torch.cuda.mem_get_info()[0])
        return room

    def _run_taped(self, tape: Tape, argument: Any, constants: Any) -> tuple[Any, list[str]]:
        """Runs the function on `tape`.

        Returns its result, and the names of the attributes that it changed without declaring them.
        """

        def own(tensor: Tensor) -> Tensor:
            # Copy a result that shares memory with an argument. Otherwise it could not be passed to
            # the next call, which overwrites the arguments.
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
        """Returns `earlier` or a new recording if it agrees with the tape, and otherwise None.

        Afterwards, the declared state is as it was before the taped call.
        """
        assert self._backend is not None
        inputs, result = taped
        recording = earlier
        if recording is None:
            written = {
                tensor: tensor.detach().clone() for tensor in (*tensors_in(result), *tape.state)
            }
            tape.undo()
            recording = Recording(tape, trace, inputs, result, self._backend, self._options.pool)
            for tensor, values in written.items():  # restore the values that Python computed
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
        """Handles a recording that no longer matches Python, although the guard saw no change."""
        if (unchecked := recording.plays - recording.checked - 1) > 0:
            raise InputError(
                f"{self._name} depends on a Python value that has changed, such as a closure's, "
                f"so up to {unchecked} recorded calls used the old value. {_REMEDY}, or remove "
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
        # Falling back to Python would change the rounding, so drop old recordings to make room
        # instead.
        while self._backend == "native" and self._count_bytes() > _MOST_BYTES_IN_ALL:
            old_key, oldest = self._made.popleft()
            self._recordings[old_key].remove(oldest)

    def _count_bytes(self) -> int:
        return sum(recording.nbytes for _, recording in self._made)

    def _start_over(self, complaint: str) -> None:
        """Drops all recordings, and falls back to Python for good if that happens too often."""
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
