"""Watches a run for what would make it depend on the number of workers."""

import logging
from typing import TYPE_CHECKING

from torch import nn

from alf_ddp.distributed import check_parameters_agree
from alf_ddp.distributed.collectives import all_gather, rank, world_size
from alf_ddp.distributed.consistency import global_generator_states
from alf_ddp.engine.block_choice import OFF
from alf_ddp.errors import InputError
from alf_ddp.training.callbacks.callback import Callback

if TYPE_CHECKING:
    from alf_ddp.training.callbacks.runner import Run

_log = logging.getLogger(__name__)

_INTERVAL = 50  # iterations


class DriftWatch(Callback):
    """Compares the workers' parameters and buffers, and looks for draws from global generators.

    Args:
        refuses_draws: if True, such draws are an error, as in exact mode. Otherwise they get a
            warning.
        has_blocks: whether the run has announced the same bits on other numbers of workers.
        expects_draws: whether a robot simulator is known to draw from the global generators. The
            run has then already told the user about the consequences.
    """

    def __init__(
        self, module: nn.Module, refuses_draws: bool, has_blocks: bool, expects_draws: bool = False
    ) -> None:
        self._module, self._refuses_draws, self._has_blocks = module, refuses_draws, has_blocks
        self._device = next(module.parameters()).device
        self._untouched = {} if expects_draws else global_generator_states(self._device)

    def on_iteration(self, run: "Run") -> None:
        if run.iteration == 1 or run.iteration % _INTERVAL == 0:
            self.check()

    def check(self) -> None:
        if world_size() == 1 and not self._has_blocks:
            return
        check_parameters_agree(self._module, buffers=True)
        states = global_generator_states(self._device)
        mine = [name for name, state in self._untouched.items() if states[name] != state]
        for name in sorted({n for part in all_gather(mine, "the generators' check") for n in part}):
            del self._untouched[name]
            finding = (
                f"Training draws from the global generator of {name}, where an algorithm should "
                "use self.sample, and a batched environment should use slot_noise"
            )
            if self._refuses_draws:
                raise InputError(f"{finding}. That cannot be exact. Change it, {OFF}.")
            if rank() == 0:
                _log.warning(
                    "%s. This run will differ from one on another number of workers.", finding
                )
