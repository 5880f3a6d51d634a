"""The records that pass between an algorithm and its base class. Time comes first: `[T, B]`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor


class AlgStep(NamedTuple):
    """The result of one step on a batch.

    Attributes:
        output: the actions, `[B, ...]`.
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
        action: `[T, B, ...]`, as sampled.
        reward: `[T, B]`.
        done: `[T, B]`, the action was the last of its episode.
        bootstrap_value: `[T, B]`, `estimate_value` of the next observation where an episode goes
            on unseen: at a time limit, and in the last row. Elsewhere 0.
        info: the `AlgStep.info` of each step, stacked to `[T, B, ...]`.
    """

    observation: Any
    action: Tensor
    reward: Tensor
    done: Tensor
    bootstrap_value: Tensor
    info: Any


class LossInfo(NamedTuple):
    """A loss, not yet reduced: the base class takes its mean over all workers' rows.

    Attributes:
        loss: `[T, B]`.
        extra: its terms by name, each `[T, B]`. They are reported as `loss/<name>`.
        mask: `[T, B]`, which entries count; None for all, on every worker alike.
    """

    loss: Tensor
    extra: Mapping[str, Tensor] | None = None
    mask: Tensor | None = None
