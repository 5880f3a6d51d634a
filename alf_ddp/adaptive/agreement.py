"""Keeps the workers of a user's loop on one model and one order of the data."""

import logging

from torch import nn

from alf_ddp.distributed.collectives import all_gather, copy_from_first_worker, rank, world_size
from alf_ddp.distributed.consistency import batch_dependent_layers, check_parameters_agree
from alf_ddp.errors import InputError

_log = logging.getLogger(__name__)


def check_first_step(module: nn.Module) -> None:
    check_parameters_agree(module)
    if world_size() > 1 and rank() == 0 and (layers := batch_dependent_layers(module)):
        _log.warning(
            "The model has dropout or batch normalization, as in %s. This run will differ from "
            "one on another number of workers.",
            layers[0],
        )


def check_same_loop(loop: object) -> None:
    if any(other != loop for other in all_gather(loop, "the other workers' loops")):
        raise InputError(
            "The workers have not opened the same loops over training data, so their shares "
            "overlap. To look at a batch on one worker alone, do so under torch.no_grad()."
        )


def share_running_statistics(module: nn.Module) -> None:
    """So that all workers evaluate one model: that which a checkpoint holds."""
    if world_size() > 1:
        layers = [m for m in module.modules() if isinstance(m, nn.modules.batchnorm._NormBase)]
        buffers = [buffer for layer in layers for buffer in layer.buffers()]
        copy_from_first_worker(buffers, "rank 0's running statistics")
