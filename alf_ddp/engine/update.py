"""One update: the learning stage, the exchange of its gradients, the step, and `after_update`."""

import math
from collections.abc import Iterable
from typing import Any, cast

import torch
from torch import Tensor, nn

from alf_ddp.algorithms.base import Algorithm, OnPolicyAlgorithm, defines, learns_through_unroll
from alf_ddp.algorithms.context import LATER_DRAWS, Draws, context, summaries_into
from alf_ddp.common.nests import map_tensors
from alf_ddp.data.samplers import Minibatch
from alf_ddp.distributed.blocks import Blocks, row_slices
from alf_ddp.distributed.collectives import all_gather, all_sum, world_size
from alf_ddp.distributed.decorator import average_gradients
from alf_ddp.distributed.exchange import GradientOrder
from alf_ddp.distributed.summaries import Entry, Summaries
from alf_ddp.engine.batch_growth import BatchGrowth
from alf_ddp.engine.batch_layers import forget_dropout
from alf_ddp.engine.execution import Execution
from alf_ddp.engine.gradients import (
    BlockResult,
    Gradient,
    Gradients,
    LearningStage,
    Wanted,
    add_gradients,
    counted,
)
from alf_ddp.errors import InputError, NotFinite
from alf_ddp.optim.step import Optimizers
from alf_ddp.recording.declarations import is_marked
from alf_ddp.recording.recording import one_native_call, run_queued
from alf_ddp.recording.tape import writing_state

_MOST_PLACES = 64


class Update:
    """Makes a worker's updates.

    The three stages of an update run as one native call, unless Python needs a result in between.

    Attributes:
        order: the state of the communication hook that adds the workers' gradients.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        blocks: Blocks,
        execution: Execution,
        optimizers: Optimizers,
        growth: BatchGrowth,
        summaries: Summaries,
        burn_in: int,
    ) -> None:
        self._algorithm, self._blocks = algorithm, blocks
        self._optimizers, self._growth, self._summaries = optimizers, growth, summaries
        self._parameters = optimizers.parameters
        self._has_epochs = isinstance(algorithm, OnPolicyAlgorithm) and not learns_through_unroll(
            algorithm
        )
        self._is_marked, self._workers = execution.is_marked, world_size()
        self._held: Gradient = ()  # the sum over the earlier unrolls of this update
        self._places: set[tuple[int, ...]] = set()  # where the step has found its gradients
        self.order = GradientOrder(blocks.count)
        self._learn = LearningStage(algorithm, self._parameters, blocks, execution, burn_in)
        self._step = execution.stage(
            kind="step",
            name="The optimizers' step",
            function=lambda weight, _: optimizers.step(weight),
            module=nn.ParameterList(self._parameters),
        )
        name = f"{type(algorithm).__name__}.after_update"
        self._after_update = execution.stage("after_update", name, self._taped_after_update)

    def learn_from(self, minibatches: Iterable[Minibatch]) -> None:
        """One update for each, until the algorithm's `should_stop` ends them."""
        stages = [self._learn.stage, self._step]
        stages += [self._after_update] if defines(self._algorithm, "after_update") else []
        calls_user = self._may_stop() or defines(self._algorithm, "activate_ddp")
        try:
            for minibatch in minibatches:
                for stage in stages:
                    stage.has_played = False
                if not self(minibatch):
                    break
                is_undisturbed = not calls_user and all(stage.has_played for stage in stages)
                for stage in stages:
                    stage.is_undisturbed = is_undisturbed
        finally:
            for stage in stages:
                stage.is_undisturbed = False

    def __call__(self, minibatch: Minibatch, part: int = 0, parts: int = 1) -> bool:
        """Learns from `minibatch`. Gives False if the algorithm's `should_stop` has prevented that.

        Args:
            part, parts: the step adds up that many calls' gradients, and this is number `part`.
        """
        algorithm = self._algorithm
        may_stop = self._may_stop()
        measures_noise = self._growth.noise_scale is not None
        wanted = Wanted(
            losses=may_stop or measures_noise,
            gradients=measures_noise,
            halves=measures_noise and parts * (self._blocks.count or self._workers) == 1,
        )
        with one_native_call():
            with context(noise=minibatch.noise), self._blocks.local_gradients(algorithm):
                gradients = self._learn(minibatch, wanted)
            forget_dropout()
            is_masked = gradients.blocks[0].size is not None
            if wanted.losses or is_masked or parts > 1 or self._workers > 1:
                run_queued()
            if may_stop and self._should_stop(minibatch, gradients.blocks):
                return False
            if may_stop:  # a later minibatch that is skipped must leave `.grad` as it is
                taken = self._learn.copied(gradients.subtrees[0], place="taken")
                gradients = gradients._replace(subtrees=[taken, *gradients.subtrees[1:]])
            total = self._count(gradients.blocks) if is_masked else minibatch.entries
            if measures_noise:
                self._note_noise(minibatch.entries, total, gradients.blocks)
            weight = minibatch.entries / total if isinstance(total, Tensor) else None
            if parts > 1:
                self._hold(gradients.subtrees[0], weight=minibatch.entries / total / parts)
                gradients, weight = gradients._replace(subtrees=[self._held]), None
            if part + 1 < parts:
                self._report(minibatch, gradients)
                return True
            self._held = ()
            stays_in_place = self._exchange(gradients.subtrees) and parts == 1
            summaries = self._apply(weight, stays_in_place)
            summaries += self._follow_up()
        self._report(minibatch, gradients)
        if self._optimizers.has_failed(waits=False):
            self._count_update(-1)
            self._blame(
                [name for name, total, _ in gradients.summaries if not math.isfinite(total)]
            )
        self._summaries.add_entries(summaries)
        if not self._records_after_update():
            algorithm.after_update()
        return True

    def check(self) -> None:
        """Raises what the updates on a device could not, since that would have made them wait."""
        if self._optimizers.has_failed(waits=True):
            totals = self._summaries.totals().items()
            self._blame([name for name, (total, _) in totals if not math.isfinite(total)])

    def _may_stop(self) -> bool:
        return self._has_epochs and cast(OnPolicyAlgorithm, self._algorithm).may_stop()

    def _should_stop(self, minibatch: Minibatch, results: list[BlockResult]) -> bool:
        def ask(rows: slice, result: BlockResult) -> bool:
            with context(noise=minibatch.noise, draws=Draws(rows, position=LATER_DRAWS)):
                return bool(cast(Any, self._algorithm).should_stop(result.losses))

        answers = set(self._blocks.map(ask, row_slices(minibatch.sizes), results))
        if len(answers) > 1:
            raise InputError("should_stop differs between blocks. Decide with global_mean.")
        return answers.pop()

    def _count(self, results: list[BlockResult]) -> Tensor:
        """How many entries count, over all workers."""
        own = torch.stack([cast(Tensor, result.size) for result in results]).sum()
        return all_sum(own, "the size of the batch").clamp(min=1).to(self._parameters[0].dtype)

    def _hold(self, gradient: Gradient, weight: Any) -> None:
        gradient = map_tensors(lambda tensor: tensor * weight, gradient)
        self._held = add_gradients(self._held, gradient) if self._held else gradient

    def _exchange(self, subtrees: list[Gradient]) -> bool:
        """Leaves the whole minibatch's gradient in `.grad`.

        Returns whether later updates will use the same tensors, so that the step can be recorded.
        """
        first, *later = subtrees
        for other in later:  # DDP must know of each parameter that any block has used
            pairs = zip(first, other, strict=True)
            first = tuple(
                y.new_zeros(y.shape) if x is None and y is not None else x for x, y in pairs
            )
        self._optimizers.set_gradients(first)
        self.order.count = self._blocks.count
        self.order.later_subtrees = [dict(zip(self._parameters, x, strict=True)) for x in later]
        if not self._optimizers.scatters_gradients:
            average_gradients(self._algorithm)
        given = zip(self._parameters, subtrees[0], strict=True)
        return self._learn.stays_in_place and all(x.grad is gradient for x, gradient in given)

    def _apply(self, weight: Tensor | None, stays_in_place: bool) -> list[Entry]:
        optimizers = self._optimizers
        if self._growth.noise_scale and weight is not None:
            optimizers.scale_gradients(weight)
            weight = None
        self._growth.measure_noise()
        optimizers.set_rates(self._algorithm.progress, self._growth.rate_factors())
        if stays_in_place and optimizers.can_be_recorded():
            places = tuple([id(parameter.grad) for parameter in self._parameters])
            self._places.add(places)
            if len(self._places) > _MOST_PLACES:  # each keeps a gradient's memory taken
                self._places = {places}
                self._step.forget()
            norms = self._step(weight, places)
        else:
            run_queued()
            norms = optimizers.step(weight)
        self._count_update(1)
        return optimizers.summaries(norms)

    def _count_update(self, change: int) -> None:
        algorithm = self._algorithm  # torch's own `__setattr__` is slow
        object.__setattr__(algorithm, "num_updates", algorithm.num_updates + change)

    def _records_after_update(self) -> bool:
        return self._is_marked and is_marked(self._algorithm.after_update)

    def _follow_up(self) -> list[Entry]:
        if self._records_after_update() and defines(self._algorithm, "after_update"):
            return list(self._after_update(()))
        return []

    def _taped_after_update(self, _: object) -> tuple[Entry, ...]:
        summaries: list[Entry] = []
        with writing_state(), context(report=summaries_into(summaries)):
            self._algorithm.after_update()
        return tuple(summaries)

    def _report(self, minibatch: Minibatch, gradients: Gradients) -> None:
        self._summaries.add_entries(gradients.summaries)
        if minibatch.priorities is not None:
            minibatch.priorities.append(
                torch.cat([cast(Tensor, x.priority) for x in gradients.blocks])
            )

    def _note_noise(self, entries: int, total: Any, results: list[BlockResult]) -> None:
        pieces = []
        for losses, gradient, first_half, *_ in results:
            assert losses is not None
            is_counted = counted(losses)
            size = int(is_counted.sum())
            if first_half:
                first = int(is_counted[:, : is_counted.shape[1] // 2].sum())
                rest = add_gradients(gradient, map_tensors(Tensor.neg, first_half))
                pieces += [(first_half, first), (rest, size - first)]
            else:
                pieces.append((gradient, size))
        scale = (1 if self._blocks.count else self._workers) / entries  # as in global_mean_loss
        self._growth.note_gradients(self._parameters, pieces, scale, int(total))

    def _blame(self, mine: list[str]) -> None:
        """Raises on every worker. `mine` are this one's summaries that are not finite."""
        gathered = all_gather(mine, "the other workers' losses")
        names = {name for part in gathered for name in part if name.partition("/")[0] == "loss"}
        if terms := ", ".join(sorted(names - {"loss"})):
            raise NotFinite(f"the loss ({terms}) is not finite")
        raise NotFinite(f"{'the loss' if names else self._optimizers.name_failure()} is not finite")
