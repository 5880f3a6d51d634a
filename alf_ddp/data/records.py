"""The records that pass between an algorithm and the engine. Time comes first: `[T, B]`."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from alf_ddp.common.device_copies import send
from alf_ddp.common.nests import map_leaves, map_tensors, tensors_in, with_tensors
from alf_ddp.errors import InputError

_NUMPYS = (torch.float32, torch.float64, torch.int64, torch.bool)
# torch can index only into the signed kind.
SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


class AlgStep(NamedTuple):
    """The result of one step on a batch. A field that is left out is empty.

    Attributes:
        output: the actions, `[B, ...]`. For a `Dict` or `Tuple` space, a dict or a tuple of such.
        state: what the next step needs, a nest of `[B, ...]`.
        info: what the loss needs, a nest of `[B, ...]`.
    """

    output: Any = ()
    state: Any = ()
    info: Any = ()


class Experience(NamedTuple):
    """Consecutive steps of some slots. Row `t` is an action and what came of it.

    Attributes:
        observation: `[T, B, ...]`, on which the action was chosen.
        action: `[T, B, ...]`, as sampled; or a nest of such.
        reward: `[T, B]`.
        done: `[T, B]`, the action was the last of its episode.
        bootstrap_value: `[T, B]`, `estimate_value` of the next observation where an episode is
            cut: at a time limit, and in the last row. Elsewhere 0.
        info: the `AlgStep.info` of each step, stacked to `[T, B, ...]`.
        state: `[T, B, ...]`, the recurrent state with which the action was chosen.
    """

    observation: Any
    action: Any
    reward: Tensor
    done: Tensor
    bootstrap_value: Tensor
    info: Any
    state: Any = ()


class Transitions(NamedTuple):
    """Sequences of steps from replay. The TD target of a row is `reward + discount * V(next)`.

    Attributes:
        reward: `[T, B]`, the discounted sum over the next `k` steps. `k` is the algorithm's
            `n_step`, or less where the episode or the stored steps end.
        discount: `[T, B]`, `gamma ** k`, or 0 if the episode terminated within those steps.
        next_observation: `[T, B, ...]`, after those steps, and always of the same episode.

    Its `observation`, `action`, `done`, `info` and `state` are as in `Experience`. `train_step`
    gets it without the axis of time, as `[B, ...]`.
    """

    observation: Any
    action: Any
    reward: Tensor
    discount: Tensor
    next_observation: Any
    done: Tensor
    info: Any = ()
    state: Any = ()


class LossInfo(NamedTuple):
    """A loss, not yet reduced: the trainer takes its mean over all workers' rows.

    Attributes:
        loss: `[T, B]`.
        extra: its terms by name, each `[T, B]`; or None. They are reported as `loss/<name>`.
        mask: `[T, B]`, which entries count; None for all, on every worker alike.
    """

    loss: Tensor
    extra: Mapping[str, Tensor] | None = None
    mask: Tensor | None = None


def stack_steps(steps: Sequence[Any]) -> Any:
    """`T` nests of `[B, ...]` as one of `[T, B, ...]`."""
    return map_leaves(_stack, *steps)


def separated(nest: Any, sizes: Sequence[int], dim: int = 0) -> list[Any]:
    """Undoes `joined`, into new memory."""
    if not (tensors := tensors_in(nest)):
        return [nest] * len(sizes)
    split: Any = torch.split_with_sizes_copy  # its stub knows only the form with `out`
    # A time step's two observations are mostly one tensor, which is copied once.
    pieces = {tensor: split(tensor, sizes, dim) for tensor in set(tensors)}
    columns = [pieces[tensor] for tensor in tensors]
    return [with_tensors(nest, parts) for parts in zip(*columns, strict=True)]


def split_steps(rows: Any, length: int, size: int) -> Any:
    """A nest of `[length * size, ...]` as one of `[length, size, ...]`."""

    def split(leaf: Tensor) -> Tensor:
        if leaf.shape[:1] != (length * size,):
            raise InputError(
                f"train_step's info has a tensor of shape {list(leaf.shape)}. Each must be "
                "[B, ...]; calc_loss can compute what is the same for all rows."
            )
        return leaf.unflatten(0, (length, size))

    return map_tensors(split, rows)


def checked_leaf(leaf: Any) -> Tensor | None:
    if not (leaf is None or isinstance(leaf, Tensor)):
        raise InputError(
            f"A step returned a {type(leaf).__name__} in its AlgStep. The output, state and "
            "info must be tensors [B, ...], or tuples, named tuples or dicts of them."
        )
    return leaf


def _stack(*leaves: Any) -> Tensor | None:
    return None if checked_leaf(leaves[0]) is None else torch.stack(leaves)


def take_rows(nest: Any, indices: NDArray[np.int64] | Tensor) -> Any:
    """The rows `indices`, of any shape, from each tensor in `nest`. They share one device."""
    flat: Any = indices.reshape(-1)
    is_array = isinstance(indices, np.ndarray)

    def rows(leaf: Tensor) -> Tensor:
        nonlocal flat
        if is_array and leaf.dim() == 1 and leaf.is_cpu and leaf.dtype in _NUMPYS:
            return torch.from_numpy(leaf.detach().numpy()[indices])  # in a third of the time
        if signed := SIGNED.get(leaf.dtype):
            return rows(leaf.view(signed)).view(leaf.dtype)
        flat = send(flat, leaf.device)
        return leaf.index_select(0, flat).view((*indices.shape, *leaf.shape[1:]))

    return map_tensors(rows, nest)
