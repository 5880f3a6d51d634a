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
    """Wraps a model, its optimizer and its scheduler for training on any number of workers.

    The training resumes from checkpoints, and its batch size can adapt. Call the wrapper in place
    of the model, and use the optimizer and the scheduler as before. Inside a loop over an adaptive
    iterator, a loss that is a mean over this worker's batch gives the gradient of the mean over all
    workers' batches.

    A process can train only one `AdaptiveDataParallel` at a time. Making a second one closes the
    first.

    Args:
        model: the module to train. It must hold all of the optimizer's parameters.
        optimizer: a torch optimizer of the model's parameters.
        lr_scheduler: a torch scheduler of that optimizer, or None.
        root_dir: the folder in which checkpoints are saved, and from which the run resumes. With
            None, nothing is saved.
        device: the device to move the model to: 'auto', 'cpu', 'cuda', or a list with one GPU for
            each worker, such as 'cuda:0,2'. With None, the model stays where it is.
        partition_optimizer: whether to divide the optimizer's state among the workers, which saves
            memory.
        checkpoint_interval: the number of optimizer steps between two checkpoints. With 0, a
            checkpoint is saved every five minutes. The end of an epoch and a stop signal always
            save one.
        num_checkpoints: how many of the latest checkpoints are kept.
        batch_sizes_from: another run's folder, or its `batch_sizes.json`. This run then repeats
            that run's batch sizes, in place of choosing its own.
        collective_timeout: how many seconds to wait for another worker. It applies if this call is
            the one that joins the process group of torchrun.

    Attributes:
        module: the wrapped model.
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
        """Calls the model. The backward pass averages its gradients over the workers."""
        if self.num_workers == 1 or not torch.is_grad_enabled():
            return self.module(*args, **kwargs)
        part = self._run.accumulator.part
        with no_sync(self.module) if part and not part.is_last else nullcontext():
            return _call(self.module, *args, **kwargs)

    def epochs(self, count: int) -> Iterator[int]:
        """Yields the epoch numbers of `range(count)`, skipping the epochs that are already done.

        Epochs that were done before a restart, or in an earlier call of this method, are skipped.
        Each epoch ends with a checkpoint.
        """
        check_integer("The number of epochs", count, 0)
        return self._run.epochs(count)

    def register(self, name: str, state: T) -> T:
        """Adds an object of yours to the checkpoints, and restores it now if the run is resumed.

        Checkpoints hold rank 0's copy of the object.

        Args:
            name: a unique name, under which the object is saved.
            state: a dict, or an object with `state_dict` and `load_state_dict`.

        Returns:
            The same object, `state`.
        """
        self._run.checkpoints.register(name, state)
        return state

    def save(self) -> None:
        """Saves a checkpoint. Every worker must call this method.

        In the middle of a step that has several batches, the checkpoint is saved once the step is
        done.
        """
        self._run.save()

    def gather(self, value: T) -> list[T]:
        """Returns every worker's `value`, ordered by rank. Every worker must call this method."""
        return collectives.all_gather(value, "the other workers' values")

    def close(self) -> None:
        """Unlocks the folder, and unwraps the optimizer and the scheduler, without saving."""
        if self._own_run is not None and Run.current is self._own_run:
            self._own_run.close()
            Run.current = None

    @property
    def metrics(self) -> Metrics:
        """The run's metrics: sums and means over all workers, which checkpoints hold too."""
        return self._run.metrics

    @property
    def steps(self) -> int:
        """The number of optimizer steps so far, including those before any restart."""
        return self._run.steps

    @property
    def progress(self) -> float:
        """The progress of training, measured in steps of the initial batch size.

        A step with a larger batch counts as more than one. The scheduler follows this number.
        """
        return self._run.progress

    @property
    def batch_size(self) -> int:
        """The size of the latest training step's batch over all workers; 0 before the first.

        The last step of an epoch may hold fewer samples than this.
        """
        return self._run.batch_size

    @property
    def noise_scale(self) -> float | None:
        """The estimated gradient noise scale, in samples.

        It is None until it has been measured, which needs an iterator with `max_batch_size`.
        """
        return self._run.tuner.noise.value

    @property
    def rank(self) -> int:
        """This worker's number, counting from 0."""
        return collectives.rank()

    @property
    def num_workers(self) -> int:
        """The number of workers that train the model."""
        return collectives.world_size()

    @property
    def device(self) -> torch.device:
        """The device that holds the model's parameters."""
        return next(self.module.parameters()).device

    @property
    def _run(self) -> Run:
        if self._own_run is None or self._own_run is not Run.current:
            raise InputError(
                "This AdaptiveDataParallel is closed, or is a copy, or another one was made "
                "after it. A process trains one at a time: put all networks into one nn.Module."
            )
        return self._own_run

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_own_run": None}  # a copy is the model alone


@data_distributed
def _call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return module(*args, **kwargs)
