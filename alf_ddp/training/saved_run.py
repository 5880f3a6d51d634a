"""What a run's checkpoint holds, and how it is dealt out again to any number of workers.

The parts are `shared`, from rank 0; `slots-<rank>`; and `optimizer-<rank>`, from rank 0 or, if it
is partitioned, from all.
"""

import logging
import shutil
from pathlib import Path
from typing import Any

from alf_ddp import run_folder
from alf_ddp.algorithms import Algorithm
from alf_ddp.algorithms.minibatches import Batching
from alf_ddp.algorithms.rollout import Rollout
from alf_ddp.distributed.blocks import owned
from alf_ddp.distributed.checkpoints import Checkpoint
from alf_ddp.distributed.collectives import all_gather, rank, world_size
from alf_ddp.distributed.nested_state import read_tensors
from alf_ddp.environments.environment import Environment
from alf_ddp.environments.nests import leaves
from alf_ddp.errors import InputError
from alf_ddp.nesting import tensors_in
from alf_ddp.randomness import get_global_generators, seed_global_generators, set_global_generators
from alf_ddp.training.assembly import has_schedule
from alf_ddp.training.horizon import Horizon
from alf_ddp.training.reading import load_weights

_log = logging.getLogger(__name__)


def run_parts(
    algorithm: Algorithm, horizon: Horizon, blocks: int, reporter_state: Any
) -> dict[str, Any]:
    """This worker's parts."""
    environment, parts = algorithm._attached().environment, {}
    if rank() == 0:
        parts["shared"] = {
            "model": algorithm.state_dict(),
            "num_updates": algorithm.num_updates,
            "steps": environment.steps,
            "env_steps": environment.env_steps,
            "workers": world_size(),
            "blocks": blocks,
            "slot_layout": _slot_layout(algorithm, environment, algorithm._batching),
            "schedule_steps": horizon.schedule_steps,
            "reporter": reporter_state,
            "pace": algorithm._pace and algorithm._pace.state_dict(),
        }
    assert algorithm._learner is not None
    if rank() == 0 or algorithm._learner.is_partitioned:
        parts[f"optimizer-{rank()}"] = algorithm._learner.state_dict()
    parts[f"slots-{rank()}"] = {
        "slots": dict(zip(environment.slots, algorithm._slot_states(), strict=True)),
        "generators": get_global_generators(environment.device),
    }
    return parts


class SavedRun:
    """Restores a worker in three steps: `load_model`, `rollout`, and once attached, `load_rest`."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.path = checkpoint.path
        self._checkpoint = checkpoint
        self._shared = checkpoint.read("shared")
        self._slots: list[Any] = []
        self.reporter_state: dict[str, Any] = self._shared["reporter"]
        self.iteration: int = self.reporter_state["iteration"]
        self.schedule_steps: int | None = self._shared["schedule_steps"]

    @property
    def has_slots(self) -> bool:
        return bool(self._slots)

    @property
    def is_exact(self) -> bool:
        """Whether it was saved in exact mode, by a run that still has the same slots."""
        return self.has_slots and bool(self._shared.get("blocks"))

    def load_model(self, algorithm: Algorithm) -> None:
        if misfits := load_weights(algorithm, read_tensors(self._shared["model"])):
            raise InputError(
                f"The weights in {self.path} do not fit the algorithm: they differ in {misfits}. "
                "Go back to the earlier networks and normalizers, or choose another --root_dir."
            )
        algorithm.num_updates = self._shared["num_updates"]

    def rollout(
        self, algorithm: Algorithm, environment: Environment, plan: Batching, seed: int
    ) -> Rollout:
        """With each open episode brought back, where that can be done."""
        environment.steps, environment.env_steps = self._shared["steps"], self._shared["env_steps"]
        mine, then = environment.slots, self._shared["slot_layout"]
        if then == _slot_layout(algorithm, environment, plan):
            workers, found = self._shared["workers"], {}
            for worker in range(workers):
                theirs = owned(
                    environment.total_slots, worker, workers, self._shared.get("blocks", 0)
                )
                if theirs.start < mine.stop and mine.start < theirs.stop:
                    found.update(self._checkpoint.read(f"slots-{worker}")["slots"])
            self._slots = [found[slot] for slot in mine]
        elif rank() == 0:
            _log.warning(
                "The environments or the sequences have changed, so episodes start anew and any "
                "replay starts empty."
            )
        saved = [read_tensors(slot["rollout"]) for slot in self._slots] or [None] * len(mine)
        return Rollout(environment, seed, algorithm._placed_initial_state(len(mine)), saved)

    def load_rest(self, algorithm: Algorithm, seed: int) -> None:
        assert algorithm._learner is not None
        parts = [part for part in self._checkpoint.parts if part.startswith("optimizer-")]
        algorithm._learner.load_state_dict([self._checkpoint.read(part) for part in parts])
        if algorithm._pace and self._shared.get("pace"):
            algorithm._pace.load_state_dict(self._shared["pace"])
        if self._slots:
            algorithm._load_slot_states(self._slots)
        environment = algorithm._attached().environment
        if self._shared["workers"] == world_size():
            states = self._checkpoint.read(f"slots-{rank()}")["generators"]
            set_global_generators(read_tensors(states), environment.device)
        else:
            seed_global_generators(seed, "training", environment.slots.start, environment.steps)

    def keep_later_results(self, folder: Path) -> None:
        """Copies the results into a damaged checkpoint, before they are cut back to this one."""
        for damaged in self._checkpoint.passed_over[:1]:
            (kept := damaged / "results").mkdir(exist_ok=True)
            for name in (run_folder.EPISODES, run_folder.METRICS, run_folder.MODEL):
                if (folder / name).exists():
                    shutil.copy(folder / name, kept)


def announce_resume(
    saved: SavedRun, horizon: Horizon, algorithm: Algorithm, is_exact: bool
) -> None:
    """Every worker calls this, and rank 0 speaks for all."""
    rollout = algorithm._attached()
    restarted = sum(all_gather(len(rollout.restarted), "the other workers' episodes"))
    if restarted and is_exact and saved.is_exact and not horizon.is_reached(saved.iteration):
        raise InputError(
            f"{restarted} open episodes could not be brought back, so the run cannot go on exactly:"
            " the environment does not repeat from a seed, has changed, or has very long episodes, "
            "or a wrapper keeps statistics. To go on with new episodes, set "
            "TrainerConfig.exact_blocks = 0, with --allow_config_change."
        )
    if rank() != 0:
        return
    if horizon.is_reached(saved.iteration):
        _log.info("The run has reached its limit already. To go on, raise the limit.")
        return
    steps = rollout.environment.env_steps
    _log.info("Resuming after iteration %d, at %s steps", saved.iteration, f"{steps:,}")
    if restarted and saved.has_slots:
        _log.warning(
            "%d of %d open episodes could not be brought back, as happens with Atari outside exact "
            "mode, with environments that do not repeat from a seed, and with wrappers that keep "
            "statistics (use TrainerConfig's normalizers). They count as cut short, and new ones "
            "start, so this run will differ from an unbroken one.",
            restarted,
            rollout.environment.total_slots,
        )
    if (horizon.last_step or 0) > (horizon.schedule_steps or 0) and has_schedule(algorithm):
        _log.warning(
            "Schedules keep their first horizon, and stay at their end from step %s on. A "
            "learning rate may then be 0; to set another, use --allow_config_change.",
            f"{horizon.schedule_steps:,}",
        )


def _slot_layout(algorithm: Algorithm, environment: Environment, plan: Batching) -> dict[str, Any]:
    """What must stay the same for the slots' states to be of use."""
    both = environment.observation_space, environment.action_space
    return {
        "slots": environment.total_slots,
        "dtype": str(environment.dtype),
        "spaces": [[f"{x.dtype}{list(x.shape or ())}" for _, x in leaves(each)] for each in both],
        "state": [list(leaf.shape[1:]) for leaf in tensors_in(algorithm.initial_state(1))],
        "replay": plan.replay_buffer_length and [environment.frame_stack, plan.mini_batch_length],
    }
