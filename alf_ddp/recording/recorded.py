"""A function of tensors that runs as Python once, and from then on as a list of kernels."""

import itertools
import math
import operator
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from enum import IntEnum
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from alf_ddp.errors import InputError
from alf_ddp.native.library import Unavailable
from alf_ddp.native.translation import translate
from alf_ddp.nesting import map_tensors, tensors_in, with_tensors
from alf_ddp.recording.compiled import compile_tape
from alf_ddp.recording.declarations import parts_of
from alf_ddp.recording.fingerprints import AttributeGuard, changed, fingerprints
from alf_ddp.recording.kernels import bind
from alf_ddp.recording.tape import TOO_LARGE, Tape, step_with
from alf_ddp.torch_internals import storage_id, tree_leaves
from alf_ddp.transfers import send

_MOST_BYTES = 2**26  # a recording keeps all of its tensors, so large ones would only cost memory
_MOST_BYTES_IN_ALL = 2**30
_MOST_BRANCHES = 32  # recordings for one shape
_CHECK_INTERVAL = 1024  # plays, once the checks at plays 1, 4, 16 and so on are that far apart
_ROUNDING = 1e-3  # of a tensor's largest value: more than another order of adding would explain

_REMEDY = "Read a changing value through alf_ddp.recording.varying or branch"

# What surrounds a call, its argument, its constants, and its rows of a shared nest.
Play = tuple[AbstractContextManager[Any], Any, tuple[Hashable, ...], slice]


class _Match(IntEnum):
    SAME_BITS, ROUNDED, DIFFERENT = range(3)


class Recorded:
    """Calls a function that changes nothing, and returns a nest of tensors without gradients.

    It may read its arguments, tensors that stay in place such as parameters, and what it gets
    through `from_host`, `varying` and `branch`. If it does more, it runs as Python from then on.

    Args:
        name: for messages.
        module: the one whose code and attributes `function` uses.
        compiles: use `torch.compile` in place of the kernels as they are.
        before_recording: must keep other threads away from `module`.
        is_native: translate each recording, whose result is then that of every call.
        around_kernels: surrounds all that torch computes.
        keys: how many all workers have together. Each gets its share of the memory, so whether a
            call is recorded does not depend on the other keys of its worker.
        forgets: once a key's memory is full, its oldest recordings make room. Whether a call is
            recorded then does not depend on the earlier ones either.

    Attributes:
        refusal: why the function runs as Python; None unless it does.
        too_large: the same, where that is only so for some shapes.
        lack: why a recording that should be native is not; None unless one is not.
        is_broken: that is for what the module's `@recordable` had ruled out.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        module: nn.Module,
        compiles: bool = False,
        before_recording: Callable[[], None] = lambda: None,
        is_native: bool = False,
        around_kernels: Callable[[], AbstractContextManager[Any]] = nullcontext,
        keys: int = 1,
        forgets: bool = False,
    ) -> None:
        self.refusal: str | None = None
        self.too_large: str | None = None
        self.lack: str | None = None
        self.is_native, self._around_kernels = is_native, around_kernels
        self.is_broken = False
        self._name, self._function, self._module = name, function, module
        self._compiles, self._before_recording = compiles, before_recording
        self._recordings: dict[Hashable, list[_Recording]] = defaultdict(list)
        self._room: dict[Hashable, int] = defaultdict(lambda: _MOST_BYTES_IN_ALL // keys)
        self._forgets, self._whole_room = forgets, _MOST_BYTES_IN_ALL // keys
        self._made: dict[Hashable, deque[tuple[list[_Recording], int]]] = defaultdict(deque)
        self._latest: _Recording | None = None
        self._guards: dict[Hashable, AttributeGuard] = {}  # by what the calls have read
        self._pools: dict[int, list[Tensor]] = defaultdict(list)  # a key keeps to one thread
        self._tried: set[int] = set()  # the ids of the variants whose first call changed something
        self._too_large: set[int] = set()  # likewise; other shapes must not round by that

    def __call__(self, argument: Any, *constants: Hashable, key: Hashable = None) -> Any:
        """`function(argument, *constants)`. The next call with this `key` may overwrite that."""
        if self.refusal:
            return self._as_python(argument, constants)
        inputs = tensors_in(argument)
        variants = self._recordings[key, constants, *[tensor.shape for tensor in inputs]]
        if not (recording := _on_course(variants)):
            if id(variants) in self._too_large:
                return self._as_python(argument, constants)
            with self._around_kernels():
                return self._record(variants, key, argument, constants)
        self._latest = recording
        if name := recording.guard.find_change():
            self._refuse(f"reads {name}, which changes. {_REMEDY}", is_broken=True)
        elif recording.has_moved():
            self._refuse("reads a parameter or another tensor that does not stay in its memory")
        if self.refusal:
            return self._as_python(argument, constants)
        recording.plays = plays = recording.plays + 1
        if plays == recording.next_check:
            recording.next_check += min(3 * plays, _CHECK_INTERVAL)
            host_values: list[Any] = []
            with self._around_kernels():
                with step_with(listener=host_values):
                    expected = self._function(argument, *constants)
                if not self._check(recording, inputs, host_values, expected):
                    return expected
        else:
            recording.fill(inputs, map(operator.call, recording.refills.values()))
            recording.run()
        return recording.result

    def play_in_turn(self, plays: Sequence[Play], shared: Any = None) -> list[Any] | None:
        """The results of calls with the keys 0, 1 and so on, for less work than each call takes.

        It does nothing, and returns None, if any of them needs more than its recording.

        Args:
            shared: makes each argument a pair: the call's rows of this nest, and its own argument.
        """
        common = [] if shared is None else tensors_in(shared)
        shapes, found = tuple([tensor.shape for tensor in common]), []
        for key, (_, argument, constants, rows) in enumerate(plays):
            inputs, cut = tensors_in(argument), _with_rows(shapes, rows.stop - rows.start)
            variants = self._recordings.get((key, constants, *cut, *[x.shape for x in inputs]), ())
            recording = _on_course(variants)
            if (
                not recording
                or recording.plays + 1 == recording.next_check
                or recording.has_moved()
            ):
                return None
            found.append((recording, common + inputs))
        if any(guard.find_change() for guard in {recording.guard for recording, _ in found}):
            return None
        for (recording, inputs), (surrounding, *_, rows) in zip(found, plays, strict=True):
            with surrounding:
                host_values = map(operator.call, recording.refills.values())
                recording.fill(inputs, host_values, len(common), rows)
            recording.run()
            recording.plays += 1
            self._latest = recording
        return [recording.result for recording, _ in found]

    def is_ending(self) -> bool:
        """Whether it runs as Python, or will if it is next called as it was last."""
        latest = self._latest
        return bool(self.refusal or (latest and (latest.guard.find_change() or latest.has_moved())))

    def check_soon(self) -> None:
        """Has each recording compared with Python when it is next played."""
        for recording in itertools.chain(*self._recordings.values()):
            recording.next_check = recording.plays + 1

    def _as_python(self, argument: Any, constants: Sequence[Any]) -> Any:
        with self._around_kernels():
            return self._function(argument, *constants)

    def _record(
        self, variants: list["_Recording"], key: Hashable, argument: Any, constants: Sequence[Any]
    ) -> Any:
        self._before_recording()
        inputs = [tensor.detach().clone() for tensor in tensors_in(argument)]
        room = self._whole_room if self._forgets else self._room[key]
        tape = Tape(math.inf if self._compiles else min(_MOST_BYTES, room))
        before = fingerprints(self._module)
        with tape.running(parts_of(self._module)):
            result = self._function(with_tensors(argument, inputs), *constants)
            result = map_tensors(Tensor.contiguous, result)
        if len(variants) == _MOST_BRANCHES:
            tape.refuse(f"has a branch with over {_MOST_BRANCHES} results")
        if tape.refusal == TOO_LARGE:
            self.too_large = f"{self._name} {TOO_LARGE}"
            self._too_large.add(id(variants))
        elif tape.refusal:
            self._refuse(tape.refusal)
        if tape.refusal:
            return result
        if names := changed(before, fingerprints(self._module)):
            if id(variants) in self._tried:  # the first may have filled a cache
                self._refuse(f"changes {names[0]}. Do that in after_update", is_broken=True)
            self._tried.add(id(variants))
            if self.refusal or not self.is_native:
                return result
        expected = map_tensors(Tensor.clone, result)
        guard = self._guards.get(reads := frozenset(tape.attributes))
        if not guard or guard.find_change():
            guard = self._guards[reads] = AttributeGuard(tape.attributes)
        recording = _Recording(tape, inputs, result, guard, self._module, self._compiles)
        if not self._check(recording, inputs, tape.host_values, expected):
            return expected
        if self.is_native and (lack := recording.make_native(self._pools[threading.get_ident()])):
            self.lack = f"{self._name} {lack}"
            recording.run()  # the attempt has left its own values
        if not recording.is_native:
            recording.run = self._around(recording.run)
        if not names:
            variants.append(recording)
            self._room[key] -= tape.nbytes
            self._made[key].append((variants, tape.nbytes))
            self._latest = recording
        while self._forgets and self._room[key] < 0:
            older, nbytes = self._made[key].popleft()
            del older[0]
            self._room[key] += nbytes
        return recording.result

    def _check(
        self, recording: "_Recording", inputs: list[Tensor], host_values: list[Any], expected: Any
    ) -> bool:
        """Plays on what Python had, and says whether the recording may go on being used."""
        match = _Match.DIFFERENT
        if list(map(np.shape, host_values)) == list(map(np.shape, recording.refills)):
            # Noise cannot be drawn twice, but what `varying` gives the recording is checked too.
            pairs = zip(recording.refills, host_values, strict=True)
            recording.fill(inputs, [x.compute() if hasattr(x, "compute") else v for x, v in pairs])
            recording.run_kernels()  # never compiled, so the bits must be Python's
            match = _compare(recording.result, expected)
        if match <= (_Match.ROUNDED if self._compiles else _Match.SAME_BITS):
            recording.checked = recording.plays
            if self._compiles or recording.is_native:
                recording.run()
            return True
        if match is _Match.DIFFERENT and (unchecked := recording.plays - recording.checked - 1) > 0:
            raise InputError(
                f"{self._name} depends on a Python value that has changed, such as a closure's, "
                f"so up to {unchecked} recorded calls used the old one. {_REMEDY}, or remove "
                "@recordable; then start a new run."
            )
        self._refuse(
            "gives other bits than its recording: it reads a Python value that changes, or a "
            "kernel does not repeat its rounding",
            is_broken=recording.plays > 0,
        )
        return False

    def _around(self, run: Callable[[], None]) -> Callable[[], None]:
        def surrounded() -> None:
            with self._around_kernels():
                run()

        return run if self._around_kernels is nullcontext else surrounded

    def _refuse(self, reason: str, is_broken: bool = False) -> None:
        self.refusal, self.is_broken = f"{self._name} {reason}", is_broken
        self._recordings.clear()
        self._made.clear()
        self._pools.clear()
        self._latest = None


class _Recording:
    def __init__(
        self,
        tape: Tape,
        inputs: list[Tensor],
        result: Any,
        guard: AttributeGuard,
        module: nn.Module,
        compiles: bool,
    ) -> None:
        outputs = tensors_in(result)
        operations, needed = tape.needed_for(outputs)
        owned = [*module.parameters(), *module.buffers()]
        self._addresses = [x.data_ptr for x in owned if _is_in(x, needed)]
        self._first_addresses = list(map(operator.call, self._addresses))
        self._known = {storage_id(x) for x in (*owned, *inputs, *tape.refills) if _is_in(x, needed)}
        self.guard = guard
        self.conditions, self.outcomes = list(tape.branches), list(tape.branches.values())
        self.result = map_tensors(Tensor.detach, result)
        self.plays, self.checked, self.next_check = 0, 0, 1
        self.refills, self._fillers = tape.refills, list(map(_filler, tape.refills))
        self._inputs = [(i, x) for i, x in enumerate(inputs) if storage_id(x) in needed]
        with torch.no_grad():
            self.run = self.run_kernels = bind(operations, outputs)
            if compiles:
                self.run = compile_tape(tape.operations, outputs)
        self.is_native, self._operations = False, operations

    def make_native(self, pool: list[Tensor]) -> str | None:
        """Has `run` call native code, and runs it. Else it says why not."""
        outputs = set(map(storage_id, tensors_in(self.result)))
        created = {key for each in self._operations for key in each.creates}
        try:
            calls = (each[:4] for each in self._operations)
            self.run = translate(calls, created - outputs, pool=pool).run
        except Unavailable as lack:
            return str(lack)
        # torch follows a tensor whose storage moves, as in `share_memory_`. An address does not.
        read = tensors_in([each[1:3] for each in self._operations])
        for key, tensor in {storage_id(x): x for x in read}.items():
            if key not in created and key not in self._known:
                self._addresses.append(tensor.data_ptr)
                self._first_addresses.append(tensor.data_ptr())
        self.is_native = True
        self.run()
        return None

    def has_moved(self) -> bool:
        return list(map(operator.call, self._addresses)) != self._first_addresses

    def fill(
        self, inputs: list[Tensor], host_values: Iterable[Any], shared: int = 0, rows: Any = None
    ) -> None:
        """Of the first `shared` inputs, it takes only `rows`."""
        for fill, values in zip(self._fillers, host_values, strict=True):
            fill(values)
        for index, tensor in self._inputs:
            tensor.copy_(inputs[index][rows] if index < shared else inputs[index])


def _on_course(variants: Iterable[_Recording]) -> _Recording | None:
    """The one whose branches would go the same way now."""
    for recording in variants:
        if list(map(operator.call, recording.conditions)) == recording.outcomes:
            return recording
    return None


@lru_cache(256)
def _with_rows(shapes: tuple[torch.Size, ...], rows: int) -> list[tuple[int, ...]]:
    return [(rows, *shape[1:]) for shape in shapes]


def _is_in(tensor: Tensor, storages: set[int]) -> bool:
    return tensor.layout == torch.strided and storage_id(tensor) in storages


def _filler(tensor: Tensor) -> Callable[[Any], object]:
    if tensor.is_cpu:
        array = tensor.numpy()
        return lambda values: np.copyto(array, values, casting="same_kind")
    return lambda values: tensor.copy_(send(np.asarray(values), tensor.device, tensor.dtype))


def _compare(played: Any, expected: Any) -> _Match:
    """It waits for a device once."""
    ours, theirs, worst = tree_leaves(played), tree_leaves(expected), torch.tensor(0)
    if list(map(np.shape, ours)) != list(map(np.shape, theirs)):
        return _Match.DIFFERENT
    for one, other in zip(ours, theirs, strict=True):
        if not (isinstance(one, Tensor) and isinstance(other, Tensor)):
            if repr(one) != repr(other):
                return _Match.DIFFERENT
        elif one.numel() and not (one.is_cpu and one.equal(other)):
            differs = (one != other) & ((one == one) | (other == other))  # NaN equals NaN here
            is_close = (1.0 * one - 1.0 * other).abs() <= _ROUNDING * (1.0 * one).abs().max()
            worst = torch.maximum(worst, differs.any().long() + (differs & ~is_close).any())
    return _Match(int(worst))
