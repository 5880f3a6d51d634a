"""A worker's part of a run: its environments, and a `Learner` for each policy that is trained."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from alf_ddp.algorithms.base import Algorithm
from alf_ddp.algorithms.groups import (
    algorithms_by_group,
    metrics_prefix,
    stored_by_group,
    stored_of_group,
)
from alf_ddp.common.randomness import derive_seed
from alf_ddp.common.stopwatch import LEARNING, OTHER, stopwatch
from alf_ddp.common.tensor_trees import read_tensors
from alf_ddp.distributed.summaries import Summaries
from alf_ddp.engine.agent_collector import Games
from alf_ddp.engine.learner import Learner
from alf_ddp.engine.self_play import OpponentPool, Trained
from alf_ddp.engine.settings import EngineSettings
from alf_ddp.environments import TimeStep
from alf_ddp.environments.agent_rows import Agents
from alf_ddp.environments.environment import Environment
from alf_ddp.environments.nested_spaces import ONLY_GROUP


class Engine:
    """Runs a worker's iterations, and owns all of the run's state except the weights.

    Call `start` or `resume` before the first iteration.

    Args:
        algorithm: the algorithm, already on the environment's device. With groups of agents, it is
            an `AgentGroups`.
        blocks: the run's number of blocks. 0 means that each worker is one block.
        threads: the number of threads that torch gets if the run gives up its blocks.
        folder: the folder to which the chosen batch sizes are written.
        saved: the engine's `state_dict` from the checkpoint, if the run is resumed.
        others_lack: the reason why another worker cannot compile native code, or None.

    Attributes:
        learners: each group's learner, by name. Most runs have one group, named `ONLY_GROUP`.
        blocks: the first learner's `Blocks`. All learners have the same number of blocks.
        restarted: the indices, among this worker's slots, of the slots whose unfinished episodes
            `resume` could not restore.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        environment: Environment,
        settings: EngineSettings,
        seed: int,
        blocks: int = 0,
        threads: int = 1,
        folder: Path | None = None,
        saved: Mapping[str, Any] | None = None,
        others_lack: str | None = None,
    ) -> None:
        self.algorithm, self.environment, self.settings = algorithm, environment, settings
        self.summaries, self.restarted = Summaries(), np.zeros(0, np.int64)
        roster = environment.roster
        self._games = games = Games(Agents(environment, roster)) if roster else None
        self.learners = {
            name: Learner(
                algorithm=own,
                rows=games.agents.groups[name] if games else environment,
                games=games,
                settings=settings,
                summaries=self.summaries.with_prefix(metrics_prefix(name)),
                seed=derive_seed(seed, f"the group {name}") if name else seed,
                blocks=blocks,
                threads=threads,
                folder=folder,
                saved=stored_of_group(saved, name),
                others_lack=others_lack,
            )
            for name, own in algorithms_by_group(algorithm).items()
        }
        self._first = next(iter(self.learners.values()))
        self.blocks = self._first.blocks
        self._pool = None
        if games and settings.opponent_pool_size:
            trained = {
                name: Trained(x.algorithm, x.attributes, x.blocks, x.execution)
                for name, x in self.learners.items()
            }
            self._pool = games.pool = OpponentPool(settings, games.agents, trained, seed)

    def iterate(
        self, progress: float, remaining: int | None = None, is_undisturbed: bool = False
    ) -> None:
        """Runs one iteration: collects an unroll, and makes each learner's updates.

        Args:
            progress: the fraction of the run that is done.
            remaining: the number of iterations left, including this one, or None if unknown.
            is_undisturbed: True if no user code has run since the last iteration.
        """
        learners = self.learners.values()
        stopwatch.switch(LEARNING)
        if self._pool:
            self._pool.begin_iteration(progress)
        with ExitStack() as stack:
            for learner in learners:  # all learners act during the first learner's iteration
                learner.begin_iteration(progress, remaining, is_undisturbed)
                stack.enter_context(learner.watch.iteration())
            for learner in learners:
                learner.iterate(remaining)
        if ONLY_GROUP not in self.learners:
            self.algorithm.progress = progress
            self._follow_learners()
        stopwatch.switch(OTHER)

    def _follow_learners(self) -> None:
        self.algorithm.num_updates = max(x.algorithm.num_updates for x in self.learners.values())
        if reason := self.why_merged:
            self.merge_blocks(reason)

    @property
    def has_open_round(self) -> bool:
        """Whether some unrolls still await their update. A checkpoint cannot store those."""
        return bool(self._first.growth.collected)

    # How the engine runs.

    def distribute(self) -> None:
        """Connects to the other workers, and takes over rank 0's weights."""
        for learner in self.learners.values():
            learner.distribute()

    @property
    def why_merged(self) -> str | None:
        """The reason why the run has given up its blocks, or None if it still has them."""
        return next(filter(None, (x.watch.why_merged for x in self.learners.values())), None)

    def merge_blocks(self, reason: str) -> None:
        """From now on, each worker's slots are one block. Every worker calls this."""
        is_known = self.why_merged is not None
        for learner in self.learners.values():
            if not learner.watch.why_merged:
                learner.watch.merge_blocks(reason, warns=not is_known)
                is_known = True

    def describe_execution(self) -> dict[str, str]:
        """Returns the entry `execution` of `run.json`, which says how the stages run."""
        described = [learner.execution.describe() for learner in self.learners.values()]
        if len(described) == 1:
            return described[0]
        return {
            key: joiner.join(dict.fromkeys(filter(None, (each[key] for each in described))))
            for key, joiner in (("acting", " and "), ("learning", " and "), ("reason", "; "))
        }

    # Starting, saving and resuming.

    def start(self) -> None:
        for name, first in self._first_steps(self.environment.reset()).items():
            self.learners[name].start(first)

    def resume(self, slots: Sequence[dict[str, Any]]) -> None:
        """Restores the slots from a checkpoint's `slot_states`, or resets them if it has none."""
        environment, nothing = self.environment, [None] * len(self.environment.slots)
        episodes = [read_tensors(slot["rollout"]["environment"]) for slot in slots]
        restored, is_new = environment.restore(episodes or nothing)
        self.restarted = np.flatnonzero(is_new)
        for name, first in self._first_steps(restored).items():
            learner = self.learners[name]
            rows = [row for slot in slots for row in rows_in(slot)[name]]
            learner.resume(first, rows, is_new.repeat(len(learner.rows.rows) // len(is_new)))
        if self._pool:
            self._pool.load_slots([slot.get("opponent") for slot in slots], is_new)

    def _first_steps(self, time_step: TimeStep) -> dict[str, TimeStep]:
        if not self._games:
            return {ONLY_GROUP: time_step}
        self._games.agents.show(time_step)
        return {name: rows.time_step for name, rows in self._games.agents.groups.items()}

    def slot_states(self) -> list[dict[str, Any]]:
        """Returns the state of each of this worker's slots, for a checkpoint."""
        episodes = self.environment.state_dict()
        if not self._games:
            slots = self._first.row_states()
        else:
            slots = [{"rollout": {}, "agents": {}} for _ in episodes]
            for name, learner in self.learners.items():
                rows, count = learner.row_states(), self._games.agents.groups[name].per_slot
                for place, slot in enumerate(slots):
                    slot["agents"][name] = rows[place * count : (place + 1) * count]
        for slot, episode in zip(slots, episodes, strict=True):
            slot["rollout"]["environment"] = episode
        if self._pool:
            for slot, opponent in zip(slots, self._pool.slot_states(), strict=True):
                slot["opponent"] = opponent
        return slots

    def state_dict(self) -> dict[str, Any]:
        """Returns the state that all workers share, except the weights and the optimizers."""
        state = stored_by_group({name: x.state_dict() for name, x in self.learners.items()})
        return {**state, **({"opponent_pool": self._pool.state_dict()} if self._pool else {})}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Loads the shared state. Call this method before `resume`."""
        for name, learner in self.learners.items():
            learner.load_state_dict(stored_of_group(state, name))
        self._follow_learners()
        if self._pool and "opponent_pool" in state:
            self._pool.load_state_dict(state["opponent_pool"])


def rows_in(slot: dict[str, Any]) -> dict[str, list[dict[str, Any]]]:
    """Returns the states of one slot's rows by group, given an entry of `Engine.slot_states`."""
    rows: dict[str, list[dict[str, Any]]] = slot.get("agents", {ONLY_GROUP: [slot]})
    return rows
