"""The learning stage: from a minibatch to the gradient of its loss, block by block."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from alf_ddp.algorithms.base import Algorithm
from alf_ddp.algorithms.context import Draws, context, summaries_into
from alf_ddp.common.nests import map_tensors
from alf_ddp.common.randomness import ALL_ROWS, SomeRows
from alf_ddp.common.torch_internals import foreach_add_, foreach_copy_, storage_id
from alf_ddp.data.records import LossInfo
from alf_ddp.data.samplers import Minibatch, Rows
from alf_ddp.distributed import global_mean_loss
from alf_ddp.distributed.blocks import Blocks, NeedsAllBlocks, alone, row_slices
from alf_ddp.distributed.exchange import TreeSum, subtree_sums
from alf_ddp.distributed.statistics import through_global_sums
from alf_ddp.distributed.summaries import Entry, combined, entry
from alf_ddp.engine.execution import Execution, is_large
from alf_ddp.engine.losses import find_loss, sequence_priority
from alf_ddp.errors import InputError
from alf_ddp.recording import branch
from alf_ddp.recording.backends.native.queue import run_queued
from alf_ddp.recording.tape import current_tape

Gradient = tuple[Tensor | None, ...]  # for each parameter; None for one that is not used

# A layout is the number of samples in each block. Recording all blocks takes longer than recording
# one. So at most `_MOST_LAYOUTS` layouts get such a recording, each after it has occurred
# `_USUAL_LAYOUT` times.
_MOST_LAYOUTS, _USUAL_LAYOUT = 4, 64

_ONE_ROW = (
    "Batch normalization needs at least two rows, and a minibatch has one. The last minibatch of "
    "an epoch gets the rows that are left over. Choose a TrainerConfig.mini_batch_size that "
    "leaves at least two, or use nn.LayerNorm."
)


class Wanted(NamedTuple):
    """The optional results that each block must return. A recording skips the unwanted ones.

    Attributes:
        losses: whether to return the block's `LossInfo`.
        gradients: whether to return the block's own gradient, in addition to the sum.
        halves: whether to return the gradient of the first half of the block's rows. The noise
            scale needs it if the run has only one block.
    """

    losses: bool = False
    gradients: bool = False
    halves: bool = False


class BlockResult(NamedTuple):
    """The results of the learning stage for one block.

    Attributes:
        losses: the detached losses. A block that is only padding has a mask of zeros.
        gradient: the gradient of the block's share of the minibatch's mean loss. The mean divides
            by the number of all entries, including masked ones.
        first_half: the same gradient for the first half of the block's rows.
        size: the number of unmasked entries, or None if the loss has no mask.
        priority: `[B]`, each sequence's new priority, or None without prioritized replay.
    """

    losses: LossInfo | None
    gradient: Gradient
    first_half: Gradient
    size: Tensor | None
    priority: Tensor | None


class Gradients(NamedTuple):
    """A worker's part of an update.

    Attributes:
        subtrees: the partial sums of this worker's blocks' gradients, one for each subtree of the
            fixed summation tree that the worker owns. Usually there is one.
        summaries: the summaries of the loss, and those from `Algorithm.summarize`.
    """

    subtrees: list[Gradient]
    summaries: tuple[Entry, ...]
    blocks: list[BlockResult]


class _Task(NamedTuple):
    """The constants of one recording of the stage. `sizes` is None for a single block."""

    sizes: tuple[int, ...] | None
    blocks: int
    padding: tuple[bool, ...]
    entries: int
    first_draw: int
    wanted: Wanted


class LearningStage:
    """Computes the gradient of a minibatch's loss over this worker's blocks.

    A call changes no state, except what the algorithm changes through `update_once`.

    Usually one recording holds all of the worker's blocks. The stage instead plays a recording of a
    single block once for each block in a run's first updates, when the blocks' sizes keep changing,
    and when the networks are large. Both ways run the same kernels, so they give identical results.

    Attributes:
        stays_in_place: whether the latest gradients are in tensors that later calls reuse.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        parameters: Sequence[Tensor],
        blocks: Blocks,
        execution: Execution,
        burn_in: int,
    ) -> None:
        self._algorithm, self._parameters, self._blocks = algorithm, parameters, blocks
        self._burn_in, self._around_kernels = burn_in, execution.around_kernels
        self.stage = execution.stage("learning", f"{type(algorithm).__name__}'s loss", self._run)
        self._is_large, self._needs_all_blocks = is_large(algorithm), False
        self._seen: Counter[tuple[int, ...]] = Counter()
        self._layouts: set[tuple[int, ...]] = set()
        self._copies: dict[tuple[Hashable, int], Tensor] = {}  # by their place and parameter
        self.stays_in_place = False

    def __call__(self, minibatch: Minibatch, wanted: Wanted) -> Gradients:
        task = _Task(
            sizes=minibatch.sizes,
            blocks=self._blocks.count,
            padding=minibatch.padding,
            entries=minibatch.entries,
            first_draw=minibatch.first_draw,
            wanted=wanted,
        )
        if isinstance(minibatch.rows, list):  # each block has the graph of its own unroll
            self.stays_in_place = False
            with self._around_kernels():
                return self._all_blocks(minibatch.rows, task)
        result = None
        if self._goes_block_by_block(minibatch):
            try:
                with alone():
                    result = self._block_by_block(minibatch, task)
            except NeedsAllBlocks:
                self._needs_all_blocks = True
        if result is None:
            self.stage.blocks = len(minibatch.sizes)
            result = self.stage(minibatch.rows, task)
        self.stays_in_place = self.stage.has_played
        return result

    def _goes_block_by_block(self, minibatch: Minibatch) -> bool:
        sizes = minibatch.sizes
        if self._needs_all_blocks or len(sizes) == 1 or sizes in self._layouts:
            return False
        has_any_sizes = minibatch.priorities is not None
        if not (self._is_large or has_any_sizes) and len(self._layouts) < _MOST_LAYOUTS:
            self._seen[sizes] += 1
            if self._seen[sizes] >= _USUAL_LAYOUT:
                self._layouts.add(sizes)
        return self.stage.can_play()

    def _run(self, rows: Rows, task: _Task) -> Gradients | tuple[BlockResult, tuple[Entry, ...]]:
        if task.sizes is None:
            own = self._blocks.own(rows, ALL_ROWS, dim=1)
            return self._differentiate(own, ALL_ROWS, task.padding[0], task)
        parts = [self._blocks.own(rows, own, dim=1) for own in row_slices(task.sizes)]
        return self._all_blocks(parts, task)

    def _all_blocks(self, parts: Sequence[Rows], task: _Task) -> Gradients:
        function = partial(self._differentiate, task=task)
        found = self._blocks.map(function, parts, row_slices(task.sizes or ()), task.padding)
        subtrees = [result.gradient for result, _ in found]
        if self._blocks.count:
            subtrees = subtree_sums(subtrees, self._blocks.count, add_gradients)
        return Gradients(
            subtrees=subtrees,
            summaries=combined(each for _, entries in found for each in entries),
            blocks=[_only_wanted(result, task.wanted) for result, _ in found],
        )

    def _block_by_block(self, minibatch: Minibatch, task: _Task) -> Gradients:
        tree, summaries = TreeSum(self._blocks.count, _add_in_place), list[Entry]()
        self.stage.blocks = 1

        def in_block(number: int, own: slice, is_padding: bool) -> BlockResult:
            rows = map_tensors(lambda x: x[:, own], minibatch.rows)
            with context(noise=SomeRows(minibatch.noise, own)):
                result, entries = self.stage(rows, task._replace(sizes=None, padding=(is_padding,)))
            run_queued()
            # The next block may overwrite the gradient, the summaries and the result, so copy them.
            tree.push(range(number, number + 1), result.gradient)
            if tree.sums[-1] is result.gradient:
                tree.sums[-1] = self.copied(result.gradient, place=len(tree.sums))
            summaries.extend(
                (name, _number(total), _number(count)) for name, total, count in entries
            )
            return map_tensors(Tensor.clone, _only_wanted(result, task.wanted))

        slices = row_slices(minibatch.sizes)
        results = self._blocks.map(in_block, self._blocks.numbers, slices, minibatch.padding)
        return Gradients(subtrees=tree.sums, summaries=combined(summaries), blocks=results)

    def copied(self, gradient: Gradient, place: Hashable) -> Gradient:
        """Copies `gradient` into buffers reserved for `place`, which no recording overwrites."""
        used = {index: tensor for index, tensor in enumerate(gradient) if tensor is not None}
        for index, tensor in used.items():
            if (place, index) not in self._copies:
                self._copies[place, index] = torch.empty_like(tensor)
        if used:
            foreach_copy_([self._copies[place, index] for index in used], list(used.values()))
        return tuple(self._copies[place, x] if x in used else None for x in range(len(gradient)))

    # The work for one block. The methods below run inside the recording.

    def _differentiate(
        self, rows: Rows, own: slice, is_padding: bool, task: _Task
    ) -> tuple[BlockResult, tuple[Entry, ...]]:
        algorithm, summaries = self._algorithm, list[Entry]()
        draws = Draws(own, position=task.first_draw)
        with context(draws=draws, report=summaries_into(summaries, is_padding)):
            try:
                batch, losses = find_loss(algorithm, rows, self._burn_in, is_padding)
            except ValueError as error:
                if "Expected more than 1 value per channel" not in str(error):
                    raise
                raise InputError(_ONE_ROW) from error
            is_masked = losses.mask is not None
            if is_padding:
                losses = losses._replace(mask=torch.zeros_like(batch.done))
            weighted = losses.loss if rows.weights is None else losses.loss * rows.weights
            first_half: Gradient = ()
            if task.wanted.halves:
                first = slice(None), slice(weighted.shape[1] // 2)
                loss = global_mean_loss(weighted[first], counted(losses)[first], task.entries)
                first_half = self._gradient_of(loss, keeps_graph=True)
            gradient = self._gradient_of(global_mean_loss(weighted, losses.mask, task.entries))
            losses = map_tensors(Tensor.detach, losses)
            result = BlockResult(
                losses=losses if task.wanted.losses else None,
                gradient=gradient,
                first_half=first_half,
                size=counted(losses).sum() if is_masked else None,
                priority=None
                if rows.weights is None
                else sequence_priority(algorithm, batch, losses),
            )
        return result, (*summaries, *_terms(losses))

    def _gradient_of(self, loss: Tensor, keeps_graph: bool = False) -> Gradient:
        parameters = self._parameters
        is_trained = branch(lambda: [parameter.requires_grad for parameter in parameters])
        if not loss.requires_grad:
            return (None,) * len(parameters)
        # The backward pass starts from 1, or from NaN if the block's loss is not finite. The summed
        # gradient then reveals a bad loss to every worker, without an extra collective.
        roots, seeds = through_global_sums([loss], [1 + 0 * loss.detach()], keeps_graph)
        if not (current_tape() or keeps_graph):
            return _by_backward(roots, seeds, parameters)
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        found = torch.autograd.grad(roots, trained, seeds, keeps_graph, allow_unused=True)
        remaining = _unshared(found)
        return tuple(next(remaining) if each else None for each in is_trained)


def add_gradients(one: Gradient, other: Gradient) -> Gradient:
    pairs = zip(one, other, strict=True)
    return tuple(y if x is None else x if y is None else x + y for x, y in pairs)


def _add_in_place(total: Gradient, other: Gradient) -> Gradient:
    pairs = list(zip(total, other, strict=True))
    if both := [(x, y) for x, y in pairs if x is not None and y is not None]:
        foreach_add_(*zip(*both, strict=True))
    return tuple(y.clone() if x is None and y is not None else x for x, y in pairs)


def counted(losses: LossInfo) -> Tensor:
    """Returns a mask `[T, B]` of the entries that count towards the loss."""
    if losses.mask is None:
        return torch.ones_like(losses.loss, dtype=torch.bool)
    return losses.mask.bool().expand_as(losses.loss)


def _only_wanted(result: BlockResult, wanted: Wanted) -> BlockResult:
    return result if wanted.gradients else result._replace(gradient=())


def _number(value: Tensor | float) -> Tensor | float:
    if not isinstance(value, Tensor):
        return value
    return value.item() if value.is_cpu else value.clone()


def _by_backward(
    roots: list[Tensor], seeds: list[Tensor], parameters: Sequence[Tensor]
) -> Gradient:
    """Computes the gradient with `backward`, and leaves each parameter's `.grad` unchanged.

    Code that is not recorded may rely on a full backward pass, as hooks and reentrant activation
    checkpoints do.
    """
    kept = [parameter.grad for parameter in parameters]
    for parameter in parameters:
        parameter.grad = None
    torch.autograd.backward(roots, seeds)
    gradient = tuple(None if x.grad is None else x.grad.to_dense().contiguous() for x in parameters)
    for parameter, old in zip(parameters, kept, strict=True):
        parameter.grad = old
    return gradient


def _unshared(tensors: Sequence[Tensor | None]) -> Iterator[Tensor | None]:
    """Yields the gradients as dense tensors that share no memory with each other.

    Gradients that share memory, as an LSTM's biases do on CUDA, would be clipped twice.
    """
    seen = set()
    for tensor in tensors:
        if tensor is not None:
            tensor = tensor.to_dense() if tensor.is_sparse else tensor
            tensor = (tensor.clone() if storage_id(tensor) in seen else tensor).contiguous()
            seen.add(storage_id(tensor))
        yield tensor


def _terms(losses: LossInfo) -> Iterator[Entry]:
    named = {"loss": losses.loss} | {f"loss/{k}": v for k, v in (losses.extra or {}).items()}
    for name, values in named.items():
        yield entry(name, values, losses.mask if values.shape == losses.loss.shape else None)
