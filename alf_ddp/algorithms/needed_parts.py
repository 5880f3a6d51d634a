"""Finds which parts of an observation an algorithm's actions depend on.

A critic may read what only the simulator knows. A robot cannot supply that, and need not.
"""

import copy
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor

from alf_ddp.algorithms.base import Algorithm, act, first_weight, initial_state
from alf_ddp.algorithms.context import Draws, context, report_nothing
from alf_ddp.common.nests import map_tensors, tensors_in
from alf_ddp.common.randomness import SlotNoise, global_generators_kept
from alf_ddp.common.torch_internals import lacking, storage_id
from alf_ddp.environments import TimeStep
from alf_ddp.environments.nested_spaces import Path, build_nest, example_batch, leaf_at, leaves
from alf_ddp.recording.tape import Tape

_ROWS = 2


def needed_parts(algorithm: Algorithm, space: Space[Any], greedy: bool) -> list[Path]:
    """Returns the paths in `space` that an action depends on, in this step or a later one.

    The function traces the kernels of one step, so it works for a user's networks too. If the
    step's control flow can depend on the values, one trace proves nothing, and all parts count as
    needed.
    """
    paths = [path for path, _ in leaves(space)]
    if len(paths) == 1 or lacking("recording"):
        return paths
    algorithm, like = copy.deepcopy(algorithm).eval(), first_weight(algorithm)
    observation = map_tensors(
        lambda x: x.to(like.device, like.dtype if x.is_floating_point() else None),
        example_batch(space, _ROWS),
    )
    state = map_tensors(lambda x: x.detach().clone(), initial_state(algorithm, _ROWS))
    tape, noise = Tape(most_bytes=float("inf")), SlotNoise(0, "act", range(_ROWS))
    try:
        with (
            torch.no_grad(),
            global_generators_kept(),
            context(noise=noise, draws=Draws(), report=report_nothing),
            tape.running(holders=()),
        ):
            seen = algorithm.normalizers.observation(observation)
            no = torch.zeros(_ROWS, dtype=torch.bool, device=like.device)
            time_step = TimeStep(seen, no.to(like.dtype), no, no, no, seen)
            action, next_state, _ = act(algorithm, time_step, state, greedy)
    except Exception:  # the algorithm may fail on made-up observations
        return paths
    if tape.refusal:
        return paths
    read = _storages_read(tape, tensors_in(action), tensors_in(state), tensors_in(next_state))
    return [path for path in paths if storage_id(leaf_at(observation, path)) in read] or paths[:1]


def with_zeros(parts: dict[Path, Tensor], space: Space[Any], dtype: torch.dtype) -> Any:
    """A whole observation of `space`, from some of its `parts`, each `[B, ...]`.

    The other parts get placeholders, whose floats have that `dtype`.
    """
    first = next(iter(parts.values()))

    def part(path: Path, leaf: Space[Any]) -> Tensor:
        if path in parts:
            return parts[path]
        shape = first.shape[0], *(leaf.shape or ())
        if np.dtype(leaf.dtype).kind == "f":
            return first.new_zeros(shape, dtype=dtype)
        # A category must be in range, for the network that makes it one-hot and is then ignored.
        start = np.broadcast_to(getattr(leaf, "start", 0), shape[1:]).astype(leaf.dtype)
        return torch.tensor(start, device=first.device).expand(shape)

    return build_nest(space, part)


def _storages_read(
    tape: Tape, actions: list[Tensor], state: list[Tensor], next_state: list[Tensor]
) -> Collection[int]:
    """Returns the storages that `actions` depend on, directly or through the recurrent state."""
    if len(state) != len(next_state):
        actions, state, next_state = actions + next_state, [], []
    wanted = actions
    while True:
        read = set(map(storage_id, wanted)).union(*(x.reads for x in tape.needed_for(wanted)))
        pairs = zip(state, next_state, strict=True)
        following = actions + [new for old, new in pairs if storage_id(old) in read]
        if len(following) == len(wanted):
            return read
        wanted = following
