"""Detects workers that have drifted apart, or that are going to."""

import random
import zlib

import numpy as np
import torch
from torch import nn

from alf_ddp.distributed.collectives import all_gather, world_size
from alf_ddp.errors import TrainingError
from alf_ddp.torch_internals import BatchNorm, Dropout


def check_parameters_agree(module: nn.Module) -> None:
    """Raises `TrainingError` on every worker unless all hold the same parameters, bit for bit."""
    if world_size() == 1:
        return
    mine = {name: _checksum(parameter) for name, parameter in module.named_parameters()}
    first, *others = all_gather(mine, "the parameters' checksums")
    for worker, other in enumerate(others, start=1):
        differing = [name for name in first | other if first.get(name) != other.get(name)]
        if differing:
            more = f" and {len(differing) - 3} more" if len(differing) > 3 else ""
            raise TrainingError(
                f"Workers 0 and {worker} hold different values of {', '.join(differing[:3])}"
                f"{more}. Change parameters in the same way on every worker, and compute each "
                "loss from the results of a @data_distributed method."
            )


def _checksum(tensor: torch.Tensor) -> int:
    return zlib.crc32(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)


def batch_dependent_layers(module: nn.Module) -> list[str]:
    """The layers whose output for a row depends on how the batch is dealt out."""
    return [
        f"{name} ({type(layer).__name__})"
        for name, layer in module.named_modules()
        if layer.training
        and (isinstance(layer, BatchNorm) or (isinstance(layer, Dropout) and layer.p > 0))
    ]


def global_generator_states(device: torch.device) -> dict[str, object]:
    """Values, by library, that change when its global generator is drawn from."""
    generators = [torch.get_rng_state()]
    if device.type == "cuda":
        generators.append(torch.cuda.get_rng_state(device))
    _, key, *position = np.random.get_state()
    return {
        "torch": [_checksum(state) for state in generators],
        "numpy.random": (np.asarray(key).tobytes(), position),
        "random": random.getstate(),
    }
