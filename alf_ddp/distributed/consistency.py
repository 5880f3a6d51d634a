"""Detects workers that have drifted apart, or that are going to."""

import random
import zlib
from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from alf_ddp.common.torch_internals import BatchNorm, Dropout
from alf_ddp.distributed.collectives import all_gather, world_size
from alf_ddp.errors import TrainingError


def check_parameters_agree(module: nn.Module, buffers: bool = False) -> None:
    """Checks that all workers hold the same parameters, bit for bit.

    Every worker must call this function.

    Args:
        module: this worker's copy of the module.
        buffers: whether to compare the buffers in the module's `state_dict` too.

    Raises:
        TrainingError: on every worker, if any two workers differ.
    """
    if world_size() == 1:
        return
    parameters = dict(module.named_parameters())
    saved = module.state_dict().keys() if buffers else ()
    tensors = parameters | {name: x for name, x in module.named_buffers() if name in saved}
    mine = {name: _checksum(tensor) for name, tensor in tensors.items()}
    first, *others = all_gather((mine, cpu_kind()), "the parameters' checksums")
    for worker, other in enumerate(others, start=1):
        differing = [x for x in first[0] | other[0] if first[0].get(x) != other[0].get(x)]
        if not differing:
            continue
        more = f" and {len(differing) - 3} more" if len(differing) > 3 else ""
        if first[1] != other[1]:
            remedy = different_cpus([first[1], other[1]])
        elif any(name in parameters for name in differing):
            remedy = (
                "Change parameters in the same way on every worker, and compute each loss from "
                "the results of a @data_distributed method."
            )
        else:
            remedy = (
                "Compute a buffer from all workers' data, with alf_ddp.distributed.global_moments "
                "and update_once. If it is only one worker's scratch memory, register it with "
                "persistent=False."
            )
        raise TrainingError(
            f"Workers 0 and {worker} hold different values of {', '.join(differing[:3])}{more}. "
            f"{remedy}"
        )


def cpu_kind() -> str:
    """The vector instructions that torch's kernels use here, such as AVX2."""
    return torch.backends.cpu.get_cpu_capability()


def different_cpus(kinds: Sequence[str]) -> str:
    """Two sentences on workers whose `cpu_kind`s are not all the same."""
    return (
        f"The workers have different kinds of CPU ({' and '.join(sorted(set(kinds)))}, as torch "
        "calls them), which round differently. Use machines of one kind."
    )


def _checksum(tensor: torch.Tensor) -> int:
    tensor = tensor.detach().cpu().to_dense()
    return zlib.crc32(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)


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
