"""Switches on what makes an algorithm faster: recordings, `torch.compile` and bfloat16."""

import logging

import torch

from alf_ddp.algorithms import Algorithm
from alf_ddp.algorithms.recordings import Recordings, is_bundled
from alf_ddp.errors import InputError, describe
from alf_ddp.networks.encoding import Encoder
from alf_ddp.training.config import TrainerConfig

_log = logging.getLogger(__name__)


def check_acceleration(config: TrainerConfig, algorithm: Algorithm) -> None:
    if config.bfloat16 and not _encoders(algorithm):
        raise InputError(
            f"TrainerConfig.bfloat16 acts on the bundled networks, and {type(algorithm).__name__} "
            "has none. Set it to False, and use torch.autocast in your own."
        )


def accelerate(config: TrainerConfig, algorithm: Algorithm) -> None:
    """For an algorithm that is attached, and whose parameters stay where they are from now on."""
    assert algorithm._learner is not None
    for encoder in _encoders(algorithm):
        encoder.in_bfloat16 = config.bfloat16
    if config.compile:
        _check_compiler(algorithm._like().device)
    # Without train_step, the rollout's own graph is learned from. Blocks meet amid their steps.
    can_record = algorithm._defines("train_step") and not config.exact_blocks
    is_known = is_bundled(algorithm) and algorithm._learner.has_torchs_optimizers
    if config.record_steps and can_record and is_known:
        algorithm._recordings = Recordings(
            algorithm._learner,
            algorithm._summaries,
            config.compile,
            config.summarize_grads_and_vars,
        )
    elif config.compile:
        for network in _networks(algorithm):
            network.compile()


def _encoders(algorithm: Algorithm) -> list[Encoder]:
    return [module for module in algorithm.modules() if isinstance(module, Encoder)]


def _networks(module: torch.nn.Module) -> list[torch.nn.Module]:
    """The outermost modules within `module` that can be called, and have parameters."""
    networks = []
    for child in module.children():
        if type(child).forward is torch.nn.Module.forward:
            networks += _networks(child)
        elif list(child.parameters()):
            networks.append(child)
    return networks


def _check_compiler(device: torch.device) -> None:
    _log.info("torch.compile needs up to a few minutes in the first iterations.")
    try:
        torch.compile(lambda x: x + 1)(torch.zeros(1, device=device))
    except Exception as error:
        raise InputError(
            "TrainerConfig.compile is on, but torch.compile does not work here: "
            f"{describe(error).splitlines()[0]}. Install a C++ compiler, or set it to False."
        ) from error
