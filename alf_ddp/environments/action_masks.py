"""Finds an environment's legal actions, and puts them beside its observation."""

import logging
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import Space, spaces
from numpy.typing import NDArray
from torch import Tensor

from alf_ddp.common.nests import tensors_in
from alf_ddp.environments.checks.boundary import Misfit, check_spaces, checked_reset, shown
from alf_ddp.environments.nested_spaces import MaskedObservation, MaskedSpace
from alf_ddp.environments.wrappers import find_method
from alf_ddp.errors import InputError

_log = logging.getLogger(__name__)

KEY, METHOD, SETTING = "action_mask", "action_masks", "create_environment.action_mask"
NO_LEGAL_ACTION = "no action is legal, though the episode has not ended"


class MaskLayout:
    """Takes masks as environments give them, with the entries' end to end, to the logits' shape.

    Attributes:
        size: of a given mask.
        exists: `[..., A]`, False where an entry has fewer actions than the longest.
        columns: `[..., A]`, where each action is in a given mask.
    """

    def __init__(self, action_space: Space[Any]) -> None:
        if not isinstance(action_space, spaces.Discrete | spaces.MultiDiscrete):
            raise InputError(
                f"{SETTING} is for Discrete and MultiDiscrete actions, not {action_space}. Set it "
                "to False."
            )
        is_single = isinstance(action_space, spaces.Discrete)
        counts = np.asarray(getattr(action_space, "n" if is_single else "nvec"), np.int64)
        self.size = int(counts.sum())
        self.exists = np.arange(counts.max()) < counts[..., None]
        self.columns = self.exists.cumsum().reshape(self.exists.shape) - 1

    def beside(self, observation_space: Space[Any]) -> MaskedSpace:
        return MaskedSpace((observation_space, spaces.Box(0, 1, self.exists.shape, np.bool_)))

    def clean(self, given: Any, batch: tuple[int, ...] = ()) -> NDArray[np.bool_]:
        """`[*batch, size]`, from truths or from 0 and 1; also from a tuple with each entry's."""
        try:
            is_split = isinstance(given, tuple if batch else tuple | list) and np.ndim(given[0])
            parts = [np.reshape(part, (*batch, -1)) for part in (given if is_split else [given])]
            values = np.concatenate(parts, -1)
            if values.shape[-1] == self.size and ((mask := values.astype(bool)) == values).all():
                return mask
        except (ValueError, TypeError, IndexError):
            pass
        raise Misfit(
            f"the action mask must have a 0 or a 1 for each of {self.size} actions, and came as "
            f"{shown(given)}"
        )

    def arranged(self, mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """A clean mask as `[*batch, ..., A]`."""
        return mask[..., self.columns] & self.exists


class MaskArranger(torch.nn.Module):
    """`MaskLayout.arranged` in torch, for a nest of `[B, ...]` in which 0 means illegal."""

    def __init__(self, layout: MaskLayout) -> None:
        super().__init__()
        self.exists: Tensor
        self.columns: Tensor
        self.register_buffer("exists", torch.tensor(layout.exists), persistent=False)
        self.register_buffer("columns", torch.tensor(layout.columns.ravel()), persistent=False)

    def forward(self, given: Any) -> Tensor:
        mask = torch.cat([part.flatten(1).bool() for part in tensors_in(given)], 1)
        return mask.index_select(1, self.columns).unflatten(1, self.exists.shape) & self.exists


def has_mask_key(observation_space: Space[Any]) -> bool:
    return isinstance(observation_space, spaces.Dict) and KEY in observation_space.spaces


def require_legal(mask: NDArray[np.bool_]) -> None:
    """`mask` is arranged."""
    if not mask.any(-1).all():
        raise Misfit(NO_LEGAL_ACTION)


class MaskSource:
    """The observation's key, else the environment's method, else the key of `info`."""

    def __init__(self, env: Any, observation_space: Space[Any]) -> None:
        self.is_observed, self._method = has_mask_key(observation_space), find_method(env, METHOD)

    def name(self, info: Any) -> str | None:
        """None if the environment offers no mask."""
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
        _log.info("The environment offers %s. To keep to it, set %s = True.", name, SETTING)


class WithMask(gymnasium.Wrapper[Any, Any, Any, Any]):
    """The outermost wrapper. It gives `MaskedObservation`s, and passes on only legal actions."""

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        super().__init__(env)
        check_spaces(env, "observation_space", "action_space")
        self._layout = MaskLayout(env.action_space)
        self._source = MaskSource(env, env.observation_space)
        self.observation_space = self._layout.beside(env.observation_space)
        self._mask, self._start = self._layout.exists, getattr(env.action_space, "start", 0)
        self._entries = np.indices(self._mask.shape[:-1])

    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = checked_reset(self.env.reset(**arguments))
        self._mask = self._read(observation, info)
        require_legal(self._mask)
        return MaskedObservation(observation, self._mask), info

    def step(self, action: Any) -> Any:
        if not self._mask[(*self._entries, action - self._start)].all():
            raise InputError(
                f"The algorithm chose the action {action}, which the mask rules out. Pass its "
                "Q-values or its policy through alf_ddp.networks.masked."
            )
        observation, reward, terminated, truncated, info = self.env.step(action)
        try:
            self._mask = self._read(observation, info)
        except Exception:
            if not terminated:  # a finished game need not say what is legal
                raise
            self._mask = self._layout.exists
        # No action follows an episode's last observation, but its value must be finite.
        if (terminated or truncated) and not self._mask.any(-1).all():
            self._mask = self._layout.exists
        require_legal(self._mask)
        return MaskedObservation(observation, self._mask), reward, terminated, truncated, info

    def _read(self, observation: Any, info: Any) -> NDArray[np.bool_]:
        return self._layout.arranged(self._layout.clean(self._source.read(observation, info)))
