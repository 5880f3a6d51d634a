"""Checks the observations that a user gives a stored policy, and acts on them."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box
from torch import Tensor

from alf_ddp.algorithms import Algorithm
from alf_ddp.algorithms.base import defines, initial_state
from alf_ddp.algorithms.context import Draws, context
from alf_ddp.algorithms.needed_parts import needed_parts, with_zeros
from alf_ddp.common.randomness import SlotNoise
from alf_ddp.common.torch_internals import tree_leaves, tree_map_only
from alf_ddp.data.rollout import restarted
from alf_ddp.environments import action_masks
from alf_ddp.environments.checks import boundary
from alf_ddp.environments.nested_spaces import (
    OWN_KEY,
    SpaceWithState,
    build_nest,
    leaf_at,
    leaves,
    own_path,
    own_space,
)
from alf_ddp.environments.nested_spaces import Path as PartPath
from alf_ddp.errors import (
    InputError,
    TrainingError,
    what_is_wrong,
)
from alf_ddp.policies.acting import Acting
from alf_ddp.settings.stored_run import StoredRun
from alf_ddp.storage.model_file import Spaces


class Actor:
    """The policy of a run, or of one of its groups of agents.

    Attributes:
        observation_space: without any action mask.
    """

    def __init__(self, run: StoredRun, algorithm: Algorithm, spaces: Spaces, group: str) -> None:
        self._run, self.algorithm, self._spaces, self._group = run, algorithm, spaces, group
        self.observation_space, self.action_space = own_space(spaces[0]), spaces[1]
        self.acting = Acting(algorithm, *spaces)
        self._calls = 0
        self._needed: dict[bool, list[PartPath]] = {}  # by `greedy`

    def act(
        self, observation: Any, mask: Any, state: Any, starts: Any, greedy: bool
    ) -> tuple[Any, Any]:
        """The arguments are those of `Policy.act` and `Policy.predict`."""
        self.require(greedy)
        if isinstance(self.observation_space, SpaceWithState) and not isinstance(
            observation, Mapping
        ):
            observation = {OWN_KEY: observation}
        batch, is_single = self._as_batch(observation, greedy)
        size = len(tree_leaves(batch)[0])
        mask = self._as_masks(observation, mask, () if is_single else (size,))
        is_first: bool | Tensor = state is None
        state = self.initial_state(size) if is_first else state
        if starts is not None and np.size(starts) not in (1, size):
            raise InputError(f"episode_start must have one entry for each of {size} observations.")
        if any(np.shape(leaf)[:1] != (size,) for leaf in tree_leaves(state) if leaf is not None):
            raise InputError(
                f"The state is not that of {size} observations. Pass what the last call "
                "returned, or None."
            )
        noise = SlotNoise(self._run.seed, f"act{self._group}", range(size), step=self._calls)
        self._calls += 1
        with self._run.bindings(), torch.no_grad(), context(noise=noise, draws=Draws()):
            state = tree_map_only(np.ndarray, torch.tensor, state)
            if starts is not None and not is_first:
                is_first = torch.tensor(np.array(starts, bool)).reshape(-1).expand(size)
                state = restarted(state, initial_state(self.algorithm, size), is_first)
            action, state = self.acting(batch, mask, state, is_first, greedy)
        if not all(part.isfinite().all() for part in tree_leaves(action)):
            raise TrainingError(
                "The policy chose an action that is not finite. Check its networks."
            )

        def as_array(path: PartPath, space: Space[Any]) -> Any:
            actions = leaf_at(action, path).numpy().astype(space.dtype)
            if isinstance(space, Box):  # float32 may round past a float64 bound
                actions = actions.clip(space.low, space.high)
            return actions[0] if is_single else actions

        return build_nest(self.action_space, as_array), tree_map_only(Tensor, Tensor.numpy, state)

    def initial_state(self, batch_size: int = 1) -> Any:
        """The state at the start of an episode, a nest of arrays `[batch_size, ...]`."""
        state = initial_state(self.algorithm, batch_size)
        return tree_map_only(Tensor, lambda x: x.detach().numpy().copy(), state)

    def needed_parts(self, greedy: bool) -> list[PartPath]:
        """Returns the paths of the observation's parts that the actions depend on."""
        if greedy not in self._needed:
            space = self._spaces[0]
            with self._run.bindings():
                found = needed_parts(self.algorithm, space, greedy)
            if self.acting.layout and action_masks.has_mask_key(self.observation_space):
                found.append(own_path(space, action_masks.KEY))
            paths = [path for path, _ in leaves(self.observation_space)]
            # Without any part, nothing would tell the size of the batch.
            self._needed[greedy] = [x for x in paths if own_path(space, *x) in found] or paths[:1]
        return self._needed[greedy]

    def require(self, greedy: bool) -> None:
        if greedy and not defines(self.algorithm, "predict_step"):
            raise InputError(
                f"{type(self.algorithm).__name__} has no predict_step, and so no greedy actions. "
                "Define that method, or sample the actions with --sampled, or with greedy=False "
                "in Python."
            )

    def _as_masks(self, observation: Any, given: Any, batch: tuple[int, ...]) -> Tensor | None:
        """`[B, actions]`, or None for a policy that takes none."""
        if (layout := self.acting.layout) is None:
            if given is not None:
                raise InputError(
                    f"The policy was trained without {action_masks.SETTING}. Give no mask."
                )
            return None
        if given is None and not action_masks.has_mask_key(self.observation_space):
            raise InputError(
                "The policy was trained with an action mask. Pass it: act(observation, "
                "action_mask=...), or predict(observation, action_masks=...)."
            )
        try:
            mask = layout.clean(observation[action_masks.KEY] if given is None else given, batch)
            action_masks.require_legal(layout.arranged(mask))
        except boundary.Misfit as misfit:
            raise InputError(f"The policy cannot act: {misfit}.") from None
        return torch.from_numpy(mask.reshape(-1, layout.size))

    def _as_batch(self, observation: Any, greedy: bool) -> tuple[Any, bool]:
        """The observation as tensors `[B, ...]`, and whether it had no batch dimension."""
        sizes = set()

        def tensor(path: tuple[Any, ...], space: Space[Any]) -> Tensor:
            given, shape = boundary.part_at(observation, path, space), space.shape or ()
            array = boundary.clean_values(given, space, path)
            if array.shape == () and math.prod(shape) == 1:
                array = array.reshape(shape)
            if shape not in (array.shape, array.shape[1:]):
                raise boundary.wrong_shape(array.shape, path, space)
            sizes.add(None if array.shape == shape else len(array))
            values = torch.from_numpy(
                np.array(array[None] if array.shape == shape else array, order="C")
            )
            return values.to(self.acting.like) if values.is_floating_point() else values

        def is_given(path: PartPath) -> bool:
            with suppress(LookupError, TypeError):
                return leaf_at(observation, path) is not None
            return False

        try:
            parts = {
                path: tensor(path, space)
                for path, space in leaves(self.observation_space)
                if is_given(path) or path in self.needed_parts(greedy)
            }
            if len(sizes) > 1:
                raise ValueError("its parts have different batch sizes")
        except (ValueError, LookupError, TypeError) as error:
            reason = what_is_wrong(error)
            raise InputError(
                f"The observation does not fit: {reason}. Give one from {self.observation_space}, "
                "or a batch of them."
            ) from error
        return with_zeros(parts, self.observation_space, self.acting.like.dtype), None in sizes
