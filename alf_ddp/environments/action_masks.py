"""Finds an environment's mask of legal actions, and adds the mask to its observation.

A mask has two forms. A *flat* mask lists the actions of all entries of all discrete parts of the
action space, end to end. An *arranged* mask is the form that `MaskedObservation` gives to
algorithms. For `MultiDiscrete([2, 3])`, the flat mask has 5 values. The arranged mask is `[2, 3]`,
and its first row is padded with False.
"""

import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch
from gymnasium import Space, spaces
from numpy.typing import NDArray
from torch import Tensor

from alf_ddp.common.nests import tensors_in
from alf_ddp.environments.actions import action_counts, dotted_name, mask_of_part
from alf_ddp.environments.checks.boundary import Misfit, check_spaces, checked_reset, shown
from alf_ddp.environments.nested_spaces import (
    MaskedObservation,
    MaskedSpace,
    Path,
    is_nested,
    leaf_at,
    leaves,
)
from alf_ddp.environments.wrappers import find_method
from alf_ddp.errors import InputError

_log = logging.getLogger(__name__)

KEY, METHOD, SETTING = "action_mask", "action_masks", "create_environment.action_mask"
NO_LEGAL_ACTION = "no action is legal, though the episode has not ended"


class PartLayout(NamedTuple):
    """Says where the actions of one discrete part of the action space lie in a flat mask.

    `A` is the largest number of actions that any entry of the part has.

    Attributes:
        exists: `[..., A]`, False for the padding of an entry that has fewer than `A` actions.
        columns: `[..., A]`, the index of each action in the flat mask.
    """

    exists: NDArray[np.bool_]
    columns: NDArray[np.int64]

    @classmethod
    def of(cls, counts: NDArray[np.int64], first_column: int = 0) -> "PartLayout":
        exists = np.arange(counts.max()) < counts[..., None]
        return cls(exists, first_column + exists.cumsum().reshape(exists.shape) - 1)


class MaskLayout:
    """Converts the masks that an environment gives into flat masks and arranged masks.

    Attributes:
        parts: the layout of each discrete part of the action space, by its path.
        size: the length of a flat mask.
        everything: the arranged mask that allows every action.
    """

    def __init__(self, action_space: Space[Any]) -> None:
        self._is_nested, self.size = is_nested(action_space), 0
        self.parts: dict[Path, PartLayout] = {}
        for path, leaf in leaves(action_space):
            if (counts := action_counts(leaf)) is not None:
                self.parts[path] = PartLayout.of(counts, first_column=self.size)
                self.size += int(counts.sum())
        if not self.parts:
            raise InputError(
                f"{SETTING} is for discrete actions, and {action_space} has none. Set it to False."
            )
        self.everything = self.nested([part.exists for part in self.parts.values()])

    def nested(self, masks: Sequence[Any]) -> Any:
        """Combines a list with one mask for each of `parts` into one arranged mask."""
        if not self._is_nested:
            return masks[0]
        return dict(zip(map(dotted_name, self.parts), masks, strict=True))

    def beside(self, observation_space: Space[Any]) -> MaskedSpace:
        boxes = self.nested(
            [spaces.Box(0, 1, x.exists.shape, np.bool_) for x in self.parts.values()]
        )
        own = spaces.Dict(list(boxes.items())) if self._is_nested else boxes
        return MaskedSpace((observation_space, own))

    def pieces(self, given: Any, is_batch: bool) -> list[Any]:
        """Splits the mask that an environment has `given` into arrays, in the order of a flat mask.

        The given mask may be nested in the same way as the action. It may also be a tuple with one
        array for each entry of a `MultiDiscrete`.
        """
        if type(given) is np.ndarray:  # a shortcut for the usual case, ten times as fast
            return [given]

        def is_split(mask: Any) -> bool:
            sequences = tuple if is_batch else tuple | list
            return isinstance(mask, sequences) and not all(map(np.isscalar, mask))

        is_by_part = self._is_nested and (isinstance(given, Mapping) or is_split(given))
        masks = [leaf_at(given, path) for path in self.parts] if is_by_part else [given]
        return [piece for mask in masks for piece in (mask if is_split(mask) else [mask])]

    def clean(self, given: Any, batch: tuple[int, ...] = ()) -> NDArray[np.bool_]:
        """Returns the flat mask `[*batch, size]`. The given values must be booleans, or 0 and 1."""
        try:
            pieces = [np.asarray(x).reshape(*batch, -1) for x in self.pieces(given, bool(batch))]
            values = pieces[0] if len(pieces) == 1 else np.concatenate(pieces, -1)
            if values.shape[-1] == self.size and ((mask := values.astype(bool)) == values).all():
                return mask
        except (ValueError, TypeError, LookupError):
            pass
        raise Misfit(
            f"the action mask must have a 0 or a 1 for each of {self.size} actions, and came as "
            f"{shown(given)}"
        )

    def arranged(self, mask: NDArray[np.bool_]) -> Any:
        """Converts a flat mask to `[*batch, ..., A]`, or to a dict of those for a nested action."""
        return self.nested([mask[..., x.columns] & x.exists for x in self.parts.values()])

    def allows(self, mask: Any, action: Any) -> bool:
        """Whether an arranged mask allows `action`, whose discrete parts count from 0."""
        for path in self.parts:
            chosen = np.asarray(leaf_at(action, path), np.int64)[..., None]
            if not np.take_along_axis(mask_of_part(mask, path), chosen, -1).all():
                return False
        return True


class _PartArranger(torch.nn.Module):
    def __init__(self, layout: PartLayout) -> None:
        super().__init__()
        self.exists: Tensor
        self.columns: Tensor
        self.register_buffer("exists", torch.tensor(layout.exists), persistent=False)
        self.register_buffer("columns", torch.tensor(layout.columns.ravel()), persistent=False)

    def forward(self, flat: Tensor) -> Tensor:
        return flat.index_select(1, self.columns).unflatten(1, self.exists.shape) & self.exists


class MaskArranger(torch.nn.Module):
    """Arranges a batched environment's mask of tensors `[B, ...]`, in which 0 means illegal.

    This module is the torch counterpart of `MaskLayout.arranged`.
    """

    def __init__(self, layout: MaskLayout) -> None:
        super().__init__()
        self._layout = layout
        self.parts = torch.nn.ModuleList(map(_PartArranger, layout.parts.values()))

    def everything(self, rows: int) -> Any:
        masks: list[Any] = [part.exists for part in self.parts]
        return self._layout.nested([mask.expand(rows, *mask.shape) for mask in masks])

    def forward(self, given: Any) -> Any:
        pieces = tensors_in(self._layout.pieces(given, is_batch=True))
        flat = torch.cat([piece.flatten(1).bool() for piece in pieces], 1)
        return self._layout.nested([arrange(flat) for arrange in self.parts])


def has_mask_key(observation_space: Space[Any]) -> bool:
    return isinstance(observation_space, spaces.Dict) and KEY in observation_space.spaces


def has_legal_action(mask: Any) -> bool:
    """Returns whether an arranged mask allows at least one action in every entry."""
    if isinstance(mask, dict):
        return all(map(has_legal_action, mask.values()))
    return bool(mask.any() if mask.ndim == 1 else mask.any(-1).all())


def require_legal(mask: Any) -> None:
    if not has_legal_action(mask):
        raise Misfit(NO_LEGAL_ACTION)


class LegalityCheck:
    """Raises an error for an action that the mask forbids.

    The action must be in the environment's form, in which a discrete part counts from its space's
    `start`.
    """

    def __init__(self, layout: MaskLayout, action_space: Space[Any]) -> None:
        self._parts = [
            (path, np.indices(leaf.shape or ()), getattr(leaf, "start", 0))
            for path, leaf in leaves(action_space)
            if path in layout.parts
        ]

    def require(self, mask: Any, action: Any) -> None:
        for path, entries, start in self._parts:
            if not mask_of_part(mask, path)[(*entries, leaf_at(action, path) - start)].all():
                raise InputError(
                    f"The algorithm chose the action {action}, which the mask rules out. Pass its "
                    "Q-values or its policy through alf_ddp.networks.masked."
                )


class MaskSource:
    """Finds a mask in the observation, or else from the environment's method, or else in `info`."""

    def __init__(self, env: Any, observation_space: Space[Any]) -> None:
        self.is_observed, self._method = has_mask_key(observation_space), find_method(env, METHOD)

    def name(self, info: Any) -> str | None:
        """Names the source of the mask for messages. Returns None if there is no mask."""
        if self.is_observed or self._method:
            return f"observation[{KEY!r}]" if self.is_observed else f"{METHOD}()"
        return f"info[{KEY!r}]" if isinstance(info, Mapping) and KEY in info else None

    def read(self, observation: Any, info: Any) -> Any:
        if self._method and not self.is_observed:
            return self._method()
        holder = observation if self.is_observed else info
        if not (isinstance(holder, Mapping) and KEY in holder):
            raise Misfit(
                f"there is no mask for {SETTING}: no observation[{KEY!r}], {METHOD}() or "
                f"info[{KEY!r}]"
            )
        return holder[KEY]


def mention_unused_mask(env: Any, observation_space: Space[Any], info: Any) -> None:
    if not isinstance(observation_space, MaskedSpace) and (
        name := MaskSource(env, observation_space).name(info)
    ):
        _log.info("The environment offers %s. To use it, set %s = True.", name, SETTING)


class WithMask(gymnasium.Wrapper[Any, Any, Any, Any]):
    """The outermost wrapper. It returns `MaskedObservation`s, and raises for an illegal action."""

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        super().__init__(env)
        check_spaces(env, "observation_space", "action_space")
        self._layout = MaskLayout(env.action_space)
        self._source = MaskSource(env, env.observation_space)
        self.observation_space = self._layout.beside(env.observation_space)
        self._mask = self._layout.everything
        self._legality = LegalityCheck(self._layout, env.action_space)

    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = checked_reset(self.env.reset(**arguments))
        self._mask = self._read(observation, info)
        require_legal(self._mask)
        return MaskedObservation(observation, self._mask), info

    def step(self, action: Any) -> Any:
        self._legality.require(self._mask, action)
        observation, reward, terminated, truncated, info = self.env.step(action)
        try:
            self._mask = self._read(observation, info)
        except Exception:
            if not terminated:  # a finished game need not say what is legal
                raise
            self._mask = self._layout.everything
        # No action is chosen for an episode's last observation. But that observation's value may
        # still be estimated, and an empty mask would make the estimate infinite or NaN.
        if (terminated or truncated) and not has_legal_action(self._mask):
            self._mask = self._layout.everything
        require_legal(self._mask)
        return MaskedObservation(observation, self._mask), reward, terminated, truncated, info

    def _read(self, observation: Any, info: Any) -> Any:
        return self._layout.arranged(self._layout.clean(self._source.read(observation, info)))
