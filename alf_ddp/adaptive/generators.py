"""The global generators of a script: alike on all workers, except inside a training loop."""

from collections.abc import Mapping
from typing import Any

import torch

from alf_ddp.distributed.collectives import rank
from alf_ddp.randomness import derive_seed, get_global_generators, set_global_generators

_TORCHS = ("torch", "cuda")


class Generators:
    """Scripts seed all workers alike, and count on that when they draw a subset for an epoch.

    But it would give all the same dropout masks. So a training loop has a torch stream of its own.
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
