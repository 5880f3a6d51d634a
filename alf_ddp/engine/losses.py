"""Computes the loss for one block's rows, by calling the algorithm's methods in order."""

from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from alf_ddp.algorithms.base import (
    Algorithm,
    OffPolicyAlgorithm,
    act,
    initial_state,
    learns_through_unroll,
)
from alf_ddp.algorithms.context import Draws, context, current_context, report_nothing
from alf_ddp.algorithms.reward_bonus import bonus_loss, bonus_of, weighted_bonus
from alf_ddp.common.nests import map_tensors
from alf_ddp.data.records import (
    AlgStep,
    Experience,
    LossInfo,
    Transitions,
    split_steps,
    stack_steps,
)
from alf_ddp.data.rollout import is_empty, restarted, where_rows
from alf_ddp.data.samplers import Rows
from alf_ddp.distributed.presence import counting_only
from alf_ddp.distributed.statistics import as_padding
from alf_ddp.errors import InputError

Batch = TypeVar("Batch", Experience, Transitions)

# A sequence's priority is a weighted sum of its steps' largest priority and their mean. This is the
# weight of the largest (Kapturowski et al., 2019).
_OF_THE_LARGEST = 0.9


def find_loss(
    algorithm: Algorithm, rows: Rows, burn_in: int, is_padding: bool
) -> tuple[Any, LossInfo]:
    """Computes one block's loss. Returns the batch that `calc_loss` received, and the loss."""
    batch, draws = rows.batch, cast(Draws, current_context().draws)
    draws.size = batch.done.shape[1]
    present = rows.present
    with as_padding(is_padding), counting_only(present):
        if isinstance(algorithm, OffPolicyAlgorithm):
            batch = _from_replay(algorithm, batch)
        if rows.time_steps is not None:
            batch = with_preprocessing(algorithm, acted_again(algorithm, rows))
        elif not learns_through_unroll(algorithm):
            info = _run_steps(
                algorithm, algorithm.train_step, batch, rows._replace(batch=batch), burn_in
            )
            if burn_in:
                batch = map_tensors(itemgetter(slice(burn_in, None)), batch)
            batch = batch._replace(info=info)
        losses = algorithm.calc_loss(batch)
    if not isinstance(losses, LossInfo) or losses.loss.shape != batch.done.shape:
        raise InputError(
            f"{type(algorithm).__name__}.calc_loss must return a LossInfo whose loss has the "
            f"shape [T, B], here {list(batch.done.shape)}. Do not take its mean, because the "
            "trainer averages the loss over all workers."
        )
    if (bonus := bonus_of(algorithm)) is not None:
        with as_padding(is_padding), counting_only(present):
            error = bonus_loss(bonus, batch.observation)
        if error is not None:
            extra = {**(losses.extra or {}), "reward_bonus": error}
            losses = losses._replace(loss=losses.loss + error, extra=extra)
    if present is not None:
        losses = losses._replace(
            mask=present if losses.mask is None else present & losses.mask.bool()
        )
    return batch, losses


def with_preprocessing(algorithm: Any, batch: Batch) -> Batch:
    """Adds any reward bonus to the batch, and then applies `preprocess_experience`."""
    if bonus_of(algorithm) is not None:
        with torch.no_grad():
            bonus = weighted_bonus(algorithm, batch.observation)
        algorithm.summarize("reward_bonus", bonus)
        batch = batch._replace(reward=batch.reward + bonus)
    result = algorithm.preprocess_experience(batch)
    # An on-policy algorithm may return any record that has the same fields.
    if result is None or (isinstance(batch, Transitions) and not isinstance(result, Transitions)):
        raise InputError(
            f"{type(algorithm).__name__}.preprocess_experience returned a {type(result).__name__}. "
            f"It must return the {type(batch).__name__} that it is given, changed with _replace."
        )
    return result


@torch.no_grad()
def _from_replay(algorithm: OffPolicyAlgorithm, batch: Transitions) -> Transitions:
    """Normalizes and preprocesses a batch from the replay buffer.

    The buffer holds raw values, so that old steps are normalized with the current statistics.
    """
    normalizers = algorithm.normalizers
    batch = batch._replace(
        observation=normalizers.observation(batch.observation),
        next_observation=normalizers.observation(batch.next_observation),
        reward=normalizers.reward(batch.reward),
    )
    return with_preprocessing(algorithm, batch)


def acted_again(algorithm: Algorithm, rows: Rows) -> Experience:
    """Runs `rollout_step` again on an unroll's time steps, to build the autograd graph."""

    def step(time_step: Any, state: Any) -> AlgStep:
        if not is_empty(state):  # where an episode starts, a learned first state gets a gradient
            first_state = initial_state(algorithm, len(time_step.is_first))
            state = restarted(state, first_state, time_step.is_first)
        action, following, info = act(algorithm, time_step, state)
        return AlgStep(state=following, info=(action, state, info))

    action, state, info = _run_steps(algorithm, step, rows.time_steps, rows)
    # Later draws have one row for each slot, and no longer one for each step.
    cast(Draws, current_context().draws).size = rows.batch.done.shape[1]
    return cast(Experience, rows.batch)._replace(action=action, state=state, info=info)


def _run_steps(
    algorithm: Algorithm,
    step: Callable[[Any, Any], AlgStep],
    inputs: Any,
    rows: Rows,
    burn_in: int = 0,
) -> Any:
    """Runs `step` over `inputs`, `[T, B, ...]`, and returns the stacked `info`.

    Without a recurrent state, all `T * B` rows go through a single call. Otherwise the first
    `burn_in` steps only refresh the stored state, and are left out of the result.
    """
    draws = cast(Draws, current_context().draws)
    batch, kept, present = rows.batch, rows.kept, rows.present
    length, size = batch.done.shape
    if is_empty(batch.state):
        flatten = partial(Tensor.flatten, start_dim=0, end_dim=1)
        draws.size = length * size
        draws.begin_step(given=map_tensors(flatten, kept))
        with counting_only(map_tensors(flatten, present)):
            info = step(map_tensors(flatten, inputs), batch.state).info
        return split_steps(info, length, size)
    first_state, infos = initial_state(algorithm, size), []
    state = map_tensors(itemgetter(0), batch.state)
    for time in range(length):
        now, given, is_present = map_tensors(itemgetter(time), (inputs, kept, present))
        draws.begin_step(given)
        if present is not None and time:  # a row's first real step goes on from its stored state
            state = where_rows(present[time - 1], state, map_tensors(itemgetter(time), batch.state))
        if time < burn_in:
            with torch.no_grad(), context(report=report_nothing):
                state = step(now, state).state
        else:
            with counting_only(is_present):
                _, state, info = step(now, state)
            infos.append(info)
        state = restarted(state, first_state, batch.done[time])
    return stack_steps(infos)


@torch.no_grad()
def sequence_priority(algorithm: Any, batch: Transitions, loss: LossInfo) -> Tensor:
    """Returns each sequence's priority, `[B]`, from the priorities of its unmasked steps."""
    steps = algorithm.calc_priority(batch, loss)
    if not isinstance(steps, Tensor) or steps.shape != loss.loss.shape:
        raise InputError(
            f"{type(algorithm).__name__}.calc_priority must return a tensor of the shape [T, B], "
            f"here {list(loss.loss.shape)}."
        )
    steps = steps.detach().abs().to(loss.loss.dtype)
    count: Tensor | int = len(steps)
    if loss.mask is not None:
        counted = loss.mask.bool().expand_as(steps)
        steps, count = torch.where(counted, steps, 0), counted.sum(0).clamp(min=1)
    if len(steps) == 1:
        return steps[0]
    return _OF_THE_LARGEST * steps.amax(0) + (1 - _OF_THE_LARGEST) * steps.sum(0) / count
