"""One update: the learning stage, the exchange of its gradients, the step, and `after_update`."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from alf_ddp.algorithms.base import Algorithm, OnPolicyAlgorithm, defines, learns_through_unroll
from alf_ddp.algorithms.context import LATER_DRAWS, Draws, context, summaries_into
from alf_ddp.common.nests import map_tensors
from alf_ddp.data.samplers import Minibatch
from alf_ddp.distributed.blocks import Blocks, row_slices
from alf_ddp.distributed.collectives import all_gather, all_sum, world_size
from alf_ddp.distributed.decorator import average_gradients, is_activated
from alf_ddp.distributed.exchange import GradientOrder, QueuedExchange, shared_plan
from alf_ddp.distributed.summaries import Entry, Summaries
from alf_ddp.engine.batch_growth import BatchGrowth
from alf_ddp.engine.batch_layers import forget_dropout
from alf_ddp.engine.execution import Execution, is_large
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
from alf_ddp.recording.backends.native.queue import one_native_call, run_queued
from alf_ddp.recording.declarations import is_marked
from alf_ddp.recording.tape import writing_state

_MOST_PLACES = 64


class _Course(NamedTuple):
    """The plan for the updates. It stays valid during a `period` in which no user code runs."""

    period: object
    wanted: Wanted
    may_stop: bool
    records_after_update: bool
    calls_after_update: bool  # True if `after_update` runs as Python
    exchange: QueuedExchange | None


class _Ready(NamedTuple):
    """The gradient that the optimizers were given last.

    Attributes:
        places: the ids of the gradient's tensors if later updates will reuse those tensors, and
            otherwise None. The step can be recorded only if the tensors are reused.
    """

    gradient: Gradient = ()
    places: tuple[int, ...] | None = None


class Update:
    """Makes a worker's updates.

    Calling a native stage only adds the stage to a queue. All updates of an iteration therefore run
    as one call into C, unless Python needs a result in between.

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
        self._quiet, self._ready = execution.quiet, _Ready()
        self._course: _Course | None = None
        self.order = GradientOrder(blocks.count)
        self._queued_exchange: QueuedExchange | None = None
        self._first_minor_update = execution.first_minor_update
        self._may_queue_exchange = (
            self._workers > 1
            and execution.is_native
            and execution.is_marked
            and not is_large(algorithm)
            and len({parameter.dtype for parameter in self._parameters}) == 1
            and not (defines(algorithm, "activate_ddp") or optimizers.scatters_gradients)
        )
        self._learn = LearningStage(algorithm, self._parameters, blocks, execution, burn_in)
        self._step = execution.stage(
            kind="step",
            name="The optimizers' step",
            function=lambda weight, _: optimizers.step(weight),
            module=nn.ParameterList(self._parameters),
        )
        name = f"{type(algorithm).__name__}.after_update"
        self._after_update = execution.stage("after_update", name, self._taped_after_update)

    def learn_from(self, minibatches: Iterable[Minibatch], part: int = 0, parts: int = 1) -> None:
        """Makes one update for each minibatch, until the algorithm's `should_stop` says stop.

        Args:
            part: the index of this call among the `parts` calls, counted from 0.
            parts: the number of calls whose gradients are accumulated into one optimizer step.
        """
        # `_exchange` skips the learning rates while the gradient stays in the same tensors.
        if self._ready.places:
            self._set_rates()
        with self._quiet.holding(), one_native_call():
            for minibatch in minibatches:
                if self._course is None or self._course.period is not self._quiet.period:
                    self._course, self._ready = self._find_course(parts), _Ready()
                if not self._update(minibatch, self._course, part, parts):
                    break

    def _find_course(self, parts: int) -> _Course:
        algorithm, may_stop = self._algorithm, self._may_stop()
        measures_noise = self._growth.noise_scale is not None
        wanted = Wanted(
            losses=may_stop or measures_noise,
            gradients=measures_noise,
            halves=measures_noise and parts * (self._blocks.count or self._workers) == 1,
        )
        has_after_update = defines(algorithm, "after_update")
        records_it = has_after_update and self._is_marked and is_marked(algorithm.after_update)
        return _Course(
            period=self._quiet.period,
            wanted=wanted,
            may_stop=may_stop,
            records_after_update=records_it,
            calls_after_update=has_after_update and not records_it,
            exchange=self._find_queued_exchange(),
        )

    def _update(self, minibatch: Minibatch, course: _Course, part: int, parts: int) -> bool:
        """Makes one update. Returns False if the algorithm's `should_stop` has prevented it."""
        if isinstance(minibatch.rows, list):  # this loss runs as Python, outside any stage
            self._quiet.disturb()
        with context(noise=minibatch.noise), self._blocks.local_gradients(self._algorithm):
            gradients = self._learn(minibatch, course.wanted)
        forget_dropout()
        subtrees, weight = gradients.subtrees, None
        if course.wanted.losses or gradients.blocks[0].size is not None or parts > 1:
            run_queued()
            if course.wanted.losses:  # `should_stop` may be the user's, and `parts` may change
                self._quiet.disturb()
            if parts == 1 and self._has_no_agent(minibatch, gradients.blocks):
                return True  # momentum and weight decay would still move the weights
            if course.may_stop and self._should_stop(minibatch, gradients.blocks):
                return False
            subtrees, weight = self._weighed(minibatch, gradients, course, parts)
        self._report(minibatch, gradients)
        if part + 1 < parts:
            return True
        self._held = ()
        is_early = self._algorithm.num_updates < self._first_minor_update
        self._exchange(subtrees, None if is_early else course.exchange, may_be_recorded=parts == 1)
        self._apply(weight, gradients.summaries)
        # Priorities make the host wait for the GPU anyway. Checking here makes all workers fail
        # together, before a single worker meets a priority that is not finite.
        if minibatch.priorities is not None and not self._parameters[0].is_cpu:
            self.check()
        if course.records_after_update:
            if summaries := self._after_update(()):
                self._summaries.add_entries(summaries)
        elif course.calls_after_update:
            run_queued()
            self._quiet.disturb()
            self._algorithm.after_update()
        return True

    def _weighed(
        self, minibatch: Minibatch, gradients: Gradients, course: _Course, parts: int
    ) -> tuple[list[Gradient], Tensor | None]:
        """Returns the partial sums to exchange, and any factor that corrects for a loss mask."""
        subtrees, is_masked = gradients.subtrees, gradients.blocks[0].size is not None
        if course.may_stop:  # a later minibatch that is skipped must leave `.grad` as it is
            subtrees = [self._learn.copied(subtrees[0], place="taken"), *subtrees[1:]]
        total = self._count(gradients.blocks) if is_masked else minibatch.entries
        if course.wanted.gradients:
            self._note_noise(minibatch.entries, total, gradients.blocks)
        if parts > 1:
            self._hold(subtrees[0], weight=minibatch.entries / total / parts)
            return [self._held], None
        return subtrees, minibatch.entries / total if isinstance(total, Tensor) else None

    def check(self, earlier_check: Callable[[], None] = lambda: None) -> None:
        """Raises if an update on a GPU has met a gradient that is not finite.

        The updates do not check this themselves, because the host would have to wait for the GPU.

        Args:
            earlier_check: called first after a failure. It raises if the cause precedes the
                updates.
        """
        if self._optimizers.has_failed():
            earlier_check()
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
            raise InputError(
                "should_stop differs between blocks of the same minibatch. Base the decision on "
                "a value from global_mean, which is the same for all blocks."
            )
        return answers.pop()

    def _has_no_agent(self, minibatch: Minibatch, results: list[BlockResult]) -> bool:
        """Returns whether the minibatch is only padding on all workers. This waits for a GPU."""
        rows = minibatch.rows[0] if isinstance(minibatch.rows, list) else minibatch.rows
        if rows.present is None:
            return False
        own = torch.stack([cast(Tensor, result.size) for result in results]).sum()
        return not all_sum(own, "the number of agents' moves")

    def _count(self, results: list[BlockResult]) -> Tensor:
        """Returns the number of unmasked entries over all workers, but at least 1."""
        own = torch.stack([cast(Tensor, result.size) for result in results]).sum()
        return all_sum(own, "the size of the batch").clamp(min=1).to(self._parameters[0].dtype)

    def _hold(self, gradient: Gradient, weight: Any) -> None:
        gradient = map_tensors(lambda tensor: tensor * weight, gradient)
        self._held = add_gradients(self._held, gradient) if self._held else gradient

    def _find_queued_exchange(self) -> QueuedExchange | None:
        """Returns the queued exchange, or None if DDP's reducer must add the gradients.

        All workers get the same answer.
        """
        if not (self._may_queue_exchange and self._blocks.count):
            return None
        is_trained = [parameter.requires_grad for parameter in self._parameters]
        if not (self._queued_exchange and self._queued_exchange.is_trained == is_trained):
            plan = shared_plan(self._parameters[0].new_zeros(()), self._blocks.count)
            self._queued_exchange = plan and QueuedExchange(self._parameters, plan)
        return self._queued_exchange

    def _exchange(
        self, subtrees: list[Gradient], queued: QueuedExchange | None, may_be_recorded: bool
    ) -> None:
        """Puts the whole minibatch's gradient into `.grad`, and notes that in `_ready`."""
        is_undisturbed = self._course and self._course.period is self._quiet.period
        if queued or not is_activated(self._algorithm):
            gradient = queued(subtrees) if queued else subtrees[0]
            if gradient is self._ready.gradient and is_undisturbed:
                return
            self._optimizers.set_gradients(gradient)
        else:
            gradient = subtrees[0]
            self._exchange_by_ddp(subtrees)
        self._set_rates()
        places = None
        if may_be_recorded and self._learn.stays_in_place and self._optimizers.can_be_recorded():
            places = tuple([id(parameter.grad) for parameter in self._parameters])
        self._ready = _Ready(gradient, places if places == tuple(map(id, gradient)) else None)

    def _set_rates(self) -> None:
        self._optimizers.set_rates(self._algorithm.progress, self._growth.rate_factors())

    def _exchange_by_ddp(self, subtrees: list[Gradient]) -> None:
        run_queued()
        if defines(self._algorithm, "activate_ddp"):  # it may have given DDP a hook
            self._quiet.disturb()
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

    def _apply(self, weight: Tensor | None, losses: tuple[Entry, ...]) -> None:
        """Steps the optimizers. `losses` lets an error name the terms that are not finite."""
        optimizers, (gradient, places) = self._optimizers, self._ready
        if self._growth.noise_scale:
            run_queued()
            if weight is not None:
                optimizers.scale_gradients(weight)
                weight = None
            self._growth.measure_noise()
        if places is None:
            run_queued()
            self._quiet.disturb()
            results = optimizers.step(weight)
        else:
            self._places.add(places)
            if len(self._places) > _MOST_PLACES:  # each recording keeps a gradient's memory alive
                self._places = {places}
                self._step.forget()
            results = self._step(weight, places)
        update = self._algorithm.num_updates

        def fail() -> None:
            """Rewinds the update count and raises. Later updates in the queue have not run."""
            self._set_count(update)
            if places is not None:
                optimizers.set_gradients(gradient)
            self._blame([name for name, total, _ in losses if not math.isfinite(total)])

        optimizers.on_failure(fail)
        self._set_count(update + 1)
        self._summaries.add_entries(optimizers.summaries(results))

    def _set_count(self, updates: int) -> None:
        # torch's own `__setattr__` is slow.
        object.__setattr__(self._algorithm, "num_updates", updates)

    def _taped_after_update(self, _: object) -> tuple[Entry, ...]:
        summaries: list[Entry] = []
        with writing_state(), context(report=summaries_into(summaries)):
            self._algorithm.after_update()
        return tuple(summaries)

    def _report(self, minibatch: Minibatch, gradients: Gradients) -> None:
        self._summaries.add_entries(gradients.summaries)
        if minibatch.priorities is not None:
            run_queued()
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
        """Raises `NotFinite` on every worker, naming the loss terms at fault.

        `mine` has the names of this worker's summaries that are not finite.
        """
        gathered = all_gather(mine, "the other workers' losses")
        names = {name for part in gathered for name in part if name.partition("/")[0] == "loss"}
        if terms := ", ".join(sorted(names - {"loss"})):
            raise NotFinite(f"the loss ({terms}) is not finite")
        raise NotFinite(f"{'the loss' if names else self._optimizers.name_failure()} is not finite")
