"""Wrappers that Gymnasium lacks."""

from collections.abc import Sequence
from typing import Any

import gymnasium
from gymnasium import spaces

from alf_ddp.errors import InputError


class KeepObservations(gymnasium.ObservationWrapper[Any, Any, Any]):
    """Shows only the entries `indices` of a vector observation, as for hiding velocities."""

    def __init__(self, env: gymnasium.Env[Any, Any], indices: Sequence[int] = ()) -> None:
        super().__init__(env)
        space = env.observation_space
        if not isinstance(space, spaces.Box) or len(space.shape) != 1:
            raise InputError(f"KeepObservations needs a vector, not {space}. Leave it out.")
        if not (
            isinstance(indices, list | tuple)
            and indices
            and all(type(index) is int and 0 <= index < space.shape[0] for index in indices)
        ):
            raise InputError(
                f"KeepObservations.indices is {indices!r}; it must list entries of the "
                f"observation, from 0 to {space.shape[0] - 1}."
            )
        self._indices = list(indices)
        self.observation_space = spaces.Box(
            space.low[self._indices], space.high[self._indices], dtype=space.dtype.type
        )

    def observation(self, observation: Any) -> Any:
        return observation[self._indices]
