"""NumPy's functions in place of torch's, for small tensors on the CPU.

They take a third of the time to call. Only those are used whose results IEEE 754 fixes to the bit.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

_MOST_ELEMENTS = 1024
_FUNCTIONS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "eq": np.equal,
    "ne": np.not_equal,
    "ge": np.greater_equal,
    "gt": np.greater,
    "le": np.less_equal,
    "lt": np.less,
}


def numpy_call(name: str, args: list[Any], out: Tensor) -> Callable[[], object] | None:
    """The kernel `name`, without options, into `out`; None if NumPy is not known to match it."""
    if name == "pow" and type(args[1]) is int and args[1] == 2:
        name, args = "mul", [args[0], args[0]]
    function = _FUNCTIONS.get(name)
    if function is None or len(args) != function.nin or out.numel() > _MOST_ELEMENTS:
        return None
    if not all(isinstance(each, Tensor) and each.is_cpu for each in [*args, out]):
        return None
    if {each.dtype for each in args} not in ({torch.float32}, {torch.float64}):
        return None
    return partial(function, *(each.numpy() for each in [*args, out]))
