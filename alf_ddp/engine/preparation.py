"""The stages between collecting and learning: the normalizers, `observe` and the targets."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from alf_ddp.algorithms.base import Algorithm, OnPolicyAlgorithm, defines
from alf_ddp.algorithms.context import LATER_DRAWS, Draws, context, summaries_into
from alf_ddp.algorithms.reward_bonus import as_rows, bonus_of
from alf_ddp.common.nests import joined, map_tensors
from alf_ddp.common.stopwatch import LEARNING, stopwatch
from alf_ddp.data.records import Experience
from alf_ddp.data.samplers import is_small
from alf_ddp.distributed.blocks import Blocks, row_slices
from alf_ddp.distributed.presence import counting_only
from alf_ddp.distributed.summaries import Entry, Summaries, combined
from alf_ddp.engine.execution import Execution
from alf_ddp.engine.losses import with_preprocessing
from alf_ddp.errors import NotFinite
from alf_ddp.networks.normalizers import NOT_FINITE, Seen
from alf_ddp.recording.declarations import is_marked
from alf_ddp.recording.stage import Stage

Steps = TypeVar("Steps")  # a nest of `[T, B, ...]`


class Preparation:
    """Prepares collected steps for learning: updates the normalizers, and computes targets.

    Args:
        total_slots: the number of slots over all workers.
        fail_unless: called on a GPU with a boolean scalar. False blocks all later updates.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        blocks: Blocks,
        total_slots: int,
        execution: Execution,
        summaries: Summaries,
        fail_unless: Callable[[Tensor], None],
    ) -> None:
        self._fail_unless, self._bonus = fail_unless, bonus_of(algorithm)
        self._is_finite = torch.tensor(True)  # after the normalizers' latest update
        self._algorithm, self._blocks, self._summaries = algorithm, blocks, summaries
        self._total_slots, self._quiet = total_slots, execution.quiet
        self._normalizers = execution.minor_stage(
            kind="normalizers",
            name="The normalizers' update",
            function=self._taped_update,
            module=algorithm.normalizers,
        )
        name = f"{type(algorithm).__name__}.preprocess_experience"
        self._targets = execution.minor_stage("targets", name, self._taped_targets)

    def observe(
        self, seen: Sequence[Seen], unrolls: Iterable[Experience], present: Tensor | None
    ) -> None:
        """Updates the normalizers, and shows each block's unroll to the algorithm's `observe`.

        Args:
            present: the mask of real steps, as in `Rows.present`. The methods below take it too.
        """
        stopwatch.switch(LEARNING)
        self.update_normalizers(seen)
        if self.needs_unrolls:
            with torch.no_grad():
                unrolls = map(self.with_learned_rewards, unrolls)
                self.in_blocks(self._observe_block, unrolls, present)

    @property
    def needs_unrolls(self) -> bool:
        """Whether `observe` reads its `unrolls`."""
        return defines(self._algorithm, "observe") or self._bonus is not None

    def _observe_block(self, unroll: Experience) -> None:
        if self._bonus is not None:
            self._bonus.observe(as_rows(unroll.observation))
        self._algorithm.observe(unroll)

    def update_normalizers(self, seen: Sequence[Seen]) -> None:
        """Updates the normalizers with the steps since the last call, given in several parts."""
        if not seen:
            return
        self._is_finite = self._call(self._normalizers, joined(seen))
        if self._is_finite.is_cpu:
            self.check()
        else:
            self._fail_unless(self._is_finite)

    def check(self) -> None:
        """Raises if the normalizers got values that are not finite. On a GPU, this call waits."""
        if not self._is_finite:
            raise NotFinite(NOT_FINITE)

    def with_targets(self, unroll: Experience, present: Tensor | None) -> Experience:
        """Applies an on-policy algorithm's `preprocess_experience` to this worker's unroll."""
        if not is_marked(cast(OnPolicyAlgorithm, self._algorithm).preprocess_experience):
            return joined(self.each_with_targets(self.by_block(unroll), present), dim=1)
        result = self._call(self._targets, (unroll, present))
        return map_tensors(Tensor.clone, result) if self._targets.has_played else result

    def each_with_targets(
        self, unrolls: Iterable[Experience], present: Tensor | None
    ) -> list[Experience]:
        """Applies `preprocess_experience` to `unrolls`, which has one unroll for each block."""
        preprocess = partial(with_preprocessing, self._algorithm)
        return self.in_blocks(preprocess, map(self.with_learned_rewards, unrolls), present)

    def with_learned_rewards(self, unroll: Experience) -> Experience:
        return unroll._replace(reward=self._algorithm.normalizers.reward(unroll.reward))

    def by_block(self, unroll: Steps) -> Iterator[Steps]:
        return (self._blocks.own(unroll, rows, dim=1) for rows in row_slices(self._blocks.sizes))

    def in_blocks(
        self, function: Callable[[Any], Any], arguments: Iterable[Any], present: Tensor | None
    ) -> list[Any]:
        def call(rows: slice, argument: Any) -> Any:
            draws = Draws(rows, size=rows.stop - rows.start, position=LATER_DRAWS)
            with context(draws=draws), counting_only(self._blocks.own(present, rows, dim=1)):
                return function(argument)

        self._quiet.disturb()
        return self._blocks.map(call, row_slices(self._blocks.sizes), arguments)

    def _call(self, stage: Stage, steps: Any) -> Any:
        run = stage if is_small(steps, self._total_slots) else stage.as_python
        result, summaries = run(steps, self._blocks.count)
        self._summaries.add_entries(summaries)
        return result

    @torch.no_grad()
    def _taped_update(self, seen: Seen, _: int) -> tuple[Tensor, tuple[Entry, ...]]:
        summaries: list[Entry] = []
        is_finite = self._algorithm.normalizers.update(
            seen,
            blocks=row_slices(self._blocks.sizes),
            sum_parts=self._blocks.sum,
            report=summaries_into(summaries),
        )
        return is_finite, tuple(summaries)

    def _taped_targets(
        self, steps: tuple[Experience, Tensor | None], _: int
    ) -> tuple[Experience, tuple[Entry, ...]]:
        unroll, present = steps
        summaries: list[Entry] = []
        with context(report=summaries_into(summaries)):
            unrolls = self.each_with_targets(self.by_block(unroll), present)
        return joined(unrolls, dim=1), combined(summaries)
