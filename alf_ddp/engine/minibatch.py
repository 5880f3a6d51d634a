"""What an algorithm does with a minibatch before and after its `calc_loss`."""

from functools import partial
from operator import itemgetter
from typing import Any, TypeVar

import torch
from torch import Tensor

from alf_ddp.algorithms.base import Algorithm, Context, OffPolicyAlgorithm, context, initial_state
from alf_ddp.data.records import Experience, LossInfo, Transitions, split_steps, stack_steps
from alf_ddp.data.rollout import is_empty, restarted
from alf_ddp.distributed.statistics import as_padding
from alf_ddp.errors import InputError
from alf_ddp.nesting import map_tensors

Batch = TypeVar("Batch", Experience, Transitions)

# In a sequence's priority, the rest being its mean (Kapturowski et al., 2019).
_OF_THE_LARGEST = 0.9


def preprocessed(
    algorithm: OffPolicyAlgorithm, batch: Transitions, is_padding: bool
) -> Transitions:
    """Replay holds raw values, so that old steps get today's normalization."""
    normalizers = algorithm.normalizers
    batch = batch._replace(
        observation=normalizers.observation(batch.observation),
        next_observation=normalizers.observation(batch.next_observation),
        reward=normalizers.reward(batch.reward),
    )
    with as_padding(is_padding), torch.no_grad():
        return with_preprocessing(algorithm, batch)


def with_preprocessing(algorithm: Any, batch: Batch) -> Batch:
    result = algorithm.preprocess_experience(batch)
    # On-policy, any record with the same fields will do.
    if result is None or (isinstance(batch, Transitions) and not isinstance(result, Transitions)):
        raise InputError(
            f"{type(algorithm).__name__}.preprocess_experience returned a {type(result).__name__}. "
            f"It must return the {type(batch).__name__} that it is given, changed with _replace."
        )
    return result


def after_train_steps(algorithm: Algorithm, batch: Any, burn_in: int) -> Any:
    """`batch` with the `info` of `train_step`. Without a state, one call takes all steps.

    The first `burn_in` steps only bring the stored state up to date, and are left out.
    """
    length, size = batch.done.shape
    if is_empty(batch.state):
        rows = map_tensors(partial(Tensor.flatten, start_dim=0, end_dim=1), batch)
        info = algorithm.train_step(rows, batch.state).info
        return batch._replace(info=split_steps(info, length, size))
    steps = [map_tensors(itemgetter(t), batch) for t in range(length)]
    first_state, state, infos = initial_state(algorithm, size), steps[0].state, []
    for time, rows in enumerate(steps):
        if time < burn_in:
            with torch.no_grad(), context(report=Context().report):
                state = algorithm.train_step(rows, state).state
        else:
            _, state, info = algorithm.train_step(rows, state)
            infos.append(info)
        state = restarted(state, first_state, rows.done)
    if burn_in:
        batch = map_tensors(itemgetter(slice(burn_in, None)), batch)
    return batch._replace(info=stack_steps(infos))


@torch.no_grad()
def sequence_priority(algorithm: Any, batch: Transitions, loss: LossInfo) -> Tensor:
    """`[B]`, from the steps that count."""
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
