"""What the checkpoint of a user's loop holds, and the folder that it is kept in.

The parts are `loop`, from rank 0, and `worker-<rank>`, with that worker's generators and what it
holds of the optimizer's state.
"""

import copy
from collections.abc import Mapping, MutableMapping
from pathlib import Path
from typing import IO, Any

import torch
from torch import nn

from alf_ddp.adaptive.metrics import Metrics
from alf_ddp.adaptive.optimizer_hooks import OptimizerWrapper
from alf_ddp.common import run_folder
from alf_ddp.common.randomness import derive_seed, get_global_generators, set_global_generators
from alf_ddp.common.tensor_trees import read_tensors, split_state
from alf_ddp.distributed.checkpoint_folder import Checkpoint, CheckpointFolder
from alf_ddp.distributed.collectives import on_first_worker, rank, world_size
from alf_ddp.distributed.consistency import check_parameters_agree
from alf_ddp.distributed.partitioned import own_optimizer_state
from alf_ddp.distributed.processes.group import lock_patience
from alf_ddp.distributed.shared_files import require_shared, take_folder
from alf_ddp.errors import InputError, NotFinite, printable

FORMAT_VERSION = 1
_TORCHS = ("torch", "cuda")


class Checkpoints:
    """Every worker has one, and calls it with the others. Without a folder, nothing is saved."""

    def __init__(
        self, module: nn.Module, optimizer: OptimizerWrapper, metrics: Metrics, keep: int
    ) -> None:
        self._module, self._optimizer, self._metrics, self._keep = module, optimizer, metrics, keep
        self.generators = Generators(next(module.parameters()).device)
        self._folder: CheckpointFolder | None = None
        self._lock: IO[bytes] | None = None
        self._checkpoint: Checkpoint | None = None
        self._at_loop_end: dict[str, Any] | None = None
        self._registered: dict[str, Any] = {}
        self._unclaimed: dict[str, Any] = {}  # saved states that nothing has registered yet

    def open(self, root_dir: Path, timeout: float) -> dict[str, Any] | None:
        """Takes the folder, and restores its checkpoint. Gives what `save` was given with that."""
        on_first_worker("the run folder", lambda: self._take_folder(root_dir, timeout))
        require_shared(root_dir)
        self._folder = CheckpointFolder(root_dir / run_folder.CHECKPOINTS)
        if (checkpoint := self._folder.latest()) is None:
            return None
        name = printable(str(root_dir))
        if "loop" not in checkpoint.parts:
            raise InputError(f"{name} holds a run of another kind. Choose another root_dir.")
        loop = checkpoint.read("loop")
        if loop["format_version"] > FORMAT_VERSION:
            raise InputError(
                f"{name} has a format that is newer than this alf_ddp. Upgrade alf_ddp."
            )
        self._checkpoint, self._unclaimed = checkpoint, read_tensors(loop["registered"])
        self._load(checkpoint, in_place=False)
        return dict(read_tensors(loop["run"]))

    def close(self) -> None:
        if self._lock:
            self._lock.close()

    def register(self, name: str, state: Any) -> None:
        is_stateful = hasattr(state, "state_dict") and hasattr(state, "load_state_dict")
        if not (is_stateful or isinstance(state, MutableMapping)):
            raise InputError(
                f"{name!r} is a {type(state).__name__}, which cannot be restored in place from a "
                "checkpoint. Register a dict, or an object with state_dict and load_state_dict."
            )
        if name in self._registered:
            raise InputError(f"{name!r} is registered already. Choose another name.")
        if not hasattr(state, "state_dict") or isinstance(state, nn.Module):
            split_state({name: _state_of(state)})  # refuses now what no checkpoint could hold
        self._registered[name] = state
        if name in self._unclaimed:
            _fill(state, self._unclaimed.pop(name))

    def note_loop_end(self) -> None:
        """Remembers the metrics, the schedule and the registered objects as a loop ends.

        A script that resumes from a later checkpoint repeats the code after the loop, so that code
        must start from these values again.
        """
        if self._folder is not None:
            self._at_loop_end = copy.deepcopy(self._around_the_model())

    def forget_loop_end(self) -> None:
        self._at_loop_end = None

    def save(self, step: int, run: dict[str, Any]) -> None:
        check_parameters_agree(self._module)
        if self._folder is None:
            return
        for name, parameter in self._module.named_parameters():
            if parameter.requires_grad and not parameter.isfinite().all():
                raise NotFinite(
                    f"After step {step}, {name} is not finite, so no checkpoint was written. Check "
                    "the data, or lower the learning rate."
                )
        loop = self._around_the_model() | {
            "format_version": FORMAT_VERSION,
            "workers": world_size(),
            "run": run,
            "model": self._module.state_dict(),
            "at_loop_end": self._at_loop_end,
        }
        mine = {
            "optimizer": own_optimizer_state(self._optimizer.optimizer, self._module),
            "generators": self.generators.state_dict(),
        }
        parts = {f"worker-{rank()}": mine} | ({"loop": loop} if rank() == 0 else {})
        self._checkpoint = None
        self._folder.save(step, lambda: parts, self._keep)

    def restore(self) -> None:
        """Loads the checkpoint again, once the script has reached the point where it was saved.

        On its way there, the script may have reset metrics or stepped the scheduler.
        """
        if (checkpoint := self._checkpoint) is not None:
            self._load(checkpoint, in_place=True)
            is_own = f"worker-{rank()}" in checkpoint.parts
            self.generators.load_state_dict(self._generators(checkpoint), is_own)

    def restore_epoch(self) -> None:
        """The script is at the start of the epoch in which it was saved."""
        if self._checkpoint is not None:
            self.generators.load_epoch(self._generators(self._checkpoint))

    def _around_the_model(self) -> dict[str, Any]:
        registered = {name: _state_of(state) for name, state in self._registered.items()}
        return {
            "stepper": self._optimizer.shared_state(),
            "metrics": self._metrics.state_dict(),
            "registered": self._unclaimed | registered,
        }

    def _generators(self, checkpoint: Checkpoint) -> Any:
        part = f"worker-{rank()}" if f"worker-{rank()}" in checkpoint.parts else "worker-0"
        return read_tensors(checkpoint.read(part)["generators"])

    def _load(self, checkpoint: Checkpoint, in_place: bool) -> None:
        loop = checkpoint.read("loop")
        if in_place:
            loop |= loop["at_loop_end"] or {}
        workers = [checkpoint.read(f"worker-{worker}") for worker in range(loop["workers"])]
        try:
            self._module.load_state_dict(read_tensors(loop["model"]))
        except RuntimeError as error:
            reason = printable([*str(error).splitlines(), ""][1].strip()[:200])
            raise InputError(
                f"The weights in {printable(str(checkpoint.path))} do not fit the model ({reason})."
                " Go back to the earlier model, or choose another root_dir."
            ) from error
        parts = [worker["optimizer"] for worker in workers if worker["optimizer"]]
        if in_place:  # any earlier, the script might yet add the same groups itself
            self._optimizer.load_layout(loop["stepper"])
        self._optimizer.load_states(loop["stepper"], parts)
        self._metrics.load_state_dict(loop["metrics"])
        for name in self._registered.keys() & loop["registered"].keys():
            _fill(self._registered[name], read_tensors(loop["registered"][name]))

    def _take_folder(self, root_dir: Path, timeout: float) -> None:
        self._lock = take_folder(root_dir, lock_patience(timeout), "root_dir")


def _state_of(state: Any) -> Any:
    return state.state_dict() if hasattr(state, "state_dict") else dict(state)


def _fill(state: Any, saved: Any) -> None:
    if hasattr(state, "load_state_dict"):
        state.load_state_dict(copy.copy(saved))
    else:
        state.update(saved)


class Generators:
    """Gives each worker its own stream of torch's random numbers inside a training loop.

    Scripts seed all workers alike, and rely on that when they draw a subset for an epoch. Inside
    the loop, equal seeds would give all workers the same dropout masks.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._outside: dict[str, Any] | None = None  # torch's states, while a loop has its own
        self._at_epoch: dict[str, Any] | None = None

    def note_epoch(self) -> None:
        self.leave_loop()
        self._at_epoch = get_global_generators(self._device)

    def enter_loop(self, step: int) -> None:
        if self._outside is None:
            states = get_global_generators(self._device)
            self._outside = {name: states[name] for name in _TORCHS if name in states}
            torch.manual_seed(derive_seed(torch.initial_seed(), "loop", rank(), step))

    def leave_loop(self) -> None:
        if self._outside is not None:
            set_global_generators(get_global_generators(self._device) | self._outside, self._device)
            self._outside = None

    def state_dict(self) -> dict[str, Any]:
        now = get_global_generators(self._device)
        return {"now": now, "outside": self._outside, "epoch": self._at_epoch}

    def load_epoch(self, state: Mapping[str, Any]) -> None:
        """Goes back to the start of the epoch in which `state` was taken."""
        self._outside = None
        set_global_generators(state["epoch"] or state["now"], self._device)

    def load_state_dict(self, state: Mapping[str, Any], is_own: bool) -> None:
        set_global_generators(state["now"], self._device)
        self._outside = state["outside"]
        if not is_own:  # a new worker must part from the one whose state it took
            self.leave_loop()
