"""Watches a run for what would make it depend on the number of workers."""

import logging
from typing import TYPE_CHECKING

from torch import nn

from alf_ddp.distributed import check_parameters_agree
from alf_ddp.distributed.collectives import all_gather, rank, world_size
from alf_ddp.distributed.consistency import batch_dependent_layers, global_generator_states
from alf_ddp.engine.exact import DRAWS, inexact_draws
from alf_ddp.training.callback import Callback

if TYPE_CHECKING:
    from alf_ddp.training.callback_runner import Run

_log = logging.getLogger(__name__)

_INTERVAL = 50  # iterations


class DriftWatch(Callback):
    def __init__(self, module: nn.Module, is_exact: bool) -> None:
        self._module, self._is_exact = module, is_exact
        self._device = next(module.parameters()).device
        self._untouched = global_generator_states(self._device)
        if layers := batch_dependent_layers(module):
            _warn(f"The algorithm has dropout or batch normalization in {', '.join(layers)}")

    def on_iteration(self, run: "Run") -> None:
        if run.iteration == 1 or run.iteration % _INTERVAL == 0:
            self.check()

    def check(self) -> None:
        if world_size() == 1 and not self._is_exact:
            return
        check_parameters_agree(self._module)
        states = global_generator_states(self._device)
        mine = [name for name, state in self._untouched.items() if states[name] != state]
        for name in sorted({n for part in all_gather(mine, "the generators' check") for n in part}):
            del self._untouched[name]
            if self._is_exact:
                raise inexact_draws(name)
            _warn(DRAWS.format(name))


def _warn(finding: str) -> None:
    if world_size() > 1 and rank() == 0:
        _log.warning("%s. This run will differ from one on another number of workers.", finding)
