"""Tells which steps of the current batch are real, in games where agents can be absent.

The engine sets a mask of the real steps around each call of an algorithm. Summaries and global
statistics then leave out the steps of absent agents, so an algorithm needs no code for absence.
"""

from contextvars import ContextVar

from torch import Tensor

_present: ContextVar[Tensor | None] = ContextVar("present", default=None)


def present_steps() -> Tensor | None:
    """Returns a mask of the current batch's steps in which the agent was present.

    The result is None if no agent is absent. Otherwise it has the batch's shape: `[T, B]` in
    `calc_loss`, `preprocess_experience` and `observe`, and `[B]` in `rollout_step` and
    `train_step`. Losses, summaries and global statistics apply the mask by themselves. You need it
    only for a statistic of values that you have sliced or rearranged.
    """
    return _present.get()


class counting_only:
    """In this block, `present_steps()` gives `mask`."""

    def __init__(self, mask: Tensor | None) -> None:
        self._mask = mask

    def __enter__(self) -> None:
        self._token = _present.set(self._mask)

    def __exit__(self, *_: object) -> None:
        _present.reset(self._token)


def count_only_from_now(mask: Tensor | None) -> None:
    """Replaces the mask for the rest of the enclosing `counting_only`."""
    _present.set(mask)


def presence_in(values: Tensor) -> Tensor | None:
    """`present_steps()` in the shape of `values`.

    It is None if all steps are present, or if the first dimensions of `values` are not the steps.
    """
    if (mask := _present.get()) is None:
        return None
    if values.shape[: mask.dim()] != mask.shape:
        mask = mask.flatten()
        if values.shape[:1] != mask.shape:
            return None
    return mask.reshape(*mask.shape, *[1] * (values.dim() - mask.dim())).expand_as(values)
