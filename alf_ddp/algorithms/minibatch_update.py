"""One update from stored steps: `train_step`, `calc_loss`, and the gradient."""

from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from alf_ddp.algorithms import sampling
from alf_ddp.algorithms.algorithm import Algorithm
from alf_ddp.algorithms.minibatches import MemberNoise, Share
from alf_ddp.algorithms.records import LossInfo, split_steps, stack_steps
from alf_ddp.algorithms.rollout import is_empty, restarted
from alf_ddp.nesting import map_tensors
from alf_ddp.randomness import SlotNoise


def learn_from(
    algorithm: Algorithm,
    batch: Any,
    share: Share,
    noise: SlotNoise,
    prepare: Callable[[Any], Any] = lambda batch: batch,
    should_stop: Callable[[LossInfo], bool] = lambda info: False,
) -> bool:
    """Updates from this worker's stored sequences `[T, B]`, unless it `should_stop`; says which."""

    def loss_of(batch: Any) -> tuple[LossInfo, int | None]:
        """With the number of entries that count over all workers, if that is known."""
        batch = prepare(batch)
        info = algorithm._checked_loss(batch._replace(info=train_steps(algorithm, batch)))
        count = len(batch.done) * share.size if info.mask is None else None
        if share.is_padding:
            info = info._replace(mask=torch.zeros_like(batch.done))
        return info, count

    steps_per_call = batch.done.shape[0] if is_empty(batch.state) else 1
    recordings, backward = algorithm._recordings, None
    with sampling.drawing_from(MemberNoise(noise, share, steps_per_call), not share.is_padding):
        if (
            recordings
            and not algorithm._pace
            and (variant := algorithm._loss_variant()) is not None
        ):
            key = variant, share.size, share.is_padding
            in_ddp = algorithm._call_in_ddp if algorithm._ddp_activated_rank >= 0 else None
            info, count, backward = recordings.differentiate(loss_of, batch, key, in_ddp)
        else:
            info, count = loss_of(batch)
    if should_stop(info):
        return False
    algorithm._update(info, count, backward)
    return True


def train_steps(algorithm: Algorithm, batch: Any) -> Any:
    """The `info` of `train_step`, `[T, B, ...]`. Without a state, one call takes all steps."""
    length, size = batch.done.shape
    if is_empty(batch.state):
        rows = map_tensors(partial(Tensor.flatten, start_dim=0, end_dim=1), batch)
        return split_steps(algorithm.train_step(rows, batch.state).info, length, size)
    steps = [map_tensors(itemgetter(t), batch) for t in range(length)]
    initial_state, state, infos = algorithm._placed_initial_state(size), steps[0].state, []
    for rows in steps:
        _, state, info = algorithm.train_step(rows, state)
        state = restarted(state, initial_state, rows.done)
        infos.append(info)
    return stack_steps(infos)
