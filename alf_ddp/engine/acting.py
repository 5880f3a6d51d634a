"""The stages that call the algorithm while it collects: for its actions, and for its values."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from enum import Enum, auto
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor

from alf_ddp.algorithms.base import (
    Algorithm,
    OnPolicyAlgorithm,
    act,
    initial_state,
)
from alf_ddp.algorithms.context import LATER_DRAWS, Draws, Kept, context, summaries_into
from alf_ddp.algorithms.temporal_difference import TdAlgorithm
from alf_ddp.common.device_copies import send
from alf_ddp.common.nests import joined, map_tensors, tensors_in
from alf_ddp.common.randomness import ALL_ROWS
from alf_ddp.data.rollout import Rollout, restarted
from alf_ddp.distributed.blocks import Blocks, NeedsAllBlocks, alone, row_slices
from alf_ddp.distributed.presence import counting_only
from alf_ddp.distributed.summaries import Entry, Summaries, combined
from alf_ddp.engine.batch_layers import has_dropout
from alf_ddp.engine.execution import Execution
from alf_ddp.environments import TimeStep
from alf_ddp.environments.actions import action_counts, action_part, mask_of_part
from alf_ddp.environments.nested_spaces import Path, build_nest, split_mask
from alf_ddp.networks.action_box import bounded_entries, is_continuous
from alf_ddp.networks.recurrent import check_state
from alf_ddp.recording.declarations import is_marked


class Purpose(Enum):
    """How the collected steps will be learned from. This decides what acting must keep."""

    REPLAY = auto()
    EPOCHS = auto()  # `train_step` runs on minibatches of the unroll
    ACTING_AGAIN = auto()  # the learning stage runs `rollout_step` again, on the whole unroll
    GRAPH = auto()  # the loss backpropagates through the autograd graph that acting built


class Choice(NamedTuple):
    """The `AlgStep` for some rows, together with what learning needs to know about it.

    Attributes:
        before: the recurrent state with which the action was chosen.
        seen: the normalized observation or time step, if learning needs it.
        kept: the random draws that learning must repeat, such as dropout masks.
        drawn: the position of this step's next random draw.
    """

    action: Any
    state: Any
    info: Any
    before: Any
    seen: Any
    kept: Kept
    drawn: Any


class Acting:
    """Asks the algorithm, block by block, for the actions of a worker's slots.

    Args:
        role: a prefix for the kinds of the stages. It keeps them distinct when `algorithm` is not
            the one that learns, such as a past version in self-play.

    Attributes:
        stage: the acting stage.
        has_state: whether the algorithm is recurrent.
        has_absent_rows: whether the rows belong to a game's agents, which may be absent in a step.
        random_steps: a slot's actions are uniformly random until it has taken this many steps.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        action_space: Space[Any],
        blocks: Blocks,
        execution: Execution,
        summaries: Summaries,
        has_state: bool,
        role: str = "",
    ) -> None:
        self._algorithm, self._action_space, self._blocks = algorithm, action_space, blocks
        self._summaries, self._around_kernels = summaries, execution.around_kernels
        self._quiet, name = execution.quiet, type(algorithm).__name__
        self.stage = execution.stage(
            f"{role}acting", f"{name}.rollout_step", self.act_in_all_blocks, algorithm
        )
        self._estimate = execution.minor_stage(
            f"{role}estimate", f"{name}.estimate_value", self._estimate_in_all_blocks, algorithm
        )
        self.stage.blocks = self._estimate.blocks = len(blocks.sizes)
        self.has_state, self.random_steps = has_state, 0.0
        self._needs_all_blocks = self.has_absent_rows = False
        self._switched = _switched_by_eval(algorithm)
        # An on-policy algorithm keeps dropout on while it acts. Learning then reuses the same
        # masks, and so evaluates the same policy that chose the actions.
        is_on_policy = isinstance(algorithm, OnPolicyAlgorithm)
        self._switched_to_act = [x for x in self._switched if not (is_on_policy and has_dropout(x))]

    def mode_for(self, purpose: Purpose) -> AbstractContextManager[None]:
        """Returns a context manager that puts the networks into the mode for acting."""
        # If the loss comes from `rollout_step` itself, the networks must stay in training mode.
        is_learning = purpose in (Purpose.ACTING_AGAIN, Purpose.GRAPH)
        return _evaluation_mode(() if is_learning else self._switched_to_act)

    @torch.no_grad()
    def can_act_again(self, rollout: Rollout) -> bool:
        """Returns whether the learning stage may run `rollout_step` again on the unroll.

        Only a recorded `rollout_step` is known to give the same result on the same rows.
        """
        if self._needs_all_blocks or not self.stage.can_play():
            return False
        try:
            if not self.stage.has_recordings:
                with alone():  # statistics over one step's rows would not be those of the unroll
                    self.choose(rollout, Purpose.ACTING_AGAIN)
        except NeedsAllBlocks:
            self._needs_all_blocks = True
        return self.stage.has_recordings

    def begin_unroll(self, rollout: Rollout) -> list[Any]:
        """Detaches the recurrent state, and returns each block's initial state.

        The initial state is computed again for each unroll, because it may be a learned parameter.
        """
        sizes = self._sizes(len(rollout.slots))
        if not self.has_state:
            return [rollout.initial_state] * len(sizes)

        def in_block(rows: slice, size: int) -> Any:
            with context(noise=rollout.noise, draws=Draws(rows, position=LATER_DRAWS)):
                return initial_state(self._algorithm, size)

        self._quiet.disturb()
        first_states = self._blocks.map(in_block, row_slices(sizes), sizes)
        rollout.state = map_tensors(Tensor.detach, rollout.state)
        rollout.initial_state = joined(first_states)
        return first_states

    def _sizes(self, rows: int) -> tuple[int, ...]:
        """Returns the size of each block, for a call that acts on `rows` rows.

        `rows` may be half of the worker's slots, but only in a run without fixed blocks.
        """
        return self._blocks.sizes if self._blocks.count else (rows,)

    def choose(self, rollout: Rollout, purpose: Purpose) -> Choice:
        """Chooses an action for each row. The next call may overwrite the result's tensors."""
        now = rollout.time_step, rollout.state, rollout.initial_state
        with context(noise=rollout.noise):
            if purpose is Purpose.GRAPH:
                with self._around_kernels():
                    return self.act_in_block(*now, ALL_ROWS, purpose)
            choice, summaries = self.stage((*now, rollout.is_acting), purpose, self._blocks.count)
        if summaries:
            self._summaries.add_entries(summaries)
        if rollout.steps >= self.random_steps:
            return choice
        return self.instead(self._random_action(choice, rollout), choice, rollout)

    def _random_action(self, choice: Choice, rollout: Rollout) -> Any:
        """Draws a legal action uniformly, with the same structure as `choice.action`."""
        masks = split_mask(rollout.time_step.observation)[1]
        positions = itertools.count(choice.drawn)

        def part(path: Path, space: Space[Any]) -> Tensor:
            action = action_part(choice.action, path, space) if path else choice.action
            mask = mask_of_part(masks, path)
            shape = tuple((action if mask is None else mask).shape)
            uniform = rollout.noise.draw("uniform", shape, position=next(positions))
            if mask is None:
                return _random_like(action, space, uniform)
            legal: Tensor = (send(uniform, mask.device) * mask).argmax(-1)
            return legal.to(action.dtype)

        return build_nest(self._action_space, part)

    def act_in_all_blocks(
        self, now: tuple[TimeStep, Any, Any, Tensor | None], purpose: Purpose, _: int
    ) -> tuple[Choice, tuple[Entry, ...]]:
        """Chooses the actions of all blocks. The acting stage wraps this function.

        Args:
            now: the time step, the recurrent state, the state at the start of an episode, and a
                mask of the rows that act (None with a single agent).
        """
        summaries: list[Entry] = []

        def in_block(rows: slice) -> Choice:
            time_step, state, first_state, is_acting = self._blocks.own(now, rows)
            with counting_only(is_acting):
                return self.act_in_block(time_step, state, first_state, rows, purpose)

        with context(report=summaries_into(summaries)):
            choices = self._blocks.map(in_block, row_slices(self._sizes(len(now[0].is_first))))
        if purpose is Purpose.ACTING_AGAIN:  # so a recording runs only what the action needs
            return joined([choice._replace(info=()) for choice in choices]), ()
        return joined(choices), combined(summaries)

    def act_in_block(
        self, time_step: TimeStep, state: Any, first_state: Any, rows: slice, purpose: Purpose
    ) -> Choice:
        """Normalizes one block's time step, and calls the algorithm's `rollout_step` on it."""
        algorithm, size = self._algorithm, len(time_step.is_first)
        before = restarted(state, first_state, time_step.is_first)
        normalized = algorithm.normalizers.time_step(time_step)
        draws = Draws(
            rows,
            size,
            keeps_dropout=purpose in (Purpose.EPOCHS, Purpose.ACTING_AGAIN),
            keeps_samples=purpose is Purpose.ACTING_AGAIN,
            keeps_values=purpose is Purpose.ACTING_AGAIN and self.has_absent_rows,
        )
        with context(draws=draws, raw_time_step=time_step):
            action, state, info = act(algorithm, normalized, before)
        if self.has_state or tensors_in(state):
            check_state(algorithm, before, returned=state, rows=size)
        seen: Any = ()
        if normalized is not time_step and purpose is not Purpose.REPLAY:
            seen = normalized if purpose is Purpose.ACTING_AGAIN else normalized.observation
        return Choice(action, state, info, before, seen, draws.kept, draws.position)

    def instead(self, action: Any, choice: Choice, rollout: Rollout) -> Choice:
        """Replaces the action in `choice`, and updates a recurrent critic's state to match."""
        algorithm = self._algorithm
        if not (isinstance(algorithm, TdAlgorithm) and algorithm.is_recurrent):
            return choice._replace(action=action)

        def remembered(rows: slice) -> Any:
            whole = rollout.time_step.observation, action, choice.before, choice.state
            observation, *others = self._blocks.own(whole, rows)
            return algorithm.state_with_action(
                algorithm.normalizers.observation(observation), *others
            )

        with torch.no_grad(), self._around_kernels():
            states = self._blocks.map(remembered, row_slices(self._sizes(len(rollout.slots))))
        return choice._replace(action=action, state=joined(states))

    def values(self, rollout: Rollout, result: TimeStep, state: Any, cut: Tensor) -> Tensor:
        """Returns the bootstrap values `[B]` for the step that led to `result`.

        The value is `estimate_value` of the next observation in the rows where `cut` is True, and 0
        in the other rows. The next call may overwrite the returned tensor.
        """
        after = result, state, cut
        with torch.no_grad(), _evaluation_mode(self._switched), context(noise=rollout.noise):
            if is_marked(cast(OnPolicyAlgorithm, self._algorithm).estimate_value):
                return cast(Tensor, self._estimate(after, self._blocks.count))
            self._quiet.disturb()
            with self._around_kernels():
                return self._estimate_in_all_blocks(after, self._blocks.count)

    def _estimate_in_all_blocks(self, after: tuple[TimeStep, Any, Tensor], _: int) -> Tensor:
        """Calls `estimate_value` for all blocks. The estimate stage wraps this function.

        Args:
            after: a step's result, the recurrent state after that step, and a mask of the rows that
                need a value.
        """
        algorithm, (result, state, cut) = cast(OnPolicyAlgorithm, self._algorithm), after
        result = result._replace(
            observation=result.next_observation, is_first=torch.zeros_like(cut)
        )

        def in_block(rows: slice) -> Tensor:
            time_step, own_state = self._blocks.own((result, state), rows)
            size = len(time_step.is_first)
            draws, present = Draws(rows, size, position=LATER_DRAWS), None
            if self.has_absent_rows:
                present = self._blocks.own(cut, rows)
            with context(draws=draws), counting_only(present):
                value = algorithm.estimate_value(
                    algorithm.normalizers.time_step(time_step), own_state
                )
            return torch.as_tensor(value).expand(size)

        estimates = joined(self._blocks.map(in_block, row_slices(self._blocks.sizes)))
        return torch.where(cut, estimates, 0)


@contextmanager
def _evaluation_mode(modules: Sequence[torch.nn.Module]) -> Iterator[None]:
    """Puts `modules` into evaluation mode, and restores their modes afterwards.

    Setting the flags directly avoids the walk over all submodules that `eval()` makes.
    """
    training = [attributes for attributes in map(vars, modules) if attributes["training"]]
    for attributes in training:
        attributes["training"] = False
    try:
        yield
    finally:
        for attributes in training:
            attributes["training"] = True


def _switched_by_eval(algorithm: Algorithm) -> list[torch.nn.Module]:
    """Returns the algorithm's submodules that `eval()` switches to evaluation mode.

    A module is left out if it overrides `train` in order to stay in training mode.
    """
    modes = {module: module.training for module in algorithm.modules()}
    for network in algorithm.children():
        network.eval()
    switched = [module for module in modes if not module.training]
    for network in algorithm.children():
        network.train(modes[network])
    for module, training in modes.items():
        module.training = training
    return switched


def _random_like(action: Tensor, space: Space[Any], uniform: np.ndarray) -> Tensor:
    """Draws uniformly from `space`. Returns `action` if the space has no uniform distribution."""
    if (counts := action_counts(space)) is not None:
        values = uniform * counts // 1
    elif isinstance(space, spaces.Box) and is_continuous(space) and bounded_entries(space).all():
        values = space.low + uniform * (space.high - space.low)
    else:
        return action
    return send(values, action.device, action.dtype)
