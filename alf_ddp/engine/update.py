"""One update: the gradients of each group of rows, their exchange, and the optimizers' step."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from alf_ddp.algorithms.base import (
    Algorithm,
    OffPolicyAlgorithm,
    OnPolicyAlgorithm,
    context,
    learns_through_unroll,
)
from alf_ddp.data.records import LossInfo
from alf_ddp.data.samplers import Group
from alf_ddp.distributed import global_mean_loss, no_sync
from alf_ddp.distributed.blocks import Blocks
from alf_ddp.distributed.collectives import all_gather, world_size
from alf_ddp.distributed.decorator import average_gradients
from alf_ddp.distributed.ordered_sum import Gradient, flattened, ordered_gradient_sum
from alf_ddp.distributed.summaries import Entry, Summaries, entry
from alf_ddp.engine.batch_growth import BatchGrowth
from alf_ddp.engine.execution import Call, Execution
from alf_ddp.engine.minibatch import after_train_steps, preprocessed, sequence_priority
from alf_ddp.engine.plan import Plan
from alf_ddp.errors import InputError, NotFinite
from alf_ddp.nesting import map_tensors
from alf_ddp.optim.step import Optimizers
from alf_ddp.recording import branch
from alf_ddp.torch_internals import storage_id

_ONE_ROW = (
    "Batch normalization needs at least two rows, and a worker's share of a minibatch has one. "
    "Choose a TrainerConfig.mini_batch_size that gives each worker two or more, also in an "
    "epoch's last minibatch, which has the remainder; or use nn.LayerNorm."
)


class _Result(NamedTuple):
    """What a group's rows give.

    Attributes:
        info: their losses, detached. Padding has a mask of zeros.
        gradient: of their part of the global mean, as if no entry were masked. Empty if
            only `flat` is needed.
        first_half: the same for half of the rows, if the noise scale has no other group to go by.
        flat: `gradient` in one piece, in exact mode.
        size: how many entries count, if the algorithm gives a mask.
        terms: the summaries of the loss.
        priority: `[B]`, of each sequence, with prioritized replay.
    """

    info: LossInfo
    gradient: Gradient
    first_half: Gradient
    flat: Any
    size: Tensor | None
    terms: tuple[Entry, ...]
    priority: Tensor | None


class Update:
    """A worker has a group for each of its blocks: outside exact mode, one."""

    def __init__(
        self,
        algorithm: Algorithm,
        plan: Plan,
        blocks: Blocks,
        execution: Execution,
        optimizers: Optimizers,
        growth: BatchGrowth,
        summaries: Summaries,
    ) -> None:
        self._algorithm, self._plan, self._blocks = algorithm, plan, blocks
        self._optimizers, self._growth, self._summaries = optimizers, growth, summaries
        self._parameters = optimizers.parameters
        self._runs_train_step = not learns_through_unroll(algorithm)
        self._may_stop = self._runs_train_step and isinstance(algorithm, OnPolicyAlgorithm)
        self._uses_loss_backward = not (execution.is_marked or blocks.total)
        self._gradient_is_kept = plan.summarize_grads_and_vars or not optimizers.are_torchs
        self._held: Gradient = ()  # the sum over the earlier unrolls of this update
        name = f"{type(algorithm).__name__}'s loss"
        self._wrapped_differentiate = execution.wrap(self._differentiate, "learning", name, blocks)

    def __call__(self, groups: Sequence[Group], part: int = 0, parts: int = 1) -> bool:
        """Learns from `groups`. Returns False if the algorithm's `should_stop` has prevented that.

        Args:
            part, parts: the step adds up that many calls' gradients, and this is number `part`.
        """
        participants = self._blocks.total or world_size()
        in_halves = bool(self._growth.noise_scale) and parts * participants == 1
        calls = [
            Call(x.noise, (x.batch, x.weights), (x.is_padding, x.entries, in_halves))
            for x in groups
        ]
        try:
            results: list[_Result] = self._wrapped_differentiate(calls)
        except ValueError as error:
            if "Expected more than 1 value per channel" not in str(error):
                raise
            raise InputError(_ONE_ROW) from error
        if self._may_stop and self._should_stop(groups, results):
            return False
        for group, result in zip(groups, results, strict=True):
            self._summaries.add_entries(result.terms)
            if group.priorities is not None:
                group.priorities.append(cast(Tensor, result.priority).clone())
        entries = groups[0].entries
        counted = self._count(entries, results)
        if self._growth.noise_scale:
            self._note_noise(entries, counted, results)
        self._accumulate(results, entries / counted / parts)
        if part + 1 == parts:
            self._exchange()
            self._apply(results)
        return True

    def check(self) -> None:
        """Raises what the updates on a device could not, since that would have made them wait."""
        if self._optimizers.has_skipped():
            totals = self._summaries.totals().items()
            mine = [k for k, (x, _) in totals if k.startswith("loss") and not math.isfinite(x)]
            # Later updates have replaced the gradient that could name a parameter.
            raise NotFinite(f"{_blamed_terms(mine) or 'the gradient'} is not finite")

    # 1. The gradients of one group. This part leaves all as it was, so it can be recorded.

    def _differentiate(self, rows: Any, is_padding: bool, entries: int, halves: bool) -> _Result:
        algorithm, (batch, weights) = self._algorithm, rows
        with no_sync(algorithm):  # the gradient stays with this worker until the exchange
            if isinstance(algorithm, OffPolicyAlgorithm):
                batch = preprocessed(algorithm, batch, is_padding)
            if self._runs_train_step:
                batch = after_train_steps(algorithm, batch, self._plan.burn_in_length)
            info = algorithm.calc_loss(batch)
        if not isinstance(info, LossInfo) or info.loss.shape != batch.done.shape:
            raise InputError(
                f"{type(algorithm).__name__}.calc_loss must return a LossInfo whose loss has the "
                f"shape [T, B], here {list(batch.done.shape)}. Do not take its mean: that is done "
                "over all workers."
            )
        is_masked = info.mask is not None
        if is_padding:
            info = info._replace(mask=torch.zeros_like(batch.done))
        weighted = info.loss if weights is None else info.loss * weights
        first_half: Gradient = ()
        if halves:
            first = slice(None), slice(info.loss.shape[1] // 2)
            loss = global_mean_loss(weighted[first], _counted(info)[first], entries)
            first_half = self._gradient_of(loss, keeps_graph=True)
        gradient = self._gradient_of(global_mean_loss(weighted, info.mask, entries))
        info = map_tensors(Tensor.detach, info)
        size = _counted(info).sum() if is_masked else None
        flat = flattened(gradient, self._parameters) if self._blocks.total else None
        if flat is not None and not self._growth.noise_scale:
            gradient = ()  # so that the blocks need no memory of their own for it
        priority = None if weights is None else sequence_priority(algorithm, batch, info)
        return _Result(info, gradient, first_half, flat, size, _terms(info), priority)

    def _gradient_of(self, loss: Tensor, keeps_graph: bool = False) -> Gradient:
        parameters = self._parameters
        is_trained = branch(lambda: [parameter.requires_grad for parameter in parameters])
        if not loss.requires_grad:
            return (None,) * len(parameters)
        # This is 1, or NaN if the group's loss is not finite. So the summed gradient tells every
        # worker about it, at no further collective.
        grad_output = 1 + 0 * loss.detach()
        if self._uses_loss_backward and not keeps_graph:
            return _by_backward(loss, grad_output, parameters)
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        found = torch.autograd.grad(loss, trained, grad_output, keeps_graph, allow_unused=True)
        remaining = _unshared(found)
        return tuple(next(remaining) if each else None for each in is_trained)

    def _should_stop(self, groups: Sequence[Group], results: list[_Result]) -> bool:
        def ask(group: Group, result: _Result) -> bool:
            with context(noise=group.noise):
                return bool(cast(OnPolicyAlgorithm, self._algorithm).should_stop(result.info))

        answers = set(self._blocks.map(ask, groups, results))
        if len(answers) > 1:
            raise InputError("should_stop differs between blocks. Decide with global_mean.")
        return answers.pop()

    # 2. Their sum over blocks, unrolls and workers.

    def _count(self, entries: int, results: list[_Result]) -> Any:
        """How many of all workers' `entries` count: a number, or for a masked loss, a tensor."""
        if not (sizes := [x.size.clone() for x in results if x.size is not None]):
            return entries
        total = self._blocks.sum(sizes, "the size of the batch")
        return total.clamp(min=1).to(self._parameters[0].dtype)

    def _accumulate(self, results: list[_Result], weight: Any) -> None:
        gradient = results[0].gradient
        if blocks := self._blocks.total:  # added in a fixed order, which DDP's all-reduce has not
            gradient = ordered_gradient_sum([x.flat for x in results], self._parameters, blocks)
        # A recording reuses its tensors, so those who may keep a gradient get the product.
        if isinstance(weight, Tensor) or weight != 1 or self._gradient_is_kept:
            gradient = tuple(None if tensor is None else tensor * weight for tensor in gradient)
        self._held = tuple(map(_added, self._held, gradient)) if self._held else gradient

    def _exchange(self) -> None:
        self._optimizers.set_gradients(self._held)
        self._held = ()
        if not self._plan.reduce_scatter_gradients:  # which a partitioned optimizer does itself
            average_gradients(self._algorithm)

    def _note_noise(self, entries: int, all_counted: Any, results: list[_Result]) -> None:
        pieces = []
        for info, gradient, first_half, *_ in results:
            counted = _counted(info)
            size = int(counted.sum())
            if first_half:
                first = int(counted[:, : counted.shape[1] // 2].sum())
                rest = tuple(
                    _added(x, None if y is None else -y)
                    for x, y in zip(gradient, first_half, strict=True)
                )
                pieces += [(first_half, first), (rest, size - first)]
            else:
                pieces.append((gradient, size))
        scale = (1 if self._blocks.total else world_size()) / entries  # as in global_mean_loss
        self._growth.note_gradients(self._parameters, pieces, scale, int(all_counted))

    # 3. The step.

    def _apply(self, results: list[_Result]) -> None:
        algorithm = self._algorithm
        self._growth.measure_noise()
        try:
            self._optimizers.step(algorithm.progress, self._growth.rate_factors())
        except NotFinite as error:
            mine = [k for result in results for k, x, _ in result.terms if not math.isfinite(x)]
            raise NotFinite(f"{_blamed_terms(mine) or error} is not finite") from None
        object.__setattr__(algorithm, "num_updates", algorithm.num_updates + 1)  # torch's is slow
        algorithm.after_update()


def _by_backward(loss: Tensor, grad_output: Tensor, parameters: Sequence[Tensor]) -> Gradient:
    """Unknown code may count on a whole backward pass, as hooks and reentrant checkpoints do."""
    kept = [parameter.grad for parameter in parameters]
    for parameter in parameters:
        parameter.grad = None
    loss.backward(grad_output)
    gradient = tuple(None if x.grad is None else x.grad.to_dense() for x in parameters)
    for parameter, old in zip(parameters, kept, strict=True):
        parameter.grad = old
    return gradient


def _unshared(tensors: Sequence[Tensor | None]) -> Iterator[Tensor | None]:
    """Two may share their memory, as an LSTM's biases do on CUDA, and would be clipped twice."""
    seen = set()
    for tensor in tensors:
        if tensor is not None:
            tensor = tensor.to_dense() if tensor.is_sparse else tensor
            tensor = (tensor.clone() if storage_id(tensor) in seen else tensor).contiguous()
            seen.add(storage_id(tensor))
        yield tensor


def _added(one: Tensor | None, other: Tensor | None) -> Tensor | None:
    return other if one is None else one if other is None else one + other


def _counted(info: LossInfo) -> Tensor:
    """`[T, B]`: the entries that count."""
    if info.mask is None:
        return torch.ones_like(info.loss, dtype=torch.bool)
    return info.mask.bool().expand_as(info.loss)


def _terms(info: LossInfo) -> tuple[Entry, ...]:
    named = {"loss": info.loss} | {f"loss/{k}": v for k, v in (info.extra or {}).items()}
    return tuple(
        entry(k, v, info.mask if v.shape == info.loss.shape else None) for k, v in named.items()
    )


def _blamed_terms(mine: list[str]) -> str | None:
    """Names the terms that are not finite on any worker. `mine` are this one's."""
    names = {name for part in all_gather(mine, "the other workers' losses") for name in part}
    if parts := ", ".join(sorted(names - {"loss"})):
        return f"the loss ({parts})"
    return "the loss" if names else None
