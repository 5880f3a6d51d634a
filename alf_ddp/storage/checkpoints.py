"""What a run's checkpoint holds, and how it is dealt out again to any number of workers.

The parts are `shared`, from rank 0; `slots-<rank>`; and `optimizer-<rank>`, from rank 0 or, if it
is partitioned, from all.
"""

import logging
import shutil
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

from alf_ddp.algorithms.groups import stored_by_group, stored_of_group
from alf_ddp.common import run_folder
from alf_ddp.common.attribute_changes import warn_of_lost
from alf_ddp.common.nests import tensors_in
from alf_ddp.common.randomness import (
    get_global_generators,
    seed_global_generators,
    set_global_generators,
)
from alf_ddp.common.tensor_trees import read_tensors
from alf_ddp.distributed.blocks import owned
from alf_ddp.distributed.checkpoint_folder import Checkpoint, CheckpointFolder
from alf_ddp.distributed.collectives import rank, world_size
from alf_ddp.engine.engine import Engine, rows_in
from alf_ddp.engine.learner import Learner
from alf_ddp.environments.backends.interface import MethodCall
from alf_ddp.environments.backends.replayable import without_reward_statistics
from alf_ddp.environments.nested_spaces import leaves
from alf_ddp.errors import InputError
from alf_ddp.storage.folder import Description, read_description
from alf_ddp.storage.kept_models import model_in_checkpoint
from alf_ddp.storage.model_file import StoredModel, activations, read_model, spaces_as_json

_log = logging.getLogger(__name__)


def save_checkpoint(
    folder: Path,
    engine: Engine,
    *,
    keep: int,
    description: Description,
    initial: dict[str, int],
    schedule_steps: int | None,
    reporter: dict[str, Any],
    callbacks: Callable[[], dict[str, Any]],
    stop: dict[str, Any] | None,
) -> None:
    """Saves a checkpoint. Every worker must call this function.

    Args:
        initial: the `initial_checksums` of the engine's algorithm.
        reporter: the state of this worker's reporter.
        callbacks: returns the state of the callbacks. Only rank 0 calls it.
        stop: what has ended the run before its limit, if anything has.
    """
    start, algorithm, environment = time.monotonic(), engine.algorithm, engine.environment

    def own_parts() -> dict[str, Any]:
        parts = {}
        learners, of_environment = engine.learners, environment.workers_state()
        attributes = stored_by_group({k: x.attributes.state_dict() for k, x in learners.items()})
        if rank() == 0:
            parts["shared"] = {
                "model": algorithm.state_dict(),
                "steps": environment.steps,
                "env_steps": environment.env_steps,
                "workers": world_size(),
                "blocks": engine.blocks.first_count,
                "why_merged": engine.why_merged,
                **engine.state_dict(),
                "slot_layout": _slot_layout(engine),
                "schedule_steps": schedule_steps,
                "reporter": reporter,
                "activations": activations(algorithm),
                "callbacks": callbacks(),
                "stop": stop,
                "environment_calls": list(map(tuple, environment.calls)),
                "settings": description.settings,
                "hidden_settings": description.hidden_settings,
                "spaces": spaces_as_json((environment.observation_space, environment.action_space)),
                "initial": initial,
                "attributes": attributes,
                "environment": of_environment,
            }
        optimizers = {name: x.optimizers.state_dict() for name, x in learners.items()}
        if None not in optimizers.values():
            parts[f"optimizer-{rank()}"] = stored_by_group(optimizers)
        parts[f"slots-{rank()}"] = {
            "slots": dict(zip(environment.slots, engine.slot_states(), strict=True)),
            "generators": get_global_generators(environment.device),
        }
        if rank() != 0:
            parts[f"slots-{rank()}"] |= {"attributes": attributes, "environment": of_environment}
        return parts

    iteration = reporter["iteration"]
    CheckpointFolder(folder / run_folder.CHECKPOINTS).save(iteration, own_parts, keep)
    if rank() == 0:
        (folder / run_folder.UNSAVED).unlink(missing_ok=True)
    seconds = time.monotonic() - start
    _log.info("Saved iteration %d in %.3f s", iteration, seconds, extra={"console": False})


class SavedRun:
    """Restores a worker from a checkpoint: call `model`, `load_engine` and `load_generators`.

    Attributes:
        description: the run's description as it was at this checkpoint.
        has_slots: whether the saved states of the slots still fitted the run. It is set by
            `load_engine`.
    """

    def __init__(self, checkpoint: Checkpoint, folder: Path) -> None:
        self._checkpoint = checkpoint
        self._shared = checkpoint.read("shared")
        self.path, self._folder = checkpoint.path, folder
        self.description: Description | None = None
        if "settings" in self._shared:
            settings, hidden = self._shared["settings"], self._shared["hidden_settings"]
            self.description = Description(seed=0, settings=settings, hidden_settings=hidden)
        elif (folder / run_folder.DESCRIPTION).exists():
            self.description = read_description(folder)
        self.has_slots = False
        self.was_exact = bool(self._shared.get("blocks"))
        self.why_merged: str | None = self._shared.get("why_merged")
        self.engine_state: Mapping[str, Any] = self._shared
        self.reporter_state: dict[str, Any] = self._shared["reporter"]
        self.iteration: int = self.reporter_state["iteration"]
        self.env_steps: int = self._shared["env_steps"]
        self.schedule_steps: int | None = self._shared["schedule_steps"]
        self.callbacks_state: dict[str, Any] = read_tensors(self._shared.get("callbacks", {}))
        self.stop: dict[str, Any] | None = self._shared.get("stop")

    def model(self) -> StoredModel:
        spaces = None
        if "spaces" not in self._shared:
            with suppress(InputError):  # the run makes a damaged model file again
                spaces = read_model(self._folder).spaces
        return model_in_checkpoint(self._shared, spaces)

    def load_engine(self, engine: Engine, keeps_replay: bool, keeps_reward_scale: bool) -> None:
        """Restores the engine, including each unfinished episode where that is possible."""
        shared, read, environment = self._shared, self._checkpoint.read, engine.environment
        engine.load_state_dict(shared)
        # Each worker gets its own attributes back; on another number of workers, rank 0's.
        is_own = shared["workers"] == world_size()
        own = read(f"slots-{rank()}") if is_own and rank() != 0 else shared
        for name, learner in engine.learners.items():
            attributes = stored_of_group(own.get("attributes", {}), name)
            learner.attributes.load_state_dict(attributes, device=environment.device)
            if rank() == 0:
                warn_of_lost(learner.attributes.lost, remedy="get_extra_state and set_extra_state")
        has_same_slots = is_own and shared["slot_layout"]["slots"] == environment.total_slots
        environment.set_workers_state(own.get("environment", {}), is_own=has_same_slots)
        environment.steps, environment.env_steps = shared["steps"], shared["env_steps"]
        calls = read_tensors(shared.get("environment_calls", []))
        environment.calls = [MethodCall(*call) for call in calls]
        self.has_slots = shared["slot_layout"] == _slot_layout(engine)
        mine, workers, found = environment.slots, shared["workers"], {}
        for worker in range(workers) if self.has_slots else ():
            theirs = owned(environment.total_slots, worker, workers, shared.get("blocks", 0))
            if theirs.start < mine.stop and mine.start < theirs.stop:
                found.update(read(f"slots-{worker}")["slots"])
        if not self.has_slots and rank() == 0:
            _log.warning(
                "The environments or the sequences have changed, so episodes start anew and any "
                "replay starts empty."
            )
        slots = [found[slot] for slot in mine] if self.has_slots else []
        for slot in slots:
            for row in chain.from_iterable(rows_in(slot).values()):
                if not keeps_replay:
                    row.pop("replay", None)
                if not keeps_reward_scale:
                    row["open_return"] = 0.0
            if not keeps_reward_scale:
                without_reward_statistics(slot["rollout"]["environment"])
        engine.resume(slots)
        parts = [read(part) for part in self._checkpoint.parts if part.startswith("optimizer-")]
        for name, learner in engine.learners.items():
            learner.optimizers.load_state_dict([stored_of_group(part, name) for part in parts])

    def load_generators(self, engine: Engine, seed: int) -> None:
        environment = engine.environment
        if self._shared["workers"] == world_size():
            states = self._checkpoint.read(f"slots-{rank()}")["generators"]
            set_global_generators(read_tensors(states), environment.device)
        else:
            seed_global_generators(seed, "training", environment.slots.start, environment.steps)

    def keep_later_results(self, folder: Path) -> None:
        """Copies the results into the newest damaged checkpoint, if resuming had to skip one.

        Resuming cuts the result files back to this older checkpoint, which would lose the later
        results.
        """
        for damaged in self._checkpoint.passed_over[:1]:
            (kept := damaged / "results").mkdir(exist_ok=True)
            for name in (
                run_folder.EPISODES,
                run_folder.METRICS,
                run_folder.MODEL,
                run_folder.BEST_MODEL,
            ):
                if (folder / name).exists():
                    shutil.copy(folder / name, kept)


def _slot_layout(engine: Engine) -> dict[str, Any]:
    """What must stay the same for the slots' states to be of use."""
    environment = engine.environment
    layout = {"slots": environment.total_slots, "dtype": str(environment.dtype)}
    if environment.roster:
        layout["agents"] = [list(map(str, x.agents)) for x in environment.roster.groups.values()]
    rows = {name: _row_layout(learner) for name, learner in engine.learners.items()}
    return {**layout, **stored_by_group(rows)}


def _row_layout(learner: Learner) -> dict[str, Any]:
    rows, sizes = learner.rows, learner.sizes
    both = rows.observation_space, rows.action_space
    return {
        "spaces": [[f"{x.dtype}{list(x.shape or ())}" for _, x in leaves(each)] for each in both],
        "state": [list(leaf.shape[1:]) for leaf in tensors_in(learner.algorithm.initial_state(1))],
        "replay": [rows.frame_stack, sizes.sequence_length] if sizes.replay else None,
    }
