"""`AdaptiveDataParallel`."""

import logging
import os
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from alf_ddp.adaptive.batch_size import read_choices
from alf_ddp.adaptive.joining import DEFAULT_TIMEOUT, join, join_on
from alf_ddp.adaptive.loop_run import Run
from alf_ddp.adaptive.metrics import Metrics
from alf_ddp.adaptive.optimizer_hooks import check_parts
from alf_ddp.common.validation import Count, CountOrZero, Positive, check_arguments
from alf_ddp.distributed import activate_ddp, collectives, data_distributed, no_sync
from alf_ddp.distributed.processes.group import torchrun_count
from alf_ddp.errors import InputError, check_integer

_log = logging.getLogger(__name__)

T = TypeVar("T")


class AdaptiveDataParallel(nn.Module):
    """Makes a model, its optimizer and its scheduler distributed, restart-safe and adaptive.

    Call this in place of the model, and go on using the other two as before. In a loop over one of
    the adaptive iterators, a mean loss gives the gradient of the mean over the global batch.

    A process trains one of these at a time: making another closes this one.

    Args:
        root_dir: where checkpoints go, and are resumed from; None for none.
        device: moves the model: 'auto', 'cpu', 'cuda', or one GPU a worker, as in 'cuda:0,2'.
            None leaves it where it is.
        partition_optimizer: divide the optimizer's state among the workers.
        checkpoint_interval: the steps between two checkpoints; 0 for every five minutes. The end
            of an epoch and a stop signal bring one too.
        num_checkpoints: how many of the latest are kept.
        batch_sizes_from: a run's folder or its `batch_sizes.json`, whose choices to replay.
        collective_timeout: the seconds to wait for another worker, if this joins torchrun's job.

    Attributes:
        module: the model itself.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        lr_scheduler: Any = None,
        *,
        root_dir: str | os.PathLike[str] | None = None,
        device: str | torch.device | None = None,
        partition_optimizer: bool = False,
        checkpoint_interval: CountOrZero = 0,
        num_checkpoints: Count = 2,
        batch_sizes_from: str | os.PathLike[str] | None = None,
        collective_timeout: Positive = DEFAULT_TIMEOUT,
    ) -> None:
        super().__init__()
        check_arguments("", AdaptiveDataParallel.__init__, locals())
        if root_dir == "":
            raise InputError("root_dir is empty. Name a folder, or give None for no checkpoints.")
        replayed = [] if batch_sizes_from is None else read_choices(batch_sizes_from)
        place = None if device is None else join_on(device, collective_timeout)
        join(collective_timeout)
        check_parts(model, optimizer, lr_scheduler)
        if Run.current is not None:
            Run.current.close()
            Run.current = None
        self.module = model if place is None else model.to(place)
        if place is not None and optimizer.state:
            optimizer.load_state_dict(optimizer.state_dict())  # which moves the state too
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        if self.num_workers > 1:
            activate_ddp(model, self.rank)
        folder = None if root_dir is None else Path(root_dir).expanduser().absolute()
        saving = folder, checkpoint_interval, num_checkpoints
        run = Run(model, optimizer, lr_scheduler, partition_optimizer, *saving, replayed)
        try:
            run.open(collective_timeout)
        except BaseException:
            run.close()
            raise
        self._own_run: Run | None = run
        Run.current = run
        if self.rank == 0 and folder is None and torchrun_count("MAX_RESTARTS"):
            _log.warning("Without a root_dir, each restart of this job begins anew.")

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.num_workers == 1 or not torch.is_grad_enabled():
            return self.module(*args, **kwargs)
        part = self._run.accumulator.part
        with no_sync(self.module) if part and not part.is_last else nullcontext():
            return _call(self.module, *args, **kwargs)

    def epochs(self, count: int) -> Iterator[int]:
        """`range(count)`, less the epochs that any call has done. Each ends with a checkpoint."""
        check_integer("The number of epochs", count, 0)
        return self._run.epochs(count)

    def register(self, name: str, state: T) -> T:
        """Saves rank 0's `state` with the run, and fills it now if the run is resumed.

        Args:
            state: a dict, or an object with `state_dict` and `load_state_dict`. It is returned.
        """
        self._run.checkpoints.register(name, state)
        return state

    def save(self) -> None:
        """Adds a checkpoint; in the middle of a step, once that is done. All workers call it."""
        self._run.save()

    def gather(self, value: T) -> list[T]:
        """Every worker's `value`, by rank. All workers call it."""
        return collectives.all_gather(value, "the other workers' values")

    def close(self) -> None:
        """Lets go of the folder, the optimizer and the scheduler. It does not save."""
        if self._own_run is not None and Run.current is self._own_run:
            self._own_run.close()
            Run.current = None

    @property
    def metrics(self) -> Metrics:
        """Sums and means over all workers, saved with the run."""
        return self._run.metrics

    @property
    def steps(self) -> int:
        """The optimizer's steps so far, over all starts."""
        return self._run.steps

    @property
    def progress(self) -> float:
        """What `steps` are worth in steps of the first batch size. Schedules follow this."""
        return self._run.progress

    @property
    def batch_size(self) -> int:
        """The global size that the latest training batch was cut for; 0 before the first."""
        return self._run.batch_size

    @property
    def noise_scale(self) -> float | None:
        """The gradient noise scale, in samples; None unless an iterator has `max_batch_size`."""
        return self._run.tuner.noise.value

    @property
    def rank(self) -> int:
        return collectives.rank()

    @property
    def num_workers(self) -> int:
        return collectives.world_size()

    @property
    def device(self) -> torch.device:
        return next(self.module.parameters()).device

    @property
    def _run(self) -> Run:
        if self._own_run is None or self._own_run is not Run.current:
            raise InputError(
                "This AdaptiveDataParallel is closed, or a copy, or another was made after it. A "
                "process trains one at a time: put all networks into one nn.Module."
            )
        return self._own_run

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_own_run": None}  # a copy is the model alone


@data_distributed
def _call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return module(*args, **kwargs)
