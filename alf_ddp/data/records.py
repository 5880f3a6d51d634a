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
# torch cannot index these unsigned types, so such a tensor is viewed as the signed type first.
SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


class AlgStep(NamedTuple):
    """An `AlgStep` is what an algorithm returns from one step on a batch of `B` rows.

    A field that you leave out is an empty tuple.

    Attributes:
        output: the actions, `[B, ...]`. For a `Dict` or `Tuple` action space, it is a dict or a
            tuple of such tensors.
        state: the recurrent state for the next step, as a nest of `[B, ...]`.
        info: any values that the loss needs, such as log-probabilities, as a nest of `[B, ...]`.
    """

    output: Any = ()
    state: Any = ()
    info: Any = ()


class Experience(NamedTuple):
    """An `Experience` holds `T` consecutive steps of `B` environments, with time first.

    Entry `t` holds an observation, the action chosen for it, and that action's outcome.

    Attributes:
        observation: `[T, B, ...]`, the observation for which the action was chosen.
        action: `[T, B, ...]`, the action as it was sampled, before any clipping. A `Dict` or
            `Tuple` action space gives a nest of such tensors.
        reward: `[T, B]`, the reward for the action.
        done: `[T, B]`, True if the action was the last of its episode.
        bootstrap_value: `[T, B]`, the result of `estimate_value` for the next observation where an
            episode is cut off, either by a time limit or by the end of the unroll. It is 0
            everywhere else.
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
    """A `Transitions` holds `B` sequences of `T` steps from the replay buffer.

    The TD target of a step is `reward + discount * V(next_observation)`. `train_step` receives the
    fields without the time dimension, as `[B, ...]`.

    Attributes:
        observation: `[T, B, ...]`, the observation for which the action was chosen.
        action: `[T, B, ...]`, the action that was taken, or a nest of such tensors.
        reward: `[T, B]`, the discounted sum of the next `k` rewards. `k` is the algorithm's
            `n_step`, or less where the episode or the stored steps end.
        discount: `[T, B]`, `gamma ** k`, or 0 if the episode terminated within those `k` steps.
        next_observation: `[T, B, ...]`, the observation after those `k` steps. It always belongs to
            the same episode as `observation`.
        done: `[T, B]`, True if the action was the last of its episode.
        info: the `AlgStep.info` of each step, stacked to `[T, B, ...]`.
        state: `[T, B, ...]`, the recurrent state with which the action was chosen.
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
    """A `LossInfo` is what `calc_loss` returns: the loss of each step, not yet averaged.

    The trainer takes the mean over the rows of all workers.

    Attributes:
        loss: `[T, B]`, the loss of each step.
        extra: the terms of the loss by name, each `[T, B]`, or None. Each term is reported as the
            metric `loss/<name>`.
        mask: `[T, B]`, True for the entries that count towards the mean. With None, all entries
            count. Either every worker returns a mask, or none does.
    """

    loss: Tensor
    extra: Mapping[str, Tensor] | None = None
    mask: Tensor | None = None


def stack_steps(steps: Sequence[Any]) -> Any:
    """Stacks `T` nests of `[B, ...]` into one nest of `[T, B, ...]`."""
    return map_leaves(_stack, *steps)


def separated(nest: Any, sizes: Sequence[int], dim: int = 0) -> list[Any]:
    """Splits a nest into copies of the given `sizes` along `dim`. This undoes `joined`."""
    if not (tensors := tensors_in(nest)):
        return [nest] * len(sizes)
    split: Any = torch.split_with_sizes_copy  # its stub knows only the form with `out`
    # A time step's `observation` and `next_observation` are usually the same tensor. The set makes
    # sure that such a tensor is copied only once.
    pieces = {tensor: split(tensor, sizes, dim) for tensor in set(tensors)}
    columns = [pieces[tensor] for tensor in tensors]
    return [with_tensors(nest, parts) for parts in zip(*columns, strict=True)]


def split_steps(rows: Any, length: int, size: int) -> Any:
    """Reshapes a nest of `[length * size, ...]` to `[length, size, ...]`."""

    def split(leaf: Tensor) -> Tensor:
        if leaf.shape[:1] != (length * size,):
            raise InputError(
                f"train_step's info has a tensor of shape {list(leaf.shape)}. Each tensor in info "
                "must be [B, ...]. If a value is the same for all rows, compute it in calc_loss "
                "instead."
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
    """Returns `tensor[indices]` for each tensor in `nest`. The tensors must be on one device.

    `indices` may have any shape. With indices `[T, N]`, each result is `[T, N, ...]`.
    """
    flat: Any = indices.reshape(-1)
    is_array = isinstance(indices, np.ndarray)

    def rows(leaf: Tensor) -> Tensor:
        nonlocal flat
        if is_array and leaf.dim() == 1 and leaf.is_cpu and leaf.dtype in _NUMPYS:
            return torch.from_numpy(leaf.detach().numpy()[indices])  # NumPy is 3 times as fast
        if signed := SIGNED.get(leaf.dtype):
            return rows(leaf.view(signed)).view(leaf.dtype)
        flat = send(flat, leaf.device)
        return leaf.index_select(0, flat).view((*indices.shape, *leaf.shape[1:]))

    return map_tensors(rows, nest)
