"""Where a worker's slots stand between two steps."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from alf_ddp.environments import TimeStep
from alf_ddp.environments.environment import Environment
from alf_ddp.randomness import SlotNoise


def is_empty(state: Any) -> bool:
    return (type(state) is tuple and not state) or not any(
        isinstance(leaf, Tensor) for leaf in tree_leaves(state)
    )


def restarted(state: Any, initial_state: Any, is_first: Tensor) -> Any:
    """`state`, with `initial_state` in the rows where `is_first`, `[B]`, holds."""
    if is_empty(initial_state):
        return initial_state

    def choose(initial: Tensor | None, current: Tensor) -> Tensor | None:
        if initial is None:
            return None
        return torch.where(is_first.view(-1, *[1] * (current.dim() - 1)), initial, current)

    return tree_map(choose, initial_state, state)


class Rollout:
    """The latest `TimeStep` and the algorithm's recurrent state. Both belong to slots."""

    def __init__(self, environment: Environment, seed: int, initial_state: Any) -> None:
        self.environment = environment
        self.seed = seed
        self.noise = SlotNoise(seed, "rollout", environment.slots)
        self.time_step: TimeStep = environment.reset()
        self.state = self._initial_state = initial_state

    def advance(self, action: Tensor, state: Any) -> None:
        """Takes `action`, and keeps `state` for the slots whose episodes go on."""
        self.time_step = self.environment.step(action)
        self.noise.seek(self.environment.steps)
        self.state = restarted(state, self._initial_state, self.time_step.is_first)

    def begin_unroll(self, initial_state: Callable[[int], Any]) -> None:
        """Cuts the state's graph, and asks for the initial state again, which may be learned."""
        if not is_empty(self._initial_state):
            self._initial_state = initial_state(len(self.environment.slots))
            state = tree_map_only(Tensor, Tensor.detach, self.state)
            self.state = restarted(state, self._initial_state, self.time_step.is_first)
