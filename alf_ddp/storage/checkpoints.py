"""What a run's checkpoint holds, and how it is dealt out again to any number of workers.

The parts are `shared`, from rank 0; `slots-<rank>`; and `optimizer-<rank>`, from rank 0 or, if it
is partitioned, from all.
"""

import logging
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from alf_ddp import run_folder
from alf_ddp.algorithms import Algorithm
from alf_ddp.distributed.blocks import owned
from alf_ddp.distributed.checkpoints import Checkpoint, CheckpointFolder
from alf_ddp.distributed.collectives import rank, world_size
from alf_ddp.distributed.nested_state import read_tensors
from alf_ddp.engine.engine import Engine
from alf_ddp.environments.nests import leaves
from alf_ddp.environments.slots import MethodCall
from alf_ddp.errors import InputError
from alf_ddp.nesting import tensors_in
from alf_ddp.randomness import get_global_generators, seed_global_generators, set_global_generators
from alf_ddp.storage.model_file import activations, load_weights

_log = logging.getLogger(__name__)


def save_checkpoint(
    folder: Path,
    engine: Engine,
    keep: int,
    schedule_steps: int | None,
    reporter: dict[str, Any],
    callbacks: Callable[[], dict[str, Any]],
    stop: dict[str, Any] | None,
) -> None:
    """Every worker calls this, with its reporter's state. Only rank 0's `callbacks` are asked.

    Args:
        stop: what has ended the run before its limit, if anything has.
    """
    start, algorithm, environment = time.monotonic(), engine.algorithm, engine.environment

    def own_parts() -> dict[str, Any]:
        parts = {}
        if rank() == 0:
            parts["shared"] = {
                "model": algorithm.state_dict(),
                "num_updates": algorithm.num_updates,
                "steps": environment.steps,
                "env_steps": environment.env_steps,
                "workers": world_size(),
                "blocks": engine.plan.exact_blocks,
                "native": engine.execution.native_parts(),
                "slot_layout": _slot_layout(engine),
                "schedule_steps": schedule_steps,
                "reporter": reporter,
                "activations": activations(algorithm),
                "callbacks": callbacks(),
                "stop": stop,
                "environment_calls": list(map(tuple, environment.calls)),
                "pace": engine.growth.state_dict(),
            }
        if (optimizers := engine.optimizers.state_dict()) is not None:
            parts[f"optimizer-{rank()}"] = optimizers
        parts[f"slots-{rank()}"] = {
            "slots": dict(zip(environment.slots, engine.slot_states(), strict=True)),
            "generators": get_global_generators(environment.device),
        }
        return parts

    iteration = reporter["iteration"]
    CheckpointFolder(folder / run_folder.CHECKPOINTS).save(iteration, own_parts, keep)
    if rank() == 0:
        (folder / run_folder.UNSAVED).unlink(missing_ok=True)
    seconds = time.monotonic() - start
    _log.info("Saved iteration %d in %.3f s", iteration, seconds, extra={"console": False})


class SavedRun:
    """Restores a worker in three steps: `load_model`, `load_engine` and `load_generators`.

    Attributes:
        has_slots: after `load_engine`, whether the slots' states still fitted.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._shared = checkpoint.read("shared")
        self.has_slots = False
        self.was_exact = bool(self._shared.get("blocks"))
        self.was_native: list[str] = list(self._shared.get("native", ()))
        self.reporter_state: dict[str, Any] = self._shared["reporter"]
        self.iteration: int = self.reporter_state["iteration"]
        self.env_steps: int = self._shared["env_steps"]
        self.schedule_steps: int | None = self._shared["schedule_steps"]
        self.callbacks_state: dict[str, Any] = read_tensors(self._shared.get("callbacks", {}))
        self.stop: dict[str, Any] | None = self._shared.get("stop")

    def load_model(self, algorithm: Algorithm) -> None:
        if misfits := load_weights(algorithm, read_tensors(self._shared["model"])):
            raise InputError(
                f"The weights in {self._checkpoint.path} do not fit the algorithm: they differ in "
                f"{misfits}. Go back to the earlier networks and normalizers, or choose another "
                "--root_dir."
            )
        algorithm.num_updates = self._shared["num_updates"]

    def load_engine(self, engine: Engine) -> None:
        """With each open episode brought back, where that can be done."""
        shared, read, environment = self._shared, self._checkpoint.read, engine.environment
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
        engine.resume([found[slot] for slot in mine] if self.has_slots else [])
        parts = [part for part in self._checkpoint.parts if part.startswith("optimizer-")]
        engine.optimizers.load_state_dict(list(map(read, parts)))
        engine.growth.load_state_dict(shared.get("pace"))

    def load_generators(self, engine: Engine, seed: int) -> None:
        environment = engine.environment
        if self._shared["workers"] == world_size():
            states = self._checkpoint.read(f"slots-{rank()}")["generators"]
            set_global_generators(read_tensors(states), environment.device)
        else:
            seed_global_generators(seed, "training", environment.slots.start, environment.steps)

    def keep_later_results(self, folder: Path) -> None:
        """Copies the results into a damaged checkpoint, before they are cut back to this one."""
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
    environment, plan = engine.environment, engine.plan
    both = environment.observation_space, environment.action_space
    replay = [environment.frame_stack, plan.sequence_length]
    return {
        "slots": environment.total_slots,
        "dtype": str(environment.dtype),
        "spaces": [[f"{x.dtype}{list(x.shape or ())}" for _, x in leaves(each)] for each in both],
        "state": [list(leaf.shape[1:]) for leaf in tensors_in(engine.algorithm.initial_state(1))],
        "replay": replay if plan.replay_buffer_length else None,
    }
