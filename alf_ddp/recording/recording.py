"""One taped call, ready to be played by torch, as native code, as CUDA graphs or compiled."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from alf_ddp.common.device_copies import packed, packed_size, unpacked
from alf_ddp.common.nests import map_tensors, tensors_in
from alf_ddp.common.torch_internals import foreach_copy_, storage_id, tree_leaves
from alf_ddp.recording.backends.compiled import compile_tape
from alf_ddp.recording.backends.cuda_graphs import CaptureFailed, capture
from alf_ddp.recording.backends.native.program import Program
from alf_ddp.recording.backends.native.queue import (
    can_move,
    move_entry,
    run_queued,
    skipping_exchanges,
    submit,
    threads,
    write_entries,
)
from alf_ddp.recording.backends.native.translation import are_close, translate
from alf_ddp.recording.backends.torch_kernels import Call, bind, one_after_another
from alf_ddp.recording.tape import Operation, Tape, is_own_kernel

Backend = Literal["recorded", "native", "cuda_graph", "compiled"]

_Comparison = Callable[[Tensor, Tensor], Tensor | bool]

_SMALL_BYTES = 2**20  # only a recording smaller than this may keep its last inputs alive
# The error allowed in compiled code, as a fraction of a result's norm. The effects of bfloat16 and
# of a changed argmax stay below it.
_COMPILED_TOLERANCE = 0.05


class Trace:
    """A description of a taped call, by which two calls can be compared.

    The description covers the kernels and the layouts of their tensors, but not the values that the
    call computed.

    Attributes:
        operations: the operations that the call's results depend on.
        outside: the tensors that the call read, other than its inputs and those that it created.
    """

    def __init__(self, tape: Tape, inputs: list[Tensor], result: Any) -> None:
        self.operations = tape.needed_for(tensors_in(result))
        given = [*inputs, *tape.host_functions]
        numbers = {storage_id(tensor): number for number, tensor in enumerate(given)}
        self.outside: list[Tensor] = []

        def described(value: Any) -> Any:
            if type(value) in (list, tuple):
                return tuple(map(described, value))
            if not isinstance(value, Tensor):
                return repr(value)
            if (key := storage_id(value)) not in numbers:
                numbers[key] = len(numbers)
                if key not in tape.created:
                    self.outside.append(value)
            return numbers[key], value.dtype, value.shape, value.stride(), value.storage_offset()

        self._text = [
            (each.kernel, described([each.args, list(each.kwargs.items()), each.results]))
            for each in self.operations
        ]
        self._text.append((None, described(tree_leaves(result))))

    def repeats(self, other: "Trace") -> bool:
        """Whether both calls ran the same kernels on the same outside tensors.

        Those may also just be equal, since a constant such as `torch.tensor(2.0)` is a new tensor
        in each call.
        """
        return self._text == other._text and all(
            storage_id(ours) == storage_id(theirs) or ours.equal(theirs)
            for ours, theirs in zip(self.outside, other.outside, strict=True)
        )


class _HostValues:
    """Refreshes the tensors that a call got from the host, such as noise or a schedule's value.

    The values for a GPU are sent in one copy, to a buffer that stays in place.

    Attributes:
        unpacking: the calls that copy the values from that buffer into their tensors. A CUDA graph
            can include these calls.
    """

    def __init__(self, functions: dict[Tensor, Callable[[], Any]]) -> None:
        self._on_cpu = [(x.numpy(), compute) for x, compute in functions.items() if x.is_cpu]
        self._on_gpu = {x: compute for x, compute in functions.items() if not x.is_cpu}
        self.unpacking: list[Callable[[], object]] = []
        if tensors := list(self._on_gpu):
            self._buffer = tensors[0].new_empty(packed_size(tensors), dtype=torch.uint8)
            views = unpacked(self._buffer, like=tensors)
            for view, tensor in zip(views, tensors, strict=True):
                view.copy_(tensor)  # a capture runs the calls before the first `renew`
            self.unpacking = [
                partial(foreach_copy_, alike, [views[index] for index in indices])
                for indices, alike in _by_type(list(enumerate(tensors)))
            ]

    def renew(self) -> None:
        for array, compute in self._on_cpu:
            np.copyto(array, compute(), casting="same_kind")
        if self._on_gpu:
            values = [
                torch.from_numpy(np.asarray(compute())).to(tensor.dtype)
                for tensor, compute in self._on_gpu.items()
            ]
            self._buffer.copy_(packed(values, self._buffer.device), non_blocking=True)


class Recording:
    """A taped call that can be played again, in the tape's own tensors.

    Creating a recording may run its kernels, which changes the tensors in `tape.state`. The caller
    must restore them afterwards.

    Args:
        pool: the memory that native programs share for their temporary values.

    Attributes:
        result: what the call returned. Each play overwrites its tensors.
        left_to_torch: the names of the kernels that native code lacks.
        why_no_graph: why torch plays the recording although a CUDA graph was asked for, or None.
        nbytes: the memory that the recording holds.
        plays: the number of plays so far.
        checked, next_check: the values of `plays` at the last check against Python, and at the
            next.
    """

    def __init__(
        self,
        tape: Tape,
        trace: Trace,
        inputs: list[Tensor],
        result: Any,
        backend: Backend,
        pool: list[Tensor],
    ) -> None:
        self.trace, self.backend = trace, backend
        self.result = map_tensors(Tensor.detach, result)
        self.conditions, self.outcomes = list(tape.branches), list(tape.branches.values())
        self.plays, self.checked, self.next_check = 0, 0, 1
        self.left_to_torch: list[str] = []
        self.why_no_graph: str | None = None
        self.nbytes = tape.nbytes
        operations, outputs = trace.operations, tensors_in(result)
        read = set(map(storage_id, outputs)).union(*(each.reads for each in operations))
        self._inputs = [(i, x) for i, x in enumerate(inputs) if storage_id(x) in read]
        self._inputs_by_type = _by_type(self._inputs)
        self._host_functions = list(tape.host_functions.values())
        self._host_values = _HostValues(tape.host_functions)
        self._parameters = [tensor for tensor in tape.state if tensor.requires_grad]
        self._program: Program | None = None
        if backend == "native":
            temporary = tape.created - set(map(storage_id, outputs))
            calls = [each[:4] for each in operations]
            # Lanes need more memory, which would only crowd a single thread's cache.
            sections = _sections(operations) if threads() > 1 else ()
            writer, self.left_to_torch = translate(calls, sections)
            program = Program(writer.instructions, {*temporary, *writer.scratch}, pool=pool)
            self._run: Callable[[], None] = program.run
            self._program = program if program.entry else None
            self._writers = [(write_entries(x), f) for x, f in tape.host_functions.items()]
            self._moved: tuple[object, bytes | None] = (
                None,
                None,
            )  # the last inputs, and the queue entries that copy them
            self.nbytes = sum(tensor.nbytes for tensor in [*inputs, *outputs])
            trace.operations = []  # this frees the temporary tensors
        elif backend == "compiled" and not any(is_own_kernel(x.kernel) for x in operations):
            compiled = compile_tape(tape.operations, outputs)
            self._run = one_after_another([*self._host_values.unpacking, compiled])
        else:
            self._play_by_torch(operations, outputs)

    @torch.no_grad()
    def _play_by_torch(self, operations: list[Operation], outputs: list[Tensor]) -> None:
        calls = [Call(run, needs_host=False) for run in self._host_values.unpacking]
        calls += bind(operations, outputs)
        if self.backend == "cuda_graph":
            try:
                self._run = capture(calls)
                return
            except CaptureFailed as failure:
                self.why_no_graph = str(failure)
        self.backend, self._run = "recorded", one_after_another([call.run for call in calls])

    def play(self, inputs: list[Tensor]) -> None:
        """Plays the recording on `inputs`.

        Native code goes through the queue, and may run later.
        """
        if self._program and (moves := self._moves(inputs)) is not None:
            entries = [write(compute()) for write, compute in self._writers]
            submit(b"".join([*entries, moves, self._program.entry or b""]), kept=(self, inputs))
        else:
            run_queued()
            self._host_values.renew()
            for indices, tensors in self._inputs_by_type:
                foreach_copy_(tensors, [inputs[index] for index in indices])
            self._run()
        if self._parameters:  # autograd must notice the change, as after torch's own kernels
            torch.autograd.graph.increment_version(self._parameters)

    def _moves(self, inputs: list[Tensor]) -> bytes | None:
        """Returns queue entries that copy `inputs` into place, or None if torch must do so."""
        if inputs is self._moved[0]:
            return self._moved[1]
        moves = b""
        for index, tensor in self._inputs:
            if not can_move(tensor, inputs[index]):
                return None
            moves += move_entry(tensor, inputs[index])
        if self.nbytes < _SMALL_BYTES:
            self._moved = inputs, moves
        return moves

    def has_host_values_of(self, tape: Tape) -> bool:
        """Whether this recording's host functions give the same values as a later `tape`'s."""
        pairs = zip(self._host_functions, tape.host_functions.values(), strict=True)
        return all(np.array_equal(ours(), theirs(), equal_nan=True) for ours, theirs in pairs)

    def agrees_with(self, tape: Tape, trace: Trace, inputs: list[Tensor], result: Any) -> bool:
        """Whether playing the recording writes the same results and state as a taped Python call.

        Args:
            inputs: the inputs of the taped call, in memory that no recording uses.
            result: the result of the taped call. `tape.state` must still be as that call left it.
        """
        outputs = tensors_in(result)

        def written(outputs: list[Tensor]) -> list[Tensor]:
            values = [tensor.detach().clone() for tensor in (*outputs, *tape.state)]
            tape.undo()
            return values

        expected = written(outputs)
        with skipping_exchanges():
            self.play(inputs)
            run_queued()
        found = written(tensors_in(self.result))
        if self.backend != "native":
            is_close = _are_near if self.backend == "compiled" else _have_same_bits
            return _all_pairs(is_close, found, expected)
        precision = torch.float32 if any(x.dtype == torch.float32 for x in outputs) else None

        def is_rounded(ours: Tensor, theirs: Tensor) -> bool:
            # A summary is a scalar in float64, but its terms may be in float32, and may cancel.
            return are_close(ours, theirs, least_scale=int(not ours.dim()), precision=precision)

        if _all_pairs(is_rounded, found, expected):
            return True
        # Rounding can flip an argmax or a ReLU, so a large difference need not be an error. Compare
        # instead with a reference program that neither fuses kernels nor shares their memory, and
        # whose kernels have each been checked against torch.
        calls = [each[:4] for each in trace.operations or tape.needed_for(outputs)]
        plain = Program(translate(calls)[0].instructions)
        tape.undo()
        with skipping_exchanges():
            plain.run()
        return _all_pairs(_have_same_bits, found, written(outputs))


def _sections(operations: list[Operation]) -> Iterator[list[int]]:
    """Yields the ranges of operations in which consecutive blocks can run in parallel.

    Blocks can do so if none reads or writes what another writes. Each section lists the indices at
    which its blocks begin, and then the index at which the last block ends.
    """
    edges, read, written, start, last_lane = list[int](), set[int](), set[int](), 0, None
    for lane, group in groupby(operations, key=lambda operation: operation.lane):
        own = list(group)
        reads = set[int]().union(*(each.reads for each in own))
        writes = set[int]().union(*(each.writes for each in own))
        follows = lane is not None and last_lane is not None and lane > last_lane
        if not (follows and written.isdisjoint(reads | writes) and read.isdisjoint(writes)):
            if len(edges) > 2:
                yield edges
            edges, read, written = [start], set(), set()
        read, written, last_lane = read | reads, written | writes, lane
        edges.append(start := start + len(own))
    if len(edges) > 2:
        yield edges


def _by_type(numbered: list[tuple[int, Tensor]]) -> list[tuple[list[int], list[Tensor]]]:
    """Groups numbered tensors by device and dtype, so a GPU copies each group in one kernel."""
    groups: dict[object, tuple[list[int], list[Tensor]]] = {}
    for number, tensor in numbered:
        numbers, tensors = groups.setdefault((tensor.device, tensor.dtype), ([], []))
        numbers.append(number)
        tensors.append(tensor)
    return list(groups.values())


def _all_pairs(holds: _Comparison, ours: list[Tensor], theirs: list[Tensor]) -> bool:
    """Whether `holds` is true for every pair of tensors. This waits for a GPU only once."""
    verdicts = list(map(torch.as_tensor, map(holds, ours, theirs)))
    on_device = [verdict for verdict in verdicts if not verdict.is_cpu]
    on_cpu = all(verdict for verdict in verdicts if verdict.is_cpu)
    return on_cpu and (not on_device or bool(torch.stack(on_device).all()))


def _have_same_bits(one: Tensor, other: Tensor) -> Tensor:
    return ((one == other) | ((one != one) & (other != other))).all()  # NaN equals NaN here


def _are_near(ours: Tensor, theirs: Tensor) -> Tensor:
    if not ours.is_floating_point():  # rounding may change a few choices
        return (ours != theirs).sum() <= _COMPILED_TOLERANCE * ours.numel() + 0.5
    error, size = (x.double().nan_to_num(0, 0, 0).norm() for x in (ours - theirs, theirs))
    return torch.le(error, _COMPILED_TOLERANCE * size + 1e-5)
