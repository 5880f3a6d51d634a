"""Collects unrolls from games with several agents, with one row for each agent's moves.

A move is *open* until its outcome is known, which is at the agent's next turn or when it leaves the
game. In a parallel game that is one step later. In a turn-based game the other agents move first,
and a move that is still open at the end of an unroll is carried over to the next.

An unroll of `T` steps closes at most `T` moves of an agent. Those moves are packed at the end of
the agent's `T` entries without gaps, so that an algorithm sees the same data as with a single
agent. The earlier entries are padding, which `Rows.present` keeps out of every loss and statistic.
"""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from alf_ddp.algorithms.base import Algorithm, OffPolicyAlgorithm, learns_through_unroll
from alf_ddp.algorithms.context import LATER_DRAWS, Draws, context
from alf_ddp.common.device_copies import send
from alf_ddp.common.nests import joined, map_tensors, tensors_in, with_tensors
from alf_ddp.data.records import Experience, take_rows
from alf_ddp.data.replay import AgentReplay
from alf_ddp.data.rollout import where_rows
from alf_ddp.data.samplers import Rows
from alf_ddp.data.steps import Steps
from alf_ddp.distributed.blocks import Blocks, row_slices
from alf_ddp.distributed.consistency import global_generator_states
from alf_ddp.distributed.presence import counting_only
from alf_ddp.distributed.summaries import Summaries
from alf_ddp.engine.acting import Choice, Purpose
from alf_ddp.engine.collector import RowCollector, Unroll
from alf_ddp.engine.execution import Execution
from alf_ddp.engine.losses import acted_again
from alf_ddp.engine.self_play import OpponentPool
from alf_ddp.environments import TimeStep
from alf_ddp.environments.agent_rows import AgentRows, Agents
from alf_ddp.errors import InputError

_NO_MOVE = -1


class Games:
    """Steps a worker's games with the actions of all groups.

    When the first group asks for an unroll, the games are stepped for all groups at once. The other
    groups then find their unrolls ready.

    Attributes:
        collectors: each group's collector, by the group's name. A collector registers itself here.
        pool: the past versions of the policy for self-play, or None.
    """

    def __init__(self, agents: Agents) -> None:
        self.agents = agents
        self.collectors: dict[str, AgentCollector] = {}
        self.pool: OpponentPool | None = None

    @torch.no_grad()
    def play(self, length: int) -> None:
        with ExitStack() as stack:
            for collector in self.collectors.values():
                collector.begin_unroll(length, stack)
            for _ in range(length):
                self.agents.step({name: x.choose() for name, x in self.collectors.items()})
                if self.pool:
                    self.pool.draw(self.agents.is_new_game)
                for collector in self.collectors.values():
                    collector.note_outcomes()


class AgentCollector(RowCollector):
    """Collects the moves of one group of agents. Each agent of each game is a row."""

    def __init__(
        self,
        algorithm: Algorithm,
        environment: AgentRows,
        seed: int,
        blocks: Blocks,
        execution: Execution,
        summaries: Summaries,
        games: Games,
    ) -> None:
        super().__init__(algorithm, environment, seed, blocks, execution, summaries)
        self._rows, self._games = environment, games
        games.collectors[environment.group.name] = self
        self.acting.has_absent_rows = True
        # `Purpose.GRAPH` is never used here. An autograd graph could not be kept across the other
        # agents' moves and the updates between two unrolls.
        self._purpose = Purpose.EPOCHS
        if isinstance(algorithm, OffPolicyAlgorithm):
            self._purpose = Purpose.REPLAY
        elif learns_through_unroll(algorithm):
            self._purpose = Purpose.ACTING_AGAIN
        self._must_check_draws = self._purpose is Purpose.ACTING_AGAIN
        # For each row, the index of its open move. Index 0 holds the moves carried over from the
        # last unroll, and index `t + 1` holds the moves of this unroll's step `t`.
        self._open = np.full(len(environment.rows), _NO_MOVE)
        self._carried: dict[int, list[Tensor]] = {}  # by row, the tensors of a move
        self._waiting_length = 0  # the length of an unroll that is ready but not yet fetched

    def fill_replay(self, length: int, keeps_unroll: bool) -> Rows | None:
        unroll, present = self._closed_moves(length)
        cast(AgentReplay, self.replay).add_moves(
            starts=unroll.starts.stacked(),
            choices=unroll.choices.stacked(lambda x: (x.action, x.info, x.before)),
            results=unroll.results.stacked(),
            present=present,
        )
        mask = send(present, self._rows.device)
        return self._as_rows(unroll, Purpose.REPLAY, mask) if keeps_unroll else None

    def unroll(self, length: int, purpose: Purpose) -> tuple[Rows, list[Experience]]:
        with torch.no_grad():
            unroll, present = self._closed_moves(length)
            rows = self._as_rows(unroll, self._purpose, send(present, self._rows.device))
        if purpose is not Purpose.GRAPH:
            return rows, []

        def with_graph(own: slice) -> Experience:
            draws = Draws(own, size=own.stop - own.start, position=3 * LATER_DRAWS)
            with context(draws=draws), counting_only(None), self._around_kernels():
                return acted_again(self._algorithm, self._blocks.own(rows, own, dim=1))

        return rows, self._blocks.map(with_graph, row_slices(self._blocks.sizes))

    # The methods that `Games` calls.

    def begin_unroll(self, length: int, stack: ExitStack) -> None:
        if self._waiting_length:
            raise _out_of_step()
        self._waiting_length = length
        self._quiet.period = None  # stepping the games runs user code, which may change anything
        # Batch normalization would otherwise take its statistics from the few agents that move.
        stack.enter_context(self.acting.mode_for(Purpose.EPOCHS))
        self.acting.begin_unroll(self.rollout)
        self._steps = Unroll(Steps(length), Steps(length), Steps(length), graphs=[])
        self._closed: list[NDArray[np.int64]] = []  # for each step, the places of its closed moves

    def choose(self) -> Any:
        """Returns an action for every row. The games use only those of the agents on turn."""
        rollout, pool, name = self.rollout, self._games.pool, self._rows.group.name
        is_learning = (
            self._rows.is_acting & pool.plays_current(name) if pool else self._rows.is_acting
        )
        rollout.is_acting = send(is_learning, self._rows.device)
        choice = self._choice()
        self._steps.starts.add(rollout.time_step)
        self._steps.choices.add(choice)
        self._open[is_learning] = len(self._closed) + 1
        action, state = choice.action, choice.state
        if pool:
            action, state = pool.with_past_versions(name, rollout, action, state)
        self._next_state = rollout.state
        if self.acting.has_state:  # an agent that waits keeps its state
            self._next_state = where_rows(self._rows.acting_on_device(), state, choice.before)
        return action

    def note_outcomes(self) -> None:
        rows = self._rows
        self._steps.results.add(rows.time_step)
        self._closed.append(np.where(rows.has_closed, self._open, _NO_MOVE))
        self._open[rows.has_closed] = _NO_MOVE
        self.rollout.move_to(rows.steps, rows.time_step, self._next_state)

    def _choice(self) -> Choice:
        before = self._must_check_draws and global_generator_states(self._rows.device)
        choice = self.acting.choose(self.rollout, self._purpose)._replace(drawn=None)
        if before and before != global_generator_states(self._rows.device):
            raise InputError(
                f"{type(self._algorithm).__name__}.rollout_step draws from a global generator. "
                "With several agents, learning runs that method again and must get the same "
                "actions. Draw with self.sample(distribution), or define train_step."
            )
        self._must_check_draws = False
        return map_tensors(Tensor.clone, choice) if self.acting.stage.has_played else choice

    # Turning the steps of the games into the moves of the agents.

    def _closed_moves(self, length: int) -> tuple[Unroll, NDArray[np.bool_]]:
        """Returns the moves that `length` steps close, and a mask `[T, B]` of the real moves."""
        if not self._waiting_length:
            self._games.play(length)
        if self._waiting_length != length:
            raise _out_of_step()
        self._waiting_length, steps, closed = 0, self._steps, np.array(self._closed)
        del self._steps
        moves = self._after_carried((steps.starts.stacked(), steps.choices.stacked()))
        self._carry_over(moves)
        # A stable sort puts the padding first, and leaves each agent's moves in their order.
        times = np.argsort(closed != _NO_MOVE, axis=0, kind="stable")
        places = np.take_along_axis(closed, times, axis=0)
        present = places != _NO_MOVE
        # Padding repeats the row's first step, so that the networks' outputs stay finite.
        starts, choices = _taken(moves, np.where(present, places, 1))
        results: TimeStep = _taken(steps.results.stacked(), times)
        mask = send(present, self._rows.device)
        terminated, truncated = results.terminated | ~mask, results.truncated & mask
        results = results._replace(
            reward=torch.where(mask, results.reward, 0),
            terminated=terminated,
            truncated=truncated,
            is_first=terminated | truncated,
        )
        unroll = Unroll(
            starts=Steps.of(starts, length),
            choices=Steps.of(choices, length),
            results=Steps.of(results, length),
            graphs=[],
        )
        self._note_seen(unroll.starts, unroll.results, mask)
        return unroll, present

    def _after_carried(self, moves: Any) -> Any:
        """Prepends the carried-over moves to `moves`, `[T, B, ...]`, giving `[1 + T, B, ...]`."""
        front = [tensor[:1].clone() for tensor in tensors_in(moves)]
        for row, tensors in self._carried.items():
            if [x.shape for x in tensors] != [x.shape[2:] for x in front]:
                raise InputError(
                    "rollout_step returns other tensors than the checkpoint's open moves hold. "
                    "An open move is one whose outcome was not yet known when the checkpoint was "
                    "saved. Go back to the code that saved the checkpoint, or start a new run "
                    "with --init_from."
                )
            for table, tensor in zip(front, tensors, strict=True):
                table[0, row] = tensor
        return joined([with_tensors(moves, front), moves])

    def _carry_over(self, moves: Any) -> None:
        rows = np.flatnonzero(self._open != _NO_MOVE)
        tensors = tensors_in(_taken(moves, self._open.clip(0)[None])) if len(rows) else []
        self._carried = {row: [x[0, row] for x in tensors] for row in rows.tolist()}
        self._open[rows] = 0

    # Saving and restoring.

    def state_dict(self) -> list[dict[str, Any]]:
        states = super().state_dict()
        for row, tensors in self._carried.items():
            states[row]["open_move"] = [tensor.cpu() for tensor in tensors]
        return states

    def restore(self, steps: int, first: TimeStep, saved: Mapping[int, Any]) -> None:
        super().restore(steps, first, saved)
        self._carried = {row: x["open_move"] for row, x in saved.items() if "open_move" in x}
        self._open[list(self._carried)] = 0


def _taken(nest: Any, times: NDArray[np.int64]) -> Any:
    """Picks the entries at `times`, `[N, B]`, from each column of a nest of `[T, B, ...]`."""
    flat = map_tensors(lambda x: x.flatten(0, 1), nest)
    return take_rows(flat, times * times.shape[1] + np.arange(times.shape[1]))


def _out_of_step() -> InputError:
    return InputError(
        "The groups of agents step together, but their algorithms have asked for different "
        "unrolls. Have each train_iter take one unroll, of the length that it is given."
    )
