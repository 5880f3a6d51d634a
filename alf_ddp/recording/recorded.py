"""A function of tensors that runs as Python once, and from then on as a list of kernels."""

import logging
import math
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from alf_ddp.nesting import map_tensors, tensors_in, with_tensors
from alf_ddp.recording.compiled import compile_tape
from alf_ddp.recording.kernels import bind
from alf_ddp.recording.tape import Tape, address
from alf_ddp.transfers import send

_log = logging.getLogger(__name__)

_MOST_BYTES = 2**26  # a recording keeps all of its tensors, so large ones would only cost memory
_MOST_RECORDINGS = 16


class Recorded:
    """Calls functions that change nothing, and return a nest of tensors without gradients.

    A function may read its argument, tensors that stay in place such as parameters, and what it
    gets through `from_host`. All else that it depends on must be in the key.

    Args:
        name: for the log.
        compiles: use `torch.compile` in place of the kernels as they are.
    """

    def __init__(self, name: str, compiles: bool = False) -> None:
        self._name, self._compiles = name, compiles
        self._recordings: dict[Hashable, _Recording | None] = {}

    def __call__(self, function: Callable[[Any], Any], argument: Any, key: Hashable = ()) -> Any:
        """`function(argument)`. The next call may overwrite the result."""
        inputs = tensors_in(argument)
        key = key, *[tensor.shape for tensor in inputs]
        if recording := self._recordings.get(key):
            return recording.play(inputs)
        if key in self._recordings or len(self._recordings) == _MOST_RECORDINGS:
            return function(argument)

        inputs = [tensor.detach().clone() for tensor in inputs]
        tape = Tape(math.inf if self._compiles else _MOST_BYTES)
        with tape.running():
            result = map_tensors(Tensor.contiguous, function(with_tensors(argument, inputs)))
        self._recordings[key] = None
        reason = tape.refusal
        if reason is None:
            made = _Recording(tape, inputs, result, self._compiles)
            if self._compiles or made.is_faithful:
                self._recordings[key] = made
                return made.result
            reason, result = "its kernels gave other bits the second time", made.first_result
        _log.info("%s runs as Python: %s.", self._name, reason, extra={"console": False})
        return result


class _Recording:
    def __init__(self, tape: Tape, inputs: list[Tensor], result: Any, compiles: bool) -> None:
        outputs = tensors_in(result)
        operations, needed = tape.needed_for(outputs)
        self.result = map_tensors(Tensor.detach, result)
        self.first_result = map_tensors(Tensor.clone, self.result)
        self._inputs = [(i, x) for i, x in enumerate(inputs) if address(x) in needed]
        self._refills = [(_filler(tensor), compute) for tensor, compute in tape.refills]
        with torch.no_grad():
            if compiles:
                self._run = compile_tape(tape.operations, outputs)
            else:
                self._run = bind(operations, outputs)
            self._run()

    @property
    def is_faithful(self) -> bool:
        pairs = zip(tensors_in(self.result), tensors_in(self.first_result), strict=True)
        return all(torch.equal(again, first) for again, first in pairs)

    def play(self, inputs: list[Tensor]) -> Any:
        for fill, compute in self._refills:
            fill(compute())
        for index, tensor in self._inputs:
            tensor.copy_(inputs[index])
        self._run()
        return self.result


def _filler(tensor: Tensor) -> Callable[[Any], object]:
    if tensor.is_cpu:
        array = tensor.numpy()
        return lambda values: np.copyto(array, values, casting="same_kind")
    return lambda values: tensor.copy_(send(np.asarray(values), tensor.device, tensor.dtype))
