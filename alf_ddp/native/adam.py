"""The norm of a gradient, and Adam's step with its clipping, on torch's own state."""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from alf_ddp.native.library import library
from alf_ddp.native.program import TYPES

_AVERAGES = "exp_avg", "exp_avg_sq"


class NativeAdam:
    """Steps a plain `torch.optim.Adam`. An entry's bits do not depend on where its tensor begins.

    Args:
        parameters: contiguous, and all float32 or all float64.
    """

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._library, self._type = library(), TYPES.index(parameters[0].dtype)
        self._tables: dict[str, tuple[list[int], Any]] = {}

    def norm(self, parameters: Sequence[Tensor]) -> float | None:
        """Of their gradients, which it makes dense and contiguous. None if there is none."""
        words: list[int] = []
        for parameter in parameters:
            if (gradient := parameter.grad) is not None:
                if gradient.is_sparse or not gradient.is_contiguous():
                    gradient = parameter.grad = gradient.to_dense().contiguous()
                words += 0, gradient.data_ptr(), 0, 0, 0, gradient.numel()
        table = self._table("norm", words), len(words) // 6
        return self._library.gradient_norm(self._type, *table) if words else None

    def step(self, optimizer: torch.optim.Optimizer, scale: float = 1) -> None:
        """First multiplies the gradients, which must be contiguous, by `scale`."""
        (group,), words, changed = optimizer.param_groups, list[int](), []
        for parameter in group["params"]:
            if (gradient := parameter.grad) is None:
                continue
            if not (state := optimizer.state[parameter]):
                state["step"] = torch.zeros((), dtype=torch.float32)
                state.update({name: torch.zeros_like(parameter) for name in _AVERAGES})
            words += parameter.data_ptr(), gradient.data_ptr(), state["exp_avg"].data_ptr()
            words += state["exp_avg_sq"].data_ptr(), state["step"].data_ptr(), parameter.numel()
            changed.append(parameter)
        sizes = len(changed), torch.get_num_threads()
        settings = scale, group["lr"], *group["betas"], group["eps"], group["weight_decay"]
        self._library.adam(self._type, self._table("step", words), *sizes, *settings)
        torch.autograd.graph.increment_version(changed)

    def _table(self, name: str, words: list[int]) -> Any:
        if name not in self._tables or self._tables[name][0] != words:
            self._tables[name] = words, (ctypes.c_int64 * len(words))(*words)
        return self._tables[name][1]
